use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{Condition, LabelSelector},
    util::intstr::IntOrString,
};
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    api::{BalanceAcross, ScheduleStrategy, Subset, TargetFilter, TargetRef, WorkloadSpreadSpec},
    drain::DrainHook,
    objects::{Kind, Target},
    rebalancer::{Evacuate, RebalancerSpec, Strategy, Window},
};

/// Which workloads get which spread.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "workloadspread.io",
    version = "v1alpha1",
    kind = "SpreadPolicy",
    doc = "A SpreadPolicy keeps a WorkloadSpread for each workload that it selects.",
    status = "SpreadPolicyStatus",
    printcolumn = r#"{"name":"Priority","type":"integer","jsonPath":".spec.priority"}"#,
    printcolumn = r#"{"name":"Workloads","type":"integer","jsonPath":".status.workloads"}"#,
    printcolumn = r#"{"name":"Covered","type":"integer","jsonPath":".status.covered"}"#,
    printcolumn = r#"{"name":"Skipped","type":"integer","jsonPath":".status.skipped"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type == \"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type == \"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct SpreadPolicySpec {
    /// Selects namespaces by their labels. Absent or empty means every namespace that admission sees, but for the platform's own.
    pub namespace_selector: Option<LabelSelector>,
    /// Selects workloads in those namespaces. Absent means every Deployment.
    pub workloads: Option<Workloads>,
    /// If several policies select a workload, the policy with the highest priority wins, and among equals the first by name. Defaults to 0.
    pub priority: Option<i32>,
    /// Enforce, the default, keeps a spread for each workload. Audit keeps no spreads, and reports what Enforce would do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// While true, each of the policy's spreads is paused.
    pub paused: Option<bool>,
    /// The names of the subsets that are closed by hand in each of the policy's spreads.
    pub closed_subsets: Option<Vec<String>>,
    /// The spec of each spread, without its target.
    pub template: SpreadTemplate,
    /// The names of the subsets whose limits a workload may set for itself, with the annotations max-replicas.workloadspread.io/SUBSET and min-replicas.workloadspread.io/SUBSET.
    pub overridable: Option<Vec<String>>,
    /// Gives each covered Deployment a Rebalancer with this spec. It needs the chart's rebalancer.enabled.
    pub rebalance: Option<RebalanceTemplate>,
}

/// A Rebalancer's spec, without its spread.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct RebalanceTemplate {
    /// Surge, the default, starts a pod's replacement first. Evict removes the pod first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
    /// The most pods of one workload that move at once: a count, or a percentage. Defaults to 1.
    pub max_moves: Option<IntOrString>,
    /// How many seconds a workload must have been stable before the first move, and the pause between moves. Defaults to 30.
    pub min_ready_seconds: Option<i32>,
    /// When moves may start. Absent means at any time.
    pub windows: Option<Vec<Window>>,
    /// While true, no move starts, and the moves that have not yet removed their pod are withdrawn.
    pub paused: Option<bool>,
    /// A hook that empties each pod before the pod is removed.
    pub drain: Option<DrainHook>,
    /// Also moves pods whose emptyDir, hostPath or ephemeral volume would stay behind.
    pub move_local_data: Option<bool>,
    /// Starts a replacement before a pod is evicted, or its node stops.
    pub evacuate: Option<Evacuate>,
}

impl RebalanceTemplate {
    pub fn spec_for(self, spread: &str) -> RebalancerSpec {
        let Self {
            strategy,
            max_moves,
            min_ready_seconds,
            windows,
            paused,
            drain,
            move_local_data,
            evacuate,
        } = self;
        RebalancerSpec {
            workload_spread: Some(spread.into()),
            handover: None,
            strategy: strategy.or(Some(Strategy::Surge)),
            paused: paused == Some(true),
            max_moves,
            min_ready_seconds,
            windows,
            drain,
            move_local_data,
            evacuate,
        }
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub struct Workloads {
    /// The kinds of workload to select. Defaults to Deployment. Job means the Jobs that no CronJob owns, and Rollout is that of Argo Rollouts.
    pub kinds: Option<Vec<SelectedKind>>,
    /// Selects workloads by their own labels, not by their pods' labels. Absent or empty means all workloads.
    pub selector: Option<LabelSelector>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum SelectedKind {
    Deployment,
    StatefulSet,
    CronJob,
    Job,
    Rollout,
}

impl From<SelectedKind> for Kind {
    fn from(kind: SelectedKind) -> Self {
        match kind {
            SelectedKind::Deployment => Self::Deployment,
            SelectedKind::StatefulSet => Self::StatefulSet,
            SelectedKind::CronJob => Self::CronJob,
            SelectedKind::Job => Self::Job,
            SelectedKind::Rollout => Self::Rollout,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum Mode {
    Enforce,
    Audit,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SpreadTemplate {
    /// Narrows the pods that are placed.
    pub target_filter: Option<TargetFilter>,
    /// Where pods go. Earlier subsets fill first.
    pub subsets: Vec<Subset>,
    /// What happens to pods that cannot be scheduled in their subset.
    pub schedule_strategy: Option<ScheduleStrategy>,
    /// Keeps the pods of all subsets even over zones or other domains, on scale-in too.
    pub balance_across: Option<BalanceAcross>,
    /// Has the same effect as the policy's spec.paused.
    pub paused: Option<bool>,
}

impl SpreadPolicySpec {
    /// The spec of the spread that the policy gives a workload.
    pub fn spec_for(&self, Target { kind, name }: &Target) -> WorkloadSpreadSpec {
        let SpreadTemplate { target_filter, subsets, schedule_strategy, balance_across, paused } =
            self.template.clone();
        let version = if *kind == Kind::Rollout { "v1alpha1" } else { "v1" };
        let target_ref = TargetRef {
            api_version: format!("{}/{version}", kind.group()),
            kind: kind.name().into(),
            name: name.clone(),
        };
        let paused = [self.paused, paused].contains(&Some(true)).then_some(true);
        WorkloadSpreadSpec {
            target_ref,
            target_filter,
            subsets,
            schedule_strategy,
            balance_across,
            paused,
            closed_subsets: self.closed_subsets.clone(),
        }
    }
}

/// What has become of the workloads that the policy selects. Under Audit, what would become of them.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct SpreadPolicyStatus {
    /// The generation that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready says whether the policy has reached its workloads, and WorkloadsReady whether their spreads and Rebalancers all work.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How many workloads the policy selects.
    pub workloads: i32,
    /// How many workloads have a spread that is up to date.
    pub covered: i32,
    /// How many of the covered workloads have a spread that is not Ready.
    pub not_ready: i32,
    /// How many workloads have a spread that has yet to be written or counted.
    pub updating: i32,
    /// How many workloads get no spread, because the spread might keep their pods from running.
    pub skipped: i32,
    /// How many workloads have the label workloadspread.io/policy: none, or are in a namespace that has it.
    pub opted_out: i32,
    /// How many workloads have a spread of their own.
    pub own_spreads: i32,
    /// How many workloads another policy wins.
    pub outranked: i32,
    /// The first ten workloads that are not Ready, cannot be updated or rebalanced, are skipped, or have a setting that is ignored.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
    /// Under Fixed, a hash for each workload that was skipped because its pod could run on no node of a subset. The workload stays skipped until the policy's template or the workload's own scheduling rules change.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped_for_nodes: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub struct Problem {
    /// The workload's namespace.
    pub namespace: String,
    /// The workload's kind, or Namespace if the problem is the namespace's own.
    pub kind: String,
    /// The workload's name.
    pub name: String,
    /// The problem in one word, such as SubsetCannotFit.
    pub reason: String,
    /// The cause, and the fix.
    pub message: String,
}
