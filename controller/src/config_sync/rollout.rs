//! `onRestartKeys: Rollout`: telling the owners of the pods that need a restart.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use serde_json::Value;
use spread_core::{
    clock::Steady,
    condition::Verdict,
    config_sync::{Config, Restart},
    event::Event,
    json::items,
    objects::Endpoint,
};
use spread_shared::cluster::{Query, Result};

use crate::{
    cluster::{self, Resources, Write},
    extension::Scope,
};

#[derive(Default)]
pub struct Rollouts {
    /// By the UID of each pod that needs a restart, why its owner will give it none.
    told: HashMap<String, Option<String>>,
    /// How many were left.
    progress: Steady<usize>,
}

impl Rollouts {
    /// Why the present configuration is not in effect yet, if any pod needs a restart.
    ///
    /// A restarted pod loads all of it, so no owner is told before what can be pushed `is_proven`.
    pub async fn advance(
        &mut self,
        scope: &Scope<'_, impl Resources>,
        config: &Config,
        (pods, is_proven): (&[Arc<Endpoint>], bool),
    ) -> Result<Option<Verdict>> {
        let stale: Vec<_> = pods.iter().filter(|pod| !config.stale_keys(pod).is_empty()).collect();
        let mut told = std::mem::take(&mut self.told);
        if stale.is_empty() || !is_proven {
            self.progress.reset();
            return Ok(None);
        }
        let (restart, mut alike) = (Restart::new(&scope.id.name), HashMap::new());
        for pod in &stale {
            let siblings =
                (pod.owner.as_ref().map_or(&pod.uid, |owner| &owner.uid), restart.of(pod));
            let obstacle = match told.remove(&pod.uid).or_else(|| alike.get(&siblings).cloned()) {
                Some(known) => known,
                None => tell(scope, &restart, pod, (config, pods)).await?,
            };
            alike.insert(siblings, obstacle.clone());
            self.told.insert(pod.uid.clone(), obstacle);
        }
        let mut obstacles =
            stale.iter().filter_map(|pod| Some((&pod.id.name, self.told.get(&pod.uid)?.as_ref()?)));
        let (left, patience) = (stale.len(), scope.context.node_wait.unsigned_abs());
        Ok(Some(if let Some((pod, why)) = obstacles.next() {
            Verdict::no("CannotRestart", format!("Pod {pod} needs a restart, and {why}; delete it"))
        } else if self.progress.has_lasted(left, patience, scope.request) {
            Verdict::no(
                "CannotRestart",
                format!(
                    "No pod was replaced for {patience:?}; see why their owner's rollout waits"
                ),
            )
        } else {
            Verdict::no(
                "Restarting",
                format!("{left} pod(s) are yet to be replaced by their owner"),
            )
        }))
    }
}

/// Returns why the pod will not be replaced, if it will not.
async fn tell(
    scope: &Scope<'_, impl Resources>,
    restart: &Restart,
    pod: &Endpoint,
    all: (&Config, &[Arc<Endpoint>]),
) -> Result<Option<String>> {
    let mut query = cluster::pod(&pod.id).metadata();
    let owner = loop {
        let Some(object) = scope.cluster().get::<Value>(&query).await? else { return Ok(None) };
        if !["Pod", "ReplicaSet"].contains(&&*query.resource.kind) {
            break object;
        }
        let controller =
            items(&object["metadata"]["ownerReferences"]).find(|owner| owner["controller"] == true);
        let text =
            |field: &str| controller.and_then(|owner| owner[field].as_str()).unwrap_or_default();
        let one = match (&*query.resource.kind, text("apiVersion"), text("kind")) {
            ("Pod", "apps/v1", "ReplicaSet") => Query::one::<ReplicaSet>,
            ("Pod", "apps/v1", "StatefulSet") => Query::one::<StatefulSet>,
            ("Pod", "apps/v1", "DaemonSet") => Query::one::<DaemonSet>,
            (_, "apps/v1", "Deployment") => Query::one::<Deployment>,
            _ => return Ok(Some("no Deployment, StatefulSet or DaemonSet owns it".into())),
        };
        query = one(&scope.sibling(text("name")));
    };
    if let Some(patch) = restart.patch(&owner, pod, all, scope.now) {
        scope.context.write("restart", &query, Write::Patch(patch)).await?;
        scope.publish(Event::normal(
            "RolloutStarted",
            format!("Restarting {} {}", query.resource.kind, query.id.name),
        ));
    }
    Ok(None)
}
