//! What all Rebalancers share with each other, and with the sweep of leftovers.

use std::sync::Arc;

use parking_lot::Mutex;
use spread_core::rebalancer::{budget::MoveBudget, leftovers::Claims};

use crate::runtime::Queue;

pub struct Shared {
    pub moves: Mutex<MoveBudget>,
    pub claims: Arc<Mutex<Claims>>,
    /// The queue of the Rebalancers that share the budget.
    queue: Queue,
}

impl Shared {
    pub fn new(max_moves: u32, queue: &Queue) -> Self {
        let moves = Mutex::new(MoveBudget::new(max_moves));
        Self { moves, claims: Arc::default(), queue: queue.clone() }
    }

    /// The same claims, with a budget of its own for another queue.
    pub fn beside(&self, max_moves: u32, queue: &Queue) -> Self {
        Self { claims: self.claims.clone(), ..Self::new(max_moves, queue) }
    }

    pub fn wake_next_in_line(&self) {
        self.moves.lock().next_in_line().for_each(|id| self.queue.wake(id));
    }
}
