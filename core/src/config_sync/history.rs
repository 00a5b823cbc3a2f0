//! What a ConfigSync notes on each pod.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Parameters;

/// The annotation that a ConfigSync keeps on a pod. The pod has the version in `sent` if `tried` is empty.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct History {
    /// The restarts of all the pod's containers together, before the last call.
    pub restarts: i32,
    /// The versions that the pod may have parts of, because no call has succeeded since they were
    /// sent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tried: Vec<String>,
    /// A hash of each restart key's value, from when the pod was first seen on a node, or from when
    /// all its containers had last restarted.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub started_with: Parameters,
    /// The pod's `fewest_restarts` when `started_with` was noted. Any container may be the one that
    /// reads the restart keys, so all of them must restart.
    pub start: i32,
    /// A hash of the restart keys, set while the pod lacks them. Nothing reads the value, but a
    /// change to the pod makes the kubelet renew a mounted ConfigMap at once. Without that, a
    /// container that restarts within a minute would read the old ConfigMap.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub awaits: String,
    /// The keys that were removed while the hook had no step to unset them. The pod may still have
    /// them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lingering: BTreeSet<String>,
    /// The [stamp](super::Config::stamp) of the last call.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sent: String,
    /// When the pod was last called while it was ready, in milliseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<i64>,
    /// Whether the version in `sent` replaced another version, in this pod or in the other pods.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub changed: bool,
    /// Whether the pod was unready when it was first sent the version in `sent`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_unready: bool,
    /// Whether the pod's last call had failed when it was first sent the version in `sent`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_failing: bool,
}
