//! What all Rebalancers share with each other, and with the sweep of leftovers.

use parking_lot::Mutex;
use spread_core::rebalancer::{budget::MoveBudget, leftovers::Claims};

pub struct Shared {
    pub moves: Mutex<MoveBudget>,
    pub claims: Mutex<Claims>,
}

impl Shared {
    pub fn new(max_moves: u32) -> Self {
        Self { moves: Mutex::new(MoveBudget::new(max_moves)), claims: Mutex::default() }
    }
}
