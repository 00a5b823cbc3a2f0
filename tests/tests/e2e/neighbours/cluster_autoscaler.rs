//! The hard constraint that pending pods get for the cluster autoscaler, against the real scheduler.

use serde_json::json;
use spread_core::objects::Pod;
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{ZONE, spread, term, with, workload},
    sandbox::node,
};

use crate::exclusive::exclusive;

fn add_node(ns: &Namespace<'_>, zone: &str, room: usize) {
    let mut node = node(
        &format!("new-{zone}"),
        json!({"pool": "new", ZONE: format!("zone-{zone}")}),
        json!([]),
    );
    node["status"]["allocatable"]["pods"] = json!(room.to_string());
    ns.api.create("/api/v1/nodes", &node).unwrap();
}

fn on(pods: &[Pod], zone: &str) -> usize {
    pods.iter().filter(|pod| pod.node == Some(format!("new-{zone}"))).count()
}

/// Twelve pods wait with the hard constraint, for a pool that has no node.
fn waiting(ns: &Namespace<'_>) {
    let subsets = json!([{"name": "new", "requiredNodeSelectorTerm": term("pool", "new")}]);
    let spec = json!({"subsets": subsets, "balanceAcross": {"topologyKey": ZONE}});
    ns.create(&with(spread("Deployment", "-"), json!({"spec": spec})));
    ns.create(&workload("Deployment", 12));
    eventually_eq("the pods with a hard constraint", 12, || {
        ns.pods().iter().filter(|pod| pod.requires_balance && pod.is_unschedulable()).count()
    });
}

#[test]
fn nodes_that_come_one_after_another_each_get_their_share() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    waiting(&ns);
    add_node(&ns, "a", 100);
    eventually_eq("the pods in the first zone, and those kept off it", (1, true), || {
        let pods = ns.pods();
        let mut words = pods.iter().filter_map(|pod| pod.unschedulable.as_deref());
        (on(&pods, "a"), words.any(spread_core::messages::scheduler_blames_a_spread_constraint))
    });
    ["b", "c"].into_iter().for_each(|zone| add_node(&ns, zone, 100));
    eventually_eq("the zones", [4; 3], || ["a", "b", "c"].map(|zone| on(&ns.pods(), zone)));

    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    ns.scale("Deployment", 13);
    ns.expect_shape("13");
    assert_eq!(ns.pods().iter().filter(|pod| pod.requires_balance).count(), 12);
}

#[test]
fn pods_whose_pool_gets_no_node_fall_back_without_the_constraint() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    waiting(&ns);
    let new = json!({"name": "new", "requiredNodeSelectorTerm": term("pool", "new")});
    let other = json!({"name": "other", "requiredNodeSelectorTerm": term("pool", "on-demand")});
    let strategy = json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 3}});
    ns.patch(
        "WorkloadSpread",
        json!({"spec": {"subsets": [new, other], "scheduleStrategy": strategy}}),
    );
    ns.expect_shape("0/12");
    assert!(ns.pods().iter().all(|pod| !pod.requires_balance));
}

#[test]
#[ignore = "slow: waits 30 s for the nodes of other zones"]
fn pods_take_the_room_of_the_only_zone_that_gets_a_node() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    waiting(&ns);
    add_node(&ns, "a", 100);
    ns.expect_shape("12");
}
