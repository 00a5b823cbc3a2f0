//! Objects that the API server accepts, however odd or large.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, Sandbox, eventually_eq,
    manifests::{spread, subsets, with, workload},
    sandbox::Options,
};

use super::reviews;

#[test]
fn no_time_in_any_object_stops_the_controller_or_refuses_a_pod() {
    const END: &str = "9999-12-31T23:59:59Z";
    let sandbox = Sandbox::start(Options::default());
    let ns = Namespace::spreading(&sandbox, "Deployment", "2 -", 3, "2/1");
    sandbox.product.stop_controller();
    let ready =
        json!({"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": END}]});
    let victim = ns.pods_in("a").remove(0).id.name;
    ns.patch_status("Pod", &victim, ready.clone());
    sandbox.api.patch("/api/v1/nodes/node-c/status", &json!({"status": ready})).unwrap();
    let taint = json!({"key": "far", "effect": "NoExecute", "timeAdded": END});
    sandbox.api.patch("/api/v1/nodes/node-c", &json!({"spec": {"taints": [taint]}})).unwrap();
    let lease =
        "/apis/coordination.k8s.io/v1/namespaces/workload-spread/leases/workload-spread-controller";
    sandbox
        .api
        .patch(lease, &json!({"spec": {"renewTime": "9999-12-31T23:59:59.000000Z"}}))
        .unwrap();

    sandbox.product.start_controller(&sandbox);
    ns.scale("Deployment", 4);
    ns.expect_counted("2/2");
    ns.kubectl(&["spread", "status", "web"]).unwrap();
    ns.delete("Pod", &victim);
    ns.expect_shape("2/2");
    assert_eq!(reviews(&sandbox, "-pod", "refused"), 0.0);
    assert!(!sandbox.product.logs().contains("unreadable"));
}

#[test]
fn patches_at_the_limit_cost_neither_the_lease_nor_another_spread() {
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
