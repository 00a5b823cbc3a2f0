//! A pod that a later webhook has marked as not to be interrupted, after we placed it.
//!
//! Our webhook is called first, and once more if another has changed the pod. Such a pod is then placed
//! again. That needs its first placement taken back, which a patch does not allow.

use serde_json::{Value, json};

use super::{PREFERRED, REQUIRED, keep_off};
use crate::{
    api::{Subset, marks},
    json::object_at,
    objects::Uninterruptible,
    spread::Layout,
};

/// Whether a pod that we put in `subset`, or left unplaced, is to be placed again.
pub fn must_move(pod: &Value, layout: &Layout, subset: Option<usize>) -> bool {
    let layout = layout.for_pods(Uninterruptible::of_manifest(pod));
    match subset {
        Some(subset) => layout.bars(subset) && layout.subsets[subset].patch.is_none(),
        None => layout.barred().next().is_some(),
    }
}

/// Amends a pod that stays in its subset. If that is interruptible, the pod is marked as we first judged
/// it. The controller would otherwise delete it while it is pending, and its replacement would fare the same.
pub fn amend(pod: &mut Value, layout: &Layout, subset: usize) {
    let layout = layout.for_pods(Uninterruptible::of_manifest(pod));
    if layout.bars(subset) {
        object_at(pod, &["metadata", "annotations"])
            .insert(marks::INTERRUPTIBLE.into(), json!("true"));
    } else {
        keep_off::interruptible_subsets(pod, &layout);
    }
}

/// Takes a subset's scheduling rules off a pod.
pub fn withdraw(pod: &mut Value, subset: &Subset) {
    remove(pod.pointer_mut("/spec/tolerations"), subset.tolerations());
    let affinity = "/spec/affinity/nodeAffinity";
    remove(pod.pointer_mut(&format!("{affinity}/{PREFERRED}")), subset.preferred());
    if let Some(required) = subset.required()
        && let Some(Value::Object(affinity)) = pod.pointer_mut(affinity)
        && let Some(Value::Array(terms)) =
            affinity.get_mut(REQUIRED).and_then(|rule| rule.get_mut("nodeSelectorTerms"))
    {
        let lists = [
            ("matchExpressions", &required.match_expressions),
            ("matchFields", &required.match_fields),
        ];
        for term in terms.iter_mut() {
            for (field, ours) in lists {
                remove(term.get_mut(field), ours.as_deref().unwrap_or_default());
            }
        }
        // An empty term would match no node.
        let is_empty = |term: &Value| lists.iter().all(|(field, _)| term[field].get(0).is_none());
        if terms.iter().any(is_empty) {
            affinity.remove(REQUIRED);
        }
    }
    // Under `balanceAcross`, one constraint counts the pods of the subset.
    if let Some(Value::Array(constraints)) = pod.pointer_mut("/spec/topologySpreadConstraints") {
        constraints
            .retain(|one| one["labelSelector"]["matchLabels"][marks::SUBSET] != *subset.name);
    }
}

/// Removes the last occurrence of each of `ours` from a list.
fn remove(list: Option<&mut Value>, ours: &[impl serde::Serialize]) {
    let Some(Value::Array(list)) = list else { return };
    for item in ours.iter().map(|item| json!(item)) {
        if let Some(position) = list.iter().rposition(|present| *present == item) {
            list.remove(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::confine, *};
    use crate::testing::{spread_of, term};

    #[test]
    fn a_late_mark_moves_a_pod_unless_its_subset_has_patched_it() {
        let spot =
            |name, patch: Value| json!({"name": name, "interruptible": true, "patch": patch});
        let spread =
            spread_of(json!([{"name": "a"}, spot("b", Value::Null), spot("c", json!({}))]));
        let layout = spread.in_force().unwrap();
        let mut marked = json!({"spec": {"terminationGracePeriodSeconds": 600}});
        let moves =
            |pod: &Value| [Some(0), Some(1), Some(2), None].map(|i| must_move(pod, layout, i));
        assert_eq!([moves(&json!({})), moves(&marked)], [[false; 4], [false, true, false, true]]);
        amend(&mut marked, layout, 2);
        assert_eq!(Uninterruptible::of_manifest(&marked), None);
    }

    #[test]
    fn only_the_subsets_rules_are_taken_back() {
        let (own, ours) = (json!({"key": "own"}), json!({"key": "spot"}));
        let subset = json!({"name": "a", "requiredNodeSelectorTerm": term("pool", "spot"), "tolerations": [ours]});
        let subset = serde_json::from_value(subset).unwrap();
        for affinity in [json!({}), json!({REQUIRED: {"nodeSelectorTerms": [term("zone", "a")]}})] {
            let before = json!({"spec": {"tolerations": [own, ours], "affinity": {"nodeAffinity": affinity}}});
            let mut pod = before.clone();
            confine(&mut pod, &subset);
            withdraw(&mut pod, &subset);
            assert_eq!(pod, before);
        }
    }
}
