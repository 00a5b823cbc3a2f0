//! What a reconcile does about the drain of one unit. A unit drains one member at a time.

use std::collections::HashSet;

use super::{UnitGoal, UnitMembers, UnitPlan};
use crate::{
    drain::{Drain, DrainCause, DrainHook, DrainPhase},
    event::Event,
    objects::Endpoint,
};

pub struct DrainPlan<'a> {
    /// An old pod that is down and blocks a rolling update. It is to be deleted before the `step`.
    pub blocker: Option<Endpoint>,
    /// Whether an old pod is down, and will be deleted shortly unless it recovers.
    pub awaits_recovery: bool,
    pub step: DrainStep<'a>,
}

pub enum DrainStep<'a> {
    Nothing,
    /// The next drain cannot start, for this reason.
    Blocked(String),
    /// A pod has the name of a drained one, and gets its undo as soon as it starts.
    AwaitStart,
    Start {
        drain: Drain,
        /// The ready pod that the drain would take out, if a disruption budget must allow that first.
        disrupts: Option<&'a Endpoint>,
    },
    /// This drain takes the place of the present one.
    Supersede(Drain),
    Advance(Box<Advance<'a>>),
}

/// The drain that is under way, and what the drain engine must know to take its next step.
pub struct Advance<'a> {
    pub drain: Drain,
    /// `None` if the spec has no hook for this drain's cause.
    pub hook: Option<&'a DrainHook>,
    pub stand_in: Option<Endpoint>,
    /// The UIDs of the pods that take over the work.
    pub peers: HashSet<String>,
    /// Whether steps that name the peers may run without any.
    pub may_lack_peers: bool,
    pub is_wanted: bool,
    pub is_replaced: bool,
    /// Whether a disruption budget must allow the removal of the drained pod. Scaling consults no
    /// budget, whereas the eviction of an update does.
    pub asks_budget: bool,
    is_observed: bool,
    is_scaled_away: bool,
    /// Why the pod that has replaced the drained one is not ready, if there is such a pod.
    replacement_wait: Option<String>,
}

/// How a drained pod goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Wait,
    Evict,
    Delete,
}

impl Advance<'_> {
    /// Whether the drain is still wanted, and runs the steps of the spec's hook.
    pub fn is_calling(&self) -> bool {
        self.is_wanted && self.drain.phase == DrainPhase::Draining
    }

    pub fn removal(&self, pod: &Endpoint) -> Removal {
        let is_update = self.drain.cause == Some(DrainCause::Update);
        if !self.is_observed {
            Removal::Wait
        } else if is_update && pod.is_ready() {
            Removal::Evict
        } else if is_update || self.is_scaled_away {
            // A scale-down first lowers the StatefulSet's size. But the StatefulSet then leaves the pod
            // in place for as long as a lower pod is not ready.
            Removal::Delete
        } else {
            Removal::Wait
        }
    }
}

impl<'a> UnitPlan<'a> {
    /// `is_written` says whether the unit has a StatefulSet that is as this reconcile wants it. If it
    /// has none, no drain starts, but a drain that is under way is still finished or undone.
    pub fn drain_plan(&self, is_written: bool) -> DrainPlan<'a> {
        let may_start = is_written && !self.is_left_alone;
        let stand_in = self.stand_in();
        let pods = self.pods_with(stand_in.as_ref());
        let mut members = self.members(&self.set, &pods);
        members.unit.is_updating =
            may_start && self.goal == UnitGoal::Wanted && self.missing_reference().is_none();
        let step = match &self.status.drain {
            None if may_start => self.next_drain(members),
            None => DrainStep::Nothing,
            Some(drain) => match members.successor(drain) {
                Some(successor) => DrainStep::Supersede(successor),
                None => {
                    DrainStep::Advance(Box::new(self.advance(members, drain, stand_in.clone())))
                }
            },
        };
        let blocker = members.update_blocker().cloned();
        let awaits_recovery = blocker.is_none() && members.is_waiting_for_recovery();
        DrainPlan { blocker, awaits_recovery, step }
    }

    /// Records a [`DrainStep::Start`]. An undo has no cause, and gets no event.
    pub fn start_drain(&mut self, drain: Drain) -> Option<Event> {
        let message = drain.cause.map(|cause| format!("Draining {} for {cause:?}", drain.pod));
        self.is_calling = drain.is_under_way();
        self.status.drain = Some(drain);
        message.map(|message| Event::normal("DrainStarted", message))
    }

    /// Records a [`DrainStep::Supersede`].
    pub fn supersede_drain(&mut self, successor: Drain) {
        self.ended = self.status.drain.take().filter(|drain| drain.is_ended_by(&successor));
        self.status.drain = Some(successor);
    }

    /// Records a [`DrainStep::Advance`], once the drain engine has taken its step.
    pub fn note_advanced(&mut self, advance: Advance<'_>, has_ended: bool) {
        let Advance { drain, replacement_wait, .. } = advance;
        if let Some(why) = replacement_wait
            && self.grid.now.duration_since(drain.started_at.0) >= self.grid.node_wait
        {
            self.status.message = Some(format!("it waits for pod {}: {why}", drain.pod));
        }
        (self.status.drain, self.ended) =
            if has_ended { (None, Some(drain)) } else { (Some(drain), None) };
    }

    fn next_drain(&self, members: UnitMembers<'_>) -> DrainStep<'a> {
        let drained = &self.grid.previous.drained_pods;
        match members.start(drained) {
            Err(why) => DrainStep::Blocked(why),
            Ok(None) if members.unit.staying().any(|pod| drained.contains(&pod.id.name)) => {
                DrainStep::AwaitStart
            }
            Ok(None) => DrainStep::Nothing,
            Ok(Some(drain)) => {
                let disrupts = if self.grid.is_budgeted && drain.is_under_way() {
                    self.pods.iter().copied().find(|pod| pod.uid == drain.uid && pod.is_ready())
                } else {
                    None
                };
                DrainStep::Start { drain, disrupts }
            }
        }
    }

    fn advance(
        &self,
        members: UnitMembers<'_>,
        drain: &Drain,
        stand_in: Option<Endpoint>,
    ) -> Advance<'a> {
        let (declared, unit) = (self.grid.declared, members.unit);
        let others = unit.staying().filter(|pod| pod.id.name != drain.pod);
        let mut peers: HashSet<_> = others.map(|pod| pod.uid.clone()).collect();
        // The work of a unit's last pod goes to the other units.
        if peers.is_empty() {
            peers.clone_from(&self.grid.inventory.staying);
        }
        let is_update = drain.cause == Some(DrainCause::Update);
        let is_ready = unit.pods.iter().any(|pod| pod.uid == drain.uid && pod.is_ready());
        let is_hooked =
            !drain.is_under_way() || drain.cause.is_none_or(|cause| declared.drains_on(cause));
        let replacement =
            unit.pods.iter().find(|pod| pod.id.name == drain.pod && pod.uid != drain.uid);
        Advance {
            drain: drain.clone(),
            hook: if is_hooked { declared.drain.as_ref() } else { None },
            stand_in,
            peers,
            // An update keeps the member and its data. So the update of a pod that is down loses
            // nothing, and must get through even if every other pod is down too.
            may_lack_peers: is_update && !is_ready,
            is_wanted: members.is_wanted(drain),
            is_replaced: members.is_replaced(drain),
            asks_budget: self.grid.is_budgeted && !is_update,
            is_observed: unit.set.is_observed,
            is_scaled_away: members.is_scaled_away(drain),
            replacement_wait: replacement
                .map(|pod| pod.unschedulable.as_deref().unwrap_or("it is not ready").into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        grid::{UnitStatus, testing::Fixture},
        testing::at,
    };

    /// A unit of two pods that should have one, under a budget.
    fn shrinking() -> Fixture {
        let hook = json!({"port": 80, "steps": [{"path": "/"}]});
        let mut fixture = Fixture::new(json!({"units": [{"name": "a"}], "drain": hook}));
        fixture.add_unit("a", 2);
        fixture.is_budgeted = true;
        fixture
    }

    #[test]
    fn a_drain_starts_only_after_the_write_and_with_the_budgets_leave() {
        shrinking().observe(|grid| {
            let plan = UnitPlan::new(grid, grid.blueprint("a"), UnitGoal::Wanted);
            assert!(matches!(plan.drain_plan(false).step, DrainStep::Nothing));
            let DrainStep::Start { drain, disrupts } = plan.drain_plan(true).step else { panic!() };
            assert_eq!((&*drain.pod, &*disrupts.unwrap().id.name), ("db-a-1", "db-a-1"));
        });
    }

    #[test]
    fn a_drained_pod_is_deleted_only_once_it_is_scaled_away() {
        let mut fixture = shrinking();
        let [staying, top] = fixture.inventory.pods["a"].clone().try_into().unwrap();
        let mut drain = Drain::new(&top, DrainPhase::Removing, at(0));
        drain.cause = Some(DrainCause::ScaleDown);
        let status = UnitStatus { name: "a".into(), drain: Some(drain), ..UnitStatus::default() };
        fixture.previous.units.push(status);
        fixture.observe(|grid| {
            let mut plan = UnitPlan::new(grid, grid.blueprint("a"), UnitGoal::Wanted);
            for (replicas, is_observed, expected) in
                [(2, true, Removal::Wait), (1, false, Removal::Wait), (1, true, Removal::Delete)]
            {
                (plan.set.replicas, plan.set.is_observed) = (replicas, is_observed);
                let DrainStep::Advance(advance) = plan.drain_plan(true).step else { panic!() };
                assert_eq!(advance.removal(&top), expected);
                assert!(advance.asks_budget && !advance.may_lack_peers);
                assert_eq!(advance.peers, [staying.uid.clone()].into());
            }
        });
    }
}
