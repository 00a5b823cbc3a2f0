//! The drain of one of a unit's members.

use std::{collections::HashSet, sync::atomic::Ordering};

use spread_core::{
    api::marks,
    clock::Clock,
    drain::{Drain, DrainCause, DrainPhase},
    event::Event,
    grid::{UnitGoal, UnitMembers},
    objects::Endpoint,
};
use spread_shared::cluster::Result;

use super::{inventory::RECHECK, unit::Unit};
use crate::extension::{
    drain::{AWAIT, DrainRequest, Peers, Progress},
    removal,
};

impl Unit<'_> {
    pub(super) async fn drain(&mut self, is_written: bool) -> Result {
        let (set, stand_in) = (self.plan.set.clone(), self.plan.stand_in());
        let pods = self.plan.pods_with(stand_in.as_ref());
        let mut members = self.plan.members(&set, &pods);
        members.unit.is_updating =
            is_written && self.plan.goal == UnitGoal::Wanted && self.plan.lack().is_none();
        if let Some(pod) = members.in_the_way() {
            removal::delete(self.scope, pod, "it is down, and blocks an update").await?;
        } else if members.is_waiting_for_recovery() {
            self.scope.requeue_in(RECHECK);
        }
        let Some(mut drain) = self.plan.status.drain.clone() else {
            if is_written && let Err(why) = self.start(members).await {
                self.plan.status.message = Some(why);
                self.scope.requeue_in(RECHECK);
            }
            return Ok(());
        };
        if let Some(successor) = members.successor(&drain) {
            self.ended = drain.is_ended_by(&successor).then_some(drain);
            self.plan.status.drain = Some(successor);
            self.scope.requeue_now();
            return Ok(());
        }
        let has_ended = self.go_on(members, stand_in.as_ref(), &mut drain).await?;
        let stuck = pods.iter().find(|pod| pod.id.name == drain.pod && pod.uid != drain.uid);
        let waited = self.scope.now.duration_since(drain.started_at.0);
        if let Some(pod) = stuck
            && waited >= self.scope.context.node_wait()
        {
            let why = pod.unschedulable.as_deref().unwrap_or("it is not ready");
            self.plan.status.message = Some(format!("it waits for pod {}: {why}", drain.pod));
        }
        (self.plan.status.drain, self.ended) =
            if has_ended { (None, Some(drain)) } else { (Some(drain), None) };
        Ok(())
    }

    /// Begins the next drain if there is one, or says what that waits for.
    async fn start(&mut self, members: UnitMembers<'_>) -> Result<(), String> {
        let (scope, drained) = (self.scope, &self.plan.grid.previous.drained_pods);
        let Some(drain) = members.start(drained)? else {
            if members.unit.staying().any(|pod| drained.contains(&pod.id.name)) {
                scope.requeue_in(AWAIT);
            }
            return Ok(());
        };
        let pod = self.plan.pods.iter().find(|pod| pod.uid == drain.uid && pod.is_ready());
        if drain.is_under_way()
            && let Some((pod, may_disrupt)) = pod.zip(self.may_disrupt)
        {
            if may_disrupt.load(Ordering::Relaxed) {
                let answer = removal::may_evict(scope, pod).await;
                answer.map_err(|why| format!("pod {}: {why}", drain.pod))?;
            }
            if !may_disrupt.swap(false, Ordering::Relaxed) {
                scope.requeue_in(AWAIT);
                return Ok(());
            }
        }
        if let Some(cause) = drain.cause {
            let message = format!("Draining {} for {cause:?}", drain.pod);
            scope.publish(Event::normal("DrainStarted", message));
        }
        scope.requeue_now();
        (self.is_calling, self.plan.status.drain) = (drain.is_under_way(), Some(drain));
        Ok(())
    }

    /// Takes one step, and returns whether the drain has ended.
    async fn go_on(
        &mut self,
        members: UnitMembers<'_>,
        stand_in: Option<&Endpoint>,
        drain: &mut Drain,
    ) -> Result<bool> {
        let (scope, declared, unit) = (self.scope, self.plan.grid.declared, members.unit);
        // The work of a unit's last pod goes to the other units.
        let mut uids: HashSet<_> = unit
            .staying()
            .filter(|pod| pod.id.name != drain.pod)
            .map(|pod| pod.uid.clone())
            .collect();
        if uids.is_empty() {
            uids.clone_from(&self.plan.grid.inventory.staying);
        }
        // An update keeps the member and its data, and the repair of a pod that is down must get through.
        let is_update = drain.cause == Some(DrainCause::Update);
        let may_be_none =
            is_update && !unit.pods.iter().any(|pod| pod.uid == drain.uid && pod.is_ready());
        let is_hooked =
            !drain.is_under_way() || drain.cause.is_none_or(|why| declared.drains_on(why));
        let request = DrainRequest {
            hook: if is_hooked { declared.drain.as_ref() } else { None },
            stand_in,
            unit: self.plan.blueprint.unit,
            peers: Peers {
                selector: format!("{}={}", marks::GRID, scope.id.name),
                uids,
                may_be_none,
            },
            is_wanted: members.is_wanted(drain),
            is_replaced: members.is_replaced(drain),
        };
        self.is_calling = request.is_wanted && drain.phase == DrainPhase::Draining;
        let drainer = &mut self.state.drainer;
        match drainer.advance(scope, drain, request).await? {
            Progress::Prepare(pod) => {
                let is_free = is_update || self.may_disrupt.is_none();
                let answer = if is_free { Ok(()) } else { removal::may_evict(scope, &pod).await };
                if drainer.note_budget(scope, drain, answer) {
                    drain.phase = DrainPhase::Removing;
                }
            }
            Progress::Remove(_) if !unit.set.is_observed => {}
            Progress::Remove(pod) if is_update && pod.is_ready() => {
                drainer.evict(scope, drain, &pod, "its grid is being updated").await;
            }
            // A scale-down removes its pod by the size that the next reconcile gives the StatefulSet,
            // which leaves it there while a lower pod is not ready.
            Progress::Remove(pod) if is_update || members.is_scaled_away(drain) => {
                removal::delete(scope, &pod, "its grid is being updated or shrunk").await?;
                scope.requeue_now();
            }
            Progress::Remove(_) | Progress::Nothing => {}
            Progress::Finished => return Ok(true),
        }
        Ok(false)
    }
}
