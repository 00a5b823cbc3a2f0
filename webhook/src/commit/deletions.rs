//! The deletions that were admitted and are not in the ledger yet.
//!
//! A deleting record is only a hint, so it never makes a create wait or conflict twice.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use spread_core::{
    api::WorkloadSpreadStatus,
    ledger::admit,
    objects::{Pod, Version},
    spread::Spread,
    timers::{DELETION_LIFETIME, DELETION_QUIET},
};
use tokio::{sync::oneshot, time::Instant};

/// Twice what one ReplicaSet deletes at once. More would be no better a hint.
const MOST: usize = 1000;

#[derive(Default)]
pub struct Deletions {
    /// By the pod's name.
    pending: BTreeMap<String, Deletion>,
    /// Callers who wait, and so get a write at once.
    waiting: Vec<oneshot::Sender<()>>,
    /// The spread's version, and when to write if it is still that.
    due: Option<(Version, Instant)>,
    quiet: Duration,
}

struct Deletion {
    pod: Box<Pod>,
    admitted: Instant,
    /// The spread's version at that time.
    after: Version,
}

impl Deletions {
    pub fn add(&mut self, pod: Box<Pod>, done: Option<oneshot::Sender<()>>, version: Version) {
        if done.is_some() {
            self.due = Some((version, Instant::now()));
        } else if self.due.is_none() {
            self.quiet = DELETION_QUIET.0;
            self.due = Some((version, Instant::now() + self.quiet));
        }
        self.waiting.extend(done);
        if self.pending.len() < MOST {
            let deletion = Deletion { pod, admitted: Instant::now(), after: version };
            self.pending.insert(deletion.pod.id.name.clone(), deletion);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn due(&self) -> Option<Instant> {
        self.due.map(|(_, at)| at)
    }

    /// Whether they get a write of their own now. Either way, the next must wait longer.
    pub fn take_due(&mut self, spread: Option<&Spread>) -> bool {
        let Some((seen, _)) = self.due.take_if(|(_, at)| *at <= Instant::now()) else {
            return false;
        };
        let Some(spread) = spread.filter(|_| !self.is_empty()) else {
            self.clear();
            return false;
        };
        self.quiet = (self.quiet * 2).clamp(DELETION_QUIET.0, DELETION_QUIET.1);
        self.due = Some((spread.version, Instant::now() + self.quiet));
        if !self.waiting.is_empty() {
            return true;
        }
        // Only a recount leaves no record behind, and it has most likely seen those pods go.
        let is_recounted = spread.status.record_keys().next().is_none();
        self.pending.retain(|_, deletion| {
            deletion.admitted.elapsed() < DELETION_LIFETIME
                && !(is_recounted && deletion.after != spread.version)
        });
        !self.is_empty() && spread.version == seen
    }

    pub fn record(&self, spread: &str, status: &mut WorkloadSpreadStatus, now: Timestamp) {
        for Deletion { pod, .. } in self.pending.values() {
            admit::record_deletion(spread, status, pod, now);
        }
    }

    /// They have been written.
    pub fn clear(&mut self) {
        self.pending.clear();
        self.waiting.clear();
    }
}
