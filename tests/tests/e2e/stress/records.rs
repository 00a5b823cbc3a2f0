//! The ledger's records: how long they hold, and how many there are.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{object, spread, with, workload},
    sandbox::Stub,
};

use super::{events, try_pod_of};
use crate::{SANDBOX, exclusive::exclusive};

/// A Deployment whose ReplicaSet reports that a quota refuses all but one of its pods.
fn over_quota<'a>(sandbox: &'a Sandbox, limits: &str, deployment: &Value) -> Namespace<'a> {
    let ns = Namespace::new(sandbox);
    ns.create(&object("ResourceQuota", json!({"hard": {"pods": "1"}})));
    ns.expect("ResourceQuota", "/status/hard/pods", json!("1"));
    ns.create(&spread("Deployment", limits));
    ns.create(deployment);
    ns.expect_event("FailedCreate", "exceeded quota");
    ns
}

/// A ReplicaSet does not notice a quota's end by itself.
fn lift_quota(ns: &Namespace<'_>) {
    ns.delete("ResourceQuota", "web");
    let set = ns.path("ReplicaSet", ns.list("ReplicaSet")[0]["metadata"]["name"].as_str().unwrap());
    ns.api.patch(&set, &json!({"metadata": {"annotations": {"quota": "lifted"}}})).unwrap();
}

#[test]
#[ignore = "slow: each round of creates takes 7 s"]
fn no_cap_is_exceeded_when_a_failing_owner_recovers_beside_a_slow_webhook() {
    let sandbox = exclusive();
    let ns = over_quota(&sandbox, "3 4 -", &workload("Deployment", 8));
    let is_called = Arc::new(AtomicBool::new(false));
    let called = is_called.clone();
    let linger = move |review: &str| {
        called.store(true, Ordering::Relaxed);
        if review.contains(r#""dryRun":false"#) {
            tokio::task::block_in_place(|| std::thread::sleep(Duration::from_secs(7)));
        }
    };
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]);
    let scope = json!({"rules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}});
    let _slow = Stub::install_as("slow", &sandbox, scope, None, linger);
    eventually_eq("the slow webhook is called", true, || {
        drop(try_pod_of(&ns, "other"));
        is_called.load(Ordering::Relaxed)
    });

    lift_quota(&ns);
    ns.await_ready("web", 8);
    assert_eq!((ns.shape(), events(&ns, "CreatePodFailed")), ("3/4/1".into(), Vec::new()));
}

#[test]
fn recovery_from_a_quota_waits_for_no_record_to_expire() {
    // A pod that was sent nowhere would be adopted into the subset of whichever node it got.
    let unscheduled = json!({"spec": {"template": {"spec": {"schedulerName": "none"}}}});
    let deployment = with(workload("Deployment", 6), unscheduled);
    for (limits, shape) in [("2 -", [2, 4, 0]), ("2 2", [2, 2, 2])] {
        let ns = over_quota(&SANDBOX, limits, &deployment);
        eventually_eq("refused creates seem to hold the slots", true, || {
            let entries = ns.status().versioned_subset_statuses.into_values().flatten();
            entries.map(|entry| entry.occupancy()).sum::<u64>() >= 4
        });
        let lifted = Instant::now();
        lift_quota(&ns);
        eventually_eq("the pods that were sent to a, to b and nowhere", shape, || {
            let pods = ns.pods();
            [Some("a"), Some("b"), None]
                .map(|subset| pods.iter().filter(|pod| pod.subset_in("web") == subset).count())
        });
        println!("{limits} was in shape {:.1?} after the quota's end", lifted.elapsed());
        assert_eq!(events(&ns, "CreatePodFailed"), [""; 0]);
    }
}

#[test]
#[ignore = "slow: replaces 200 pods"]
fn without_the_controller_the_status_stays_within_the_workloads_size() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "50% 50%", 20, "10/10");
    ns.expect_counted("10/10");
    sandbox.product.stop_controller();
    let await_new_pods = |old| {
        eventually_eq("all pods are new", true, || {
            ns.uids().is_disjoint(&old) && ns.pods().len() == 20
        })
    };
    let await_few_records = || {
        eventually("few records", || match ns.status().record_keys().count() {
            ..=40 => Ok(()),
            many => Err(format!("{many} records")),
        })
    };
    for _ in 0..6 {
        let old = ns.uids();
        ns.api.delete(&ns.path("Pod", "")).unwrap();
        await_new_pods(old);
    }
    await_few_records();

    for release in 0..4 {
        let (old, labels) = (ns.uids(), json!({"release": release.to_string()}));
        let spec = json!({"strategy": {"rollingUpdate": {"maxSurge": "100%"}}, "template": {"metadata": {"labels": labels}}});
        ns.patch("Deployment", json!({"spec": spec}));
        await_new_pods(old);
    }
    await_few_records();
    ns.expect_shape("10/10");
}
