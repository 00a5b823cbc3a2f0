//! Which subsets take a revision's pods at present, and so where its next pod goes.

mod rerouting;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub(crate) use self::rerouting::Rerouting;
use super::fit::Barriers;
use crate::{
    api::{SubsetCondition, SubsetStatus, WorkloadSpreadStatus},
    spread::{Cap, Layout, OnFailure},
};

/// The time that is given for a subset which the spec closes by hand.
const BY_HAND: Timestamp = Timestamp::UNIX_EPOCH;

#[derive(Clone, Debug)]
pub struct Openings<'a> {
    layout: &'a Layout,
    /// By subset, when it was closed.
    closures: Vec<Option<Timestamp>>,
    /// By subset, whether it takes one pod although it is closed.
    probes: Vec<bool>,
    /// By subset, whether that pod is on its way already.
    probed: Vec<bool>,
    /// By subset, whether it is known to have no node that would take a pod.
    lacks_nodes: Vec<bool>,
    /// Whether pods that are in no subset find no node either.
    overflow_is_full: bool,
    /// By subset, since when the pods of another revision have left this revision no room there.
    pub(crate) blocked: Vec<Option<Timestamp>>,
    pub(crate) rerouting: Rerouting,
}

impl<'a> Openings<'a> {
    pub fn of(layout: &'a Layout, status: &WorkloadSpreadStatus, revision: &str) -> Self {
        let own = status.versioned_subset_statuses.get(revision).map_or(&[][..], Vec::as_slice);
        let mut openings = Self::all(layout);
        for (i, subset) in layout.subsets.iter().enumerate() {
            let named = |entry: &&SubsetStatus| entry.name == subset.name;
            let (own, all) = (own.iter().find(named), status.subset_statuses.iter().find(named));
            let has = |entry: Option<&SubsetStatus>, type_, holds| {
                entry
                    .and_then(|entry| entry.condition(type_))
                    .is_some_and(|one| one.holds() == holds)
            };
            // A spread that always waits ignores stored closures, which may be from before the spec
            // made it Fixed.
            if subset.is_closed() {
                openings.closures[i] = Some(BY_HAND);
            } else if !layout.strategy.always_waits() {
                let breaker = all.filter(|all| all.is_closed_to_all()).or(own);
                openings.closures[i] = breaker.and_then(SubsetStatus::closed_since);
                openings.probes[i] = has(breaker, SubsetCondition::PROBE, true);
                openings.probed[i] = has(breaker, SubsetCondition::PROBE, false);
                openings.lacks_nodes[i] = has(all, SubsetCondition::NODES_MATCHED, false);
            }
            openings.overflow_is_full |= has(own, SubsetCondition::OVERFLOW, false);
            if let Some(own) = own
                && let Some(blocked) = own.condition(SubsetCondition::BLOCKED)
                && let Some(Time(since)) = blocked.last_transition_time
            {
                openings.blocked[i] = Some(since);
                openings.rerouting = Rerouting::read(own, status);
            }
        }
        openings
    }

    fn all(layout: &'a Layout) -> Self {
        let (none, no) = (vec![None; layout.subsets.len()], vec![false; layout.subsets.len()]);
        Self {
            layout,
            closures: none.clone(),
            probes: no.clone(),
            probed: no.clone(),
            lacks_nodes: no,
            overflow_is_full: false,
            blocked: none,
            rerouting: Rerouting::default(),
        }
    }

    pub fn closed_since(&self, subset: usize) -> Option<Timestamp> {
        self.closures[subset]
    }

    /// Whether the subset takes the next pod, if only as a probe.
    pub fn is_open(&self, subset: usize) -> bool {
        self.closures[subset].is_none() || self.probes[subset]
    }

    /// Whether the subset closed because it failed a pod, and not by hand.
    pub(crate) fn has_tripped(&self, subset: usize) -> bool {
        self.closures[subset].is_some() && !self.layout.subsets[subset].is_closed()
    }

    /// The same openings, with this subset closed too.
    pub(crate) fn without(&self, subset: usize, now: Timestamp) -> Self {
        let mut openings = self.clone();
        (openings.closures[subset], openings.probes[subset]) = (Some(now), false);
        openings
    }

    pub(crate) fn allows_a_probe(&self) -> bool {
        self.probes.contains(&true)
    }

    pub(crate) fn is_being_probed(&self, subset: usize) -> bool {
        self.probed[subset]
    }

    /// The same openings, with a probe allowed only in the subsets that `keep` accepts.
    pub(crate) fn with_probes(&self, keep: impl Fn(usize) -> bool) -> Self {
        let probes = self.probes.iter().enumerate().map(|(i, allowed)| *allowed && keep(i));
        Self { probes: probes.collect(), ..self.clone() }
    }

    /// Notes that a pod goes to this subset. If the subset is closed, that pod uses up its probe.
    pub(crate) fn take_probe(&mut self, subset: usize) {
        self.probes[subset] = false;
    }

    /// Whether pods are known to find no node in this subset, or in no subset for `None`.
    pub(crate) fn is_dead_end(&self, place: Option<usize>) -> bool {
        place.map_or(self.overflow_is_full, |subset| !self.is_open(subset))
    }

    /// Whether an unplaced pod must keep off the nodes of the subsets that were closed by hand.
    pub(crate) fn keeps_off(&self) -> bool {
        !self.overflow_is_full && self.layout.closed_terms().next().is_some()
    }

    pub fn is_blocked(&self, subset: usize) -> bool {
        self.blocked[subset].is_some()
    }

    /// The subset for a revision's next pod. `held` is how many slots the revision has in each subset.
    pub fn choose(&self, held: &[u64], barriers: &Barriers) -> Option<usize> {
        Some(self.avoid_blocked(self.usual(held, barriers)?, held, barriers))
    }

    /// The subset that [`choose`](Self::choose) would give if no subset were blocked.
    pub(crate) fn usual(&self, held: &[u64], barriers: &Barriers) -> Option<usize> {
        let size = held.iter().sum::<u64>() + 1;
        let Some(home) = self.home(held) else { return self.beyond_caps(held, size, barriers) };
        if self.is_open(home) && barriers.allows(home) {
            return Some(home);
        }
        self.detour(home, held, size, barriers)
    }

    /// The subset for a pod that has no slot. Such a pod starts unplaced, unless it can run only with a
    /// subset's rules.
    pub(crate) fn beyond_caps(
        &self,
        held: &[u64],
        size: u64,
        barriers: &Barriers,
    ) -> Option<usize> {
        if barriers.needs_subset() { self.by_volumes(held, size, barriers) } else { None }
    }

    /// The best of the subsets that reach the pod's volumes, even if it is closed or over its cap.
    fn by_volumes(&self, held: &[u64], size: u64, barriers: &Barriers) -> Option<usize> {
        let cap = |subset| self.layout.sequence.cap(subset, size);
        let excess = |subset| cap(subset).map_or(0, |cap| (held[subset] + 1).saturating_sub(cap));
        let reaching = (0..held.len()).filter(|&subset| barriers.allows(subset));
        reaching
            .min_by_key(|&subset| (self.layout.bars(subset), !self.is_open(subset), excess(subset)))
    }

    /// The pod's home, which is the subset of the earliest slot that is not held. While a subset is
    /// closed, the pods in its named fallbacks count as holding its slots.
    pub(crate) fn home(&self, held: &[u64]) -> Option<usize> {
        let sequence = &self.layout.sequence;
        if !self.layout.has_fallbacks() || (0..held.len()).all(|subset| self.is_open(subset)) {
            return sequence.earliest(held, |_| true);
        }
        let (mut slots, shape) = (held.to_vec(), sequence.shape(held.iter().sum::<u64>() + 1));
        for (from, to, pods) in fallen_back(self.layout, held, &shape, |from| !self.is_open(from)) {
            (slots[from], slots[to]) = (slots[from] + pods, slots[to] - pods);
        }
        sequence.earliest(&slots, |_| true)
    }

    /// If `home` is closed, the first of its named fallbacks that is open and has nodes. A named
    /// fallback takes the pod whatever its cap.
    pub(crate) fn named_fallback(&self, home: usize, barriers: &Barriers) -> Option<usize> {
        self.named(home, |i| self.is_open(i) && barriers.allows(i) && !self.lacks_nodes[i])
    }

    fn named(&self, home: usize, is_usable: impl Fn(usize) -> bool) -> Option<usize> {
        let mut named = self.layout.fallbacks(home).iter().copied();
        if self.is_open(home) { None } else { named.find(|&other| is_usable(other)) }
    }

    /// The subset for a pod whose `home` is closed, full or barred to it, when the workload has `size`
    /// pods.
    ///
    /// A pod is to wait only once, so a place that has a node comes before a place that needs an
    /// autoscaler.
    pub(crate) fn detour(
        &self,
        home: usize,
        held: &[u64],
        size: u64,
        barriers: &Barriers,
    ) -> Option<usize> {
        let may_unplace =
            self.layout.strategy.on_failure == OnFailure::MoveOrUnplace && !barriers.needs_subset();
        // A pending pod in no subset makes every pool's autoscaler act, except in pools whose taints it
        // does not tolerate. So only a subset that adds tolerations is worth waiting in.
        let is_worth_a_wait =
            |i: usize| !may_unplace || (self.overflow_is_full && self.layout.subsets[i].widens());
        let first = |is_eligible: &dyn Fn(usize) -> bool| {
            let takes_it = |i| self.is_open(i) && barriers.allows(i) && is_eligible(i);
            self.named(home, takes_it).or_else(|| self.with_room(home, held, size, takes_it))
        };
        first(&|i| !self.lacks_nodes[i]).or_else(|| first(&is_worth_a_wait)).or_else(|| {
            let waits_in = self.last_resort(home, held, size, barriers);
            waits_in.filter(|&subset| !(may_unplace && self.has_tripped(subset)))
        })
    }

    /// The first subset that `takes_it` accepts and that is under its cap. If `home` is closed,
    /// percentages do not limit where its pods go.
    fn with_room(
        &self,
        home: usize,
        held: &[u64],
        size: u64,
        takes_it: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let sequence = &self.layout.sequence;
        let has_room =
            |i| self.is_shared() || sequence.cap(i, size).is_none_or(|cap| held[i] < cap);
        let is_uncapped = sequence.has_percentages() && !self.is_open(home);
        let found = sequence.fallback(held, size, |i| takes_it(i) && has_room(i));
        found.or_else(|| sequence.earliest(held, |i| is_uncapped && takes_it(i)))
    }

    /// The subset in which a pod waits if no open subset takes it. `None` if the pod starts unplaced.
    fn last_resort(
        &self,
        home: usize,
        held: &[u64],
        size: u64,
        barriers: &Barriers,
    ) -> Option<usize> {
        if barriers.is_pinned_by_volume() {
            return self.by_volumes(held, size, barriers);
        }
        // A count on the last subset says that further pods start unplaced, unless fallbacks say where they go.
        let last = held.len() - 1;
        let overflows = matches!(self.layout.sequence.limits()[last].cap, Cap::Count(_))
            && self.is_open(last)
            && !self.layout.has_fallbacks();
        (self.has_tripped(home) && barriers.allows(home) && !overflows).then_some(home)
    }

    /// Whether the open subsets share the percentage of a closed one.
    pub(crate) fn is_shared(&self) -> bool {
        self.layout.sequence.shares_closed_parts()
            && (0..self.probes.len()).any(|i| !self.is_open(i))
    }

    /// If the `usual` subset is blocked, the subset of a later slot. If no such slot is free, the
    /// `usual` subset.
    pub(crate) fn avoid_blocked(&self, usual: usize, held: &[u64], barriers: &Barriers) -> usize {
        if !self.is_blocked(usual) {
            return usual;
        }
        let (sequence, Rerouting { size, beyond }) = (&self.layout.sequence, self.rerouting);
        let shape = sequence.shape(size);
        let is_free = |i: usize| self.is_open(i) && !self.is_blocked(i) && barriers.allows(i);
        let within = sequence.earliest(held, |i| is_free(i) && held[i] < shape[i]);
        if within.is_some() || outside(held, &shape) >= beyond {
            return within.unwrap_or(usual);
        }
        let takes_it =
            |i| is_free(i) && sequence.cap(i, size + beyond).is_none_or(|cap| held[i] < cap);
        let named = self.layout.fallbacks(usual).iter().copied().find(|&i| is_free(i));
        // A subset without slots is used only under a strategy that always moves pods.
        let may_move = self.layout.strategy.always_moves();
        let fallback = || sequence.fallback(held, size + beyond, |i| may_move && takes_it(i));
        named.or_else(|| sequence.earliest(held, takes_it)).or_else(fallback).unwrap_or(usual)
    }
}

/// How many pods are in a subset beyond its part of a shape.
pub(crate) fn outside(held: &[u64], shape: &[u64]) -> u64 {
    held.iter().zip(shape).map(|(held, share)| held.saturating_sub(*share)).sum()
}

/// The pods that a subset lacks and that its named fallbacks have in excess, as `(from, to, how many)`.
pub(crate) fn fallen_back(
    layout: &Layout,
    held: &[u64],
    shape: &[u64],
    is_counted: impl Fn(usize) -> bool,
) -> Vec<(usize, usize, u64)> {
    let (mut held, mut found) = (held.to_vec(), Vec::new());
    for from in (0..held.len()).filter(|&from| is_counted(from)) {
        for &to in layout.fallbacks(from) {
            let pods =
                shape[from].saturating_sub(held[from]).min(held[to].saturating_sub(shape[to]));
            if pods > 0 {
                (held[from], held[to]) = (held[from] + pods, held[to] - pods);
                found.push((from, to, pods));
            }
        }
    }
    found
}

/// By subset, whether it is closed by hand, or closed to at least one revision.
pub fn closures(layout: &Layout, status: &WorkloadSpreadStatus) -> Vec<bool> {
    let has_tripped = |name: &str| {
        let entry = status.subset_statuses.iter().find(|entry| entry.name == name);
        !layout.strategy.always_waits() && entry.is_some_and(|entry| entry.closed_since().is_some())
    };
    layout.subsets.iter().map(|subset| subset.is_closed() || has_tripped(&subset.name)).collect()
}

/// When the clock allows a probe in a subset that closed at `since`.
pub fn probe_at(layout: &Layout, since: Timestamp) -> Timestamp {
    since.checked_add(layout.strategy.probe_after).unwrap_or(Timestamp::MAX)
}

/// Notes that admission has sent a revision's pod to a closed subset, so that no other pod follows it.
pub(crate) fn record_probe(
    status: &mut WorkloadSpreadStatus,
    revision: &str,
    subset: &str,
    now: Timestamp,
) {
    let own = status.versioned_subset_statuses.get_mut(revision).into_iter().flatten();
    let entries = own.chain(&mut status.subset_statuses).filter(|entry| entry.name == subset);
    for entry in entries.filter(|entry| entry.condition(SubsetCondition::PROBE).is_some()) {
        entry.ensure(SubsetCondition::probe(false, now));
    }
}
