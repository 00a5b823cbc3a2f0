//! The SpreadPolicy: one ordinary WorkloadSpread for each workload that it selects.
//!
//! The [`Fleet`] is all policies together. A [`Site`], which is one namespace, rules on each
//! [`Candidate`] there, and plans the spreads. The controller, the webhook and `kubectl spread diff`
//! all ask the same `Site`, so they agree. A workload may override some limits of the policy that wins
//! it, and its [`Ruling`] then has the policy with those limits.
//!
//! Once the controller has carried out a site's plan, it keeps a [`Tally`] for each policy. A policy's
//! own [`step`] only adds up those tallies.

mod api;
mod candidate;
mod edits;
mod eligibility;
mod first_cover;
mod generated;
mod limits;
mod notices;
mod overrides;
mod platforms;
mod policy;
mod prerequisite;
mod reasons;
mod rebalancers;
mod site;
mod status;
mod tally;
#[cfg(test)]
mod tests;
mod validation;
mod writes;

pub use self::{
    api::*,
    candidate::{Candidate, Outline},
    edits::Edit,
    first_cover::Misfit,
    generated::{disown, grant_of, is_dependent, is_taken_over},
    notices::{Announced, Notice, short_runs_warning},
    policy::{Fleet, FleetPolicy, PolicyVersion, StoredPolicy},
    prerequisite::Prerequisite,
    reasons::{NoticeReason, PolicyReason, SkipReason, WorkloadsReason, WriteReason},
    rebalancers::{RebalancerChange, rebalancer_changes},
    site::{Change, Outcome, Plan, Ruling, Site},
    status::{Observed, Report, step},
    tally::{Applied, Finding, RebalancerFailure, SiteReport, Tallies, Tally, has_work},
    writes::WriteFailures,
};
