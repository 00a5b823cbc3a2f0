//! The patches that cannot work.
//!
//! Such a patch is refused when it is written. If the patch is already stored, it causes only a
//! warning, so that its spread can still be paused, resized, or repaired one subset at a time.

use serde_json::Value;

use super::{Context, flaws, patch, surprises, template_of};
use crate::{api::Subset, merge, placement::inject::late, spread::Violations};

/// The faults in these subsets' patches, except for the faults that an unchanged patch in
/// `context.stored` already has.
pub fn refusals(subsets: &[Subset], context: Context<'_>) -> Violations {
    by_subset(subsets, |subset| {
        let mut found = faults(subset, context);
        let is_unchanged = |old: &&Subset| old.name == subset.name && old.patch == subset.patch;
        if !found.is_empty()
            && let Some(old) = context.stored.iter().find(is_unchanged)
        {
            let known = faults(old, context);
            found.retain(|fault| !known.contains(fault));
        }
        found
    })
}

/// The patches that cannot be merged into this workload's pods, or that take those from their owner.
pub(crate) fn check_patches(subsets: &[Subset], workload: Option<&Value>) -> Violations {
    by_subset(subsets, |subset| Vec::from_iter(patch_error(subset, workload)))
}

/// Runs `find` on each subset, and reports its messages under the field of that subset's patch.
pub(super) fn by_subset(subsets: &[Subset], find: impl Fn(&Subset) -> Vec<String>) -> Violations {
    let mut all = Violations::default();
    for (i, subset) in subsets.iter().enumerate() {
        for message in find(subset) {
            all.add(format!("spec.subsets[{i}].patch"), message);
        }
    }
    all
}

/// Every reason why a subset's patch cannot work.
pub(super) fn faults(subset: &Subset, context: Context<'_>) -> Vec<String> {
    let Some(patch) = &subset.patch else { return Vec::new() };
    let mut found = invalid_pods(subset, context);
    if found.is_empty() {
        let template = context.workload.and_then(template_of);
        found.extend(surprises::without_effect(subset, patch, template.unwrap_or(&patch::blank())));
    }
    found
}

/// Why a subset's patch leaves no pod that the API server and the pod's owner would accept.
pub(super) fn invalid_pods(subset: &Subset, context: Context<'_>) -> Vec<String> {
    let Some(patch) = &subset.patch else { return Vec::new() };
    if let Some(why) = patch_error(subset, context.workload) {
        return vec![why];
    }
    let patched = |mut pod: Value, patch: &Value| merge::apply(&mut pod, patch).ok().map(|()| pod);
    // The patch is also tried alone, since it may name a container that a later webhook injects.
    let alone = patched(patch::blank(), patch).unwrap_or_default();
    let mut found = flaws::of(&alone, flaws::Known::Part);
    if let Some(template) = context.workload.and_then(template_of)
        && let Some(pod) = patched(template.clone(), &late::split(patch, template).0)
    {
        let whole = flaws::Known::Whole { limit_ranges: context.limit_ranges };
        let known = [flaws::of(template, whole), found.clone()].concat();
        found.extend(flaws::of(&pod, whole).into_iter().filter(|flaw| !known.contains(flaw)));
    }
    let mut found =
        Vec::from_iter(found.iter().map(|flaw| format!("its pods will be refused: {flaw}")));
    found.extend(patch::lost_revision(patch));
    found
}

fn patch_error(subset: &Subset, workload: Option<&Value>) -> Option<String> {
    patch::check_subset_patch(subset.patch.as_ref()?, workload).err()
}
