//! The controller beside many spreads, while nodes join.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use spread_tests::{
    RUNTIME,
    manifests::{ZONE, named_spread, named_workload, with},
    sandbox::node,
};

use crate::{
    report::Report,
    rig::{Rig, await_quiet, cpu_seconds, create_all},
};

const WINDOW: u32 = 20;

/// As a kubelet registers it: not ready, and without the labels that its cloud will add.
fn starting(number: u32) -> Value {
    let taints = json!([{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]);
    node(&format!("node-{number}"), json!({}), taints)
}

fn started(number: u32) -> Value {
    let zone = ["zone-a", "zone-b", "zone-c"][number as usize % 3];
    json!({"metadata": {"labels": {ZONE: zone}}, "spec": {"taints": null}})
}

pub fn measure(report: &mut Report) {
    let rig = Rig::start();
    let (api, controller) = (&rig.sandbox.api, rig.sandbox.product.controllers().remove(0));
    for ns in (0..10).map(|_| rig.namespace()) {
        let names = || (0..100).map(|i| format!("app-{i}"));
        let spreads = names().map(|name| named_spread(&name, "Deployment", "40% 30% 30%"));
        create_all(api, spreads.map(|spread| (ns.path("WorkloadSpread", ""), spread)));
        let workloads = names().map(|name| named_workload(&name, "Deployment", 1));
        create_all(api, workloads.map(|workload| (ns.path("Deployment", ""), workload)));
    }
    let reconciles = || controller.metric("reconciles_total", &[]);
    let spent = || cpu_seconds(&[controller.process.id()]);

    let before = (await_quiet(reconciles), spent());
    create_all(api, (0..3000).map(|i| ("/api/v1/nodes".into(), with(starting(i), started(i)))));
    println!(
        "\n3,000 nodes at once, beside 1,000 spreads, took {} reconciles and {:.1} CPU seconds.",
        await_quiet(reconciles) - before.0,
        spent() - before.1
    );
    report.at_most("3,000 nodes at once: exits", f64::from(!controller.process.is_running()), 0.0);

    let (before, begun) = (spent(), Instant::now());
    RUNTIME.block_on(stream::iter(0..WINDOW * 10).for_each(async |i| {
        tokio::time::sleep_until((begun + Duration::from_millis(100) * i).into()).await;
        api.send(Method::POST, "/api/v1/nodes", Some(&starting(3000 + i))).await.unwrap();
        let path = format!("/api/v1/nodes/node-{}", 3000 + i);
        api.send(Method::PATCH, &path, Some(&started(i))).await.unwrap();
    }));
    let millicores = (spent() - before) * 1000.0 / begun.elapsed().as_secs_f64();
    report.at_most("Ten more a second: the controller's millicores", millicores, 50.0);
}
