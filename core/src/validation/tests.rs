use serde_json::json;

use super::*;
use crate::{
    objects::Kind,
    testing::{spec, subsets},
};

fn problems(spec: Value, context: Context<'_>) -> String {
    let raw = serde_json::value::to_raw_value(&spec).unwrap();
    WorkloadSpreadSpec::parse(Some(&raw))
        .map_or_else(|wrong| wrong, |spec| check(&spec, context))
        .to_string()
}

#[track_caller]
fn assert_refused(spec: Value, expected: &str) {
    let labels = json!({"app": "web"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "app"}]}});
    let workload = json!({"spec": {"selector": {"matchLabels": labels}, "template": template, "volumeClaimTemplates": [{"metadata": {"name": "data"}}]}});
    let problems = problems(spec, Context { workload: Some(&workload), ..Context::default() });
    assert!(
        problems.contains(expected) && problems.is_empty() == expected.is_empty(),
        "{problems:?} lacks {expected:?}"
    );
}

#[track_caller]
fn assert_accepted(spec: Value) {
    assert_refused(spec, "");
}

fn with(field: &str, value: Value) -> Value {
    spec(json!([{"name": "a", field: value}]))
}

#[test]
fn limits_must_define_a_sequence() {
    for fine in ["3 2 -", "1 2", "-", "0 -", "30% -", "50% 50%", "2..30% -", "30% - 70%", "2..2"] {
        assert_accepted(spec(subsets(fine)));
    }
    for (limits, expected) in [
        ("-1", "spec.subsets[0].maxReplicas: must not be negative"),
        ("3 50% -", "mixes counts and percentages"),
        ("60% 60%", "total 120%"),
        ("30% 30%", "total 60%; make that 100%"),
        ("1.5% -", "whole percentage"),
        ("101%", "whole percentage"),
        ("3..2", "minReplicas: must not exceed maxReplicas"),
        ("-1..2", "minReplicas: must not be negative"),
    ] {
        assert_refused(spec(subsets(limits)), expected);
    }
    assert_refused(with("maxReplicas", json!("50")), r#"did you mean 50 or "50%"?"#);
}

#[test]
fn subsets_need_distinct_names() {
    assert_refused(spec(json!([])), "spec.subsets: must list 1 to 500 subsets");
    assert_refused(spec(json!([{"name": ""}])), "must not be empty");
    assert_refused(
        spec(json!([{"name": "a"}, {"name": "a"}])),
        "subsets[1].name: \"a\" is used twice",
    );
    assert_refused(spec(json!([{"name": 7}])), "spec.subsets[0].name: invalid type: integer `7`");
}

#[test]
fn the_target_is_served_unique_and_fixed() {
    let mut cron = spec(subsets("-"));
    cron["targetRef"]["kind"] = json!("CronJob");
    assert_refused(cron, "is not served; use a custom resource or one of: Deployment in apps");

    let other = Target { kind: Kind::Deployment, name: "api".into() };
    let context =
        Context { previous_target: Some(&other), rival: Some("first"), ..Context::default() };
    let problems = problems(spec(subsets("-")), context);
    assert!(
        problems.contains("cannot change from Deployment api")
            && problems.contains("\"first\" already has"),
        "{problems}"
    );
}

#[test]
fn scheduling_rules_are_those_of_a_pod() {
    let term = |operator, values: Value| json!({"matchExpressions": [{"key": "zone", "operator": operator, "values": values}]});
    assert_accepted(with("requiredNodeSelector", term("Gt", json!(["4"]))));
    assert_accepted(with("tolerations", json!([{"operator": "Exists"}, {"key": "spot"}])));
    for (field, value, expected) in [
        ("requiredNodeSelectorTerm", term("in", json!(["a"])), "operator \"in\" is none of"),
        ("requiredNodeSelectorTerm", term("In", json!([])), "needs values"),
        ("requiredNodeSelectorTerm", term("In", json!(["a b"])), "not a label value"),
        ("requiredNodeSelector", term("Exists", json!(["a"])), "takes no values"),
        (
            "requiredNodeSelector",
            json!({"matchFields": [{"key": "x", "operator": "In"}]}),
            "metadata.name",
        ),
        ("preferredNodeSelector", json!([{"weight": 0, "preference": {}}]), "from 1 to 100"),
        ("tolerations", json!([{"value": "v"}]), "an empty key needs"),
        ("tolerations", json!([{"key": "k", "effect": "Never"}]), "effect \"Never\""),
        (
            "tolerations",
            json!([{"key": "k", "tolerationSeconds": 1}]),
            "needs the effect NoExecute",
        ),
    ] {
        assert_refused(with(field, value), expected);
    }
    let both = json!([{"name": "a", "requiredNodeSelector": {}, "requiredNodeSelectorTerm": {}}]);
    assert_refused(spec(both), "two spellings of one field");
}

#[test]
fn a_patch_must_leave_a_pod_that_can_be_created() {
    let container = |container: Value| with("patch", json!({"spec": {"containers": [container]}}));
    let mount =
        |volume| json!({"name": "main", "volumeMounts": [{"name": volume, "mountPath": "/d"}]});
    assert_accepted(container(json!({"name": "main", "resources": {"limits": {"cpu": 1}}})));
    assert_accepted(container(json!({"name": "sidecar", "image": "proxy"})));
    assert_accepted(container(mount("data")));
    assert_refused(container(mount("logs")), "mounts \"logs\", which is no volume");
    assert_accepted(container(json!({"name": "injected"})));
    assert_refused(container(json!({"name": "injected", "tty": "yes"})), "tty: invalid type");
    assert_refused(
        container(json!({"image": "x"})),
        "spec.containers: an item lacks its merge key \"name\"",
    );
    assert_refused(container(json!({"name": "main", "$patch": "delete"})), "without containers");
    assert_refused(
        with("patch", json!({"metadata": {"labels": {"spot": true}}})),
        "metadata.labels.spot: invalid type",
    );
    assert_refused(with("patch", json!("text")), "must be an object");
    assert_refused(
        container(json!({"name": "main", "image": "x".repeat(70_000)})),
        "larger than 64 KiB",
    );
    assert_refused(
        with("patch", (0..33).fold(json!(1), |inner, _| json!({"a": inner}))),
        "deeper than 32 levels",
    );
}

#[test]
fn adaptive_settings_are_bounded() {
    let strategy = |type_: &str, adaptive: Value| {
        let mut spec = spec(subsets("1 2"));
        spec["scheduleStrategy"] = json!({"type": type_, "adaptive": adaptive});
        spec
    };
    assert_accepted(strategy("Adaptive", json!({"rescheduleCriticalSeconds": 3600})));
    assert_accepted(strategy("", Value::Null));
    assert_refused(
        strategy("Adaptive", json!({"rescheduleCriticalSeconds": 3601})),
        "from 0 to 3600",
    );
    assert_refused(strategy("Adaptive", json!({"unschedulableSeconds": 0})), "above 0");
    assert_refused(strategy("Fixed", json!({})), "must be Adaptive");
}

fn advice(spec: Value) -> String {
    warnings(&serde_json::from_value(spec).unwrap(), Context::default()).to_string()
}

#[test]
fn only_a_subset_that_can_get_no_pod_is_unreachable() {
    for fine in ["3 -", "- 2..-", "30% -", "-"] {
        assert_eq!(advice(spec(subsets(fine))), "");
    }
    assert!(
        advice(spec(subsets("1 - 2 -")))
            .starts_with("spec.subsets[1]: has no maxReplicas, so no pod will reach c, d")
    );
    let mut fallback = spec(subsets("- -"));
    fallback["scheduleStrategy"] =
        json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 9}});
    assert_eq!(advice(fallback), "");
}

#[test]
fn directives_and_nulls_are_no_unknown_fields() {
    let container =
        json!({"name": "main", "resources": {"limit": {"cpu": 1}, "requests": {"cpu": 1}}});
    let patch = json!({
        "kind": "Pod",
        "metadata": {"labels": {"gone": null}},
        "spec": {"$setElementOrder/containers": [], "containers": [{"name": "old", "$patch": "delete"}, container]},
    });
    assert_eq!(
        advice(with("patch", patch)),
        "spec.subsets[0].patch: unknown field \"spec.containers[1].resources.limit\"; check its spelling, unless it is newer than Kubernetes 1.34"
    );
}

#[test]
fn a_patch_keeps_the_pod_with_its_owner() {
    let labels = |labels: Value| with("patch", json!({"metadata": {"labels": labels}}));
    assert_accepted(labels(json!({"app": "web", "limits": "none"})));
    assert_refused(labels(json!({"app": "other"})), "out of the target's selector app=web");
    assert_refused(labels(json!({"app": null})), "out of the target's selector");
    assert_refused(labels(json!({"pod-template-hash": null})), "sets the label pod-template-hash");
}

#[test]
fn a_quantity_is_one_that_the_api_server_reads() {
    let memory = |text: &str| {
        with(
            "patch",
            json!({"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": text}}}]}}),
        )
    };
    ["1", "0.5", ".5Gi", "500m", "1e3", "2E", "+1k"]
        .into_iter()
        .for_each(|fine| assert_accepted(memory(fine)));
    for wrong in ["1GB", "lots", "1 Gi", "1K", "", "1.2.3", "Gi"] {
        assert_refused(
            memory(wrong),
            &format!("spec.containers[0].resources.limits.memory: {wrong:?} is no quantity"),
        );
    }
}

#[test]
fn a_fallback_names_other_subsets() {
    let naming = |named: Value| {
        spec(
            json!([{"name": "a", "maxReplicas": 1, "fallback": named}, {"name": "b", "fallback": ["a"]}]),
        )
    };
    assert_accepted(naming(json!(["b"])));
    assert_refused(
        naming(json!(["c"])),
        "spec.subsets[0].fallback: no subset is named \"c\"; the others are: b",
    );
    assert_refused(naming(json!(["a"])), "\"a\" is this subset");
    assert_refused(naming(json!(["b", "b"])), "names \"b\" twice");
    assert_eq!(advice(naming(json!(["b"]))), "");
}
