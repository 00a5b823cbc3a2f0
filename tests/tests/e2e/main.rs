//! End-to-end tests on the sandbox. Each has a namespace of its own.

#![allow(clippy::unwrap_used, clippy::panic)]

mod adaptive;
mod adoption;
mod awaiting;
mod certificates;
mod connect;
mod edits;
mod exactness;
mod exclusive;
mod extensions;
mod faults;
mod fit;
mod fleet;
mod guides;
mod kinds;
mod kruise;
mod lifecycle;
mod messages;
mod neighbours;
mod outage;
mod placement;
mod plugin;
mod released;
mod rollouts;
mod scope;
mod status;
mod stress;
mod validation;

use std::sync::LazyLock;

use serde_json::json;
use spread_tests::{Namespace, Sandbox, sandbox::Options};

/// The chart as it comes, with two webhook replicas. Tests that share it leave it running.
static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| Sandbox::shared(Options::default()));

/// Adds a node labelled `reserved: NAMESPACE`. Tainted, so that no other test's pods land on it.
fn reserve_node(ns: &Namespace<'_>) {
    ns.sandbox().add_node(
        &ns.name,
        json!({"reserved": ns.name}),
        json!([{"key": "reserved", "effect": "NoSchedule"}]),
    );
}
