//! Warnings about specs that are accepted because they can work, but that are probably not what
//! their author meant.

use std::collections::HashMap;

use super::{Context, fitness, patch, refusals, spot};
use crate::{
    api::{Subset, WorkloadSpreadSpec},
    condition::name_list,
    objects::{Node, Pod},
    spread::{Cap, Layout, Violations, replicas_path},
};

pub fn warnings(spec: &WorkloadSpreadSpec, context: Context<'_>) -> Violations {
    let Ok(layout) = Layout::new(spec.clone()) else { return Violations::default() };
    let mut found = about_patches(&spec.subsets, context);
    about_target(spec, &layout, context, &mut found);
    fitness::warn(&layout, context, &mut found);
    fitness::warn_of_balance(&layout, context, &mut found);

    if layout.strategy.always_waits() && !layout.is_fixed {
        found.add(
            "spec.scheduleStrategy.adaptive.rescheduleCriticalSeconds",
            "is 0, so no pod will ever move; remove it, or set how long a pod may be unschedulable",
        );
    }
    let naming =
        spec.subsets.iter().position(|subset| subset.fallback.iter().flatten().next().is_some());
    if let Some(i) = naming
        && !layout.has_fallbacks()
    {
        found.add(
            format!("spec.subsets[{i}].fallback"),
            "has no effect, since no subset ever closes by itself under this scheduleStrategy; remove that",
        );
    }
    about_unreachable(&layout, &mut found);
    spot::warn(&spec.subsets, &mut found);
    found
}

/// Warns that the subsets after an uncapped subset get no slot.
///
/// That is intended if pods move between subsets, because a later subset then serves as a fallback.
/// But whoever gives the uncapped subset a floor most likely meant the later ones to get the rest.
fn about_unreachable(layout: &Layout, found: &mut Violations) {
    let limits = layout.sequence.limits();
    let Some(first) = limits.iter().position(|limits| limits.cap == Cap::Unlimited) else { return };
    let floor = limits[first].floor;
    let is_fallback = |i: &usize| {
        layout.strategy.always_moves() && (floor == 0 || layout.fallbacks(first).contains(i))
    };
    let unreachable = (first + 1..limits.len())
        .filter(|i| layout.sequence.slot(*i, 1).is_none() && !is_fallback(i));
    let names = name_list(unreachable.map(|i| layout.subsets[i].name.as_str()));
    let message = match floor {
        _ if names.is_empty() => return,
        0 => format!("has no maxReplicas, so no pod will reach {names}; cap it, or put it last"),
        _ => format!(
            "has minReplicas but no maxReplicas, so it takes every pod and {names} will stay empty; \
             for a base of {floor} pod(s), write maxReplicas: {floor}"
        ),
    };
    found.add(format!("spec.subsets[{first}]"), message);
}

/// Warns of likely mistakes in the patches, and of faults that are not refused because the stored
/// spread already has them.
pub(super) fn about_patches(subsets: &[Subset], context: Context<'_>) -> Violations {
    let mut found = refusals::by_subset(subsets, |subset| {
        let doubts = subset.patch.iter().flat_map(|patch| patch::warnings(patch, context.workload));
        doubts.chain(refusals::faults(subset, context)).collect()
    });
    if !found.is_empty() {
        let refused = refusals::refusals(subsets, context);
        found.0.retain(|one| !refused.0.contains(one));
    }
    found
}

fn about_target(
    spec: &WorkloadSpreadSpec,
    layout: &Layout,
    context: Context<'_>,
    found: &mut Violations,
) {
    let (target, written) = (&layout.target, &spec.target_ref.api_version);
    if context.is_target_missing {
        let message =
            format!("{target} does not exist; check the name, unless it is yet to be applied");
        found.add("spec.targetRef", message);
    }
    if context.allow_list.is_none() && target.kind.is_custom() {
        let message = format!("{} must be in the chart's customWorkloads", target.kind);
        found.add("spec.targetRef", message);
    }
    let built_in = target.kind.resource().map(|resource| resource.version);
    let served = context.versions.unwrap_or(built_in.as_slice()).iter();
    let served: Vec<_> =
        served.map(|version| format!("{}/{version}", target.kind.group())).collect();
    if !served.is_empty() && !served.contains(written) {
        let (kind, served) = (target.kind.name(), served.join(" or "));
        let message =
            format!("{written} has no {kind}; it is found by group and kind, but write {served}");
        found.add("spec.targetRef.apiVersion", message);
    }
    let paths = layout.replicas_paths.iter();
    for why in paths.filter_map(|path| replicas_path::read(context.workload?, path).err()) {
        found.add("spec.targetFilter.replicasPathList", why);
    }
}

/// Warns of running pods that an edit leaves in no subset, or on nodes that their subset no longer
/// allows. `pods` may include the pods of other spreads.
pub fn edit_warnings(
    spread: &str,
    [before, after]: [&Layout; 2],
    pods: &[Pod],
    nodes: &[Node],
) -> Violations {
    let nodes: HashMap<_, _> = nodes.iter().map(|node| (&node.id.name, node)).collect();
    let (mut orphaned, mut stranded) =
        (vec![0; before.subsets.len()], vec![0; after.subsets.len()]);
    for pod in pods.iter().filter(|pod| pod.is_active() && pod.node.is_some()) {
        let Some(old) = before.subset_of(spread, pod) else { continue };
        let node = pod.node.as_ref().and_then(|name| nodes.get(name));
        let allows = |subset: &Subset| Some(node?.satisfies(subset.required()?));
        match after.subset_of(spread, pod) {
            None if after.subsets.iter().any(|subset| allows(subset) == Some(true)) => {}
            None => orphaned[old] += 1,
            Some(new)
                if allows(&after.subsets[new]) == Some(false)
                    && allows(&before.subsets[old]) != Some(false) =>
            {
                stranded[new] += 1
            }
            Some(_) => {}
        }
    }
    let mut found = Violations::default();
    const FIX: &str = "they keep running until they are replaced";
    for (Subset { name, .. }, count) in
        before.subsets.iter().zip(orphaned).filter(|(_, count)| *count > 0)
    {
        let message = format!("removing {name:?} leaves {count} pod(s) in no subset; {FIX}");
        found.add("spec.subsets", message);
    }
    for (i, count) in stranded.into_iter().enumerate().filter(|(_, count)| *count > 0) {
        let name = &after.subsets[i].name;
        let message =
            format!("{count} pod(s) of {name:?} are on nodes that it no longer allows; {FIX}");
        found.add(format!("spec.subsets[{i}]"), message);
    }
    found
}
