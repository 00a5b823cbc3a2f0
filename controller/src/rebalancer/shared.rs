//! What all Rebalancers share with each other, and with the sweep of leftovers.

use std::{collections::HashMap, time::Instant};

use parking_lot::Mutex;
use spread_core::{objects::Id, rebalancer::budget::MoveBudget};

pub struct Shared {
    pub moves: Mutex<MoveBudget>,
    /// For each pod that a move has marked, when a Rebalancer last showed that it looks after the pod.
    pub claims: Mutex<HashMap<Id, Instant>>,
}

impl Shared {
    pub fn new(max_moves: u32) -> Self {
        Self { moves: Mutex::new(MoveBudget::new(max_moves)), claims: Mutex::default() }
    }
}
