//! Policies while one of our processes is down.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{with, workload},
};

use super::{Team, cron_job::cron_job};
use crate::exclusive::exclusive;

#[test]
fn the_webhook_alone_places_a_first_pod_and_without_it_pods_are_held_until_a_pause() {
    let sandbox = exclusive();
    let team = Team::new(&sandbox);
    let outsider = Namespace::new(&sandbox);
    sandbox.product.stop_controller();
    team.enforce(json!({}));

    // Each namespace is as new as its workload.
    let fresh = [(); 4].map(|()| {
        let ns = Namespace::labelled(&sandbox.api, json!({"tier": team.name}));
        ns.create(&team.app("web", 1));
        ns
    });
    let gpu =
        json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "spot", "team": null}}}}});
    team.create(&with(team.app("gpu", 1), gpu));
    team.create(&team.app("web", 3));
    let job = with(
        cron_job(1, team.app("nightly", 0)["spec"]["template"].take()),
        json!({"metadata": {"name": "nightly"}}),
    );
    team.create(&job);
    team.kubectl(&["create", "job", "now", "--from=cronjob/nightly"]).unwrap();
    outsider.create(&workload("Deployment", 1));
    let subset =
        |ns: &Namespace<'_>, app| ns.await_ready(app, 1)[0].labels.get(marks::SUBSET).cloned();
    for (ns, app) in fresh.iter().map(|ns| (ns, "web")).chain([(&*team, "nightly")]) {
        assert_eq!(subset(ns, app).as_deref(), Some("on-demand"));
    }
    assert_eq!((subset(&team, "gpu"), subset(&outsider, "web")), (None, None));
    team.expect_pools([2, 1]);
    team.expect_targets(&["nightly", "web"]);

    let worker = with(
        team.app("worker", 0)["spec"]["template"].take(),
        json!({"kind": "Pod", "metadata": {"name": "worker"}}),
    );
    let worker = team.create(&crate::kinds::owned_by(&team.get("Deployment", "web"), worker));
    assert!(worker["metadata"]["annotations"].is_null(), "{worker}");

    sandbox.product.start_controller(&sandbox);
    team.expect_status(&team.name, "Enforcing", json!({"covered": 6, "skipped": 1}));
    sandbox.product.kill_webhooks();
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "nightly-29970000", "uid": "1", "controller": true});
    let probe: Value = with(
        workload("Job", 1)["spec"]["template"].take(),
        json!({"metadata": {"name": "probe", "ownerReferences": [owner]}}),
    );
    eventually("a CronJob's pod to be held", || {
        match team.api.create(&format!("{}?dryRun=All", team.path("Pod", "")), &probe) {
            Err(refusal) if refusal.message.contains("its webhook did not see it") => Ok(()),
            other => Err(format!("{other:?}")),
        }
    });
    let worker = crate::kinds::owned_by(&team.get("Deployment", "web"), probe);
    team.api.create(&format!("{}?dryRun=All", team.path("Pod", "")), &worker).unwrap();
    team.scale("Deployment", 5);
    team.expect_event("FailedCreate", "its webhook did not see it");
    team.expect_status(&team.name, "WebhookUnreachable", json!({}));
    assert_eq!(team.pods().len(), 3);

    assert_eq!(team.plugin("pause -A").unwrap(), format!("SpreadPolicy {}: paused\n", team.name));
    eventually_eq("the pools", [2, 1, 2], || team.pools());
    let edit = team.api.patch(
        &format!("{}/{}", super::POLICIES, team.name),
        &json!({"spec": {"paused": null, "priority": 1}}),
    );
    assert!(edit.unwrap_err().message.contains("failed calling webhook"));
}
