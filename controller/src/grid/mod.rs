//! The StatefulGrid: deciding which units it has, and reconciling each on its own.

mod apply;
mod claims;
mod drain;
mod inventory;
mod unit;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::AtomicBool},
};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{ResourceExt, core::PartialObjectMeta};
use spread_core::{
    api::marks,
    clock::Clock,
    condition::Verdict,
    drain::Drain,
    grid::{
        self, Blueprint, ChildKind, GridSnapshot, Standing, StatefulGrid, StatefulGridStatus,
        UnitGoal, UnitPlan,
    },
    objects::Id,
};
use spread_shared::{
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

/// The metadata of a child, of either kind.
type Header = Stored<PartialObjectMeta<Service>>;

const CONCURRENT_UNITS: usize = 16;

#[derive(Default)]
pub struct GridOperator {
    units: BTreeMap<String, UnitState>,
}

impl Operator for GridOperator {
    type Object = StatefulGrid;
    type Reason = &'static str;
    type Shared = ();
    const KIND: &str = "StatefulGrid";
    const GAUGES: &[Gauge<StatefulGridStatus>] = &[
        ("grid_units", "Units of a grid", |status| status.unit_count),
        ("grid_available_units", "Units that are ready or have a ready pod", |status| {
            status.available_units
        }),
        ("grid_ready_units", "Units that are ready", |status| status.ready_units),
    ];
    const ROUTINE: &[&str] = &["Progressing", "WaitingForDependency"];

    fn conditions(status: &StatefulGridStatus) -> &[Condition] {
        &status.conditions
    }

    fn queue(queues: &Queues) -> &Queue {
        &queues.grids
    }

    /// A pod that matters to a unit changes its StatefulSet's status, so pods need no watch.
    async fn watch(context: &Arc<Context>, _: &Arc<()>) {
        let follow = |kind| {
            context.cluster().watch(&apply::query(kind, "").labelled(marks::GRID).metadata())
        };
        let mut events = stream::select(follow(ChildKind::StatefulSet), follow(ChildKind::Service));
        while let Some(event) = events.next().await {
            let (Event::<Header>::Applied(child) | Event::Deleted(child)) = event else { continue };
            // By its owner, since a label that was changed by hand is still to be repaired.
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
        let mut discovered = BTreeSet::new();
        if let Some(label) = &declared.node_label {
            scope.requeue_on_node_change();
            let store = scope.context.store.read();
            let values = store.all_nodes().filter_map(|node| node.labels.get(label));
            discovered.extend(values.filter(|value| !value.is_empty()).cloned());
        }
        let names: BTreeSet<_> =
            declared.units.iter().map(|unit| &unit.name).chain(&discovered).collect();
        let wanted = |grid| Vec::from_iter(names.iter().map(|unit| Blueprint { grid, unit }));
        let is_budgeted = inventory::is_budgeted(scope, &wanted(grid)).await?;
        let evicting = if is_budgeted { grid::evicting_updates(grid) } else { None };
        let grid = evicting.as_ref().unwrap_or(grid);

        let mut inventory = inventory::read(scope, grid).await?;
        let draining = previous
            .units
            .iter()
            .filter(|unit| unit.drain.is_some() || unit.replacement.is_some())
            .map(|unit| &unit.name);
        let existing = inventory.objects.keys().chain(draining).cloned().collect();
        let goals =
            grid::unit_goals(&grid.spec, &discovered, &existing, &previous.units, scope.now);
        inventory.want(grid, &wanted(grid));
        inventory::read_needs(scope, grid, &wanted(grid), &mut inventory).await?;
        // They are in the status before any of them starts.
        let forgotten = inventory.forgotten(previous, &wanted(grid));
        if !forgotten.is_empty() && !scope.is_deleting() {
            let mut status = previous.clone();
            status.drained_pods.extend(forgotten);
            scope.requeue_now();
            let ready = Verdict::no("Progressing", "Members from before get undo when they start");
            return scope.commit(&status, &[ready.any()], scope.holds_drain()).await;
        }
        self.units.retain(|name, _| goals.contains_key(name));
        for name in goals.keys() {
            self.units.entry(name.clone()).or_default();
        }

        let is_taken = previous.units.iter().flat_map(|unit| &unit.drain).any(Drain::is_under_way);
        let may_disrupt = is_budgeted.then(|| AtomicBool::new(!is_taken));
        let (is_deleting, now, may_disrupt) =
            (scope.is_deleting(), scope.now, may_disrupt.as_ref());
        let snapshot = GridSnapshot { declared, inventory: &inventory, previous, is_deleting, now };
        let standings = self.standings(scope, (grid, &goals), &snapshot).await?;
        let turns = grid::turns(declared, &standings);
        let held: BTreeSet<_> =
            standings.iter().filter(|one| one.is_held()).map(|one| one.unit).collect();
        if !held.is_disjoint(&turns) {
            scope.requeue_now();
        }
        let (claims, mut units) = (&OnceCell::new(), Vec::new());
        for ((unit, state), goal) in self.units.iter_mut().zip(goals.values()) {
            let mut plan = UnitPlan::new(&snapshot, Blueprint { grid, unit }, *goal);
            let is_held = held.contains(&**unit) || plan.lack().is_some();
            plan.status.has_turn = turns.contains(&**unit);
            let unit = Unit {
                scope,
                plan,
                state,
                may_disrupt,
                claims,
                is_held,
                ended: None,
                is_calling: false,
            };
            units.push(Box::pin(unit.reconcile()));
        }
        let mut units = stream::iter(units).buffer_unordered(CONCURRENT_UNITS);

        let drained_pods = previous.drained_pods.clone();
        let mut status = StatefulGridStatus { drained_pods, ..StatefulGridStatus::default() };
        let (hook, used) = (declared.drain.as_ref(), &scope.used_hooks);
        let (mut troubles, mut is_calling) = (Vec::new(), false);
        while let Some((Unit { plan, state, ended, is_calling: calls, .. }, exists)) =
            units.next().await
        {
            if let Some(drain) = ended {
                drain.remember(&mut status.drained_pods, used.of(&drain.pod).or(hook));
            }
            is_calling |= calls;
            let drain = plan.status.drain.as_ref();
            troubles.extend(drain.and_then(|drain| {
                state.drainer.trouble(scope, drain, hook).map(|why| why.convert())
            }));
            if exists || drain.is_some() {
                status.units.push(plan.status);
            }
        }
        status.units.sort_by(|a, b| a.name.cmp(&b.name));
        let drains: Vec<_> = status.units.iter().flat_map(|unit| &unit.drain).collect();
        scope.keep_hooks(used.next(hook, &drains, &status.drained_pods, is_calling));
        let holds_drain =
            !drains.is_empty() || status.units.iter().any(|unit| unit.replacement.is_some());
        let ready = grid::total(&mut status, !names.is_empty());
        let trouble = troubles.into_iter().min_by(|a, b| a.message.cmp(&b.message));
        scope.commit(&status, &[trouble.unwrap_or(ready).any()], holds_drain).await
    }
}

impl GridOperator {
    /// Those of the wanted units.
    async fn standings<'a>(
        &mut self,
        scope: &Scope<'_>,
        (grid, goals): (&StatefulGrid, &'a BTreeMap<String, UnitGoal>),
        snapshot: &GridSnapshot<'a>,
    ) -> Result<Vec<Standing<'a>>> {
        if snapshot.is_deleting {
            return Ok(Vec::new());
        }
        let mut standings = Vec::new();
        for ((unit, goal), state) in goals.iter().zip(self.units.values_mut()) {
            let previous = snapshot.previous.units.iter().find(|status| status.name == *unit);
            let (blueprint, inventory) = (Blueprint { grid, unit }, snapshot.inventory);
            let live = inventory.stateful_set(blueprint).filter(|live| !live.is_deleting());
            if *goal == UnitGoal::Wanted {
                standings.push(Box::pin(async move {
                    let is_stale = match live {
                        Some(live) => state.is_stale(scope, blueprint, live).await?,
                        None => false,
                    };
                    Ok(Standing { unit, set: live.map(|live| &live.set), is_stale, previous })
                }));
            }
        }
        stream::iter(standings).buffered(CONCURRENT_UNITS).try_collect().await
    }
}
