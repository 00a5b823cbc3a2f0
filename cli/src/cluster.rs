//! Reaching the cluster as kubectl would, and reading a spread's target from it.

use std::path::PathBuf;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use spread_core::{
    objects::{Id, Kind, Labels, Node, Pod, Workload},
    placement::survey::{Subject, Survey},
    spread::{Policy, Spread},
};
use spread_shared::cluster::{Client, Cluster, Error};

#[derive(Default, clap::Args)]
pub struct Scope {
    /// The namespace; by default that of the context
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,

    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,

    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
}

impl Scope {
    /// The client, and the namespace to look in. That is empty for all of them.
    pub async fn connect(&self, all_namespaces: bool) -> anyhow::Result<(Client, String)> {
        let options =
            KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => {
                kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?
            }
            (None, Some(_)) => kube::Config::from_kubeconfig(&options).await?,
            (None, None) => kube::Config::infer()
                .await
                .ok()
                .context("no cluster is configured; set KUBECONFIG or --kubeconfig")?,
        };
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok((
            kube::Client::try_from(config)?.into(),
            if all_namespaces { String::new() } else { namespace },
        ))
    }
}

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
pub struct Family<'a> {
    spread: &'a Spread,
    policy: &'a Policy,
    target: Option<Workload>,
    owners: Vec<Workload>,
    pods: Vec<Pod>,
}

impl<'a> Family<'a> {
    pub async fn read(
        client: &Client,
        spread: &'a Spread,
        policy: &'a Policy,
    ) -> anyhow::Result<Self> {
        let read = async {
            let (Id { namespace, name }, kind) = (&spread.id, &policy.target.kind);
            let mut family = Self {
                spread,
                policy,
                target: client.workload(namespace, &policy.target).await?,
                owners: Vec::new(),
                pods: Vec::new(),
            };
            let Some(target) = &family.target else { return Ok::<_, Error>(family) };
            family.pods = client.list(&Client::pod_resource(), namespace, &target.selector).await?;
            family.pods.retain(|pod| policy.covers(pod));
            if let Some(sets) =
                Kind::ReplicaSet.resource().filter(|_| kind.has_replica_sets() || kind.is_custom())
            {
                family.owners = client.list(&sets, namespace, &target.selector).await?;
            }
            // What stands below a custom kind is known by its pods' marks.
            let is_marked = |pod: &Pod| kind.is_custom() && pod.subset_in(name).is_some();
            family.owners.retain(|set| {
                set.owner.as_ref().is_some_and(|owner| owner.target == policy.target)
                    || family.pods.iter().any(|pod| is_marked(pod) && pod.is_owned_by(&set.uid))
            });
            family.owners.extend((!kind.has_replica_sets()).then(|| target.clone()));
            family.pods.retain(|pod| {
                is_marked(pod) || family.owners.iter().any(|owner| pod.is_owned_by(&owner.uid))
            });
            Ok(family)
        };
        read.await.with_context(|| format!("cannot read the pods of {}", policy.target))
    }

    pub fn survey(&self, nodes: &[Node]) -> Survey<'_> {
        let subject = Subject {
            spread: &self.spread.id.name,
            policy: self.policy,
            target: self.target.as_ref(),
            declared: self.spread.declared_size(),
            owners: &self.owners.iter().collect::<Vec<_>>(),
            pods: &self.pods.iter().collect::<Vec<_>>(),
        };
        let nodes: std::collections::HashMap<_, _> =
            nodes.iter().map(|node| (node.id.name.as_str(), node)).collect();
        subject.survey(|name| nodes.get(name).copied())
    }
}
