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
