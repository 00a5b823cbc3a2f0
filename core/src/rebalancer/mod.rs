//! The Rebalancer: moving pods one at a time, into a spread's shape or to another workload.

mod api;
pub mod handover;
mod progress;
pub mod restore;
mod validation;

pub use self::{
    api::*,
    handover::Side,
    progress::*,
    restore::{Move, SpreadSnapshot},
};
