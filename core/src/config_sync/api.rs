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
    /// What happens when a restart key changes. Report, the default, only sets the condition RestartRequired. Rollout also has the pods' owners replace them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_restart_keys: Option<OnRestartKeys>,
    /// Takes the parameters from the lines of one key of the ConfigMap, instead of from all its keys.
    pub file: Option<ConfigFile>,
    /// The pods that take a change first. By default one pod does, and must stay ready for 60 s.
    pub canary: Option<Canary>,
    /// The steps that give a pod its configuration.
    pub hook: Hook,
}

impl ConfigSync {
    pub(super) fn own_name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum OnRestartKeys {
    Report,
    Rollout,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ConfigFile {
    /// The key of the ConfigMap that has the file, such as redis.conf.
    pub key: String,
    /// Equals reads lines of "name = value", as PostgreSQL has. Space reads lines of "name value", as Redis has.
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
    /// How many pods take a change first. Defaults to 1, and 0 means that there is no canary.
    pub pods: Option<i32>,
    /// How many seconds those pods must stay ready with the change before the other pods get it. Defaults to 60.
    pub hold_seconds: Option<i32>,
}

/// How far the present version has got.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ConfigSyncStatus {
    /// The generation that this status is about.
    pub observed_generation: Option<i64>,
    /// The conditions Ready and RestartRequired.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// A hash of the parameters that are pushed.
    pub version: Option<String>,
    /// The ConfigMap's resourceVersion when a pushed parameter last changed.
    pub config_map_version: Option<String>,
    /// The last version that pods took and stayed ready with, followed by a hash of its hook. Pods that lack this version get it at once, without waves.
    pub proven: Option<String>,
    /// The version, followed by a hash of its hook, that was halted because pods turned unready. It is cleared once those pods are ready again.
    pub halted: Option<String>,
    /// When the halted version goes on to more pods, unless a pod turns unready again before then.
    pub resume_at: Option<Time>,
    /// The selector that this status is about.
    pub selector: Option<String>,
    /// When the selector last changed. It is cleared once the pods that the new selector added have proven the version.
    pub reselected_at: Option<MicroTime>,
    /// The last hundred parameters that were removed. A new pod may still have them on its disk, so it is told to unset them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_keys: Vec<String>,
    /// How many selected pods are neither terminating nor finished.
    #[serde(default)]
    pub matched: i32,
    /// How many of the matched pods have the version.
    #[serde(default)]
    pub updated: i32,
    /// How many of the matched pods lack the version and are not ready.
    #[serde(default)]
    pub not_ready: i32,
    /// How many of the matched pods failed their last call.
    #[serde(default)]
    pub failed: i32,
    /// The first ten pods whose last call failed.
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
    /// The HTTP status that the pod answered with, if it answered.
    pub http_status: Option<i32>,
    /// What went wrong.
    pub message: String,
}
