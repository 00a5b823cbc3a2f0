//! The counts and the conditions of a ConfigSync's status.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use super::{Config, ConfigSyncStatus, PodFailure, RestartReason, SyncReason, Wave};
use crate::{
    api::to_i32,
    condition::{Verdict, name_list},
    objects::Endpoint,
};

const MAX_FAILURES: usize = 10;

impl ConfigSyncStatus {
    /// A status with only the fields that each status takes over from the one before.
    pub(super) fn carried_over(&self) -> Self {
        let Self { proven, halted, resume_at, selector, reselected_at, removed_keys, .. } =
            self.clone();
        Self { proven, halted, resume_at, selector, reselected_at, removed_keys, ..Self::default() }
    }
}

/// Counts which pods have the version. `failures` are keyed by the pod's UID.
pub(super) fn tally(
    config: &Config,
    pods: &[Arc<Endpoint>],
    failures: &HashMap<String, PodFailure>,
    previous: &ConfigSyncStatus,
) -> ConfigSyncStatus {
    let (ready, not_ready): (Vec<_>, Vec<_>) =
        pods.iter().filter(|pod| !config.is_current(pod)).partition(|pod| pod.is_ready());
    let failed = ready.iter().filter_map(|pod| failures.get(&pod.uid));
    let count = |count: usize| to_i32(count as u64);
    ConfigSyncStatus {
        version: Some(config.version.clone()),
        removed_keys: config.removed.clone(),
        matched: count(pods.len()),
        updated: count(pods.len() - ready.len() - not_ready.len()),
        not_ready: count(not_ready.len()),
        failed: count(failed.clone().count()),
        failures: failed.take(MAX_FAILURES).cloned().collect(),
        ..previous.carried_over()
    }
}

/// What the counts alone say: `Ready` if at least one pod matches, and all have the version.
fn ready_by_counts(status: &ConfigSyncStatus) -> Verdict<SyncReason> {
    let ConfigSyncStatus { matched, updated, not_ready, .. } = *status;
    if matched == 0 {
        Verdict::no(SyncReason::NoMatchingPod, "No pod matches the selector")
    } else if updated == matched {
        Verdict::yes(SyncReason::Synced, "")
    } else if let Some(failure) = status.failures.first() {
        Verdict::no(SyncReason::HookFailed, format!("Pod {}: {}", failure.pod, failure.message))
    } else if updated + not_ready == matched {
        let why = format!("{not_ready} pod(s) will be configured once they are ready");
        Verdict::no(SyncReason::PodsNotReady, why)
    } else {
        Verdict::no(SyncReason::Syncing, format!("{updated} of {matched} pods are current"))
    }
}

impl Wave<'_> {
    /// `Ready` only once every pod has the version, and has stayed ready with it.
    pub fn ready(&self, status: &ConfigSyncStatus) -> Verdict<SyncReason> {
        let verdict = ready_by_counts(status);
        let halt = match self.untried {
            untried @ 1.. if self.is_halted => {
                format!("; {untried} more pod(s) are not called; revert the change, or mend these")
            }
            _ => String::new(),
        };
        if !self.harmed.is_empty() && (self.is_halted || verdict.holds) {
            let names = name_list(self.harmed.iter().copied());
            let why = format!("After a change, {names} turned unready{halt}");
            Verdict::no(SyncReason::PodsTurnedUnready, why)
        } else if let Some(time) = self.resume_at {
            let why = format!("A pod was unready; it goes on at {time}{halt}");
            Verdict::no(SyncReason::PodsTurnedUnready, why)
        } else if !self.canaries.is_empty()
            && (verdict.holds || verdict.reason == SyncReason::Syncing)
        {
            let until = self.until.map(|time| format!(" until {time:.0}")).unwrap_or_default();
            let names = name_list(self.canaries.iter().copied());
            let why = format!("The canary, {names}, must take this version and stay ready{until}");
            Verdict::no(SyncReason::Syncing, why)
        } else if verdict.holds && !self.is_proven {
            Verdict::no(SyncReason::Syncing, "Waiting for a pod to stay ready with this version")
        } else {
            Verdict { message: format!("{}{halt}", verdict.message), ..verdict }
        }
    }
}

/// Not `Ready`, if a pod lacks a change that no step can push and that `restartKeys` does not list.
pub(super) fn unpushed(config: &Config, pods: &[Arc<Endpoint>]) -> Option<Verdict<SyncReason>> {
    let Affected { keys, pods } = Affected::find(pods, |pod| {
        let stale =
            config.stale_keys(pod).into_iter().filter(|key| config.undeclared.contains(*key));
        stale.map(String::from).chain(config.lingering_keys(pod)).collect()
    })?;
    let why = format!("No step can push the change of {keys}; restart {pods}");
    Some(Verdict::no(SyncReason::RestartRequired, why))
}

pub(super) fn restart_required(config: &Config, pods: &[Arc<Endpoint>]) -> Verdict<RestartReason> {
    let stale = |pod: &Endpoint| config.stale_keys(pod).into_iter().map(String::from).collect();
    let lingering = |pod: &Endpoint| config.lingering_keys(pod);
    if let Some(Affected { keys, pods }) = Affected::find(pods, stale) {
        let why = format!("A change of {keys} takes a restart of {pods}");
        Verdict::yes(RestartReason::RestartKeysChanged, why)
    } else if let Some(Affected { keys, pods }) = Affected::find(pods, lingering) {
        let why =
            format!("No step unsets {keys}, which may stay in effect until a restart of {pods}");
        Verdict::yes(RestartReason::KeysRemoved, why)
    } else {
        Verdict::no(RestartReason::NoRestartNeeded, "")
    }
}

/// Some keys and the pods that they concern, each listed for a message.
struct Affected {
    keys: String,
    pods: String,
}

impl Affected {
    /// `None` if `keys_of` returns no key for any pod.
    fn find(
        pods: &[Arc<Endpoint>],
        keys_of: impl Fn(&Endpoint) -> BTreeSet<String>,
    ) -> Option<Self> {
        let found = pods.iter().map(|pod| (&*pod.id.name, keys_of(pod)));
        let (names, keys): (Vec<_>, Vec<_>) = found.filter(|(_, keys)| !keys.is_empty()).unzip();
        let keys: BTreeSet<_> = keys.iter().flatten().map(String::as_str).collect();
        (!names.is_empty())
            .then(|| Self { keys: name_list(keys.into_iter()), pods: name_list(names.into_iter()) })
    }
}
