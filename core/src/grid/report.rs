//! One unit's entry in the status: its counts, its phase and its message.

use super::{Child, UnitGoal, UnitPhase, UnitPlan, UnitStatus};
use crate::{
    api::to_i32,
    clock::{Clock, Steady},
    condition::name_list,
    drain::{DrainCause, DrainPhase},
    objects::Endpoint,
};

/// A unit makes progress whenever one of these changes.
#[derive(Default, PartialEq)]
pub struct UnitProgress {
    /// The grid's generation.
    generation: Option<i64>,
    ready: i32,
    updated: i32,
}

impl UnitPlan<'_> {
    pub fn fail(&mut self, why: String) {
        (self.status.phase, self.status.message) = (UnitPhase::Failed, Some(why));
        self.needs_recheck = true;
    }

    /// Records what the unit's next drain waits for.
    pub fn wait_for(&mut self, why: String) {
        self.status.message = Some(why);
        self.needs_recheck = true;
    }

    /// Whether the unit has no nodes. New pods could not run there, so the unit keeps its pod template
    /// even if the grid's has changed.
    pub fn may_fall_behind(&self, set: &Child) -> bool {
        self.is_left_alone
            && !self.grid.is_deleting
            && !set.is_deleting()
            && self.grid.declared.node_label.is_some()
    }

    /// Records that a unit which [may fall behind](Self::may_fall_behind) has done so.
    pub fn report_fallen_behind(&mut self) {
        (self.status.phase, self.status.updated_replicas) = (UnitPhase::Updating, 0);
        self.status.message = Some("it keeps an old template, since no node has its label".into());
    }

    /// Completes the unit's status, after all its requests have been made.
    pub fn finish(&mut self, progress: &mut Steady<UnitProgress>, clock: &impl Clock) {
        let status = &mut self.status;
        if status.has_turn && status.replicas == 0 && status.phase == UnitPhase::Ready {
            let why = "it has the turn, and no pod to try the template on; scale it up, or revert the template";
            (status.phase, status.message) = (UnitPhase::Updating, Some(why.into()));
        }
        if self.keeps_template && matches!(status.phase, UnitPhase::Ready | UnitPhase::Updating) {
            (status.phase, status.updated_replicas) = (UnitPhase::Updating, 0);
            progress.reset();
        } else {
            self.report_stall(progress, clock);
        }
    }

    /// A unit has stalled if it makes no progress for longer than an autoscaler needs to add a node.
    fn report_stall(&mut self, progress: &mut Steady<UnitProgress>, clock: &impl Clock) {
        let UnitStatus { ready_replicas: ready, updated_replicas: updated, replicas, .. } =
            self.status;
        let node_wait = self.grid.node_wait;
        // While the hook is being called, its own timeout applies.
        let is_calling =
            self.status.drain.as_ref().is_some_and(|one| one.phase == DrainPhase::Draining);
        let generation = self.blueprint.grid.metadata.generation;
        let state = UnitProgress { generation, ready, updated };
        if self.status.phase == UnitPhase::Ready || self.status.message.is_some() || is_calling {
            progress.reset();
        } else if progress.has_lasted(state, node_wait.unsigned_abs(), clock) {
            let state = match &self.status.growing_claims[..] {
                [] => format!("of {replicas} pods {ready} are ready and {updated} updated"),
                claims => format!(
                    "see the events of {}, which must grow",
                    name_list(claims.iter().map(String::as_str))
                ),
            };
            self.status.message = Some(format!("no progress for {node_wait:#}; {state}"));
        }
    }

    /// Takes the counts and the phase from the StatefulSet.
    pub(super) fn report(&mut self) {
        let is_drained = |pod: &&Endpoint| self.grid.previous.drained_pods.contains(&pod.id.name);
        let awaits_undo = self.goal == UnitGoal::Wanted && self.pods.iter().any(is_drained);
        let (status, set) = (&mut self.status, &self.set);
        status.ready_replicas = to_i32(set.ready);
        status.updated_replicas = if set.is_observed { to_i32(set.updated) } else { 0 };
        status.phase = match (set.phase(self.desired), &status.drain) {
            (UnitPhase::Ready, Some(drain)) if drain.cause == Some(DrainCause::ScaleDown) => {
                UnitPhase::Scaling
            }
            (UnitPhase::Ready, Some(_)) => UnitPhase::Updating,
            (UnitPhase::Ready, None) if awaits_undo => UnitPhase::Scaling,
            (phase, _) => phase,
        };
    }
}
