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
    /// With service, call every running pod that the Service selects, ready or not. The steps must pass
    /// on all of them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub every_pod: bool,
    /// Use HTTPS.
    pub tls: Option<HookTls>,
    /// The name of a Secret with the keys username and password, or token, or the keys that steps name.
    /// It must have the label workloadspread.io/hook-auth: "true".
    pub auth_secret: Option<String>,
    /// The application's name for a pod, such as "emqx@${pod.ip}". Defaults to the pod's name.
    pub member: Option<String>,
    /// The requests and commands. Each attempt runs them from the first and stops at an unexpected
    /// answer, so every step must be idempotent.
    pub steps: Vec<Step>,
}

pub(super) fn is_unset(port: &IntOrString) -> bool {
    *port == IntOrString::default()
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct HookTls {
    /// The name of a ConfigMap whose ca.crt holds the certificates to trust.
    pub ca_config_map: String,
    /// The name in the pod's certificate. Defaults to the pod's IP address.
    pub server_name: Option<String>,
    /// The name of a Secret with the tls.crt and tls.key to present. It must have the label
    /// workloadspread.io/hook-auth: "true".
    pub client_secret: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    /// The HTTP method. Defaults to GET.
    pub method: Option<String>,
    /// The request's path, with any query. A step needs either path or exec.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// The request's body.
    pub body: Option<String>,
    /// The content type of the body. Defaults to application/json.
    pub content_type: Option<String>,
    /// Further request headers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// A command to run in the pod, in place of a request. It needs the chart's hooks.allowExec.
    pub exec: Option<Exec>,
    /// The answers that let the step pass. One must match. Defaults to any 2xx status, or to exit code
    /// 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expect: Vec<Expect>,
    /// Regular expressions by name, each with one group. Later steps can use the text that the group
    /// finds in the reply as ${capture.NAME}.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capture: BTreeMap<String, String>,
    /// In a ConfigSync, runs the step once for each parameter that is Changed or Removed. The step can
    /// then use ${key} and ${value}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_each: Option<ForEach>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Exec {
    /// The container in which the command runs.
    pub container: String,
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// The program's standard input.
    pub stdin: Option<String>,
    /// How many seconds the command may take, up to 120. Defaults to 10.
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
    /// The HTTP status of a request's answer. Defaults to any 2xx.
    pub status: Option<i32>,
    /// The exit code of a command. Defaults to 0.
    pub exit_code: Option<i32>,
    /// A regular expression that must be found in the reply.
    pub matches: Option<String>,
    /// A regular expression that must not be found in the reply.
    pub not_matches: Option<String>,
    /// If this is the first alternative that matches, the hook has passed and its later steps do not
    /// run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub done: bool,
}
