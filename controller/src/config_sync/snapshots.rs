//! The versions that pods still refer to, kept as ControllerRevisions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::{api::apps::v1::ControllerRevision, apimachinery::pkg::runtime::RawExtension};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;
use spread_core::{
    api::marks,
    clock::Clock,
    config_sync::{Config, ConfigSync, Parameters},
    objects::{Endpoint, Id},
};
use spread_shared::cluster::{Error, Query, Result, Write};

use crate::extension::Scope;

#[derive(Default)]
pub struct Snapshots {
    /// The parameters of each stored version. `None` until the ControllerRevisions have been
    /// listed.
    known: Option<Arc<BTreeMap<String, Parameters>>>,
    /// The versions that only unselected pods referred to when we last listed the whole namespace.
    /// They cause no further list.
    examined: BTreeSet<String>,
}

/// A ControllerRevision's data.
#[derive(Deserialize, Serialize)]
struct Snapshot {
    version: String,
    parameters: Parameters,
}

impl Snapshots {
    /// Stores the present version, removes those that no pod refers to, and returns what is kept.
    pub async fn keep(
        &mut self,
        scope: &Scope<'_>,
        sync: &ConfigSync,
        config: &Config,
        pods: &[Arc<Endpoint>],
    ) -> Result<Arc<BTreeMap<String, Parameters>>> {
        let Id { namespace, name } = &scope.id;
        // The names have part of the UID, because the ControllerRevisions of an earlier ConfigSync
        // of this name may still be on their way out.
        let uid = sync.metadata.uid.as_deref().unwrap_or_default();
        let prefix = format!("{name}-{}", uid.split('-').next().unwrap_or_default());
        let revisions = || Query::all::<ControllerRevision>(namespace);
        if self.known.is_none() {
            let labelled = revisions().labelled(format!("{}={name}", marks::CONFIG_SYNC));
            let stored: Vec<ControllerRevision> = scope.cluster().list(&labelled).await?;
            let ours = stored
                .into_iter()
                .filter(|one| one.owner_references().first().is_some_and(|owner| owner.uid == uid));
            let read = ours.filter_map(|one| Snapshot::deserialize(one.data?.0).ok());
            self.known = Some(Arc::new(read.map(|one| (one.version, one.parameters)).collect()));
        }
        let known = self.known.get_or_insert_default();
        if !known.contains_key(&config.version) {
            let metadata = ObjectMeta {
                name: Some(format!("{prefix}-{}", config.version)),
                labels: Some([(marks::CONFIG_SYNC.into(), name.clone())].into()),
                owner_references: sync.controller_owner_ref(&()).map(|owner| vec![owner]),
                ..ObjectMeta::default()
            };
            let data =
                Snapshot { version: config.version.clone(), parameters: config.parameters.clone() };
            let revision =
                ControllerRevision { metadata, revision: 1, data: Some(RawExtension(json!(data))) };
            let stored =
                scope.context.write("snapshot", &revisions(), Write::Create(json!(revision))).await;
            if !matches!(stored, Err(Error::Conflict)) {
                stored?;
            }
            Arc::make_mut(known).insert(config.version.clone(), config.parameters.clone());
        }

        // `status.removedKeys` is worked out from the earlier versions. So none of them is deleted
        // until the status has been written for the present version.
        if sync.status.as_ref().and_then(|status| status.version.as_ref()) != Some(&config.version)
        {
            scope.requeue_now();
            return Ok(known.clone());
        }
        let mut unused: BTreeSet<_> =
            known.keys().filter(|version| **version != config.version).cloned().collect();
        for version in pods.iter().flat_map(|pod| config.referred_to(pod)) {
            unused.remove(&version);
        }
        if !unused.is_subset(&self.examined) {
            // A pod that is not selected now, such as a former primary, may be selected again.
            let all: Vec<Endpoint> =
                scope.cluster().list(&Query::pods(namespace).metadata()).await?;
            let staying = all.iter().filter(|pod| !pod.terminating);
            let referred: BTreeSet<_> = staying.flat_map(|pod| config.referred_to(pod)).collect();
            for version in unused.difference(&referred) {
                let revision = revisions().named(&format!("{prefix}-{version}"));
                let deleted = scope.context.write("snapshot", &revision, Write::Delete(None)).await;
                Error::optional(deleted)?;
                Arc::make_mut(known).remove(version);
            }
            unused.retain(|version| referred.contains(version));
        }
        self.examined = unused;
        Ok(known.clone())
    }
}
