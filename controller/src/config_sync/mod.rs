//! The ConfigSync: counting who has what, and who is called next.

mod copy;
mod push;
mod rollout;
mod shared_watch;
mod snapshots;
mod sources;

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use spread_core::{
    api::to_i32,
    clock::Clock,
    condition::{READY, Verdict},
    config_sync::{
        Calls, Config, ConfigSync, ConfigSyncSpec, ConfigSyncStatus, OnRestartKeys, proven_name,
        restart_required, tally, unpushed,
    },
    event::Event,
};
use spread_shared::cluster::Result;

use self::{
    push::{Plan, Pusher},
    rollout::Rollouts,
    shared_watch::SharedWatches,
    snapshots::Snapshots,
    sources::{Found, Sources},
};
use crate::{
    extension::{Gauge, Objects, Operator, Scope},
    queues::Queues,
    runtime::Queue,
};

const RESTART_REQUIRED: &str = "RestartRequired";
/// While more than [`CROWD`] pods are being called, the status is written no more often.
const CROWD_PAUSE: Duration = Duration::from_millis(350);
/// Fewer can be done before that pause is, and the next wave would wait for nothing.
const CROWD: usize = 50;
const COPY_RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct ConfigSyncer {
    sources: Option<Sources>,
    snapshots: Snapshots,
    pusher: Pusher,
    rollouts: Rollouts,
}

impl Operator for ConfigSyncer {
    type Object = ConfigSync;
    type Reason = &'static str;
    type Shared = SharedWatches;
    const KIND: &str = "ConfigSync";
    const GAUGES: &[Gauge<ConfigSyncStatus>] = &[
        ("config_matched_pods", "Pods that a ConfigSync selects", |status| status.matched),
        ("config_updated_pods", "Pods that have its version", |status| status.updated),
        ("config_failed_pods", "Pods whose last call failed", |status| status.failed),
    ];
    const ROUTINE: &[&str] =
        &["Syncing", "PodsNotReady", "NoMatchingPod", "Restarting", RESTART_REQUIRED];

    fn conditions(status: &ConfigSyncStatus) -> &[Condition] {
        &status.conditions
    }

    fn queue(queues: &Queues) -> &Queue {
        &queues.config_syncs
    }

    async fn reconcile(
        &mut self,
        scope: &Scope<'_>,
        sync: &ConfigSync,
        _: &Objects<ConfigSync>,
        watches: &SharedWatches,
    ) -> Result {
        let (spec, previous) = (&sync.spec, sync.status.clone().unwrap_or_default());
        if self.sources.take_if(|sources| !sources.are_for(spec)).is_some() || scope.is_deleting() {
            self.pusher.halt();
        }
        let sources = match &mut self.sources {
            _ if scope.is_deleting() => return Ok(()),
            Some(sources) => sources,
            none => none.insert(Sources::start(scope, watches, spec).await?),
        };
        // Before the pods, so that a call which ends in between is not missed on both sides.
        let under_way = self.pusher.under_way();
        let pods: Vec<_> =
            sources.pods.table.read().all().filter(|pod| pod.is_active()).cloned().collect();
        let name = &scope.id.name;
        let (source, config) =
            match read(name, spec, sources.config_map(scope, &spec.config_map).await?) {
                Ok(read) => read,
                Err(why) => {
                    self.pusher.halt();
                    let status = ConfigSyncStatus {
                        matched: to_i32(pods.len() as u64),
                        ..previous.memory()
                    };
                    return scope.commit(&status, &[why.any()], false).await;
                }
            };
        let copy = sources.config_map(scope, &proven_name(name)).await?;
        let copied = copy.as_deref().filter(|copy| copy::is_ours(copy, name));
        let copied = copied.and_then(|copy| Config::read(name, spec, &copy.contents).ok());
        let mut config = config.with_copy(copied);
        let snapshots = self.snapshots.keep(scope, sync, &config, &pods).await?;
        let removed_keys = config.recall_removed(&previous, &snapshots);
        if !self.pusher.is_for(&config, spec) {
            self.pusher.halt();
        }

        let failures = self.pusher.collect(&config, &pods);
        let mut status =
            ConfigSyncStatus { removed_keys, ..tally(&config, &pods, &failures, &previous) };
        if previous.version == status.version {
            status.config_map_version = previous.config_map_version.clone();
        }
        status
            .config_map_version
            .get_or_insert_with(|| source.metadata.resource_version.to_string());
        let calls = Calls { under_way, failed: failures.into_keys().collect() };
        let all: Vec<_> = pods.iter().map(|pod| &**pod).collect();
        let wave = config.wave(&all, &calls, &mut status, scope.cluster().now());
        scope.requeue_by(scope.now, wave.until);

        let is_due =
            config.is_for_the_copy(&all, &status, copy.as_deref().is_some_and(copy::is_proven));
        let update =
            is_due.then(|| copy::Update { is_proven: status.proven == Some(config.stamp()) });
        let kept = copy::keep(scope, sync, (&source, copy.as_deref()), update).await;
        let is_mounted = pods.iter().any(|pod| config.is_copy_mounted_by(pod));
        let (mut ready, restart) = (wave.ready(&status), restart_required(&config, &pods));
        let is_in_place = matches!(kept, Ok(true)) || !is_mounted;
        match kept {
            Err(error) if is_mounted => {
                ready =
                    Verdict::no("CopyFailed", format!("ConfigMap {}: {error}", proven_name(name)));
                scope.requeue_in(COPY_RETRY);
            }
            _ if ready.holds && !is_in_place => {
                ready = Verdict::no("Syncing", "The copy that the pods mount is being updated");
            }
            _ => {}
        }
        let mut pending = None;
        if spec.on_restart_keys == Some(OnRestartKeys::Rollout) {
            let may_restart = wave.is_proven() && is_in_place;
            pending = self.rollouts.advance(scope, &config, (&pods, may_restart)).await?;
        }
        if ready.holds {
            ready = pending.or_else(|| unpushed(&config, &pods)).unwrap_or(ready);
        }
        let holding = || previous.conditions.iter().filter(|one| one.status == "True");
        let was = |type_: &str| holding().any(|one| one.type_ == type_);
        if ready.holds && !(was(READY) && previous.version == status.version) {
            let message = format!("{} pod(s) have version {}", status.updated, config.version);
            scope.publish(Event::normal("Synced", message));
        }
        if restart.holds && !was(RESTART_REQUIRED) {
            scope.publish(Event::warning(RESTART_REQUIRED, restart.message.clone()));
        }
        // Before any call, so that no one sees Ready while pods are changing.
        scope
            .commit(
                &status,
                &[
                    ready.any(),
                    spread_core::condition::AnyVerdict { type_: RESTART_REQUIRED, ..restart.any() },
                ],
                false,
            )
            .await?;
        let (spec, selected) = (ConfigSyncSpec::clone(spec), sources.pods.clone());
        let plan = || Plan { spec, config: config.clone(), snapshots, pods: selected };
        if self.pusher.start(scope, &config, (&pods, &wave), plan) > CROWD {
            scope.pause_for(CROWD_PAUSE);
        }
        Ok(())
    }
}

/// The ConfigMap that was found, with the configuration that it stands for.
fn read(
    name: &str,
    spec: &ConfigSyncSpec,
    found: Option<Arc<Found>>,
) -> Result<(Arc<Found>, Config), Verdict> {
    let unusable = |reason, why: &str| {
        Verdict::no(
            reason,
            format!("ConfigMap {}{why}; the pods keep what they have", spec.config_map),
        )
    };
    let found = found.ok_or_else(|| unusable("ConfigMapNotFound", " does not exist"))?;
    let config = Config::read(name, spec, &found.contents);
    Ok((found, config.map_err(|why| unusable("InvalidFile", &format!(": {why}")))?))
}
