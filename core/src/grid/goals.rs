//! Which units a grid has, and what is to become of each.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{StatefulGridSpec, UnitStatus};
use crate::api::stored_time;

/// What is to become of a unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnitGoal {
    Wanted,
    /// No node has had the unit's label value `since` that time. The unit is left as it is `until`
    /// it is removed, or for ever if there is no such time.
    Vanished {
        since: Timestamp,
        until: Option<Timestamp>,
    },
    /// `spec.units` is empty, or no node at all has the label. Either is more likely a mistake than
    /// a wish to remove every unit, so the unit is left as it is.
    Frozen,
    Removed,
}

/// The units that the spec names, and those that were `discovered` on the nodes.
pub fn wanted_units<'a>(
    spec: &'a StatefulGridSpec,
    discovered: &'a BTreeSet<String>,
) -> BTreeSet<&'a String> {
    spec.units.iter().map(|unit| &unit.name).chain(discovered).collect()
}

/// The goal of every unit that is wanted or exists.
pub fn unit_goals(
    spec: &StatefulGridSpec,
    discovered: &BTreeSet<String>,
    existing: &BTreeSet<String>,
    previous: &[UnitStatus],
    now: Timestamp,
) -> BTreeMap<String, UnitGoal> {
    let wanted = wanted_units(spec, discovered);
    let goal = |name: &String| match &spec.node_label {
        _ if wanted.contains(name) => UnitGoal::Wanted,
        None if wanted.is_empty() => UnitGoal::Frozen,
        None => UnitGoal::Removed,
        Some(_) if discovered.is_empty() => UnitGoal::Frozen,
        Some(_) => {
            let known = previous.iter().find(|unit| unit.name == *name);
            let known = known.and_then(|unit| unit.vanished_since.as_ref());
            let since = known.cloned().unwrap_or_else(|| stored_time(now)).0;
            let timeout = spec.remove_vanished_after_seconds;
            match timeout.and_then(|seconds| {
                since.checked_add(SignedDuration::from_secs(i64::from(seconds) + 1)).ok()
            }) {
                Some(until) if until <= now => UnitGoal::Removed,
                until => UnitGoal::Vanished { since, until },
            }
        }
    };
    wanted.iter().copied().chain(existing).map(|name| (name.clone(), goal(name))).collect()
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
        let removing = json!({"nodeLabel": "site", "removeVanishedAfterSeconds": 60});
        assert_eq!(goal_of_old(json!({"units": [{"name": "new"}]}), &[], 0), UnitGoal::Removed);
        assert_eq!(goal_of_old(json!({}), &[], 0), UnitGoal::Frozen);
        assert_eq!(goal_of_old(json!({"nodeLabel": "site"}), &["new"], 9_999), vanished(None));
        assert_eq!(goal_of_old(removing.clone(), &["new"], 60), vanished(Some(61)));
        assert_eq!(goal_of_old(removing.clone(), &["new"], 61), UnitGoal::Removed);
        assert_eq!(goal_of_old(removing.clone(), &[], 9_999), UnitGoal::Frozen);
        assert_eq!(goal_of_old(removing, &["old"], 9_999), UnitGoal::Wanted);
    }
}
