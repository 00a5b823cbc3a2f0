//! Removing the fields that the API server derived from settings that a subset is about to change.
//!
//! The API server applies its defaults and its built-in admission plugins before it calls us, and
//! again after we have changed the pod. Both times it only fills in missing fields. If we remove
//! the derived fields, the pod therefore ends up as if its template had contained the subset's
//! settings.

use k8s_openapi::api::core::v1::{Taint, Toleration};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::Subset,
    json::{self, container, containers, containers_mut, entries, items, name},
    objects::tolerates,
};

const LIMIT_RANGER: &str = "kubernetes.io/limit-ranger";
const TOKEN_VOLUME: &str = "kube-api-access-";
const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The API server gives every pod a toleration of these taints, unless the pod already tolerates
/// them.
const NODE_FAILURES: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];

/// Removes the derived fields. If the owner's `template` is not known, only the fields that a
/// template is unlikely to contain are removed.
pub fn undo(pod: &mut Value, template: Option<&Value>, subset: &Subset) {
    let patch = subset.patch.as_ref().unwrap_or(&Value::Null);
    let sets = |field: &str| patch["spec"].get(field).is_some();
    let changes = |field: &str| sets(field) && patch["spec"][field] != pod["spec"][field];
    let (changes_runtime, changes_network) = (changes("runtimeClassName"), changes("hostNetwork"));
    let mut mounts = containers(patch).flat_map(|container| items(&container["volumeMounts"]));
    let changes_token = ["serviceAccountName", "serviceAccount", "automountServiceAccountToken"]
        .into_iter()
        .any(changes)
        || mounts.any(|mount| mount["mountPath"] == TOKEN_PATH);
    let changes_resources = sets("resources")
        || containers(patch).any(|container| container.get("resources").is_some());

    if changes_token {
        token(pod, template);
    }
    if let Some(template) = template {
        if changes_resources {
            resources(pod, template);
        }
        if changes_network {
            host_ports(pod, template);
        }
    }
    let Some(spec) = pod.get_mut("spec") else { return };
    let written = template.map(|template| &template["spec"]);
    if let Some(written) = written
        && (changes_token || sets("imagePullSecrets"))
    {
        // The API server adds a ServiceAccount's imagePullSecrets only to a pod that has none.
        if items(&written["imagePullSecrets"]).next().is_none() {
            json::remove(spec, "imagePullSecrets");
        }
    }
    if changes_runtime {
        runtime_class(spec, written);
    }
    default_tolerations(spec, written, subset.tolerations());
}

/// A request defaults to its limit, and a LimitRange fills in both.
fn resources(pod: &mut Value, template: &Value) {
    let annotations = pod.pointer_mut("/metadata/annotations");
    let has_range = annotations.and_then(|all| json::remove(all, LIMIT_RANGER)).is_some();
    for ours in containers_mut(pod) {
        if let Some(written) = container(template, name(ours))
            && let Some(amounts) = ours.get_mut("resources")
        {
            let limits = amounts["limits"].clone();
            retain_written(amounts, "requests", &written["resources"], |resource, request| {
                !has_range && limits[resource] != *request
            });
            retain_written(amounts, "limits", &written["resources"], |_, _| !has_range);
        }
    }
    // Pod-level requests default to the pod-level limits, or to the sum over the containers.
    if let Some(amounts) = pod.pointer_mut("/spec/resources") {
        retain_written(amounts, "requests", &template["spec"]["resources"], |_, _| false);
    }
}

fn token(pod: &mut Value, template: Option<&Value>) {
    let written = template.map_or(&Value::Null, |template| &template["spec"]);
    let is_written = |item: &Value| items(&written["volumes"]).any(|one| name(one) == name(item));
    let is_derived = |item: &Value| name(item).starts_with(TOKEN_VOLUME) && !is_written(item);
    for container in containers_mut(pod) {
        json::retain(container, "volumeMounts", |mount| !is_derived(mount));
    }
    let Some(spec) = pod.get_mut("spec") else { return };
    json::retain(spec, "volumes", |volume| !is_derived(volume));
    for field in ["serviceAccountName", "serviceAccount"] {
        if spec[field] == "default" && written[field].is_null() {
            json::remove(spec, field);
        }
    }
}

/// With `hostNetwork`, the API server gives each container port a `hostPort`.
fn host_ports(pod: &mut Value, template: &Value) {
    if pod["spec"]["hostNetwork"] != true {
        return;
    }
    for ours in containers_mut(pod) {
        let written = container(template, name(ours)).and_then(|written| written.get("ports"));
        if let Some((ports, written)) = ours.get_mut("ports").zip(written) {
            ports.clone_from(written);
        }
    }
}

/// A RuntimeClass brings its overhead, a node selector and tolerations.
fn runtime_class(spec: &mut Value, written: Option<&Value>) {
    if written.is_none_or(|written| written["overhead"].is_null()) {
        json::remove(spec, "overhead");
    }
    if let Some(written) = written
        && spec["runtimeClassName"].is_string()
    {
        retain_written(spec, "nodeSelector", written, |_, _| false);
        json::retain(spec, "tolerations", |ours| items(&written["tolerations"]).any(|t| t == ours));
    }
}

/// Removes a default toleration that one of the subset's tolerations overrides. If a pod has
/// several tolerations of a taint, the first counts, and the default would come first.
fn default_tolerations(spec: &mut Value, written: Option<&Value>, added: &[Toleration]) {
    let is_overridden = |key: &str| {
        let taint = Taint { key: key.into(), effect: "NoExecute".into(), ..Taint::default() };
        NODE_FAILURES.contains(&key) && added.iter().any(|added| tolerates(added, &taint))
    };
    json::retain(spec, "tolerations", |ours| {
        let is_written = written.is_some_and(|spec| items(&spec["tolerations"]).any(|t| t == ours));
        let is_default = |Toleration { key, toleration_seconds, .. }| {
            toleration_seconds.is_some() && key.as_deref().is_some_and(is_overridden)
        };
        added.is_empty() || is_written || !Toleration::deserialize(ours).is_ok_and(is_default)
    });
}

/// Keeps those entries of the map in `field` that the template also has, and those for which
/// `is_anothers` says that another webhook added them.
fn retain_written(
    object: &mut Value,
    field: &str,
    written: &Value,
    is_anothers: impl Fn(&str, &Value) -> bool,
) {
    let is_kept = |(key, value): &(&String, &Value)| {
        written[field].get(*key).is_some() || is_anothers(key, value)
    };
    let kept: serde_json::Map<_, _> =
        entries(&object[field]).filter(is_kept).map(|(k, v)| (k.clone(), v.clone())).collect();
    if json::remove(object, field).is_some() && !kept.is_empty() {
        object[field] = kept.into();
    }
}
