//! The SpreadPolicy: one ordinary WorkloadSpread for each workload that it selects.
//!
//! The [`Fleet`] is all policies together. A [`Site`], which is one namespace, rules on each
//! [`Candidate`] there, and plans the spreads. The controller, the webhook and `kubectl spread diff`
//! all ask it, so they agree.

mod api;
mod candidate;
mod first_cover;
mod fitness;
mod generated;
mod policy;
mod prerequisite;
mod rebalancers;
mod site;
mod tally;
#[cfg(test)]
mod tests;
mod validation;

pub use self::{
    api::*,
    candidate::{Candidate, Outline},
    first_cover::Misfit,
    generated::{grant_of, is_dependent, is_taken_over, release},
    policy::{Fleet, FleetPolicy, StoredPolicy},
    prerequisite::Prerequisite,
    rebalancers::{RebalancerChange, rebalancer_changes},
    site::{Change, Outcome, Plan, Ruling, Site},
    tally::{Tally, summarise},
};
