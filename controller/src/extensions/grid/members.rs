//! One turn for a unit's members: its size, and the drain of one.

use std::{sync::atomic::Ordering, time::Duration};

use spread_core::{
    api::{marks, to_i32},
    drain::{Drain, DrainCause, DrainPhase},
    grid::{self, Course, Fate, Set, Situation},
    objects::Endpoint,
};
use spread_shared::cluster::Error;

use super::{RECHECK, unit::Tending};
use crate::{
    Note,
    extensions::{
        drain::{AWAIT, Order, Peers, Progress},
        removal,
    },
};

impl<'a> Tending<'a> {
    /// The size to give the StatefulSet now.
    pub(super) fn resize(&mut self, set: &Set, wanted: u64) -> u64 {
        // Without a hook the pods are not listed, so nothing is known of their starts.
        let (has_hook, known) =
            (self.round.declared.drain.is_some(), &mut self.status.never_started);
        known.retain(|_| has_hook);
        *known = grid::never_started(known, set, &self.pods, set.replicas);

        let stand_in = self.stand_in(set, wanted);
        let pods = with(&self.pods, stand_in.as_ref());
        let mut course = self.course(set, wanted, &pods);
        course.never_started = &self.status.never_started;
        let replicas = course.replicas(self.status.drain.as_ref());
        if has_hook {
            let known = &self.status.never_started;
            self.status.never_started = grid::never_started(known, set, &self.pods, replicas);
            // A disk from before is a sign that a namesake ran.
            let has_disk = |index: u64| self.round.inventory.has_disk(self.blueprint, index);
            let disks: Vec<_> =
                (set.replicas..replicas).filter(|i| has_disk(*i)).map(to_i32).collect();
            self.status.never_started.retain(|index| !disks.contains(index));
        }
        replicas
    }

    pub(super) async fn drain(
        &mut self,
        set: &Set,
        wanted: u64,
        is_written: bool,
    ) -> Result<(), Error> {
        let stand_in = self.stand_in(set, wanted);
        let pods = with(&self.pods, stand_in.as_ref());
        let mut course = self.course(set, wanted, &pods);
        course.unit.is_updating = is_written && self.fate == Fate::Wanted;
        if let Some(pod) = course.in_the_way() {
            removal::delete(self.round.turn, pod, "it is down, and blocks an update").await?;
        } else if course.is_waiting_for_recovery() {
            self.round.turn.again_in(RECHECK);
        }
        let Some(mut drain) = self.status.drain.clone() else {
            if is_written && let Err(why) = self.start(course).await {
                self.status.message = Some(why);
                self.round.turn.again_in(RECHECK);
            }
            return Ok(());
        };
        if let Some(successor) = course.successor(&drain) {
            self.ended = drain.is_ended_by(&successor).then_some(drain);
            self.status.drain = Some(successor);
            self.round.turn.again_in(Duration::ZERO);
            return Ok(());
        }
        let has_ended = self.go_on(course, stand_in.as_ref(), &mut drain).await?;
        let stuck = pods.iter().find(|pod| pod.id.name == drain.pod && pod.uid != drain.uid);
        let waited = self.round.turn.now.duration_since(drain.started_at.0);
        if let Some(pod) = stuck.filter(|_| waited >= self.round.turn.env.core.node_wait) {
            let why = pod.unschedulable.as_deref().unwrap_or("it is not ready");
            self.status.message = Some(format!("it waits for pod {}: {why}", drain.pod));
        }
        (self.status.drain, self.ended) =
            if has_ended { (None, Some(drain)) } else { (Some(drain), None) };
        Ok(())
    }

    /// Begins the next drain if there is one, or says what that waits for.
    async fn start(&mut self, course: Course<'_>) -> Result<(), String> {
        let (turn, drained) = (self.round.turn, &self.round.previous.drained_pods);
        let Some(drain) = course.start(drained)? else {
            if course.unit.staying().any(|pod| drained.contains(&pod.id.name)) {
                turn.again_in(AWAIT);
            }
            return Ok(());
        };
        let pod = self.pods.iter().find(|pod| pod.uid == drain.uid && pod.is_ready());
        if let Some((pod, has_leave)) =
            pod.zip(self.round.has_leave.as_ref()).filter(|_| drain.is_under_way())
        {
            if has_leave.load(Ordering::Relaxed) {
                let answer = removal::may_evict(turn, pod).await;
                answer.map_err(|why| format!("pod {}: {why}", drain.pod))?;
            }
            if !has_leave.swap(false, Ordering::Relaxed) {
                turn.again_in(AWAIT);
                return Ok(());
            }
        }
        if let Some(cause) = drain.cause {
            turn.note(Note::normal(
                "DrainStarted",
                format!("Draining {} for {cause:?}", drain.pod),
            ));
        }
        turn.again_in(Duration::ZERO);
        (self.is_calling, self.status.drain) = (drain.is_under_way(), Some(drain));
        Ok(())
    }

    /// Takes one step, and returns whether the drain has ended.
    async fn go_on(
        &mut self,
        course: Course<'_>,
        stand_in: Option<&Endpoint>,
        drain: &mut Drain,
    ) -> Result<bool, Error> {
        let (turn, declared, unit) = (self.round.turn, self.round.declared, course.unit);
        // The pods of a unit that is removed go to the other units.
        let uids = if unit.wanted == 0 {
            self.round.inventory.staying.clone()
        } else {
            unit.staying().map(|pod| pod.uid.clone()).collect()
        };
        let is_hooked =
            !drain.is_under_way() || drain.cause.is_none_or(|why| declared.drains_on(why));
        let order = Order {
            hook: declared.drain.as_ref().filter(|_| is_hooked),
            stand_in,
            unit: self.blueprint.unit,
            peers: Peers { selector: format!("{}={}", marks::GRID, turn.id().name), uids },
            is_wanted: course.is_wanted(drain),
            is_replaced: course.is_replaced(drain),
        };
        self.is_calling = order.is_wanted && drain.phase == DrainPhase::Draining;
        let (drainer, is_update) =
            (&mut self.memory.drainer, drain.cause == Some(DrainCause::Update));
        match drainer.advance(turn, drain, order).await? {
            Progress::Prepare(pod) => {
                let is_free = is_update || self.round.has_leave.is_none();
                let answer = if is_free { Ok(()) } else { removal::may_evict(turn, &pod).await };
                if drainer.heed(turn, drain, answer) {
                    drain.phase = DrainPhase::Removing;
                }
            }
            Progress::Remove(_) if !unit.set.is_observed => {}
            Progress::Remove(pod) if is_update && pod.is_ready() => {
                let answer = removal::evict(turn, &pod, "its grid is being updated").await;
                drainer.heed(turn, drain, answer);
            }
            // A scale-down removes its pod by the size that the next turn gives the StatefulSet,
            // which leaves it there while a lower pod is not ready.
            Progress::Remove(pod) if is_update || course.is_scaled_away(drain) => {
                removal::delete(turn, &pod, "its grid is being updated or shrunk").await?;
                turn.again_in(Duration::ZERO);
            }
            Progress::Remove(_) | Progress::Nothing => {}
            Progress::Finished => return Ok(true),
        }
        Ok(false)
    }

    fn stand_in(&self, set: &Set, wanted: u64) -> Option<Endpoint> {
        let id = self.round.turn.sibling(&self.status.stateful_set);
        grid::stand_in(self.course(set, wanted, &self.pods).unit, &id)
    }

    fn course<'b>(&self, set: &'b Set, wanted: u64, pods: &'b [&'b Endpoint]) -> Course<'b>
    where
        'a: 'b,
    {
        let spec = &self.blueprint.grid.spec;
        let unit = Situation { spec, set, wanted, is_updating: false, pods };
        let mut course = Course::new(unit, self.round.turn.now);
        course.no_heir = self.round.inventory.no_heir.as_deref();
        course
    }
}

fn with<'a>(pods: &[&'a Endpoint], stand_in: Option<&'a Endpoint>) -> Vec<&'a Endpoint> {
    let others = pods.iter().copied().filter(|pod| stand_in.is_none_or(|one| one.id != pod.id));
    others.chain(stand_in).collect()
}
