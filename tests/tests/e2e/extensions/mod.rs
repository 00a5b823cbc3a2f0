//! Our own three kinds, with real servers and test servers on the pods' addresses.

mod autoscaler;
mod commands;
mod config_copy;
mod config_files;
mod config_sync;
mod evacuation;
mod grid;
mod grid_claims;
mod grid_data;
mod grid_drains;
mod grid_members;
mod grid_repairs;
mod grid_takeover;
mod grid_turns;
mod handover;
mod hooks;
mod operator;
mod rebalancer;
mod reloads;
mod rights;
mod steps;
mod surge;
mod surge_limits;
mod surge_rules;
mod typed;
mod waves;
mod zones;

use std::{net::IpAddr, process::Command, sync::LazyLock};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually_eq,
    manifests::{named_workload, object, subsets, with},
    sandbox::{Options, installed, output},
};

/// The moves of the tests that run at once must not use up the budget.
pub static EXTENDED: LazyLock<Sandbox> = LazyLock::new(|| {
    Sandbox::shared(Options::extended().set("hooks.allowExec=true,rebalancer.maxMoves=1000"))
});

/// A namespace whose pods are all in subset `b`, of a spread that wants `wanted` of them in `a`.
fn out_of_shape(sandbox: &Sandbox, pods: u64, wanted: u64) -> Namespace<'_> {
    let ns = Namespace::spreading(sandbox, "Deployment", "0 -", pods, &format!("0/{pods}"));
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets(&format!("{wanted} -"))}}));
    ns
}

/// A Rebalancer of that spread, which evicts and waits for nothing.
fn rebalancer(drain: Value) -> Value {
    object(
        "Rebalancer",
        json!({"workloadSpread": "web", "strategy": "Evict", "minReadySeconds": 0, "drain": drain}),
    )
}

/// Adds a node that only this namespace's [`confined`] pods may use, and returns its name.
fn own_node(ns: &Namespace<'_>, suffix: &str, labels: Value) -> String {
    let (name, taints) =
        (format!("{}-{suffix}", ns.name), json!([{"key": "reserved", "effect": "NoSchedule"}]));
    ns.sandbox().add_node(&name, with(labels, json!({"reserved": ns.name})), taints);
    name
}

fn confined(ns: &Namespace<'_>, workload: Value) -> Value {
    let spec = json!({"nodeSelector": {"reserved": ns.name}, "tolerations": [{"key": "reserved", "operator": "Exists"}]});
    with(workload, json!({"spec": {"template": {"spec": spec}}}))
}

fn service(name: &str, spec: Value) -> Value {
    with(
        object("Service", with(json!({"ports": [{"port": 1}], "selector": {"app": name}}), spec)),
        json!({"metadata": {"name": name}}),
    )
}

/// Makes one pod behind a Service of this name, and returns its address.
fn front_end(ns: &Namespace<'_>, name: &str) -> IpAddr {
    ns.create(&service(name, json!({})));
    ns.create(&named_workload(name, "Deployment", 1));
    ns.await_ready(name, 1)[0].ip.unwrap()
}

/// Lets the Rebalancer's hooks read this namespace's Secrets.
fn share_secrets(ns: &Namespace<'_>) {
    let grant = "create rolebinding secrets --clusterrole workload-spread-hook-secrets \
                 --serviceaccount workload-spread:workload-spread-controller";
    ns.kubectl(&Vec::from_iter(grant.split(' '))).unwrap();
}

fn http_get(url: &str) -> Result<String, String> {
    output(Command::new("curl").args(["-sSf", "--noproxy", "*", "--max-time", "20", url]))
}

/// Has the controller go over the object named `web` three more times, and asserts that it wrote
/// nothing. The sandbox must be an exclusive one.
#[track_caller]
fn assert_settled(ns: &Namespace<'_>, kind: &str) {
    let product = &ns.sandbox().product;
    let controller =
        if kind == "Rebalancer" { product.controllers().remove(0) } else { product.operator() };
    let reconciles = || controller.metric("extension_reconciles_total", &[kind]);
    let poke = || {
        let before = reconciles();
        ns.patch(kind, json!({"metadata": {"annotations": {"touched": before.to_string()}}}));
        eventually_eq("another reconcile", true, || reconciles() > before);
    };
    // The counter of the last write may be a moment behind its effect.
    poke();
    let work =
        || ["controller_writes_total", "hook_calls_total"].map(|name| controller.metric(name, &[]));
    let before = work();
    (0..4).for_each(|_| poke());
    assert_eq!(work(), before);
}
