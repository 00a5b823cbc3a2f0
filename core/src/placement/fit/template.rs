//! What a target's template asks of a node in each subset, before there is any pod.

use std::collections::HashSet;

use jiff::SignedDuration;
use serde_json::Value;

use super::{Barriers, Fit, Needs, Requests, UnplacedPod};
use crate::{
    objects::{Claim, Node},
    spread::{Layout, stable_hash},
};

#[derive(Debug, PartialEq)]
pub struct TemplateFit {
    pub pod: UnplacedPod,
    /// Of the whole template.
    pub template_hash: u64,
    pub min_ready: SignedDuration,
    /// A Job's `activeDeadlineSeconds`, which runs while its pods wait.
    pub deadline: Option<SignedDuration>,
    /// With the volumes that all of its pods share.
    pub needs: Vec<Needs>,
    /// By subset.
    requests: Vec<Requests>,
    /// Of a pod that is in no subset.
    unplaced: (Needs, Requests),
    /// Those of a pod without volumes.
    pub barriers: Barriers,
    /// Whether it depends on a RuntimeClass, or on a claim that is yet to be bound.
    pub can_change: bool,
}

impl TemplateFit {
    /// `pod` is the `template`, with its RuntimeClasses. `claims` are those that it names.
    pub fn new(layout: &Layout, template: &Value, pod: UnplacedPod, claims: &[Claim]) -> Self {
        let needs = |subset| pod.needs(Some(subset)).with_volumes(claims);
        Self {
            template_hash: stable_hash(&template.to_string()),
            min_ready: SignedDuration::ZERO,
            deadline: None,
            requests: layout.subsets.iter().map(|one| Requests::of(template, Some(one))).collect(),
            unplaced: (pod.needs(None).with_volumes(claims), Requests::of(template, None)),
            needs: layout.subsets.iter().map(needs).collect(),
            barriers: pod.barriers(layout, &[], [].iter()),
            can_change: !pod.runtime_classes(layout).is_empty()
                || claims.iter().any(|claim| !claim.is_bound),
            pod,
        }
    }

    /// The same, with the times that the target's manifest sets.
    pub fn with_times_of(self, target: &Value) -> Self {
        let seconds = |field: &Value| field.as_i64().map(SignedDuration::from_secs);
        let spec = &target["spec"];
        let job = spec.pointer("/jobTemplate/spec").unwrap_or(spec);
        Self {
            min_ready: seconds(&spec["minReadySeconds"]).unwrap_or_default(),
            deadline: seconds(&job["activeDeadlineSeconds"]),
            ..self
        }
    }

    /// Whether the node could hold a pod of this subset, or of no subset for `None`, if it were empty.
    pub fn may_hold(&self, place: Option<usize>, node: &Node) -> bool {
        let (needs, requests) = match place {
            Some(subset) => (&self.needs[subset], &self.requests[subset]),
            None => (&self.unplaced.0, &self.unplaced.1),
        };
        needs.admits(node) && requests.lacking_on(node).is_none()
    }

    /// What a pod needs that is in no subset.
    pub(crate) fn unplaced(&self) -> &Needs {
        &self.unplaced.0
    }

    /// The subsets whose nodes only a taint keeps the template from.
    pub fn tainted<'a>(&self, nodes: impl Iterator<Item = &'a Node> + Clone) -> Vec<usize> {
        let is_tainted = |needs: &Needs| {
            !nodes.clone().any(|node| needs.admits(node))
                && nodes
                    .clone()
                    .any(|node| needs.matches(node) && needs.lasting_taint(node).is_some())
        };
        (0..self.needs.len()).filter(|&subset| is_tainted(&self.needs[subset])).collect()
    }

    pub fn fits<'a>(&self, nodes: impl Iterator<Item = &'a Node> + Clone) -> Vec<Fit> {
        self.needs.iter().map(|needs| needs.fit(nodes.clone())).collect()
    }

    /// The names of the nodes that fit a subset.
    pub fn nodes<'a>(&self, subset: usize, all: impl Iterator<Item = &'a Node>) -> HashSet<String> {
        all.filter(|node| self.needs[subset].admits(node))
            .map(|node| node.id.name.clone())
            .collect()
    }
}
