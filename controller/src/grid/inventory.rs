//! Reading what the namespace holds for a grid.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, ServiceAccount},
    policy::v1::PodDisruptionBudget,
    scheduling::v1::PriorityClass,
};
use kube::core::{Selector, SelectorExt};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use spread_core::{
    api::marks,
    clock::Clock,
    grid::{Blueprint, Child, ChildKind, Inventory, StatefulGrid},
    objects::{Claim, Endpoint, Id, Labels, references},
};
use spread_shared::{
    cache::Stored,
    cluster::{Error, Query, Result},
};

use super::apply::{self, query};
use crate::extension::{Scope, hook::behind};

/// How soon to check again on what is not watched: a dependency, a Secret, a foreign object.
pub const RECHECK: Duration = Duration::from_secs(3);

pub async fn read(scope: &Scope<'_>, grid: &StatefulGrid) -> Result<Inventory> {
    let (cluster, Id { namespace, name }) = (scope.cluster(), &scope.id);
    let (mut inventory, label) = (Inventory::default(), format!("{}={name}", marks::GRID));
    for kind in [ChildKind::StatefulSet, ChildKind::Service] {
        for manifest in cluster.list(&query(kind, namespace).labelled(&label)).await? {
            inventory.add(grid, Child::new(kind, manifest).map_err(Error::unreadable)?);
        }
    }
    let mut units = grid.status.iter().flat_map(|status| &status.units);
    let had_hook = !scope.used_hooks.is_empty() || units.any(|unit| unit.drain.is_some());
    let mut children = inventory.objects.values().flatten();
    let may_be_stuck = children.any(|Child { set, .. }| set.ready.max(set.updated) < set.pods);
    if grid.spec.drain.is_some() || had_hook || may_be_stuck {
        for pod in cluster.list::<Endpoint>(&Query::pods(namespace).labelled(label)).await? {
            let unit = pod.labels.get(marks::UNIT).cloned().unwrap_or_default();
            inventory.pods.entry(unit).or_default().push(pod);
        }
    }
    // A StatefulSet that has lost its label would be taken for a new one, and shrunk undrained.
    for unit in Vec::from_iter(inventory.pods.keys().cloned()) {
        let blueprint = Blueprint { grid, unit: &unit };
        if inventory.stateful_set(blueprint).is_none()
            && let Some(found) =
                apply::get(scope, ChildKind::StatefulSet, &blueprint.name()).await?
            && found.is_owned(grid)
        {
            inventory.objects.entry(unit).or_default().insert(0, found);
        }
    }
    Ok(inventory)
}

/// Adds what the wanted units need: their disks, the Services they depend on, Secrets, ConfigMaps.
pub async fn read_needs(
    scope: &Scope<'_>,
    grid: &StatefulGrid,
    wanted: &[Blueprint<'_>],
    inventory: &mut Inventory,
) -> Result {
    let (cluster, namespace) = (scope.cluster(), &scope.id.namespace);
    let size = |unit: &Blueprint<'_>| inventory.stateful_set(*unit).map(|child| child.set.replicas);
    let is_growing = wanted.iter().any(|unit| size(unit).unwrap_or(0) < unit.replicas());
    let lacks_a_set = wanted.iter().any(|unit| size(unit).is_none());
    let has_claims = grid.spec.template["volumeClaimTemplates"].is_array();
    if is_growing && has_claims && grid.spec.drain.is_some() {
        let claims: Vec<Stored<PersistentVolumeClaim>> =
            cluster.list(&Query::all::<PersistentVolumeClaim>(namespace)).await?;
        let is_bound = |claim: &Stored<_>| Claim::volume_name(&json!(claim.object())).is_some();
        inventory.disks = claims.into_iter().filter(is_bound).map(|claim| claim.id.name).collect();
    }
    for service in &grid.spec.depends_on {
        if lacks_a_set && let Err(failure) = behind(cluster, &scope.sibling(service)).await {
            inventory.awaited = Some(failure.message);
            break;
        }
    }
    let sets = wanted.iter().filter_map(|unit| unit.stateful_set(0).ok());
    let needed: BTreeSet<_> =
        sets.flat_map(|set| references(&set["spec"]["template"]["spec"])).collect();
    for (kind, name) in needed.into_iter().filter(|(_, name)| marks::is_domain(name)) {
        let id = &scope.sibling(&name);
        let query = match kind {
            "Secret" => Query::one::<Secret>(id),
            "ConfigMap" => Query::one::<ConfigMap>(id),
            "ServiceAccount" => Query::one::<ServiceAccount>(id),
            _ => Query::all::<PriorityClass>("").named(&name),
        };
        if cluster.get::<IgnoredAny>(&query.metadata()).await?.is_none() {
            inventory.missing.insert((kind, name));
        }
    }
    if inventory.awaited.is_some() || !inventory.missing.is_empty() {
        scope.requeue_in(RECHECK);
    }
    Ok(())
}

/// Whether a disruption budget selects the pods of any of these units.
pub async fn is_budgeted(scope: &Scope<'_>, units: &[Blueprint<'_>]) -> Result<bool> {
    let query = Query::all::<PodDisruptionBudget>(&scope.id.namespace);
    let budgets: Vec<Stored<PodDisruptionBudget>> = scope.cluster().list(&query).await?;
    let selector = |budget: Stored<PodDisruptionBudget>| {
        Selector::try_from(budget.guard.0.ok()?.spec?.selector?).ok()
    };
    let selectors: Vec<_> = budgets.into_iter().filter_map(selector).collect();
    let labels = |unit: &Blueprint<'_>| {
        Labels::deserialize(&unit.stateful_set(0).ok()?["spec"]["template"]["metadata"]["labels"])
            .ok()
    };
    let is_selected = |labels: Labels| selectors.iter().any(|one| one.matches(&labels));
    Ok(!selectors.is_empty() && units.iter().filter_map(labels).any(is_selected))
}
