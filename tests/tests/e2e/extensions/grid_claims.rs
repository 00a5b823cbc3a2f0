//! A unit's own claims, and growing them.

use serde_json::{Value, json};
use spread_tests::{Namespace, eventually_eq};

use super::{
    EXTENDED,
    grid::{KIND, expect_units, grid},
};

const CLAIM: &str = "PersistentVolumeClaim";

fn templates(ns: &Namespace<'_>, size: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": format!("{}-growing", ns.name), "resources": {"requests": {"storage": size}}});
    json!({"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": spec}]})
}

/// A grid whose unit `a` has two claims that can grow, and whose unit `b` has one that cannot.
fn stored() -> Namespace<'static> {
    let ns = Namespace::new(&EXTENDED);
    for (class, size, count) in [("growing", "1Gi", 2), ("fixed", "3Gi", 1)] {
        let name = format!("{}-{class}", ns.name);
        let object = json!({"metadata": {"name": name}, "provisioner": "example.com/none", "allowVolumeExpansion": class == "growing"});
        ns.api.create("/apis/storage.k8s.io/v1/storageclasses", &object).unwrap();
        for i in 0..count {
            let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": name, "capacity": {"storage": size}, "hostPath": {"path": "/data"}});
            ns.api
                .create(
                    "/api/v1/persistentvolumes",
                    &json!({"metadata": {"name": format!("{name}-{i}")}, "spec": spec}),
                )
                .unwrap();
        }
    }
    let mut template = templates(&ns, "1Gi");
    template["persistentVolumeClaimRetentionPolicy"] = json!({"whenDeleted": "Delete"});
    ns.create(&grid(json!({"units": units(&ns, "fixed", "3Gi"), "template": template})));
    expect_units(&ns, "a Ready 2/2; b Ready 1/1; 2 2 2");
    ns
}

fn units(ns: &Namespace<'_>, class: &str, size: &str) -> Value {
    let own =
        json!([{"name": "data", "storageClassName": format!("{}-{class}", ns.name), "size": size}]);
    json!([{"name": "a"}, {"name": "b", "replicas": 1, "volumeClaimTemplates": own}])
}

/// Of the claims, and then of the StatefulSets' templates.
fn sizes(ns: &Namespace<'_>) -> String {
    let templates = ns
        .list("StatefulSet")
        .into_iter()
        .map(|mut set| set["spec"]["volumeClaimTemplates"][0].take());
    let all = ns.list(CLAIM).into_iter().chain(templates);
    Vec::from_iter(all.map(|claim| {
        claim["spec"]["resources"]["requests"]["storage"].as_str().unwrap().to_owned()
    }))
    .join(" ")
}

#[test]
fn a_larger_size_grows_the_claims_and_replaces_the_stateful_set_beneath_its_pods() {
    let ns = stored();
    assert_eq!(sizes(&ns), "1Gi 1Gi 3Gi 1Gi 3Gi");
    // What that adds to the pod template must outlive the StatefulSet.
    ns.kubectl(&["rollout", "restart", "statefulset/web-a"]).unwrap();
    ns.kubectl(&["rollout", "status", "statefulset/web-a", "--timeout=2m"]).unwrap();
    expect_units(&ns, "a Ready 2/2; b Ready 1/1; 2 2 2");
    let running = ns.uids();

    for size in ["2Gi", "5Gi"] {
        ns.patch(KIND, json!({"spec": {"template": templates(&ns, size)}}));
        eventually_eq("the sizes", format!("{size} {size} 3Gi {size} 3Gi"), || sizes(&ns));
        ns.expect(KIND, "/status/units/0/replacement", Value::Null);
        ns.expect(KIND, "/status/units/0/growingClaims", json!(["data-web-a-0", "data-web-a-1"]));
        expect_units(&ns, "a Updating 2/2; b Ready 1/1; 2 2 1");
        for claim in ["data-web-a-0", "data-web-a-1"] {
            ns.patch_status(CLAIM, claim, json!({"capacity": {"storage": size}}));
        }
        expect_units(&ns, "a Ready 2/2; b Ready 1/1; 2 2 2");
    }
    let owner = ns.get("StatefulSet", "web-a")["metadata"]["uid"].take();
    assert!(ns.pods().iter().take(2).all(|pod| pod.is_owned_by(owner.as_str().unwrap())));
    assert!(ns.list(CLAIM).iter().all(|claim| claim["metadata"]["deletionTimestamp"].is_null()));
    assert_eq!(ns.uids(), running);
    ns.expect(KIND, "/metadata/finalizers", Value::Null);
}

#[test]
fn a_class_that_cannot_grow_a_smaller_size_or_another_class_is_reported_and_changes_nothing() {
    let ns = stored();
    let state =
        || (sizes(&ns), ns.uids(), ns.get("StatefulSet", "web-b")["metadata"]["uid"].take());
    let before = state();
    for (class, size, why) in [
        ("fixed", "4Gi", "must support resize"),
        ("fixed", "2Gi", "claim data has 3Gi, and cannot shrink"),
        ("growing", "3Gi", "which cannot become"),
    ] {
        ns.patch(KIND, json!({"spec": {"units": units(&ns, class, size)}}));
        ns.expect_condition(KIND, "Ready", "UnitFailed", why);
        assert_eq!(state(), before);
    }
    ns.patch(KIND, json!({"spec": {"units": units(&ns, "fixed", "3072Mi")}}));
    expect_units(&ns, "a Ready 2/2; b Ready 1/1; 2 2 2");

    let wrong = json!({"spec": {"units": [{"name": "a", "volumeClaimTemplates": [{"name": "date", "size": "2 GB"}]}]}});
    let refusal = ns.api.patch(&ns.path(KIND, "web"), &wrong).unwrap_err().message;
    assert!(
        refusal.contains("is none of the template's") && refusal.contains("must be a quantity"),
        "{refusal}"
    );
}

#[test]
fn a_size_that_no_volume_has_reached_can_be_taken_back() {
    let ns = stored();
    let running = ns.uids();
    // Kubernetes lowers a request only to above the capacity, which is one byte more than 1Gi.
    for (size, asked) in [("100Ti", "100Ti"), ("100Gi", "100Gi"), ("1Gi", "1073741825")] {
        ns.patch(KIND, json!({"spec": {"template": templates(&ns, size)}}));
        eventually_eq("the sizes", format!("{asked} {asked} 3Gi {size} 3Gi"), || sizes(&ns));
        ns.expect(KIND, "/status/units/0/replacement", Value::Null);
    }
    expect_units(&ns, "a Ready 2/2; b Ready 1/1; 2 2 2");
    assert_eq!(ns.uids(), running);
}
