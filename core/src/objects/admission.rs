//! The objects that say whose pods the API server sends to the webhook.

use jiff::Timestamp;
use k8s_openapi::{
    api::admissionregistration::v1::{MatchCondition, WebhookClientConfig},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use serde::Deserialize;

use super::{Id, Labels, Object, Version, meta::Metadata};
use crate::scope::{self, Scope};

/// How the names of the chart's entries in its MutatingWebhookConfiguration end.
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
    /// The namespaces whose new pods it sends to us. `None` if it is another's.
    pub namespaces: Option<LabelSelector>,
    /// The field in which its entry for pods differs from that for the probe, if any does.
    pub mismatch: Option<String>,
    /// What the webhook has narrowed those to.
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
        let mismatch = entry(PODS).zip(entry(PROBE)).and_then(|(pods, probe)| {
            let (pods, probe) = (&pods.client_config, &probe.client_config);
            let service = |config: &WebhookClientConfig| {
                config.service.clone().map(|one| (one.namespace, one.name, one.port))
            };
            let host = |config: &WebhookClientConfig| {
                config.url.as_ref().and_then(|url| url.split('/').nth(2)).map(String::from)
            };
            let differing = [
                ("caBundle", pods.ca_bundle != probe.ca_bundle),
                ("service", service(pods) != service(probe)),
                ("url", host(pods) != host(probe)),
            ];
            differing.into_iter().find_map(|(field, differs)| differs.then(|| field.into()))
        });
        let mut conditions =
            entry(PODS).into_iter().flat_map(|pods| &pods.match_conditions).flatten();
        let narrowing = conditions.find(|condition| condition.name == scope::CONDITION);
        Self {
            scope: narrowing.and_then(|condition| Scope::parse(&condition.expression)),
            id: metadata.id(),
            version: metadata.resource_version,
            namespaces: entry(PODS).map(|pods| pods.namespace_selector.clone().unwrap_or_default()),
            mismatch,
        }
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
