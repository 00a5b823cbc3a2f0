//! What a ConfigSync notes on each pod.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Parameters;

/// A pod's annotation. Its label says which version it has; this says what else may be true.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct History {
    /// Of all its containers, before the last call.
    pub restarts: i32,
    /// Since a call last succeeded, the versions that it may have parts of.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tried: Vec<String>,
    /// The hashes of the restart keys when it was first seen on a node, or its containers had restarted.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub started_with: Parameters,
    /// Its `fewest_restarts` then. Any container may be the one that reads those keys.
    pub start: i32,
    /// A hash of the restart keys, while it lacks them. Its change makes the kubelet renew a mounted
    /// ConfigMap at once, or else a container that restarts within a minute would read the old one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub awaits: String,
    /// The keys that were removed without a call, and that it may still have.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lingering: BTreeSet<String>,
    /// The stamp of the last call.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sent: String,
    /// When it was last called while it was ready, in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<i64>,
    /// Whether that one took the place of another, in this pod or in the rest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub changed: bool,
    /// Whether it was unready when it was first sent that one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_unready: bool,
    /// Whether its last call had failed then.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_failing: bool,
}
