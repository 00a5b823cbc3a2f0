//! The API types of workload-spread, and every decision that it takes.
//!
//! A decision is a function from a snapshot and a time to a plan. Nothing here does I/O or reads a
//! clock, so the webhook, the controller, the plugin and the simulation all call the same one.
//!
//! The modules come in four layers, and each imports only those that are listed before it:
//!
//! 1. [`json`], [`timers`], [`clock`], [`merge`], [`messages`], [`api`], [`condition`], [`objects`]
//! 2. [`spread`], [`placement`], [`rescheduling`], [`event`], [`ledger`], [`status`], [`outage`],
//!    [`scope`], [`validation`], [`reconcile`]
//! 3. [`hook`], [`drain`], [`write_back`]
//! 4. [`rebalancer`], [`fleet`], [`report`], [`grid`], [`config_sync`], [`kinds`]

pub mod api;
pub mod clock;
pub mod condition;
pub mod config_sync;
pub mod drain;
pub mod event;
pub mod fleet;
pub mod grid;
pub mod hook;
pub mod json;
pub mod kinds;
pub mod ledger;
pub mod merge;
pub mod messages;
pub mod objects;
pub mod outage;
pub mod placement;
mod quantity;
pub mod rebalancer;
pub mod reconcile;
pub mod report;
pub mod rescheduling;
pub mod scope;
pub mod spread;
pub mod status;
#[cfg(test)]
mod testing;
pub mod timers;
pub mod validation;
pub mod write_back;
