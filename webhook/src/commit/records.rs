//! What a replica has learnt about the ledger's records, and trimming them while no controller does.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use spread_core::{
    api::WorkloadSpreadStatus,
    objects::{Kind, Pod, Target},
    spread::Spread,
    timers::{RECORD_LIFETIME, TRIM},
};
use spread_shared::cluster::{Client, Result};
use tokio::time::Instant;

/// Fewer doubtful records than this are not worth a list.
const WORTH_A_LIST: usize = 16;

#[derive(Default)]
pub struct Records {
    known: HashMap<String, Record>,
    /// The keys of those that are proven to have no pod. That holds whoever writes the status next.
    pub dead: HashSet<String>,
}

struct Record {
    /// When we first saw it. Our own clock, since others may differ.
    since: Instant,
    had_pod: bool,
}

impl Records {
    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn note(&mut self, key: String) {
        self.known.entry(key).or_insert(Record { since: Instant::now(), had_pod: false });
    }

    pub fn ages(&self) -> HashMap<String, Duration> {
        self.known.iter().map(|(key, record)| (key.clone(), record.since.elapsed())).collect()
    }

    /// Takes note of the ledger's records, forgets all others, and returns whether to trim it.
    pub fn review(&mut self, status: &WorkloadSpreadStatus) -> bool {
        let keys: HashSet<_> = status.record_keys().collect();
        self.known.retain(|key, _| keys.contains(key));
        self.dead.retain(|key| keys.contains(key));
        keys.into_iter().for_each(|key| self.note(key.clone()));
        let is_doubtful = |record: &&Record| !record.had_pod && record.since.elapsed() >= TRIM;
        self.known.values().filter(is_doubtful).count() >= WORTH_A_LIST
    }

    /// Finds the records whose create has ended, and whose pod is not there.
    pub async fn trim(&mut self, cluster: &Client, spread: &Spread) -> Result {
        let (Some(layout), namespace) = (spread.in_force(), &spread.id.namespace) else {
            return Ok(());
        };
        let Some(target) = cluster.workload(namespace, &layout.target).await? else {
            return Ok(());
        };
        let mut ended = HashSet::new();
        let revisions = &spread.status.versioned_subset_statuses;
        if layout.target.kind.has_replica_sets() {
            for revision in revisions.keys() {
                let name = format!("{}-{revision}", target.id.name);
                let set =
                    cluster.workload(namespace, &Target { kind: Kind::ReplicaSet, name }).await?;
                if set.is_some_and(|set| set.settled && set.wants == 0) {
                    ended.insert(revision);
                }
            }
        }

        let listed = Instant::now();
        let pods = cluster.pods(&target).await?;
        let active = pods.iter().filter(|pod| pod.is_active());
        let active: HashSet<_> =
            active.flat_map(|pod: &Pod| [pod.record_key(), &pod.id.name]).collect();
        for (revision, entries) in revisions {
            let creating = entries.iter().flat_map(|entry| entry.creating_pods.keys());
            let deleting = entries.iter().flat_map(|entry| entry.deleting_pods.keys());
            let creating = creating.map(|key| (key, ended.contains(revision)));
            for (key, has_ended) in creating.chain(deleting.map(|name| (name, true))) {
                let Some(record) = self.known.get_mut(key) else { continue };
                if active.contains(key.as_str()) {
                    record.had_pod = true;
                } else if has_ended || record.had_pod || listed - record.since >= RECORD_LIFETIME {
                    self.dead.insert(key.clone());
                }
            }
        }
        Ok(())
    }
}
