//! `kubectl spread diff` against what the apply then does.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use spread_tests::{
    eventually_eq,
    manifests::{object, term, with},
};

use super::{SANDBOX, Team};

/// Applies a file, and returns what was predicted for each workload once that has come true.
#[track_caller]
pub fn predict_and_apply(team: &Team<'_>, file: &Value) -> BTreeMap<String, Value> {
    let path = team.sandbox().processes.folder().join(format!("{}.json", team.name));
    std::fs::write(&path, file.to_string()).unwrap();
    let specs = || Vec::from_iter(team.spreads().into_values().map(|mut one| one["spec"].take()));
    let before = specs();
    let report: Value = serde_json::from_str(
        &team.plugin(&format!("diff -A -f {} -o json", path.display())).unwrap(),
    )
    .unwrap();
    assert_eq!(specs(), before);

    team.apply(file).unwrap();
    let name = |item: &Value| {
        item["target"].as_str().unwrap().trim_start_matches("Deployment ").to_owned()
    };
    let items: BTreeMap<_, _> =
        report["items"].as_array().unwrap().iter().map(|item| (name(item), item.clone())).collect();
    for (name, item) in &items {
        let predicted = if item["after"].is_null() {
            json!([null, null, true])
        } else {
            json!([item["spread"], item["after"], true])
        };
        eventually_eq(name, predicted, || {
            let spread = team.spreads().remove(name).unwrap_or_default();
            let is_current =
                spread["status"]["observedGeneration"] == spread["metadata"]["generation"];
            json!([spread["metadata"]["name"], spread["status"]["shape"], is_current])
        });
    }
    items
}

fn actions(items: &BTreeMap<String, Value>) -> Vec<&str> {
    items.values().map(|item| item["action"].as_str().unwrap()).collect()
}

#[test]
fn diff_predicts_a_new_policy_its_edits_and_a_teams_own_spread() {
    let team = Team::new(&SANDBOX);
    let on_spot = json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": format!("{}-spot", team.name)}}}}});
    team.cordon("spot", &["a", "b"], true);
    for app in [team.app("api", 3), with(team.app("batch", 1), on_spot), team.app("web", 10)] {
        team.create(&app);
    }
    for (app, size) in [("api", 3), ("batch", 1), ("web", 10)] {
        team.await_ready(app, size);
    }
    let on_demand =
        team.pods().iter().filter(|pod| pod.node.as_ref().unwrap().contains("on-demand")).count();

    let items = predict_and_apply(&team, &team.policy(json!({})));
    assert_eq!(actions(&items), ["Create", "Skip", "Create"]);
    assert_eq!(items["batch"]["reason"], "SubsetCannotFit");
    assert_eq!(items["web"]["outOfPlace"].as_array().unwrap().len(), on_demand.abs_diff(3));
    let shape = items["web"]["after"].clone();

    let mut edited = team.policy(json!({}));
    edited["spec"]["template"]["subsets"][0]["maxReplicas"] = json!("50%");
    let items = predict_and_apply(&team, &edited);
    assert_eq!((actions(&items), &items["web"]["now"]), (vec!["Update", "Skip", "Update"], &shape));
    team.expect_status(&team.name, "Enforcing", json!({"covered": 2}));
    assert_eq!(actions(&predict_and_apply(&team, &edited)), ["Unchanged", "Skip", "Unchanged"]);

    // A pause and a closure outlast an apply of the policy, unless the closure is in its list of subsets.
    team.plugin("pause deploy/api").unwrap();
    team.plugin(&format!("close spot policy/{}", team.name)).unwrap();
    team.expect_status(&team.name, "Enforcing", json!({"covered": 2}));
    assert_eq!(predict_and_apply(&team, &edited)["web"]["reopened"], json!([]));
    team.plugin(&format!("open spot policy/{}", team.name)).unwrap();
    let mut template = edited["spec"]["template"].clone();
    template["subsets"][1]["closed"] = json!(true);
    team.edit_policy(json!({"template": template}));
    team.expect_status(&team.name, "Enforcing", json!({"covered": 2}));
    assert_eq!(predict_and_apply(&team, &edited)["web"]["reopened"], json!(["spot"]));
    team.expect_status(&team.name, "Enforcing", json!({"covered": 2}));

    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let subsets = json!([{"name": "c", "requiredNodeSelectorTerm": term("topology.kubernetes.io/zone", "zone-c")}]);
    let items = predict_and_apply(
        &team,
        &object("WorkloadSpread", json!({"targetRef": target, "subsets": subsets})),
    );
    assert_eq!(items["web"]["outOfPlace"].as_array().unwrap().len(), 10 - team.zones()[2]);

    let narrowed =
        with(edited, json!({"spec": {"workloads": {"selector": {"matchLabels": {"a": "b"}}}}}));
    assert_eq!(actions(&predict_and_apply(&team, &narrowed)), ["Delete"]);
}
