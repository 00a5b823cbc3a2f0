//! Which changes to nodes can change what a spread reports or does.
//!
//! In a large cluster nodes come and go all the time, and few of those changes concern a given
//! spread. For each subset we remember one *example node* that admits the subset's pods. As long as
//! that node is unchanged, the subset is known to have a node, whatever happens to the others. Under
//! `balanceAcross` the same is done for each of the subset's domains.

use std::{collections::BTreeSet, sync::Arc};

use super::{Needs, TemplateFit, clause::Clause};
use crate::{objects::Node, spread::stable_hash};

#[derive(Default)]
pub struct NodeInterest {
    /// The sorted hashes of the names of the example nodes and of the nodes that run the spread's
    /// pods.
    watched: Vec<u64>,
    /// For each subset, the name of a node that admits the subset's pods, if there is such a node.
    example_nodes: Vec<Option<String>>,
    /// For each subset without an example node, the clauses that a node must meet to make a
    /// difference to that subset.
    unmet: Vec<Vec<Clause>>,
    /// The needs of the subsets that are waiting for another node, so that any node which starts or
    /// stops admitting their pods matters.
    awaited: Vec<Needs>,
    /// The labels whose values a `minDomains` counts.
    domain_keys: Vec<String>,
    lacks_domains: bool,
    /// Under `balanceAcross`, the domains that are known to have a node for a subset.
    balanced: Vec<KnownDomains>,
}

struct KnownDomains {
    template: Arc<TemplateFit>,
    subset: usize,
    names: Vec<String>,
}

impl KnownDomains {
    fn are_extended_by(&self, node: &Node) -> bool {
        let domain = self.template.domain(self.subset, node);
        domain.is_some_and(|domain| self.names.iter().all(|known| known != domain))
    }
}

/// A node before and after a change. `old` is `None` if the node was added, and `new` is `None` if
/// it was deleted.
pub struct NodeChange<'a> {
    name: u64,
    old: Option<&'a Node>,
    new: Option<&'a Node>,
}

impl<'a> NodeChange<'a> {
    pub fn new(old: Option<&'a Node>, new: Option<&'a Node>) -> Self {
        Self { name: old.or(new).map_or(0, |node| stable_hash(&node.id.name)), old, new }
    }
}

impl NodeInterest {
    /// Recomputes the interest, keeping each example node that still admits its subset's pods.
    /// `hosts` are the names of the nodes that run the spread's pods. `awaited` has the indices of
    /// the subsets that are waiting for another node.
    ///
    /// `seed` makes different spreads choose different example nodes, so that the loss of one node
    /// does not wake every spread.
    pub fn renew<'a, 'b>(
        &mut self,
        (template, awaited): (&Arc<TemplateFit>, &BTreeSet<usize>),
        hosts: impl Iterator<Item = &'b str>,
        (nodes, node): (impl Iterator<Item = &'a Node> + Clone, impl Fn(&str) -> Option<&'a Node>),
        seed: u64,
    ) {
        let mut former = std::mem::take(self).example_nodes.into_iter();
        for needs in &template.needs {
            let stays = |name: &String| node(name).is_some_and(|node| needs.admits(node));
            let example = former.next().flatten().filter(stays).or_else(|| {
                let admitting = nodes.clone().filter(|node| needs.admits(node));
                let rank = |node: &&Node| stable_hash(&node.id.name) ^ seed;
                admitting.min_by_key(rank).map(|node| node.id.name.clone())
            });
            if example.is_none() {
                let culprits = needs.culprits(nodes.clone());
                let unmet = culprits.unwrap_or_else(|| needs.clauses.iter().collect());
                self.unmet.push(unmet.into_iter().cloned().collect());
            } else if needs.minimums().next().is_some() {
                self.domain_keys.extend(needs.minimums().map(|(one, _)| one.topology_key.clone()));
                self.lacks_domains |= needs.missing_domains(nodes.clone()).is_some();
            }
            self.example_nodes.push(example);
        }
        let of_domains = self.note_domains(template, nodes, seed);
        let example_nodes = self.example_nodes.iter().flatten().chain(of_domains);
        let example_nodes = example_nodes.map(|name| stable_hash(name));
        let watched: BTreeSet<_> = hosts.map(stable_hash).chain(example_nodes).collect();
        self.watched = watched.into_iter().collect();
        self.awaited = awaited.iter().map(|subset| template.needs[*subset].clone()).collect();
    }

    /// Notes each subset's domains of `balanceAcross`, and returns the names of their example nodes.
    fn note_domains<'a>(
        &mut self,
        template: &Arc<TemplateFit>,
        nodes: impl Iterator<Item = &'a Node> + Clone,
        seed: u64,
    ) -> Vec<&'a String> {
        let start = seed.checked_rem(nodes.clone().count() as u64).unwrap_or(0) as usize;
        let rotated = nodes.clone().skip(start).chain(nodes.take(start));
        let mut examples = Vec::new();
        for subset in 0..template.needs.len() {
            let Some(found) = template.domains(subset, rotated.clone()) else { continue };
            examples.extend(found.values().map(|&node| &node.id.name));
            let names = found.into_keys().map(String::from).collect();
            self.balanced.push(KnownDomains { template: template.clone(), subset, names });
        }
        examples
    }

    pub fn is_touched_by(&self, change: &NodeChange<'_>) -> bool {
        let sides = [change.old, change.new];
        let nodes = || sides.iter().flatten();
        let meets = |all: &[Clause]| nodes().any(|node| all.iter().all(|one| one.is_met_by(node)));
        let differs = |needs: &Needs| {
            let [before, after] = sides.map(|side| side.is_some_and(|node| needs.admits(node)));
            before != after
        };
        // A domain cannot be lost when a node is added or only loses a taint.
        let may_lose = |old: &Node| {
            change.new.is_none_or(|new| {
                new.labels != old.labels || !new.taints.iter().all(|one| old.taints.contains(one))
            })
        };
        let has_domain = |key: &String| nodes().any(|node| node.labels.contains_key(key));
        self.watched.binary_search(&change.name).is_ok()
            || self.unmet.iter().any(|clauses| meets(clauses))
            || self.awaited.iter().any(differs)
            || change
                .new
                .is_some_and(|new| self.balanced.iter().any(|one| one.are_extended_by(new)))
            || (self.domain_keys.iter().any(has_domain)
                && (self.lacks_domains || change.old.is_some_and(may_lose)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        placement::{Fit, UnplacedPod},
        spread::Layout,
    };

    type Nodes = BTreeMap<String, Node>;

    fn template(spec: Value, balance: Value) -> Arc<TemplateFit> {
        let subset = |pool| {
            let term =
                json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]});
            json!({"name": pool, "requiredNodeSelectorTerm": term})
        };
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
        let spread = json!({"targetRef": target, "balanceAcross": balance, "subsets": (["0", "1"].map(subset))});
        let layout = Layout::new(from_value(spread).unwrap()).unwrap();
        let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": spec});
        Arc::new(TemplateFit::new(&layout, &pod, UnplacedPod::new(&pod), &[]))
    }

    fn node(name: u32, (pool, zone, taint): (u8, u8, usize)) -> Node {
        let labels = json!({"pool": pool.to_string(), "zone": zone.to_string()});
        let key = ["node.kubernetes.io/not-ready", "dedicated"].get(taint);
        let taints = Vec::from_iter(key.map(|key| json!({"key": key, "effect": "NoSchedule"})));
        let metadata = json!({"name": name.to_string(), "labels": labels});
        let node = from_value(json!({"metadata": metadata, "spec": {"taints": taints}}));
        Node { usable: taint != 0, ..node.unwrap() }
    }

    fn interest(template: &Arc<TemplateFit>, awaited: &[usize], nodes: &Nodes) -> NodeInterest {
        let (mut interest, awaited) = (NodeInterest::default(), awaited.iter().copied().collect());
        let nodes = (nodes.values(), |name: &str| nodes.get(name));
        interest.renew((template, &awaited), ["7"].into_iter(), nodes, 0);
        interest
    }

    #[test]
    fn a_joining_node_touches_only_a_spread_that_waits_for_it() {
        let template = template(json!({}), Value::Null);
        let touched = |pools: &[u8], awaited: &[usize], (name, pool)| {
            let nodes = pools.iter().map(|pool| node((*pool).into(), (*pool, 0, 2)));
            let nodes = nodes.map(|node| (node.id.name.clone(), node)).collect();
            let new = node(name, (pool, 0, 2));
            interest(&template, awaited, &nodes).is_touched_by(&NodeChange::new(None, Some(&new)))
        };
        assert!(!touched(&[0, 1], &[], (9, 0)) && touched(&[0, 1], &[], (7, 0)));
        assert!(!touched(&[0], &[], (9, 0)) && touched(&[0], &[], (9, 1)));
        assert!(!touched(&[0, 1], &[1], (9, 0)) && touched(&[0, 1], &[1], (9, 1)));
    }

    #[test]
    fn under_balance_across_a_joining_node_matters_only_as_the_first_of_its_domain() {
        let template = template(json!({}), json!({"topologyKey": "zone"}));
        let nodes = [node(0, (0, 0, 2)), node(1, (1, 0, 2)), node(2, (1, 1, 2))];
        let interest =
            interest(&template, &[], &nodes.map(|one| (one.id.name.clone(), one)).into());
        let touches = |state| interest.is_touched_by(&NodeChange::new(None, Some(&node(9, state))));
        let (first, second, tainted) = ((0, 1, 2), (1, 1, 2), (0, 1, 1));
        assert_eq!([first, second, tainted].map(touches), [true, false, false]);
    }

    proptest! {
        #[test]
        fn no_fit_and_no_domain_changes_unnoticed(
            changes in prop::collection::vec((0..5u32, prop::option::of((0..3u8, 0..2u8, 0..4usize))), 1..30),
            variant in 0..3usize,
            is_balanced: bool,
        ) {
            let constraint = json!({
                "topologyKey": "zone", "maxSkew": 1, "minDomains": 2, "nodeTaintsPolicy": "Honor",
                "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}},
            });
            let specs = [json!({}), json!({"nodeSelector": {"zone": "1"}}), json!({"topologySpreadConstraints": [constraint]})];
            let balance = json!(is_balanced.then(|| json!({"topologyKey": "zone"})));
            let (template, mut nodes) = (template(specs[variant].clone(), balance), Nodes::new());
            // The words for a subset that no node matches may lag while the cluster shrinks.
            let fits = |nodes: &Nodes| Vec::from_iter(template.fits(nodes.values()).into_iter().map(|fit| match fit {
                Fit::NoNodeYet { are_down: false, .. } => None,
                fit => Some(fit),
            }));
            let domains = |nodes: &Nodes| [0, 1].map(|subset| {
                Vec::from_iter(template.domains(subset, nodes.values()).unwrap_or_default().into_keys().map(String::from))
            });
            let read = |nodes: &Nodes| (fits(nodes), domains(nodes));
            let (mut known, mut interest_now) = (read(&nodes), interest(&template, &[], &nodes));
            for (name, state) in changes {
                let old = nodes.remove(&name.to_string());
                nodes.extend(state.map(|state| (name.to_string(), node(name, state))));
                if interest_now.is_touched_by(&NodeChange::new(old.as_ref(), nodes.get(&name.to_string()))) {
                    (known, interest_now) = (read(&nodes), interest(&template, &[], &nodes));
                }
                prop_assert_eq!(&known, &read(&nodes));
            }
        }
    }
}
