//! A ConfigSync's ConfigMap and pods, from the watches that all of them share.

use std::sync::Arc;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::core::{ApiResource, Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    config_sync::{ConfigSyncSpec, Parameters},
    objects::{Endpoint, Id, Object, Version},
};
use spread_shared::cluster::{Client, Error};

use crate::{
    extensions::{
        hub::{Hub, View},
        turn::Turn,
    },
    store::Row,
};

#[derive(Default)]
pub struct Hubs {
    config_maps: Hub<Header>,
    pods: Hub<Endpoint>,
}

/// All that is watched of a ConfigMap. Only those that a ConfigSync names are ever read.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
struct Header {
    id: Id,
    version: Version,
}

pub struct Sources {
    of: (Id, LabelSelector),
    pub pods: Arc<View<Endpoint>>,
    header: Arc<View<Header>>,
    /// As of the header's version.
    read: Option<(Version, Option<(Parameters, Version)>)>,
}

impl Sources {
    pub async fn follow(turn: &Turn, spec: &ConfigSyncSpec) -> Result<Self, Error> {
        let (client, hubs, namespace) = (turn.client()?, &turn.env.hubs, &*turn.id().namespace);
        let (id, selector) = (turn.sibling(&spec.config_map), spec.selector.clone());
        let (name, labels) =
            (id.name.clone(), Selector::try_from(selector.clone()).unwrap_or_default());
        let (query, pods) = (labels.to_string(), Client::pod_resource());
        let pods = hubs.pods.view(
            client.watch(&pods),
            (namespace, move |pod: &Endpoint| labels.matches(&pod.labels)),
            client.list(&pods, namespace, &query),
            turn.wake.clone(),
        );
        let pods = pods.await?;
        let header = hubs.config_maps.view(
            client.watch_metadata(&config_maps()),
            (namespace, move |header: &Header| header.id.name == name),
            async { Ok(client.get(&config_maps(), &id).await?.into_iter().collect()) },
            turn.wake.clone(),
        );
        let header = header.await?;
        Ok(Self { of: (id, selector), pods, header, read: None })
    }

    pub fn are_for(&self, spec: &ConfigSyncSpec) -> bool {
        self.of.0.name == spec.config_map && self.of.1 == spec.selector
    }

    /// Its parameters and its version, if it exists.
    pub async fn config_map(
        &mut self,
        turn: &Turn,
    ) -> Result<Option<(Parameters, Version)>, Error> {
        let Some(seen) = self.header.table.read().get(&self.of.0).map(|header| header.version)
        else {
            return Ok(None);
        };
        if self.read.as_ref().is_none_or(|(as_of, _)| *as_of != seen) {
            let found: Option<Value> = turn.client()?.get(&config_maps(), &self.of.0).await?;
            let read = |found: Value| {
                (Parameters::deserialize(&found["data"]).unwrap_or_default(), found.version())
            };
            self.read = Some((seen, found.map(read)));
        }
        Ok(self.read.as_ref().and_then(|(_, found)| found.clone()))
    }
}

fn config_maps() -> ApiResource {
    ApiResource::erase::<ConfigMap>(&())
}

impl From<Value> for Header {
    fn from(manifest: Value) -> Self {
        let text = |field: &str| manifest["metadata"][field].as_str().unwrap_or_default();
        Self { id: Id::new(text("namespace"), text("name")), version: manifest.version() }
    }
}

impl Object for Header {
    fn version(&self) -> Version {
        self.version
    }
}

impl Row for Header {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        self.version == other.version
    }
}
