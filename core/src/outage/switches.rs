//! The switches by which the controller lifts the hold, and stops the calls to a webhook that hangs.
//!
//! An admission policy has no clock and only one parameter, and a webhook's match condition has
//! neither. But both can ask the authorizer. So each switch is a service account that does not exist.
//! The switch is on while one RoleBinding grants that account a right that means nothing else.
//!
//! Setting the switches takes one write however many spreads there are. It edits nothing that Helm
//! or a GitOps tool owns, and it works from the moment that an API server starts.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::rbac::v1::{RoleBinding, RoleRef, Subject},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::objects::Id;

/// How long pods are held by default. They are to exist a minute after an outage began, and the rest
/// of that minute is for a change of leader, and for their owners to retry.
pub const LONGEST_HOLD: Duration = Duration::from_secs(30);

/// One switch. The chart's `_admission.tpl` asks the authorizer about the same accounts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Switch {
    /// The webhook is not called for pods. Each call to a webhook that hangs would stall one of the
    /// few workers that create the pods of all workloads.
    SkipCalls,
    /// No pod is held, unless its spread has `type: Fixed` written.
    LiftAll,
    /// The hold is lifted in this one namespace, whose pods are not sent to a webhook that works.
    Lift(String),
}

const SKIP_CALLS: &str = "outage.skip-calls";
const LIFT_ALL: &str = "outage.release-all";
const LIFT: &str = "outage.release";

impl Switch {
    /// The switches that a RoleBinding turns on.
    pub fn granted_by(binding: &RoleBinding) -> BTreeSet<Self> {
        let read = |subject: &Subject| match subject.name.as_str() {
            SKIP_CALLS => Some(Self::SkipCalls),
            LIFT_ALL => Some(Self::LiftAll),
            LIFT => subject.namespace.clone().map(Self::Lift),
            _ => None,
        };
        binding.subjects.iter().flatten().filter_map(read).collect()
    }

    /// The RoleBinding that turns these switches on. It has the same name as the Role that it binds.
    pub fn binding(id: &Id, switches: &BTreeSet<Self>) -> RoleBinding {
        let subject = |switch: &Self| {
            let (namespace, name) = match switch {
                Self::SkipCalls => (&id.namespace, SKIP_CALLS),
                Self::LiftAll => (&id.namespace, LIFT_ALL),
                Self::Lift(namespace) => (namespace, LIFT),
            };
            let (kind, namespace) = ("ServiceAccount".into(), Some(namespace.clone()));
            Subject { kind, namespace, name: name.into(), api_group: None }
        };
        RoleBinding {
            metadata: ObjectMeta { name: Some(id.name.clone()), ..ObjectMeta::default() },
            role_ref: RoleRef { kind: "Role".into(), name: id.name.clone(), ..RoleRef::default() },
            subjects: Some(switches.iter().map(subject).collect()),
        }
    }
}

/// Remembers when each switch that would help is to be turned on.
pub struct SwitchSchedule {
    longest_hold: Duration,
    /// `None` before the first step.
    due: Option<BTreeMap<Switch, Instant>>,
}

impl SwitchSchedule {
    pub fn new(longest_hold: Duration) -> Self {
        Self { longest_hold, due: None }
    }

    /// Returns the switches that should be on. `needed` has the switches that would help, each with
    /// the time at which its cause began. `granted` has the switches that are on.
    pub fn step(
        &mut self,
        needed: impl IntoIterator<Item = (Switch, Instant)>,
        granted: &BTreeSet<Switch>,
        now: Instant,
    ) -> BTreeSet<Switch> {
        // An outage that a new leader finds may be old. The leader still waits a little, since after
        // a restart of the whole cluster the webhook is only moments behind the controller.
        let is_new_leader = self.due.is_none();
        let hold = if is_new_leader { self.longest_hold / 3 } else { self.longest_hold };
        let known = self.due.take().unwrap_or_default();
        let due = self.due.insert(BTreeMap::new());
        for (switch, since) in needed {
            let wait = if switch == Switch::SkipCalls { Duration::ZERO } else { hold };
            let at = known.get(&switch).copied().unwrap_or(since + wait);
            due.insert(switch, at);
        }
        let on = due.iter().filter(|(switch, at)| **at <= now || granted.contains(switch));
        on.map(|(switch, _)| switch.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Switch::*, *};
    use crate::{clock::Clock, testing::FakeClock};

    /// How many switches are on after each step, which comes some seconds after the last.
    fn play<const N: usize>(granted: &[Switch], steps: [(f64, &[Switch]); N]) -> [usize; N] {
        let (mut schedule, clock) = (SwitchSchedule::new(LONGEST_HOLD), FakeClock::new());
        let mut granted = BTreeSet::from_iter(granted.iter().cloned());
        steps.map(|(seconds, needed)| {
            let now = clock.advance(seconds).instant();
            granted = schedule.step(needed.iter().map(|one| (one.clone(), now)), &granted, now);
            granted.len()
        })
    }

    #[test]
    fn the_hold_is_lifted_and_begins_again_in_the_next_outage() {
        let (up, down): (&[Switch], &[Switch]) = (&[], &[LiftAll]);
        let steps =
            [(0., up), (9., down), (29., down), (1., down), (1., up), (1., down), (29., down)];
        assert_eq!(play(&[], steps), [0, 0, 0, 1, 0, 0, 0]);
    }

    #[test]
    fn a_webhook_that_hangs_is_skipped_at_once_and_each_namespace_has_its_own_hold() {
        assert_eq!(play(&[], [(0., &[]), (1., &[SkipCalls, LiftAll])]), [0, 1]);
        let both = [Lift("a".into()), Lift("b".into())];
        let steps = [(0., &both[..0]), (1., &both[..1]), (20., &both), (10., &both), (20., &both)];
        assert_eq!(play(&[], steps), [0, 0, 0, 1, 2]);
    }

    #[test]
    fn a_new_leader_keeps_the_hold_lifted_and_does_not_begin_it_again() {
        let down: &[Switch] = &[LiftAll];
        assert_eq!(play(down, [(0., down), (1., &[])]), [1, 0]);
        assert_eq!(play(&[], [(0., down), (9., down), (1., down)]), [0, 0, 1]);
    }

    #[test]
    fn a_binding_is_read_as_it_was_written() {
        let all = BTreeSet::from([SkipCalls, LiftAll, Lift("shop".into())]);
        assert_eq!(Switch::granted_by(&Switch::binding(&Id::new("ours", "outage"), &all)), all);
    }
}
