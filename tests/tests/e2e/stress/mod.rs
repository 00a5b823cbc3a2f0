//! The guarantees beside slow neighbours, a poor network, odd objects and an API server in trouble.

mod api_server;
mod network;
mod objects;
mod records;

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox,
    manifests::{with, workload},
    sandbox::Refusal,
};

/// Tries a pod of the Job of this name, without making it.
pub fn try_pod_of(ns: &Namespace<'_>, job: &str) -> Result<Value, Refusal> {
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job, "controller": true});
    let metadata = json!({"name": "probe", "ownerReferences": [owner]});
    let pod = with(workload("Job", 1)["spec"]["template"].take(), json!({"metadata": metadata}));
    ns.api.create(&format!("{}?dryRun=All", ns.path("Pod", "")), &pod)
}

/// How many reviews the webhook's replicas have answered with this outcome.
fn reviews(sandbox: &Sandbox, path: &str, outcome: &str) -> f64 {
    let labels = [path, &format!("outcome=\"{outcome}\"")];
    let replicas = sandbox.product.webhooks();
    replicas.iter().map(|pod| pod.metric("admission_duration_seconds_count", &labels)).sum()
}

fn events(ns: &Namespace<'_>, reason: &str) -> Vec<Value> {
    let events = ns.list("Event").into_iter().filter(|event| event["reason"] == reason);
    events.map(|mut event| event["message"].take()).collect()
}
