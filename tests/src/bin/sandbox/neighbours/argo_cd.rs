//! Argo CD syncs the chart, a policy and an application, through a surge, a closure and a rename.

use std::process::Command;

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox,
    availability::Availability,
    eventually_eq,
    manifests::{example, named_spread, named_workload, object, with},
    sandbox::{Cluster, Product, output},
};

use super::git_ops::ArgoCd;

type Step = fn(&ArgoCd, &Namespace<'_>);

const APPLICATIONS: [&str; 3] = ["workload-spread", "policies", "shop"];

pub fn run() {
    let cluster = Cluster::start(true);
    let argo = ArgoCd::start(&cluster);
    println!("Argo CD syncs the chart");
    sync_chart(&argo);
    let sandbox = Sandbox::installed_on(cluster);
    // It must end before the cluster does.
    let argo = argo;
    let status = argo.expect("workload-spread", "Healthy");
    let applied = status["operationState"]["syncResult"]["resources"].as_array().unwrap();
    assert!(applied.iter().all(|one| one["kind"] != "Job"), "the install's check ran");

    let ns = Namespace::existing(&sandbox, "shop");
    let steps: [(&str, Step); 5] = [
        ("A policy and an application, whose first pods end in shape", first_sync),
        ("A surge", surge),
        ("A closure, which outlasts a commit", closure),
        ("A rename of a spread and of its Rebalancer", rename),
        ("A broken Rebalancer is Degraded", broken),
    ];
    for (name, step) in steps {
        println!("{name}");
        step(&argo, &ns);
        APPLICATIONS.iter().for_each(|name| drop(argo.expect(name, "Healthy")));
    }
    let history = argo.expect("workload-spread", "Healthy")["history"].take();
    assert_eq!(
        history.as_array().unwrap().len(),
        1,
        "self-heal fought with the webhook: {history}"
    );
    println!("Argo CD passes");
}

fn sync_chart(argo: &ArgoCd) {
    let copy = argo.repository.join("workload-spread");
    output(Command::new("cp").args(["-r", &Product::chart()]).arg(copy)).unwrap();
    argo.commit();
    let values = Product::values().into_iter().chain(["rebalancer.enabled=true".into()]);
    let parameters = Value::from_iter(values.map(|value| {
        let (name, value) = value.split_once('=').unwrap();
        json!({"name": name, "value": value})
    }));
    argo.add(
        "workload-spread",
        "workload-spread",
        json!({"source": {"helm": {"parameters": parameters}}}),
    );
    argo.expect("workload-spread", "Healthy");
}

/// `web` has a spread and a Rebalancer, `cart` only a spread, `search` awaits its spread, and `api` has
/// the policy's.
fn first_sync(argo: &ArgoCd, ns: &Namespace<'_>) {
    argo.write("policies/stateless.yaml", &example("fleet/stateless").remove(0));
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": {"tier": "apps"}}});
    argo.write("shop/namespace.yaml", &namespace);
    for name in ["web", "cart", "search", "api"] {
        let labels = json!({marks::AWAIT_SPREAD: (name == "search").then_some("true")});
        let template = json!({"spec": {"template": {"metadata": {"labels": labels}}}});
        argo.write(
            &format!("shop/{name}.yaml"),
            &with(named_workload(name, "Deployment", 6), template),
        );
        if name != "api" {
            argo.write(
                &format!("shop/{name}-spread.yaml"),
                &named_spread(name, "Deployment", "5 -"),
            );
        }
    }
    argo.write("shop/rebalancer.yaml", &rebalancer("web", "web"));
    argo.commit();
    argo.add("policies", "default", json!({}));
    argo.add("shop", "shop", json!({}));
    for name in ["web", "cart", "search"] {
        expect_subset(ns, name, "a", 5);
    }
    expect_subset(ns, "api", "spot", 4);
}

fn surge(argo: &ArgoCd, ns: &Namespace<'_>) {
    let availability = Availability::watch(ns);
    argo.write("shop/web-spread.yaml", &named_spread("web", "Deployment", "1 -"));
    argo.commit();
    argo.expect("shop", "Healthy");
    ns.expect_shape("1/5");
    ns.expect_condition("Rebalancer", "Ready", "InShape", "");
    availability.assert_kept();
}

fn closure(argo: &ArgoCd, ns: &Namespace<'_>) {
    ns.kubectl(&["spread", "close", "spot", "policy/stateless"]).unwrap();
    let priority = json!({"spec": {"priority": 1}});
    argo.write("policies/stateless.yaml", &with(example("fleet/stateless").remove(0), priority));
    argo.commit();
    argo.expect("policies", "Healthy");
    argo.write("shop/api.yaml", &named_workload("api", "Deployment", 10));
    argo.commit();
    argo.expect("shop", "Healthy");
    expect_subset(ns, "api", "on-demand", 6);
    ns.kubectl(&["spread", "open", "spot", "policy/stateless"]).unwrap();
}

fn rename(argo: &ArgoCd, ns: &Namespace<'_>) {
    let before = ns.uids();
    let spread =
        with(named_spread("web", "Deployment", "1 -"), json!({"metadata": {"name": "zones"}}));
    argo.write("shop/web-spread.yaml", &spread);
    argo.write("shop/rebalancer.yaml", &rebalancer("mover", "zones"));
    argo.commit();
    argo.expect("shop", "Healthy");
    eventually_eq("the shape", json!("a=1/1 b=5/5"), || {
        ns.get("WorkloadSpread", "zones")["status"]["shape"].take()
    });
    assert_eq!((ns.uids(), ns.list("Rebalancer").len()), (before, 1));
}

fn broken(argo: &ArgoCd, _: &Namespace<'_>) {
    argo.write("shop/rebalancer.yaml", &rebalancer("mover", "misspelt"));
    argo.commit();
    argo.expect("shop", "Degraded");
    argo.write("shop/rebalancer.yaml", &rebalancer("mover", "zones"));
    argo.commit();
}

fn rebalancer(name: &str, spread: &str) -> Value {
    let spec = json!({"workloadSpread": spread, "minReadySeconds": 1, "maxMoves": 2});
    with(object("Rebalancer", spec), json!({"metadata": {"name": name}}))
}

#[track_caller]
fn expect_subset(ns: &Namespace<'_>, app: &str, subset: &str, count: usize) {
    eventually_eq(&format!("the ready pods of {app} in {subset}"), (count, 0), || {
        let pods = ns.pods_of(app);
        let there = pods.iter().filter(|pod| pod.labels.get(marks::SUBSET) == Some(subset));
        let moving =
            pods.iter().filter(|pod| !pod.is_ready() || pod.replaces().is_some() || pod.retiring);
        (there.count(), moving.count())
    });
}
