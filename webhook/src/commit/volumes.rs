//! What is known of where a new pod can run.

use std::sync::Arc;

use spread_core::{
    objects::{Claim, Node},
    placement::{Barriers, UnplacedPod},
    spread::Layout,
};

/// The default is a pod that can run anywhere.
#[derive(Debug, Default, PartialEq)]
pub struct PodVolumes {
    pub pod: UnplacedPod,
    pub claims: Vec<Claim>,
    /// Empty unless a claim is tied to some nodes.
    pub nodes: Vec<Arc<Node>>,
    /// Why its claims cannot be read. Any subset might then keep it from its volumes.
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

/// The barriers of each pod. Siblings are mostly alike, and then share theirs.
pub(super) fn barriers<'a>(
    layout: &Layout,
    pods: impl Iterator<Item = &'a PodVolumes>,
) -> Vec<Arc<Barriers>> {
    let mut last: Option<(&PodVolumes, Arc<Barriers>)> = None;
    let of_pod = |pod| {
        last.take_if(|(sibling, _)| *sibling != pod);
        last.get_or_insert_with(|| (pod, Arc::new(pod.barriers(layout)))).1.clone()
    };
    pods.map(of_pod).collect()
}
