//! Mistakes are refused or warned of when they are applied, and checked again later.
//! The rules themselves have unit tests.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace,
    manifests::{ZONE, spread, term, with, workload},
};

use crate::SANDBOX;

#[track_caller]
fn assert_refused(ns: &Namespace<'_>, spread: &Value, reason: &str) {
    let refusal = ns.try_create(spread).unwrap_err();
    assert!(refusal.code == 400 && refusal.message.contains(reason), "{refusal:?}");
}

#[test]
fn every_mistake_is_named_at_once() {
    let mut wrong = spread("Deployment", "60% 60%");
    wrong["spec"]["subsets"][1]["tolerations"] = json!([{"key": "k", "operator": "Is"}]);
    assert_refused(
        &Namespace::new(&SANDBOX),
        &wrong,
        "may total 100% at most; spec.subsets[1].tolerations[0]: operator \"Is\"",
    );
}

#[test]
fn a_target_has_one_spread_and_keeps_it() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread("Deployment", "-"));
    assert_refused(
        &ns,
        &with(spread("Deployment", "-"), json!({"metadata": {"name": "second"}})),
        "\"web\" already has this target",
    );

    let retarget = json!({"spec": {"targetRef": {"name": "api"}}});
    let refusal = ns.api.patch(&ns.path("WorkloadSpread", "web"), &retarget).unwrap_err();
    assert!(refusal.message.contains("cannot change from Deployment web"), "{refusal:?}");
}

#[test]
fn both_versions_read_the_same_object() {
    let ns = Namespace::new(&SANDBOX);
    let alpha = ns.create(&spread("Deployment", "1 -"));
    let beta =
        ns.api.get(&ns.path("WorkloadSpread", "web").replace("v1alpha1", "v1beta1")).unwrap();
    assert_eq!(
        (&beta["apiVersion"], &beta["spec"]),
        (&json!("apps.kruise.io/v1beta1"), &alpha["spec"])
    );
}

#[test]
fn an_unusable_replicas_path_is_named_in_a_warning() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&workload("Deployment", 0));
    ns.create(&spread("Deployment", "-"));
    let patch =
        json!({"spec": {"targetFilter": {"replicasPathList": ["spec.replicas", "spec.size"]}}})
            .to_string();
    let printed = ns
        .kubectl(&["patch", "ws", "web", "--type=merge", "-p", &patch, "--warnings-as-errors"])
        .unwrap_err();
    assert!(
        printed
            .contains(r#"Warning: spec.targetFilter.replicasPathList: the target has no "size""#),
        "{printed}"
    );
    ns.expect_condition(
        "WorkloadSpread",
        "Ready",
        "InvalidReplicasPath",
        "on the path \"spec.size\"",
    );
}

fn patching(container: Value) -> Value {
    let mut spread = spread("Deployment", "-");
    spread["spec"]["subsets"][0]["patch"] = json!({"spec": {"containers": [container]}});
    spread
}

#[track_caller]
fn assert_warned(ns: &Namespace<'_>, spread: &Value, warning: &str) {
    let printed = ns.apply(spread).unwrap();
    assert!(
        printed.starts_with(&format!("Warning: {warning}")) && printed.lines().count() == 1,
        "{printed}"
    );
}

#[test]
fn kubectl_prints_each_mistake_with_its_field_and_its_fix() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&workload("Deployment", 0));
    assert_eq!(ns.apply(&spread("Deployment", "1 -")).unwrap(), "");

    let quoted = json!({"spec": {"subsets": [{"name": "a", "maxReplicas": "50"}]}});
    let refusal = ns.apply(&with(spread("Deployment", "-"), quoted)).unwrap_err();
    assert!(
        refusal.contains(
            r#"spec.subsets[0].maxReplicas: "50" is ambiguous; did you mean 50 or "50%"?"#
        ),
        "{refusal}"
    );

    let edited = |spec| with(spread("Deployment", "-"), json!({"spec": spec}));
    for (spread, warning) in [
        (
            patching(json!({"name": "main", "resources": {"limit": {"cpu": 1}}})),
            r#"spec.subsets[0].patch: unknown field "spec.containers[0].resources.limit""#,
        ),
        (
            patching(json!({"name": "mian", "image": "app:2"})),
            r#"spec.subsets[0].patch: no container "mian"; the target has: main"#,
        ),
        (
            spread("Deployment", "- 2"),
            "spec.subsets[0]: has no maxReplicas, so no pod will reach b",
        ),
        (
            edited(
                json!({"scheduleStrategy": {"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 0}}}),
            ),
            "spec.scheduleStrategy.adaptive.rescheduleCriticalSeconds: is 0, so no pod will ever move",
        ),
        (
            edited(json!({"targetRef": {"apiVersion": "apps/v2"}})),
            "spec.targetRef.apiVersion: apps/v2 has no Deployment; it is found by group and kind, but write apps/v1",
        ),
    ] {
        assert_warned(&ns, &spread, warning);
    }
    ns.scale("Deployment", 2);
    ns.expect_shape("2");
}

#[test]
fn a_patch_is_checked_before_its_target_exists_and_whenever_that_changes() {
    let ns = Namespace::new(&SANDBOX);
    assert_refused(
        &ns,
        &patching(json!({"name": "main", "env": "A=1"})),
        "spec.containers[0].env: invalid type",
    );
    assert_warned(
        &ns,
        &patching(json!({"name": "main", "volumeMounts": [{"name": "logs", "mountPath": "/l"}]})),
        "spec.targetRef: Deployment web does not exist",
    );
    ns.expect_condition(
        "WorkloadSpread",
        "Ready",
        "TargetNotFound",
        "Deployment web does not exist",
    );

    ns.create(&workload("Deployment", 0));
    ns.expect_condition(
        "WorkloadSpread",
        "Ready",
        "InvalidPatch",
        "mounts \"logs\", which is no volume",
    );
    ns.expect_event("InvalidPatch", "spec.subsets[0].patch");
    let volumes = json!([{"name": "logs", "emptyDir": {}}]);
    ns.patch("Deployment", json!({"spec": {"template": {"spec": {"volumes": volumes}}}}));
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
}

#[test]
fn a_subset_without_nodes_is_a_warning_and_a_condition() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&workload("Deployment", 0));
    let mut spread = spread("Deployment", "-");
    spread["spec"]["subsets"][0]["requiredNodeSelectorTerm"] = term("reserved", &ns.name);
    spread["spec"]["subsets"][0]["tolerations"] =
        json!([{"key": "reserved", "operator": "Exists"}]);
    assert_warned(&ns, &spread, "spec.subsets[0]: no node matches subset \"a\"");
    ns.expect_condition("WorkloadSpread", "NodesMatched", "NoMatchingNode", "subset a");
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");

    ns.scale("Deployment", 1);
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "subset a wait for a node");
    ns.expect_condition("WorkloadSpread", "Balanced", "PodsPending", "web-");
    crate::reserve_node(&ns);
    ns.expect_condition("WorkloadSpread", "NodesMatched", "NodesFound", "");
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
}

#[test]
fn an_edit_that_strands_or_orphans_pods_is_warned_of_with_their_count() {
    let ns = Namespace::new(&SANDBOX);
    ns.apply(&spread("Deployment", "2 -")).unwrap();
    ns.create(&workload("Deployment", 5));
    ns.expect_shape("2/3");

    let mut edited = spread("Deployment", "2 -");
    edited["spec"]["subsets"][1]["name"] = json!("renamed");
    assert_eq!(ns.apply(&edited).unwrap(), "", "a rename orphans nothing");
    edited["spec"]["subsets"][0]["requiredNodeSelectorTerm"] = term(ZONE, "zone-c");
    assert_warned(
        &ns,
        &edited,
        "spec.subsets[0]: 2 pod(s) of \"a\" are on nodes that it no longer allows",
    );
    ns.expect_condition("WorkloadSpread", "Balanced", "PodsMisplaced", "web-");

    edited["spec"]["subsets"].as_array_mut().unwrap().pop();
    assert_warned(&ns, &edited, "spec.subsets: removing \"renamed\" leaves 3 pod(s) in no subset");
    ns.expect_condition("WorkloadSpread", "Balanced", "PodsUnplaced", "web-");
    assert_eq!(ns.status().unplaced_pods, Some(3));
}

#[test]
fn a_patch_changes_no_label_that_the_owner_selects_by_and_only_fixed_refuses_the_pod() {
    let ns = Namespace::new(&SANDBOX);
    let mut spread = spread("Deployment", "-");
    let labels = json!({"app": "other", "tier": "spot", "pool": "a"});
    spread["spec"]["subsets"][0] = json!({"name": "a", "patch": {"metadata": {"labels": labels}}});
    ns.create(&with(spread, json!({"spec": {"paused": true}})));
    let expressions = json!([
        {"key": "app", "operator": "In", "values": ["web"]},
        {"key": "tier", "operator": "NotIn", "values": ["spot"]},
        {"key": marks::SUBSET, "operator": "DoesNotExist"},
    ]);
    let selector = json!({"matchLabels": null, "matchExpressions": expressions});
    ns.create(&with(workload("Deployment", 1), json!({"spec": {"selector": selector}})));
    ns.await_ready("web", 1);

    // One pod is adopted, and one is placed.
    ns.patch("WorkloadSpread", json!({"spec": {"paused": null}}));
    ns.expect_counted("1");
    ns.scale("Deployment", 2);
    ns.expect_counted("2");
    ns.expect_condition("WorkloadSpread", "Ready", "InvalidPatch", "out of the target's selector");
    assert!(ns.await_ready("web", 2).iter().all(|pod| pod.labels.to_map()["pool"] == "a"));

    ns.patch("WorkloadSpread", json!({"spec": {"scheduleStrategy": {"type": "Fixed"}}}));
    ns.expect_counted("2");
    ns.scale("Deployment", 3);
    ns.expect_event("FailedCreate", "it changes the label app, by which the pod's owner finds it");
    assert_eq!(ns.list("Pod").len(), 2);
}
