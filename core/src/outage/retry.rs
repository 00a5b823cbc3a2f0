//! Getting owners to retry the pods that were held.
//!
//! While the webhook is down the admission policy refuses a target's pods, and their owner backs
//! off for up to 1,000 s. So an owner that is stuck short of pods is nudged whenever the way may
//! have cleared: the webhook is back, the hold has ended, or the spread was edited or paused.

use std::{collections::BTreeSet, time::Duration};

use super::Relief;
use crate::{
    clock::{Clock, Steady},
    objects::{Kind, Workload},
    placement::TargetView,
    spread::Spread,
};

/// How long an owner must make no progress before each nudge.
const INTERVAL: Duration = Duration::from_secs(2);
/// A retry can still meet a replica that is not back yet.
const NUDGES_PER_RECOVERY: u8 = 3;

/// Whether new pods get past admission. All spreads share one.
#[derive(Default)]
pub struct Probe {
    /// False at first: an outage may have ended while no controller was running.
    is_up: bool,
    reliefs: BTreeSet<Relief>,
    /// Counts the changes that may have let pods through.
    recoveries: u64,
}

impl Probe {
    pub fn answer(&mut self, is_up: bool) {
        self.recoveries += u64::from(is_up && !self.is_up);
        self.is_up = is_up;
    }

    /// Takes the switches that are on.
    pub fn note_reliefs(&mut self, reliefs: &BTreeSet<Relief>) {
        if self.reliefs != *reliefs {
            self.reliefs = reliefs.clone();
            self.recoveries += 1;
        }
    }

    /// Notes that a [Role](super::hold) was written. A pause frees pods only once it has been.
    pub fn note_role(&mut self) {
        self.recoveries += u64::from(!self.is_up);
    }

    fn admits_pods_of(&self, spread: &Spread) -> bool {
        let is_released = self.reliefs.contains(&Relief::ReleaseAll);
        let layout = spread.in_force();
        self.is_up || layout.is_some_and(|one| one.is_paused || (is_released && !one.is_fixed))
    }
}

#[derive(Default)]
pub struct Retry {
    /// How many pods are missing.
    missing: Steady<u64>,
    /// The count of recoveries and the spread's generation, when we last began to nudge.
    occasion: (u64, i64),
    nudges_left: u8,
}

impl Retry {
    /// The owners that are short of pods and have made no progress for an interval.
    pub fn stalled<'a>(
        &mut self,
        kind: &Kind,
        view: &'a TargetView,
        clock: &impl Clock,
    ) -> Vec<&'a Workload> {
        // Only a ReplicaSet says that it was refused. The others may just be taking their time.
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
            self.missing.reset();
            self.missing.has_lasted(missing, INTERVAL, clock);
            return short;
        }
        Vec::new()
    }

    /// Whether to nudge the stalled owners now.
    pub fn nudges(&mut self, probe: &Probe, spread: &Spread) -> bool {
        let (may_succeed, generation) = (probe.admits_pods_of(spread), spread.generation);
        if may_succeed && self.occasion != (probe.recoveries, generation) {
            (self.occasion, self.nudges_left) =
                ((probe.recoveries, generation), NUDGES_PER_RECOVERY);
        }
        let nudges = may_succeed && self.nudges_left > 0;
        self.nudges_left -= u8::from(nudges);
        nudges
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
        let (mut retry, mut probe) = (Retry::default(), Probe::default());
        let nudges = [(false, 1), (true, 1), (true, 1), (true, 2), (false, 2), (true, 2)].map(
            |(is_up, generation)| {
                probe.answer(is_up);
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
                (Retry::default(), Probe::default(), spread("-"));
            let layout = Arc::get_mut(spread.layout.as_mut().unwrap()).unwrap();
            (layout.is_fixed, layout.is_paused) = (is_fixed, is_paused);
            let mut count = |probe: &Probe| (0..9).filter(|_| retry.nudges(probe, &spread)).count();
            let at_first = count(&probe);
            probe.note_role();
            let after_role = count(&probe);
            probe.note_reliefs(&[Relief::ReleaseAll].into());
            [at_first, after_role, count(&probe)]
        };
        assert_eq!(
            [play(false, false), play(true, false), play(true, true)],
            [[0, 0, 3], [0; 3], [3; 3]]
        );
    }
}
