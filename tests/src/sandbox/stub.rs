//! A second mutating webhook, which admits everything.
//!
//! The API server reaches it as it reaches ours: through a Service, over HTTP/1.1, with a P-256
//! certificate that it trusts directly.

use std::fs;

use axum::{Router, routing::post};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{Api, Cluster, free_port};
use crate::manifests::with;

/// The API server's own certificate is also good for this name.
pub const HOST: &str = "stub.default.svc";

const SERVICES: &str = "/api/v1/namespaces/default/services";
const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

/// A cluster has one at a time. It is uninstalled when this is dropped.
pub struct Stub {
    api: Api,
    name: String,
    _server: JoinSet<()>,
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
}

impl Stub {
    /// It runs before ours. `scope` holds its rules and selectors. `observe` is shown each review.
    pub fn install(
        cluster: &Cluster,
        scope: Value,
        patch: Option<Value>,
        observe: impl Fn(&str) + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::install_as("0-stub", cluster, scope, patch, observe)
    }

    /// Webhooks run in order of name, and ours begins with `00-`.
    pub fn install_as(
        name: &str,
        cluster: &Cluster,
        scope: Value,
        patch: Option<Value>,
        observe: impl Fn(&str) + Clone + Send + Sync + 'static,
    ) -> Self {
        let mut response = json!({"allowed": true});
        if let Some(patch) = patch {
            response = with(
                response,
                json!({"patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())}),
            );
        }
        let answer = move |body: String| async move {
            observe(&body);
            response["uid"] = json!(serde_json::from_str::<Review>(&body).unwrap().request.uid);
            let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
            ([("content-type", "application/json")], review.to_string())
        };
        let file = |name| cluster.processes.folder().join(name);
        let read = |name| fs::read_to_string(file(name)).unwrap();

        let port = free_port();
        let service = json!({"metadata": {"name": "stub"}, "spec": {"ports": [{"port": port}]}});
        let service = cluster.api.create(SERVICES, &service).unwrap();
        let address = format!("{}:{port}", service["spec"]["clusterIP"].as_str().unwrap());
        let server = cluster.serve(&address, Router::new().route("/", post(answer)));

        let ca = BASE64_STANDARD.encode(read("ca.crt") + &read("server.crt"));
        let webhook = json!({
            "name": "stub.workloadspread.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"service": {"namespace": "default", "name": "stub", "port": port}, "caBundle": ca},
        });
        let configuration = json!({"metadata": {"name": name}, "webhooks": [with(webhook, scope)]});
        cluster.api.create(CONFIGURATIONS, &configuration).unwrap();
        Self { api: cluster.api.clone(), name: name.into(), _server: server }
    }
}

impl Drop for Stub {
    fn drop(&mut self) {
        // The cluster may have ended first.
        let _ = self.api.delete(&format!("{CONFIGURATIONS}/{}", self.name));
        let _ = self.api.delete(&format!("{SERVICES}/stub"));
    }
}
