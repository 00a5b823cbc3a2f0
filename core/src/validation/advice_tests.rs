use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    merge,
    testing::{node, spec, term},
};

/// The warnings of these subsets, for six replicas of a template with this spec.
fn advice(subsets: Value, pod: Value, context: Context<'_>) -> String {
    let mut template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "main", "image": "app"}]}});
    merge::apply(&mut template, &json!({"spec": pod})).unwrap();
    let workload = json!({"metadata": {}, "spec": {"replicas": 6, "template": template}});
    let context = Context { workload: Some(&workload), ..context };
    warnings(&from_value(spec(subsets)).unwrap(), context).to_string()
}

fn main(mut container: Value) -> Value {
    container["name"] = json!("main");
    json!({"containers": [container]})
}

fn patching(pod: Value, patch: Value, limit_ranges: &[Value]) -> String {
    let subsets = json!([{"name": "a", "patch": {"spec": patch}}]);
    advice(subsets, pod, Context { limit_ranges, ..Context::default() })
}

#[track_caller]
fn assert_says(actual: String, expected: &str) {
    assert!(actual.contains(expected) && actual.is_empty() == expected.is_empty(), "{actual:?}");
}

#[test]
fn a_merge_that_leaves_two_of_one_choice_is_foreseen_and_its_fix_works() {
    let variable = |variable: Value| main(json!({"env": [variable]}));
    let by_name =
        variable(json!({"name": "T", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}));
    let probe = |probe: Value| main(json!({"readinessProbe": probe}));
    for (pod, patch, expected) in [
        (
            by_name.clone(),
            variable(json!({"name": "T", "value": "b"})),
            "both value and valueFrom; beside the patch's, write $retainKeys: [name, value]",
        ),
        (
            by_name.clone(),
            variable(json!({"name": "T", "value": "b", "$retainKeys": ["name", "value"]})),
            "",
        ),
        (
            by_name,
            variable(
                json!({"name": "T", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}),
            ),
            "both fieldRef and secretKeyRef",
        ),
        (
            probe(json!({"httpGet": {"port": 80}})),
            probe(json!({"tcpSocket": {"port": 80}})),
            "readinessProbe that has both httpGet and tcpSocket",
        ),
        (
            json!({"volumes": [{"name": "v", "emptyDir": {}}]}),
            json!({"volumes": [{"name": "v", "hostPath": {"path": "/d"}}]}),
            "volume \"v\" has both emptyDir and hostPath",
        ),
        (
            main(json!({"ports": [{"name": "http", "containerPort": 80}]})),
            main(json!({"ports": [{"name": "http", "containerPort": 81}]})),
            "two ports named \"http\"",
        ),
        (json!({}), main(json!({"imagePullPolicy": "always"})), "none of Always"),
        (json!({}), json!({"nodeSelector": {"pool": "on demand"}}), "pool=on demand is malformed"),
        (json!({}), json!({"tolerations": [{"value": "v"}]}), "an empty key needs"),
    ] {
        assert_says(patching(pod, patch, &[]), expected);
    }
}

#[test]
fn amounts_are_judged_as_the_api_server_will_have_defaulted_them() {
    let cpu = |kind: &str, amount: &str| main(json!({"resources": {kind: {"cpu": amount}}}));
    let limits = json!([{"type": "Container", "default": {"cpu": "300m"}, "min": {"cpu": "100m"}, "max": {"cpu": "2"}}]);
    let ranges = [json!({"metadata": {"name": "small"}, "spec": {"limits": limits}})];
    for (pod, patch, expected) in [
        (
            cpu("requests", "200m"),
            cpu("limits", "150m"),
            "requests 200m of cpu, above its limit of 150m",
        ),
        (cpu("limits", "1"), cpu("limits", "500m"), ""),
        (
            json!({}),
            cpu("requests", "500m"),
            "above the limit of 300m that LimitRange small gives it",
        ),
        (cpu("limits", "1"), cpu("requests", "500m"), ""),
        (json!({}), cpu("limits", "3"), "more cpu than the 2 that LimitRange small allows"),
        (json!({}), cpu("requests", "50m"), "less cpu than the 100m"),
        (cpu("limits", "3"), json!({"hostname": "h"}), ""),
    ] {
        assert_says(patching(pod, patch, &ranges), expected);
    }
}

#[test]
fn a_reference_before_its_variable_is_warned_of_with_the_form_that_works() {
    let pod = main(json!({"env": [{"name": "HOST", "value": "db"}]}));
    let patched = |env: Value| patching(pod.clone(), main(json!({"env": env})), &[]);
    let url = json!({"name": "URL", "value": "http://$(HOST)/$(OTHER)"});
    assert_says(patched(json!([url])), "list {name: HOST} and then URL");
    assert_says(patched(json!([{"name": "HOST"}, url])), "");
    assert_says(patched(json!([{"name": "URL", "value": "$$(HOST)"}])), "");
}

#[test]
fn a_null_is_warned_of_unless_it_has_arrived() {
    let manifest = |patch: Value| json!({"spec": spec(json!([{"name": "a", "patch": patch}]))});
    let written =
        manifest(json!({"metadata": {"creationTimestamp": null}, "spec": {"nodeSelector": null}}));
    assert_says(
        fragile_nulls(&written).to_string(),
        "spec.nodeSelector, so nothing is removed; write nodeSelector: {$patch: delete}",
    );
    let applied = |mut stored: Value| {
        stored["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
            json!(written.to_string());
        dropped_nulls(&stored).0.len()
    };
    assert_eq!([manifest(json!({"spec": {}})), written.clone()].map(applied), [1, 0]);
}

#[test]
fn a_zone_rule_that_subsets_narrow_or_defy_is_warned_of() {
    let rule = |more: Value| {
        let mut rule = json!({"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {}});
        merge::apply(&mut rule, &more).unwrap();
        json!({"topologySpreadConstraints": [rule]})
    };
    let pools = json!([
        {"name": "base", "maxReplicas": 5, "requiredNodeSelectorTerm": term("pool", "base")},
        {"name": "spot", "requiredNodeSelectorTerm": term("pool", "spot")},
    ]);
    let nodes = [("base", "a"), ("spot", "a"), ("spot", "b"), ("base", "b")]
        .map(|(pool, zone)| node("n", json!({"pool": pool, "zone": zone}), &[]));
    let warned = |rule, nodes| advice(pools.clone(), rule, Context { nodes, ..Context::default() });
    let (uneven, even) = (Some(&nodes[..3]), Some(&nodes[..]));
    assert_says(warned(rule(json!({})), uneven), "the term of base narrows it");
    assert_says(warned(rule(json!({})), None), "give it nodeAffinityPolicy: Ignore");
    assert_says(warned(rule(json!({})), even), "");

    let ignoring = json!({"nodeAffinityPolicy": "Ignore"});
    assert_says(
        warned(rule(ignoring.clone()), uneven),
        "needs 5 pods in one zone while b can have 1",
    );
    assert_says(warned(rule(ignoring), even), "");
    let soft = json!({"nodeAffinityPolicy": "Ignore", "whenUnsatisfiable": "ScheduleAnyway"});
    assert_says(warned(rule(soft), uneven), "");
}
