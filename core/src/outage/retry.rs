//! Getting owners to retry the pods that were held.
//!
//! While the webhook is down the admission policy refuses a target's pods, and their owner backs
//! off for up to 1,000 s. A change to the owner makes its controller try again at once, and we call
//! that a nudge. An owner that is stuck short of pods is nudged whenever its pods may now be admitted:
//! the webhook is back, the hold was lifted, or the spread was edited or paused.

use std::{collections::BTreeSet, time::Duration};

use super::Switch;
use crate::{
    clock::{Clock, Steady},
    objects::{Kind, Workload},
    placement::TargetView,
    spread::{Layout, Spread},
};

/// How long an owner must make no progress before each nudge.
const INTERVAL: Duration = Duration::from_secs(2);
/// One nudge is not enough, since the retry can meet a webhook replica that is not back yet.
const NUDGES_PER_RECOVERY: u8 = 3;

/// Whether new pods get past admission, and how often that may have changed for the better. The
/// controller keeps one for all spreads.
#[derive(Default)]
pub struct Recoveries {
    /// False at first, because an outage may have ended while no controller was running.
    is_up: bool,
    switches: BTreeSet<Switch>,
    /// Counts the changes that may have let pods through.
    recoveries: u64,
}

impl Recoveries {
    /// Notes whether the API server reaches the webhook.
    pub fn note_reachable(&mut self, is_up: bool) {
        if is_up && !self.is_up {
            self.recoveries += 1;
        }
        self.is_up = is_up;
    }

    /// Notes which switches are on.
    pub fn note_switches(&mut self, switches: &BTreeSet<Switch>) {
        if self.switches != *switches {
            self.switches = switches.clone();
            self.recoveries += 1;
        }
    }

    /// Notes that a [Role](super::role) was written. In an outage, the pods of a spread that was
    /// paused get through only after that write.
    pub fn note_role(&mut self) {
        if !self.is_up {
            self.recoveries += 1;
        }
    }

    fn admits_pods_of(&self, spread: &Spread) -> bool {
        let is_lifted = self.switches.contains(&Switch::LiftAll);
        let is_exempt = |layout: &Layout| layout.is_paused || (is_lifted && !layout.is_fixed);
        self.is_up || spread.in_force().is_some_and(|layout| is_exempt(layout))
    }
}

/// When to nudge the owners of one spread's pods.
#[derive(Default)]
pub struct Retry {
    /// How many pods the owners lack, and since when that number has not changed.
    missing: Steady<u64>,
    /// What the present round of nudges is for.
    occasion: Occasion,
    nudges_left: u8,
}

/// A change of either number is a reason for a new round of nudges.
#[derive(Default, PartialEq)]
struct Occasion {
    recoveries: u64,
    /// The spread's generation.
    generation: i64,
}

impl Retry {
    /// The owners that are short of pods and have made no progress for an interval.
    pub fn stalled<'a>(
        &mut self,
        kind: &Kind,
        view: &'a TargetView,
        clock: &impl Clock,
    ) -> Vec<&'a Workload> {
        // Only a ReplicaSet reports that its pods were refused. Any other owner may have been
        // refused, unless it makes its pods in order and is waiting for one to become ready.
        let awaits_a_pod =
            |owner: &Workload| owner.ordered && view.pods().any(|pod| pod.ready_since.is_none());
        let suspects = view
            .owners()
            .filter(|owner| owner.failing || (*kind != Kind::ReplicaSet && !awaits_a_pod(owner)));
        let short: Vec<_> = suspects.filter(|owner| owner.counted < owner.wants).collect();
        let missing = short.iter().map(|owner| owner.wants - owner.counted).sum();
        if missing == 0 {
            self.missing.reset();
            self.nudges_left = 0;
        } else if self.missing.has_lasted(missing, INTERVAL, clock) {
            // These two calls begin the next interval, and ask for a reconcile at its end.
            self.missing.reset();
            self.missing.has_lasted(missing, INTERVAL, clock);
            return short;
        }
        Vec::new()
    }

    /// Whether to nudge the stalled owners now. A yes uses up one of the round's nudges.
    pub fn nudges(&mut self, probe: &Recoveries, spread: &Spread) -> bool {
        if !probe.admits_pods_of(spread) {
            return false;
        }
        let occasion = Occasion { recoveries: probe.recoveries, generation: spread.generation };
        if self.occasion != occasion {
            self.occasion = occasion;
            self.nudges_left = NUDGES_PER_RECOVERY;
        }
        if self.nudges_left == 0 {
            return false;
        }
        self.nudges_left -= 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::testing::{FakeClock, owner, spread};

    #[test]
    fn an_owner_is_stalled_once_per_interval_without_progress() {
        let (mut retry, clock) = (Retry::default(), FakeClock::new());
        let stalled = [(0.0, 1), (1.0, 1), (1.0, 2), (2.0, 2), (1.0, 2), (1.0, 2), (9.0, 3)].map(
            |(seconds, counted)| {
                let owners = vec![Workload { counted, failing: true, ..owner(3) }.into()];
                let view = TargetView { owners, ..TargetView::default() };
                retry.stalled(&Kind::ReplicaSet, &view, clock.advance(seconds)).len()
            },
        );
        assert_eq!(stalled, [0, 0, 0, 1, 0, 1, 0]);
    }

    #[test]
    fn three_nudges_follow_each_recovery_and_each_edit() {
        let (mut retry, mut probe) = (Retry::default(), Recoveries::default());
        let nudges = [(false, 1), (true, 1), (true, 1), (true, 2), (false, 2), (true, 2)].map(
            |(is_up, generation)| {
                probe.note_reachable(is_up);
                let spread = Spread { generation, ..spread("-") };
                (0..9).filter(|_| retry.nudges(&probe, &spread)).count()
            },
        );
        assert_eq!(nudges, [0, 3, 0, 3, 0, 3]);
    }

    #[test]
    fn in_an_outage_owners_are_nudged_after_whatever_frees_their_pods() {
        let play = |is_fixed, is_paused| {
            let (mut retry, mut probe, mut spread) =
                (Retry::default(), Recoveries::default(), spread("-"));
            let layout = Arc::get_mut(spread.layout.as_mut().unwrap()).unwrap();
            (layout.is_fixed, layout.is_paused) = (is_fixed, is_paused);
            let mut count =
                |probe: &Recoveries| (0..9).filter(|_| retry.nudges(probe, &spread)).count();
            let at_first = count(&probe);
            probe.note_role();
            let after_role = count(&probe);
            probe.note_switches(&[Switch::LiftAll].into());
            [at_first, after_role, count(&probe)]
        };
        assert_eq!(
            [play(false, false), play(true, false), play(true, true)],
            [[0, 0, 3], [0; 3], [3; 3]]
        );
    }
}
