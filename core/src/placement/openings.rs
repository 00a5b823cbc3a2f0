//! Which subsets take a revision's pods at present, and so where its next pod goes.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::fit::Barriers;
use crate::{
    api::{SubsetCondition, SubsetStatus, WorkloadSpreadStatus},
    condition::Verdict,
    spread::{Cap, Layout, OnFailure},
};

/// Stands for the time of a closure that the spec makes.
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
    /// By subset, whether it is known to have no node that may hold a pod.
    lacks_nodes: Vec<bool>,
    /// Whether pods that are in no subset find no node either.
    overflow_is_full: bool,
    /// By subset, since when the pods of another revision have been in this one's way.
    pub(crate) blocked: Vec<Option<Timestamp>>,
    pub(crate) leeway: Leeway,
}

/// How far a revision may go around the subsets that are blocked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Leeway {
    /// The size that it is on its way to. It may take the slots of that shape in any order.
    pub size: u64,
    /// How many of its pods may be outside that shape.
    pub beyond: u64,
}

impl Leeway {
    /// The numbers are in the message because Kruise's CRD would prune any field of ours.
    pub fn condition(self, since: Timestamp) -> SubsetCondition {
        let Self { size, beyond } = self;
        let message = format!("Pods take later slots of the first {size}, and {beyond} beyond");
        SubsetCondition::new(
            SubsetCondition::BLOCKED,
            Verdict::yes("PredecessorInTheWay", message),
            since,
        )
    }

    fn parse(message: &str) -> Option<Self> {
        let words = message.split(|c: char| !c.is_ascii_digit());
        let mut numbers = words.filter_map(|word| word.parse::<u32>().ok().map(u64::from));
        Some(Self { size: numbers.next()?, beyond: numbers.next()? })
    }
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
            // The status may predate a spec that has made the spread Fixed.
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
            if let Some(blocked) = own.and_then(|own| own.condition(SubsetCondition::BLOCKED))
                && let Some((leeway, Time(since))) =
                    Leeway::parse(&blocked.message).zip(blocked.last_transition_time.clone())
            {
                (openings.blocked[i], openings.leeway) = (Some(since), leeway);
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
            leeway: Leeway::default(),
        }
    }

    pub fn closed_since(&self, subset: usize) -> Option<Timestamp> {
        self.closures[subset]
    }

    /// Whether it takes the next pod, if only as a probe.
    pub fn is_open(&self, subset: usize) -> bool {
        self.closures[subset].is_none() || self.probes[subset]
    }

    /// Whether it closed because it failed a pod, and not by hand.
    pub(crate) fn has_tripped(&self, subset: usize) -> bool {
        self.closures[subset].is_some() && !self.layout.subsets[subset].is_closed()
    }

    /// The same openings, with this subset closed too.
    pub(crate) fn without(&self, subset: usize, now: Timestamp) -> Self {
        let mut openings = self.clone();
        (openings.closures[subset], openings.probes[subset]) = (Some(now), false);
        openings
    }

    pub fn allows_a_probe(&self) -> bool {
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

    /// Notes that a pod goes to this subset, which uses up its probe if it is closed.
    pub(crate) fn take_probe(&mut self, subset: usize) {
        self.probes[subset] = false;
    }

    /// Whether pods are known to find no node in this subset, or in no subset for `None`.
    pub(crate) fn is_dead_end(&self, place: Option<usize>) -> bool {
        place.map_or(self.overflow_is_full, |subset| !self.is_open(subset))
    }

    /// Whether a pod that goes to no subset must keep off the nodes of those that were closed by hand.
    pub(crate) fn keeps_off(&self) -> bool {
        !self.overflow_is_full && self.layout.closed_terms().next().is_some()
    }

    pub fn is_blocked(&self, subset: usize) -> bool {
        self.blocked[subset].is_some()
    }

    /// Where the next pod of a revision goes that holds these slots.
    pub fn choose(&self, held: &[u64], barriers: &Barriers) -> Option<usize> {
        Some(self.avoid_blocked(self.usual(held, barriers)?, held, barriers))
    }

    /// The same, were no subset blocked.
    pub(crate) fn usual(&self, held: &[u64], barriers: &Barriers) -> Option<usize> {
        let size = held.iter().sum::<u64>() + 1;
        let Some(home) = self.home(held) else { return self.beyond_caps(held, size, barriers) };
        if self.is_open(home) && barriers.allows(home) {
            return Some(home);
        }
        self.detour(home, held, size, barriers)
    }

    /// Where a pod goes that has no slot: nowhere, unless it could not run then.
    pub(crate) fn beyond_caps(
        &self,
        held: &[u64],
        size: u64,
        barriers: &Barriers,
    ) -> Option<usize> {
        if barriers.needs_subset() { self.by_volumes(held, size, barriers) } else { None }
    }

    /// Volumes win over caps and closures.
    fn by_volumes(&self, held: &[u64], size: u64, barriers: &Barriers) -> Option<usize> {
        let cap = |subset| self.layout.sequence.cap(subset, size);
        let excess = |subset| cap(subset).map_or(0, |cap| (held[subset] + 1).saturating_sub(cap));
        let reaching = (0..held.len()).filter(|&subset| barriers.allows(subset));
        reaching.min_by_key(|&subset| (!self.is_open(subset), excess(subset)))
    }

    /// The subset of the earliest slot that is not held. A pod that fell back holds the slot that
    /// it came from, while that is closed.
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

    /// The first open subset with nodes that a closed one names. It takes the pod whatever its cap.
    pub(crate) fn named_fallback(&self, home: usize, barriers: &Barriers) -> Option<usize> {
        self.named(home, |i| self.is_open(i) && barriers.allows(i) && !self.lacks_nodes[i])
    }

    fn named(&self, home: usize, is_usable: impl Fn(usize) -> bool) -> Option<usize> {
        let mut named = self.layout.fallbacks(home).iter().copied();
        if self.is_open(home) { None } else { named.find(|&other| is_usable(other)) }
    }

    /// Where a pod goes whose `home` is closed, full or barred to it, when the workload has `size`.
    ///
    /// A pod waits once, so a place that has a node comes before one that waits for an autoscaler.
    pub(crate) fn detour(
        &self,
        home: usize,
        held: &[u64],
        size: u64,
        barriers: &Barriers,
    ) -> Option<usize> {
        let may_unplace =
            self.layout.strategy.on_failure == OnFailure::MoveOrUnplace && !barriers.needs_subset();
        // An unplaced pod asks every autoscaler at once, except those of pools that it does not tolerate.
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

    /// The first of these subsets that is under its cap. No percentage caps the pods of a closed subset.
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

    /// Where a pod waits that no open subset takes, unless it starts unplaced.
    fn last_resort(
        &self,
        home: usize,
        held: &[u64],
        size: u64,
        barriers: &Barriers,
    ) -> Option<usize> {
        if barriers.is_tied() {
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

    /// A later slot for a pod that would go to a blocked subset, or that subset if there is none.
    pub(crate) fn avoid_blocked(&self, usual: usize, held: &[u64], barriers: &Barriers) -> usize {
        if !self.is_blocked(usual) {
            return usual;
        }
        let (sequence, Leeway { size, beyond }) = (&self.layout.sequence, self.leeway);
        let shape = sequence.shape(size);
        let is_free = |i: usize| self.is_open(i) && !self.is_blocked(i) && barriers.allows(i);
        let within = sequence.earliest(held, |i| is_free(i) && held[i] < shape[i]);
        if within.is_some() || outside(held, &shape) >= beyond {
            return within.unwrap_or(usual);
        }
        let takes_it =
            |i| is_free(i) && sequence.cap(i, size + beyond).is_none_or(|cap| held[i] < cap);
        let named = self.layout.fallbacks(usual).iter().copied().find(|&i| is_free(i));
        // Where pods wait for their subset, one that has no slots is never used.
        let may_move = self.layout.strategy.always_moves();
        let fallback = || sequence.fallback(held, size + beyond, |i| may_move && takes_it(i));
        named.or_else(|| sequence.earliest(held, takes_it)).or_else(fallback).unwrap_or(usual)
    }
}

/// How many pods are in a subset beyond its part of a shape.
pub(crate) fn outside(held: &[u64], shape: &[u64]) -> u64 {
    held.iter().zip(shape).map(|(held, share)| held.saturating_sub(*share)).sum()
}

/// The pods that subsets lack and their named fallbacks have in excess, as `(from, to, how many)`.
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

/// By subset, whether it is closed: by hand, or to any revision.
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

/// Notes that admission has sent a revision's pod to a closed subset, so that no other follows it.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{adaptive, at, layout, with_fallbacks};

    /// The subsets of the first pods, with these closed and these blocked.
    fn fill(layout: &Layout, [closed, blocked]: [&str; 2], leeway: Leeway, pods: usize) -> String {
        let mut openings = Openings { leeway, ..Openings::all(layout) };
        for (i, subset) in layout.subsets.iter().enumerate() {
            openings.closures[i] = closed.contains(&subset.name).then_some(at(0));
            openings.blocked[i] = blocked.contains(&subset.name).then_some(at(0));
        }
        let mut held = vec![0; layout.subsets.len()];
        let place = |_| match openings.choose(&held, &Barriers::default()) {
            Some(subset) => {
                held[subset] += 1;
                layout.subsets[subset].name.as_str()
            }
            None => "-",
        };
        (0..pods).map(place).collect()
    }

    #[test]
    fn a_named_fallback_takes_a_closed_subsets_slots_and_no_others() {
        for (limits, fallbacks, closed, expected) in [
            ("34% 33% 33%", "b c a", "a", "bbcbbc"),
            ("34% 33% 33%", "b c a", "c", "abaaba"),
            ("34% 33% 33%", "bc ca ab", "ab", "cccccc"),
            ("1 2 -", "- a -", "b", "aaaccc"),
            ("2..30% -", "- a", "b", "aaaaaa"),
            ("50% 50%", "b a", "ab", "ababab"),
        ] {
            let layout = with_fallbacks(limits, fallbacks);
            assert_eq!(fill(&layout, [closed, ""], Leeway::default(), 6), expected, "{limits}");
        }
    }

    #[test]
    fn every_other_percentage_has_room_and_only_a_policys_pod_leaves_the_subsets() {
        for (limits, closed, own, in_policy) in [
            ("30% -", "b", "aaaa", "aaaa"),
            ("34% 33% 33%", "c", "abab", "abab"),
            ("0% -", "b", "bbbb", "----"),
            ("2 -", "b", "aabb", "aa--"),
            ("2 -", "ab", "aabb", "----"),
            ("1 2", "a", "bb--", "bb--"),
        ] {
            let mut layout = adaptive(limits, 30, None);
            assert_eq!(fill(&layout, [closed, ""], Leeway::default(), 4), own, "{limits}");
            layout.strategy = layout.strategy.in_policy();
            assert_eq!(fill(&layout, [closed, ""], Leeway::default(), 4), in_policy, "{limits}");
        }
    }

    #[test]
    fn a_place_with_a_node_comes_before_one_that_waits_for_an_autoscaler() {
        let mut layout = with_fallbacks("- - -", "bc - -");
        let next = |layout: &Layout, lacks_nodes: [bool; 3], overflow_is_full| {
            let openings = Openings::all(layout).without(0, at(0));
            let openings =
                Openings { lacks_nodes: lacks_nodes.into(), overflow_is_full, ..openings };
            openings.choose(&[0; 3], &Barriers::default())
        };
        assert_eq!(next(&layout, [true, true, false], false), Some(2));
        assert_eq!(next(&layout, [true; 3], false), Some(1));
        layout.strategy = layout.strategy.in_policy();
        layout.subsets[2].tolerations = Some(vec![Default::default()]);
        assert_eq!([false, true].map(|full| next(&layout, [true; 3], full)), [None, Some(2)]);
    }

    #[test]
    fn a_blocked_subset_is_filled_last_and_left_only_as_far_as_the_leeway_goes() {
        for (layout, size, beyond, expected) in [
            (layout("2 -"), 3, 0, "baa"),
            (layout("50% 50%"), 4, 0, "bbaa"),
            (layout("4 -"), 4, 0, "aaaa"),
            (layout("4 -"), 4, 1, "baaa"),
            (layout("- -"), 4, 1, "aaaa"),
            (adaptive("- -", 30, None), 4, 2, "bbaa"),
            (layout("2 1"), 3, 1, "baa"),
        ] {
            assert_eq!(fill(&layout, ["", "a"], Leeway { size, beyond }, size as usize), expected);
        }
    }

    #[test]
    fn the_leeway_survives_the_status() {
        let leeway = Leeway { size: 12, beyond: 0 };
        assert_eq!(Leeway::parse(&leeway.condition(at(0)).message), Some(leeway));
    }
}
