//! Rules that need no cluster, as `check` and `plan` apply them. The webhook calls the same functions.

#![allow(clippy::unwrap_used)]

use std::{fs, process::Command};

use serde_json::{Value, json};

/// Whether the command succeeds on a file with these objects, and what it prints.
fn run(args: &str, objects: &[Value]) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("objects.json");
    fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())
        .unwrap();
    let mut plugin = Command::new(env!("CARGO_BIN_EXE_kubectl-spread"));
    let done = plugin.env_clear().args(args.split(' ')).arg("-f").arg(file).output().unwrap();
    (done.status.success(), String::from_utf8([done.stderr, done.stdout].concat()).unwrap())
}

#[track_caller]
fn assert_refused(objects: &[Value], reason: &str) {
    let (has_passed, printed) = run("check", objects);
    assert!(!has_passed && printed.contains(reason), "{printed}");
}

/// A Deployment, and a spread of it with this spec.
fn spreading(mut spec: Value) -> [Value; 2] {
    let (metadata, labels) = (json!({"name": "web"}), json!({"app": "web"}));
    let containers = json!([{"name": "main", "image": "app:1"}]);
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
    let deployment = json!({"selector": {"matchLabels": labels}, "template": template});
    spec["targetRef"] = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    [
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment}),
        json!({"apiVersion": "apps.kruise.io/v1alpha1", "kind": "WorkloadSpread", "metadata": metadata, "spec": spec}),
    ]
}

/// The pods of each subset at this size.
fn shape(subsets: &Value, size: u32) -> Value {
    let objects = spreading(json!({"subsets": subsets}));
    let (_, printed) = run(&format!("plan -o json --replicas {size}"), &objects);
    serde_json::from_str::<Value>(&printed).unwrap()["items"][0]["shapes"][0]["pods"].take()
}

#[test]
fn percentages_share_the_pods() {
    let share = |name, share| json!({"name": name, "maxReplicas": share});
    let subsets = json!([share("a", "20%"), share("b", "20%"), share("c", "60%")]);
    assert_eq!(shape(&subsets, 10), json!([2, 2, 6]));
}

#[test]
fn a_floor_wins_over_a_percentage() {
    let subsets = json!([{"name": "a", "minReplicas": 2, "maxReplicas": "30%"}, {"name": "b"}]);
    let shapes = [2, 5, 20].map(|size| shape(&subsets, size));
    assert_eq!(json!(shapes), json!([[2, 0], [2, 3], [6, 14]]));
}

#[test]
fn a_fallback_must_name_another_subset_and_has_no_effect_under_fixed() {
    let falling_back = |strategy: &str, name: &str| {
        let subsets = json!([{"name": "a", "maxReplicas": 1}, {"name": "b", "fallback": [name]}]);
        spreading(json!({"subsets": subsets, "scheduleStrategy": {"type": strategy}}))
    };
    assert_refused(&falling_back("Adaptive", "x"), "no subset is named \"x\"; the others are: a");
    let (has_passed, printed) = run("check", &falling_back("Fixed", "a"));
    assert!(has_passed && printed.contains("fallback: has no effect"), "{printed}");
}

#[test]
fn a_mistake_in_a_rebalancers_window_or_limits_is_refused_with_its_field() {
    let window = |schedule, duration, zone| json!({"windows": [{"schedule": schedule, "duration": duration, "timeZone": zone}]});
    for (mut spec, reason) in [
        (json!({"maxMoves": 0}), "spec.maxMoves: must be a count from 1"),
        (json!({"maxMoves": "ten"}), "spec.maxMoves: must be a count from 1"),
        (
            json!({"evacuate": {"timeoutSeconds": 0}}),
            "spec.evacuate.timeoutSeconds: must be from 1 to 3600",
        ),
        (
            window("0 0 22 * * *", "1h", "UTC"),
            "spec.windows[0].schedule: \"0 0 22 * * *\" must have five fields",
        ),
        (window("0 0 30 2 *", "1h", "UTC"), "spec.windows[0].schedule: never comes"),
        (window("@daily", "4", "UTC"), "spec.windows[0].duration: \"4\" must be from 1m"),
        (window("@daily", "4h", "Berlin"), "spec.windows[0].timeZone: \"Berlin\" is no time zone"),
    ] {
        spec["workloadSpread"] = json!("web");
        let rebalancer = json!({"apiVersion": "workloadspread.io/v1alpha1", "kind": "Rebalancer", "metadata": {"name": "web"}, "spec": spec});
        assert_refused(&[rebalancer], reason);
    }
}

#[test]
fn check_and_plan_apply_a_workloads_overrides_and_warn_of_those_that_are_ignored() {
    let subsets = json!([{"name": "a", "maxReplicas": "30%"}, {"name": "b"}]);
    let spec = json!({"overridable": ["a"], "template": {"subsets": subsets}});
    let policy = json!({"apiVersion": "workloadspread.io/v1alpha1", "kind": "SpreadPolicy", "metadata": {"name": "p"}, "spec": spec});
    let files = |value: &str| {
        let [mut deployment, _] = spreading(json!({}));
        deployment["metadata"]["annotations"] = json!({"max-replicas.workloadspread.io/a": value});
        [deployment, policy.clone()]
    };
    let plan = run("plan -o json --replicas 10", &files("80%")).1;
    let plan: Value = serde_json::from_str(&plan).unwrap();
    assert_eq!(plan["items"][0]["shapes"][0]["pods"], json!([8, 2]));
    let (has_passed, printed) = run("check", &files("most"));
    let expected = "Deployment default/web: max-replicas.workloadspread.io/a is ignored";
    assert!(has_passed && printed.contains(expected), "{printed}");
}

#[test]
fn check_warns_of_a_cron_job_that_never_gets_past_a_floor() {
    let subsets = json!([{"name": "a", "minReplicas": 1, "maxReplicas": 2}, {"name": "b"}]);
    let [deployment, mut spread] = spreading(json!({"subsets": subsets}));
    spread["spec"]["targetRef"] =
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "name": "web"});
    let spec = json!({"jobTemplate": {"spec": {"template": deployment["spec"]["template"]}}});
    let job = json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "web"}, "spec": spec});
    let (has_passed, printed) = run("check", &[job, spread]);
    assert!(has_passed && printed.contains("a fills first, so none reaches b"), "{printed}");
}
