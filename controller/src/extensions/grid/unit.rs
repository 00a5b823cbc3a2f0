//! One turn for one unit: its objects, and its line of the status.

use std::sync::atomic::AtomicBool;

use jiff::Timestamp;
use serde_json::{Value, json};
use spread_core::{
    api::{stored_time, to_i32},
    condition::Verdict,
    drain::{Drain, DrainCause, DrainPhase},
    grid::{
        self, Blueprint, Fate, Set, StatefulGridSpec, StatefulGridStatus, UnitPhase, UnitStatus,
    },
    objects::Endpoint,
};
use spread_shared::cluster::Error;

use super::{
    Inventory, RECHECK,
    apply::{self, Applied},
};
use crate::{
    Note,
    extensions::{drain::Drainer, turn::Turn},
};

#[derive(Default)]
pub struct Memory {
    applied: Applied,
    pub(super) drainer: Drainer,
    /// Whether a unit that is left alone has an old template, as of these generations of the grid
    /// and of its StatefulSet.
    is_stale: Option<([Value; 2], bool)>,
    /// The grid's generation with the unit's ready and updated pods, and since when they are so.
    progress: Option<((Value, i32, i32), Timestamp)>,
}

/// What the units share in one turn.
pub struct Round<'a> {
    pub turn: &'a Turn,
    /// The spec as it was applied, whose hook is no placeholder.
    pub declared: &'a StatefulGridSpec,
    pub inventory: &'a Inventory,
    pub previous: &'a StatefulGridStatus,
    /// Under a disruption budget, whether a ready pod may begin to drain. It knows only of pods
    /// that are gone, so it would let every unit drain one.
    pub has_leave: Option<AtomicBool>,
}

pub struct Tending<'a> {
    pub(super) round: &'a Round<'a>,
    turn: &'a Turn,
    pub(super) blueprint: Blueprint<'a>,
    pub(super) fate: Fate,
    inventory: &'a Inventory,
    pub(super) memory: &'a mut Memory,
    pub(super) pods: Vec<&'a Endpoint>,
    pub(super) status: UnitStatus,
    pub(super) ended: Option<Drain>,
    pub(super) is_calling: bool,
}

pub struct Tended {
    /// `None` once the unit is gone.
    pub status: Option<UnitStatus>,
    pub ended: Option<Drain>,
    /// Whether a drain that is still wanted runs the spec's steps.
    pub is_calling: bool,
    pub trouble: Option<Verdict>,
}

impl<'a> Tending<'a> {
    pub fn new(
        round: &'a Round<'a>,
        blueprint: Blueprint<'a>,
        fate: Fate,
        memory: &'a mut Memory,
    ) -> Self {
        let Round { turn, inventory, previous, .. } = *round;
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
                Fate::Vanished { since, .. } => Some(stored_time(since)),
                Fate::Removed => previous_unit.and_then(|unit| unit.vanished_since.clone()),
                Fate::Wanted | Fate::Frozen => None,
            },
            drain: previous_unit.and_then(|unit| unit.drain.clone()),
            members: previous_unit.and_then(|unit| unit.members),
            never_started: previous_unit.map(|unit| unit.never_started.clone()).unwrap_or_default(),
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
            round,
            turn,
            blueprint,
            fate,
            inventory,
            memory,
            pods,
            status,
            ended: None,
            is_calling: false,
        }
    }

    pub async fn run(mut self) -> Tended {
        let exists = self.tend().await.unwrap_or_else(|error| {
            let message = if let Error::Refused(why) = error { why } else { error.to_string() };
            (self.status.phase, self.status.message) = (UnitPhase::Failed, Some(message));
            self.turn.again_in(RECHECK);
            true
        });
        self.report_stall();
        let hook = self.round.declared.drain.as_ref();
        let trouble = self
            .status
            .drain
            .as_ref()
            .and_then(|drain| self.memory.drainer.trouble(self.turn, drain, hook));
        Tended {
            status: (exists || self.status.drain.is_some()).then_some(self.status),
            ended: self.ended,
            is_calling: self.is_calling,
            trouble,
        }
    }

    /// Returns whether the unit still exists.
    async fn tend(&mut self) -> Result<bool, Error> {
        let live =
            self.inventory.object(self.blueprint.unit, "StatefulSet", &self.status.stateful_set);
        let before = live.map_or_else(|| self.lost_set(), Set::of);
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
        let replicas = self.resize(&before, wanted);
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

        if let Ok(Some(written)) = &written {
            let has_hook = self.round.declared.drains_on(DrainCause::ScaleDown);
            self.status.members = has_hook.then(|| to_i32(Set::of(written).replicas));
        } else {
            self.status.never_started.retain(|index| *index < to_i32(before.replicas));
        }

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
        if is_left_alone && !self.turn.is_deleting() && self.round.declared.node_label.is_some() {
            self.report_staleness(&written, wanted).await?;
        }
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

    /// Large enough for the members of a StatefulSet that was deleted, so that they are drained too.
    fn lost_set(&self) -> Set {
        let first_ordinal = self.blueprint.first_ordinal();
        let end = self.pods.iter().filter_map(|pod| Some(pod.ordinal()? + 1)).max().unwrap_or(0);
        let members = self.status.members.filter(|_| self.fate == Fate::Wanted).unwrap_or(0);
        let replicas = end.saturating_sub(first_ordinal).max(members.unsigned_abs().into());
        Set { replicas, first_ordinal, ..Set::default() }
    }

    fn report(&mut self, set: &Set, wanted: u64) {
        let is_drained = |pod: &&Endpoint| self.round.previous.drained_pods.contains(&pod.id.name);
        let awaits_undo = self.fate == Fate::Wanted && self.pods.iter().any(is_drained);
        let status = &mut self.status;
        (status.ready_replicas, status.updated_replicas) =
            (to_i32(set.ready), if set.is_observed { to_i32(set.updated) } else { 0 });
        status.phase = match (set.phase(wanted), &status.drain) {
            (UnitPhase::Ready, Some(drain)) if drain.cause == Some(DrainCause::ScaleDown) => {
                UnitPhase::Scaling
            }
            (UnitPhase::Ready, Some(_)) => UnitPhase::Updating,
            (UnitPhase::Ready, None) if awaits_undo => UnitPhase::Scaling,
            (phase, _) => phase,
        };
    }

    /// Any wait is a stall once it has taken longer than an autoscaler would.
    fn report_stall(&mut self) {
        let (turn, status) = (self.turn, &mut self.status);
        let generation = turn.stored.manifest["metadata"]["generation"].clone();
        let state = (generation, status.ready_replicas, status.updated_replicas);
        // A hook has a timeout of its own.
        let is_calling =
            status.drain.as_ref().is_some_and(|drain| drain.phase == DrainPhase::Draining);
        if status.phase == UnitPhase::Ready || status.message.is_some() || is_calling {
            self.memory.progress = None;
            return;
        }
        self.memory.progress.take_if(|(known, _)| *known != state);
        let (since, patience) =
            (self.memory.progress.get_or_insert((state, turn.now)).1, turn.env.core.node_wait);
        match since.checked_add(patience) {
            Ok(end) if turn.now < end => turn.again_by(end),
            _ => {
                let UnitStatus { ready_replicas, updated_replicas, replicas, .. } = *status;
                status.message = Some(format!(
                    "no progress for {patience:#}; of {replicas} pods {ready_replicas} are ready and {updated_replicas} updated"
                ));
            }
        }
    }

    /// A unit without nodes keeps its pods, since new ones could not run. So it may fall behind.
    async fn report_staleness(&mut self, live: &Value, replicas: u64) -> Result<(), Error> {
        let as_of =
            [&self.turn.stored.manifest, live].map(|one| one["metadata"]["generation"].clone());
        self.memory.is_stale.take_if(|(known, _)| *known != as_of);
        if self.memory.is_stale.is_none()
            && let Ok(wanted) = self.blueprint.stateful_set(replicas)
        {
            self.memory.is_stale =
                Some((as_of, apply::changes_pods(self.turn, wanted, live).await?));
        }
        if self.memory.is_stale.as_ref().is_some_and(|(_, is_stale)| *is_stale) {
            (self.status.phase, self.status.updated_replicas) = (UnitPhase::Updating, 0);
            self.status.message =
                Some("it keeps an old template, since no node has its label".into());
        }
        Ok(())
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
}
