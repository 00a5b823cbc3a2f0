//! What a spread would make of the pods that are running.

use std::collections::HashMap;

use serde_json::Value;

use super::Orphan;
use crate::{
    objects::{Node, Pod},
    spread::{Layout, Spread},
};

/// The subset that each of these active pods would be in once the controller has adopted it.
///
/// The target's `template` stands in for their manifests, and `size` is what percentages are taken of.
pub fn subsets<'a>(
    (spread, layout): (&Spread, &Layout),
    pods: &[&Pod],
    (template, size): (&Value, u64),
    node: impl Fn(&str) -> Option<&'a Node>,
) -> Vec<Option<usize>> {
    let mut subsets: Vec<_> =
        pods.iter().map(|pod| layout.subset_of(&spread.id.name, pod)).collect();
    let mut held = HashMap::<_, u64>::new();
    for (pod, subset) in pods.iter().zip(&subsets) {
        *held.entry((layout.revision_of(pod), *subset)).or_default() += 1;
    }
    let orphans =
        pods.iter().zip(&mut subsets).filter(|(_, subset)| subset.is_none() && !layout.is_paused);
    for (pod, subset) in orphans {
        let (Some(node), revision) = (pod.node.as_deref().and_then(&node), layout.revision_of(pod))
        else {
            continue;
        };
        let has_room = |subset| {
            let held = held.get(&(revision, Some(subset))).copied().unwrap_or(0);
            layout.sequence.cap(subset, size).is_none_or(|cap| held < cap)
        };
        *subset = Orphan { spread, layout, pod, node }.choose(template, has_room);
        *held.entry((revision, *subset)).or_default() += 1;
    }
    subsets
}
