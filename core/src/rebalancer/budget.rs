//! The bound on the moves of all Rebalancers together.
//!
//! The moves in use are counted from the Rebalancers' statuses, so the bound survives a restart. A
//! restart loses only the order of the Rebalancers that wait.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Ready, RebalancerReason::AwaitingBudget};
use crate::objects::{Id, Version};

pub const DEFAULT_MAX_MOVES: u32 = 20;
/// A waiting Rebalancer asks again this often, in case it missed its turn.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// Within this time of a grant, the status with the granted moves has been written, or never will be.
const GRANT_LIFETIME: Duration = Duration::from_secs(35);

#[derive(Debug)]
pub struct MoveBudget {
    pub limit: usize,
    /// How many moves have been granted so far. While this grows, a long wait in line is no stall.
    pub granted: u64,
    /// In the order of their first request, but with the speculative requests last.
    waiting: Vec<Waiting>,
    /// The granted moves that no status shows yet.
    unwritten: BTreeMap<Id, Grant>,
}

/// A Rebalancer's request to start moves.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub id: &'a Id,
    pub moves: usize,
    /// Whether the moves need a new node or follow a setback, and so may wait for minutes in vain.
    pub is_speculative: bool,
}

/// How many moves one version of a Rebalancer has in its status.
#[derive(Clone, Copy, Debug)]
pub struct Usage<'a> {
    pub id: &'a Id,
    pub version: Version,
    pub moves: usize,
}

#[derive(Debug)]
struct Grant {
    /// The Rebalancer's version when it asked. The status of any later version counts instead.
    version: Version,
    moves: usize,
    at: Instant,
}

#[derive(Debug)]
struct Waiting {
    id: Id,
    is_speculative: bool,
    asked: Instant,
}

impl MoveBudget {
    pub fn new(limit: u32) -> Self {
        Self { limit: limit as usize, granted: 0, waiting: Vec::new(), unwritten: BTreeMap::new() }
    }

    /// Returns how many moves are granted. Rebalancers are served in turn, and none gets more than an
    /// equal share. A Rebalancer that gets nothing waits in line.
    ///
    /// Speculative moves may wait minutes for a node in vain, so they get only the first half of the
    /// budget. `all` has the usage of every Rebalancer.
    pub fn request<'a>(
        &mut self,
        request: Request<'_>,
        all: impl Iterator<Item = Usage<'a>>,
        now: Instant,
    ) -> usize {
        let Request { id, moves: wanted, is_speculative } = request;
        self.waiting.retain(|one| now < one.asked + RETRY_INTERVAL * 3);
        self.unwritten.retain(|other, grant| other != id && now < grant.at + GRANT_LIFETIME);
        let (mut used, mut active, mut own) = (0, 0, Version::default());
        for Usage { id: other, version, moves } in all {
            let unwritten = self.unwritten.get(other).filter(|grant| grant.version == version);
            let moves = unwritten.map_or(moves, |grant| grant.moves);
            used += moves;
            active += usize::from(moves > 0);
            if other == id {
                own = version;
            }
        }
        let asker = Waiting { id: id.clone(), is_speculative, asked: now };
        match self.waiting.iter_mut().find(|one| one.id == *id) {
            Some(known) => *known = asker,
            None => self.waiting.push(asker),
        }
        self.waiting.sort_by_key(|one| one.is_speculative);
        let ahead = self.waiting.iter().take_while(|one| one.id != *id).count();
        let rivals =
            self.waiting.iter().filter(|one| is_speculative || !one.is_speculative).count();
        let share = (self.limit / (active + rivals)).max(1);
        let limit = if is_speculative { self.limit.div_ceil(2) } else { self.limit };
        let granted = wanted.min(share).min(limit.saturating_sub(used + ahead));
        if granted > 0 {
            self.waiting.remove(ahead);
            self.unwritten.insert(id.clone(), Grant { version: own, moves: granted, at: now });
            self.granted += granted as u64;
        }
        granted
    }

    /// The `Ready` condition of a Rebalancer that was granted nothing.
    pub fn refusal(&self, request: Request<'_>) -> Ready {
        let half = if request.is_speculative {
            ", and keeps half of them for moves that are likely to succeed"
        } else {
            ""
        };
        let why = format!(
            "Waiting for its turn: the cluster allows {} move(s) at once{half}",
            self.limit
        );
        Ready::yes(AwaitingBudget, why)
    }

    /// Takes a Rebalancer out of the line, and returns whether it was waiting.
    pub fn leave(&mut self, id: &Id) -> bool {
        self.waiting.extract_if(.., |one| one.id == *id).count() > 0
    }

    /// The Rebalancers whose turn may come when moves end.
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
            let all = ids.iter().zip(stored).map(|(id, (version, moves))| Usage {
                id,
                version: Version(version),
                moves,
            });
            budget.request(
                Request { id: &ids[who], moves: 10, is_speculative: false },
                all,
                clock.instant(),
            )
        };
        assert_eq!(ask(0, [(1, 0); 3]), 6);
        assert_eq!([ask(1, [(1, 0); 3]), ask(2, [(2, 6), (1, 0), (1, 0)])], [0, 0]);
        // One move has ended, and is not for the last in line.
        assert_eq!([2, 1].map(|who| ask(who, [(3, 5), (1, 0), (1, 0)])), [0, 1]);
        assert_eq!([0, 2].map(|who| ask(who, [(4, 0), (2, 1), (1, 0)])), [2, 2]);
    }

    #[test]
    fn speculative_moves_leave_half_of_the_budget_and_stand_in_nobodys_way() {
        let (mut budget, clock) = (MoveBudget::new(4), FakeClock::new());
        let ids = ["a", "b", "c", "d", "e", "f"].map(|name| Id::new("ns", name));
        let ask = |(who, id)| {
            budget.request(
                Request { id, moves: 1, is_speculative: who < 5 },
                ids.iter().map(|id| Usage { id, version: Version(1), moves: 0 }),
                clock.instant(),
            )
        };
        assert_eq!(Vec::from_iter(ids.iter().enumerate().map(ask)), [1, 1, 0, 0, 0, 1]);
    }
}
