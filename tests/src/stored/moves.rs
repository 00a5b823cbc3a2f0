//! What format 2 added to the stored objects: policies, surges, and subsets that take no pods.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use spread_core::{api::marks, objects::Phase};

use crate::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{object, spread, subsets, term, with, workload},
    sandbox::{UNREADY, node},
};

pub const POLICIES: &str = "/apis/workloadspread.io/v1alpha1/spreadpolicies";

pub struct Moves<'a> {
    /// A policy with the spread and the Rebalancer that it has generated, a surge whose replacement
    /// is not ready, a spread with two closed subsets, and a rollout that old pods block.
    pub namespaces: [Namespace<'a>; 4],
}

impl<'a> Moves<'a> {
    /// Empty namespaces. The last has two nodes of its own, each with room for two pods.
    pub fn new(sandbox: &'a Sandbox) -> Self {
        let namespaces = [(); 4].map(|()| Namespace::new(sandbox));
        let name = &namespaces[3].name;
        for pool in ["a", "b"] {
            let pool = format!("{name}-{pool}");
            let taints = json!([{"key": name, "effect": "NoSchedule"}]);
            let room = json!({"status": {"allocatable": {"cpu": "2"}}});
            let node = with(node(&pool, json!({"pool": pool}), taints), room);
            sandbox.api.create("/api/v1/nodes", &node).unwrap();
        }
        Self { namespaces }
    }

    pub fn make(sandbox: &'a Sandbox) -> Self {
        let moves = Self::new(sandbox);
        let [policy, surge, closed, blocked] = &moves.namespaces;

        let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": policy.name}});
        let template = json!({"subsets": subsets("1 -")});
        let spec = json!({"namespaceSelector": selector, "template": template, "rebalance": {"minReadySeconds": 0}});
        let named = json!({"kind": "SpreadPolicy", "metadata": {"name": policy.name}});
        policy.api.create(POLICIES, &with(object("Rebalancer", spec), named)).unwrap();
        policy.create(&workload("Deployment", 2));

        surge.create(&spread("Deployment", "0 -"));
        surge.create(&workload("Deployment", 1));
        surge.expect_shape("0/1");
        let mut never_ready = subsets("1 -");
        never_ready[0]["patch"] = json!({"metadata": {"labels": {UNREADY: "true"}}});
        surge.patch("WorkloadSpread", json!({"spec": {"subsets": never_ready}}));
        let spec = json!({"workloadSpread": "web", "minReadySeconds": 0, "strategy": "Surge"});
        surge.create(&object("Rebalancer", spec));

        let mut all = subsets("- - -");
        all[0]["requiredNodeSelectorTerm"] = term("pool", "none");
        all[1]["closed"] = json!(true);
        let adaptive = json!({"rescheduleCriticalSeconds": 1, "unschedulableSeconds": 3600});
        let spec =
            json!({"subsets": all, "scheduleStrategy": {"type": "Adaptive", "adaptive": adaptive}});
        closed.create(&with(spread("Deployment", "-"), json!({"spec": spec})));
        closed.create(&workload("Deployment", 2));

        let mut pools = subsets("2 -");
        for (i, pool) in ["a", "b"].into_iter().enumerate() {
            pools[i]["requiredNodeSelectorTerm"] =
                term("pool", &format!("{}-{pool}", blocked.name));
            pools[i]["tolerations"] = json!([{"key": blocked.name, "operator": "Exists"}]);
        }
        blocked.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": pools}})));
        let main =
            json!({"name": "main", "image": "app:1", "resources": {"requests": {"cpu": "1"}}});
        let template = json!({"spec": {"containers": [main]}});
        blocked.create(&with(workload("Deployment", 3), json!({"spec": {"template": template}})));
        blocked.await_ready("web", 3);
        let template = json!({"metadata": {"labels": {UNREADY: "true"}}});
        blocked.patch("Deployment", json!({"spec": {"template": template}}));

        moves.await_midway();
        moves
    }

    /// Waits until each is where `make` leaves it, and returns the UIDs of the pods and of what the
    /// policy has generated.
    pub fn await_midway(&self) -> BTreeSet<String> {
        let [policy, surge, closed, blocked] = &self.namespaces;
        self.expect_policy(&["a", "b"]);

        surge.expect("Rebalancer", "/status/surge/moves/0/phase", json!("Waiting"));
        surge.expect_shape("1/1");
        // Each release takes back the surges of the other, and starts a replacement of its own.
        let serving = surge.pods_in("b").into_iter().map(|pod| pod.uid);

        closed.expect_shape("0/0/2");
        closed.expect_counted("0/0/2");
        assert!(closed.status().subset_statuses[0].closed_since().is_some());

        blocked.expect_shape("2/2");
        eventually("a blocked subset, and no record", || {
            let status = json!(blocked.status()).to_string();
            let is_met =
                status.contains(r#""type":"Blocked""#) && !status.contains(r#""creatingPods":{""#);
            is_met.then_some(()).ok_or(status)
        });

        let generated =
            ["WorkloadSpread", "Rebalancer"].into_iter().flat_map(|kind| policy.list(kind));
        let generated = generated.map(|one| one["metadata"]["uid"].as_str().unwrap().to_owned());
        [policy, closed, blocked]
            .into_iter()
            .flat_map(Namespace::uids)
            .chain(serving)
            .chain(generated)
            .collect()
    }

    /// Has the running release carry each piece of work to its end.
    pub fn finish(&self) {
        let [policy, surge, closed, blocked] = &self.namespaces;
        let edit = json!({"spec": {"template": {"subsets": subsets("2 -")}}});
        policy.api.patch(&self.policy(), &edit).unwrap();
        closed.scale("Deployment", 3);

        eventually("the rollout to end", || {
            make_ready(blocked);
            let status = blocked.get("Deployment", "web")["status"].take();
            let counts = ["replicas", "updatedReplicas", "readyReplicas"];
            counts.iter().all(|count| status[count] == 3).then_some(()).ok_or(status.to_string())
        });
        blocked.expect_shape("2/1");

        self.expect_policy(&["a", "a"]);
        eventually_eq("the moves", json!(1), || {
            make_ready(surge);
            surge.get("Rebalancer", "web")["status"]["moved"].take()
        });
        surge.expect_shape("1/0");
        closed.expect_shape("0/0/3");
    }

    /// The path of the policy.
    pub fn policy(&self) -> String {
        format!("{POLICIES}/{}", self.namespaces[0].name)
    }

    /// Waits until the policy's pods are in these subsets, and every status says that all is well.
    fn expect_policy(&self, subsets: &[&str]) {
        let ns = &self.namespaces[0];
        eventually_eq("the subsets of the policy's pods", subsets, || {
            let ready = ns.pods().into_iter().filter(|pod| pod.is_ready());
            let mut found = Vec::from_iter(
                ready.filter_map(|pod| pod.labels.get(marks::SUBSET).map(String::from)),
            );
            found.sort();
            found
        });
        let reason = |object: &Value| object["status"]["conditions"][0]["reason"].clone();
        eventually_eq("the reasons", json!(["Enforcing", "Placing", "InShape"]), || {
            let generated =
                ["WorkloadSpread", "Rebalancer"].into_iter().flat_map(|kind| ns.list(kind));
            let all = [ns.api.get(&self.policy()).unwrap()].into_iter().chain(generated);
            Value::from_iter(all.map(|one| reason(&one)))
        });
    }
}

/// Makes each running pod ready that is not, as if it had been so for long.
fn make_ready(ns: &Namespace<'_>) {
    let ready =
        json!({"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    for pod in ns.pods().iter().filter(|pod| pod.phase == Phase::Running && !pod.is_ready()) {
        ns.patch_status("Pod", &pod.id.name, json!({"conditions": [ready]}));
    }
}
