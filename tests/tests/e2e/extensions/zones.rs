//! Moving pods to a zone that has come back.

use serde_json::json;
use spread_tests::{
    Namespace,
    availability::Availability,
    eventually_eq,
    manifests::{ZONE, example, term, with, workload},
};

use super::{EXTENDED, confined, own_node};

#[test]
fn a_policy_fills_a_zone_that_comes_back_and_keeps_every_pod_while_it_is_full() {
    let ns = Namespace::new(&EXTENDED);
    let add = |pool: &str, zone: &str| {
        own_node(&ns, &format!("{pool}-{zone}"), json!({"pool": pool, ZONE: format!("own-{zone}")}))
    };
    let _ = ["on-demand", "spot"].map(|pool| add(pool, "x"));
    let mut policy = example("fleet/stateless").remove(0);
    for subset in policy["spec"]["template"]["subsets"].as_array_mut().unwrap() {
        subset["requiredNodeSelectorTerm"] = term("pool", subset["name"].as_str().unwrap());
    }
    let selector = json!({"matchLabels": {"tier": null, "kubernetes.io/metadata.name": ns.name}});
    let spec = json!({"namespaceSelector": selector, "rebalance": {"minReadySeconds": 0}});
    ns.apply(&with(policy, json!({"metadata": {"name": ns.name}, "spec": spec}))).unwrap();
    ns.create(&confined(&ns, workload("Deployment", 4)));
    let status = |kind: &str| ns.list(kind).pop().unwrap_or_default()["status"].take();
    let expect_spread = |reason: &str, domains: &str| {
        eventually_eq("the spread", json!([reason, domains, "on-demand=2/2 spot=2/2"]), || {
            let status = status("WorkloadSpread");
            json!([status["conditions"][1]["reason"], status["domains"], status["shape"]])
        })
    };
    expect_spread("InShape", "own-x=4");
    ns.expect("Deployment", "/status/availableReplicas", json!(4));
    let (availability, before) = (Availability::watch(&ns), ns.uids());

    // The node has no room for any pod, so the scheduler puts the replacement in the old zone.
    let labels = json!({"pool": "spot", ZONE: "own-y", "reserved": ns.name});
    let full = format!("{}-full", ns.name);
    let taint = |key: &str| json!({"key": key, "effect": "NoSchedule"});
    ns.sandbox().add_node(&full, labels, json!([taint("reserved"), taint("starting")]));
    let path = format!("/api/v1/nodes/{full}");
    let no_room = json!({"status": {"allocatable": {"pods": "0"}}});
    ns.api.patch(&format!("{path}/status"), &no_room).unwrap();
    ns.api.patch(&path, &json!({"spec": {"taints": [taint("reserved")]}})).unwrap();
    eventually_eq(
        "the setback",
        json!("its replacement landed in a domain that has enough pods"),
        || status("Rebalancer")["lastSetback"].take(),
    );
    expect_spread("DomainsUneven", "own-x=4 own-y=0");
    eventually_eq("the pods", before, || ns.uids());

    let _ = ["spot", "on-demand"].map(|pool| add(pool, "y"));
    eventually_eq("the moves", json!(2), || status("Rebalancer")["moved"].take());
    expect_spread("InShape", "own-x=2 own-y=2");
    availability.assert_kept();
}
