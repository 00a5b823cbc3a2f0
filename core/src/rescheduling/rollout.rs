//! Getting a revision past the pods of its predecessor, in pools that have no room for both.
//!
//! A new pod that finds no node where old pods run says nothing about the pool: it has room for
//! the shape, only not yet. So the subset is not closed. It is *blocked* for that revision, which
//! takes the later slots of its shape first.
//!
//! Each of those pods lets one old pod go, and deletion costs decide which. The old revision keeps its
//! usual order, and with it its base, while the new one may yet fail. There are two exceptions.
//!
//! - Once a new pod is available, old pods in the blocked subsets *give way*. The new revision thus gets
//!   its base early, and keeps it in a scale-in that leaves nothing of the old one.
//! - The last old pod of a subset with room to spare is *held back*, or that room would be gone
//!   before the blocked subsets have any.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use super::{Facts, Memory, rule, waiting::GRACE};
use crate::{
    api::{SubsetCondition, WorkloadSpreadStatus},
    clock::Alarm,
    objects::Pod,
    placement::{
        Barriers, Fit, Openings, Revision, cost,
        openings::{Leeway, outside},
        surge::template_revision,
    },
    spread::Layout,
};

/// A CloneSet has made a deleted pod again by then. Until it has, nothing shows its new revision.
const REPLACED: SignedDuration = SignedDuration::from_secs(10);

/// A Deployment's default deadline. A pod that is not ready by then is not waited for.
const LONGEST_START: SignedDuration = SignedDuration::from_mins(10);

/// The smallest share, 1%, gains a slot once in this many pods.
const FURTHEST_SLOT: u64 = 100;

/// A pod that has waited for a node, since when, and where it cannot go.
type Waiting<'a, 'pod> = (&'pod Pod, Timestamp, &'a Barriers);

/// One revision beside the others. Each list is by subset.
struct Rollout<'a, 'pod> {
    layout: &'a Layout,
    /// The target's size.
    size: u64,
    own: Vec<Vec<&'pod Pod>>,
    /// Its pods that were admitted and have not been seen.
    creating: Vec<u64>,
    waiting: Vec<Vec<Waiting<'a, 'pod>>>,
    /// The active pods of other revisions that have a node.
    others: Vec<Vec<&'pod Pod>>,
    fits: &'a [Fit],
    /// Whether a node or room has been gained since the last step, or room is about to be.
    has_gained: Vec<bool>,
    /// How long an autoscaler gets, before a pod that finds no room anywhere tries again elsewhere.
    autoscaler_wait: SignedDuration,
    /// Whether its pending pods stand for pods that have had their wait.
    has_waited: bool,
    /// Whether it is the newest revision that wants pods. An outgoing one has no end to get stuck before.
    is_incoming: bool,
    min_ready: SignedDuration,
    alarm: &'a Alarm,
}

#[derive(Default)]
pub(super) struct Step<'pod> {
    /// The subsets whose waiting pods this takes care of. They are not closed.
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
    let Facts { layout, size, fits, alarm, .. } = *facts;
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
        // Closed subsets and outdated pods are no rollout's concern.
        let pods =
            own[i].iter().filter(|pod| openings.is_open(i) && rule::has_rules_of(layout, i, pod));
        pods.filter_map(|pod| Some((*pod, memory.waits.since(pod)?, facts.barriers.of(pod)?)))
            .collect()
    };
    let has_gained = |i| {
        memory.room(facts, i).is_some_and(|room| room.has_gained) || memory.waits.is_vacating(i)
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
        min_ready: facts.template.min_ready,
        alarm,
    };
    let step = rollout.step(&mut openings);
    for (entry, since) in entries.iter_mut().zip(&openings.blocked) {
        entry.set(SubsetCondition::BLOCKED, since.map(|since| openings.leeway.condition(since)));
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

        openings.leeway.size = self.size;
        for i in subsets {
            if self.has_gained[i] && openings.blocked[i].take().is_some() {
                openings.leeway.beyond = 0;
            }
        }
        let destination = self.first_destination(&step.handled, &held, openings);
        let spare = self.spare_subset(openings, &step.handled, destination);
        step.steered.extend(
            spare.iter().flat_map(|&i| self.hold_back(i)).map(|pod| (pod, cost::HELD_BACK)),
        );
        step.steered
            .extend(self.give_way(openings, spare).into_iter().map(|pod| (pod, cost::GIVES_WAY)));

        let standstill = self.standstill();
        for subset in step.handled.clone() {
            for &(_, since, barriers) in &self.waiting[subset] {
                if !self.alarm.has_passed(since, GRACE) {
                    continue;
                }
                let since = since
                    .max(*openings.blocked[subset].get_or_insert(self.alarm.now))
                    .max(standstill);
                held[subset] -= 1;
                let to = self.way_out(subset, (since, barriers), &held, openings, &mut step);
                held[to.unwrap_or(subset)] += 1;
            }
        }
        step
    }

    /// Whether pods wait here for another revision's, or were sent here to get around those.
    fn is_obstructed(&self, subset: usize, held: &[u64], openings: &Openings<'_>) -> bool {
        let Some((_, _, barriers)) = self.waiting[subset].first() else { return false };
        let mut held = held.to_vec();
        held[subset] -= 1;
        let is_diverted = openings.usual(&held, barriers).is_some_and(|usual| usual != subset);
        is_diverted || (self.fits[subset] == Fit::Fits && !self.others[subset].is_empty())
    }

    /// Where a pod's replacement would find room to try, having waited in a blocked subset.
    fn way_out(
        &self,
        subset: usize,
        (since, barriers): (Timestamp, &Barriers),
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
        let patience = match strategy.always_moves() {
            true if self.has_waited && self.fits[subset] == Fit::Fits => GRACE,
            true => strategy.wait,
            false => self.autoscaler_wait,
        };
        if within.is_some() || !self.alarm.has_passed(since, patience) {
            return within;
        }

        // Where the old revision found no room, the new one will find none either.
        let (shape, mut wider) = (self.layout.sequence.shape(self.size), openings.clone());
        let others: Vec<_> = self.others.iter().map(|pods| pods.len() as u64).collect();
        let beyond = outside(held, &shape) + outside(&others, &shape) + 1;
        let beyond = beyond.max(openings.leeway.beyond);
        // The next slot of a share can lie some way off.
        for beyond in beyond..=beyond + FURTHEST_SLOT {
            wider.leeway = Leeway { size: self.size, beyond };
            if let Some(to) = elsewhere(&wider) {
                *openings = wider;
                return Some(to);
            }
        }
        wider.leeway.beyond = beyond;

        if strategy.moves(self.others.iter().chain(&self.own).flatten().any(|pod| pod.is_ready())) {
            step.handled.retain(|other| *other != subset);
        }
        // Another pool may have room by now, or an autoscaler that this one lacks.
        if self.alarm.has_passed(since, self.autoscaler_wait.max(patience)) {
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

    /// From when on the rollout stands still, unless a pod that waits gets a node.
    ///
    /// Each pod that becomes available lets an old one go, which may make the room that is needed.
    fn standstill(&self) -> Timestamp {
        let waiting = self.waiting.iter().flatten();
        let overdue =
            waiting.filter(|(_, since, _)| self.alarm.now.duration_since(*since) >= GRACE);
        let waiting: HashSet<_> = overdue.map(|(pod, ..)| &pod.uid).collect();
        let own = || self.own.iter().flatten();
        let last_ready =
            own().filter_map(|pod| pod.ready_since).max().map(|time| time.min(self.alarm.now));
        let starting = own().filter(|pod| pod.ready_since.is_none() && !waiting.contains(&pod.uid));
        let last_start = starting.map(|pod| Some(pod.created).max(last_ready)).max().flatten();
        let ends = [(last_ready, self.min_ready), (last_start, LONGEST_START)];
        let ends = ends.into_iter().filter_map(|(since, wait)| since?.checked_add(wait).ok());
        ends.max().unwrap_or(Timestamp::MIN)
    }

    /// Where the first pod will go that has to leave one of these subsets.
    fn first_destination(
        &self,
        handled: &[usize],
        held: &[u64],
        openings: &Openings<'_>,
    ) -> Option<usize> {
        let (&subset, mut held, mut openings) = (handled.first()?, held.to_vec(), openings.clone());
        handled.iter().for_each(|&i| openings.blocked[i] = Some(self.alarm.now));
        held[subset] -= 1;
        openings
            .choose(&held, self.waiting[subset].first()?.2)
            .filter(|&to| !openings.is_blocked(to))
    }

    /// The subset that has room to spare for the new pods, if the rollout depends on that room.
    fn spare_subset(
        &self,
        openings: &Openings<'_>,
        handled: &[usize],
        destination: Option<usize>,
    ) -> Option<usize> {
        let subsets = 0..self.own.len();
        let so_far = subsets.clone().find(|&i| self.held_back(i) > 0);
        let shape = self.layout.sequence.shape(self.size);
        let (bound, spare_room) = (|i| self.bound(i), |i| self.spare_room(i, &shape));
        let is_hindered = !handled.is_empty() || openings.blocked.iter().any(Option::is_some);
        if !(is_hindered
            || so_far.is_some()
            || (self.is_incoming && self.has_served() && self.may_end_stuck(spare_room)))
        {
            return None;
        }
        let has_old_pods = |i: &usize| !self.others[*i].is_empty();
        // New pods may be larger than old ones, so a subset in which they wait has proven less.
        let is_in_the_way = |i: usize| {
            bound(i) < shape[i] as usize && (handled.contains(&i) || openings.is_blocked(i))
        };
        let proven = subsets.filter(|&i| has_old_pods(&i) && spare_room(i) > 0);
        let starting =
            |i: &usize| !handled.contains(i) && self.own[*i].len() as u64 + self.creating[*i] > 0;
        proven
            .max_by_key(|&i| (!is_in_the_way(i), so_far == Some(i), spare_room(i)))
            .or(so_far.filter(|&i| bound(i) > 0))
            .or(destination.filter(has_old_pods))
            .or((0..self.own.len()).filter(has_old_pods).find(starting))
            .or(so_far)
    }

    /// The old pods of the spare subset that go last.
    ///
    /// This cannot wait until a new pod is available, for an old one is deleted in that instant. It does
    /// wait until the subset's old pods are about to run out, since a scale-in keeps them in place of the base.
    fn hold_back(&self, spare: usize) -> Vec<&'pod Pod> {
        let (already, mut pods) = (self.held_back(spare), self.others[spare].clone());
        let spare_room = self.spare_room(spare, &self.layout.sequence.shape(self.size));
        let unavailable = self.own.iter().flatten().filter(|pod| !self.is_available(pod)).count();
        let next_round = (unavailable + self.creating.iter().sum::<u64>() as usize).max(1);
        // More at once make the rollout faster, and would cost the base more if it failed.
        let (count, rounds) =
            if self.has_served() { (spare_room.max(already).max(1), 2) } else { (1, 1) };
        if already == 0 && pods.len() >= count + rounds * next_round {
            return Vec::new();
        }
        pods.sort_by_key(|pod| (!pod.is_ready(), pod.cost != Some(cost::HELD_BACK), pod.cost));
        pods.truncate(count);
        pods
    }

    /// The old pods of blocked subsets that go next: one for each new pod that is about to be available.
    fn give_way(&self, openings: &Openings<'_>, spare: Option<usize>) -> Vec<&'pod Pod> {
        let own = || self.own.iter().flatten();
        let blocked = (0..self.own.len()).filter(|&i| openings.is_blocked(i) && Some(i) != spare);
        if blocked.clone().next().is_none() || !own().any(|pod| self.is_available(pod)) {
            return Vec::new();
        }
        let starting = own().filter(|pod| {
            pod.node.is_some()
                && !self.is_available(pod)
                && !self.alarm.has_passed(pod.created, LONGEST_START)
        });
        let shape = self.layout.sequence.shape(self.size);
        let in_the_way = blocked.flat_map(|i| {
            let mut pods = self.others[i].clone();
            pods.sort_by_key(|pod| pod.cost);
            pods.into_iter().take((shape[i] as usize).saturating_sub(self.bound(i)))
        });
        in_the_way.take(starting.count()).collect()
    }

    fn is_available(&self, pod: &Pod) -> bool {
        pod.ready_since.is_some_and(|since| {
            self.min_ready.is_zero() || self.alarm.has_passed(since, self.min_ready)
        })
    }

    fn has_served(&self) -> bool {
        self.own.iter().flatten().any(|pod| pod.is_ready())
    }

    /// How many of the revision's pods have a node in this subset.
    fn bound(&self, subset: usize) -> usize {
        self.own[subset].iter().filter(|pod| pod.node.is_some()).count()
    }

    /// How many pods beyond its part of the shape the subset is seen to hold.
    fn spare_room(&self, subset: usize, shape: &[u64]) -> usize {
        (self.bound(subset) + self.others[subset].len()).saturating_sub(shape[subset] as usize)
    }

    fn held_back(&self, subset: usize) -> usize {
        self.others[subset].iter().filter(|pod| pod.cost == Some(cost::HELD_BACK)).count()
    }

    /// Whether the old pods are few, and the one that goes last is not where room is known to be.
    ///
    /// That takes a rollback or an edit. Otherwise the first new pod has tried its very subset.
    fn may_end_stuck(&self, spare_room: impl Fn(usize) -> usize) -> bool {
        let subsets = || self.others.iter().enumerate();
        let old = || subsets().flat_map(|(i, pods)| pods.iter().map(move |pod| (pod.cost, i)));
        let surge: usize = old().map(|(_, i)| spare_room(i)).max().unwrap_or(0);
        old().count() <= 3 * surge && old().max().is_some_and(|(_, i)| spare_room(i) == 0)
    }
}
