//! The bound on the moves of all Rebalancers together.
//!
//! What is in use is counted from their statuses, so it holds across a restart. Only the order of
//! those that wait is lost then.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::objects::{Id, Version};

pub const DEFAULT_MAX_MOVES: u32 = 20;
/// One that waits asks again this often, in case it missed its turn.
pub const REASK: Duration = Duration::from_secs(30);
/// A status with granted moves has been written by then, or never will be.
const UNWRITTEN: Duration = Duration::from_secs(35);

#[derive(Debug)]
pub struct MoveBudget {
    pub limit: usize,
    /// How many have been granted in all, by which a long wait is told from a stall.
    pub granted: u64,
    /// In the order of their first request, the long shots last.
    waiting: Vec<Waiting>,
    /// The moves that no status shows yet, each with the version of the Rebalancer that they follow on.
    unwritten: BTreeMap<Id, (Version, usize, Instant)>,
}

#[derive(Debug)]
struct Waiting {
    id: Id,
    is_long_shot: bool,
    asked: Instant,
}

impl MoveBudget {
    pub fn new(limit: u32) -> Self {
        Self { limit: limit as usize, granted: 0, waiting: Vec::new(), unwritten: BTreeMap::new() }
    }

    /// Grants up to `wanted`: in turn, and no more than an equal share. With none, the asker waits.
    ///
    /// A long shot may wait minutes for a node in vain, so those get only the first half of the budget.
    /// `all` has each Rebalancer's version, and the moves in its status.
    pub fn request<'a>(
        &mut self,
        (id, wanted, is_long_shot): (&Id, usize, bool),
        all: impl Iterator<Item = (&'a Id, Version, usize)>,
        now: Instant,
    ) -> usize {
        self.waiting.retain(|one| now < one.asked + REASK * 3);
        self.unwritten.retain(|other, (.., at)| other != id && now < *at + UNWRITTEN);
        let (mut used, mut holders, mut own) = (0, 0, Version::default());
        for (other, version, moves) in all {
            let unwritten = self.unwritten.get(other).filter(|(before, ..)| *before == version);
            let moves = unwritten.map_or(moves, |(_, granted, _)| *granted);
            (used, holders) = (used + moves, holders + usize::from(moves > 0));
            own = if other == id { version } else { own };
        }
        let asker = Waiting { id: id.clone(), is_long_shot, asked: now };
        match self.waiting.iter_mut().find(|one| one.id == *id) {
            Some(known) => *known = asker,
            None => self.waiting.push(asker),
        }
        self.waiting.sort_by_key(|one| one.is_long_shot);
        let ahead = self.waiting.iter().take_while(|one| one.id != *id).count();
        let rivals = self.waiting.iter().filter(|one| is_long_shot || !one.is_long_shot).count();
        let share = (self.limit / (holders + rivals)).max(1);
        let limit = if is_long_shot { self.limit.div_ceil(2) } else { self.limit };
        let granted = wanted.min(share).min(limit.saturating_sub(used + ahead));
        if granted > 0 {
            self.waiting.remove(ahead);
            self.unwritten.insert(id.clone(), (own, granted, now));
            self.granted += granted as u64;
        }
        granted
    }

    /// Returns whether it was waiting.
    pub fn leave(&mut self, id: &Id) -> bool {
        self.waiting.extract_if(.., |one| one.id == *id).count() > 0
    }

    /// Those whose turn may come when moves end.
    pub fn next_in_line(&self) -> impl Iterator<Item = &Id> {
        self.waiting.iter().take(self.limit).map(|one| &one.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{clock::Clock, testing::FakeClock};

    #[test]
    fn moves_are_granted_in_turn_and_in_equal_shares_and_count_before_they_are_written() {
        let (mut budget, clock) = (MoveBudget::new(6), FakeClock::new());
        let ids = ["a", "b", "c"].map(|name| Id::new("ns", name));
        let mut ask = |who: usize, stored: [(u64, usize); 3]| {
            let all =
                ids.iter().zip(stored).map(|(id, (version, moves))| (id, Version(version), moves));
            budget.request((&ids[who], 10, false), all, clock.instant())
        };
        assert_eq!(ask(0, [(1, 0); 3]), 6);
        assert_eq!([ask(1, [(1, 0); 3]), ask(2, [(2, 6), (1, 0), (1, 0)])], [0, 0]);
        // One move has ended, and is not for the last in line.
        assert_eq!([2, 1].map(|who| ask(who, [(3, 5), (1, 0), (1, 0)])), [0, 1]);
        assert_eq!([0, 2].map(|who| ask(who, [(4, 0), (2, 1), (1, 0)])), [2, 2]);
    }

    #[test]
    fn long_shots_leave_half_of_the_budget_and_stand_in_nobodys_way() {
        let (mut budget, clock) = (MoveBudget::new(4), FakeClock::new());
        let ids = ["a", "b", "c", "d", "e", "f"].map(|name| Id::new("ns", name));
        let ask = |(who, id)| {
            budget.request(
                (id, 1, who < 5),
                ids.iter().map(|id| (id, Version(1), 0)),
                clock.instant(),
            )
        };
        assert_eq!(Vec::from_iter(ids.iter().enumerate().map(ask)), [1, 1, 0, 0, 0, 1]);
    }
}
