//! Why a workload has the spread that it has, or none, and where its pods are.

use std::{fmt, sync::Arc};

use anyhow::Context;
use serde::Serialize;
use serde_json::Value;
use spread_core::{
    fleet::{Fleet, Ruling},
    objects::{Node, Target},
    spread::Spread,
};
use spread_shared::cluster::{Client, Query};

use crate::{
    cluster,
    fleet::{self, SiteData},
    output,
    status::SpreadReport,
};

#[derive(Serialize)]
pub struct Report {
    workload: String,
    spread: Option<String>,
    policy: Option<String>,
    why: String,
    /// What each SpreadPolicy that selects the workload decides about it.
    notes: Vec<String>,
    status: Option<SpreadReport>,
}

pub async fn explain(client: &Client, namespace: &str, target: &Target) -> anyhow::Result<Report> {
    let found: Option<Value> = client.target(namespace, target).await?;
    found.with_context(|| format!("there is no {target} in namespace {namespace}"))?;
    let spreads: Vec<_> =
        cluster::spreads(client, namespace).await?.into_iter().map(Arc::new).collect();
    let its =
        spreads.iter().filter(|one| one.in_force().is_some_and(|layout| layout.target == *target));
    let spread = its.min_by_key(|one| one.origin().is_some()).cloned();
    let policy =
        spread.as_deref().and_then(Spread::origin).map(|origin| origin.grant.policy.clone());
    let notes = rulings(client, namespace, target, spreads).await;
    let why = match (&spread, &policy, &notes) {
        (Some(_), Some(policy), _) => format!("SpreadPolicy {policy} keeps that spread"),
        (Some(_), None, _) => "that spread is its own".into(),
        (None, _, Ok(notes)) if notes.is_empty() => {
            "no WorkloadSpread targets it, and no SpreadPolicy selects it".into()
        }
        (None, ..) => "no WorkloadSpread targets it".into(),
    };
    let mut status = None;
    if let Some(spread) = &spread {
        status =
            Some(SpreadReport::read(client, spread, None, &cluster::nodes(client).await).await);
    }
    let notes = notes.unwrap_or_else(|error| vec![format!("{error:#}")]);
    Ok(Report {
        workload: target.to_string(),
        spread: spread.map(|one| one.id.name.clone()),
        policy,
        why,
        notes,
        status,
    })
}

async fn rulings(
    client: &Client,
    namespace: &str,
    target: &Target,
    spreads: Vec<Arc<Spread>>,
) -> anyhow::Result<Vec<String>> {
    let fleet = Fleet::new(&fleet::policies(client).await?);
    if !fleet.kinds().contains(&target.kind) {
        return Ok(Vec::new());
    }
    let mut surroundings = SiteData::default();
    let labels = fleet::namespace(client, namespace).await?.unwrap_or_default().labels;
    surroundings.unseen = fleet::coverage(client)
        .await
        .and_then(|known| known.exclusion(namespace, &labels, true).map(|why| why.convert()));
    (surroundings.labels, surroundings.spreads) = (labels, spreads);
    surroundings.complete(client, namespace, &fleet).await?;
    surroundings.workloads.retain(|workload| workload.target == *target);
    let nodes: Vec<Node> = client.list(&Query::nodes()).await.context("cannot list nodes")?;
    let nodes = &Vec::from_iter(&nodes);
    let note = |Ruling { policy, outcome, .. }: &Ruling<'_>| match fleet::obstacle(outcome) {
        Some((reason, why)) => format!("SpreadPolicy {} skips it ({reason}): {why}", policy.name),
        None if policy.is_enforced() => format!("SpreadPolicy {} covers it", policy.name),
        None => format!("SpreadPolicy {} would cover it, and is only audited", policy.name),
    };
    Ok(surroundings
        .site(nodes)
        .plan(&fleet, &surroundings.workloads)
        .rulings
        .iter()
        .map(note)
        .collect())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = [
            ("Workload:", &*self.workload),
            ("Spread:", self.spread.as_deref().unwrap_or("<none>")),
            ("Why:", &self.why),
        ];
        let rows = fields.into_iter().chain(self.notes.iter().map(|note| ("Note:", &**note)));
        output::table(
            f,
            "",
            &Vec::from_iter(rows.map(|(name, value)| vec![name.into(), value.into()])),
        )?;
        self.status.iter().try_for_each(|status| write!(f, "\n{status}"))
    }
}
