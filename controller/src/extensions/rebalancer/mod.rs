//! The Rebalancer: what its two modes share.

mod handover;
mod spread;

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use spread_core::{
    api::stored_time,
    condition::{READY, Verdict},
    drain::{Drain, DrainPhase},
    objects::{Pod, Target},
    rebalancer::{Rebalancer, RebalancerPhase, RebalancerSpec, RebalancerStatus, restore::backoff},
};
use spread_shared::cluster::Error;
use tokio::time::Instant;

use super::{
    drain::Drainer,
    gauges::Gauge,
    supervisor::{Operator, Stored},
    turn::Turn,
};
use crate::{Note, reconcile::Subscription};

const DEFAULT_MIN_READY_SECONDS: i32 = 30;
/// How soon to look again at an obstacle whose end nothing would tell us of.
const RECHECK: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Mover {
    subscription: Option<Subscription>,
    drainer: Drainer,
    /// The pods and the spec that have made a move possible, and since when.
    calm: Option<(BTreeSet<String>, Instant)>,
    /// The nodes that fitted the subsets during a backoff.
    known_nodes: Option<BTreeSet<String>>,
    /// The moves so far and the present one's phase, and since when they have been so.
    progress: Option<((i32, Option<DrainPhase>), Instant)>,
    /// The pod that a handover has given the lowest cost, and when.
    cheapened: Option<(String, Instant)>,
}

/// One turn's work on a Rebalancer.
struct Shift<'a> {
    mover: &'a mut Mover,
    turn: &'a Turn,
    spec: &'a RebalancerSpec,
    status: RebalancerStatus,
    /// Why no move may start or go on, whatever the workload's state.
    halt: Option<Verdict>,
    /// Whether a drain that is still wanted runs the spec's steps.
    is_calling: bool,
}

impl Operator for Mover {
    type Kind = Rebalancer;
    const KIND: &str = "Rebalancer";
    const GAUGES: &[Gauge] = &[
        ("rebalancer_remaining_pods", "Pods yet to be moved", "remaining"),
        ("rebalancer_moved_pods", "Pods that were moved", "moved"),
    ];
    const ROUTINE: &[&str] = &[];

    async fn take(
        &mut self,
        turn: &Turn,
        Rebalancer { spec, status, .. }: &Rebalancer,
    ) -> Result<(), Error> {
        self.subscription.get_or_insert_with(|| {
            turn.env.core.subscribe(Some(&turn.id().namespace), turn.wake.clone())
        });
        let paused = (spec.paused || turn.is_deleting()).then(|| Verdict::yes("Paused", ""));
        let mut shift = Shift {
            mover: self,
            turn,
            spec,
            status: status.clone().unwrap_or_default(),
            halt: rival(turn).or(paused),
            is_calling: false,
        };
        let verdict = match (&spec.workload_spread, &spec.handover) {
            (Some(spread), _) => shift.restore(spread).await?,
            (None, Some(handover)) => shift.hand_over(handover).await?,
            (None, None) => return Ok(()),
        };
        let (mut status, is_calling) = (shift.status, shift.is_calling);
        let (hook, drains) = (spec.drain.as_ref(), Vec::from_iter(&status.drain));
        turn.keep_hooks(turn.used_hooks.next(hook, &drains, &status.drained_pods, is_calling));
        if verdict.reason != "AwaitingCalm" && verdict.reason != "DisruptionBudget" {
            self.calm = None;
        }
        let trouble = status
            .drain
            .as_ref()
            .and_then(|drain| self.drainer.trouble(turn, drain, spec.drain.as_ref()));
        let verdict = self.unless_stalled(turn, spec, &status, trouble.unwrap_or(verdict));
        status.phase = Some(match verdict.reason {
            // It is final, also while a pod that came back is undone.
            reason if reason == "Completed" || status.phase == Some(RebalancerPhase::Completed) => {
                RebalancerPhase::Completed
            }
            _ if !verdict.holds => RebalancerPhase::Blocked,
            _ if status.drain.is_some() => RebalancerPhase::Moving,
            "InShape" => RebalancerPhase::Idle,
            "Paused" => RebalancerPhase::Paused,
            _ => RebalancerPhase::Waiting,
        });
        turn.commit(&status, &[(READY, &verdict)], status.drain.is_some()).await
    }
}

impl Mover {
    /// Any wait is a stall once it has taken longer than an autoscaler would. A drain has its own
    /// timeout, and a backoff has been reported as a failed move.
    fn unless_stalled(
        &mut self,
        turn: &Turn,
        spec: &RebalancerSpec,
        status: &RebalancerStatus,
        verdict: Verdict,
    ) -> Verdict {
        let phase = status.drain.as_ref().map(|drain| drain.phase);
        let has_work = phase.is_some() || (status.remaining > 0 && verdict.holds);
        let is_excused = ["Paused", "Completed", "BackingOff"].contains(&verdict.reason);
        if !has_work || !verdict.holds || is_excused || phase == Some(DrainPhase::Draining) {
            self.progress = None;
            return verdict;
        }
        self.progress.take_if(|(known, _)| *known != (status.moved, phase));
        let since = self.progress.get_or_insert(((status.moved, phase), Instant::now())).1;
        let calm = spec.min_ready_seconds.unwrap_or(DEFAULT_MIN_READY_SECONDS).unsigned_abs();
        let patience = turn.env.core.node_wait.unsigned_abs() + Duration::from_secs(calm.into());
        if since.elapsed() < patience {
            turn.again_at(since + patience);
            return verdict;
        }
        let Verdict { reason, message, .. } = verdict;
        Verdict::no("Stalled", format!("No progress for {patience:?}. {reason}: {message}"))
    }
}

impl Shift<'_> {
    /// Whether a move may start now: after any backoff, and once these pods have been as they are
    /// for long enough. `spec` stands for whatever else must not have changed.
    fn await_calm(&mut self, pods: &[&Pod], spec: i64) -> Result<(), Verdict> {
        self.status.not_before.take_if(|time| time.0 <= self.turn.now);
        if let Some(Time(time)) = self.status.not_before {
            self.turn.again_by(time);
            return Err(Verdict::yes(
                "BackingOff",
                format!("The last move did no good; the next is not before {time}"),
            ));
        }
        let seconds =
            self.spec.min_ready_seconds.unwrap_or(DEFAULT_MIN_READY_SECONDS).unsigned_abs();
        let state: BTreeSet<_> = pods
            .iter()
            .filter(|pod| pod.is_ready())
            .map(|pod| pod.uid.clone())
            .chain([spec.to_string()])
            .collect();
        self.mover.calm.take_if(|(known, _)| *known != state);
        let due = self.mover.calm.get_or_insert((state, Instant::now())).1
            + Duration::from_secs(seconds.into());
        if Instant::now() < due {
            self.turn.again_at(due);
            return Err(Verdict::yes(
                "AwaitingCalm",
                format!("The next move starts after {seconds} s without a change"),
            ));
        }
        Ok(())
    }

    fn begin(&mut self, drain: Drain) -> Verdict {
        self.turn.note(Note::normal("MoveStarted", format!("Moving {}", describe(&drain))));
        self.turn.again_in(Duration::ZERO);
        self.is_calling = true;
        moving(self.status.drain.insert(drain))
    }

    /// Stops watching a move whose pod has gone and has no working replacement yet.
    fn abandon(&self, drain: &Drain, why: Verdict) -> Verdict {
        let message = format!("Halted while moving {}. {}", describe(drain), why.message);
        self.turn.note(Note::normal("MoveUnconfirmed", message));
        self.turn.again_in(Duration::ZERO);
        why
    }

    /// Ends the present move. `setback` says why it did no good.
    fn finish(&mut self, drain: &Drain, setback: Option<&str>) -> Verdict {
        let note = match setback {
            Some(why) => {
                let setbacks = *self
                    .status
                    .setbacks
                    .insert(self.status.setbacks.unwrap_or(0).saturating_add(1));
                self.status.not_before =
                    self.turn.now.checked_add(backoff(setbacks)).ok().map(stored_time);
                Note::warning(
                    "MoveFailed",
                    format!(
                        "Moving {} did no good: {why}; backing off for {:#}",
                        describe(drain),
                        backoff(setbacks)
                    ),
                )
            }
            None if drain.phase == DrainPhase::Undoing => {
                Note::normal("MoveWithdrawn", format!("No longer moving {}", describe(drain)))
            }
            None => {
                (self.status.moved, self.status.setbacks) =
                    (self.status.moved.saturating_add(1), None);
                Note::normal("PodMoved", format!("Moved {}", describe(drain)))
            }
        };
        self.turn.note(note);
        Verdict::yes("WorkloadChanging", "Waiting for the workload to settle")
    }
}

fn describe(Drain { pod, from, to, .. }: &Drain) -> String {
    format!(
        "{pod} from {} to {}",
        from.as_deref().unwrap_or("no subset"),
        to.as_deref().unwrap_or_default()
    )
}

fn moving(drain: &Drain) -> Verdict {
    let waits_for =
        drain.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
    Verdict::yes("Moving", format!("{}: {:?}{waits_for}", describe(drain), drain.phase))
}

/// Of several Rebalancers for one workload only one acts: the one in mid-move, or else the oldest.
fn rival(turn: &Turn) -> Option<Verdict> {
    let spec = |object: &Stored| RebalancerSpec::deserialize(&object.manifest["spec"]).ok();
    let workload = |spec: &RebalancerSpec| -> Option<Target> {
        let of_spread = || {
            Some(
                turn.env
                    .core
                    .ledger
                    .cache
                    .get(&turn.sibling(spec.workload_spread.as_ref()?))?
                    .in_force()?
                    .target
                    .clone(),
            )
        };
        of_spread().or(spec.handover.as_ref().map(|handover| handover.from.target()))
    };
    let rank = |object: &Stored| {
        let manifest = &object.manifest;
        (
            manifest["status"]["drain"].is_null(),
            manifest["metadata"]["creationTimestamp"].to_string(),
            object.id.name.clone(),
        )
    };
    let (own, objects) = (spec(&turn.stored)?, turn.objects.read());
    let ours = workload(&own)?;
    let is_rival = |other: RebalancerSpec| {
        own.feeds(&other) || other.feeds(&own) || workload(&other).as_ref() == Some(&ours)
    };
    let others = objects
        .children(&turn.id().namespace)
        .filter(|other| other.id != *turn.id() && other.manifest["status"]["phase"] != "Completed");
    let first =
        others.filter(|other| spec(other).is_some_and(is_rival)).min_by_key(|other| rank(other))?;
    turn.again_in(RECHECK);
    (rank(first) < rank(&turn.stored)).then(|| {
        Verdict::no(
            "DuplicateTarget",
            format!(
                "Rebalancer {:?} is at work on the same workloads; wait for it, or delete one of the two",
                first.id.name
            ),
        )
    })
}
