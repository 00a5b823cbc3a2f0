//! The spreads of one policy close and reopen a pool without nodes together.

use serde_json::json;
use spread_tests::eventually_eq;

use super::{SANDBOX, Team, ZONES};

/// The reason of the spot subset's `Schedulable` condition, in the order of the workloads' names.
#[track_caller]
fn expect_reasons(team: &Team<'_>, expected: &[&str]) {
    eventually_eq("the reasons", expected, || {
        let spreads = team.spreads().into_values();
        Vec::from_iter(spreads.map(|spread| {
            let condition = &spread["status"]["subsetStatuses"][1]["conditions"][0];
            condition["reason"].as_str().unwrap_or_default().to_owned()
        }))
    });
}

#[test]
fn one_workloads_wait_closes_an_empty_pool_for_all_and_one_pod_reopens_it() {
    let (team, learned) = (Team::new(&SANDBOX), "LearnedFromPolicy");
    team.enforce(json!({}));
    team.create(&team.app("web", 2));
    team.expect_pools([2, 0]);
    team.cordon("spot", &ZONES, true);

    team.create(&team.app("api", 3));
    team.await_ready("api", 3);
    expect_reasons(&team, &["PodUnschedulable", learned]);
    team.expect_event("SubsetUnschedulable", "a pod of Deployment api in namespace");

    // A pod that had waited itself would have changed the reason.
    team.scale("Deployment", 4);
    team.create(&team.app("late", 3));
    team.expect_pools([4, 0]);
    team.await_ready("late", 3);
    expect_reasons(&team, &["PodUnschedulable", learned, learned]);

    team.cordon("spot", &ZONES, false);
    eventually_eq("a probe is allowed", true, || {
        team.spreads()["web"]["status"].to_string().contains("ProbeAllowed")
    });
    team.scale("Deployment", 5);
    team.expect_pools([4, 1]);
    expect_reasons(&team, &["Sufficient"; 3]);
}
