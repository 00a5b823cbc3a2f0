//! Workloads that allow one pod to a node or a zone, and so run out of those when they are confined.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube_core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use super::Candidate;
use crate::{
    json::{containers, items},
    objects::{Labels, Node, Workload},
    placement::{Needs, UnplacedPod},
    spread::Policy,
    validation::HOSTNAME,
};

/// Why the subsets hold fewer of its pods than the whole cluster does, and fewer than it needs.
pub(super) fn shortage(
    policy: &Policy,
    (workload, pod): (&Candidate, &UnplacedPod),
    nodes: &[&Node],
) -> Option<String> {
    exclusive_keys(workload.template()).into_iter().find_map(|key| {
        let Workload { size, max_surge, .. } = Workload::deserialize(&workload.manifest).ok()?;
        let domains = |needs: Needs| {
            let usable = nodes.iter().filter(|node| needs.admits(node));
            BTreeSet::from_iter(usable.filter_map(|node| node.labels.get(key)))
        };
        let anywhere = domains(pod.needs(None)).len() as u64;
        let own: Vec<_> = policy.subsets.iter().map(|one| domains(pod.needs(Some(one)))).collect();
        let shape = policy.sequence.shape(size);
        let reach = |(i, own): (usize, &BTreeSet<_>)| match takes_overflow(policy, i, size) {
            true => own.len() as u64,
            false => shape[i].min(own.len() as u64),
        };
        let placed: u64 = shape.iter().sum();
        let in_shape: u64 = own.iter().enumerate().map(reach).sum();
        let in_all = BTreeSet::from_iter(own.iter().flatten()).len() as u64;
        // A rollout needs a place for one more, unless that pod is beyond every cap.
        let at_most = policy.sequence.shape(size + max_surge.min(1)).iter().sum();
        (in_shape < placed.min(anywhere) || in_all < anywhere.min(at_most)).then(|| {
            format!(
                "It allows one pod to each {key}. The subsets have too few of those for {size} \
                 pod(s) and a rollout, and the cluster has {anywhere}"
            )
        })
    })
}

/// Whether a subset takes the pods that others have no room for.
fn takes_overflow(policy: &Policy, subset: usize, size: u64) -> bool {
    let is_named = (0..policy.subsets.len()).any(|other| policy.fallbacks(other).contains(&subset));
    policy.strategy.always_moves() && (is_named || policy.sequence.cap(subset, size).is_none())
}

/// The node labels of which no two of a template's pods can share a value.
fn exclusive_keys(template: &Value) -> BTreeSet<&str> {
    let (spec, labels) = (&template["spec"], &template["metadata"]["labels"]);
    let labels = Labels::deserialize(labels).unwrap_or_default();
    let repels_itself = |term: &&Value| {
        let selector = LabelSelector::deserialize(&term["labelSelector"]).ok();
        selector
            .and_then(|one| Selector::try_from(one).ok())
            .is_some_and(|one| one.matches(&labels))
    };
    let terms =
        &spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let keys = items(terms).filter(repels_itself).filter_map(|term| term["topologyKey"].as_str());
    let has_host_port = containers(template)
        .flat_map(|container| items(&container["ports"]))
        .any(|port| spec["hostNetwork"] == true || port["hostPort"].as_u64() > Some(0));
    keys.chain(has_host_port.then_some(HOSTNAME)).collect()
}
