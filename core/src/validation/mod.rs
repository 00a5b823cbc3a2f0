//! What a WorkloadSpread must satisfy to be applied.

mod advice;
mod arrival;
pub mod extension;
mod fitness;
mod flaws;
mod patch;
mod refusals;
mod rename;
mod scheduling;
mod schema;
mod spot;
mod surprises;
mod target;
mod unknown;

use std::collections::HashSet;

use serde_json::Value;

pub use self::{
    advice::{edit_warnings, warnings},
    arrival::arrival_warnings,
    extension::{Extension, Findings},
    patch::{template_of, warnings as pod_patch_warnings},
    rename::{is_rename, rename_warning},
    schema::conform,
    surprises::{dropped_nulls, fragile_nulls},
    target::check_target,
    unknown::typed,
};
pub(crate) use self::{
    extension::{check_count, check_limit, check_name},
    fitness::conflict,
    patch::{check_pod_patch, check_quantities, with_text_quantities},
    refusals::{check_patches, refusals},
    scheduling::check_label_selector,
    surprises::LAST_APPLIED,
    target::check_selector,
    unknown::unknown_fields,
};
use crate::{
    api::{StrategyType, Subset, WorkloadSpreadSpec},
    condition::name_list,
    objects::{AllowList, Claim, Node, RuntimeClass, Target},
    spread::{Layout, Violations},
};

const MAX_RESCHEDULE_SECONDS: i32 = 3600;

/// What a spec is checked against, beyond itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context<'a> {
    /// On an update, the target of the stored spread.
    pub previous_target: Option<&'a Target>,
    /// On an update, the subsets of the stored spread. A fault that one of their patches already
    /// has causes only a warning.
    pub stored: &'a [Subset],
    /// Another spread of the namespace that has the same target.
    pub rival: Option<&'a str>,
    /// The target, if it exists.
    pub workload: Option<&'a Value>,
    /// Whether the target is known not to exist.
    pub is_target_missing: bool,
    /// The versions that the target's kind is served in, if that is known.
    pub versions: Option<&'a [String]>,
    /// `None` if the allow-list is not known.
    pub allow_list: Option<&'a AllowList>,
    /// `None` if the nodes are not known.
    pub nodes: Option<&'a [Node]>,
    /// The manifests of the namespace's LimitRanges.
    pub limit_ranges: &'a [Value],
    /// The RuntimeClasses that the template or a patch names, as far as they are known.
    pub runtime_classes: &'a [RuntimeClass],
    /// The claims that the template or a patch names, as far as they are known.
    pub claims: &'a [Claim],
}

/// Everything that is wrong with a spec.
pub fn check(spec: &WorkloadSpreadSpec, context: Context<'_>) -> Violations {
    let mut wrong = Layout::new(spec.clone()).err().unwrap_or_default();
    if let Some(previous) = context.previous_target
        && spec.target_ref.target().as_ref() != Some(previous)
    {
        let message =
            format!("cannot change from {previous}; create another WorkloadSpread instead");
        wrong.add("spec.targetRef", message);
    }
    if let Some((target, allow_list)) = spec.target_ref.target().zip(context.allow_list)
        && let Err(message) = allow_list.check(&target.kind)
    {
        wrong.add("spec.targetRef", message);
    }
    if let Some(rival) = context.rival {
        let message = format!(
            "WorkloadSpread {rival:?} already has this target; edit that one, or delete it first"
        );
        wrong.add("spec.targetRef", message);
    }
    if let Some(selector) = spec.target_filter.as_ref().and_then(|filter| filter.selector.as_ref())
    {
        check_label_selector(selector, "spec.targetFilter.selector", &mut wrong);
    }
    for (i, subset) in spec.subsets.iter().enumerate() {
        scheduling::check_subset(subset, &format!("spec.subsets[{i}]"), &mut wrong);
        if let Err(message) = check_fallback(subset, &spec.subsets) {
            wrong.add(format!("spec.subsets[{i}].fallback"), message);
        }
    }
    wrong.0.extend(refusals(&spec.subsets, context).0);
    check_strategy(spec, &mut wrong);
    wrong
}

fn check_fallback(subset: &Subset, all: &[Subset]) -> Result<(), String> {
    let others = || all.iter().map(|other| other.name.as_str()).filter(|name| *name != subset.name);
    let mut unnamed: HashSet<_> = subset.fallback.iter().flat_map(|_| others()).collect();
    match subset.fallback.iter().flatten().find(|name| !unnamed.remove(name.as_str())) {
        None => Ok(()),
        Some(name) if *name == subset.name => Err(format!("{name:?} is this subset; name another")),
        Some(name) if others().any(|other| other == name) => Err(format!("names {name:?} twice")),
        Some(name) => {
            Err(format!("no subset is named {name:?}; the others are: {}", name_list(others())))
        }
    }
}

fn check_strategy(spec: &WorkloadSpreadSpec, wrong: &mut Violations) {
    let Some(strategy) = &spec.schedule_strategy else { return };
    let Some(adaptive) = &strategy.adaptive else { return };
    if strategy.type_ != Some(StrategyType::Adaptive) {
        let message = "must be Adaptive, or else remove the adaptive block";
        wrong.add("spec.scheduleStrategy.type", message);
    }
    if !(0..=MAX_RESCHEDULE_SECONDS).contains(&adaptive.reschedule_critical_seconds.unwrap_or(0)) {
        let message = format!("must be from 0 to {MAX_RESCHEDULE_SECONDS}");
        wrong.add("spec.scheduleStrategy.adaptive.rescheduleCriticalSeconds", message);
    }
    if adaptive.unschedulable_seconds.is_some_and(|seconds| seconds <= 0) {
        wrong.add("spec.scheduleStrategy.adaptive.unschedulableSeconds", "must be above 0");
    }
}

#[cfg(test)]
mod advice_tests;
#[cfg(test)]
mod tests;
