use std::path::Path;

use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;

use crate::RUNTIME;

/// The API server as plain paths and JSON.
#[derive(Clone)]
pub struct Api(pub kube::Client);

/// A failed request. The code is 0 if there was no answer.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

impl Api {
    pub fn connect(kubeconfig: &Path) -> Self {
        RUNTIME.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig).unwrap();
            let mut config =
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                    .await
                    .unwrap();
            // A refused eviction is a 429, which the tests want to see.
            config.default_retry = false;
            Self(config.try_into().unwrap())
        })
    }

    pub fn text(&self, path: &str) -> Result<String, Refusal> {
        RUNTIME.block_on(self.send(Method::GET, path, None))
    }

    pub fn get(&self, path: &str) -> Result<Value, Refusal> {
        self.json(Method::GET, path, None)
    }

    pub fn list(&self, path: &str) -> Vec<Value> {
        std::mem::take(self.get(path).unwrap()["items"].as_array_mut().unwrap())
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<Value, Refusal> {
        self.json(Method::POST, path, Some(object))
    }

    /// A JSON merge patch.
    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value, Refusal> {
        self.json(Method::PATCH, path, Some(patch))
    }

    pub fn delete(&self, path: &str) -> Result<Value, Refusal> {
        self.json(Method::DELETE, path, None)
    }

    fn json(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, Refusal> {
        // Unlike `from_str`, this is compiled with serde_json, and so optimised.
        Ok(RUNTIME.block_on(self.send(method, path, body))?.parse().unwrap())
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, Refusal> {
        let content_type = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let request =
            http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let request =
            request.body(body.map(|body| body.to_string().into()).unwrap_or_default()).unwrap();
        self.0.request_text(request).await.map_err(|error| match error {
            kube::Error::Api(status) => Refusal { code: status.code, message: status.message },
            other => Refusal { code: 0, message: other.to_string() },
        })
    }

    /// The sum of the API server's own metric over the series that hold all of these texts.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        super::pod::sum_metric(&self.text("/metrics").unwrap(), name, labels)
    }
}
