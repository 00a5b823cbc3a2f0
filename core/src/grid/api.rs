use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{Condition, Time},
    util::intstr::IntOrString,
};
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use crate::{
    api::schemaless,
    drain::{Drain, DrainCause, DrainHook},
};

/// The grid's units, and what each unit is made of.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "workloadspread.io",
    version = "v1alpha1",
    kind = "StatefulGrid",
    doc = "A StatefulGrid keeps one StatefulSet and its Services per zone, site or named group.",
    namespaced,
    status = "StatefulGridStatus",
    printcolumn = r#"{"name":"Units","type":"integer","jsonPath":".status.unitCount"}"#,
    printcolumn = r#"{"name":"AvailableUnits","type":"integer","jsonPath":".status.availableUnits"}"#,
    printcolumn = r#"{"name":"ReadyUnits","type":"integer","jsonPath":".status.readyUnits"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type == \"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct StatefulGridSpec {
    /// The grid has one unit for each value of this node label, and that unit's pods run only on the
    /// nodes with its value. Cannot be changed.
    pub node_label: Option<String>,
    /// Units by name. An entry with the name of a unit that nodeLabel discovers overrides that unit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<Unit>,
    /// Removes a unit once no node has had its nodeLabel value for this many seconds. If absent, such a
    /// unit is never removed.
    pub remove_vanished_after_seconds: Option<i32>,
    /// Services that must select a ready pod before a unit is created.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<String>,
    /// A StatefulSet spec without selector and serviceName.
    #[schemars(schema_with = "schemaless")]
    pub template: Value,
    /// A Service spec without selector. If set, each unit gets a client Service as well as its headless
    /// Service.
    #[schemars(default, schema_with = "schemaless")]
    pub service: Option<Value>,
    /// A hook that empties a pod before the pod is removed.
    pub drain: Option<DrainHook>,
    /// When to run the drain hook. Defaults to both ScaleDown and Update.
    pub drain_on: Option<Vec<DrainCause>>,
    /// How many units take a new pod template at once: a count, or a percentage. Defaults to 10%, and at least one.
    pub max_updating_units: Option<IntOrString>,
    /// Labels and annotations for each StatefulSet.
    pub stateful_set_metadata: Option<ChildMetadata>,
    /// Labels and annotations for each client Service.
    pub service_metadata: Option<ChildMetadata>,
    /// Labels and annotations for each headless Service.
    pub headless_service_metadata: Option<ChildMetadata>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ChildMetadata {
    /// Labels to add.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations to add.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl StatefulGridSpec {
    pub(crate) fn drains_on(&self, cause: DrainCause) -> bool {
        self.drain.is_some() && self.drain_on.as_ref().is_none_or(|causes| causes.contains(&cause))
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    /// The unit's name, which must be a valid label value. With nodeLabel, the unit's pods run only on
    /// the nodes that have this value.
    pub name: String,
    /// The number of pods in this unit. Defaults to the template's replicas.
    pub replicas: Option<i32>,
    /// A strategic merge patch for this unit's pods.
    #[schemars(default, schema_with = "schemaless")]
    pub patch: Option<Value>,
    /// Overrides the storage class or the size of the template's volumeClaimTemplates for this unit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_claim_templates: Vec<UnitClaim>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct UnitClaim {
    /// The name of one of the template's volumeClaimTemplates.
    pub name: String,
    /// The StorageClass of this unit's claims. Cannot be changed once the unit exists.
    pub storage_class_name: Option<String>,
    /// The size of this unit's claims, such as 20Gi. Raising it grows the claims that exist.
    pub size: Option<String>,
}

/// Each unit's state, and the totals.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct StatefulGridStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,
    /// The Ready condition.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The number of units, including those that are being removed.
    #[serde(default)]
    pub unit_count: i32,
    /// The number of units that have a ready pod, or whose phase is Ready.
    #[serde(default)]
    pub available_units: i32,
    /// The number of units whose phase is Ready.
    #[serde(default)]
    pub ready_units: i32,
    /// The state of each unit, sorted by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<UnitStatus>,
    /// The names of pods that were drained and then removed. If a pod with one of these names starts,
    /// the hook's undo is run for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drained_pods: Vec<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct UnitStatus {
    /// The unit's name.
    pub name: String,
    /// The name of the unit's StatefulSet.
    pub stateful_set: String,
    /// The name of the unit's client Service, or of its headless Service if it has no other.
    pub service: String,
    /// Waiting, Scaling, Updating, Unready, Ready, Removing or Failed.
    pub phase: UnitPhase,
    /// The number of pods that the unit should have.
    pub replicas: i32,
    /// The number of the unit's pods that are ready.
    pub ready_replicas: i32,
    /// The number of the unit's pods that have the current template.
    pub updated_replicas: i32,
    /// What the unit waits for, or what is wrong with it.
    pub message: Option<String>,
    /// The time since which no node has had the unit's nodeLabel value.
    pub vanished_since: Option<Time>,
    /// The size that the unit's StatefulSet was last given. If the StatefulSet is deleted, it is made
    /// again at this size. Set only if scale-downs are drained.
    pub members: Option<i32>,
    /// The ordinals for which no pod has ever run, counted from the StatefulSet's first ordinal. They
    /// are removed without a drain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub never_started: Vec<i32>,
    /// The drain that is under way in this unit.
    pub drain: Option<Drain>,
    /// Whether the unit is among the maxUpdatingUnits that may take a new pod template now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_turn: bool,
    /// The claims of the unit's pods whose capacity is still below the declared size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub growing_claims: Vec<String>,
    /// Set while the unit's StatefulSet is deleted and made again with another claim size. It holds
    /// what the new StatefulSet must keep.
    pub replacement: Option<Replacement>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Replacement {
    /// The StatefulSet's number of replicas.
    pub replicas: i32,
    /// The annotations that others have added to the StatefulSet's pod template, as kubectl rollout
    /// restart does.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum UnitPhase {
    #[default]
    Waiting,
    Scaling,
    Updating,
    Unready,
    Ready,
    Removing,
    Failed,
}
