//! What the API server is told to leave out while pods do not reach the webhook.
//!
//! An admission policy has no clock and only one parameter, and a webhook's match condition has
//! none. But both can ask the authorizer. So each switch is a service account that does not exist,
//! and it is on while one RoleBinding grants that account a right that means nothing else.
//!
//! That takes one write however many spreads there are. It edits nothing that Helm or a GitOps tool
//! owns, and it works from the moment that an API server starts.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::rbac::v1::{RoleBinding, RoleRef, Subject},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::objects::Id;

/// How long pods are held. The rest of a minute is for a change of leader, and for owners to retry.
pub const LONGEST_HOLD: Duration = Duration::from_secs(30);

/// One switch. The chart's `_admission.tpl` names the same accounts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relief {
    /// The webhook is not called for pods. Each call to one that hangs stalls one of the few
    /// workers that create the pods of all workloads.
    SkipCalls,
    /// No pod is held, unless its spread has `type: Fixed` written.
    ReleaseAll,
    /// The same in one namespace, whose pods are not sent to a webhook that works.
    Release(String),
}

const SKIP_CALLS: &str = "outage.skip-calls";
const RELEASE_ALL: &str = "outage.release-all";
const RELEASE: &str = "outage.release";

impl Relief {
    /// The switches that a RoleBinding turns on.
    pub fn granted_by(binding: &RoleBinding) -> BTreeSet<Self> {
        let read = |subject: &Subject| match subject.name.as_str() {
            SKIP_CALLS => Some(Self::SkipCalls),
            RELEASE_ALL => Some(Self::ReleaseAll),
            RELEASE => subject.namespace.clone().map(Self::Release),
            _ => None,
        };
        binding.subjects.iter().flatten().filter_map(read).collect()
    }

    /// The RoleBinding that turns these on. It has the name of its Role.
    pub fn binding(id: &Id, reliefs: &BTreeSet<Self>) -> RoleBinding {
        let subject = |relief: &Self| {
            let (namespace, name) = match relief {
                Self::SkipCalls => (&id.namespace, SKIP_CALLS),
                Self::ReleaseAll => (&id.namespace, RELEASE_ALL),
                Self::Release(namespace) => (namespace, RELEASE),
            };
            let (kind, namespace) = ("ServiceAccount".into(), Some(namespace.clone()));
            Subject { kind, namespace, name: name.into(), api_group: None }
        };
        RoleBinding {
            metadata: ObjectMeta { name: Some(id.name.clone()), ..ObjectMeta::default() },
            role_ref: RoleRef { kind: "Role".into(), name: id.name.clone(), ..RoleRef::default() },
            subjects: Some(reliefs.iter().map(subject).collect()),
        }
    }
}

/// When each relief that would help is due.
pub struct Reliefs {
    hold: Duration,
    /// `None` before the first step.
    due: Option<BTreeMap<Relief, Instant>>,
}

impl Reliefs {
    pub fn new(hold: Duration) -> Self {
        Self { hold, due: None }
    }

    /// The switches that should be on. `needed` has those that would help, each with when its cause
    /// began as far as we know, and `granted` those that are on.
    pub fn step(
        &mut self,
        needed: impl IntoIterator<Item = (Relief, Instant)>,
        granted: &BTreeSet<Relief>,
        now: Instant,
    ) -> BTreeSet<Relief> {
        // An outage that a new leader finds may be old. It still waits a little, since after a
        // restart of the whole cluster the webhook is only moments behind.
        let hold = if self.due.is_some() { self.hold } else { self.hold / 3 };
        let known = self.due.take().unwrap_or_default();
        let due = self.due.insert(BTreeMap::new());
        for (relief, since) in needed {
            let wait = if relief == Relief::SkipCalls { Duration::ZERO } else { hold };
            let at = known.get(&relief).copied().unwrap_or(since + wait);
            due.insert(relief, at);
        }
        let on = due.iter().filter(|(relief, at)| **at <= now || granted.contains(relief));
        on.map(|(relief, _)| relief.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Relief::*, *};
    use crate::{clock::Clock, testing::FakeClock};

    /// How many switches are on after each step, which comes some seconds after the last.
    fn play<const N: usize>(granted: &[Relief], steps: [(f64, &[Relief]); N]) -> [usize; N] {
        let (mut reliefs, clock) = (Reliefs::new(LONGEST_HOLD), FakeClock::new());
        let mut granted = BTreeSet::from_iter(granted.iter().cloned());
        steps.map(|(seconds, needed)| {
            let now = clock.advance(seconds).instant();
            granted = reliefs.step(needed.iter().map(|one| (one.clone(), now)), &granted, now);
            granted.len()
        })
    }

    #[test]
    fn pods_are_released_after_the_hold_and_held_again_in_the_next_outage() {
        let (up, down): (&[Relief], &[Relief]) = (&[], &[ReleaseAll]);
        let steps =
            [(0., up), (9., down), (29., down), (1., down), (1., up), (1., down), (29., down)];
        assert_eq!(play(&[], steps), [0, 0, 0, 1, 0, 0, 0]);
    }

    #[test]
    fn a_webhook_that_hangs_is_skipped_at_once_and_each_namespace_has_its_own_hold() {
        assert_eq!(play(&[], [(0., &[]), (1., &[SkipCalls, ReleaseAll])]), [0, 1]);
        let both = [Release("a".into()), Release("b".into())];
        let steps = [(0., &both[..0]), (1., &both[..1]), (20., &both), (10., &both), (20., &both)];
        assert_eq!(play(&[], steps), [0, 0, 0, 1, 2]);
    }

    #[test]
    fn a_new_leader_keeps_a_release_and_does_not_begin_the_hold_again() {
        let down: &[Relief] = &[ReleaseAll];
        assert_eq!(play(down, [(0., down), (1., &[])]), [1, 0]);
        assert_eq!(play(&[], [(0., down), (9., down), (1., down)]), [0, 0, 1]);
    }

    #[test]
    fn a_binding_is_read_as_it_was_written() {
        let all = BTreeSet::from([SkipCalls, ReleaseAll, Release("shop".into())]);
        assert_eq!(Relief::granted_by(&Relief::binding(&Id::new("ours", "outage"), &all)), all);
    }
}
