//! A clause is one requirement of a pod on a node's labels. This module decides whether any node
//! could meet several clauses at once.

use std::{collections::BTreeSet, fmt};

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};

use crate::objects::{Node, meets};

/// If there are more combinations of terms than this, we stop searching and assume that a node
/// could meet some combination.
const MAX_ALTERNATIVES: usize = 1024;
/// Only this many clauses are searched for a conflicting pair, because the search is quadratic.
const MAX_PAIRED: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Clause {
    pub source: Source,
    /// A node meets the clause if it meets any one of these terms.
    pub terms: Vec<NodeSelectorTerm>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Subset,
    /// The named field of the pod's template.
    Template(&'static str),
    /// The named field, as the subset's patch sets it.
    Patch(&'static str),
    /// A hard topology spread constraint. The scheduler skips nodes that lack the constraint's key.
    TopologyKey,
    /// The volume of the named claim.
    Volume(String),
    /// The named RuntimeClass.
    RuntimeClass(String),
}

impl Clause {
    pub(crate) fn is_met_by(&self, node: &Node) -> bool {
        self.terms.iter().any(|term| node.satisfies(term))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.terms.iter().flat_map(requirements).map(|requirement| requirement.key.as_str())
    }
}

/// Finds a single clause, or else a pair, for which `is_wrong` is true, and otherwise returns all
/// the clauses. `None` if `is_wrong` is false for all the clauses together.
pub(crate) fn smallest_failing(
    clauses: &[Clause],
    is_wrong: impl Fn(&[&Clause]) -> bool,
) -> Option<Vec<&Clause>> {
    let all: Vec<_> = clauses.iter().collect();
    if !is_wrong(&all) {
        return None;
    }
    let few = &all[..all.len().min(MAX_PAIRED)];
    let singles = all.iter().map(|only| vec![*only]);
    let pairs = (0..few.len()).flat_map(|j| (0..j).map(move |i| vec![few[i], few[j]]));
    let found = singles.chain(pairs).find(|some| is_wrong(some));
    Some(found.unwrap_or(all))
}

/// Whether some node, existing or not, could meet all these clauses.
pub(crate) fn are_compatible(clauses: &[&Clause]) -> bool {
    alternatives(clauses).is_none_or(|ways| !ways.is_empty())
}

/// The values of the label `key` that a node which meets these clauses can have. `None` if the
/// clauses do not limit the label to a list, or are too many to search.
pub(crate) fn possible_values<'a>(
    clauses: &[&'a Clause],
    key: &str,
) -> Option<BTreeSet<&'a String>> {
    let mut values = BTreeSet::new();
    for way in alternatives(clauses)? {
        values.extend(listed_values(&about(&way, key))?);
    }
    Some(values)
}

/// Every combination of one term from each clause that some node could meet. `None` if there are
/// too many combinations.
fn alternatives<'a>(clauses: &[&'a Clause]) -> Option<Vec<Vec<&'a NodeSelectorRequirement>>> {
    let mut ways = vec![Vec::new()];
    for clause in clauses {
        if ways.len() * clause.terms.len() > MAX_ALTERNATIVES {
            return None;
        }
        let mut longer = Vec::new();
        // As in Kubernetes, an empty term matches nothing.
        for term in clause.terms.iter().filter(|term| requirements(term).next().is_some()) {
            for way in &ways {
                let way: Vec<_> = way.iter().copied().chain(requirements(term)).collect();
                if requirements(term).all(|new| can_be_met(&about(&way, &new.key))) {
                    longer.push(way);
                }
            }
        }
        ways = longer;
    }
    Some(ways)
}

fn about<'a>(all: &[&'a NodeSelectorRequirement], key: &str) -> Vec<&'a NodeSelectorRequirement> {
    all.iter().copied().filter(|requirement| requirement.key == key).collect()
}

/// Whether one label can meet all these requirements, which have the same key.
fn can_be_met(all: &[&NodeSelectorRequirement]) -> bool {
    if let Some(values) = listed_values(all) {
        return !values.is_empty();
    }
    if all.iter().any(|requirement| requirement.operator == "DoesNotExist") {
        return all.iter().all(|requirement| meets(None, requirement));
    }
    let bounds = |operator: &'static str| {
        let bounded = all.iter().filter(move |requirement| requirement.operator == operator);
        bounded.filter_map(|requirement| requirement.values.as_ref()?.first()?.parse::<i64>().ok())
    };
    let range = bounds("Gt").max().zip(bounds("Lt").min());
    range.is_none_or(|(low, high)| low.saturating_add(1) < high)
}

/// The values that meet all these requirements. `None` if no requirement has the operator `In`.
fn listed_values<'a>(all: &[&'a NodeSelectorRequirement]) -> Option<Vec<&'a String>> {
    let listing = all.iter().find(|requirement| requirement.operator == "In")?;
    let meets_all = |value: &&String| all.iter().all(|requirement| meets(Some(value), requirement));
    Some(listing.values.iter().flatten().filter(meets_all).collect())
}

pub(crate) fn requirements(
    term: &NodeSelectorTerm,
) -> impl Iterator<Item = &NodeSelectorRequirement> {
    term.match_expressions.iter().chain(&term.match_fields).flatten()
}

pub fn join(clauses: &[&Clause]) -> String {
    clauses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
}

/// As in `the template's nodeSelector (pool=spot)`.
impl fmt::Display for Clause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::Subset => f.write_str("its required term")?,
            Source::Template(field) => write!(f, "the template's {field}")?,
            Source::Patch(field) => write!(f, "its patch's {field}")?,
            Source::TopologyKey => f.write_str("the key of a topology spread constraint")?,
            Source::RuntimeClass(name) => write!(f, "the nodeSelector of RuntimeClass {name}")?,
            Source::Volume(claim) => write!(f, "the volume of claim {claim}")?,
        }
        let term = |term| requirements(term).map(as_selector).collect::<Vec<_>>().join(",");
        write!(f, " ({})", self.terms.iter().map(term).collect::<Vec<_>>().join(" or "))
    }
}

/// Writes a requirement as `kubectl get nodes --selector` takes it. The `Expression` of kube 5.3
/// cannot do this: it has no `Gt` or `Lt`, and it sorts the values.
fn as_selector(requirement: &NodeSelectorRequirement) -> String {
    let NodeSelectorRequirement { key, operator, values } = requirement;
    match (operator.as_str(), values.as_deref().unwrap_or_default()) {
        ("In", [value]) => format!("{key}={value}"),
        ("NotIn", [value]) => format!("{key}!={value}"),
        ("Gt", [value]) => format!("{key}>{value}"),
        ("Lt", [value]) => format!("{key}<{value}"),
        ("Exists", _) => key.clone(),
        ("DoesNotExist", _) => format!("!{key}"),
        (_, values) => format!("{key} {} ({})", operator.to_lowercase(), values.join(",")),
    }
}
