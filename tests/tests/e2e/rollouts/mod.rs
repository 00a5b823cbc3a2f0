//! Rollouts and fallbacks, on nodes that have room for one pod each.

mod argo;
mod breaker;
mod clone_set;
mod closures;
mod deployment;
mod fallback;

use std::{cell::Cell, ops::Deref, sync::LazyLock, time::Instant};

use serde_json::{Value, json};
use spread_core::objects::Pod;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{api_version, spread, term, with, workload},
    sandbox::Options,
};

use crate::kinds::install_crd;

/// Under `Fixed`, a pod leaves the shape after half of `nodeWaitSeconds`.
static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| {
    let sandbox = Sandbox::shared(Options::default().set("controller.nodeWaitSeconds=20"));
    install_crd(&sandbox, api_version("Rollout"), "Rollout", json!({}));
    install_crd(&sandbox, api_version("CloneSet"), "CloneSet", json!({"status": {}}));
    sandbox
});

/// A namespace with pools `a`, `b`, … of its own.
struct Pools {
    ns: Namespace<'static>,
    count: usize,
    nodes: Cell<usize>,
}

impl Deref for Pools {
    type Target = Namespace<'static>;

    fn deref(&self) -> &Self::Target {
        &self.ns
    }
}

impl Pools {
    fn new(nodes: &[usize]) -> Self {
        let pools = Self { ns: Namespace::new(&SANDBOX), count: nodes.len(), nodes: Cell::new(0) };
        for (nodes, pool) in nodes.iter().zip('a'..) {
            (0..*nodes).for_each(|_| pools.add_node(pool));
        }
        pools
    }

    fn add_node(&self, pool: char) {
        let name = format!("{pool}{}-{}", self.nodes.replace(self.nodes.get() + 1), self.name);
        let room = json!({"cpu": "1", "pods": "110"});
        let status = json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
        let metadata = json!({"name": name, "labels": {"tenant": self.name, "pool": pool}});
        self.api.create("/api/v1/nodes", &json!({"metadata": metadata, "status": status})).unwrap();
    }

    /// Its pods fill a node each, and run on these pools only.
    fn workload(&self, kind: &str, size: u64) -> Value {
        let spec =
            json!({"nodeSelector": {"tenant": self.name}, "containers": containers("app:1", "1")});
        with(workload(kind, size), json!({"spec": {"template": {"spec": spec}}}))
    }

    /// `Adaptive` with this patience in seconds, or else `Fixed`.
    fn spread(&self, kind: &str, limits: &str, patience: Option<u32>) -> Value {
        let mut spread = spread(kind, limits);
        for subset in spread["spec"]["subsets"].as_array_mut().unwrap() {
            let mut both = term("tenant", &self.name);
            let pool = term("pool", subset["name"].as_str().unwrap())["matchExpressions"][0].take();
            both["matchExpressions"].as_array_mut().unwrap().push(pool);
            subset["requiredNodeSelectorTerm"] = both;
        }
        let adaptive = |seconds| json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": seconds, "unschedulableSeconds": 3600}});
        with(spread, json!({"spec": {"scheduleStrategy": patience.map(adaptive)}}))
    }

    /// A Deployment with these further fields in its spec, once all of its pods are ready.
    fn deploy(&self, spread: &Value, size: u64, spec: Value) {
        self.create(spread);
        self.create(&with(self.workload("Deployment", size), json!({"spec": spec})));
        self.await_rollout(0);
    }

    fn release(&self, image: &str, cpu: &str, labels: Value) {
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": containers(image, cpu)}});
        self.patch("Deployment", json!({"spec": {"template": template}}));
    }

    /// Waits as `kubectl rollout status` does, and checks meanwhile that this many pods are ready.
    #[track_caller]
    fn await_rollout(&self, least_ready: usize) {
        let started = Instant::now();
        eventually("the rollout to end", || {
            let ready = self.pods().iter().filter(|pod| pod.is_ready()).count();
            assert!(ready >= least_ready, "only {ready} pods are ready");
            let web = self.get("Deployment", "web");
            let counts = ["replicas", "updatedReplicas", "availableReplicas"];
            let has_ended = web["status"]["observedGeneration"] == web["metadata"]["generation"]
                && counts.iter().all(|count| web["status"][count] == web["spec"]["replicas"]);
            has_ended.then_some(()).ok_or_else(|| web["status"].to_string())
        });
        println!("{} rolled out in {:.1?}", self.name, started.elapsed());
    }

    /// The ready pods on the nodes of each pool, as in `2/1`.
    fn serving(&self) -> String {
        self.tally(self.pods().iter().filter(|pod| pod.is_ready()))
    }

    fn tally<'a>(&self, pods: impl Iterator<Item = &'a Pod> + Clone) -> String {
        let on = |pool| {
            pods.clone()
                .filter(|pod| pod.node.as_ref().is_some_and(|node| node.starts_with(pool)))
                .count()
        };
        ('a'..).take(self.count).map(|pool| on(pool).to_string()).collect::<Vec<_>>().join("/")
    }

    #[track_caller]
    fn expect_serving(&self, expected: &str) {
        eventually_eq("the ready pods", expected, || self.serving());
    }

    fn events(&self, reason: &str) -> usize {
        self.list("Event").iter().filter(|event| event["reason"] == reason).count()
    }

    /// Whether each subset is closed.
    #[track_caller]
    fn expect_closed(&self, expected: &[bool]) {
        eventually_eq("the closures", expected, || {
            Vec::from_iter(
                self.status().subset_statuses.iter().map(|entry| entry.closed_since().is_some()),
            )
        });
    }
}

fn containers(image: &str, cpu: &str) -> Value {
    json!([{"name": "main", "image": image, "resources": {"requests": {"cpu": cpu}}}])
}

fn rolling(surge: u32, unavailable: u32) -> Value {
    json!({"strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}})
}

fn labelled(labels: Value) -> Value {
    json!({"template": {"metadata": {"labels": labels}}})
}
