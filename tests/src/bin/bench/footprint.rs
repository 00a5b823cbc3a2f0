//! Memory, and what a settled cluster costs. One webhook replica and the controller, added up.

use std::time::Duration;

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{named_spread, named_workload, spread, with, workload},
};

use crate::{
    report::Report,
    rig::{self, Rig, await_quiet, create_all, requests, time_until},
};

const MANY_PODS: u64 = 50_000;
/// A little more than the 90 s for which the API server keeps an idle connection open.
const KEEP_ALIVE: Duration = Duration::from_secs(100);

/// With the labels that charts commonly have. A StatefulSet adds three, of which two are the pod's own.
fn labelled(workload: Value) -> Value {
    let keys = ["name", "instance", "version", "component", "part-of", "managed-by"];
    let labels = keys.map(|key| (format!("app.kubernetes.io/{key}"), format!("the-{key}-of-it")));
    with(
        workload,
        json!({"spec": {"template": {"metadata": {"labels": (Value::from_iter(labels))}}}}),
    )
}

fn fill(ns: &Namespace<'_>, pods: u64) {
    let set = labelled(with(
        workload("StatefulSet", pods),
        json!({"spec": {"podManagementPolicy": "Parallel"}}),
    ));
    time_until(
        ns,
        "StatefulSet",
        move |set| set["status"]["replicas"] == pods,
        || drop(ns.create(&set)),
    );
}

pub fn beside_other_pods(report: &mut Report) {
    let rig = Rig::start();
    // New processes, which have not served the warm-up.
    rig.sandbox.product.start_webhooks(&rig.sandbox);
    rig.sandbox.product.start_controller(&rig.sandbox);
    let idle = peak_through_restart(&rig);
    for ns in (0..10).map(|_| rig.namespace()) {
        let workloads = (0..50)
            .map(|i| labelled(named_workload(&format!("app-{i}"), "Deployment", MANY_PODS / 500)));
        create_all(ns.api, workloads.map(|workload| (ns.path("Deployment", ""), workload)));
        eventually_eq("the pods", MANY_PODS / 10, || {
            ns.list("ReplicaSet")
                .iter()
                .filter_map(|set| set["status"]["replicas"].as_u64())
                .sum::<u64>()
        });
    }
    let more = peak_through_restart(&rig) - idle;
    report.at_most("50,000 pods in namespaces without spreads: MiB more than idle", more, 5.0);
}

/// What the chart's requests are derived from.
pub fn per_pod(report: &mut Report) {
    let (rig, pods) = (Rig::start(), 100_000);
    let controller = || {
        rig.sandbox.product.start_controller(&rig.sandbox);
        let controller = rig.sandbox.product.controllers().remove(0);
        await_quiet(|| controller.metric("reconciles_total", &[]));
        controller.process.peak_kibibytes() as f64
    };
    let idle = controller();
    for ns in (0..200).map(|_| rig.namespace()) {
        ns.create(&spread("StatefulSet", "40% 30% 30%"));
        fill(&ns, pods / 200);
    }
    let running = rig.sandbox.product.controllers()[0].process.peak_kibibytes() as f64;
    let [running, restarted] = [running, controller()].map(|peak| (peak - idle) / pods as f64);
    println!(
        "\nOf {pods} StatefulSet pods with ten labels, each takes {running:.2} KiB of the controller's \
         memory as they are made, and {restarted:.2} KiB in a restart."
    );
    report.at_most("100,000 pods: KiB for each", running.max(restarted), 1.0);
}

pub fn many_namespaces(report: &mut Report) {
    let rig = Rig::start();
    let api = &rig.sandbox.api;
    let names: Vec<_> = (0..1000).map(|i| format!("team-{i}")).collect();
    let in_each = |path: &dyn Fn(&str) -> String, object: &dyn Fn(&str) -> Value| {
        create_all(api, names.iter().map(|name| (path(name), object(name))));
    };
    let path = |kind| {
        let sandbox = &rig.sandbox;
        move |name: &str| Namespace::existing(sandbox, name).path(kind, "")
    };
    in_each(&|_| "/api/v1/namespaces".into(), &|name| json!({"metadata": {"name": name}}));
    in_each(&path("WorkloadSpread"), &|_| named_spread("web", "Deployment", "40% 30% 30%"));
    in_each(&path("Deployment"), &|_| labelled(workload("Deployment", 10)));
    let sockets = || rig.sandbox.product.pods().iter().map(|pod| pod.process.sockets()).sum();
    let mut busy: usize = 0;
    for ns in names.iter().map(|name| Namespace::existing(&rig.sandbox, name)) {
        ns.expect_counted("4/3/3");
        busy = busy.max(sockets());
    }
    let what = "1,000 namespaces, each with a spread and 10 pods";
    await_quiet(|| rig::writes(api));
    println!(
        "\n{what}: up to {busy} sockets while they are made, the API server's calls included, \
         and {} after the last write.",
        sockets()
    );
    std::thread::sleep(KEEP_ALIVE);
    report.at_most(&format!("{what}: sockets at rest"), sockets() as f64, 100.0);
    report.at_most(&format!("{what}: peak MiB"), peak_through_restart(&rig), 80.0);

    // Kubernetes' own controllers are still reporting on their Deployments, and we watch those.
    let verbs = ["POST", "PUT", "PATCH", "DELETE"];
    await_quiet(|| requests(api, "replicasets", &verbs) + requests(api, "deployments", &verbs));
    let (writes, millicores) = rig::at_rest(&rig.sandbox);
    report.at_most("The same, settled: writes in 30 s", writes, 0.0);
    report.at_most("The same, settled: millicores", millicores, 5.0);
}

/// The higher of the peak so far and that of new processes, through their first pass.
fn peak_through_restart(rig: &Rig) -> f64 {
    let (sandbox, product) = (&rig.sandbox, &rig.sandbox.product);
    let running = peak_mebibytes(rig);
    product.start_webhooks(sandbox);
    product.start_controller(sandbox);
    let spreads = sandbox.api.list("/apis/apps.kruise.io/v1alpha1/workloadspreads").len() as f64;
    eventually_eq("every spread has had a pass", true, || {
        product.controllers()[0].metric("reconciles_total", &[]) >= spreads
    });
    let restarted = peak_mebibytes(rig);
    println!(
        "\nThey peaked at {running:.1} MiB while the pods were made, and at {restarted:.1} MiB in a restart."
    );
    running.max(restarted)
}

fn peak_mebibytes(rig: &Rig) -> f64 {
    let pods = rig.sandbox.product.pods();
    let each: Vec<_> =
        pods.iter().map(|pod| pod.process.peak_kibibytes() as f64 / 1024.0).collect();
    eprintln!("The peaks of the webhook and the controller: {each:.1?} MiB");
    each.iter().sum()
}
