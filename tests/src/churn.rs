//! Steady pod churn, to run faults under.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering},
    time::Duration,
};

use serde_json::json;
use spread_core::objects::Pod;

use crate::{
    Namespace, Sandbox, eventually_eq,
    manifests::{named_workload, spread, with, workload},
};

/// Runs `fault` while spread pods are replaced and unrelated ones created. No cap may be exceeded,
/// no unrelated pod refused, and the shape must be the declared one afterwards.
///
/// `fault` is given a function that waits for some more rounds of churn.
pub fn under_churn(sandbox: &Sandbox, fault: impl FnOnce(&Namespace<'_>, &dyn Fn())) {
    under_churn_in(Namespace::new(sandbox), Duration::from_millis(100), fault);
}

/// The same in an empty namespace of any cluster, with this pause between rounds.
pub fn under_churn_in(
    ns: Namespace<'_>,
    pause: Duration,
    fault: impl FnOnce(&Namespace<'_>, &dyn Fn()),
) {
    ns.create(&spread("Deployment", "2 3 -"));
    ns.create(&workload("Deployment", 7));
    ns.expect_shape("2/3/2");
    // A Job that Kubernetes leaves alone, so that we can make its pods.
    let mut job = ns.create(&with(
        named_workload("other", "Job", 1),
        json!({"spec": {"managedBy": "example.com/test"}}),
    ));
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "other", "uid": job["metadata"]["uid"], "controller": true});
    let metadata = json!({"generateName": "other-", "ownerReferences": [owner]});
    let unrelated = with(
        job["spec"]["template"].take(),
        json!({"kind": "Pod", "metadata": metadata, "spec": {"schedulerName": "none"}}),
    );

    let (stop, rounds) = (AtomicBool::new(false), AtomicU32::new(0));
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(1);
            // After an outage the ReplicaSet's watch is late. If a pod of its making comes and goes
            // before that is back, Kubernetes waits five minutes for it.
            let mut is_owner_behind = false;
            while !stop.load(Ordering::Relaxed) {
                std::thread::sleep(pause);
                // The API server itself may be away.
                let Ok(mut list) =
                    ns.api.get(&format!("{}?labelSelector=app%3Dweb", ns.path("Pod", "")))
                else {
                    is_owner_behind = true;
                    continue;
                };
                let mut pods: Vec<Pod> = serde_json::from_value(list["items"].take()).unwrap();
                pods.retain(Pod::is_active);
                let count =
                    |subset| pods.iter().filter(|pod| pod.subset_in("web") == Some(subset)).count();
                assert!(count("a") <= 2 && count("b") <= 3, "a cap is exceeded: {}", ns.shape());
                is_owner_behind = is_owner_behind && !has_seen_all(&ns, &pods);
                let may_delete = pods.len() > 4 && !is_owner_behind;
                if let Some(pod) = rng.choice(&pods).filter(|_| may_delete) {
                    let _ = ns.api.delete(&ns.path("Pod", &pod.id.name));
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
                if let Err(refusal) = ns.try_create(&unrelated) {
                    let is_ours = ["workloadspread", "workload-spread"]
                        .iter()
                        .any(|name| refusal.message.to_lowercase().contains(name));
                    assert!(!is_ours, "an unrelated pod was refused: {refusal:?}");
                }
            }
        });
        let some_rounds = || {
            let enough = rounds.load(Ordering::Relaxed) + 5;
            eventually_eq("pods are being replaced", true, || {
                rounds.load(Ordering::Relaxed) >= enough || churn.is_finished()
            });
        };
        let _stop = Stop(&stop);
        some_rounds();
        fault(&ns, &some_rounds);
        some_rounds();
    });
    ns.expect_shape("2/3/2");
    ns.expect_counted("2/3/2");
}

/// Whether the ReplicaSet has all of its pods, and has seen each turn ready.
fn has_seen_all(ns: &Namespace<'_>, pods: &[Pod]) -> bool {
    let ready = pods.iter().filter(|pod| pod.is_ready()).count();
    ns.api.get(&ns.path("ReplicaSet", "")).is_ok_and(|sets| {
        let set = &sets["items"][0];
        set["spec"]["replicas"] == ready && set["status"]["readyReplicas"] == ready
    })
}

/// Ends the churn also when the test panics.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
