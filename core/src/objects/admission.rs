//! The objects that say whose pods the API server sends to the webhook.

use jiff::Timestamp;
use k8s_openapi::{
    api::admissionregistration::v1::{MatchCondition, WebhookClientConfig},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use serde::Deserialize;

use super::{Id, Labels, Object, Version, meta::Metadata};
use crate::scope::{self, Scope};

/// How the names of the chart's entries in its MutatingWebhookConfiguration end. With a supplied CA,
/// the chart of version 0.1.0 puts a prefix before them.
const PODS: &str = scope::CREATE_ENTRY;
const PROBE: &str = "probe.workloadspread.io";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Wire")]
pub struct Namespace {
    pub id: Id,
    pub version: Version,
    pub labels: Labels,
    pub terminating: bool,
    pub created: Timestamp,
}

/// A MutatingWebhookConfiguration.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Wire")]
pub struct Registration {
    pub id: Id,
    pub version: Version,
    /// The namespaces whose new pods it sends to our webhook. `None` if it is another product's.
    pub namespaces: Option<LabelSelector>,
    /// The field in which the entry for pods differs from the entry for the probe, if one does. A
    /// probe that succeeds then proves nothing about pods.
    pub mismatch: Option<String>,
    /// The namespaces to which the webhook has narrowed the entry for pods.
    pub scope: Option<Scope>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Metadata,
    webhooks: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    namespace_selector: Option<LabelSelector>,
    match_conditions: Option<Vec<MatchCondition>>,
    client_config: WebhookClientConfig,
}

impl From<Wire> for Namespace {
    fn from(Wire { metadata, .. }: Wire) -> Self {
        let (id, version) = (metadata.id(), metadata.resource_version);
        let terminating = metadata.deletion_timestamp.is_some();
        let created = metadata.creation_timestamp.unwrap_or_default();
        Self { id, version, labels: metadata.labels.unwrap_or_default(), terminating, created }
    }
}

impl From<Wire> for Registration {
    fn from(Wire { metadata, webhooks }: Wire) -> Self {
        let entry = |name| webhooks.iter().flatten().find(|entry| entry.name.ends_with(name));
        let (pods, probe) = (entry(PODS), entry(PROBE));
        let mismatch = pods.zip(probe).and_then(|(pods, probe)| pods.differing_field(probe));
        Self {
            id: metadata.id(),
            version: metadata.resource_version,
            namespaces: pods.map(|pods| pods.namespace_selector.clone().unwrap_or_default()),
            mismatch: mismatch.map(String::from),
            scope: pods.and_then(Entry::scope),
        }
    }
}

impl Entry {
    /// The first field by which the API server would reach or trust the two entries differently.
    /// Their paths differ by design.
    fn differing_field(&self, other: &Self) -> Option<&'static str> {
        let (one, other) = (&self.client_config, &other.client_config);
        let service = |config: &WebhookClientConfig| {
            config.service.clone().map(|service| (service.namespace, service.name, service.port))
        };
        let host = |config: &WebhookClientConfig| {
            config.url.as_ref().and_then(|url| url.split('/').nth(2)).map(String::from)
        };
        if one.ca_bundle != other.ca_bundle {
            Some("caBundle")
        } else if service(one) != service(other) {
            Some("service")
        } else if host(one) != host(other) {
            Some("url")
        } else {
            None
        }
    }

    fn scope(&self) -> Option<Scope> {
        let mut conditions = self.match_conditions.iter().flatten();
        Scope::parse(&conditions.find(|condition| condition.name == scope::CONDITION)?.expression)
    }
}

impl Object for Namespace {
    fn version(&self) -> Version {
        self.version
    }
}

impl Object for Registration {
    fn version(&self) -> Version {
        self.version
    }
}
