use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::LimitRange};
use kube::{
    api::{ListParams, Patch, PatchParams},
    core::ApiResource,
};
use serde::de::IgnoredAny;
use serde_json::Value;
use spread_core::{
    objects::{Id, Kind, Node, Pod, RuntimeClass, Target},
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::cluster::{Client, Cluster, Error, Event, Query, Result, request};

use crate::targets::Directory;

/// What admission reads beyond the [`Cluster`] that the ledger needs.
#[trait_variant::make(Send)]
pub trait Source: Directory {
    /// Whether requests take no time, so that a deletion may as well be recorded before its answer.
    const IS_INSTANT: bool = false;

    /// A key for a pod's creating record, which no other record has had.
    fn record_key(&self) -> String {
        uuid::Uuid::new_v4().to_string()
    }

    async fn pod(&self, id: &Id) -> Result<Option<Pod>>;

    /// A workload's whole manifest.
    async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>>;

    async fn rebalancers(&self, namespace: &str) -> Result<Vec<Rebalancer>>;

    /// The Rebalancers that name this spread.
    fn rebalancers_of(&self, _spread: &Id) -> impl Future<Output = Result<Vec<Rebalancer>>> + Send {
        std::future::ready(Ok(Vec::new()))
    }

    /// Applies a merge patch to a Rebalancer's status.
    fn note_eviction(
        &self,
        _rebalancer: &Id,
        _patch: &Value,
    ) -> impl Future<Output = Result> + Send {
        std::future::ready(Err(Error::NotFound))
    }

    fn lease(&self, _: &Id) -> impl Future<Output = Result<Option<Value>>> + Send {
        std::future::ready(Ok(None))
    }

    /// Whether the cluster has any object of a resource.
    fn has_any(&self, _: &ApiResource) -> impl Future<Output = Result<bool>> + Send {
        std::future::ready(Ok(false))
    }

    /// The versions that a kind is served in, if that can be told.
    async fn versions(&self, kind: &Kind) -> Result<Option<Vec<String>>>;

    /// The nodes, if they can be told.
    async fn nodes(&self) -> Result<Option<Vec<Node>>>;

    fn watch_nodes(&self) -> BoxStream<'static, Event<Node>>;

    fn watch_runtime_classes(&self) -> BoxStream<'static, Event<RuntimeClass>>;

    async fn limit_ranges(&self, namespace: &str) -> Result<Vec<Value>>;

    /// A target's pods with their nodes, and perhaps others of the namespace.
    async fn bound_pods(&self, namespace: &str, target: &Target) -> Result<Vec<Pod>>;
}

impl Directory for Client {
    async fn spreads_for(&self, target: &Id) -> Result<Vec<Spread>> {
        Client::spreads_for(self, target).await
    }
}

impl Source for Client {
    async fn pod(&self, id: &Id) -> Result<Option<Pod>> {
        self.get(&Client::pod_resource(), id).await
    }

    async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>> {
        self.target(namespace, target).await
    }

    async fn rebalancers(&self, namespace: &str) -> Result<Vec<Rebalancer>> {
        self.list(&ApiResource::erase::<Rebalancer>(&()), namespace, "").await
    }

    async fn rebalancers_of(&self, spread: &Id) -> Result<Vec<Rebalancer>> {
        let all = Query::all::<Rebalancer>(&spread.namespace);
        self.select(&all.with_fields(format!("spec.workloadSpread={}", spread.name))).await
    }

    async fn note_eviction(&self, rebalancer: &Id, patch: &Value) -> Result {
        let rebalancers = Query::all::<Rebalancer>(&rebalancer.namespace).request();
        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        let request = rebalancers.patch_subresource("status", &rebalancer.name, &params, &patch);
        self.send::<IgnoredAny>(request).await.map(drop)
    }

    async fn lease(&self, id: &Id) -> Result<Option<Value>> {
        self.get(&ApiResource::erase::<Lease>(&()), id).await
    }

    async fn has_any(&self, resource: &ApiResource) -> Result<bool> {
        let first = request(resource, "").list_metadata(&ListParams::default().limit(1));
        Ok(self.send::<Value>(first).await?["items"].get(0).is_some())
    }

    async fn versions(&self, kind: &Kind) -> Result<Option<Vec<String>>> {
        Ok(self.served(kind).await?.map(|served| served.versions))
    }

    async fn nodes(&self) -> Result<Option<Vec<Node>>> {
        self.list(&Client::node_resource(), "", "").await.map(Some)
    }

    fn watch_nodes(&self) -> BoxStream<'static, Event<Node>> {
        self.watch(&Client::node_resource()).boxed()
    }

    fn watch_runtime_classes(&self) -> BoxStream<'static, Event<RuntimeClass>> {
        self.watch(&Client::runtime_class_resource()).boxed()
    }

    async fn limit_ranges(&self, namespace: &str) -> Result<Vec<Value>> {
        self.list(&ApiResource::erase::<LimitRange>(&()), namespace, "").await
    }

    async fn bound_pods(&self, namespace: &str, target: &Target) -> Result<Vec<Pod>> {
        match self.workload(namespace, target).await? {
            Some(target) => {
                self.list(&Client::pod_resource(), namespace, &target.selector.to_string()).await
            }
            None => Ok(Vec::new()),
        }
    }
}
