//! The Rebalancer: moving pods into a spread's shape, off a node that is drained, or to another workload.
//!
//! A [`Step`] makes all the decisions of one reconcile. Start reading there.

mod api;
pub mod autoscaler;
pub mod budget;
pub mod evacuation;
mod first_pods;
pub mod handover;
pub mod leftovers;
mod pacing;
mod progress;
mod reason;
pub mod restore;
mod rivals;
mod step;
pub mod surge;
mod validation;
mod window;
mod zones;

pub use self::{
    api::*,
    first_pods::{DEFAULT_FIRST_PODS_SECONDS, FirstPods},
    handover::Side,
    progress::*,
    reason::{Ready, RebalancerReason},
    restore::{Mandate, Mobility, Move, SpreadSnapshot, Terms},
    rivals::rival,
    step::{Cluster, Intent, Memory, Outcome, Step},
    zones::Zones,
};
