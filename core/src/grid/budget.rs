//! What a PodDisruptionBudget changes for a grid.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube_core::{Selector, SelectorExt};
use serde::Deserialize;

use super::{Blueprint, StatefulGrid};
use crate::{drain::DrainCause, objects::Labels};

/// Whether any of the `budgets` selects the pods of any of the `units`.
pub fn is_budgeted(budgets: Vec<PodDisruptionBudget>, units: &[Blueprint<'_>]) -> bool {
    let selector = |budget: PodDisruptionBudget| Selector::try_from(budget.spec?.selector?).ok();
    let selectors: Vec<_> = budgets.into_iter().filter_map(selector).collect();
    let labels = |unit: &Blueprint<'_>| {
        let set = unit.stateful_set(0).ok()?;
        Labels::deserialize(&set["spec"]["template"]["metadata"]["labels"]).ok()
    };
    let is_selected = |labels: Labels| selectors.iter().any(|one| one.matches(&labels));
    !selectors.is_empty() && units.iter().filter_map(labels).any(is_selected)
}

/// A StatefulSet that updates its pods consults no budget. So this returns a copy of the grid that
/// drains for updates, and therefore evicts the old pods itself. If the grid has no hook, the copy
/// gets an empty placeholder.
///
/// Returns `None` if the grid already drains for updates, or leaves updates to the user.
pub fn evicting_updates(grid: &StatefulGrid) -> Option<StatefulGrid> {
    let (spec, strategy) = (&grid.spec, &grid.spec.template["updateStrategy"]);
    let is_by_hand =
        strategy["type"] == "OnDelete" || strategy["rollingUpdate"]["partition"].as_u64() > Some(0);
    if is_by_hand || spec.drains_on(DrainCause::Update) {
        return None;
    }
    let shrinks = spec.drains_on(DrainCause::ScaleDown).then_some(DrainCause::ScaleDown);
    let mut grid = grid.clone();
    grid.spec.drain_on = Some(shrinks.into_iter().chain([DrainCause::Update]).collect());
    grid.spec.drain.get_or_insert_default();
    Some(grid)
}
