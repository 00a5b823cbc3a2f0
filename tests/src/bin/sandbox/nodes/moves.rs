//! Moving a pod that has clients.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{object, spread, subsets, term, with, workload},
};

use super::cluster::{Cluster, text};

/// A Deployment of one pod behind a Service.
struct App<'a> {
    cluster: &'a Cluster,
    ns: Namespace<'a>,
    get: String,
}

impl<'a> App<'a> {
    fn start(cluster: &'a Cluster, spread: Option<Value>) -> Self {
        let ns = cluster.namespace();
        // As with any rollout, a pod must serve until every node has heard that it is going.
        let main = json!({"name": "main", "image": "app:1", "lifecycle": {"preStop": {"sleep": {"seconds": 2}}},
            "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "initialDelaySeconds": 5}});
        let pod = json!({"containers": [main], "terminationGracePeriodSeconds": 3});
        spread.iter().for_each(|spread| drop(ns.create(spread)));
        ns.create(&with(workload("Deployment", 1), json!({"spec": {"template": {"spec": pod}}})));
        let service = ns.create(&object(
            "Service",
            json!({"selector": {"app": "web"}, "ports": [{"port": 8080}]}),
        ));
        let get = format!(
            "curl -fsS -m 2 http://{}:8080/cgi-bin/config",
            text(&service["spec"]["clusterIP"])
        );
        eventually_eq("the Service", true, || cluster.try_run(&get).is_ok());
        Self { cluster, ns, get }
    }

    fn protect(&self) {
        let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}});
        self.ns.create(&object("PodDisruptionBudget", spec));
    }

    /// Calls the Service until `change` is over and one ready pod is left, and returns how many requests failed.
    fn failures(&self, what: &str, change: impl FnOnce() + Send) -> usize {
        let answers = std::thread::scope(|scope| {
            let changed = scope.spawn(|| {
                change();
                self.ns.await_ready("web", 1);
            });
            let ask = || (!changed.is_finished()).then(|| self.cluster.try_run(&self.get).is_ok());
            Vec::from_iter(std::iter::from_fn(ask))
        });
        let failed = answers.iter().filter(|is_ok| !**is_ok).count();
        println!("  {what}: {failed} of {} requests failed", answers.len());
        failed
    }

    /// Our own pods stay, since the next steps need them on two nodes.
    fn drain(&self, what: &str) -> usize {
        let node = self.ns.pods().remove(0).node.unwrap();
        let drain = format!(
            "kubectl drain {node} --pod-selector app=web --timeout 60s; kubectl uncordon {node}"
        );
        self.failures(what, || drop(self.cluster.run(&drain)))
    }
}

pub fn single_replica(cluster: &Cluster) {
    let app = App::start(cluster, Some(spread("Deployment", "0 -")));
    let ns = &app.ns;
    app.protect();
    let failed = app.failures("a move", || {
        ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("1 -")}}));
        ns.create(&object("Rebalancer", json!({"workloadSpread": "web", "minReadySeconds": 0})));
        ns.expect("Rebalancer", "/status/moved", json!(1));
    });
    assert_eq!(failed, 0);
    ns.expect_shape("1/0");
    ns.delete("Deployment", "web");
}

pub fn drains(cluster: &Cluster) {
    let app = App::start(cluster, None);
    let ns = &app.ns;
    assert!(app.drain("a drain without us") > 0);
    ns.create(&with(
        spread("Deployment", "-"),
        json!({"spec": {"subsets": [{"name": "anywhere"}]}}),
    ));
    ns.create(&object("Rebalancer", json!({"workloadSpread": "web", "evacuate": {}})));
    ns.expect("Rebalancer", "/status/evacuates", json!(true));
    eventually_eq("the Service", true, || cluster.try_run(&app.get).is_ok());
    assert_eq!(app.drain("a drain"), 0);
    app.protect();
    assert_eq!(app.drain("a drain under minAvailable: 1"), 0);
    ns.delete("Deployment", "web");
}

/// Leaves a surge under way whose replacement finds no node, and returns its namespace.
pub fn unfinished(cluster: &Cluster) -> Namespace<'_> {
    let ns = cluster.namespace();
    ns.create(&spread("Deployment", "0 -"));
    ns.create(&workload("Deployment", 1));
    ns.await_ready("web", 1);
    let subsets =
        json!([{"name": "a", "requiredNodeSelectorTerm": term("pool", "none")}, {"name": "b"}]);
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets}}));
    ns.create(&object("Rebalancer", json!({"workloadSpread": "web", "minReadySeconds": 0})));
    eventually_eq("the pods", 2, || ns.pods().len());
    ns
}
