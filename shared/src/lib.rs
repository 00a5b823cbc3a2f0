//! What the webhook and the controller have in common.
//!
//! - [`api`]: the WorkloadSpread resource and the marks on pods.
//! - [`objects`]: the few fields we keep of spreads, pods, workloads and nodes.
//! - [`rules`]: every decision, as a pure function from a snapshot and a time to a plan.
//! - [`merge`]: strategic merge patches on raw JSON.
//! - [`cluster`]: the API client, watches and the status cache.
//! - [`timers`]: how long each side waits for the others, and why.
//! - [`manifests`], [`process`]: reading YAML files; logging, probes and signals.
//!
//! This crate serves the binaries of this workspace. Its Rust API is not a stable interface.

pub mod api;
pub mod cluster;
mod json;
pub mod manifests;
pub mod merge;
pub mod objects;
pub mod process;
pub mod rules;
pub mod timers;
