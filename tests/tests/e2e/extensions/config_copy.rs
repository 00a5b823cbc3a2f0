//! What a ConfigSync does by default: the canary, the proven copy, and a status that hides no change.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{named_workload, with, workload},
    servers::{Servers, reply},
};

use super::{
    EXTENDED,
    config_sync::{KIND, change, config_map, expect_counts, restart, sync},
};
use crate::exclusive::exclusive;

#[track_caller]
fn expect_copy(ns: &Namespace<'_>, expected: Value) {
    eventually_eq("the copy", expected, || {
        ns.api
            .get(&ns.path("ConfigMap", "web-proven"))
            .map(|mut copy| copy["data"].take())
            .unwrap_or_default()
    });
}

fn mounting(size: u64) -> Value {
    let volumes = json!([{"name": "config", "configMap": {"name": "web-proven"}}]);
    with(
        workload("StatefulSet", size),
        json!({"spec": {"template": {"spec": {"volumes": volumes}}}}),
    )
}

#[test]
#[ignore = "slow: waits out the canary's minute"]
fn one_pod_tries_a_change_for_a_minute_and_the_copy_takes_only_what_is_proven() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&config_map(json!({"a": "1", "heap": "1g"})));
    ns.create(&sync(json!({})));
    expect_copy(&ns, json!({"a": "1", "heap": "1g"}));
    let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    ns.create(&mounting(3));
    expect_counts(&ns, [3, 3, 0, 0]);
    ns.expect_condition(KIND, "Ready", "Synced", "");

    ns.patch(KIND, json!({"spec": {"canary": null}}));
    change(&ns, json!({"a": "2", "heap": "2g"}));
    ns.expect_condition(
        KIND,
        "Ready",
        "Syncing",
        "The canary, web-0, must take this version and stay ready until",
    );
    // It starts again with the old heap, whatever the ConfigMap says by now.
    restart(&ns, "web-1");
    expect_counts(&ns, [3, 1, 0, 0]);
    expect_copy(&ns, json!({"a": "1", "heap": "1g"}));
    ns.patch(KIND, json!({"spec": {"canary": {"holdSeconds": 0}}}));
    expect_copy(&ns, json!({"a": "2", "heap": "2g"}));
    ns.expect_condition(KIND, "RestartRequired", "RestartKeysChanged", "web-0, web-1, web-2");

    ns.delete(KIND, "web");
    eventually_eq("its owners", json!("ConfigMap"), || {
        ns.get("ConfigMap", "web-proven")["metadata"]["ownerReferences"][0]["kind"].take()
    });

    // Made again, it has no status, and no pod to try a change on.
    ns.scale("StatefulSet", 0);
    eventually_eq("the pods", 0, || ns.list("Pod").len());
    ns.patch("ConfigMap", json!({"data": {"a": "untried"}}));
    ns.create(&sync(json!({})));
    ns.expect_condition(KIND, "Ready", "NoMatchingPod", "");
    expect_copy(&ns, json!({"a": "2", "heap": "2g"}));
}

#[test]
fn the_operator_overwrites_no_other_config_map() {
    let ns = Namespace::new(&EXTENDED);
    let theirs =
        with(config_map(json!({"a": "theirs"})), json!({"metadata": {"name": "web-proven"}}));
    for object in [&theirs, &config_map(json!({"a": "1"})), &mounting(1), &sync(json!({}))] {
        ns.create(object);
    }
    ns.expect_condition(KIND, "Ready", "CopyFailed", "is not this ConfigSync's");
    expect_copy(&ns, json!({"a": "theirs"}));
    let operator = "--as=system:serviceaccount:workload-spread:workload-spread-operator";
    let refusal = ns.kubectl(&["create", "configmap", "other", operator]).unwrap_err();
    assert!(refusal.contains("may write only the ConfigMaps that hold"), "{refusal}");
}

#[test]
fn the_pods_that_a_wider_selector_adds_have_a_canary_of_their_own() {
    let ns = Namespace::new(&EXTENDED);
    for app in ["web", "other"] {
        ns.create(&named_workload(app, "StatefulSet", 4));
        ns.await_ready(app, 4);
    }
    let servers = Servers::start(&ns, 8080, |call| {
        reply(if call.pod.starts_with("web") { 200 } else { 500 }, "")
    });
    ns.create(&config_map(json!({"a": "1"})));
    ns.create(&sync(json!({"canary": {"pods": null, "holdSeconds": 0}})));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    let both = json!([{"key": "app", "operator": "In", "values": ["web", "other"]}]);
    ns.patch(KIND, json!({"spec": {"selector": {"matchLabels": null, "matchExpressions": both}}}));
    ns.expect_condition(KIND, "Ready", "HookFailed", "3 more pod(s) are not called");
    servers.await_calls("", 2);
    assert_eq!(BTreeSet::from_iter(servers.calls("").into_iter().map(|call| call.pod)).len(), 5);
}

#[test]
fn a_change_that_reaches_no_pod_is_neither_synced_nor_progress() {
    let ns = Namespace::new(&EXTENDED);
    // Its rollout stops at the first new pod.
    let slow = json!({"spec": {"minReadySeconds": 3600, "progressDeadlineSeconds": 7200}});
    ns.create(&with(workload("Deployment", 1), slow));
    let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    let ready =
        json!({"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    ns.patch_status("Pod", &ns.await_ready("web", 1)[0].id.name, json!({"conditions": [ready]}));
    ns.expect("Deployment", "/status/availableReplicas", json!(1));
    ns.create(&config_map(json!({"a": "1"})));
    ns.create(&sync(json!({})));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    ns.patch("ConfigMap", json!({"binaryData": {"keystore": "AA=="}}));
    ns.expect_condition(KIND, "Ready", "RestartRequired", "the change of (binaryData)");

    ns.patch(KIND, json!({"spec": {"onRestartKeys": "Rollout"}}));
    ns.expect_condition(KIND, "Ready", "Restarting", "1 pod(s)");
    ns.patch("Deployment", json!({"spec": {"template": {"metadata": {"annotations": null}}}}));
    ns.expect_condition(KIND, "Ready", "CannotRestart", "someone has reverted the restart");
    assert_eq!(
        ns.get("Deployment", "web")["spec"]["template"]["metadata"]["annotations"],
        Value::Null
    );
}

#[test]
fn a_reply_that_takes_long_to_search_holds_up_no_reconcile() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    ns.create(&workload("Deployment", 1));
    let servers = Servers::start(&ns, 8080, |_| reply(200, "a".repeat(1_000_000)));
    ns.create(&config_map(json!({"a": "1"})));
    let steps = json!([{"path": "/", "expect": vec![json!({"matches": r"\w{1,400} state"}); 32]}]);
    ns.create(&sync(json!({"hook": {"steps": steps}})));
    servers.await_calls("", 1);
    // Had the search held the thread, the call would have ended first.
    ns.patch(KIND, json!({"spec": {"restartKeys": null}}));
    ns.expect(KIND, "/status/observedGeneration", json!(2));
    assert_eq!(sandbox.product.operator().metric("hook_calls_total", &[]), 0.0);
}
