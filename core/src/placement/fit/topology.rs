//! What a subset does to a pod's own topology spread constraints.
//!
//! A constraint counts only the domains, such as zones, that the pod's affinity allows, unless its
//! `nodeAffinityPolicy` is `Ignore`. If fewer than `minDomains` domains are counted, the scheduler
//! puts at most `maxSkew` pods into each domain.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::TopologySpreadConstraint;

use super::{
    clause::{self, Clause, Source},
    needs::{Needs, is_hard},
    repelling,
};
use crate::objects::Node;

impl Needs {
    /// The topology spread constraints that count the pod itself.
    pub(crate) fn constraints(&self) -> &[TopologySpreadConstraint] {
        &self.constraints
    }

    /// The values that the label `key` has on the nodes that the pod may run on. If `nodes` is not
    /// given, these are the values that the pod's affinity allows, and the result is `None` if the
    /// affinity does not list them.
    pub(crate) fn domains<'a>(
        &'a self,
        key: &str,
        nodes: Option<&'a [Node]>,
    ) -> Option<BTreeSet<&'a String>> {
        let affinity = self.affinity();
        let Some(nodes) = nodes else { return clause::possible_values(&affinity, key) };
        let allowed = nodes.iter().filter(|node| affinity.iter().all(|one| one.is_met_by(node)));
        Some(allowed.filter_map(|node| node.labels.get(key)).collect())
    }

    /// Why a `minDomains` can never be met.
    pub(super) fn impossible_domains(&self) -> Option<String> {
        self.minimums().filter(|(constraint, _)| honours_affinity(constraint)).find_map(
            |(TopologySpreadConstraint { topology_key: key, max_skew, .. }, minimum)| {
                let mut affinity = self.affinity();
                let count = clause::possible_values(&affinity, key)?.len();
                affinity.retain(|clause| {
                    clause.source != Source::TopologyKey && clause.keys().any(|other| other == key)
                });
                (count < minimum).then(|| {
                    format!(
                        "the template's topology spread constraint has minDomains {minimum}, and {} \
                         allows {count}, so each would take {max_skew} pod(s) and no more; remove \
                         minDomains, or set nodeAffinityPolicy: Ignore",
                        clause::join(&affinity)
                    )
                })
            },
        )
    }

    /// Why a `minDomains` is not met by the nodes that there are.
    pub(super) fn missing_domains<'a>(
        &self,
        nodes: impl Iterator<Item = &'a Node> + Clone,
    ) -> Option<String> {
        self.minimums().find_map(|(constraint, minimum)| {
            let key = &constraint.topology_key;
            let mut affinity = self.affinity();
            if !honours_affinity(constraint) {
                affinity.retain(|clause| clause.source == Source::TopologyKey);
            }
            let honours_taints = constraint.node_taints_policy.as_deref() == Some("Honor");
            let is_counted = |node: &&Node| {
                affinity.iter().all(|clause| clause.is_met_by(node))
                    && (!honours_taints || repelling(node).all(|taint| self.tolerates(taint)))
            };
            let domains = nodes.clone().filter(is_counted).filter_map(|node| node.labels.get(key));
            let count = domains.collect::<BTreeSet<_>>().len();
            (count < minimum).then(|| {
                format!(
                    "the template's topology spread constraint has minDomains {minimum}, and its \
                     nodes have {count} value(s) of {key}"
                )
            })
        })
    }

    pub(super) fn minimums(&self) -> impl Iterator<Item = (&TopologySpreadConstraint, usize)> {
        let hard = self.constraints.iter().filter(|constraint| is_hard(constraint));
        hard.filter_map(|constraint| Some((constraint, constraint.min_domains?.try_into().ok()?)))
    }

    /// The clauses that decide which domains a constraint counts. Volumes are not among them.
    fn affinity(&self) -> Vec<&Clause> {
        self.clauses.iter().filter(|clause| !matches!(clause.source, Source::Volume(_))).collect()
    }
}

pub(crate) fn honours_affinity(constraint: &TopologySpreadConstraint) -> bool {
    constraint.node_affinity_policy.as_deref() != Some("Ignore")
}
