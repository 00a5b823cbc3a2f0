//! The Rebalancer: moving pods one at a time, into a spread's shape or to another workload.

mod api;
pub mod handover;
pub mod progress;
pub mod restore;
mod validation;

pub use self::api::*;
