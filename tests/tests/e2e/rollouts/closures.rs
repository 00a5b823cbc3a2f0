//! What closes a subset, for whom, and what opens it again.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    eventually, eventually_eq,
    manifests::with,
    sandbox::{STOP_SECONDS, Stub},
};

use super::{Pools, SANDBOX, rolling};

/// Waits as long as it takes another workload, made now, to be moved on with the same patience.
pub fn outwait(patience: u32) {
    let clock = Pools::new(&[0, 1]);
    clock.deploy(&clock.spread("Deployment", "1 -", Some(patience)), 1, json!({}));
}

fn with_pod_spec(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

#[test]
fn a_release_that_fits_nowhere_closes_nothing_to_the_one_before() {
    let pools = Pools::new(&[8, 20]);
    pools.deploy(&pools.spread("Deployment", "30% -", Some(1)), 10, json!({}));
    pools.release("app:2", "64", json!({}));
    pools.expect_closed(&[true, true]);
    pools.scale("Deployment", 14);
    pools.kubectl(&["rollout", "undo", "deployment/web"]).unwrap();
    pools.scale("Deployment", 20);
    pools.await_rollout(8);
    assert_eq!(pools.serving(), "6/14");
    pools.expect_closed(&[false, false]);
}

#[test]
fn a_closed_subset_is_probed_when_its_own_pods_free_room() {
    let pools = Pools::new(&[2, 3]);
    pools.deploy(&pools.spread("Deployment", "- -", Some(1)), 3, json!({}));
    assert_eq!(pools.serving(), "2/1");
    pools.expect_closed(&[true, false]);
    pools.scale("Deployment", 1);
    crate::adaptive::expect_probe_allowed(&pools);
    pools.scale("Deployment", 2);
    pools.expect_serving("2/0");
    pools.expect_closed(&[false, false]);
}

#[test]
fn a_rollout_waits_for_no_probe_of_a_subset_that_its_old_pods_fill() {
    let pools = Pools::new(&[2, 5]);
    pools.deploy(&pools.spread("Deployment", "50% -", Some(1)), 6, rolling(1, 0));
    pools.expect_closed(&[true, false]);
    pools.scale("Deployment", 4);
    pools.expect_serving("2/2");
    pools.patch("WorkloadSpread", pools.spread("Deployment", "50% -", Some(3600)));
    pools.release("app:2", "1", json!({}));
    pools.await_rollout(4);
}

#[test]
fn a_preemptor_keeps_the_node_that_it_was_promised() {
    let pools = Pools::new(&[1, 0]);
    let mut victim = pools.workload("Deployment", 1)["spec"]["template"].take();
    victim["metadata"] = json!({"name": "victim", "labels": {STOP_SECONDS: "6"}});
    pools.create(&with(victim, json!({"kind": "Pod"})));
    eventually_eq("the victim", json!("Running"), || {
        pools.get("Pod", "victim")["status"]["phase"].take()
    });
    pools.add_node('b');
    let class = json!({"metadata": {"name": pools.name}, "value": 1000});
    pools.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", &class).unwrap();
    let spec = json!({"template": {"spec": {"priorityClassName": pools.name}}});
    pools.deploy(&pools.spread("Deployment", "1 -", Some(2)), 1, spec);
    assert_eq!((pools.serving(), pools.events("PodsRescheduled")), ("1/0".into(), 0));
}

#[test]
fn the_wait_of_a_gated_pod_starts_at_its_release() {
    let pools = Pools::new(&[0, 1]);
    pools.create(&pools.spread("Deployment", "1 -", Some(3)));
    let gated = with_pod_spec(json!({"schedulingGates": [{"name": "queue"}]}));
    pools.create(&with(pools.workload("Deployment", 1), gated));
    outwait(3);
    let (pod, released) = (pools.pods().remove(0), std::time::Instant::now());
    pools
        .api
        .patch(&pools.path("Pod", &pod.id.name), &json!({"spec": {"schedulingGates": []}}))
        .unwrap();
    eventually_eq("it is moved on", false, || pools.uids().contains(&pod.uid));
    assert!(released.elapsed().as_secs() >= 3, "it had its three seconds");
}

#[test]
fn a_missing_claim_closes_no_subset() {
    let pools = Pools::new(&[1, 1]);
    pools.create(&pools.spread("Deployment", "1 -", Some(1)));
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "late"}}]);
    pools
        .create(&with(pools.workload("Deployment", 1), with_pod_spec(json!({"volumes": volumes}))));
    let pod = eventually("the scheduler's verdict", || {
        pools.pods().pop().filter(|pod| pod.is_unschedulable()).ok_or(String::new())
    });
    outwait(1);
    assert_eq!(pools.uids(), [pod.uid].into());
    pools.expect_closed(&[false, false]);
}

#[test]
#[ignore = "slow: waits 35 s for a record to expire"]
fn a_pod_whose_annotations_were_erased_is_known_by_its_label() {
    let pools = Pools::new(&[1, 2]);
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]);
    let scope = json!({"rules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": pools.name}}, "reinvocationPolicy": "IfNeeded"});
    let erase =
        json!([{"op": "add", "path": "/metadata/annotations", "value": {"erased": "true"}}]);
    let _stub = Stub::install_as("z-stub", &SANDBOX, scope, Some(erase), |_| {});
    let probe = with(
        pools.workload("Job", 1)["spec"]["template"].take(),
        json!({"metadata": {"name": "probe"}}),
    );
    eventually("the eraser to be called", || {
        let pod =
            pools.api.create(&format!("{}?dryRun=All", pools.path("Pod", "")), &probe).unwrap();
        pod["metadata"].get("annotations").map(drop).ok_or(String::new())
    });

    pools.deploy(&pools.spread("Deployment", "2 -", Some(1)), 3, json!({}));
    assert_eq!(pools.serving(), "1/2");
    pools.expect_counted("1/2");
    eventually_eq("the pods that are marked again", 3, || {
        let reasons = pools
            .list("Pod")
            .into_iter()
            .map(|pod| pod["metadata"]["annotations"][marks::PLACEMENT].to_string());
        reasons.filter(|reason| reason.contains("known by its label")).count()
    });
}
