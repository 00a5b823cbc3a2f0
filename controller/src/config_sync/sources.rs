//! A ConfigSync's ConfigMap and pods, from the watches that all of them share.

use std::sync::Arc;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::core::{PartialObjectMeta, Selector, SelectorExt};
use spread_core::{
    config_sync::{ConfigSyncSpec, Parameters},
    objects::{Endpoint, Id, Object, Version},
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
    header: Arc<View<Header>>,
    /// As of the header's version.
    read: Option<(Version, Option<(Parameters, Version)>)>,
}

impl Sources {
    pub async fn follow(scope: &Scope<'_, impl Resources>, spec: &ConfigSyncSpec) -> Result<Self> {
        let (cluster, watches, namespace) =
            (scope.cluster(), &scope.context.watches, &*scope.id.namespace);
        let (id, selector) = (scope.sibling(&spec.config_map), spec.selector.clone());
        let (name, labels) =
            (id.name.clone(), Selector::try_from(selector.clone()).unwrap_or_default());
        let selected = cluster::pods(namespace).labelled(labels.to_string());
        let selects = move |pod: &Endpoint| labels.matches(&pod.labels);
        let all = cluster.follow(&cluster::pods(""));
        let pods =
            watches.pods.view(all, (namespace, selects), cluster.list(&selected), scope.waker());
        let pods = pods.await?;
        let named = Query::one::<ConfigMap>(&id).metadata();
        let header = watches.config_maps.view(
            cluster.follow(&Query::all::<ConfigMap>("").metadata()),
            (namespace, move |header: &Header| header.id.name == name),
            async { Ok(cluster.get(&named).await?.into_iter().collect()) },
            scope.waker(),
        );
        Ok(Self { of: (id, selector), pods, header: header.await?, read: None })
    }

    pub fn are_for(&self, spec: &ConfigSyncSpec) -> bool {
        self.of.0.name == spec.config_map && self.of.1 == spec.selector
    }

    /// Its parameters and its version, if it exists.
    pub async fn config_map(
        &mut self,
        scope: &Scope<'_, impl Resources>,
    ) -> Result<Option<(Parameters, Version)>> {
        let Some(seen) = self.header.table.read().get(&self.of.0).map(|header| header.version())
        else {
            return Ok(None);
        };
        if self.read.as_ref().is_none_or(|(as_of, _)| *as_of != seen) {
            let found = scope.cluster().get(&Query::one::<ConfigMap>(&self.of.0)).await?;
            let read = |found: Stored<ConfigMap>| {
                let version = found.version();
                (found.guard.0.ok().and_then(|found| found.data).unwrap_or_default(), version)
            };
            self.read = Some((seen, found.map(read)));
        }
        Ok(self.read.as_ref().and_then(|(_, found)| found.clone()))
    }
}
