//! Reading spreads and their targets from the cluster.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Context;
use spread_core::{
    objects::{AllowList, Id, Kind, Labels, Node, Pod, Target, Workload},
    placement::{Survey, TargetView, membership},
    spread::{Layout, Spread},
};
use spread_shared::cluster::{Client, Error, Query};

/// How many requests a command has in flight when it works through many objects or namespaces.
pub const CONCURRENT_REQUESTS: usize = 8;

/// Any object, for its metadata.
#[derive(serde::Deserialize)]
pub struct Named {
    pub metadata: Metadata,
}

/// An object's metadata without its timestamps, which could be out of range and fail to parse.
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
    Error::optional(client.list(&Query::spreads(namespace)).await)
        .context("cannot list WorkloadSpreads")
}

/// Lists the nodes. If that fails, as it does without the permission, the list is empty, and no pod
/// is reported as being on a wrong node.
pub async fn nodes(client: &Client) -> Vec<Node> {
    client.list(&Query::nodes().metadata()).await.unwrap_or_default()
}

/// The kinds that make the pods of a Deployment or a CronJob.
pub const DELEGATES: [Kind; 2] = [Kind::ReplicaSet, Kind::Job];

/// Pods of one namespace, and the workloads that may be in the chain of owners between those pods
/// and a target.
#[derive(Default)]
pub struct Inventory {
    /// By the UID of their owner.
    pods: HashMap<String, Vec<Arc<Pod>>>,
    /// By their owner.
    links: HashMap<Option<Target>, Vec<Link>>,
}

type Link = (Kind, Arc<Workload>);

/// A spread's target and pods.
pub async fn view(client: &Client, spread: &Spread, layout: &Layout) -> anyhow::Result<TargetView> {
    let (Id { namespace, name }, kind) = (&spread.id, &layout.target.kind);
    let context = || format!("cannot read the pods of {}", layout.target);
    let Some(target) = client.workload(namespace, &layout.target).await.with_context(context)?
    else {
        return Ok(TargetView::default());
    };
    let link = if kind.is_custom() { Some(Kind::ReplicaSet) } else { kind.delegate() };
    let labels = target.selector.to_string();
    let inventory = Inventory::read(client, namespace, &labels, link.as_slice()).await;
    Ok(inventory.with_context(context)?.view(name, layout, target, |_| false))
}

/// As [`view`], for several spreads of one namespace, using a few list requests in all. An entry is
/// `None` if those lists do not contain the spread's target. The whole result is `None` if a list
/// fails.
pub async fn views(client: &Client, spreads: &[Spread]) -> Option<Vec<Option<TargetView>>> {
    let namespace = &spreads.first()?.id.namespace;
    let inventory = Inventory::read(client, namespace, "", &DELEGATES).await.ok()?;
    let mut targets = HashMap::new();
    for kind in
        BTreeSet::from_iter(spreads.iter().filter_map(|one| Some(&one.in_force()?.target.kind)))
    {
        let Some(resource) = kind.resource() else { continue };
        let listed: Vec<Workload> =
            client.list(&Query::new(resource.clone(), namespace)).await.ok()?;
        targets.extend(
            listed
                .into_iter()
                .map(|one| (Target { kind: kind.clone(), name: one.id.name.clone() }, one)),
        );
    }
    let view = |spread: &Spread| {
        let layout = spread.in_force()?;
        Some(
            inventory
                .view(&spread.id.name, layout, targets.get(&layout.target)?.clone(), |_| false),
        )
    };
    Some(spreads.iter().map(view).collect())
}

impl Inventory {
    pub async fn read(
        client: &Client,
        namespace: &str,
        labels: &str,
        kinds: &[Kind],
    ) -> Result<Self, Error> {
        Ok(Self::list(client, namespace, labels, kinds)
            .await?
            .remove(namespace)
            .unwrap_or_default())
    }

    /// The inventory of each namespace that has pods or [`DELEGATES`]. An empty `namespace` means all.
    pub async fn by_namespace(
        client: &Client,
        namespace: &str,
    ) -> Result<HashMap<String, Self>, Error> {
        Self::list(client, namespace, "", &DELEGATES).await
    }

    async fn list(
        client: &Client,
        namespace: &str,
        labels: &str,
        kinds: &[Kind],
    ) -> Result<HashMap<String, Self>, Error> {
        let mut all = HashMap::<_, Self>::new();
        for pod in client.list::<Arc<Pod>>(&Query::pods(namespace).labelled(labels)).await? {
            let Some(owner) = &pod.owner else { continue };
            let inventory = all.entry(pod.id.namespace.clone()).or_default();
            inventory.pods.entry(owner.uid.clone()).or_default().push(pod);
        }
        for (kind, resource) in kinds.iter().filter_map(|kind| Some((kind, kind.resource()?))) {
            let query = Query::new(resource, namespace).labelled(labels);
            for link in client.list::<Arc<Workload>>(&query).await? {
                let inventory = all.entry(link.id.namespace.clone()).or_default();
                let owner = link.owner.as_ref().map(|owner| owner.target.clone());
                inventory.links.entry(owner).or_default().push((kind.clone(), link));
            }
        }
        Ok(all)
    }

    /// The target with its pods. A workload below it that `has_spread` of its own is left out.
    pub fn view(
        &self,
        spread: &str,
        layout: &Layout,
        target: Workload,
        has_spread: impl Fn(&Target) -> bool,
    ) -> TargetView {
        let kind = &layout.target.kind;
        // The user may lack the permission to read the allow-list, which says what a custom kind
        // may own. We therefore recognise such a target's pods by their marks.
        let is_marked = |pod: &Pod| kind.is_custom() && pod.subset_in(spread).is_some();
        let marked = self.pods.values().filter(|_| kind.is_custom()).flatten();
        let marked: Vec<_> = marked.filter(|pod| is_marked(pod)).cloned().collect();
        let children = |parent: &Target| {
            let key = Some(parent.clone());
            let mut children = self.links.get(&key).cloned().unwrap_or_default();
            if *parent == layout.target && !marked.is_empty() {
                let others = self.links.iter().filter(|(owner, _)| **owner != key);
                let has_marked =
                    |(_, link): &&Link| marked.iter().any(|pod| pod.is_owned_by(&link.uid));
                children.extend(others.flat_map(|(_, links)| links).filter(has_marked).cloned());
            }
            children
        };
        let below =
            membership::descendants(&AllowList::of(kind), &layout.target, children, has_spread);
        let pods_of = |owner: &str| {
            self.pods.get(owner).into_iter().flatten().filter(|pod| !is_marked(pod)).cloned()
        };
        let mut view = TargetView::new(kind, Some(Arc::new(target)), below, pods_of);
        view.pods.extend(marked);
        view.pods.retain(|pod| layout.covers(pod));
        view.pods.sort_by(|a, b| a.id.cmp(&b.id));
        view
    }
}

pub fn survey<'v>(
    view: &'v TargetView,
    spread: &Spread,
    layout: &Layout,
    nodes: &[Node],
) -> Survey<'v> {
    let nodes: HashMap<_, _> = nodes.iter().map(|node| (node.id.name.as_str(), node)).collect();
    view.survey(spread, layout, spread.declared_size(), |name| nodes.get(name).copied())
}
