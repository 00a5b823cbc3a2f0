//! Getting owners to retry after a webhook outage.
//!
//! While the webhook is down the admission policy refuses a target's pods, and their owner backs
//! off for up to 1,000 s. So while an owner is stuck short of pods we ask whether the API server
//! can reach the webhook, and nudge the owner when it can again. An edit of the spread may have
//! mended a patch that got pods refused, so it is followed by a nudge too.

use std::time::Duration;

use crate::{
    clock::{Clock, Steady},
    objects::{Kind, Workload},
    placement::TargetView,
};

/// How long an owner must make no progress before each nudge.
const INTERVAL: Duration = Duration::from_secs(2);
/// A retry can still meet a replica that is not back yet.
const NUDGES_PER_RECOVERY: u8 = 3;

/// Whether the webhook answers. All spreads share one.
#[derive(Default)]
pub struct Probe {
    /// False at first: an outage may have ended while no controller was running.
    is_up: bool,
    recoveries: u64,
}

impl Probe {
    pub fn answer(&mut self, is_up: bool) {
        self.recoveries += u64::from(is_up && !self.is_up);
        self.is_up = is_up;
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

    /// Whether to nudge the stalled owners now. No pod is held for a spread that `is_paused`.
    pub fn nudges(&mut self, probe: &Probe, generation: i64, is_paused: bool) -> bool {
        let may_succeed = probe.is_up || is_paused;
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
    use super::*;
    use crate::testing::{FakeClock, owner};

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
                (0..9).filter(|_| retry.nudges(&probe, generation, false)).count()
            },
        );
        assert_eq!(nudges, [0, 3, 0, 3, 0, 3]);
    }
}
