//! Which workloads get a spread, and how it is kept.

use serde_json::json;
use spread_core::{api::marks, objects::Pod};
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{ZONE, named_workload, object, with},
};

use super::{POLICIES, SANDBOX, Team, ZONES, cron_job::cron_job, preview::predict_and_apply};

#[test]
fn each_selected_workload_gets_a_spread_that_goes_with_it_or_with_its_policy() {
    let team = Team::new(&SANDBOX);
    let long = |end: &str| format!("{}.{end}", "a".repeat(200));
    let named = |name: &str| with(team.app("other", 0), json!({"metadata": {"name": name}}));
    let gpu = json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "gpu"}}}}});
    let out = json!({"metadata": {"labels": {marks::POLICY: "none"}}});
    let nightly = with(
        cron_job(2, team.app("web", 0)["spec"]["template"].take()),
        json!({"metadata": {"name": "nightly"}}),
    );
    for one in [
        team.app("web", 4),
        with(named("gpu"), gpu),
        with(named("out"), out.clone()),
        named(&long("1")),
        named(&long("2")),
        nightly,
    ] {
        team.create(&one);
    }
    team.await_ready("web", 4);
    let (running, name) = (team.uids(), team.name.as_str());

    team.enforce(json!({"spec": {"mode": "Audit"}}));
    let totals = json!({"workloads": 6, "covered": 4, "skipped": 1, "optedOut": 1});
    team.expect_status(name, "Auditing", totals.clone());
    assert!(team.spreads().is_empty());
    team.edit_policy(json!({"mode": "Enforce"}));
    let problem = team.expect_status(name, "Enforcing", totals)["problems"][0].take();
    assert!(
        problem["name"] == "gpu" && problem["message"].as_str().unwrap().contains("gpu"),
        "{problem}"
    );
    team.expect_targets(&[&long("1"), &long("2"), "nightly", "web"]);
    let why = team.plugin("explain deploy/gpu").unwrap();
    assert!(why.contains(&format!("SpreadPolicy {name} skips it (SubsetCannotFit)")), "{why}");

    // A spread that is deleted comes back.
    let (path, spec) = (team.path("WorkloadSpread", &team.spread_name()), || {
        team.spreads().get("web").map(|one| one["spec"].clone())
    });
    let wanted = spec();
    team.api.delete(&path).unwrap();
    eventually_eq("the spec", wanted, spec);

    // A policy of higher priority takes the spread over, and it stays the same object.
    let (rival, uid) = (format!("{name}-rival"), team.spreads()["web"]["metadata"]["uid"].clone());
    let spec = json!({"priority": 1, "workloads": {"kinds": ["Deployment"]}, "template": {"balanceAcross": null}});
    team.enforce(json!({"metadata": {"name": rival}, "spec": spec}));
    team.expect_status(name, "Enforcing", json!({"covered": 1, "outranked": 4}));
    team.expect_status(&rival, "Enforcing", json!({"covered": 3}));
    let taken = team.spreads().remove("web").unwrap();
    assert!(taken["metadata"]["uid"] == uid && taken["spec"]["balanceAcross"].is_null(), "{taken}");
    team.api.delete(&format!("{POLICIES}/{rival}")).unwrap();
    team.expect_status(name, "Enforcing", json!({"covered": 4}));

    team.delete("Deployment", &long("1"));
    team.api.patch(&team.path("Deployment", &long("2")), &out).unwrap();
    team.expect_targets(&["nightly", "web"]);
    let namespace = format!("/api/v1/namespaces/{name}");
    team.api.patch(&namespace, &out).unwrap();
    team.expect_targets(&[]);
    team.api.patch(&namespace, &json!({"metadata": {"labels": {marks::POLICY: null}}})).unwrap();
    team.expect_targets(&["nightly", "web"]);
    team.api.delete(&format!("{POLICIES}/{name}")).unwrap();
    team.expect_targets(&[]);
    assert_eq!(team.uids(), running);
}

#[test]
fn a_teams_own_spread_takes_over_without_a_restart_under_any_name() {
    let team = Team::new(&SANDBOX);
    team.enforce(json!({}));
    team.create(&team.app("web", 4));
    team.expect_pools([2, 2]);
    let (running, generated) = (team.uids(), team.spread_name());
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let own = object("WorkloadSpread", json!({"targetRef": target, "subsets": [{"name": "mine"}]}));

    team.apply(&own).unwrap();
    team.expect_status(&team.name, "Enforcing", json!({"ownSpreads": 1}));
    eventually_eq("its pods", 4, || team.pods_in("mine").len());
    eventually_eq("the spreads", 1, || team.list("WorkloadSpread").len());
    team.delete("WorkloadSpread", "web");
    team.expect_pools([2, 2]);

    team.apply(&with(own, json!({"metadata": {"name": generated}}))).unwrap();
    team.expect_status(&team.name, "Enforcing", json!({"ownSpreads": 1}));
    let released = team.get("WorkloadSpread", &generated);
    assert!(
        released["spec"]["subsets"][0]["name"] == "mine"
            && released["metadata"]["ownerReferences"].is_null()
    );
    assert_eq!(team.uids(), running);
}

#[test]
fn a_template_that_comes_to_contradict_a_subset_loses_its_spread_and_its_pods_run() {
    let team = Team::new(&SANDBOX);
    team.enforce(json!({}));
    team.create(&team.app("web", 3));
    team.expect_pools([2, 1]);
    let old = team.uids();
    let pinned = json!({"nodeSelector": {"pool": format!("{}-spot", team.name), ZONE: "zone-b"}});
    team.patch("Deployment", json!({"spec": {"template": {"spec": pinned}}}));
    team.expect_status(&team.name, "AllSkipped", json!({"skipped": 1}));
    eventually_eq("the new pods", (true, [0, 3, 0]), || {
        (team.uids().is_disjoint(&old), team.zones())
    });
}

#[test]
fn a_fixed_policy_keeps_its_verdicts_when_the_nodes_go_and_the_plugin_agrees() {
    let team = Team::new(&SANDBOX);
    let pinned = json!({"nodeSelector": {"kubernetes.io/hostname": team.node("on-demand", "a")}});
    team.create(&with(team.app("pinned", 1), json!({"spec": {"template": {"spec": pinned}}})));
    team.create(&team.app("web", 0));
    let fixed =
        json!({"spec": {"template": {"scheduleStrategy": {"type": "Fixed", "adaptive": null}}}});
    team.enforce(fixed.clone());
    let first = team.expect_status(&team.name, "Enforcing", json!({"covered": 1, "skipped": 1}));
    assert_eq!(first["problems"][0]["reason"], "NoMatchingNode");

    for zone in ZONES {
        team.api.delete(&format!("/api/v1/nodes/{}", team.node("spot", zone))).unwrap();
    }
    eventually("the controller to see that", || {
        let status = team.spreads()["web"]["status"].to_string();
        status.contains("No node matches subset spot").then_some(()).ok_or(status)
    });
    // The controller rules anew, and the webhook does for the first pod of a revision.
    team.edit_policy(json!({"priority": 1}));
    let old = team.await_ready("pinned", 1).remove(0).uid.clone();
    team.kubectl(&["rollout", "restart", "deployment/pinned"]).unwrap();
    eventually_eq("a new pod", true, || team.await_ready("pinned", 1)[0].uid != old);
    let same = json!({"covered": 1, "problems": first["problems"], "skippedForNodes": first["skippedForNodes"]});
    team.expect_status(&team.name, "Enforcing", same);
    team.expect_targets(&["web"]);
    let items = predict_and_apply(&team, &team.policy(fixed));
    assert_eq!(items["pinned"]["reason"], "NoMatchingNode");
}

#[test]
fn a_pod_that_must_run_beside_one_on_a_tainted_pool_follows_it_there() {
    let (team, outside) = (Team::new(&SANDBOX), Namespace::new(&SANDBOX));
    let mut policy = team.policy(json!({}));
    for subset in policy["spec"]["template"]["subsets"].as_array_mut().unwrap() {
        subset["tolerations"] = json!([{"key": team.name, "operator": "Exists"}]);
    }
    team.apply(&policy).unwrap();
    let beside = |name: &str, app: &str, namespace: &str| {
        let selector = json!({"matchLabels": {"app": app}});
        let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector, "namespaces": [namespace]});
        let affinity =
            json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        with(
            named_workload(name, "Deployment", 1),
            json!({"spec": {"template": {"spec": {"affinity": affinity}}}}),
        )
    };
    team.create(&beside("early", "web", &team.name));
    eventually_eq("a waiting pod", true, || {
        team.pods_of("early").iter().any(Pod::is_unschedulable)
    });
    team.create(&named_workload("web", "Deployment", 1));
    let node = team.await_ready("web", 1)[0].node.clone();
    assert!(node.as_ref().unwrap().contains("on-demand"));
    // No policy selects these two, and the second follows the first.
    outside.create(&beside("late", "web", &team.name));
    outside.create(&beside("last", "late", &outside.name));
    for (ns, app) in [(&*team, "early"), (&outside, "late"), (&outside, "last")] {
        assert_eq!(ns.await_ready(app, 1)[0].node, node);
    }
}

#[test]
fn a_workload_is_skipped_until_its_namespace_has_the_account_that_a_patch_names() {
    let team = Team::new(&SANDBOX);
    let mut policy = team.policy(json!({}));
    policy["spec"]["template"]["subsets"][0]["patch"] =
        json!({"spec": {"serviceAccountName": "cheap"}});
    team.apply(&policy).unwrap();
    team.create(&team.app("web", 2));
    team.await_ready("web", 2);
    let status = team.expect_status(&team.name, "AllSkipped", json!({"skipped": 1}));
    assert!(status["problems"][0].to_string().contains("there is no ServiceAccount"), "{status}");
    team.kubectl(&["create", "serviceaccount", "cheap"]).unwrap();
    team.expect_status(&team.name, "Enforcing", json!({"covered": 1}));

    team.kubectl(&["delete", "serviceaccount", "cheap"]).unwrap();
    team.kubectl(&["delete", "pods", "--all", "--wait=false"]).unwrap();
    team.expect_targets(&[]);
    eventually_eq("the pods", 2, || team.pods().iter().filter(|pod| pod.is_ready()).count());
}

#[test]
fn a_mistake_is_refused_and_a_spread_that_cannot_be_written_is_reported_and_holds_no_pod() {
    let team = Team::new(&SANDBOX);
    let wrong = team.policy(json!({"spec": {"template": {"balanceAcross": {"maxSkew": 0}}}}));
    let refusal = team.api.create(POLICIES, &wrong).unwrap_err().message;
    assert!(
        refusal.contains("spec.template.balanceAcross.maxSkew: must be 1 or more"),
        "{refusal}"
    );

    let mut with_null = team.policy(json!({}));
    with_null["spec"]["template"]["subsets"][0]["patch"] = json!({"spec": {"nodeSelector": null}});
    let refusal = team.apply(&with_null).unwrap_err();
    assert!(refusal.contains("subsets[0].patch: kubectl apply has dropped the null"), "{refusal}");

    let hard = json!({"count/workloadspreads.apps.kruise.io": "0"});
    team.create(&object("ResourceQuota", json!({"hard": hard})));
    team.patch_status("ResourceQuota", "web", json!({"hard": hard, "used": hard}));
    let probe = spread_tests::manifests::spread("Job", "-");
    eventually("the quota", || {
        let tried =
            team.api.create(&format!("{}?dryRun=All", team.path("WorkloadSpread", "")), &probe);
        tried.err().ok_or_else(String::new)
    });
    let typo = json!({"spec": {"template": {"balanceAcross": {"topologyKey": "zoen"}}}});
    let warnings = team.apply(&team.policy(typo)).unwrap();
    assert!(
        warnings.contains("spec.template.balanceAcross: no node has the label zoen"),
        "{warnings}"
    );
    team.create(&team.app("web", 2));
    team.await_ready("web", 2);
    let status = team.expect_status(&team.name, "SpreadsNotWritten", json!({"updating": 1}));
    assert!(status["problems"][0]["message"].as_str().unwrap().contains("quota"), "{status}");
    team.delete("ResourceQuota", "web");
    team.expect_status(&team.name, "Enforcing", json!({"covered": 1}));
}

#[test]
fn an_edit_reaches_each_spread_in_one_write_and_the_plugin_gives_each_a_line() {
    let team = Team::new(&SANDBOX);
    (0..20).for_each(|i| drop(team.create(&team.app(&format!("app-{i}"), 0))));
    team.enforce(json!({}));
    team.expect_status(&team.name, "Enforcing", json!({"covered": 20}));
    team.edit_policy(json!({"template": {"balanceAcross": {"maxSkew": 2}}}));
    team.expect_status(&team.name, "Enforcing", json!({"covered": 20}));
    let is_edited_once = |spread: &serde_json::Value| {
        spread["spec"]["balanceAcross"]["maxSkew"] == 2 && spread["metadata"]["generation"] == 2
    };
    assert!(team.spreads().values().all(is_edited_once));
    let lines = team.plugin("status -A").unwrap();
    let lines =
        lines.lines().filter(|line| line.starts_with(&team.name) && line.contains("policy/"));
    assert_eq!(
        lines
            .filter(|line| line.contains("on-demand=0/0 spot=0/0") && line.ends_with("True"))
            .count(),
        20
    );
}
