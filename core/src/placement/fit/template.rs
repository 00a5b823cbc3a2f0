//! What a target's template asks of a node in each subset, before there is any pod.

use std::collections::HashSet;

use jiff::SignedDuration;
use serde_json::Value;

use super::{Barriers, Fit, Needs, UnplacedPod};
use crate::{
    objects::{Claim, Node},
    spread::{Policy, stable_hash},
};

#[derive(Debug, PartialEq)]
pub struct TemplateFit {
    pub pod: UnplacedPod,
    /// Of the whole template.
    pub template_hash: u64,
    pub min_ready: SignedDuration,
    /// With the volumes that all of its pods share.
    pub needs: Vec<Needs>,
    /// What each subset asks for by itself. Only Adaptive has a use for that.
    own_needs: Vec<Needs>,
    /// Those of a pod without volumes.
    pub barriers: Barriers,
    /// Whether it depends on a RuntimeClass, or on a claim that is yet to be bound.
    pub can_change: bool,
}

impl TemplateFit {
    /// `pod` is the `template`, with its RuntimeClasses. `claims` are those that it names.
    pub fn new(policy: &Policy, template: &Value, pod: UnplacedPod, claims: &[Claim]) -> Self {
        let closable = if policy.adaptive.is_some() { &policy.subsets[..] } else { &[] };
        let needs = |subset| pod.needs(Some(subset)).with_volumes(claims);
        Self {
            template_hash: stable_hash(&template.to_string()),
            min_ready: SignedDuration::ZERO,
            own_needs: closable.iter().map(|one| Needs::of(&Value::Null, Some(one))).collect(),
            needs: policy.subsets.iter().map(needs).collect(),
            barriers: pod.barriers(policy, &[], [].iter()),
            can_change: !pod.runtime_classes(policy).is_empty()
                || claims.iter().any(|claim| !claim.is_bound),
            pod,
        }
    }

    pub(super) fn all_needs(&self) -> impl Iterator<Item = &Needs> {
        self.needs.iter().chain(&self.own_needs)
    }

    pub fn has_nodes<'a>(&self, nodes: impl Iterator<Item = &'a Node> + Clone) -> Vec<bool> {
        self.own_needs.iter().map(|needs| nodes.clone().any(|node| needs.admits(node))).collect()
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
