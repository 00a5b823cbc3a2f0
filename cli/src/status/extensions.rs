//! The status of our own kinds, as their controller wrote it.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::{
    condition::{READY, Reason},
    config_sync::{ConfigSync, RestartReason},
    drain::Drain,
    fleet::{Problem, SpreadPolicy, grant_of},
    grid::{StatefulGrid, StatefulGridStatus},
    json::items,
    objects::{Id, Target},
    rebalancer::{Rebalancer, RebalancerPhase, RebalancerReason},
};
use spread_shared::cluster::{Client, Error, Query};

use super::{bar, heading};
use crate::output::{self, BAD, ODD};

#[derive(Serialize)]
pub struct ExtensionReport {
    kind: String,
    namespace: String,
    pub name: String,
    status: Value,
    /// `None` if the object is malformed.
    #[serde(skip)]
    object: Option<Object>,
}

enum Object {
    Rebalancer(Box<Rebalancer>),
    Grid(Box<StatefulGrid>),
    Sync(Box<ConfigSync>),
    Policy(Box<SpreadPolicy>),
}

/// The queries for our own kinds. SpreadPolicies are cluster-scoped, so they are included only if
/// `with_policies` is set.
pub fn queries(namespace: &str, with_policies: bool) -> impl Iterator<Item = Query> {
    let policies = with_policies.then(|| Query::all::<SpreadPolicy>(""));
    let others = [Query::all::<Rebalancer>, Query::all::<StatefulGrid>, Query::all::<ConfigSync>];
    policies.into_iter().chain(others.map(|query| query(namespace)))
}

impl ExtensionReport {
    /// A kind that is not installed, or that the user may not see, has no objects.
    pub async fn read_all(
        client: &Client,
        queries: impl Iterator<Item = Query>,
    ) -> Result<Vec<Self>, Error> {
        let mut reports = Vec::new();
        for query in queries {
            let manifests: Vec<Value> = match client.list(&query).await {
                Err(Error::NotFound | Error::Refused(_)) => continue,
                listed => listed?,
            };
            reports.extend(
                manifests.into_iter().filter_map(|one| Self::of(&query.resource.kind, one)),
            );
        }
        Ok(reports)
    }

    fn of(kind: &str, manifest: Value) -> Option<Self> {
        let text = |field: &str| manifest["metadata"][field].as_str().map(String::from);
        let (namespace, name, status) =
            (text("namespace").unwrap_or_default(), text("name")?, manifest["status"].clone());
        let object = match kind {
            "Rebalancer" => serde_json::from_value(manifest).map(Object::Rebalancer),
            "StatefulGrid" => serde_json::from_value(manifest).map(Object::Grid),
            "SpreadPolicy" => serde_json::from_value(manifest).map(Object::Policy),
            _ => serde_json::from_value(manifest).map(Object::Sync),
        };
        Some(Self { kind: kind.into(), namespace, name, status, object: object.ok() })
    }

    pub fn has_problem(&self) -> bool {
        let is_ready = |one: &Value| {
            one["type"] == READY
                && one["status"] == "True"
                && one["reason"] != RebalancerReason::Paused.name()
        };
        !items(&self.status["conditions"]).any(is_ready)
            || items(&self.status["problems"]).next().is_some()
            || matches!(&self.object, Some(Object::Policy(policy)) if is_frozen(policy))
    }

    pub fn is_policy(&self) -> bool {
        self.kind == "SpreadPolicy"
    }

    /// For a Rebalancer, the spread whose pods it moves.
    pub fn spread(&self) -> Option<Id> {
        Some(Id::new(&self.namespace, self.rebalancer()?.spec.workload_spread.as_ref()?))
    }

    /// For a handover, its two workloads.
    pub fn handover(&self) -> impl Iterator<Item = Target> {
        let handover = self.rebalancer().and_then(|one| one.spec.handover.as_ref());
        handover.into_iter().flat_map(|one| [one.from.target(), one.to.target()])
    }

    /// Whether it is a Rebalancer that works and has nothing to do.
    pub fn is_idle(&self) -> bool {
        self.rests_in(RebalancerPhase::Idle) && !self.has_problem()
    }

    /// Whether it is a Rebalancer that has stopped because its policy is frozen.
    pub fn is_frozen_by_policy(&self) -> bool {
        let grant = self.rebalancer().and_then(|one| grant_of(&json!({"metadata": one.metadata})));
        self.rests_in(RebalancerPhase::Paused) && grant.is_some_and(|grant| grant.switches.paused)
    }

    fn rests_in(&self, phase: RebalancerPhase) -> bool {
        let status = self.rebalancer().and_then(|one| one.status.as_ref());
        status.is_some_and(|status| status.phase == Some(phase) && status.evacuations.is_empty())
    }

    fn rebalancer(&self) -> Option<&Rebalancer> {
        let Object::Rebalancer(rebalancer) = self.object.as_ref()? else { return None };
        Some(rebalancer)
    }
}

fn is_frozen(policy: &SpreadPolicy) -> bool {
    policy.spec.rebalance.as_ref().is_some_and(|rebalance| rebalance.paused == Some(true))
}

impl fmt::Display for ExtensionReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = Id::new(&self.namespace, &self.name).to_string();
        match &self.object {
            Some(Object::Rebalancer(rebalancer)) => moves(f, &id, rebalancer),
            Some(Object::Grid(grid)) => units(f, &id, grid),
            Some(Object::Sync(sync)) => versions(f, &id, sync),
            Some(Object::Policy(policy)) => workloads(f, &self.name, policy),
            None => {
                let conditions = Vec::deserialize(&self.status["conditions"]).unwrap_or_default();
                heading(f, &id, &self.kind, &conditions)
            }
        }
    }
}

fn workloads(f: &mut fmt::Formatter<'_>, name: &str, policy: &SpreadPolicy) -> fmt::Result {
    let status = policy.status.clone().unwrap_or_default();
    heading(f, name, "SpreadPolicy", &status.conditions)?;
    if status.observed_generation != policy.metadata.generation {
        writeln!(
            f,
            "  {ODD}Its status is behind its spec. If that lasts, check the controller{ODD:#}"
        )?;
    }
    if is_frozen(policy) {
        writeln!(f, "  {ODD}Its Rebalancers move no pods; kubectl spread thaw ends that{ODD:#}")?;
    }
    let rows =
        status.problems.into_iter().map(|Problem { namespace, kind, name, reason, message }| {
            vec![namespace, format!("{kind} {name}"), format!("{ODD}{reason}{ODD:#}"), message]
        });
    output::table(f, "    ", &rows.collect::<Vec<_>>())
}

fn moves(f: &mut fmt::Formatter<'_>, id: &str, rebalancer: &Rebalancer) -> fmt::Result {
    let Rebalancer { spec, status, .. } = rebalancer;
    let status = status.clone().unwrap_or_default();
    let spread = spec.workload_spread.as_deref().unwrap_or_default();
    let task = match &spec.handover {
        Some(handover) => format!("from {} to {}", handover.from.target(), handover.to.target()),
        None => format!("of WorkloadSpread {spread}"),
    };
    heading(f, id, &format!("Rebalancer {task}"), &status.conditions)?;
    let phase = status.phase.map(|phase| format!("{phase:?}: ")).unwrap_or_default();
    writeln!(f, "  {phase}{} moved, {} remaining", status.moved, status.remaining)?;
    if spec.evacuate.is_none() {
        return Ok(());
    }
    let (evacuated, gaps) = (status.evacuated.unwrap_or(0), status.gaps.unwrap_or(0));
    writeln!(f, "  {evacuated} evacuated without a gap, {gaps} with one")?;
    for (pod, evacuation) in &status.evacuations {
        let new =
            status.surging().find(|one| one.pod == *pod).and_then(|one| one.replacement.as_ref());
        let state = match (&evacuation.let_go, new) {
            (Some(why), _) => format!("{ODD}its eviction is no longer held: {why}{ODD:#}"),
            (None, Some(new)) => format!("waiting for its replacement {new}"),
            (None, None) => "no replacement is under way".into(),
        };
        writeln!(f, "    {pod}  since {}  {state}", evacuation.started_at.0)?;
    }
    status.last_evacuation.map_or(Ok(()), |last| writeln!(f, "    Last: {last}"))
}

fn units(f: &mut fmt::Formatter<'_>, id: &str, grid: &StatefulGrid) -> fmt::Result {
    let status = grid.status.clone().unwrap_or_default();
    heading(f, id, "StatefulGrid", &status.conditions)?;
    let StatefulGridStatus { ready_units, unit_count, available_units, .. } = status;
    writeln!(f, "  {ready_units} of {unit_count} units ready, {available_units} available")?;
    let sizes = status.units.iter().map(|unit| count(unit.replicas.max(unit.ready_replicas)));
    let largest = sizes.max().unwrap_or(0);
    let rows = status.units.iter().map(|unit| {
        let drain = |Drain { pod, phase, message, .. }: &Drain| match message {
            Some(why) => format!("{pod} {phase:?}: {why}"),
            None => format!("{pod} {phase:?}"),
        };
        let vanished =
            unit.vanished_since.as_ref().map(|since| format!("no node since {}", since.0));
        let remark = unit.message.clone().or(unit.drain.as_ref().map(drain)).or(vanished);
        let remark = remark.map(|remark| format!("{ODD}{remark}{ODD:#}"));
        let (ready, wanted) = (count(unit.ready_replicas), count(unit.replicas));
        let (bar, phase) = (bar(ready, wanted, largest), format!("{:?}", unit.phase));
        let cells = [unit.name.clone(), format!("{ready}/{wanted}"), bar, phase];
        cells.into_iter().chain(remark).collect()
    });
    output::table(f, "    ", &rows.collect::<Vec<_>>())
}

fn versions(f: &mut fmt::Formatter<'_>, id: &str, sync: &ConfigSync) -> fmt::Result {
    let mut status = sync.status.clone().unwrap_or_default();
    // RestartRequired is healthy when it is false, so `heading` must not report it as a problem.
    let restart = status.conditions.iter().position(|one| one.type_ == RestartReason::CONDITION);
    let restart = restart.map(|i| status.conditions.remove(i)).filter(|one| one.status == "True");
    let what = format!("ConfigSync of ConfigMap {}", sync.spec.config_map);
    heading(f, id, &what, &status.conditions)?;
    let (updated, matched) = (count(status.updated), count(status.matched));
    if let Some(version) = &status.version {
        let bar = bar(updated, matched, matched);
        writeln!(f, "  version {version}  {updated}/{matched}  {bar}")?;
    }
    for failure in &status.failures {
        writeln!(f, "    {BAD}{}{BAD:#}  {}", failure.pod, failure.message)?;
    }
    restart.map_or(Ok(()), |restart| writeln!(f, "  {ODD}{}{ODD:#}", restart.message))
}

fn count(count: i32) -> u64 {
    count.try_into().unwrap_or(0)
}
