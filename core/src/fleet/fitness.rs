//! Whether a policy's spread could keep a workload's pods from running.
//!
//! Nobody has looked at this workload and this spread together, so what would be a warning on a
//! team's own spread is reason to leave the workload alone.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Candidate, Site, validation::in_template};
use crate::{
    api::Subset,
    condition::Verdict,
    json::{entries, items},
    merge,
    objects::Node,
    placement::{Fit, Needs, inject::late},
    quantity,
    spread::{Policy, Violations},
    status::conditions::unfit,
    validation,
};

/// A workload may grow. At this size the shares of any subsets show.
const ANY_SIZE: u64 = 100;

/// Why the workload must not get this spread, if it must not.
///
/// One that `has_it` already keeps it through what befalls a whole pool, which is what fallbacks are for.
pub(super) fn obstacle(
    site: &Site<'_>,
    policy: &Policy,
    workload: &Candidate,
    has_it: bool,
) -> Option<Verdict> {
    let mut wrong = validation::check_patches(&policy.subsets, Some(&workload.manifest));
    wrong.0.extend(validation::refusals(&policy.subsets, workload.template(), site.limit_ranges).0);
    if !wrong.is_empty() {
        return Some(Verdict::no(
            "InvalidPatch",
            Violations(in_template(wrong).collect()).to_string(),
        ));
    }
    let affinity = &workload.template()["spec"]["affinity"]["podAffinity"];
    if items(&affinity["requiredDuringSchedulingIgnoredDuringExecution"]).next().is_some()
        && policy.subsets.iter().any(|subset| subset.required().is_some())
    {
        let why = "Its pods must run beside others, which may be outside a subset; give it a spread of its own";
        return Some(Verdict::no("PodAffinity", why));
    }

    let pod = workload.pod().with_runtime_classes(site.runtime_classes.to_vec());
    let (nodes, mut has_any_node) = (site.nodes.iter().copied(), false);
    for (i, subset) in
        policy.subsets.iter().enumerate().filter(|(i, _)| policy.sequence.cap(*i, 1) != Some(0))
    {
        let needs = pod.needs(Some(subset));
        let of_any_pod = || Needs::of(&json!({}), Some(subset)).fit(nodes.clone());
        match needs.fit(nodes.clone()) {
            Fit::Fits | Fit::NoNodeYet { are_down: true, .. } => {
                has_any_node = true;
                let matching = nodes.clone().filter(|node| needs.matches(node));
                if let Some(lack) = lack(workload.template(), subset, matching) {
                    let why = format!(
                        "No node of subset {} has {lack} that its pods ask for",
                        subset.name
                    );
                    return Some(Verdict::no("NodesTooSmall", why));
                }
            }
            // An autoscaler may have emptied the pool.
            Fit::NoNodeYet { .. }
                if matches!(of_any_pod(), Fit::NoNodeYet { are_down: false, .. }) => {}
            Fit::Never(_)
                if has_it
                    && needs.contradiction().is_none()
                    && matches!(of_any_pod(), Fit::Never(_)) => {}
            fit => return unfit(policy, i, &fit),
        }
    }
    if !has_any_node && !has_it && !site.nodes.is_empty() {
        return Some(Verdict::no("NoMatchingNode", "No subset has a node; check their terms"));
    }
    let deadlock = validation::deadlock(policy, &pod, ANY_SIZE, site.nodes)?;
    Some(Verdict::no("TopologyConflict", deadlock))
}

/// The resource, as in `the nvidia.com/gpu`, that none of these nodes has enough of for one pod.
fn lack<'a>(
    template: &Value,
    subset: &Subset,
    nodes: impl Iterator<Item = &'a Node> + Clone,
) -> Option<String> {
    let mut pod = template.clone();
    if let Some(patch) = &subset.patch {
        let (patch, _) = late::split(patch, &pod);
        merge::apply(&mut pod, &patch).ok()?;
    }
    let mut asked = BTreeMap::<_, f64>::new();
    for resources in items(&pod["spec"]["containers"]).map(|container| &container["resources"]) {
        let amounts: BTreeMap<_, _> =
            entries(&resources["limits"]).chain(entries(&resources["requests"])).collect();
        for (name, amount) in amounts {
            *asked.entry(name.as_str()).or_default() += quantity::of(amount).unwrap_or(0.0);
        }
    }
    let is_lacking =
        |(name, amount): &(&str, f64)| !nodes.clone().any(|node| node.may_hold(name, *amount));
    asked.into_iter().find(is_lacking).map(|(name, _)| format!("the {name}"))
}
