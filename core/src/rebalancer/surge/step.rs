//! A surge's part of a [`Step`]: which pods to create and change, and how each drain goes on.

use std::time::Duration;

use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Action, Create, Facts, PodWrite, Swap};
use crate::{
    clock::Clock,
    drain::{Drain, DrainPhase, OnTimeout},
    objects::{Nodes, Pod, Workload},
    rebalancer::{
        DRAIN_TIMED_OUT, Ending, Intent, Step, Surge, SurgeMove, SurgePhase, restore::Observed,
    },
};

/// The pause between reconciles during a surge. No watch reports that a replacement has been ready
/// for long enough. The timeouts of the move and of its drain end the polling.
const TICK: Duration = Duration::from_millis(500);
/// A move that was taken back this long ago has only an undo left, which may fail without end.
const LONGEST_TAKE_BACK: SignedDuration = SignedDuration::from_mins(1);

/// The requests that a surge needs, apart from those of its drains. The writes come first.
#[derive(Debug, Default)]
pub struct Plan<'pod> {
    pub writes: Vec<PodWrite<'pod>>,
    pub creates: Vec<Create<'pod>>,
}

/// What the controller does with the drain of a surging pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DrainNext {
    /// Keep the drain in the status, and do nothing for it now.
    Keep,
    /// Have the drain engine take one step.
    Advance(Intent),
    /// Drop the drain, because its move is no longer in the status.
    Forget,
    /// Drop the drain, because its pod has gone. The move has been counted.
    PodRemoved,
}

impl<C: Clock> Step<'_, C> {
    /// `pods` are the active pods of the moves and of the ReplicaSet. Without `observed`, every move
    /// is taken back, and `no_nodes` stands in for the cluster's nodes.
    pub fn surge_facts<'a, 'pod>(
        &self,
        observed: Option<&Observed<'a, 'pod>>,
        replica_set: Option<&'a Workload>,
        pods: &'a [&'pod Pod],
        no_nodes: &'a Nodes<'a>,
    ) -> Facts<'a, 'pod> {
        let may_go_on = if self.halt.is_none() { observed } else { None };
        Facts {
            snapshot: may_go_on.map(|one| (one.snapshot, one.template)),
            surges: self.spec.surges(),
            is_evening_out: self.status.surging().any(|one| one.domain().is_some()),
            demand: observed.and_then(|one| self.demand(one)),
            replica_set,
            pods,
            nodes: observed.map_or(no_nodes, |one| one.nodes),
            notices: observed.map(|one| one.notices).unwrap_or_default(),
            mobility: observed.map(|one| self.terms(one).mobility).unwrap_or_default(),
            is_autoscaled: self.status.autoscaled_size.is_some(),
            node_wait: observed.map(|one| one.node_wait).unwrap_or_default(),
            now: self.now,
        }
    }

    /// Takes each move one step further, apart from its drain.
    pub fn plan_surge<'pod>(&mut self, facts: &Facts<'_, 'pod>) -> Plan<'pod> {
        let mut plan = Plan::default();
        for action in self.status.advance_surge(facts) {
            match action {
                Action::Create(create) => plan.creates.push(create),
                Action::Write(write) => plan.writes.push(write),
                Action::End(one) if one.evacuates => self.status.retry_evacuation(&one, self.now),
                Action::End(one) => {
                    let event = self.status.end_surge(self.spec, &one, one.outcome(), self.now);
                    self.events.push(event);
                }
            }
        }
        plan.creates.retain(|create| self.memory.creates.is_due(&create.name, self.clock));
        plan
    }

    /// Decides on a drain that has been taken out of the status. `is_refused` says whether a
    /// disruption budget has refused the pod for too long.
    pub fn next_for_surge_drain(
        &mut self,
        drain: &mut Drain,
        facts: &Facts<'_, '_>,
        is_refused: bool,
    ) -> DrainNext {
        if !self.was_draining(&drain.uid) {
            // A drain that begins now must be in the status before it is acted on.
            self.is_calling_hook = true;
            if self.spec.drain.is_none() {
                drain.phase = DrainPhase::Removing;
            }
            return DrainNext::Keep;
        }
        // Under Evict a pod can wait for its hook for ever. A surge's extra pod cannot.
        let has_timed_out = self.spec.drain.as_ref().is_some_and(|hook| {
            hook.on_timeout != Some(OnTimeout::Proceed) && drain.has_timed_out(hook, self.now)
        });
        if drain.phase == DrainPhase::Draining && has_timed_out {
            self.status.fail_surge(&drain.uid, DRAIN_TIMED_OUT, self.now);
        } else if is_refused {
            let why = drain.message.as_deref().unwrap_or("its eviction was refused");
            self.status.fail_surge(&drain.uid, why, self.now);
        }
        let Some(one) = self.status.surging().find(|one| one.uid == drain.uid) else {
            return DrainNext::Forget;
        };
        let new = facts.new_pod(one);
        if facts.old_pod(one).is_none() && drain.phase != DrainPhase::Undoing {
            // No later pod has the old pod's name, so there is nothing to undo.
            if new.is_some_and(|new| new.replaces().is_some()) {
                return DrainNext::Keep;
            }
            if let Some(one) = self.status.finish_surge(&drain.uid).filter(|one| !one.evacuates) {
                self.events.push(self.status.end_surge(self.spec, &one, Ending::Moved, self.now));
            }
            return DrainNext::PodRemoved;
        }
        if one.phase == SurgePhase::Leaving && new.is_some_and(|new| new.replaces().is_none()) {
            // The replacement has joined, and the ReplicaSet is about to remove the old pod.
            return DrainNext::Keep;
        }
        DrainNext::Advance(Intent { is_wanted: one.wants_drain(drain, facts), is_replaced: false })
    }

    /// Whether the replacement of a drained pod may join now.
    pub fn swap<'pod>(&self, drain: &Drain, facts: &Facts<'_, 'pod>) -> Swap<'pod> {
        let one = self.status.surging().find(|one| one.uid == drain.uid);
        self.status
            .surge
            .as_ref()
            .zip(one)
            .map_or(Swap::Later, |(surge, one)| facts.swap(surge, one))
    }

    /// Asks for the next reconcile of a surge that was `before` when this one began.
    pub fn requeue_surge(&mut self, before: &Surge) {
        let is_stuck = |one: &SurgeMove| {
            one.taken_back_at
                .as_ref()
                .is_some_and(|Time(at)| self.now.duration_since(*at) > LONGEST_TAKE_BACK)
        };
        if self.status.surge.as_ref() != Some(before) {
            self.clock.requeue_now();
        } else if before.moves.iter().all(is_stuck) && self.status.evacuations.is_empty() {
            self.needs_recheck = true;
        } else {
            self.clock.requeue_in(TICK);
        }
    }

    /// What any move of the surge is stuck on, as a sentence for the `Ready` condition.
    pub fn surge_obstacle(&self, facts: &Facts<'_, '_>) -> Option<String> {
        self.status.surging().find_map(|one| {
            let pending = facts.new_pod(one).filter(|pod| pod.is_unschedulable());
            match pending.and_then(|pod| pod.unschedulable.as_ref()) {
                Some(words) => Some(format!("The scheduler says: {words}")),
                None => facts.obstacle(one).map(|why| format!("It waits, since {why}")),
            }
        })
    }
}
