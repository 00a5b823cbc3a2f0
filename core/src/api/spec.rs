use k8s_openapi::{
    api::core::v1::{NodeSelectorTerm, PreferredSchedulingTerm, Toleration},
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube_derive::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::WorkloadSpreadStatus;

/// How the pods of one workload are shared among subsets of nodes.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "apps.kruise.io",
    version = "v1alpha1",
    kind = "WorkloadSpread",
    doc = "A WorkloadSpread shares the pods of one workload among subsets of nodes.",
    shortname = "ws",
    namespaced,
    selectable = ".spec.targetRef.name",
    status = "WorkloadSpreadStatus",
    printcolumn = r#"{"name":"WorkloadName","type":"string","jsonPath":".spec.targetRef.name"}"#,
    printcolumn = r#"{"name":"WorkloadKind","type":"string","jsonPath":".spec.targetRef.kind"}"#,
    printcolumn = r#"{"name":"Adaptive","type":"boolean","priority":1,"jsonPath":".spec.scheduleStrategy.type[?(@ == \"Adaptive\")]"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type == \"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Balanced","type":"string","jsonPath":".status.conditions[?(@.type == \"Balanced\")].status"}"#,
    printcolumn = r#"{"name":"Shape","type":"string","jsonPath":".status.shape"}"#,
    printcolumn = r#"{"name":"Pending","type":"integer","jsonPath":".status.pendingPods"}"#,
    printcolumn = r#"{"name":"Unplaced","type":"integer","jsonPath":".status.unplacedPods"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadSpreadSpec {
    /// The workload whose pods are placed, in the same namespace.
    pub target_ref: TargetRef,
    /// Narrows the pods that are placed.
    pub target_filter: Option<TargetFilter>,
    /// Where pods go. Earlier subsets fill first.
    pub subsets: Vec<Subset>,
    /// What happens to pods that cannot be scheduled in their subset.
    pub schedule_strategy: Option<ScheduleStrategy>,
    /// Keeps the pods of all subsets even over zones or other domains, on scale-in too.
    pub balance_across: Option<BalanceAcross>,
    /// While true, new pods start unplaced, pending ones are made again, and running ones are left alone.
    pub paused: Option<bool>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct BalanceAcross {
    /// The node label whose values are the domains, such as topology.kubernetes.io/zone.
    pub topology_key: String,
    /// As in a topology spread constraint. Defaults to 1.
    pub max_skew: Option<i32>,
    /// ScheduleAnyway, the default, strands no pod when a domain is lost. DoNotSchedule does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when_unsatisfiable: Option<WhenUnsatisfiable>,
}

impl BalanceAcross {
    pub fn is_hard(&self) -> bool {
        self.when_unsatisfiable == Some(WhenUnsatisfiable::DoNotSchedule)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum WhenUnsatisfiable {
    #[default]
    ScheduleAnyway,
    DoNotSchedule,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct TargetRef {
    /// API version of the workload. Only its group is compared.
    pub api_version: String,
    /// Kind of the workload.
    pub kind: String,
    /// Name of the workload.
    pub name: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct TargetFilter {
    /// Only pods with matching labels are placed. Absent means all pods.
    pub selector: Option<LabelSelector>,
    /// Paths into the workload, such as spec.workers.replicas, that add up to the number of pods
    /// that the selector matches. The status reports by it; placement does not depend on it.
    pub replicas_path_list: Option<Vec<String>>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Subset {
    /// Identifies the subset, in the status and on its pods.
    pub name: String,
    /// The nodes that this subset's pods must run on.
    pub required_node_selector_term: Option<NodeSelectorTerm>,
    /// The v1beta1 spelling of requiredNodeSelectorTerm.
    pub required_node_selector: Option<NodeSelectorTerm>,
    /// The nodes that this subset's pods should run on.
    pub preferred_node_selector_terms: Option<Vec<PreferredSchedulingTerm>>,
    /// The v1beta1 spelling of preferredNodeSelectorTerms.
    pub preferred_node_selector: Option<Vec<PreferredSchedulingTerm>>,
    /// Tolerations added to this subset's pods.
    pub tolerations: Option<Vec<Toleration>>,
    /// Pods that this subset gets before any cap is filled. Wins over a percentage cap.
    pub min_replicas: Option<i32>,
    /// The most pods per revision: a count, or a percentage such as "30%". Absent means no cap.
    pub max_replicas: Option<IntOrString>,
    /// While this subset is closed its pods go to the first of these that is open, beyond that
    /// one's cap if need be.
    pub fallback: Option<Vec<String>>,
    /// While true, its new and pending pods go where they would if Adaptive had closed it.
    pub closed: Option<bool>,
    /// A strategic merge patch for this subset's pods.
    #[schemars(default, schema_with = "schemaless")]
    pub patch: Option<Value>,
}

impl Subset {
    /// The required term in either spelling. An empty term requires nothing.
    pub fn required(&self) -> Option<&NodeSelectorTerm> {
        let term = self.required_node_selector_term.as_ref();
        term.or(self.required_node_selector.as_ref()).filter(|term| {
            term.match_expressions.iter().chain(&term.match_fields).any(|list| !list.is_empty())
        })
    }

    /// The preferred terms in either spelling.
    pub fn preferred(&self) -> &[PreferredSchedulingTerm] {
        let terms = self.preferred_node_selector_terms.as_deref();
        terms.or(self.preferred_node_selector.as_deref()).unwrap_or_default()
    }

    /// Whether it is closed by hand.
    pub fn is_closed(&self) -> bool {
        self.closed == Some(true)
    }

    /// Whether its pods may run on a node that a pod in no subset could not have.
    pub fn widens(&self) -> bool {
        !self.tolerations().is_empty()
            || self.patch.as_ref().is_some_and(|patch| patch.get("spec").is_some())
    }

    pub fn tolerations(&self) -> &[Toleration] {
        self.tolerations.as_deref().unwrap_or_default()
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub struct ScheduleStrategy {
    /// Adaptive moves on the pods that a subset does not take, and Fixed lets them wait. If it is
    /// absent they move when a subset names a fallback, under a SpreadPolicy, and while the workload
    /// has no available pod.
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub type_: Option<StrategyType>,
    /// Settings for the Adaptive type.
    pub adaptive: Option<AdaptiveStrategy>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum StrategyType {
    Adaptive,
    Fixed,
    #[serde(rename = "")]
    Unset,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct AdaptiveStrategy {
    /// How long a pod may be unschedulable before its subset closes. Defaults to 180; 0 means for ever.
    pub reschedule_critical_seconds: Option<i32>,
    /// How long a subset stays closed before one pod may try it again. Defaults to 300.
    pub unschedulable_seconds: Option<i32>,
    /// Accepted for compatibility, without effect.
    pub disable_simulation_schedule: Option<bool>,
}

pub(crate) fn schemaless(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-preserve-unknown-fields": true })
}
