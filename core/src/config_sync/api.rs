use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, MicroTime, Time};
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::hook::Hook;

/// What to push, to which pods, and how.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "workloadspread.io",
    version = "v1alpha1",
    kind = "ConfigSync",
    doc = "A ConfigSync pushes a ConfigMap's changes to running pods.",
    namespaced,
    status = "ConfigSyncStatus",
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.version"}"#,
    printcolumn = r#"{"name":"Matched","type":"integer","jsonPath":".status.matched"}"#,
    printcolumn = r#"{"name":"Updated","type":"integer","jsonPath":".status.updated"}"#,
    printcolumn = r#"{"name":"Failed","type":"integer","jsonPath":".status.failed"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type == \"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ConfigSyncSpec {
    /// The ConfigMap whose keys are the parameters.
    pub config_map: String,
    /// The pods to configure.
    pub selector: LabelSelector,
    /// Keys that a running pod cannot take. They are never pushed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restart_keys: Vec<String>,
    /// What a change of one leads to: Report, the default, or a Rollout of the pods' owners.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_restart_keys: Option<OnRestartKeys>,
    /// Take the parameters from the lines of one key instead.
    pub file: Option<ConfigFile>,
    /// The pods that take a change first. By default one does, for 60 s.
    pub canary: Option<Canary>,
    /// Gives a pod its configuration.
    pub hook: Hook,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum OnRestartKeys {
    Report,
    Rollout,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ConfigFile {
    /// The ConfigMap's key, such as redis.conf.
    pub key: String,
    /// Equals for lines of name = value, as PostgreSQL has. Space for name value, as Redis has.
    pub format: FileFormat,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum FileFormat {
    #[default]
    Equals,
    Space,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Canary {
    /// How many. Defaults to 1, and 0 means none.
    pub pods: Option<i32>,
    /// How long they must stay ready with it before the rest follow. Defaults to 60.
    pub hold_seconds: Option<i32>,
}

/// How far the present version has got.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ConfigSyncStatus {
    /// The generation that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready and RestartRequired.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// A hash of the parameters that are pushed.
    pub version: Option<String>,
    /// The ConfigMap's resourceVersion when it got those parameters.
    pub config_map_version: Option<String>,
    /// The last version, with its hook, that pods took and stayed ready with. It goes to all at once.
    pub proven: Option<String>,
    /// The one that was halted because pods turned unready, until they are well.
    pub halted: Option<String>,
    /// When that one goes on, unless a pod turns unready again.
    pub resume_at: Option<Time>,
    /// The selector that this status is about.
    pub selector: Option<String>,
    /// When the selector changed, until the pods that it added have proven the version anew.
    pub reselected_at: Option<MicroTime>,
    /// The last hundred parameters that were removed. A new pod may have them from its disk.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_keys: Vec<String>,
    /// Selected pods that are neither terminating nor finished.
    #[serde(default)]
    pub matched: i32,
    /// Those that have the version.
    #[serde(default)]
    pub updated: i32,
    /// Those that lack it and are not ready.
    #[serde(default)]
    pub not_ready: i32,
    /// Those whose last call failed.
    #[serde(default)]
    pub failed: i32,
    /// The first ten of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<PodFailure>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PodFailure {
    /// The pod's name.
    pub pod: String,
    /// The step that did not pass, counted from 0.
    pub step: Option<i32>,
    /// What the pod answered, if it did.
    pub http_status: Option<i32>,
    /// What went wrong.
    pub message: String,
}
