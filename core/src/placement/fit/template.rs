//! What a target's template asks of a node in each subset, before there is any pod.

use std::collections::{BTreeMap, HashSet};

use jiff::SignedDuration;
use serde_json::Value;

use super::{Barriers, Fit, Needs, Requests, UnplacedPod};
use crate::{
    objects::{Claim, Node},
    placement::balance::MAX_DOMAINS,
    spread::{Layout, stable_hash},
};

#[derive(Debug, PartialEq)]
pub struct TemplateFit {
    pub pod: UnplacedPod,
    /// A hash of the whole template, not only of its scheduling fields.
    pub template_hash: u64,
    pub min_ready: SignedDuration,
    /// A Job's `activeDeadlineSeconds`, which runs while its pods wait.
    pub deadline: Option<SignedDuration>,
    /// For each subset, what its pods need, including the volumes that all the target's pods share.
    pub needs: Vec<Needs>,
    /// For each subset, the resources that its pods request.
    requests: Vec<Requests>,
    /// What a pod needs if it is in no subset.
    unplaced_needs: Needs,
    unplaced_requests: Requests,
    /// The `topologyKey` of the spread's `balanceAcross`.
    balance_key: Option<String>,
    /// The barriers of a pod without volumes.
    pub barriers: Barriers,
    /// Whether this value can change while the template stays the same, because it depends on a
    /// RuntimeClass or on a claim that is not bound yet.
    pub can_change: bool,
}

impl TemplateFit {
    /// `pod` must be made from `template`, and have its RuntimeClasses. `claims` are the claims
    /// that the template names.
    pub fn new(layout: &Layout, template: &Value, pod: UnplacedPod, claims: &[Claim]) -> Self {
        let needs = |subset| pod.needs(Some(subset)).with_volumes(claims);
        Self {
            template_hash: stable_hash(&template.to_string()),
            min_ready: SignedDuration::ZERO,
            deadline: None,
            requests: layout.subsets.iter().map(|one| Requests::of(template, Some(one))).collect(),
            unplaced_needs: pod.needs(None).with_volumes(claims),
            unplaced_requests: Requests::of(template, None),
            needs: layout.subsets.iter().map(needs).collect(),
            balance_key: layout.balance.as_ref().map(|balance| balance.topology_key.clone()),
            barriers: pod.barriers(layout, &[], [].iter()),
            can_change: !pod.runtime_classes(layout).is_empty()
                || claims.iter().any(|claim| !claim.is_bound),
            pod,
        }
    }

    /// Sets `min_ready` and `deadline` from the target's manifest.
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

    /// Whether the node, if it were empty, would admit and have room for a pod of the subset
    /// `place`. `None` stands for an unplaced pod.
    pub(crate) fn would_take(&self, place: Option<usize>, node: &Node) -> bool {
        let (needs, requests) = match place {
            Some(subset) => (&self.needs[subset], &self.requests[subset]),
            None => (&self.unplaced_needs, &self.unplaced_requests),
        };
        needs.admits(node) && requests.lacking_on(node).is_none()
    }

    /// Whether the pods of a subset have a rule of their own about this label of nodes.
    pub(crate) fn has_rule_about(&self, subset: usize, key: &str) -> bool {
        let Needs { clauses, constraints, .. } = &self.needs[subset];
        clauses.iter().any(|clause| clause.keys().any(|own| own == key))
            || constraints.iter().any(|constraint| constraint.topology_key == key)
    }

    /// The node's domain of `balanceAcross`, if the node is in service and would take a pod of the subset.
    pub(crate) fn domain<'a>(&self, subset: usize, node: &'a Node) -> Option<&'a str> {
        let domain = node.labels.get(self.balance_key.as_ref()?)?;
        (node.is_in_service(&[]) && self.would_take(Some(subset), node)).then_some(domain.as_str())
    }

    /// Each [`domain`](Self::domain) of a subset, with the first of the nodes that gives it. `None`
    /// without `balanceAcross`, or if the domains are too many to even out.
    pub(crate) fn domains<'a>(
        &self,
        subset: usize,
        nodes: impl Iterator<Item = &'a Node>,
    ) -> Option<BTreeMap<&'a str, &'a Node>> {
        let (key, mut found) = (self.balance_key.as_ref()?, BTreeMap::new());
        for node in nodes {
            // Most nodes are in a domain that has been found, which saves checking their fit.
            let is_known = node.labels.get(key).is_some_and(|name| found.contains_key(&**name));
            if !is_known && let Some(domain) = self.domain(subset, node) {
                found.insert(domain, node);
            }
            if found.len() > MAX_DOMAINS {
                return None;
            }
        }
        Some(found)
    }

    /// What a pod needs that is in no subset.
    pub(crate) fn unplaced(&self) -> &Needs {
        &self.unplaced_needs
    }

    /// The subsets that have matching nodes, but cannot use them because of a taint that their pods
    /// do not tolerate.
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
