//! Checking the ledger against a list of the owner's pods.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{
    Batch,
    records::{UNPLACED, replaced_by},
};
use crate::{
    api::{SubsetStatus, to_i32},
    objects::Pod,
    placement::Need,
    timers::RECORD_LIFETIME,
};

/// What a list of pods found.
#[derive(Clone, Copy, Debug)]
pub struct PodList<'a> {
    /// The owner's pods, listed after the spread was read.
    pub pods: &'a [Pod],
    /// How long each record had been known to lack its pod when the list began.
    pub unseen_for: &'a HashMap<String, Duration>,
}

impl PodList<'_> {
    fn has_expired(&self, key: &str) -> bool {
        self.unseen_for.get(key) >= Some(&RECORD_LIFETIME)
    }
}

pub(super) struct Occupancy {
    /// How many slots each subset holds.
    pub slots: Vec<u64>,
    /// The keys of the remaining records for which the list had no pod.
    pub unseen: Vec<String>,
}

impl Batch<'_> {
    /// Returns the slots that each subset really holds. Corrects the counts, which saves other replicas
    /// a list, and drops the records that are proven dead.
    ///
    /// It keeps the records of live pods. The controller's cache may be older than this list, and
    /// its next recount would then lose those pods.
    pub(super) fn observe(
        &self,
        entries: &mut [SubsetStatus],
        list: PodList<'_>,
    ) -> Result<Occupancy, Need> {
        let mut live = vec![0; entries.len()];
        let mut active = HashSet::new();
        let mut siblings = 0;
        let mut seen = HashMap::new();
        let is_sibling = |pod: &&Pod| {
            pod.is_owned_by(&self.owner.uid)
                || (self.indirect && pod.owned && pod.subset_in(&self.spread.id.name).is_some())
        };
        for pod in list.pods.iter().filter(is_sibling) {
            // A replacement is not counted, because the owner may have begun its creates before the
            // replacement joined it.
            siblings += u64::from(pod.is_active() && pod.replacement.is_none());
            active.extend(pod.is_active().then_some(&pod.id.name));
            if entries.iter().any(|entry| entry.creating_pods.contains_key(pod.record_key())) {
                seen.insert(pod.record_key(), pod.is_active());
            } else if pod.is_active()
                && self.layout.revision_of(pod) == self.revision
                && let Some(subset) = self.layout.subset_of(&self.spread.id.name, pod)
                && pod.replaces().is_none_or(|mark| self.subset_of(&mark.pod, list) != Some(subset))
            {
                live[subset] += 1;
            }
        }

        let records = entries.iter().flat_map(|entry| &entry.creating_pods);
        let mut unseen: Vec<_> =
            records.filter(|(key, _)| !seen.contains_key(key.as_str())).collect();
        unseen.sort_by_key(|(_, stamp)| stamp.0);
        // No owner awaits the create of a replacement, so only its age proves such a record dead.
        let (mut surging, mut unseen): (Vec<_>, Vec<_>) = unseen
            .into_iter()
            .map(|(key, _)| key.clone())
            .partition(|key| replaced_by(key).is_some());
        let refused = self.refused(&unseen, siblings, list)?;
        let mut dead: HashSet<_> = unseen.drain(..refused).collect();
        dead.extend(surging.extract_if(.., |key| list.has_expired(key)));
        unseen.extend(surging);
        dead.extend(seen.iter().filter(|(_, active)| !**active).map(|(key, _)| key.to_string()));
        let held = entries.iter_mut().zip(live).enumerate().map(|(subset, (entry, live))| {
            entry.creating_pods.retain(|key, _| !dead.contains(key));
            entry.deleting_pods.retain(|name, _| active.contains(name));
            entry.replicas = to_i32(live);
            let holds_slot = |key: &&String| {
                !key.starts_with(UNPLACED)
                    && replaced_by(key).is_none_or(|old| self.subset_of(old, list) != Some(subset))
            };
            live + entry.creating_pods.keys().filter(holds_slot).count() as u64
        });
        Ok(Occupancy { slots: held.collect(), unseen })
    }

    /// How many of the unseen records, oldest first, belong to creates that must have been refused.
    ///
    /// A list cannot tell a refused create from one in flight. But an owner asks for no more pods
    /// than it wants, and awaits one round of creates before the next, so as many records as
    /// exceed its desired replicas are dead, and they are the oldest. An owner that is not settled may
    /// still be acting on a larger size. Only age then proves its records dead.
    fn refused(&self, unseen: &[String], active: u64, list: PodList<'_>) -> Result<usize, Need> {
        let expired = unseen.iter().take_while(|key| list.has_expired(key)).count();
        let own = self.creates.iter().filter(|one| !one.dry_run && one.replaces.is_none()).count();
        if own == 0 && self.creates.iter().any(|one| one.replaces.is_some()) {
            return Ok(expired);
        }
        let claimed = active + (unseen.len() + own) as u64;
        let excess = unseen.len().min(claimed.saturating_sub(self.owner.wants) as usize);
        if self.owner.settled || excess <= expired {
            Ok(excess.max(expired))
        } else {
            Err(Need::Time(unseen.to_vec()))
        }
    }
}
