//! Counting which pods have a version, for the status.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use super::{Config, ConfigSyncStatus, PodFailure};
use crate::{
    api::to_i32,
    condition::{Verdict, name_list},
    objects::Endpoint,
};

const MAX_FAILURES: usize = 10;

impl ConfigSyncStatus {
    /// The fields that each status takes from the one before.
    pub fn memory(&self) -> Self {
        let Self { proven, halted, resume_at, selector, reselected_at, removed_keys, .. } =
            self.clone();
        Self { proven, halted, resume_at, selector, reselected_at, removed_keys, ..Self::default() }
    }
}

/// `failures` are by pod UID.
pub fn tally(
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
        matched: count(pods.len()),
        updated: count(pods.len() - ready.len() - not_ready.len()),
        not_ready: count(not_ready.len()),
        failed: count(failed.clone().count()),
        failures: failed.take(MAX_FAILURES).cloned().collect(),
        ..previous.memory()
    }
}

/// Ready when at least one pod matches, and all are current.
pub fn ready(status: &ConfigSyncStatus) -> Verdict {
    let ConfigSyncStatus { matched, updated, not_ready, .. } = status;
    match status.failures.first() {
        _ if *matched == 0 => Verdict::no("NoMatchingPod", "No pod matches the selector"),
        _ if updated == matched => Verdict::yes("Synced", ""),
        Some(failure) => {
            Verdict::no("HookFailed", format!("Pod {}: {}", failure.pod, failure.message))
        }
        None if updated + not_ready == *matched => Verdict::no(
            "PodsNotReady",
            format!("{not_ready} pod(s) will be configured once they are ready"),
        ),
        None => Verdict::no("Syncing", format!("{updated} of {matched} pods are current")),
    }
}

/// Why a pod lacks a change that no step can give it, and that `restartKeys` does not provide for.
pub fn unpushed(config: &Config, pods: &[Arc<Endpoint>]) -> Option<Verdict> {
    let [keys, pods] = affected(pods, |pod| {
        let stale =
            config.stale_keys(pod).into_iter().filter(|key| config.undeclared.contains(*key));
        stale.map(String::from).chain(config.lingering_keys(pod)).collect()
    })?;
    Some(Verdict::no(
        "RestartRequired",
        format!("No step can push the change of {keys}; restart {pods}"),
    ))
}

pub fn restart_required(config: &Config, pods: &[Arc<Endpoint>]) -> Verdict {
    let stale =
        affected(pods, |pod| config.stale_keys(pod).into_iter().map(String::from).collect());
    match (stale, affected(pods, |pod| config.lingering_keys(pod))) {
        (Some([keys, pods]), _) => Verdict::yes(
            "RestartKeysChanged",
            format!("A change of {keys} takes a restart of {pods}"),
        ),
        (None, Some([keys, pods])) => Verdict::yes(
            "KeysRemoved",
            format!("No step unsets {keys}, which may stay in effect until a restart of {pods}"),
        ),
        (None, None) => Verdict::no("NoRestartNeeded", ""),
    }
}

/// The keys that any pod has, and those pods.
fn affected(
    pods: &[Arc<Endpoint>],
    keys: impl Fn(&Endpoint) -> BTreeSet<String>,
) -> Option<[String; 2]> {
    let found = pods.iter().map(|pod| (&*pod.id.name, keys(pod)));
    let (names, keys): (Vec<_>, Vec<_>) = found.filter(|(_, keys)| !keys.is_empty()).unzip();
    let keys: BTreeSet<_> = keys.iter().flatten().map(String::as_str).collect();
    (!names.is_empty()).then(|| [name_list(keys.into_iter()), name_list(names.into_iter())])
}
