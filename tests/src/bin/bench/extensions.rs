//! A large StatefulGrid, and a ConfigSync with many pods.

use std::time::Instant;

use serde_json::json;
use spread_tests::{
    Namespace, Sandbox, eventually_eq,
    manifests::{object, with, workload},
    sandbox::Options,
    servers::{Servers, reply},
};

use crate::{
    report::{Report, median},
    rig::await_quiet,
};

const UNITS: usize = 200;
const NODES: usize = 2000;
const PODS: u64 = 1000;

pub fn grid(report: &mut Report) {
    let sandbox = Sandbox::start(Options::extended());
    for node in 0..NODES {
        sandbox.add_node(
            &format!("n{node}"),
            json!({"site": format!("s{}", node % UNITS)}),
            json!([]),
        );
    }
    let (ns, controller) = (Namespace::new(&sandbox), sandbox.product.operator());
    let template =
        json!({"replicas": 2, "template": workload("StatefulSet", 0)["spec"]["template"]});
    let started = Instant::now();
    ns.create(&object(
        "StatefulGrid",
        json!({"nodeLabel": "site", "template": template, "service": {"ports": [{"port": 80}]}}),
    ));
    ns.expect("StatefulGrid", "/status/readyUnits", json!(UNITS));
    let took = started.elapsed().as_secs_f64();

    let work = || {
        ["extension_reconciles_total", "reconciles_total", "controller_writes_total"]
            .map(|name| controller.metric(name, &[]))
    };
    let before = await_quiet(work);
    for node in 0..NODES {
        let heartbeat = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": jiff::Timestamp::now().strftime("%FT%TZ").to_string()});
        sandbox
            .api
            .patch(
                &format!("/api/v1/nodes/n{node}/status"),
                &json!({"status": {"conditions": [heartbeat]}}),
            )
            .unwrap();
    }
    let extra: f64 =
        await_quiet(work).iter().zip(before).map(|(after, before)| after - before).sum();
    println!(
        "\n{UNITS} units of 2 pods over {NODES} nodes are ready in {took:.1} s, after {} reconciles and {} writes.",
        before[0], before[2]
    );
    report.at_most("Reconciles and writes for 2,000 node heartbeats", extra, 0.0);
}

pub fn config(report: &mut Report, runs: u32) {
    let sandbox = Sandbox::start(Options::extended());
    let ns = Namespace::new(&sandbox);
    ns.create(&workload("Deployment", PODS));
    ns.expect("Deployment", "/status/readyReplicas", json!(PODS));
    let servers = Servers::start(&ns, 8080, |_| reply(200, ""));
    let hook =
        json!({"port": 8080, "steps": [{"method": "POST", "path": "/", "body": "${changes}"}]});
    ns.create(&with(object("ConfigMap", json!(null)), json!({"data": {"run": "none"}})));
    ns.create(&object(
        "ConfigSync",
        json!({"configMap": "web", "selector": {"matchLabels": {"app": "web"}}, "canary": {"pods": 0}, "hook": hook}),
    ));
    ns.expect("ConfigSync", "/status/updated", json!(PODS));

    let change = |run: u32| {
        let (started, calls) = (Instant::now(), servers.calls("").len());
        let version = ns.patch("ConfigMap", json!({"data": {"run": run.to_string()}}))["metadata"]
            ["resourceVersion"]
            .take();
        eventually_eq("the status", json!([version, PODS]), || {
            let status = ns.get("ConfigSync", "web")["status"].take();
            json!([status["configMapVersion"], status["updated"]])
        });
        assert_eq!(servers.calls("").len() - calls, PODS as usize);
        started.elapsed().as_secs_f64()
    };
    let times: Vec<_> = (0..runs).map(change).collect();
    println!("\nOne change reaches {PODS} pods, in seconds: {times:.1?}");
    report.at_most("Seconds for one change to reach 1,000 pods", median(times), 10.0);
}

/// Each has a ConfigMap and a selector of its own, in one of a hundred namespaces.
pub fn idle_configs(report: &mut Report) {
    let sandbox = Sandbox::start(Options::extended());
    for _ in 0..100 {
        let ns = Namespace::new(&sandbox);
        for name in (0..10).map(|i| format!("app-{i}")) {
            let named = json!({"metadata": {"name": name}});
            let hook = json!({"port": 8080, "steps": [{"method": "POST", "path": "/", "body": "${changes}"}]});
            let spec = json!({"configMap": name, "selector": {"matchLabels": {"app": name}}, "hook": hook});
            let data = with(named.clone(), json!({"data": {"level": "info"}}));
            ns.create(&with(object("ConfigMap", json!(null)), data));
            ns.create(&with(object("ConfigSync", spec), named));
        }
    }
    let mut peaks = Vec::new();
    for is_restart in [false, true] {
        if is_restart {
            sandbox.product.start_controller(&sandbox);
        }
        let (operator, mut sockets) = (sandbox.product.operator(), 0);
        eventually_eq("each has been reconciled", true, || {
            sockets = operator.process.sockets().max(sockets);
            operator.metric("extension_reconciles_total", &[]) >= 1000.0
        });
        await_quiet(|| operator.metric("extension_reconciles_total", &[]));
        peaks.push((operator.process.sockets().max(sockets), operator.process.peak_memory()));
    }
    println!(
        "\n1,000 idle ConfigSyncs, as they are made and in a restart (sockets, MiB): {peaks:?}"
    );
    let most = |of: fn(&(usize, u64)) -> f64| peaks.iter().map(of).fold(0.0, f64::max);
    report.at_most("Sockets for 1,000 idle ConfigSyncs", most(|peak| peak.0 as f64), 100.0);
    report.at_most("MiB for 1,000 idle ConfigSyncs", most(|peak| peak.1 as f64), 40.0);
}
