//! What is known of where a new pod can run.

use std::sync::Arc;

use crate::{
    objects::{Claim, Node},
    placement::{Barriers, UnplacedPod},
    spread::Layout,
};

/// The default is a pod that can run anywhere.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodVolumes {
    pub pod: UnplacedPod,
    pub claims: Vec<Claim>,
    /// Empty unless a claim is tied to some nodes.
    pub nodes: Vec<Arc<Node>>,
    /// Why the claims cannot be read. Any subset might then keep the pod from its volumes.
    pub unreadable: Option<String>,
}

impl PodVolumes {
    fn barriers(&self, layout: &Layout) -> Barriers {
        match &self.unreadable {
            Some(why) => Barriers::all(layout, why),
            None => self.pod.barriers(layout, &self.claims, self.nodes.iter().map(|node| &**node)),
        }
    }
}

/// The barriers of each pod. Consecutive pods are usually alike, and then share one result.
pub(super) fn barriers<'a>(
    layout: &Layout,
    pods: impl Iterator<Item = &'a PodVolumes>,
) -> Vec<Arc<Barriers>> {
    let (mut all, mut previous) = (Vec::new(), None);
    for pod in pods {
        all.push(match all.last() {
            Some(barriers) if previous == Some(pod) => Arc::clone(barriers),
            _ => Arc::new(pod.barriers(layout)),
        });
        previous = Some(pod);
    }
    all
}
