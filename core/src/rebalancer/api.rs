use std::collections::BTreeMap;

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
    selectable = ".spec.workloadSpread",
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
    /// Surge, the default, starts a pod's replacement first. Evict removes the pod first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
    /// The most pods that move at once: a count, or a percentage such as "10%". Defaults to 1.
    pub max_moves: Option<IntOrString>,
    /// When moves may start. Absent means at any time.
    pub windows: Option<Vec<Window>>,
    /// Also moves pods whose emptyDir, hostPath or ephemeral volume would stay behind.
    pub move_local_data: Option<bool>,
    /// Starts a replacement before a pod is evicted, or its node stops.
    pub evacuate: Option<Evacuate>,
}

impl RebalancerSpec {
    /// Whether a move for the shape starts the replacement first.
    pub fn surges(&self) -> bool {
        self.handover.is_none() && self.strategy != Some(Strategy::Evict)
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Evacuate {
    /// The longest that an eviction is held. Defaults to 90.
    pub timeout_seconds: Option<i32>,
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
    /// The present moves that start the replacement first.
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
    /// The workload's size when a surge began whose extra pod its HorizontalPodAutoscaler might count.
    pub autoscaled_size: Option<i32>,
    /// Whether an eviction would be held now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evacuates: bool,
    /// By name, the pods that are wanted off their node. The webhook adds those that someone evicts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub evacuations: BTreeMap<String, Evacuation>,
    /// Pods that have been evacuated without a gap.
    pub evacuated: Option<i32>,
    /// Pods that went before their replacement was ready.
    pub gaps: Option<i32>,
    /// How the last evacuation ended.
    pub last_evacuation: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Evacuation {
    /// The pod's UID.
    pub uid: String,
    /// When the timeout began to run.
    pub started_at: Time,
    /// About when someone last tried to evict the pod. Absent if only its node has given notice.
    pub asked_at: Option<Time>,
    /// Why its eviction is no longer held, although the timeout has not run out.
    pub let_go: Option<String>,
    /// How many replacements have been started.
    pub attempts: Option<i32>,
    /// The subsets in which one, or that of another pod, found no node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoids: Vec<String>,
    /// Whether its node has been cordoned, or was being removed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_drained: bool,
    /// Whether its replacement was ready while it still was, and has stayed so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_covered: bool,
    /// When the next replacement may start.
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

/// Moves that each start a replacement.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
// During an upgrade, the controller of the last release depends on a field of its own.
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Surge {
    /// The one that the replacements join.
    pub replica_set: String,
    /// An edit of the spread takes back the moves for its shape.
    pub spread_generation: i64,
    /// When the first began.
    pub started_at: Time,
    /// When the last began.
    pub newest_pod: Time,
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
    /// The subset that takes over, if that is known.
    pub to: String,
    /// Waiting and then Leaving, or TakingBack.
    pub phase: SurgePhase,
    /// When it began. One of version 0.1.0 has no such time, and is taken back.
    pub started_at: Option<Time>,
    /// The new pod's name.
    pub replacement: Option<String>,
    /// Whether the new pod has been seen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_created: bool,
    /// Whether it is an evacuation, and no move for the shape.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evacuates: bool,
    /// When it was given up.
    pub taken_back_at: Option<Time>,
    /// Why, if that is a setback.
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum SurgePhase {
    #[default]
    #[serde(alias = "Releasing")]
    Waiting,
    Leaving,
    TakingBack,
}
