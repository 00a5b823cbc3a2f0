//! The one endless sequence of slots that a spec defines.
//!
//! Slots are numbered from 1, and the right shape at N replicas is the first N of them.
//!
//! The slots that fill the floors (`minReplicas`) come first, with the subsets taking turns. The
//! remaining slots follow the *base* order, which is the order that the caps alone would give,
//! without the slots that the floors took early.
//!
//! The sequence does not depend on the replica count. A larger count costs no function here more
//! than a longer binary search.

/// Percentages repeat their order after this many slots.
const CYCLE: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cap {
    Unlimited,
    Count(u64),
    Percent(u64),
}

/// The bounds of one subset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub floor: u64,
    pub cap: Cap,
}

#[derive(Clone, Debug)]
pub struct Sequence {
    limits: Vec<Limits>,
    base: Vec<Base>,
    ranked: bool,
}

/// The slots of one subset in the base order.
#[derive(Clone, Debug)]
enum Base {
    /// `len` slots in a row, after `after` others.
    Run { after: u64, len: u64 },
    /// The subset has these slots in every cycle of [`CYCLE`] slots.
    Cyclic(Vec<u64>),
}

impl Base {
    const NONE: Self = Self::Run { after: 0, len: 0 };

    fn slot(&self, nth: u64) -> Option<u64> {
        match self {
            Self::Run { after, len } => (nth <= *len).then(|| after + nth),
            Self::Cyclic(slots) => {
                let cycles = (nth - 1).checked_div(slots.len() as u64)?;
                Some(cycles * CYCLE + slots[((nth - 1) % slots.len() as u64) as usize])
            }
        }
    }

    fn filled_at(&self, size: u64) -> u64 {
        match self {
            Self::Run { after, len } => size.saturating_sub(*after).min(*len),
            Self::Cyclic(slots) => {
                let partial = slots.partition_point(|slot| *slot <= size % CYCLE);
                size / CYCLE * slots.len() as u64 + partial as u64
            }
        }
    }
}

impl Sequence {
    /// Expects limits that [`Layout`](super::Layout) accepts: counts or percentages but not both,
    /// no floor above a count, and percentages that total 100 or leave the rest to an uncapped
    /// subset.
    pub fn new(limits: Vec<Limits>) -> Self {
        let percentages = limits.iter().any(|limits| matches!(limits.cap, Cap::Percent(_)));
        let base = if percentages { cycle(&shares(&limits)) } else { runs(&limits) };
        let ranked = percentages || limits.iter().any(|limits| limits.floor > 0);
        Self { limits, base, ranked }
    }

    /// Gives each pod a deletion cost of its own if `is_needed`, even where the limits alone would
    /// not require that.
    pub(super) fn ranked_if(self, is_needed: bool) -> Self {
        Self { ranked: self.ranked || is_needed, ..self }
    }

    pub fn limits(&self) -> &[Limits] {
        &self.limits
    }

    /// Whether subsets take turns, so that each pod needs a deletion cost of its own.
    pub fn is_ranked(&self) -> bool {
        self.ranked
    }

    /// The most pods that a subset may have when the workload has `size` pods. `None` if the subset
    /// has no cap.
    pub fn cap(&self, subset: usize, size: u64) -> Option<u64> {
        let Limits { floor, cap } = self.limits[subset];
        match cap {
            Cap::Unlimited => None,
            Cap::Count(count) => Some(count),
            Cap::Percent(percent) => Some((percent * size).div_ceil(CYCLE).max(floor)),
        }
    }

    /// The slot of a subset's `nth` pod, counted from 1. `None` beyond the subset's last slot.
    pub fn slot(&self, subset: usize, nth: u64) -> Option<u64> {
        let turns = nth.checked_sub(1)?;
        let floors = self.limits.iter().map(|limits| limits.floor).enumerate();
        if nth <= self.limits[subset].floor {
            return Some(floors.map(|(i, floor)| floor.min(turns + u64::from(i <= subset))).sum());
        }
        let base = self.base[subset].slot(nth)?;
        let taken_early = floors
            .filter(|(_, floor)| *floor > 0)
            .map(|(i, floor)| floor.saturating_sub(self.base[i].filled_at(base)));
        Some(base + taken_early.sum::<u64>())
    }

    /// How many of the first `size` slots each subset has.
    pub fn shape(&self, size: u64) -> Vec<u64> {
        let filled = |subset| {
            let (mut low, mut high) = (0, size);
            while low < high {
                let middle = (low + high).div_ceil(2);
                if self.slot(subset, middle).is_some_and(|slot| slot <= size) {
                    low = middle;
                } else {
                    high = middle - 1;
                }
            }
            low
        };
        (0..self.limits.len()).map(filled).collect()
    }

    /// The subset that a slot belongs to. `None` once every cap is reached.
    pub fn subset_of(&self, slot: u64) -> Option<usize> {
        let shape = self.shape(slot);
        (0..shape.len()).find(|&subset| self.slot(subset, shape[subset]) == Some(slot))
    }

    /// The subset that has the earliest free slot, among the subsets that `eligible` accepts.
    /// `filled` has the number of pods in each subset.
    pub fn earliest(&self, filled: &[u64], eligible: impl Fn(usize) -> bool) -> Option<usize> {
        let slots = (0..filled.len())
            .filter(|&subset| eligible(subset))
            .filter_map(|subset| Some((self.slot(subset, filled[subset] + 1)?, subset)));
        slots.min().map(|(_, subset)| subset)
    }

    /// The subset for a pod whose own slot is in a closed subset, when the workload has `size`
    /// pods.
    pub fn fallback(
        &self,
        filled: &[u64],
        size: u64,
        open: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        if self.shares_closed_parts() {
            return self.earliest(filled, open);
        }
        let has_room = |subset| self.cap(subset, size).is_none_or(|cap| filled[subset] < cap);
        self.earliest(filled, |subset| open(subset) && filled[subset] < self.limits[subset].floor)
            .or_else(|| (0..filled.len()).find(|&subset| open(subset) && has_room(subset)))
    }

    pub fn has_percentages(&self) -> bool {
        self.limits.iter().any(|limits| matches!(limits.cap, Cap::Percent(_)))
    }

    /// Whether every subset has a percentage. If so, the open subsets divide a closed subset's
    /// share among them.
    pub(crate) fn shares_closed_parts(&self) -> bool {
        self.limits.iter().all(|limits| matches!(limits.cap, Cap::Percent(_)))
    }
}

/// The base order for caps that are counts. Subsets fill one after another, and a subset that comes
/// after an uncapped subset gets no slot.
fn runs(limits: &[Limits]) -> Vec<Base> {
    let mut next = Some(0);
    let run = |limits: &Limits| match (next, limits.cap) {
        (None, _) => Base::NONE,
        (Some(after), Cap::Count(len)) => {
            next = Some(after + len);
            Base::Run { after, len }
        }
        (Some(after), _) => {
            next = None;
            Base::Run { after, len: u64::MAX }
        }
    };
    limits.iter().map(run).collect()
}

/// Each subset's percentage. The first uncapped subset gets the remainder, which leaves nothing for
/// the subsets after it.
fn shares(limits: &[Limits]) -> Vec<u64> {
    let mut left = CYCLE;
    let share = |limits: &Limits| {
        let share = if let Cap::Percent(percent) = limits.cap { percent.min(left) } else { left };
        left -= share;
        share
    };
    limits.iter().map(share).collect()
}

/// Orders one cycle so that, at every size, every subset has its share rounded down or up.
///
/// A subset is a candidate for a slot if it is under its cap, and taking the slot would not keep
/// another subset from reaching its rounded-down share later. The first candidate wins. However,
/// candidates whose shares are within one point of the first count as its equals, and the emptiest
/// of those wins. This rule makes 34/33/33 take turns.
fn cycle(shares: &[u64]) -> Vec<Base> {
    let mut slots = vec![Vec::new(); shares.len()];
    for slot in 1..=CYCLE {
        let filled = |subset: usize| slots[subset].len() as u64;
        let owed = |subset: usize, size: u64| shares[subset] * size / CYCLE;
        let subsets = 0..shares.len();
        // Find the first size at which the rounded-down shares need every slot. Only a subset that
        // is owed another slot by that size may take this slot.
        let first_tight_size = (slot..CYCLE)
            .find(|&size| {
                subsets.clone().map(|i| filled(i).max(owed(i, size))).sum::<u64>() >= size
            })
            .unwrap_or(CYCLE);
        let candidates = subsets.filter(|&i| {
            filled(i) < (shares[i] * slot).div_ceil(CYCLE) && filled(i) < owed(i, first_tight_size)
        });
        let winner = candidates.clone().next().and_then(|first| {
            candidates
                .filter(|&i| shares[i].abs_diff(shares[first]) <= 1)
                .min_by_key(|&i| filled(i))
        });
        if let Some(winner) = winner {
            slots[winner].push(slot);
        }
    }
    slots.into_iter().map(Base::Cyclic).collect()
}

#[cfg(test)]
mod tests {
    use crate::testing::layout;

    fn shape(limits: &str, size: u64) -> Vec<u64> {
        layout(limits).sequence.shape(size)
    }

    #[test]
    fn counts_fill_in_order() {
        assert_eq!(shape("3 2 -", 9), [3, 2, 4]);
        assert_eq!(shape("3 2 -", 4), [3, 1, 0]);
        assert_eq!(shape("1 2", 9), [1, 2]);
        assert_eq!(shape("0 - 5", 9), [0, 9, 0]);
    }

    #[test]
    fn percentages_stay_within_one_pod_of_their_share() {
        assert_eq!(shape("30% -", 4), [2, 2]);
        assert_eq!(shape("34% 33% 33%", 3), [1, 1, 1]);
        assert_eq!(shape("34% 33% 33%", 9), [3, 3, 3]);
        assert_eq!(shape("33% 33% 34%", 9), [3, 3, 3]);
        assert_eq!(shape("25% 25% 25% 25%", 9), [3, 2, 2, 2]);
        assert_eq!(shape("50% 30% 20%", 7), [4, 2, 1]);
        assert_eq!(shape("20% 20% 60%", 10), [2, 2, 6]);
        assert_eq!(shape("30% - 70%", 10), [3, 7, 0]);
        assert_eq!(shape("20% 20% 60%", 2_000_000_000), [400_000_000, 400_000_000, 1_200_000_000]);
    }

    #[test]
    fn two_subsets_round_the_first_up_as_kruise_does() {
        for percent in 0..=100 {
            let sequence = layout(&format!("{percent}% -")).sequence;
            for size in 0..=200u64 {
                let first = (percent * size).div_ceil(100);
                assert_eq!(sequence.shape(size), [first, size - first], "{percent}% of {size}");
            }
        }
    }

    #[test]
    fn floors_come_first_in_turn_and_win_over_a_percentage() {
        assert_eq!(shape("2..30% -", 2), [2, 0]);
        assert_eq!(shape("2..30% -", 5), [2, 3]);
        assert_eq!(shape("2..30% -", 20), [6, 14]);
        assert_eq!(shape("2..5 2..5 1..-", 3), [1, 1, 1]);
        assert_eq!(shape("2..5 2..5 1..-", 6), [3, 2, 1]);
        assert_eq!(shape("- 2..-", 6), [4, 2]);
    }

    fn fill(limits: &str, closed: usize, size: u64) -> Vec<u64> {
        let sequence = layout(limits).sequence;
        let mut filled = vec![0; sequence.limits().len()];
        for size in 1..=size {
            let home = sequence.earliest(&filled, |_| true).filter(|home| *home != closed);
            if let Some(subset) = home.or_else(|| sequence.fallback(&filled, size, |i| i != closed))
            {
                filled[subset] += 1;
            }
        }
        filled
    }

    #[test]
    fn a_closed_subset_passes_its_pods_on() {
        assert_eq!(fill("3 2 -", 0, 6), [0, 2, 4]);
        assert_eq!(fill("- 2", 0, 6), [0, 2]);
        assert_eq!(fill("30% 30% -", 1, 20), [6, 0, 14]);
        assert_eq!(fill("2..5 5 2..-", 0, 3), [0, 1, 2]);
        assert_eq!(fill("50% 30% 20%", 0, 20), [0, 12, 8]);
    }
}
