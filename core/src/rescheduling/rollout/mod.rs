//! Getting a revision past the pods of its predecessor, in pools that have no room for both.
//!
//! If a new pod finds no node in a subset where old pods run, the pool is not at fault: it will have
//! room once the old pods go. So the subset is not closed. It is *blocked* for the new revision, which
//! takes the later slots of its shape first.
//!
//! Each new pod that becomes available lets one old pod go, and deletion costs decide which. The new
//! revision may yet fail, so the old revision keeps its usual order, and with it its base, which is the
//! pods in the earliest slots. There are two exceptions, which [`steering`] makes.
//!
//! - Once a new pod is available, old pods in the blocked subsets *give way*. The new revision thus gets
//!   its base early, and keeps it in a scale-in that leaves nothing of the old one.
//! - The last old pod of a subset with room to spare is *kept last*. Otherwise that room would be
//!   gone before the blocked subsets have any.

mod steering;

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use super::{Facts, Memory, rule, waiting::GRACE};
use crate::{
    api::WorkloadSpreadStatus,
    clock::Alarm,
    objects::Pod,
    placement::{
        Barriers, Fit, Openings, Revision,
        clone_set::template_revision,
        openings::{Rerouting, outside},
    },
    spread::Layout,
};

/// A CloneSet replaces a deleted pod within this time. Until it has, no pod shows its new revision.
const REPLACED: SignedDuration = SignedDuration::from_secs(10);

/// A pod that is not ready within this time is no longer waited for. It is a Deployment's default
/// deadline.
const LONGEST_START: SignedDuration = SignedDuration::from_mins(10);

/// The smallest share, 1%, gains a slot once in this many pods.
const FURTHEST_SLOT: u64 = 100;

/// A pod that the scheduler has found no node for.
#[derive(Clone, Copy)]
struct Waiting<'a, 'pod> {
    pod: &'pod Pod,
    since: Timestamp,
    barriers: &'a Barriers,
}

/// One revision beside the others. Each list is by subset.
struct Rollout<'a, 'pod> {
    layout: &'a Layout,
    /// The target's size.
    size: u64,
    own: Vec<Vec<&'pod Pod>>,
    /// How many of the revision's pods were admitted and have not been seen.
    creating: Vec<u64>,
    waiting: Vec<Vec<Waiting<'a, 'pod>>>,
    /// The active pods of other revisions that have a node.
    others: Vec<Vec<&'pod Pod>>,
    fits: &'a [Fit],
    /// Whether a node or room has been gained since the last step, or room is about to be.
    has_gained: Vec<bool>,
    /// How long an autoscaler gets, before a pod that finds no room anywhere tries again elsewhere.
    autoscaler_wait: SignedDuration,
    /// Whether the revision's pending pods replace pods that have used up their wait.
    has_waited: bool,
    /// Whether this is the newest revision that wants pods. Only that revision can get stuck near the
    /// end of a rollout.
    is_incoming: bool,
    /// Whether the next old pods go because the target has shrunk, and not to make way for this revision.
    is_scaling_in: bool,
    min_ready: SignedDuration,
    alarm: &'a Alarm,
}

#[derive(Default)]
pub(super) struct Step<'pod> {
    /// The subsets whose waiting pods the rollout explains. Those pods do not close them.
    pub handled: Vec<usize>,
    /// The pods of other revisions that go first or last, each with its cost.
    pub steered: Vec<(&'pod Pod, i32)>,
}

/// Sets the `Blocked` conditions of a revision that may be rolling out.
pub(super) fn step<'pod>(
    facts: &Facts<'_, 'pod>,
    memory: &Memory,
    revision: &Revision<'pod>,
    status: &mut WorkloadSpreadStatus,
) -> Step<'pod> {
    let Facts { size, fits, alarm, .. } = *facts;
    let layout = &*facts.layout.for_pods(revision.uninterruptible);
    let mut openings = Openings::of(layout, status, &revision.name).with_probes(|_| false);
    let Some(entries) = status.versioned_subset_statuses.get_mut(&revision.name) else {
        return Step::default();
    };
    let (subsets, mut own) = (0..entries.len(), revision.members.clone());
    let mut others = vec![Vec::new(); own.len()];
    if layout.target.kind.has_replica_sets() {
        for other in facts.revisions.iter().filter(|other| other.name != revision.name) {
            subsets.clone().for_each(|i| others[i].extend(&other.members[i]));
        }
    } else {
        let newest = own.iter().flatten().max_by_key(|pod| (pod.node.is_none(), pod.created));
        let newest = newest.and_then(|pod| template_revision(pod));
        let is_older = |pod: &mut &Pod| template_revision(pod) != newest;
        others = own.iter_mut().map(|pods| pods.extract_if(.., is_older).collect()).collect();
        let blocked = openings.blocked.iter().flatten().max();
        if others.iter().all(Vec::is_empty)
            && blocked.is_some_and(|since| !alarm.has_passed(*since, REPLACED))
        {
            return Step::default();
        }
    }
    others.iter_mut().for_each(|pods| pods.retain(|pod: &&Pod| pod.node.is_some()));
    let waiting = |i: usize| {
        // Pods in a closed subset, and pods with outdated rules, are left to the rule for pending pods.
        // The exception is a probe that old pods are in the way of, which would hold up the rollout.
        let is_probe_obstructed =
            openings.is_being_probed(i) && fits[i] == Fit::Fits && !others[i].is_empty();
        let is_ours = openings.is_open(i) || is_probe_obstructed;
        let pods = own[i].iter().filter(|pod| is_ours && rule::has_rules_of(layout, i, pod));
        pods.filter_map(|pod| {
            Some(Waiting {
                pod,
                since: memory.waits.since(pod)?,
                barriers: facts.barriers.of(pod)?,
            })
        })
        .collect()
    };
    let has_gained = |i| {
        memory.room(facts, i).is_some_and(|room| room.has_gained) || memory.waits.is_vacating(i)
    };
    // A Deployment shrinks in steps. It first divides its new size and its `maxSurge` pods among its
    // ReplicaSets, which can leave the new one with none, and then takes the old one down to the size.
    let is_scaling_in = if layout.target.kind.has_replica_sets() {
        let mut older = facts.revisions.iter().filter(|other| other.name != revision.name);
        revision.size == 0 || older.any(|other| other.pods().count() as u64 > size)
    } else {
        others.iter().flatten().count() as u64 > size
    };
    let rollout = Rollout {
        layout,
        size,
        creating: entries.iter().map(|entry| entry.creating_pods.len() as u64).collect(),
        waiting: subsets.clone().map(waiting).collect(),
        own,
        others,
        fits,
        has_gained: subsets.map(has_gained).collect(),
        autoscaler_wait: facts.node_wait / 2,
        has_waited: memory.waits.has_waited(&revision.name),
        is_incoming: facts
            .revisions
            .iter()
            .find(|one| one.size > 0)
            .is_some_and(|one| one.name == revision.name),
        is_scaling_in,
        min_ready: facts.template.min_ready,
        alarm,
    };
    let step = rollout.step(&mut openings);
    for (entry, since) in entries.iter_mut().zip(&openings.blocked) {
        openings.rerouting.write(entry, *since);
    }
    step
}

impl<'pod> Rollout<'_, 'pod> {
    /// Brings the revision's `openings` up to date.
    fn step(&self, openings: &mut Openings<'_>) -> Step<'pod> {
        let subsets = 0..self.own.len();
        if self.others.iter().all(Vec::is_empty) {
            openings.blocked.fill(None);
            return Step::default();
        }
        let mut held: Vec<_> =
            subsets.clone().map(|i| self.own[i].len() as u64 + self.creating[i]).collect();
        let handled = subsets.clone().filter(|&i| self.is_obstructed(i, &held, openings)).collect();
        let mut step = Step { handled, ..Step::default() };

        openings.rerouting.size = self.size;
        for i in subsets {
            if self.has_gained[i] && openings.blocked[i].take().is_some() {
                openings.rerouting.beyond = 0;
            }
        }
        step.steered = self.steer(openings, &step.handled, &held);

        let standstill = self.standstill();
        for subset in step.handled.clone() {
            for &waiting in &self.waiting[subset] {
                if !self.alarm.has_passed(waiting.since, GRACE) {
                    continue;
                }
                let since = waiting
                    .since
                    .max(*openings.blocked[subset].get_or_insert(self.alarm.now))
                    .max(standstill);
                held[subset] -= 1;
                let to =
                    self.way_out(subset, Waiting { since, ..waiting }, &held, openings, &mut step);
                held[to.unwrap_or(subset)] += 1;
            }
        }
        step
    }

    /// Whether the pods that wait in this subset wait for another revision's pods to go, or were sent
    /// here to get around such pods.
    fn is_obstructed(&self, subset: usize, held: &[u64], openings: &Openings<'_>) -> bool {
        let Some(Waiting { barriers, .. }) = self.waiting[subset].first() else { return false };
        let mut held = held.to_vec();
        held[subset] -= 1;
        let is_diverted = openings.usual(&held, barriers).is_some_and(|usual| usual != subset);
        is_diverted || (self.fits[subset] == Fit::Fits && !self.others[subset].is_empty())
    }

    /// The subset that a replacement could try, for a pod that has waited in a blocked subset. If it
    /// takes that, this widens `openings` so that admission sends the replacement there.
    fn way_out(
        &self,
        subset: usize,
        Waiting { since, barriers, .. }: Waiting<'_, '_>,
        held: &[u64],
        openings: &mut Openings<'_>,
        step: &mut Step<'pod>,
    ) -> Option<usize> {
        let elsewhere = |openings: &Openings<'_>| {
            let to = openings.choose(held, barriers)?;
            (openings.is_open(to) && !openings.is_blocked(to)).then_some(to)
        };
        let within = elsewhere(openings);
        // A pod that leaves the shape stays outside it, so an autoscaler gets its time first.
        let strategy = self.layout.strategy;
        let wait = match strategy.always_moves() {
            true if self.has_waited && self.fits[subset] == Fit::Fits => GRACE,
            true => strategy.wait,
            false => self.autoscaler_wait,
        };
        if within.is_some() || !self.alarm.has_passed(since, wait) {
            return within;
        }

        // Where the old revision found no room, the new one will find none either.
        let (shape, mut wider) = (self.layout.sequence.shape(self.size), openings.clone());
        let others: Vec<_> = self.others.iter().map(|pods| pods.len() as u64).collect();
        let beyond = outside(held, &shape) + outside(&others, &shape) + 1;
        let beyond = beyond.max(openings.rerouting.beyond);
        // The next slot of a share can lie some way off.
        for beyond in beyond..=beyond + FURTHEST_SLOT {
            wider.rerouting = Rerouting { size: self.size, beyond };
            if let Some(to) = elsewhere(&wider) {
                *openings = wider;
                return Some(to);
            }
        }
        wider.rerouting.beyond = beyond;

        if strategy.moves(self.others.iter().chain(&self.own).flatten().any(|pod| pod.is_ready())) {
            step.handled.retain(|other| *other != subset);
        }
        // Another pool may have room by now, or an autoscaler that this one lacks.
        if self.alarm.has_passed(since, self.autoscaler_wait.max(wait)) {
            let mut others: Vec<_> =
                (0..held.len()).filter(|&i| i != subset && wider.is_blocked(i)).collect();
            others.sort_by_key(|&i| wider.blocked[i]);
            for other in others {
                let mut again = wider.clone();
                again.blocked[other] = None;
                if let Some(to) = elsewhere(&again) {
                    *openings = again;
                    return Some(to);
                }
            }
        }
        None
    }

    /// The time from which the rollout stands still, unless a waiting pod gets a node.
    ///
    /// Each pod that becomes available lets an old one go, which may make the room that is needed.
    fn standstill(&self) -> Timestamp {
        let waiting = self.waiting.iter().flatten();
        let overdue = waiting.filter(|one| self.alarm.now.duration_since(one.since) >= GRACE);
        let waiting: HashSet<_> = overdue.map(|one| &one.pod.uid).collect();
        let own = || self.own.iter().flatten();
        let last_ready =
            own().filter_map(|pod| pod.ready_since).max().map(|time| time.min(self.alarm.now));
        let starting = own().filter(|pod| pod.ready_since.is_none() && !waiting.contains(&pod.uid));
        let last_start = starting.map(|pod| Some(pod.created).max(last_ready)).max().flatten();
        let ends = [(last_ready, self.min_ready), (last_start, LONGEST_START)];
        let ends = ends.into_iter().filter_map(|(since, wait)| since?.checked_add(wait).ok());
        ends.max().unwrap_or(Timestamp::MIN)
    }
}
