//! Dropping the records of creates and deletions that never happened.
//!
//! A record's age runs from when we first saw it, on our own monotonic clock. The time in the
//! record comes from another process, whose clock may be anywhere.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use jiff::Timestamp;

use crate::{
    api::WorkloadSpreadStatus,
    clock::Clock,
    event::Event,
    objects::Pod,
    placement::TargetView,
    timers::{DELETION_LIFETIME, RECORD_LIFETIME, WATCH_SILENCE},
};

#[derive(Clone, Debug, Default)]
pub struct Expiry {
    /// The record keys of pods that came and went, and when we learnt of each.
    departed: BTreeMap<String, Instant>,
    first_seen: BTreeMap<String, Instant>,
}

#[derive(Default)]
pub struct Expired {
    pub creating: Vec<String>,
    deleting: Vec<String>,
    /// Whether new pods lack a record key, as when another webhook erases annotations. An expired
    /// record may then have a pod after all.
    may_have_pods: bool,
}

impl Expiry {
    pub fn note_departed(&mut self, keys: HashSet<String>, clock: &impl Clock) {
        self.departed.extend(keys.into_iter().map(|key| (key, clock.instant())));
    }

    /// The records whose time is up. The creating ones must then be [confirmed](Self::confirm).
    pub fn find(
        &mut self,
        status: &WorkloadSpreadStatus,
        view: &TargetView,
        clock: &impl Clock,
    ) -> Expired {
        let mut expired = Expired::default();
        for entry in status.versioned_subset_statuses.values().flatten() {
            let (creating, deleting) = (entry.creating_pods.keys(), entry.deleting_pods.keys());
            let creating = creating.filter(|key| self.is_over(key, RECORD_LIFETIME, clock));
            expired.creating.extend(creating.cloned());
            let deleting = deleting.filter(|key| self.is_over(key, DELETION_LIFETIME, clock));
            expired.deleting.extend(deleting.cloned());
        }
        expired
            .deleting
            .retain(|name| view.pods().any(|pod| pod.id.name == *name && pod.is_active()));
        expired
    }

    /// Gives more time to each record whose pod exists, although our cache does not have that pod yet.
    pub fn confirm<'a>(
        &mut self,
        expired: &mut Expired,
        pods: impl Iterator<Item = &'a Pod>,
        clock: &impl Clock,
    ) {
        let existing: HashSet<_> = pods.map(Pod::record_key).collect();
        let has_pod =
            |key: &mut String| existing.contains(key.as_str()) || self.departed.contains_key(key);
        self.first_seen
            .extend(expired.creating.extract_if(.., has_pod).map(|key| (key, clock.instant())));
    }

    /// The keys of the records that a recount is to drop.
    pub fn void(&self, expired: &Expired) -> HashSet<String> {
        self.departed.keys().chain(&expired.creating).chain(&expired.deleting).cloned().collect()
    }

    /// Forgets what has left the ledger, once `status` is written.
    pub fn settle(&mut self, status: &WorkloadSpreadStatus, clock: &impl Clock) {
        let keys: HashSet<_> = status.record_keys().collect();
        self.first_seen.retain(|key, _| keys.contains(key));
        // The watch of pods can be ahead of the watch of spreads. So a departed pod is remembered for
        // a while, in case its record has yet to arrive.
        self.departed.retain(|_, since| clock.instant() < *since + WATCH_SILENCE);
        // This asks for a reconcile when each record expires, since `confirm` may have given it more
        // time. A record that was added after this status wakes a reconcile by itself.
        for key in keys {
            self.is_over(key, RECORD_LIFETIME, clock);
        }
    }

    fn is_over(&mut self, key: &str, lifetime: Duration, clock: &impl Clock) -> bool {
        clock.has_reached(*self.first_seen.entry(key.into()).or_insert(clock.instant()) + lifetime)
    }
}

impl Expired {
    /// Notes whether any of these placed pods is new and has no record key. If so, no failed create
    /// is reported.
    pub fn excuse<'a>(&mut self, mut placed: impl Iterator<Item = &'a Pod>, now: Timestamp) {
        self.may_have_pods = placed.any(|pod| {
            pod.matched.as_ref().is_none_or(|matched| matched.uid.is_none())
                && now.duration_since(pod.created).unsigned_abs() < 2 * RECORD_LIFETIME
        });
    }

    pub fn events(&self) -> impl Iterator<Item = Event> {
        let has_failed = !self.creating.is_empty() && !self.may_have_pods;
        let creates = has_failed.then(|| Event::creates_expired(self.creating.len()));
        let deletes = (!self.deleting.is_empty()).then(|| Event::deletes_expired(&self.deleting));
        creates.into_iter().chain(deletes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeClock, entry, ledger_of, pod};

    #[test]
    fn a_record_expires_a_lifetime_after_we_first_saw_it_unless_its_pod_exists() {
        let status = ledger_of("-", vec![entry("a", 0, &["lost", "unseen"])]).status;
        let (mut expiry, view, clock) =
            (Expiry::default(), TargetView::default(), FakeClock::new());
        assert!(expiry.find(&status, &view, &clock).creating.is_empty(), "its own time is 1970");
        assert_eq!(clock.requeued(), Some(35));
        assert!(expiry.find(&status, &view, clock.advance(34.0)).creating.is_empty());

        let mut expired = expiry.find(&status, &view, clock.advance(1.0));
        expiry.confirm(&mut expired, [&pod("unseen", "a")].into_iter(), &clock);
        assert_eq!(expiry.void(&expired), ["lost".into()].into());
        assert_eq!(Vec::from_iter(expired.events().map(|event| event.reason)), ["CreatePodFailed"]);
        assert_eq!(expiry.find(&status, &view, clock.advance(34.0)).creating, ["lost"]);
    }

    #[test]
    fn a_departed_pod_voids_its_record_for_as_long_as_a_watch_can_lag() {
        let (mut expiry, clock) = (Expiry::default(), FakeClock::new());
        expiry.note_departed(["gone".into()].into(), &clock);
        let voided = [11.0, 1.0].map(|seconds| {
            expiry.settle(&WorkloadSpreadStatus::default(), clock.advance(seconds));
            expiry.void(&Expired::default()).len()
        });
        assert_eq!(voided, [1, 0]);
    }
}
