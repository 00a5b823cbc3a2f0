//! Reading the figures of every workload. Each kind is listed once, however many namespaces there are.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    fleet::{Candidate, Fleet, SpreadPolicy, StoredPolicy},
    objects::{Kind, Labels, Node, Nodes, Target, Workload},
    outage::Coverage,
    report::{Entry, Figures, Prices},
    spread::Spread,
};
use spread_shared::{
    cluster::{Client, Error, Query},
    manifests::Bundle,
};

use crate::{
    cluster::{self, Inventory},
    fleet::{self, SiteData, proposal},
};

/// The figures of one workload.
pub struct Counted {
    pub namespace: String,
    pub target: Target,
    pub figures: Figures,
}

/// What the lists have of one namespace.
#[derive(Default)]
struct Contents {
    spreads: Vec<Arc<Spread>>,
    workloads: HashMap<Target, Workload>,
    candidates: Vec<Candidate>,
}

/// What all namespaces share.
struct Reader<'a> {
    client: &'a Client,
    files: &'a Bundle,
    fleet: &'a Fleet,
    coverage: Option<Coverage>,
    labels: BTreeMap<String, Labels>,
    nodes: Nodes<'a>,
    inventories: HashMap<String, Inventory>,
    prices: &'a Prices,
}

/// The workloads that count, in order, as if the `files` were applied. An empty `namespace` means all.
pub async fn workloads(
    client: &Client,
    namespace: &str,
    files: Option<&Bundle>,
    prices: &Prices,
) -> anyhow::Result<Vec<Counted>> {
    let (spreads, (nodes, fleet, coverage), inventories) = tokio::try_join!(
        cluster::spreads_if_installed(client, namespace),
        rules(client, files),
        async { Inventory::by_namespace(client, namespace).await.context("cannot list pods") },
    )?;
    let why = "the cluster has no WorkloadSpread CRD; install the chart, or try a policy with -f";
    let spreads = spreads.or(files.map(|_| Vec::new())).context(why)?;
    let no_files = Bundle::default();
    let files = files.unwrap_or(&no_files);

    let mut labels = BTreeMap::new();
    if !fleet.is_empty() {
        labels = proposal::namespaces(client, namespace, files).await?;
    }
    let mut kinds = BTreeSet::from_iter(labels.values().flat_map(|one| fleet.within(one).kinds()));
    let given =
        files.spreads.iter().filter(|(id, _)| namespace.is_empty() || id.namespace == namespace);
    let given: Vec<Spread> = given.map(|(_, one)| one.typed()).collect::<Result<_, _>>()?;
    kinds.extend(
        spreads.iter().chain(&given).filter_map(|one| Some(one.in_force()?.target.kind.clone())),
    );

    let mut namespaces = BTreeMap::<_, Contents>::new();
    for spread in &given {
        namespaces.entry(spread.id.namespace.clone()).or_default();
    }
    for spread in spreads {
        namespaces.entry(spread.id.namespace.clone()).or_default().spreads.push(Arc::new(spread));
    }
    let lists = kinds.iter().map(|kind| fleet::manifests(client, kind, namespace));
    for (kind, manifests) in kinds.iter().zip(try_join_all(lists).await?) {
        manifests.into_iter().for_each(|manifest| add_workload(&mut namespaces, kind, manifest));
    }

    let (fleet, nodes) = (&fleet, Nodes::new(&nodes));
    let reader = Reader { client, files, fleet, coverage, labels, nodes, inventories, prices };
    let counted = stream::iter(namespaces).map(|(name, contents)| reader.within(name, contents));
    counted.buffered(cluster::CONCURRENT_REQUESTS).try_concat().await
}

/// The nodes, the policies, and the namespaces that admission sees.
///
/// A team may be allowed to read only its own namespace. Without files, it still gets the figures of
/// its spreads.
async fn rules(
    client: &Client,
    files: Option<&Bundle>,
) -> anyhow::Result<(Vec<Node>, Fleet, Option<Coverage>)> {
    let nodes = client.list(&Query::nodes()).await;
    if let Some(files) = files {
        let nodes = nodes.context("cannot list nodes")?;
        let (_, fleet) = proposal::fleets(client, files, &nodes).await?;
        return Ok((nodes, fleet, proposal::coverage(client).await));
    }
    let nodes = if_allowed(nodes, "nodes", "pods count in the subset that they are marked with")?;
    let policies = client.list::<StoredPolicy>(&Query::all::<SpreadPolicy>("")).await;
    let policies = if_allowed(policies, "SpreadPolicies", "only workloads with a spread count")?;
    Ok((nodes, Fleet::new(&policies), fleet::coverage(client).await))
}

/// A list, which is empty if its kind is not installed, or with a warning if it may not be read.
fn if_allowed<T>(list: Result<Vec<T>, Error>, what: &str, so: &str) -> anyhow::Result<Vec<T>> {
    match list {
        Err(Error::Refused(_)) => eprintln!("warning: you may not list {what}, so {so}"),
        Err(Error::NotFound) => {}
        list => return list.with_context(|| format!("cannot list {what}")),
    }
    Ok(Vec::new())
}

fn add_workload(namespaces: &mut BTreeMap<String, Contents>, kind: &Kind, manifest: Value) {
    let Ok(workload) = Workload::deserialize(&manifest) else { return };
    let contents = namespaces.entry(workload.id.namespace.clone()).or_default();
    let target = Target { kind: kind.clone(), name: workload.id.name.clone() };
    contents.workloads.insert(target, workload);
    contents.candidates.extend(Candidate::new(kind, manifest));
}

impl Reader<'_> {
    async fn within(&self, namespace: String, contents: Contents) -> anyhow::Result<Vec<Counted>> {
        let Contents { spreads, mut workloads, candidates } = contents;
        let entries = self.entries(&namespace, &spreads, candidates).await?;
        let no_pods = Inventory::default();
        let inventory = self.inventories.get(&namespace).unwrap_or(&no_pods);
        let has_entry = |target: &Target| entries.contains_key(target);
        let count = |(target, entry): (&Target, &Entry)| {
            let workload = workloads.remove(target)?;
            let view = inventory.view(&entry.spread.id.name, &entry.layout, workload, has_entry);
            let figures = entry.figures(&view, self.prices, |name| self.nodes.get(name));
            Some(Counted { namespace: namespace.clone(), target: target.clone(), figures })
        };
        Ok(entries.iter().filter_map(count).collect())
    }

    /// Rules on a namespace's workloads as the controller would.
    async fn entries(
        &self,
        namespace: &str,
        spreads: &[Arc<Spread>],
        candidates: Vec<Candidate>,
    ) -> anyhow::Result<BTreeMap<Target, Entry>> {
        // A namespace that is being deleted has no labels here, and no policy rules on it.
        let labels = self.labels.get(namespace);
        let fleet = labels.map(|labels| self.fleet.within(labels)).unwrap_or_default();
        let mut surroundings = SiteData::in_files(self.files, namespace, &fleet);
        let labels = labels.cloned().unwrap_or_default();
        surroundings.add_namespace(namespace, labels, spreads, self.coverage.as_ref());
        if fleet.is_empty() {
            return Ok(Entry::all(namespace, &Default::default(), &surroundings.spreads));
        }
        surroundings.add_workloads(self.client, namespace, &fleet, candidates).await?;
        let nodes = &Vec::from_iter(self.nodes.all());
        let plan = surroundings.site(nodes).plan(&fleet, &surroundings.workloads);
        Ok(Entry::all(namespace, &plan, &surroundings.spreads))
    }
}
