//! Keeping a pod off a subset's nodes: an unplaced pod off the subsets that were closed by hand, and a
//! pod that must not be interrupted off the interruptible ones.
//!
//! We use a required node affinity. A preferred affinity would lose to the scheduler's other
//! scores, which favour the emptiest nodes, and the nodes of a closed subset soon become the
//! emptiest.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use serde_json::{Value, json};

use super::{append, required_terms};
use crate::{objects::requirement, placement::Needs, spread::Layout};

/// Each subset to keep off multiplies the pod's terms by its number of requirements.
const MAX_TERMS: usize = 256;

pub(super) fn closed_subsets(pod: &mut Value, layout: &Layout) {
    layout.closed_terms().for_each(|closed| exclude(pod, closed));
}

/// A pod in another subset needs this too, since that subset's nodes may include interruptible ones.
/// A pod whose own rules allow only such nodes is left as it is, or it could run nowhere.
pub(super) fn interruptible_subsets(pod: &mut Value, layout: &Layout) {
    let can_run = |pod: &Value, subset| Needs::of(pod, subset).contradiction().is_none();
    for subset in layout.barred() {
        let Some(term) = subset.required().filter(|_| can_run(pod, Some(subset))) else { continue };
        let mut kept_off = pod.clone();
        exclude(&mut kept_off, term);
        if can_run(&kept_off, None) {
            *pod = kept_off;
        }
    }
}

fn exclude(pod: &mut Value, nodes: &NodeSelectorTerm) {
    let (terms, ways) = (required_terms(pod), ways_to_miss(nodes));
    if terms.len() * ways.len() <= MAX_TERMS {
        let join = |term: &Value, (field, miss): &(&str, NodeSelectorRequirement)| {
            let mut term = term.clone();
            append(&mut term, &[field], std::slice::from_ref(miss));
            term
        };
        let joined = terms.iter().flat_map(|term| ways.iter().map(|way| join(term, way)));
        *terms = joined.collect();
    }
}

/// The negation of a term: a node fails the term if it meets any of the returned requirements. Each
/// requirement comes with the name of the term's field that it belongs in.
fn ways_to_miss(term: &NodeSelectorTerm) -> Vec<(&'static str, NodeSelectorRequirement)> {
    let lists =
        [("matchExpressions", &term.match_expressions), ("matchFields", &term.match_fields)];
    let mut ways = Vec::new();
    for (field, list) in lists {
        ways.extend(list.iter().flatten().flat_map(opposites).map(|miss| (field, miss)));
    }
    ways
}

fn opposites(given: &NodeSelectorRequirement) -> Vec<NodeSelectorRequirement> {
    let with =
        |operator: &str| NodeSelectorRequirement { operator: operator.into(), ..given.clone() };
    let bound = |operator, step: i64| {
        let bound = given.values.iter().flatten().find_map(|value| value.parse::<i64>().ok());
        let bound = json!(bound.unwrap_or(0).saturating_add(step)).to_string();
        vec![
            requirement(&given.key, operator, [&*bound]),
            requirement(&given.key, "DoesNotExist", []),
        ]
    };
    match given.operator.as_str() {
        "In" => vec![with("NotIn")],
        "NotIn" => vec![with("In")],
        "Exists" => vec![with("DoesNotExist")],
        "Gt" => bound("Lt", 1),
        "Lt" => bound("Gt", -1),
        _ => vec![with("Exists")],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        objects::Uninterruptible,
        testing::{node, spread_of, term},
    };

    #[test]
    fn a_pod_that_must_not_be_interrupted_keeps_off_spot_unless_it_asks_for_spot_itself() {
        let spread = spread_of(json!([
            {"name": "a"},
            {"name": "b", "interruptible": true, "requiredNodeSelectorTerm": term("pool", "spot")},
        ]));
        let layout = spread.in_force().unwrap().for_pods(Some(Uninterruptible::Annotated));
        let kept_off = |mut pod: Value| {
            interruptible_subsets(&mut pod, &layout);
            pod
        };
        let needs = Needs::of(&kept_off(json!({})), None);
        let admits = |pool| needs.admits(&node("n", json!({"pool": pool}), &[]));
        assert_eq!(["spot", "other"].map(admits), [false, true]);
        for pool in ["spot", "on-demand"] {
            let pod = json!({"spec": {"nodeSelector": {"pool": pool}}});
            assert_eq!(kept_off(pod.clone()), pod);
        }
    }

    #[test]
    fn the_pod_may_have_every_node_but_those_of_the_closed_subsets() {
        let large_spot = json!({"matchExpressions": [
            {"key": "pool", "operator": "In", "values": ["spot"]},
            {"key": "cores", "operator": "Gt", "values": ["4"]},
        ]});
        let spread = spread_of(json!([
            {"name": "a", "closed": true, "requiredNodeSelectorTerm": term("zone", "a")},
            {"name": "b", "closed": true, "requiredNodeSelectorTerm": large_spot},
            {"name": "c", "requiredNodeSelectorTerm": term("zone", "c")},
        ]));
        let mut pod = json!({});
        closed_subsets(&mut pod, spread.in_force().unwrap());
        for (labels, is_allowed) in [
            (json!({"zone": "a"}), false),
            (json!({"pool": "spot", "cores": "5"}), false),
            (json!({"pool": "spot", "cores": "4"}), true),
            (json!({"pool": "spot"}), true),
            (json!({"zone": "c", "cores": "8"}), true),
        ] {
            let found = Needs::of(&pod, None).admits(&node("n", labels.clone(), &[]));
            assert_eq!(found, is_allowed, "{labels}");
        }
    }
}
