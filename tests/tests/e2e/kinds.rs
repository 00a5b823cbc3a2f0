//! Workloads beyond the built-in ones. Their CRDs have the real ones' shapes, and each test makes
//! the pods that their controller would.

use serde_json::{Value, json};
use spread_core::objects::AllowList;
use spread_tests::{
    Namespace, Sandbox, eventually, eventually_eq,
    manifests::{api_version, spread, with, workload},
    sandbox::Product,
};

use crate::{SANDBOX, exclusive::exclusive};

pub fn install_crd(sandbox: &Sandbox, api_version: &str, kind: &str, subresources: Value) {
    let ((group, version), plural) =
        (api_version.split_once('/').unwrap(), format!("{}s", kind.to_lowercase()));
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": subresources});
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    let crd = json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec});
    sandbox.api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd).unwrap();
    eventually("the kind to be discovered", || {
        let [group, version] = [group, api_version]
            .map(|path| sandbox.api.text(&format!("/apis/{path}")).unwrap_or_default());
        (group.contains(api_version) && version.contains(&plural)).then_some(()).ok_or(version)
    });
}

fn custom(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version(kind), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn owned_by(owner: &Value, object: Value) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": true});
    with(object, json!({"metadata": {"ownerReferences": [reference]}}))
}

fn pod(owner: &Value, metadata: Value) -> Value {
    let template = workload("Deployment", 0)["spec"]["template"].take();
    owned_by(owner, with(template, json!({"kind": "Pod", "metadata": metadata})))
}

/// Makes this many pods for each owner, all at once.
fn make_pods(ns: &Namespace<'_>, owners: &[&Value], each: usize) {
    std::thread::scope(|scope| {
        for owner in owners.iter().flat_map(|owner| std::iter::repeat_n(owner, each)) {
            scope.spawn(|| ns.create(&pod(owner, json!({"generateName": "web-"}))));
        }
    });
}

#[track_caller]
fn expect_summary(ns: &Namespace<'_>, shape: &str) {
    eventually_eq("the summary", Some(shape.to_owned()), || ns.status().shape);
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "");
}

#[test]
fn pods_below_a_deployment_or_a_pod_are_left_alone_and_the_status_says_so() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "2 -", 1, "1/0");
    let controllers = [ns.get("Deployment", "web"), ns.get("Pod", &ns.pods()[0].id.name)];
    for (controller, name) in controllers.iter().zip(["worker", "executor"]) {
        let made = ns.create(&pod(controller, json!({"name": name, "labels": {"role": "worker"}})));
        assert!(
            made["metadata"]["annotations"].is_null() && made["spec"]["affinity"].is_null(),
            "{made}"
        );
    }
    ns.expect_condition("WorkloadSpread", "Balanced", "InShape", "left alone: worker, executor");
    let set = ns.list("ReplicaSet").remove(0);
    let set = with(set, json!({"apiVersion": "apps/v1", "kind": "ReplicaSet"}));
    let unselected = ns.create(&pod(&set, json!({"name": "unselected"})));
    assert!(unselected["metadata"]["annotations"].is_null(), "{unselected}");
    ns.expect_counted("1/0");

    let filter = json!({"selector": {"matchLabels": {"role": "worker"}}});
    ns.patch("WorkloadSpread", json!({"spec": {"targetFilter": filter}}));
    for condition in ["Ready", "Balanced"] {
        ns.expect_condition("WorkloadSpread", condition, "NoPodsReached", "worker, executor");
    }
}

#[test]
fn a_clone_set_is_spread_once_its_crd_is_installed() {
    let ns = Namespace::new(&SANDBOX);
    assert!(ns.apply(&spread("CloneSet", "2 -")).unwrap().contains("CloneSet web does not exist"));
    ns.expect_condition("WorkloadSpread", "Ready", "TargetNotFound", "");
    install_crd(&SANDBOX, api_version("CloneSet"), "CloneSet", json!({"status": {}}));
    let set = ns.create(&workload("CloneSet", 5));
    make_pods(&ns, &[&set], 5);
    ns.expect_shape("2/3");
    ns.expect_costs("a", &[200, 200]);
    expect_summary(&ns, "a=2/2 b=3/3");

    ns.delete("Pod", &ns.pods_in("a")[0].id.name);
    make_pods(&ns, &[&set], 1);
    ns.expect_shape("2/3");
}

#[test]
fn kruises_stateful_set_skips_its_reserved_ordinals() {
    let (ns, version) = (Namespace::new(&SANDBOX), "apps.kruise.io/v1beta1");
    install_crd(&SANDBOX, version, "StatefulSet", json!({"status": {}}));
    ns.create(&with(
        spread("StatefulSet", "50% 50%"),
        json!({"spec": {"targetRef": {"apiVersion": version}}}),
    ));
    let set = ns.create(&with(
        workload("StatefulSet", 4),
        json!({"apiVersion": version, "spec": {"reserveOrdinals": [1, "3-4"]}}),
    ));
    for ordinal in [0, 2, 5, 6] {
        ns.create(&pod(&set, json!({"name": format!("web-{ordinal}")})));
    }
    assert_eq!(ns.pods().iter().filter_map(|pod| pod.subset_in("web")).collect::<String>(), "abab");
    expect_summary(&ns, "a=2/2 b=2/2");

    // Releasing an ordinal gives the later pods other slots, and moves none of them.
    let ns = Namespace::new(&SANDBOX);
    ns.create(&with(
        spread("StatefulSet", "2 -"),
        json!({"spec": {"targetRef": {"apiVersion": version}}}),
    ));
    let reserving = json!({"apiVersion": version, "spec": {"reserveOrdinals": [1]}});
    let set = ns.create(&with(workload("StatefulSet", 3), reserving));
    let make = |ordinal| ns.create(&pod(&set, json!({"name": format!("web-{ordinal}")})));
    [0, 2, 3].into_iter().for_each(|ordinal| drop(make(ordinal)));
    expect_summary(&ns, "a=2/2 b=1/1");
    let released = json!({"spec": {"reserveOrdinals": [], "replicas": 4}});
    ns.api.patch(&ns.path_in(version, "StatefulSet", "web"), &released).unwrap();
    make(1);
    ns.expect_shape("2/2");
}

#[test]
fn each_revision_of_a_rollout_has_the_shape_and_keeps_it_on_scale_in() {
    let ns = Namespace::new(&SANDBOX);
    install_crd(&SANDBOX, api_version("Rollout"), "Rollout", json!({}));
    ns.create(&spread("Rollout", "50% 50%"));
    let rollout =
        ns.create(&with(workload("Rollout", 8), json!({"status": {"observedGeneration": "1"}})));
    for (hash, number, size) in [("stable", "1", 8), ("canary", "2", 2)] {
        let labels = json!({"rollouts-pod-template-hash": hash});
        let set = json!({
            "metadata": {"name": format!("web-{hash}"), "labels": {"app": "web"}, "annotations": {"rollout.argoproj.io/revision": number}},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}},
        });
        ns.create(&owned_by(&rollout, with(workload("ReplicaSet", size), set)));
    }
    ns.expect_shape("5/5");
    ns.api.patch(&ns.path("ReplicaSet", "web-stable"), &json!({"spec": {"replicas": 4}})).unwrap();
    ns.expect_shape("3/3");
    ns.expect_condition("WorkloadSpread", "Balanced", "Scaling", "on its way to 8 pods");
    ns.scale("Rollout", 4);
    expect_summary(&ns, "a=3/3 b=3/3");
    assert_eq!(
        Vec::from_iter(ns.status().versioned_subset_statuses.into_keys()),
        ["canary", "stable"]
    );
}

#[test]
fn custom_kinds_follow_the_allow_list_without_a_restart() {
    let sandbox = exclusive();
    let scale = json!({"specReplicasPath": ".spec.workers", "statusReplicasPath": ".status.workers", "labelSelectorPath": ".status.selector"});
    for (kind, subresources) in
        [("Fleet", json!({})), ("Shard", json!({})), ("Pool", json!({"scale": scale}))]
    {
        install_crd(&sandbox, api_version(kind), kind, subresources);
    }
    let ns = Namespace::new(&sandbox);
    let refusal = ns.apply(&spread("Fleet", "3 -")).unwrap_err();
    assert!(
        refusal.contains(
            "Fleet.example.io is not on the allow-list; check its spelling, or add it to"
        ),
        "{refusal}"
    );

    let entry = |kind: &str| json!({"group": "example.io", "version": "v1", "kind": kind, "resource": format!("{}s", kind.to_lowercase())});
    let fleet = with(
        entry("Fleet"),
        json!({"replicasPath": "spec.size", "subResources": [entry("Shard")]}),
    );
    let values = format!("--set-json=customWorkloads={}", json!([fleet, entry("Pool")]));
    Product::helm(&sandbox, "upgrade", &[&Product::chart(), "--reuse-values", &values]);
    for webhook in sandbox.product.webhooks() {
        eventually("each replica to follow", || {
            webhook.process.log().contains("allow-list changed").then_some(()).ok_or(String::new())
        });
    }

    // Two owners below one target share its caps.
    ns.create(&spread("Fleet", "3 -"));
    let fleet = ns.create(&custom("Fleet", "web", json!({"size": 8, "selector": "anything"})));
    let shards =
        ["x", "y"].map(|name| ns.create(&owned_by(&fleet, custom("Shard", name, json!({})))));
    make_pods(&ns, &shards.each_ref(), 4);
    ns.expect_shape("3/5");
    expect_summary(&ns, "a=3/3 b=5/5");
    ns.finish(&ns.pods_in("a")[0].id.name, "Failed");
    make_pods(&ns, &[&shards[0]], 1);
    ns.expect_shape("3/5");
    assert!(ns.kubectl(&["spread", "status"]).unwrap().contains("b  5/5"));
    // Anyone can send a review. Without the owner's UID it shows nothing of a subset.
    let guessed = with(shards[0].clone(), json!({"metadata": {"uid": "guessed"}}));
    let refusal = ns.try_create(&pod(&guessed, json!({"name": "forged"}))).unwrap_err().message;
    assert!(refusal.contains("the pod's owner, Shard"), "{refusal}");
    ns.patch("Fleet", json!({"spec": {"size": "many"}}));
    ns.expect_condition(
        "WorkloadSpread",
        "Ready",
        "InvalidReplicasPath",
        "\"spec.size\" does not lead to a count",
    );

    // The size comes from the scale subresource, or from the paths beside a filter.
    let pools = Namespace::new(&sandbox);
    pools.create(&custom("Pool", "without-a-scale", json!({})));
    pools.create(&spread("Pool", "50% 50%"));
    let pool = pools.create(&with(
        custom("Pool", "web", json!({"workers": 4, "roles": [{"count": 2}]})),
        json!({"status": {"selector": "app=web"}}),
    ));
    make_pods(&pools, &[&pool], 4);
    expect_summary(&pools, "a=2/2 b=2/2");
    let filter = json!({"selector": {"matchLabels": {"role": "worker"}}, "replicasPathList": ["spec.roles.0.count"]});
    pools.patch("WorkloadSpread", json!({"spec": {"targetFilter": filter}}));
    eventually_eq("the summary", Some("a=0/1 b=0/1".to_owned()), || pools.status().shape);
    for _ in 0..2 {
        pools.create(&pod(&pool, json!({"generateName": "web-", "labels": {"role": "worker"}})));
    }
    expect_summary(&pools, "a=1/1 b=1/1");

    // Kruise's own spelling, with a kind that we have no right to read.
    install_crd(&sandbox, "example.io/v1", "Hull", json!({}));
    let list = json!({"workloads": [{"Group": "example.io", "Kind": "Fleet", "SubResources": [{"Group": "example.io", "Kind": "Hull"}]}]});
    let path = format!("/api/v1/namespaces/workload-spread/configmaps/{}", AllowList::CONFIG_MAP);
    sandbox.api.patch(&path, &json!({"data": {AllowList::KEY: list.to_string()}})).unwrap();
    pools.expect_condition(
        "WorkloadSpread",
        "Ready",
        "KindNotAllowed",
        "Pool.example.io is not on the allow-list",
    );
    ns.expect_condition(
        "WorkloadSpread",
        "Ready",
        "TargetUnreadable",
        "hulls.example.io is forbidden",
    );
}
