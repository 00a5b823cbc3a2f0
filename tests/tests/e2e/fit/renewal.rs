//! Pods that never got a node are made again once their rules are out of date.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{ZONE, spread, subsets, term, with, workload},
};

use super::{assert_says, expect_unschedulable, spread_with, workload_with};
use crate::SANDBOX;

/// Two pods run, and two wait for a node with a misspelt label.
fn misspelt(kind: &str) -> Namespace<'static> {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread_with(kind, "2 -", json!({"requiredNodeSelectorTerm": term("zome", "b")})));
    let more = match kind {
        "StatefulSet" => json!({"podManagementPolicy": "Parallel"}),
        "Job" => json!({"backoffLimit": 0}),
        _ => json!({}),
    };
    ns.create(&with(workload(kind, 4), json!({"spec": more})));
    ns.expect_shape("2/0 and 2 pending");
    expect_unschedulable(&ns, 2);
    ns
}

fn set_subsets(ns: &Namespace<'_>, subsets: Value) {
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets}}));
}

#[test]
fn a_corrected_label_reaches_the_pods_that_wait_and_no_others() {
    for kind in ["Deployment", "StatefulSet", "Job"] {
        let ns = misspelt(kind);
        let (running, waiting): (Vec<_>, Vec<_>) =
            ns.pods().into_iter().partition(|pod| pod.node.is_some());
        let edited = std::time::Instant::now();
        set_subsets(&ns, subsets("2 -"));
        ns.expect_shape("2/2");
        println!("the {kind} was in shape {:.1?} after the edit", edited.elapsed());
        assert!(running.iter().all(|pod| ns.uids().contains(&pod.uid)));
        ns.expect_event("PodsRecreated", "its subset was edited");
        let log = SANDBOX.product.controllers()[0].process.log();
        waiting.iter().for_each(|pod| assert_says(&log, &format!("deleted a pod pod={}", pod.id)));
        assert_eq!(ns.get(kind, "web")["status"]["failed"], Value::Null);
    }
}

#[test]
fn a_dead_subset_is_removed_or_capped_at_zero() {
    let mut removed = subsets("2 - -");
    removed.as_array_mut().unwrap().remove(1);
    let mut capped = subsets("2 0 -");
    capped[1]["requiredNodeSelectorTerm"] = term("zome", "b");
    for (edited, shape) in [(removed, "2/2"), (capped, "2/0/2")] {
        let ns = misspelt("Deployment");
        set_subsets(&ns, edited);
        ns.expect_shape(shape);
    }
}

#[test]
fn a_deleted_spread_leaves_no_pod_waiting_under_its_rules() {
    for kind in ["Deployment", "Job"] {
        let ns = misspelt(kind);
        ns.delete("WorkloadSpread", "web");
        eventually_eq("the running pods", 4, || {
            ns.pods().iter().filter(|pod| pod.is_ready()).count()
        });
        assert_eq!(ns.pods().iter().filter(|pod| pod.matched.is_some()).count(), 2);
    }
}

#[test]
fn a_first_spread_reaches_pods_that_wait_for_its_toleration() {
    let ns = Namespace::new(&SANDBOX);
    crate::reserve_node(&ns);
    ns.create(&workload_with("Deployment", 2, json!({"nodeSelector": {"reserved": ns.name}})));
    expect_unschedulable(&ns, 2);
    let tolerating =
        json!([{"name": "a", "tolerations": [{"key": "reserved", "operator": "Exists"}]}]);
    ns.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": tolerating}})));
    ns.expect_shape("2");
}

#[test]
#[ignore = "slow: waits out the pauses between deletions"]
fn many_pods_are_made_again_in_steps() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread_with(
        "Deployment",
        "0 -",
        json!({"requiredNodeSelectorTerm": term(ZONE, "none")}),
    ));
    ns.create(&workload("Deployment", 30));
    expect_unschedulable(&ns, 30);
    set_subsets(&ns, subsets("0 -"));
    ns.expect_shape("0/30");
    // Each step of up to 25 names five pods.
    eventually_eq("there were two steps or more", true, || {
        let mut events = ns.list("Event");
        events.retain(|event| event["involvedObject"]["kind"] == "WorkloadSpread");
        events.iter().filter(|event| event["reason"] == "PodsRecreated").count() >= 2
    });
}

#[test]
fn pods_that_wait_in_the_last_subset_go_back_to_one_that_gains_a_node() {
    let ns = crate::adaptive::without_nodes(&SANDBOX, "Deployment", "2 -", 3600);
    let mut subsets = ns.get("WorkloadSpread", "web")["spec"]["subsets"].take();
    subsets[1]["requiredNodeSelectorTerm"] = term("reserved", "never");
    set_subsets(&ns, subsets);
    ns.create(&workload("Deployment", 2));
    eventually_eq("the pods in the last subset", 2, || ns.pods_in("b").len());
    crate::reserve_node(&ns);
    ns.expect_shape("2/0");
}

#[test]
fn a_patch_may_change_the_label_that_the_filter_reads() {
    let ns = Namespace::new(&SANDBOX);
    let relabelling = json!({
        "requiredNodeSelectorTerm": term("reserved", &ns.name),
        "tolerations": [{"key": "reserved", "operator": "Exists"}],
        "patch": {"metadata": {"labels": {"tier": "spot"}}},
    });
    let filter = json!({"targetFilter": {"selector": {"matchLabels": {"tier": "web"}}}});
    ns.create(&with(spread_with("Deployment", "1 -", relabelling), json!({"spec": filter})));
    let tier = json!({"template": {"metadata": {"labels": {"tier": "web"}}}});
    ns.create(&with(workload("Deployment", 3), json!({"spec": tier})));
    expect_unschedulable(&ns, 2);
    let first = ns.uids();
    ns.expect_counted("1/2");
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "Pods of subset b wait for a node");
    crate::reserve_node(&ns);
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    assert_eq!(ns.uids(), first);
}
