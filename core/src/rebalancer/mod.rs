//! The Rebalancer: moving pods into a spread's shape, off a node that is drained, or to another workload.

mod api;
pub mod autoscaler;
pub mod budget;
pub mod evacuation;
pub mod handover;
mod progress;
pub mod restore;
pub mod surge;
mod validation;
mod window;
mod zones;

pub use self::{
    api::*,
    handover::Side,
    progress::*,
    restore::{Mobility, Move, SpreadSnapshot, Terms},
    window::closed_until,
    zones::Zones,
};
