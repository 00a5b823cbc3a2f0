//! One policy over many workloads.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually_eq,
    manifests::{ZONE, example, named_workload},
    sandbox::Options,
};

use crate::{
    report::Report,
    rig::{self, await_quiet, create_all},
};

const POLICIES: &str = "/apis/workloadspread.io/v1alpha1/spreadpolicies";
const NAMESPACES: usize = 200;
const WORKLOADS: usize = 2000;

/// Every workload has one running pod, which its spread adopts.
pub fn measure(report: &mut Report) {
    let sandbox = Sandbox::start(Options::default().set("webhook.replicas=1"));
    let api = &sandbox.api;
    for (zone, pool) in [("a", "spot"), ("b", "on-demand"), ("c", "on-demand")] {
        sandbox.add_node(
            &format!("{pool}-{zone}"),
            json!({ZONE: format!("zone-{zone}"), "pool": pool}),
            json!([]),
        );
    }
    let name = |i: usize| format!("team-{}", i % NAMESPACES);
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

    let (policy, pids) = (
        format!("{POLICIES}/stateless"),
        Vec::from_iter(sandbox.product.pods().iter().map(|pod| pod.process.id())),
    );
    let time = |reason: &str, step: &dyn Fn() -> Value| {
        let (started, generation) = (Instant::now(), step()["metadata"]["generation"].take());
        while started.elapsed() < rig::LONGEST_STEP {
            let status = api.get(&policy).unwrap()["status"].take();
            if status["observedGeneration"] == generation
                && status["covered"] == WORKLOADS
                && status["conditions"][0]["reason"] == reason
            {
                break;
            }
            std::thread::sleep(Duration::from_millis(250));
        }
        started.elapsed().as_secs_f64()
    };
    let api_server = [sandbox.pid("kube-apiserver")];
    let before = [rig::cpu_seconds(&pids), rig::cpu_seconds(&api_server)];
    let covered =
        time("Enforcing", &|| api.create(POLICIES, &example("fleet/stateless")[0]).unwrap());
    let [ours, theirs] =
        [rig::cpu_seconds(&pids) - before[0], rig::cpu_seconds(&api_server) - before[1]];
    let what = "One policy, 2,000 Deployments in 200 namespaces";
    report.at_most(&format!("{what}: seconds until all are covered and counted"), covered, 60.0);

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
    let edited =
        time("Enforcing", &|| edit(json!({"template": {"balanceAcross": {"maxSkew": 2}}})));
    let paused = time("Paused", &|| edit(json!({"paused": true})));
    println!(
        "\n{what}: covering took us {ours:.1} CPU s and the API server {theirs:.1}. At rest {millicores:.1} \
         millicores, with a peak of {memory} MiB. An edit took {edited:.0} s, and a pause {paused:.0} s."
    );
}
