use std::collections::{BTreeMap, BTreeSet, HashSet};

use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, PersistentVolumeClaim, Secret},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{
    api::GetParams,
    core::{ApiResource, Selector, SelectorExt},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use spread_core::{
    api::marks,
    grid::{self, Blueprint, Fate, Set, StatefulGrid},
    objects::{Claim, Endpoint, Id, Labels},
};
use spread_shared::cluster::{Client, Error, request};

use super::{RECHECK, apply, services, sets};
use crate::extensions::{hook::behind, turn::Turn};

/// What the namespace holds for a grid, read afresh for each turn.
#[derive(Default)]
pub struct Inventory {
    /// The StatefulSets and Services that the grid owns, by unit.
    pub objects: BTreeMap<String, Vec<Value>>,
    /// Those that it adopts if their unit is wanted.
    orphans: BTreeMap<String, Vec<Value>>,
    /// By unit. Only a grid that has or had a hook, or whose update may be stuck, needs them.
    pub pods: BTreeMap<String, Vec<Endpoint>>,
    /// The names of the bound claims, if a unit with a hook is about to grow.
    disks: HashSet<String>,
    /// The UIDs of the pods that no unit means to remove, and that are not drained.
    pub staying: HashSet<String>,
    /// Why the wanted units cannot take over the work of another.
    pub no_heir: Option<String>,
    /// Why nothing may be created yet.
    pub awaited: Option<String>,
    /// The Secrets and ConfigMaps that templates need and the namespace lacks.
    pub missing: BTreeSet<(&'static str, String)>,
}

impl Inventory {
    pub async fn read(turn: &Turn, grid: &StatefulGrid) -> Result<Self, Error> {
        let (client, Id { namespace, name }) = (turn.client()?, turn.id());
        let (mut inventory, labelled) = (Self::default(), format!("{}={name}", marks::GRID));
        for resource in [sets(), services()] {
            for mut object in client.list::<Value>(&resource, namespace, &labelled).await? {
                // Either mark may have been edited, and the name cannot be.
                let is_its_unit = |unit: &&str| {
                    let set = grid::set_name(name, unit);
                    [grid::headless_name(&set), set]
                        .iter()
                        .any(|name| object["metadata"]["name"] == **name)
                };
                let marks = ["/metadata/labels", "/spec/selector", "/spec/selector/matchLabels"];
                let unit = marks
                    .iter()
                    .filter_map(|labels| object.pointer(labels)?[marks::UNIT].as_str())
                    .find(is_its_unit);
                let Some(unit) = unit.map(String::from) else { continue };
                object["kind"] = resource.kind.clone().into();
                if apply::is_owned(&object, grid) {
                    inventory.objects.entry(unit).or_default().push(object);
                } else if apply::is_orphan(&object, grid) {
                    inventory.orphans.entry(unit).or_default().push(object);
                }
            }
        }
        let mut units = grid.status.iter().flat_map(|status| &status.units);
        let had_hook = !turn.used_hooks.is_empty() || units.any(|unit| unit.drain.is_some());
        let mut counts = inventory.objects.values().flatten().map(Set::of);
        let may_be_stuck = counts.any(|set| set.ready.max(set.updated) < set.pods);
        if grid.spec.drain.is_some() || had_hook || may_be_stuck {
            for pod in
                client.list::<Endpoint>(&Client::pod_resource(), namespace, &labelled).await?
            {
                inventory
                    .pods
                    .entry(pod.labels.get(marks::UNIT).cloned().unwrap_or_default())
                    .or_default()
                    .push(pod);
            }
        }
        // A StatefulSet that has lost its label would be taken for a new one, and shrunk undrained.
        for unit in inventory.pods.keys().cloned().collect::<Vec<_>>() {
            let set = grid::set_name(name, &unit);
            if inventory.object(&unit, "StatefulSet", &set).is_none()
                && let Some(found) = client
                    .get::<Value>(&sets(), &turn.sibling(&set))
                    .await?
                    .filter(|found| apply::is_owned(found, grid))
            {
                inventory.objects.entry(unit).or_default().insert(0, found);
            }
        }
        Ok(inventory)
    }

    pub fn object(&self, unit: &str, kind: &str, name: &str) -> Option<&Value> {
        self.objects
            .get(unit)?
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    }

    pub fn has_disk(&self, unit: Blueprint<'_>, index: u64) -> bool {
        let pod = format!("{}-{}", unit.name(), unit.first_ordinal() + index);
        let templates =
            unit.grid.spec.template["volumeClaimTemplates"].as_array().into_iter().flatten();
        let mut names = templates.filter_map(|template| template["metadata"]["name"].as_str());
        names.any(|name| self.disks.contains(&format!("{name}-{pod}")))
    }

    pub async fn check_needs(
        &mut self,
        turn: &Turn,
        grid: &StatefulGrid,
        fates: &BTreeMap<String, Fate>,
    ) -> Result<(), Error> {
        let wanted = fates
            .iter()
            .filter(|(_, fate)| **fate == Fate::Wanted)
            .map(|(unit, _)| Blueprint { grid, unit });
        let status = grid.status.iter();
        let drains = status.clone().flat_map(|status| &status.units).flat_map(|unit| &unit.drain);
        let drained: HashSet<_> = status
            .flat_map(|status| &status.drained_pods)
            .chain(drains.filter(|drain| !drain.undone).map(|drain| &drain.pod))
            .collect();
        let (mut sizes, mut is_growing) = (Vec::new(), false);
        for unit in wanted.clone() {
            if let Some(orphans) = self.orphans.remove(unit.unit) {
                self.objects.entry(unit.unit.into()).or_default().splice(..0, orphans);
            }
            let set = self.object(unit.unit, "StatefulSet", &unit.name()).map(Set::of);
            let Set { ready, replicas, .. } = set.unwrap_or_default();
            is_growing |= replicas < unit.replicas();
            let end = unit.first_ordinal() + unit.replicas();
            let pods = self
                .pods
                .get(unit.unit)
                .into_iter()
                .flatten()
                .filter(|pod| pod.ordinal().is_some_and(|ordinal| ordinal < end));
            let (idle, staying): (Vec<_>, Vec<_>) =
                pods.partition(|pod| drained.contains(&pod.id.name));
            let idle = idle.iter().filter(|pod| pod.is_ready()).count() as u64;
            sizes.push((unit.unit, ready.saturating_sub(idle), unit.replicas()));
            self.staying.extend(staying.iter().map(|pod| pod.uid.clone()));
        }
        let has_claims = grid.spec.template["volumeClaimTemplates"].is_array();
        if is_growing && has_claims && grid.spec.drain.is_some() {
            let resource = ApiResource::erase::<PersistentVolumeClaim>(&());
            let claims: Vec<Value> =
                turn.client()?.list(&resource, &turn.id().namespace, "").await?;
            let bound = claims.iter().filter(|claim| Claim::volume_name(claim).is_some());
            self.disks = bound
                .filter_map(|claim| Some(claim["metadata"]["name"].as_str()?.into()))
                .collect();
        }
        self.no_heir = grid::no_heir(&grid.spec, &sizes);
        let lacks_a_set = wanted
            .clone()
            .any(|unit| self.object(unit.unit, "StatefulSet", &unit.name()).is_none());
        for service in grid.spec.depends_on.iter().filter(|_| lacks_a_set) {
            if let Err(failure) = behind(turn.client()?, &turn.sibling(service)).await {
                self.awaited = Some(failure.message);
                break;
            }
        }
        let needed: BTreeSet<_> = wanted
            .filter_map(|unit| unit.stateful_set(0).ok())
            .flat_map(|set| grid::references(&set["spec"]["template"]["spec"]))
            .collect();
        for (kind, name) in needed.into_iter().filter(|(_, name)| marks::is_domain(name)) {
            let resource = if kind == "Secret" {
                ApiResource::erase::<Secret>(&())
            } else {
                ApiResource::erase::<ConfigMap>(&())
            };
            let metadata =
                request(&resource, &turn.id().namespace).get_metadata(&name, &GetParams::default());
            if Error::optional(turn.client()?.send::<IgnoredAny>(metadata).await)?.is_none() {
                self.missing.insert((kind, name));
            }
        }
        if self.awaited.is_some() || !self.missing.is_empty() {
            turn.again_in(RECHECK);
        }
        Ok(())
    }
}

/// Whether a disruption budget selects the pods of any of these units.
pub async fn is_budgeted<'a>(
    turn: &Turn,
    grid: &StatefulGrid,
    units: impl Iterator<Item = &'a String>,
) -> Result<bool, Error> {
    let resource = ApiResource::erase::<PodDisruptionBudget>(&());
    let budgets: Vec<Value> = turn.client()?.list(&resource, &turn.id().namespace, "").await?;
    let selector = |budget: &Value| {
        Selector::try_from(LabelSelector::deserialize(&budget["spec"]["selector"]).ok()?).ok()
    };
    let selectors: Vec<_> = budgets.iter().filter_map(selector).collect();
    let labels = |unit: &String| {
        let set = Blueprint { grid, unit }.stateful_set(0).ok()?;
        Labels::deserialize(&set["spec"]["template"]["metadata"]["labels"]).ok()
    };
    let mut labels = units.filter(|_| !selectors.is_empty()).filter_map(labels);
    Ok(labels.any(|labels| selectors.iter().any(|selector| selector.matches(&labels))))
}
