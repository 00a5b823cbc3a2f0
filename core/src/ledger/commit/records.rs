//! What a replica has learnt about the ledger's records: how old they are, and which are dead.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::{Duration, Instant},
};

use crate::{
    api::WorkloadSpreadStatus,
    objects::Pod,
    timers::{RECORD_LIFETIME, TRIM},
};

/// Fewer doubtful records than this are not worth a list of pods.
const WORTH_A_LIST: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    known: BTreeMap<String, Record>,
    /// The keys of records that are proven to have no pod. The proof holds for any later status.
    pub dead: HashSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Record {
    /// When this replica first saw it. The time in the record may be from a clock that is wrong.
    first_seen: Instant,
    had_pod: bool,
}

impl Records {
    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    /// Starts to measure the age of each of these records that is not known yet.
    pub fn note(&mut self, keys: impl IntoIterator<Item = String>, now: Instant) {
        for key in keys {
            self.known.entry(key).or_insert(Record { first_seen: now, had_pod: false });
        }
    }

    pub(crate) fn ages(&self, now: Instant) -> HashMap<String, Duration> {
        self.known.iter().map(|(key, record)| (key.clone(), now - record.first_seen)).collect()
    }

    /// Notes the records that are in the ledger, and forgets all others.
    pub fn follow(&mut self, status: &WorkloadSpreadStatus, now: Instant) {
        let keys: HashSet<_> = status.record_keys().collect();
        self.known.retain(|key, _| keys.contains(key));
        self.dead.retain(|key| keys.contains(key));
        self.note(keys.into_iter().cloned(), now);
    }

    /// Whether many records have stayed longer than a running controller would have left them.
    pub(crate) fn are_worth_a_list(&self, now: Instant) -> bool {
        let is_doubtful = |record: &&Record| !record.had_pod && now - record.first_seen >= TRIM;
        self.known.values().filter(is_doubtful).count() >= WORTH_A_LIST
    }

    /// Marks a record as dead if the list has no active pod for it, and no such pod can still come.
    ///
    /// No pod can come for a deleting record, in a revision that has ended, after the record's pod
    /// has been seen, or after a record lifetime.
    pub(crate) fn find_dead(
        &mut self,
        status: &WorkloadSpreadStatus,
        ended_revisions: &BTreeSet<String>,
        pods: &[Pod],
        list_started: Instant,
    ) {
        let active = pods.iter().filter(|pod| pod.is_active());
        let active: HashSet<_> = active.flat_map(|pod| [pod.record_key(), &pod.id.name]).collect();
        for (revision, entries) in &status.versioned_subset_statuses {
            let creating = entries.iter().flat_map(|entry| entry.creating_pods.keys());
            let deleting = entries.iter().flat_map(|entry| entry.deleting_pods.keys());
            let creating = creating.map(|key| (key, ended_revisions.contains(revision)));
            for (key, has_ended) in creating.chain(deleting.map(|name| (name, true))) {
                let Some(record) = self.known.get_mut(key) else { continue };
                let has_expired = list_started - record.first_seen >= RECORD_LIFETIME;
                if active.contains(key.as_str()) {
                    record.had_pod = true;
                } else if has_ended || record.had_pod || has_expired {
                    self.dead.insert(key.clone());
                }
            }
        }
    }
}
