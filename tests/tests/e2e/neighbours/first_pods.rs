//! A Deployment that is created a moment before its spread.

use serde_json::json;
use spread_tests::{
    Namespace, Sandbox,
    availability::Availability,
    eventually_eq,
    manifests::{example, named_workload, spread, subsets, with, workload},
    sandbox::Options,
};

/// It has its own control plane, because it needs the rights of the chart's defaults and no others.
#[test]
fn misplaced_first_pods_are_replaced_once_and_without_a_gap() {
    let sandbox = Sandbox::start(Options::default().replacing_first_pods());
    let ns = Namespace::new(&sandbox);
    ns.create(&workload("Deployment", 6));
    ns.expect("Deployment", "/status/availableReplicas", json!(6));
    let availability = Availability::watch(&ns);
    ns.create(&spread("Deployment", "5 -"));
    ns.expect_shape("5/1");
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    ns.expect_event("PodMoved", "");
    availability.assert_kept();

    // The replacements stay where they are after an edit. Only the first pods that are left move.
    let mut placed = ns.pods();
    placed.retain(|pod| !pod.is_adopted);
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets("0 0 -")}}));
    ns.expect_shape(&format!(
        "{}/{}/{}",
        placed.iter().filter(|pod| pod.subset_in("web") == Some("a")).count(),
        placed.iter().filter(|pod| pod.subset_in("web") == Some("b")).count(),
        6 - placed.len()
    ));
    assert!(placed.iter().all(|pod| ns.uids().contains(&pod.uid)));

    // The same for a namespace that gets its label after its workloads, but not for a pod that asks to stay.
    let labelled = Namespace::new(&sandbox);
    let on_demand =
        json!({"weight": 100, "preference": spread_tests::manifests::term("pool", "on-demand")});
    let affinity =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [on_demand]}});
    for (name, stays) in [("web", "false"), ("kept", "true")] {
        let annotations = json!({"karpenter.sh/do-not-disrupt": stays, "workloadspread.io/interruptible": "true"});
        let template =
            json!({"metadata": {"annotations": annotations}, "spec": {"affinity": affinity}});
        labelled.create(&with(
            named_workload(name, "Deployment", 4),
            json!({"spec": {"template": template}}),
        ));
    }
    let uids = |pods: Vec<spread_core::objects::Endpoint>| {
        Vec::from_iter(pods.into_iter().map(|pod| pod.pod.uid))
    };
    let kept = uids(labelled.await_ready("kept", 4));
    let mut policy = example("fleet/stateless").remove(0);
    policy["spec"]["template"]["subsets"][0]["minReplicas"].take();
    policy["spec"]["template"]["subsets"][0]["maxReplicas"] = json!(0);
    labelled.apply(&policy).unwrap();
    labelled.kubectl(&["label", "namespace", &labelled.name, "tier=apps"]).unwrap();
    eventually_eq("the pods on demand, and all", (0, 4), || {
        let pods = labelled.pods();
        (pods.iter().filter(|pod| pod.node.as_deref() == Some("node-a")).count(), pods.len())
    });
    assert_eq!(uids(labelled.await_ready("kept", 4)), kept);

    // The same for pods that a policy placed before the team's own spread arrived.
    let team = Namespace::new(&sandbox);
    team.kubectl(&["label", "namespace", &team.name, "tier=apps"]).unwrap();
    team.create(&workload("Deployment", 0));
    eventually_eq("the policy's spread", 1, || team.list("WorkloadSpread").len());
    team.scale("Deployment", 4);
    team.await_ready("web", 4);
    team.create(&spread("Deployment", "3 -"));
    team.expect_shape("3/1");
}
