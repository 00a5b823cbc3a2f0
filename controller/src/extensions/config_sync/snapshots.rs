//! The versions that pods still refer to, kept as ControllerRevisions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::{Resource, api::Preconditions, core::ApiResource};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use spread_core::{
    api::marks,
    config_sync::{Config, ConfigSync, Parameters},
    objects::{Endpoint, Id},
};
use spread_shared::cluster::{Client, Error};

use crate::extensions::turn::Turn;

#[derive(Default)]
pub struct Snapshots {
    /// By version. `None` until they are listed.
    known: Option<Arc<BTreeMap<String, Parameters>>>,
    /// The versions that no selected pod referred to, when we last looked at the other pods.
    examined: BTreeSet<String>,
}

impl Snapshots {
    /// Stores the present version, removes those that no pod refers to, and returns what is kept.
    pub async fn keep(
        &mut self,
        turn: &Turn,
        sync: &ConfigSync,
        config: &Config,
        pods: &[Arc<Endpoint>],
    ) -> Result<Arc<BTreeMap<String, Parameters>>, Error> {
        let (client, resource, Id { namespace, name }) =
            (turn.client()?, ApiResource::erase::<ControllerRevision>(&()), turn.id());
        // With the UID, since those of an earlier ConfigSync of this name may be on their way out.
        let uid = sync.metadata.uid.as_deref().unwrap_or_default();
        let id = |version: &str| {
            turn.sibling(&format!("{name}-{}-{version}", uid.split('-').next().unwrap_or_default()))
        };
        if self.known.is_none() {
            let stored: Vec<Value> = client
                .list(&resource, namespace, &format!("{}={name}", marks::CONFIG_SYNC))
                .await?;
            let ours = stored
                .iter()
                .filter(|revision| revision["metadata"]["ownerReferences"][0]["uid"] == uid)
                .map(|revision| &revision["data"]);
            let read = |data: &Value| {
                Some((
                    data["version"].as_str()?.to_owned(),
                    Parameters::deserialize(&data["parameters"]).ok()?,
                ))
            };
            self.known = Some(Arc::new(ours.filter_map(read).collect()));
        }
        let known = self.known.get_or_insert_default();
        if !known.contains_key(&config.version) {
            let id = id(&config.version);
            let metadata = json!({"name": id.name, "labels": {marks::CONFIG_SYNC: name}, "ownerReferences": sync.controller_owner_ref(&()).as_slice()});
            let revision = json!({"metadata": metadata, "revision": 1, "data": {"version": config.version, "parameters": config.parameters}});
            let stored = client.store::<IgnoredAny>(&resource, &id, &revision).await;
            turn.env.core.metrics.wrote("snapshot", &stored);
            if !matches!(stored, Err(Error::Conflict)) {
                stored?;
            }
            Arc::make_mut(known).insert(config.version.clone(), config.parameters.clone());
        }

        let mut unused: BTreeSet<_> =
            known.keys().filter(|version| **version != config.version).cloned().collect();
        for version in pods.iter().flat_map(|pod| config.referred_to(pod)) {
            unused.remove(&version);
        }
        if !unused.is_subset(&self.examined) {
            // A pod that is not selected now, such as a former primary, may be again.
            let all: Vec<Endpoint> =
                client.list_metadata(&Client::pod_resource(), namespace).await?;
            let referred: BTreeSet<_> = all
                .iter()
                .filter(|pod| !pod.terminating)
                .flat_map(|pod| config.referred_to(pod))
                .collect();
            for version in unused.difference(&referred) {
                let deleted =
                    client.delete(&resource, &id(version), Preconditions::default()).await;
                turn.env.core.metrics.wrote("snapshot", &deleted);
                Error::optional(deleted)?;
                Arc::make_mut(known).remove(version);
            }
            unused.retain(|version| referred.contains(version));
        }
        self.examined = unused;
        Ok(known.clone())
    }
}
