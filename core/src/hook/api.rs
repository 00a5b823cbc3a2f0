use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// HTTP requests to a pod of the same namespace, and commands in it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    /// The pod's port: a number, or the name of a container port. Commands need none.
    #[serde(default, skip_serializing_if = "is_unset")]
    pub port: IntOrString,
    /// Call a ready pod that this Service selects, instead of the pod itself.
    pub service: Option<String>,
    /// With service, call every ready pod that it selects. All of them must pass.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub every_pod: bool,
    /// Use HTTPS.
    pub tls: Option<HookTls>,
    /// A Secret with username and password, or token, labelled workloadspread.io/hook-auth: "true".
    pub auth_secret: Option<String>,
    /// The application's name for a pod, such as "emqx@${pod.ip}". Defaults to the pod's name.
    pub member: Option<String>,
    /// Each attempt runs these from the first and stops at a mismatch, so they must be idempotent.
    pub steps: Vec<Step>,
}

pub(super) fn is_unset(port: &IntOrString) -> bool {
    *port == IntOrString::default()
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct HookTls {
    /// A ConfigMap whose ca.crt holds the certificates to trust.
    pub ca_config_map: String,
    /// The name in the pod's certificate. Defaults to its IP address.
    pub server_name: Option<String>,
    /// A Secret with the tls.crt and tls.key to present, labelled workloadspread.io/hook-auth: "true".
    pub client_secret: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    /// Defaults to GET.
    pub method: Option<String>,
    /// The path, and any query. Give this or exec.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// What to send.
    pub body: Option<String>,
    /// Defaults to application/json.
    pub content_type: Option<String>,
    /// Further request headers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// A command to run in the pod, in place of a request. It needs the chart's hooks.allowExec.
    pub exec: Option<Exec>,
    /// Any one of these lets the step pass. Defaults to any 2xx, or to exit code 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expect: Vec<Expect>,
    /// Regular expressions by name. What the one group of each finds in the reply is ${capture.NAME}.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capture: BTreeMap<String, String>,
    /// In a ConfigSync, run once for each parameter that is Changed or Removed, with ${key} and ${value}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_each: Option<ForEach>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Exec {
    /// The container to run it in.
    pub container: String,
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// What the program reads.
    pub stdin: Option<String>,
    /// How long it may take, up to 120. Defaults to 10.
    pub timeout_seconds: Option<i32>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema, PartialEq)]
pub enum ForEach {
    Changed,
    Removed,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Expect {
    /// Defaults to any 2xx.
    pub status: Option<i32>,
    /// Of a command. Defaults to 0.
    pub exit_code: Option<i32>,
    /// A regular expression that must be found in the reply.
    pub matches: Option<String>,
    /// A regular expression that must not be found in the reply.
    pub not_matches: Option<String>,
    /// Ends the hook as passed, without its later steps.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub done: bool,
}
