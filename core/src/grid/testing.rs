//! A short way to build the snapshot of a grid.

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{
    Blueprint, Child, ChildKind, GridSnapshot, Inventory, StatefulGrid, StatefulGridStatus,
    unit_goals,
};
use crate::{
    drain::UsedHooks,
    objects::{Endpoint, Pod},
    testing::{at, pod},
};

/// A grid named `db`, and its namespace.
pub struct Fixture {
    grid: StatefulGrid,
    pub inventory: Inventory,
    pub previous: StatefulGridStatus,
    pub is_budgeted: bool,
}

impl Fixture {
    pub fn new(mut spec: Value) -> Self {
        if spec["template"].is_null() {
            spec["template"] = json!({});
        }
        Self {
            grid: StatefulGrid::new("db", serde_json::from_value(spec).unwrap()),
            inventory: Inventory::default(),
            previous: StatefulGridStatus::default(),
            is_budgeted: false,
        }
    }

    /// Adds a StatefulSet of this size, and its pods, which are all ready.
    pub(crate) fn add_unit(&mut self, unit: &str, size: u64) -> &mut Child {
        let name = format!("db-{unit}");
        let member = |ordinal| {
            let named = pod(&format!("{name}-{ordinal}"), "");
            let uid = named.id.name.clone();
            let pod = Pod { uid, owned: false, ready_since: Some(at(0)), ..named };
            Endpoint { pod, has_started: true, ..Endpoint::default() }
        };
        self.inventory.pods.insert(unit.into(), (0..size).map(member).collect());
        let status = json!({"replicas": size, "readyReplicas": size, "availableReplicas": size, "updatedReplicas": size});
        let set = json!({"metadata": {"name": name}, "spec": {"replicas": size}, "status": status});
        let children = self.inventory.objects.entry(unit.into()).or_default();
        children.insert(0, Child::new(ChildKind::StatefulSet, set).unwrap());
        &mut children[0]
    }

    pub fn observe<T>(&self, decide: impl for<'a> FnOnce(&'a GridSnapshot<'a>) -> T) -> T {
        let Self { grid, inventory, previous, is_budgeted } = self;
        let wanted = grid.spec.units.iter().map(|unit| Blueprint { grid, unit: &unit.name });
        let existing = inventory.existing_units(previous);
        decide(&GridSnapshot {
            declared: &grid.spec,
            effective: grid,
            goals: &unit_goals(&grid.spec, &[].into(), &existing, &previous.units, at(0)),
            wanted: &Vec::from_iter(wanted),
            inventory,
            previous,
            used_hooks: &UsedHooks::default(),
            is_budgeted: *is_budgeted,
            is_deleting: false,
            node_wait: SignedDuration::from_mins(10),
            now: at(0),
        })
    }
}
