//! Which workloads a policy skips.

use super::*;
use crate::placement::balance::HOSTNAME;

#[test]
fn only_a_fixed_policy_skips_a_workload_for_its_nodes() {
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]});
    let sidecar =
        json!({"name": "proxy", "restartPolicy": "Always", "resources": {"requests": {"cpu": 2}}});
    let meshed = merged(asking(json!({"cpu": 3})), &json!({"initContainers": [sidecar]}));
    let (all, mut starting) = (nodes(&[]), nodes(&["node.kubernetes.io/not-ready"]));
    starting.remove(0);
    let contradiction = "SubsetCannotFit: No pod can run in subset od";
    let too_small =
        "NodesTooSmall: When the policy first selected it, no node of subset od had the";
    for (pod, nodes, under_fixed, under_others) in [
        (json!({"nodeSelector": {"os": "linux"}}), &all[..], "covered", "covered"),
        (asking(json!({"cpu": 4, "ephemeral-storage": "1Gi"})), &all, "covered", "covered"),
        (json!({"nodeSelector": {"pool": "gpu"}}), &all, contradiction, contradiction),
        (json!({"affinity": {"podAffinity": required}}), &all, "PodAffinity", "PodAffinity"),
        (json!({"nodeSelector": {"gpu": "yes"}}), &all, "NoMatchingNode", "covered"),
        (json!({"nodeSelector": {"zone": "a"}}), &all, "NoMatchingNode", "covered"),
        (json!({}), &nodes(&["spot"]), "NoMatchingNode", "covered"),
        (asking(json!({"nvidia.com/gpu": 1})), &all, too_small, "covered"),
        (meshed, &all, too_small, "covered"),
        (json!({"resources": {"requests": {"cpu": 5}}}), &all, too_small, "covered"),
        // An autoscaler may yet bring the nodes, and no other node would serve.
        (asking(json!({"cpu": 99})), &all, "covered", "covered"),
        (json!({}), &all[1..2], "covered", "covered"),
        (json!({}), &starting, "covered", "covered"),
    ] {
        let waiting = |seconds| json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": seconds}});
        for (strategy, expected) in [
            (json!({"type": "Fixed"}), under_fixed),
            (waiting(0), under_fixed),
            (waiting(30), under_others),
            (Value::Null, under_others),
        ] {
            let one = fleet(&[("p", json!({"template": {"scheduleStrategy": strategy}}))]);
            let found = skip(&one, web(json!({}), pod.clone()), &[], nodes);
            assert!(found.starts_with(expected), "{strategy} {pod}: {found}");
        }
    }
}

#[test]
fn a_patch_that_names_what_is_missing_or_changes_a_label_skips_the_workload() {
    for (patch, expected) in [
        (json!({"spec": {"serviceAccountName": "present"}}), "covered"),
        (
            json!({"spec": {"serviceAccountName": "absent"}}),
            "there is no ServiceAccount \"absent\"",
        ),
        (json!({"metadata": {"labels": {"app": "web", "pool": "a"}}}), "covered"),
        (json!({"metadata": {"labels": {"app": "spot"}}}), "changes the template's label app"),
        (json!({"metadata": {"labels": {"app": null}}}), "changes the template's label app"),
        (
            json!({"spec": {"dnsPolicy": "no"}}),
            "spec.template.subsets[0].patch: its pods will be refused",
        ),
    ] {
        let one =
            fleet(&[("p", json!({"template": {"subsets": [{"name": "a", "patch": patch}]}}))]);
        let found = skip(&one, plain(), &[], &nodes(&[]));
        assert!(found.contains(expected), "{patch}: {found}");
    }
}

#[test]
fn a_hard_constraint_that_the_subsets_would_block_or_defeat_skips_the_workload_on_any_nodes() {
    let capped = |name, cap| merged(pool(name), &json!({"maxReplicas": cap}));
    let (uneven, even) =
        (json!([capped("od", "30%"), pool("spot")]), json!([capped("od", "50%"), pool("spot")]));
    for (subsets, key, affinity, expected) in [
        (&uneven, "zone", "Honor", "covered"),
        (&uneven, "zone", "Ignore", "covered"),
        (&uneven, HOSTNAME, "Honor", "covered"),
        (&uneven, HOSTNAME, "Ignore", "even over all nodes"),
        (&uneven, "pool", "Honor", "so it will not hold"),
        (&uneven, "pool", "Ignore", "so pods will stay pending"),
        (&even, "pool", "Honor", "covered"),
        (&json!([pool("od")]), "pool", "Honor", "so it will not hold"),
        (&json!([capped("od", "90%"), {"name": "rest"}]), "pool", "Honor", "so it will not hold"),
    ] {
        let rule = json!({"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
            "nodeAffinityPolicy": affinity, "labelSelector": {"matchLabels": {"app": "web"}}});
        let one = fleet(&[("p", json!({"template": {"subsets": subsets}}))]);
        let workload = web(json!({}), json!({"topologySpreadConstraints": [rule]}));
        let found = skip(&one, workload.clone(), &[], &nodes(&[]));
        assert!(found.contains(expected), "{subsets} {key} {affinity}: {found}");
        assert_eq!(skip(&one, workload, &[], &[]), found);
    }
    let across = json!({"topologyKey": "pool", "whenUnsatisfiable": "DoNotSchedule"});
    let balanced = fleet(&[("p", json!({"template": {"balanceAcross": across}}))]);
    assert!(skip(&balanced, plain(), &[], &[]).starts_with("TopologyConflict"));
}

#[test]
fn a_spread_outlasts_its_nodes_and_a_pod_that_grows_but_not_a_template_that_contradicts_it() {
    let limited = merged(
        pool("od"),
        &json!({"maxReplicas": 1, "patch": {"spec": asking(json!({"memory": "1Gi"}))}}),
    );
    let template = json!({"template": {"subsets": [limited, pool("spot")]}});
    let requesting = |requests| json!({"containers": [{"name": "main", "image": "app", "resources": {"requests": requests}}]});
    let unready = json!({"type": "Ready", "status": "False", "reason": "X", "message": "", "observedGeneration": 0, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    for one in [fleet(&[("p", template.clone())]), fixed(template, &SpreadPolicyStatus::default())]
    {
        let spread = merged(generated(&one, None), &json!({"status": {"conditions": [unready]}}));
        for nodes in [&nodes(&["interrupted"])[..], &nodes(&[])[..2], &nodes(&[])[1..2], &[]] {
            for pod in
                [json!({}), requesting(json!({"cpu": 6})), requesting(json!({"memory": "2Gi"}))]
            {
                assert_eq!(rule(&one, web(json!({}), pod), &[&spread], nodes).1, "");
            }
        }
        let gpu = web(json!({}), json!({"nodeSelector": {"pool": "gpu"}}));
        assert_eq!(rule(&one, gpu, &[&spread], &nodes(&[])).1, "delete");
    }
}

#[test]
fn an_edit_of_a_fixed_policy_looks_at_the_nodes_only_for_subsets_that_are_newly_fixed() {
    let (status, large) =
        (SpreadPolicyStatus::default(), web(json!({}), asking(json!({"cpu": 6}))));
    let with = |subsets: Value| fixed(json!({"template": {"subsets": subsets}}), &status);
    let change = |before: &Fleet, after: &Fleet| {
        rule(after, large.clone(), &[&generated(before, None)], &nodes(&[])).1
    };
    let first = with(json!([pool("od")]));
    assert_eq!(
        change(&first, &with(json!([merged(pool("od"), &json!({"maxReplicas": 3}))]))),
        "update p"
    );
    assert_eq!(change(&first, &with(json!([pool("spot")]))), "delete");
    assert_eq!(change(&fleet(&[("p", json!({}))]), &first), "delete");
}

#[test]
fn a_platforms_namespace_is_selected_only_by_a_selector_that_asks_for_it() {
    let name = "kubernetes.io/metadata.name";
    let others = json!({"matchExpressions": [{"key": name, "operator": "NotIn", "values": ["x"]}]});
    for (labels, is_a_platforms) in [
        (json!({name: "openshift-console"}), true),
        (json!({name: "gke-managed-cim"}), true),
        (json!({name: "app-routing-system", "kubernetes.azure.com/managedby": "aks"}), true),
        (json!({name: "openshifty"}), false),
    ] {
        let selects = |selector: &Value| {
            let fleet = fleet(&[("p", json!({"namespaceSelector": selector}))]);
            fleet.reaches(&serde_json::from_value(labels.clone()).unwrap())
        };
        let expected = [!is_a_platforms, !is_a_platforms, true];
        assert_eq!([&json!({}), &others, &json!({"matchLabels": labels})].map(selects), expected);
    }
}
