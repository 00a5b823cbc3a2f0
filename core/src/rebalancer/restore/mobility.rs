//! Which pods may be removed for the sake of a shape.

use jiff::Timestamp;

use crate::{
    objects::{Kind, Pod},
    placement::Revision,
    rebalancer::{FirstPods, RebalancerSpec, SpreadSnapshot},
};

/// Who asked for the moves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mandate {
    /// The workload's team wrote the Rebalancer.
    Own,
    /// A policy keeps the Rebalancer.
    Policy,
    /// Nobody has, but these pods started before their spread arrived.
    FirstPods(FirstPods),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Mobility {
    pub moves_local_data: bool,
    /// Set if the workload has one pod, and a policy made its Rebalancer. The workload's owner never
    /// asked for moves, and the pod may be a database.
    pub keeps_only_pod: bool,
    /// If set, no other pod moves.
    pub first_pods: Option<FirstPods>,
    pub now: Timestamp,
}

impl Mobility {
    pub fn new(
        spec: &RebalancerSpec,
        mandate: Mandate,
        snapshot: &SpreadSnapshot<'_, '_>,
        now: Timestamp,
    ) -> Self {
        // An evacuation can send an only pod to spot when its own subset has no room. The next notice
        // would replace that pod anyway, and at a worse time.
        let is_exposed = |pod: &&Pod| {
            let subset = snapshot.layout.subset_of(&snapshot.spread.id.name, pod);
            !pod.is_adopted && subset.is_some_and(|i| snapshot.layout.subsets[i].is_interruptible())
        };
        let lacks_safe_pod = |revision: &Revision<'_>| {
            revision.lacking().any(|i| !snapshot.layout.subsets[i].is_interruptible())
        };
        let must_return = || {
            spec.evacuate.is_some()
                && snapshot.pods.iter().any(is_exposed)
                && snapshot.survey.revisions.iter().any(lacks_safe_pod)
        };
        Self {
            moves_local_data: spec.move_local_data == Some(true),
            keeps_only_pod: mandate == Mandate::Policy
                && snapshot.survey.size == 1
                && !must_return(),
            first_pods: match mandate {
                Mandate::FirstPods(first_pods) => Some(first_pods),
                Mandate::Own | Mandate::Policy => None,
            },
            now,
        }
    }

    /// Why removing a pod would do harm, if it would. The text completes "Pods that ...".
    pub fn loss(self, pod: &Pod) -> Option<&'static str> {
        if pod.protection.applies_at(self.now) {
            Some("ask not to be evicted")
        } else if pod.protection.has_local_data && !self.moves_local_data {
            Some("have local data, unless moveLocalData is set or they are marked safe to evict,")
        } else {
            None
        }
    }

    /// Why a pod is never moved for the sake of a shape, if that is so. The text completes "Pods that
    /// ...".
    pub(super) fn obstacle(self, spread: &str, pod: &Pod) -> Option<&'static str> {
        let is_kept = self.keeps_only_pod && !pod.protection.is_safe_to_evict;
        match pod.owner_kind() {
            Some(Kind::Job) => Some("belong to a Job"),
            Some(kind) if kind.is_ordinal() => Some("belong to a StatefulSet"),
            _ if self.first_pods.is_some_and(|first| !first.include(spread, pod)) => {
                Some("were placed by their spread")
            }
            _ if pod.has_claim => Some("are bound to a volume"),
            _ => self.loss(pod).or(is_kept
                .then_some("are their workload's only one, unless they are marked safe to evict,")),
        }
    }
}
