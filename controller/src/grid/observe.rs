//! Reading what the namespace holds for a grid.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    core::v1::{ConfigMap, PersistentVolumeClaim, Secret, ServiceAccount},
    policy::v1::PodDisruptionBudget,
    scheduling::v1::PriorityClass,
};
use serde::de::IgnoredAny;
use serde_json::json;
use spread_core::{
    api::marks,
    grid::{Blueprint, Child, ChildKind, Inventory, StatefulGrid, StatefulGridSpec},
    objects::{Claim, Endpoint, Id},
};
use spread_shared::{
    cache::Stored,
    cluster::{Error, Query, Result},
};

use super::apply::{self, query};
use crate::extension::{Scope, hook::behind};

/// The values that the nodes have for the grid's `nodeLabel`.
pub fn discovered_units(scope: &Scope<'_>, spec: &StatefulGridSpec) -> BTreeSet<String> {
    let Some(label) = &spec.node_label else { return BTreeSet::new() };
    scope.requeue_on_node_change();
    let store = scope.context.store.read();
    let values = store.all_nodes().filter_map(|node| node.labels.get(label));
    values.filter(|value| !value.is_empty()).cloned().collect()
}

pub async fn budgets(scope: &Scope<'_>) -> Result<Vec<PodDisruptionBudget>> {
    let query = Query::all::<PodDisruptionBudget>(&scope.id.namespace);
    let budgets: Vec<Stored<PodDisruptionBudget>> = scope.cluster().list(&query).await?;
    Ok(budgets.into_iter().filter_map(|budget| budget.guard.0.ok()).collect())
}

/// The grid's StatefulSets and Services, and its pods if they are needed.
pub async fn inventory(scope: &Scope<'_>, grid: &StatefulGrid) -> Result<Inventory> {
    let (cluster, Id { namespace, name }) = (scope.cluster(), &scope.id);
    let (mut inventory, label) = (Inventory::default(), format!("{}={name}", marks::GRID));
    for kind in [ChildKind::StatefulSet, ChildKind::Service] {
        for manifest in cluster.list(&query(kind, namespace).labelled(&label)).await? {
            inventory.add(grid, Child::new(kind, manifest).map_err(Error::unreadable)?);
        }
    }
    if inventory.needs_pods(grid, &scope.used_hooks) {
        for pod in cluster.list::<Endpoint>(&Query::pods(namespace).labelled(label)).await? {
            inventory.add_pod(pod);
        }
    }
    // The list misses a StatefulSet that has lost its label. Its unit would then count as new, and be
    // shrunk without a drain. So the StatefulSet of a unit that has pods is also read by name.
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

/// Adds what the wanted units need: their bound claims, the Services that they depend on, and the
/// objects that their pods refer to.
pub async fn needs(
    scope: &Scope<'_>,
    spec: &StatefulGridSpec,
    wanted: &[Blueprint<'_>],
    inventory: &mut Inventory,
) -> Result {
    let (cluster, namespace) = (scope.cluster(), &scope.id.namespace);
    if inventory.needs_disks(spec, wanted) {
        let claims: Vec<Stored<PersistentVolumeClaim>> =
            cluster.list(&Query::all::<PersistentVolumeClaim>(namespace)).await?;
        let is_bound = |claim: &Stored<_>| Claim::volume_name(&json!(claim.object())).is_some();
        inventory.disks = claims.into_iter().filter(is_bound).map(|claim| claim.id.name).collect();
    }
    if inventory.needs_dependencies(wanted) {
        for service in &spec.depends_on {
            if let Err(failure) = behind(cluster, &scope.sibling(service)).await {
                inventory.awaited = Some(failure.message);
                break;
            }
        }
    }
    let needed: BTreeSet<_> = wanted.iter().flat_map(Blueprint::references).collect();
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
    Ok(())
}
