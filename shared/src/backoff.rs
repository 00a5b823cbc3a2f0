//! The pauses between attempts at something that keeps failing.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double. Each is cut by up to half at random, so that what failed together does not
/// retry together.
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn new((first, longest): (Duration, Duration)) -> Self {
        // backon's jitter adds up to as much again.
        let pauses =
            ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2);
        Self(pauses.with_jitter().without_max_times().build())
    }

    pub fn pause(&mut self) -> Duration {
        self.0.next().unwrap_or_default()
    }
}
