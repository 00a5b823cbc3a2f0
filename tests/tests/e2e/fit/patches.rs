//! Patches that get pods refused, that wait for a container, or that do not do what they say.

use serde_json::{Value, json};
use spread_core::api::marks;
use spread_tests::{
    Namespace, eventually, eventually_eq,
    manifests::{ZONE, example, spread, term, with, workload},
    sandbox::Stub,
};

use super::{
    assert_says, main_with, spread_with,
    warnings::{apply_and_check, assert_refused},
    workload_with,
};
use crate::SANDBOX;

fn patching(kind: &str, spec: Value) -> Value {
    spread_with(kind, "1 -", json!({"patch": {"spec": spec}}))
}

fn add_limit_range(ns: &Namespace<'_>) {
    let limits = json!([{"type": "Container", "default": {"cpu": "300m", "memory": "256Mi"}}]);
    ns.create(
        &json!({"kind": "LimitRange", "metadata": {"name": "small"}, "spec": {"limits": limits}}),
    );
}

#[test]
fn a_patch_that_gets_pods_refused_is_refused_and_once_stored_is_reported_and_stays_editable() {
    let cpu = |kind: &str, amount| main_with(json!({"resources": {kind: {"cpu": amount}}}));
    let tier = |variable| main_with(json!({"env": [with(json!({"name": "TIER"}), variable)]}));
    let by_name = tier(json!({"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}));
    let cases = [
        (
            by_name,
            tier(json!({"value": "b"})),
            "has both value and valueFrom",
            "may not be specified when `value` is not empty",
        ),
        (
            cpu("requests", "200m"),
            cpu("limits", "100m"),
            "above its limit of 100m",
            "less than or equal to cpu limit of 100m",
        ),
        (
            json!({}),
            cpu("requests", "500m"),
            "LimitRange small gives it",
            "less than or equal to cpu limit of 300m",
        ),
    ];
    let started = cases.map(|(pod, patch, warning, words)| {
        let ns = Namespace::new(&SANDBOX);
        // Before its target exists, nothing shows that the patch is wrong.
        let fixed = json!({"spec": {"scheduleStrategy": {"type": "Fixed"}}});
        let mut wrong = with(patching("Deployment", patch), fixed);
        ns.apply(&wrong).unwrap();
        add_limit_range(&ns);
        ns.create(&workload_with("Deployment", 3, pod));
        wrong["spec"]["subsets"][1]["maxReplicas"] = json!(9);
        assert_says(&ns.apply(&wrong).unwrap(), warning);
        wrong["spec"]["subsets"][1]["patch"]["metadata"] = json!({"labels": {"edited": "yes"}});
        assert_refused(&ns, &wrong, warning);
        (ns, words)
    });
    for (ns, words) in &started {
        eventually("Ready to quote the API server", || {
            let ready = ns.get("WorkloadSpread", "web")["status"]["conditions"][0].take();
            let is_met = ready["status"] == "False" && ready["message"].to_string().contains(words);
            is_met.then_some(()).ok_or_else(|| ready.to_string())
        });
        ns.apply(&spread("Deployment", "1 -")).unwrap();
    }
    for (ns, _) in &started {
        ns.expect_shape("1/2");
        ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
    }
}

#[test]
fn a_refusal_that_nothing_foresaw_turns_ready_false_for_every_kind() {
    let started = ["Deployment", "StatefulSet", "Job"].map(|kind| {
        let ns = Namespace::new(&SANDBOX);
        ns.create(&patching(kind, json!({"serviceAccountName": "late"})));
        ns.create(&workload(kind, 2));
        (ns, kind, std::time::Instant::now())
    });
    for (ns, kind, since) in &started {
        ns.expect_condition(
            "WorkloadSpread",
            "Ready",
            "PodsRefused",
            "serviceaccount \"late\" not found",
        );
        println!("the {kind} was not Ready {:.1?} after it was applied", since.elapsed());
        ns.create(&json!({"kind": "ServiceAccount", "metadata": {"name": "late"}}));
    }
    for (ns, ..) in &started {
        ns.await_ready("web", 2);
        ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
    }
}

#[test]
fn the_elastic_example_overflows_under_a_limit_range() {
    let ns = Namespace::new(&SANDBOX);
    add_limit_range(&ns);
    let [spread, deployment] = <[_; 2]>::try_from(example("elastic-overflow")).unwrap();
    ns.create(&spread);
    ns.create(&with(deployment, json!({"spec": {"replicas": 12}})));
    eventually_eq("the pods", 12, || ns.pods_of("shop").len());
}

#[test]
fn a_sidecar_that_a_later_webhook_injects_is_patched_and_its_pod_counted_once() {
    let ns = Namespace::new(&SANDBOX);
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]);
    let scope = json!({"rules": rules, "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}}});
    let proxy = json!({"name": "proxy", "image": "mesh", "resources": {"limits": {"cpu": "2"}}});
    let inject = json!([{"op": "add", "path": "/spec/containers/-", "value": proxy}]);
    let _stub = Stub::install_as("z-stub", &SANDBOX, scope, Some(inject), |_| {});
    let probe =
        with(workload("Job", 1)["spec"]["template"].take(), json!({"metadata": {"name": "probe"}}));
    eventually("the injector to be called", || {
        let pod = ns.api.create(&format!("{}?dryRun=All", ns.path("Pod", "")), &probe).unwrap();
        pod["spec"]["containers"].get(1).map(drop).ok_or(String::new())
    });

    ns.create(&workload("Deployment", 0));
    let sized =
        json!({"containers": [{"name": "proxy", "resources": {"limits": {"cpu": "100m"}}}]});
    let spread = spread_with("Deployment", "5 5 -", json!({"patch": {"spec": sized}}));
    apply_and_check(&ns, &spread, "no container \"proxy\"; the target has: main");
    ns.scale("Deployment", 12);
    ns.expect_shape("5/5/2");
    ns.expect_counted("5/5/2");
    for pod in ns.list("Pod") {
        let subset = pod["metadata"]["labels"][marks::SUBSET].as_str().unwrap();
        let cpu = json!({"cpu": if subset == "b" { "100m" } else { "2" }});
        assert_eq!(
            pod["spec"]["containers"][1]["resources"],
            json!({"limits": cpu, "requests": cpu})
        );
        let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        assert_eq!(required["nodeSelectorTerms"], json!([term(ZONE, &format!("zone-{subset}"))]));
        assert_eq!(pod["metadata"]["annotations"][marks::AWAITED_CONTAINERS], Value::Null);
    }
    assert!(ns.list("Event").iter().all(|event| event["reason"] != "CreatePodFailed"));
}

#[test]
fn a_template_that_was_copied_from_a_placed_pod_is_placed_anew() {
    let ns = Namespace::spreading(&SANDBOX, "Deployment", "1 -", 1, "1/0");
    let mut placed = ns.list("Pod").remove(0)["metadata"].take();
    placed["labels"]["pod-template-hash"].take();
    let marks = json!({"labels": placed["labels"], "annotations": placed["annotations"]});
    ns.patch("Deployment", json!({"spec": {"replicas": 3, "template": {"metadata": marks}}}));
    ns.expect_shape("1/2");
}

#[test]
fn the_form_that_a_refusal_gives_for_a_variable_works() {
    let ns = Namespace::new(&SANDBOX);
    let (host, url) =
        (json!({"name": "HOST", "value": "db"}), json!({"name": "URL", "value": "$(HOST)"}));
    ns.create(&workload_with("Deployment", 0, main_with(json!({"env": [host]}))));
    let with_env = |env| patching("Deployment", main_with(json!({"env": env})));
    assert_refused(&ns, &with_env(json!([url])), "list {name: HOST} and then URL");
    assert_eq!(ns.apply(&with_env(json!([{"name": "HOST"}, url]))).unwrap(), "");
    ns.scale("Deployment", 2);
    ns.expect_shape("1/1");
    let pod = ns.get("Pod", &ns.pods_in("b")[0].id.name);
    assert_eq!(pod["spec"]["containers"][0]["env"], json!([host, url]));
}

#[test]
fn the_form_that_a_refusal_gives_for_a_null_works() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&workload_with("Deployment", 0, json!({"nodeSelector": {ZONE: "zone-a"}})));
    let fix = "write nodeSelector: {$patch: delete}";
    assert_refused(&ns, &patching("Deployment", json!({"nodeSelector": null})), fix);
    let fixed = patching("Deployment", json!({"nodeSelector": {"$patch": "delete"}}));
    assert_eq!(ns.apply(&fixed).unwrap(), "");
    ns.scale("Deployment", 3);
    ns.expect_shape("1/2");
    assert_says(&ns.kubectl(&["spread", "status"]).unwrap(), "b  2/2");
}
