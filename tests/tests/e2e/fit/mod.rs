//! No pod is sent where it cannot run, and nothing looks healthy while one cannot.

mod agreement;
mod conditions;
mod derived;
mod patches;
mod renewal;
mod volumes;
mod warnings;

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{spread, with, workload},
};

/// A workload whose pods have these further fields in their spec.
fn workload_with(kind: &str, size: u64, spec: Value) -> Value {
    with(workload(kind, size), json!({"spec": {"template": {"spec": spec}}}))
}

/// A spread whose second subset has these further fields.
fn spread_with(kind: &str, limits: &str, fields: Value) -> Value {
    let mut spread = spread(kind, limits);
    for (name, field) in fields.as_object().unwrap() {
        spread["spec"]["subsets"][1][name] = field.clone();
    }
    spread
}

/// The spec of a pod, or of a patch, with these fields in its container.
fn main_with(fields: Value) -> Value {
    let mut container = json!({"name": "main", "image": "app:1"});
    container.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    json!({"containers": [container]})
}

#[track_caller]
fn expect_unschedulable(ns: &Namespace<'_>, count: usize) {
    eventually_eq("the unschedulable pods", count, || {
        ns.pods().iter().filter(|pod| pod.is_unschedulable()).count()
    });
}

#[track_caller]
fn assert_says(printed: &str, expected: &str) {
    assert!(printed.contains(expected), "{printed:?} lacks {expected:?}");
}

/// A claim, and a real volume for it that only nodes with this label can reach.
fn add_disk(ns: &Namespace<'_>, claim: &str, term: Value) {
    ns.create(&json!({"kind": "PersistentVolumeClaim", "metadata": {"name": claim}, "spec": claim_spec()}));
    add_volume(ns, claim, term);
}

fn add_volume(ns: &Namespace<'_>, claim: &str, term: Value) {
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "claimRef": {"namespace": ns.name, "name": claim, "uid": ns.get("PersistentVolumeClaim", claim)["metadata"]["uid"]},
        "local": {"path": "/disk"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    });
    let volume = json!({"metadata": {"name": format!("{}-{claim}", ns.name)}, "spec": spec});
    ns.api.create("/api/v1/persistentvolumes", &volume).unwrap();
}

#[track_caller]
fn await_bound(ns: &Namespace<'_>) {
    eventually_eq("every claim is bound", true, || {
        ns.list("PersistentVolumeClaim").iter().all(|claim| claim["status"]["phase"] == "Bound")
    });
}

fn claim_spec() -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}})
}
