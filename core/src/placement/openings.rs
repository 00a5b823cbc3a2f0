//! Which subsets take a revision's pods at present, and so where its next pod goes.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::fit::Barriers;
use crate::{
    api::{Subset, SubsetCondition, SubsetStatus, WorkloadSpreadStatus, stored_time},
    spread::Policy,
};

/// Stands for the time of a closure that the spec makes.
const BY_HAND: Timestamp = Timestamp::UNIX_EPOCH;

#[derive(Clone, Debug)]
pub struct Openings<'a> {
    policy: &'a Policy,
    /// By subset, when it was closed.
    pub(crate) closures: Vec<Option<Timestamp>>,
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
        SubsetCondition {
            type_: SubsetCondition::BLOCKED.into(),
            status: "True".into(),
            last_transition_time: Some(stored_time(since)),
            reason: "PredecessorInTheWay".into(),
            message: format!(
                "Pods take later slots of the first {}, and {} beyond",
                self.size, self.beyond
            ),
        }
    }

    fn parse(message: &str) -> Option<Self> {
        let words = message.split(|c: char| !c.is_ascii_digit());
        let mut numbers = words.filter_map(|word| word.parse::<u32>().ok().map(u64::from));
        Some(Self { size: numbers.next()?, beyond: numbers.next()? })
    }
}

impl<'a> Openings<'a> {
    pub fn of(policy: &'a Policy, status: &WorkloadSpreadStatus, revision: &str) -> Self {
        let own = status.versioned_subset_statuses.get(revision).map_or(&[][..], Vec::as_slice);
        let mut openings = Self::all(policy);
        for (i, subset) in policy.subsets.iter().enumerate() {
            let named = |entry: &&SubsetStatus| entry.name == subset.name;
            let (own, all) = (own.iter().find(named), status.subset_statuses.iter().find(named));
            // A subset that has nodes may have room for a revision other than the one that closed it.
            let all = all.filter(|all| all.condition(SubsetCondition::HAS_NODES).is_none());
            // The status may predate a spec that dropped Adaptive or moved this subset to the end.
            if subset.is_closed() {
                openings.closures[i] = Some(BY_HAND);
            } else if policy.can_close(i) {
                openings.closures[i] =
                    all.into_iter().chain(own).find_map(SubsetStatus::closed_since);
            }
            if let Some(blocked) = own.and_then(|own| own.condition(SubsetCondition::BLOCKED))
                && let Some((leeway, Time(since))) =
                    Leeway::parse(&blocked.message).zip(blocked.last_transition_time.clone())
            {
                (openings.blocked[i], openings.leeway) = (Some(since), leeway);
            }
        }
        openings
    }

    fn all(policy: &'a Policy) -> Self {
        let none = vec![None; policy.subsets.len()];
        Self { policy, closures: none.clone(), blocked: none, leeway: Leeway::default() }
    }

    pub fn closed_since(&self, subset: usize) -> Option<Timestamp> {
        self.closures[subset]
    }

    pub fn is_open(&self, subset: usize) -> bool {
        self.closures[subset].is_none()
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
        let cap = |subset| self.policy.sequence.cap(subset, size);
        let excess = |subset| cap(subset).map_or(0, |cap| (held[subset] + 1).saturating_sub(cap));
        let reaching = (0..held.len()).filter(|&subset| barriers.allows(subset));
        reaching.min_by_key(|&subset| (!self.is_open(subset), excess(subset)))
    }

    /// The subset of the earliest slot that is not held. A pod that fell back holds the slot that
    /// it came from, while that is closed.
    pub(crate) fn home(&self, held: &[u64]) -> Option<usize> {
        let sequence = &self.policy.sequence;
        if (0..held.len()).all(|subset| self.named_fallback(subset, &Barriers::default()).is_none())
        {
            return sequence.earliest(held, |_| true);
        }
        let (mut slots, shape) = (held.to_vec(), sequence.shape(held.iter().sum::<u64>() + 1));
        for (from, to, pods) in fallen_back(self.policy, held, &shape, |from| !self.is_open(from)) {
            (slots[from], slots[to]) = (slots[from] + pods, slots[to] - pods);
        }
        sequence.earliest(&slots, |_| true)
    }

    /// The first open one that a closed subset names. It takes the pod whatever its cap.
    pub(crate) fn named_fallback(&self, home: usize, barriers: &Barriers) -> Option<usize> {
        let mut named = self.policy.fallbacks(home).iter().copied();
        let is_usable = |&other: &usize| self.is_open(other) && barriers.allows(other);
        if self.is_open(home) { None } else { named.find(is_usable) }
    }

    /// Where a pod goes whose `home` is closed, full or barred to it, when the workload has `size`.
    pub(crate) fn detour(
        &self,
        home: usize,
        held: &[u64],
        size: u64,
        barriers: &Barriers,
    ) -> Option<usize> {
        let sequence = &self.policy.sequence;
        let cap = |subset| sequence.cap(subset, size);
        let has_room =
            |subset| self.is_shared() || cap(subset).is_none_or(|cap| held[subset] < cap);
        let takes_it = |subset| self.is_open(subset) && barriers.allows(subset) && has_room(subset);
        let found =
            self.named_fallback(home, barriers).or_else(|| sequence.fallback(held, size, takes_it));
        if found.is_some() {
            found
        } else if barriers.is_tied() {
            self.by_volumes(held, size, barriers)
        } else {
            // An owner who names fallbacks has said where pods may go, so this one waits.
            let may_reopen = !self.is_open(home) && !self.policy.subsets[home].is_closed();
            (self.policy.has_fallbacks() && may_reopen && barriers.allows(home)).then_some(home)
        }
    }

    /// Whether the open subsets share the percentage of a closed one.
    pub(crate) fn is_shared(&self) -> bool {
        self.policy.sequence.shares_closed_parts() && self.closures.iter().any(Option::is_some)
    }

    /// A later slot for a pod that would go to a blocked subset, or that subset if there is none.
    pub(crate) fn avoid_blocked(&self, usual: usize, held: &[u64], barriers: &Barriers) -> usize {
        if !self.is_blocked(usual) {
            return usual;
        }
        let (sequence, Leeway { size, beyond }) = (&self.policy.sequence, self.leeway);
        let shape = sequence.shape(size);
        let is_free = |i: usize| self.is_open(i) && !self.is_blocked(i) && barriers.allows(i);
        let within = sequence.earliest(held, |i| is_free(i) && held[i] < shape[i]);
        if within.is_some() || outside(held, &shape) >= beyond {
            return within.unwrap_or(usual);
        }
        let takes_it =
            |i| is_free(i) && sequence.cap(i, size + beyond).is_none_or(|cap| held[i] < cap);
        let named = self.policy.fallbacks(usual).iter().copied().find(|&i| is_free(i));
        // Under Fixed, a subset that has no slots is never used.
        let fallback =
            || self.policy.adaptive.and_then(|_| sequence.fallback(held, size + beyond, takes_it));
        named.or_else(|| sequence.earliest(held, takes_it)).or_else(fallback).unwrap_or(usual)
    }
}

/// How many pods are in a subset beyond its part of a shape.
pub(crate) fn outside(held: &[u64], shape: &[u64]) -> u64 {
    held.iter().zip(shape).map(|(held, share)| held.saturating_sub(*share)).sum()
}

/// The pods that subsets lack and their named fallbacks have in excess, as `(from, to, how many)`.
pub(crate) fn fallen_back(
    policy: &Policy,
    held: &[u64],
    shape: &[u64],
    is_counted: impl Fn(usize) -> bool,
) -> Vec<(usize, usize, u64)> {
    let (mut held, mut found) = (held.to_vec(), Vec::new());
    for from in (0..held.len()).filter(|&from| is_counted(from)) {
        for &to in policy.fallbacks(from) {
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

/// When each subset was closed, by hand or as unschedulable to any revision.
pub fn closures(policy: &Policy, status: &WorkloadSpreadStatus) -> Vec<Option<Timestamp>> {
    let closed = |(i, subset): (usize, &Subset)| {
        if subset.is_closed() {
            return Some(BY_HAND);
        }
        // The status may predate a spec that dropped Adaptive or moved this subset to the end.
        let entry = status.subset_statuses.iter().find(|entry| entry.name == subset.name)?;
        if policy.can_close(i) { entry.closed_since() } else { None }
    };
    policy.subsets.iter().enumerate().map(closed).collect()
}

/// The time that a moved pod's replacement is given to appear and meet the scheduler.
const HANDOVER: SignedDuration = SignedDuration::from_secs(5);

/// When a subset that closed at `since` reopens: not before its pods have had the time to try
/// every later subset, or they would go round the first few for ever.
pub fn reopens_at(policy: &Policy, subset: usize, since: Timestamp) -> Timestamp {
    let Some(adaptive) = policy.adaptive else { return since };
    // The last subset's turn takes no waiting: if it can close, pods that wait there keep this one closed.
    let turns = policy.subsets.len().saturating_sub(subset + 2) as i32;
    let round = (adaptive.patience + HANDOVER) * turns + HANDOVER;
    since.checked_add(adaptive.closed_for.max(round)).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{adaptive, at, policy, with_fallbacks};

    /// The subsets of the first pods, with these closed and these blocked.
    fn fill(policy: &Policy, [closed, blocked]: [&str; 2], leeway: Leeway, pods: usize) -> String {
        let mut openings = Openings { leeway, ..Openings::all(policy) };
        for (i, subset) in policy.subsets.iter().enumerate() {
            openings.closures[i] = closed.contains(&subset.name).then_some(at(0));
            openings.blocked[i] = blocked.contains(&subset.name).then_some(at(0));
        }
        let mut held = vec![0; policy.subsets.len()];
        let place = |_| match openings.choose(&held, &Barriers::default()) {
            Some(subset) => {
                held[subset] += 1;
                policy.subsets[subset].name.as_str()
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
            let policy = with_fallbacks(limits, fallbacks);
            assert_eq!(fill(&policy, [closed, ""], Leeway::default(), 6), expected, "{limits}");
        }
    }

    #[test]
    fn a_blocked_subset_is_filled_last_and_left_only_as_far_as_the_leeway_goes() {
        for (policy, size, beyond, expected) in [
            (policy("2 -"), 3, 0, "baa"),
            (policy("50% 50%"), 4, 0, "bbaa"),
            (policy("4 -"), 4, 0, "aaaa"),
            (policy("4 -"), 4, 1, "baaa"),
            (policy("- -"), 4, 1, "aaaa"),
            (adaptive("- -", 30, None), 4, 2, "bbaa"),
            (policy("2 1"), 3, 1, "baa"),
        ] {
            assert_eq!(fill(&policy, ["", "a"], Leeway { size, beyond }, size as usize), expected);
        }
    }

    #[test]
    fn the_leeway_survives_the_status() {
        let leeway = Leeway { size: 12, beyond: 0 };
        assert_eq!(Leeway::parse(&leeway.condition(at(0)).message), Some(leeway));
    }
}
