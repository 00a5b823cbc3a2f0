//! What both modes share: who may act, when a move may start, and what its end leaves in the status.

use std::{collections::BTreeSet, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    Rebalancer, RebalancerPhase, RebalancerSpec, RebalancerStatus, Surge, SurgeMove, SurgePhase,
    closed_until, restore::backoff,
};
use crate::{
    api::stored_time,
    clock::{Clock, Steady},
    condition::Verdict,
    drain::{Drain, DrainPhase},
    event::Event,
    objects::{Pod, Target, Workload, scaled},
};

const DEFAULT_MIN_READY_SECONDS: i32 = 30;
/// A surge that fails costs no running pod, so it is tried more often than an eviction.
const LONGEST_SURGE_BACKOFF: SignedDuration = SignedDuration::from_mins(30);
/// Keeps a status small.
pub(super) const WIDEST: u64 = 100;

/// The setback of a surge whose hook never passed. Only its owner can mend that.
pub const DRAIN_TIMED_OUT: &str = "its drain hook timed out";

/// How a move has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending<'a> {
    Moved,
    Withdrawn,
    /// With why it did no good.
    Setback(&'a str),
}

#[derive(Default)]
pub struct Pacing {
    /// The ready pods and the generation that have made a move possible.
    calm: Steady<(BTreeSet<String>, i64)>,
    /// The moves so far, the present one's phase, and the moves of others that it waits behind.
    progress: Steady<(i32, Option<DrainPhase>, u64)>,
}

impl Pacing {
    /// Whether a move may start now: within a window, after any backoff, and once these pods and this
    /// `generation` have been as they are for long enough. A run that `is_under_way` needs no more calm.
    pub fn await_start(
        &mut self,
        (spec, status): (&RebalancerSpec, &mut RebalancerStatus),
        (pods, generation, is_under_way): (&[&Pod], i64, bool),
        (now, clock): (Timestamp, &impl Clock),
    ) -> Result<(), Verdict> {
        if let Some(opens) = closed_until(spec.windows.as_deref().unwrap_or_default(), now) {
            clock.requeue_by(now, Some(opens));
            status.streak = None;
            return Err(Verdict::yes("OutsideWindow", format!("The next window opens at {opens}")));
        }
        status.not_before.take_if(|time| time.0 <= now);
        if let Some(Time(time)) = status.not_before {
            clock.requeue_by(now, Some(time));
            let cause =
                status.last_setback.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
            let why = format!("The last move did no good{cause}; the next is not before {time}");
            let is_hook = status.last_setback.as_deref() == Some(DRAIN_TIMED_OUT);
            return Err(if is_hook {
                Verdict::no("DrainTimedOut", why)
            } else {
                Verdict::yes("BackingOff", why)
            });
        }
        let ready = pods.iter().filter(|pod| pod.is_ready()).map(|pod| pod.uid.clone()).collect();
        if is_under_way || self.calm.has_lasted((ready, generation), calm(spec), clock) {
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
        (node_wait, moves_of_all): (Duration, u64),
        clock: &impl Clock,
    ) -> Verdict {
        if !["AwaitingCalm", "DisruptionBudget", "AwaitingBudget", "AwaitingAutoscaler"]
            .contains(&verdict.reason)
        {
            self.calm.reset();
        }
        // Any wait is a stall once it has taken longer than an autoscaler would. A drain and a
        // surge have their own timeouts, and a backoff has been reported as a failed move.
        let (phase, patience) =
            (status.drain.as_ref().map(|drain| drain.phase), node_wait + calm(spec));
        let has_work = verdict.holds && (phase.is_some() || status.remaining > 0);
        let is_excused = [
            "Paused",
            "SpreadPaused",
            "Completed",
            "BackingOff",
            "OutsideWindow",
            "AwaitingAutoscaler",
            "Evacuating",
        ]
        .contains(&verdict.reason)
            || (status.surge.is_some() && phase.is_none());
        let ahead = if verdict.reason == "AwaitingBudget" { moves_of_all } else { 0 };
        if !has_work || is_excused || phase == Some(DrainPhase::Draining) {
            self.progress.reset();
        } else if self.progress.has_lasted((status.moved, phase, ahead), patience, clock) {
            let Verdict { reason, message, .. } = verdict;
            let why = format!("No progress for {patience:?}. {reason}: {message}");
            verdict = Verdict::no("Stalled", why);
        }
        status.phase = Some(match verdict.reason {
            // It is final, also while a pod that came back is undone.
            reason if reason == "Completed" || status.is_completed() => RebalancerPhase::Completed,
            _ if !verdict.holds => RebalancerPhase::Blocked,
            _ if status.moves() > 0 => RebalancerPhase::Moving,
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

    pub fn drains(&self) -> impl Iterator<Item = &Drain> {
        self.drain.iter().chain(&self.more_drains)
    }

    pub fn take_drains(&mut self) -> Vec<Drain> {
        self.drain.take().into_iter().chain(std::mem::take(&mut self.more_drains)).collect()
    }

    pub fn push_drain(&mut self, drain: Drain) {
        match self.drain {
            None => self.drain = Some(drain),
            Some(_) => self.more_drains.push(drain),
        }
    }

    /// How many are under way.
    pub fn moves(&self) -> usize {
        self.surging().count() + self.drains().filter(|drain| !self.is_surging(&drain.uid)).count()
    }

    pub fn surging(&self) -> impl Iterator<Item = &SurgeMove> {
        self.surge.iter().flat_map(|surge| &surge.moves)
    }

    /// Whether a surge moves the pod with this UID.
    pub fn is_surging(&self, uid: &str) -> bool {
        self.surging().any(|one| one.uid == uid)
    }

    /// How many moves may start together: one at first, and twice as many after each wave that did good.
    pub fn width(&self, spec: &RebalancerSpec, target: &Workload) -> usize {
        let most = spec.max_moves.as_ref().and_then(|most| scaled(most, target.size)).unwrap_or(1);
        let room = if spec.surges() { target.max_surge } else { u64::MAX };
        let proven = u64::from(self.streak.unwrap_or(0).unsigned_abs());
        most.min(room).min(proven + 1).clamp(1, WIDEST) as usize
    }

    /// The workload is in shape, so what comes next has nothing to do with the moves so far.
    pub fn start_afresh(&mut self) {
        (self.setbacks, self.not_before, self.streak, self.ready_before) = (None, None, None, None);
        (self.last_setback, self.autoscaled_size) = (None, None);
    }

    /// Counts a move that has ended. Several setbacks of one wave count as one.
    pub fn end(
        &mut self,
        spec: &RebalancerSpec,
        what: &str,
        ending: Ending<'_>,
        now: Timestamp,
    ) -> Event {
        let is_backing_off = self.not_before.is_some();
        match ending {
            Ending::Setback(why) => {
                let setbacks =
                    self.setbacks.unwrap_or(0).saturating_add(i32::from(!is_backing_off));
                let longest =
                    if spec.surges() { LONGEST_SURGE_BACKOFF } else { SignedDuration::MAX };
                let pause = backoff(setbacks).min(longest);
                (self.setbacks, self.last_setback, self.streak) =
                    (Some(setbacks), Some(why.into()), None);
                self.not_before = now.checked_add(pause).ok().map(stored_time);
                Event::warning(
                    "MoveFailed",
                    format!("Moving {what} did no good: {why}; backing off for {pause:#}"),
                )
            }
            Ending::Withdrawn => {
                self.streak = None;
                Event::normal("MoveWithdrawn", format!("No longer moving {what}"))
            }
            Ending::Moved => {
                (self.moved, self.remaining) =
                    (self.moved.saturating_add(1), self.remaining.max(1) - 1);
                if !is_backing_off {
                    let streak =
                        spec.max_moves.as_ref().map(|_| self.streak.unwrap_or(0).saturating_add(1));
                    (self.setbacks, self.last_setback, self.streak) = (None, None, streak);
                }
                Event::normal("PodMoved", format!("Moved {what}"))
            }
        }
    }
}

impl Surge {
    /// What its first move does.
    pub fn verdict(&self) -> Option<Verdict> {
        let first = self.moves.first()?;
        let doing = match first.phase {
            SurgePhase::TakingBack => "taking that back",
            _ => "waiting for its replacement to be available",
        };
        let more = if self.moves.len() > 1 {
            format!(", and {} more", self.moves.len() - 1)
        } else {
            String::new()
        };
        let reason =
            if self.moves.iter().any(|one| one.evacuates) { "Evacuating" } else { "Moving" };
        Some(Verdict::yes(reason, format!("{}: {doing}{more}", first.describe())))
    }
}

impl SurgeMove {
    pub fn describe(&self) -> String {
        route(&self.pod, self.from.as_deref(), &self.to)
    }

    /// Of one that did not remove its pod.
    pub fn outcome(&self) -> Ending<'_> {
        self.failure.as_deref().map_or(Ending::Withdrawn, Ending::Setback)
    }
}

pub fn describe(Drain { pod, from, to, .. }: &Drain) -> String {
    route(pod, from.as_deref(), to.as_deref().unwrap_or_default())
}

fn route(pod: &str, from: Option<&str>, to: &str) -> String {
    let from = from.unwrap_or("no subset");
    if to.is_empty() { format!("{pod} from {from}") } else { format!("{pod} from {from} to {to}") }
}

pub fn settling() -> Verdict {
    Verdict::yes("WorkloadChanging", "Waiting for the workload to settle")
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
    let is_idle = status.as_ref().is_none_or(|status| status.moves() == 0);
    (is_idle, &metadata.creation_timestamp, &metadata.name)
}
