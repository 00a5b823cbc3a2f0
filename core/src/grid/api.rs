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

/// The units, and what each is made of.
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
    /// One unit for each value of this node label, pinned to those nodes. Cannot be changed.
    pub node_label: Option<String>,
    /// Named units. They override discovered ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<Unit>,
    /// Removes a unit whose nodes have been gone this long. Absent means never.
    pub remove_vanished_after_seconds: Option<i32>,
    /// Services that must select a ready pod before a unit is created.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<String>,
    /// A StatefulSet spec without selector and serviceName.
    #[schemars(schema_with = "schemaless")]
    pub template: Value,
    /// A Service spec without selector, for a client Service per unit beside the headless one.
    #[schemars(default, schema_with = "schemaless")]
    pub service: Option<Value>,
    /// Empties a pod before it is removed.
    pub drain: Option<DrainHook>,
    /// When to drain. Defaults to both ScaleDown and Update.
    pub drain_on: Option<Vec<DrainCause>>,
    /// How many units take a new pod template at once: a count, or a percentage. Defaults to 10%, and at least one.
    pub max_updating_units: Option<IntOrString>,
    /// For each StatefulSet.
    pub stateful_set_metadata: Option<ChildMetadata>,
    /// For each client Service.
    pub service_metadata: Option<ChildMetadata>,
    /// For each headless Service.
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
    pub fn drains_on(&self, cause: DrainCause) -> bool {
        self.drain.is_some() && self.drain_on.as_ref().is_none_or(|causes| causes.contains(&cause))
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    /// A label value. With nodeLabel, the value that the unit is pinned to.
    pub name: String,
    /// Overrides the template's.
    pub replicas: Option<i32>,
    /// A strategic merge patch for this unit's pods.
    #[schemars(default, schema_with = "schemaless")]
    pub patch: Option<Value>,
    /// Overrides the class or the size of the template's claims.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_claim_templates: Vec<UnitClaim>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct UnitClaim {
    /// One of the template's volumeClaimTemplates.
    pub name: String,
    /// Cannot change once the unit exists.
    pub storage_class_name: Option<String>,
    /// Such as 20Gi. It can grow.
    pub size: Option<String>,
}

/// Each unit's state, and the totals.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct StatefulGridStatus {
    /// The generation that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// All units, those being removed included.
    #[serde(default)]
    pub unit_count: i32,
    /// Units that have a ready pod, or are Ready.
    #[serde(default)]
    pub available_units: i32,
    /// Units whose phase is Ready.
    #[serde(default)]
    pub ready_units: i32,
    /// By name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<UnitStatus>,
    /// Pods that went drained. If one of the same name starts, undo is run on it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drained_pods: Vec<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct UnitStatus {
    /// The unit.
    pub name: String,
    /// Its StatefulSet.
    pub stateful_set: String,
    /// Its client Service, or else its headless one.
    pub service: String,
    /// Waiting, Scaling, Updating, Unready, Ready, Removing or Failed.
    pub phase: UnitPhase,
    /// The pods that it should have.
    pub replicas: i32,
    /// Those that are ready.
    pub ready_replicas: i32,
    /// Those that have the present template.
    pub updated_replicas: i32,
    /// What it waits for, or what is wrong.
    pub message: Option<String>,
    /// Since when no node has had its label.
    pub vanished_since: Option<Time>,
    /// With a hook, the size that its StatefulSet was last given, and gets again if it is deleted.
    pub members: Option<i32>,
    /// The ordinals, counted from the first, of which no pod has ever run. They need no drain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub never_started: Vec<i32>,
    /// The pod that is on its way out.
    pub drain: Option<Drain>,
    /// Whether it is one of the maxUpdatingUnits.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_turn: bool,
    /// The claims of its pods that are smaller than they were asked to be.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub growing_claims: Vec<String>,
    /// While its StatefulSet is made again with larger claims, what that keeps.
    pub replacement: Option<Replacement>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Replacement {
    /// Its size.
    pub replicas: i32,
    /// Those that others have added to its pod template, as a rollout restart does.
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
