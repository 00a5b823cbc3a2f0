//! SpreadPolicies and what they are made of. Each test has its own nodes, policy and namespace.

mod balance;
mod cron_job;
mod first_pod;
mod interruptible;
mod on_call;
mod overrides;
mod ownership;
mod policies;
mod preview;
mod report;
mod shared_breaker;
mod switches;
mod whole_job;

use std::{collections::BTreeMap, process::Command};

use serde_json::{Value, json};
use spread_core::{
    api::marks,
    objects::{Phase, Pod},
};
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{ZONE, example, term, with, workload},
    sandbox::{built, output},
};

use crate::SANDBOX;

const POLICIES: &str = "/apis/workloadspread.io/v1alpha1/spreadpolicies";
const ZONES: [&str; 3] = ["a", "b", "c"];

/// A namespace with two pools in three zones. The nodes are tainted, so that no other test's pods land on them.
struct Team<'a>(Namespace<'a>);

impl<'a> std::ops::Deref for Team<'a> {
    type Target = Namespace<'a>;

    fn deref(&self) -> &Namespace<'a> {
        &self.0
    }
}

impl<'a> Team<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        let team = Self(Namespace::new(sandbox));
        let labels = json!({"metadata": {"labels": {"tier": team.name}}});
        team.api.patch(&format!("/api/v1/namespaces/{}", team.name), &labels).unwrap();
        for (pool, zone) in
            ["on-demand", "spot"].into_iter().flat_map(|pool| ZONES.map(|zone| (pool, zone)))
        {
            team.add_node(&team.node(pool, zone), pool, zone);
        }
        team
    }

    fn add_node(&self, name: &str, pool: &str, zone: &str) {
        let labels = json!({"pool": format!("{}-{pool}", self.name), ZONE: format!("zone-{zone}"), "team": self.name});
        // Beside Karpenter's nodes a pending pod is not made again for its zone, so a test can hold on to it.
        let labels = with(labels, json!({"karpenter.sh/nodepool": pool}));
        self.sandbox().add_node(name, labels, json!([{"key": self.name, "effect": "NoSchedule"}]));
    }

    fn node(&self, pool: &str, zone: &str) -> String {
        format!("{}-{pool}-{zone}", self.name)
    }

    /// The example's policy, for this team and with a wait of two seconds.
    fn policy(&self, changes: Value) -> Value {
        let mut policy = example("fleet/stateless").remove(0);
        for subset in policy["spec"]["template"]["subsets"].as_array_mut().unwrap() {
            subset["requiredNodeSelectorTerm"] =
                term("pool", &format!("{}-{}", self.name, subset["name"].as_str().unwrap()));
        }
        let template = json!({"scheduleStrategy": {"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 2}}});
        let spec = json!({"namespaceSelector": {"matchLabels": {"tier": self.name}}, "template": template});
        with(with(policy, json!({"metadata": {"name": self.name}, "spec": spec})), changes)
    }

    fn enforce(&self, changes: Value) {
        self.api.create(POLICIES, &self.policy(changes)).unwrap();
    }

    fn edit_policy(&self, spec: Value) {
        self.api.patch(&format!("{POLICIES}/{}", self.name), &json!({"spec": spec})).unwrap();
    }

    /// A Deployment that runs on any of the team's nodes.
    fn app(&self, name: &str, size: u64) -> Value {
        let labels = json!({"app": name});
        let pod = json!({"nodeSelector": {"team": self.name}, "tolerations": [{"key": self.name, "operator": "Exists"}]});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        with(workload("Deployment", size), json!({"metadata": {"name": name}, "spec": spec}))
    }

    /// The spreads, by the name of their target.
    fn spreads(&self) -> BTreeMap<String, Value> {
        let target =
            |spread: &Value| spread["spec"]["targetRef"]["name"].as_str().unwrap().to_owned();
        self.list("WorkloadSpread").into_iter().map(|spread| (target(&spread), spread)).collect()
    }

    fn spread_name(&self) -> String {
        self.spreads()["web"]["metadata"]["name"].as_str().unwrap().into()
    }

    #[track_caller]
    fn expect_targets(&self, expected: &[&str]) {
        eventually_eq("the targets", expected, || Vec::from_iter(self.spreads().into_keys()));
    }

    /// Waits until the policy has this reason for `Ready` under its present spec, and these totals.
    #[track_caller]
    fn expect_status(&self, policy: &str, reason: &str, totals: Value) -> Value {
        eventually(&format!("the policy to be {reason} with {totals}"), || {
            let object = self.api.get(&format!("{POLICIES}/{policy}")).unwrap();
            let status = &object["status"];
            let is_met = status["observedGeneration"] == object["metadata"]["generation"]
                && status["conditions"][0]["reason"] == reason
                && with(status.clone(), totals.clone()) == *status;
            is_met.then(|| status.clone()).ok_or_else(|| status.to_string())
        })
    }

    /// The running pods of `web` in each subset that are on its nodes, and how many others there are.
    fn pools(&self) -> [usize; 3] {
        let pods = self.pods();
        let [on_demand, spot] = ["on-demand", "spot"].map(|pool| {
            let is_there = |pod: &&Pod| {
                pod.labels.get(marks::SUBSET).is_some_and(|subset| subset == pool)
                    && pod.phase == Phase::Running
                    && pod.node.as_ref().is_some_and(|node| node.contains(pool))
            };
            pods.iter().filter(is_there).count()
        });
        [on_demand, spot, pods.len() - on_demand - spot]
    }

    fn zones(&self) -> [usize; 3] {
        let pods = self.pods();
        ZONES.map(|zone| {
            pods.iter()
                .filter(|pod| pod.node.as_ref().is_some_and(|node| node.ends_with(zone)))
                .count()
        })
    }

    #[track_caller]
    fn expect_pools(&self, [on_demand, spot]: [usize; 2]) {
        eventually_eq("the pools", [on_demand, spot, 0], || self.pools());
    }

    /// Waits until the spread of `web` has this reason for `Balanced` at this size.
    #[track_caller]
    fn expect_balanced(&self, reason: &str, size: usize) {
        eventually(&format!("Balanced to be {reason} at {size}"), || {
            let spread = self.spreads().remove("web").unwrap_or_default();
            let (status, balanced) = (&spread["status"], &spread["status"]["conditions"][1]);
            let is_met = balanced["reason"] == reason
                && balanced["observedGeneration"] == spread["metadata"]["generation"]
                && status["targetReplicas"] == size;
            is_met.then_some(()).ok_or_else(|| status.to_string())
        });
    }

    fn cordon(&self, pool: &str, zones: &[&str], is_on: bool) {
        for zone in zones {
            let path = format!("/api/v1/nodes/{}", self.node(pool, zone));
            self.api.patch(&path, &json!({"spec": {"unschedulable": is_on}})).unwrap();
        }
    }

    fn plugin(&self, args: &str) -> Result<String, String> {
        output(
            Command::new(built("kubectl-spread"))
                .env("KUBECONFIG", &self.sandbox().kubeconfig)
                .args(args.split(' '))
                .args(["--namespace", &self.name]),
        )
    }
}
