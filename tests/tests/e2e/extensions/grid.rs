//! A grid's units, with the real StatefulSet controller.

use serde_json::{Value, json};
use spread_core::{api::marks, grid::set_name};
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{example, named_workload, object, with, workload},
    sandbox::UNREADY,
};

use super::{EXTENDED, assert_settled, front_end, service};
use crate::exclusive::exclusive;

pub const KIND: &str = "StatefulGrid";

/// A grid named `web` whose pods may run on reserved nodes.
pub fn grid(spec: Value) -> Value {
    let pod = with(
        workload("StatefulSet", 0)["spec"]["template"].take(),
        json!({"spec": {"tolerations": [{"key": "reserved", "operator": "Exists"}]}}),
    );
    object(
        KIND,
        with(
            json!({"template": {"replicas": 2, "template": pod}, "service": {"ports": [{"port": 80}]}}),
            spec,
        ),
    )
}

pub fn units(names: &[&str]) -> Value {
    names.iter().map(|name| json!({"name": name})).collect()
}

/// Adds a node whose label, named after the namespace, has this value.
pub fn add_site(ns: &Namespace<'_>, node: &str, value: &str) {
    ns.sandbox().add_node(
        &format!("{}-{node}", ns.name),
        json!({&ns.name: value}),
        json!([{"key": "reserved", "effect": "NoSchedule"}]),
    );
}

/// Waits for each unit's phase and ready pods, and the totals, as in `a Ready 2/2; 1 1 1`.
#[track_caller]
pub fn expect_units(ns: &Namespace<'_>, expected: &str) {
    eventually_eq("the units", expected, || {
        let Value::Object(mut grid) = ns.get(KIND, "web") else { panic!() };
        let status = grid
            .remove("status")
            .filter(|status| status["observedGeneration"] == grid["metadata"]["generation"])
            .unwrap_or_default();
        let unit = |unit: &Value| {
            format!(
                "{} {} {}/{}; ",
                unit["name"], unit["phase"], unit["readyReplicas"], unit["replicas"]
            )
        };
        let units: String = status["units"].as_array().into_iter().flatten().map(unit).collect();
        format!(
            "{units}{} {} {}",
            status["unitCount"], status["availableUnits"], status["readyUnits"]
        )
        .replace('"', "")
    });
}

pub fn names(ns: &Namespace<'_>, kind: &str) -> Vec<String> {
    ns.list(kind).iter().map(|object| object["metadata"]["name"].as_str().unwrap().into()).collect()
}

#[test]
fn each_label_value_gets_a_unit_on_its_own_nodes() {
    let ns = Namespace::new(&EXTENDED);
    add_site(&ns, "1", "north");
    let named = json!([{"name": "north", "replicas": 1, "patch": {"spec": {"containers": [{"name": "main", "image": "app:north"}]}}}]);
    ns.create(&grid(json!({"nodeLabel": ns.name, "units": named})));
    expect_units(&ns, "north Ready 1/1; 1 1 1");
    add_site(&ns, "2", "South_East");
    expect_units(&ns, "South_East Ready 2/2; north Ready 1/1; 2 2 2");

    for (unit, node, image, count) in
        [("north", "1", "app:north", 1), ("South_East", "2", "app:1", 2)]
    {
        let set = set_name("web", unit);
        for service in [set.clone(), format!("{set}-headless")] {
            let selector = ns.get("Service", &service)["spec"]["selector"].take();
            assert_eq!(selector, json!({marks::GRID: "web", marks::UNIT: unit}));
        }
        let pods =
            ns.api.list(&format!("{}?labelSelector={}%3D{unit}", ns.path("Pod", ""), marks::UNIT));
        let places: Vec<_> = pods
            .iter()
            .map(|pod| json!([pod["spec"]["nodeName"], pod["spec"]["containers"][0]["image"]]))
            .collect();
        assert_eq!(places, vec![json!([format!("{}-{node}", ns.name), image]); count]);
    }
    let status = ns.kubectl(&["spread", "status"]).unwrap();
    assert!(
        status.contains("2 of 2 units ready") && status.contains("north       1/1  █   Ready"),
        "{status}"
    );

    for (change, reason) in [
        (json!({"units": units(&["a", "a"])}), "spec.units[1].name: \"a\" is used twice"),
        (json!({"units": units(&["a b"])}), "\"a b\" is not a label value"),
        (json!({"nodeLabel": "other"}), "spec.nodeLabel: cannot change"),
        (
            json!({"template": {"volumeClaimTemplates": [{"metadata": {"name": "data"}}]}}),
            "spec.template.volumeClaimTemplates: cannot change",
        ),
    ] {
        let refusal = ns.api.patch(&ns.path(KIND, "web"), &json!({"spec": change})).unwrap_err();
        assert!(refusal.message.contains(reason), "{refusal:?}");
    }
}

#[test]
fn the_edge_example_waits_for_its_nodes() {
    let ns = Namespace::new(&EXTENDED);
    assert_eq!(
        ns.apply(&with(example("grid/edge-sites").remove(0), json!({"metadata": {"name": "web"}})))
            .unwrap(),
        ""
    );
    expect_units(&ns, "headquarters Scaling 0/3; 1 0 0");
    assert_eq!(names(&ns, "Service"), ["web-headquarters", "web-headquarters-headless"]);
}

#[test]
fn nothing_is_created_before_its_dependencies_and_a_missing_secret_is_named() {
    let ns = Namespace::new(&EXTENDED);
    let volumes = json!({"template": {"spec": {"volumes": [{"name": "keys", "secret": {"secretName": "keys"}}]}}});
    ns.create(&grid(
        json!({"units": units(&["a"]), "dependsOn": ["frontend"], "template": volumes}),
    ));
    ns.expect_condition(KIND, "Ready", "WaitingForDependency", "Service frontend does not exist");
    ns.create(&service("frontend", json!({})));
    ns.expect_condition(
        KIND,
        "Ready",
        "WaitingForDependency",
        "Service frontend selects no ready pod",
    );
    expect_units(&ns, "a Waiting 0/2; 1 0 0");
    assert_eq!([names(&ns, "StatefulSet"), names(&ns, "Service")], [vec![], vec!["frontend"]]);

    ns.delete("Service", "frontend");
    front_end(&ns, "frontend");
    ns.expect_condition(
        KIND,
        "Ready",
        "UnitFailed",
        "Unit a: its pods need Secret keys, which does not exist",
    );
    ns.create(&json!({"kind": "Secret", "metadata": {"name": "keys"}}));
    expect_units(&ns, "a Ready 2/2; 1 1 1");
}

#[test]
fn changes_reach_every_unit_edits_are_repaired_and_a_settled_grid_is_quiet() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    let foreign = ns.create(&named_workload("web-c", "StatefulSet", 0));
    ns.create(&grid(json!({"units": units(&["a", "b", "c"]), "maxUpdatingUnits": "100%"})));
    expect_units(&ns, "a Ready 2/2; b Ready 2/2; c Failed 0/2; 3 2 2");
    ns.expect_condition(
        KIND,
        "Ready",
        "UnitFailed",
        "StatefulSet web-c exists and is not this grid's",
    );
    assert_eq!(ns.get("StatefulSet", "web-c")["spec"], foreign["spec"]);
    ns.delete("StatefulSet", "web-c");
    expect_units(&ns, "a Ready 2/2; b Ready 2/2; c Ready 2/2; 3 3 3");

    let before = ns.uids();
    ns.patch(KIND, json!({"spec": {"template": {"replicas": 3}}}));
    expect_units(&ns, "a Ready 3/3; b Ready 3/3; c Ready 3/3; 3 3 3");
    assert!(ns.uids().is_superset(&before));

    let label = |value: Value| {
        ns.patch(KIND, json!({"spec": {"template": {"template": {"metadata": {"labels": value}}}}}))
    };
    label(json!({"release": "2"}));
    expect_units(&ns, "a Ready 3/3; b Ready 3/3; c Ready 3/3; 3 3 3");
    assert!(
        ns.pods().iter().all(|pod| pod.labels.contains_key("release")),
        "never Ready by the status of the old template"
    );
    label(json!({UNREADY: "true"}));
    expect_units(&ns, "a Updating 2/3; b Updating 2/3; c Updating 2/3; 3 3 0");
    label(json!({UNREADY: null}));
    eventually_eq("the StatefulSets have seen the rollback", true, || {
        ns.list("StatefulSet")
            .iter()
            .all(|set| set["status"]["updateRevision"] == set["status"]["currentRevision"])
    });
    expect_units(&ns, "a Ready 3/3; b Ready 3/3; c Ready 3/3; 3 3 3");

    let specs = || {
        json!([
            ns.get("StatefulSet", "web-a")["spec"],
            ns.get("Service", "web-a")["spec"],
            names(&ns, "Service")
        ])
    };
    let before = specs();
    for edit in [
        "scale sts web-a --replicas=1",
        "set image sts/web-a main=other",
        "set env sts/web-a ADDED=1",
        "set selector svc/web-a other=1",
        "delete svc web-b",
    ] {
        ns.kubectl(&edit.split(' ').collect::<Vec<_>>()).unwrap();
        eventually_eq(edit, before.clone(), specs);
    }
    ns.kubectl(&["label", "sts", "web-a", &format!("{}-", marks::GRID)]).unwrap();
    eventually("the label", || {
        ns.get("StatefulSet", "web-a")["metadata"]["labels"][marks::GRID]
            .as_str()
            .map(drop)
            .ok_or(String::new())
    });
    expect_units(&ns, "a Ready 3/3; b Ready 3/3; c Ready 3/3; 3 3 3");
    ns.kubectl(&["rollout", "status", "sts/web-a"]).unwrap();
    assert_settled(&ns, KIND);
}
