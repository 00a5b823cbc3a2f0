//! Changing a spread under its pods.

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually,
    manifests::{spread, subsets, with, workload},
};

use crate::SANDBOX;

fn set_subsets(ns: &Namespace<'_>, subsets: Value) {
    ns.patch("WorkloadSpread", json!({"spec": {"subsets": subsets}}));
}

#[test]
fn after_a_cap_is_lowered_the_surplus_goes_first() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "4 -", 6, "4/2");
    set_subsets(&ns, subsets("2 -"));
    ns.expect_costs("a", &[200, 200, -100, -100]);
    ns.scale("Deployment", 4);
    ns.expect_shape("2/2");
}

#[test]
fn an_overfull_subset_gets_no_replacement() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "4 -", 4, "4/0");
    set_subsets(&ns, subsets("2 -"));
    ns.delete("Pod", &ns.pods_in("a")[0].id.name);
    ns.expect_shape("3/1");
}

#[test]
fn a_spread_that_is_made_again_counts_the_pods_of_the_first() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "3 -", 4, "3/1");
    ns.delete("WorkloadSpread", "web");
    ns.create(&spread("Deployment", "3 -"));
    ns.scale("Deployment", 8);
    ns.expect_shape("3/5");
    ns.expect_counted("3/5");
}

/// Edits the spread while 60 pods are being made, once the first of them exist.
fn in_mid_burst(limits: &str, edited: Value) -> Namespace<'static> {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread("Deployment", limits));
    ns.create(&workload("Deployment", 60));
    eventually("the first pod", || ns.pods().pop().ok_or("none".into()));
    set_subsets(&ns, edited);
    ns
}

#[test]
fn a_subset_renamed_in_mid_burst_keeps_its_pods_and_its_cap() {
    let mut renamed = subsets("25 -");
    renamed[0]["name"] = json!("first");
    let ns = in_mid_burst("25 -", renamed);
    ns.expect_shape("25/35");
    ns.expect_counted("25/35");
}

#[test]
fn subsets_reordered_in_mid_burst_keep_their_caps() {
    let mut reordered = subsets("25 20 -");
    reordered.as_array_mut().unwrap().swap(0, 1);
    in_mid_burst("25 20 -", reordered).expect_shape("20/25/15");
}

#[test]
fn a_subset_added_in_mid_burst_leaves_the_others_their_caps() {
    let mut added = subsets("25 15 20");
    added.as_array_mut().unwrap().rotate_right(1);
    // Whenever the edit comes, the pods before it go to a and b, and only 60 pods fill all three.
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "25 15", 0, "0/0");
    ns.scale("Deployment", 40);
    eventually("the first pod", || ns.pods().pop().ok_or("none".into()));
    set_subsets(&ns, added);
    ns.scale("Deployment", 60);
    ns.expect_shape("20/25/15");
}

#[test]
fn the_pods_of_a_subset_removed_in_mid_burst_go_first() {
    let mut removed = subsets("10 25 -");
    removed.as_array_mut().unwrap().remove(0);
    let ns = in_mid_burst("10 25 -", removed);
    let strays = eventually("the removed subset's pods to rank last", || {
        let (strays, all) = (ns.pods_in("a"), ns.pods());
        let ranked = all.len() == 60 && strays.iter().all(|pod| pod.cost == Some(-300));
        if ranked { Ok(strays.len()) } else { Err(ns.shape()) }
    });
    ns.expect_shape(&format!("25/{} and {strays} elsewhere", 35 - strays));
    ns.scale("Deployment", 60 - strays as u64);
    ns.expect_shape(&format!("25/{}", 35 - strays));
}

#[test]
fn a_spread_that_is_made_again_for_a_successor_with_the_same_selector_settles() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "1 -", 2, "1/1");
    ns.delete("WorkloadSpread", "web");
    ns.create(&with(workload("Deployment", 0), json!({"metadata": {"name": "next"}})));
    ns.create(&with(spread("Deployment", "1 -"), json!({"spec": {"targetRef": {"name": "next"}}})));
    ns.expect("WorkloadSpread", "/status/observedGeneration", json!(1));
}
