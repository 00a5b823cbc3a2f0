//! The StatefulGrid: deciding which units it has, and tending each on its own.

mod apply;
mod inventory;
mod members;
mod unit;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::AtomicBool,
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Service};
use kube::{core::ApiResource, runtime::watcher};
use serde_json::Value;
use spread_core::{
    api::marks,
    condition::READY,
    drain::Drain,
    grid::{self, Blueprint, Fate, StatefulGrid, StatefulGridStatus},
    objects::Id,
};
use spread_shared::cluster::{Client, Error, Event};

use self::{
    inventory::Inventory,
    unit::{Memory, Round, Tending},
};
use super::{gauges::Gauge, supervisor::Operator, turn::Turn};
use crate::reconcile::Subscription;

const CONCURRENT_UNITS: usize = 16;
/// How soon to look again for what is not watched: a dependency, a Secret, a foreign object.
const RECHECK: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Keeper {
    subscription: Option<Subscription>,
    units: BTreeMap<String, Memory>,
}

impl Operator for Keeper {
    type Kind = StatefulGrid;
    const KIND: &str = "StatefulGrid";
    const GAUGES: &[Gauge] = &[
        ("grid_units", "Units of a grid", "unitCount"),
        ("grid_available_units", "Units that are ready or have a ready pod", "availableUnits"),
        ("grid_ready_units", "Units that are ready", "readyUnits"),
    ];
    const ROUTINE: &[&str] = &["Progressing", "WaitingForDependency"];

    /// A pod that matters to a unit changes its StatefulSet's status, so pods need no watch.
    fn triggers(client: &Client) -> BoxStream<'static, Id> {
        let watches = [sets(), services()].map(|resource| {
            client
                .try_watch::<Value>(&resource, "", watcher::Config::default().labels(marks::GRID))
                .boxed()
        });
        let grid_of = |event| {
            let (Ok(Event::Applied(object)) | Ok(Event::Deleted(object))): Result<Event<Value>, _> =
                event
            else {
                return None;
            };
            let metadata = &object["metadata"];
            // A label that was changed by hand is still to be repaired.
            let owner = metadata["ownerReferences"]
                .as_array()?
                .iter()
                .find(|owner| owner["kind"] == Self::KIND)?;
            Some(Id::new(metadata["namespace"].as_str()?, owner["name"].as_str()?))
        };
        stream::select_all(watches)
            .filter_map(move |event| std::future::ready(grid_of(event)))
            .boxed()
    }

    async fn take(&mut self, turn: &Turn, grid: &StatefulGrid) -> Result<(), Error> {
        let mut discovered = BTreeSet::new();
        if let Some(label) = &grid.spec.node_label {
            self.subscription
                .get_or_insert_with(|| turn.env.core.subscribe(None, turn.wake.clone()));
            let store = turn.env.core.store.read();
            discovered.extend(
                store
                    .nodes
                    .all()
                    .filter_map(|node| node.labels.get(label))
                    .filter(|value| !value.is_empty())
                    .cloned(),
            );
        }
        let (previous, declared) = (grid.status.clone().unwrap_or_default(), &grid.spec);
        let units = declared.units.iter().map(|unit| &unit.name).chain(&discovered);
        let is_budgeted =
            inventory::is_budgeted(turn, grid, Vec::from_iter(units).into_iter()).await?;
        let evicting = is_budgeted.then(|| grid::evicting_updates(grid)).flatten();
        let grid = evicting.as_ref().unwrap_or(grid);
        let mut inventory = Inventory::read(turn, grid).await?;
        let draining =
            previous.units.iter().filter(|unit| unit.drain.is_some()).map(|unit| &unit.name);
        let existing = inventory.objects.keys().chain(draining).cloned().collect();
        let fates = grid::fates(&grid.spec, &discovered, &existing, &previous.units, turn.now);
        inventory.check_needs(turn, grid, &fates).await?;

        self.units.retain(|name, _| fates.contains_key(name));
        for name in fates.keys() {
            self.units.entry(name.clone()).or_default();
        }
        let is_taken = previous.units.iter().flat_map(|unit| &unit.drain).any(Drain::is_under_way);
        let round = Round {
            turn,
            declared,
            inventory: &inventory,
            previous: &previous,
            has_leave: is_budgeted.then(|| AtomicBool::new(!is_taken)),
        };
        let mut tendings = Vec::new();
        for ((unit, memory), fate) in self.units.iter_mut().zip(fates.values()) {
            let blueprint = Blueprint { grid, unit };
            tendings.push(Box::pin(Tending::new(&round, blueprint, *fate, memory).run()));
        }
        let mut status = StatefulGridStatus {
            drained_pods: previous.drained_pods.clone(),
            ..StatefulGridStatus::default()
        };
        let (mut results, mut trouble, mut is_calling) =
            (stream::iter(tendings).buffer_unordered(CONCURRENT_UNITS), None, false);
        let (hook, used) = (declared.drain.as_ref(), &turn.used_hooks);
        while let Some(tended) = results.next().await {
            if let Some(drain) = tended.ended {
                drain.remember(&mut status.drained_pods, used.of(&drain.pod).or(hook));
            }
            is_calling |= tended.is_calling;
            trouble =
                trouble.into_iter().chain(tended.trouble).min_by(|a, b| a.message.cmp(&b.message));
            status.units.extend(tended.status);
        }
        status.units.sort_by(|a, b| a.name.cmp(&b.name));
        let drains: Vec<_> = status.units.iter().flat_map(|unit| &unit.drain).collect();
        turn.keep_hooks(used.next(hook, &drains, &status.drained_pods, is_calling));
        let ready = grid::total(&mut status, fates.values().any(|fate| *fate == Fate::Wanted));
        let holds_drain = status.units.iter().any(|unit| unit.drain.is_some());
        turn.commit(&status, &[(READY, &trouble.unwrap_or(ready))], holds_drain).await
    }
}

fn sets() -> ApiResource {
    ApiResource::erase::<StatefulSet>(&())
}

fn services() -> ApiResource {
    ApiResource::erase::<Service>(&())
}
