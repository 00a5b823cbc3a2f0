//! A subset that cannot hold the target's pods is warned of, and the conditions say so.

use std::fs;

use serde_json::{Value, json};
use spread_tests::{
    Namespace,
    manifests::{ZONE, example, spread, term, with, workload},
};

use super::{assert_says, spread_with, workload_with};
use crate::SANDBOX;

/// Applies the spread, and expects this warning both from that and from `check`.
pub fn apply_and_check(ns: &Namespace<'_>, spread: &Value, expected: &str) {
    assert_says(&ns.apply(spread).unwrap(), expected);
    assert_says(&check(ns, spread).unwrap(), expected);
}

/// Expects both the cluster and `check` to refuse the spread with this reason.
pub fn assert_refused(ns: &Namespace<'_>, spread: &Value, expected: &str) {
    assert_says(&ns.apply(spread).unwrap_err(), expected);
    assert_says(&check(ns, spread).unwrap_err(), expected);
}

/// What `check` prints of the spread beside the cluster's objects. It is an error if that fails.
fn check(ns: &Namespace<'_>, spread: &Value) -> Result<String, String> {
    let mut objects =
        ns.kubectl(&["get", "deployments,limitranges,nodes,runtimeclasses", "-o", "json"]).unwrap();
    objects += &spread.to_string();
    let file = SANDBOX.processes.folder().join(format!("{}.json", ns.name));
    fs::write(&file, objects).unwrap();
    let done = ns.kubectl_command(&["spread", "check", "-f"]).arg(&file).output().unwrap();
    let printed = String::from_utf8(done.stdout).unwrap();
    if done.status.success() { Ok(printed) } else { Err(printed) }
}

fn zone_rule(more: Value) -> Value {
    let rule = json!({"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}}});
    json!({"topologySpreadConstraints": [with(rule, more)]})
}

#[test]
fn a_contradiction_names_both_sides_and_keeps_no_pod_from_running() {
    let selector = |zone| json!({"nodeSelector": {ZONE: zone}});
    for (pod, subset, expected) in [
        (
            selector("zone-a"),
            json!({}),
            "=zone-b) and the template's nodeSelector (topology.kubernetes.io/zone=zone-a) exclude",
        ),
        (
            json!({}),
            json!({"patch": {"spec": selector("zone-c")}}),
            "=zone-b) and its patch's nodeSelector (topology.kubernetes.io/zone=zone-c) exclude",
        ),
        (zone_rule(json!({"minDomains": 3})), json!({}), "has minDomains 3, and its required term"),
    ] {
        let ns = Namespace::new(&SANDBOX);
        ns.create(&workload_with("Deployment", 0, pod));
        apply_and_check(&ns, &spread_with("Deployment", "2 -", subset), expected);
        for condition in ["Ready", "NodesMatched"] {
            ns.expect_condition("WorkloadSpread", condition, "SubsetCannotFit", expected);
        }
        ns.scale("Deployment", 5);
        ns.await_ready("web", 5);

        ns.apply(&spread("Deployment", "2 -")).unwrap();
        let plain = json!({"nodeSelector": null, "topologySpreadConstraints": null});
        ns.patch("Deployment", json!({"spec": {"template": {"spec": plain}}}));
        ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
    }
}

#[test]
fn a_runtime_class_counts_in_the_template_and_in_a_patch() {
    for is_in_patch in [false, true] {
        let ns = Namespace::new(&SANDBOX);
        let scheduling = json!({"nodeSelector": {ZONE: "zone-a"}});
        let class =
            json!({"metadata": {"name": ns.name}, "handler": "runsc", "scheduling": scheduling});
        ns.api.create("/apis/node.k8s.io/v1/runtimeclasses", &class).unwrap();
        let (naming, none) = (json!({"runtimeClassName": ns.name}), json!({}));
        let (pod, patch) = if is_in_patch { (none, naming) } else { (naming, none) };
        ns.create(&workload_with("Deployment", 0, pod));
        let expected = format!("=zone-b) and the nodeSelector of RuntimeClass {}", ns.name);
        apply_and_check(
            &ns,
            &spread_with("Deployment", "1 -", json!({"patch": {"spec": patch}})),
            &expected,
        );
        ns.expect_condition("WorkloadSpread", "Ready", "SubsetCannotFit", &expected);
        ns.scale("Deployment", 3);
        ns.await_ready("web", 3);
    }
}

#[test]
fn an_untolerated_taint_is_reported_while_it_lasts() {
    let ns = Namespace::new(&SANDBOX);
    crate::reserve_node(&ns);
    ns.create(&workload("Deployment", 0));
    let reserved = json!({"requiredNodeSelectorTerm": term("reserved", &ns.name)});
    let expected = format!("such as reserved:NoSchedule on {}", ns.name);
    apply_and_check(&ns, &spread_with("Deployment", "1 -", reserved.clone()), &expected);
    ns.expect_condition("WorkloadSpread", "NodesMatched", "NoMatchingNode", &expected);
    ns.scale("Deployment", 2);
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "subset b wait for a node");

    let tolerating =
        with(reserved, json!({"tolerations": [{"key": "reserved", "operator": "Exists"}]}));
    assert_eq!(ns.apply(&spread_with("Deployment", "1 -", tolerating)).unwrap(), "");
    ns.expect_shape("1/1");
    ns.expect_condition("WorkloadSpread", "Ready", "Placing", "");
}

#[test]
fn a_narrowed_zone_rule_is_warned_of_and_the_recipes_fix_works() {
    let ns = Namespace::new(&SANDBOX);
    let [spread, mut deployment] = <[_; 2]>::try_from(example("on-demand-base")).unwrap();
    deployment["spec"]["replicas"] = json!(0);
    ns.create(&with(deployment, json!({"spec": {"template": {"spec": zone_rule(json!({}))}}})));
    apply_and_check(&ns, &spread, "the term of on-demand, spot narrows it");
    ns.delete("WorkloadSpread", "web");

    let fixed =
        zone_rule(json!({"nodeAffinityPolicy": "Ignore", "whenUnsatisfiable": "ScheduleAnyway"}));
    ns.patch("Deployment", json!({"spec": {"template": {"spec": fixed}}}));
    assert_eq!(ns.apply(&spread).unwrap(), "");
    ns.scale("Deployment", 9);
    ns.expect_shape("3/6");
}

#[test]
fn a_first_apply_says_what_it_does_to_running_pods_also_as_a_dry_run() {
    let ns = Namespace::new(&SANDBOX);
    ns.create(&workload_with("Deployment", 9, zone_rule(json!({}))));
    ns.await_ready("web", 9);

    let file = SANDBOX.processes.folder().join(format!("{}.json", ns.name));
    fs::write(&file, spread("Deployment", "2 -").to_string()).unwrap();
    for dry_run in ["--dry-run=server", "--dry-run=none"] {
        let printed =
            ns.kubectl_command(&["apply", dry_run, "-f"]).arg(&file).output().unwrap().stderr;
        for expected in [
            "3 of 9 running pod(s) are on nodes that no subset takes",
            "1 of 9 running pod(s) will be above their subset's cap",
        ] {
            assert_says(&String::from_utf8_lossy(&printed), expected);
        }
    }
    ns.expect_shape("3/3 and 3 elsewhere");
}
