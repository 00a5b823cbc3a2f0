//! Waiting, for rules that never read a clock or sleep themselves.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};

/// The monotonic time, and a way to ask for another reconcile. If a reconcile asks several times, the
/// earliest time counts.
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

    /// Asks for a reconcile at the wall-clock time `at`, given that the wall clock shows `now`.
    fn requeue_by(&self, now: Timestamp, at: Option<Timestamp>) {
        if let Some(at) = at {
            self.requeue_in(now.duration_until(at).try_into().unwrap_or_default());
        }
    }

    /// Whether the time `at` has come. If it has not, this asks for a reconcile at that time.
    fn has_reached(&self, at: Instant) -> bool {
        let is_early = self.instant() < at;
        if is_early {
            self.requeue_at(at);
        }
        !is_early
    }
}

/// The wall-clock time of one step. It also collects the earliest later time at which that step would
/// decide otherwise.
pub struct Alarm {
    pub now: Timestamp,
    next: Cell<Option<Timestamp>>,
}

impl Alarm {
    pub fn at(now: Timestamp) -> Self {
        Self { now, next: Cell::default() }
    }

    /// Whether `wait` has passed since `since`. If it has not, [`next`](Self::next) will be no later
    /// than the end of the wait.
    pub fn has_passed(&self, since: Timestamp, wait: SignedDuration) -> bool {
        let end = since.checked_add(wait).unwrap_or(Timestamp::MAX);
        if self.now < end {
            self.next.set(Some(self.next.get().map_or(end, |next| next.min(end))));
        }
        end <= self.now
    }

    pub fn next(&self) -> Option<Timestamp> {
        self.next.get()
    }
}

/// Measures how long a value has stayed the same.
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
