//! Keeping a pod with its owner, whatever labels a subset's patch or our own marks would give it.
//!
//! If a pod stops matching its owner's selector, the owner disowns it and creates another, without
//! end. The same happens if the pod's revision label changes. Those labels therefore stay as the
//! owner wrote them, and only the rest of the change is applied.

use kube_core::{Expression, Selector, SelectorExt};
use serde_json::{Value, json};

use crate::{
    json::{entries, object_at},
    objects::Labels,
};

/// The labels that owners add to each pod, beyond the template's labels, to identify the pod's
/// revision.
pub(crate) const REVISION_LABELS: [&str; 3] =
    ["pod-template-hash", "rollouts-pod-template-hash", "controller-revision-hash"];

/// Reverts the label changes that would separate a pod from its owner, and returns the keys of
/// those labels.
pub fn keep(before: &Labels, pod: &mut Value, selector: &Selector) -> Vec<String> {
    let after = labels_of(pod);
    let broken =
        selector.clone().into_iter().filter(|one| one.matches(before) && !one.matches(&after));
    let is_changed = |key: &&str| before.get(*key).is_some_and(|old| after.get(*key) != Some(old));
    let revisions = REVISION_LABELS.into_iter().filter(is_changed).map(String::from);
    let keys: Vec<_> = broken.map(key_of).chain(revisions).collect();
    for key in &keys {
        let labels = object_at(pod, &["metadata", "labels"]);
        match before.get(key) {
            Some(value) => labels.insert(key.clone(), json!(value)),
            None => labels.remove(key),
        };
    }
    keys
}

/// Whether a pod with `labels` would stay with its owner if it also got the label `key=value`.
pub fn keeps_owner(labels: &Labels, key: &str, value: &str, selector: &Selector) -> bool {
    let mut pod = json!({"metadata": {"labels": labels}});
    object_at(&mut pod, &["metadata", "labels"]).insert(key.into(), json!(value));
    keep(labels, &mut pod, selector).is_empty()
}

/// The labels of a pod or a template.
pub fn labels_of(pod: &Value) -> Labels {
    let labels = entries(&pod["metadata"]["labels"]);
    labels.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into()))).collect()
}

fn key_of(expression: Expression) -> String {
    match expression {
        Expression::In(key, _)
        | Expression::NotIn(key, _)
        | Expression::Equal(key, _)
        | Expression::NotEqual(key, _)
        | Expression::Exists(key)
        | Expression::DoesNotExist(key) => key,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::marks,
        merge,
        objects::{Pod, parse_selector},
        placement::{PodChange, adopt},
        testing::{pod, spread_of},
    };

    fn labels() -> Labels {
        serde_json::from_value(json!({"app": "web", "pod-template-hash": "1"})).unwrap()
    }

    /// Each selector with a patch of the labels that would break it. They also set `pool`, which is harmless.
    fn cases() -> impl Iterator<Item = (Selector, Value)> {
        let cases = [
            ("app=web", json!({"app": "other"})),
            ("app in (web,api)", json!({"app": "other"})),
            ("app in (web)", json!({"app": null})),
            ("app notin (other)", json!({"app": "other"})),
            ("tier!=spot", json!({"tier": "spot"})),
            ("app", json!({"$patch": "replace"})),
            ("!tier", json!({"tier": "spot"})),
            ("", json!({"pod-template-hash": "2"})),
        ];
        cases.into_iter().map(|(selector, mut labels)| {
            labels["pool"] = json!("spot");
            (parse_selector(selector).unwrap(), json!({"metadata": {"labels": labels}}))
        })
    }

    fn patched(patch: &Value) -> Value {
        let mut pod = json!({"metadata": {"labels": labels()}});
        merge::apply(&mut pod, patch).unwrap();
        pod
    }

    #[test]
    fn a_new_pod_keeps_the_labels_of_any_selector_and_gets_the_others() {
        for (selector, patch) in cases() {
            let mut pod = patched(&patch);
            assert!(!keep(&labels(), &mut pod, &selector).is_empty(), "{selector}");
            let expected = json!({"app": "web", "pod-template-hash": "1", "pool": "spot"});
            assert_eq!(pod["metadata"]["labels"], expected, "{selector}");
        }
        let mut pod = patched(&json!({"metadata": {"labels": {"app": "api"}}}));
        assert!(keep(&labels(), &mut pod, &parse_selector("app in (web,api)").unwrap()).is_empty());
    }

    #[test]
    fn so_does_an_adopted_pod() {
        let running = Pod { labels: labels().into(), matched: None, ..pod("p", "") };
        for (selector, patch) in cases() {
            let spread = spread_of(json!([{"name": "a", "patch": patch}]));
            let patch = adopt::patch(&spread, spread.in_force().unwrap(), &running, 0, "why");
            let change = PodChange::Adopt(patch).keeping_owner(&running, &selector).unwrap();
            let expected =
                json!({"app": "web", "pod-template-hash": "1", "pool": "spot", marks::SUBSET: "a"});
            assert_eq!(
                patched(&change.patch(&running))["metadata"]["labels"],
                expected,
                "{selector}"
            );
        }
    }

    #[test]
    fn a_subset_label_that_the_owner_rules_out_is_not_repaired() {
        let selector = parse_selector(&format!("!{}", marks::SUBSET)).unwrap();
        let kept = |cost| {
            PodChange::Mark { cost, subset: Some("a".into()) }
                .keeping_owner(&pod("p", "a"), &selector)
        };
        assert_eq!(kept(None), None);
        assert_eq!(kept(Some(1)), Some(PodChange::Mark { cost: Some(1), subset: None }));
    }
}
