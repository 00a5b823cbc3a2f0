use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::marks,
    condition::Verdict,
    kinds,
    objects::{Kind, Labels, Node, Target},
    spread::Spread,
    testing::{node, term},
    validation::HOSTNAME,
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
    vec![
        sized(node("1", json!({"pool": "od", "zone": "a", "os": "linux"}), &[])),
        sized(node("2", json!({"pool": "gpu", "zone": "a", "gpu": "yes"}), &[])),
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
    assert_eq!(rule(&one, plain(), &[&spread, &copy], &nodes), (own, "delete".into()));
    assert_eq!(rule(&fleet(&[]), plain(), &[&spread], &nodes).1, "delete");
    assert_eq!(
        rule(&fleet(&[("p", json!({"mode": "Audit"}))]), plain(), &[&spread], &nodes).1,
        "delete"
    );
    assert_eq!(rule(&fleet(&[("q", json!({}))]), plain(), &[&spread], &nodes).1, "update q");
    assert_eq!(rule(&fleet(&[("p", json!({"priority": "x"}))]), plain(), &[&spread], &nodes).1, "");
}

#[test]
fn a_workload_that_a_subset_might_strand_is_skipped_with_the_reason() {
    let skip =
        |fleet: &Fleet, pod: Value, nodes: &[Node]| skip(fleet, web(json!({}), pod), &[], nodes);
    let asking = |limits| json!({"containers": [{"name": "main", "image": "app", "resources": {"limits": limits}}]});
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]});
    let hard = json!({"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
        "nodeAffinityPolicy": "Ignore", "labelSelector": {"matchLabels": {"app": "web"}}});
    let (one, all) = (fleet(&[("p", json!({}))]), nodes(&[]));
    for (pod, expected) in [
        (json!({"nodeSelector": {"os": "linux"}}), "covered"),
        (asking(json!({"cpu": 4, "ephemeral-storage": "1Gi"})), "covered"),
        (json!({"nodeSelector": {"pool": "gpu"}}), "SubsetCannotFit: No pod can run in subset od"),
        (json!({"nodeSelector": {"gpu": "yes"}}), "NoMatchingNode: No node matches subset od"),
        (json!({"nodeSelector": {"zone": "a"}}), "NoMatchingNode: No node matches subset spot"),
        (
            asking(json!({"nvidia.com/gpu": 1})),
            "NodesTooSmall: No node of subset od has the nvidia.com/gpu",
        ),
        (asking(json!({"cpu": "4100m"})), "NodesTooSmall: No node of subset od has the cpu"),
        (json!({"affinity": {"podAffinity": required}}), "PodAffinity"),
        (json!({"topologySpreadConstraints": [hard]}), "TopologyConflict"),
    ] {
        let found = skip(&one, pod.clone(), &all);
        assert!(found.starts_with(expected), "{pod}: {found}");
    }
    assert_eq!(skip(&one, json!({}), &all[..2]), "covered", "a pool may be scaled to zero");
    assert!(skip(&one, json!({}), &all[1..2]).contains("No subset that takes pods has a node"));
    assert!(
        skip(&one, json!({}), &nodes(&["spot"])).contains("add it to the subset's tolerations")
    );

    let patch =
        json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": 2}}}]}});
    let patching =
        fleet(&[("p", json!({"template": {"subsets": [{"name": "a", "patch": patch}]}}))]);
    let found = skip(&patching, asking(json!({"cpu": 1})), &all);
    assert!(
        found.starts_with("InvalidPatch: spec.template.subsets[0].patch: its pods will be refused"),
        "{found}"
    );
}

/// Why the first policy skips the workload, as `reason: message`.
fn skip(fleet: &Fleet, workload: Candidate, spreads: &[&Value], nodes: &[Node]) -> String {
    match rule(fleet, workload, spreads, nodes).0.remove(0) {
        Outcome::Skipped(Verdict { reason, message, .. }) => format!("{reason}: {message}"),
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
    ] {
        let one =
            fleet(&[("p", json!({"template": {"subsets": [{"name": "a", "patch": patch}]}}))]);
        let found = skip(&one, plain(), &[], &nodes(&[]));
        assert!(found.contains(expected), "{patch}: {found}");
    }
}

#[test]
fn a_hard_constraint_that_the_shape_would_block_or_defeat_skips_the_workload() {
    let (one, mut all) = (fleet(&[("p", json!({}))]), nodes(&[]));
    all.extend([
        node("4", json!({"pool": "od", "zone": "b"}), &[]),
        node("5", json!({"pool": "spot", "zone": "a"}), &[]),
    ]);
    for (key, affinity, expected) in [
        ("zone", "Honor", "covered"),
        ("zone", "Ignore", "covered"),
        (HOSTNAME, "Honor", "covered"),
        (HOSTNAME, "Ignore", "even over all nodes"),
        ("pool", "Honor", "so it will not hold"),
        ("pool", "Ignore", "so pods will stay pending"),
    ] {
        let rule = json!({"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
            "nodeAffinityPolicy": affinity, "labelSelector": {"matchLabels": {"app": "web"}}});
        let found = skip(
            &one,
            web(json!({}), json!({"topologySpreadConstraints": [rule]})),
            &[],
            &named(&all),
        );
        assert!(found.contains(expected), "{key} {affinity}: {found}");
    }
    for (key, nodes, expected) in [
        ("zone", &all[..], "covered"),
        ("zoen", &all, "NoMatchingNode"),
        ("zone", &all[..3], "TopologyConflict"),
    ] {
        let across = json!({"topologyKey": key, "whenUnsatisfiable": "DoNotSchedule"});
        let found = skip(
            &fleet(&[("p", json!({"template": {"balanceAcross": across}}))]),
            plain(),
            &[],
            nodes,
        );
        assert!(found.starts_with(expected), "{key}: {found}");
    }
}

/// With the label that a kubelet sets.
fn named(nodes: &[Node]) -> Vec<Node> {
    let mut nodes = nodes.to_vec();
    for node in &mut nodes {
        node.labels.insert(HOSTNAME.into(), node.id.name.clone());
    }
    nodes
}

#[test]
fn a_workload_with_one_pod_to_a_node_is_skipped_if_it_needs_nodes_that_no_subset_has() {
    let term = json!({"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": "web"}}});
    let apart = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    let port = json!({"containers": [{"name": "main", "image": "app", "ports": [{"containerPort": 80, "hostPort": 80}]}]});
    let (one, all) = (fleet(&[("p", json!({}))]), named(&nodes(&[])));
    let well = generated(&one, None);
    let ready = json!({"type": "Ready", "status": "False", "reason": "X", "message": "", "observedGeneration": 0, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let unready = merged(well.clone(), &json!({"status": {"conditions": [ready]}}));
    for pod in [apart, port] {
        let judge = |size: u64, surge: u64, spreads: &[&Value], nodes: &[Node]| {
            let mut web = web(json!({}), pod.clone());
            web.manifest["spec"]["replicas"] = json!(size);
            web.manifest["spec"]["strategy"] = json!({"rollingUpdate": {"maxSurge": surge}});
            skip(&one, web, spreads, nodes).starts_with("TooFewNodes")
        };
        assert!(!judge(2, 0, &[], &all) && judge(2, 1, &[], &all) && judge(3, 0, &[], &all));
        assert!(
            !judge(3, 1, &[], &[all[0].clone(), all[2].clone()]),
            "it has no other node to lose"
        );
        assert!(!judge(3, 0, &[&well], &all) && judge(3, 0, &[&unready], &all));
    }
}

#[test]
fn a_spread_outlasts_the_loss_of_a_pool_but_not_a_template_that_contradicts_it() {
    let one = fleet(&[("p", json!({}))]);
    let spread = generated(&one, None);
    for nodes in [&nodes(&["interrupted"])[..], &nodes(&[])[..2], &nodes(&[])[1..2]] {
        assert_eq!(rule(&one, plain(), &[&spread], nodes).1, "");
    }
    let gpu = web(json!({}), json!({"nodeSelector": {"pool": "gpu"}}));
    assert_eq!(rule(&one, gpu, &[&spread], &nodes(&["interrupted"])).1, "delete");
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
        is_applied_over(&json!({"metadata": {"annotations": annotations}}))
    };
    assert!(applied(json!({"spec": {}})) && !applied(generated(&fleet(&[("p", json!({}))]), None)));
    let managed = |operation, spec| {
        is_applied_over(
            &json!({"metadata": {"managedFields": [{"operation": operation, "fieldsV1": {"f:spec": spec}}]}}),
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
            Outcome::Skipped(Verdict::no("Why", "é".repeat(999)))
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
