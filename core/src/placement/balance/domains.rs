//! Whether running pods are as even over the domains of `balanceAcross` as they could be.
//!
//! The `Balanced` condition and the Rebalancer share one rule. A revision is *uneven* if one of its
//! pods could move, within its subset, to a domain that has more than `maxSkew` fewer of the
//! revision's pods. Only a domain with a usable node for that subset's pods counts as a destination.
//!
//! Each such move narrows the gap between two domains, so a series of them always ends.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde_json::{Value, json};

use super::HOSTNAME;
use crate::{
    objects::{Nodes, Pod, requirement},
    placement::{Revision, Survey, TemplateFit, inject},
    spread::Layout,
};

/// The domains that could hold a workload's pods, at one moment.
#[derive(Debug)]
pub struct Domains<'a> {
    pub(crate) key: &'a str,
    max_skew: u64,
    nodes: &'a Nodes<'a>,
    /// For each subset, the domains that could take one of its pods.
    usable: Vec<BTreeSet<&'a str>>,
}

/// The move of any one pod of a subset from one domain to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shift<'a> {
    pub subset: usize,
    pub from: &'a str,
    pub to: &'a str,
}

/// How many pods of one revision each domain has.
#[derive(Debug)]
pub(crate) struct Tally<'a> {
    domains: &'a Domains<'a>,
    total: Counts<'a>,
    by_subset: Vec<Counts<'a>>,
}

#[derive(Debug, Default)]
struct Counts<'a>(BTreeMap<&'a str, u64>);

impl<'a> Domains<'a> {
    /// `None` if the spread has no `balanceAcross`.
    pub fn new(layout: &'a Layout, template: &TemplateFit, nodes: &'a Nodes<'a>) -> Option<Self> {
        let balance = layout.balance.as_ref()?;
        let usable = |subset: usize| match template.domains(subset, nodes.all()) {
            Some(found) if !layout.subsets[subset].is_closed() => found.into_keys().collect(),
            _ => BTreeSet::new(),
        };
        Some(Self {
            key: &balance.topology_key,
            max_skew: balance.max_skew.unwrap_or(1).max(1).unsigned_abs().into(),
            nodes,
            usable: (0..layout.subsets.len()).map(usable).collect(),
        })
    }

    /// The domain of the pod's node.
    pub(crate) fn of(&self, pod: &Pod) -> Option<&'a str> {
        self.nodes.get(pod.node.as_deref()?)?.labels.get(self.key).map(String::as_str)
    }

    /// The domains that could take a pod of any subset that has pods. A domain may be listed twice.
    pub(crate) fn in_reach(&self, survey: &Survey<'_>) -> impl Iterator<Item = &'a str> {
        let used = (0..self.usable.len()).filter(|&subset| survey.members(subset).next().is_some());
        used.flat_map(|subset| &self.usable[subset]).copied()
    }

    pub(crate) fn tally(&self, revision: &Revision<'_>) -> Tally<'_> {
        let by_subset = revision.members.iter().map(|pods| self.count(pods.iter().copied()));
        Tally { domains: self, total: self.count(revision.pods()), by_subset: by_subset.collect() }
    }

    /// How many of the revision's pods must move before it is even.
    pub(crate) fn excess(&self, revision: &Revision<'_>) -> u64 {
        let (mut tally, mut moves) = (self.tally(revision), 0);
        while let Some(&shift) = tally.shifts().first() {
            tally.apply(shift);
            moves += 1;
        }
        moves
    }

    /// Whether `pods`, which include `old`, are more even once `new` has taken the place of `old`.
    pub(crate) fn gain<'pod>(
        &self,
        pods: impl Iterator<Item = &'pod Pod>,
        old: &Pod,
        new: &Pod,
    ) -> bool {
        let counts = self.count(pods);
        self.of(old).zip(self.of(new)).is_some_and(|(from, to)| counts.gap(from, to) > 1)
    }

    /// Makes a pod of this template prefer a domain. A requirement would stay on the pod for life, and
    /// keep an autoscaler from ever consolidating it into another domain.
    pub(crate) fn prefer(&self, domain: &str, template: &mut Value) {
        // Karpenter makes no node for a pod whose affinity names hosts. The anti-affinity that admission
        // adds then chooses among the emptiest nodes.
        if self.key != HOSTNAME {
            let preference = json!({"matchExpressions": [requirement(self.key, "In", [domain])]});
            let term = json!({"weight": 100, "preference": preference});
            inject::append(
                template,
                &["spec", "affinity", "nodeAffinity", inject::PREFERRED],
                &[term],
            );
        }
    }

    fn count<'pod>(&self, pods: impl Iterator<Item = &'pod Pod>) -> Counts<'a> {
        let mut counts = Counts::default();
        pods.filter_map(|pod| self.of(pod)).for_each(|domain| counts.add(domain));
        counts
    }
}

impl<'a> Tally<'a> {
    /// The moves that would make the revision more even: for each subset, one from each domain that is
    /// too full. Those that help the revision most come first, and then those that help their subset most.
    pub fn shifts(&self) -> Vec<Shift<'a>> {
        let mut shifts = Vec::new();
        for (subset, own) in self.by_subset.iter().enumerate() {
            let usable = self.domains.usable[subset].iter().copied();
            if let Some(to) = usable.min_by_key(|to| (self.total.get(to), own.get(to))) {
                shifts.extend(self.sources(subset, to).map(|from| Shift { subset, from, to }));
            }
        }
        shifts.sort_by_key(|&Shift { subset, from, to }| {
            Reverse((self.total.gap(from, to), self.by_subset[subset].gap(from, to)))
        });
        shifts
    }

    /// Whether a pod of this subset should move to this domain.
    pub fn lacks(&self, subset: usize, domain: &str) -> bool {
        self.sources(subset, domain).next().is_some()
    }

    pub fn apply(&mut self, Shift { subset, from, to }: Shift<'a>) {
        for counts in [&mut self.total, &mut self.by_subset[subset]] {
            counts.remove(from);
            counts.add(to);
        }
    }

    /// The domains that have a pod of the subset, and too many pods compared with `to`.
    fn sources(&self, subset: usize, to: &str) -> impl Iterator<Item = &'a str> {
        let occupied = self.by_subset[subset].0.iter().filter(|(_, pods)| **pods > 0);
        let domains = occupied.map(|(domain, _)| *domain);
        domains.filter(move |from| self.total.gap(from, to) > self.domains.max_skew)
    }
}

impl<'a> Counts<'a> {
    fn get(&self, domain: &str) -> u64 {
        self.0.get(domain).copied().unwrap_or(0)
    }

    /// How many more pods `from` has than `to`, or 0 if it has fewer.
    fn gap(&self, from: &str, to: &str) -> u64 {
        self.get(from).saturating_sub(self.get(to))
    }

    fn add(&mut self, domain: &'a str) {
        *self.0.entry(domain).or_default() += 1;
    }

    fn remove(&mut self, domain: &'a str) {
        self.0.entry(domain).and_modify(|pods| *pods = pods.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        objects::Node,
        placement::balance::testing::{Cluster, zone_node},
        testing::node,
    };

    fn excess(cluster: &Cluster) -> u64 {
        cluster.read(|domains, survey| domains.excess(&survey.revisions[0]))
    }

    #[test]
    fn a_revision_is_uneven_only_if_a_move_within_a_subset_would_help() {
        for (nodes, pods, expected) in [
            ("ax ay az", "ax", 0),
            ("ax", "ax ax ax", 0),
            ("ax ay az", "ax ay", 0),
            ("ax ay az", "ax ax", 1),
            ("ax ay az", "ax ax ax ax ax ax", 4),
            ("ax ay az bx by bz", "ax ay bx bx by by", 2),
            // The revision is even, although each subset is in one zone.
            ("ax ay bx by", "ax ax by by", 0),
            // Only the subset without pods has a node in `y`.
            ("ax by", "ax ax ax", 0),
            // The fullest zone has no pod of the subset that has a node in `z`.
            ("ax by bz", "ax ax ax by", 0),
            ("ax bx bz", "ax ax ax ax bx", 1),
        ] {
            assert_eq!(excess(&Cluster::new(nodes, pods)), expected, "{pods} on {nodes}");
        }
    }

    #[test]
    fn max_skew_is_allowed() {
        let with_skew = |pods| {
            let mut cluster = Cluster::new("ax ay", pods);
            cluster.spec["balanceAcross"]["maxSkew"] = json!(2);
            excess(&cluster)
        };
        assert_eq!(["ax ax", "ax ax ax"].map(with_skew), [0, 1]);
    }

    #[test]
    fn a_domain_without_a_usable_node_is_no_destination() {
        let tainted = |key| Node { taints: node("", json!({}), &[key]).taints, ..zone_node("ay") };
        for unusable in [
            tainted("node-role.kubernetes.io/control-plane"),
            tainted("dedicated"),
            tainted("karpenter.sh/disrupted"),
            tainted("node.kubernetes.io/unreachable"),
            Node { usable: false, ..zone_node("ay") },
            Node { allocatable: vec![("cpu".into(), 0.5)], ..zone_node("ay") },
        ] {
            let mut cluster = Cluster::new("ax", "ax ax ax");
            cluster.nodes.push(unusable.clone());
            assert_eq!(excess(&cluster), 0, "{unusable:?}");
        }
        let mut closed = Cluster::new("ax ay", "ax ax ax");
        closed.spec["closedSubsets"] = json!(["a"]);
        assert_eq!(excess(&closed), 0);
    }

    #[test]
    fn of_two_subsets_the_less_even_one_moves_first() {
        let cluster = Cluster::new("ax ay bx by", "ax ay bx bx bx");
        cluster.read(|domains, survey| {
            let shifts = domains.tally(&survey.revisions[0]).shifts();
            assert_eq!(shifts, [1, 0].map(|subset| Shift { subset, from: "x", to: "y" }));
        });
    }

    #[test]
    fn over_too_many_domains_nothing_is_uneven() {
        let over = |count: usize| {
            let mut cluster = Cluster::new("ax", "ax ax");
            cluster.nodes.extend((1..count).map(|zone| zone_node(&format!("a{zone}"))));
            excess(&cluster)
        };
        assert_eq!([100, 101].map(over), [1, 0]);
    }
}
