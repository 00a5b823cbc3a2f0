use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::marks,
    condition::Verdict,
    kinds,
    objects::{Kind, Labels, Node, Target},
    placement::balance::HOSTNAME,
    spread::Spread,
    testing::{node, term},
};

fn merged(mut object: Value, changes: &Value) -> Value {
    match changes.as_object() {
        Some(fields) if object.is_object() => {
            fields.iter().for_each(|(key, field)| object[key] = merged(object[key].take(), field));
            object
        }
        _ => changes.clone(),
    }
}

fn pool(name: &str) -> Value {
    json!({"name": name, "requiredNodeSelectorTerm": term("pool", name)})
}

fn manifest(name: &str, spec: Value) -> Value {
    let subsets = [merged(pool("od"), &json!({"maxReplicas": "30%"})), pool("spot")];
    let spec = merged(json!({"template": {"subsets": subsets}}), &spec);
    json!({"kind": "SpreadPolicy", "metadata": {"name": name, "uid": name}, "spec": spec})
}

fn fleet(policies: &[(&str, Value)]) -> Fleet {
    let stored =
        policies.iter().map(|(name, spec)| StoredPolicy::from(manifest(name, spec.clone())));
    Fleet::new(&Vec::from_iter(stored))
}

fn web(labels: Value, pod: Value) -> Candidate {
    let pod = merged(json!({"containers": [{"name": "main", "image": "app"}]}), &pod);
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": pod});
    let object =
        json!({"metadata": {"name": "web", "labels": labels}, "spec": {"template": template}});
    Candidate::new(&Kind::Deployment, object).unwrap()
}

fn plain() -> Candidate {
    web(json!({}), json!({}))
}

fn nodes(spot_taints: &[&str]) -> Vec<Node> {
    let sized = |node| Node { allocatable: vec![("cpu".into(), 4.0)], ..node };
    let large = vec![("cpu".into(), 8.0), ("nvidia.com/gpu".into(), 1.0)];
    vec![
        sized(node("1", json!({"pool": "od", "zone": "a", "os": "linux"}), &[])),
        Node {
            allocatable: large,
            ..node("2", json!({"pool": "gpu", "zone": "a", "gpu": "yes"}), &[])
        },
        sized(node("3", json!({"pool": "spot", "zone": "b", "os": "linux"}), spot_taints)),
    ]
}

fn stored(manifest: &Value) -> Arc<Spread> {
    Arc::new(Spread::deserialize(manifest).unwrap())
}

fn generated(fleet: &Fleet, existing: Option<Value>) -> Value {
    fleet.all().next().unwrap().manifest("ns", &plain().target, existing)
}

/// The outcome under each policy, and the changes.
fn rule(
    fleet: &Fleet,
    workload: Candidate,
    spreads: &[&Value],
    nodes: &[Node],
) -> (Vec<Outcome>, String) {
    let (spreads, nodes) =
        (&Vec::from_iter(spreads.iter().copied().map(stored)), &Vec::from_iter(nodes));
    let site = Site {
        labels: &Labels::new(),
        unseen: None,
        spreads,
        nodes,
        runtime_classes: &[],
        limit_ranges: &[],
        missing: &[Prerequisite::ServiceAccount("absent".into())],
    };
    let workloads = [workload];
    let Plan { rulings, changes } = site.plan(fleet, &workloads);
    let changes = changes.iter().map(|change| match change {
        Change::Create(policy, _) => format!("create {}", policy.name),
        Change::Update(policy, ..) => format!("update {}", policy.name),
        Change::Delete(_) => "delete".into(),
        Change::Release(_) => "release".into(),
    });
    (rulings.into_iter().map(|ruling| ruling.outcome).collect(), changes.collect())
}

#[test]
fn the_highest_priority_wins_then_the_name_and_an_audit_displaces_nothing() {
    let all = fleet(&[
        ("b", json!({"priority": 1})),
        ("a", json!({})),
        ("c", json!({"priority": 1})),
        ("z", json!({"priority": 2, "mode": "Audit"})),
        ("jobs", json!({"priority": 3, "workloads": {"kinds": ["Job"]}})),
        ("far", json!({"priority": 3, "namespaceSelector": {"matchLabels": {"a": "b"}}})),
        ("few", json!({"priority": 3, "workloads": {"selector": {"matchLabels": {"a": "b"}}}})),
    ]);
    let lost = || Outcome::Outranked("b".into());
    let outcomes = vec![Outcome::Covered, Outcome::Covered, lost(), lost()];
    assert_eq!(rule(&all, plain(), &[], &nodes(&[])), (outcomes, "create b".into()));
}

#[test]
fn a_spread_goes_with_an_opt_out_an_own_spread_or_its_policy_but_not_with_a_malformed_one() {
    let (one, nodes) = (fleet(&[("p", json!({}))]), nodes(&[]));
    let spread = generated(&one, None);
    assert_eq!(rule(&one, plain(), &[&spread], &nodes).1, "");
    let out = web(json!({marks::POLICY: "none"}), json!({}));
    assert_eq!(rule(&one, out, &[&spread], &nodes), (vec![Outcome::OptedOut], "delete".into()));
    let copy = merged(spread.clone(), &json!({"metadata": {"name": "mine"}}));
    let own = vec![Outcome::OwnSpread("mine".into())];
    assert_eq!(rule(&one, plain(), &[&spread, &copy], &nodes), (own, "deleterelease".into()));
    let orphan = merged(spread.clone(), &json!({"metadata": {"ownerReferences": null}}));
    assert_eq!(rule(&fleet(&[]), plain(), &[&orphan], &nodes).1, "");
    assert_eq!(rule(&fleet(&[]), plain(), &[&spread], &nodes).1, "delete");
    assert_eq!(
        rule(&fleet(&[("p", json!({"mode": "Audit"}))]), plain(), &[&spread], &nodes).1,
        "delete"
    );
    assert_eq!(rule(&fleet(&[("q", json!({}))]), plain(), &[&spread], &nodes).1, "update q");
    assert_eq!(rule(&fleet(&[("p", json!({"priority": "x"}))]), plain(), &[&spread], &nodes).1, "");
}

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

fn asking(limits: Value) -> Value {
    json!({"containers": [{"name": "main", "image": "app", "resources": {"limits": limits}}]})
}

/// A `Fixed` policy with these changes to its spec, as a process reads it along with this status.
fn fixed(changes: Value, status: &SpreadPolicyStatus) -> Fleet {
    let spec = merged(json!({"template": {"scheduleStrategy": {"type": "Fixed"}}}), &changes);
    Fleet::new([&StoredPolicy::from(merged(manifest("p", spec), &json!({"status": status})))])
}

/// The status of the only policy, given a workload or else a namespace that is yet to be judged.
fn status_of(fleet: &Fleet, workload: Option<&Candidate>, nodes: &[Node]) -> SpreadPolicyStatus {
    let policy = fleet.all().next().unwrap();
    let outcome = |workload: &Candidate| rule(fleet, workload.clone(), &[], nodes).0.remove(0);
    let ruling = workload.map(|workload| Ruling { policy, workload, outcome: outcome(workload) });
    let tally = Tally::new("ns", ruling.iter(), |_| None);
    summarise(policy, (&[&tally], usize::from(workload.is_none())), |_| None).0
}

#[test]
fn a_skip_for_nodes_lasts_until_the_template_or_the_workloads_rules_change() {
    let (all, first) = (nodes(&[]), fixed(json!({}), &SpreadPolicyStatus::default()));
    let (emptied, app) = (&all[1..2], |pod| web(json!({}), pod));
    let (gpu, large) =
        (app(json!({"nodeSelector": {"gpu": "yes"}})), app(asking(json!({"cpu": 5.5}))));
    for workload in [&gpu, &large] {
        let status = status_of(&first, Some(workload), &all);
        assert_eq!((status.skipped, status.skipped_for_nodes.len()), (1, 1));
        let restarted = fixed(json!({}), &status);
        assert_eq!(status_of(&restarted, Some(workload), emptied), status);
        assert_eq!(status_of(&restarted, None, &[]).skipped_for_nodes, status.skipped_for_nodes);
        assert!(status_of(&restarted, Some(&plain()), &all).skipped_for_nodes.is_empty());

        let skips =
            |changes| skip(&fixed(changes, &status), workload.clone(), &[], emptied) != "covered";
        assert!(skips(json!({"paused": true, "priority": 1})));
        assert!(!skips(json!({"template": {"subsets": [pool("od")]}})));
    }
    let remembering = fixed(json!({}), &status_of(&first, Some(&large), &all));
    let skips = |pod| skip(&remembering, app(pod), &[], emptied) != "covered";
    assert!(skips(asking(json!({"cpu": 7}))), "it grew");
    assert!(!skips(asking(json!({"cpu": 5}))), "it shrank");
    assert!(!skips(merged(asking(json!({"cpu": 5.5})), &json!({"nodeSelector": {"os": "linux"}}))));

    let audit = fixed(json!({"mode": "Audit"}), &SpreadPolicyStatus::default());
    let audited = status_of(&audit, Some(&gpu), &all);
    assert_eq!((audited.skipped, audited.skipped_for_nodes.len()), (1, 0));
}

/// Why the first policy skips the workload, as `reason: message`.
fn skip(fleet: &Fleet, workload: Candidate, spreads: &[&Value], nodes: &[Node]) -> String {
    match rule(fleet, workload, spreads, nodes).0.remove(0) {
        Outcome::Skipped(Verdict { reason, message, .. }, _) => format!("{reason}: {message}"),
        _ => "covered".into(),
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
fn a_patch_that_cannot_work_is_refused_in_a_new_policy_and_leaves_a_stored_one_in_force() {
    let subsets = json!([{"name": "a", "patch": {"spec": {"dnsPolicy": "no"}}}]);
    let stored = manifest("p", json!({"template": {"subsets": subsets}}));
    let (new, expected) =
        (kinds::check(&stored, None), "spec.template.subsets[0].patch: its pods will be refused");
    assert!(new.errors.to_string().starts_with(expected) && new.warnings.is_empty(), "{new:?}");
    let edit =
        kinds::check(&merged(stored.clone(), &json!({"spec": {"priority": 1}})), Some(&stored));
    assert!(edit.errors.is_empty() && edit.warnings.to_string().starts_with(expected), "{edit:?}");
    assert!(StoredPolicy::from(stored).policy.is_some());
}

#[test]
fn drift_is_repaired_and_a_switch_that_was_set_by_hand_stays_until_it_is_cleared_by_hand() {
    let (running, paused) = (fleet(&[("p", json!({}))]), fleet(&[("p", json!({"paused": true}))]));
    let settle = |fleet: &Fleet, spread: Value, change: &str| {
        assert_eq!(rule(fleet, plain(), &[&spread], &nodes(&[])).1, change);
        let spread = generated(fleet, Some(spread));
        assert_eq!(rule(fleet, plain(), &[&spread], &nodes(&[])).1, "");
        spread
    };
    let first = generated(&running, None);
    let mut drifted = first.clone();
    drifted["spec"]["subsets"][0]["maxReplicas"] = json!("90%");
    assert_eq!(settle(&running, drifted, "update p"), first);

    let mut by_policy = settle(&paused, first.clone(), "update p");
    assert_eq!(settle(&running, by_policy.clone(), "update p"), first);
    by_policy["spec"]["paused"] = json!(false);
    assert_eq!(settle(&paused, by_policy, "update p")["spec"]["paused"], true);

    let mut by_hand = merged(first, &json!({"spec": {"paused": true}}));
    by_hand["spec"]["subsets"][1]["closed"] = json!(true);
    assert_eq!(settle(&running, settle(&paused, by_hand.clone(), ""), ""), by_hand);
}

#[test]
fn a_file_that_is_applied_over_a_generated_spread_is_told_from_an_edit() {
    let applied = |file: Value| {
        let annotations =
            json!({"kubectl.kubernetes.io/last-applied-configuration": file.to_string()});
        is_taken_over(
            &json!({"metadata": {"labels": {marks::POLICY: "p"}, "annotations": annotations}}),
        )
    };
    assert!(applied(json!({"spec": {}})) && !applied(generated(&fleet(&[("p", json!({}))]), None)));
    let managed = |operation, spec| {
        is_taken_over(
            &json!({"metadata": {"labels": {marks::POLICY: "p"}, "managedFields": [{"operation": operation, "fieldsV1": {"f:spec": spec}}]}}),
        )
    };
    assert!(managed("Apply", json!({"f:subsets": {}})));
    assert!(
        !managed("Update", json!({"f:subsets": {}})) && !managed("Apply", json!({"f:paused": {}}))
    );
}

#[test]
fn the_status_stays_small_and_is_ready_only_once_every_spread_is() {
    let fleet = fleet(&[("p", json!({}))]);
    let policy = fleet.all().next().unwrap();
    let named = |i| Candidate {
        target: Target { kind: Kind::Deployment, name: format!("w{i}") },
        ..plain()
    };
    let workloads = Vec::from_iter((0..1000).map(named));
    let outcome = |i| {
        if i == 0 {
            Outcome::Covered
        } else {
            Outcome::Skipped(Verdict::no("Why", "é".repeat(999)), None)
        }
    };
    let rulings = workloads.iter().enumerate().map(|(i, workload)| Ruling {
        policy,
        workload,
        outcome: outcome(i),
    });
    let rulings = Vec::from_iter(rulings);
    let summary = |failure: Option<Verdict>, unjudged, status: Option<Value>| {
        let tally = Tally::new("ns", rulings.iter(), |_| failure.clone());
        let spread = status.map(|status| {
            stored(&merged(
                policy.manifest("ns", &workloads[0].target, None),
                &json!({"status": status}),
            ))
        });
        let (status, ready) = summarise(policy, (&[&tally], unjudged), |_| spread.clone());
        assert!(
            json!(status).to_string().len() < 6000
                && (status.workloads, status.skipped) == (1000, 999)
        );
        ready.reason
    };
    let counted = json!({"observedGeneration": 0});
    let unready = json!({"type": "Ready", "status": "False", "reason": "PodsRefused", "message": "",
        "observedGeneration": 0, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    assert_eq!(summary(None, 0, None), "Progressing");
    assert_eq!(summary(None, 0, Some(json!({}))), "Progressing");
    assert_eq!(summary(None, 1, Some(counted.clone())), "Progressing");
    assert_eq!(summary(None, 0, Some(counted)), "Enforcing");
    assert_eq!(summary(None, 0, Some(json!({"conditions": [unready]}))), "SpreadsNotReady");
    assert_eq!(summary(Some(Verdict::no("WriteRefused", "quota")), 0, None), "SpreadsNotWritten");
}

#[test]
fn a_rebalancer_that_fails_fails_its_policy_and_one_that_the_workload_forbids_is_listed() {
    let fleet = fleet(&[("p", json!({"rebalance": {}}))]);
    let (policy, workload) = (fleet.all().next().unwrap(), &plain());
    let generated = policy.manifest("ns", &workload.target, None);
    let spread = stored(&merged(generated.clone(), &json!({"status": {"observedGeneration": 0}})));
    let rulings = [Ruling { policy, workload, outcome: Outcome::Covered }];
    let ours = generated["metadata"].clone();
    let teams = release(generated)["metadata"].take();
    for (metadata, status, reason, expected) in [
        (&ours, "True", "Moving", ("Enforcing", 0)),
        (&ours, "False", "TargetNotFound", ("Enforcing", 0)),
        (&ours, "False", "SurgeForbidden", ("Enforcing", 1)),
        (&ours, "False", "Stalled", ("RebalancersNotReady", 1)),
        (&teams, "False", "Stalled", ("Enforcing", 0)),
    ] {
        let ready = json!({"type": "Ready", "status": status, "reason": reason, "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let mut tally = Tally::new("ns", rulings.iter(), |_| None);
        tally.add_rebalancers(
            policy,
            &[json!({"metadata": metadata, "status": {"conditions": [ready]}})],
        );
        let (status, ready) = summarise(policy, (&[&tally], 0), |_| Some(spread.clone()));
        assert_eq!((ready.reason, status.problems.len()), expected, "{reason} of {metadata}");
    }
}

#[test]
fn a_mistake_is_named_by_its_field_in_the_policy() {
    let errors = |spec| kinds::check(&manifest("p", spec), None).errors.to_string();
    assert_eq!(errors(json!({})), "");
    for (spec, expected) in [
        (json!({"workloads": {"kinds": []}}), "spec.workloads.kinds: is empty"),
        (
            json!({"workloads": {"kinds": ["DaemonSet"]}}),
            "spec.workloads.kinds[0]: unknown variant",
        ),
        (json!({"namespaceSelector": {"matchLabels": {"a b": "c"}}}), "spec.namespaceSelector"),
        (json!({"template": {"subsets": []}}), "spec.template.subsets: must list 1 to"),
        (
            json!({"template": {"balanceAcross": {"topologyKey": ""}}}),
            "spec.template.balanceAcross.topologyKey",
        ),
        (
            json!({"template": {"targetRef": {"name": "web"}}}),
            "spec.template.targetRef: is no such field",
        ),
    ] {
        assert!(errors(spec.clone()).starts_with(expected), "{}", errors(spec));
    }
}
