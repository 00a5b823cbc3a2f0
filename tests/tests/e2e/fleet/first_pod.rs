//! Policies while one of our processes is down.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{api_version, named_workload, object, with, workload},
    sandbox::Options,
};

use super::{Team, cron_job::cron_job, overrides::MAX};
use crate::{
    exclusive::exclusive,
    kinds::{install_crd, owned_by},
};

#[test]
fn the_webhook_alone_places_a_first_pod_and_without_it_pods_are_held_until_a_pause() {
    let sandbox = exclusive();
    let team = Team::new(&sandbox);
    let outsider = Namespace::new(&sandbox);
    sandbox.product.stop_controller();
    team.enforce(json!({"spec": {"overridable": ["on-demand"]}}));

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
    team.create(&with(team.app("cheap", 1), json!({"metadata": {"annotations": {MAX: "0"}}})));
    let job = with(
        cron_job(1, team.app("nightly", 0)["spec"]["template"].take()),
        json!({"metadata": {"name": "nightly"}}),
    );
    team.create(&job);
    team.kubectl(&["create", "job", "now", "--from=cronjob/nightly"]).unwrap();
    outsider.create(&workload("Deployment", 1));
    let subset = |ns: &Namespace<'_>, app| {
        ns.await_ready(app, 1)[0].labels.get(marks::SUBSET).map(String::from)
    };
    for (ns, app) in fresh.iter().map(|ns| (ns, "web")).chain([(&*team, "nightly")]) {
        assert_eq!(subset(ns, app).as_deref(), Some("on-demand"));
    }
    assert_eq!(subset(&team, "cheap").as_deref(), Some("spot"));
    assert_eq!((subset(&team, "gpu"), subset(&outsider, "web")), (None, None));
    team.expect_pools([2, 1]);
    team.expect_targets(&["cheap", "nightly", "web"]);

    let worker = with(
        team.app("worker", 0)["spec"]["template"].take(),
        json!({"kind": "Pod", "metadata": {"name": "worker"}}),
    );
    let worker = team.create(&owned_by(&team.get("Deployment", "web"), worker));
    assert!(worker["metadata"]["annotations"].is_null(), "{worker}");

    sandbox.product.start_controller(&sandbox);
    team.expect_status(&team.name, "Enforcing", json!({"covered": 7, "skipped": 1}));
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
    let worker = owned_by(&team.get("Deployment", "web"), probe);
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

#[test]
#[ignore = "slow: starts a control plane without Argo's CRD"]
fn rollouts_are_covered_once_their_crd_is_installed_and_the_webhook_alone_places_a_first_pod() {
    let sandbox = Sandbox::start(Options::default());
    let team = Team::new(&sandbox);
    let policy = team.policy(json!({"spec": {"workloads": {"kinds": ["Rollout", "CronJob"]}}}));
    let warnings = team.apply(&policy).unwrap();
    assert!(warnings.contains("the cluster has no Rollout.argoproj.io"), "{warnings}");
    team.create(&with(cron_job(1, json!({})), json!({"metadata": {"name": "nightly"}})));
    team.expect_status(&team.name, "Enforcing", json!({"covered": 1}));

    install_crd(&sandbox, api_version("Rollout"), "Rollout", json!({}));
    team.create(&named_workload("idle", "Rollout", 0));
    team.expect_targets(&["idle", "nightly"]);

    sandbox.product.stop_controller();
    let (mut app, source) =
        (team.app("web", 3), json!({"apiVersion": "v1", "kind": "PodTemplate", "name": "web"}));
    let template = app["spec"]["template"].clone();
    team.create(&json!({"kind": "PodTemplate", "metadata": {"name": "web"}, "template": template}));
    let rollout = team.create(&object("Rollout", json!({"replicas": 3, "workloadRef": source})));
    app["kind"] = json!("ReplicaSet");
    team.create(&owned_by(&rollout, app));
    team.expect_pools([2, 1]);
    sandbox.product.start_controller(&sandbox);
    team.expect_status(&team.name, "Enforcing", json!({"covered": 3}));

    team.kubectl(&["delete", "crd", "rollouts.argoproj.io"]).unwrap();
    team.expect_status(&team.name, "Enforcing", json!({"workloads": 1}));
    team.expect_targets(&["nightly"]);
}
