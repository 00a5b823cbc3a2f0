//! Pausing a spread, and closing a subset.

use serde_json::json;
use spread_core::objects::Pod;
use spread_tests::{
    eventually_eq,
    manifests::{object, with},
};

use super::{SANDBOX, Team, ZONES};

/// Four pods run, and two more wait for spot nodes under the strategy Fixed.
fn stuck(team: &Team<'_>) -> Vec<Pod> {
    team.create(&with(team.app("web", 4), json!({"metadata": {"labels": {"team": team.name}}})));
    team.expect_pools([2, 2]);
    team.expect_balanced("InShape", 4);
    let running = team.pods();
    team.cordon("spot", &ZONES, true);
    team.scale("Deployment", 6);
    eventually_eq("the pods that wait", 2, || {
        team.pods().iter().filter(|pod| pod.is_unschedulable()).count()
    });
    running
}

#[test]
fn a_pause_frees_pending_pods_and_touches_no_running_one() {
    let team = Team::new(&SANDBOX);
    team.enforce(
        json!({"spec": {"template": {"scheduleStrategy": {"type": "Fixed", "adaptive": null}}}}),
    );
    let (running, policy) = (stuck(&team), format!("policy/{}", team.name));
    assert!(
        team.plugin("status -A --problems")
            .unwrap()
            .lines()
            .any(|line| line.starts_with(&team.name) && line.contains("Deployment web"))
    );

    assert_eq!(
        team.plugin(&format!("pause {policy}")).unwrap(),
        format!("SpreadPolicy {}: paused\n", team.name)
    );
    team.await_ready("web", 6);
    team.expect_balanced("Paused", 6);
    team.expect_status(&team.name, "Paused", json!({"covered": 1}));
    let pods = team.pods();
    assert!(running.iter().all(|pod| pods.contains(pod)));
    assert_eq!(team.pools(), [2, 2, 2]);
    let refusal = team.kubectl_command(&["spread", "resume", "deploy/web"]).output().unwrap();
    assert!(
        String::from_utf8(refusal.stdout).unwrap().contains(&format!("name {policy} instead"))
            && !refusal.status.success()
    );

    team.plugin(&format!("resume {policy}")).unwrap();
    team.expect_pools([4, 2]);

    // One workload of the fleet, by its own label. The policy does not undo that.
    team.plugin(&format!("pause -A -l team={}", team.name)).unwrap();
    team.edit_policy(json!({"template": {"balanceAcross": null}}));
    team.expect_status(&team.name, "Enforcing", json!({"covered": 1}));
    assert_eq!(team.spreads()["web"]["spec"]["paused"], true);
    team.plugin("resume --all").unwrap();
    team.expect_balanced("ShapeDrifted", 6);
}

#[test]
fn closing_a_subset_sends_its_pending_and_new_pods_to_its_fallback_under_fixed_too() {
    let team = Team::new(&SANDBOX);
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let spec = with(
        team.policy(json!({}))["spec"]["template"].take(),
        json!({"targetRef": target, "scheduleStrategy": null, "balanceAcross": null}),
    );
    team.create(&object("WorkloadSpread", spec));
    let running = stuck(&team);
    let typo = team.plugin("close sopt --all").unwrap_err();
    assert!(typo.contains("none of those has a subset named \"sopt\""), "{typo}");

    team.plugin("close spot web").unwrap();
    team.expect_pools([4, 2]);
    team.cordon("spot", &ZONES, false);
    team.scale("Deployment", 7);
    team.expect_pools([5, 2]);
    team.expect_condition("WorkloadSpread", "Ready", "Placing", "Closed by hand: spot");
    assert!(running.iter().all(|pod| team.uids().contains(&pod.uid)));

    team.plugin("open spot web").unwrap();
    team.scale("Deployment", 9);
    team.expect_pools([5, 4]);
}
