//! One reconcile of one unit: carrying out its plan.

use std::sync::atomic::AtomicBool;

use serde_json::{Value, json};
use spread_core::{
    clock::{Clock, Steady},
    drain::Drain,
    event::Event,
    grid::{
        Blueprint, Child, ChildKind, UnitEnd, UnitGoal, UnitPhase, UnitPlan, UnitStep, claims,
        headless_name,
    },
};
use spread_shared::cluster::{Error, Result};
use tokio::sync::OnceCell;

use super::{
    apply::{self, Applied},
    inventory::RECHECK,
};
use crate::extension::{Scope, drain::Drainer};

#[derive(Default)]
pub struct UnitState {
    applied: Applied,
    pub drainer: Drainer,
    /// Whether it has an old template, as of these generations of the grid and of its StatefulSet.
    is_stale: Option<([Option<i64>; 2], bool)>,
    progress: Steady<(Option<i64>, i32, i32)>,
}

impl UnitState {
    /// Whether the grid would give a StatefulSet other pods than it has, or cannot give it any.
    pub async fn is_stale(
        &mut self,
        scope: &Scope<'_>,
        unit: Blueprint<'_>,
        live: &Child,
    ) -> Result<bool> {
        let as_of = [unit.grid.metadata.generation, live.metadata.generation];
        if let Some((_, known)) = self.is_stale.filter(|(then, _)| *then == as_of) {
            return Ok(known);
        }
        let Ok(wanted) = unit.stateful_set(live.set.replicas) else { return Ok(true) };
        match apply::changes_pods(scope, wanted, live).await {
            Err(Error::Refused(_)) => Ok(true),
            found => Ok(self.is_stale.insert((as_of, found?)).1),
        }
    }
}

pub struct Unit<'a> {
    pub scope: &'a Scope<'a>,
    pub plan: UnitPlan<'a>,
    pub state: &'a mut UnitState,
    /// Under a disruption budget, whether a ready pod may begin to drain. A budget knows only of
    /// pods that are gone, so it would let every unit drain one.
    pub may_disrupt: Option<&'a AtomicBool>,
    /// The namespace's, once a unit has needed them.
    pub claims: &'a OnceCell<Vec<Value>>,
    /// Whether it keeps its pod template, until its turn comes and the new one's pods can start.
    pub is_held: bool,
    pub ended: Option<Drain>,
    /// Whether a drain that is still wanted runs the spec's steps.
    pub is_calling: bool,
}

impl Unit<'_> {
    /// Returns the unit, and whether it still exists.
    pub async fn reconcile(mut self) -> (Self, bool) {
        let exists = self.take_step().await.unwrap_or_else(|error| {
            let message = if let Error::Refused(why) = error { why } else { error.to_string() };
            (self.plan.status.phase, self.plan.status.message) = (UnitPhase::Failed, Some(message));
            self.scope.requeue_in(RECHECK);
            true
        });
        let (node_wait, status) = (self.scope.context.node_wait(), &mut self.plan.status);
        if status.has_turn && status.replicas == 0 && status.phase == UnitPhase::Ready {
            let why = "it has the turn, and no pod to try the template on; scale it up, or revert the template";
            (status.phase, status.message) = (UnitPhase::Updating, Some(why.into()));
        }
        if self.is_held && matches!(self.plan.status.phase, UnitPhase::Ready | UnitPhase::Updating)
        {
            (self.plan.status.phase, self.plan.status.updated_replicas) = (UnitPhase::Updating, 0);
            self.state.progress.reset();
        } else {
            self.plan.report_stall(&mut self.state.progress, node_wait, self.scope.request);
        }
        (self, exists)
    }

    async fn take_step(&mut self) -> Result<bool> {
        let (scope, UnitPlan { grid, blueprint, goal, live, is_left_alone, .. }) =
            (self.scope, &self.plan);
        let (grid, blueprint, live, is_left_alone) = (*grid, *blueprint, *live, *is_left_alone);
        if let UnitGoal::Vanished { until, .. } = goal {
            scope.requeue_by(scope.now, *until);
        }
        self.disown_annotations().await?;
        let written = match (self.plan.step(), live) {
            (UnitStep::Apply(replicas), _) => self.apply(replicas).await.map(Some),
            (UnitStep::Shrink(replicas), Some(live)) => {
                let retention = blueprint.retention(true);
                let spec = json!({"replicas": replicas, "persistentVolumeClaimRetentionPolicy": retention});
                apply::amend(scope, live, spec).await.map(Some)
            }
            _ => Ok(live.cloned()),
        };
        // A drain is withdrawn or finished even if the StatefulSet cannot be written.
        self.plan.took(written.as_ref().ok().and_then(Option::as_ref));
        self.drain(matches!(written, Ok(Some(_))) && !is_left_alone).await?;
        let written = written?;
        let end = self.plan.end(written.as_ref());
        if let Some(set) = &written {
            // A unit without nodes keeps its pods, since new ones could not run. So it may fall behind.
            let may_fall_behind = is_left_alone
                && !grid.is_deleting
                && !set.is_deleting()
                && grid.declared.node_label.is_some();
            if may_fall_behind && self.state.is_stale(scope, blueprint, set).await? {
                let status = &mut self.plan.status;
                (status.phase, status.updated_replicas) = (UnitPhase::Updating, 0);
                status.message =
                    Some("it keeps an old template, since no node has its label".into());
            }
            self.resize(set).await?;
        }
        match end {
            UnitEnd::Stays => Ok(true),
            UnitEnd::Failed(why) => Err(Error::Refused(why)),
            UnitEnd::Remove => {
                // The StatefulSet comes first in the inventory, so the Services go last.
                for child in grid.inventory.objects.get(blueprint.unit).into_iter().flatten() {
                    apply::delete(scope, child).await?;
                }
                let message = format!("Removed unit {}", blueprint.unit);
                scope.publish(Event::normal("UnitRemoved", message));
                Ok(false)
            }
        }
    }

    async fn apply(&mut self, replicas: u64) -> Result<Child> {
        let (scope, UnitPlan { grid: snapshot, blueprint, live, .. }) = (self.scope, &self.plan);
        let (Blueprint { grid, unit }, name) = (*blueprint, blueprint.name());
        let mut set = blueprint
            .stateful_set(replicas)
            .map_err(|error| Error::Refused(format!("its patch does not apply: {error}")))?;
        let replacement = &self.plan.status.replacement;
        match live {
            Some(live) => claims::keep_templates(&mut set, live),
            None => replacement.iter().for_each(|replacement| replacement.annotate(&mut set)),
        }
        if let Some(live) = live.filter(|_| self.is_held) {
            set["spec"]["template"] = live.spec["template"].clone();
        }
        blueprint.note_drained(&mut set, &snapshot.previous.drained_pods);
        let mut services = blueprint.services().into_iter();
        for name in [&headless_name(&name), &name] {
            let live = snapshot.inventory.object(unit, ChildKind::Service, name);
            if let Some(wanted) = services.next() {
                let wanted = (ChildKind::Service, name.as_str(), wanted);
                self.state.applied.apply(scope, grid, wanted, live).await?;
            } else if let Some(unwanted) = live {
                apply::delete(scope, unwanted).await?;
            }
        }
        let wanted = (ChildKind::StatefulSet, name.as_str(), set);
        let applied = self.state.applied.apply(scope, grid, wanted, *live).await?;
        if live.is_none() && replacement.is_none() {
            scope.publish(Event::normal("UnitCreated", format!("Created unit {unit}")));
        }
        Ok(applied)
    }
}
