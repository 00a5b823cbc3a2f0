//! When a move may start, when a wait is a stall, and how often a waiting Rebalancer looks again.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    Cluster, DRAIN_TIMED_OUT, Ready, RebalancerPhase,
    RebalancerReason::{self, *},
    Step,
    window::next_opening,
};
use crate::{
    clock::{Clock, Steady},
    drain::DrainPhase,
    objects::Pod,
};

const DEFAULT_MIN_READY_SECONDS: i32 = 30;
/// The shortest pause before looking again at an obstacle whose end no watch reports.
pub(super) const RECHECK: Duration = Duration::from_secs(3);
const LONGEST_RECHECK: Duration = Duration::from_secs(30);
/// Between those bounds, the pause is the time waited so far divided by this. Backing off then delays
/// a move by at most 5% of its wait, and reconciles for other causes do not lengthen the pause.
const RECHECKS_PER_WAIT: u32 = 20;

#[derive(Default)]
pub(super) struct Pacing {
    calm: Steady<Calm>,
    progress: Steady<Progress>,
    wait: Option<Wait>,
}

/// What must stay the same for `minReadySeconds` before a move starts.
#[derive(Default, PartialEq)]
pub(super) struct Calm {
    /// The UIDs of the ready pods.
    ready: BTreeSet<String>,
    spread_generation: i64,
}

impl Calm {
    pub(super) fn of(pods: &[&Pod], spread_generation: i64) -> Self {
        let ready = pods.iter().filter(|pod| pod.is_ready()).map(|pod| pod.uid.clone()).collect();
        Self { ready, spread_generation }
    }
}

/// A change of any of these counts as progress.
#[derive(Default, PartialEq)]
struct Progress {
    moved: i32,
    drain_phase: Option<DrainPhase>,
    /// The moves granted to all Rebalancers, while this one waits for its turn.
    moves_granted: u64,
}

/// An obstacle that the Rebalancer polls.
struct Wait {
    reason: RebalancerReason,
    since: Instant,
}

impl<C: Clock> Step<'_, C> {
    /// Whether a move may start now: within a window, after any backoff, and once `calm`, if the move
    /// needs any, has lasted for `minReadySeconds`.
    pub(super) fn may_start(&mut self, calm: Option<Calm>) -> Result<(), Ready> {
        let (now, period, status) = (self.now, self.calm_period(), &mut self.status);
        if let Some(opens) = next_opening(self.spec.windows.as_deref().unwrap_or_default(), now) {
            self.clock.requeue_by(now, Some(opens));
            status.streak = None;
            return Err(Ready::yes(OutsideWindow, format!("The next window opens at {opens}")));
        }
        status.not_before.take_if(|time| time.0 <= now);
        if let Some(Time(time)) = status.not_before {
            self.clock.requeue_by(now, Some(time));
            let setback = status.last_setback.as_deref();
            let cause = setback.map(|why| format!(": {why}")).unwrap_or_default();
            let why = format!("The last move did no good{cause}; the next is not before {time}");
            return Err(if setback == Some(DRAIN_TIMED_OUT) {
                Ready::no(DrainTimedOut, why)
            } else {
                Ready::yes(BackingOff, why)
            });
        }
        if calm.is_none_or(|calm| self.memory.pacing.calm.has_lasted(calm, period, self.clock)) {
            return Ok(());
        }
        let why = format!("The next move starts after {} s without a change", period.as_secs());
        Err(Ready::yes(AwaitingCalm, why))
    }

    /// Turns a wait into `Stalled` once it has taken longer than an autoscaler would need for a node.
    pub(super) fn detect_stall(&mut self, verdict: Ready, cluster: Cluster) -> Ready {
        let limit = cluster.node_wait + self.calm_period();
        let (status, pacing) = (&self.status, &mut self.memory.pacing);
        if !verdict.reason.keeps_calm() {
            pacing.calm.reset();
        }
        let drain_phase = status.drain.as_ref().map(|drain| drain.phase);
        let has_work = verdict.holds && (drain_phase.is_some() || status.remaining > 0);
        let has_own_timeout = match drain_phase {
            Some(phase) => phase == DrainPhase::Draining,
            None => status.surge.is_some(),
        };
        if !has_work || has_own_timeout || verdict.reason.is_expected_wait() {
            pacing.progress.reset();
            return verdict;
        }
        let moves_granted =
            if verdict.reason == AwaitingBudget { cluster.moves_granted } else { 0 };
        let progress = Progress { moved: status.moved, drain_phase, moves_granted };
        if !pacing.progress.has_lasted(progress, limit, self.clock) {
            return verdict;
        }
        let Ready { reason, message, .. } = verdict;
        Ready::no(Stalled, format!("No progress for {limit:?}. {reason}: {message}"))
    }

    pub(super) fn phase(&self, ready: &Ready) -> RebalancerPhase {
        // Completed is final, also while the drain of a pod that came back is undone.
        if ready.reason == Completed || self.status.is_completed() {
            RebalancerPhase::Completed
        } else if !ready.holds {
            RebalancerPhase::Blocked
        } else if self.status.moves() > 0 {
            RebalancerPhase::Moving
        } else {
            ready.reason.resting_phase()
        }
    }

    /// Asks for another reconcile if the step needs a recheck: soon at first, and less often the
    /// longer `reason` has been the same.
    pub(super) fn schedule_recheck(&mut self, reason: RebalancerReason) {
        let (wait, now) = (&mut self.memory.pacing.wait, self.clock.instant());
        if !self.needs_recheck {
            *wait = None;
            return;
        }
        wait.take_if(|wait| wait.reason != reason);
        let waited = now.duration_since(wait.get_or_insert(Wait { reason, since: now }).since);
        self.clock.requeue_in((waited / RECHECKS_PER_WAIT).clamp(RECHECK, LONGEST_RECHECK));
    }

    fn calm_period(&self) -> Duration {
        let seconds = self.spec.min_ready_seconds.unwrap_or(DEFAULT_MIN_READY_SECONDS);
        Duration::from_secs(seconds.unsigned_abs().into())
    }
}
