use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    api::marks,
    merge,
    testing::{node, spec, term},
};

/// Six replicas of a template with this spec.
fn workload(pod: Value) -> Value {
    let mut template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "main", "image": "app"}]}});
    merge::apply(&mut template, &json!({"spec": pod})).unwrap();
    json!({"metadata": {}, "spec": {"replicas": 6, "template": template}})
}

/// The warnings of these subsets, for such a workload.
fn advice(subsets: Value, pod: Value, context: Context<'_>) -> String {
    let workload = workload(pod);
    let context = Context { workload: Some(&workload), ..context };
    warnings(&from_value(spec(subsets)).unwrap(), context).to_string()
}

/// Why a new subset is refused. Once it is stored, each of those reasons must be a warning instead.
fn refusal(subset: Value, context: Context<'_>) -> String {
    let spec: WorkloadSpreadSpec = from_value(spec(json!([subset]))).unwrap();
    let (refused, stored) = (check(&spec, context), Context { stored: &spec.subsets, ..context });
    assert_eq!(check(&spec, stored).to_string(), "");
    let [as_new, as_stored] = [context, stored].map(|context| warnings(&spec, context).0);
    assert!(refused.0.iter().all(|one| as_stored.contains(one) && !as_new.contains(one)));
    refused.to_string()
}

fn main(mut container: Value) -> Value {
    container["name"] = json!("main");
    json!({"containers": [container]})
}

fn patching(pod: Value, patch: Value, limit_ranges: &[Value]) -> String {
    let subset = json!({"name": "a", "patch": {"spec": patch}});
    refusal(subset, Context { workload: Some(&workload(pod)), limit_ranges, ..Context::default() })
}

#[track_caller]
fn assert_says(actual: String, expected: &str) {
    assert!(actual.contains(expected) && actual.is_empty() == expected.is_empty(), "{actual:?}");
}

#[test]
fn a_floor_without_a_cap_is_warned_of_unless_the_later_subsets_are_its_fallbacks() {
    let about = |fallback: Value| {
        let subsets = json!([{"name": "a", "minReplicas": 2, "fallback": fallback}, {"name": "b"}]);
        let mut spec = spec(subsets);
        spec["scheduleStrategy"] = json!({"type": "Adaptive"});
        warnings(&from_value(spec).unwrap(), Context::default()).to_string()
    };
    assert_says(
        about(Value::Null),
        "b will stay empty; for a base of 2 pod(s), write maxReplicas: 2",
    );
    assert_says(about(json!(["b"])), "");
}

#[test]
fn a_merge_that_leaves_two_of_one_choice_is_refused_and_its_fix_works() {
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
fn a_reference_before_its_variable_is_refused_with_the_form_that_works() {
    let pod = main(json!({"env": [{"name": "HOST", "value": "db"}]}));
    let patched = |env: Value| patching(pod.clone(), main(json!({"env": env})), &[]);
    let url = json!({"name": "URL", "value": "http://$(HOST)/$(OTHER)"});
    assert_says(patched(json!([url])), "list {name: HOST} and then URL");
    assert_says(patched(json!([{"name": "HOST"}, url])), "");
    assert_says(patched(json!([{"name": "URL", "value": "$$(HOST)"}])), "");
}

#[test]
fn a_lost_null_is_refused_unless_that_patch_was_applied_before() {
    let written = json!({"metadata": {"creationTimestamp": null}, "spec": {"nodeSelector": null}});
    for (field, is_policy) in [("spec.subsets[0]", false), ("spec.template.subsets[0]", true)] {
        let manifest = |patch: &Value| {
            let spec = spec(json!([{"name": "a", "patch": patch}]));
            json!({"spec": if is_policy { json!({"template": spec}) } else { spec }})
        };
        let applied = |written: &Value, arrived: &Value| {
            let mut object = manifest(arrived);
            object["metadata"]["annotations"][LAST_APPLIED] = json!(manifest(written).to_string());
            object
        };
        assert_says(
            fragile_nulls(&manifest(&written), None).errors.to_string(),
            &format!(
                "{field}.patch: a client-side kubectl apply drops the null at spec.nodeSelector, so nothing is removed; write nodeSelector: {{$patch: delete}}"
            ),
        );
        let empty = json!({"spec": {}});
        let (dropped, clean) = (applied(&written, &empty), applied(&empty, &empty));
        let counts = |object: &Value, previous: Option<&Value>| {
            let Findings { errors, warnings } = dropped_nulls(object, previous);
            (errors.0.len(), warnings.0.len())
        };
        assert_eq!(counts(&applied(&written, &written), None), (0, 0), "it has arrived");
        assert_eq!(counts(&dropped, None), (1, 0));
        assert_eq!(counts(&dropped, Some(&clean)), (1, 0), "although the spec is the same");
        assert_eq!(counts(&dropped, Some(&dropped)), (0, 1));
    }
}

#[test]
fn a_patch_that_undoes_its_subset_or_an_owners_labels_is_refused() {
    let (spot, other) = (json!({"key": "spot"}), json!({"key": "other"}));
    let terms = |terms: Value| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
    let gpu = main(json!({"resources": {"requests": {"nvidia.com/gpu": 1}}}));
    for (patch, expected) in [
        (json!({"spec": {"tolerations": [other]}}), "replaces the subset's own tolerations"),
        (json!({"spec": {"tolerations": [other, spot]}}), ""),
        (
            json!({"spec": terms(json!([term("pool", "spot"), term("zone", "a")]))}),
            "own required term",
        ),
        (json!({"spec": {"affinity": {"$patch": "delete"}}}), "own required term"),
        (json!({"spec": terms(json!([term("pool", "spot")]))}), ""),
        (
            json!({"metadata": {"annotations": {marks::DELETION_COST: "1"}}}),
            "the spread overwrites",
        ),
        (
            json!({"metadata": {"labels": {"$patch": "replace", "app": "web"}}}),
            "drops the label pod-template-hash",
        ),
        (
            json!({"metadata": {"labels": {"controller-revision-hash": "x"}}}),
            "label controller-revision-hash",
        ),
        (json!({"spec": main(json!({"imagePullPolicy": "always"}))}), "none of Always"),
        // The template, which is not known, may have the limit.
        (json!({"spec": gpu}), ""),
    ] {
        let subset = json!({"name": "a", "requiredNodeSelectorTerm": term("pool", "spot"), "tolerations": [spot], "patch": patch});
        assert_says(refusal(subset, Context::default()), expected);
    }
    assert_says(patching(json!({}), gpu, &[]), "must have a limit of nvidia.com/gpu");
}

#[test]
fn a_stored_fault_is_refused_once_its_patch_changes_or_is_copied() {
    let subset = |name: &str, layout: &str| json!({"name": name, "patch": {"spec": {"dnsPolicy": "no", "hostname": layout}}});
    let stored: Vec<Subset> = from_value(json!([subset("a", "old")])).unwrap();
    let refused = |subsets: Value| {
        let context = Context { stored: &stored, ..Context::default() };
        check(&from_value(spec(subsets)).unwrap(), context).to_string()
    };
    assert_says(refused(json!([{"name": "first", "maxReplicas": 1}, subset("a", "old")])), "");
    assert_says(refused(json!([subset("a", "new")])), "subsets[0].patch: its pods will be refused");
    assert_says(refused(json!([subset("a", "old"), subset("b", "old")])), "subsets[1].patch");
}

#[test]
fn a_selector_that_rules_out_the_label_of_a_checked_pod_is_named() {
    let reason = |key: &str| {
        let mut workload = workload(json!({}));
        workload["spec"]["selector"] =
            json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
        check_selector(&workload).map(|why| why.contains(key))
    };
    assert_eq!([marks::CHECKED, marks::SUBSET].map(reason), [Some(true), None]);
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
