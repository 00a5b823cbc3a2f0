//! The real binary, without a cluster.

#![allow(clippy::unwrap_used)]

use std::{
    fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_kubectl-spread");
const WEB: &str = include_str!("../../examples/on-demand-base.yaml");

/// The exit code, and all that was printed.
fn run(args: &str, input: &str) -> (i32, String) {
    let mut command = Command::new(PROGRAM);
    command.args(args.split(' ')).env_clear().env("KUBECONFIG", "/nonexistent");
    command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stderr, output.stdout].concat()).unwrap(),
    )
}

#[track_caller]
fn assert_prints(args: &str, input: &str, code: i32, expected: &str) {
    let (actual, printed) = run(args, input);
    assert!(actual == code && printed.contains(expected), "exit code {actual}:\n{printed}");
}

#[test]
fn the_guide_to_zones_shows_a_real_plan() {
    let args = "plan -f examples/three-zones.yaml --replicas 1..4,9,100";
    let (code, printed) = run(args, "");
    assert!(
        code == 0
            && include_str!("../../docs/guides/zones.md")
                .contains(&format!("$ kubectl spread {args}\n{printed}")),
        "{printed}"
    );
}

#[test]
fn plan_counts_unplaced_pods_and_defaults_to_the_targets_size() {
    let capped = WEB.replace("- name: spot", "- name: spot\n      maxReplicas: 1");
    assert_prints(
        "plan -f - --replicas 6",
        &capped,
        0,
        "spot  (unplaced)\n  6         3          1     2\n",
    );
    let plan: Value = serde_json::from_str(&run("plan -f - -o json", WEB).1).unwrap();
    assert_eq!(plan["items"][0]["shapes"], json!([{"replicas": 2, "pods": [2, 0], "unplaced": 0}]));
    assert_prints(
        "plan -f - -o yaml",
        &WEB.replace("Deployment", "StatefulSet"),
        0,
        "target: StatefulSet web",
    );
    assert_prints(
        "plan -f -",
        &WEB.replace("replicas: 2", "replicas: two"),
        1,
        "document 2: spec.replicas: must be a whole number",
    );
    assert_prints("plan -f examples --replicas 9..1", "", 2, "a rising range such as 1..12");
    assert_prints("plan nope -f examples", "", 1, "no WorkloadSpread named \"nope\"");
}

#[test]
fn plan_prints_a_patched_pod() {
    let pod: Value =
        serde_json::from_str(&run("plan web -f examples --pod 4 -o json", "").1).unwrap();
    assert_eq!(
        pod["metadata"]["annotations"]["workloadspread.io/placement"],
        "on-demand is full (3/3)"
    );
    assert_eq!(
        pod["spec"]["containers"],
        json!([{"name": "main", "image": "nginx", "env": [{"name": "PREEMPTIBLE", "value": "true"}]}])
    );
    assert_prints(
        "plan -f - --pod 1",
        WEB.split("---").next().unwrap(),
        1,
        "the files lack Deployment web",
    );
}

#[test]
fn the_examples_pass_check() {
    assert_prints("check -R -f examples --warnings-as-errors", "", 0, " 0 error(s), 0 warning(s)");
}

#[test]
fn check_names_the_file_the_document_and_the_field() {
    for (from, to, code, expected) in [
        (
            "maxReplicas: 3",
            "maxReplicas: '50'",
            1,
            "error: standard input, document 1: spec.subsets[0].maxReplicas: \"50\" is ambiguous",
        ),
        ("maxReplicas: 3", "maxReplica: 3", 1, "spec.subsets[0].maxReplica: is no field"),
        (
            "- name: main\n              env",
            "- name: mian\n              env",
            0,
            "no container \"mian\"; the target has: main",
        ),
        (
            "env:",
            "envs:",
            0,
            "warning: standard input, document 1: spec.subsets[1].patch: unknown field \"spec.containers[0].envs\"",
        ),
        ("name: web}\n  subsets", "name: wbe}\n  subsets", 0, "Deployment wbe does not exist"),
        (
            "apps/v1, kind: Deployment",
            "example.io/v1, kind: Fleet",
            0,
            "Fleet.example.io must be in the chart's customWorkloads",
        ),
        (
            "kruise.io/v1alpha1",
            "kruise.io/v1",
            1,
            "document 1: apiVersion: must be apps.kruise.io/v1alpha1",
        ),
        ("kind: WorkloadSpread", "kind: workloadspread", 1, "kind: must be written WorkloadSpread"),
        ("kind: WorkloadSpread", "kind: Other", 1, "the files hold no WorkloadSpread"),
    ] {
        assert_prints("check -f -", &WEB.replace(from, to), code, expected);
    }
    assert_prints(
        "check -f - --warnings-as-errors -o json",
        &WEB.replace("env:", "envs:"),
        1,
        "\"severity\": \"warning\"",
    );
    let twice = format!("{WEB}---\n{}", WEB.replacen("name: web", "name: second", 1));
    assert_prints(
        "check -f -",
        &twice,
        1,
        "document 3: spec.targetRef: WorkloadSpread \"web\" already has this target",
    );
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "apps.kruise.io/v1beta1", "kind": "WorkloadSpread", "metadata": {"name": "a"}}]});
    assert_prints("check -f -", &list.to_string(), 1, "document 1, item 1: spec: is required");
}

#[test]
fn a_file_is_read_as_kubectl_reads_it() {
    let cap = "maxReplicas: 3";
    for (from, to, code, expected) in [
        (cap, "maxReplicas: 3.0", 0, " 0 error(s), 0 warning(s)"),
        (cap, "toleration: []", 1, "spec.subsets[0].toleration: is no field"),
        (
            "\n---",
            "\nscheduleStrategy: {type: Adaptive}\n---",
            1,
            "1: scheduleStrategy: is no field",
        ),
        ("    - name: spot\n", "    -\n", 1, "1 error(s)"),
    ] {
        assert_prints("check -f -", &WEB.replace(from, to), code, expected);
    }
    let merged = WEB.replace(cap, "maxReplicas: 3\n      <<: {maxReplicas: 1}");
    let warning = "spec.subsets[0].maxReplicas: kubectl lets the << after this field replace it";
    assert_prints("check -f - --warnings-as-errors", &merged, 1, warning);
    assert_prints("plan -f -", &merged, 0, warning);
    assert_prints("plan -f -", &merged, 0, "  2         1          1\n");

    let many = (0..1025).map(|i| WEB.replace("name: web", &format!("name: web-{i}")) + "---\n");
    assert_prints("check -f -", &String::from_iter(many), 0, "1025 checked, 0 error(s)");
}

#[test]
fn check_refuses_a_null_unless_the_files_are_applied_on_the_server() {
    let with_null = WEB.replace("env:", "args: null\n              env:");
    assert_prints("check -f -", &with_null, 1, "drops the null at spec.containers[0].args");
    assert_prints("check -f - --server-side", &with_null, 0, " 0 error(s), 0 warning(s)");
}

#[test]
fn folders_are_entered_only_with_recursive() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("apps")).unwrap();
    fs::write(folder.path().join("apps/web.yml"), format!("\u{feff}{}", WEB.replace('\n', "\r\n")))
        .unwrap();
    fs::write(folder.path().join("kustomization.yaml"), "resources: [apps/web.yml]").unwrap();
    assert_prints(&format!("check -f {}", folder.path().display()), "", 1, "add -R");
    assert_prints(&format!("check -R -f {}", folder.path().display()), "", 0, "1 checked");
}

#[test]
fn without_a_cluster_status_says_how_to_name_one() {
    assert_prints("status", "", 1, "set KUBECONFIG or --kubeconfig");
}

#[test]
fn commands_and_flags_are_completed() {
    assert_prints("completion bash", "", 0, "--all-namespaces");
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("kubectl_complete-spread");
    std::os::unix::fs::symlink(PROGRAM, &link).unwrap();
    let complete = |words: &[&str]| {
        String::from_utf8(Command::new(&link).args(words).output().unwrap().stdout).unwrap()
    };
    assert_eq!(complete(&["c"]), "check\nclose\nclean\ncompletion\n:4\n");
    assert_eq!(complete(&["plan", "--rep"]), "--replicas\n:4\n");
    assert_eq!(complete(&["plan", "-o", ""]), "json\nyaml\n:4\n");
    assert_eq!(complete(&["plan", "-f", ""]), ":0\n");
}

#[test]
fn plan_and_check_take_a_policy_with_or_without_its_workloads() {
    let policy = "-f examples/fleet/stateless.yaml";
    let shapes = "  3         2          1\n  90        27         63\n";
    assert_prints(&format!("plan {policy} --replicas 3,90"), "", 0, shapes);

    let deployment = |namespace: &str, name: &str, pool: Value| {
        let pod = json!({"nodeSelector": {"pool": pool}, "containers": [{"name": "main", "image": "app"}]});
        let spec = json!({"replicas": 12, "selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": {"app": name}}, "spec": pod}});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
    };
    let other = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other"}});
    let items = [
        deployment("shop", "web", Value::Null),
        deployment("shop", "train", json!("gpu")),
        deployment("other", "far", json!("gpu")),
        other,
    ];
    let input = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    assert_prints(
        &format!("plan web {policy} -f -"),
        &input,
        0,
        "Deployment web\n  replicas  on-demand  spot\n  12        4 ",
    );
    assert_prints(
        &format!("plan web {policy} -f - --pod 1"),
        &input,
        0,
        "whenUnsatisfiable: ScheduleAnyway",
    );
    let check = format!("check {policy} -f - --warnings-as-errors");
    assert_prints(
        &check,
        &input,
        1,
        "skips Deployment shop/train: No pod can run in subset on-demand",
    );
    assert_prints(&check, &input, 1, "0 error(s), 1 warning(s)");
}

#[test]
fn a_switch_needs_to_be_told_what_to_set() {
    assert_prints("pause", "", 2, "<OBJECTS>");
    assert_prints("close spot", "", 2, "<OBJECTS>");
    assert_prints("pause web -A", "", 2, "cannot be used with");
    assert_prints("resume svc/web", "", 2, "write a kind such as deploy");
}
