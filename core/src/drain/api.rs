use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::hook::{Hook, Step};

/// A hook that empties a pod before it is removed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct DrainHook {
    #[serde(flatten)]
    pub hook: Hook,
    /// Run when a drain is withdrawn, and on a replacement of the same name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub undo: Vec<Step>,
    /// When onTimeout applies. Defaults to 900.
    pub timeout_seconds: Option<i32>,
    /// Block, the default, keeps trying. Proceed removes the pod undrained.
    pub on_timeout: Option<OnTimeout>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum OnTimeout {
    Block,
    Proceed,
}

/// The one pod that is on its way out. It is written before the first call, so a restart resumes.
#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Drain {
    /// The pod's name.
    pub pod: String,
    /// The pod's UID.
    pub uid: String,
    /// Draining, Drained, Removing and AwaitingReplacement in turn, or Undoing.
    pub phase: DrainPhase,
    /// When the drain began, or its undoing.
    pub started_at: Time,
    /// The subset or workload that the pod leaves.
    pub from: Option<String>,
    /// The subset or workload that takes over.
    pub to: Option<String>,
    /// Why the pod of a StatefulSet goes.
    pub cause: Option<DrainCause>,
    /// In a handover, the size that is lowered by one.
    pub replicas: Option<i32>,
    /// The restarts of the pod's containers when it was drained. A further one voids the drain.
    pub restarts: Option<i32>,
    /// Whether undo has succeeded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undone: bool,
    /// What the drain waits for.
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum DrainPhase {
    Draining,
    Drained,
    Removing,
    AwaitingReplacement,
    Undoing,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum DrainCause {
    ScaleDown,
    Update,
}
