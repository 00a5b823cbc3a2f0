//! The cluster as it would be once some files are applied, and the chart is installed if it is not yet.

use std::collections::BTreeMap;

use anyhow::Context;
use k8s_openapi::api::core::v1 as core;
use serde_json::json;
use spread_core::{
    fleet::{Fleet, SpreadPolicy, StoredPolicy},
    objects::{Id, Labels, Namespace, Node, Registration},
    outage::Coverage,
};
use spread_shared::{
    cluster::{Client, Query},
    manifests::{Bundle, Manifest},
};

/// The policies now, and after the apply. Prints the warnings that the apply would.
pub async fn fleets(
    client: &Client,
    files: &Bundle,
    nodes: &[Node],
) -> anyhow::Result<(Fleet, Fleet)> {
    let installed = super::policies_if_installed(client).await?;
    if installed.is_none() && files.policies().next().is_some() {
        eprintln!("note: the cluster has no SpreadPolicy CRD; this assumes that the chart adds it");
    }
    let mut all = installed.unwrap_or_default();
    let before = Fleet::new(&all);
    for Manifest { object, source } in files.policies() {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let live = client.get(&Query::all::<SpreadPolicy>("").named(name)).await.ok().flatten();
        let mut object = super::closures::with_closures(object.clone(), live.as_ref());
        let old = all.extract_if(.., |one| object["metadata"]["name"] == one.id.name).next();
        let old = old.and_then(|old| old.policy);
        object["metadata"]["uid"] = json!(old.as_ref().map_or("", |old| &old.uid));
        object["status"] = json!({"skippedForNodes": old.map(|old| old.skipped_for_nodes.clone())});
        let stored = StoredPolicy::from(object);
        for warning in stored.policy.iter().flat_map(|policy| policy.spec.warnings(Some(nodes)).0) {
            eprintln!("warning: {source}: {warning}");
        }
        all.push(stored);
    }
    Ok((before, Fleet::new(&all)))
}

/// The namespace of this name, or every one for an empty name, with the labels that it will have.
/// Those that are being deleted are left out.
pub async fn namespaces(
    client: &Client,
    name: &str,
    files: &Bundle,
) -> anyhow::Result<BTreeMap<String, Labels>> {
    let live: Vec<Namespace> = if name.is_empty() {
        client.list(&Query::all::<core::Namespace>("")).await.context("cannot list namespaces")?
    } else {
        Vec::from_iter(super::namespace(client, name).await?)
    };
    let live = live.into_iter().filter(|one| !one.terminating);
    let mut all: BTreeMap<_, _> = live.map(|one| (one.id.name, one.labels)).collect();
    for (id, _) in files.others.iter().filter(|(_, one)| one.text("/kind") != "ConfigMap") {
        if let Some(labels) = files.namespace_labels(&id.name) {
            all.entry(id.name.clone()).or_default().extend(labels);
        }
    }
    Ok(all)
}

/// The namespaces that admission sees, or will see once the chart is installed with its default
/// values. `None` without the right to read the webhook configurations.
pub async fn coverage(client: &Client) -> Option<Coverage> {
    let mut all = super::registrations(client).await?;
    if all.iter().all(|registration| registration.namespaces.is_none()) {
        eprintln!("note: the webhook is not installed; this assumes the chart's default values");
        let selector = json!({"matchExpressions": [
            {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system"]},
            {"key": "control-plane", "operator": "DoesNotExist"},
        ]});
        all.push(Registration {
            id: Id::new("", "00-workload-spread-webhook"),
            namespaces: serde_json::from_value(selector).ok(),
            ..Registration::default()
        });
    }
    Some(Coverage::new(Some(&Vec::from_iter(&all)), [].iter(), None))
}
