//! Telling that a subset has failed a pod.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use super::{Facts, Memory, Waits, breaker, rule, waiting::GRACE, zones};
use crate::{
    api::{OverflowReason, SchedulableReason, SubsetCondition, WorkloadSpreadStatus},
    condition::Verdict,
    objects::Pod,
    placement::{Barriers, Openings, Revision, openings},
    spread::OnFailure,
};

/// The scheduler tries a pending pod again within 10 s of a change, and does not say that it has. After
/// this time, its last verdict can be taken to cover the change.
pub(crate) const SCHEDULER_RETRY: SignedDuration = SignedDuration::from_secs(11);

pub(super) struct Failure<'a, 'pod> {
    pub subset: usize,
    /// The revision whose pod failed. `None` if the failure concerns all revisions.
    pub revision: Option<&'a Revision<'pod>>,
    pub why: Verdict<SchedulableReason>,
    /// Whether the pod spent its wait in another subset. The autoscaler of this subset has then not had
    /// its time.
    pub is_early: bool,
}

/// Finds the failures. `blocked` has each revision and subset whose pods only wait for an older
/// revision to make room, which is no failure.
pub(super) fn find<'a, 'pod>(
    facts: &Facts<'a, 'pod>,
    memory: &Memory,
    status: &WorkloadSpreadStatus,
    blocked: &HashSet<(&str, usize)>,
) -> Vec<Failure<'a, 'pod>> {
    if facts.layout.strategy.always_waits() {
        return Vec::new();
    }
    let of_all = |subset, why| Failure { subset, revision: None, why, is_early: false };
    let refused = facts
        .refused
        .iter()
        .map(|(i, words)| of_all(*i, Verdict::no(SchedulableReason::PodsRefused, words)));
    let predicted = predicted(facts).map(|i| {
        of_all(
            i,
            Verdict::no(
                SchedulableReason::NoNodeFits,
                "It has nodes, and none of them may hold the pod",
            ),
        )
    });
    let mut found: Vec<_> = refused.chain(predicted).collect();
    for revision in facts.revisions {
        let layout = facts.layout.for_pods(revision.uninterruptible);
        let openings = Openings::of(&layout, status, &revision.name).with_probes(|_| false);
        let subsets =
            (0..revision.members.len()).filter(|&i| !blocked.contains(&(&revision.name, i)));
        found.extend(subsets.filter_map(|subset| {
            Waiting { facts, memory, openings: &openings, revision, subset }.failure()
        }));
    }
    found
}

/// The subsets that start closed when a SpreadPolicy first covers a running workload, because none of
/// their nodes would take its pods.
///
/// This is the only prediction, and it only saves a wait: a probe can prove it wrong.
fn predicted(facts: &Facts<'_, '_>) -> impl Iterator<Item = usize> {
    let predates_it = |pod: &Pod| pod.node.is_some() && pod.own_record_key().is_none();
    let is_first_cover = facts.layout.origin.is_some()
        && facts.spread.status.observed_generation.is_none()
        && facts.view.pods().any(predates_it);
    let has_pods = |i: usize| {
        facts.revisions.iter().flat_map(|one| &one.members[i]).any(|pod| pod.node.is_some())
    };
    (0..facts.layout.subsets.len()).filter(move |&i| {
        is_first_cover && !has_pods(i) && !facts.has_node(Some(i)) && breaker::has_nodes(facts, i)
    })
}

/// One revision's pods in one subset.
struct Waiting<'w, 'a, 'pod> {
    facts: &'w Facts<'a, 'pod>,
    memory: &'w Memory,
    openings: &'w Openings<'w>,
    revision: &'a Revision<'pod>,
    subset: usize,
}

impl<'a, 'pod> Waiting<'_, 'a, 'pod> {
    fn failure(&self) -> Option<Failure<'a, 'pod>> {
        let Self { facts, memory, revision, subset, .. } = *self;
        let waiting = revision.members[subset].iter().filter_map(|pod| {
            let (since, barriers) = (memory.waits.since(pod)?, facts.barriers.of(pod)?);
            self.speaks_for_subset(pod, barriers).then_some((since, *pod, barriers))
        });
        let (since, pod, barriers) = waiting.min_by_key(|(since, ..)| *since)?;
        let is_over = self.has_lasted(since, facts.wait());
        let is_early = !is_over
            && memory.waits.has_waited(&revision.name)
            && self.has_node_elsewhere(barriers)
            && self.has_lasted(since, GRACE);
        let why = Verdict::no(
            SchedulableReason::PodUnschedulable,
            pod.unschedulable.as_deref().unwrap_or_default(),
        );
        (is_over || is_early).then_some(Failure { subset, revision: Some(revision), why, is_early })
    }

    /// Whether the pod's wait shows something about the subset as it is now, and not just about this
    /// pod.
    fn speaks_for_subset(&self, pod: &Pod, barriers: &Barriers) -> bool {
        let layout = self.facts.layout;
        let may_unplace =
            layout.strategy.on_failure == OnFailure::MoveOrUnplace && !barriers.needs_subset();
        let reaches = |i: usize| i != self.subset && barriers.allows(i) && self.openings.is_open(i);
        let can_leave = !barriers.is_pinned_by_volume()
            || may_unplace
            || (0..layout.subsets.len()).any(reaches);
        let is_usual = rule::has_rules_of(layout, self.subset, pod)
            && pod.replaces().is_none_or(|mark| !mark.is_pinned)
            && !zones::is_kept_from_room(pod);
        is_usual && barriers.allows(self.subset) && can_leave
    }

    /// Whether the pod's replacement would go to a place that has a node for it, if that node has room.
    fn has_node_elsewhere(&self, barriers: &Barriers) -> bool {
        let members = self.revision.members.iter();
        let mut held: Vec<_> = members.map(|pods| pods.len() as u64).collect();
        held[self.subset] -= 1;
        let openings = self.openings.without(self.subset, self.facts.alarm.now);
        let place = openings.choose(&held, barriers);
        !openings.is_dead_end(place) && self.facts.has_node(place)
    }

    /// Whether a pod that the scheduler turned down at `since` has been unschedulable for `wait`.
    ///
    /// If the subset has gained room since, the scheduler's verdict may be out of date, so the
    /// scheduler gets time to try again. It gets that time only once, or a busy pool could put off its
    /// closure for ever.
    fn has_lasted(&self, since: Timestamp, wait: SignedDuration) -> bool {
        let changed = self.memory.room(self.facts, self.subset).and_then(|room| room.changed);
        let stale_for =
            changed.map(|changed| changed.duration_since(since)).filter(|age| *age > -GRACE);
        let renewed = stale_for.map_or(wait, |age| age.min(wait) + SCHEDULER_RETRY);
        self.facts.alarm.has_passed(since, wait.max(renewed))
    }
}

/// Sets each revision's `Overflow` condition, which says that its unplaced pods find no node either.
pub(super) fn note_overflow(
    facts: &Facts<'_, '_>,
    waits: &Waits,
    status: &mut WorkloadSpreadStatus,
) {
    let Facts { layout, alarm, .. } = facts;
    let has_failed = |pod: &&&Pod| match waits.since(pod) {
        Some(since) if pod.kept_off_by.is_some() => alarm.has_passed(since, GRACE),
        Some(since) if layout.strategy.on_failure == OnFailure::MoveOrUnplace => {
            alarm.has_passed(since, facts.wait())
        }
        _ => false,
    };
    let is_any_closed = openings::closures(layout, status).contains(&true);
    for revision in facts.revisions {
        let entries = status.versioned_subset_statuses.get_mut(&revision.name);
        let Some(last) = entries.and_then(|entries| entries.last_mut()) else { continue };
        if revision.is_fully_scheduled() || !is_any_closed {
            last.set(SubsetCondition::OVERFLOW, None);
        } else if let Some(pod) = revision.unplaced.iter().find(has_failed) {
            let why = Verdict::no(
                OverflowReason::PodUnschedulable,
                pod.unschedulable.as_deref().unwrap_or_default(),
            );
            last.ensure(SubsetCondition::new(why, alarm.now));
        }
    }
}
