//! Keeping a workload's topology spread through a move.
//!
//! The scheduler cannot do this for us. It counts the old pod although that pod is about to go, and it
//! counts only the zones that the new pod's subset has.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::{
    objects::{Node, Nodes, Pod, requirement},
    placement::{
        TemplateFit,
        balance::HOSTNAME,
        fit::{honours_affinity, is_hard},
        inject,
    },
    spread::Layout,
};

/// The rules on zones, or on other topology domains, that the workload meets at present.
#[derive(Debug, Default)]
pub struct Zones<'a> {
    rules: Vec<Rule<'a>>,
}

#[derive(Debug)]
struct Rule<'a> {
    key: &'a str,
    max_skew: u64,
    is_hard: bool,
    nodes: &'a Nodes<'a>,
    /// How many pods each domain has.
    pods: BTreeMap<&'a str, u64>,
    /// For each subset, the domains in which it has a node.
    present: Vec<BTreeSet<&'a str>>,
    /// For each subset that names its domains, the only domains in which it can ever have a node.
    possible: Vec<Option<BTreeSet<&'a String>>>,
}

/// What moving a pod to a subset would do to the rules, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outlook {
    Keeps,
    /// Only a soft rule suffers.
    BreaksSoftRule,
    /// A hard rule is kept only if the subset gets a node in another domain.
    NeedsNode,
    BreaksHardRule,
}

impl<'a> Zones<'a> {
    /// Takes the rules from the template's constraints and from `balanceAcross`, and counts these pods.
    /// Replacements that have not joined are not counted.
    pub fn new(
        layout: &'a Layout,
        template: &'a TemplateFit,
        nodes: &'a Nodes<'a>,
        pods: &[&Pod],
    ) -> Self {
        let needs = template.unplaced();
        let rule = |key: &'a str, skew: i32, is_hard, is_counted: &dyn Fn(&Node) -> bool| {
            let domain = |node: &'a Node| node.labels.get(key).map(String::as_str);
            // A node that is being drained will soon be gone, so it does not count as a hostname
            // domain. Its zone still counts.
            let counted = nodes
                .all()
                .filter(|node| is_counted(node) && (key != HOSTNAME || node.is_in_service(&[])));
            let mut counts: BTreeMap<_, _> =
                counted.filter_map(domain).map(|name| (name, 0)).collect();
            let staying = pods.iter().filter(|pod| pod.is_active() && pod.replaces().is_none());
            for name in staying.filter_map(|pod| domain(nodes.get(pod.node.as_deref()?)?)) {
                counts.entry(name).and_modify(|count| *count += 1);
            }
            let present = |subset| {
                nodes
                    .all()
                    .filter(|node| template.would_take(Some(subset), node))
                    .filter_map(domain)
                    .collect()
            };
            Rule {
                key,
                max_skew: skew.unsigned_abs().into(),
                is_hard,
                nodes,
                pods: counts,
                present: (0..layout.subsets.len()).map(present).collect(),
                possible: template.needs.iter().map(|needs| needs.domains(key, None)).collect(),
            }
        };
        let own = needs.constraints().iter().map(|one| {
            let honours_taints = one.node_taints_policy.as_deref() == Some("Honor");
            rule(&one.topology_key, one.max_skew, is_hard(one), &|node| {
                (!honours_affinity(one) || needs.matches(node))
                    && (!honours_taints || needs.admits(node))
            })
        });
        let balance = layout.balance.iter().map(|one| {
            rule(&one.topology_key, one.max_skew.unwrap_or(1), one.is_hard(), &|node| {
                one.is_hard() || template.needs.iter().any(|needs| needs.matches(node))
            })
        });
        let holds = |rule: &Rule<'_>| skew(rule.pods.values().copied()) <= rule.max_skew;
        Self { rules: own.chain(balance).filter(holds).collect() }
    }

    pub(super) fn outlook(&self, pod: &Pod, to: usize) -> Outlook {
        let of = |rule: &Rule<'_>| {
            let barred = rule.barred(pod);
            let can_have = |names: &BTreeSet<&String>| {
                names.iter().any(|name| !barred.contains(name.as_str()))
            };
            match rule.is_hard {
                _ if !rule.present[to].is_subset(&barred) => Outlook::Keeps,
                false => Outlook::BreaksSoftRule,
                true if rule.possible[to].as_ref().is_none_or(can_have) => Outlook::NeedsNode,
                true => Outlook::BreaksHardRule,
            }
        };
        self.rules.iter().map(of).max().unwrap_or(Outlook::Keeps)
    }

    /// Whether every hard rule is still met once the new pod has taken the old pod's place.
    pub(super) fn allow(&self, old: &Pod, new: &Pod) -> bool {
        let mut hard = self.rules.iter().filter(|rule| rule.is_hard);
        hard.all(|rule| rule.domain(new).is_none_or(|name| !rule.barred(old).contains(name)))
    }

    /// Whether there is a hard rule to keep. Each move then changes where the next replacement may go.
    pub(super) fn are_binding(&self) -> bool {
        self.rules.iter().any(|rule| rule.is_hard)
    }

    /// Keeps the replacement of `old`, which is made from this template, out of the domains where it
    /// would break a rule. Returns whether it must stay out of any.
    pub fn restrict(&self, old: &Pod, template: &mut Value) -> bool {
        let mut is_pinned = false;
        // Karpenter makes no node for a pod whose affinity names hosts.
        for rule in self.rules.iter().filter(|rule| rule.key != HOSTNAME) {
            let barred = rule.barred(old);
            if barred.is_empty() {
                continue;
            }
            let outside = [requirement(rule.key, "NotIn", barred)];
            if !rule.is_hard {
                let term = json!({"weight": 100, "preference": {"matchExpressions": outside}});
                inject::append(
                    template,
                    &["spec", "affinity", "nodeAffinity", inject::PREFERRED],
                    &[term],
                );
                continue;
            }
            is_pinned = true;
            for term in inject::required_terms(template) {
                inject::append(term, &["matchExpressions"], &outside);
            }
            // The scheduler now sees fewer domains, and would find no node for that reason.
            let constraints = template.pointer_mut("/spec/topologySpreadConstraints");
            let constraints = constraints.and_then(Value::as_array_mut).into_iter().flatten();
            for constraint in constraints.filter(|one| one["topologyKey"] == rule.key) {
                crate::json::remove(constraint, "minDomains");
            }
        }
        is_pinned
    }
}

impl<'a> Rule<'a> {
    fn domain(&self, pod: &Pod) -> Option<&'a str> {
        self.nodes.get(pod.node.as_deref()?)?.labels.get(self.key).map(String::as_str)
    }

    /// The domains in which a pod that takes this one's place would break the rule.
    fn barred(&self, old: &Pod) -> BTreeSet<&'a str> {
        let mut left = self.pods.clone();
        if let Some(count) = self.domain(old).and_then(|name| left.get_mut(name)) {
            *count = count.saturating_sub(1);
        }
        // Domains with the same number of pods give the same answer, so each distinct number is tried
        // only once.
        let breaks = |count: &u64| {
            let mut after = Vec::from_iter(left.values().copied());
            after.iter_mut().filter(|other| *other == count).take(1).for_each(|own| *own += 1);
            skew(after.into_iter()) > self.max_skew
        };
        let bad: BTreeSet<_> =
            BTreeSet::from_iter(left.values().copied()).into_iter().filter(breaks).collect();
        left.iter().filter(|(_, count)| bad.contains(count)).map(|(name, _)| *name).collect()
    }
}

fn skew(counts: impl Iterator<Item = u64> + Clone) -> u64 {
    counts.clone().max().unwrap_or(0) - counts.min().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::{
        placement::UnplacedPod,
        testing::{pod, spread_of, term},
    };

    fn template(when: &str) -> Value {
        let rule = json!({"topologyKey": "zone", "maxSkew": 1, "minDomains": 3, "whenUnsatisfiable": when, "labelSelector": {}});
        json!({"metadata": {"labels": {"app": "web"}}, "spec": {"topologySpreadConstraints": [rule]}})
    }

    /// Zones `x`, `y` and `z` have a node of their name, and a pod for each letter of `pods`. Subset
    /// 0 has a node in `y`, and subset 1 is zone `y`.
    fn with_zones<T>(when: &str, pods: &str, read: impl Fn(&Zones<'_>, &[Pod]) -> T) -> T {
        let node = |zone: &str| {
            let labels = json!({"zone": zone, "pool": if zone == "y" { "spot" } else { "other" }});
            from_value::<Node>(json!({"metadata": {"name": zone, "labels": labels}})).unwrap()
        };
        let subset = |name, term| json!({"name": name, "requiredNodeSelectorTerm": term});
        let spread =
            spread_of(json!([subset("a", term("pool", "spot")), subset("b", term("zone", "y"))]));
        let (layout, template, nodes) =
            (spread.in_force().unwrap(), template(when), ["x", "y", "z"].map(node));
        let template = TemplateFit::new(layout, &template, UnplacedPod::new(&template), &[]);
        let pods = Vec::from_iter(
            pods.chars().map(|zone| Pod { node: Some(zone.into()), ..pod("p", "c") }),
        );
        read(&Zones::new(layout, &template, &Nodes::new(&nodes), &Vec::from_iter(&pods)), &pods)
    }

    #[test]
    fn only_a_rule_that_holds_restricts_a_move() {
        use Outlook::*;
        for (when, pods, expected) in [
            ("DoNotSchedule", "xyz", [NeedsNode, BreaksHardRule]),
            ("DoNotSchedule", "yxz", [Keeps, Keeps]),
            ("DoNotSchedule", "xxyz", [Keeps, Keeps]),
            ("DoNotSchedule", "xxxy", [Keeps, Keeps]),
            ("ScheduleAnyway", "xyz", [BreaksSoftRule, BreaksSoftRule]),
        ] {
            let found =
                with_zones(when, pods, |zones, pods| [0, 1].map(|to| zones.outlook(&pods[0], to)));
            assert_eq!(found, expected, "{when} {pods}");
        }
        let allowed =
            |zones: &Zones<'_>, pods: &[Pod]| [0, 1].map(|new| zones.allow(&pods[0], &pods[new]));
        assert_eq!(with_zones("DoNotSchedule", "xyz", allowed), [true, false]);
        assert_eq!(with_zones("ScheduleAnyway", "xyz", allowed), [true, true]);
    }

    #[test]
    fn a_replacement_is_kept_out_of_the_zones_that_it_would_overfill() {
        let pinned = |when, pods| {
            with_zones(when, pods, |zones, pods| {
                let mut template = template(when);
                (zones.restrict(&pods[0], &mut template), template["spec"].to_string())
            })
        };
        let others = r#"{"key":"zone","operator":"NotIn","values":["y","z"]}"#;
        let (is_pinned, spec) = pinned("DoNotSchedule", "xyz");
        assert!(is_pinned && spec.contains(others) && !spec.contains("minDomains"), "{spec}");
        let (is_pinned, spec) = pinned("ScheduleAnyway", "xyz");
        assert!(!is_pinned && spec.contains(others) && !spec.contains("required"), "{spec}");
        assert!(!pinned("DoNotSchedule", "xxyz").1.contains("affinity"));
    }
}
