use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use k8s_openapi::api::{core::v1 as core, node::v1 as node};
use kube::{
    Resource,
    api::{
        DeleteParams, DynamicObject, GetParams, ListParams, Patch, PatchParams, PostParams,
        Preconditions,
    },
    core::{ApiResource, Request},
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};
use spread_core::{
    api::{WorkloadSpread, WorkloadSpreadStatus, marks::is_domain},
    fleet::{Fleet, Prerequisite},
    objects::{AllowList, Claim, Id, Node, Pod, RuntimeClass, Target, Workload},
    spread::Spread,
    timers::REQUEST_TIMEOUT,
    validation::template_of,
};

use super::{
    Cluster, Query,
    connection::{Connections, causes},
    kinds::Catalog,
    page::{self, PAGE, Page},
};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the object was changed meanwhile")]
    Conflict,
    #[error("the object does not exist")]
    NotFound,
    /// The request had no effect, and would have none if it were repeated.
    #[error("the API server refused: {0}")]
    Refused(String),
    /// A write may or may not have happened.
    #[error("the API server did not answer: {0}")]
    Unavailable(String),
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    /// Takes an object that does not exist for an answer.
    pub fn optional<T>(result: Result<T, Self>) -> Result<Option<T>, Self> {
        match result {
            Err(Self::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn unreadable(error: serde_json::Error) -> Self {
        Self::Unavailable(format!("unreadable answer: {error}"))
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => match status.code {
                404 => Self::NotFound,
                409 => Self::Conflict,
                400 | 403 | 413 | 422 => Self::Refused(status.message),
                code => Self::Unavailable(format!("{code} {}", status.message)),
            },
            other => Self::Unavailable(causes(&other)),
        }
    }
}

/// The API server, read into our own small types.
#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    /// `None` if the caller made the connection.
    connections: Option<Arc<Connections>>,
    pub(super) catalog: Arc<Catalog>,
    /// How often a watch has found that the cluster went back in time.
    pub(super) rewinds: Arc<AtomicU64>,
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

impl From<kube::Client> for Client {
    fn from(kube: kube::Client) -> Self {
        Self { kube, connections: None, catalog: Arc::default(), rewinds: Arc::default() }
    }
}

impl Client {
    /// Connects with `KUBECONFIG`, or else with the pod's service account.
    pub async fn connect() -> Result<Self, kube::Error> {
        Self::connect_with_patience(REQUEST_TIMEOUT).await
    }

    /// The same, giving up on an answer that has not begun within `patience`.
    pub async fn connect_with_patience(patience: Duration) -> Result<Self, kube::Error> {
        let mut config = kube::Config::infer().await.map_err(kube::Error::InferConfig)?;
        // Callers retry, within their own deadlines.
        config.default_retry = false;
        let connections = Connections::new(config, patience)?;
        Ok(Self { connections: Some(connections.clone()), ..connections.client().into() })
    }

    /// Makes new connections from now on.
    pub(super) fn reconnect(&self) {
        self.connections.iter().for_each(|connections| connections.renew());
    }

    pub fn kube(&self) -> &kube::Client {
        &self.kube
    }

    /// Our own namespace: `POD_NAMESPACE`, or else that of the kubeconfig or service account.
    pub fn namespace(&self) -> String {
        std::env::var("POD_NAMESPACE").unwrap_or_else(|_| self.kube.default_namespace().into())
    }

    pub fn spread_resource() -> ApiResource {
        ApiResource::erase::<WorkloadSpread>(&())
    }

    pub fn pod_resource() -> ApiResource {
        ApiResource::erase::<core::Pod>(&())
    }

    pub fn node_resource() -> ApiResource {
        ApiResource::erase::<core::Node>(&())
    }

    pub fn runtime_class_resource() -> ApiResource {
        ApiResource::erase::<node::RuntimeClass>(&())
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        resource: &ApiResource,
        id: &Id,
    ) -> Result<Option<T>> {
        let request = request(resource, &id.namespace).get(&id.name, &GetParams::default());
        Error::optional(self.send(request).await)
    }

    /// Those of a fleet's prerequisites that the pods of a namespace lack.
    pub async fn missing(&self, fleet: &Fleet, namespace: &str) -> Result<Vec<Prerequisite>> {
        let mut missing = Vec::new();
        for one in fleet.prerequisites() {
            let (resource, id) = one.address(namespace);
            missing.extend(self.get::<IgnoredAny>(&resource, &id).await?.is_none().then_some(one));
        }
        Ok(missing)
    }

    /// The objects with these labels, in one namespace or, if it is empty, in all.
    pub async fn list<T: DeserializeOwned>(
        &self,
        resource: &ApiResource,
        namespace: &str,
        labels: &str,
    ) -> Result<Vec<T>> {
        self.select(&Query::new(resource.clone(), namespace).labelled(labels)).await
    }

    pub async fn select<T: DeserializeOwned>(&self, query: &Query) -> Result<Vec<T>> {
        Ok(self.whole_list(query).await?.items)
    }

    /// The same, with the version that it is as of.
    pub async fn whole_list<T: DeserializeOwned>(&self, query: &Query) -> Result<Page<T>> {
        let mut all = self.page(query, PAGE, None).await?;
        while let Some(token) = all.next.take() {
            let page = self.page(query, PAGE, Some(token)).await?;
            all.items.extend(page.items);
            all.next = page.next;
        }
        Ok(all)
    }

    /// Objects with only their metadata filled in.
    pub async fn list_metadata<T: DeserializeOwned>(
        &self,
        resource: &ApiResource,
        namespace: &str,
    ) -> Result<Vec<T>> {
        self.select(&Query::new(resource.clone(), namespace).metadata()).await
    }

    /// Every node, with only its name and labels filled in.
    pub async fn node_labels(&self) -> Result<Vec<Node>> {
        self.list_metadata(&Self::node_resource(), "").await
    }

    /// The spreads whose target has this name, and perhaps others of the namespace.
    pub async fn spreads_for(&self, target: &Id) -> Result<Vec<Spread>> {
        let all = Query::all::<WorkloadSpread>(&target.namespace);
        let named = all.clone().with_fields(format!("spec.targetRef.name={}", target.name));
        match self.select(&named).await {
            // Kruise's CRD does not offer that selector.
            Err(Error::Refused(_)) => self.select(&all).await,
            listed => listed,
        }
    }

    /// Applies a patch, which can carry a `uid` or `resourceVersion` precondition. It is a
    /// strategic merge patch, or a JSON merge patch for a custom resource, which takes no other.
    pub async fn patch<T: DeserializeOwned>(
        &self,
        resource: &ApiResource,
        id: &Id,
        patch: &Value,
    ) -> Result<T> {
        let request = request(resource, &id.namespace);
        let is_custom = resource.group.contains('.') && !resource.group.ends_with(".k8s.io");
        let patch = if is_custom { Patch::Merge(patch) } else { Patch::Strategic(patch) };
        self.send(request.patch(&id.name, &PatchParams::default(), &patch)).await
    }

    /// Replaces an object as of its `resourceVersion`, or creates it if it has none.
    pub async fn store<T: DeserializeOwned>(
        &self,
        resource: &ApiResource,
        id: &Id,
        object: &Value,
    ) -> Result<T> {
        let (request, params) = (request(resource, &id.namespace), PostParams::default());
        let request = match object["metadata"]["resourceVersion"] {
            Value::String(_) => request.replace(&id.name, &params, object.to_string().into()),
            _ => request.create(&params, object.to_string().into()),
        };
        self.send(request).await
    }

    pub async fn delete(
        &self,
        resource: &ApiResource,
        id: &Id,
        preconditions: Preconditions,
    ) -> Result {
        let params = DeleteParams::default().preconditions(preconditions);
        let request = request(resource, &id.namespace).delete(&id.name, &params);
        self.send::<serde::de::IgnoredAny>(request).await.map(drop)
    }

    pub async fn put_status(
        &self,
        base: &Spread,
        status: &WorkloadSpreadStatus,
        params: &PostParams,
    ) -> Result<Spread> {
        let resource = Self::spread_resource();
        // The status subresource ignores the rest of the object, so it need not be sent.
        let body = json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"name": base.id.name, "uid": base.uid, "resourceVersion": base.version.to_string()},
            "status": status,
        });
        let request = request(&resource, &base.id.namespace);
        let body = body.to_string().into();
        self.send(request.replace_subresource("status", &base.id.name, params, body)).await
    }

    async fn claim(&self, namespace: &str, name: &str) -> Result<Claim> {
        // A pod is validated only after admission, and the name goes into a path.
        if !is_domain(name) {
            return Ok(Claim::new(name, &Value::Null, &Value::Null));
        }
        let claims = ApiResource::erase::<core::PersistentVolumeClaim>(&());
        let claim: Value = self.get(&claims, &Id::new(namespace, name)).await?.unwrap_or_default();
        let volumes = ApiResource::erase::<core::PersistentVolume>(&());
        let volume = match Claim::volume_name(&claim).filter(|volume| is_domain(volume)) {
            Some(volume) => self.get(&volumes, &Id::new("", volume)).await?,
            None => None,
        };
        Ok(Claim::new(name, &claim, &volume.unwrap_or_default()))
    }

    pub(super) async fn page<T: DeserializeOwned>(
        &self,
        query: &Query,
        limit: u32,
        continue_token: Option<String>,
    ) -> Result<Page<T>> {
        let params = ListParams { continue_token, ..query.params().limit(limit) };
        let list = if query.is_metadata { Request::list_metadata } else { Request::list };
        Page::parse(&self.text(list(&query.request(), &params)).await?)
    }

    pub async fn send<T: DeserializeOwned>(&self, request: Built) -> Result<T> {
        page::object(&self.text(request).await?).map_err(Error::unreadable)
    }

    async fn text(&self, request: Built) -> Result<String> {
        let request = request.map_err(|error| Error::Refused(error.to_string()))?;
        // An answer can also stall half way. One that never begins is the connections' to report.
        let whole = REQUEST_TIMEOUT + Duration::from_millis(100);
        let text = tokio::time::timeout(whole, self.kube.request_text(request)).await;
        Ok(text.map_err(|_| Error::Unavailable("timed out".into()))??)
    }
}

/// The start of a request, in one namespace or, if it is empty, in all.
pub fn request(resource: &ApiResource, namespace: &str) -> Request {
    let namespace = Some(namespace).filter(|namespace| !namespace.is_empty());
    Request::new(DynamicObject::url_path(resource, namespace))
}

impl Cluster for Client {
    fn allow_list(&self) -> Arc<AllowList> {
        self.catalog.allow_list.read().clone()
    }

    async fn spread(&self, id: &Id) -> Result<Option<Spread>> {
        self.get(&Self::spread_resource(), id).await
    }

    async fn write_status(&self, base: &Spread, status: &WorkloadSpreadStatus) -> Result<Spread> {
        self.put_status(base, status, &PostParams::default()).await
    }

    async fn workload(&self, namespace: &str, target: &Target) -> Result<Option<Workload>> {
        if target.kind.is_built_in() {
            return self.target(namespace, target).await;
        }
        match self.target(namespace, target).await? {
            Some(manifest) => self.interpret(&target.kind, &manifest).await.map(Some),
            None => Ok(None),
        }
    }

    async fn workload_with_template(
        &self,
        namespace: &str,
        target: &Target,
    ) -> Result<Option<(Workload, Option<Value>)>> {
        let Some(manifest) = self.target::<Value>(namespace, target).await? else {
            return Ok(None);
        };
        let workload = if target.kind.is_built_in() {
            Workload::deserialize(&manifest).map_err(Error::unreadable)?
        } else {
            self.interpret(&target.kind, &manifest).await?
        };
        // An operator may put anything in its pods, beyond its template.
        let template = if target.kind.is_custom() { None } else { template_of(&manifest) };
        Ok(Some((workload, template.cloned())))
    }

    async fn claims(&self, namespace: &str, names: &BTreeSet<String>) -> Result<Vec<Claim>> {
        let mut claims = Vec::new();
        for name in names {
            claims.push(self.claim(namespace, name).await?);
        }
        Ok(claims)
    }

    async fn runtime_classes(&self, names: &BTreeSet<String>) -> Result<Vec<RuntimeClass>> {
        let mut classes = Vec::new();
        for name in names.iter().filter(|name| is_domain(name)) {
            classes.extend(self.get(&Self::runtime_class_resource(), &Id::new("", name)).await?);
        }
        Ok(classes)
    }

    async fn whole_pods(&self, of: &Workload) -> Result<Vec<Pod>> {
        self.list(&Self::pod_resource(), &of.id.namespace, &of.selector.to_string()).await
    }

    async fn pods(&self, of: &Workload) -> Result<Vec<Pod>> {
        let pods =
            Query::all::<core::Pod>(&of.id.namespace).labelled(of.selector.to_string()).metadata();
        self.select(&pods.with_fields("status.phase!=Succeeded,status.phase!=Failed")).await
    }
}
