//! The Rebalancer: moving pods, into a spread's shape or to another workload.

mod api;
pub mod budget;
pub mod handover;
mod progress;
pub mod restore;
pub mod surge;
mod validation;
mod window;

pub use self::{
    api::*,
    handover::Side,
    progress::*,
    restore::{Move, SpreadSnapshot, Terms},
    window::closed_until,
};
