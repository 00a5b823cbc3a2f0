//! Which pods belong to a target.
//!
//! The webhook searches upwards, from a pod's owner. The controller and the plugin search
//! downwards, from the target. Both directions use [`targets`], so the pods that are counted are
//! exactly the pods that were placed.

use std::sync::Arc;

use super::survey::{Subject, Survey};
use crate::{
    objects::{AllowList, Kind, Node, Owner, Pod, Target, Workload},
    spread::{Layout, Spread},
};

/// The workloads whose spread could place a pod, given the pod's owner and the owners above it. The
/// nearest workload comes first. The pod belongs to the first workload that has a spread.
pub fn targets<'a>(
    allow_list: &AllowList,
    owner: &'a Target,
    above: &'a [Target],
) -> Vec<&'a Target> {
    let lineage = || std::iter::once(owner).chain(above);
    let is_reachable = |(links, target): &(usize, &Target)| {
        allow_list.check(&target.kind).is_ok()
            && (*links > 0 || target.kind.makes_pods())
            && lineage().take(*links).all(|link| allow_list.links(&target.kind, &link.kind))
    };
    lineage().enumerate().filter(is_reachable).map(|(_, target)| target).collect()
}

/// The workloads below a target whose pods count as the target's pods. `children` lists the
/// workloads that a workload owns.
pub fn descendants(
    allow_list: &AllowList,
    target: &Target,
    children: impl Fn(&Target) -> Vec<(Kind, Arc<Workload>)>,
    has_spread: impl Fn(&Target) -> bool,
) -> Vec<Arc<Workload>> {
    let (mut found, mut lineages) = (Vec::new(), vec![vec![target.clone()]]);
    while let Some(above) = lineages.pop() {
        for (kind, child) in children(&above[0]) {
            let owner = Target { kind, name: child.id.name.clone() };
            let mut targets = targets(allow_list, &owner, &above).into_iter();
            if targets.find(|one| *one == target || has_spread(one)) != Some(target) {
                continue;
            }
            found.push(child);
            if above.len() + 1 < Owner::LONGEST_CHAIN {
                lineages.push([&[owner], &above[..]].concat());
            }
        }
    }
    found
}

/// A target with its pods, at one moment.
#[derive(Default)]
pub struct TargetView {
    pub target: Option<Arc<Workload>>,
    /// The workloads that may directly own the target's pods: a Deployment's ReplicaSets, a
    /// CronJob's Jobs, or the target itself and the workloads below it.
    pub owners: Vec<Arc<Workload>>,
    /// The owners' pods, including terminating and finished pods.
    pub pods: Vec<Arc<Pod>>,
}

impl TargetView {
    pub fn new<Pods: Iterator<Item = Arc<Pod>>>(
        kind: &Kind,
        target: Option<Arc<Workload>>,
        descendants: Vec<Arc<Workload>>,
        pods_of: impl Fn(&str) -> Pods,
    ) -> Self {
        let itself = if kind.makes_pods() { target.clone() } else { None };
        let owners: Vec<_> =
            itself.into_iter().chain(descendants).filter(|owner| !owner.deleting).collect();
        let pods = owners.iter().flat_map(|owner| pods_of(&owner.uid)).collect();
        Self { target, owners, pods }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.pods.iter().map(|pod| &**pod)
    }

    pub fn owners(&self) -> impl Iterator<Item = &Workload> {
        self.owners.iter().map(|owner| &**owner)
    }

    /// Compares the pods with the layout. `declared` is the target's size, if replica paths define
    /// it.
    pub fn survey<'n>(
        &self,
        spread: &Spread,
        layout: &Layout,
        declared: Option<u64>,
        node: impl Fn(&str) -> Option<&'n Node>,
    ) -> Survey<'_> {
        let (owners, pods) = (&Vec::from_iter(self.owners()), &Vec::from_iter(self.pods()));
        let (spread, target) = (&spread.id.name, self.target.as_deref());
        Subject { spread, layout, target, declared, owners, pods }.survey(node)
    }
}
