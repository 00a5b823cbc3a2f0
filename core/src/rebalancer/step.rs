//! The decisions of one reconcile of a Rebalancer.
//!
//! Requests must come between some of the decisions: a dry run before a pod is chosen, or a hook
//! before a pod is removed. So a [`Step`] holds the next status, and the controller calls it once for
//! each decision. Each call takes what was observed, and returns what to do or to find out next:
//!
//! 1. [`Step::new`] decides whether the Rebalancer may act at all.
//! 2. [`Step::restore`] or [`Step::hand_over`] decides on the moves.
//! 3. [`Step::conclude`] decides the phase and the `Ready` condition.
//!
//! A step that starts a move, or enters a phase, only records that in the status. The next reconcile
//! acts on it, so no controller ever acts on a phase that its successor could not read.

use std::{collections::HashSet, time::Duration};

use jiff::{SignedDuration, Timestamp};

use super::{
    Ending, Ready, Rebalancer,
    RebalancerReason::{DisruptionBudget, DuplicateTarget, Paused, PodsLeftAlone},
    RebalancerSpec, RebalancerStatus, describe,
    evacuation::Report,
    pacing::Pacing,
    restore::Destinations,
    rivals::rank,
    settling,
    surge::Creates,
};
use crate::{
    clock::Clock,
    drain::{Drain, DrainPhase},
    event::Event,
    objects::Pod,
};

/// A pod's annotation can name any time, and the scheduler of reconciles takes only near ones.
const LONGEST_SLEEP: SignedDuration = SignedDuration::from_hours(24);

/// What one reconcile leaves for the next. Losing it, as a restart does, only delays a move.
#[derive(Default)]
pub struct Memory {
    pub(super) pacing: Pacing,
    /// Set during a backoff, so that a change which is worth another try can end the backoff.
    pub(super) destinations: Option<Destinations>,
    /// The same for the moves between domains, and also set once those have been given up.
    pub(super) usable_nodes: Option<Destinations>,
    pub(super) creates: Creates,
}

/// One reconcile's decisions so far.
pub struct Step<'a, C> {
    pub spec: &'a RebalancerSpec,
    /// The status that this reconcile will write.
    pub status: RebalancerStatus,
    /// The events that have been decided on, and that the controller has not yet taken.
    pub events: Vec<Event>,
    /// Whether a drain that is still wanted runs the steps of the spec's hook.
    pub is_calling_hook: bool,
    pub(super) memory: &'a mut Memory,
    pub(super) clock: &'a C,
    pub(super) now: Timestamp,
    /// Why no move may start or go on, whatever the workload's state.
    pub(super) halt: Option<Ready>,
    pub(super) is_deleting: bool,
    /// Whether a policy keeps the Rebalancer.
    is_generated: bool,
    /// Whether the Rebalancer waits for something whose end no watch reports.
    pub(super) needs_recheck: bool,
    pub(super) reports: Vec<Report>,
    /// The UIDs of the pods that were being drained when the reconcile began.
    draining: HashSet<String>,
}

/// What the Rebalancer tells the drain engine about one drain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Intent {
    /// Whether the reason for removing the pod still holds.
    pub is_wanted: bool,
    /// Whether the workload is whole again without the pod.
    pub is_replaced: bool,
}

/// What the rest of the cluster contributes to telling a wait from a stall.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// How long an autoscaler may take to add a node.
    pub node_wait: Duration,
    /// How many moves the cluster's budget has granted so far, to any Rebalancer.
    pub moves_granted: u64,
}

/// What a reconcile writes.
pub struct Outcome {
    pub status: RebalancerStatus,
    pub ready: Ready,
    /// Whether a deletion of the Rebalancer must wait for its moves to end.
    pub needs_finalizer: bool,
    /// The events for the Deployment, which are recorded once the status is written.
    pub reports: Vec<Report>,
}

impl<'a, C: Clock> Step<'a, C> {
    /// `rival` is the result of [`rival`](super::rival).
    pub fn new(
        rebalancer: &'a Rebalancer,
        rival: Option<&Rebalancer>,
        memory: &'a mut Memory,
        clock: &'a C,
        now: Timestamp,
    ) -> Self {
        let status = rebalancer.status.clone().unwrap_or_default();
        let is_deleting = rebalancer.metadata.deletion_timestamp.is_some();
        let halt = match rival {
            Some(rival) if rank(rival) < rank(rebalancer) => {
                let why = format!(
                    "Rebalancer {:?} is at work on the same workloads; wait for it, or delete one of the two",
                    rival.metadata.name.as_deref().unwrap_or_default()
                );
                Some(Ready::no(DuplicateTarget, why))
            }
            _ if rebalancer.spec.paused || is_deleting => Some(Ready::yes(Paused, "")),
            _ => None,
        };
        Self {
            spec: &rebalancer.spec,
            draining: status.drains().map(|drain| drain.uid.clone()).collect(),
            status,
            events: Vec::new(),
            is_calling_hook: false,
            memory,
            clock,
            now,
            halt,
            is_deleting,
            is_generated: rebalancer.is_generated(),
            // A change of the rival's status can change which of the two ranks first.
            needs_recheck: rival.is_some(),
            reports: Vec::new(),
        }
    }

    /// Ends the step. `verdict` says what the Rebalancer does or waits for.
    pub fn conclude(mut self, verdict: Ready, cluster: Cluster) -> Outcome {
        self.schedule_recheck(verdict.reason);
        let mut ready = self.detect_stall(verdict, cluster);
        // Helm and Flux wait for `Ready`, and one that evacuates is of use although its pods stay.
        // They do not wait for a policy's Rebalancer, which the policy lists while it is not `Ready`.
        ready.holds |=
            ready.reason == PodsLeftAlone && self.spec.evacuate.is_some() && !self.is_generated;
        self.status.phase = Some(self.phase(&ready));
        self.memory.creates.retain_moves_of(&self.status);
        // Draining a node evacuates many workloads at once, and a finalizer costs each two writes.
        // Without a hook, an evacuation leaves nothing behind that the sweep of leftovers would miss.
        let has_hook = self.spec.drain.is_some();
        let sweepable = self.status.surging().filter(|one| one.evacuates && !has_hook).count();
        let needs_finalizer = self.status.moves() > sweepable;
        Outcome { status: self.status, ready, needs_finalizer, reports: self.reports }
    }

    /// Whether the pod with this UID was being drained when the reconcile began.
    pub fn was_draining(&self, uid: &str) -> bool {
        self.draining.contains(uid)
    }

    /// Notes what the drain engine is about to be told about a drain.
    pub fn note_intent(&mut self, drain: &Drain, intent: Intent) {
        self.is_calling_hook |= intent.is_wanted && drain.phase == DrainPhase::Draining;
    }

    /// Takes the answer to a dry run of a pod's eviction, before the pod's move starts.
    pub fn check_dry_run(&mut self, pod: &Pod, answer: Result<(), String>) -> Result<(), Ready> {
        answer.map_err(|why| {
            self.needs_recheck = true;
            Ready::yes(DisruptionBudget, format!("Pod {}: {why}", pod.id.name))
        })
    }

    /// Reports the start of a move, and asks for the reconcile that acts on it.
    pub(super) fn announce(&mut self, what: &str) {
        self.events.push(Event::normal("MoveStarted", format!("Moving {what}")));
        self.clock.requeue_now();
        self.is_calling_hook = true;
    }

    /// Counts a move whose drain has ended. `setback` says why the move did no good, if it did none.
    pub(super) fn finish(&mut self, drain: &Drain, setback: Option<&str>) -> Ready {
        let ending = match setback {
            Some(why) => Ending::Setback(why),
            None if drain.phase == DrainPhase::Undoing => Ending::Withdrawn,
            None => Ending::Moved,
        };
        self.events.push(self.status.end(self.spec, &describe(drain), ending, self.now));
        settling()
    }

    /// A pod may ask not to be evicted only for a while. Asks for a reconcile when the first such time ends.
    pub(super) fn requeue_after_protection(&self, pods: &[&Pod]) {
        let ends = pods.iter().filter_map(|pod| pod.protection.until);
        let next = ends.filter(|end| (self.now..Timestamp::MAX).contains(end)).min();
        self.clock.requeue_by(self.now, next.map(|end| end.min(self.now + LONGEST_SLEEP)));
    }
}

#[cfg(test)]
mod tests;
