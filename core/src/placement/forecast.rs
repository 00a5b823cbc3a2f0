//! Predicting which subsets a spread would adopt the running pods into.

use std::collections::HashMap;

use serde_json::Value;

use super::Orphan;
use crate::{
    objects::{Node, Pod},
    spread::{Layout, Spread},
};

/// A spread that is about to be applied, and its target.
#[derive(Clone, Copy)]
pub struct Forecast<'a> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    /// The target's pod template, which is used in place of each pod's own manifest.
    pub template: &'a Value,
    /// The workload size that percentage caps are computed from.
    pub size: u64,
}

impl Forecast<'_> {
    /// The subset that each of these active pods would be in once the controller has adopted it.
    pub fn subsets<'n>(
        self,
        pods: &[&Pod],
        node: impl Fn(&str) -> Option<&'n Node>,
    ) -> Vec<Option<usize>> {
        let Self { spread, layout, template, size } = self;
        let mut subsets: Vec<_> =
            pods.iter().map(|pod| layout.subset_of(&spread.id.name, pod)).collect();
        if layout.is_paused {
            return subsets;
        }
        let mut filled = HashMap::<_, u64>::new();
        for (pod, subset) in pods.iter().zip(&subsets) {
            *filled.entry((layout.revision_of(pod), *subset)).or_default() += 1;
        }
        let orphans = pods.iter().zip(&mut subsets).filter(|(_, subset)| subset.is_none());
        for (pod, subset) in orphans {
            let (Some(node), revision) =
                (pod.node.as_deref().and_then(&node), layout.revision_of(pod))
            else {
                continue;
            };
            let has_room = |subset| {
                let filled = filled.get(&(revision, Some(subset))).copied().unwrap_or(0);
                layout.has_room(pod, subset, filled, size)
            };
            *subset = Orphan { spread, layout, pod, node }.choose(template, has_room);
            *filled.entry((revision, *subset)).or_default() += 1;
        }
        subsets
    }
}
