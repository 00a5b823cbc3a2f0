//! Pods that must not be interrupted.

use spread_tests::sandbox::Stub;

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

#[test]
fn a_mark_that_a_later_webhook_adds_keeps_the_pod_off_spot() {
    let sandbox = crate::exclusive::exclusive();
    let team = Team::new(&sandbox);
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]);
    let scope = json!({"rules": rules, "namespaceSelector": {"matchLabels": {"tier": team.name}}});
    let slow = json!([{"op": "add", "path": "/spec/terminationGracePeriodSeconds", "value": 600}]);
    let _stub = Stub::install_as("z-stub", &sandbox, scope, Some(slow), |_| {});
    let probe =
        with(team.app("web", 0)["spec"]["template"].take(), json!({"metadata": {"name": "p"}}));
    eventually_eq("the other webhook's grace period", json!(600), || {
        let pod = team.api.create(&format!("{}?dryRun=All", team.path("Pod", "")), &probe);
        pod.unwrap()["spec"]["terminationGracePeriodSeconds"].take()
    });

    team.enforce(json!({}));
    team.create(&team.app("web", 6));
    team.expect_pools([6, 0]);
    team.expect_balanced("InShape", 6);
    eventually_eq("the records", false, || {
        team.spreads()["web"]["status"].to_string().contains("creatingPods")
    });
    assert!(team.list("Event").iter().all(|event| event["reason"] != "FailedScheduling"));
}
