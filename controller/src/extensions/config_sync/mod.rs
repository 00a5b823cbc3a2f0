//! The ConfigSync: counting who has what, and who is called next.

mod push;
mod snapshots;
mod sources;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use spread_core::{
    api::to_i32,
    condition::{READY, Verdict, name_list},
    config_sync::{Calls, Config, ConfigSync, ConfigSyncSpec, ConfigSyncStatus, PodFailure},
    objects::{Endpoint, Id},
};
use spread_shared::cluster::Error;

pub use self::sources::Hubs;
use self::{
    push::{Plan, Pusher},
    snapshots::Snapshots,
    sources::Sources,
};
use super::{gauges::Gauge, supervisor::Operator, turn::Turn};
use crate::{Note, store::Row};

const RESTART_REQUIRED: &str = "RestartRequired";
const MAX_FAILURES: usize = 10;
/// While more than [`CROWD`] pods are being called, the status is written no more often.
const TALLY: Duration = Duration::from_millis(250);
/// Fewer can be done before that pause is, and the next wave would wait for nothing.
const CROWD: usize = 50;

#[derive(Default)]
pub struct Syncer {
    sources: Option<Sources>,
    snapshots: Snapshots,
    pusher: Pusher,
}

impl Operator for Syncer {
    type Kind = ConfigSync;
    const KIND: &str = "ConfigSync";
    const GAUGES: &[Gauge] = &[
        ("config_matched_pods", "Pods that a ConfigSync selects", "matched"),
        ("config_updated_pods", "Pods that have its version", "updated"),
        ("config_failed_pods", "Pods whose last call failed", "failed"),
    ];
    const ROUTINE: &[&str] = &["Syncing", "PodsNotReady", "NoMatchingPod"];

    async fn take(&mut self, turn: &Turn, sync: &ConfigSync) -> Result<(), Error> {
        let (spec, previous) = (&sync.spec, sync.status.clone().unwrap_or_default());
        if self.sources.take_if(|sources| !sources.are_for(spec)).is_some() || turn.is_deleting() {
            self.pusher.halt();
        }
        let sources = match &mut self.sources {
            _ if turn.is_deleting() => return Ok(()),
            Some(sources) => sources,
            none => none.insert(Sources::follow(turn, spec).await?),
        };
        // Before the pods, so that a call which ends in between is not missed on both sides.
        let under_way = self.pusher.under_way();
        let pods: Vec<_> =
            sources.pods.table.read().all().filter(|pod| pod.is_active()).cloned().collect();
        let Some((parameters, config_map_version)) = sources.config_map(turn).await? else {
            self.pusher.halt();
            let missing = Verdict::no(
                "ConfigMapNotFound",
                format!(
                    "ConfigMap {} does not exist; the pods keep what they have",
                    spec.config_map
                ),
            );
            return turn
                .commit(
                    &ConfigSyncStatus {
                        matched: to_i32(pods.len() as u64),
                        proven: previous.proven,
                        halted: previous.halted,
                        ..Default::default()
                    },
                    &[(READY, &missing)],
                    false,
                )
                .await;
        };
        let config =
            Config::new(&turn.id().name, parameters, &spec.restart_keys).sent_by(&spec.hook);
        if !self.pusher.is_for(&config, spec) {
            self.pusher.halt();
        }
        let snapshots = self.snapshots.keep(turn, sync, &config, &pods).await?;

        let failures = self.pusher.collect(&config, &pods);
        let mut status = tally(&config, &pods, &failures);
        status.config_map_version =
            previous.config_map_version.clone().filter(|_| previous.version == status.version);
        status.config_map_version.get_or_insert_with(|| config_map_version.to_string());
        (status.proven, status.halted) = (previous.proven.clone(), previous.halted.clone());
        status.resume_at = previous.resume_at.clone();
        let mut calls = Calls::default();
        (calls.under_way, calls.failed) = (under_way, failures.into_keys().collect());
        let all: Vec<_> = pods.iter().map(|pod| &**pod).collect();
        let wave = config.wave(&all, &calls, &mut status, Timestamp::now());
        wave.until.inspect(|until| turn.again_by(*until));
        let (ready, restart) = (wave.ready(&status), restart_required(&config, &pods));
        let was = |type_: &str| {
            previous
                .conditions
                .iter()
                .any(|condition| condition.type_ == type_ && condition.status == "True")
        };
        if ready.holds && !(was(READY) && previous.version == status.version) {
            turn.note(Note::normal(
                "Synced",
                format!("{} pod(s) have version {}", status.updated, config.version),
            ));
        }
        if restart.holds && !was(RESTART_REQUIRED) {
            turn.note(Note::warning(RESTART_REQUIRED, restart.message.clone()));
        }
        // Before any call, so that no one sees Ready while pods are changing.
        turn.commit(&status, &[(READY, &ready), (RESTART_REQUIRED, &restart)], false).await?;
        let plan = || Plan {
            spec: ConfigSyncSpec::clone(spec),
            config: config.clone(),
            snapshots,
            pods: sources.pods.clone(),
        };
        if self.pusher.start(turn, &config, (&pods, &wave), plan) > CROWD {
            tokio::time::sleep(TALLY).await;
        }
        Ok(())
    }
}

fn tally(
    config: &Config,
    pods: &[Arc<Endpoint>],
    failures: &HashMap<String, PodFailure>,
) -> ConfigSyncStatus {
    let (ready, not_ready): (Vec<_>, Vec<_>) =
        pods.iter().filter(|pod| !config.is_current(pod)).partition(|pod| pod.is_ready());
    let failed = ready.iter().filter_map(|pod| failures.get(&pod.uid));
    let count = |count: usize| to_i32(count as u64);
    ConfigSyncStatus {
        version: Some(config.version.clone()),
        matched: count(pods.len()),
        updated: count(pods.len() - ready.len() - not_ready.len()),
        not_ready: count(not_ready.len()),
        failed: count(failed.clone().count()),
        failures: failed.take(MAX_FAILURES).cloned().collect(),
        ..ConfigSyncStatus::default()
    }
}

fn restart_required(config: &Config, pods: &[Arc<Endpoint>]) -> Verdict {
    let stale: Vec<_> = pods
        .iter()
        .map(|pod| (&*pod.id.name, config.stale_keys(pod)))
        .filter(|(_, keys)| !keys.is_empty())
        .collect();
    if stale.is_empty() {
        return Verdict::no("NoRestartNeeded", "");
    }
    let keys: BTreeSet<_> = stale.iter().flat_map(|(_, keys)| keys).copied().collect();
    let (keys, pods) = (name_list(keys.into_iter()), name_list(stale.iter().map(|(pod, _)| *pod)));
    Verdict::yes("RestartKeysChanged", format!("A change of {keys} takes a restart of {pods}"))
}

impl Row for Endpoint {
    fn id(&self) -> &Id {
        &self.id
    }

    fn parent(&self) -> Option<String> {
        None
    }

    fn is_like(&self, other: &Self) -> bool {
        self.pod.is_like(other) && *self == Self { pod: self.pod.clone(), ..other.clone() }
    }
}
