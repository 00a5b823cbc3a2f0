//! Why a pod is where it is, and what was injected.

use std::fmt;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::{
    api::{Subset, marks},
    objects::{Kind, Pod},
    spread::{Layout, Spread},
};
use spread_shared::cluster::{Client, Query};

use crate::{cluster, output};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pod: String,
    node: Option<String>,
    spread: Option<String>,
    subset: Option<String>,
    why: String,
    deletion_cost: Option<i32>,
    /// How many pods of its revision go before it on a scale-in.
    pods_before: Option<usize>,
    /// What has changed or gone wrong since it was placed.
    notes: Vec<String>,
    /// What its subset adds to a pod.
    injected: Option<Value>,
}

pub async fn explain(client: &Client, namespace: &str, name: &str) -> anyhow::Result<Report> {
    let manifest: Option<Value> = client.get(&Query::pods(namespace).named(name)).await?;
    let manifest =
        manifest.with_context(|| format!("no pod is named {name:?} in namespace {namespace}"))?;
    let pod = Pod::deserialize(&manifest)?;
    let placement = manifest["metadata"]["annotations"][marks::PLACEMENT].as_str();
    let spreads = cluster::spreads(client, namespace).await?;
    let mut report = Report {
        pod: pod.id.name.clone(),
        node: pod.node.clone(),
        spread: pod.matched.as_ref().map(|matched| matched.name.clone()),
        subset: pod.matched.as_ref().map(|matched| matched.subset.clone()),
        deletion_cost: pod.cost,
        notes: pod.unschedulable.iter().map(|why| format!("it finds no node: {why}")).collect(),
        ..Report::default()
    };
    let awaited = manifest["metadata"]["annotations"][marks::AWAITED_CONTAINERS].as_str();
    report.notes.extend(
        awaited.map(|names| {
            format!("its subset patches containers that no webhook injected: {names}")
        }),
    );
    let found = spread_of(client, &pod, &spreads).await?;
    report.why =
        placement.map_or_else(|| unmarked(&pod, found.map(|(_, layout)| &**layout)), String::from);
    match found {
        Some((spread, layout)) => {
            let is_adopted = placement.is_some_and(|why| why.starts_with(marks::ADOPTED));
            report.relate(client, &pod, spread, layout, is_adopted).await?;
        }
        None if let Some(name) = &report.spread => {
            report.notes.push(format!("WorkloadSpread {name} is gone or invalid"));
        }
        None => {}
    }
    Ok(report)
}

/// The spread that the pod is marked with. For an unmarked pod, the spread that targets the pod's
/// owner, or that owner's owner.
async fn spread_of<'a>(
    client: &Client,
    pod: &Pod,
    spreads: &'a [Spread],
) -> anyhow::Result<Option<(&'a Spread, &'a std::sync::Arc<Layout>)>> {
    let in_force = || spreads.iter().filter_map(|spread| Some((spread, spread.in_force()?)));
    let marked = in_force().find(|(spread, _)| pod.subset_in(&spread.id.name).is_some());
    let (None, Some(owner)) = (marked, &pod.owner) else { return Ok(marked) };
    let parent = match owner.target.kind {
        Kind::ReplicaSet | Kind::Job => {
            client.workload(&pod.id.namespace, &owner.target).await?.and_then(|set| set.owner)
        }
        _ => None,
    };
    let mut owners = [&**owner].into_iter().chain(&parent);
    Ok(owners.find_map(|owner| in_force().find(|(_, layout)| layout.target == owner.target)))
}

/// Why a pod has no placement annotation.
fn unmarked(pod: &Pod, layout: Option<&Layout>) -> String {
    match layout {
        _ if pod.matched.is_some() => "Kruise placed it, and left no reason",
        _ if !pod.owned => "it has no owner, and only the pods of a workload are spread",
        _ if pod.driver.is_some() => "its controller is another pod, so it is left alone",
        Some(_) if pod.owner_kind().is_some_and(|kind| !kind.makes_pods()) => {
            "its controller makes no pods itself, so this is another program's, and is left alone"
        }
        None => "no WorkloadSpread targets its workload",
        Some(layout) if !layout.selects(&pod.labels) => "the spread's targetFilter does not select it",
        Some(_) => "admission did not place it: it is older than the spread, or the webhook was down or skips this namespace",
    }
    .into()
}

impl Report {
    async fn relate(
        &mut self,
        client: &Client,
        pod: &Pod,
        spread: &Spread,
        layout: &Layout,
        is_adopted: bool,
    ) -> anyhow::Result<()> {
        self.spread = Some(spread.id.name.clone());
        match layout.subset_of(&spread.id.name, pod) {
            Some(subset) => {
                self.injected =
                    Some(injection(&layout.subsets[subset], is_adopted, spread.patches_adopted));
                if let Some(why) = pod.uninterruptible
                    && layout.subsets[subset].is_interruptible()
                {
                    self.notes.push(format!(
                        "its subset is interruptible, but it must not be interrupted, since {why}"
                    ));
                }
                if pod.subset_hash.is_some() && pod.subset_hash != layout.hash(subset) {
                    self.notes.push("its subset was edited since, so it got an earlier version of what is shown".into());
                }
            }
            None if self.subset.is_some() => {
                self.notes.push("its subset has left the spread, so it is in none".into())
            }
            None => {}
        }
        let view = cluster::view(client, spread, layout).await?;
        let survey = cluster::survey(&view, spread, layout, &cluster::nodes(client).await);
        if survey.misplaced().any(|other| other.uid == pod.uid) {
            self.notes.push("its node does not meet the subset's required term".into());
        }
        let mut orders =
            survey.revisions.iter().map(|revision| revision.scale_in_order(&layout.target.kind));
        self.pods_before =
            orders.find_map(|order| order.iter().position(|other| other.uid == pod.uid));
        Ok(())
    }
}

/// An adopted pod was already running, so only its metadata could be changed.
fn injection(subset: &Subset, is_adopted: bool, patches_adopted: bool) -> Value {
    let mut parts = if is_adopted {
        let patch = if patches_adopted { subset.patch.as_ref() } else { None };
        let metadata = patch.and_then(|patch| patch.get("metadata"));
        json!({"patch": metadata.map(|metadata| json!({"metadata": metadata}))})
    } else {
        json!({
            "requiredNodeSelectorTerm": subset.required(),
            "preferredNodeSelectorTerms": subset.preferred(),
            "tolerations": subset.tolerations(),
            "patch": subset.patch,
        })
    };
    if let Some(parts) = parts.as_object_mut() {
        parts.retain(|_, part| !part.is_null() && *part != json!([]));
    }
    parts
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_none = |name: &Option<String>| Some(name.as_deref().unwrap_or("<none>").to_owned());
        let order = self.pods_before.map(|before| match before {
            0 => "it goes first".into(),
            before => format!("{before} pod(s) go before it"),
        });
        let fields = [
            ("Pod", Some(self.pod.clone())),
            ("Node", or_none(&self.node)),
            ("Spread", or_none(&self.spread)),
            ("Subset", or_none(&self.subset)),
            ("Why", Some(self.why.clone())),
            ("Deletion cost", self.deletion_cost.map(|cost| cost.to_string())),
            ("On scale-in", order),
        ];
        let notes = self.notes.iter().map(|note| ("Note", Some(note.clone())));
        let rows = fields.into_iter().chain(notes);
        let rows = rows.filter_map(|(name, value)| Some(vec![format!("{name}:"), value?]));
        output::table(f, "", &rows.collect::<Vec<_>>())?;
        match self.injected.as_ref().filter(|injected| **injected != json!({})) {
            Some(injected) => {
                writeln!(f, "Injected:").and_then(|()| output::yaml(f, "  ", injected))
            }
            None => Ok(()),
        }
    }
}
