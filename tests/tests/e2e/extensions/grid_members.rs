//! A grid's members go only drained, and only while the rest can carry them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{object, with},
    servers::{Servers, reply},
};

use super::{
    EXTENDED, front_end,
    grid::{KIND, add_site, expect_units, grid, units},
    grid_drains::draining,
};

/// Servers whose drains pass once the flag is set.
pub fn gated(ns: &Namespace<'_>) -> (Servers, Arc<AtomicBool>) {
    let is_open = Arc::new(AtomicBool::new(false));
    let open = is_open.clone();
    let passes = move |path: &str| path.starts_with("/undo") || open.load(Ordering::Relaxed);
    (
        Servers::start(ns, 8080, move |call| reply(if passes(&call.path) { 200 } else { 503 }, "")),
        is_open,
    )
}

pub fn nowhere() -> Value {
    json!({"spec": {"nodeSelector": {"no": "node"}}})
}

pub fn size(ns: &Namespace<'_>, set: &str) -> Value {
    ns.get("StatefulSet", set)["spec"]["replicas"].take()
}

pub fn pods(servers: &Servers, path: &str) -> Vec<String> {
    let mut pods: Vec<_> = servers.calls(path).into_iter().map(|call| call.pod).collect();
    pods.dedup();
    pods
}

fn cordon(ns: &Namespace<'_>, node: &str, is_cordoned: bool) {
    let path = format!("/api/v1/nodes/{}-{node}", ns.name);
    ns.api.patch(&path, &json!({"spec": {"unschedulable": is_cordoned}})).unwrap();
}

#[test]
fn a_member_whose_pod_is_evicted_in_mid_drain_stays_until_its_namesake_is_drained() {
    let ns = Namespace::new(&EXTENDED);
    add_site(&ns, "a", "a");
    ns.create(&draining(json!({"nodeLabel": ns.name})));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    let (servers, is_open) = gated(&ns);
    let resize = |replicas| ns.patch(KIND, json!({"spec": {"template": {"replicas": replicas}}}));

    // Members that never ran need no drain.
    cordon(&ns, "a", true);
    resize(4);
    eventually_eq("the pods", 3, || ns.pods().len());
    resize(1);
    assert_eq!(servers.await_calls("/drain", 1).pod, "web-a-1");

    ns.evict("web-a-1").unwrap();
    ns.patch(KIND, json!({"spec": {"drain": {"timeoutSeconds": 2}}}));
    ns.expect_condition(KIND, "Ready", "DrainTimedOut", "may hold data, and has no running pod");
    assert_eq!(size(&ns, "web-a"), 2);
    is_open.store(true, Ordering::Relaxed);
    let calls = servers.calls("/drain").len();
    cordon(&ns, "a", false);
    expect_units(&ns, "a Ready 1/1; 1 1 1");
    assert!(servers.calls("/drain").len() > calls);
}

#[test]
fn the_members_of_a_lost_site_are_reported_to_a_service_hook() {
    let ns = Namespace::new(&EXTENDED);
    front_end(&ns, "front");
    ["a", "b"].into_iter().for_each(|site| add_site(&ns, site, site));
    let drain = json!({"service": "front", "port": 8080, "steps": [{"path": "/drop/${pod.fqdn}"}]});
    ns.create(&grid(json!({"nodeLabel": ns.name, "drain": drain})));
    expect_units(&ns, "a Ready 2/2; b Ready 2/2; 2 2 2");
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));

    // The first is made again and stays pending, which keeps the second from being made.
    ns.api.delete(&format!("/api/v1/nodes/{}-b", ns.name)).unwrap();
    ["web-b-0", "web-b-1"].into_iter().for_each(|pod| ns.delete("Pod", pod));
    eventually_eq("the ready pods of b", json!(0), || {
        ns.get(KIND, "web")["status"]["units"][1]["readyReplicas"].take()
    });
    ns.patch(KIND, json!({"spec": {"removeVanishedAfterSeconds": 0}}));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    let mut dropped: Vec<_> = servers.calls("").into_iter().map(|call| call.path).collect();
    dropped.dedup();
    let fqdn = |pod| format!("/drop/{pod}.web-b-headless.{}.svc.cluster.local", ns.name);
    assert_eq!(dropped, ["web-b-1", "web-b-0"].map(fqdn));
}

#[test]
fn scaling_a_unit_by_hand_is_refused_with_the_fix() {
    let ns = Namespace::new(&EXTENDED);
    ns.create(&draining(json!({})));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
    for edit in [
        "scale sts web-a --replicas=0",
        "scale sts web-a --replicas=3",
        r#"patch sts web-a -p {"spec":{"replicas":1}}"#,
        r#"patch sts web-a -p {"spec":{"ordinals":{"start":2}}}"#,
    ] {
        let args: Vec<_> = edit.split(' ').chain(["--dry-run=server"]).collect();
        let refusal = eventually(edit, || ns.kubectl(&args).err().ok_or(String::new()));
        assert!(refusal.contains("StatefulGrid web sets the size of web-a"), "{refusal}");
    }
    ns.create(&spread_tests::manifests::named_workload("other", "StatefulSet", 0));
    ns.kubectl(&["scale", "sts", "other", "--replicas=1"]).unwrap();
}

#[test]
fn a_template_that_cannot_be_scheduled_costs_no_more_than_the_budget_and_is_reverted() {
    for make in [draining, grid] {
        let ns = Namespace::new(&EXTENDED);
        ns.create(&make(json!({"units": units(&["a", "b", "c"]), "template": {"replicas": 1}, "maxUpdatingUnits": 3})));
        ns.await_ready("web", 3);
        ns.create(&object(
            "PodDisruptionBudget",
            json!({"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}}),
        ));
        ns.expect("PodDisruptionBudget", "/status/disruptionsAllowed", json!(1));
        let servers = Servers::start(&ns, 8080, |_| reply(200, ""));

        ns.patch(KIND, json!({"spec": {"template": {"template": nowhere()}}}));
        ns.expect("PodDisruptionBudget", "/status/currentHealthy", json!(2));
        ns.expect_condition(
            KIND,
            "Ready",
            "UnitBlocked",
            "would violate the pod's disruption budget",
        );
        assert!(pods(&servers, "/drain").len() <= 1, "no pod is drained that cannot go");
        ns.patch(
            KIND,
            json!({"spec": {"template": {"template": {"spec": {"nodeSelector": null}}}}}),
        );
        expect_units(&ns, "a Ready 1/1; b Ready 1/1; c Ready 1/1; 3 3 3");
        assert_eq!((servers.record().gone.len(), servers.record().fewest_ready), (1, Some(2)));
    }
}

#[test]
fn a_unit_goes_only_once_its_successor_is_ready() {
    for make in [draining, grid] {
        let ns = Namespace::new(&EXTENDED);
        ns.create(&make(json!({"units": units(&["blue"])})));
        expect_units(&ns, "blue Ready 2/2; 1 1 1");
        let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
        ns.patch(KIND, json!({"spec": {"units": [{"name": "green", "patch": nowhere()}]}}));
        ns.expect_condition(
            KIND,
            "Ready",
            "UnitBlocked",
            "Unit blue: it goes once the units that stay are ready, which green is not",
        );
        assert!(servers.calls("").is_empty() && size(&ns, "web-blue") == 2);

        ns.patch(KIND, json!({"spec": {"units": units(&["teal"])}}));
        expect_units(&ns, "teal Ready 2/2; 1 1 1");
        assert!(servers.record().fewest_ready >= Some(2));
    }
}

#[test]
fn a_drain_is_undone_while_a_member_that_stays_is_down_and_when_its_commit_is_reverted() {
    let ns = Namespace::new(&EXTENDED);
    let plain = grid(json!({"units": units(&["a"]), "template": {"replicas": 3}}));
    ns.apply(&plain).unwrap();
    expect_units(&ns, "a Ready 3/3; 1 1 1");
    let (servers, _) = gated(&ns);
    ns.apply(&draining(json!({"template": {"replicas": 2}}))).unwrap();
    servers.await_calls("/drain", 1);

    ns.set_ready("web-a-0", false);
    ns.expect_condition(
        KIND,
        "Ready",
        "UnitBlocked",
        "web-a-2 goes once the pods that stay are ready; 1 of 2 are",
    );
    assert_eq!(pods(&servers, "/undo"), ["web-a-2"]);
    ns.set_ready("web-a-0", true);
    servers.await_calls("/drain", 1);

    ns.apply(&plain).unwrap();
    expect_units(&ns, "a Ready 3/3; 1 1 1");
    assert_eq!(servers.calls("").pop().unwrap().path, "/undo");
    assert!(servers.record().gone.is_empty());
    ns.expect(KIND, "/metadata/annotations/workloadspread.io~1drained-with", Value::Null);
}

#[test]
fn a_unit_that_has_lost_its_nodes_does_not_count_as_updated() {
    let ns = Namespace::new(&EXTENDED);
    ["a", "b"].into_iter().for_each(|site| add_site(&ns, site, site));
    ns.create(&grid(json!({"nodeLabel": ns.name, "template": {"replicas": 1}})));
    expect_units(&ns, "a Ready 1/1; b Ready 1/1; 2 2 2");
    let label = |value: Value| {
        let labels = json!({"metadata": {"labels": {&ns.name: value}}});
        ns.api.patch(&format!("/api/v1/nodes/{}-b", ns.name), &labels).unwrap()
    };
    label(Value::Null);
    eventually_eq("b has vanished", true, || {
        ns.get(KIND, "web")["status"]["units"][1]["vanishedSince"].is_string()
    });
    ns.patch(
        KIND,
        json!({"spec": {"template": {"template": {"metadata": {"labels": {"release": "2"}}}}}}),
    );
    ns.expect_condition(KIND, "Ready", "UnitBlocked", "Unit b: it keeps an old template");
    ns.expect(KIND, "/status/units/1/updatedReplicas", json!(0));
    label(json!("b"));
    expect_units(&ns, "a Ready 1/1; b Ready 1/1; 2 2 2");
    assert!(ns.pods().iter().all(|pod| pod.labels.contains_key("release")));
}

#[test]
fn a_grid_that_is_applied_again_adopts_the_units_that_it_names() {
    let ns = Namespace::new(&EXTENDED);
    let both = draining(json!({"units": units(&["a", "b"])}));
    ns.create(&both);
    expect_units(&ns, "a Ready 2/2; b Ready 2/2; 2 2 2");
    let before = ns.uids();
    ns.kubectl(&["delete", "statefulgrid", "web", "--cascade=orphan"]).unwrap();

    let (servers, _) = gated(&ns);
    ns.create(&with(both, json!({"spec": {"units": [{"name": "a", "replicas": 1}]}})));
    assert_eq!(servers.await_calls("/drain", 1).pod, "web-a-1");
    let owners = |kind, name| ns.get(kind, name)["metadata"]["ownerReferences"][0]["kind"].clone();
    assert_eq!(
        [
            owners("StatefulSet", "web-a"),
            owners("Service", "web-a"),
            owners("StatefulSet", "web-b")
        ],
        [json!(KIND), json!(KIND), Value::Null]
    );
    assert_eq!(ns.uids(), before);
    ns.delete(KIND, "web");
}
