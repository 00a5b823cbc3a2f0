//! What a grid deletes, and what it never does.

use serde_json::{Value, json};
use spread_tests::{Namespace, eventually_eq, manifests::with};

use super::{
    EXTENDED,
    grid::{KIND, add_site, expect_units, grid, names, units},
};
use crate::exclusive::exclusive;

#[test]
fn a_vanished_label_a_restart_and_an_emptied_list_delete_nothing() {
    let sandbox = exclusive();
    let (sites, groups) = (Namespace::new(&sandbox), Namespace::new(&sandbox));
    let relabel = |node: &str, value: Value| {
        sandbox
            .api
            .patch(
                &format!("/api/v1/nodes/{}-{node}", sites.name),
                &json!({"metadata": {"labels": {&sites.name: value}}}),
            )
            .unwrap();
    };
    ["a", "b"].into_iter().for_each(|site| add_site(&sites, site, site));
    sites.create(&grid(json!({"nodeLabel": sites.name, "removeVanishedAfterSeconds": 3600})));
    groups.create(&grid(json!({"units": [{"name": "a", "replicas": 3}]})));
    expect_units(&sites, "a Ready 2/2; b Ready 2/2; 2 2 2");
    expect_units(&groups, "a Ready 3/3; 1 1 1");
    let before = [sites.uids(), groups.uids()];

    relabel("a", Value::Null);
    let is_vanished = || sites.get(KIND, "web")["status"]["units"][0]["vanishedSince"].is_string();
    eventually_eq("the unit has vanished", true, is_vanished);
    groups.patch(KIND, json!({"spec": {"units": []}}));
    groups.expect_condition(KIND, "Ready", "NoUnits", "are kept");
    sandbox.product.kill_controller(&sandbox);
    sandbox.product.start_controller(&sandbox);
    relabel("a", json!("a"));
    eventually_eq("the unit has vanished", false, is_vanished);
    // With no node left to have the label, not even a timeout that has passed removes a unit.
    ["a", "b"].into_iter().for_each(|node| relabel(node, Value::Null));
    sites.expect_condition(KIND, "Ready", "NoUnits", "");
    sites.patch(KIND, json!({"spec": {"removeVanishedAfterSeconds": 0}}));
    groups.patch(KIND, json!({"spec": {"template": {"replicas": 1}}}));
    expect_units(&sites, "a Ready 2/2; b Ready 2/2; 2 2 2");
    expect_units(&groups, "a Ready 3/3; 1 1 1");
    assert_eq!([sites.uids(), groups.uids()], before);
    assert!(!is_vanished(), "its time runs only from the return of the label");

    relabel("b", json!("b"));
    expect_units(&sites, "b Ready 2/2; 1 1 1");
    assert_eq!(names(&sites, "Service"), ["web-b", "web-b-headless"]);
}

/// The claims that are left after a scale-down, the removal of a unit, and deleting the grid.
fn assert_claims(when_scaled: &str, when_deleted: &str, expected: [&str; 3]) {
    let ns = Namespace::new(&EXTENDED);
    let storage = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ns.name});
    for i in 0..4 {
        let spec = with(
            storage.clone(),
            json!({"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}}),
        );
        ns.api
            .create(
                "/api/v1/persistentvolumes",
                &json!({"metadata": {"name": format!("{}-{i}", ns.name)}, "spec": spec}),
            )
            .unwrap();
    }
    let claim = with(storage, json!({"resources": {"requests": {"storage": "1Gi"}}}));
    let template = json!({
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        "persistentVolumeClaimRetentionPolicy": {"whenScaled": when_scaled, "whenDeleted": when_deleted},
    });
    ns.create(&grid(json!({"units": units(&["a", "b"]), "template": template})));
    expect_units(&ns, "a Ready 2/2; b Ready 2/2; 2 2 2");
    // A claim that has an owner which is gone is as good as deleted.
    let expect_claims = |expected: &str| {
        eventually_eq("the claims", expected, || {
            let owners: Vec<_> = ["Pod", "StatefulSet"]
                .iter()
                .flat_map(|kind| ns.list(kind))
                .map(|owner| owner["metadata"]["uid"].clone())
                .collect();
            let claim = |claim: &Value| {
                let is_doomed = claim["metadata"]["ownerReferences"]
                    .as_array()
                    .is_some_and(|all| all.iter().all(|owner| !owners.contains(&owner["uid"])));
                format!(
                    "{}{}",
                    &claim["metadata"]["name"].as_str().unwrap()["data-web-".len()..],
                    if is_doomed { "!" } else { "" }
                )
            };
            ns.list("PersistentVolumeClaim").iter().map(claim).collect::<Vec<_>>().join(" ")
        });
    };

    ns.patch(KIND, json!({"spec": {"units": [{"name": "a", "replicas": 1}, {"name": "b"}]}}));
    expect_units(&ns, "a Ready 1/1; b Ready 2/2; 2 2 2");
    expect_claims(expected[0]);
    ns.patch(KIND, json!({"spec": {"units": [{"name": "a", "replicas": 1}]}}));
    expect_units(&ns, "a Ready 1/1; 1 1 1");
    expect_claims(expected[1]);
    ns.delete(KIND, "web");
    eventually_eq("what is left", [0; 3], || {
        ["StatefulSet", "Service", "Pod"].map(|kind| ns.list(kind).len())
    });
    expect_claims(expected[2]);
}

#[test]
fn claims_are_kept_by_default() {
    assert_claims("Retain", "Retain", ["a-0 a-1 b-0 b-1"; 3]);
}

#[test]
fn removing_a_unit_does_not_count_as_scaling_it() {
    assert_claims("Delete", "Retain", ["a-0 b-0 b-1"; 3]);
}

#[test]
fn removing_a_unit_counts_as_deleting_it() {
    assert_claims("Retain", "Delete", ["a-0 a-1 b-0 b-1", "a-0 a-1", ""]);
}

#[test]
fn claims_go_with_their_pods_if_the_policy_says_so() {
    assert_claims("Delete", "Delete", ["a-0 b-0 b-1", "a-0", ""]);
}
