//! Pods that cannot be scheduled move on, and their subset reopens.

use serde_json::{Value, json};
use spread_core::api::{SubsetCondition, marks};
use spread_tests::{
    Namespace, Sandbox, eventually_eq,
    manifests::{spread, term, with, workload},
};

use crate::{SANDBOX, reserve_node};

/// A namespace whose spread has no node for its first subset.
pub fn without_nodes<'a>(
    sandbox: &'a Sandbox,
    kind: &str,
    limits: &str,
    unschedulable_seconds: u32,
) -> Namespace<'a> {
    let ns = Namespace::new(sandbox);
    let adaptive =
        json!({"rescheduleCriticalSeconds": 2, "unschedulableSeconds": unschedulable_seconds});
    let mut spread = with(
        spread(kind, limits),
        json!({"spec": {"scheduleStrategy": {"type": "Adaptive", "adaptive": adaptive}}}),
    );
    spread["spec"]["subsets"][0]["requiredNodeSelectorTerm"] = term("reserved", &ns.name);
    spread["spec"]["subsets"][0]["tolerations"] =
        json!([{"key": "reserved", "operator": "Exists"}]);
    ns.create(&spread);
    ns
}

#[track_caller]
pub fn expect_probe_allowed(ns: &Namespace<'_>) {
    eventually_eq("a probe is allowed", true, || {
        ns.status().subset_statuses[0]
            .condition(SubsetCondition::PROBE)
            .is_some_and(SubsetCondition::holds)
    });
}

#[test]
fn unschedulable_pods_move_on_and_a_probe_reopens_the_subset() {
    let ns = without_nodes(&SANDBOX, "Deployment", "2 -", 1);
    ns.create(&workload("Deployment", 3));
    ns.expect_shape("0/3");
    ns.expect_event("SubsetUnschedulable", "didn't match Pod's node affinity");
    ns.expect_event("PodsRescheduled", "Deleted unschedulable web-");
    expect_probe_allowed(&ns);

    reserve_node(&ns);
    ns.scale("Deployment", 4);
    ns.expect_shape("1/3");
    ns.expect_event("RecoverSchedulable", "Subset a takes pods again");
}

#[test]
fn a_closed_subset_is_skipped_by_every_revision_until_it_gains_a_node() {
    let ns = without_nodes(&SANDBOX, "Deployment", "2 3", 3600);
    ns.create(&workload("Deployment", 2));
    ns.expect_shape("0/2");
    let first = ns.uids();
    ns.kubectl(&["set", "image", "deployment/web", "main=app:2"]).unwrap();
    eventually_eq("the old pods are gone", true, || ns.uids().is_disjoint(&first));
    ns.expect_shape("0/2");
    let reason = |pod: &Value| pod["metadata"]["annotations"][marks::PLACEMENT].to_string();
    assert!(ns.list("Pod").iter().all(|pod| reason(pod).contains("a is unschedulable until")));

    reserve_node(&ns);
    expect_probe_allowed(&ns);
    ns.scale("Deployment", 3);
    ns.expect_shape("1/2");
}

#[test]
fn open_subsets_share_the_percentage_of_a_closed_one() {
    let ns = without_nodes(&SANDBOX, "Deployment", "50% 30% 20%", 3600);
    ns.create(&workload("Deployment", 10));
    ns.expect_shape("0/6/4");
    ns.expect_counted("0/6/4");
    ns.scale("Deployment", 5);
    ns.expect_shape("0/3/2");
}

#[test]
fn a_stateful_sets_other_ordinals_keep_their_subsets() {
    let ns = without_nodes(&SANDBOX, "StatefulSet", "1 2 -", 3600);
    ns.create(&workload("StatefulSet", 4));
    ns.expect_shape("0/2/2");
    assert_eq!(ns.pods().iter().filter_map(|pod| pod.subset_in("web")).collect::<String>(), "cbbc");
}

#[test]
fn moving_a_jobs_pods_uses_none_of_its_backoff_limit() {
    let ns = without_nodes(&SANDBOX, "Job", "2 -", 3600);
    ns.create(&with(workload("Job", 3), json!({"spec": {"backoffLimit": 0}})));
    ns.expect_shape("0/3");
    ns.expect_event("PodsRescheduled", "does not count towards the Job's backoffLimit");
    ns.pods().iter().for_each(|pod| ns.finish(&pod.id.name, "Succeeded"));
    eventually_eq("the Job's successes", json!(3), || {
        ns.get("Job", "web")["status"]["succeeded"].take()
    });
    assert_eq!(ns.get("Job", "web")["status"]["failed"], Value::Null);
}

#[test]
#[ignore = "slow: waits 30 s for the Job controller's backoff"]
fn moving_a_jobs_pod_keeps_the_failures_of_its_index() {
    let ns = without_nodes(&SANDBOX, "Job", "0 -", 3600);
    let spec = json!({"completionMode": "Indexed", "backoffLimitPerIndex": 1});
    ns.create(&with(workload("Job", 1), json!({"spec": spec})));
    ns.expect_shape("0/1");
    let mut subsets = ns.get("WorkloadSpread", "web")["spec"]["subsets"].take();
    subsets[0]["maxReplicas"] = json!(1);
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets}}));
    ns.finish(&ns.pods()[0].id.name, "Failed");
    ns.expect_event("PodsRescheduled", "Deleted unschedulable web-0-");
    ns.expect_shape("0/1");
    assert_eq!(ns.pods()[0].index_failures, 1);
}
