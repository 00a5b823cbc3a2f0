//! The commands of the guides, run from top to bottom.

use jiff::Timestamp;
use serde_json::{Value, json};
use spread_tests::{
    Namespace,
    availability::Availability,
    docs, eventually_eq,
    manifests::{ZONE, named_workload, with},
    repository,
    sandbox::Product,
};

use crate::exclusive::exclusive;

/// Runs each block of a guide after its first, which sets the variables, and then calls `after` with it.
fn follow(ns: &Namespace<'_>, guide: &str, platform: &str, mut after: impl FnMut(&str)) {
    let chart = concat!("dist/workload-spread-", env!("CARGO_PKG_VERSION"), ".tgz");
    let commands = docs::commands(&format!("docs/guides/{guide}.md"));
    let variables = commands[0]
        .replace("NAMESPACE=shop", &format!("NAMESPACE={}", ns.name))
        .replace("PLATFORM=karpenter", &format!("PLATFORM={platform}"));
    let checkout = format!("ln -sfn '{}' examples", repository("examples").display());
    for block in &commands[1..] {
        let script = format!("{checkout}\n{variables}{}", block.replace(chart, &Product::chart()));
        ns.sandbox().shell(&script).unwrap_or_else(|why| panic!("{block}\n{why}"));
        after(block);
        // kubectl refuses to restart a workload twice in one second of the clock.
        let second = Timestamp::now().as_second();
        if block.contains("rollout restart") {
            eventually_eq("the next second", true, || Timestamp::now().as_second() > second);
        }
    }
}

/// How many ready pods of an app run on nodes whose name has this part.
fn on(ns: &Namespace<'_>, app: &str, part: &str) -> usize {
    let pods = ns.pods_of(app).into_iter().filter(|pod| pod.is_ready());
    pods.filter(|pod| pod.node.as_ref().is_some_and(|node| node.contains(part))).count()
}

fn spot_on(platform: &str, (key, value): (&str, &str), is_tainted: bool) {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    for (app, size) in [("web", 10), ("worker", 4)] {
        ns.create(&named_workload(app, "Deployment", size));
        ns.await_ready(app, size as usize);
    }
    let taint = |key, value| json!({"key": key, "value": value, "effect": "NoSchedule"});
    for arch in ["amd64", "arm64"] {
        let labels = json!({key: value, "kubernetes.io/arch": arch, ZONE: "zone-a"});
        let of_arm =
            (platform == "gke" && arch == "arm64").then(|| taint("kubernetes.io/arch", arch));
        let taints =
            Value::from_iter(is_tainted.then(|| taint(key, value)).into_iter().chain(of_arm));
        sandbox.add_node(&format!("spot-{arch}"), labels, taints);
    }
    let mut checked = 0;
    follow(&ns, "spot", platform, |block| {
        let (spot, has_arm64) = match block {
            _ if block.contains("multi-arch=true") => (5, true),
            _ if block.contains("max-replicas") => (5, false),
            _ if block.contains("rollout restart") => (7, false),
            _ => return,
        };
        eventually_eq(block, (spot, has_arm64, 0), || {
            (on(&ns, "web", "spot"), on(&ns, "web", "arm64") > 0, on(&ns, "worker", "spot"))
        });
        checked += 1;
    });
    assert_eq!(checked, 3);
    eventually_eq("the spreads", 0, || ns.list("WorkloadSpread").len());
}

#[test]
fn the_spot_guide_works_with_gkes_labels_and_taints() {
    spot_on("gke", ("cloud.google.com/gke-spot", "true"), true);
}

#[test]
#[ignore = "slow: the same guide three more times"]
fn the_spot_guide_works_with_the_labels_and_taints_of_karpenter_eks_and_aks() {
    spot_on("karpenter", ("karpenter.sh/capacity-type", "spot"), false);
    spot_on("eks", ("eks.amazonaws.com/capacityType", "SPOT"), false);
    spot_on("aks", ("kubernetes.azure.com/scalesetpriority", "spot"), true);
}

#[test]
fn the_drain_guide_drains_a_single_replica_without_a_gap() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    let slow =
        json!({"spec": {"template": {"metadata": {"labels": {"sandbox/start-seconds": "1"}}}}});
    ns.create(&with(named_workload("web", "Deployment", 1), slow));
    ns.expect("Deployment", "/status/availableReplicas", json!(1));
    let (node, availability) = (ns.pods().remove(0).node, Availability::watch(&ns));
    follow(&ns, "drains", "", |_| {});
    assert_ne!(ns.pods().remove(0).node, node);
    availability.assert_kept();
    ns.expect_event("Evacuated", "");
}
