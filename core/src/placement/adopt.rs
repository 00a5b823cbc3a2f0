//! Finding a subset for a pod that admission did not place, or whose subset has left the spec.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::Toleration;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{cost, inject};
use crate::{
    api::{Subset, marks},
    json::object_at,
    merge,
    objects::{Node, Pod},
    spread::{Layout, Spread},
};

/// A pod that runs in no subset of the spread.
#[derive(Clone, Copy, Debug)]
pub struct Orphan<'a> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub pod: &'a Pod,
    pub node: &'a Node,
}

impl Orphan<'_> {
    /// Whether any subset might take the pod. This is the part of [`Self::choose`] that needs no
    /// full manifest.
    pub fn is_candidate(&self) -> bool {
        self.layout.subsets.iter().any(|subset| self.has_node_of(subset))
    }

    /// The subset that suits the pod best. Subsets are compared by the weight of the preferred
    /// terms that the node meets, then by whether the pod already has their patch, then by whether
    /// they have room, and last by their order. A full subset can win, because adoption does not
    /// move the pod.
    pub fn choose(&self, manifest: &Value, has_room: impl Fn(usize) -> bool) -> Option<usize> {
        let tolerations = Vec::<Toleration>::deserialize(&manifest["spec"]["tolerations"]);
        let tolerations = tolerations.unwrap_or_default();
        // Only NoExecute taints matter. The other effects keep a pod from being scheduled, and this
        // pod is on the node already.
        let qualifies = |subset: &Subset| {
            self.has_node_of(subset)
                && self.node.is_tolerated(&["NoExecute"], &[&tolerations, subset.tolerations()])
        };
        let score = |i: usize, subset: &Subset| {
            let satisfied =
                subset.preferred().iter().filter(|term| self.node.satisfies(&term.preference));
            let weight: i64 = satisfied.map(|term| i64::from(term.weight)).sum();
            (weight, is_patched(manifest, subset), has_room(i), Reverse(i))
        };
        let subsets =
            self.layout.subsets.iter().enumerate().filter(|(_, subset)| qualifies(subset));
        subsets.max_by_key(|(i, subset)| score(*i, subset)).map(|(i, _)| i)
    }

    /// Whether the pod's node belongs to the subset. A subset without a required term matches any
    /// node, but does not take a pod that this spread once placed in another subset.
    fn has_node_of(&self, subset: &Subset) -> bool {
        let was_placed = self.pod.subset_in(&self.spread.id.name).is_some();
        subset.required().map_or(!was_placed, |term| self.node.satisfies(term))
    }
}

/// The strategic merge patch that puts a pod in a subset. It touches only metadata.
///
/// The patch adds labels but never changes a label that the pod has. A Service or a
/// PodDisruptionBudget may select by that label, and would lose all of its running pods at once.
pub fn patch(spread: &Spread, layout: &Layout, pod: &Pod, subset: usize, reason: &str) -> Value {
    let metadata = layout.subsets[subset].patch.as_ref().and_then(|patch| patch.get("metadata"));
    let mut patch = json!({"metadata": if spread.patches_adopted { metadata } else { None }});
    let is_directive = |key: &str| key.starts_with('$');
    object_at(&mut patch, &["metadata"]).retain(|key, _| !is_directive(key));
    let labels = object_at(&mut patch, &["metadata", "labels"]);
    labels.retain(|key, value| {
        !(is_directive(key) || value.is_null() || pod.labels.contains_key(key))
    });
    // Remove the label of an earlier subset. `inject::mark` sets the new name below, if that name
    // is a valid label value.
    labels.insert(marks::SUBSET.into(), Value::Null);
    let annotations = object_at(&mut patch, &["metadata", "annotations"]);
    // The pod keeps its present cost for now. Record the cost that its workload gave it, because
    // once the pod has our marks, that cost could be mistaken for a cost of ours.
    if !pod.retiring
        && let Some((cost, own)) = pod.cost.zip(pod.own_cost)
    {
        let noted = cost::annotations(cost, Some(own)).into_iter();
        annotations.extend(noted.filter(|(key, _)| key != marks::DELETION_COST));
    }
    annotations.insert(marks::SUBSET_HASH.into(), Value::Null);
    annotations.insert(marks::KEPT_OFF.into(), Value::Null);
    annotations.insert(marks::PLACEMENT.into(), json!(reason));
    // Keep the record's key, so that the recount can still match the pod with its creating record.
    let uid = pod.matched.as_ref().and_then(|matched| matched.uid.as_deref().map(String::from));
    inject::mark(&mut patch, &spread.id.name, layout, subset, uid);
    patch
}

/// Whether the subset has a patch that would change nothing on the pod, annotations aside.
fn is_patched(manifest: &Value, subset: &Subset) -> bool {
    let Some(patch) = &subset.patch else { return false };
    let mut patched = manifest.clone();
    merge::apply(&mut patched, patch).is_ok()
        && patched["spec"] == manifest["spec"]
        && patched["metadata"]["labels"] == manifest["metadata"]["labels"]
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::testing::{pod, spread_of};

    fn term(pool: &str) -> Value {
        json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]})
    }

    fn node(effect: &str) -> Node {
        let spec = json!({"taints": [{"key": "t", "effect": effect}]});
        from_value(json!({"metadata": {"labels": {"pool": "x"}}, "spec": spec})).unwrap()
    }

    fn choose(subsets: Value, pod: &Pod, node: &Node, manifest: Value) -> Option<usize> {
        let spread = spread_of(subsets);
        let orphan = Orphan { spread: &spread, layout: spread.in_force().unwrap(), pod, node };
        orphan.choose(&manifest, |subset| subset > 0)
    }

    fn unplaced() -> Pod {
        Pod { matched: None, ..pod("p", "") }
    }

    #[test]
    fn preference_beats_a_patch_which_beats_room() {
        let preferred = json!({"name": "a", "preferredNodeSelectorTerms": [{"weight": 5, "preference": term("x")}]});
        let patched = json!({"name": "b", "patch": {"metadata": {"labels": {"k": "v"}}}});
        let manifest = json!({"metadata": {"labels": {"k": "v"}}});
        let choose = |subsets| choose(subsets, &unplaced(), &node("NoSchedule"), manifest.clone());
        assert_eq!(choose(json!([preferred, patched])), Some(0));
        assert_eq!(choose(json!([patched, {"name": "c"}])), Some(0));
        assert_eq!(choose(json!([{"name": "a"}, {"name": "b"}, {"name": "c"}])), Some(1));
    }

    #[test]
    fn only_a_taint_that_evicts_disqualifies() {
        let choose = |effect| choose(json!([{"name": "a"}]), &unplaced(), &node(effect), json!({}));
        assert_eq!((choose("NoSchedule"), choose("NoExecute")), (Some(0), None));
    }

    #[test]
    fn a_pod_of_a_removed_subset_needs_a_required_term_that_its_node_meets() {
        let choose = |subsets| choose(subsets, &pod("p", "old"), &node("NoSchedule"), json!({}));
        assert_eq!(
            choose(
                json!([{"name": "any"}, {"name": "new", "requiredNodeSelectorTerm": term("x")}])
            ),
            Some(1)
        );
        assert_eq!(
            choose(
                json!([{"name": "any"}, {"name": "new", "requiredNodeSelectorTerm": term("y")}])
            ),
            None
        );
    }

    #[test]
    fn the_patch_only_adds_metadata_and_can_be_switched_off() {
        let patch =
            json!({"metadata": {"labels": {"k": "v"}}, "spec": {"priorityClassName": "low"}});
        let mut spread = spread_of(json!([{"name": "a", "patch": patch}]));
        let patch = |spread: &Spread| {
            super::patch(spread, spread.in_force().unwrap(), &unplaced(), 0, "why")
        };
        assert_eq!(patch(&spread)["metadata"]["labels"], json!({"k": "v", marks::SUBSET: "a"}));
        assert_eq!(patch(&spread).get("spec"), None);
        let labelled = Pod {
            labels: crate::objects::Labels::from([("k".into(), "own".into())]).into(),
            ..unplaced()
        };
        let kept = super::patch(&spread, spread.in_force().unwrap(), &labelled, 0, "why");
        assert_eq!(kept["metadata"]["labels"], json!({marks::SUBSET: "a"}));
        spread.patches_adopted = false;
        assert_eq!(patch(&spread)["metadata"]["labels"], json!({marks::SUBSET: "a"}));
    }
}
