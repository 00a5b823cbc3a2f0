//! Ready and Balanced beside skipped namespaces, a webhook that cannot be called and missing nodes.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{spread, term, with, workload},
    sandbox::UNREADY,
};

use super::{spread_with, workload_with};
use crate::{SANDBOX, adaptive, exclusive::exclusive};

const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/00-workload-spread-webhook";

#[track_caller]
fn expect(ns: &Namespace<'_>, type_: &str, reason: &str, text: &str) {
    ns.expect_condition("WorkloadSpread", type_, reason, text);
}

#[test]
fn ready_is_false_while_admission_skips_the_namespace() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "1 -", 1, "1/0");
    let label = |value: Value| {
        let patch = json!({"metadata": {"labels": {"control-plane": value}}});
        ns.api.patch(&format!("/api/v1/namespaces/{}", ns.name), &patch).unwrap();
    };
    label(json!("controller-manager"));
    expect(&ns, "Ready", "NamespaceSkipped", "selects only those with !control-plane");
    label(Value::Null);
    expect(&ns, "Ready", "Placing", "");

    let system = Namespace::existing(&SANDBOX, "kube-system");
    system.create(&spread("Deployment", "-"));
    system.create(&workload("Deployment", 0));
    expect(&system, "Ready", "NamespaceSkipped", "Admission skips namespace kube-system");
    system.delete("WorkloadSpread", "web");
}

#[test]
fn ready_is_false_while_the_api_server_cannot_call_the_webhook() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "1 -", 1, "1/0");
    expect(&ns, "Ready", "Placing", "");
    sandbox.product.kill_webhooks();
    expect(&ns, "Ready", "WebhookUnreachable", "failed calling webhook");
    sandbox.product.start_webhooks(&sandbox);
    expect(&ns, "Ready", "Placing", "");

    let webhooks = sandbox.api.get(MUTATING).unwrap()["webhooks"].take();
    let mut misdirected = webhooks.clone();
    misdirected[0]["clientConfig"]["service"]["name"] = json!("misspelt");
    for (broken, cause) in
        [(misdirected, "has another service"), (json!([]), "No MutatingWebhookConfiguration")]
    {
        sandbox.api.patch(MUTATING, &json!({"webhooks": broken})).unwrap();
        expect(&ns, "Ready", "WebhookUnreachable", cause);
    }
    sandbox.api.patch(MUTATING, &json!({"webhooks": webhooks})).unwrap();
    expect(&ns, "Ready", "Placing", "");
}

#[test]
fn a_zone_that_is_not_ready_is_reported() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "34% 33% 33%", 3, "1/1/1");
    let set_ready = |status| {
        let conditions = json!([{"type": "Ready", "status": status}]);
        sandbox
            .api
            .patch("/api/v1/nodes/node-c/status", &json!({"status": {"conditions": conditions}}))
            .unwrap();
    };
    expect(&ns, "Balanced", "InShape", "");
    set_ready("Unknown");
    expect(&ns, "Balanced", "NodesNotReady", &ns.pods_in("c")[0].id.name);
    expect(&ns, "NodesMatched", "NoUsableNode", "Subset c has no usable node");
    set_ready("True");
    expect(&ns, "Balanced", "InShape", "");
    expect(&ns, "NodesMatched", "NodesFound", "");
}

#[test]
fn a_wait_for_a_first_node_fails_only_after_an_autoscalers_time() {
    let sandbox = exclusive();
    sandbox.set_flag("--node-wait=3");
    let ns = Namespace::new(&sandbox);
    ns.create(&spread_with(
        "Deployment",
        "0 -",
        json!({"requiredNodeSelectorTerm": term("pool", "new")}),
    ));
    let deployment = ns.create(&workload("Deployment", 1));
    expect(&ns, "Ready", "NoMatchingNode", "has waited 3s for a node. No node matches subset b");
    let created: jiff::Timestamp =
        deployment["metadata"]["creationTimestamp"].as_str().unwrap().parse().unwrap();
    let failed = ns.status().conditions.remove(0).last_transition_time.0;
    assert!(failed.duration_since(created).as_secs() >= 3, "Ready was true until then");

    sandbox.add_node(
        "new",
        json!({"pool": "new"}),
        json!([{"key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule"}]),
    );
    expect(&ns, "NodesMatched", "NoUsableNode", "starting: new");
    sandbox.api.patch("/api/v1/nodes/new", &json!({"spec": {"taints": []}})).unwrap();
    expect(&ns, "Ready", "Placing", "");
    ns.expect_shape("0/1");
}

#[test]
fn an_unplaced_pod_that_finds_no_node_is_a_failure_too() {
    let sandbox = exclusive();
    sandbox.set_flag("--node-wait=1");
    let ns = Namespace::new(&sandbox);
    ns.create(&with(
        spread("Deployment", "-"),
        json!({"spec": {"subsets": [{"name": "a", "maxReplicas": 0}]}}),
    ));
    ns.create(&workload_with("Deployment", 1, json!({"nodeSelector": {"pool": "none"}})));
    expect(&ns, "Ready", "PodsUnschedulable", "It is in no subset, and the scheduler says: 0/");
}

#[test]
fn metrics_show_pending_and_unready_pods_closures_floors_and_conditions() {
    let ns = adaptive::without_nodes(&SANDBOX, "Deployment", "1..1 2 -", 3600);
    let mut subsets = ns.get("WorkloadSpread", "web")["spec"]["subsets"].take();
    subsets[1]["patch"] = json!({"metadata": {"labels": {UNREADY: "true"}}});
    subsets[2]["requiredNodeSelectorTerm"] = term("reserved", "never");
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets}}));
    // If pods waited in both empty subsets at once, their waits could end in either order.
    ns.create(&workload("Deployment", 1));
    ns.expect_shape("0/1/0");
    ns.scale("Deployment", 5);
    let metric = |name, label| SANDBOX.product.controllers()[0].metric(name, &[&ns.name, label]);
    eventually_eq("the metrics", [1.0, 1.0, 2.0, 3.0, 1.0, 0.0], || {
        [
            metric("subset_closed", "subset=\"a\""),
            metric("subset_below_minimum_pods", "subset=\"a\""),
            metric("subset_unready_pods", "subset=\"b\""),
            metric("subset_pending_pods", "subset=\"c\""),
            metric("condition", "type=\"Ready\",reason=\"Placing\""),
            metric("condition", "type=\"Balanced\""),
        ]
    });
    let oldest = ns.pods_in("c").iter().map(|pod| pod.created.as_second()).min().unwrap();
    assert_eq!(metric("subset_oldest_pending_timestamp_seconds", "subset=\"c\""), oldest as f64);
}

#[test]
fn the_view_role_reads_spreads_and_writes_none() {
    let ns = Namespace::new(&SANDBOX);
    ns.kubectl(&["create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer"])
        .unwrap();
    let may = |verb| ns.kubectl(&["auth", "can-i", verb, "workloadspreads", "--as=viewer"]);
    eventually("the viewer to read", || may("list"));
    assert!(may("patch").is_err());
}
