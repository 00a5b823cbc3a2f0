//! A pod stays with its volumes, and a StatefulSet within its caps.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{ZONE, example, spread, subsets, term, with, workload},
    sandbox::sum_metric,
};

use super::{
    add_disk, add_volume, assert_says, await_bound, claim_spec, expect_unschedulable, spread_with,
    workload_with,
};
use crate::{SANDBOX, exclusive::exclusive};

const HOSTNAME: &str = "kubernetes.io/hostname";

fn stateful_set(size: u64) -> Value {
    let claims = json!([{"metadata": {"name": "data"}, "spec": claim_spec()}]);
    let spec = json!({"volumeClaimTemplates": claims, "podManagementPolicy": "Parallel"});
    with(workload("StatefulSet", size), json!({"spec": spec}))
}

/// A running StatefulSet without a spread, whose disks are on these nodes and are tied by this label.
fn running_on(letters: &str, key: &str) -> Namespace<'static> {
    let ns = Namespace::new(&SANDBOX);
    for (ordinal, letter) in letters.chars().enumerate() {
        let value = format!("{}-{letter}", if key == ZONE { "zone" } else { "node" });
        add_disk(&ns, &format!("data-web-{ordinal}"), term(key, &value));
    }
    await_bound(&ns);
    ns.create(&stateful_set(letters.len() as u64));
    ns.await_ready("web", letters.len());
    ns
}

/// Deletes every pod at once, and returns the subsets of the new ones once they run.
fn restart(ns: &Namespace<'_>) -> Vec<String> {
    let old = ns.uids();
    ns.pods().iter().for_each(|pod| ns.delete("Pod", &pod.id.name));
    eventually_eq("the old pods are gone", true, || ns.uids().is_disjoint(&old));
    let pods = ns.await_ready("web", old.len());
    pods.iter().map(|pod| pod.subset_in("web").unwrap_or("-").to_owned()).collect()
}

fn reason(ns: &Namespace<'_>, pod: &str) -> String {
    ns.get("Pod", pod)["metadata"]["annotations"][marks::PLACEMENT].as_str().unwrap().into()
}

fn expect_held(ns: &Namespace<'_>, count: i32) {
    eventually_eq("the pods that volumes hold", Some(count), || ns.status().volume_held_pods);
}

#[test]
fn the_three_zone_recipe_leaves_each_pod_with_its_disk() {
    for key in [ZONE, HOSTNAME] {
        let ns = running_on("bca", key);
        let target = json!({"targetRef": {"kind": "StatefulSet", "name": "web"}});
        let recipe = with(
            example("three-zones").remove(0),
            json!({"metadata": {"name": "web"}, "spec": target}),
        );
        assert_eq!(ns.apply(&recipe).unwrap(), "");
        ns.expect_counted("1/1/1");
        assert_eq!(restart(&ns), ["zone-b", "zone-c", "zone-a"]);
        assert_says(&reason(&ns, "web-0"), "zone-a cannot reach the volume of claim data-web-0");
        ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
        expect_held(&ns, 0);
    }
}

#[test]
fn volumes_win_over_any_edit_and_the_status_counts_whom_they_hold() {
    let ns = running_on("bbbc", ZONE);
    ns.create(&spread("StatefulSet", "2 1 -"));
    assert_eq!(restart(&ns), ["b", "b", "b", "c"]);
    expect_held(&ns, 2);
    ns.expect_condition(
        "WorkloadSpread",
        "Balanced",
        "ShapeDrifted",
        "2 pod(s) are held out of shape by their volumes",
    );

    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("- 0")}}));
    assert_eq!(restart(&ns), ["b", "b", "b", "-"]);
    expect_held(&ns, 4);
    assert_eq!(SANDBOX.product.controllers()[0].metric("volume_held_pods", &[&ns.name]), 4.0);
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
}

#[test]
fn a_pool_takes_a_pod_only_if_it_has_a_node_in_the_zone_of_its_disk() {
    let ns = running_on("cba", ZONE);
    let pool = |name| json!({"name": name, "requiredNodeSelectorTerm": term("pool", name)});
    let pools = json!([with(pool("on-demand"), json!({"maxReplicas": 1})), pool("spot")]);
    ns.create(&with(spread("StatefulSet", "-"), json!({"spec": {"subsets": pools}})));
    assert_eq!(restart(&ns), ["spot", "spot", "on-demand"]);
}

#[test]
fn a_pod_that_was_placed_before_its_claim_was_bound_follows_the_volume() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread("StatefulSet", "1 -"));
    ns.create(&stateful_set(1));
    expect_unschedulable(&ns, 1);
    assert_eq!(ns.pods()[0].subset_in("web"), Some("a"));
    add_volume(&ns, "data-web-0", term(ZONE, "zone-b"));
    ns.expect_shape("0/1");
    ns.expect_event("PodsRecreated", "its subset cannot reach its volumes");
}

#[test]
fn the_pods_of_a_deployment_stay_with_the_claim_that_they_share() {
    let ns = Namespace::new(&SANDBOX);
    add_disk(&ns, "shared", term(ZONE, "zone-b"));
    await_bound(&ns);
    ns.create(&spread("Deployment", "2 1 -"));
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "shared"}}]);
    ns.create(&workload_with("Deployment", 4, json!({"volumes": volumes})));
    ns.expect_shape("0/4/0");
    expect_held(&ns, 3);
}

#[test]
fn a_closure_neither_deletes_nor_turns_away_a_pod_whose_disk_is_there() {
    let ns = Namespace::new(&SANDBOX);
    add_disk(&ns, "data-web-0", term("reserved", &ns.name));
    add_disk(
        &ns,
        "data-web-1",
        json!({"matchExpressions": [{"key": HOSTNAME, "operator": "Exists"}]}),
    );
    await_bound(&ns);
    let mut adaptive = with(
        spread("StatefulSet", "2 -"),
        json!({"spec": {"scheduleStrategy": {"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 1}}}}),
    );
    adaptive["spec"]["subsets"][0]["requiredNodeSelectorTerm"] = term("reserved", &ns.name);
    adaptive["spec"]["subsets"][0]["tolerations"] =
        json!([{"key": "reserved", "operator": "Exists"}]);
    ns.create(&adaptive);
    // A node without room, so that the subset reaches both disks and takes neither pod.
    crate::reserve_node(&ns);
    let room = |pods| {
        let status = json!({"status": {"allocatable": {"pods": pods}}});
        ns.api.patch(&format!("/api/v1/nodes/{}/status", ns.name), &status).unwrap();
    };
    room("0");
    ns.create(&stateful_set(1));
    expect_unschedulable(&ns, 1);
    let first = ns.uids();
    ns.scale("StatefulSet", 2);
    ns.expect_shape("0/1 and 1 pending");
    assert!(ns.status().subset_statuses[0].is_closed_to_all());
    assert!(first.is_subset(&ns.uids()), "the older pod has waited longer, and was left alone");

    ns.delete("Pod", "web-0");
    room("9");
    ns.expect_shape("1/1");
}

#[test]
fn shifted_ordinals_exceed_no_cap() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread("StatefulSet", "2 -"));
    let parallel = json!({"spec": {"ordinals": {"start": 2}, "podManagementPolicy": "Parallel"}});
    ns.create(&with(workload("StatefulSet", 3), parallel));
    ns.expect_shape("2/1");
    ns.patch("StatefulSet", json!({"spec": {"ordinals": {"start": 0}, "replicas": 5}}));
    ns.expect_shape("2/3");
    assert_eq!(reason(&ns, "web-0"), "a is full with the pods of other ordinals");
}

#[test]
fn a_pod_without_volumes_costs_no_further_request() {
    let sandbox = exclusive();
    let namespaces = ["Deployment", "StatefulSet"]
        .map(|kind| (kind, Namespace::spreading(&sandbox, kind, "2 -", 1, "1/0")));
    namespaces.iter().for_each(|(_, ns)| ns.expect_counted("1/0"));
    eventually("the ordinals to be settled", || {
        namespaces[1].1.status().settled_ordinals.ok_or(String::new())
    });
    let requests = || {
        let metrics = sandbox.api.text("/metrics").unwrap();
        ["persistentvolumeclaims", "persistentvolumes", "nodes", "limitranges"].map(|resource| {
            let resource = format!(",resource=\"{resource}\"");
            ["GET", "LIST"].map(|verb| {
                sum_metric(
                    &metrics,
                    "apiserver_request_total",
                    &[&resource, &format!("verb=\"{verb}\"")],
                )
            })
        })
    };
    let lists = || {
        sandbox.product.webhooks().iter().map(|pod| pod.metric("pod_lists_total", &[])).sum::<f64>()
    };
    let before = (requests(), lists());
    for (kind, ns) in &namespaces {
        ns.scale(kind, 6);
        ns.expect_shape("2/4");
    }
    assert_eq!((requests(), lists()), before);
}

#[test]
fn a_pod_keeps_the_toleration_for_its_disk_while_its_node_is_replaced_and_beyond_the_cap() {
    let ns = Namespace::new(&SANDBOX);
    let add_node = |name: &str| {
        let (labels, taints) = (
            json!({"rack": ns.name, "for": ns.name}),
            json!([{"key": "db", "effect": "NoSchedule"}]),
        );
        SANDBOX.add_node(&format!("{}-{name}", ns.name), labels, taints);
    };
    add_disk(&ns, "data-web-0", term("rack", &ns.name));
    await_bound(&ns);
    let db = json!({"name": "db", "requiredNodeSelectorTerm": term("for", &ns.name), "tolerations": [{"key": "db", "operator": "Exists"}]});
    ns.create(&with(spread("StatefulSet", "-"), json!({"spec": {"subsets": [db]}})));
    ns.create(&stateful_set(1));
    expect_unschedulable(&ns, 1);
    assert_eq!(ns.pods()[0].subset_in("web"), Some("db"), "an autoscaler would not act otherwise");
    add_node("first");
    ns.expect_shape("1");

    ns.patch("WorkloadSpread", json!({"spec": {"subsets": [with(db, json!({"maxReplicas": 0}))]}}));
    assert_eq!(restart(&ns), ["db"]);
}

#[test]
fn a_claim_that_a_patch_mounts_counts_as_the_subsets() {
    let ns = Namespace::new(&SANDBOX);
    add_disk(&ns, "cache", term(ZONE, "zone-c"));
    await_bound(&ns);
    ns.create(&workload("Deployment", 0));
    let volumes = json!([{"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}}]);
    let spread =
        spread_with("Deployment", "1 1 -", json!({"patch": {"spec": {"volumes": volumes}}}));
    let expected = "and the volume of claim cache";
    assert_says(&ns.apply(&spread).unwrap(), expected);
    ns.scale("Deployment", 3);
    ns.expect_shape("1/0/2");
    ns.expect_condition("WorkloadSpread", "NodesMatched", "SubsetCannotFit", expected);
    ns.expect_condition(
        "WorkloadSpread",
        "Balanced",
        "ShapeDrifted",
        "belong in b, which is closed or has no node",
    );
}
