//! The decisions of one reconcile of a ConfigSync.
//!
//! The conditions depend on two kinds of request, so the step has two halves. [`Step::new`] decides
//! the wave and what the proven copy gets. The controller then writes the copy, and restarts the pods'
//! owners if it [may](Step::may_restart). [`Step::report`] takes the results, and decides the conditions.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    Calls, Config, ConfigSync, ConfigSyncStatus, CopyPlan, CopyState, PodFailure, RestartReason,
    StoredConfigMap, SyncReason, Wave, proven_name,
    reasons::RESTART_REQUIRED,
    status::{restart_required, tally, unpushed},
};
use crate::{
    api::to_i32,
    condition::{AnyVerdict, READY, Reason, Verdict},
    event::Event,
    objects::Endpoint,
};

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub sync: &'a ConfigSync,
    pub config: &'a Config,
    /// The ConfigMap that the spec names.
    pub source: &'a StoredConfigMap,
    /// The ConfigMap that has the name of the proven copy, whoever made it.
    pub copy: Option<&'a StoredConfigMap>,
    /// The selected pods that are neither terminating nor finished.
    pub pods: &'a [Arc<Endpoint>],
    /// The UIDs of the pods that are being called.
    pub under_way: &'a HashSet<String>,
    /// Why the last call to a pod failed, by the pod's UID.
    pub failures: &'a HashMap<String, PodFailure>,
}

pub struct Step<'a> {
    pub wave: Wave<'a>,
    pub copy: CopyPlan,
    observed: Observed<'a>,
    status: ConfigSyncStatus,
    is_copy_mounted: bool,
}

/// The status to write, with its conditions and the events that go with it.
pub struct Report {
    pub status: ConfigSyncStatus,
    pub events: Vec<Event>,
    ready: Verdict<SyncReason>,
    restart_required: Option<Verdict<RestartReason>>,
}

/// The ConfigMap that the spec names with the configuration in it, or why there is none to push.
pub fn read_source<'a>(
    sync: &ConfigSync,
    source: Option<&'a StoredConfigMap>,
) -> Result<(&'a StoredConfigMap, Config), Verdict<SyncReason>> {
    let unusable = |reason, why: &str| {
        let name = &sync.spec.config_map;
        Verdict::no(reason, format!("ConfigMap {name}{why}; the pods keep what they have"))
    };
    let source =
        source.ok_or_else(|| unusable(SyncReason::ConfigMapNotFound, " does not exist"))?;
    let config = Config::read(sync.own_name(), &sync.spec, &source.contents)
        .map_err(|why| unusable(SyncReason::InvalidFile, &format!(": {why}")))?;
    Ok((source, config))
}

impl<'a> Step<'a> {
    pub fn new(observed: Observed<'a>, now: Timestamp) -> Self {
        let Observed { sync, config, source, copy, pods, under_way, failures } = observed;
        let previous = sync.status.clone().unwrap_or_default();
        let mut status = tally(config, pods, failures, &previous);
        if previous.version == status.version {
            status.config_map_version = previous.config_map_version;
        }
        status
            .config_map_version
            .get_or_insert_with(|| source.metadata.resource_version.to_string());

        let calls =
            Calls { under_way: under_way.clone(), failed: failures.keys().cloned().collect() };
        let pods: Vec<_> = pods.iter().map(|pod| &**pod).collect();
        let wave = config.wave(&pods, &calls, &mut status, now);
        let was_proven = copy.is_some_and(StoredConfigMap::is_proven);
        let copy =
            CopyPlan::new(sync, source, copy, config.copy_update(&pods, &status, was_proven));
        let is_copy_mounted = pods.iter().any(|pod| config.is_copy_mounted_by(pod));
        Self { wave, copy, observed, status, is_copy_mounted }
    }

    /// Why the copy cannot be written. A failure counts only if some pod mounts the copy.
    pub fn copy_failure<'s>(&self, copy: &'s CopyState) -> Option<&'s str> {
        match copy {
            CopyState::Failed(why) if self.is_copy_mounted => Some(why),
            _ => None,
        }
    }

    /// A pod that restarts loads the whole configuration. So no pod is restarted until the pushed
    /// parameters are proven, and the copy that the pod would read has them.
    pub fn may_restart(&self, copy: &CopyState) -> bool {
        self.wave.is_proven && !self.awaits_copy(copy)
    }

    /// `rollout` says why the owners have yet to replace the pods that need a restart, if any do.
    pub fn report(&self, copy: &CopyState, rollout: Option<Verdict<SyncReason>>) -> Report {
        let Observed { sync, config, pods, .. } = self.observed;
        let (ready, restart) = (self.ready(copy, rollout), restart_required(config, pods));
        let previous = sync.status.as_ref();
        let was_true = |type_: &str| {
            let mut conditions = previous.iter().flat_map(|status| &status.conditions);
            conditions.any(|condition| condition.type_ == type_ && condition.status == "True")
        };
        let is_same_version = previous.is_some_and(|status| status.version == self.status.version);
        let mut events = Vec::new();
        if ready.holds && !(was_true(READY) && is_same_version) {
            let message = format!("{} pod(s) have version {}", self.status.updated, config.version);
            events.push(Event::normal("Synced", message));
        }
        if restart.holds && !was_true(RESTART_REQUIRED) {
            events.push(Event::warning(RESTART_REQUIRED, restart.message.clone()));
        }
        Report { status: self.status.clone(), events, ready, restart_required: Some(restart) }
    }

    fn ready(&self, copy: &CopyState, rollout: Option<Verdict<SyncReason>>) -> Verdict<SyncReason> {
        let Observed { sync, config, pods, .. } = self.observed;
        let pushed = self.wave.ready(&self.status);
        if let Some(why) = self.copy_failure(copy) {
            let name = proven_name(sync.own_name());
            Verdict::no(SyncReason::CopyFailed, format!("ConfigMap {name}: {why}"))
        } else if !pushed.holds {
            pushed
        } else if self.awaits_copy(copy) {
            Verdict::no(SyncReason::Syncing, "The copy that the pods mount is being updated")
        } else {
            rollout.or_else(|| unpushed(config, pods)).unwrap_or(pushed)
        }
    }

    fn awaits_copy(&self, copy: &CopyState) -> bool {
        self.is_copy_mounted && *copy != CopyState::UpToDate
    }
}

impl Report {
    /// The report of a ConfigSync whose source [cannot be read](read_source).
    ///
    /// Nothing tells then whether the pods still need a restart, so `RestartRequired` stays as it was.
    pub fn unreadable(sync: &ConfigSync, matched: usize, why: Verdict<SyncReason>) -> Self {
        let previous = sync.status.clone().unwrap_or_default();
        let restart_required = previous.conditions.iter().find_map(|condition| {
            let (holds, reason) = (condition.status == "True", RestartReason::of(condition)?);
            Some(Verdict { holds, reason, message: condition.message.clone() })
        });
        let status =
            ConfigSyncStatus { matched: to_i32(matched as u64), ..previous.carried_over() };
        Self { status, events: Vec::new(), ready: why, restart_required }
    }

    pub fn verdicts(&self) -> Vec<AnyVerdict> {
        [self.ready.any()]
            .into_iter()
            .chain(self.restart_required.iter().map(Verdict::any))
            .collect()
    }
}
