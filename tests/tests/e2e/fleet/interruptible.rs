//! Pods that must not be interrupted.

use super::*;

#[test]
fn a_pod_that_must_not_be_interrupted_waits_rather_than_run_on_spot() {
    let team = Team::new(&SANDBOX);
    team.enforce(json!({}));
    let slow = json!({"spec": {"template": {"spec": {"terminationGracePeriodSeconds": 121}}}});
    team.create(&with(team.app("web", 5), slow));
    team.expect_pools([5, 0]);
    team.expect_balanced("InShape", 5);
    let explained = team.plugin(&format!("explain {}", team.pods()[0].id.name)).unwrap();
    assert!(explained.contains("since its grace period is above 120 s"), "{explained}");

    team.cordon("on-demand", &ZONES, true);
    team.scale("Deployment", 6);
    eventually("the new pod to wait in no subset", || {
        let waits = |pod: &Pod| pod.matched.is_none() && pod.is_unschedulable();
        team.pods().iter().any(waits).then_some(()).ok_or_else(|| format!("{:?}", team.pools()))
    });

    // Without the policy, nothing of ours may keep the pod pending.
    team.api.delete(&format!("{POLICIES}/{}", team.name)).unwrap();
    eventually_eq("the running pods", 6, || {
        team.pods().iter().filter(|pod| pod.phase == Phase::Running).count()
    });
}
