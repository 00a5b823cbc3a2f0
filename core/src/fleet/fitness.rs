//! Whether a policy's spread could keep a workload's pods from running.
//!
//! Nobody has looked at this workload and this spread together, so what would be a warning on a
//! team's own spread is reason to leave the workload alone.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Candidate, Prerequisite, Site, crowding, validation::in_template};
use crate::{
    api::Subset,
    condition::Verdict,
    json::{entries, items},
    merge,
    objects::Node,
    placement::{Fit, Needs, UnplacedPod, balance, inject::late},
    quantity,
    spread::{Policy, Spread, Violations},
    status::conditions::unfit,
    validation,
};

/// A workload may grow. At this size the shares of any subsets show.
const ANY_SIZE: u64 = 100;

/// Why the workload must not get this spread, if it must not.
///
/// One that was `given` it already keeps it through what befalls a whole pool, which is what
/// fallbacks are for, and through a shortage of nodes for as long as an autoscaler may end that.
pub(super) fn obstacle(
    site: &Site<'_>,
    policy: &Policy,
    workload: &Candidate,
    given: Option<&Spread>,
) -> Option<Verdict> {
    let wrong = harmful_patches(site, policy, workload);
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

    let with_classes =
        |template| UnplacedPod::new(template).with_runtime_classes(site.runtime_classes.to_vec());
    let mut balanced = workload.template().clone();
    if let Some(across) = policy.balance.as_ref().filter(|across| across.is_hard()) {
        balance::constrain(&mut balanced, across, "", 0);
    }
    let (own, balanced) = (with_classes(workload.template()), with_classes(&balanced));
    if let Some(unfit) = without_nodes(site, policy, (workload, &balanced), given.is_some()) {
        return Some(unfit);
    }
    let is_well = given.is_some_and(|spread| !spread.is_unready());
    let pod = if is_well { &own } else { &balanced };
    if let Some(why) = validation::conflict(policy, pod, ANY_SIZE, site.nodes) {
        return Some(Verdict::no("TopologyConflict", why));
    }
    let why = crowding::shortage(policy, (workload, &own), site.nodes).filter(|_| !is_well)?;
    Some(Verdict::no("TooFewNodes", why))
}

/// The patches that would get its pods refused, or out of their Services.
fn harmful_patches(site: &Site<'_>, policy: &Policy, workload: &Candidate) -> Violations {
    let mut wrong = validation::check_patches(&policy.subsets, Some(&workload.manifest));
    wrong.0.extend(validation::refusals(&policy.subsets, workload.template(), site.limit_ranges).0);
    let own = &workload.template()["metadata"]["labels"];
    for (i, subset) in policy.subsets.iter().enumerate() {
        let field = format!("spec.subsets[{i}].patch");
        for missing in Prerequisite::of(subset).filter(|one| site.missing.contains(one)) {
            let (resource, id) = missing.address("");
            wrong.add(
                &field,
                format!("its pods will be refused: there is no {} {:?}", resource.kind, id.name),
            );
        }
        let labels = subset.patch.iter().flat_map(|patch| entries(&patch["metadata"]["labels"]));
        for (key, _) in labels.filter(|(key, new)| own.get(key).is_some_and(|old| old != *new)) {
            wrong.add(
                &field,
                format!("changes the template's label {key}, which a Service may select by"),
            );
        }
    }
    wrong
}

/// Why some subset has no node for this pod, if that is not for an autoscaler to mend.
fn without_nodes(
    site: &Site<'_>,
    policy: &Policy,
    (workload, pod): (&Candidate, &UnplacedPod),
    has_it: bool,
) -> Option<Verdict> {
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
    (!has_any_node && !has_it && !site.nodes.is_empty()).then(|| {
        Verdict::no("NoMatchingNode", "No subset that takes pods has a node; check their terms")
    })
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
