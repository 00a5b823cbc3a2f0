//! A workload that sets the limits of a subset, and the edits of its spread that are refused.

use serde_json::json;
use spread_tests::{eventually_eq, manifests::with};

use super::{SANDBOX, Team};

pub const MAX: &str = "max-replicas.workloadspread.io/on-demand";

#[test]
fn an_annotation_sets_one_limit_and_a_typo_in_it_costs_neither_the_spread_nor_the_policy() {
    let team = Team::new(&SANDBOX);
    let policy = team.policy(json!({"spec": {"overridable": ["on-demand"]}}));
    let astray = json!({"spec": {"namespaceSelector": {"matchLabels": {"tier": "nowhere"}}}});
    let warnings = team.apply(&with(policy.clone(), astray)).unwrap();
    assert!(warnings.contains("spec.namespaceSelector: matches no namespace"), "{warnings}");
    assert_eq!(team.apply(&policy).unwrap(), "");

    let annotation = |value: &str| json!({"metadata": {"annotations": {MAX: value}}});
    team.create(&with(team.app("web", 4), annotation("75%")));
    team.expect_pools([3, 1]);
    let shown = team.plugin("explain deploy/web").unwrap();
    assert!(shown.contains(&format!("Override:  {MAX}: 75%")), "{shown}");

    let path = team.path("WorkloadSpread", &team.spread_name());
    let refusal = team.api.patch(&path, &json!({"spec": {"balanceAcross": null}})).unwrap_err();
    assert!(refusal.message.contains("annotate Deployment web with max-replicas."), "{refusal:?}");
    team.api.patch(&path, &json!({"spec": {"closedSubsets": ["spot"]}})).unwrap();

    let cap = || team.spreads()["web"]["spec"]["subsets"][0]["maxReplicas"].clone();
    team.patch("Deployment", annotation("1"));
    eventually_eq("the cap", json!(1), cap);
    team.patch("Deployment", annotation("half"));
    eventually_eq("the cap", json!("30%"), cap);
    team.expect_event("InvalidOverride", "\"half\" must be a count");
    let events = team.kubectl(&["events", "--for=deployment/web"]).unwrap();
    assert!(events.contains("InvalidOverride"), "{events}");
    eventually_eq("the problem", json!("InvalidOverride"), || {
        team.expect_status(&team.name, "Enforcing", json!({"covered": 1}))["problems"][0]["reason"]
            .clone()
    });
    assert_eq!(team.spreads()["web"]["spec"]["closedSubsets"], json!(["spot"]));
}
