//! Pods that were there before their spread.

use serde_json::json;
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{ZONE, spread, term, with, workload},
};

use crate::SANDBOX;

/// Six running pods, two in each zone, and no spread.
fn running() -> Namespace<'static> {
    let ns = Namespace::new(&SANDBOX);
    let even = json!({"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}}});
    ns.create(&with(
        workload("Deployment", 6),
        json!({"spec": {"template": {"spec": {"topologySpreadConstraints": [even]}}}}),
    ));
    eventually_eq("the ready pods", 6, || {
        ns.pods().iter().filter(|pod| pod.ready_since.is_some()).count()
    });
    ns
}

#[test]
fn pods_that_came_first_are_adopted_without_a_restart() {
    let ns = running();
    let (uids, specs) =
        (ns.uids(), || ns.list("Pod").iter().map(|pod| pod["spec"].clone()).collect::<Vec<_>>());
    let before = specs();
    let mut spread = spread("Deployment", "3 1 -");
    spread["spec"]["subsets"][0]["patch"] =
        json!({"metadata": {"labels": {"tier": "first"}}, "spec": {"hostname": "new"}});
    ns.create(&spread);

    ns.expect_shape("2/2/2");
    ns.expect_counted("2/2/2");
    ns.expect_costs("b", &[200, -200]);
    ns.expect_event("PodsAdopted", "1 of them beyond a cap");
    assert!(
        ns.pods_in("a").iter().all(|pod| pod.labels.to_map()["tier"] == "first"
            && pod.labels.to_map()[marks::SUBSET] == "a")
    );
    assert_eq!((ns.uids(), specs()), (uids, before));

    ns.scale("Deployment", 7);
    ns.expect_shape("3/2/2");
}

#[test]
fn pods_that_fit_no_subset_are_reported_and_go_first() {
    let ns = running();
    ns.create(&spread("Deployment", "2 -"));
    ns.expect_shape("2/2 and 2 elsewhere");
    ns.expect_event("PodsUnplaced", "In no subset: web-");
    eventually_eq("the unplaced pods that go first", 2, || {
        ns.pods().iter().filter(|pod| pod.cost == Some(-300)).count()
    });
    ns.scale("Deployment", 4);
    ns.expect_shape("2/2");
}

#[test]
fn a_pod_that_cannot_be_patched_holds_up_no_other() {
    let ns = running();
    let frozen =
        ns.pods().into_iter().find(|pod| pod.node.as_deref() == Some("node-a")).unwrap().id.name;
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["UPDATE"]}]);
    let validations =
        json!([{"expression": format!("object.metadata.name != '{frozen}'"), "message": "frozen"}]);
    let only_here = json!({"matchLabels": {"kubernetes.io/metadata.name": ns.name}});
    let root = "/apis/admissionregistration.k8s.io/v1";
    let policy = json!({"matchConstraints": {"resourceRules": rules, "namespaceSelector": only_here}, "validations": validations});
    let binding = json!({"policyName": ns.name, "validationActions": ["Deny"]});
    for (plural, spec) in
        [("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)]
    {
        ns.api
            .create(
                &format!("{root}/{plural}"),
                &json!({"metadata": {"name": ns.name}, "spec": spec}),
            )
            .unwrap();
    }
    let touch = || {
        ns.api.patch(
            &format!("{}?dryRun=All", ns.path("Pod", &frozen)),
            &json!({"metadata": {"labels": {"a": "b"}}}),
        )
    };
    eventually_eq("the pod is frozen", true, || {
        touch().is_err_and(|refusal| refusal.message.contains("frozen"))
    });

    ns.create(&spread("Deployment", "2 2 -"));
    ns.expect_counted("1/2/2");
    ns.expect_event("AdoptPodFailed", "frozen");
    ns.api.delete(&format!("{root}/validatingadmissionpolicybindings/{}", ns.name)).unwrap();
    ns.expect_counted("2/2/2");
}

#[test]
fn a_replica_set_is_followed_to_a_deployment_of_another_name() {
    let ns = Namespace::new(&SANDBOX);
    let pinned = json!({"spec": {"template": {"spec": {"affinity": {"nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term(ZONE, "zone-b")}],
    }}}}}});
    let web = with(workload("Deployment", 8), pinned);
    ns.create(&with(web.clone(), json!({"metadata": {"name": "old"}})));
    eventually_eq("the ready pods", 8, || {
        ns.pods().iter().filter(|pod| pod.ready_since.is_some()).count()
    });
    ns.kubectl(&["delete", "deployment", "old", "--cascade=orphan"]).unwrap();

    ns.create(&spread("Deployment", "2 -"));
    ns.create(&web);
    ns.expect_shape("0/8");
    ns.scale("Deployment", 16);
    ns.expect_shape("2/14");
}

#[test]
fn a_replica_set_that_adopts_placed_pods_keeps_their_caps() {
    let ns = Namespace::spreading(&SANDBOX, "ReplicaSet", "2 -", 3, "2/1");
    ns.kubectl(&["delete", "replicaset", "web", "--cascade=orphan"]).unwrap();
    ns.expect_counted("0/0");
    ns.create(&workload("ReplicaSet", 6));
    ns.expect_shape("2/4");
}
