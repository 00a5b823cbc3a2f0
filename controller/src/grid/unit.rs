//! Carrying out the plan of one unit.

use std::sync::atomic::AtomicBool;

use serde_json::Value;
use spread_core::{
    clock::{Clock, Steady},
    event::Event,
    grid::{
        Blueprint, Child, ChildKind, UnitEnd, UnitGoal, UnitOutcome, UnitPlan, UnitProgress,
        UnitStep, headless_name,
    },
};
use spread_shared::cluster::{Error, Result};
use tokio::sync::OnceCell;

use super::apply::{self, Applied};
use crate::extension::{Scope, drain::Drainer};

/// Why a unit is `Failed`.
pub enum UnitError {
    Request(Error),
    /// The unit cannot be made as the grid declares it. The text says what to correct.
    Impossible(String),
}

impl From<Error> for UnitError {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

impl UnitError {
    fn into_message(self) -> String {
        match self {
            Self::Impossible(why) | Self::Request(Error::Refused(why)) => why,
            Self::Request(error) => error.to_string(),
        }
    }
}

/// What one reconcile of a unit leaves for the next.
#[derive(Default)]
pub struct UnitState {
    applied: Applied,
    pub drainer: Drainer,
    /// The last answer of [`is_stale`](Self::is_stale), which is valid until either generation changes.
    staleness: Option<(Generations, bool)>,
    progress: Steady<UnitProgress>,
}

#[derive(Clone, Copy, PartialEq)]
struct Generations {
    grid: Option<i64>,
    set: Option<i64>,
}

impl UnitState {
    /// Whether the grid would give the `live` StatefulSet another pod template. A template that cannot
    /// be rendered, or that the API server refuses, counts as another.
    pub async fn is_stale(
        &mut self,
        scope: &Scope<'_>,
        unit: Blueprint<'_>,
        live: &Child,
    ) -> Result<bool> {
        let generations =
            Generations { grid: unit.grid.metadata.generation, set: live.metadata.generation };
        if let Some((checked, is_stale)) = self.staleness
            && checked == generations
        {
            return Ok(is_stale);
        }
        let Ok(wanted) = unit.stateful_set(live.set.replicas) else { return Ok(true) };
        let is_stale = match apply::changes_pods(scope, wanted, live).await {
            Err(Error::Refused(_)) => return Ok(true),
            answer => answer?,
        };
        self.staleness = Some((generations, is_stale));
        Ok(is_stale)
    }
}

pub struct Unit<'a> {
    pub scope: &'a Scope<'a>,
    pub plan: UnitPlan<'a>,
    pub state: &'a mut UnitState,
    /// The grid's [`may_disrupt`](spread_core::grid::GridPlan::may_disrupt). The first unit that
    /// uses it sets it to false.
    pub may_disrupt: &'a AtomicBool,
    /// The namespace's claims, which the first unit that needs them lists.
    pub claims: &'a OnceCell<Vec<Value>>,
}

impl Unit<'_> {
    pub async fn reconcile(mut self) -> UnitOutcome {
        let is_removed = self.act().await.unwrap_or_else(|error| {
            self.plan.fail(error.into_message());
            false
        });
        self.plan.finish(&mut self.state.progress, self.scope.request);
        let UnitPlan { grid, status, ended, is_calling, needs_recheck, .. } = self.plan;
        let (drain, hook) = (status.drain.as_ref(), grid.declared.drain.as_ref());
        let trouble = drain.and_then(|drain| self.state.drainer.trouble(self.scope, drain, hook));
        UnitOutcome { status, is_removed, ended, is_calling, trouble, needs_recheck }
    }

    /// Returns whether the unit was removed.
    async fn act(&mut self) -> Result<bool, UnitError> {
        let (scope, UnitPlan { grid, blueprint, goal, .. }) = (self.scope, &self.plan);
        let (grid, blueprint) = (*grid, *blueprint);
        if let UnitGoal::Vanished { until, .. } = goal {
            scope.requeue_by(scope.now, *until);
        }
        self.keep_annotations().await?;
        let written = self.write().await;
        // A drain is undone or finished even if the StatefulSet cannot be written.
        self.plan.note_written(written.as_ref().ok().and_then(Option::as_ref));
        self.drain(matches!(written, Ok(Some(_)))).await?;
        let written = written?;
        let end = self.plan.end(written.as_ref());
        if let Some(set) = &written {
            if self.plan.may_fall_behind(set) && self.state.is_stale(scope, blueprint, set).await? {
                self.plan.report_fallen_behind();
            }
            self.resize(set).await?;
        }
        match end {
            UnitEnd::Stays => Ok(false),
            UnitEnd::Failed(why) => Err(UnitError::Impossible(why)),
            UnitEnd::Remove => {
                // The StatefulSet comes first in the inventory, so the Services go last.
                for child in grid.inventory.objects.get(blueprint.unit).into_iter().flatten() {
                    apply::delete(scope, child).await?;
                }
                let message = format!("Removed unit {}", blueprint.unit);
                scope.publish(Event::normal("UnitRemoved", message));
                Ok(true)
            }
        }
    }

    /// Takes the plan's step, and returns the StatefulSet as it is afterwards.
    async fn write(&mut self) -> Result<Option<Child>, UnitError> {
        Ok(match (self.plan.step(), self.plan.live) {
            (UnitStep::Apply(replicas), _) => Some(self.apply(replicas).await?),
            (UnitStep::Shrink(replicas), Some(live)) => {
                let spec = self.plan.blueprint.shrunk_spec(replicas);
                Some(apply::amend(self.scope, live, spec).await?)
            }
            (_, live) => live.cloned(),
        })
    }

    /// Applies the Services, and then the StatefulSet.
    async fn apply(&mut self, replicas: u64) -> Result<Child, UnitError> {
        let (scope, plan, applied) = (self.scope, &self.plan, &mut self.state.applied);
        let (Blueprint { grid, unit }, name) = (plan.blueprint, plan.blueprint.name());
        let set = plan.manifest(replicas).map_err(UnitError::Impossible)?;
        let mut services = plan.blueprint.services().into_iter();
        for name in [&headless_name(&name), &name] {
            let live = plan.grid.inventory.object(unit, ChildKind::Service, name);
            if let Some(wanted) = services.next() {
                applied.apply(scope, grid, ChildKind::Service, name, wanted, live).await?;
            } else if let Some(unwanted) = live {
                apply::delete(scope, unwanted).await?;
            }
        }
        let set = applied.apply(scope, grid, ChildKind::StatefulSet, &name, set, plan.live).await?;
        if plan.live.is_none() && plan.status.replacement.is_none() {
            scope.publish(Event::normal("UnitCreated", format!("Created unit {unit}")));
        }
        Ok(set)
    }
}
