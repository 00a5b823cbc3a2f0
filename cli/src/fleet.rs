//! Reading the inputs of a SpreadPolicy's decisions, from the cluster or from files.

pub mod closures;
pub mod proposal;

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Context;
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    core::v1::{self as core, LimitRange},
};
use serde_json::Value;
use spread_core::{
    condition::{Reason, Verdict},
    fleet::{
        Candidate, Fleet, Outcome, Prerequisite, Site, SkipReason, SpreadPolicy, StoredPolicy,
    },
    json::object_at,
    objects::{Kind, Labels, Namespace, Node, Registration, RuntimeClass, Target},
    outage::Coverage,
    spread::Spread,
};
use spread_shared::{
    cluster::{Client, Error, Query},
    manifests::Bundle,
};

/// Owns the data that a [`Site`] borrows, except for the nodes.
#[derive(Default)]
pub struct SiteData {
    pub labels: Labels,
    pub unseen: Option<Verdict<SkipReason>>,
    pub spreads: Vec<Arc<Spread>>,
    pub workloads: Vec<Candidate>,
    runtime_classes: Vec<RuntimeClass>,
    limit_ranges: Vec<Value>,
    missing: Vec<Prerequisite>,
}

pub async fn policies(client: &Client) -> anyhow::Result<Vec<StoredPolicy>> {
    policies_if_installed(client)
        .await?
        .context("the cluster has no SpreadPolicy CRD; set the chart's spreadPolicy.enabled")
}

async fn policies_if_installed(client: &Client) -> anyhow::Result<Option<Vec<StoredPolicy>>> {
    Error::optional(client.list(&Query::all::<SpreadPolicy>("")).await)
        .context("cannot list SpreadPolicies")
}

/// `None` without the right to read the webhook configurations.
pub async fn coverage(client: &Client) -> Option<Coverage> {
    let all = registrations(client).await?;
    Some(Coverage::new(Some(&Vec::from_iter(&all)), [].iter(), None))
}

async fn registrations(client: &Client) -> Option<Vec<Registration>> {
    client.list(&Query::all::<MutatingWebhookConfiguration>("")).await.ok()
}

/// The workloads of a kind, in every namespace if `namespace` is empty. A kind whose CRD is not
/// installed has none.
pub async fn manifests(
    client: &Client,
    kind: &Kind,
    namespace: &str,
) -> anyhow::Result<Vec<Value>> {
    let context = || format!("cannot list the workloads of kind {kind}");
    match client.served(kind).await.with_context(context)? {
        Some(served) => {
            client.list(&Query::new(served.resource, namespace)).await.with_context(context)
        }
        None => Ok(Vec::new()),
    }
}

pub async fn namespace(client: &Client, name: &str) -> anyhow::Result<Option<Namespace>> {
    let query = Query::all::<core::Namespace>("");
    client.get(&query.named(name)).await.with_context(|| format!("cannot read namespace {name}"))
}

impl SiteData {
    /// Describes a namespace as if the cluster contained only these files.
    pub fn in_files(files: &Bundle, namespace: &str, fleet: &Fleet) -> Self {
        let kinds = fleet.kinds();
        let workloads = files
            .workloads
            .iter()
            .filter(|((kind, id), _)| id.namespace == namespace && kinds.contains(kind));
        let spreads = files.spreads.iter().filter(|(id, _)| id.namespace == namespace);
        Self {
            labels: files.namespace_labels(namespace).unwrap_or_default(),
            unseen: None,
            spreads: spreads.filter_map(|(_, manifest)| manifest.typed().ok()).collect(),
            workloads: workloads
                .filter_map(|((kind, _), one)| {
                    let mut manifest = one.object.clone();
                    object_at(&mut manifest, &["metadata"])
                        .insert("namespace".into(), namespace.into());
                    let mut workload = Candidate::new(kind, manifest)?;
                    if let Some((resource, name)) = workload.template_source()
                        && let Some(kind) = Kind::in_group(&resource.group, &resource.kind)
                        && let Some(source) = files.workload(namespace, &Target { kind, name })
                    {
                        workload.take_template(&source.object);
                    }
                    Some(workload)
                })
                .collect(),
            runtime_classes: files.runtime_classes.clone(),
            limit_ranges: files.limit_ranges(namespace),
            missing: Vec::new(),
        }
    }

    /// Adds the labels that the namespace will have, and those of its `stored` spreads that the files
    /// do not replace.
    pub fn add_namespace(
        &mut self,
        name: &str,
        labels: Labels,
        stored: &[Arc<Spread>],
        coverage: Option<&Coverage>,
    ) {
        let is_in_use = stored.iter().any(|spread| spread.origin().is_some());
        let exclusion = coverage.and_then(|known| known.exclusion(name, &labels, is_in_use));
        (self.labels, self.unseen) = (labels, exclusion.map(|why| why.convert()));
        let given = BTreeSet::from_iter(self.spreads.iter().map(|one| one.id.name.clone()));
        self.spreads.extend(stored.iter().filter(|old| !given.contains(&old.id.name)).cloned());
    }

    /// Lists the namespace's workloads, and [adds](Self::add_workloads) them.
    pub async fn complete(
        &mut self,
        client: &Client,
        namespace: &str,
        fleet: &Fleet,
    ) -> anyhow::Result<()> {
        let (fleet, mut listed) = (fleet.within(&self.labels), Vec::new());
        for kind in fleet.kinds() {
            let manifests = manifests(client, &kind, namespace).await?;
            listed.extend(manifests.into_iter().filter_map(|one| Candidate::new(&kind, one)));
        }
        self.add_workloads(client, namespace, &fleet, listed).await
    }

    /// Adds the cluster's workloads, and reads what the rulings on them need. If a workload is both in
    /// the files and in the cluster, the version from the files is kept.
    ///
    /// `fleet` has only the policies that select this namespace.
    pub async fn add_workloads(
        &mut self,
        client: &Client,
        namespace: &str,
        fleet: &Fleet,
        listed: Vec<Candidate>,
    ) -> anyhow::Result<()> {
        let given = BTreeSet::from_iter(self.workloads.iter().map(|one| one.target.clone()));
        self.workloads.extend(listed.into_iter().filter(|one| !given.contains(&one.target)));
        let resolved = client.resolve_templates(namespace, &mut self.workloads).await;
        resolved.context("cannot read what the workloadRef of a Rollout names")?;
        self.workloads.sort_by(|a, b| a.target.cmp(&b.target));
        let classes = client.runtime_classes(&fleet.runtime_classes(&self.workloads)).await;
        self.runtime_classes.extend(classes.context("cannot read RuntimeClasses")?);
        if fleet.has_patches() {
            let ranges = client.list::<Value>(&Query::all::<LimitRange>(namespace)).await;
            self.limit_ranges.extend(ranges.context("cannot list LimitRanges")?);
            let missing = client.missing(fleet, namespace).await;
            self.missing = missing.context("cannot look for what the patches name")?;
        }
        Ok(())
    }

    pub fn site<'a>(&'a self, nodes: &'a [&'a Node]) -> Site<'a> {
        let Self { labels, unseen, spreads, runtime_classes, limit_ranges, missing, .. } = self;
        Site {
            labels,
            unseen: unseen.as_ref(),
            spreads,
            nodes,
            runtime_classes,
            limit_ranges,
            missing,
        }
    }
}

/// Why a workload does not get a policy's spread, as a reason and in words.
pub fn obstacle(outcome: &Outcome) -> Option<(&'static str, String)> {
    Some(match outcome {
        Outcome::Covered => return None,
        Outcome::OptedOut => {
            ("OptedOut", "It or its namespace has the label workloadspread.io/policy: none".into())
        }
        Outcome::OwnSpread(name) => ("OwnSpread", format!("It has its own WorkloadSpread, {name}")),
        Outcome::Outranked(name) => ("Outranked", format!("SpreadPolicy {name} wins it")),
        Outcome::Skipped(why, _) => (why.reason.name(), why.message.clone()),
    })
}
