//! The decisions that concern all units of a grid together.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{
    Blueprint, Child, GridReason, Inventory, StatefulGrid, StatefulGridSpec, StatefulGridStatus,
    UnitGoal, UnitPlan, UnitStatus,
    turns::{UnitRollout, turns},
};
use crate::{
    condition::Verdict,
    drain::{Drain, UsedHooks},
};

/// What the controller knows of one grid, at one moment.
pub struct GridSnapshot<'a> {
    /// The spec as the user wrote it.
    pub declared: &'a StatefulGridSpec,
    /// The grid that units are rendered from. Under a budget this may be the copy that
    /// [`evicting_updates`](super::evicting_updates) returns, whose hook must not be called.
    pub effective: &'a StatefulGrid,
    pub goals: &'a BTreeMap<String, UnitGoal>,
    /// The units whose goal is [`UnitGoal::Wanted`], by name.
    pub wanted: &'a [Blueprint<'a>],
    pub inventory: &'a Inventory,
    pub previous: &'a StatefulGridStatus,
    pub used_hooks: &'a UsedHooks,
    /// Whether a disruption budget selects the pods of a wanted unit.
    pub is_budgeted: bool,
    pub is_deleting: bool,
    /// How long an autoscaler may take.
    pub node_wait: SignedDuration,
    pub now: Timestamp,
}

pub struct GridPlan<'a> {
    /// One plan for each of the snapshot's `goals`, in their order.
    pub units: Vec<UnitPlan<'a>>,
    /// Whether a unit was given a turn. It takes that turn in the next reconcile, which is due at once.
    pub grants_turn: bool,
    /// Whether one unit may begin to drain a ready pod under a disruption budget. A budget counts a
    /// drained pod as healthy, so on its own it would let every unit drain a pod at once.
    pub may_disrupt: bool,
}

impl<'a> GridSnapshot<'a> {
    pub fn blueprint(&self, unit: &'a str) -> Blueprint<'a> {
        Blueprint { grid: self.effective, unit }
    }

    pub(super) fn previous_of(&self, unit: &str) -> Option<&'a UnitStatus> {
        self.previous.units.iter().find(|status| status.name == unit)
    }

    /// A status to commit in place of the [`step`], if some pods may remember a drain that the status
    /// does not list. Their names must be stored before they start, or they would get no undo.
    pub fn record_drained_pods(&self) -> Option<(StatefulGridStatus, Verdict<GridReason>)> {
        let spec = &self.effective.spec;
        let unrecorded = self.inventory.unrecorded_drained_pods(spec, self.previous, self.wanted);
        if unrecorded.is_empty() || self.is_deleting {
            return None;
        }
        let mut status = self.previous.clone();
        status.drained_pods.extend(unrecorded);
        let message = "Members from before get undo when they start";
        Some((status, Verdict::no(GridReason::Progressing, message)))
    }

    /// The unit's StatefulSet, if the [`step`] must know whether its pod template is stale.
    pub fn set_to_update(&self, unit: &'a str) -> Option<&'a Child> {
        if self.is_deleting || self.goals.get(unit) != Some(&UnitGoal::Wanted) {
            return None;
        }
        self.inventory.stateful_set(self.blueprint(unit)).filter(|live| !live.is_deleting())
    }
}

/// `stale` names the units whose [`set_to_update`](GridSnapshot::set_to_update) has another pod
/// template than the grid would give it. Only the API server can tell, since it fills in defaults.
pub fn step<'a>(grid: &'a GridSnapshot<'a>, stale: &BTreeSet<&str>) -> GridPlan<'a> {
    let rollout = |&Blueprint { unit, .. }: &Blueprint<'a>| UnitRollout {
        unit,
        set: grid.set_to_update(unit).map(|live| &live.set),
        is_stale: stale.contains(unit),
        previous: grid.previous_of(unit),
    };
    let rollouts: Vec<_> =
        if grid.is_deleting { Vec::new() } else { grid.wanted.iter().map(rollout).collect() };
    let turns = turns(grid.declared, &rollouts);
    let waiting: BTreeSet<_> =
        rollouts.iter().filter(|one| one.awaits_turn()).map(|one| one.unit).collect();

    let plan = |(unit, goal): (&'a String, &UnitGoal)| {
        let mut plan = UnitPlan::new(grid, grid.blueprint(unit), *goal);
        plan.keeps_template = waiting.contains(unit.as_str()) || plan.missing_reference().is_some();
        plan.status.has_turn = turns.contains(unit.as_str());
        plan
    };
    let mut drains = grid.previous.units.iter().flat_map(|unit| &unit.drain);
    GridPlan {
        units: grid.goals.iter().map(plan).collect(),
        grants_turn: !waiting.is_disjoint(&turns),
        may_disrupt: !drains.any(Drain::is_under_way),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::grid::testing::Fixture;

    #[test]
    fn a_unit_takes_a_new_template_only_once_its_turn_is_stored() {
        let mut fixture = Fixture::new(json!({"units": [{"name": "a"}, {"name": "b"}]}));
        fixture.add_unit("a", 1);
        fixture.add_unit("b", 1);
        let decide = |fixture: &Fixture| {
            fixture.observe(|grid| {
                let GridPlan { units, grants_turn, .. } = step(grid, &["a", "b"].into());
                let keeps = |unit: &UnitPlan<'_>| {
                    unit.manifest(1).unwrap()["spec"]["template"]
                        == unit.live.unwrap().spec["template"]
                };
                let units = units.iter().map(|unit| (unit.status.has_turn, keeps(unit)));
                (Vec::from_iter(units), grants_turn)
            })
        };
        assert_eq!(decide(&fixture), (vec![(true, true), (false, true)], true));
        let stored = UnitStatus { name: "a".into(), has_turn: true, ..UnitStatus::default() };
        fixture.previous.units.push(stored);
        assert_eq!(decide(&fixture), (vec![(true, false), (false, true)], false));
    }

    #[test]
    fn a_member_that_returns_to_its_claim_is_recorded_before_it_starts() {
        let mut fixture = Fixture::new(json!({
            "units": [{"name": "a", "replicas": 2}],
            "template": {"volumeClaimTemplates": [{"metadata": {"name": "data"}}]},
            "drain": {"port": 80, "steps": [{"path": "/"}], "undo": [{"path": "/"}]},
        }));
        fixture.inventory.disks.insert("data-db-a-1".into());
        (fixture.previous, _) = fixture.observe(|grid| grid.record_drained_pods()).unwrap();
        assert_eq!(fixture.previous.drained_pods, ["db-a-1"]);
        assert_eq!(fixture.observe(|grid| grid.record_drained_pods()), None);
    }
}
