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
use spread_shared::cluster::{Query, Result};

use crate::{
    cluster::{self, Resources},
    extension::Scope,
    store::{Stored, shared_watch::View},
};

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
    pub async fn follow(scope: &Scope<'_, impl Resources>, spec: &ConfigSyncSpec) -> Result<Self> {
        let (cluster, watches, namespace) =
            (scope.cluster(), &scope.context.watches, &*scope.id.namespace);
        let (id, selector) = (scope.sibling(&spec.config_map), spec.selector.clone());
        let labels = Selector::try_from(selector.clone()).unwrap_or_default();
        let selected = cluster::pods(namespace).labelled(labels.to_string());
        let selects = move |pod: &Endpoint| labels.matches(&pod.labels);
        let all = cluster.follow(&cluster::pods(""));
        let pods =
            watches.pods.view(all, (namespace, selects), cluster.list(&selected), scope.waker());
        let pods = pods.await?;
        let names = [id.name.clone(), proven_name(&scope.id.name)];
        let [source, copy] =
            names.each_ref().map(|name| Query::one::<ConfigMap>(&scope.sibling(name)).metadata());
        let headers = watches.config_maps.view(
            cluster.follow(&Query::all::<ConfigMap>("").metadata()),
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
        scope: &Scope<'_, impl Resources>,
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
