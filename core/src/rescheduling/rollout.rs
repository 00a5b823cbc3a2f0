//! Getting a revision past the pods of its predecessor, in pools that have no room for both.
//!
//! A new pod that finds no node where old pods run says nothing about the pool: it has room for
//! the shape, only not yet. So the subset is not closed. It is *blocked* for that revision, which
//! takes the later slots of its shape first.
//!
//! Each of those pods lets one old pod go. The old revision keeps its usual order, which keeps its
//! base while the new one may yet fail, with one exception: it *holds back* a pod where there is room
//! to spare. The blocked subsets therefore give up their pods before that spare room is gone.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use crate::{
    objects::Pod,
    placement::{Barriers, Openings, cost, openings::Leeway, openings::outside},
    spread::Policy,
};

/// The scheduler may not yet have seen that an old pod has just gone.
const GRACE: SignedDuration = SignedDuration::from_secs(1);

/// A Deployment's default deadline. A pod that is not ready by then is not waited for.
const LONGEST_START: SignedDuration = SignedDuration::from_mins(10);

/// The smallest share, 1%, gains a slot once in this many pods.
const FURTHEST_SLOT: u64 = 100;

/// A pod that has waited for a node, since when, and where it cannot go.
pub(crate) type Waiting<'a, 'pod> = (&'pod Pod, Timestamp, &'a Barriers);

/// One revision beside the others. Each list is by subset.
pub(crate) struct Rollout<'a, 'pod> {
    pub policy: &'a Policy,
    /// The target's size.
    pub size: u64,
    pub own: &'a [Vec<&'pod Pod>],
    /// Its pods that were admitted and have not been seen.
    pub creating: Vec<u64>,
    pub waiting: Vec<Vec<Waiting<'a, 'pod>>>,
    /// The active pods of other revisions that have a node.
    pub others: Vec<Vec<&'pod Pod>>,
    /// Whether room is all that its pods can lack there.
    pub fits: &'a [bool],
    /// Whether a node or room has been gained since the last step, or room is about to be.
    pub has_gained: Vec<bool>,
    /// How long an autoscaler gets, before a pod that finds no room anywhere tries again elsewhere.
    pub dwell: SignedDuration,
    pub min_ready: SignedDuration,
    pub now: Timestamp,
}

#[derive(Default)]
pub(crate) struct Step<'pod> {
    /// Pods to delete, since their replacements will take another slot.
    pub moves: Vec<&'pod Pod>,
    /// The subsets whose waiting pods this takes care of. They are not closed.
    pub handled: Vec<usize>,
    /// The pods of other revisions that go last.
    pub held_back: Vec<&'pod Pod>,
    pub until: Option<Timestamp>,
}

impl<'pod> Rollout<'_, 'pod> {
    /// Brings the revision's `openings` up to date.
    pub fn step(&self, openings: &mut Openings<'_>) -> Step<'pod> {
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
        step.held_back = self.hold_back(openings, &step.handled, destination);

        let standstill = self.standstill();
        for subset in step.handled.clone() {
            for &(pod, since, barriers) in &self.waiting[subset] {
                if !self.has_passed(since, GRACE, &mut step) {
                    continue;
                }
                let since =
                    since.max(*openings.blocked[subset].get_or_insert(self.now)).max(standstill);
                held[subset] -= 1;
                let to = self.way_out(subset, (since, barriers), &held, openings, &mut step);
                held[to.unwrap_or(subset)] += 1;
                step.moves.extend(to.map(|_| pod));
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
        is_diverted || (self.fits[subset] && !self.others[subset].is_empty())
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
        let patience = self.policy.adaptive.map_or(self.dwell, |adaptive| adaptive.patience);
        if within.is_some() || !self.has_passed(since, patience, step) {
            return within;
        }

        // Where the old revision found no room, the new one will find none either.
        let (shape, mut wider) = (self.policy.sequence.shape(self.size), openings.clone());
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

        if self.policy.can_close(subset) {
            step.handled.retain(|other| *other != subset);
        }
        // Another pool may have room by now, or an autoscaler that this one lacks.
        if self.has_passed(since, self.dwell.max(patience), step) {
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
        let overdue = waiting.filter(|(_, since, _)| self.now.duration_since(*since) >= GRACE);
        let waiting: HashSet<_> = overdue.map(|(pod, ..)| &pod.uid).collect();
        let own = || self.own.iter().flatten();
        let last_ready =
            own().filter_map(|pod| pod.ready_since).max().map(|time| time.min(self.now));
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
        handled.iter().for_each(|&i| openings.blocked[i] = Some(self.now));
        held[subset] -= 1;
        openings
            .choose(&held, self.waiting[subset].first()?.2)
            .filter(|&to| !openings.is_blocked(to))
    }

    /// This cannot wait until a new pod is available, for an old one is deleted in that instant.
    fn hold_back(
        &self,
        openings: &Openings<'_>,
        handled: &[usize],
        destination: Option<usize>,
    ) -> Vec<&'pod Pod> {
        let subsets = 0..self.own.len();
        let already = |i: usize| {
            self.others[i].iter().filter(|pod| pod.cost == Some(cost::HELD_BACK)).count()
        };
        let so_far = subsets.clone().find(|&i| already(i) > 0);
        let shape = self.policy.sequence.shape(self.size);
        let bound = |i: usize| self.own[i].iter().filter(|pod| pod.node.is_some()).count();
        let spare_room =
            |i: usize| (bound(i) + self.others[i].len()).saturating_sub(shape[i] as usize);
        let has_served = self.own.iter().flatten().any(|pod| pod.is_ready());
        let is_hindered = !handled.is_empty() || openings.blocked.iter().any(Option::is_some);
        if !(is_hindered || so_far.is_some() || (has_served && self.may_end_stuck(spare_room))) {
            return Vec::new();
        }
        let has_old_pods = |i: &usize| !self.others[*i].is_empty();
        // New pods may be larger than old ones, so a subset in which they wait has proven less.
        let is_in_the_way = |i: usize| {
            bound(i) < shape[i] as usize && (handled.contains(&i) || openings.is_blocked(i))
        };
        let proven = subsets.filter(|&i| has_old_pods(&i) && spare_room(i) > 0);
        let starting =
            |i: &usize| !handled.contains(i) && self.own[*i].len() as u64 + self.creating[*i] > 0;
        let spare = proven
            .max_by_key(|&i| (!is_in_the_way(i), so_far == Some(i), spare_room(i)))
            .or(so_far.filter(|&i| bound(i) > 0))
            .or(destination.filter(has_old_pods))
            .or((0..self.own.len()).filter(has_old_pods).find(starting))
            .or(so_far);
        let Some(spare) = spare else { return Vec::new() };

        // More at once make the rollout faster, and would cost the base more if it failed.
        let count = if has_served { spare_room(spare).max(already(spare)).max(1) } else { 1 };
        let mut pods = self.others[spare].clone();
        pods.sort_by_key(|pod| (!pod.is_ready(), pod.cost != Some(cost::HELD_BACK), pod.cost));
        pods.truncate(count);
        pods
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

    /// If it has not, the step is due again when it has.
    fn has_passed(&self, since: Timestamp, wait: SignedDuration, step: &mut Step<'_>) -> bool {
        let end = since.checked_add(wait).unwrap_or(Timestamp::MAX);
        if self.now < end {
            step.until = Some(step.until.map_or(end, |until| until.min(end)));
        }
        end <= self.now
    }
}
