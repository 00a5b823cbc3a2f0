//! End-to-end tests whose API server needs every core. Cargo runs one test program at a time.

use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox,
    availability::Availability,
    eventually_eq,
    manifests::{example, named_workload, spread, subsets, with, workload},
    sandbox::{Options, START_SECONDS},
};

static CORES: Mutex<()> = Mutex::new(());

#[test]
#[ignore = "slow: drains 50 Deployments"]
fn fifty_deployments_of_the_example_policy_leave_a_node_without_a_dip() {
    let _alone = CORES.lock();
    let sandbox = Sandbox::start(Options::extended());
    sandbox.use_default_rate();
    let ns = Namespace::new(&sandbox);
    ns.kubectl(&["cordon", "node-b", "node-c"]).unwrap();
    let slow = json!({"spec": {"template": {"metadata": {"labels": {START_SECONDS: "5"}}}}});
    for i in 0..50 {
        ns.create(&with(named_workload(&format!("app-{i}"), "Deployment", 1), slow.clone()));
    }
    ns.apply(&example("fleet/drains")[0]).unwrap();
    let count =
        |kind, field| ns.list(kind).iter().filter(|one| !one["status"][field].is_null()).count();
    eventually_eq("the Rebalancers that evacuate", 50, || count("Rebalancer", "evacuates"));
    eventually_eq("the available Deployments", 50, || count("Deployment", "availableReplicas"));
    ns.kubectl(&["uncordon", "node-b", "node-c"]).unwrap();

    let (available, started) = (Availability::watch(&ns), std::time::Instant::now());
    ns.kubectl(&["drain", "node-a", "--timeout=100s"]).unwrap();
    println!("50 pods that take 5 s to start were drained in {:.1?}", started.elapsed());
    eventually_eq("the evacuations without a gap", 50, || count("Rebalancer", "evacuated"));
    available.assert_kept();
}

/// Each status write of a spread this large takes the API server seconds. Beside other tests it takes
/// longer than an admission may, and no pod is ever placed.
#[test]
#[ignore = "slow: writes spreads of the largest size"]
fn patches_at_the_limit_cost_neither_the_lease_nor_another_spread() {
    let _alone = CORES.lock();
    let sandbox = Sandbox::start(Options::default());
    let other = Namespace::spreading(&sandbox, "Deployment", "1 -", 1, "1/0");
    let env: Value = (0..2200).map(|i| json!({"name": format!("V{i}"), "value": ""})).collect();
    let patch = json!({"spec": {"containers": [{"name": "main", "env": env}]}});
    let subset =
        |i| with(subsets("5%")[0].take(), json!({"name": format!("s{i}"), "patch": patch}));
    let large: Value = (0..20).map(subset).collect();

    let (ns, started) = (Namespace::new(&sandbox), std::time::Instant::now());
    ns.create(&workload("Deployment", 0));
    ns.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": large}})));
    println!("applied after {:.1?}", started.elapsed());
    ns.scale("Deployment", 20);
    other.scale("Deployment", 3);
    other.expect_counted("1/2");
    println!("the other spread was counted after {:.1?}", started.elapsed());
    eventually_eq("the counts", vec![1; 20], || {
        ns.status().subset_statuses.iter().map(|entry| entry.replicas).collect::<Vec<_>>()
    });
    println!("counted after {:.1?}", started.elapsed());

    // The controller tries each patch on the template, so a long one multiplies its work.
    let own: Value = (0..8000).map(|i| json!({"name": format!("T{i}"), "value": ""})).collect();
    let (idle, mut long) = (Namespace::new(&sandbox), workload("Deployment", 0));
    long["spec"]["template"]["spec"]["containers"][0]["env"] = own;
    idle.create(&with(spread("Deployment", "-"), json!({"spec": {"subsets": large}})));
    idle.create(&long);
    idle.expect_condition("WorkloadSpread", "Ready", "Placing", "");
    other.scale("Deployment", 4);
    other.expect_counted("1/3");
    for pod in sandbox.product.pods() {
        pod.process.assert_running();
        println!("{} peaked at {} MiB", pod.name, pod.process.peak_memory());
    }
}
