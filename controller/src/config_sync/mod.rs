//! The ConfigSync: counting who has what, and who is called next.

mod push;
mod rollout;
mod snapshots;
mod sources;

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use spread_core::{
    api::to_i32,
    clock::Clock,
    condition::{READY, Verdict},
    config_sync::{
        Calls, Config, ConfigSync, ConfigSyncSpec, ConfigSyncStatus, OnRestartKeys, Parameters,
        restart_required, tally,
    },
    event::Event,
    objects::Version,
};
use spread_shared::cluster::Result;

use self::{
    push::{Plan, Pusher},
    rollout::Rollouts,
    snapshots::Snapshots,
    sources::Sources,
};
use crate::{
    cluster::Resources,
    context::Queues,
    extension::{Gauge, Objects, Operator, Scope},
    runtime::Queue,
};

const RESTART_REQUIRED: &str = "RestartRequired";
/// While more than [`CROWD`] pods are being called, the status is written no more often.
const CROWD_PAUSE: Duration = Duration::from_millis(350);
/// Fewer can be done before that pause is, and the next wave would wait for nothing.
const CROWD: usize = 50;

#[derive(Default)]
pub struct ConfigSyncer {
    sources: Option<Sources>,
    snapshots: Snapshots,
    pusher: Pusher,
    rollouts: Rollouts,
}

impl Operator for ConfigSyncer {
    type Object = ConfigSync;
    const KIND: &str = "ConfigSync";
    const GAUGES: &[Gauge<ConfigSyncStatus>] = &[
        ("config_matched_pods", "Pods that a ConfigSync selects", |status| status.matched),
        ("config_updated_pods", "Pods that have its version", |status| status.updated),
        ("config_failed_pods", "Pods whose last call failed", |status| status.failed),
    ];
    const ROUTINE: &[&str] = &["Syncing", "PodsNotReady", "NoMatchingPod", "Restarting"];

    fn conditions(status: &ConfigSyncStatus) -> &[Condition] {
        &status.conditions
    }

    fn queue(queues: &Queues) -> &Queue {
        &queues.config_syncs
    }

    async fn reconcile(
        &mut self,
        scope: &Scope<'_, impl Resources>,
        sync: &ConfigSync,
        _: &Objects<ConfigSync>,
    ) -> Result {
        let (spec, previous) = (&sync.spec, sync.status.clone().unwrap_or_default());
        if self.sources.take_if(|sources| !sources.are_for(spec)).is_some() || scope.is_deleting() {
            self.pusher.halt();
        }
        let sources = match &mut self.sources {
            _ if scope.is_deleting() => return Ok(()),
            Some(sources) => sources,
            none => none.insert(Sources::follow(scope, spec).await?),
        };
        // Before the pods, so that a call which ends in between is not missed on both sides.
        let under_way = self.pusher.under_way();
        let pods: Vec<_> =
            sources.pods.table.read().all().filter(|pod| pod.is_active()).cloned().collect();
        let (parameters, config_map_version) = match read(spec, sources.config_map(scope).await?) {
            Ok(read) => read,
            Err(why) => {
                self.pusher.halt();
                let (matched, ConfigSyncStatus { proven, halted, .. }) =
                    (to_i32(pods.len() as u64), previous);
                let status = ConfigSyncStatus { matched, proven, halted, ..Default::default() };
                return scope.commit(&status, &[(READY, &why)], false).await;
            }
        };
        let config = Config::new(&scope.id.name, parameters, &spec.restart_keys).under(spec);
        if !self.pusher.is_for(&config, spec) {
            self.pusher.halt();
        }
        let snapshots = self.snapshots.keep(scope, sync, &config, &pods).await?;

        let failures = self.pusher.collect(&config, &pods);
        let mut status = tally(&config, &pods, &failures);
        if previous.version == status.version {
            status.config_map_version = previous.config_map_version.clone();
        }
        status.config_map_version.get_or_insert_with(|| config_map_version.to_string());
        (status.proven, status.halted) = (previous.proven.clone(), previous.halted.clone());
        status.resume_at = previous.resume_at.clone();
        let mut calls = Calls::default();
        (calls.under_way, calls.failed) = (under_way, failures.into_keys().collect());
        let all: Vec<_> = pods.iter().map(|pod| &**pod).collect();
        let wave = config.wave(&all, &calls, &mut status, scope.cluster().now());
        scope.requeue_by(scope.now, wave.until);
        let (mut ready, restart) = (wave.ready(&status), restart_required(&config, &pods));
        if spec.on_restart_keys == Some(OnRestartKeys::Rollout) {
            let restarting =
                self.rollouts.advance(scope, &config, (&pods, wave.is_proven())).await?;
            ready = restarting.filter(|_| ready.holds).unwrap_or(ready);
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
        scope.commit(&status, &[(READY, &ready), (RESTART_REQUIRED, &restart)], false).await?;
        let (spec, selected) = (ConfigSyncSpec::clone(spec), sources.pods.clone());
        let plan = || Plan { spec, config: config.clone(), snapshots, pods: selected };
        if self.pusher.start(scope, &config, (&pods, &wave), plan) > CROWD {
            scope.pause_for(CROWD_PAUSE);
        }
        Ok(())
    }
}

/// The parameters of the ConfigMap that was found, with its version.
fn read(
    spec: &ConfigSyncSpec,
    found: Option<(Parameters, Version)>,
) -> Result<(Parameters, Version), Verdict> {
    let unusable = |reason, why: &str| {
        Verdict::no(
            reason,
            format!("ConfigMap {}{why}; the pods keep what they have", spec.config_map),
        )
    };
    let (data, version) = found.ok_or_else(|| unusable("ConfigMapNotFound", " does not exist"))?;
    let parameters =
        spec.parameters(data).map_err(|why| unusable("InvalidFile", &format!(": {why}")))?;
    Ok((parameters, version))
}
