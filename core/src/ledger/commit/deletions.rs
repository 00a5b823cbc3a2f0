//! The deletions that were admitted and are not in the ledger yet.
//!
//! A deleting record is only a hint, so it must not hold up creates. Deletions are written with the
//! next batch. They get a write of their own only once the status has been left alone for a while.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use crate::{
    api::WorkloadSpreadStatus,
    ledger::admit,
    objects::{Pod, Version},
    spread::Spread,
    timers::{DELETION_LIFETIME, DELETION_QUIET},
};

/// Twice what one ReplicaSet deletes at once. More records would be no better a hint.
const MAX_PENDING: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deletions {
    /// By the pod's name.
    pending: BTreeMap<String, Deletion>,
    /// Whether a caller waits for the write, which is then made without a quiet period.
    is_awaited: bool,
    due: Option<Due>,
    /// The present quiet period. It doubles here, because a backoff of backon 1.7 cannot be compared.
    quiet: Duration,
}

/// When to write the deletions, provided that the spread still has this version.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Due {
    at: Instant,
    version: Version,
}

#[derive(Clone, Debug, PartialEq)]
struct Deletion {
    pod: Box<Pod>,
    admitted: Instant,
    /// The spread's version when the deletion was admitted.
    version: Version,
}

impl Deletions {
    pub fn add(&mut self, pod: Box<Pod>, is_awaited: bool, version: Version, now: Instant) {
        if is_awaited {
            self.is_awaited = true;
            self.due = Some(Due { at: now, version });
        } else if self.due.is_none() {
            self.quiet = DELETION_QUIET.0;
            self.due = Some(Due { at: now + self.quiet, version });
        }
        if self.pending.len() < MAX_PENDING {
            self.pending.insert(pod.id.name.clone(), Deletion { pod, admitted: now, version });
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub fn due(&self) -> Option<Instant> {
        self.due.map(|due| due.at)
    }

    /// Whether the deletions get a write of their own now. When a quiet period ends, a longer one
    /// begins, in case the write fails or is not made.
    pub(crate) fn take_due(&mut self, spread: Option<&Spread>, now: Instant) -> bool {
        let Some(due) = self.due.take_if(|due| due.at <= now) else { return false };
        let Some(spread) = spread.filter(|_| !self.pending.is_empty()) else {
            self.clear();
            return false;
        };
        self.quiet = (self.quiet * 2).clamp(DELETION_QUIET.0, DELETION_QUIET.1);
        self.due = Some(Due { at: now + self.quiet, version: spread.version });
        if self.is_awaited {
            return true;
        }
        // Only a recount leaves a ledger without records. If one came after a deletion, it has most
        // likely seen that pod go, and the hint is no longer needed.
        let is_recounted = spread.status.record_keys().next().is_none();
        self.pending.retain(|_, deletion| {
            now - deletion.admitted < DELETION_LIFETIME
                && !(is_recounted && deletion.version != spread.version)
        });
        !self.pending.is_empty() && spread.version == due.version
    }

    pub fn record(&self, spread: &str, status: &mut WorkloadSpreadStatus, now: Timestamp) {
        for Deletion { pod, .. } in self.pending.values() {
            admit::record_deletion(spread, status, pod, now);
        }
    }

    /// Forgets the deletions, once they are written or no longer worth a write.
    pub fn clear(&mut self) {
        self.pending.clear();
        self.is_awaited = false;
    }
}
