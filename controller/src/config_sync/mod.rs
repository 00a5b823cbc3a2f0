//! The ConfigSync: reading its ConfigMaps and pods, and carrying out what its [`Step`] decides.

mod copy;
mod push;
mod rollout;
mod shared_watch;
mod snapshots;
mod sources;

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use spread_core::{
    clock::Clock,
    config_sync::{
        ConfigSync, ConfigSyncStatus, Observed, OnRestartKeys, Report, Step, SyncReason,
        proven_name, read_source,
    },
};
use spread_shared::cluster::Result;

use self::{
    push::{Plan, Pusher},
    rollout::Rollouts,
    shared_watch::SharedWatches,
    snapshots::Snapshots,
    sources::Sources,
};
use crate::{
    extension::{Gauge, Objects, Operator, Scope},
    queues::Queues,
    runtime::Queue,
};

/// While more than [`MANY_CALLS`] pods are being called, the status is written at most this often.
const BUSY_PAUSE: Duration = Duration::from_millis(350);
/// Fewer calls than this may all end within [`BUSY_PAUSE`], so the pause would only delay the next wave.
const MANY_CALLS: usize = 50;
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
    type Reason = SyncReason;
    type Shared = SharedWatches;
    const KIND: &str = "ConfigSync";
    const GAUGES: &[Gauge<ConfigSyncStatus>] = &[
        ("config_matched_pods", "Pods that a ConfigSync selects", |status| status.matched),
        ("config_updated_pods", "Pods that have its version", |status| status.updated),
        ("config_failed_pods", "Pods whose last call failed", |status| status.failed),
    ];
    const ROUTINE: &[SyncReason] = &[
        SyncReason::Syncing,
        SyncReason::PodsNotReady,
        SyncReason::NoMatchingPod,
        SyncReason::Restarting,
        SyncReason::RestartRequired,
    ];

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
        let spec = &sync.spec;
        if self.sources.as_ref().is_some_and(|sources| !sources.are_for(spec)) {
            self.sources = None;
            self.pusher.cancel();
        }
        if scope.is_deleting() {
            self.pusher.cancel();
            return Ok(());
        }
        let sources = match &mut self.sources {
            Some(sources) => sources,
            none => none.insert(Sources::start(scope, watches, spec).await?),
        };

        // The calls are read before the pods. In the other order, a call that ends in between would
        // show neither as under way nor in its pod's marks.
        let under_way = &self.pusher.under_way();
        let pods = &sources.active_pods();
        let source = sources.config_map(scope, &spec.config_map).await?;
        let (source, config) = match read_source(sync, source.as_deref()) {
            Ok(read) => read,
            Err(why) => {
                self.pusher.cancel();
                return commit(scope, Report::unreadable(sync, pods.len(), why)).await;
            }
        };
        let copy = sources.config_map(scope, &proven_name(&scope.id.name)).await?;
        let copy = copy.as_deref();
        let mut config = config.with_copy(sync, copy);
        let snapshots = self.snapshots.keep(scope, sync, &config, pods).await?;
        config.recall_removed(&sync.status.clone().unwrap_or_default(), &snapshots);
        self.pusher.follow(&config, spec, || Plan {
            spec: spec.clone(),
            config: config.clone(),
            snapshots,
            pods: sources.pods.clone(),
        });
        let failures = &self.pusher.failures(&config, pods);

        let observed = Observed { sync, config: &config, source, copy, pods, under_way, failures };
        let step = Step::new(observed, scope.cluster().now());

        scope.requeue_by(scope.now, step.wave.until);
        let copy = copy::write(scope, &step.copy).await;
        if step.copy_failure(&copy).is_some() {
            scope.requeue_in(COPY_RETRY);
        }
        let rollout = if spec.on_restart_keys == Some(OnRestartKeys::Rollout) {
            self.rollouts.advance(scope, &config, pods, step.may_restart(&copy)).await?
        } else {
            None
        };
        // The status is written before any call, so that no one sees Ready while pods are changing.
        commit(scope, step.report(&copy, rollout)).await?;
        if self.pusher.start(scope, pods, &step.wave) > MANY_CALLS {
            scope.pause_for(BUSY_PAUSE);
        }
        Ok(())
    }
}

async fn commit(scope: &Scope<'_>, report: Report) -> Result {
    let verdicts = report.verdicts();
    for event in report.events {
        scope.publish(event);
    }
    scope.commit(&report.status, &verdicts, false).await
}
