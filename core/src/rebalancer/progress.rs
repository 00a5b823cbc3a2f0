//! What both modes share: who may act, when a move may start, and what its end leaves in the status.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Rebalancer, RebalancerPhase, RebalancerSpec, RebalancerStatus, restore::backoff};
use crate::{
    api::stored_time,
    clock::{Clock, Steady},
    condition::Verdict,
    drain::{Drain, DrainPhase},
    event::Event,
    objects::{Pod, Target},
};

const DEFAULT_MIN_READY_SECONDS: i32 = 30;

#[derive(Default)]
pub struct Pacing {
    /// The ready pods and the generation that have made a move possible.
    calm: Steady<(BTreeSet<String>, i64)>,
    /// The moves so far, and the present one's phase.
    progress: Steady<(i32, Option<DrainPhase>)>,
}

impl Pacing {
    /// Whether a move may start now: after any backoff, and once these pods and this `generation`
    /// have been as they are for long enough.
    pub fn await_calm(
        &mut self,
        (spec, status): (&RebalancerSpec, &mut RebalancerStatus),
        (pods, generation): (&[&Pod], i64),
        (now, clock): (Timestamp, &impl Clock),
    ) -> Result<(), Verdict> {
        status.not_before.take_if(|time| time.0 <= now);
        if let Some(Time(time)) = status.not_before {
            clock.requeue_by(now, Some(time));
            let why = format!("The last move did no good; the next is not before {time}");
            return Err(Verdict::yes("BackingOff", why));
        }
        let ready = pods.iter().filter(|pod| pod.is_ready()).map(|pod| pod.uid.clone()).collect();
        if self.calm.has_lasted((ready, generation), calm(spec), clock) {
            return Ok(());
        }
        let why = format!("The next move starts after {} s without a change", calm(spec).as_secs());
        Err(Verdict::yes("AwaitingCalm", why))
    }

    /// Sets the phase, and returns the `Ready` condition for a reconcile that ended with `verdict`.
    pub fn conclude(
        &mut self,
        (spec, status): (&RebalancerSpec, &mut RebalancerStatus),
        mut verdict: Verdict,
        node_wait: Duration,
        clock: &impl Clock,
    ) -> Verdict {
        if !["AwaitingCalm", "DisruptionBudget"].contains(&verdict.reason) {
            self.calm.reset();
        }
        // Any wait is a stall once it has taken longer than an autoscaler would. A drain has its
        // own timeout, and a backoff has been reported as a failed move.
        let (phase, patience) =
            (status.drain.as_ref().map(|drain| drain.phase), node_wait + calm(spec));
        let has_work = verdict.holds && (phase.is_some() || status.remaining > 0);
        let is_excused = ["Paused", "Completed", "BackingOff"].contains(&verdict.reason);
        if !has_work || is_excused || phase == Some(DrainPhase::Draining) {
            self.progress.reset();
        } else if self.progress.has_lasted((status.moved, phase), patience, clock) {
            let Verdict { reason, message, .. } = verdict;
            let why = format!("No progress for {patience:?}. {reason}: {message}");
            verdict = Verdict::no("Stalled", why);
        }
        status.phase = Some(match verdict.reason {
            // It is final, also while a pod that came back is undone.
            reason if reason == "Completed" || status.is_completed() => RebalancerPhase::Completed,
            _ if !verdict.holds => RebalancerPhase::Blocked,
            _ if phase.is_some() => RebalancerPhase::Moving,
            "InShape" => RebalancerPhase::Idle,
            "Paused" => RebalancerPhase::Paused,
            _ => RebalancerPhase::Waiting,
        });
        verdict
    }
}

fn calm(spec: &RebalancerSpec) -> Duration {
    let seconds = spec.min_ready_seconds.unwrap_or(DEFAULT_MIN_READY_SECONDS);
    Duration::from_secs(seconds.unsigned_abs().into())
}

impl RebalancerStatus {
    pub fn is_completed(&self) -> bool {
        self.phase == Some(RebalancerPhase::Completed)
    }

    /// Counts a move that has ended. `setback` says why it did no good.
    pub fn finish(&mut self, drain: &Drain, setback: Option<&str>, now: Timestamp) -> Event {
        let pod = describe(drain);
        if let Some(why) = setback {
            let pause =
                backoff(*self.setbacks.insert(self.setbacks.unwrap_or(0).saturating_add(1)));
            self.not_before = now.checked_add(pause).ok().map(stored_time);
            let message = format!("Moving {pod} did no good: {why}; backing off for {pause:#}");
            Event::warning("MoveFailed", message)
        } else if drain.phase == DrainPhase::Undoing {
            Event::normal("MoveWithdrawn", format!("No longer moving {pod}"))
        } else {
            (self.moved, self.setbacks) = (self.moved.saturating_add(1), None);
            Event::normal("PodMoved", format!("Moved {pod}"))
        }
    }
}

pub fn describe(Drain { pod, from, to, .. }: &Drain) -> String {
    let (from, to) = (from.as_deref().unwrap_or("no subset"), to.as_deref().unwrap_or_default());
    format!("{pod} from {from} to {to}")
}

pub fn moving(drain: &Drain) -> Verdict {
    let waits_for =
        drain.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
    Verdict::yes("Moving", format!("{}: {:?}{waits_for}", describe(drain), drain.phase))
}

/// The first in rank of the `others` that are at work on the same workloads as this one.
pub fn rival<'a>(
    own: &RebalancerSpec,
    others: impl Iterator<Item = &'a Rebalancer>,
    target_of: impl Fn(&str) -> Option<Target>,
) -> Option<&'a Rebalancer> {
    let workload = |spec: &RebalancerSpec| {
        let of_spread = spec.workload_spread.as_deref().and_then(&target_of);
        of_spread.or(spec.handover.as_ref().map(|handover| handover.from.target()))
    };
    let ours = Some(workload(own)?);
    let is_rival = |&Rebalancer { spec, status, .. }: &&Rebalancer| {
        !status.as_ref().is_some_and(RebalancerStatus::is_completed)
            && (own.feeds(spec) || spec.feeds(own) || workload(spec) == ours)
    };
    others.filter(is_rival).min_by_key(|other| rank(other))
}

/// Of several Rebalancers for one workload only one acts: the one in mid-move, or else the oldest.
pub fn rank(
    Rebalancer { metadata, status, .. }: &Rebalancer,
) -> (bool, &Option<Time>, &Option<String>) {
    let is_idle = status.as_ref().is_none_or(|status| status.drain.is_none());
    (is_idle, &metadata.creation_timestamp, &metadata.name)
}
