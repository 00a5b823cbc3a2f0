mod overrides;
mod skips;
mod status;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::marks,
    condition::Verdict,
    kinds,
    objects::{Kind, Labels, Node},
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

/// A namespace with these labels, and with nothing in it.
fn bare_site(labels: &Labels) -> Site<'_> {
    Site {
        labels,
        unseen: None,
        spreads: &[],
        nodes: &[],
        runtime_classes: &[],
        limit_ranges: &[],
        missing: &[],
    }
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
    let (labels, missing) = (Labels::new(), &[Prerequisite::ServiceAccount("absent".into())]);
    let site = Site { spreads, nodes, missing, ..bare_site(&labels) };
    let workloads = [workload];
    let Plan { rulings, changes } = site.plan(fleet, &workloads);
    let changes = changes.iter().map(|change| match change {
        Change::Create(policy, _) => format!("create {}", policy.name),
        Change::Update(policy, ..) => format!("update {}", policy.name),
        Change::Delete(_) => "delete".into(),
        Change::Disown(_) => "disown".into(),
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
    assert_eq!(rule(&one, plain(), &[&spread, &copy], &nodes), (own, "deletedisown".into()));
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

fn asking(limits: Value) -> Value {
    json!({"containers": [{"name": "main", "image": "app", "resources": {"limits": limits}}]})
}

/// A `Fixed` policy with these changes to its spec, as a process reads it along with this status.
fn fixed(changes: Value, status: &SpreadPolicyStatus) -> Fleet {
    let spec = merged(json!({"template": {"scheduleStrategy": {"type": "Fixed"}}}), &changes);
    Fleet::new([&StoredPolicy::from(merged(manifest("p", spec), &json!({"status": status})))])
}

/// Why the first policy skips the workload, as `reason: message`.
fn skip(fleet: &Fleet, workload: Candidate, spreads: &[&Value], nodes: &[Node]) -> String {
    match rule(fleet, workload, spreads, nodes).0.remove(0) {
        Outcome::Skipped(Verdict { reason, message, .. }, _) => format!("{reason}: {message}"),
        _ => "covered".into(),
    }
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

    // A closure in the list of subsets moves to the field of its own.
    let mut by_hand = merged(first, &json!({"spec": {"paused": true}}));
    let kept = merged(by_hand.clone(), &json!({"spec": {"closedSubsets": ["spot"]}}));
    by_hand["spec"]["subsets"][1]["closed"] = json!(true);
    assert_eq!(settle(&running, settle(&paused, by_hand, ""), ""), kept);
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
