//! Moving a pod that has clients.

use serde_json::json;
use spread_tests::{
    eventually_eq,
    manifests::{object, spread, subsets, with, workload},
};

use super::cluster::{Cluster, text};

pub fn single_replica(cluster: &Cluster) {
    let (ns, selector) = (cluster.namespace(), json!({"app": "web"}));
    // As with any rollout, a pod must serve until every node has heard that it is going.
    let main = json!({"name": "main", "image": "app:1", "lifecycle": {"preStop": {"sleep": {"seconds": 6}}},
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}});
    ns.create(&spread("Deployment", "0 -"));
    ns.create(&with(
        workload("Deployment", 1),
        json!({"spec": {"template": {"spec": {"containers": [main]}}}}),
    ));
    ns.create(&object(
        "PodDisruptionBudget",
        json!({"minAvailable": 1, "selector": {"matchLabels": selector}}),
    ));
    let service =
        ns.create(&object("Service", json!({"selector": selector, "ports": [{"port": 8080}]})));
    let get = format!(
        "curl -fsS -m 10 http://{}:8080/cgi-bin/config",
        text(&service["spec"]["clusterIP"])
    );
    eventually_eq("the Service", true, || cluster.try_run(&get).is_ok());

    let requests = std::thread::scope(|scope| {
        let moved = scope.spawn(|| {
            ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("1 -")}}));
            ns.create(&object(
                "Rebalancer",
                json!({"workloadSpread": "web", "strategy": "Surge", "minReadySeconds": 0}),
            ));
            ns.expect("Rebalancer", "/status/moved", json!(1));
            eventually_eq("the pods", 1, || ns.list("Pod").len());
        });
        let mut requests = 0;
        while !moved.is_finished() {
            cluster.run(&get);
            requests += 1;
        }
        requests
    });
    println!("  {requests} requests, none failed");
    ns.expect_shape("1/0");
    ns.delete("Deployment", "web");
}
