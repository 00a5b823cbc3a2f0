//! `onRestartKeys: Rollout`: telling the owners of the pods that need a restart.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use serde_json::Value;
use spread_core::{
    clock::{Clock, Steady},
    condition::Verdict,
    config_sync::{Config, Restart},
    event::Event,
    json::items,
    objects::Endpoint,
};
use spread_shared::cluster::{Query, Result, Write};

use crate::extension::Scope;

/// Owners are not watched, and someone may take a restart back.
const RECHECK: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Rollouts {
    /// What became of telling the owner of each group of pods that need a restart.
    told: HashMap<Siblings, Told>,
    /// How many were left.
    progress: Steady<usize>,
}

/// Pods that one owner made from one template, and the keys that they lack.
#[derive(PartialEq, Eq, Hash)]
struct Siblings {
    owner: String,
    restart: Option<String>,
    stale_keys: Vec<String>,
}

struct Told {
    /// Why the pods will not be replaced, if they will not.
    obstacle: Option<&'static str>,
    until: Instant,
}

impl Rollouts {
    /// Why the present configuration is not in effect yet, if any pod needs a restart.
    ///
    /// A restarted pod loads all of it, so no owner is told before what can be pushed `is_proven`.
    pub async fn advance(
        &mut self,
        scope: &Scope<'_>,
        config: &Config,
        (pods, is_proven): (&[Arc<Endpoint>], bool),
    ) -> Result<Option<Verdict>> {
        let stale: Vec<_> = pods.iter().filter(|pod| !config.stale_keys(pod).is_empty()).collect();
        let mut before = std::mem::take(&mut self.told);
        if stale.is_empty() || !is_proven {
            self.progress.reset();
            return Ok(None);
        }
        let (restart, mut obstacles) = (Restart::new(&scope.id.name), Vec::new());
        for pod in &stale {
            // We keep no owner of a DaemonSet's pod, and its revision tells as much.
            let revision = pod.labels.get("controller-revision-hash");
            let owner = pod.owner.as_ref().map(|owner| &owner.uid).or(revision).unwrap_or(&pod.uid);
            let siblings = Siblings {
                owner: owner.clone(),
                restart: restart.of(pod).map(String::from),
                stale_keys: config.stale_keys(pod).into_iter().map(String::from).collect(),
            };
            let told = match self.told.remove(&siblings).or_else(|| before.remove(&siblings)) {
                Some(told) if !scope.has_reached(told.until) => Some(told),
                earlier => tell(scope, &restart, pod, (config, pods), earlier.is_some()).await?,
            };
            let Some(told) = told else { continue };
            obstacles.extend(told.obstacle.map(|why| (&pod.id.name, why)));
            self.told.insert(siblings, told);
        }
        let (left, patience) = (stale.len(), scope.context.node_wait().unsigned_abs());
        Ok(Some(if let Some((pod, why)) = obstacles.first() {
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

/// Returns `None` if the pod or its owner is gone.
async fn tell(
    scope: &Scope<'_>,
    restart: &Restart,
    pod: &Endpoint,
    all: (&Config, &[Arc<Endpoint>]),
    was_told: bool,
) -> Result<Option<Told>> {
    scope.requeue_in(RECHECK);
    let told = |obstacle| Ok(Some(Told { obstacle, until: scope.instant() + RECHECK }));
    let mut query = Query::pod(&pod.id).metadata();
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
            _ => return told(Some("no Deployment, StatefulSet or DaemonSet owns it")),
        };
        query = one(&scope.sibling(text("name")));
    };
    if let Some(patch) = restart.patch(&owner, pod, all, scope.now) {
        if was_told {
            return told(Some(
                "someone has reverted the restart of its owner, as a GitOps tool may",
            ));
        }
        scope.context.write("restart", &query, Write::Patch(patch)).await?;
        scope.publish(Event::normal(
            "RolloutStarted",
            format!("Restarting {} {}", query.resource.kind, query.id.name),
        ));
    }
    told(Restart::obstacle(&owner))
}
