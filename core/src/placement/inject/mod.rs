//! Changing a new pod, as raw JSON so that fields we do not know pass through.

mod derived;
mod keep_off;
pub mod late;
pub mod second_call;
pub mod trial;

use serde_json::{Value, json};

use super::{Placement, cost};
use crate::{
    api::{Subset, marks},
    json::{object_at, value_at},
    merge,
    objects::Uninterruptible,
    spread::Layout,
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub(crate) const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// Gives a pod what its placement entails: the subset's scheduling rules and patch, then our marks.
///
/// The owner's `template` lets us tell the fields that its author wrote from the fields that the
/// API server derived.
pub fn apply(
    pod: &mut Value,
    template: Option<&Value>,
    spread: &str,
    layout: &Layout,
    placement: &Placement,
) -> Result<(), merge::Error> {
    let own_cost = cost::own(|key| pod["metadata"]["annotations"][key].as_str());
    let uninterruptible = Uninterruptible::of_manifest(pod);
    let layout = &*layout.for_pods(uninterruptible);
    late::note(pod, &[]);
    if let Some(subset) = placement.subset.map(|subset| &layout.subsets[subset]) {
        derived::undo(pod, template, subset);
        confine(pod, subset);
        let awaited = patch(pod, subset)?;
        late::note(pod, &awaited);
        late::finish(pod, subset)?;
    } else if placement.keeps_off {
        keep_off::closed_subsets(pod, layout);
    }
    // Only its volumes send a pod to a subset that bars it, and they come first.
    if placement.subset.is_none_or(|subset| !layout.bars(subset)) {
        keep_off::interruptible_subsets(pod, layout);
    }
    // The controller must judge the pod as we did, whatever the subset's patch has changed.
    let is_misleading = Uninterruptible::of_manifest(pod).is_some() != uninterruptible.is_some()
        && layout.subsets.iter().any(Subset::is_interruptible);
    let annotations = object_at(pod, &["metadata", "annotations"]);
    if is_misleading {
        let value = uninterruptible.is_none().to_string();
        annotations.insert(marks::INTERRUPTIBLE.into(), json!(value));
    }
    // A template may have been copied from a placed pod.
    let ours = [
        marks::MATCHED,
        marks::SUBSET_HASH,
        marks::RECORD,
        marks::KEPT_OFF,
        marks::BALANCE_REQUIRED,
    ];
    annotations.retain(|key, _| !ours.contains(&&**key));
    if placement.subset.is_none()
        && let Some(hash) = layout.keep_off_hash(placement.keeps_off)
    {
        annotations.insert(marks::KEPT_OFF.into(), json!(spread));
        annotations.insert(marks::SUBSET_HASH.into(), json!(format!("{hash:016x}")));
    }
    if let (None, Some(record)) = (placement.subset, &placement.record) {
        annotations.insert(marks::RECORD.into(), json!(record));
    }
    annotations.insert(marks::PLACEMENT.into(), json!(placement.reason));
    if let Some(cost) = placement.cost {
        annotations.extend(cost::annotations(cost, own_cost));
        annotations.retain(|_, value| !value.is_null());
    }
    let labels = object_at(pod, &["metadata", "labels"]);
    labels.remove(marks::SUBSET);
    labels.insert(marks::CHECKED.into(), json!("true"));
    if let Some(subset) = placement.subset {
        mark(pod, spread, layout, subset, placement.record.clone());
    }
    Ok(())
}

/// Marks a pod, or a patch for one, as a member of a subset. `uid` is its creating record's key.
pub(super) fn mark(
    pod: &mut Value,
    spread: &str,
    layout: &Layout,
    subset: usize,
    uid: Option<String>,
) {
    let name = &layout.subsets[subset].name;
    let matched =
        marks::Matched { name: spread.into(), subset: name.clone(), uid: uid.map(Box::from) };
    let annotations = object_at(pod, &["metadata", "annotations"]);
    annotations.insert(marks::MATCHED.into(), json!(matched.to_annotation()));
    if let Some(hash) = layout.hash(subset) {
        annotations.insert(marks::SUBSET_HASH.into(), json!(format!("{hash:016x}")));
    }
    if marks::is_label_value(name) {
        object_at(pod, &["metadata", "labels"]).insert(marks::SUBSET.into(), json!(name));
    }
}

/// Adds the subset's tolerations and node affinity to a pod.
pub(crate) fn confine(pod: &mut Value, subset: &Subset) {
    append(pod, &["spec", "tolerations"], subset.tolerations());
    append(pod, &["spec", "affinity", "nodeAffinity", PREFERRED], subset.preferred());
    let Some(required) = subset.required() else { return };
    // Terms are alternatives, so each one must carry the subset's requirements.
    for term in required_terms(pod) {
        let expressions = required.match_expressions.as_deref().unwrap_or_default();
        append(term, &["matchExpressions"], expressions);
        append(term, &["matchFields"], required.match_fields.as_deref().unwrap_or_default());
    }
}

/// The terms of the pod's required node affinity. If the pod has no term, an empty term is added.
pub(crate) fn required_terms(pod: &mut Value) -> &mut Vec<Value> {
    let terms = list_at(pod, &["spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms"]);
    if terms.is_empty() {
        terms.push(json!({}));
    }
    terms
}

/// Applies the subset's patch. Returns the names of the containers that the patch is for and that
/// the pod does not have yet.
fn patch(pod: &mut Value, subset: &Subset) -> Result<Vec<String>, merge::Error> {
    let Some(patch) = &subset.patch else { return Ok(Vec::new()) };
    let (patch, awaited) = late::split(patch, pod);
    let class = pod["spec"]["priorityClassName"].clone();
    merge::apply(pod, &patch)?;
    if pod["spec"]["priorityClassName"] != class {
        // The API server derived these from the old class, and refuses a mismatch.
        let spec = object_at(pod, &["spec"]);
        spec.remove("priority");
        spec.remove("preemptionPolicy");
    }
    Ok(awaited)
}

pub(crate) fn append(value: &mut Value, path: &[&str], items: &[impl serde::Serialize]) {
    if !items.is_empty() {
        list_at(value, path).extend(items.iter().map(|item| json!(item)));
    }
}

fn list_at<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Vec<Value> {
    match value_at(value, path) {
        Value::Array(list) => list,
        other => {
            *other = json!([]);
            list_at(other, &[])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::spread_of;

    fn injected(subset: Value, mut pod: Value) -> Value {
        let spread = spread_of(json!([subset]));
        let placement = Placement {
            subset: Some(0),
            record: Some("k".into()),
            cost: Some(100),
            reason: "why".into(),
            keeps_off: false,
        };
        apply(&mut pod, None, "web", spread.in_force().unwrap(), &placement).unwrap();
        pod
    }

    fn exists(key: &str) -> Value {
        json!({"key": key, "operator": "Exists"})
    }

    #[test]
    fn a_bare_subset_adds_only_marks() {
        let pod = injected(json!({"name": "a"}), json!({"spec": {"futureField": [1]}}));
        let metadata = json!({
            "labels": {marks::SUBSET: "a", marks::CHECKED: "true"},
            "annotations": {
                marks::MATCHED: r#"{"name":"web","subset":"a","uid":"k"}"#,
                marks::DELETION_COST: "100",
                marks::RANK: "100",
                marks::PLACEMENT: "why",
            },
        });
        assert_eq!(pod, json!({"metadata": metadata, "spec": {"futureField": [1]}}));
    }

    #[test]
    fn the_required_term_joins_every_alternative() {
        let subset =
            json!({"name": "a", "requiredNodeSelector": {"matchExpressions": [exists("z")]}});
        let affinity =
            |terms: Value| json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}});
        let terms = json!([{"matchExpressions": [exists("a")]}, {"matchFields": [exists("b")]}]);
        let pod = injected(subset, json!({"spec": {"affinity": affinity(terms)}}));
        let expected = json!([
            {"matchExpressions": [exists("a"), exists("z")]},
            {"matchFields": [exists("b")], "matchExpressions": [exists("z")]},
        ]);
        assert_eq!(pod["spec"]["affinity"], affinity(expected));
    }

    #[test]
    fn tolerations_are_appended_and_a_patch_overrides_them() {
        let pod = json!({"spec": {"tolerations": [exists("own")]}});
        let mut subset = json!({"name": "a", "tolerations": [exists("spot")]});
        assert_eq!(
            injected(subset.clone(), pod.clone())["spec"]["tolerations"],
            json!([exists("own"), exists("spot")])
        );
        subset["patch"] = json!({"spec": {"tolerations": [exists("only")]}});
        assert_eq!(injected(subset, pod)["spec"]["tolerations"], json!([exists("only")]));
    }

    #[test]
    fn a_new_priority_class_clears_what_the_old_one_set() {
        let subset = json!({"name": "a", "patch": {"spec": {"priorityClassName": "low"}}});
        let pod = |class| json!({"spec": {"priorityClassName": class, "priority": 9, "preemptionPolicy": "Never"}});
        assert_eq!(
            injected(subset.clone(), pod("high"))["spec"],
            json!({"priorityClassName": "low"})
        );
        assert_eq!(injected(subset, pod("low"))["spec"], pod("low")["spec"]);
    }

    #[test]
    fn a_patch_does_not_change_whether_a_pod_counts_as_interruptible() {
        let patch = json!({"spec": {"terminationGracePeriodSeconds": 600}});
        let pod = injected(json!({"name": "a", "interruptible": true, "patch": patch}), json!({}));
        assert_eq!(pod["spec"], patch["spec"]);
        assert_eq!(Uninterruptible::of_manifest(&pod), None);
    }

    #[test]
    fn a_name_that_is_no_label_value_gets_no_label() {
        let pod = injected(
            json!({"name": "on demand"}),
            json!({"spec": 7, "metadata": {"labels": {marks::SUBSET: "old"}}}),
        );
        assert_eq!(pod["metadata"]["labels"], json!({marks::CHECKED: "true"}));
    }
}
