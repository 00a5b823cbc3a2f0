//! A ConfigSync's ConfigMaps and pods, from the watches that all of them share.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::{
    api::core::v1::ConfigMap,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference},
};
use kube::core::{PartialObjectMeta, Selector, SelectorExt};
use serde::Deserialize;
use spread_core::{
    config_sync::{ConfigSyncSpec, Contents, proven_name},
    objects::{Endpoint, Id, Labels, Object, Version},
};
use spread_shared::{
    cache::Stored,
    cluster::{Query, Result},
};

use super::shared_watch::{SharedWatches, View};
use crate::extension::Scope;

type Header = Stored<PartialObjectMeta<ConfigMap>>;

pub struct Sources {
    of: (Id, LabelSelector),
    pub pods: Arc<View<Endpoint>>,
    headers: Arc<View<Header>>,
    /// By name, and as of the header's version.
    read: HashMap<String, (Version, Option<Arc<Found>>)>,
}

/// A ConfigMap.
#[derive(Deserialize)]
pub struct Found {
    pub metadata: Metadata,
    #[serde(flatten)]
    pub contents: Contents,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub uid: String,
    pub resource_version: Version,
    pub labels: Labels,
    pub owner_references: Vec<OwnerReference>,
}

impl Sources {
    pub async fn start(
        scope: &Scope<'_>,
        watches: &SharedWatches,
        spec: &ConfigSyncSpec,
    ) -> Result<Self> {
        let (cluster, namespace) = (scope.cluster(), &*scope.id.namespace);
        let (id, selector) = (scope.sibling(&spec.config_map), spec.selector.clone());
        let labels = Selector::try_from(selector.clone()).unwrap_or_default();
        let selected = Query::pods(namespace).labelled(labels.to_string());
        let selects = move |pod: &Endpoint| labels.matches(&pod.labels);
        let all = cluster.watch(&Query::pods(""));
        let pods =
            watches.pods.view(all, (namespace, selects), cluster.list(&selected), scope.waker());
        let pods = pods.await?;
        let names = [id.name.clone(), proven_name(&scope.id.name)];
        let [source, copy] =
            names.each_ref().map(|name| Query::one::<ConfigMap>(&scope.sibling(name)).metadata());
        let headers = watches.config_maps.view(
            cluster.watch(&Query::all::<ConfigMap>("").metadata()),
            (namespace, move |header: &Header| names.contains(&header.id.name)),
            async {
                let (source, copy) = tokio::try_join!(cluster.get(&source), cluster.get(&copy))?;
                Ok(source.into_iter().chain(copy).collect())
            },
            scope.waker(),
        );
        Ok(Self { of: (id, selector), pods, headers: headers.await?, read: HashMap::new() })
    }

    pub fn are_for(&self, spec: &ConfigSyncSpec) -> bool {
        self.of.0.name == spec.config_map && self.of.1 == spec.selector
    }

    /// The ConfigMap of this name, which is the spec's or its proven copy.
    pub async fn config_map(
        &mut self,
        scope: &Scope<'_>,
        name: &str,
    ) -> Result<Option<Arc<Found>>> {
        let id = scope.sibling(name);
        let Some(seen) = self.headers.table.read().get(&id).map(|header| header.version()) else {
            return Ok(None);
        };
        if self.read.get(name).is_none_or(|(as_of, _)| *as_of != seen) {
            let found = scope.cluster().get(&Query::one::<ConfigMap>(&id)).await?;
            self.read.insert(name.into(), (seen, found.map(Arc::new)));
        }
        Ok(self.read.get(name).and_then(|(_, found)| found.clone()))
    }
}
