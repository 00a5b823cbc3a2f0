//! `clean`: removes our marks and deletion costs from pods, and our finalizer from objects that are
//! being deleted.
//!
//! Whatever a subset injected into a pod, such as affinity or a patch, is not removed.

use std::{fmt, process::ExitCode};

use anyhow::Context;
use futures::{StreamExt, stream};
use kube::core::ApiResource;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};
use spread_core::{
    api::{Matched, marks},
    grid::StatefulGrid,
    objects::{Id, Labels, Pod, Version},
    placement::cost,
    rebalancer::Rebalancer,
};
use spread_shared::cluster::{Client, Error, Query, Write};

use crate::{
    cluster::{self, Metadata},
    connect::Scope,
    output::Printer,
};

const LABELS: [&str; 3] = [marks::SUBSET, marks::CHECKED, marks::BALANCED];
const ANNOTATIONS: [&str; 14] = [
    marks::BALANCE_REQUIRED,
    marks::REPLACES,
    marks::RANK,
    marks::OWN_COST,
    marks::FOLLOWS,
    marks::DETACHED,
    marks::AWAITED_CONTAINERS,
    marks::MATCHED,
    marks::PLACEMENT,
    marks::RECORD,
    marks::KEPT_OFF,
    marks::SUBSET_HASH,
    marks::MOVING,
    marks::RETIRING,
];

#[derive(clap::Args)]
pub struct Args {
    /// Only the pods that the WorkloadSpread of this name placed
    name: Option<String>,

    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Only pods with these labels
    #[arg(short = 'l', long, value_name = "LABELS", default_value = "", hide_default_value = true)]
    selector: String,

    /// Only print what would be removed. Takes kubectl's =client, =server and =none too
    #[arg(long, value_name = "HOW", num_args = 0..=1, require_equals = true, default_missing_value = "client", value_parser = ["client", "server", "none"])]
    dry_run: Option<String>,

    /// Also the pods of spreads that still exist, which a running controller would adopt again
    #[arg(long)]
    force: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    dry_run: bool,
    pods: Vec<Cleaning>,
    /// Pods that were left alone because their spread still exists.
    kept: usize,
    /// Deleted objects that were still waiting for a drain to be undone.
    #[serde(rename = "released", skip_serializing_if = "Vec::is_empty")]
    disowned: Vec<String>,
}

#[derive(Serialize)]
struct Cleaning {
    namespace: String,
    name: String,
    labels: Vec<&'static str>,
    annotations: Vec<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip)]
    uid: String,
    #[serde(skip)]
    spread: Option<String>,
    /// The patch that puts the pod back into its ReplicaSet, if version 0.1.0 left it detached.
    #[serde(skip)]
    restoration: Option<Value>,
    /// The pod's version, if the pod is a surge's replacement that is still waiting. Such a pod is
    /// deleted instead of cleaned.
    #[serde(
        rename = "deleted",
        skip_serializing_if = "Option::is_none",
        serialize_with = "as_true"
    )]
    extra: Option<Version>,
    /// The deletion cost that the pod's workload gave it. Cleaning restores this cost.
    #[serde(skip)]
    own_cost: Option<i32>,
}

fn as_true<S: serde::Serializer>(_: &Option<Version>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(true)
}

impl Args {
    pub async fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<ExitCode> {
        let (client, namespace) = scope.connect(self.all_namespaces).await?;
        let live = cluster::spreads_if_installed(&client, &namespace).await?.unwrap_or_default();
        let pods = client.list(&Query::pods(&namespace).labelled(&self.selector)).await;
        let pods: Vec<Value> = pods.context("cannot list pods")?;
        let marked = pods.iter().filter_map(Cleaning::of);
        let is_live = |pod: &Cleaning| {
            let id = pod.spread.as_ref().map(|name| Id::new(&pod.namespace, name));
            live.iter().any(|spread| Some(&spread.id) == id.as_ref())
        };
        let chosen = marked.filter(|pod| self.name.is_none() || pod.spread == self.name);
        let (mut pods, mut kept): (Vec<_>, Vec<_>) =
            chosen.partition(|pod| self.force || !is_live(pod));
        let mid_surge = kept.extract_if(.., |pod| pod.restoration.is_some() || pod.extra.is_some());
        pods.extend(mid_surge.map(|pod| Cleaning {
            labels: Vec::new(),
            annotations: vec![if pod.extra.is_some() { marks::REPLACES } else { marks::DETACHED }],
            ..pod
        }));
        let dry_run = self.dry_run.as_ref().is_some_and(|how| how != "none");
        if let Some(name) = &self.name {
            anyhow::ensure!(pods.len() + kept.len() > 0, "no pod is marked as placed by {name:?}");
        }
        if !dry_run {
            stream::iter(&mut pods)
                .for_each_concurrent(cluster::CONCURRENT_REQUESTS, |pod| pod.apply(&client))
                .await;
        }
        let has_failed = pods.iter().any(|pod| pod.error.is_some());
        let disowned = match (&self.name, &*self.selector) {
            (None, "") => remove_finalizers(&client, &namespace, dry_run)
                .await
                .context("cannot remove finalizers")?,
            _ => Vec::new(),
        };
        printer.print(&Report { dry_run, pods, kept: kept.len(), disowned })?;
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

/// Removes our finalizer from the objects that are being deleted, and returns their names. Once a
/// kind is disabled, no controller is left to do that.
async fn remove_finalizers(
    client: &Client,
    namespace: &str,
    dry_run: bool,
) -> Result<Vec<String>, Error> {
    let mut disowned = Vec::new();
    for resource in [ApiResource::erase::<Rebalancer>(&()), ApiResource::erase::<StatefulGrid>(&())]
    {
        let objects: Vec<Value> = match client.list(&Query::new(resource.clone(), namespace)).await
        {
            Err(Error::NotFound | Error::Refused(_)) => continue,
            listed => listed?,
        };
        for metadata in objects.iter().map(|object| &object["metadata"]) {
            let finalizers = metadata["finalizers"].as_array().into_iter().flatten();
            let (ours, others): (Vec<_>, Vec<_>) =
                finalizers.partition(|name| *name == marks::DRAIN_FINALIZER);
            if ours.is_empty() || metadata["deletionTimestamp"].is_null() {
                continue;
            }
            let text = |field: &str| metadata[field].as_str().unwrap_or_default();
            let id = Id::new(text("namespace"), text("name"));
            let patch = json!({"metadata": {"resourceVersion": text("resourceVersion"), "finalizers": others}});
            if !dry_run {
                Error::optional(
                    client
                        .write::<IgnoredAny>(&Query::at(resource.clone(), &id), Write::Patch(patch))
                        .await,
                )?;
            }
            disowned.push(format!("{} {id}", resource.kind));
        }
    }
    Ok(disowned)
}

impl Cleaning {
    fn of(manifest: &Value) -> Option<Self> {
        let Metadata { namespace, name, uid, labels, annotations } =
            Metadata::deserialize(&manifest["metadata"]).ok()?;
        let pod = Pod::deserialize(manifest).unwrap_or_default();
        let restoration = pod.detached.as_ref().map(|mark| mark.reattach(&pod));
        let spread =
            annotations.get(marks::MATCHED).and_then(|text| Some(Matched::parse(text)?.name));
        let ours = |keys: &[&'static str], map: &Labels| {
            keys.iter().copied().filter(|key| map.contains_key(*key)).collect()
        };
        let (labels, found) = (ours(&LABELS, &labels), ours(&ANNOTATIONS, &annotations));
        let mut cleaning = Self {
            namespace,
            name,
            labels,
            annotations: found,
            error: None,
            uid,
            spread,
            restoration,
            extra: pod.replaces().map(|_| pod.version),
            own_cost: cost::own(|key| annotations.get(key).map(String::as_str)),
        };
        // If the pod has none of our annotations, we did not set its deletion cost, so the cost
        // stays.
        if !cleaning.annotations.is_empty() && annotations.contains_key(marks::DELETION_COST) {
            cleaning.annotations.push(marks::DELETION_COST);
        }
        (!cleaning.labels.is_empty() || !cleaning.annotations.is_empty()).then_some(cleaning)
    }

    async fn apply(&mut self, client: &Client) {
        let nulls = |keys: &[&str]| keys.iter().map(|key| (*key, Value::Null)).collect::<Value>();
        let mut annotations = nulls(&self.annotations);
        if let Some(cost) = annotations.get_mut(marks::DELETION_COST) {
            *cost = json!(self.own_cost.map(|cost| cost.to_string()));
        }
        let patch = json!({"metadata": {"uid": self.uid, "labels": nulls(&self.labels), "annotations": annotations}});
        let id = Id::new(&self.namespace, &self.name);
        let patched = async {
            if let Some(version) = self.extra {
                let unchanged = Write::DeleteUnchanged { uid: self.uid.clone(), version };
                return client.write::<IgnoredAny>(&Query::pod(&id), unchanged).await.map(drop);
            }
            for patch in self.restoration.iter().chain([&patch]) {
                client.write::<IgnoredAny>(&Query::pod(&id), Write::Patch(patch.clone())).await?;
            }
            Ok(())
        };
        let patched = patched.await;
        self.error = Error::optional(patched).err().map(|error| error.to_string());
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dry_run = if self.dry_run { " (dry run)" } else { "" };
        for Cleaning { namespace, name, error, extra, .. } in &self.pods {
            match error {
                None if extra.is_some() => {
                    writeln!(f, "{namespace}/{name} deleted, as the extra pod of a surge{dry_run}")?
                }
                None => writeln!(f, "{namespace}/{name} cleaned{dry_run}")?,
                Some(error) => writeln!(f, "{namespace}/{name} not cleaned: {error}")?,
            }
        }
        for object in &self.disowned {
            writeln!(f, "{object} released; its drain is not undone{dry_run}")?;
        }
        match self.kept {
            0 if self.pods.is_empty() => writeln!(f, "No pod has our marks."),
            0 => Ok(()),
            kept => writeln!(
                f,
                "{kept} pod(s) kept, since their WorkloadSpread exists; delete it first, or add --force."
            ),
        }
    }
}
