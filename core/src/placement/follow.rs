//! Letting a pod run beside one that a spread has sent to a tainted node.
//!
//! A *follower* is a pod with a required pod affinity, and its *leaders* are the pods that the
//! affinity selects. If a subset sends the leaders to a tainted pool, the follower finds no node,
//! although it ran before the spread existed.
//!
//! Kubernetes allows adding tolerations to an existing pod. So once the scheduler has reported a
//! follower as unschedulable, the follower gets a toleration for each taint of its leader's node
//! that the leader tolerates.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Taint, Toleration};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::marks,
    json::items,
    objects::{Node, Pod, tolerates},
};

/// Whether a pod is unschedulable and has a required pod affinity.
pub fn is_waiting(pod: &Pod) -> bool {
    pod.is_unschedulable() && !pod.companions.is_empty()
}

/// Whether we influenced which node a pod runs on: either its subset has rules, or it has itself
/// followed a leader.
pub fn may_lead(pod: &Pod) -> bool {
    pod.is_active() && pod.node.is_some() && (pod.subset_hash.is_some() || pod.has_followed)
}

/// A pod that may lead, on a tainted node.
#[derive(Clone, Copy, Debug)]
pub struct Leader<'a> {
    pub pod: &'a Pod,
    node: &'a Node,
}

impl<'a> Leader<'a> {
    pub fn new(pod: &'a Pod, node: &'a Node) -> Option<Self> {
        (may_lead(pod) && node.lasting_taints().next().is_some()).then_some(Self { pod, node })
    }

    /// The leaders of a follower, keyed by their node's taints as text. Of the leaders whose nodes
    /// have the same taints, only one is returned.
    pub fn of(follower: &Pod, all: &[Self]) -> BTreeMap<String, Self> {
        let is_wanted = |one: &&Self| follower.companions.iter().all(|term| term.selects(one.pod));
        let taints = |one: &Self| json!(Vec::from_iter(one.node.lasting_taints())).to_string();
        // An adopted pod cannot be a leader, but only its manifest shows that it was adopted. The
        // newest pod is the most likely to have been placed by admission.
        let mut wanted = Vec::from_iter(all.iter().filter(is_wanted));
        wanted.sort_by_key(|one| one.pod.created);
        wanted.into_iter().map(|one| (taints(one), *one)).collect()
    }

    /// The patch that lets a follower onto this leader's node, given the manifests of both pods.
    /// `None` if the follower needs no further toleration, or if the leader was only adopted.
    pub fn patch(&self, leader: &Value, follower: &Value) -> Option<Value> {
        let placement = leader["metadata"]["annotations"][marks::PLACEMENT].as_str();
        if placement.is_some_and(|why| why.starts_with(marks::ADOPTED)) && !self.pod.has_followed {
            return None;
        }
        let toleration = |pod: &Value, taint: &Taint| {
            let all = items(&pod["spec"]["tolerations"]);
            all.filter_map(|one| Toleration::deserialize(one).ok())
                .find(|one| tolerates(one, taint))
        };
        let lacking =
            self.node.lasting_taints().filter(|taint| toleration(follower, taint).is_none());
        // Do not copy the leader's toleration, which may cover every taint. The follower gets a
        // toleration of exactly this taint.
        let added = Vec::from_iter(lacking.filter_map(|taint| {
            let seconds = toleration(leader, taint)?.toleration_seconds;
            Some(json!(Toleration {
                key: Some(taint.key.clone()),
                operator: Some("Equal".into()),
                value: taint.value.clone(),
                effect: Some(taint.effect.clone()),
                toleration_seconds: seconds,
            }))
        }));
        // A patch replaces the whole list of tolerations, so it must fail if the pod has changed
        // since we read it.
        let all = Vec::from_iter(items(&follower["spec"]["tolerations"]).chain(&added));
        let metadata = json!({
            "resourceVersion": follower["metadata"]["resourceVersion"],
            "annotations": {marks::FOLLOWS: self.pod.id.to_string()},
        });
        (!added.is_empty()).then(|| json!({"metadata": metadata, "spec": {"tolerations": all}}))
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::{
        objects::Labels,
        testing::{node, pod},
    };

    fn cache() -> Pod {
        let labels = Labels::from([("app".into(), "cache".into())]).into();
        Pod { labels, subset_hash: Some(1), ..pod("cache", "spot") }
    }

    fn follower(namespace: &str, term: Value) -> Pod {
        let affinity =
            json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        let turned_down =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let pod = json!({
            "metadata": {"namespace": namespace},
            "spec": {"affinity": affinity},
            "status": {"conditions": [turned_down]},
        });
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn a_leader_is_selected_by_the_term_and_was_sent_to_a_tainted_node_by_us() {
        let (cache, tainted) = (cache(), node("n", json!({}), &["spot"]));
        let all = [Leader::new(&cache, &tainted).unwrap(); 2];
        let selector = json!({"matchLabels": {"app": "cache"}});
        for (namespace, term, expected) in [
            ("ns", json!({"labelSelector": selector}), 1),
            ("ns", json!({"labelSelector": {"matchLabels": {"app": "other"}}}), 0),
            ("ns", json!({}), 0),
            ("far", json!({"labelSelector": selector}), 0),
            ("far", json!({"labelSelector": selector, "namespaces": ["ns"]}), 1),
            ("far", json!({"labelSelector": selector, "namespaceSelector": {}}), 1),
        ] {
            let follower = follower(namespace, term.clone());
            assert!(is_waiting(&follower));
            assert_eq!(Leader::of(&follower, &all).len(), expected, "{namespace} {term}");
        }
        let unplaced = Pod { subset_hash: None, ..cache.clone() };
        assert!(Leader::new(&unplaced, &tainted).is_none());
        assert!(Leader::new(&Pod { has_followed: true, ..unplaced }, &tainted).is_some());
        let cordoned = node("n", json!({}), &["node.kubernetes.io/unschedulable"]);
        assert!(Leader::new(&cache, &cordoned).is_none());
    }

    #[test]
    fn a_follower_gets_just_the_tolerations_that_it_lacks_and_its_leader_has() {
        let (cache, node) = (cache(), node("n", json!({}), &["spot", "own", "later"]));
        let leader = Leader::new(&cache, &node).unwrap();
        let exists = |key: &str| json!({"key": key, "operator": "Exists"});
        let tolerating = |all: Value| json!({"spec": {"tolerations": all}});
        let mut manifest = tolerating(json!([exists("spot"), exists("own"), exists("elsewhere")]));
        let follower = tolerating(json!([exists("own")]));
        let patch = leader.patch(&manifest, &follower).unwrap();
        let spot = json!({"key": "spot", "operator": "Equal", "effect": "NoSchedule"});
        assert_eq!(patch["spec"]["tolerations"], json!([exists("own"), spot]));
        assert_eq!(leader.patch(&manifest, &patch), None);
        manifest["metadata"] = json!({"annotations": {marks::PLACEMENT: "adopted on node n"}});
        assert_eq!(leader.patch(&manifest, &follower), None);
    }
}
