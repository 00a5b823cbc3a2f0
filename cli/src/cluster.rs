//! Reading spreads and their targets from the cluster.

use std::{collections::HashMap, sync::Arc};

use anyhow::Context;
use spread_core::{
    objects::{AllowList, Id, Kind, Labels, Node, Pod, Target, Workload},
    placement::{Survey, TargetView, membership},
    spread::{Policy, Spread},
};
use spread_shared::cluster::{Client, Cluster, Error};

/// Any object, for its metadata.
#[derive(serde::Deserialize)]
pub struct Named {
    pub metadata: Metadata,
}

/// Without the times, which can be any.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    pub annotations: Labels,
}

pub async fn spreads(client: &Client, namespace: &str) -> anyhow::Result<Vec<Spread>> {
    spreads_if_installed(client, namespace)
        .await?
        .context("the cluster has no WorkloadSpread CRD; install the chart")
}

pub async fn spreads_if_installed(
    client: &Client,
    namespace: &str,
) -> anyhow::Result<Option<Vec<Spread>>> {
    Error::optional(client.list(&Client::spread_resource(), namespace, "").await)
        .context("cannot list WorkloadSpreads")
}

/// Without the right to list nodes, no pod is known to be on a wrong one.
pub async fn nodes(client: &Client) -> Vec<Node> {
    client.node_labels().await.unwrap_or_default()
}

/// A spread's target and pods.
pub async fn view(client: &Client, spread: &Spread, policy: &Policy) -> anyhow::Result<TargetView> {
    let (Id { namespace, name }, kind) = (&spread.id, &policy.target.kind);
    let context = || format!("cannot read the pods of {}", policy.target);
    let Some(target) = client.workload(namespace, &policy.target).await.with_context(context)?
    else {
        return Ok(TargetView::default());
    };
    let pods = client.list(&Client::pod_resource(), namespace, &target.selector).await;
    let mut pods: Vec<Arc<Pod>> = pods.with_context(context)?;
    pods.retain(|pod| policy.covers(pod));
    let mut sets: Vec<Arc<Workload>> = Vec::new();
    if let Some(resource) = Kind::ReplicaSet.resource()
        && (kind.has_replica_sets() || kind.is_custom())
    {
        sets = client.list(&resource, namespace, &target.selector).await.with_context(context)?;
    }

    // A user may not read the allow-list, so what else is below a custom kind is known by its marks.
    let (marked, rest): (Vec<_>, Vec<_>) =
        pods.into_iter().partition(|pod| kind.is_custom() && pod.subset_in(name).is_some());
    let children = |parent: &Target| {
        let is_child = |set: &&Arc<Workload>| {
            set.owner.as_ref().is_some_and(|owner| owner.target == *parent)
                || (*parent == policy.target && marked.iter().any(|pod| pod.is_owned_by(&set.uid)))
        };
        sets.iter().filter(is_child).map(|set| (Kind::ReplicaSet, set.clone())).collect()
    };
    let below = membership::descendants(&AllowList::of(kind), &policy.target, children, |_| false);
    let pods_of = |owner: &str| {
        Vec::from_iter(rest.iter().filter(|pod| pod.is_owned_by(owner)).cloned()).into_iter()
    };
    let mut view = TargetView::new(kind, Some(Arc::new(target)), below, pods_of);
    view.pods.extend(marked);
    view.pods.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(view)
}

pub fn survey<'v>(
    view: &'v TargetView,
    spread: &Spread,
    policy: &Policy,
    nodes: &[Node],
) -> Survey<'v> {
    let nodes: HashMap<_, _> = nodes.iter().map(|node| (node.id.name.as_str(), node)).collect();
    view.survey(spread, policy, spread.declared_size(), |name| nodes.get(name).copied())
}
