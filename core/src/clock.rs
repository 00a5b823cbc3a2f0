//! Waiting, for rules that never read a clock or sleep themselves.

use std::time::{Duration, Instant};

use jiff::Timestamp;

/// The monotonic time, and a way to be asked again. Of several requests the earliest counts.
pub trait Clock {
    fn instant(&self) -> Instant;

    fn requeue_at(&self, at: Instant);

    fn requeue_now(&self) {
        self.requeue_at(self.instant());
    }

    fn requeue_in(&self, wait: Duration) {
        if let Some(at) = self.instant().checked_add(wait) {
            self.requeue_at(at);
        }
    }

    /// By a time on the wall clock, which shows `now`.
    fn requeue_by(&self, now: Timestamp, at: Option<Timestamp>) {
        if let Some(at) = at {
            self.requeue_in(now.duration_until(at).try_into().unwrap_or_default());
        }
    }

    /// Whether the time has come. If not, it asks for a reconcile then.
    fn has_reached(&self, at: Instant) -> bool {
        let is_early = self.instant() < at;
        if is_early {
            self.requeue_at(at);
        }
        !is_early
    }
}

/// A state, and since when it has not changed.
#[derive(Default)]
pub struct Steady<T>(Option<(T, Instant)>);

impl<T: PartialEq> Steady<T> {
    pub fn has_lasted(&mut self, state: T, wait: Duration, clock: &impl Clock) -> bool {
        self.0.take_if(|(known, _)| *known != state);
        let (_, since) = self.0.get_or_insert((state, clock.instant()));
        clock.has_reached(*since + wait)
    }

    pub fn reset(&mut self) {
        self.0 = None;
    }
}
