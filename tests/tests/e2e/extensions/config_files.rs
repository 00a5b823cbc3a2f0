//! A file's lines as parameters, the canary, and restarts through the owner.

use std::collections::BTreeSet;

use serde_json::json;
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{with, workload},
    servers::{Servers, reply},
};

use super::{
    EXTENDED,
    config_sync::{KIND, change, config_map, expect_counts, sync},
};

#[test]
fn each_changed_line_is_a_call_and_a_broken_file_calls_nobody() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&workload("Deployment", 1));
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    ns.create(&config_map(json!({"app.conf": "a = 1\nb = 2\nheap = 1g", "other": "x"})));
    let steps = json!([{"forEach": "Changed", "path": "/set/${key}/${value}"}, {"forEach": "Removed", "path": "/unset/${key}"}]);
    ns.create(&sync(
        json!({"file": {"key": "app.conf", "format": "Equals"}, "hook": {"steps": steps}}),
    ));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    ns.patch("ConfigMap", json!({"data": {"app.conf": "a = 1\nb = 'open"}}));
    ns.expect_condition(
        KIND,
        "Ready",
        "InvalidFile",
        "app.conf, line 2: has a quote that is not closed",
    );
    change(&ns, json!({"app.conf": "# Note\r\na=1\r\nc 'x/y; z'\r\nheap = 1g"}));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    let paths = Vec::from_iter(servers.calls("").into_iter().map(|call| call.path));
    assert_eq!(paths, ["/set/a/1", "/set/b/2", "/set/c/x%2Fy%3B%20z", "/unset/b"]);

    change(&ns, json!({"app.conf": "A = 1\nc 'x/y; z'\nheap = 1g"}));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    assert!(servers.calls("/unset/a").is_empty());
    ns.patch(KIND, json!({"spec": {"hook": {"steps": [steps[0]]}}}));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    change(&ns, json!({"app.conf": "A = 1\nheap = 1g"}));
    ns.expect_condition(KIND, "RestartRequired", "KeysRemoved", "No step unsets c,");
    ns.expect_condition(KIND, "Ready", "RestartRequired", "No step can push the change of c;");
}

#[test]
fn the_rest_follow_only_canaries_that_take_a_change_and_stay_ready() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&workload("StatefulSet", 5));
    ns.await_ready("web", 5);
    let servers = Servers::start(&ns, 8080, |call| {
        reply(if call.body.contains("bad") { 500 } else { 200 }, "")
    });
    let sent = |text: &str| {
        BTreeSet::from_iter(
            servers
                .calls("")
                .into_iter()
                .filter(|call| call.body.contains(text))
                .map(|call| call.pod),
        )
        .len()
    };
    ns.create(&config_map(json!({"a": "1"})));
    ns.create(&sync(json!({"canary": {"pods": 2, "holdSeconds": 0}})));
    ns.expect_condition(KIND, "Ready", "Synced", "");

    change(&ns, json!({"a": "bad"}));
    expect_counts(&ns, [5, 0, 0, 2]);
    servers.await_calls("", 2);
    ns.expect_condition(KIND, "Ready", "HookFailed", "3 more pod(s) are not called");
    ns.patch(KIND, json!({"spec": {"canary": {"holdSeconds": 3600}}}));
    change(&ns, json!({"a": "good"}));
    expect_counts(&ns, [5, 2, 0, 0]);
    ns.expect_condition(
        KIND,
        "Ready",
        "Syncing",
        "The canary, web-0, web-1, must take this version and stay ready until",
    );
    assert_eq!([sent("bad"), sent("good")], [2, 2]);
    ns.patch(KIND, json!({"spec": {"canary": {"holdSeconds": 1}}}));
    expect_counts(&ns, [5, 5, 0, 0]);
}

#[test]
fn a_restart_key_rolls_each_owner_once_and_a_pod_without_one_is_reported() {
    let ns = Namespace::new(&EXTENDED);
    let deployment = ns.create(&workload("Deployment", 2));
    ns.create(&workload("StatefulSet", 2));
    ns.create(&json!({"kind": "Pod", "metadata": {"name": "bare", "labels": {"app": "web"}}, "spec": deployment["spec"]["template"]["spec"]}));
    ns.await_ready("web", 5);
    let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    ns.create(&config_map(json!({"a": "1", "heap": "1g"})));
    ns.create(&sync(json!({"onRestartKeys": "Rollout"})));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    let old = ns.uids();

    ns.patch("ConfigMap", json!({"data": {"heap": "2g"}}));
    ns.expect_condition(
        KIND,
        "Ready",
        "CannotRestart",
        "Pod bare needs a restart, and no Deployment",
    );
    ns.delete("Pod", "bare");
    eventually_eq("new pods", (true, 4), || (ns.uids().is_disjoint(&old), ns.uids().len()));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    let generations = ["Deployment", "StatefulSet"]
        .map(|kind| ns.get(kind, "web")["metadata"]["generation"].take());
    assert_eq!(generations, [2, 2]);
}

#[test]
fn the_revert_of_a_restart_key_spares_the_pods_that_never_had_it() {
    let ns = Namespace::new(&EXTENDED);
    // Its rollout stops at the first new pod.
    ns.create(&with(
        workload("Deployment", 2),
        json!({"spec": {"minReadySeconds": 3600, "progressDeadlineSeconds": 7200}}),
    ));
    let _servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    for pod in ns.await_ready("web", 2) {
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"});
        ns.patch_status("Pod", &pod.id.name, json!({"conditions": [ready]}));
    }
    ns.expect("Deployment", "/status/availableReplicas", json!(2));
    ns.create(&config_map(json!({"a": "1", "heap": "1g"})));
    ns.create(&sync(json!({"onRestartKeys": "Rollout"})));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    let old = ns.uids();
    ns.patch("ConfigMap", json!({"data": {"heap": "huge"}}));
    expect_counts(&ns, [3, 3, 0, 0]);
    ns.patch("ConfigMap", json!({"data": {"heap": "1g"}}));
    eventually_eq("the pods", old, || ns.uids());
    ns.expect_condition(KIND, "Ready", "Synced", "");
}
