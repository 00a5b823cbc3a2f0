//! How long a batch waits for its next pod.
//!
//! An owner's concurrent creates trickle in as the API server gets to them, and the more there are, the
//! wider their gaps. A controller manager at its default rate sends one only every 50 ms. So while the
//! owner lacks further pods, the gap follows the arrivals. A lone pod waits for nothing.

use std::time::{Duration, Instant};

use crate::timers::{BATCH_GAPS, LONGEST_PACED_GAP};

/// An owner that awaits each create before it sends the next is waited for in at most one batch of this many.
const MOST_SKIPS: u32 = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Pace {
    /// The last arrival or answer. An owner may have waited for that answer, which says nothing of its pace.
    last_event: Instant,
    /// How long after the event before it the last pod arrived.
    interval: Duration,
    /// How many pods their owner still lacked once the last ones were placed.
    pub lacking: u64,
    /// Whether the last batch had several pods or left jobs in the queue, so that more are likely.
    is_bursting: bool,
    /// How many batches in a row have had one pod.
    lone_batches: u32,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        let interval = Duration::MAX;
        Self { last_event: now, interval, lacking: 0, is_bursting: false, lone_batches: 0 }
    }

    pub fn note_arrival(&mut self, now: Instant) {
        self.interval = now - std::mem::replace(&mut self.last_event, now);
        if self.interval > LONGEST_PACED_GAP {
            self.lone_batches = 0;
        }
    }

    pub fn note_batch(&mut self, size: usize) {
        self.is_bursting = size > 1;
        self.lone_batches = if self.is_bursting { 0 } else { self.lone_batches.wrapping_add(1) };
    }

    pub fn note_answer(&mut self, now: Instant, has_queued_jobs: bool) {
        self.last_event = now;
        self.is_bursting |= has_queued_jobs;
    }

    /// Until when a batch of this size waits for another pod. `None` if none is expected.
    pub fn deadline(&self, size: usize, has_queued_jobs: bool) -> Option<Instant> {
        let is_burst = self.is_bursting || has_queued_jobs || size > 1;
        let in_burst = is_burst.then(|| (BATCH_GAPS.0 * size as u32).min(BATCH_GAPS.1));
        let is_paced = self.lacking > size as u64
            && self.interval <= LONGEST_PACED_GAP
            && (is_burst || self.is_worth_a_try());
        // The interval before a batch's first pod lacks the time that the last batch took to commit.
        let gap = || if size == 1 { self.interval * 3 } else { self.interval * 3 / 2 };
        let paced = is_paced.then(|| gap().min(LONGEST_PACED_GAP));
        Some(self.last_event + in_burst.max(paced)?)
    }

    /// The longer pods have come alone, the more seldom one is kept waiting for company.
    fn is_worth_a_try(&self) -> bool {
        self.lone_batches.is_power_of_two() || self.lone_batches.is_multiple_of(MOST_SKIPS)
    }
}
