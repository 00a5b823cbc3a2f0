//! One spread's part in the [lessons](super::lessons) of its SpreadPolicy.
//!
//! While a pool has no usable node, the breakers of the policy's spreads act as one. While it has a
//! node, whether a pod runs there depends on the pod, so each breaker closes and probes by itself.

use super::{
    Facts,
    breaker::{Breaker, Closure, Probe, has_nodes},
    lessons::{Lesson, Pool},
    room::Room,
};
use crate::{
    api::{SchedulableReason, SharedReason, SubsetCondition, SubsetStatus},
    condition::Verdict,
};

/// What a closure has to do with the policy's other spreads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sharing {
    /// It closes no other spread's subset, and no other spread's pod ends it.
    Own,
    /// The same, and it stays so if the pool empties, since the pool's nodes would not take the pod.
    Misfit,
    /// It is put down to the pool's lack of nodes.
    Shared,
}

impl Sharing {
    pub fn of(entry: &SubsetStatus) -> Self {
        match entry.condition(SubsetCondition::SHARED) {
            None => Self::Own,
            Some(condition) if condition.holds() => Self::Shared,
            Some(_) => Self::Misfit,
        }
    }

    pub fn verdict(self) -> Option<Verdict<SharedReason>> {
        match self {
            Self::Own => None,
            Self::Misfit => Some(Verdict::no(
                SharedReason::PodDoesNotFit,
                "When it last had nodes, none of them could hold this workload's pod",
            )),
            Self::Shared => Some(Verdict::yes(
                SharedReason::PoolEmpty,
                "It is closed in the SpreadPolicy's other spreads too, and one probe serves them all",
            )),
        }
    }
}

impl Breaker {
    /// Follows the lesson about a pool that has no usable node. Returns whether that has closed the
    /// subset, or has called off its probe.
    pub(super) fn follow(&mut self, facts: &Facts<'_, '_>) -> bool {
        let Some(lesson) = self.lesson(facts).filter(|_| !has_nodes(facts, self.subset)) else {
            return false;
        };
        let Some(closure) = self.closures.get_mut(&None) else {
            let why = Verdict::no(SchedulableReason::LearnedFromPolicy, &lesson.message);
            let condition = SubsetCondition::new(why, lesson.since);
            let closure = Closure { condition, probe: Probe::NotYet, sharing: Sharing::Shared };
            self.closures = [(None, closure)].into();
            return true;
        };
        let advice = lesson.advice(&facts.spread.id, Some(closure));
        if advice.is_probe_surplus || (closure.probe == Probe::Allowed && !advice.may_probe) {
            closure.probe = Probe::NotYet;
        }
        advice.is_probe_surplus
    }

    /// Decides whether the closure is shared, and whether its probe must wait for an offer. If it is
    /// shared and another spread has reopened the subset, that counts as proof in `room`.
    pub(super) fn share(&mut self, facts: &Facts<'_, '_>, room: &mut Room) {
        let (lesson, subset) = (self.lesson(facts), self.subset);
        let Some(closure) = self.closures.get_mut(&None) else { return };
        if Pool::of(facts.layout, subset).is_none() {
            closure.sharing = Sharing::Own;
            return;
        }
        let advice = lesson.map(|lesson| lesson.advice(&facts.spread.id, Some(closure)));
        let is_empty = !has_nodes(facts, subset);
        let has_recovered = !is_empty && advice.is_some_and(|advice| advice.has_recovered);
        // An autoscaler may size a node to the probe. So a node that is too small speaks only against
        // a workload whose own pod has failed.
        let may_fit = closure.is_learned() || facts.has_node(Some(subset));
        closure.sharing = match closure.sharing {
            _ if closure.condition.has_reason(SchedulableReason::PodsRefused) => Sharing::Own,
            Sharing::Shared if may_fit || !has_recovered => Sharing::Shared,
            _ if !is_empty && may_fit => Sharing::Own,
            _ if !is_empty => Sharing::Misfit,
            Sharing::Own if closure.is_learned() && lesson.is_some() => Sharing::Shared,
            Sharing::Own if speaks_for_pool(facts, closure, room) => Sharing::Shared,
            unchanged => unchanged,
        };
        let is_shared = closure.sharing == Sharing::Shared;
        room.is_proven |= is_shared && has_recovered;
        if is_empty && (is_shared || lesson.is_some()) {
            self.has_offer = Some(advice.is_some_and(|advice| advice.may_probe));
        }
    }

    fn lesson<'a>(&self, facts: &Facts<'a, '_>) -> Option<&'a Lesson> {
        facts.lessons.about(&Pool::of(facts.layout, self.subset)?)
    }
}

/// Whether a closure shows that no node comes to a pool which has none.
///
/// The pod must have had the whole wait, which a Job's deadline or an early closure cuts short, and the
/// pool must have gained no room since. If no node of the cluster would take the pod, the pod itself is
/// the likelier cause.
fn speaks_for_pool(facts: &Facts<'_, '_>, closure: &Closure, room: &Room) -> bool {
    let mut places = (0..facts.layout.subsets.len()).map(Some).chain([None]);
    closure.condition.has_reason(SchedulableReason::PodUnschedulable)
        && facts.wait() == facts.layout.strategy.wait
        && !room.has_news
        && places.any(|place| facts.has_node(place))
}
