//! A policy deletes and undoes only what is its own.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    eventually_eq,
    manifests::{named_spread, object, with},
};

use super::{POLICIES, SANDBOX, Team};
use crate::exclusive::exclusive;

#[test]
fn deleting_a_policy_spares_what_a_team_made_its_own_also_without_a_controller() {
    let sandbox = exclusive();
    let team = Team::new(&sandbox);
    let opts_out = json!({"metadata": {"labels": {marks::POLICY: "none"}}});
    let own = with(named_spread("ours", "Deployment", "-"), opts_out.clone());
    let rebalancer =
        with(object("Rebalancer", json!({"workloadSpread": "ours"})), opts_out.clone());
    team.create(&with(team.app("ours", 0), opts_out));
    team.create(&own);
    team.create(&with(rebalancer, json!({"metadata": {"name": "ours"}})));
    for name in ["applied", "generated", "unlabelled"] {
        team.create(&team.app(name, 0));
    }
    team.enforce(json!({"spec": {"rebalance": {}}}));
    team.expect_targets(&["applied", "generated", "ours", "unlabelled"]);
    eventually_eq("the Rebalancers", 4, || team.list("Rebalancer").len());

    sandbox.product.stop_controller();
    let spreads = team.spreads();
    let name = |target: &str| spreads[target]["metadata"]["name"].as_str().unwrap();
    for kind in ["workloadspread", "rebalancer"] {
        team.kubectl(&["label", kind, name("unlabelled"), &format!("{}-", marks::POLICY)]).unwrap();
    }
    let file = object("WorkloadSpread", spreads["applied"]["spec"].clone());
    team.apply(&with(file, json!({"metadata": {"name": name("applied")}}))).unwrap();
    team.api.delete(&format!("{POLICIES}/{}", team.name)).unwrap();
    team.expect_targets(&["applied", "ours", "unlabelled"]);
    eventually_eq("the Rebalancers", 2, || team.list("Rebalancer").len());
    let left = [team.list("WorkloadSpread"), team.list("Rebalancer")].concat();
    assert!(left.iter().all(|one| one["metadata"]["ownerReferences"].is_null()), "{left:?}");
}

#[test]
fn orphaned_spreads_stay_and_the_next_policy_adopts_them() {
    let team = Team::new(&SANDBOX);
    team.enforce(json!({}));
    team.create(&team.app("web", 3));
    team.expect_pools([2, 1]);
    let metadata = || team.spreads()["web"]["metadata"].clone();
    let uid = metadata()["uid"].take();
    team.kubectl(&["delete", "spreadpolicy", &team.name, "--cascade=orphan"]).unwrap();

    // Once this one has its verdict, the namespace has been gone over without the first.
    team.enforce(json!({"spec": {"mode": "Audit"}}));
    team.expect_status(&team.name, "Auditing", json!({"workloads": 1}));
    assert_eq!((&metadata()["uid"], &metadata()["ownerReferences"]), (&uid, &Value::Null));
    team.edit_policy(json!({"mode": "Enforce"}));
    eventually_eq("its owner", json!(team.name), || {
        metadata()["ownerReferences"][0]["name"].clone()
    });
    assert_eq!(metadata()["uid"], uid);
}

#[test]
fn ending_a_switch_for_many_keeps_those_that_were_set_before() {
    let team = Team::new(&SANDBOX);
    for name in ["before", "web"] {
        team.create(&named_spread(name, "Deployment", "1 -"));
    }
    let set = |pointer: &str| {
        Vec::from_iter(team.spreads().values().map(|one| one.pointer(pointer).is_some()))
    };
    for (on, off, pointer) in
        [("pause", "resume", "/spec/paused"), ("close b", "open b", "/spec/closedSubsets")]
    {
        team.plugin(&format!("{on} before")).unwrap();
        team.plugin(&format!("{on} --all")).unwrap();
        let printed = team.plugin(&format!("{off} --all")).unwrap();
        assert!(printed.contains("before: kept, since it was set apart"), "{printed}");
        assert_eq!(set(pointer), [true, false]);
        team.plugin(&format!("{off} --all --force")).unwrap();
        assert_eq!(set(pointer), [false, false]);
    }
    assert!(!json!(team.spreads()).to_string().contains(marks::SWITCHED));
}

#[test]
fn a_pause_by_name_outlasts_that_of_the_policy() {
    let team = Team::new(&SANDBOX);
    team.enforce(json!({}));
    ["other", "web"].iter().for_each(|name| drop(team.create(&team.app(name, 0))));
    let paused =
        || Vec::from_iter(team.spreads().values().map(|one| one["spec"]["paused"] == true));
    team.plugin(&format!("pause policy/{}", team.name)).unwrap();
    eventually_eq("the pauses", [true, true], paused);
    team.plugin("pause deploy/web").unwrap();
    team.plugin(&format!("resume policy/{}", team.name)).unwrap();
    eventually_eq("the pauses", [false, true], paused);
    team.expect_status(&team.name, "Enforcing", json!({"updating": 0}));
    assert_eq!(paused(), [false, true]);
}

#[test]
fn a_workload_that_opts_out_gets_its_own_costs_back() {
    let team = Team::new(&SANDBOX);
    team.create(&team.app("web", 2));
    let busy = team.await_ready("web", 2).remove(0);
    let cost = json!({"metadata": {"annotations": {marks::DELETION_COST: "7"}}});
    team.api.patch(&team.path("Pod", &busy.id.name), &cost).unwrap();
    team.enforce(json!({}));
    let costs = || Vec::from_iter(team.pods().iter().map(|pod| pod.cost));
    eventually_eq("our ranks", true, || {
        costs().iter().all(|cost| cost.is_some_and(|cost| cost != 7))
    });
    team.patch("Deployment", json!({"metadata": {"labels": {marks::POLICY: "none"}}}));
    eventually_eq("the costs", [Some(7), None], costs);
}

#[test]
fn a_scale_in_takes_a_workloads_idle_pods_first_within_each_subset() {
    for shares in [json!("50%"), json!(3)] {
        let team = Team::new(&SANDBOX);
        let mut policy = team.policy(json!({}));
        policy["spec"]["template"]["subsets"][0]["maxReplicas"] = shares;
        team.api.create(POLICIES, &policy).unwrap();
        team.create(&team.app("web", 6));
        team.expect_pools([3, 3]);
        team.expect_balanced("InShape", 6);
        // The pod that would go first is the busy one.
        let busy =
            team.pods().into_iter().filter(|pod| pod.labels.to_map()[marks::SUBSET] == "spot");
        let busy = busy.min_by_key(|pod| pod.cost).unwrap();
        let cost = json!({"metadata": {"annotations": {marks::DELETION_COST: "100"}}});
        team.api.patch(&team.path("Pod", &busy.id.name), &cost).unwrap();
        let own =
            || team.get("Pod", &busy.id.name)["metadata"]["annotations"][marks::OWN_COST].take();
        eventually_eq("its own cost", json!("100"), own);
        team.expect_balanced("InShape", 6);

        team.scale("Deployment", 4);
        eventually_eq("the pods", 4, || team.pods().len());
        assert!(team.uids().contains(&busy.uid));
        team.plugin("pause deploy/web").unwrap();
        team.expect_balanced("Paused", 4);
        team.plugin("clean --force").unwrap();
        let costs = Vec::from_iter(team.pods().iter().filter_map(|pod| pod.cost));
        assert_eq!(costs, [100]);
    }
}
