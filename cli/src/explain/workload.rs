//! Why a workload has the spread that it has, or none, and where its pods are.

use std::{fmt, sync::Arc};

use anyhow::Context;
use serde::Serialize;
use serde_json::Value;
use spread_core::{
    condition::Reason,
    fleet::{Fleet, Outcome, Ruling},
    objects::{Labels, Node, Target},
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
    /// The workload's annotations that set limits of its generated spread.
    overrides: Labels,
    status: Option<SpreadReport>,
}

/// What the SpreadPolicies make of the workload.
#[derive(Default)]
struct Rulings {
    notes: Vec<String>,
    overrides: Labels,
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
    let rulings = rulings(client, namespace, target, spreads).await;
    let why = match (&spread, &policy, &rulings) {
        (Some(_), Some(policy), _) => format!("SpreadPolicy {policy} keeps that spread"),
        (Some(_), None, _) => "that spread is its own".into(),
        (None, _, Ok(rulings)) if rulings.notes.is_empty() => {
            "no WorkloadSpread targets it, and no SpreadPolicy selects it".into()
        }
        (None, ..) => "no WorkloadSpread targets it".into(),
    };
    let mut status = None;
    if let Some(spread) = &spread {
        status =
            Some(SpreadReport::read(client, spread, None, &cluster::nodes(client).await).await);
    }
    let Rulings { notes, overrides } = rulings.unwrap_or_else(|error| Rulings {
        notes: vec![format!("{error:#}")],
        ..Rulings::default()
    });
    Ok(Report {
        workload: target.to_string(),
        spread: spread.map(|one| one.id.name.clone()),
        policy,
        why,
        notes,
        overrides,
        status,
    })
}

async fn rulings(
    client: &Client,
    namespace: &str,
    target: &Target,
    spreads: Vec<Arc<Spread>>,
) -> anyhow::Result<Rulings> {
    let fleet = Fleet::new(&fleet::policies(client).await?);
    if !fleet.kinds().contains(&target.kind) {
        return Ok(Rulings::default());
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
    let (site, mut found) = (surroundings.site(nodes), Rulings::default());
    for ruling in site.plan(&fleet, &surroundings.workloads).rulings {
        found.notes.push(decision(&ruling));
        let Ruling { policy, outcome, notices, .. } = ruling;
        let notices = notices.into_iter().map(|notice| ("", notice));
        for (place, notice) in
            notices.chain(site.notice(&policy).map(|one| (" in its namespace", one)))
        {
            found.notes.push(format!("{}{place}: {}", notice.reason.name(), notice.message));
        }
        if policy.is_enforced() && outcome == Outcome::Covered {
            found.overrides = policy.overrides.clone();
        }
    }
    Ok(found)
}

fn decision(Ruling { policy, outcome, .. }: &Ruling<'_>) -> String {
    let name = &policy.name;
    match (fleet::obstacle(outcome), policy.spec.overridable.as_deref().unwrap_or_default()) {
        (Some((reason, why)), _) => format!("SpreadPolicy {name} skips it ({reason}): {why}"),
        _ if !policy.is_enforced() => {
            format!("SpreadPolicy {name} would cover it, and is only audited")
        }
        (None, []) => format!("SpreadPolicy {name} covers it"),
        (None, subsets) => {
            format!(
                "SpreadPolicy {name} covers it, and lets it set the limits of {}",
                subsets.join(", ")
            )
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = [
            ("Workload:", &*self.workload),
            ("Spread:", self.spread.as_deref().unwrap_or("<none>")),
            ("Why:", &self.why),
        ];
        let overrides =
            Vec::from_iter(self.overrides.iter().map(|(key, value)| format!("{key}: {value}")));
        let rows = fields
            .into_iter()
            .chain(overrides.iter().map(|one| ("Override:", &**one)))
            .chain(self.notes.iter().map(|note| ("Note:", &**note)));
        output::table(
            f,
            "",
            &Vec::from_iter(rows.map(|(name, value)| vec![name.into(), value.into()])),
        )?;
        self.status.iter().try_for_each(|status| write!(f, "\n{status}"))
    }
}
