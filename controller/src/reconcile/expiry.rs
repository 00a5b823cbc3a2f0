//! Dropping the records that nothing came of.
//!
//! A record's age runs from when we first saw it, on our own monotonic clock. The time in the
//! record comes from another process, whose clock may be anywhere.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use spread_core::{
    api::WorkloadSpreadStatus,
    objects::Pod,
    timers::{DELETION_LIFETIME, RECORD_LIFETIME, WATCH_SILENCE},
};
use spread_shared::cluster::Error;
use tokio::time::Instant;

use super::{Next, pass::Pass};
use crate::{Actions, Note, store::View};

#[derive(Default)]
pub struct Expiry {
    /// The record keys of pods that came and went, and since when we know.
    departed: HashMap<String, Instant>,
    first_seen: HashMap<String, Instant>,
}

#[derive(Default)]
pub struct Expired {
    creating: Vec<String>,
    deleting: Vec<String>,
    /// Whether pods have lost the key of their record, to a webhook that erases annotations.
    may_have_pods: bool,
}

impl Expired {
    pub fn has_creates(&self) -> bool {
        !self.creating.is_empty()
    }
}

impl Expiry {
    pub fn note_departed(&mut self, keys: HashSet<String>) {
        self.departed.extend(keys.into_iter().map(|key| (key, Instant::now())));
    }

    /// The records whose time is up, less those whose pod our cache merely has not seen yet.
    pub async fn find<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        view: &View,
        next: &mut Next,
    ) -> Result<Expired, Error> {
        let mut expired = Expired::default();
        for entry in pass.spread.status.versioned_subset_statuses.values().flatten() {
            let (creating, deleting) = (entry.creating_pods.keys(), entry.deleting_pods.keys());
            expired
                .creating
                .extend(creating.filter(|key| self.is_over(key, RECORD_LIFETIME, next)).cloned());
            expired
                .deleting
                .extend(deleting.filter(|key| self.is_over(key, DELETION_LIFETIME, next)).cloned());
        }
        expired
            .deleting
            .retain(|name| view.pods.iter().any(|pod| pod.id.name == *name && pod.is_active()));
        if !expired.creating.is_empty() {
            let live = pass.live_pods().await?;
            let now = pass.context.ledger.cluster.now();
            expired.may_have_pods = live.iter().any(|pod| {
                let is_keyless = pod.matched.as_ref().is_none_or(|matched| matched.uid.is_none());
                is_keyless
                    && pass.subset_of(pod).is_some()
                    && now.duration_since(pod.created).unsigned_abs() < 2 * RECORD_LIFETIME
            });
            let existing: HashSet<_> = live
                .iter()
                .chain(view.pods.iter().map(|pod| &**pod))
                .map(Pod::record_key)
                .collect();
            for key in expired.creating.extract_if(.., |key| {
                existing.contains(key.as_str()) || self.departed.contains_key(key)
            }) {
                self.first_seen.insert(key, Instant::now());
            }
        }
        Ok(expired)
    }

    pub fn void(&self, expired: &Expired) -> HashSet<String> {
        self.departed.keys().chain(&expired.creating).chain(&expired.deleting).cloned().collect()
    }

    /// Reports what has expired and forgets what has left the ledger, once `status` is written.
    pub fn settle<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        expired: Expired,
        status: &WorkloadSpreadStatus,
        next: &mut Next,
    ) {
        if !expired.creating.is_empty() && !expired.may_have_pods {
            pass.publish(Note::creates_expired(expired.creating.len()));
        }
        if !expired.deleting.is_empty() {
            pass.publish(Note::deletes_expired(&expired.deleting));
        }
        let keys: HashSet<_> = status.record_keys().collect();
        self.first_seen = self.first_seen.drain().filter(|(key, _)| keys.contains(key)).collect();
        // The watch of pods can be ahead of that of spreads, which has yet to bring their records.
        let is_recent = |(_, since): &(String, Instant)| since.elapsed() < WATCH_SILENCE;
        self.departed = self.departed.drain().filter(is_recent).collect();
        // Some may have been given more time. Those that arrived during this pass wake the next.
        for key in keys {
            self.is_over(key, RECORD_LIFETIME, next);
        }
    }

    fn is_over(&mut self, key: &str, lifetime: Duration, next: &mut Next) -> bool {
        let end = *self.first_seen.entry(key.into()).or_insert_with(Instant::now) + lifetime;
        let over = end <= Instant::now();
        if !over {
            next.by(end);
        }
        over
    }
}
