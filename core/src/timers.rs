//! The timers of the protocol between the API server, the webhook and the controller.
//!
//! Only the timers under "Bounds" carry a guarantee. The others set a pace: with any other value the
//! same pods would end in the same places, sooner or later.

use std::time::Duration;

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

// Bounds

/// The API server ends every create within this time, whatever its other webhooks do.
pub const LONGEST_CREATE: Duration = secs(34);
/// A record that has lacked its pod for this long never gets one. The extra second lets etcd finish a
/// write that it had begun.
pub(crate) const RECORD_LIFETIME: Duration = LONGEST_CREATE.saturating_add(secs(1));

/// The API server is asked to end each watch after this long. That end shows that the server is still
/// there.
pub const WATCH_TERM: Duration = secs(9);
/// A watch that has neither sent anything nor ended for this long is dead.
pub const WATCH_SILENCE: Duration = WATCH_TERM.saturating_add(secs(3));

/// The time between two sweeps of the webhook's scope. A spread that was being admitted during one
/// sweep is stored before the next sweep, and the watch has reported it.
pub const SCOPE_SWEEP: Duration = RECORD_LIFETIME.saturating_add(WATCH_SILENCE);
/// How much later than our own watch an API server may learn of a wider scope. Beyond it, only the
/// admission policy keeps a new namespace's first pods from starting unplaced.
pub const SCOPE_GRACE: Duration = millis(100);

/// A candidate takes a Lease that it has seen unchanged for this long. This is Kubernetes' default.
pub const LEASE_DURATION: Duration = secs(15);
/// The leader stops writing this long after its last renewal began. This is Kubernetes' default.
pub const LEASE_TERM: Duration = secs(10);

const _: () = assert!(LEASE_TERM.as_millis() < LEASE_DURATION.as_millis());

// Requests

/// The timeout of a request. It is below the 10 s that the API server gives a webhook, so that a hung
/// request can be told from a hung process.
pub const REQUEST_TIMEOUT: Duration = secs(7);
/// The first and the longest pause before a failed watch lists again.
pub const WATCH_PAUSES: (Duration, Duration) = (millis(200), secs(4));
/// The time between two renewals of the Lease.
pub const LEASE_RENEWAL: Duration = secs(2);
/// The timeout of one request about the Lease. It leaves time within the term for a second request, on
/// a new connection.
pub const LEASE_TIMEOUT: Duration = secs(4);
/// How soon a standby notices that the leader has resigned, and how soon a failed renewal is repeated.
pub const LEASE_POLL: Duration = secs(1);

// The webhook's pace

/// The longest that the webhook delays a request which it would admit in any case.
pub const BEST_EFFORT_TIMEOUT: Duration = secs(2);
/// The shortest and the longest gap that completes a batch in a burst.
pub(crate) const BATCH_GAPS: (Duration, Duration) = (millis(2), millis(10));
/// The longest gap while an owner lacks further pods. It is three requests of a controller manager at
/// its default rate.
pub(crate) const LONGEST_PACED_GAP: Duration = millis(150);
/// A batch takes no pod after the first that arrives this long after it began.
pub(crate) const BATCH_LINGER: Duration = millis(400);
/// The first and the longest pause before a batch is tried again.
pub const BATCH_PAUSES: (Duration, Duration) = (millis(10), millis(320));
/// How long the controller gets to bring the ledger up to date, where a list would be costly or
/// would miss pods that await adoption.
pub(crate) const AWAIT_RECOUNT: Duration = RECOUNT_PAUSES.0.saturating_add(millis(100));
/// Most records have their pod within this time. An admission that waits for such a pod then gives up
/// waiting.
pub(crate) const USUAL_CREATE: Duration = secs(1);
/// The first and the longest time for which the status must have been left alone before deletions get a
/// write of their own. If they were written sooner, they could keep winning the race against the
/// creates.
pub(crate) const DELETION_QUIET: (Duration, Duration) = (millis(250), secs(4));
/// A running controller replaces a record by a count within this time. The webhook trims the records
/// that stay longer.
pub(crate) const TRIM: Duration = secs(5);

// The controller's pace

/// The shortest and the longest pause after a recount. The pause gives admission time to read, list and
/// write, so it grows with the time that a write takes.
pub const RECOUNT_PAUSES: (Duration, Duration) = (millis(400), secs(2));
/// How long a status that only reports progress is held back. It is well below [`TRIM`].
pub(crate) const PROGRESS_DELAY: Duration = secs(2);
/// A pod that is still active this long after its deletion was admitted is not going.
pub(crate) const DELETION_LIFETIME: Duration = secs(15);

/// How long a pod may wait for a node by default. Autoscalers take two to five minutes for a node, and
/// a Deployment's default deadline is ten.
pub const NODE_WAIT: jiff::SignedDuration = jiff::SignedDuration::from_mins(10);
