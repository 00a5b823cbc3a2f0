//! When a write of a policy's plan may be sent, and when that plan is out of date.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::runtime::now;

/// After this long, the rest of a plan waits for a reconcile with fresh lists.
const PLAN_LIFETIME: Duration = Duration::from_secs(10);

/// Counts the changes to policies.
#[derive(Default)]
pub struct PolicyEdits(AtomicU64);

impl PolicyEdits {
    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn add(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// When a plan was made.
pub struct Planned<'a> {
    pub at: Instant,
    pub edits: &'a PolicyEdits,
    /// The count of those from before the policies were read.
    pub edits_before: u64,
}

impl Planned<'_> {
    /// Waits until a write may be sent. Returns `None` if the plan is out of date.
    ///
    /// The plan's age is checked before the wait, so that each plan gets some writes however slow they are.
    pub async fn turn<'a>(&self, turns: &'a Semaphore) -> Option<SemaphorePermit<'a>> {
        let is_unedited = || self.edits.count() == self.edits_before;
        if !is_unedited() || now() > self.at + PLAN_LIFETIME {
            return None;
        }
        turns.acquire().await.ok().filter(|_| is_unedited())
    }
}
