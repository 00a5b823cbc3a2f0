//! A grid's status and its `Ready` condition, from what became of its units.

use super::{GridSnapshot, StatefulGridStatus, UnitPhase, UnitStatus};
use crate::{
    api::to_i32,
    condition::{DrainTrouble, READY, Verdict, name_list, reasons},
    drain::{Drain, UsedHooks},
};

reasons! {
    /// Why a StatefulGrid is ready or not.
    pub enum GridReason for READY {
        /// Every unit has the right number of pods, and all of them are updated and ready.
        UnitsReady,
        /// Some units are being scaled, updated or removed, or have pods that are not ready yet. The
        /// message names them.
        Progressing,
        /// A unit is not created until each Service in `dependsOn` selects a ready pod. The message
        /// names the Service that does not.
        WaitingForDependency,
        /// `units` is empty, and no node has the `nodeLabel`. Units that exist are kept. Name a unit,
        /// label a node, or delete the grid.
        NoUnits,
        /// A unit waits for other pods, a disruption budget or its nodes, or has made no progress for
        /// `controller.nodeWaitSeconds`. The message names the unit and what it waits for. Mend that, or
        /// revert the change.
        UnitBlocked,
        /// A unit cannot be made as declared: an object of its name is not the grid's, a write was
        /// refused, its claims cannot grow, or its pods need an object that does not exist. The
        /// message names the unit and what to correct.
        UnitFailed,
        /// A step of the hook keeps failing. The message names the pod and the step. Mend the step or the
        /// pod.
        HookFailed,
        /// The drain has outlasted the hook's timeout. The pod is kept, and the hook is called again. Raise
        /// the hook's `timeoutSeconds`.
        DrainTimedOut,
    }
}

impl From<DrainTrouble> for GridReason {
    fn from(trouble: DrainTrouble) -> Self {
        match trouble {
            DrainTrouble::HookFailed => Self::HookFailed,
            DrainTrouble::DrainTimedOut => Self::DrainTimedOut,
        }
    }
}

/// What became of one unit in a reconcile.
#[derive(Default)]
pub struct UnitOutcome {
    pub status: UnitStatus,
    /// Whether the unit's StatefulSet and Services were deleted.
    pub is_removed: bool,
    /// The drain that ended in this reconcile.
    pub ended: Option<Drain>,
    /// Whether a drain that is still wanted runs the steps of the spec's hook.
    pub is_calling: bool,
    pub trouble: Option<Verdict<DrainTrouble>>,
    /// Whether the unit waits for something that the controller does not watch.
    pub needs_recheck: bool,
}

/// What to commit at the end of a reconcile.
pub struct Conclusion {
    pub status: StatefulGridStatus,
    pub ready: Verdict<GridReason>,
    pub hooks: UsedHooks,
    /// Whether a deletion of the grid must wait, for an undo or for a StatefulSet to be made again.
    pub needs_finalizer: bool,
    /// Whether the grid waits for something that the controller does not watch.
    pub needs_recheck: bool,
}

pub fn conclude(grid: &GridSnapshot<'_>, units: Vec<UnitOutcome>) -> Conclusion {
    let (hook, inventory) = (grid.declared.drain.as_ref(), grid.inventory);
    let is_calling = units.iter().any(|unit| unit.is_calling);
    let needs_recheck = inventory.awaited.is_some()
        || !inventory.missing.is_empty()
        || units.iter().any(|unit| unit.needs_recheck);

    let drained_pods = grid.previous.drained_pods.clone();
    let mut status = StatefulGridStatus { drained_pods, ..StatefulGridStatus::default() };
    let mut troubles = Vec::new();
    for unit in units {
        if let Some(drain) = unit.ended {
            drain.remember(&mut status.drained_pods, grid.used_hooks.of(&drain.pod).or(hook));
        }
        troubles.extend(unit.trouble);
        if !unit.is_removed || unit.status.drain.is_some() {
            status.units.push(unit.status);
        }
    }
    status.units.sort_by(|a, b| a.name.cmp(&b.name));
    count_units(&mut status);

    let drains: Vec<_> = status.units.iter().flat_map(|unit| &unit.drain).collect();
    let hooks = grid.used_hooks.next(hook, &drains, &status.drained_pods, is_calling);
    let needs_finalizer = status.units.iter().any(UnitStatus::has_unfinished_work);
    // Units finish in any order, and the condition must not change with that order.
    let ready = match troubles.into_iter().min_by(|a, b| a.message.cmp(&b.message)) {
        Some(trouble) => trouble.convert(),
        None => ready(&status, !grid.wanted.is_empty()),
    };
    Conclusion { status, ready, hooks, needs_finalizer, needs_recheck }
}

impl UnitStatus {
    /// Whether a drain, or the replacement of the unit's StatefulSet, is under way.
    pub(crate) fn has_unfinished_work(&self) -> bool {
        self.drain.is_some() || self.replacement.is_some()
    }
}

fn count_units(status: &mut StatefulGridStatus) {
    let count = |counts: fn(&&UnitStatus) -> bool| {
        to_i32(status.units.iter().filter(counts).count() as u64)
    };
    status.unit_count = count(|_| true);
    status.ready_units = count(|unit| unit.phase == UnitPhase::Ready);
    status.available_units =
        count(|unit| unit.phase == UnitPhase::Ready || unit.ready_replicas > 0);
}

fn ready(status: &StatefulGridStatus, has_wanted_units: bool) -> Verdict<GridReason> {
    let first = |phase| status.units.iter().find(|unit| unit.phase == phase);
    let message = |unit: &UnitStatus| unit.message.clone().unwrap_or_default();
    let unready = status.units.iter().filter(|unit| unit.phase != UnitPhase::Ready);
    if let Some(unit) = first(UnitPhase::Failed) {
        Verdict::no(GridReason::UnitFailed, format!("Unit {}: {}", unit.name, message(unit)))
    } else if !has_wanted_units {
        let why = "No unit is named, and no node has the label. Units that exist are kept; delete the grid to remove them";
        Verdict::no(GridReason::NoUnits, why)
    } else if let Some(unit) = first(UnitPhase::Waiting) {
        Verdict::no(GridReason::WaitingForDependency, message(unit))
    } else if let Some(unit) = unready.clone().find(|unit| unit.message.is_some()) {
        Verdict::no(GridReason::UnitBlocked, format!("Unit {}: {}", unit.name, message(unit)))
    } else if status.ready_units < status.unit_count {
        let names = name_list(unready.map(|unit| unit.name.as_str()));
        Verdict::no(GridReason::Progressing, format!("Not ready: {names}"))
    } else {
        Verdict::yes(GridReason::UnitsReady, "")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{GridReason::*, *};
    use crate::{
        drain::DrainPhase,
        grid::testing::Fixture,
        testing::{at, pod},
    };

    fn unit(phase: UnitPhase, message: Option<&str>) -> UnitOutcome {
        let status = UnitStatus { phase, message: message.map(Into::into), ..Default::default() };
        UnitOutcome { status, ..UnitOutcome::default() }
    }

    #[test]
    fn the_worst_unit_gives_the_reason() {
        let fixture = Fixture::new(json!({"units": [{"name": "a"}]}));
        let mut units = vec![(UnitPhase::Ready, None)];
        let reason = |units: &[(UnitPhase, Option<&str>)]| {
            let units = units.iter().map(|(phase, message)| unit(*phase, *message)).collect();
            fixture.observe(|grid| conclude(grid, units).ready.reason)
        };
        assert_eq!(reason(&units), UnitsReady);
        for (phase, message, expected) in [
            (UnitPhase::Scaling, None, Progressing),
            (UnitPhase::Updating, Some("a budget"), UnitBlocked),
            (UnitPhase::Waiting, Some("a Service"), WaitingForDependency),
            (UnitPhase::Failed, Some("a Secret"), UnitFailed),
        ] {
            units.push((phase, message));
            assert_eq!(reason(&units), expected);
        }
        let empty = Fixture::new(json!({}));
        assert_eq!(empty.observe(|grid| conclude(grid, Vec::new()).ready.reason), NoUnits);
    }

    #[test]
    fn a_drain_outlives_its_unit_and_is_remembered_once_it_ends() {
        let hook = json!({"port": 80, "steps": [{"path": "/"}], "undo": [{"path": "/"}]});
        let fixture = Fixture::new(json!({"units": [{"name": "a"}], "drain": hook}));
        let drain = Some(Drain::new(&pod("db-b-0", ""), DrainPhase::Draining, at(0)));

        let mut draining = UnitOutcome { is_removed: true, ..UnitOutcome::default() };
        draining.status.drain = drain.clone();
        draining.trouble = Some(Verdict::no(DrainTrouble::HookFailed, ""));
        let during = fixture.observe(|grid| conclude(grid, vec![draining]));
        assert!(during.needs_finalizer && !during.hooks.is_empty());
        assert_eq!((during.status.unit_count, during.ready.reason), (1, HookFailed));

        let ended = UnitOutcome { is_removed: true, ended: drain, ..UnitOutcome::default() };
        let after = fixture.observe(|grid| conclude(grid, vec![ended]));
        assert!(!after.needs_finalizer && after.status.units.is_empty());
        assert_eq!(after.status.drained_pods, ["db-b-0"]);
    }
}
