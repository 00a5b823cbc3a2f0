//! Our two webhook configurations, and the replicas that share them.

use kube::core::{ApiResource, GroupVersionKind};
use serde_json::Value;
use spread_core::objects::Id;
use spread_shared::cluster::{Client, Query, Result, Write};

#[derive(Clone)]
pub struct Configuration {
    pub resource: ApiResource,
    pub id: Id,
}

impl Configuration {
    /// The mutating and the validating one, which are named after the Service.
    pub fn both(service: &str) -> [Self; 2] {
        [("MutatingWebhookConfiguration", "00-"), ("ValidatingWebhookConfiguration", "")].map(
            |(kind, prefix)| {
                let kind = GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind);
                let id = Id::new("", format!("{prefix}{service}"));
                Self { resource: ApiResource::from_gvk(&kind), id }
            },
        )
    }

    pub fn query(&self) -> Query {
        Query::at(self.resource.clone(), &self.id)
    }

    pub async fn read(&self, client: &Client) -> Result<Option<Value>> {
        client.get(&self.query()).await
    }

    pub async fn merge(&self, client: &Client, patch: &Value) -> Result<Value> {
        client.write(&self.query(), Write::Merge(patch.clone())).await
    }
}

/// The webhook's pods that have a node and have not finished.
pub async fn replicas(client: &Client) -> Result<Vec<Value>> {
    let running = Query::pods(&client.namespace())
        .labelled("app.kubernetes.io/name=workload-spread,app.kubernetes.io/component=webhook")
        .with_fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
    client.list(&running).await
}
