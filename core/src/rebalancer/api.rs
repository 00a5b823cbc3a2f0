use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{Condition, Time},
    util::intstr::IntOrString,
};
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::skip_serializing_none;

use crate::{
    drain::{Drain, DrainHook},
    fleet::grant_of,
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
    selectable = ".spec.handover.from.name",
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Remaining","type":"integer","jsonPath":".status.remaining"}"#,
    printcolumn = r#"{"name":"Moved","type":"integer","jsonPath":".status.moved"}"#,
    printcolumn = r#"{"name":"Pod","type":"string","jsonPath":".status.drain.pod"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type == \"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct RebalancerSpec {
    /// The WorkloadSpread whose shape to restore. Set either this field or handover.
    pub workload_spread: Option<String>,
    /// A workload to retire in favour of another.
    pub handover: Option<Handover>,
    /// How long the workload must have been unchanged before the first move, and between moves. Defaults to 30.
    pub min_ready_seconds: Option<i32>,
    /// If true, no move starts, and a move that has not yet removed its pod is withdrawn.
    #[serde(default)]
    pub paused: bool,
    /// A hook that empties each pod before the pod is removed.
    pub drain: Option<DrainHook>,
    /// Surge, the default, starts a pod's replacement first. Evict removes the pod first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
    /// The most pods that move at once: a count, or a percentage such as "10%". Defaults to 1.
    pub max_moves: Option<IntOrString>,
    /// The times at which moves may start. If absent, they may start at any time.
    pub windows: Option<Vec<Window>>,
    /// If true, pods are also moved although their data in an emptyDir, hostPath or ephemeral volume would stay behind.
    pub move_local_data: Option<bool>,
    /// If set, a pod's replacement is started before the pod is evicted, or before its node stops.
    pub evacuate: Option<Evacuate>,
}

impl Rebalancer {
    /// Whether a policy keeps this Rebalancer.
    pub fn is_generated(&self) -> bool {
        let (labels, annotations) = (&self.metadata.labels, &self.metadata.annotations);
        grant_of(&json!({"metadata": {"labels": labels, "annotations": annotations}})).is_some()
    }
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
    /// The longest time that an eviction is deferred while the replacement starts. Defaults to 90.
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
    /// When the window opens, in the five fields of cron, as in "0 22 * * 1-5".
    pub schedule: String,
    /// How long the window stays open, as in 4h or 90m.
    pub duration: String,
    /// An IANA name, such as Europe/Berlin. Defaults to UTC.
    pub time_zone: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Handover {
    /// The workload that is scaled to zero.
    pub from: WorkloadRef,
    /// The workload that takes over. It must be fully available while pods of from are removed.
    pub to: WorkloadRef,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadRef {
    /// Deployment, ReplicaSet or StatefulSet.
    pub kind: WorkloadKind,
    /// The workload's name. It must be in the Rebalancer's namespace.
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
    /// How many pods have yet to be moved, including those that are moving now.
    #[serde(default)]
    pub remaining: i32,
    /// How many pods have been moved.
    #[serde(default)]
    pub moved: i32,
    /// The pod that is being drained or removed, or the first of several.
    pub drain: Option<Drain>,
    /// The other pods that are being drained or removed, if there are several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_drains: Vec<Drain>,
    /// The moves under way that start the replacement first.
    pub surge: Option<Surge>,
    /// Under Evict, how many pods were ready when the present moves began.
    pub ready_before: Option<i32>,
    /// How many moves in a row did good. The next wave may have one more move than this.
    pub streak: Option<i32>,
    /// The names of a StatefulSet's pods that were drained and removed. If a pod of the same name starts, the hook's undo is
    /// run on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drained_pods: Vec<String>,
    /// How many moves in a row did no good.
    pub setbacks: Option<i32>,
    /// Why the last such move did no good.
    pub last_setback: Option<String>,
    /// How many moves in a row started a replacement to even out the domains of balanceAcross, and did no good. After eight,
    /// no more start until a domain that lacks pods gets another node, or the spread is edited.
    pub domain_setbacks: Option<i32>,
    /// When the next move may start, after a move that did no good.
    pub not_before: Option<Time>,
    /// The workload's size when the last surge began, if its HorizontalPodAutoscaler might count that surge's extra pod.
    pub autoscaled_size: Option<i32>,
    /// Whether the eviction of a pod would be deferred now, so that a replacement can start first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evacuates: bool,
    /// The pods that must leave their node, by name. The webhook adds each pod that someone tries to evict.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub evacuations: BTreeMap<String, Evacuation>,
    /// How many pods have been evacuated without a gap in service.
    pub evacuated: Option<i32>,
    /// How many pods went before their replacement was ready.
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
    /// Roughly when someone last tried to evict the pod. It is absent if nobody has, and the pod's node has given notice.
    pub asked_at: Option<Time>,
    /// Why the pod's eviction is no longer deferred, although the timeout has not run out.
    pub let_go: Option<String>,
    /// How many replacements have been started.
    pub attempts: Option<i32>,
    /// The subsets in which a replacement, for this pod or another, found no node. Further replacements avoid them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoids: Vec<String>,
    /// Whether the pod's node has been seen cordoned, or being removed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_drained: bool,
    /// Whether the replacement became ready while the pod was still ready, and has stayed ready since.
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
// During an upgrade, the controller of the last release depends on a field that only it knows.
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Surge {
    /// The ReplicaSet that the replacements join.
    pub replica_set: String,
    /// The spread's generation when the first move began. If the spread is edited, all moves but evacuations are taken back.
    pub spread_generation: i64,
    /// When the first move began.
    pub started_at: Time,
    /// When the latest move began.
    pub newest_pod: Time,
    /// The moves that have not ended.
    #[serde(default)]
    pub moves: Vec<SurgeMove>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SurgeMove {
    /// The old pod's name.
    pub pod: String,
    /// The old pod's UID.
    pub uid: String,
    /// The subset that the old pod leaves.
    pub from: Option<String>,
    /// The subset of the replacement, or empty if that is not yet known.
    pub to: String,
    /// The domain of balanceAcross that the replacement prefers, if the move is to even out those domains.
    pub to_domain: Option<String>,
    /// Waiting until the replacement is available, and then Leaving while the old pod is drained and removed. TakingBack if
    /// the move was given up.
    pub phase: SurgePhase,
    /// When the move began. A move that release 0.1.0 began has no such time, and is taken back.
    pub started_at: Option<Time>,
    /// The new pod's name.
    pub replacement: Option<String>,
    /// Whether the new pod has been seen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_created: bool,
    /// Whether the move is an evacuation, as opposed to a move that restores the shape.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub evacuates: bool,
    /// When the move was given up.
    pub taken_back_at: Option<Time>,
    /// Why the move was given up, if that counts as a failure.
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
