//! The StatefulGrid: reading what it has, and carrying out what [`spread_core::grid`] decides.

mod apply;
mod claims;
mod drain;
mod observe;
mod unit;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{ResourceExt, core::PartialObjectMeta};
use spread_core::{
    api::marks,
    clock::Clock,
    grid::{
        self, Blueprint, ChildKind, GridPlan, GridReason, GridSnapshot, StatefulGrid,
        StatefulGridStatus, UnitOutcome,
    },
    objects::Id,
};
use spread_shared::{
    backoff::Backoff,
    cache::Stored,
    cluster::{Event, Result},
};
use tokio::sync::OnceCell;

use self::unit::{Unit, UnitState};
use crate::{
    context::Context,
    extension::{Gauge, Objects, Operator, Scope},
    queues::Queues,
    runtime::Queue,
};

/// The metadata of a StatefulSet or a Service. The type parameter makes no difference.
type ChildMetadata = Stored<PartialObjectMeta<Service>>;

const CONCURRENT_UNITS: usize = 16;
/// The first and the longest pause between checks of what no watch reports: a dependency, a Secret, a
/// claim, a budget, or an object that has a unit's name and is not the grid's.
const RECHECK_PAUSES: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(15));

#[derive(Default)]
pub struct GridOperator {
    /// One entry for each unit that has a goal.
    units: BTreeMap<String, UnitState>,
    /// Set while the grid waits for something that no watch reports.
    recheck: Option<Recheck>,
}

struct Recheck {
    backoff: Backoff,
    due: Instant,
}

impl Operator for GridOperator {
    type Object = StatefulGrid;
    type Reason = GridReason;
    type Shared = ();
    const KIND: &str = "StatefulGrid";
    const GAUGES: &[Gauge<StatefulGridStatus>] = &[
        ("grid_units", "Units of a grid", |status| status.unit_count),
        ("grid_available_units", "Units that are ready or have a ready pod", |status| {
            status.available_units
        }),
        ("grid_ready_units", "Units that are ready", |status| status.ready_units),
    ];
    const ROUTINE: &[GridReason] = &[GridReason::Progressing, GridReason::WaitingForDependency];

    fn conditions(status: &StatefulGridStatus) -> &[Condition] {
        &status.conditions
    }

    fn queue(queues: &Queues) -> &Queue {
        &queues.grids
    }

    /// Pods need no watch, since a change that matters to a unit shows in its StatefulSet's status.
    async fn watch(context: &Arc<Context>, _: &Arc<()>) {
        let follow = |kind| {
            context.cluster().watch(&apply::query(kind, "").labelled(marks::GRID).metadata())
        };
        let mut events = stream::select(follow(ChildKind::StatefulSet), follow(ChildKind::Service));
        while let Some(event) = events.next().await {
            let (Event::<ChildMetadata>::Applied(child) | Event::Deleted(child)) = event else {
                continue;
            };
            // Someone may have edited the child's label, so its grid is found by the owner reference.
            for owner in child.guard.owner_references().iter().filter(|one| one.kind == Self::KIND)
            {
                context.queues.grids.wake(&Id::new(&child.id.namespace, &owner.name));
            }
        }
    }

    async fn reconcile(
        &mut self,
        scope: &Scope<'_>,
        grid: &StatefulGrid,
        _: &Objects<StatefulGrid>,
        (): &(),
    ) -> Result {
        let (previous, declared) = (&grid.status.clone().unwrap_or_default(), &grid.spec);
        let discovered = observe::discovered_units(scope, declared);
        let names = grid::wanted_units(declared, &discovered);
        let blueprints = |grid| Vec::from_iter(names.iter().map(|unit| Blueprint { grid, unit }));
        let is_budgeted = grid::is_budgeted(observe::budgets(scope).await?, &blueprints(grid));
        let evicting = if is_budgeted { grid::evicting_updates(grid) } else { None };
        let effective = evicting.as_ref().unwrap_or(grid);
        let wanted = &blueprints(effective);

        let mut inventory = observe::inventory(scope, effective).await?;
        let existing = inventory.existing_units(previous);
        let goals = &grid::unit_goals(declared, &discovered, &existing, &previous.units, scope.now);
        inventory.adopt(effective, wanted);
        observe::needs(scope, &effective.spec, wanted, &mut inventory).await?;
        let snapshot = GridSnapshot {
            declared,
            effective,
            goals,
            wanted,
            inventory: &inventory,
            previous,
            used_hooks: &scope.used_hooks,
            is_budgeted,
            is_deleting: scope.is_deleting(),
            node_wait: scope.context.node_wait(),
            now: scope.now,
        };
        if let Some((status, ready)) = snapshot.record_drained_pods() {
            scope.requeue_now();
            return scope.commit(&status, &[ready.any()], scope.has_finalizer()).await;
        }
        self.units.retain(|name, _| goals.contains_key(name));
        for name in goals.keys() {
            self.units.entry(name.clone()).or_default();
        }
        let stale = self.stale_units(scope, &snapshot).await?;

        let outcomes = self.act(scope, grid::step(&snapshot, &stale)).await;

        let end = grid::conclude(&snapshot, outcomes);
        let has_changed = end.status.units != previous.units
            || grid.metadata.generation != previous.observed_generation;
        if has_changed || !end.needs_recheck {
            self.recheck = None;
        }
        if end.needs_recheck {
            self.schedule_recheck(scope);
        }
        scope.keep_hooks(end.hooks);
        scope.commit(&end.status, &[end.ready.any()], end.needs_finalizer).await
    }
}

impl GridOperator {
    /// The wanted units whose StatefulSet has another pod template than the grid would give it.
    async fn stale_units<'a>(
        &mut self,
        scope: &Scope<'_>,
        snapshot: &GridSnapshot<'a>,
    ) -> Result<BTreeSet<&'a str>> {
        let mut checks = Vec::new();
        for (unit, state) in snapshot.goals.keys().zip(self.units.values_mut()) {
            if let Some(live) = snapshot.set_to_update(unit) {
                checks.push(Box::pin(async move {
                    let is_stale = state.is_stale(scope, snapshot.blueprint(unit), live).await;
                    is_stale.map(|is_stale| is_stale.then_some(unit.as_str()))
                }));
            }
        }
        let stale: Vec<_> = stream::iter(checks).buffered(CONCURRENT_UNITS).try_collect().await?;
        Ok(stale.into_iter().flatten().collect())
    }

    /// Carries out the units' plans side by side. A unit that fails does not stop the others.
    async fn act(&mut self, scope: &Scope<'_>, plan: GridPlan<'_>) -> Vec<UnitOutcome> {
        if plan.grants_turn {
            scope.requeue_now();
        }
        let (may_disrupt, claims) = (&AtomicBool::new(plan.may_disrupt), &OnceCell::new());
        let mut units = Vec::new();
        for (plan, state) in plan.units.into_iter().zip(self.units.values_mut()) {
            units.push(Box::pin(Unit { scope, plan, state, may_disrupt, claims }.reconcile()));
        }
        stream::iter(units).buffer_unordered(CONCURRENT_UNITS).collect().await
    }

    /// The pause grows each time that it runs out, and not when something else wakes the grid.
    fn schedule_recheck(&mut self, scope: &Scope<'_>) {
        let now = scope.instant();
        let first = || Recheck { backoff: Backoff::new(RECHECK_PAUSES), due: now };
        let recheck = self.recheck.get_or_insert_with(first);
        if recheck.due <= now {
            recheck.due = now + recheck.backoff.pause();
        }
        scope.requeue_at(recheck.due);
    }
}
