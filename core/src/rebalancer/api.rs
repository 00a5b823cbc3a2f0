use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    drain::{Drain, DrainHook},
    objects::{Kind, Target},
};

/// Which pods to move, and how carefully.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "workloadspread.io",
    version = "v1alpha1",
    kind = "Rebalancer",
    doc = "A Rebalancer moves pods one at a time: into a spread's shape, or to another workload.",
    namespaced,
    status = "RebalancerStatus",
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Remaining","type":"integer","jsonPath":".status.remaining"}"#,
    printcolumn = r#"{"name":"Moved","type":"integer","jsonPath":".status.moved"}"#,
    printcolumn = r#"{"name":"Pod","type":"string","jsonPath":".status.drain.pod"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type == \"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct RebalancerSpec {
    /// The WorkloadSpread whose shape to restore. Give this or handover.
    pub workload_spread: Option<String>,
    /// A workload to retire in favour of another.
    pub handover: Option<Handover>,
    /// The calm before the first move, and the pause between moves. Defaults to 30.
    pub min_ready_seconds: Option<i32>,
    /// Starts no move, and withdraws one that has not removed its pod.
    #[serde(default)]
    pub paused: bool,
    /// Empties each pod first.
    pub drain: Option<DrainHook>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Handover {
    /// The workload that is scaled to zero.
    pub from: WorkloadRef,
    /// The workload that must be available meanwhile.
    pub to: WorkloadRef,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadRef {
    /// Deployment, ReplicaSet or StatefulSet.
    pub kind: WorkloadKind,
    /// Its name, in the same namespace.
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum WorkloadKind {
    #[default]
    Deployment,
    ReplicaSet,
    StatefulSet,
}

impl WorkloadRef {
    pub fn target(&self) -> Target {
        let kind = match self.kind {
            WorkloadKind::Deployment => Kind::Deployment,
            WorkloadKind::ReplicaSet => Kind::ReplicaSet,
            WorkloadKind::StatefulSet => Kind::StatefulSet,
        };
        Target { kind, name: self.name.clone() }
    }
}

/// How far the moves have got.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct RebalancerStatus {
    /// The generation that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready, whose reason says what the Rebalancer does or waits for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Idle, Waiting, Moving, Paused, Blocked or Completed.
    pub phase: Option<RebalancerPhase>,
    /// Pods yet to be moved, the present one included.
    #[serde(default)]
    pub remaining: i32,
    /// Pods that have been moved.
    #[serde(default)]
    pub moved: i32,
    /// The present move.
    pub drain: Option<Drain>,
    /// A StatefulSet's pods that went drained. If one of the same name starts, undo is run on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drained_pods: Vec<String>,
    /// Moves in a row that did no good.
    pub setbacks: Option<i32>,
    /// After a setback, when the next move may start.
    pub not_before: Option<Time>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum RebalancerPhase {
    Idle,
    Waiting,
    Moving,
    Paused,
    Blocked,
    Completed,
}
