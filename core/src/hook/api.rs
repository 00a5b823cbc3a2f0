use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// HTTP requests to a pod of the same namespace.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    /// The pod's port: a number, or the name of a container port.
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

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct HookTls {
    /// A ConfigMap whose ca.crt holds the certificates to trust.
    pub ca_config_map: String,
    /// The name in the pod's certificate. Defaults to its IP address.
    pub server_name: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    /// Defaults to GET.
    pub method: Option<String>,
    /// The path, and any query.
    pub path: String,
    /// What to send.
    pub body: Option<String>,
    /// Defaults to application/json.
    pub content_type: Option<String>,
    /// Any one of these lets the step pass. Defaults to any 2xx.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expect: Vec<Expect>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Expect {
    /// Defaults to any 2xx.
    pub status: Option<i32>,
    /// A regular expression that must be found in the reply.
    pub matches: Option<String>,
    /// A regular expression that must not be found in the reply.
    pub not_matches: Option<String>,
}
