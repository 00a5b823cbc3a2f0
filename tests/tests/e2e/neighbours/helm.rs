//! Charts that hold our objects, under Helm 4, which waits by kstatus.

use std::{fs, process::Command};

use serde_json::{Value, json};
use spread_tests::{
    Namespace, eventually_eq,
    manifests::{named_spread, named_workload, object, spread, with, workload},
    sandbox::{helm, output},
};

use crate::{SANDBOX, exclusive::exclusive, extensions::EXTENDED};

fn upgrade(ns: &Namespace<'_>, objects: &[Value], timeout: &str) -> Result<String, String> {
    let chart = tempfile::tempdir().unwrap();
    fs::create_dir(chart.path().join("templates")).unwrap();
    fs::write(chart.path().join("Chart.yaml"), "{apiVersion: v2, name: shop, version: 1.0.0}")
        .unwrap();
    for (i, object) in objects.iter().enumerate() {
        let text = serde_saphyr::to_string(object).unwrap();
        fs::write(chart.path().join(format!("templates/{i}.yaml")), text).unwrap();
    }
    let mut command = Command::new(helm(4));
    command
        .envs(ns.sandbox().tool("helm").get_envs().filter_map(|(key, value)| Some((key, value?))));
    command.args(["upgrade", "shop", "--install", "--wait", "--timeout", timeout, "-n", &ns.name]);
    output(command.arg(chart.path()))
}

fn named(object: Value, name: &str) -> Value {
    with(object, json!({"metadata": {"name": name}}))
}

#[test]
fn a_chart_installs_without_its_target_and_renames_its_spread_and_its_rebalancer() {
    let ns = Namespace::new(&EXTENDED);
    let chart = |spread_name: &str, rebalancer: &str| {
        let moves = object("Rebalancer", json!({"workloadSpread": spread_name}));
        [named(spread("Deployment", "1 -"), spread_name), named(moves, rebalancer)]
    };
    upgrade(&ns, &chart("web", "web"), "2m").unwrap();
    ns.create(&workload("Deployment", 3));
    ns.expect_shape("1/2");
    let pods = ns.uids();
    for (spread, rebalancer) in [("a", "web"), ("a", "mover"), ("web", "web")] {
        upgrade(&ns, &chart(spread, rebalancer), "2m").unwrap();
    }
    ns.expect_counted("1/2");
    ns.expect_condition("Rebalancer", "Ready", "InShape", "");
    assert_eq!((ns.uids(), ns.list("WorkloadSpread").len()), (pods, 1));

    let refusal = ns.try_create(&named(spread("Deployment", "-"), "by-hand")).unwrap_err();
    assert!(refusal.message.contains("already has this target"), "{refusal:?}");
}

#[test]
fn one_teams_trouble_fails_no_upgrade_of_a_policy() {
    let ns = Namespace::new(&SANDBOX);
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": ns.name}});
    let spec = json!({"namespaceSelector": selector, "template": {"subsets": [{"name": "all"}]}});
    let policy = named(object("SpreadPolicy", spec), &ns.name);
    upgrade(&ns, std::slice::from_ref(&policy), "2m").unwrap();
    let refused = json!({"spec": {"template": {"spec": {"serviceAccountName": "missing"}}}});
    ns.create(&with(named_workload("broken", "Deployment", 1), refused));
    let path = format!("/apis/workloadspread.io/v1alpha1/spreadpolicies/{}", ns.name);
    eventually_eq("WorkloadsReady", json!("SpreadsNotReady"), || {
        ns.api.get(&path).unwrap()["status"]["conditions"][1]["reason"].take()
    });
    upgrade(&ns, &[with(policy, json!({"spec": {"priority": 1}}))], "2m").unwrap();
}

#[test]
fn nothing_looks_ready_that_no_controller_acts_on() {
    let sandbox = exclusive();
    let ns = Namespace::new(&sandbox);
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": ns.name}});
    let spec = json!({"namespaceSelector": selector, "template": {"subsets": [{"name": "all"}]}});
    ns.apply(&object("SpreadPolicy", spec)).unwrap();
    let reason = || {
        ns.kubectl(&["get", "spreadpolicy/web", "-o=jsonpath={.status.conditions[*].reason}"])
            .unwrap()
    };
    eventually_eq("the policy", "Enforcing NoFailures", reason);

    sandbox.product.stop_controller();
    let waited = upgrade(&ns, &[named_spread("late", "Deployment", "-")], "2s").unwrap_err();
    assert!(waited.contains("InProgress"), "{waited}");

    spread_tests::sandbox::Product::edit_container(&sandbox, "controller", |container| {
        let mut args = container["args"].as_array_mut().unwrap().iter_mut();
        *args.find(|arg| **arg == "--enable=spread-policy").unwrap() =
            json!("--disabled=spread-policy");
    });
    sandbox.product.start_controller(&sandbox);
    eventually_eq("the policy", "KindNotServed", reason);
}
