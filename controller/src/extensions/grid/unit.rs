//! One turn for one unit: its objects, its drain, and its line of the status.

use std::time::Duration;

use kube::api::Preconditions;
use serde_json::{Value, json};
use spread_shared::{
    api::{
        extensions::{Drain, DrainCause, DrainPhase, StatefulGridStatus, UnitPhase, UnitStatus},
        marks,
    },
    cluster::{Client, Error},
    objects::Endpoint,
    rules::{
        extensions::grid::{self, Blueprint, Fate, Set, Situation},
        health::{self, Verdict},
        to_i32,
    },
};
use tokio::time::Instant;

use super::{
    Inventory, RECHECK,
    apply::{self, Applied},
};
use crate::{
    Note,
    extensions::{
        drain::{AWAIT, Drainer, Order, Peers, Progress},
        turn::Turn,
    },
};

/// A pod that is missing for longer is not about to be made again, and has nothing to drain.
const ABSENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Memory {
    applied: Applied,
    drainer: Drainer,
    /// Since when the pod that is to go next has been missing.
    absent_since: Option<Instant>,
}

pub struct Tending<'a> {
    turn: &'a Turn,
    blueprint: Blueprint<'a>,
    fate: Fate,
    inventory: &'a Inventory,
    drained: &'a [String],
    memory: &'a mut Memory,
    pods: Vec<&'a Endpoint>,
    status: UnitStatus,
    ended: Option<Drain>,
}

pub struct Tended {
    /// `None` once the unit is gone.
    pub status: Option<UnitStatus>,
    pub ended: Option<Drain>,
    pub trouble: Option<Verdict>,
}

impl<'a> Tending<'a> {
    pub fn new(
        turn: &'a Turn,
        blueprint: Blueprint<'a>,
        fate: Fate,
        inventory: &'a Inventory,
        previous: &'a StatefulGridStatus,
        memory: &'a mut Memory,
    ) -> Self {
        let (name, previous_unit) =
            (blueprint.name(), previous.units.iter().find(|unit| unit.name == blueprint.unit));
        let status = UnitStatus {
            name: blueprint.unit.into(),
            service: if blueprint.grid.spec.service.is_some() {
                name.clone()
            } else {
                grid::headless_name(&name)
            },
            stateful_set: name,
            replicas: to_i32(blueprint.replicas()),
            vanished_since: match fate {
                Fate::Vanished { since, .. } => Some(health::stored(since)),
                Fate::Removed => previous_unit.and_then(|unit| unit.vanished_since.clone()),
                Fate::Wanted | Fate::Frozen => None,
            },
            drain: previous_unit.and_then(|unit| unit.drain.clone()),
            ..UnitStatus::default()
        };
        let pods = inventory.pods.get(blueprint.unit).into_iter().flatten();
        let set = inventory
            .object(blueprint.unit, "StatefulSet", &status.stateful_set)
            .and_then(|set| set["metadata"]["uid"].as_str());
        // Orphans are adopted as soon as their StatefulSet is made again.
        let is_orphan = |pod: &Endpoint| {
            !pod.owned
                && pod.id.name.rsplit_once('-').is_some_and(|(set, _)| set == status.stateful_set)
        };
        let pods = pods
            .filter(|pod| set.is_some_and(|uid| pod.is_owned_by(uid)) || is_orphan(pod))
            .collect();
        Self {
            turn,
            blueprint,
            fate,
            inventory,
            drained: &previous.drained_pods,
            memory,
            pods,
            status,
            ended: None,
        }
    }

    pub async fn run(mut self) -> Tended {
        let exists = self.tend().await.unwrap_or_else(|error| {
            let message = if let Error::Refused(why) = error { why } else { error.to_string() };
            (self.status.phase, self.status.message) = (UnitPhase::Failed, Some(message));
            self.turn.again_in(RECHECK);
            true
        });
        let hook = self.blueprint.grid.spec.drain.as_ref();
        let trouble = self
            .status
            .drain
            .as_ref()
            .and_then(|drain| self.memory.drainer.trouble(self.turn, drain, hook));
        Tended {
            status: (exists || self.status.drain.is_some()).then_some(self.status),
            ended: self.ended,
            trouble,
        }
    }

    /// Returns whether the unit still exists.
    async fn tend(&mut self) -> Result<bool, Error> {
        let live =
            self.inventory.object(self.blueprint.unit, "StatefulSet", &self.status.stateful_set);
        let before = live.map_or_else(|| self.set_of_orphans(), Set::of);
        if let Fate::Vanished { until: Some(until), .. } = self.fate {
            self.turn.again_by(until);
        }
        let is_left_alone =
            self.turn.is_deleting() || matches!(self.fate, Fate::Frozen | Fate::Vanished { .. });
        let wanted = match self.fate {
            _ if is_left_alone => before.replicas,
            Fate::Removed => 0,
            _ => self.blueprint.replicas(),
        };
        self.status.replicas = to_i32(wanted);
        self.report(&before, wanted);
        let replicas = self.next_size(&before, wanted);
        let written = match (self.fate, live) {
            _ if is_left_alone => Ok(live.cloned()),
            (Fate::Removed, Some(live)) => {
                let spec = json!({"replicas": replicas, "persistentVolumeClaimRetentionPolicy": self.blueprint.retention(true)});
                apply::amend(self.turn, live, spec).await.map(Some)
            }
            (Fate::Wanted, None) if self.inventory.awaited.is_some() => Ok(None),
            (Fate::Wanted, _) => self.build(replicas, live).await.map(Some),
            _ => Ok(None),
        };

        // A drain is withdrawn or finished even if the StatefulSet cannot be written.
        let set = written
            .as_ref()
            .ok()
            .and_then(|set| set.as_ref().map(Set::of))
            .unwrap_or(Set { is_observed: live.is_none(), ..before });
        self.drain(&set, wanted, matches!(written, Ok(Some(_))) && !is_left_alone).await?;
        let Some(written) = written? else {
            return match self.fate {
                _ if is_left_alone => Err(Error::Refused(
                    "it has no StatefulSet, and gets one once it is named or has nodes".into(),
                )),
                Fate::Removed => self.remove().await,
                _ => {
                    (self.status.phase, self.status.message) =
                        (UnitPhase::Waiting, self.inventory.awaited.clone());
                    Ok(true)
                }
            };
        };
        self.report(&set, wanted);
        if self.fate == Fate::Removed && !is_left_alone {
            let is_empty = set.phase(0) == UnitPhase::Ready
                && self.pods.is_empty()
                && self.status.drain.is_none();
            self.status.phase = UnitPhase::Removing;
            return if is_empty { self.remove().await } else { Ok(true) };
        }
        match grid::references(&written["spec"]["template"]["spec"])
            .intersection(&self.inventory.missing)
            .next()
        {
            Some((kind, name)) => {
                Err(Error::Refused(format!("its pods need {kind} {name}, which does not exist")))
            }
            None => Ok(true),
        }
    }

    /// Large enough for the pods that a deleted StatefulSet has left, so that they are drained too.
    fn set_of_orphans(&self) -> Set {
        let first_ordinal = self.blueprint.first_ordinal();
        let end = self.pods.iter().filter_map(|pod| Some(pod.ordinal()? + 1)).max().unwrap_or(0);
        Set { replicas: end.saturating_sub(first_ordinal), first_ordinal, ..Set::default() }
    }

    fn report(&mut self, set: &Set, wanted: u64) {
        let status = &mut self.status;
        (status.ready_replicas, status.updated_replicas) =
            (to_i32(set.ready), if set.is_observed { to_i32(set.updated) } else { 0 });
        status.phase = match (set.phase(wanted), &status.drain) {
            (UnitPhase::Ready, Some(drain)) if drain.cause == Some(DrainCause::ScaleDown) => {
                UnitPhase::Scaling
            }
            (UnitPhase::Ready, Some(_)) => UnitPhase::Updating,
            (phase, _) => phase,
        };
    }

    fn next_size(&mut self, set: &Set, wanted: u64) -> u64 {
        let situation = Situation {
            spec: &self.blueprint.grid.spec,
            set,
            wanted,
            is_updating: false,
            pods: &self.pods,
        };
        let replicas = situation.replicas(self.status.drain.as_ref());
        if replicas == wanted || !situation.lacks_top() {
            self.memory.absent_since = None;
            return replicas;
        }
        let due = *self.memory.absent_since.get_or_insert_with(Instant::now) + ABSENCE;
        self.turn.again_at(due);
        replicas - u64::from(due <= Instant::now())
    }

    async fn build(&mut self, replicas: u64, live: Option<&Value>) -> Result<Value, Error> {
        let (turn, Blueprint { grid, unit }) = (self.turn, self.blueprint);
        let set = self
            .blueprint
            .stateful_set(replicas)
            .map_err(|error| Error::Refused(format!("its patch does not apply: {error}")))?;
        let services = self.blueprint.services();
        for service in &services {
            let live = self.inventory.object(
                unit,
                "Service",
                service["metadata"]["name"].as_str().unwrap_or_default(),
            );
            self.memory.applied.apply(turn, grid, service.clone(), live).await?;
        }
        if let Some(unwanted) = self
            .inventory
            .object(unit, "Service", &self.status.stateful_set)
            .filter(|_| services.len() == 1)
        {
            apply::delete(turn, unwanted).await?;
        }
        let applied = self.memory.applied.apply(turn, grid, set, live).await?;
        if live.is_none() {
            turn.note(Note::normal("UnitCreated", format!("Created unit {unit}")));
        }
        Ok(applied)
    }

    /// The StatefulSet comes first in the inventory, so the Services go last.
    async fn remove(&self) -> Result<bool, Error> {
        for object in self.inventory.objects.get(self.blueprint.unit).into_iter().flatten() {
            apply::delete(self.turn, object).await?;
        }
        self.turn
            .note(Note::normal("UnitRemoved", format!("Removed unit {}", self.blueprint.unit)));
        Ok(false)
    }

    async fn drain(&mut self, set: &Set, wanted: u64, is_written: bool) -> Result<(), Error> {
        let is_updating = is_written && self.fate == Fate::Wanted;
        let (turn, spec) = (self.turn, &self.blueprint.grid.spec);
        let situation = Situation { spec, set, wanted, is_updating, pods: &self.pods };
        let Some(drain) = &mut self.status.drain else {
            self.status.drain = situation.start(self.drained, turn.now).filter(|_| is_written);
            if let Some(Drain { pod, cause, .. }) = &self.status.drain {
                cause.inspect(|cause| {
                    turn.note(Note::normal("DrainStarted", format!("Draining {pod} for {cause:?}")))
                });
                turn.again_in(Duration::ZERO);
            } else if situation.staying().any(|pod| self.drained.contains(&pod.id.name)) {
                turn.again_in(AWAIT);
            }
            return Ok(());
        };
        if let Some(successor) = situation.successor(drain, turn.now) {
            *drain = successor;
            turn.again_in(Duration::ZERO);
            return Ok(());
        }

        // The pods of a unit that is removed go to the other units.
        let uids = if wanted == 0 {
            self.inventory.staying.clone()
        } else {
            situation.staying().map(|pod| pod.uid.clone()).collect()
        };
        let peers = Peers { selector: format!("{}={}", marks::GRID, turn.id().name), uids };
        let order = Order {
            hook: spec.drain.as_ref(),
            unit: self.blueprint.unit,
            peers,
            is_wanted: situation.is_wanted(drain),
            is_replaced: situation.is_replaced(drain),
        };
        match self.memory.drainer.advance(turn, drain, order).await? {
            Progress::Prepare(_) => {
                drain.phase = DrainPhase::Removing;
                turn.again_in(Duration::ZERO);
            }
            Progress::Remove(pod) if drain.cause == Some(DrainCause::Update) && set.is_observed => {
                let this_one = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
                let deleted =
                    turn.client()?.delete(&Client::pod_resource(), &pod.id, this_one).await;
                turn.env.core.metrics.wrote("delete", &deleted);
                if Error::optional(deleted)?.is_some() {
                    tracing::info!(pod = %pod.id, why = "its grid is being updated", "deleted a pod");
                }
                turn.again_in(Duration::ZERO);
            }
            // A scale-down removes its pod by the size that the next turn gives the StatefulSet.
            Progress::Remove(_) | Progress::Nothing => {}
            Progress::Finished => self.ended = self.status.drain.take(),
        }
        Ok(())
    }
}
