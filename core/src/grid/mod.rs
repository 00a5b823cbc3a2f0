//! Which units a grid has, what each is made of, and how it shrinks and updates.

mod api;
mod child;
pub mod claims;
mod inventory;
mod members;
mod plan;
mod render;
mod turns;
mod unit;
mod validation;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

pub use self::{
    api::*,
    child::{Child, ChildKind, MANAGER},
    inventory::Inventory,
    members::{UnitMembers, never_started, stand_in, takeover_obstacle},
    plan::{GridSnapshot, UnitEnd, UnitPlan, UnitStep},
    render::{Blueprint, headless_name, set_name},
    turns::{Standing, turns},
    unit::{Set, UnitSnapshot},
};
use crate::{
    api::{stored_time, to_i32},
    condition::{Verdict, name_list},
    drain::DrainCause,
};

/// What is to become of a unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnitGoal {
    Wanted,
    /// No node has had its label since then. It is left as it is, until the time if there is one.
    Vanished {
        since: Timestamp,
        until: Option<Timestamp>,
    },
    /// It is left as it is, since the list that named it is empty or no node at all has the label.
    /// That is more likely a mistake than an intent.
    Frozen,
    Removed,
}

/// Every unit that is named, has nodes or exists.
pub fn unit_goals(
    spec: &StatefulGridSpec,
    discovered: &BTreeSet<String>,
    existing: &BTreeSet<String>,
    previous: &[UnitStatus],
    now: Timestamp,
) -> BTreeMap<String, UnitGoal> {
    let wanted: BTreeSet<_> = spec.units.iter().map(|unit| &unit.name).chain(discovered).collect();
    let goal = |name: &String| match &spec.node_label {
        _ if wanted.contains(name) => UnitGoal::Wanted,
        None if wanted.is_empty() => UnitGoal::Frozen,
        None => UnitGoal::Removed,
        Some(_) if discovered.is_empty() => UnitGoal::Frozen,
        Some(_) => {
            let known = previous.iter().find(|unit| unit.name == *name);
            let known = known.and_then(|unit| unit.vanished_since.as_ref());
            let since = known.cloned().unwrap_or_else(|| stored_time(now)).0;
            let patience = spec.remove_vanished_after_seconds;
            match patience.and_then(|seconds| {
                since.checked_add(SignedDuration::from_secs(i64::from(seconds) + 1)).ok()
            }) {
                Some(until) if until <= now => UnitGoal::Removed,
                until => UnitGoal::Vanished { since, until },
            }
        }
    };
    wanted.iter().copied().chain(existing).map(|name| (name.clone(), goal(name))).collect()
}

/// The grid as one that replaces its pods itself, if its StatefulSets would do that past a budget.
///
/// Its hook is a placeholder.
pub fn evicting_updates(grid: &StatefulGrid) -> Option<StatefulGrid> {
    let (spec, strategy) = (&grid.spec, &grid.spec.template["updateStrategy"]);
    let is_by_hand =
        strategy["type"] == "OnDelete" || strategy["rollingUpdate"]["partition"].as_u64() > Some(0);
    if is_by_hand || spec.drains_on(DrainCause::Update) {
        return None;
    }
    let shrinks = spec.drains_on(DrainCause::ScaleDown).then_some(DrainCause::ScaleDown);
    let mut grid = grid.clone();
    grid.spec.drain_on = Some(shrinks.into_iter().chain([DrainCause::Update]).collect());
    grid.spec.drain.get_or_insert_default();
    Some(grid)
}

/// Fills in the totals, and says whether the grid is ready.
pub fn total(status: &mut StatefulGridStatus, has_wanted_units: bool) -> Verdict {
    let count = |counts: fn(&&UnitStatus) -> bool| {
        to_i32(status.units.iter().filter(counts).count() as u64)
    };
    status.unit_count = count(|_| true);
    status.ready_units = count(|unit| unit.phase == UnitPhase::Ready);
    status.available_units =
        count(|unit| unit.phase == UnitPhase::Ready || unit.ready_replicas > 0);

    let first = |phase| status.units.iter().find(|unit| unit.phase == phase);
    let message = |unit: &UnitStatus| unit.message.clone().unwrap_or_default();
    let unready = status.units.iter().filter(|unit| unit.phase != UnitPhase::Ready);
    if let Some(unit) = first(UnitPhase::Failed) {
        Verdict::no("UnitFailed", format!("Unit {}: {}", unit.name, message(unit)))
    } else if !has_wanted_units {
        let why = "No unit is named, and no node has the label. Units that exist are kept; delete the grid to remove them";
        Verdict::no("NoUnits", why)
    } else if let Some(unit) = first(UnitPhase::Waiting) {
        Verdict::no("WaitingForDependency", message(unit))
    } else if let Some(unit) = unready.clone().find(|unit| unit.message.is_some()) {
        Verdict::no("UnitBlocked", format!("Unit {}: {}", unit.name, message(unit)))
    } else if status.ready_units < status.unit_count {
        let names = name_list(unready.map(|unit| unit.name.as_str()));
        Verdict::no("Progressing", format!("Not ready: {names}"))
    } else {
        Verdict::yes("UnitsReady", "")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::at;

    fn goal_of_old(mut spec: Value, discovered: &[&str], now: i64) -> UnitGoal {
        spec["template"] = json!({});
        let previous = UnitStatus {
            name: "old".into(),
            vanished_since: Some(stored_time(at(0))),
            ..UnitStatus::default()
        };
        let discovered = discovered.iter().map(|name| name.to_string()).collect();
        unit_goals(
            &serde_json::from_value(spec).unwrap(),
            &discovered,
            &["old".into()].into(),
            &[previous],
            at(now),
        )["old"]
    }

    #[test]
    fn a_unit_is_removed_only_on_a_clear_wish() {
        let vanished =
            |until: Option<i64>| UnitGoal::Vanished { since: at(0), until: until.map(at) };
        let patient = json!({"nodeLabel": "site", "removeVanishedAfterSeconds": 60});
        assert_eq!(goal_of_old(json!({"units": [{"name": "new"}]}), &[], 0), UnitGoal::Removed);
        assert_eq!(goal_of_old(json!({}), &[], 0), UnitGoal::Frozen);
        assert_eq!(goal_of_old(json!({"nodeLabel": "site"}), &["new"], 9_999), vanished(None));
        assert_eq!(goal_of_old(patient.clone(), &["new"], 60), vanished(Some(61)));
        assert_eq!(goal_of_old(patient.clone(), &["new"], 61), UnitGoal::Removed);
        assert_eq!(goal_of_old(patient.clone(), &[], 9_999), UnitGoal::Frozen);
        assert_eq!(goal_of_old(patient, &["old"], 9_999), UnitGoal::Wanted);
    }
}
