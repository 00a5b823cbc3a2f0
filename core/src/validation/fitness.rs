//! Warnings about subsets whose pods might find no node.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::TopologySpreadConstraint;
use serde::Deserialize;
use serde_json::Value;

use super::{Context, template_of};
use crate::{
    api::Subset,
    condition::name_list,
    objects::{Node, Workload},
    placement::{
        Fit, Needs, UnplacedPod,
        balance::{self, HOSTNAME},
        fit::{honours_affinity, is_hard},
    },
    spread::{Layout, Violations},
};

pub fn warn(layout: &Layout, context: Context<'_>, found: &mut Violations) {
    let template = context.workload.and_then(template_of).unwrap_or(&Value::Null);
    let pod = UnplacedPod::new(template).with_runtime_classes(context.runtime_classes.to_vec());
    let needs = |one| pod.needs(Some(one)).with_volumes(context.claims);
    let needs: Vec<_> = layout.subsets.iter().map(needs).collect();
    let mut can_fit = true;
    for (i, (needs, Subset { name, .. })) in needs.iter().zip(&layout.subsets).enumerate() {
        let fit = context.nodes.map(|nodes| needs.fit(nodes.iter()));
        let message = match (needs.contradiction(), fit) {
            (Some(why), _) => {
                can_fit = false;
                format!(
                    "no pod can run in subset {name:?}: {why}. Until one of them is changed, its \
                     pods go to other subsets or start unplaced"
                )
            }
            (_, Some(Fit::NoNodeYet { why, .. })) => format!(
                "no node matches subset {name:?}: {why}; its pods stay pending until one does"
            ),
            _ => continue,
        };
        found.add(format!("spec.subsets[{i}]"), message);
    }

    if !can_fit {
        return;
    }
    let unplaced = pod.needs(None);
    // Skip constraints over hostnames. They are meant to spread pods over whichever nodes the pod
    // may use, so a subset does not defeat them.
    let rules = unplaced.constraints().iter().filter(|rule| rule.topology_key != HOSTNAME);
    for rule in rules {
        let message = if honours_affinity(rule) {
            narrowed(layout, &needs, &unplaced, rule, context.nodes)
        } else {
            let size = context.workload.and_then(|target| Workload::deserialize(target).ok());
            blocked(layout, &needs, rule, size.map_or(0, |target| target.size), context.nodes)
        };
        if let Some(message) = message {
            found.add("spec.subsets", message);
        }
    }
}

/// Explains why one of the pod's hard topology spread constraints would leave pods pending at this
/// size, or would no longer be enforced. This function looks only at the subsets' terms, not at
/// nodes.
pub fn conflict(layout: &Layout, pod: &UnplacedPod, size: u64) -> Option<String> {
    let unplaced = pod.needs(None);
    unplaced.constraints().iter().filter(|rule| is_hard(rule)).find_map(|rule| {
        let is_confined = layout.subsets.iter().any(|subset| subset.required().is_some());
        if rule.topology_key == HOSTNAME {
            return (is_confined && !honours_affinity(rule)).then(|| {
                "the template's topology spread constraint keeps pods even over all nodes, also \
                 those that their subset does not allow; remove its nodeAffinityPolicy: Ignore"
                    .into()
            });
        }
        let needs: Vec<_> = layout.subsets.iter().map(|subset| pod.needs(Some(subset))).collect();
        let key = &rule.topology_key;
        let domains: Option<Vec<_>> = needs.iter().map(|one| one.domains(key, None)).collect();
        // If every subset lists its domains, and together they list more than one, the spread can
        // do the constraint's job. There is then a conflict only if the shape itself violates the
        // constraint.
        if domains.is_some_and(|all| BTreeSet::from_iter(all.into_iter().flatten()).len() > 1) {
            return blocked(layout, &needs, rule, size, None);
        }
        let narrows = |needs: &Needs| needs.domains(key, None) != unplaced.domains(key, None);
        let name = &layout.subsets[needs.iter().position(narrows)?].name;
        honours_affinity(rule).then(|| {
            format!(
                "subset {name:?} allows only some values of {key}, and the pod's topology spread \
                 constraint counts no others, so it will not hold"
            )
        })
    })
}

pub(crate) fn warn_of_balance(layout: &Layout, context: Context<'_>, found: &mut Violations) {
    let Some(across) = &layout.balance else { return };
    let (key, field) = (&across.topology_key, "spec.balanceAcross");
    let template = context.workload.and_then(template_of).unwrap_or(&Value::Null);
    if balance::has_own(template, across) {
        let message = format!(
            "the template has such a constraint on {key}, and a pod can have no second, so the \
             template's is used; give it nodeAffinityPolicy: Ignore, or remove it"
        );
        found.add(field, message);
    }
    let Some(nodes) = context.nodes else { return };
    let all: BTreeSet<_> = nodes.iter().filter_map(|node| node.labels.get(key)).collect();
    if all.is_empty() {
        return found.add(field, format!("no node has the label {key}; check its spelling"));
    }
    if !across.is_hard() {
        return;
    }
    for subset in &layout.subsets {
        let needs = Needs::of(template, Some(subset));
        let own = needs.domains(key, context.nodes).unwrap_or_default();
        if let Some(lacking) = all.difference(&own).next() {
            let message = format!(
                "subset {:?} has no node in {lacking}, so its pods wait whenever that has the \
                 fewest; use whenUnsatisfiable: ScheduleAnyway",
                subset.name
            );
            found.add(field, message);
        }
    }
}

/// Warns if a subset's term makes one of the template's constraints count only some of its domains.
fn narrowed(
    layout: &Layout,
    needs: &[Needs],
    unplaced: &Needs,
    rule: &TopologySpreadConstraint,
    nodes: Option<&[Node]>,
) -> Option<String> {
    let key = &rule.topology_key;
    let all = unplaced.domains(key, nodes);
    let narrows = |(subset, needs): &(&Subset, &Needs)| {
        subset.required().is_some()
            && needs.constraints().contains(rule)
            && (nodes.is_none() || needs.domains(key, nodes) != all)
    };
    let subsets = layout.subsets.iter().zip(needs).filter(narrows);
    let names = name_list(subsets.map(|(subset, _)| subset.name.as_str()));
    (!names.is_empty()).then(|| {
        format!(
            "the template's topology spread constraint on {key} counts only the nodes that a pod's \
             subset allows, so the term of {names} narrows it. To keep it over all nodes, give it \
             nodeAffinityPolicy: Ignore and whenUnsatisfiable: ScheduleAnyway; if the subsets \
             stand for it, remove it"
        )
    })
}

/// Warns if the declared shape cannot satisfy a hard constraint over all domains.
fn blocked(
    layout: &Layout,
    needs: &[Needs],
    rule: &TopologySpreadConstraint,
    size: u64,
    nodes: Option<&[Node]>,
) -> Option<String> {
    let (key, shape) = (&rule.topology_key, layout.sequence.shape(size));
    let domains: Vec<_> = needs.iter().map(|one| one.domains(key, nodes)).collect::<Option<_>>()?;
    let mut all: BTreeSet<_> = domains.iter().flatten().copied().collect();
    all.extend(nodes.into_iter().flatten().filter_map(|node| node.labels.get(key)));
    let subsets = || domains.iter().zip(&shape).enumerate();
    let most_possible = |domain: &String| -> u64 {
        subsets().filter(|(_, (own, _))| own.contains(domain)).map(|(_, (_, pods))| pods).sum()
    };
    let (emptiest, at_most) =
        all.into_iter().map(|one| (one, most_possible(one))).min_by_key(|(_, n)| *n)?;
    let (subset, at_least) = subsets()
        .filter(|(i, (own, _))| !own.is_empty() && needs[*i].constraints().contains(rule))
        .map(|(i, (own, pods))| (i, pods.div_ceil(own.len() as u64)))
        .max_by_key(|(_, pods)| *pods)?;
    let max_skew = if is_hard(rule) { u64::try_from(rule.max_skew).ok() } else { None }?;
    (at_least > at_most + max_skew).then(|| {
        let effect = if honours_affinity(rule) { "it will not hold" } else { "pods will stay pending" };
        format!(
            "at {size} replicas subset {:?} needs {at_least} pods in one {key} while {emptiest} can \
             have {at_most}, and the pod's topology spread constraint has maxSkew {max_skew}, \
             so {effect}; give it whenUnsatisfiable: ScheduleAnyway",
            layout.subsets[subset].name
        )
    })
}
