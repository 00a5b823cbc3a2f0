//! Replacing the ledger's records with what the controller has seen.
//!
//! The pods may come from a cache that lags, as long as it never moves backwards. A creating
//! record goes in the same write that counts its pod, so the ledger never undercounts.

mod ranks;

use std::collections::HashSet;

pub use self::ranks::Ranker;
use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus, to_i32},
    ledger,
    placement::Revision,
    spread::{Layout, Spread},
};

/// What the controller has seen of one spread's pods.
#[derive(Clone, Copy, Debug)]
pub struct Recount<'a> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    /// The target's declared size.
    pub size: u64,
    /// Every revision that has active pods or is in the ledger.
    pub revisions: &'a [Revision<'a>],
    /// The keys of the records whose pods have been seen, whether those pods are active or not.
    pub seen: &'a HashSet<&'a str>,
    /// Records to drop: they have expired, or their pod has come and gone.
    pub void: &'a HashSet<String>,
}

impl Recount<'_> {
    /// A status with the new ledger, in which each entry keeps its conditions.
    pub fn status(&self) -> WorkloadSpreadStatus {
        let ledger =
            self.revisions.iter().map(|revision| (revision.name.clone(), self.count(revision)));
        WorkloadSpreadStatus {
            subset_statuses: self.count_all(),
            versioned_subset_statuses: ledger.collect(),
            ..WorkloadSpreadStatus::default()
        }
    }

    /// Counts all revisions together.
    fn count_all(&self) -> Vec<SubsetStatus> {
        let previous = ledger::align(self.layout, self.spread.status.subset_statuses.clone());
        let count = |(subset, SubsetStatus { name, conditions, .. }): (usize, SubsetStatus)| {
            let pods =
                self.revisions.iter().map(|revision| revision.members[subset].len() as u64).sum();
            SubsetStatus { name, replicas: to_i32(pods), conditions, ..Default::default() }
        };
        let mut entries: Vec<_> = previous.into_iter().enumerate().map(count).collect();
        let newest = self.revisions.first().and_then(|revision| revision.uninterruptible);
        ledger::set_missing(&self.layout.for_pods(newest), &mut entries, self.size);
        entries
    }

    fn count(&self, revision: &Revision<'_>) -> Vec<SubsetStatus> {
        let previous = self.spread.status.versioned_subset_statuses.get(&revision.name).cloned();
        let mut entries = ledger::align(self.layout, previous.unwrap_or_default());
        for (subset, entry) in entries.iter_mut().enumerate() {
            let pods = &revision.members[subset];
            entry.replicas = to_i32(pods.len() as u64 + revision.departing[subset]);
            entry
                .creating_pods
                .retain(|key, _| !self.seen.contains(key.as_str()) && !self.void.contains(key));
            if !entry.deleting_pods.is_empty() {
                let active: HashSet<_> = pods.iter().map(|pod| &pod.id.name).collect();
                entry
                    .deleting_pods
                    .retain(|name, _| active.contains(name) && !self.void.contains(name));
            }
        }
        ledger::set_missing(
            &self.layout.for_pods(revision.uninterruptible),
            &mut entries,
            self.size,
        );
        entries
    }
}
