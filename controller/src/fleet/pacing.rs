//! How fast the policies' writes are sent, and when a planned write is out of date.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::runtime::now;

/// Spaces the writes of all namespaces evenly, in the order in which they ask.
///
/// [`Budget`](spread_core::rescheduling::Budget) cannot do this. It has one fixed rate and allows
/// bursts, and it turns away what exceeds the rate. Here each write that was turned away would cost
/// fresh lists of its namespace, so it waits instead.
#[derive(Default)]
pub struct WriteLimiter {
    next: Mutex<Option<Instant>>,
}

impl WriteLimiter {
    /// Waits until a write may be sent. The next write may be sent `spacing` after this one.
    pub async fn wait(&self, spacing: Duration) {
        let at = {
            let mut next = self.next.lock();
            let at = next.map_or(now(), |next| next.max(now()));
            *next = Some(at + spacing);
            at
        };
        tokio::time::sleep_until(at.into()).await;
    }
}

/// Counts the changes to policies. A write that was planned before the last change is out of date.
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
