//! One policy over many workloads.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually_eq,
    manifests::{ZONE, example, named_workload},
    repository,
    sandbox::{Api, Options, built, output},
};

use crate::{
    report::{Report, median},
    rig::{self, await_quiet, create_all},
};

pub const POLICIES: &str = "/apis/workloadspread.io/v1alpha1/spreadpolicies";
const NAMESPACES: usize = 200;
const WORKLOADS: usize = 2000;
const WHAT: &str = "One policy, 2,000 Deployments in 200 namespaces";

fn name(i: usize) -> String {
    format!("team-{}", i % NAMESPACES)
}

/// A cluster in which every workload has one running pod, and no spread.
fn start() -> Sandbox {
    let sandbox = Sandbox::start(Options::default().set("webhook.replicas=1"));
    let api = &sandbox.api;
    for (zone, pool) in [("a", "spot"), ("b", "on-demand"), ("c", "on-demand")] {
        sandbox.add_node(
            &format!("{pool}-{zone}"),
            json!({ZONE: format!("zone-{zone}"), "pool": pool}),
            json!([]),
        );
    }
    let namespace = |i| json!({"metadata": {"name": name(i), "labels": {"tier": "apps"}}});
    create_all(api, (0..NAMESPACES).map(|i| ("/api/v1/namespaces".into(), namespace(i))));
    let path = |i| Namespace::existing(&sandbox, &name(i)).path("Deployment", "");
    create_all(
        api,
        (0..WORKLOADS).map(|i| (path(i), named_workload(&format!("app-{i}"), "Deployment", 1))),
    );
    for i in 0..NAMESPACES {
        eventually_eq("the pods", true, || {
            api.list(&path(i)).iter().all(|one| one["status"]["readyReplicas"] == 1)
        });
    }
    sandbox
}

/// Times `kubectl spread report` for the policy's file, and again once the policy covers the workloads.
pub fn measure_report(report: &mut Report) {
    let sandbox = start();
    let mut time = |when: &str, args: &[&str]| {
        let run = |_| {
            let mut plugin = Command::new(built("kubectl-spread"));
            plugin.env("KUBECONFIG", &sandbox.kubeconfig).current_dir(repository(""));
            plugin.args(["report", "-A", "--by=namespace", "--price=spot=0.35", "-o=json"]);
            let started = Instant::now();
            let printed = output(plugin.args(args)).unwrap();
            let seconds = started.elapsed().as_secs_f64();
            let figures: Value = serde_json::from_str(&printed).unwrap();
            assert_eq!(figures["total"]["pods"], WORKLOADS);
            seconds
        };
        report.at_most(
            &format!("{WHAT}: seconds for a report {when}"),
            median((0..3).map(run)),
            5.0,
        );
    };
    time("before it is applied", &["-f=examples/fleet/stateless.yaml"]);
    let api = &sandbox.api;
    api.create(POLICIES, &example("fleet/stateless")[0]).unwrap();
    await_covered(api, "Enforcing", &json!(1));
    await_quiet(|| rig::our_writes(api));
    time("once it covers them", &[]);
}

/// Waits until this generation of the policy covers every workload, with this reason for `Ready`.
fn await_covered(api: &Api, reason: &str, generation: &Value) {
    let started = Instant::now();
    while started.elapsed() < rig::LONGEST_STEP {
        let status = api.get(&format!("{POLICIES}/stateless")).unwrap()["status"].take();
        if status["observedGeneration"] == *generation
            && status["covered"] == WORKLOADS
            && status["conditions"][0]["reason"] == reason
        {
            break;
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}

/// Each workload's spread adopts its pod.
pub fn measure(report: &mut Report) {
    let sandbox = start();
    let api = &sandbox.api;
    let policy = format!("{POLICIES}/stateless");
    let programs = [
        ("we", Vec::from_iter(sandbox.product.pods().iter().map(|pod| pod.process.id()))),
        ("the API server", vec![sandbox.pid("kube-apiserver")]),
        ("etcd", vec![sandbox.pid("etcd")]),
        ("the controller manager", vec![sandbox.pid("kube-controller-manager")]),
    ];
    let spent = || programs.each_ref().map(|(_, pids)| rig::cpu_seconds(pids));
    let time = |what: &str, reason: &str, step: &dyn Fn() -> Value| {
        let (writes, before) = (await_quiet(|| rig::our_writes(api)), spent());
        let (started, generation) = (Instant::now(), step()["metadata"]["generation"].take());
        await_covered(api, reason, &generation);
        let (seconds, after) = (started.elapsed().as_secs_f64(), spent());
        let each =
            (0..programs.len()).map(|i| format!("{} {:.1}", programs[i].0, after[i] - before[i]));
        println!(
            "\n{WHAT}: {seconds:.1} s and {} writes to {what} them. CPU seconds: {}.",
            rig::our_writes(api) - writes,
            Vec::from_iter(each).join(", ")
        );
        seconds
    };
    let covered = time("cover", "Enforcing", &|| {
        api.create(POLICIES, &example("fleet/stateless")[0]).unwrap()
    });
    report.at_most(&format!("{WHAT}: seconds until all are covered and counted"), covered, 20.0);

    // The scope lists the new namespaces at its next sweep.
    eventually_eq("the scope", true, || {
        api.text("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations")
            .unwrap()
            .contains(&name(NAMESPACES - 1))
    });
    await_quiet(|| rig::our_writes(api));
    let (writes, millicores) = rig::at_rest(&sandbox);
    report.at_most("The same, settled: writes in 30 s", writes, 0.0);
    let memory: u64 = sandbox.product.pods().iter().map(|pod| pod.process.peak_memory()).sum();
    let edit = |spec: Value| api.patch(&policy, &json!({"spec": spec})).unwrap();
    let skew = json!({"template": {"balanceAcross": {"maxSkew": 2}}});
    let edited = time("edit", "Enforcing", &|| edit(skew.clone()));
    report.at_most("The same: seconds for an edit", edited, 15.0);
    let paused = time("pause", "Paused", &|| {
        let written = || {
            api.metric(
                "apiserver_request_total",
                &[
                    "code=\"200\"",
                    ",resource=\"workloadspreads\"",
                    "subresource=\"\"",
                    "verb=\"PUT\"",
                ],
            )
        };
        let (before, started, policy) = (written(), Instant::now(), edit(json!({"paused": true})));
        while written() < before + WORKLOADS as f64 && started.elapsed() < rig::LONGEST_STEP {
            std::thread::sleep(Duration::from_secs(1));
        }
        println!("\nEvery spread was paused after {:.0} s.", started.elapsed().as_secs_f64());
        policy
    });
    report.at_most("The same: seconds for a pause", paused, 5.0);
    println!("\nAt rest it takes {millicores:.1} millicores, with a peak of {memory} MiB.");
}
