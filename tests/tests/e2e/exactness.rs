//! The scenarios in which a shape is easily lost, each with one webhook replica and with two.

use std::sync::LazyLock;

use serde_json::json;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{spread, with, workload},
    sandbox::Options,
};

static ONE_REPLICA: LazyLock<Sandbox> =
    LazyLock::new(|| Sandbox::shared(Options::default().set("webhook.replicas=1")));

macro_rules! with_one_replica_and_two {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            #[ignore = "slow: the same again, on a further control plane"]
            fn one_replica() {
                super::$scenario(&super::ONE_REPLICA);
            }

            #[test]
            fn two_replicas() {
                super::$scenario(&crate::SANDBOX);
            }
        }
    )*};
}

with_one_replica_and_two!(
    halves_scale_down_in_one_step,
    thirds_scale_down_and_up,
    a_refused_eviction_frees_no_slot,
    creates_refused_by_a_quota_hold_no_slot,
    replacements_keep_their_subset_under_churn,
    a_stateful_set_counts_from_its_first_ordinal,
    a_failed_pod_is_replaced_in_its_subset,
    a_scale_down_after_replacements_keeps_the_shape,
    every_replica_answers_in_a_burst,
);

fn halves_scale_down_in_one_step(sandbox: &Sandbox) {
    let ns = Namespace::spreading(sandbox, "Deployment", "50% 50%", 20, "10/10");
    ns.scale("Deployment", 8);
    ns.expect_shape("4/4");
}

fn thirds_scale_down_and_up(sandbox: &Sandbox) {
    let ns = Namespace::spreading(sandbox, "Deployment", "33% 33% 34%", 12, "4/4/4");
    for _ in 0..3 {
        ns.scale("Deployment", 3);
        ns.expect_shape("1/1/1");
        ns.scale("Deployment", 9);
        ns.expect_shape("3/3/3");
    }
}

fn a_refused_eviction_frees_no_slot(sandbox: &Sandbox) {
    grown_after_refused_evictions(sandbox);
}

#[test]
#[ignore = "slow: waits 15 s for the records to expire"]
fn the_record_of_a_refused_eviction_expires() {
    let ns = grown_after_refused_evictions(&crate::SANDBOX);
    ns.expect_event("DeletePodFailed", "Still active");
    ns.expect_counted("2/4");
}

fn grown_after_refused_evictions(sandbox: &Sandbox) -> Namespace<'_> {
    let ns = Namespace::spreading(sandbox, "Deployment", "2 -", 3, "2/1");
    ns.expect_counted("2/1");
    let budget = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}});
    ns.create(&json!({"kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": budget}));
    eventually_eq("the budget's pods", json!(3), || {
        ns.get("PodDisruptionBudget", "web")["status"]["currentHealthy"].take()
    });
    eventually_eq("the evictions in the ledger", 2, || {
        for pod in ns.pods_in("a") {
            let refusal = ns.evict(&pod.id.name).unwrap_err();
            assert!(
                refusal.code == 429 && refusal.message.contains("disruption budget"),
                "{refusal:?}"
            );
        }
        ns.status()
            .versioned_subset_statuses
            .values()
            .flatten()
            .map(|entry| entry.deleting_pods.len())
            .sum::<usize>()
    });

    ns.scale("Deployment", 6);
    ns.expect_shape("2/4");
    ns
}

fn creates_refused_by_a_quota_hold_no_slot(sandbox: &Sandbox) {
    let ns = Namespace::new(sandbox);
    ns.create(&json!({"kind": "ResourceQuota", "metadata": {"name": "web"}, "spec": {"hard": {"pods": "2"}}}));
    eventually_eq("the quota", json!("2"), || {
        ns.get("ResourceQuota", "web")["status"]["hard"]["pods"].take()
    });
    ns.create(&spread("Deployment", "6 -"));
    ns.create(&workload("Deployment", 6));
    ns.expect_shape("2/0");
    let set = ns.path("ReplicaSet", ns.list("ReplicaSet")[0]["metadata"]["name"].as_str().unwrap());
    eventually_eq("the slots that seem held", 6, || {
        // Records expire while the ReplicaSet backs off, so keep it trying.
        ns.api
            .patch(
                &set,
                &json!({"metadata": {"annotations": {"attempt": fastrand::u64(..).to_string()}}}),
            )
            .unwrap();
        ns.status().versioned_subset_statuses.values().flatten().map(|e| e.occupancy()).sum::<u64>()
    });

    ns.delete("ResourceQuota", "web");
    ns.scale("Deployment", 7);
    ns.expect_shape("6/1");
    ns.expect_counted("6/1");
}

fn replacements_keep_their_subset_under_churn(sandbox: &Sandbox) {
    let ns = Namespace::spreading(sandbox, "Deployment", "1 2", 3, "1/2");
    let mut rng = fastrand::Rng::with_seed(1);
    let mut seen = std::collections::HashSet::new();
    for round in 0..32 {
        // As soon as there is a pod, whether or not anyone else has seen it yet.
        let mut pods = eventually("a pod", || {
            Some(ns.pods()).filter(|pods| !pods.is_empty()).ok_or("none".into())
        });
        for pod in &pods {
            let is_new = seen.insert(pod.uid.clone());
            let was_admitted_to_a_subset =
                pod.matched.as_ref().is_some_and(|matched| matched.uid.is_some());
            assert!(was_admitted_to_a_subset, "{} is in no subset", pod.id.name);
            let in_subset =
                pods.iter().filter(|other| other.subset_in("web") == pod.subset_in("web")).count();
            assert!(!is_new || in_subset <= if pod.subset_in("web") == Some("a") { 1 } else { 2 });
        }
        let victim = pods.swap_remove(rng.usize(..pods.len())).id.name;
        if round % 2 == 0 { ns.delete("Pod", &victim) } else { drop(ns.evict(&victim).unwrap()) }
    }
    ns.expect_shape("1/2");
    ns.expect_counted("1/2");
}

fn a_stateful_set_counts_from_its_first_ordinal(sandbox: &Sandbox) {
    let ns = Namespace::new(sandbox);
    ns.create(&spread("StatefulSet", "2 -"));
    ns.create(&with(workload("StatefulSet", 4), json!({"spec": {"ordinals": {"start": 5}}})));
    ns.expect_shape("2/2");
    assert_eq!(
        ns.pods_in("a").iter().map(|pod| pod.id.name.clone()).collect::<Vec<_>>(),
        ["web-5", "web-6"]
    );
}

fn a_failed_pod_is_replaced_in_its_subset(sandbox: &Sandbox) {
    let ns = Namespace::spreading(sandbox, "Deployment", "2 -", 3, "2/1");
    for _ in 0..5 {
        ns.finish(&ns.pods_in("a")[0].id.name, "Failed");
        ns.expect_shape("2/1");
    }
}

fn a_scale_down_after_replacements_keeps_the_shape(sandbox: &Sandbox) {
    let ns = Namespace::spreading(sandbox, "Deployment", "50% 50%", 6, "3/3");
    let first = ns.pods_in("a").into_iter().max_by_key(|pod| pod.cost).unwrap();
    ns.delete("Pod", &first.id.name);
    ns.expect_shape("3/3");
    ns.expect_costs("a", &[999_999, 999_997, 999_995]);
    ns.scale("Deployment", 2);
    ns.expect_shape("1/1");
}

fn every_replica_answers_in_a_burst(sandbox: &Sandbox) {
    let placed = || {
        sandbox
            .product
            .webhooks()
            .into_iter()
            .map(|pod| pod.metric("admission_duration_seconds_count", &["\"placed\""]))
    };
    let before: Vec<_> = placed().collect();
    Namespace::spreading(sandbox, "Deployment", "20 20 -", 60, "20/20/20")
        .expect_counted("20/20/20");
    assert!(placed().zip(before).all(|(after, before)| after > before));
}
