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
    /// Steps that take a drain back. They run when a drained pod stays after all, and for a replacement
    /// that has the drained pod's name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub undo: Vec<Step>,
    /// How many seconds a drain may take before onTimeout applies. Defaults to 900.
    pub timeout_seconds: Option<i32>,
    /// What happens after timeoutSeconds. Block, the default, keeps the pod and keeps trying. Proceed
    /// removes the pod without a drain.
    pub on_timeout: Option<OnTimeout>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum OnTimeout {
    Block,
    Proceed,
}

/// The drain of one pod. It is stored before the hook is first called, so a controller that restarts
/// resumes it.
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
    /// When the drain began, or when it entered AwaitingReplacement or Undoing.
    pub started_at: Time,
    /// The subset or workload that the pod leaves.
    pub from: Option<String>,
    /// The subset or workload that takes over.
    pub to: Option<String>,
    /// Why the pod is removed, if it belongs to a StatefulSet: ScaleDown or Update.
    pub cause: Option<DrainCause>,
    /// In a handover, the size of the workload before it is lowered by one.
    pub replicas: Option<i32>,
    /// How often the pod's containers had restarted when it was drained. After a further restart, the
    /// pod is drained again.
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
