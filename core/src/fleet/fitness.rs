//! Whether a policy's spread would harm a workload, whatever nodes there are.
//!
//! Nobody has looked at this workload and this spread together, so what would be a warning on a
//! team's own spread is reason to leave the workload alone. A lack of nodes is no such reason: a pod
//! that a subset does not take moves on by itself.

use super::{Candidate, Prerequisite, Site, validation::in_template};
use crate::{
    condition::Verdict,
    json::{entries, items},
    merge,
    placement::{Fit, UnplacedPod},
    spread::{Layout, Violations},
    status::conditions::unfit,
    validation::{self, Context},
};

/// A workload may grow. At this size the shares of any subsets show.
const ANY_SIZE: u64 = 100;

/// Why the workload must not get this spread, if it must not.
///
/// `pod` is the workload's, and `present` the generated spread that it has so far.
pub(super) fn obstacle(
    site: &Site<'_>,
    policy: &Layout,
    workload: &Candidate,
    pod: &UnplacedPod,
    present: Option<&Layout>,
) -> Option<Verdict> {
    let wrong = harmful_patches(site, policy, workload, present);
    if !wrong.is_empty() {
        let why = Violations(in_template(wrong).collect()).to_string();
        return Some(Verdict::no("InvalidPatch", why));
    }
    let affinity = &workload.template()["spec"]["affinity"]["podAffinity"];
    if items(&affinity["requiredDuringSchedulingIgnoredDuringExecution"]).next().is_some()
        && policy.subsets.iter().any(|subset| subset.required().is_some())
    {
        let why = "Its pods must run beside others, which may be outside a subset; give it a spread of its own";
        return Some(Verdict::no("PodAffinity", why));
    }
    let contradiction = |i: usize| {
        unfit(policy, i, &Fit::Never(pod.needs(Some(&policy.subsets[i])).contradiction()?))
    };
    subsets_in_use(policy)
        .find_map(contradiction)
        .map(Verdict::convert)
        .or_else(|| {
            Some(Verdict::no("InvalidSelector", validation::check_selector(&workload.manifest)?))
        })
        .or_else(|| {
            Some(Verdict::no("TopologyConflict", validation::conflict(policy, pod, ANY_SIZE)?))
        })
}

/// The subsets whose cap is above 0.
pub(super) fn subsets_in_use(policy: &Layout) -> impl Iterator<Item = usize> {
    (0..policy.subsets.len()).filter(|i| policy.sequence.cap(*i, 1) != Some(0))
}

/// The patches that would get its pods refused, or out of their Services.
fn harmful_patches(
    site: &Site<'_>,
    policy: &Layout,
    workload: &Candidate,
    present: Option<&Layout>,
) -> Violations {
    let mut wrong = validation::check_patches(&policy.subsets, Some(&workload.manifest));
    if !wrong.is_empty() {
        return wrong;
    }
    // A patch that its spread has already stays, also if the pod has outgrown a limit that it sets.
    let context = Context {
        workload: Some(&workload.manifest),
        limit_ranges: site.limit_ranges,
        stored: present.map_or(&[], |present| &present.subsets),
        ..Context::default()
    };
    wrong = validation::refusals(&policy.subsets, context);
    for (i, subset) in policy.subsets.iter().enumerate() {
        let Some(patch) = &subset.patch else { continue };
        let field = format!("spec.subsets[{i}].patch");
        for missing in Prerequisite::of(subset).filter(|one| site.missing.contains(one)) {
            let (resource, id) = missing.address("");
            let (kind, name) = (resource.kind, id.name);
            wrong.add(&field, format!("its pods will be refused: there is no {kind} {name:?}"));
        }
        let (template, mut patched) = (workload.template(), workload.template().clone());
        if merge::apply(&mut patched, patch).is_ok() {
            let labels = entries(&template["metadata"]["labels"]);
            for (key, _) in labels.filter(|(key, old)| patched["metadata"]["labels"][key] != **old)
            {
                let why =
                    format!("changes the template's label {key}, which a Service may select by");
                wrong.add(&field, why);
            }
        }
    }
    wrong
}
