//! Pods that never got a node, under rules that are out of date.
//!
//! A pod's affinity cannot be changed, so it would wait for ever. It has never run, so nothing is
//! lost by deleting it and letting its owner make it again.

use std::collections::{BTreeSet, HashSet};

use crate::{
    api::marks,
    objects::Pod,
    placement::{Barriers, Survey, openings, strays},
    spread::{Policy, Spread},
};

/// A pod to make again, and why.
pub type Outdated<'pod> = (&'pod Pod, &'static str);

/// Why a pod is to be made again that no spread looks after. `spread` is the one that it names.
pub fn abandoned(pod: &Pod, spread: Option<&Spread>) -> Option<&'static str> {
    if pod.matched.is_none() || !pod.is_unschedulable() {
        return None;
    }
    match spread.filter(|spread| !spread.deleting).map(|spread| &spread.policy) {
        None => Some("its WorkloadSpread was deleted"),
        Some(Ok(policy)) if !policy.covers(pod) => Some("the targetFilter no longer selects it"),
        Some(_) => None,
    }
}

/// The pods of a spread that admission would now treat otherwise.
///
/// `inherited` has the UIDs of the pods that came before the present spec, or before the newest node
/// of an [`awaited`] subset. `barriers` are a pod's, or `None` while its volumes are not known.
pub fn outdated<'pod, 'a>(
    spread: &Spread,
    policy: &Policy,
    survey: &Survey<'pod>,
    inherited: &HashSet<String>,
    barriers: impl Fn(&Pod) -> Option<&'a Barriers>,
) -> Vec<Outdated<'pod>> {
    let closures = openings::closures(policy, &spread.status);
    let mut found = Vec::new();
    for revision in &survey.revisions {
        let mut held: Vec<_> = revision.members.iter().map(|pods| pods.len() as u64).collect();
        for pod in revision.pods().filter(|pod| pod.is_unschedulable()) {
            let (subset, barriers) = (policy.subset_of(&spread.id.name, pod), barriers(pod));
            // A pod that admission placed under this very spec is where it was meant to be.
            let is_older = inherited.contains(&pod.uid) || !pod.labels.contains_key(marks::CHECKED);
            let is_barred = subset.zip(barriers).is_some_and(|(i, barriers)| !barriers.allows(i));
            let is_surplus = subset.is_none_or(|subset| held[subset] > revision.wanted[subset]);
            let vacancy = (0..held.len()).find(|&other| {
                held[other] < revision.wanted[other]
                    && closures[other].is_none()
                    && barriers.is_some_and(|barriers| barriers.allows(other))
            });
            let needs_subset = barriers.is_none_or(Barriers::needs_subset);
            let why = match subset {
                _ if policy.is_paused && pod.matched.is_some() && !needs_subset => {
                    "its spread is paused"
                }
                _ if policy.is_paused => continue,
                Some(subset)
                    if policy.subsets[subset].is_closed()
                        && !has_no_alternative(spread, policy, pod, barriers) =>
                {
                    "its subset is closed"
                }
                None if pod.subset_in(&spread.id.name).is_some() => "its subset was removed",
                None if barriers.is_some_and(Barriers::needs_subset) => {
                    "only a subset lets it reach its volumes"
                }
                Some(subset) if pod.matched.is_some() && pod.subset_hash != policy.hash(subset) => {
                    "its subset was edited"
                }
                _ if is_barred && barriers.is_some_and(Barriers::is_tied) => {
                    "its subset cannot reach its volumes"
                }
                _ if is_barred && is_older => "its subset can never fit it",
                _ if is_surplus && is_older && vacancy.is_some() => "another subset lacks it",
                _ => continue,
            };
            if is_surplus && let Some(vacancy) = vacancy {
                held[vacancy] += 1;
                subset.inspect(|&subset| held[subset] -= 1);
            }
            found.push((pod, why));
        }
    }
    found
}

/// The subsets that lack pods while others wait outside the shape, for which a new node is news.
pub fn awaited(survey: &Survey<'_>) -> BTreeSet<usize> {
    let mut found = BTreeSet::new();
    for revision in &survey.revisions {
        if strays(revision).any(|pod| pod.node.is_none()) {
            found.extend(revision.lacking());
        }
    }
    found
}

/// Whether deleting a pod would only bring it back to where it waits, or to a subset that is closed.
pub fn has_no_alternative(
    spread: &Spread,
    policy: &Policy,
    pod: &Pod,
    barriers: Option<&Barriers>,
) -> bool {
    let Some(barriers) = barriers else { return true };
    let (own, closures) =
        (policy.subset_of(&spread.id.name, pod), openings::closures(policy, &spread.status));
    let is_alternative = |i: usize| Some(i) != own && barriers.allows(i) && closures[i].is_none();
    barriers.is_tied() && !(0..closures.len()).any(is_alternative)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::testing::{closed, pod, spread, survey, tied_to, unschedulable};

    fn checked(pod: Pod) -> Pod {
        Pod { labels: Arc::new([(marks::CHECKED.into(), "true".into())].into()), ..pod }
    }

    fn reasons(
        spread: &Spread,
        pods: &[Pod],
        inherited: &[&str],
        barriers: &Barriers,
    ) -> Vec<&'static str> {
        let (policy, inherited) =
            (spread.in_force().unwrap(), inherited.iter().map(|uid| uid.to_string()));
        let survey = survey(policy, pods.len() as u64, pods);
        let found = outdated(spread, policy, &survey, &inherited.collect(), |_| Some(barriers));
        found.into_iter().map(|(_, why)| why).collect()
    }

    #[test]
    fn only_a_pod_without_a_node_is_made_again_after_an_edit() {
        let pods = [
            checked(unschedulable("current", "a")),
            Pod { subset_hash: Some(1), ..unschedulable("edited", "a") },
            Pod { subset_hash: Some(1), ..pod("running", "a") },
            unschedulable("orphan", "gone"),
        ];
        let found = reasons(&spread("-"), &pods, &[], &Barriers::default());
        assert_eq!(found, ["its subset was edited", "its subset was removed"]);
    }

    #[test]
    fn the_surplus_of_a_lowered_cap_is_made_again_once_and_only_for_an_open_subset() {
        let (pods, none) =
            (["p", "q", "r"].map(|name| checked(unschedulable(name, "b"))), Barriers::default());
        assert_eq!(
            reasons(&spread("2 -"), &pods, &["p", "q", "r"], &none),
            ["another subset lacks it"; 2]
        );
        assert!(reasons(&spread("2 -"), &pods, &[], &none).is_empty());
        assert!(reasons(&closed("2 -", 0), &pods, &["p"], &none).is_empty());
        assert!(reasons(&spread("2 -"), &pods, &["p"], &tied_to("2 -", "b")).is_empty());
    }

    #[test]
    fn a_pod_that_was_placed_before_its_claim_was_bound_follows_the_volume() {
        let (spread, pods) = (spread("2 -"), [checked(unschedulable("p", "a"))]);
        assert_eq!(
            reasons(&spread, &pods, &[], &tied_to("2 -", "b")),
            ["its subset cannot reach its volumes"]
        );
        let is_stuck = |zones| {
            has_no_alternative(
                &spread,
                spread.in_force().unwrap(),
                &pods[0],
                Some(&tied_to("2 -", zones)),
            )
        };
        assert_eq!(["a", "ab"].map(is_stuck), [true, false]);
    }
}
