//! What each pod is sent, and when.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{object, with, workload},
    servers::{Servers, reply},
};

use super::{EXTENDED, assert_settled};
use crate::exclusive::exclusive;

pub const KIND: &str = "ConfigSync";

/// Without the canary, whose hold takes a minute.
pub fn sync(spec: Value) -> Value {
    let hook = json!({"port": 8080, "steps": [{"method": "PATCH", "path": "/config", "body": "${changes}"}]});
    object(
        KIND,
        with(
            json!({"configMap": "web", "selector": {"matchLabels": {"app": "web"}}, "restartKeys": ["heap"], "canary": {"pods": 0}, "hook": hook}),
            spec,
        ),
    )
}

pub fn config_map(data: Value) -> Value {
    with(object("ConfigMap", Value::Null), json!({"data": data}))
}

/// Changes the ConfigMap, and waits until the status is about the change.
pub fn change(ns: &Namespace<'_>, data: Value) {
    let version =
        ns.patch("ConfigMap", json!({"data": data}))["metadata"]["resourceVersion"].take();
    ns.expect(KIND, "/status/configMapVersion", version);
}

#[track_caller]
pub fn expect_counts(ns: &Namespace<'_>, expected: [u64; 4]) {
    eventually_eq("matched, updated, notReady and failed", expected.map(Some), || {
        let status = ns.get(KIND, "web")["status"].take();
        ["matched", "updated", "notReady", "failed"].map(|count| status[count].as_u64())
    });
}

pub fn restart(ns: &Namespace<'_>, pod: &str) {
    let status = json!({"name": "main", "restartCount": 1, "ready": true, "image": "app:1", "imageID": "", "state": {"running": {}}});
    ns.patch_status("Pod", pod, json!({"containerStatuses": [status]}));
}

#[test]
fn every_pod_ends_with_the_whole_configuration_whatever_it_missed() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    ns.create(&workload("StatefulSet", 3));
    ns.await_ready("web", 3);
    // What each pod holds. The one that is failing applies a change and then reports an error.
    let (held, failing) =
        (Arc::new(Mutex::new(BTreeMap::<String, Value>::new())), Arc::new(Mutex::new("")));
    let (pods, fails) = (held.clone(), failing.clone());
    let servers = Servers::start(&ns, 8080, move |call| {
        json_patch::merge(pods.lock().entry(call.pod.clone()).or_default(), &call.json());
        reply(if call.pod == *fails.lock() { 500 } else { 200 }, "")
    });
    let last_to =
        |pod: &str| servers.calls("").into_iter().rfind(|call| call.pod == pod).unwrap().json();
    let assert_all_hold = |count: u64, expected: Value| {
        expect_counts(&ns, [count, count, 0, 0]);
        assert_eq!(Vec::from_iter(held.lock().values()), vec![&expected; count as usize]);
    };
    ns.create(&config_map(json!({"a": "1", "b": "1", "c": "1"})));
    ns.create(&sync(json!({})));
    assert_all_hold(3, json!({"a": "1", "b": "1", "c": "1"}));

    ns.set_ready("web-1", false);
    for data in [json!({"a": "2"}), json!({"b": null})] {
        change(&ns, data);
        expect_counts(&ns, [3, 2, 1, 0]);
    }
    ns.expect_condition(KIND, "Ready", "PodsNotReady", "1 pod(s)");
    assert_eq!(last_to("web-0"), json!({"b": null}));
    // The snapshot of its version must outlive the controller.
    sandbox.product.kill_controller(&sandbox);
    sandbox.product.start_controller(&sandbox);
    ns.set_ready("web-1", true);
    assert_all_hold(3, json!({"a": "2", "c": "1"}));
    assert_eq!(last_to("web-1").get("b"), Some(&Value::Null));

    *failing.lock() = "web-0";
    change(&ns, json!({"d": "1"}));
    expect_counts(&ns, [3, 2, 0, 1]);
    // The other pods prove the version, and the failure must outlast the update of the copy.
    eventually_eq("the proven copy", json!("1"), || {
        ns.get("ConfigMap", "web-proven")["data"]["d"].take()
    });
    assert_eq!(
        ns.get(KIND, "web")["status"]["failures"],
        json!([{"pod": "web-0", "step": 0, "httpStatus": 500, "message": "step 0: the answer was HTTP 500"}])
    );
    let status = ns.kubectl(&["spread", "status"]).unwrap();
    assert!(status.contains("2/3  ██░\n    web-0  step 0: the answer was HTTP 500"), "{status}");
    change(&ns, json!({"d": null}));
    *failing.lock() = "";
    assert_all_hold(3, json!({"a": "2", "c": "1"}));

    held.lock().remove("web-2");
    restart(&ns, "web-2");
    ns.scale("StatefulSet", 4);
    eventually_eq("the configured pods", 4, || held.lock().len());
    assert_all_hold(4, json!({"a": "2", "c": "1"}));
    eventually_eq("the snapshots", 1, || {
        ns.api
            .list(&format!(
                "{}?labelSelector={}",
                ns.path("ControllerRevision", ""),
                marks::CONFIG_SYNC
            ))
            .len()
    });

    ns.patch("ConfigMap", json!({"metadata": {"annotations": {"touched": "yes"}}}));
    let (version, calls) =
        (ns.get(KIND, "web")["status"]["configMapVersion"].take(), servers.calls("").len());
    assert_settled(&ns, KIND);
    assert_eq!(
        (ns.get(KIND, "web")["status"]["configMapVersion"].take(), servers.calls("").len()),
        (version, calls)
    );
}

#[test]
fn a_restart_key_is_reported_and_never_pushed() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&sync(json!({})));
    ns.expect_condition(KIND, "Ready", "ConfigMapNotFound", "ConfigMap web does not exist");
    ns.create(&config_map(json!({"a": "1", "heap": "1g"})));
    ns.expect_condition(KIND, "Ready", "NoMatchingPod", "No pod matches the selector");
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    ns.create(&workload("StatefulSet", 1));
    ns.expect_condition(KIND, "Ready", "Synced", "");

    ns.patch("ConfigMap", json!({"data": {"heap": "2g"}}));
    ns.expect_condition(
        KIND,
        "RestartRequired",
        "RestartKeysChanged",
        "A change of heap takes a restart of web-0",
    );
    ns.expect_event("RestartRequired", "heap");
    assert_eq!(
        Vec::from_iter(servers.calls("").iter().map(|call| call.json())),
        [json!({"a": "1"})]
    );
    restart(&ns, "web-0");
    ns.expect_condition(KIND, "RestartRequired", "NoRestartNeeded", "");

    // A key that is listed later counts too, and for a pod that is not ready.
    ns.expect_condition(KIND, "Ready", "Synced", "");
    ns.set_ready("web-0", false);
    ns.patch(KIND, json!({"spec": {"restartKeys": ["heap", "late"]}}));
    eventually_eq("the key is noted", true, || {
        ns.get("Pod", "web-0")["metadata"]["annotations"].to_string().contains("late")
    });
    ns.patch("ConfigMap", json!({"data": {"late": "1"}}));
    ns.expect_condition(KIND, "RestartRequired", "RestartKeysChanged", "A change of late");
}

#[test]
fn a_snapshot_that_cannot_be_stored_is_reported() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&object("ResourceQuota", json!({"hard": {"count/controllerrevisions.apps": "0"}})));
    ns.expect("ResourceQuota", "/status/used", json!({"count/controllerrevisions.apps": "0"}));
    ns.create(&config_map(json!({"a": "1"})));
    ns.create(&sync(json!({})));
    ns.expect_condition(KIND, "Ready", "ReconcileFailed", "exceeded quota");
    ns.delete("ResourceQuota", "web");
    ns.expect_condition(KIND, "Ready", "NoMatchingPod", "");
}

#[test]
fn values_arrive_as_text_in_the_pods_of_one_subset() {
    const AWKWARD: &str = "say \"${pod.ip}\"\n\t& a\\b/../ü";
    let ns = Namespace::spreading(&EXTENDED, "Deployment", "1 -", 3, "1/2");
    let servers = Servers::start(&ns, 8080, |call| {
        reply(200, if call.path == "/raw" { &call.body } else { "" })
    });
    let steps = json!([
        {"method": "POST", "path": "/json/${unit}", "body": r#"{"in": "<${config.text}>", "bare": ${config.text}, "all": ${config}}"#},
        {"method": "POST", "path": "/form?q=${config.text}", "contentType": "application/x-www-form-urlencoded", "body": "v=${config.text}"},
        {"method": "POST", "path": "/raw", "body": "${config.text}", "expect": [{"matches": "^${config.text}$"}]},
    ]);
    ns.create(&config_map(json!({"text": AWKWARD})));
    ns.create(&sync(
        json!({"selector": {"matchLabels": {marks::SUBSET: "a"}}, "hook": {"steps": steps}}),
    ));
    ns.expect_condition(KIND, "Ready", "Synced", "");

    let [json, form, raw] = servers.calls("").try_into().unwrap();
    assert_eq!(
        (&*json.path, json.json()),
        (
            "/json/a",
            json!({"in": format!("<{AWKWARD}>"), "bare": AWKWARD, "all": {"text": AWKWARD}})
        )
    );
    let encoded = "say%20%22%24%7Bpod.ip%7D%22%0A%09%26%20a%5Cb%2F..%2F%C3%BC";
    assert_eq!(
        [form.path, form.body, raw.body],
        [format!("/form?q={encoded}"), format!("v={encoded}"), AWKWARD.into()]
    );
    assert_eq!(raw.pod, ns.pods_in("a")[0].id.name);
}
