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

/// `failures` are by pod UID.
pub fn tally(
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

pub fn restart_required(config: &Config, pods: &[Arc<Endpoint>]) -> Verdict {
    let stale = pods.iter().map(|pod| (&*pod.id.name, config.stale_keys(pod)));
    let stale: Vec<_> = stale.filter(|(_, keys)| !keys.is_empty()).collect();
    if stale.is_empty() {
        return Verdict::no("NoRestartNeeded", "");
    }
    let keys: BTreeSet<_> = stale.iter().flat_map(|(_, keys)| keys).copied().collect();
    let (keys, pods) = (name_list(keys.into_iter()), name_list(stale.iter().map(|(pod, _)| *pod)));
    Verdict::yes("RestartKeysChanged", format!("A change of {keys} takes a restart of {pods}"))
}
