//! Every decision, as a pure function from a snapshot and a time to a plan.
//!
//! [`Sequence`] says which subset each slot belongs to, and everything else follows from it.
//! The webhook calls [`admit`], [`ordinal`], [`inject`] and [`validate`]. The controller calls
//! [`adopt`], [`adaptive`], [`recount`] and [`cost`], and reports a [`survey`] as [`health`].
//! Whether a pod can run in a subset at all is one rule, [`fit`], which they all use.
//! The rules of our own three kinds are in [`extensions`].

pub mod adaptive;
pub mod admit;
pub mod adopt;
pub mod conditions;
pub mod cost;
pub mod coverage;
pub mod extensions;
pub mod fit;
pub mod health;
pub mod hold;
pub mod inject;
mod ledger;
pub mod openings;
pub mod ordinal;
mod placement;
mod policy;
mod quantity;
pub mod recount;
pub mod refusal;
pub mod renewal;
pub mod replicas_path;
mod rollout;
mod sequence;
pub mod surge;
pub mod survey;
#[cfg(test)]
pub(crate) mod testing;
pub mod validate;
pub mod waiting;

pub use ledger::to_i32;
pub use placement::Placement;
pub use policy::{Adaptive, Policy, Violation, Violations, stable_hash};
pub use sequence::{Cap, Limits, Sequence};
