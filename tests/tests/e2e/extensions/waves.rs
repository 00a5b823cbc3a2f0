//! A bad change of configuration stops early, and its revert gets through.

use std::collections::BTreeSet;

use serde_json::json;
use spread_tests::{
    Namespace,
    manifests::workload,
    sandbox::UNREADY,
    servers::{Servers, reply},
};

use super::{
    EXTENDED,
    config_sync::{KIND, change, config_map, expect_counts, sync},
};

/// Pods that fail on the value `bad`, and of which `broken` always does.
fn configured(
    size: u64,
    broken: &'static str,
    probe_seconds: u32,
) -> (Namespace<'static>, Servers) {
    let ns = Namespace::new(&EXTENDED);
    // A pod must stay ready for as long as its probe would take to fail.
    let probe =
        json!({"tcpSocket": {"port": 80}, "periodSeconds": probe_seconds, "failureThreshold": 1});
    let mut set = workload("StatefulSet", size);
    set["spec"]["template"]["spec"]["containers"][0]["readinessProbe"] = probe;
    ns.create(&set);
    ns.await_ready("web", size as usize);
    let servers = Servers::start(&ns, 8080, move |call| {
        reply(if call.pod == broken || call.body.contains("bad") { 500 } else { 200 }, "")
    });
    ns.create(&config_map(json!({"a": "1"})));
    ns.create(&sync(json!({})));
    (ns, servers)
}

fn pods_sent(servers: &Servers, text: &str) -> Vec<String> {
    let calls = servers.calls("").into_iter().filter(|call| call.body.contains(text));
    Vec::from_iter(BTreeSet::from_iter(calls.map(|call| call.pod)))
}

#[test]
fn a_setting_that_fails_reaches_two_pods_and_one_that_was_broken_blocks_none() {
    let (ns, servers) = configured(8, "web-0", 1);
    expect_counts(&ns, [8, 7, 0, 1]);
    change(&ns, json!({"a": "bad"}));
    ns.expect_condition(KIND, "Ready", "HookFailed", "; 5 more pod(s) are not called");
    servers.await_calls("", 3);
    assert_eq!(pods_sent(&servers, "bad"), ["web-0", "web-1", "web-2"]);

    change(&ns, json!({"a": "2"}));
    expect_counts(&ns, [8, 7, 0, 1]);
}

#[test]
fn a_setting_that_turns_a_pod_unready_stops_there_and_that_pod_gets_the_next() {
    let (ns, servers) = configured(4, "none", 4);
    // Back to the proven version, and on to a new one.
    for cure in ["1", "2"] {
        ns.expect_condition(KIND, "Ready", "Synced", "");
        change(&ns, json!({"a": format!("harm-{cure}")}));
        let harmed = spread_tests::eventually("the first call", || {
            pods_sent(&servers, &format!("harm-{cure}")).pop().ok_or(String::new())
        });
        ns.set_ready(&harmed, false);
        ns.expect_condition(KIND, "Ready", "PodsTurnedUnready", "; 3 more pod(s) are not called");

        // A moment of readiness proves nothing.
        ns.set_ready(&harmed, true);
        ns.expect_condition(KIND, "Ready", "PodsTurnedUnready", "A pod was unready; it goes on at");
        ns.set_ready(&harmed, false);
        ns.expect(KIND, "/status/resumeAt", json!(null));

        change(&ns, json!({"a": cure}));
        expect_counts(&ns, [4, 4, 0, 0]);
        ns.expect_condition(
            KIND,
            "Ready",
            "PodsTurnedUnready",
            &format!("{harmed} turned unready"),
        );
        let last = servers.calls("").into_iter().rfind(|call| call.pod == harmed).unwrap();
        assert_eq!(last.json(), json!({"a": cure}));
        assert_eq!(pods_sent(&servers, &format!("harm-{cure}")), [harmed.as_str()]);
        ns.set_ready(&harmed, true);
    }
}

#[test]
fn a_step_that_is_added_after_its_key_reaches_every_pod() {
    let (ns, servers) = configured(2, "none", 1);
    change(&ns, json!({"b": "late"}));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    ns.patch(KIND, json!({"spec": {"hook": {"steps": [{"path": "/b/${config.b}"}]}}}));
    ns.expect_condition(KIND, "Ready", "Synced", "");
    assert_eq!(servers.calls("/b/late").len(), 2);
}

#[test]
fn a_halt_outlasts_a_harmed_pod_whose_replacement_is_unready_too() {
    let (ns, servers) = configured(3, "none", 4);
    ns.expect_condition(KIND, "Ready", "Synced", "");
    let template = json!({"metadata": {"labels": {UNREADY: "true"}}});
    ns.patch("StatefulSet", json!({"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}, "template": template}}));
    change(&ns, json!({"a": "harm"}));
    let harmed = spread_tests::eventually("the first call", || {
        pods_sent(&servers, "harm").pop().ok_or(String::new())
    });
    ns.set_ready(&harmed, false);
    ns.expect_condition(KIND, "Ready", "PodsTurnedUnready", "revert the change");
    let old = ns.uids();
    ns.delete("Pod", &harmed);
    spread_tests::eventually_eq("its replacement", 1, || ns.uids().difference(&old).count());
    ns.patch(KIND, json!({"spec": {"restartKeys": null}}));
    ns.expect_condition(
        KIND,
        "Ready",
        "PodsTurnedUnready",
        &format!("{harmed} turned unready; 2 more"),
    );
    ns.expect(KIND, "/status/resumeAt", json!(null));
}
