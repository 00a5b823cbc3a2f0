//! Killing our processes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::json;
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{ZONE, named_spread, named_workload, spread, subsets, term, with, workload},
    sandbox::{Options, Product, Stub},
    stored::POLICIES,
    variable,
};

use crate::{
    awaiting::{awaiting, back_off},
    exclusive::{Exclusive, exclusive},
    stress::try_pod_of,
};

/// An exclusive sandbox whose API server holds pods while the webhook is down.
pub fn holding() -> Exclusive {
    let sandbox = exclusive();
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
#[ignore = "slow: makes 120 pods amid two outages"]
fn the_shape_survives_a_webhook_that_is_killed_twice_in_a_burst() {
    let sandbox = holding();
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
    let sandbox = holding();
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
    let workload = awaiting("Deployment", 2);
    let awaiting = Namespace::new(&sandbox);
    awaiting.create(&workload);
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
#[ignore = "slow: has 40 creates refused, one by one"]
fn owners_that_have_backed_off_for_long_are_made_to_retry() {
    let sandbox = holding();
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
        let back = Instant::now();
        ns.expect_shape("2/3");
        println!("the {kind} was in shape {:.1?} after the webhook was back", back.elapsed());
    }
}

#[test]
#[ignore = "slow: waits out the hold for each way to lose the webhook"]
fn however_the_webhook_is_lost_only_fixed_pods_are_held_for_long_and_critical_ones_never() {
    let sandbox = Sandbox::start(Options::default().set("holdSeconds=3"));
    let (api, product) = (&sandbox.api, &sandbox.product);
    let admission = "/apis/admissionregistration.k8s.io/v1";
    let switches = || {
        api.get("/apis/rbac.authorization.k8s.io/v1/namespaces/workload-spread/rolebindings/workload-spread-outage").ok()
    };
    let in_b = json!({"spec": {"template": {"spec": {"nodeSelector": {ZONE: "zone-b"}}}}});
    let free = ["Deployment", "StatefulSet"].map(|kind| {
        let ns = Namespace::new(&sandbox);
        ns.create(&spread(kind, "0 -"));
        ns.create(&with(awaiting(kind, 0), in_b.clone()));
        (kind, ns)
    });
    let jobs = Namespace::new(&sandbox);
    let fixed = json!({"spec": {"scheduleStrategy": {"type": "Fixed"}}});
    jobs.create(&with(named_spread("fixed", "Job", "-"), fixed));
    jobs.create(&named_spread("free", "Job", "-"));
    let role = jobs.path_in("rbac.authorization.k8s.io/v1", "Role", "workload-spread-hold");
    eventually_eq("the Role lists both", true, || {
        api.get(&role).is_ok_and(|role| role.to_string().contains("=free"))
    });
    let expect_held = |job: &str, by: &str| {
        eventually(&format!("a pod of {job} to be held by {by}"), || match try_pod_of(&jobs, job) {
            Err(no) if no.message.contains("did not see it") && no.message.contains(by) => Ok(()),
            other => Err(format!("{other:?}")),
        })
    };
    let grow = |size| free.iter().for_each(|(kind, ns)| ns.scale(kind, size));
    let expect_adopted =
        |size| free.iter().for_each(|(_, ns)| ns.expect_shape(&format!("0/{size}")));

    // It is down, and the controller starts only when the owners have backed off for long.
    product.stop_controller();
    product.kill_webhooks();
    expect_held("free", "hold");
    grow(1);
    for (kind, ns) in &free {
        ns.expect_event("FailedCreate", "did not see it");
        back_off(ns, kind);
    }
    for class in ["system-cluster-critical", "system-node-critical"] {
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "fixed", "uid": "1", "controller": true});
        let metadata = json!({"name": "critical", "ownerReferences": [owner]});
        let critical = json!({"metadata": metadata, "spec": {"priorityClassName": class}});
        let pod = with(awaiting("Job", 1)["spec"]["template"].take(), critical);
        api.create(&format!("{}?dryRun=All", jobs.path("Pod", "")), &pod).unwrap();
    }
    product.start_controller(&sandbox);
    expect_adopted(1);
    expect_held("fixed", "hold");
    let before = switches().unwrap();
    product.start_controller(&sandbox);
    grow(2);
    expect_adopted(2);
    assert_eq!(switches(), Some(before), "a new leader holds no pod again");
    product.start_webhooks(&sandbox);
    jobs.create(&named_workload("fixed", "Job", 1));
    assert!(jobs.await_ready("fixed", 1)[0].labels.contains_key(marks::CHECKED));
    eventually_eq("the switches", None, switches);

    // It hangs, and the controller does not live to see it back.
    product.webhooks().iter().for_each(|replica| replica.process.signal("STOP"));
    grow(3);
    expect_adopted(3);
    let calls = || api.metric("apiserver_admission_webhook_request_total", &["create.pod"]);
    eventually_eq("a pod is admitted without a call", true, || {
        let before = calls();
        try_pod_of(&jobs, "free").is_ok() && calls() == before
    });
    product.stop_controller();
    product.start_webhooks(&sandbox);
    eventually_eq("the switches", None, switches);

    // Its configuration is gone. The hold is back, and ends again.
    api.delete(&format!("{admission}/mutatingwebhookconfigurations/00-workload-spread-webhook"))
        .unwrap();
    expect_held("free", "hold");
    product.start_controller(&sandbox);
    grow(4);
    expect_adopted(4);
    api.delete(&format!("{admission}/validatingadmissionpolicies/workload-spread-hold")).unwrap();
    expect_held("fixed", "hold-early");
}

/// `PAUSED_SPREADS=400` runs it at full size. With `PAUSED_HUNG=1` the webhook hangs, and each
/// workload also has a pod that waits for a node.
#[test]
fn a_policy_is_not_ready_in_an_outage_and_its_pause_frees_every_held_pod() {
    let (sandbox, count) = (holding(), variable("PAUSED_SPREADS").unwrap_or(5) as usize);
    let (ns, pending) = (Namespace::new(&sandbox), variable("PAUSED_HUNG").unwrap_or(0).min(1));
    let (api, path) = (ns.api, format!("{POLICIES}/{}", ns.name));
    let mut nowhere = subsets("1 -");
    nowhere[0]["requiredNodeSelectorTerm"] = term("pool", "none");
    let template = json!({"subsets": nowhere, "scheduleStrategy": {"type": "Fixed"}});
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": ns.name}});
    let spec = json!({"namespaceSelector": selector, "template": template});
    let policy = json!({"apiVersion": "workloadspread.io/v1alpha1", "kind": "SpreadPolicy", "metadata": {"name": ns.name}, "spec": spec});
    api.create(POLICIES, &policy).unwrap();
    let names = Vec::from_iter((0..count).map(|i| format!("app-{i}")));
    names.iter().for_each(|name| drop(ns.create(&named_workload(name, "Deployment", pending))));
    let status = || api.get(&path).unwrap()["status"].take();
    eventually_eq("the covered workloads", json!(count), || status()["covered"].take());
    eventually_eq("the pods", count * pending as usize, || ns.list("Pod").len());

    if pending > 0 {
        sandbox.product.webhooks().iter().for_each(|replica| replica.process.signal("STOP"));
    } else {
        sandbox.product.kill_webhooks();
    }
    let grown = json!({"spec": {"replicas": pending + 1}});
    names.iter().for_each(|name| drop(api.patch(&ns.path("Deployment", name), &grown).unwrap()));
    eventually_eq("the policy", "WebhookUnreachable", || {
        status()["conditions"][0]["reason"].take()
    });
    ns.expect_event("FailedCreate", "did not see it");

    let paused = Instant::now();
    api.patch(&path, &json!({"spec": {"paused": true}})).unwrap();
    let freed = format!("{}?labelSelector=!{}", ns.path("Pod", ""), marks::SUBSET);
    let all = count * (1 + pending as usize);
    for enough in [1, all / 2, all] {
        eventually_eq("enough pods are free", true, || api.list(&freed).len() >= enough);
        println!("{enough} of {all} pods were made {:.1?} after the pause", paused.elapsed());
    }
    api.delete(&path).unwrap();
}

#[test]
fn the_shape_holds_without_the_controller() {
    let sandbox = holding();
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
#[ignore = "slow: installs in another way, and so takes a control plane"]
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
