//! A Deployment gets past its own old pods.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    eventually, eventually_eq,
    manifests::with,
    sandbox::{START_SECONDS, STOP_SECONDS, UNREADY},
};

use super::{Pools, labelled, rolling};

/// Rolls out once, and expects the shape that it started with, and no closure.
#[track_caller]
fn keeps_its_shape(
    nodes: &[usize],
    (limits, patience): (&str, Option<u32>),
    size: u64,
    spec: Value,
    least_ready: usize,
) -> Pools {
    let pools = Pools::new(nodes);
    pools.deploy(&pools.spread("Deployment", limits, patience), size, spec);
    let shape = pools.serving();
    pools.expect_counted(&shape);
    pools.release("app:2", "1", json!({}));
    pools.await_rollout(least_ready);
    assert_eq!((pools.serving(), pools.events("SubsetUnschedulable")), (shape, 0));
    pools.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    pools
}

#[test]
fn a_full_first_pool_is_rolled_last_under_fixed() {
    let pools = keeps_its_shape(&[2, 2], ("2 -", None), 3, json!({}), 3);
    assert_eq!(pools.serving(), "2/1");
    pools.expect_event("PodsRerouted", "older pods leave no room in its subset");
    pools.expect_costs("a", &[200, 200]);
}

#[test]
fn a_floor_in_a_full_pool_survives_under_adaptive() {
    assert_eq!(keeps_its_shape(&[2, 4], ("2..2 -", Some(2)), 3, json!({}), 3).serving(), "2/1");
}

#[test]
#[ignore = "slow: four rollouts"]
fn other_strategies_end_in_shape() {
    keeps_its_shape(&[2, 2], ("2 -", None), 4, rolling(0, 1), 3);
    keeps_its_shape(&[4, 4], ("4 -", Some(2)), 8, json!({}), 6);
    keeps_its_shape(&[2, 1], ("2 -", Some(2)), 3, json!({"strategy": {"type": "Recreate"}}), 0);
    keeps_its_shape(
        &[2, 6],
        ("2 -", None),
        5,
        with(rolling(5, 0), labelled(json!({START_SECONDS: "2"}))),
        5,
    );
}

#[test]
#[ignore = "slow: three rollouts, pod by pod"]
fn percentages_end_in_shape_wherever_the_spare_node_is() {
    for nodes in [[3, 2, 2], [2, 3, 2], [2, 2, 3]] {
        keeps_its_shape(&nodes, ("34% 33% 33%", None), 6, rolling(1, 0), 6);
    }
}

#[test]
#[ignore = "slow: three rollouts of pods that take 4 s"]
fn pods_that_start_or_stop_for_longer_than_the_patience_close_nothing() {
    for slow in [START_SECONDS, STOP_SECONDS] {
        let spec = with(rolling(2, 0), labelled(json!({slow: "4"})));
        keeps_its_shape(&[2, 4], ("2 -", Some(2)), 3, spec, 3);
    }
    let spec = with(rolling(2, 0), json!({"minReadySeconds": 4}));
    keeps_its_shape(&[2, 4], ("2 -", Some(2)), 3, spec, 3);
}

#[test]
#[ignore = "slow: four rollouts, pod by pod"]
fn a_pool_that_the_pods_fill_loses_no_more_than_the_surge() {
    for (limits, patience) in [("- -", Some(2)), ("8 -", None)] {
        let pools = Pools::new(&[8, 9]);
        pools.deploy(&pools.spread("Deployment", limits, patience), 8, rolling(1, 0));
        for image in ["app:2", "app:3"] {
            pools.release(image, "1", json!({}));
            pools.await_rollout(8);
            assert!(["7/1", "8/0"].contains(&&*pools.serving()), "{}", pools.serving());
        }
    }
}

#[test]
#[ignore = "slow: a rollout and a rollback, pod by pod"]
fn a_rollback_half_way_ends_in_shape() {
    let pools = Pools::new(&[3, 3]);
    let spec = with(rolling(1, 0), labelled(json!({START_SECONDS: "2"})));
    pools.deploy(&pools.spread("Deployment", "3 -", None), 5, spec);
    let old = pools.uids();
    pools.release("app:2", "1", json!({}));
    eventually_eq("an old pod has left the full pool", true, || {
        pools.pods_in("a").iter().filter(|pod| old.contains(&pod.uid)).count() < 3
    });
    // Kubernetes removes a pod too many if it turns back while a ReplicaSet's status is behind.
    pools.patch("Deployment", json!({"spec": {"paused": true}}));
    eventually_eq("the Deployment has seen every pod", true, || {
        let (web, sets) = (pools.get("Deployment", "web"), pools.list("ReplicaSet"));
        let ready = pools.pods().iter().filter(|pod| pod.is_ready()).count();
        web["status"]["observedGeneration"] == web["metadata"]["generation"]
            && sets.iter().all(|set| set["status"]["replicas"] == set["spec"]["replicas"])
            && web["status"]["availableReplicas"] == ready
    });
    pools.release("app:1", "1", json!({}));
    pools.patch("Deployment", json!({"spec": {"paused": false}}));
    pools.await_rollout(5);
    assert_eq!(pools.serving(), "3/2");
}

#[test]
#[ignore = "slow: six pods in turn take 2 s to start"]
fn a_rollout_after_a_cap_was_lowered_ends_in_the_new_shape() {
    let pools = Pools::new(&[4, 3]);
    let spec = with(rolling(1, 0), labelled(json!({START_SECONDS: "2"})));
    pools.deploy(&pools.spread("Deployment", "4 -", None), 6, spec);
    pools.patch("WorkloadSpread", pools.spread("Deployment", "3 -", None));
    pools.expect_counted("4/2");
    pools.release("app:2", "1", json!({}));
    pools.await_rollout(6);
    assert_eq!(pools.serving(), "3/3");
}

#[test]
#[ignore = "slow: two rollouts, pod by pod"]
fn a_serving_revision_keeps_its_base_beside_a_release_that_never_serves() {
    for base_nodes in [3, 9] {
        let pools = Pools::new(&[base_nodes, 15]);
        pools.deploy(&pools.spread("Deployment", "3 -", None), 12, json!({}));
        pools.release("app:2", "1", json!({UNREADY: "true"}));
        eventually_eq("the new pods that run", 6, || {
            pools.pods().iter().filter(|pod| pod.node.is_some() && !pod.is_ready()).count()
        });
        pools.scale("Deployment", 8);
        pools.expect_serving("3/3");

        pools.kubectl(&["rollout", "undo", "deployment/web"]).unwrap();
        pools.await_rollout(6);
        assert_eq!(pools.serving(), "3/5");
        eventually_eq("no pod is held back", false, || {
            pools.pods().iter().any(|pod| pod.cost == Some(1_000_000))
        });
    }
}

#[test]
fn a_rollout_on_roomy_nodes_patches_no_cost() {
    let pools = Pools::new(&[6, 10]);
    pools.deploy(
        &pools.spread("Deployment", "3 -", None),
        8,
        with(rolling(1, 0), labelled(json!({STOP_SECONDS: "100"}))),
    );
    pools.release("app:2", "1", json!({}));
    pools.await_rollout(8);
    let pods = eventually("the old pods to be listed beside the new", || {
        Some(pools.list("Pod")).filter(|pods| pods.len() == 16).ok_or(String::new())
    });
    for pod in pods {
        let owners = pod["metadata"]["managedFields"].as_array().unwrap().iter();
        let mut patches = owners.filter(|owner| owner["manager"] != "kube-controller-manager");
        assert!(!patches.any(|owner| owner.to_string().contains(marks::DELETION_COST)), "{pod}");
    }
}

#[test]
fn a_scale_in_amid_a_blocked_rollout_keeps_the_base() {
    let pools = Pools::new(&[2, 5]);
    pools.deploy(&pools.spread("Deployment", "2 -", None), 6, rolling(1, 0));
    pools.release("app:2", "1", json!({UNREADY: "true"}));
    pools.expect_event("PodsRerouted", "older pods leave no room in its subset");
    pools.scale("Deployment", 2);
    pools.expect_serving("2/0");
}

#[test]
#[ignore = "slow: eleven pods in turn take 3 s to start"]
fn a_scale_in_that_leaves_nothing_of_the_old_revision_keeps_the_base() {
    let pools = Pools::new(&[2, 11]);
    pools.deploy(&pools.spread("Deployment", "2 -", None), 12, rolling(1, 0));
    pools.release("app:2", "1", json!({START_SECONDS: "3"}));
    eventually_eq("most pods are new", true, || {
        pools.get("Deployment", "web")["status"]["updatedReplicas"].as_u64() == Some(11)
    });
    pools.scale("Deployment", 2);
    pools.await_rollout(2);
    pools.expect_serving("2/0");
}
