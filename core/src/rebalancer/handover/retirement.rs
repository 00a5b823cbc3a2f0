//! One move of a handover, from its drain until the source has removed the pod.

use super::Side;
use crate::{
    api::to_i32,
    clock::Clock,
    drain::{Drain, DrainPhase},
    objects::{Pod, Workload},
    rebalancer::{Intent, Ready, Step},
};

/// How far the source has got with removing the pod of a drain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retirement {
    pub intent: Intent,
    /// What to do once the drain is in the phase `Removing`.
    pub removal: Removal,
    is_lowered: bool,
    /// Whether the size was lowered, and the source removed another pod in place of the drained pod.
    has_lost_other_pod: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    /// Lower the source's size by one.
    Lower,
    /// Delete the pod. A StatefulSet keeps a pod beyond its size while a lower ordinal is not ready.
    Delete,
    Wait,
}

impl Retirement {
    /// `old` is the source as the cache has it. `live` is the source as just read from the API server,
    /// unless something else manages its size.
    pub fn new(
        drain: &Drain,
        old: Option<Side<'_>>,
        live: Option<&Workload>,
        chosen: Option<&Pod>,
    ) -> Self {
        let is_replaced = old.is_none_or(|old| old.pods.iter().all(|pod| pod.uid != drain.uid));
        let Some((old, live)) = old.zip(live) else {
            let intent = Intent { is_wanted: false, is_replaced };
            return Self {
                intent,
                removal: Removal::Wait,
                is_lowered: false,
                has_lost_other_pod: false,
            };
        };
        let is_lowered = drain.replicas.is_some_and(|before| to_i32(live.size) < before);
        let is_cache_current = old.workload.size == live.size;
        let has_lost_other_pod = is_lowered
            && is_cache_current
            && old.is_settled()
            && old.active().any(|pod| pod.uid == drain.uid);
        // Once the size is lowered there is no way back, unless another pod went in this pod's place.
        let is_wanted = if is_lowered {
            !has_lost_other_pod
        } else {
            is_cache_current && chosen.is_some_and(|pod| pod.uid == drain.uid)
        };
        let removal = if !is_lowered {
            Removal::Lower
        } else if old.target.kind.is_ordinal() && live.settled {
            Removal::Delete
        } else {
            Removal::Wait
        };
        Self { intent: Intent { is_wanted, is_replaced }, removal, is_lowered, has_lost_other_pod }
    }
}

impl<C: Clock> Step<'_, C> {
    /// Whether the size may be lowered now. Someone may have raised it since the drain recorded it, and
    /// the size must be in the status before it is lowered. So a new size is only recorded.
    pub fn may_lower(&self, drain: &mut Drain, live: &Workload) -> bool {
        let size = Some(to_i32(live.size));
        let is_recorded = drain.replicas == size;
        drain.replicas = size;
        is_recorded
    }

    /// Asks for the reconcile that follows an attempt to lower the size. The drain has a message if
    /// the API server refused.
    pub fn requeue_after_lowering(&mut self, drain: &Drain) {
        if drain.message.is_some() {
            self.needs_recheck = true;
        } else {
            self.clock.requeue_now();
        }
    }

    /// Ends a move whose drain has finished. `is_refused` says whether the drain was undone because a
    /// disruption budget kept refusing.
    pub fn end_handover(
        &mut self,
        mut drain: Drain,
        retirement: Retirement,
        is_refused: bool,
    ) -> Ready {
        // If the size is as it was, someone else removed the pod, and the move counts as withdrawn.
        if !retirement.is_lowered {
            drain.phase = DrainPhase::Undoing;
        }
        let setback = if retirement.has_lost_other_pod {
            Some("its owner removed another pod, undrained")
        } else if is_refused {
            Some("its budget would not let it go")
        } else {
            None
        };
        self.finish(&drain, setback)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        objects::{Kind, Target},
        testing::{at, owner, pod},
    };

    /// The source has one pod, which is being drained.
    fn decide(kind: Kind, recorded: i32, cached: u64, live: Option<u64>) -> (bool, Removal) {
        let (pod, target) = (&pod("p", "a"), &Target { kind, name: "old".into() });
        let drain =
            Drain { replicas: Some(recorded), ..Drain::new(pod, DrainPhase::Removing, at(0)) };
        let old = Side { target, workload: &owner(cached), pods: &[pod] };
        let found = Retirement::new(&drain, Some(old), live.map(owner).as_ref(), Some(pod));
        (found.intent.is_wanted, found.removal)
    }

    #[test]
    fn the_size_is_lowered_once_and_only_while_it_is_ours_and_the_cache_is_current() {
        assert_eq!(decide(Kind::Deployment, 1, 1, Some(1)), (true, Removal::Lower));
        assert_eq!(decide(Kind::Deployment, 1, 1, Some(0)), (true, Removal::Wait));
        assert_eq!(decide(Kind::StatefulSet, 1, 0, Some(0)), (true, Removal::Delete));
        assert_eq!(decide(Kind::Deployment, 1, 1, None), (false, Removal::Wait));
        assert!(!decide(Kind::Deployment, 1, 1, Some(2)).0, "the cache is behind");
        assert!(!decide(Kind::Deployment, 2, 1, Some(1)).0, "another pod has gone");
    }
}
