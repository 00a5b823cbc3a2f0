//! The text of the placement annotation.

use super::{
    fit::Barriers,
    openings::{self, Openings},
};
use crate::spread::Layout;

/// Keeps the annotation short however many subsets were passed over.
const MAX_REASONS: usize = 3;

/// Explains why a pod goes to `chosen`, mostly by naming what kept it out of the earlier subsets.
/// `filled` has the number of pods in each subset.
pub(crate) fn explain(
    layout: &Layout,
    filled: &[u64],
    openings: &Openings<'_>,
    barriers: &Barriers,
    chosen: Option<usize>,
) -> String {
    let choice = choice(layout, filled, openings, barriers, chosen);
    match layout.uninterruptible {
        Some(why) => {
            format!(
                "{}; it must not be interrupted, since {why}",
                choice.trim_end_matches([':', ' '])
            )
        }
        None => choice,
    }
}

fn choice(
    layout: &Layout,
    filled: &[u64],
    openings: &Openings<'_>,
    barriers: &Barriers,
    chosen: Option<usize>,
) -> String {
    let size = filled.iter().sum::<u64>() + 1;
    let name = |subset: usize| &layout.subsets[subset].name;
    let cap = |subset| layout.sequence.cap(subset, size);
    let is_full = |subset: usize| cap(subset).is_some_and(|cap| filled[subset] >= cap);
    // If a subset is both full and barred, say that it is full. The exception is a pod that a
    // volume pins, because the volume would have overruled the cap.
    let is_barred =
        |subset| !barriers.allows(subset) && (barriers.is_pinned_by_volume() || !is_full(subset));
    let obstacle = |subset: usize| match (openings.closed_since(subset), cap(subset)) {
        _ if is_barred(subset) => barriers.reason(subset).map(String::from),
        _ if layout.subsets[subset].is_closed() => Some(format!("{} is closed", name(subset))),
        (Some(since), _) => {
            let until = openings::probe_at(layout, since).strftime("%H:%M");
            Some(format!(
                "{} is unschedulable until a probe succeeds, from {until} UTC",
                name(subset)
            ))
        }
        (None, Some(cap)) if is_full(subset) => {
            Some(format!("{} is full ({}/{cap})", name(subset), filled[subset]))
        }
        _ => openings
            .is_blocked(subset)
            .then(|| format!("{} has no room until older pods have gone", name(subset))),
    };
    let is_avoided = |i| !openings.is_open(i) || openings.is_blocked(i) || is_barred(i);
    let was_passed =
        |&i: &usize| (chosen.is_none_or(|c| i < c) || is_avoided(i)) && !layout.bars(i);
    let passed = (0..filled.len()).filter(|&i| chosen != Some(i)).filter(was_passed);
    let mut reasons: Vec<_> = passed.filter_map(obstacle).take(MAX_REASONS + 1).collect();
    reasons.dedup();
    if let Some(last) = reasons.get_mut(MAX_REASONS) {
        *last = "and more".into();
    }
    let reasons = reasons.join("; ");
    let Some(subset) = chosen else {
        let lack = if (0..filled.len()).any(is_barred) { "takes it" } else { "has room" };
        return format!("no subset {lack}: {reasons}");
    };
    if layout.bars(subset) {
        return format!("only {} reaches its volumes", name(subset));
    }
    if openings.is_open(subset) && openings.has_tripped(subset) {
        return format!("it is the probe of {}, which is closed", name(subset));
    }
    let (name, nth, floor) =
        (name(subset), filled[subset] + 1, layout.sequence.limits()[subset].floor);
    let is_named =
        |&from: &usize| !openings.is_open(from) && layout.fallbacks(from).contains(&subset);
    if let Some(from) = openings.home(filled).filter(is_named) {
        return format!("fell back from {}: {reasons}", layout.subsets[from].name);
    }
    match cap(subset) {
        _ if nth <= floor => format!("{name} is below its minimum ({nth}/{floor})"),
        _ if !reasons.is_empty() => reasons,
        _ if layout.uninterruptible.is_some() => format!("{name} takes it whatever its cap"),
        Some(cap) => format!("{name} has room ({nth}/{cap})"),
        None => format!("{name} has no cap"),
    }
}
