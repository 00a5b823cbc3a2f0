//! The two promises in a status that the controller checks against the API server before it makes them.
//!
//! - `observedGeneration` tells the webhook to trust the ledger. Pods that an earlier spread of the same
//!   name placed have no record, so the promise must wait until the cache has all of the target's pods.
//! - `settledOrdinals` tells the webhook that no pod of a StatefulSet is on its way to where an earlier
//!   spec sent it. The cache may lack the very scale-up or deletion that such a pod was made for.

use std::collections::HashSet;

use crate::{
    objects::{AllowList, Owner, Pod, Target, Workload},
    placement::{TargetView, membership, ordinal},
    spread::{Layout, Spread},
};

/// The owners of those `listed` pods that bear the spread's marks, and that neither `view` nor a
/// creating record accounts for. Each owner is named once.
///
/// The list goes by the target's selector, so it can also hold the pods of another workload, which an
/// earlier spread of this name placed. The cache is behind only if an owner [belongs to the
/// target](Lineage::belongs_to).
pub fn owners_of_unseen_pods<'a>(
    spread: &Spread,
    layout: &Layout,
    view: &TargetView,
    listed: &'a [Pod],
) -> Vec<&'a Owner> {
    let entries = spread.status.versioned_subset_statuses.values().flatten();
    let recorded: HashSet<_> =
        entries.flat_map(|entry| entry.creating_pods.keys()).map(String::as_str).collect();
    let cached: HashSet<_> = view.pods().map(|pod| &pod.uid).collect();
    let is_placed =
        |pod: &Pod| layout.subset_of(&spread.id.name, pod).is_some() && layout.covers(pod);
    let is_seen = |pod: &Pod| cached.contains(&pod.uid) || recorded.contains(pod.record_key());
    let unseen = listed.iter().filter(|pod| pod.is_active() && is_placed(pod) && !is_seen(pod));
    let mut named = HashSet::new();
    unseen.filter_map(|pod| pod.owner.as_deref()).filter(|owner| named.insert(&owner.uid)).collect()
}

/// A pod's owner and the workloads above that owner, as the API server has them.
///
/// The controller reads each workload that [`next`](Self::next) names, and [`push`](Self::push)es it.
pub struct Lineage<'a> {
    owner: &'a Owner,
    /// The workloads that have been read, from the pod's owner upwards.
    found: Vec<Workload>,
}

impl<'a> Lineage<'a> {
    pub fn new(owner: &'a Owner) -> Self {
        Self { owner, found: Vec::new() }
    }

    /// The workload to read next. `None` once the chain has reached `target`, or cannot lead there.
    pub fn next(&self, allow_list: &AllowList, target: &Target) -> Option<Target> {
        let Some(last) = self.found.last() else {
            let owner = &self.owner.target;
            return (owner == target || allow_list.links(&target.kind, &owner.kind))
                .then(|| owner.clone());
        };
        let above = &last.owner.as_ref()?.target;
        let may_lead_there = self.owner.target != *target
            && above != target
            && allow_list.links(&target.kind, &above.kind);
        (may_lead_there && self.found.len() < Owner::LONGEST_CHAIN).then(|| above.clone())
    }

    pub fn push(&mut self, workload: Workload) {
        self.found.push(workload);
    }

    /// Whether a recount counts this owner's pods for `target`, once the cache has them.
    pub fn belongs_to(
        &self,
        allow_list: &AllowList,
        target: &Target,
        has_spread: impl Fn(&Target) -> bool,
    ) -> bool {
        let is_alive =
            self.found.first().is_some_and(|found| found.uid == self.owner.uid && !found.deleting);
        let above =
            self.found.iter().filter_map(|found| Some(found.owner.as_ref()?.target.clone()));
        let above: Vec<_> = above.collect();
        let mut targets = membership::targets(allow_list, &self.owner.target, &above).into_iter();
        is_alive && targets.find(|one| *one == target || has_spread(one)) == Some(target)
    }
}

/// Whether the status may say that a StatefulSet's ordinals are settled.
#[derive(Debug, PartialEq)]
pub enum Settling {
    No,
    Yes,
    /// The cache says so for the first time. Read the target and its pods, and ask [`confirms_settling`].
    NeedsPodList,
}

pub fn settling(spread: &Spread, layout: &Layout, view: &TargetView) -> Settling {
    let usual = Workload::default();
    let target = view.target.as_deref().unwrap_or(&usual);
    if !layout.target.kind.is_ordinal() {
        Settling::No
    } else if ordinal::is_settled(spread, target) {
        Settling::Yes
    } else if ordinal::settled(spread, layout, &spread.status, target, &Vec::from_iter(view.pods()))
        .is_some()
    {
        Settling::NeedsPodList
    } else {
        Settling::No
    }
}

/// Whether the `target` and the `listed` pods, as the API server has them, agree with the cache.
pub fn confirms_settling(
    spread: &Spread,
    layout: &Layout,
    target: &Workload,
    listed: &[Pod],
) -> bool {
    let own = listed.iter().filter(|pod| pod.is_owned_by(&target.uid) && layout.covers(pod));
    ordinal::settled(spread, layout, &spread.status, target, &Vec::from_iter(own)).is_some()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        objects::Kind,
        testing::{entry, layout, ledger_of, owner, pod, spread},
    };

    fn named(name: &str, subset: &str) -> Pod {
        Pod { uid: name.into(), ..pod(name, subset) }
    }

    #[test]
    fn a_pod_is_unseen_only_if_it_is_placed_and_neither_cached_nor_recorded() {
        let (spread, layout) = (ledger_of("-", vec![entry("a", 0, &["recorded"])]), layout("-"));
        let view = TargetView { pods: vec![named("cached", "a").into()], ..TargetView::default() };
        let owners = |listed: &[Pod]| owners_of_unseen_pods(&spread, &layout, &view, listed).len();
        assert_eq!(
            owners(&[named("cached", "a"), named("recorded", "a"), named("unplaced", "gone")]),
            0
        );
        assert_eq!(owners(&[named("p", "a"), named("q", "a")]), 1);
    }

    /// Whether a pod of a ReplicaSet is awaited by the spread of the Deployment `web`.
    fn is_awaited(replica_set: Option<Workload>) -> bool {
        let (pod, target, allow_list) = (pod("p", "a"), layout("-").target, AllowList::default());
        let mut lineage = Lineage::new(pod.owner.as_ref().unwrap());
        assert_eq!(lineage.next(&allow_list, &target).unwrap().name, "web-1");
        if let Some(replica_set) = replica_set {
            lineage.push(replica_set);
            assert_eq!(lineage.next(&allow_list, &target), None);
        }
        lineage.belongs_to(&allow_list, &target, |_| false)
    }

    #[test]
    fn the_pods_of_a_predecessor_with_the_same_selector_are_not_awaited() {
        let of = |deployment: &str| {
            let target = Target { kind: Kind::Deployment, name: deployment.into() };
            Workload { owner: Some(Owner { target, uid: deployment.into() }), ..owner(1) }
        };
        assert!(is_awaited(Some(of("web"))));
        assert!(!is_awaited(Some(of("old-web"))));
        assert!(!is_awaited(Some(Workload { deleting: true, ..of("web") })));
        assert!(!is_awaited(Some(Workload { uid: "a namesake".into(), ..of("web") })));
        assert!(!is_awaited(Some(owner(1))));
        assert!(!is_awaited(None));
    }

    #[test]
    fn ordinals_settle_only_once_a_list_has_every_pod_in_its_subset() {
        let (mut spread, mut layout) = (spread("1 -"), layout("1 -"));
        let pods = [named("db-0", "a"), named("db-1", "b")];
        let view = TargetView {
            target: Some(owner(2).into()),
            owners: Vec::new(),
            pods: pods.iter().cloned().map(Arc::new).collect(),
        };
        assert_eq!(settling(&spread, &layout, &view), Settling::No);
        layout.target.kind = Kind::StatefulSet;
        assert_eq!(settling(&spread, &layout, &view), Settling::NeedsPodList);
        assert!(confirms_settling(&spread, &layout, &owner(2), &pods));
        assert!(!confirms_settling(&spread, &layout, &owner(3), &pods));
        spread.status.settled_ordinals = Some("from 0".into());
        assert_eq!(settling(&spread, &layout, &view), Settling::Yes);
    }
}
