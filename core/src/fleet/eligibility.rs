//! Whether a workload is eligible for a policy's spread, whatever nodes there are.
//!
//! No person has reviewed this workload and this spread together. So whatever would be a warning on
//! a team's own spread is a reason to skip the workload. A lack of nodes is no such reason, because a
//! pod that a subset does not take moves on by itself.

use super::{Candidate, Prerequisite, Site, SkipReason, validation::in_template};
use crate::{
    condition::Verdict,
    json::{entries, items},
    merge,
    placement::{Fit, UnplacedPod},
    spread::{Layout, Violations},
    status::conditions::unfit,
    validation::{self, Context},
};

/// The replica count at which topology conflicts are judged. A workload may grow, and at this size
/// every subset has its share of the pods.
const ANY_SIZE: u64 = 100;

/// Why the workload must not get this spread, if it must not.
///
/// `pod` is the workload's pod, and `present` is the generated spread that the workload has so far.
pub(super) fn obstacle(
    site: &Site<'_>,
    layout: &Layout,
    workload: &Candidate,
    pod: &UnplacedPod,
    present: Option<&Layout>,
) -> Option<Verdict<SkipReason>> {
    let wrong = harmful_patches(site, layout, workload, present);
    if !wrong.is_empty() {
        let why = Violations(in_template(wrong).collect()).to_string();
        return Some(Verdict::no(SkipReason::InvalidPatch, why));
    }
    let affinity = &workload.template()["spec"]["affinity"]["podAffinity"];
    if items(&affinity["requiredDuringSchedulingIgnoredDuringExecution"]).next().is_some()
        && layout.subsets.iter().any(|subset| subset.required().is_some())
    {
        let why = "Its pods must run beside others, which may be outside a subset; give it a spread of its own";
        return Some(Verdict::no(SkipReason::PodAffinity, why));
    }
    let contradiction = |i: usize| {
        let fit = Fit::Never(pod.needs(Some(&layout.subsets[i])).contradiction()?);
        Some(Verdict::no(SkipReason::SubsetCannotFit, unfit(layout, i, &fit)?.message))
    };
    subsets_in_use(layout)
        .find_map(contradiction)
        .or_else(|| {
            let why = validation::check_selector(&workload.manifest)?;
            Some(Verdict::no(SkipReason::InvalidSelector, why))
        })
        .or_else(|| {
            Some(Verdict::no(
                SkipReason::TopologyConflict,
                validation::conflict(layout, pod, ANY_SIZE)?,
            ))
        })
}

/// The subsets whose cap is above 0.
pub(super) fn subsets_in_use(layout: &Layout) -> impl Iterator<Item = usize> {
    (0..layout.subsets.len()).filter(|i| layout.sequence.cap(*i, 1) != Some(0))
}

/// The patches that would get the workload's pods refused, or take them out of their Services.
fn harmful_patches(
    site: &Site<'_>,
    layout: &Layout,
    workload: &Candidate,
    present: Option<&Layout>,
) -> Violations {
    let mut wrong = validation::check_patches(&layout.subsets, Some(&workload.manifest));
    if !wrong.is_empty() {
        return wrong;
    }
    // A patch that the workload's spread has already is accepted, even if the pod has since
    // outgrown a limit that the patch sets.
    let context = Context {
        workload: Some(&workload.manifest),
        limit_ranges: site.limit_ranges,
        stored: present.map_or(&[], |present| &present.subsets),
        ..Context::default()
    };
    wrong = validation::refusals(&layout.subsets, context);
    for (i, subset) in layout.subsets.iter().enumerate() {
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
