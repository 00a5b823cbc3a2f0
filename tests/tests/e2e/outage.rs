//! Killing our processes.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{ZONE, named_workload, spread, with, workload},
    sandbox::{Options, Product, Stub},
};

/// A sandbox for one test at a time, with everything running.
fn exclusive() -> MutexGuard<'static, Sandbox> {
    static SANDBOX: LazyLock<Mutex<Sandbox>> =
        LazyLock::new(|| Mutex::new(Sandbox::start(Options::default())));
    let sandbox = SANDBOX.lock();
    // The test before may have failed with the webhook down.
    sandbox.product.start_webhooks(&sandbox);
    sandbox.product.start_controller(&sandbox);
    await_policy(&sandbox);
    sandbox
}

/// The API server takes a while to notice a new policy, the kind of its parameters, and them.
pub fn await_policy(sandbox: &Sandbox) {
    let ns = Namespace::new(sandbox);
    Product::await_calls(sandbox);
    ns.create(&spread("Job", "-"));
    sandbox.product.kill_webhooks();
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "web", "uid": "1", "controller": true});
    let pod = with(
        workload("Job", 1)["spec"]["template"].take(),
        json!({"metadata": {"name": "probe", "ownerReferences": [owner]}}),
    );
    eventually("the policy to hold a pod", || {
        match ns.api.create(&format!("{}?dryRun=All", ns.path("Pod", "")), &pod) {
            Err(refusal) if refusal.message.contains("its webhook did not see it") => Ok(()),
            other => Err(format!("{other:?}")),
        }
    });
    sandbox.product.start_webhooks(sandbox);
    Product::await_calls(sandbox);
}

fn refused_creates(sandbox: &Sandbox) -> f64 {
    sandbox
        .api
        .metric("apiserver_request_total", &["code=\"403\"", "resource=\"pods\"", "verb=\"POST\""])
}

#[test]
fn the_shape_survives_a_webhook_that_is_killed_twice_in_a_burst() {
    let sandbox = exclusive();
    // A second webhook holds the 20th and the 70th create until ours is dead, so that both kills
    // come in the middle of a round.
    let (reached, await_reached) = mpsc::channel();
    let (resume, await_resume) = mpsc::channel();
    let gate = Arc::new((AtomicU32::new(0), Mutex::new(await_resume)));
    let calls = gate.clone();
    let hold = move |_: &str| {
        if matches!(gate.0.fetch_add(1, Ordering::Relaxed), 20 | 70) {
            reached.send(()).unwrap();
            tokio::task::block_in_place(|| gate.1.lock().recv().unwrap());
        }
    };
    let ns = Namespace::spreading(&sandbox, "Deployment", "40 40 -", 0, "0/0/0");
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]);
    let scope = json!({"rules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}});
    let _stub = Stub::install(&sandbox, scope, None, hold);
    let probe =
        with(workload("Job", 1)["spec"]["template"].take(), json!({"metadata": {"name": "probe"}}));
    eventually_eq("the second webhook is called", true, || {
        ns.api.create(&format!("{}?dryRun=All", ns.path("Pod", "")), &probe).unwrap();
        calls.0.load(Ordering::Relaxed) > 0
    });

    ns.scale("Deployment", 120);
    for _ in 0..2 {
        await_reached.recv_timeout(Duration::from_secs(120)).unwrap();
        sandbox.product.kill_webhooks();
        assert!(ns.pods().len() < 120);
        resume.send(()).unwrap();
        sandbox.product.start_webhooks(&sandbox);
    }
    ns.expect_shape("40/40/40");
    ns.expect_counted("40/40/40");
}

#[test]
fn an_outage_holds_spread_pods_and_no_others() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "2 -", 1, "1/0");
    let others = ["StatefulSet", "Job"].map(|kind| {
        let ns = Namespace::new(&sandbox);
        ns.create(&spread(kind, "1 -"));
        (kind, ns)
    });
    sandbox.product.kill_webhooks();

    // Its ReplicaSet's name begins like those of the target.
    ns.create(&named_workload("web-canary", "Deployment", 2));
    let ready = || {
        ns.pods_of("web-canary")
            .into_iter()
            .filter(|pod| pod.ready_since.is_some())
            .collect::<Vec<_>>()
    };
    eventually_eq("the unrelated pods", 2, || ready().len());
    let unrelated = ready();
    ns.delete("Pod", &unrelated[0].id.name);
    ns.evict(&unrelated[1].id.name).unwrap();
    eventually_eq("their replacements", 2, || ready().len());

    ns.scale("Deployment", 5);
    ns.expect_event(
        "FailedCreate",
        "WorkloadSpread web places this pod, but its webhook did not see it",
    );
    for (kind, ns) in &others {
        ns.create(&workload(kind, 2));
        ns.expect_event("FailedCreate", "its webhook did not see it");
    }
    let awaiting = Namespace::new(&sandbox);
    awaiting.create(&crate::awaiting::awaiting("Deployment", 2));
    awaiting
        .expect_event("FailedCreate", "awaits a WorkloadSpread, but its webhook did not see it");
    assert_eq!([ns.shape(), others[0].1.shape(), others[1].1.shape()], ["1/0", "0/0", "0/0"]);

    sandbox.product.start_webhooks(&sandbox);
    ns.expect_shape("2/3");
    others.iter().for_each(|(_, ns)| ns.expect_shape("1/1"));
    awaiting.create(&spread("Deployment", "1 -"));
    awaiting.expect_shape("1/1");
}

#[test]
fn owners_that_have_backed_off_for_long_are_made_to_retry() {
    let sandbox = exclusive();
    for kind in ["Deployment", "StatefulSet"] {
        let ns = Namespace::spreading(&sandbox, kind, "2 -", 0, "0/0");
        sandbox.product.kill_webhooks();
        ns.scale(kind, 5);
        let owner_kind = if kind == "Deployment" { "ReplicaSet" } else { kind };
        let owner = eventually("the owner", || ns.list(owner_kind).pop().ok_or(String::new()));
        let owner = ns.path(owner_kind, owner["metadata"]["name"].as_str().unwrap());
        // Each failure doubles the owner's pause. After 18 it is 1,000 s, as in a long outage.
        for attempt in 0..20 {
            let before = refused_creates(&sandbox);
            ns.api
                .patch(
                    &owner,
                    &json!({"metadata": {"annotations": {"attempt": attempt.to_string()}}}),
                )
                .unwrap();
            eventually("a refusal", || {
                (refused_creates(&sandbox) > before).then_some(()).ok_or(String::new())
            });
        }
        let probes =
            || sandbox.api.metric("apiserver_request_total", &["code=\"500\"", "dry_run=\"All\""]);
        let before = probes();
        eventually("the controller to notice", || {
            (probes() > before).then_some(()).ok_or(String::new())
        });

        sandbox.product.start_webhooks(&sandbox);
        let back = std::time::Instant::now();
        ns.expect_shape("2/3");
        println!("the {kind} was in shape {:.1?} after the webhook was back", back.elapsed());
    }
}

#[test]
fn the_shape_holds_without_the_controller() {
    let sandbox = exclusive();
    let ns = Namespace::spreading(&sandbox, "Deployment", "33% 33% 34%", 3, "1/1/1");
    sandbox.product.stop_controller();
    for (replicas, shape) in [(12, "4/4/4"), (6, "2/2/2"), (9, "3/3/3")] {
        ns.scale("Deployment", replicas);
        ns.expect_shape(shape);
    }
    ns.finish(&ns.pods_in("a")[0].id.name, "Failed");
    ns.expect_shape("3/3/3");
    sandbox.product.start_controller(&sandbox);
    ns.expect_counted("3/3/3");
}

#[test]
fn without_strict_pods_start_unplaced_and_are_adopted_or_reported() {
    let sandbox = Sandbox::start(Options::default().set("strict=false"));
    let namespaces = ["zone-b", "zone-c"].map(|zone| {
        let ns = Namespace::new(&sandbox);
        ns.create(&spread("Deployment", "2 -"));
        (zone, ns)
    });
    sandbox.product.kill_webhooks();
    for (zone, ns) in &namespaces {
        ns.create(&with(
            workload("Deployment", 2),
            json!({"spec": {"template": {"spec": {"nodeSelector": {ZONE: zone}}}}}),
        ));
    }

    let [(_, adopted), (_, reported)] = &namespaces;
    adopted.expect_shape("0/2");
    assert!(adopted.list("Pod").iter().all(|pod| pod["metadata"]["annotations"][marks::PLACEMENT] == "adopted on node node-b"));
    reported.expect_shape("0/0 and 2 elsewhere");
    reported.expect_event("PodsUnplaced", "In no subset: web-");
}
