//! What becomes of one unit's StatefulSet in a reconcile.
//!
//! Each of a unit's decisions depends on the answer to the request before it, so the controller asks a
//! [`UnitPlan`] for one at a time:
//!
//! 1. [`step`](UnitPlan::step) says what to write, and [`note_written`](UnitPlan::note_written) takes the result.
//! 2. [`drain_plan`](UnitPlan::drain_plan) says how the unit's drain goes on.
//! 3. [`end`](UnitPlan::end) says whether the unit stays.
//! 4. [`next_resize`](UnitPlan::next_resize) says whether its claims grow.
//! 5. [`finish`](UnitPlan::finish) completes its status.

use serde_json::Value;

use super::{
    Blueprint, Child, GridSnapshot, Set, UnitGoal, UnitMembers, UnitPhase, UnitSnapshot,
    UnitStatus, claims, headless_name, never_started, stand_in,
};
use crate::{
    api::{stored_time, to_i32},
    drain::{Drain, DrainCause},
    objects::{Endpoint, Id},
};

/// What to do to a unit's StatefulSet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnitStep {
    Keep,
    /// Apply the StatefulSet, at this size, and its Services.
    Apply(u64),
    /// The unit is being removed. Change only the size of its StatefulSet, and what becomes of the claims.
    Shrink(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum UnitEnd {
    Stays,
    /// The unit has no pod left, so its objects can be deleted.
    Remove,
    Failed(String),
}

pub struct UnitPlan<'a> {
    pub grid: &'a GridSnapshot<'a>,
    pub blueprint: Blueprint<'a>,
    pub goal: UnitGoal,
    pub live: Option<&'a Child>,
    pub pods: Vec<&'a Endpoint>,
    /// Whether the StatefulSet must not be changed now: the grid is being deleted, the StatefulSet is
    /// being replaced, or the unit is frozen or has vanished.
    pub is_left_alone: bool,
    /// The StatefulSet, as it was read and then as it was written.
    pub set: Set,
    /// How many pods the unit should have in the end.
    pub desired: u64,
    pub status: UnitStatus,
    /// Whether the StatefulSet keeps its pod template, since the unit awaits its turn or pods of the new
    /// template could not start.
    pub keeps_template: bool,
    /// The drain that ended in this reconcile.
    pub ended: Option<Drain>,
    /// Whether a drain that is still wanted runs the steps of the spec's hook.
    pub is_calling: bool,
    /// Whether the unit waits for something that the controller does not watch.
    pub needs_recheck: bool,
}

impl<'a> UnitPlan<'a> {
    pub fn new(grid: &'a GridSnapshot<'a>, blueprint: Blueprint<'a>, goal: UnitGoal) -> Self {
        let (name, live) = (blueprint.name(), grid.inventory.stateful_set(blueprint));
        let previous = grid.previous_of(blueprint.unit);
        let UnitStatus {
            drain,
            members,
            never_started,
            vanished_since,
            growing_claims,
            replacement,
            ..
        } = previous.cloned().unwrap_or_default();
        // A pod without an owner counts too, since its StatefulSet adopts it once that is made again.
        let is_member = |pod: &&Endpoint| match live.and_then(|set| set.metadata.uid.as_ref()) {
            Some(uid) if pod.is_owned_by(uid) => true,
            _ => !pod.owned && pod.id.name.rsplit_once('-').is_some_and(|(set, _)| set == name),
        };
        let labelled = grid.inventory.pods.get(blueprint.unit).into_iter().flatten();
        let pods: Vec<_> = labelled.filter(is_member).collect();
        let set = live.map(|live| live.set.clone()).unwrap_or_else(|| {
            // If the StatefulSet was deleted, the new one must include all its members. Otherwise some
            // would go without a drain.
            let first_ordinal = blueprint.first_ordinal();
            let end = pods.iter().filter_map(|pod| Some(pod.ordinal()? + 1)).max().unwrap_or(0);
            let known = if goal == UnitGoal::Wanted { members.unwrap_or(0) } else { 0 };
            let replicas = end.saturating_sub(first_ordinal).max(known.unsigned_abs().into());
            Set { replicas, first_ordinal, ..Set::default() }
        });
        let is_being_replaced = replacement.is_some() && live.is_some_and(Child::is_deleting);
        let is_left_alone = grid.is_deleting
            || is_being_replaced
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
        Self {
            grid,
            blueprint,
            goal,
            live,
            pods,
            is_left_alone,
            set,
            desired,
            status,
            keeps_template: false,
            ended: None,
            is_calling: false,
            needs_recheck: false,
        }
    }

    pub fn step(&mut self) -> UnitStep {
        self.report();
        let replicas = self.next_size();
        match (self.goal, self.live) {
            // A new StatefulSet would give the pods that are there a template which cannot start.
            (_, None) if self.missing_reference().is_some() => UnitStep::Keep,
            // We deleted the StatefulSet to replace it. Whatever the goal, its pods need an owner first.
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

    /// Takes the StatefulSet as it is after the step, or `None` if there is none or the write failed.
    pub fn note_written(&mut self, written: Option<&Child>) {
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
            if let Some(why) =
                self.missing_reference().filter(|_| self.grid.inventory.awaited.is_none())
            {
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
        self.missing_reference().map_or(UnitEnd::Stays, UnitEnd::Failed)
    }

    /// Names an object that pods of the grid's template need, and that does not exist.
    pub(super) fn missing_reference(&self) -> Option<String> {
        let missing = &self.grid.inventory.missing;
        if missing.is_empty() || self.goal != UnitGoal::Wanted {
            return None;
        }
        let needed = self.blueprint.references();
        let (kind, name) = needed.intersection(missing).next()?;
        Some(format!("its pods need {kind} {name}, which does not exist"))
    }

    /// The StatefulSet to apply for [`UnitStep::Apply`].
    pub fn manifest(&self, replicas: u64) -> Result<Value, String> {
        let set = self.blueprint.stateful_set(replicas);
        let mut set = set.map_err(|error| format!("its patch does not apply: {error}"))?;
        if let Some(live) = self.live {
            claims::keep_templates(&mut set, live);
            if self.keeps_template {
                set["spec"]["template"] = live.spec["template"].clone();
            }
        } else if let Some(replacement) = &self.status.replacement {
            replacement.annotate(&mut set);
        }
        self.blueprint.note_drained(&mut set, &self.grid.previous.drained_pods);
        Ok(set)
    }

    /// See [`stand_in`].
    pub fn stand_in(&self) -> Option<Endpoint> {
        let namespace = self.blueprint.grid.metadata.namespace.clone().unwrap_or_default();
        let id = Id::new(namespace, &self.status.stateful_set);
        stand_in(self.members(&self.set, &self.pods).unit, &id)
    }

    /// The unit's pods, with the `stand_in` in place of any pod of its name.
    pub(crate) fn pods_with<'b>(&self, stand_in: Option<&'b Endpoint>) -> Vec<&'b Endpoint>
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
        // A user who scales a unit to zero wants it to stop serving. A user who removes a unit expects
        // another to take over.
        let has_no_successor = self.goal == UnitGoal::Removed && inventory.wanted_pods == 0;
        let takeover_obstacle = (inventory.takeover_obstacle.as_deref())
            .or(has_no_successor.then_some("it goes once a unit that stays has pods"));
        UnitMembers { takeover_obstacle, ..UnitMembers::new(unit, self.grid.now) }
    }

    /// The size to give the StatefulSet now.
    fn next_size(&mut self) -> u64 {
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
        // If a new member already has a bound claim, an earlier pod of its name may have run.
        let has_disk =
            |i: u64| i >= set.replicas && self.grid.inventory.has_disk(self.blueprint, i);
        next.retain(|index| !has_disk(index.unsigned_abs().into()));
        self.status.never_started = next;
        replicas
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::grid::testing::Fixture;

    /// Plans unit `a`, which should have two pods and has a StatefulSet of this size.
    fn plan(goal: UnitGoal, size: Option<u64>, drain: Value) -> (UnitStep, UnitEnd) {
        let mut fixture = Fixture::new(json!({"template": {"replicas": 2}, "drain": drain}));
        if let Some(size) = size {
            // A unit with ready pods would keep its size until another unit could take over.
            fixture.add_unit("a", size).set.ready = 0;
        }
        fixture.inventory.pods.clear();
        fixture.observe(|grid| {
            let mut plan = UnitPlan::new(grid, grid.blueprint("a"), goal);
            let (step, live) = (plan.step(), plan.live);
            plan.note_written(live);
            (step, plan.end(live))
        })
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
