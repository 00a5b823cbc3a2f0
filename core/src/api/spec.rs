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
    /// The workload whose pods this spread places. The workload must be in the spread's namespace.
    pub target_ref: TargetRef,
    /// Limits the spread to some of the workload's pods. Without a filter, the spread places all of
    /// them.
    pub target_filter: Option<TargetFilter>,
    /// The groups of nodes that pods are sent to. Earlier subsets fill first.
    pub subsets: Vec<Subset>,
    /// What happens to pods that cannot be scheduled in their subset.
    pub schedule_strategy: Option<ScheduleStrategy>,
    /// Spreads the workload's pods evenly over zones or other topology domains, across all subsets.
    /// The pods also stay even when the workload scales in.
    pub balance_across: Option<BalanceAcross>,
    /// Pauses the spread. While this is true, new pods start without a subset, pending pods are
    /// deleted so that their owner creates them again, and running pods are left alone.
    pub paused: Option<bool>,
    /// The names of the subsets that are closed by hand. Their new and pending pods go to their
    /// fallback or to other subsets. A name that no subset has is ignored.
    pub closed_subsets: Option<Vec<String>>,
}

impl WorkloadSpreadSpec {
    /// Whether either of the two fields that close a subset by hand closes this one.
    pub fn closes(&self, subset: &Subset) -> bool {
        subset.is_closed() || self.closed_subsets.iter().flatten().any(|name| *name == subset.name)
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct BalanceAcross {
    /// The node label whose values are the domains, such as topology.kubernetes.io/zone.
    pub topology_key: String,
    /// The largest allowed difference between the pod counts of two domains, as in a topology
    /// spread constraint. Defaults to 1.
    pub max_skew: Option<i32>,
    /// What the scheduler does with a pod that would exceed maxSkew. With ScheduleAnyway, the
    /// default, the pod is scheduled regardless. With DoNotSchedule the pod waits, so the loss of a
    /// domain can leave pods pending.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when_unsatisfiable: Option<WhenUnsatisfiable>,
}

impl BalanceAcross {
    pub(crate) fn is_hard(&self) -> bool {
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
    /// API version of the workload, such as apps/v1. Only the group is used to find the workload;
    /// the version is ignored.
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
    /// The spread places only the pods whose labels match this selector. Without a selector, it
    /// places all of the workload's pods.
    pub selector: Option<LabelSelector>,
    /// Paths to replica counts in the workload, such as spec.workers.replicas. Their sum should be
    /// the number of pods that the selector matches. The status reports against that sum; placement
    /// does not depend on it.
    pub replicas_path_list: Option<Vec<String>>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Subset {
    /// The subset's name, which appears in the status and on the subset's pods.
    pub name: String,
    /// The nodes that this subset's pods must run on.
    pub required_node_selector_term: Option<NodeSelectorTerm>,
    /// The v1beta1 spelling of requiredNodeSelectorTerm.
    pub required_node_selector: Option<NodeSelectorTerm>,
    /// The nodes that the scheduler should prefer for this subset's pods.
    pub preferred_node_selector_terms: Option<Vec<PreferredSchedulingTerm>>,
    /// The v1beta1 spelling of preferredNodeSelectorTerms.
    pub preferred_node_selector: Option<Vec<PreferredSchedulingTerm>>,
    /// Tolerations added to this subset's pods.
    pub tolerations: Option<Vec<Toleration>>,
    /// The number of pods that this subset gets before subsets are filled up to their maxReplicas.
    /// If maxReplicas is a percentage that gives fewer pods, minReplicas wins.
    pub min_replicas: Option<i32>,
    /// The most pods that this subset gets from each revision of the workload: a count, or a
    /// percentage such as "30%". Without it, the subset has no cap.
    pub max_replicas: Option<IntOrString>,
    /// The names of other subsets, in order. While this subset is closed, its pods go to the first
    /// of the named subsets that is open, even if that exceeds the named subset's maxReplicas.
    pub fallback: Option<Vec<String>>,
    /// Whether the subset's nodes can be taken away, as spot nodes can. A pod that must not be
    /// interrupted never goes to such a subset, and the other subsets take it beyond their caps.
    pub interruptible: Option<bool>,
    /// Closes the subset by hand, as its name in closedSubsets does. A tool that applies the list of
    /// subsets again resets this field, so prefer closedSubsets during an incident.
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

    /// Whether the subset is closed by hand, as opposed to by the circuit breaker.
    pub fn is_closed(&self) -> bool {
        self.closed == Some(true)
    }

    pub fn is_interruptible(&self) -> bool {
        self.interruptible == Some(true)
    }

    /// Whether the subset's tolerations or patch may let a pod run on a node that an unplaced pod
    /// could not use.
    pub(crate) fn widens(&self) -> bool {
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
    /// With Adaptive, a pod that cannot be scheduled in its subset is created again in another
    /// subset. With Fixed, the pod waits. If the type is absent, pods move in three cases and
    /// otherwise wait: a subset names a fallback, a SpreadPolicy manages the spread, or the
    /// workload has no available pod.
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
    /// How many seconds a pod may be unschedulable before its subset closes. Defaults to 180. With
    /// 0, pods wait without limit.
    pub reschedule_critical_seconds: Option<i32>,
    /// How many seconds a subset stays closed before one pod is sent there to try it again.
    /// Defaults to 300.
    pub unschedulable_seconds: Option<i32>,
    /// Has no effect. It is accepted so that manifests written for Kruise still apply.
    pub disable_simulation_schedule: Option<bool>,
}

pub(crate) fn schemaless(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-preserve-unknown-fields": true })
}
