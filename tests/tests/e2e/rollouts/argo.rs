//! An Argo Rollout's canary and preview. Each test sizes the ReplicaSets as its controller would.

use serde_json::{Value, json};
use spread_tests::{
    eventually_eq,
    manifests::{object, with},
    sandbox::START_SECONDS,
    stored::POLICIES,
};

use super::Pools;
use crate::kinds::owned_by;

struct Rollout {
    pools: Pools,
    object: Value,
}

impl Rollout {
    fn stable(nodes: &[usize], limits: &str, patience: Option<u32>, size: u64) -> Self {
        let pools = Pools::new(nodes);
        pools.create(&pools.spread("Rollout", limits, patience));
        let observed = json!({"status": {"observedGeneration": "1"}});
        let object = pools.create(&with(pools.workload("Rollout", size), observed));
        let rollout = Self { pools, object };
        rollout.resize("1", size);
        rollout
    }

    /// Waits until the revision has this many pods, all ready.
    #[track_caller]
    fn resize(&self, revision: &str, size: u64) {
        let (pools, name) = (&self.pools, format!("web-{revision}"));
        let labels = json!({"rollouts-pod-template-hash": revision});
        let slow = with(labels.clone(), json!({START_SECONDS: "1"}));
        let set = json!({
            "metadata": {"name": name, "labels": {"app": "web"}, "annotations": {"rollout.argoproj.io/revision": revision}},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": slow}}},
        });
        if pools
            .api
            .patch(&pools.path("ReplicaSet", &name), &json!({"spec": {"replicas": size}}))
            .is_err()
        {
            pools.create(&owned_by(&self.object, with(pools.workload("ReplicaSet", size), set)));
        }
        eventually_eq("which of its pods are ready", vec![true; size as usize], || {
            Vec::from_iter(
                pools
                    .pods()
                    .iter()
                    .filter(|pod| pod.revision() == revision)
                    .map(|pod| pod.is_ready()),
            )
        });
    }
}

#[test]
#[ignore = "slow: a rollout in steps, pod by pod"]
fn a_canary_gets_past_a_full_pool_step_by_step() {
    for patience in [None, Some(2)] {
        let rollout = Rollout::stable(&[2, 3], "2 -", patience, 4);
        for new in 1..=4 {
            rollout.resize("2", new);
            rollout.resize("1", 4 - new);
        }
        assert_eq!(rollout.pools.serving(), "2/2");
    }
}

#[test]
fn a_policy_covers_a_rollout_and_judges_it_by_the_template_of_its_workload_ref() {
    let pools = Pools::new(&[2, 2]);
    let subsets = pools.spread("Rollout", "1 -", None)["spec"]["subsets"].take();
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": pools.name}});
    let spec = json!({"namespaceSelector": selector, "workloads": {"kinds": ["Rollout"]}, "template": {"subsets": subsets}});
    let named = json!({"kind": "SpreadPolicy", "metadata": {"name": pools.name}});
    pools.api.create(POLICIES, &with(object("Rebalancer", spec), named)).unwrap();
    let source = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let object = pools.create(&object("Rollout", json!({"replicas": 3, "workloadRef": source})));
    let rollout = Rollout { pools, object };
    let pools = &rollout.pools;
    let expect_status = |covered: u64, problem: Option<&str>| {
        eventually_eq("the policy's status", json!([covered, problem]), || {
            let status =
                pools.api.get(&format!("{POLICIES}/{}", pools.name)).unwrap()["status"].take();
            json!([status["covered"], status["problems"][0]["reason"]])
        });
    };
    expect_status(0, Some("TemplateNotFound"));

    pools.create(&pools.workload("Deployment", 0));
    rollout.resize("1", 3);
    expect_status(1, None);
    eventually_eq("the shape", json!("a=1/1 b=2/2"), || {
        pools.list("WorkloadSpread")[0]["status"]["shape"].take()
    });
    let shown = pools.kubectl(&["spread", "explain", "rollout/web"]).unwrap();
    assert!(shown.contains(&format!("SpreadPolicy {} covers it", pools.name)), "{shown}");
    pools.patch(
        "Deployment",
        json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "b"}}}}}),
    );
    expect_status(0, Some("SubsetCannotFit"));
}

#[test]
#[ignore = "slow: waits for an autoscaler under Fixed"]
fn a_preview_starts_beside_a_full_pool_and_its_abort_leaves_the_stable_pods_alone() {
    for patience in [None, Some(2)] {
        let rollout = Rollout::stable(&[2, 6], "2 -", patience, 4);
        let stable = rollout.pools.uids();
        rollout.resize("2", 4);
        assert_eq!(rollout.pools.serving(), "2/6");
        rollout.resize("2", 0);
        assert_eq!(rollout.pools.uids(), stable);
        rollout.pools.expect_costs("b", &[100, 100]);
        rollout.resize("1", 3);
        assert_eq!(rollout.pools.serving(), "2/1");
    }
}
