//! The main job, for each kind of target.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{ZONE, named_workload, spread, term, with, workload},
};

use crate::SANDBOX;

#[test]
fn counts_fill_in_order_and_empty_backwards() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "3 2 -", 9, "3/2/4");
    ns.expect_counted("3/2/4");
    ns.scale("Deployment", 4);
    ns.expect_shape("3/1/0");
    ns.expect_counted("3/1/0");
    let missing: Vec<_> =
        ns.status().subset_statuses.iter().map(|entry| entry.missing_replicas).collect();
    assert_eq!(missing, [0, 1, -1]);
    assert!(
        ns.list("Event").iter().all(|event| event["involvedObject"]["kind"] != "WorkloadSpread"),
        "a scale-down is no cause for an event"
    );
}

#[test]
fn a_deleted_and_an_evicted_pod_are_replaced_in_their_subset() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "2 2 -", 6, "2/2/2");
    ns.delete("Pod", &ns.pods_in("a")[0].id.name);
    ns.expect_shape("2/2/2");
    ns.evict(&ns.pods_in("b")[0].id.name).unwrap();
    ns.expect_shape("2/2/2");
    ns.expect_counted("2/2/2");
}

#[test]
fn a_rollout_and_a_rollback_end_in_the_same_shape() {
    for (limits, shape) in [("3 2 -", "3/2/4"), ("34% 33% 33%", "3/3/3")] {
        let ns = Namespace::spreading(&SANDBOX, "Deployment", limits, 9, shape);
        let first = ns.pods()[0].revision().to_owned();
        for (command, is_first) in [
            (["set", "image", "deployment/web", "main=app:2"], false),
            (["rollout", "undo", "deployment", "web"], true),
        ] {
            ns.kubectl(&command).unwrap();
            eventually_eq("the pods of the new revision", [true; 9], || {
                ns.pods()
                    .iter()
                    .map(|pod| (pod.revision() == first) == is_first)
                    .collect::<Vec<_>>()
            });
            ns.expect_shape(shape);
            ns.expect_counted(shape);
            assert_eq!(ns.status().versioned_subset_statuses.len(), 1);
        }
    }
}

#[test]
fn an_old_revision_keeps_its_order_while_a_newer_one_wants_pods() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "1 -", 2, "1/1");
    let stuck = json!({"template": {"spec": {"nodeSelector": {"no": "such-node"}}}});
    ns.patch("Deployment", json!({"spec": stuck}));
    ns.expect_shape("1/1 and 1 pending");
    ns.expect_counted("2/1");
    ns.expect_costs("a", &[200, 200]);
    ns.expect_costs("b", &[100]);
}

#[test]
fn a_bare_replica_set_ranks_as_the_latest_revision() {
    let ns = Namespace::spreading(&SANDBOX, "ReplicaSet", "2 -", 4, "2/2");
    ns.expect_counted("2/2");
    ns.expect_costs("a", &[200, 200]);
    ns.scale("ReplicaSet", 2);
    ns.expect_shape("2/0");
}

#[test]
fn a_stateful_sets_ordinals_take_the_slots_in_order() {
    for (limits, shape, subsets) in [("2 1 -", "2/1/2", "aabcc"), ("50% 50%", "3/2", "ababa")] {
        let ns = Namespace::spreading(&SANDBOX, "StatefulSet", limits, 5, shape);
        ns.delete("Pod", "web-1");
        ns.expect_shape(shape);
        assert_eq!(
            ns.pods().iter().filter_map(|pod| pod.subset_in("web")).collect::<String>(),
            subsets
        );
        ns.expect_counted(shape);
    }
}

#[test]
fn a_jobs_next_pod_takes_the_place_of_the_one_that_finished() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread("Job", "2 -"));
    ns.create(&with(workload("Job", 3), json!({"spec": {"completions": 10}})));
    ns.expect_shape("2/1");
    for (subset, phase) in [("a", "Succeeded"), ("b", "Succeeded"), ("a", "Succeeded")] {
        ns.finish(&ns.pods_in(subset)[0].id.name, phase);
        ns.expect_shape("2/1");
    }
    ns.expect_counted("2/1");
}

#[test]
fn a_pod_gets_its_subsets_rules_patch_and_marks() {
    let ns = Namespace::new(&SANDBOX);
    let class = json!({"metadata": {"name": ns.name}, "value": 7, "preemptionPolicy": "Never"});
    ns.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", &class).unwrap();
    let toleration = json!({"key": "spot", "operator": "Exists"});
    let preferred = json!([{"weight": 5, "preference": term("pool", "spot")}]);
    let container = json!({"name": "main", "env": [{"name": "TIER", "value": "cheap"}], "resources": {"limits": {"cpu": 1}}});
    let subset = json!({
        "name": "b",
        "requiredNodeSelector": term(ZONE, "zone-b"),
        "preferredNodeSelector": preferred,
        "tolerations": [toleration],
        "patch": {"metadata": {"labels": {"tier": "cheap", "drop": null}}, "spec": {"priorityClassName": ns.name, "containers": [container]}},
    });
    let mut beta = with(spread("Deployment", "-"), json!({"apiVersion": "apps.kruise.io/v1beta1"}));
    beta["spec"]["subsets"] = json!([{"name": "a", "maxReplicas": 0}, subset]);
    ns.api.create(&ns.path("WorkloadSpread", "").replace("v1alpha1", "v1beta1"), &beta).unwrap();
    ns.create(&with(
        workload("Deployment", 1),
        json!({"spec": {"template": {"metadata": {"labels": {"drop": "me"}}}}}),
    ));
    ns.expect_shape("0/1");

    let Value::Object(pod) = ns.list("Pod").remove(0) else { panic!("not a pod") };
    let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
    assert_eq!(
        (&spec["nodeName"], &spec["priority"], &spec["preemptionPolicy"]),
        (&json!("node-b"), &json!(7), &json!("Never"))
    );
    assert!(spec["tolerations"].as_array().unwrap().contains(&toleration));
    assert_eq!(
        spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"],
        preferred
    );
    assert_eq!(
        (&spec["containers"][0]["env"], &spec["containers"][0]["image"]),
        (&container["env"], &json!("app:1"))
    );
    assert_eq!(
        [
            &metadata["labels"]["tier"],
            &metadata["labels"][marks::SUBSET],
            &metadata["labels"]["drop"]
        ],
        [&json!("cheap"), &json!("b"), &Value::Null]
    );
    assert_eq!(metadata["annotations"][marks::PLACEMENT], "a is full (0/0)");
    assert_eq!(metadata["annotations"][marks::DELETION_COST], "100");
}

#[test]
fn dry_runs_show_the_injection_and_write_nothing() {
    let ns = Namespace::spreading(&SANDBOX, "ReplicaSet", "1 -", 1, "1/0");
    ns.expect_counted("1/0");
    // The last write is the one that reports the pod as running.
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
    let version = || ns.get("WorkloadSpread", "web")["metadata"]["resourceVersion"].clone();
    let (before, existing) = (version(), ns.list("Pod").remove(0));

    let mut pod = workload("ReplicaSet", 1)["spec"]["template"].take();
    pod["metadata"] = with(
        pod["metadata"].take(),
        json!({"name": "dry", "ownerReferences": existing["metadata"]["ownerReferences"]}),
    );
    let shown = ns.api.create(&format!("{}?dryRun=All", ns.path("Pod", "")), &pod).unwrap();
    assert_eq!(shown["metadata"]["labels"][marks::SUBSET], "b");

    let name = existing["metadata"]["name"].as_str().unwrap();
    ns.api.delete(&format!("{}?dryRun=All", ns.path("Pod", name))).unwrap();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": {"dryRun": ["All"]}});
    ns.api.create(&format!("{}/eviction", ns.path("Pod", name)), &eviction).unwrap();
    assert_eq!(version(), before);
}

#[test]
fn other_pods_are_left_alone() {
    let ns = Namespace::new(&SANDBOX);
    let filter =
        json!({"spec": {"targetFilter": {"selector": {"matchLabels": {"role": "worker"}}}}});
    ns.create(&with(spread("Deployment", "-"), filter));
    for app in ["web", "web-canary"] {
        ns.create(&named_workload(app, "Deployment", 1));
        let pod = eventually("the pod", || ns.pods_of(app).pop().ok_or("none".into()));
        let pod = ns.get("Pod", &pod.id.name);
        assert_eq!(
            (&pod["metadata"]["annotations"], &pod["spec"]["affinity"]),
            (&Value::Null, &Value::Null)
        );
    }
}

#[test]
fn a_pod_with_no_room_starts_unplaced_and_is_reported() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&spread("Deployment", "0"));
    let elsewhere = json!({"spec": {"template": {"spec": {"nodeSelector": {ZONE: "zone-c"}}}}});
    ns.create(&with(workload("Deployment", 1), elsewhere));
    ns.expect_shape("0 and 1 elsewhere");
    let pod = ns.list("Pod").remove(0);
    assert_eq!(
        pod["metadata"]["annotations"][marks::PLACEMENT],
        "no subset has room: a is full (0/0)"
    );
    ns.expect_event("PodsUnplaced", pod["metadata"]["name"].as_str().unwrap());
}
