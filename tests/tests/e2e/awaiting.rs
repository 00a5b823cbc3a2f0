//! Pods that wait for their spread.

use std::fs;

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, docs, eventually_eq,
    manifests::{spread, with, workload},
    sandbox::output,
};

use crate::SANDBOX;

/// With the label, as the guide shows it.
pub fn awaiting(kind: &str, size: u64) -> Value {
    let recipe = docs::block("docs/guides/gitops.md", marks::AWAIT_SPREAD);
    with(workload(kind, size), serde_saphyr::from_str(&recipe).unwrap())
}

/// Has the owner of a workload's refused pods try again and again. Each failure doubles its pause,
/// up to 1,000 s.
pub fn back_off(ns: &Namespace<'_>, kind: &str) {
    let kind = if kind == "Deployment" { "ReplicaSet" } else { kind };
    let owner = ns.path(kind, ns.list(kind)[0]["metadata"]["name"].as_str().unwrap());
    for attempt in 0..40 {
        let annotations = json!({"attempt": attempt.to_string()});
        ns.api.patch(&owner, &json!({"metadata": {"annotations": annotations}})).unwrap();
    }
}

#[test]
fn a_chart_with_a_workload_and_its_spread_starts_every_pod_placed() {
    let (ns, chart) = (Namespace::new(&SANDBOX), tempfile::tempdir().unwrap());
    fs::create_dir(chart.path().join("templates")).unwrap();
    for (file, content) in [
        ("Chart.yaml", json!({"apiVersion": "v2", "name": "shop", "version": "1.0.0"})),
        ("templates/deployment.yaml", awaiting("Deployment", 6)),
        ("templates/spread.yaml", spread("Deployment", "1 2 -")),
    ] {
        fs::write(chart.path().join(file), serde_saphyr::to_string(&content).unwrap()).unwrap();
    }
    output(SANDBOX.tool("helm").args(["install", "shop", "-n", &ns.name]).arg(chart.path()))
        .unwrap();
    ns.expect_shape("1/2/3");
    assert!(ns.list("Pod").iter().all(|pod| pod["spec"]["affinity"].is_object()));
}

#[test]
fn held_pods_say_why_and_arrive_however_long_their_owner_has_backed_off() {
    let held = ["Deployment", "StatefulSet", "Job"].map(|kind| {
        let ns = Namespace::new(&SANDBOX);
        ns.create(&awaiting(kind, 3));
        (kind, ns)
    });
    for (kind, ns) in &held {
        ns.expect_event("FailedCreate", "this pod awaits a WorkloadSpread, and none in namespace");
        back_off(ns, kind);
        assert!(ns.pods().is_empty());
        ns.create(&spread(kind, "1 -"));
    }
    held.iter().for_each(|(_, ns)| ns.expect_shape("1/2"));
}

#[test]
fn a_refusal_from_before_the_spread_gives_way_to_what_the_api_server_says_now() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&awaiting("Deployment", 3));
    ns.expect_event("FailedCreate", "this pod awaits a WorkloadSpread");
    // The ReplicaSet's condition keeps its first message, and its further events are held back.
    back_off(&ns, "Deployment");
    let restricted = "pod-security.kubernetes.io/enforce=restricted";
    ns.kubectl(&["label", "namespace", &ns.name, restricted]).unwrap();
    ns.create(&spread("Deployment", "1 -"));
    ns.expect_condition("WorkloadSpread", "Ready", "PodsRefused", "violates PodSecurity");
}

#[test]
fn a_pod_that_the_filter_leaves_out_or_that_has_no_workload_is_not_held() {
    let ns = Namespace::new(&SANDBOX);
    let template = awaiting("Deployment", 1)["spec"]["template"].take();
    ns.create(&with(
        template,
        json!({"kind": "Pod", "metadata": {"name": "copy", "labels": {"app": "copy"}}}),
    ));
    let filter = json!({"selector": {"matchLabels": {"role": "other"}}});
    ns.create(&with(spread("Deployment", "1 -"), json!({"spec": {"targetFilter": filter}})));
    ns.create(&awaiting("Deployment", 2));
    eventually_eq("the pods", 2, || ns.pods().len());
}
