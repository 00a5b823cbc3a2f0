//! Naming the objects that a request is about.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Resource,
    api::{DynamicObject, ListParams},
    core::{ApiResource, Request},
};
use spread_core::{api::WorkloadSpread, objects::Id};

/// Some objects of one resource. An empty namespace, name or selector leaves none out.
#[derive(Clone, Debug)]
pub struct Query {
    pub resource: ApiResource,
    pub id: Id,
    pub labels: String,
    pub fields: String,
    /// Whether only their metadata is filled in.
    pub is_metadata: bool,
}

impl Query {
    pub fn new(resource: ApiResource, namespace: &str) -> Self {
        let (labels, fields) = Default::default();
        Self { resource, id: Id::new(namespace, ""), labels, fields, is_metadata: false }
    }

    pub fn all<K: Resource<DynamicType = ()>>(namespace: &str) -> Self {
        Self::new(ApiResource::erase::<K>(&()), namespace)
    }

    pub fn one<K: Resource<DynamicType = ()>>(id: &Id) -> Self {
        Self::all::<K>(&id.namespace).named(&id.name)
    }

    /// One object of a resource that has no type here.
    pub fn at(resource: ApiResource, id: &Id) -> Self {
        Self::new(resource, &id.namespace).named(&id.name)
    }

    pub fn spreads(namespace: &str) -> Self {
        Self::all::<WorkloadSpread>(namespace)
    }

    pub fn pods(namespace: &str) -> Self {
        Self::all::<Pod>(namespace)
    }

    pub fn pod(id: &Id) -> Self {
        Self::one::<Pod>(id)
    }

    pub fn nodes() -> Self {
        Self::all::<Node>("")
    }

    pub fn named(mut self, name: &str) -> Self {
        self.id.name = name.into();
        self
    }

    pub fn labelled(self, labels: impl Into<String>) -> Self {
        Self { labels: labels.into(), ..self }
    }

    pub fn with_fields(self, fields: impl Into<String>) -> Self {
        Self { fields: fields.into(), ..self }
    }

    pub fn metadata(self) -> Self {
        Self { is_metadata: true, ..self }
    }

    pub(super) fn request(&self) -> Request {
        let namespace = Some(&*self.id.namespace).filter(|namespace| !namespace.is_empty());
        Request::new(DynamicObject::url_path(&self.resource, namespace))
    }

    pub(super) fn params(&self) -> ListParams {
        let label_selector = (!self.labels.is_empty()).then(|| self.labels.clone());
        let mut fields = Vec::from_iter((!self.fields.is_empty()).then(|| self.fields.clone()));
        if !self.id.name.is_empty() {
            fields.push(format!("metadata.name={}", self.id.name));
        }
        let field_selector = (!fields.is_empty()).then(|| fields.join(","));
        ListParams { label_selector, field_selector, ..ListParams::default() }
    }
}
