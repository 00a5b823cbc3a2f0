use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{Condition, Time},
    util::intstr::IntOrString,
};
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
    doc = "A Rebalancer moves pods into a spread's shape, or to another workload.",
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
    /// Evict, the default, removes a pod first. Surge starts its replacement first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
    /// The most pods that move at once: a count, or a percentage such as "10%". Defaults to 1.
    pub max_moves: Option<IntOrString>,
    /// When moves may start. Absent means at any time.
    pub windows: Option<Vec<Window>>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum Strategy {
    Evict,
    Surge,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// When it opens, in the five fields of cron, as in "0 22 * * 1-5".
    pub schedule: String,
    /// How long it stays open, as in 4h or 90m.
    pub duration: String,
    /// An IANA name, such as Europe/Berlin. Defaults to UTC.
    pub time_zone: Option<String>,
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
    /// Pods yet to be moved, the present ones included.
    #[serde(default)]
    pub remaining: i32,
    /// Pods that have been moved.
    #[serde(default)]
    pub moved: i32,
    /// The pod that is being drained or removed, or the first of several.
    pub drain: Option<Drain>,
    /// The others.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_drains: Vec<Drain>,
    /// Under Surge, the present moves.
    pub surge: Option<Surge>,
    /// Under Evict, how many pods were ready when the present moves began.
    pub ready_before: Option<i32>,
    /// Moves in a row that did good. One more than that may start at once.
    pub streak: Option<i32>,
    /// A StatefulSet's pods that went drained. If one of the same name starts, undo is run on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drained_pods: Vec<String>,
    /// Moves in a row that did no good.
    pub setbacks: Option<i32>,
    /// Why the last of them did not.
    pub last_setback: Option<String>,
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

/// Moves that began together, each by starting a replacement.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Surge {
    /// The one that their pods are released from.
    pub replica_set: String,
    /// An edit of the spread takes them back.
    pub spread_generation: i64,
    /// When they began.
    pub started_at: Time,
    /// When the newest pod had been created by then. A replacement is no older.
    pub newest_pod: Time,
    /// The pods that are no older either, and were there before or stand for a move already.
    #[serde(default)]
    pub not_new: Vec<String>,
    /// Those that have not ended.
    #[serde(default)]
    pub moves: Vec<SurgeMove>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SurgeMove {
    /// The old pod's name.
    pub pod: String,
    /// Its UID.
    pub uid: String,
    /// The subset that it leaves.
    pub from: Option<String>,
    /// The subset that takes over.
    pub to: String,
    /// Releasing, Waiting and Leaving in turn, or TakingBack.
    pub phase: SurgePhase,
    /// The new pod, once it is available or given up.
    pub replacement: Option<String>,
    /// When it was given up.
    pub taken_back_at: Option<Time>,
    /// Why, if that is a setback.
    pub failure: Option<String>,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq, PartialOrd,
)]
pub enum SurgePhase {
    #[default]
    Releasing,
    Waiting,
    Leaving,
    TakingBack,
}
