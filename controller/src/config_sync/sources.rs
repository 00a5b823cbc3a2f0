//! A ConfigSync's ConfigMaps and pods, from the watches that all ConfigSyncs share.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::core::{PartialObjectMeta, Selector};
use spread_core::{
    config_sync::{ConfigSyncSpec, StoredConfigMap, proven_name},
    objects::{Endpoint, Object, Version},
};
use spread_shared::{
    cache::Stored,
    cluster::{Query, Result},
};

use super::shared_watch::{SharedWatches, View};
use crate::extension::Scope;

type Header = Stored<PartialObjectMeta<ConfigMap>>;

pub struct Sources {
    config_map: String,
    selector: LabelSelector,
    pub pods: Arc<View<Endpoint>>,
    /// The metadata of the spec's ConfigMap and of the proven copy.
    headers: Arc<View<Header>>,
    /// The ConfigMaps that have been read whole, by name.
    read: HashMap<String, Read>,
}

struct Read {
    /// The version that the ConfigMap's header had when the ConfigMap was read.
    as_of: Version,
    found: Option<Arc<StoredConfigMap>>,
}

impl Sources {
    pub async fn start(
        scope: &Scope<'_>,
        watches: &SharedWatches,
        spec: &ConfigSyncSpec,
    ) -> Result<Self> {
        let (cluster, namespace) = (scope.cluster(), &*scope.id.namespace);
        let labels = Selector::try_from(spec.selector.clone()).unwrap_or_default();
        let selected = Query::pods(namespace).labelled(labels.to_string());
        let view = View::new(move |pod: &Endpoint| pod.labels.satisfy(&labels), scope.waker());
        let watch = cluster.watch(&Query::pods(""));
        let pods = watches.pods.follow(namespace, view, watch, cluster.list(&selected)).await?;

        let names = [spec.config_map.clone(), proven_name(&scope.id.name)];
        let [source, copy] =
            names.each_ref().map(|name| Query::one::<ConfigMap>(&scope.sibling(name)).metadata());
        let view = View::new(move |header: &Header| names.contains(&header.id.name), scope.waker());
        let watch = cluster.watch(&Query::all::<ConfigMap>("").metadata());
        let list = async {
            let (source, copy) = tokio::try_join!(cluster.get(&source), cluster.get(&copy))?;
            Ok(source.into_iter().chain(copy).collect())
        };
        let headers = watches.config_maps.follow(namespace, view, watch, list).await?;
        let (config_map, selector) = (spec.config_map.clone(), spec.selector.clone());
        Ok(Self { config_map, selector, pods, headers, read: HashMap::new() })
    }

    pub fn are_for(&self, spec: &ConfigSyncSpec) -> bool {
        self.config_map == spec.config_map && self.selector == spec.selector
    }

    pub fn active_pods(&self) -> Vec<Arc<Endpoint>> {
        self.pods.cache.read().all().filter(|pod| pod.is_active()).cloned().collect()
    }

    /// Reads the spec's ConfigMap or the proven copy. It asks the API server only if the watch has
    /// reported a change since the last read.
    pub async fn config_map(
        &mut self,
        scope: &Scope<'_>,
        name: &str,
    ) -> Result<Option<Arc<StoredConfigMap>>> {
        let id = scope.sibling(name);
        let Some(seen) = self.headers.cache.read().get(&id).map(|header| header.version()) else {
            return Ok(None);
        };
        if self.read.get(name).is_none_or(|read| read.as_of != seen) {
            let found = scope.cluster().get(&Query::one::<ConfigMap>(&id)).await?;
            self.read.insert(name.into(), Read { as_of: seen, found: found.map(Arc::new) });
        }
        Ok(self.read.get(name).and_then(|read| read.found.clone()))
    }
}
