//! Pulling plugs.

use std::time::Instant;

use serde_json::{Value, json};
use spread_tests::{
    eventually,
    manifests::{spread, term, with, workload},
};

use super::cluster::{Cluster, text};

const NODES: [&str; 3] = ["node-a", "node-b", "node-c"];

pub fn node_loss(cluster: &Cluster) {
    let (ns, leader) = (cluster.namespace(), cluster.leader());
    let lost = text(&leader["spec"]["nodeName"]);
    let others = Vec::from_iter(NODES.into_iter().filter(|node| *node != lost));
    let on = |node| {
        let term = term("kubernetes.io/hostname", node);
        json!({"name": node, "maxReplicas": "50%", "requiredNodeSelectorTerm": term})
    };
    let subsets = Value::from_iter(others.iter().copied().map(on));
    ns.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": subsets}})));
    ns.create(&workload("Deployment", 2));
    ns.expect_counted("1/1");
    let standbys = cluster.pods("controller");

    let stopped = Instant::now();
    cluster.order(&format!("stop {lost}"));
    let next = eventually("another leader", || {
        Some(cluster.leader()).filter(|pod| pod["spec"]["nodeName"] != *lost).ok_or(lost.clone())
    });
    println!("  another controller leads after {:.0?}", stopped.elapsed());
    // One that had to be made would first wait for Kubernetes to give up on the node.
    assert!(standbys.iter().any(|pod| pod["metadata"]["uid"] == next["metadata"]["uid"]));
    ns.scale("Deployment", 4);
    ns.expect_shape("2/2");
    ns.expect_counted("2/2");
    println!("  new pods are placed and counted after {:.0?}", stopped.elapsed());
    ns.delete("Deployment", "web");
    cluster.order(&format!("start {lost}"));
}

pub fn cold_start(cluster: &Cluster) {
    let ns = cluster.namespace();
    // A replica that is still dead may be called.
    let fixed = json!({"spec": {"scheduleStrategy": {"type": "Fixed"}}});
    let fixed = with(spread("Deployment", "1 2 -"), fixed);
    let created = || ns.try_create(&fixed).map_err(|why| why.message);
    eventually("the spread", created);
    ns.create(&workload("Deployment", 2));
    ns.expect_shape("1/1/0");

    let parts = || ["control-plane"].into_iter().chain(NODES);
    parts().for_each(|part| cluster.order(&format!("stop {part}")));
    cluster.order("start control-plane");
    let grown = json!({"spec": {"replicas": 5}});
    eventually("the scale", || {
        ns.api.patch(&ns.path("Deployment", "web"), &grown).map_err(|why| why.message)
    });
    ns.expect_event("FailedCreate", "its webhook did not see it");
    assert_eq!(ns.pods().len(), 2);
    NODES.iter().for_each(|node| cluster.order(&format!("start {node}")));
    ns.expect_shape("1/2/2");
    ns.expect_counted("1/2/2");
    cluster.run(&format!("kubectl -n {} wait --for=condition=Ready ws/web --timeout 2m", ns.name));
    ns.delete("Deployment", "web");
}
