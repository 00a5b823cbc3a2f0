//! One unit's next step, and its line of the status.
//!
//! A reconcile asks for the [`UnitStep`], takes it, advances the drain, and then asks for the [`UnitEnd`].

use jiff::{SignedDuration, Timestamp};

use super::{
    Blueprint, Child, Inventory, Set, StatefulGridSpec, StatefulGridStatus, UnitGoal, UnitMembers,
    UnitPhase, UnitSnapshot, UnitStatus, headless_name, never_started, stand_in,
};
use crate::{
    api::{stored_time, to_i32},
    clock::{Clock, Steady},
    condition::name_list,
    drain::{DrainCause, DrainPhase},
    objects::{Endpoint, Id, references},
};

/// What the units share in one reconcile.
pub struct GridSnapshot<'a> {
    /// The spec as it was applied, whose hook is no placeholder.
    pub declared: &'a StatefulGridSpec,
    pub inventory: &'a Inventory,
    pub previous: &'a StatefulGridStatus,
    pub is_deleting: bool,
    pub now: Timestamp,
}

/// What to do to a unit's StatefulSet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnitStep {
    Keep,
    /// Render it and its Services, at this size.
    Apply(u64),
    /// Give it this size, on its way out.
    Shrink(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum UnitEnd {
    Stays,
    /// It is empty, so its objects can go.
    Remove,
    Failed(String),
}

pub struct UnitPlan<'a> {
    pub grid: &'a GridSnapshot<'a>,
    pub blueprint: Blueprint<'a>,
    pub goal: UnitGoal,
    pub live: Option<&'a Child>,
    pub pods: Vec<&'a Endpoint>,
    /// Whether its StatefulSet is not ours to change now.
    pub is_left_alone: bool,
    /// The StatefulSet, as it was read and then as it was written.
    pub set: Set,
    pub desired: u64,
    pub status: UnitStatus,
}

impl<'a> UnitPlan<'a> {
    pub fn new(grid: &'a GridSnapshot<'a>, blueprint: Blueprint<'a>, goal: UnitGoal) -> Self {
        let (name, live) = (blueprint.name(), grid.inventory.stateful_set(blueprint));
        let previous = grid.previous.units.iter().find(|unit| unit.name == blueprint.unit);
        let UnitStatus {
            drain,
            members,
            never_started,
            vanished_since,
            growing_claims,
            replacement,
            ..
        } = previous.cloned().unwrap_or_default();
        // Orphans are adopted as soon as their StatefulSet is made again.
        let is_member = |pod: &&Endpoint| match live.and_then(|set| set.metadata.uid.as_ref()) {
            Some(uid) if pod.is_owned_by(uid) => true,
            _ => !pod.owned && pod.id.name.rsplit_once('-').is_some_and(|(set, _)| set == name),
        };
        let labelled = grid.inventory.pods.get(blueprint.unit).into_iter().flatten();
        let pods: Vec<_> = labelled.filter(is_member).collect();
        let set = live.map(|live| live.set.clone()).unwrap_or_else(|| {
            // Large enough for the members of one that was deleted, so that they are drained too.
            let first_ordinal = blueprint.first_ordinal();
            let end = pods.iter().filter_map(|pod| Some(pod.ordinal()? + 1)).max().unwrap_or(0);
            let known = if goal == UnitGoal::Wanted { members.unwrap_or(0) } else { 0 };
            let replicas = end.saturating_sub(first_ordinal).max(known.unsigned_abs().into());
            Set { replicas, first_ordinal, ..Set::default() }
        });
        let is_going = replacement.is_some() && live.is_some_and(Child::is_deleting);
        let is_left_alone = grid.is_deleting
            || is_going
            || matches!(goal, UnitGoal::Frozen | UnitGoal::Vanished { .. });
        let desired = match goal {
            _ if is_left_alone => set.replicas,
            UnitGoal::Removed => 0,
            _ => blueprint.replicas(),
        };
        let has_client_service = blueprint.grid.spec.service.is_some();
        let status = UnitStatus {
            name: blueprint.unit.into(),
            service: if has_client_service { name.clone() } else { headless_name(&name) },
            stateful_set: name,
            replicas: to_i32(desired),
            vanished_since: match goal {
                UnitGoal::Vanished { since, .. } => Some(stored_time(since)),
                UnitGoal::Removed => vanished_since,
                UnitGoal::Wanted | UnitGoal::Frozen => None,
            },
            drain,
            members,
            never_started,
            growing_claims,
            replacement,
            ..UnitStatus::default()
        };
        Self { grid, blueprint, goal, live, pods, is_left_alone, set, desired, status }
    }

    pub fn step(&mut self) -> UnitStep {
        self.report();
        let replicas = self.resize();
        match (self.goal, self.live) {
            // A new StatefulSet would give the pods that are there a template which cannot start.
            (_, None) if self.lack().is_some() => UnitStep::Keep,
            // Whatever is to become of its pods, they need an owner first.
            (_, None) if let Some(replacement) = &self.status.replacement => {
                UnitStep::Apply(replacement.replicas.unsigned_abs().into())
            }
            _ if self.is_left_alone => UnitStep::Keep,
            (UnitGoal::Removed, Some(_)) => UnitStep::Shrink(replicas),
            (UnitGoal::Wanted, None) if self.grid.inventory.awaited.is_some() => UnitStep::Keep,
            (UnitGoal::Wanted, _) => UnitStep::Apply(replicas),
            _ => UnitStep::Keep,
        }
    }

    /// Takes the StatefulSet after the step. `None` if there is none, or it could not be written.
    pub fn took(&mut self, written: Option<&Child>) {
        if let Some(Child { set, .. }) = written {
            let has_hook = self.grid.declared.drains_on(DrainCause::ScaleDown);
            self.status.members = has_hook.then(|| to_i32(set.replicas));
            self.set = set.clone();
        } else {
            self.status.never_started.retain(|index| *index < to_i32(self.set.replicas));
            self.set.is_observed = self.live.is_none();
        }
    }

    pub fn end(&mut self, written: Option<&Child>) -> UnitEnd {
        if written.is_none() {
            if self.is_left_alone {
                return UnitEnd::Failed(
                    "it has no StatefulSet, and gets one once it is named or has nodes".into(),
                );
            } else if self.goal == UnitGoal::Removed {
                return UnitEnd::Remove;
            }
            if let Some(why) = self.lack().filter(|_| self.grid.inventory.awaited.is_none()) {
                return UnitEnd::Failed(why);
            }
            self.status.phase = UnitPhase::Waiting;
            self.status.message.clone_from(&self.grid.inventory.awaited);
            return UnitEnd::Stays;
        }
        self.report();
        if self.goal == UnitGoal::Removed && !self.is_left_alone {
            self.status.phase = UnitPhase::Removing;
            let is_empty = self.set.phase(0) == UnitPhase::Ready && self.pods.is_empty();
            return if is_empty && self.status.drain.is_none() {
                UnitEnd::Remove
            } else {
                UnitEnd::Stays
            };
        }
        self.lack().map_or(UnitEnd::Stays, UnitEnd::Failed)
    }

    /// Why a pod of the grid's template could not start, if that is known. The unit then keeps its pods.
    pub fn lack(&self) -> Option<String> {
        let missing = &self.grid.inventory.missing;
        if missing.is_empty() || self.goal != UnitGoal::Wanted {
            return None;
        }
        let needed = references(&self.blueprint.stateful_set(0).ok()?["spec"]["template"]["spec"]);
        let (kind, name) = needed.intersection(missing).next()?;
        Some(format!("its pods need {kind} {name}, which does not exist"))
    }

    /// Any wait is a stall once it has taken longer than an autoscaler would. `progress` is the
    /// grid's generation, with the unit's ready and updated pods.
    pub fn report_stall(
        &mut self,
        progress: &mut Steady<(Option<i64>, i32, i32)>,
        patience: SignedDuration,
        clock: &impl Clock,
    ) {
        let UnitStatus { ready_replicas: ready, updated_replicas: updated, replicas, .. } =
            self.status;
        // A hook has a timeout of its own.
        let is_calling =
            self.status.drain.as_ref().is_some_and(|one| one.phase == DrainPhase::Draining);
        let state = (self.blueprint.grid.metadata.generation, ready, updated);
        if self.status.phase == UnitPhase::Ready || self.status.message.is_some() || is_calling {
            progress.reset();
        } else if progress.has_lasted(state, patience.unsigned_abs(), clock) {
            let state = match &self.status.growing_claims[..] {
                [] => format!("of {replicas} pods {ready} are ready and {updated} updated"),
                claims => format!(
                    "see the events of {}, which must grow",
                    name_list(claims.iter().map(String::as_str))
                ),
            };
            self.status.message = Some(format!("no progress for {patience:#}; {state}"));
        }
    }

    /// Stands for the member that is to go next while it has no pod.
    pub fn stand_in(&self) -> Option<Endpoint> {
        let namespace = self.blueprint.grid.metadata.namespace.clone().unwrap_or_default();
        let id = Id::new(namespace, &self.status.stateful_set);
        stand_in(self.members(&self.set, &self.pods).unit, &id)
    }

    pub fn pods_with<'b>(&self, stand_in: Option<&'b Endpoint>) -> Vec<&'b Endpoint>
    where
        'a: 'b,
    {
        let others =
            self.pods.iter().copied().filter(|pod| stand_in.is_none_or(|one| one.id != pod.id));
        others.chain(stand_in).collect()
    }

    pub fn members<'b>(&self, set: &'b Set, pods: &'b [&'b Endpoint]) -> UnitMembers<'b>
    where
        'a: 'b,
    {
        let spec = &self.blueprint.grid.spec;
        let unit = UnitSnapshot { spec, set, wanted: self.desired, is_updating: false, pods };
        let inventory = self.grid.inventory;
        // A unit that is scaled to zero was told to stop serving. One that is removed is to be succeeded.
        let has_no_successor = self.goal == UnitGoal::Removed && inventory.wanted_pods == 0;
        let takeover_obstacle = (inventory.takeover_obstacle.as_deref())
            .or(has_no_successor.then_some("it goes once a unit that stays has pods"));
        UnitMembers { takeover_obstacle, ..UnitMembers::new(unit, self.grid.now) }
    }

    /// The size to give the StatefulSet now.
    fn resize(&mut self) -> u64 {
        // Without a hook the pods are not listed, so nothing is known of their starts.
        let (has_hook, set) = (self.grid.declared.drain.is_some(), &self.set);
        let known = if has_hook { &self.status.never_started[..] } else { &[] };
        let known = &never_started(known, set, &self.pods, set.replicas);
        let stand_in = self.stand_in();
        let pods = self.pods_with(stand_in.as_ref());
        let members = UnitMembers { never_started: known, ..self.members(set, &pods) };
        let replicas = members.replicas(self.status.drain.as_ref());
        let mut next =
            if has_hook { never_started(known, set, &self.pods, replicas) } else { Vec::new() };
        // A disk from before is a sign that a namesake ran.
        let has_disk =
            |i: u64| i >= set.replicas && self.grid.inventory.has_disk(self.blueprint, i);
        next.retain(|index| !has_disk(index.unsigned_abs().into()));
        self.status.never_started = next;
        replicas
    }

    fn report(&mut self) {
        let is_drained = |pod: &&Endpoint| self.grid.previous.drained_pods.contains(&pod.id.name);
        let awaits_undo = self.goal == UnitGoal::Wanted && self.pods.iter().any(is_drained);
        let (status, set) = (&mut self.status, &self.set);
        status.ready_replicas = to_i32(set.ready);
        status.updated_replicas = if set.is_observed { to_i32(set.updated) } else { 0 };
        status.phase = match (set.phase(self.desired), &status.drain) {
            (UnitPhase::Ready, Some(drain)) if drain.cause == Some(DrainCause::ScaleDown) => {
                UnitPhase::Scaling
            }
            (UnitPhase::Ready, Some(_)) => UnitPhase::Updating,
            (UnitPhase::Ready, None) if awaits_undo => UnitPhase::Scaling,
            (phase, _) => phase,
        };
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        grid::{ChildKind, StatefulGrid},
        testing::at,
    };

    /// Of unit `a`, which should have two pods and has a StatefulSet of this size.
    fn plan(goal: UnitGoal, size: Option<u64>, drain: Value) -> (UnitStep, UnitEnd) {
        let spec = json!({"template": {"replicas": 2}, "drain": drain});
        let grid = &StatefulGrid::new("db", serde_json::from_value(spec).unwrap());
        let manifest = json!({"metadata": {"name": "db-a"}, "spec": {"replicas": size}, "status": {"replicas": size}});
        let live = size.map(|_| Child::new(ChildKind::StatefulSet, manifest).unwrap());
        let mut inventory = Inventory::default();
        inventory.objects.insert("a".into(), live.iter().cloned().collect());
        let (declared, inventory, previous) = (&grid.spec, &inventory, &Default::default());
        let snapshot =
            GridSnapshot { declared, inventory, previous, is_deleting: false, now: at(0) };
        let mut plan = UnitPlan::new(&snapshot, Blueprint { grid, unit: "a" }, goal);
        let step = plan.step();
        plan.took(live.as_ref());
        (step, plan.end(live.as_ref()))
    }

    #[test]
    fn a_unit_follows_its_goal_and_is_removed_only_when_empty() {
        use UnitEnd::*;
        use UnitGoal::*;
        use UnitStep::*;
        let plain = |goal, size| plan(goal, size, Value::Null);
        assert_eq!(
            [plain(Wanted, None), plain(Wanted, Some(5))],
            [(Apply(2), Stays), (Apply(2), Stays)]
        );
        assert_eq!(plain(Frozen, Some(5)), (Keep, Stays));
        assert!(
            matches!(plain(Frozen, None), (Keep, Failed(why)) if why.contains("no StatefulSet"))
        );
        let removed = [Some(5), Some(0), None].map(|size| plain(Removed, size));
        assert_eq!(removed, [(Shrink(0), Stays), (Shrink(0), Remove), (Keep, Remove)]);
    }

    #[test]
    fn with_a_hook_nothing_shrinks_before_its_drain() {
        let step = |goal| plan(goal, Some(5), json!({"port": 80, "steps": []})).0;
        assert_eq!(
            [UnitGoal::Wanted, UnitGoal::Removed].map(step),
            [UnitStep::Apply(5), UnitStep::Shrink(5)]
        );
    }
}
