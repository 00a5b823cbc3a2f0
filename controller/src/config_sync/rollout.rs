//! `onRestartKeys: Rollout`: telling the owners of the pods that need a restart.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use serde_json::Value;
use spread_core::{
    clock::Clock,
    condition::Verdict,
    config_sync::{Config, Obstacle, Restart, RolloutProgress, Siblings, SyncReason},
    event::Event,
    json::items,
    objects::Endpoint,
};
use spread_shared::cluster::{Query, Result, Write};

use crate::extension::Scope;

/// How often an owner is read again. We do not watch owners, and someone may revert a restart.
const RECHECK: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Rollouts {
    /// What came of telling the owner of each group of pods that need a restart.
    told: HashMap<Siblings, Told>,
    progress: RolloutProgress,
}

struct Told {
    /// Why the pods will not be replaced, if they will not.
    obstacle: Option<Obstacle>,
    recheck_at: Instant,
}

/// The pods of one ConfigSync, and what it takes to restart them.
struct Restarter<'a> {
    scope: &'a Scope<'a>,
    restart: Restart,
    config: &'a Config,
    pods: &'a [Arc<Endpoint>],
}

impl Rollouts {
    /// Tells the owners of the pods that need a restart, and returns why the ConfigSync is not `Ready`
    /// meanwhile. Returns `None` if no pod needs a restart, or none may be restarted yet.
    pub async fn advance(
        &mut self,
        scope: &Scope<'_>,
        config: &Config,
        pods: &[Arc<Endpoint>],
        may_restart: bool,
    ) -> Result<Option<Verdict<SyncReason>>> {
        let stale: Vec<_> = pods.iter().filter(|pod| !config.stale_keys(pod).is_empty()).collect();
        let mut before = std::mem::take(&mut self.told);
        if stale.is_empty() || !may_restart {
            self.progress.reset();
            return Ok(None);
        }
        let restarter = Restarter { scope, restart: Restart::new(&scope.id.name), config, pods };
        let mut blocked = None;
        for pod in &stale {
            let siblings = restarter.restart.siblings(config, pod);
            let told = match self.told.remove(&siblings).or_else(|| before.remove(&siblings)) {
                Some(told) if !scope.has_reached(told.recheck_at) => Some(told),
                earlier => restarter.tell_owner(pod, earlier.is_some()).await?,
            };
            let Some(told) = told else { continue };
            blocked = blocked.or(told.obstacle.map(|obstacle| (pod.id.name.as_str(), obstacle)));
            self.told.insert(siblings, told);
        }
        let patience = scope.context.node_wait().unsigned_abs();
        Ok(Some(self.progress.verdict(stale.len(), blocked, patience, scope.request)))
    }
}

impl Restarter<'_> {
    /// Returns `None` if the pod or its owner is gone.
    async fn tell_owner(&self, pod: &Endpoint, was_told: bool) -> Result<Option<Told>> {
        let Self { scope, restart, config, pods } = self;
        scope.requeue_in(RECHECK);
        let told = |obstacle| Ok(Some(Told { obstacle, recheck_at: scope.instant() + RECHECK }));
        let mut query = Query::pod(&pod.id).metadata();
        let owner = loop {
            let Some(object) = scope.cluster().get::<Value>(&query).await? else { return Ok(None) };
            if !["Pod", "ReplicaSet"].contains(&&*query.resource.kind) {
                break object;
            }
            let controller = items(&object["metadata"]["ownerReferences"])
                .find(|owner| owner["controller"] == true);
            let text = |field: &str| {
                controller.and_then(|owner| owner[field].as_str()).unwrap_or_default()
            };
            let one = match (&*query.resource.kind, text("apiVersion"), text("kind")) {
                ("Pod", "apps/v1", "ReplicaSet") => Query::one::<ReplicaSet>,
                ("Pod", "apps/v1", "StatefulSet") => Query::one::<StatefulSet>,
                ("Pod", "apps/v1", "DaemonSet") => Query::one::<DaemonSet>,
                (_, "apps/v1", "Deployment") => Query::one::<Deployment>,
                _ => return told(Some(Obstacle::NoOwner)),
            };
            query = one(&scope.sibling(text("name")));
        };
        if let Some(patch) = restart.patch(&owner, pod, config, pods, scope.now) {
            if was_told {
                return told(Some(Obstacle::Reverted));
            }
            scope.context.write("restart", &query, Write::Patch(patch)).await?;
            scope.publish(Event::normal(
                "RolloutStarted",
                format!("Restarting {} {}", query.resource.kind, query.id.name),
            ));
        }
        told(Restart::obstacle(&owner))
    }
}
