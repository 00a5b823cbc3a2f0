//! Drains that start the replacement first.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spread_core::objects::Pod;
use spread_tests::{
    Namespace, Sandbox,
    availability::Availability,
    eventually, eventually_eq,
    manifests::{object, spread, term, with, workload},
    sandbox::UNREADY,
    servers::Servers,
};

use super::{
    EXTENDED, confined, own_node,
    rebalancer::budget,
    surge::{await_replacement, surging},
};
use crate::exclusive::exclusive;

const KIND: &str = "Rebalancer";

/// A Deployment whose pods fill subset `a`, on the one node that is returned. `b` is its fallback.
fn evacuating(sandbox: &Sandbox, pods: u64, evacuate: Value) -> (Namespace<'_>, String) {
    let ns = Namespace::new(sandbox);
    let node = own_node(&ns, "first", json!({"pool": "a"}));
    let a = json!({"name": "a", "maxReplicas": pods, "fallback": ["b"], "requiredNodeSelectorTerm": term("pool", "a")});
    let subsets = json!([a, {"name": "b", "requiredNodeSelectorTerm": term("pool", "b")}]);
    ns.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": subsets}})));
    ns.create(&confined(&ns, workload("Deployment", pods)));
    ns.expect("Deployment", "/status/availableReplicas", json!(pods));
    // Neither calm nor a window is needed.
    let never = json!([{"schedule": "0 0 29 2 *", "duration": "1m"}]);
    ns.create(&surging(json!({"evacuate": evacuate, "minReadySeconds": 3600, "windows": never})));
    ns.expect(KIND, "/status/evacuates", json!(true));
    (ns, node)
}

#[track_caller]
fn drain(ns: &Namespace<'_>, node: &str) {
    ns.kubectl(&["drain", node, "--timeout=100s"]).unwrap();
}

#[track_caller]
fn expect_held(ns: &Namespace<'_>, pod: &Pod) {
    let refusal = ns.evict(&pod.id.name).unwrap_err();
    assert_eq!(refusal.code, 429);
    assert!(refusal.message.contains("is starting a replacement first"), "{refusal:?}");
}

fn taint(ns: &Namespace<'_>, node: &str, taint: &str) {
    ns.kubectl(&["taint", "node", node, taint]).unwrap();
}

#[test]
fn a_single_replica_under_a_budget_is_drained_into_its_own_full_subset() {
    let sandbox = exclusive();
    let (ns, node) = evacuating(&sandbox, 1, json!({}));
    ns.create(&budget(1));
    let _ = (
        own_node(&ns, "second", json!({"pool": "a"})),
        own_node(&ns, "other", json!({"pool": "b"})),
    );
    let available = Availability::watch(&ns);
    drain(&ns, &node);
    ns.expect_counted("1/0");
    ns.expect_event("EvacuationStarted", &format!("is being evicted from node {node}"));
    ns.expect_event("Evacuated", "without a gap");
    available.assert_kept();
    let events = ns.kubectl(&["events", "--for=deployment/web"]).unwrap();
    assert!(events.contains("Evacuated"), "{events}");
    let status = ns.kubectl(&["spread", "status", "web"]).unwrap();
    assert!(status.contains("1 evacuated without a gap, 0 with one"), "{status}");
    assert_eq!(sandbox.product.controllers()[0].metric("evacuations_total", &["no_gap"]), 1.0);
}

#[test]
fn the_pods_of_one_node_go_at_once_within_max_surge() {
    let (ns, node) = evacuating(&EXTENDED, 5, json!({}));
    let available = Availability::watch(&ns);
    ns.kubectl(&["cordon", &node]).unwrap();
    ns.pods().iter().for_each(|pod| expect_held(&ns, pod));
    let extra = || ns.pods().iter().filter(|pod| pod.replaces().is_some()).count();
    eventually_eq("the replacements", 2, extra);
    ns.expect_condition(KIND, "Ready", "Evacuating", "and 1 more. The scheduler says");
    own_node(&ns, "second", json!({"pool": "a"}));
    ns.expect(KIND, "/status/evacuated", json!(5));
    ns.expect_counted("5/0");
    available.assert_kept();
}

#[test]
fn with_nowhere_to_go_the_eviction_passes_and_the_gap_is_reported() {
    let (ns, node) = evacuating(&EXTENDED, 1, json!({"timeoutSeconds": 6}));
    drain(&ns, &node);
    ns.expect_event("EvacuatedWithGap", "left a gap");
    eventually_eq("the pods that are extra", [false], || {
        Vec::from_iter(ns.pods().iter().map(|pod| pod.replaces().is_some()))
    });
}

#[test]
fn a_notice_needs_no_eviction_and_the_replacement_falls_back_while_a_cordon_starts_nothing() {
    let (ns, node) = evacuating(&EXTENDED, 1, json!({}));
    own_node(&ns, "other", json!({"pool": "b"}));
    let (available, old) = (Availability::watch(&ns), ns.pods().remove(0).id.name);
    ns.kubectl(&["cordon", &node]).unwrap();
    let eviction = format!("{}/eviction", ns.path("Pod", &old));
    ns.api.create(&format!("{eviction}?dryRun=All"), &json!({"metadata": {"name": old}})).unwrap();
    ns.api
        .create(
            &eviction,
            &json!({"metadata": {"name": old}, "deleteOptions": {"dryRun": ["All"]}}),
        )
        .unwrap();
    ns.patch(KIND, json!({"spec": {"maxMoves": 2}}));
    ns.expect_condition(KIND, "Ready", "InShape", "");
    assert_eq!(ns.get(KIND, "web")["status"]["evacuations"], Value::Null);

    taint(&ns, &node, "aws-node-termination-handler/spot-itn=event:NoSchedule");
    ns.expect_event("Evacuated", &old);
    ns.expect_shape("0/1");
    available.assert_kept();
}

#[test]
fn a_replacement_on_a_node_that_is_being_removed_does_not_count() {
    let (ns, node) = evacuating(&EXTENDED, 1, json!({}));
    let doomed = own_node(&ns, "doomed", json!({"pool": "a"}));
    taint(&ns, &doomed, "karpenter.sh/disrupted:PreferNoSchedule");
    ns.kubectl(&["cordon", &node]).unwrap();
    let old = ns.pods().remove(0);
    expect_held(&ns, &old);
    ns.expect_condition(KIND, "Ready", "EvacuationFailed", "landed on a node that is leaving too");
    assert!(ns.uids().contains(&old.uid));
    ns.evict(&old.id.name).unwrap();
}

#[test]
fn a_budget_that_the_replacement_does_not_satisfy_keeps_the_pod() {
    let (ns, _) = evacuating(&EXTENDED, 1, json!({"timeoutSeconds": 1}));
    ns.create(&budget(2));
    let old = ns.pods().remove(0);
    eventually("the budget's own refusal", || {
        let refusal = ns.evict(&old.id.name).unwrap_err().message;
        refusal.contains("disruption budget").then_some(()).ok_or(refusal)
    });
    ns.expect_condition(KIND, "Ready", "Moving", "would violate the pod's disruption budget");
    assert!(ns.pods().iter().any(|pod| pod.uid == old.uid && !pod.retiring));
    // The replacement outlasts the timeout, so the drain can end after all.
    ns.patch("PodDisruptionBudget", budget(1));
    ns.expect_event("Evacuated", &old.id.name);
}

#[test]
fn a_replacement_that_is_still_starting_takes_over_from_a_pod_that_is_lost() {
    let (ns, _) = evacuating(&EXTENDED, 1, json!({}));
    let unready = json!([{"op": "add", "path": "/spec/subsets/0/patch", "value": {"metadata": {"labels": {UNREADY: "true"}}}}]);
    ns.kubectl(&["patch", "ws", "web", "--type=json", "-p", &unready.to_string()]).unwrap();
    ns.expect_counted("1/0");
    let old = ns.pods().remove(0);
    expect_held(&ns, &old);
    let new = await_replacement(&ns);
    ns.delete("Pod", &old.id.name);
    eventually_eq("the pods, and whether each is extra", [(new.uid, false)], || {
        Vec::from_iter(ns.pods().into_iter().map(|pod| (pod.uid.clone(), pod.replaces().is_some())))
    });
}

#[test]
fn an_eviction_passes_whenever_no_replacement_can_come() {
    let sandbox = exclusive();
    let (ns, _) = evacuating(&sandbox, 1, json!({"timeoutSeconds": 3600}));
    let serving = || ns.await_ready("web", 1).remove(0).id.name.clone();
    let passes = || drop(ns.evict(&serving()).unwrap());
    let set = |kind, spec: Value, evacuates: Value| {
        ns.patch(kind, json!({"spec": spec}));
        ns.expect(KIND, "/status/evacuates", evacuates);
    };
    ns.patch(KIND, json!({"spec": {"paused": true}}));
    passes();
    set(KIND, json!({"paused": false}), json!(true));

    set(
        "Deployment",
        json!({"strategy": {"type": "Recreate", "rollingUpdate": null}}),
        Value::Null,
    );
    ns.expect_condition(KIND, "Ready", "SurgeForbidden", "Recreate");
    passes();
    set("Deployment", json!({"strategy": {"type": "RollingUpdate"}}), json!(true));

    let unready = serving();
    ns.set_ready(&unready, false);
    ns.evict(&unready).unwrap();

    let old = serving();
    ns.create(&object("ResourceQuota", json!({"hard": {"pods": "1"}})));
    ns.patch_status("ResourceQuota", "web", json!({"hard": {"pods": "1"}, "used": {"pods": "1"}}));
    eventually("the eviction to pass", || ns.evict(&old).map_err(|refusal| refusal.message));
    ns.expect_event("EvacuatedWithGap", "exceeded quota");
    ns.delete("ResourceQuota", "web");

    serving();
    sandbox.product.stop_controller();
    passes();
}

#[test]
fn only_the_first_replacement_waits_for_a_subset_that_has_no_node_left() {
    let (ns, node) = evacuating(&EXTENDED, 4, json!({}));
    own_node(&ns, "other", json!({"pool": "b"}));
    taint(&ns, &node, "cloud.google.com/impending-node-termination:NoSchedule");
    ns.expect(KIND, "/status/evacuated", json!(4));
    let is_turned_down = |event: &&Value| event["reason"] == "FailedScheduling";
    let events = ns.list("Event");
    let pods = BTreeSet::from_iter(
        events.iter().filter(is_turned_down).map(|event| event["involvedObject"]["name"].as_str()),
    );
    assert_eq!(pods.len(), 1, "{pods:?}");
}

#[test]
fn a_pause_amid_eager_evictions_never_costs_both_pods_of_a_budget() {
    let (ns, _) = evacuating(&EXTENDED, 1, json!({}));
    ns.create(&budget(1));
    ns.patch("Deployment", json!({"spec": {"minReadySeconds": 300}}));
    // Once this edit is counted, the controller has read the Deployment anew.
    ns.patch("WorkloadSpread", json!({"spec": {"paused": false}}));
    ns.expect_counted("1/0");
    let (servers, old) = (Servers::start(&ns, 8080, |_| None), ns.pods().remove(0));
    expect_held(&ns, &old);
    ns.expect("PodDisruptionBudget", "/status/disruptionsAllowed", json!(1));
    std::thread::scope(|scope| {
        let paused = scope.spawn(|| {
            ns.patch(KIND, json!({"spec": {"paused": true}}));
            ns.expect(KIND, "/status/surge", Value::Null);
        });
        while !paused.is_finished() {
            drop(ns.evict(&old.id.name));
        }
    });
    ns.await_ready("web", 1);
    assert_eq!(servers.record().fewest_ready, Some(1));
}
