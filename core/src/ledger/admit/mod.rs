//! Deciding a batch of admissions against the ledger.
//!
//! The ledger never undercounts: each active pod is in its subset's `replicas` or has a creating
//! record. Placing by it therefore never exceeds a cap. It can overcount, because pods end and
//! creates fail without a word to us. But while fewer than N slots are held the earliest free one
//! is among the first N, so an overcount can only spoil the shape when the ledger seems to hold
//! all that the owner wants. That is when we list the pods.
//!
//! A surge's [`Replacement`] is placed as if the pod that it replaces had gone. In that pod's subset
//! the two share one slot, and otherwise each holds its own.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus, to_i32},
    ledger,
    objects::{Kind, Pod, Replacement, Workload},
    placement::{
        Barriers, Need, Openings, Placement, cost,
        explain::explain,
        openings,
        ordinal::{self, Ordinals},
        surge::Predecessors,
    },
    spread::{Cap, Layout, Spread},
    timers::{RECORD_LIFETIME, USUAL_CREATE},
};

/// Up to this many pods, one page of a list, a list is cheap enough to take on a mere hint.
pub const CHEAP_LIST: u64 = 500;

/// How the key of a record begins whose pod is in no subset. Such a record holds no slot. It stands
/// in the last subset's entry, where a process that does not know it merely overcounts.
const UNPLACED: &str = "unplaced-";

/// How the key of a replacement's record begins. The name of the pod that it replaces follows.
const REPLACES: &str = "replaces/";

/// The key of a new pod's record, given one that no other request has.
pub fn record_key(pod: &Pod, unique: String) -> String {
    match pod.replaces() {
        Some(mark) => format!("{REPLACES}{}/{unique}", mark.pod),
        None => unique,
    }
}

/// The name of the pod that the pod of this record replaces.
fn replaced_by(key: &str) -> Option<&str> {
    Some(key.trim_start_matches(UNPLACED).strip_prefix(REPLACES)?.rsplit_once('/')?.0)
}

/// A new pod.
#[derive(Clone, Copy, Debug)]
pub struct Create<'a> {
    /// Unique to this request. A name would not be: names are reused.
    pub key: &'a str,
    pub dry_run: bool,
    /// The number that ends its name, if a StatefulSet makes it.
    pub ordinal: Option<u64>,
    /// The subsets that it cannot run in.
    pub barriers: &'a Barriers,
    /// Its mark, if a surge makes it and not its owner.
    pub replaces: Option<&'a Replacement>,
}

/// The new pods of one owner, and what is known about it.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub revision: &'a str,
    /// Of the pods' direct owner.
    pub kind: &'a Kind,
    /// Read after the requests arrived.
    pub owner: &'a Workload,
    /// Whether `owner` is the target, standing in for several owners that share this revision.
    pub indirect: bool,
    pub creates: &'a [Create<'a>],
    /// A CloneSet's [`template_revision`](crate::placement::surge::template_revision) of them all.
    pub template: Option<&'a str>,
    /// Whether the pods were listed a moment ago, so that a mere hint is worth no further list.
    pub has_just_listed: bool,
    /// Whether the pod would be its workload's only one. It need only be known if a probe is allowed.
    pub is_only_pod: bool,
    pub now: Timestamp,
}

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

struct Held {
    /// By subset.
    slots: Vec<u64>,
    /// The records among them that a list found no pod for.
    unseen: Vec<String>,
}

impl Batch<'_> {
    /// Places each pod and records it in `status`, which starts as the spread's.
    pub fn place(
        &self,
        status: &mut WorkloadSpreadStatus,
        list: Option<PodList<'_>>,
    ) -> Result<Vec<Placement>, Need> {
        if self.layout.is_paused && !self.creates.iter().any(|one| one.barriers.needs_subset()) {
            let cost = cost::applies_to(self.kind).then(|| cost::of_unplaced(self.layout));
            return Ok(vec![Placement::paused(cost); self.creates.len()]);
        }
        let mut openings = Openings::of(self.layout, status, self.revision);
        let allowed = openings.clone();
        let placements = match self.layout.target.kind.is_ordinal() {
            true => self.place_by_ordinal(&mut openings, list),
            false => self.place_by_ledger(status, &mut openings, list),
        }?;
        for (i, subset) in self.layout.subsets.iter().enumerate() {
            if allowed.is_open(i) && !openings.is_open(i) {
                openings::record_probe(status, self.revision, &subset.name, self.now);
            }
        }
        Ok(placements)
    }

    /// Places one pod by `decide`, and uses up the probe of the subset that it goes to.
    ///
    /// A workload's only pod is no probe, unless it has nowhere else to go.
    fn place_one(
        &self,
        create: &Create<'_>,
        openings: &mut Openings<'_>,
        decide: impl Fn(&Openings<'_>) -> Result<Placement, Need>,
    ) -> Result<Placement, Need> {
        let mut placement = decide(openings)?;
        if self.is_only_pod && openings.allows_a_probe() {
            let closed = openings.with_probes(|_| false);
            let careful = decide(&closed)?;
            if !closed.is_dead_end(careful.subset) {
                placement = careful;
            }
        }
        match placement.subset {
            Some(subset) if !create.dry_run => openings.take_probe(subset),
            Some(_) => {}
            None => placement.keeps_off = openings.keeps_off(),
        }
        Ok(placement)
    }

    fn place_by_ordinal(
        &self,
        openings: &mut Openings<'_>,
        list: Option<PodList<'_>>,
    ) -> Result<Vec<Placement>, Need> {
        let Self { spread, layout, owner, .. } = *self;
        if list.is_none() && !ordinal::is_settled(spread, owner) {
            return Err(Need::Look);
        }
        let pods = list.map(|list| Vec::from_iter(list.pods));
        let set = Ordinals { spread, layout, owner, pods: pods.as_deref() };
        let place = |create: &Create<'_>| {
            self.place_one(create, openings, |openings| {
                ordinal::place(set, create.ordinal, openings, create.barriers)
            })
        };
        self.creates.iter().map(place).collect()
    }

    fn place_by_ledger(
        &self,
        status: &mut WorkloadSpreadStatus,
        openings: &mut Openings<'_>,
        list: Option<PodList<'_>>,
    ) -> Result<Vec<Placement>, Need> {
        let Self { layout, template, has_just_listed, .. } = *self;
        let known = status.versioned_subset_statuses.get(self.revision);
        let mut entries = ledger::align(self.layout, known.cloned().unwrap_or_default());
        // An earlier write of this very batch may have landed although it reported failure.
        let own: HashSet<_> = self.creates.iter().map(|create| create.key).collect();
        for entry in &mut entries {
            entry.creating_pods.retain(|key, _| !own.contains(key.trim_start_matches(UNPLACED)));
        }
        // Only its pods tell how many of each revision a CloneSet has.
        let needs_revisions =
            template.is_some() && (0..entries.len()).any(|i| openings.is_blocked(i));
        let needs_pods = needs_revisions || self.creates.iter().any(|one| one.replaces.is_some());
        let Held { slots: mut held, unseen } = match list {
            Some(list) => self.observe(&mut entries, list)?,
            None if needs_pods || self.doubts(&entries, known.is_some()) => {
                return Err(Need::Look);
            }
            None if !has_just_listed && self.is_hinted(&entries) => return Err(Need::Look),
            None => Held {
                slots: entries.iter().map(SubsetStatus::occupancy).collect(),
                unseen: Vec::new(),
            },
        };

        let predecessors = list.zip(template).map(|(list, template)| {
            let siblings = list.pods.iter().filter(|pod| pod.is_owned_by(&self.owner.uid));
            Predecessors::new(&self.spread.id.name, self.layout, template, siblings)
        });
        let predecessors = predecessors.unwrap_or_default();
        let mut stamps = stamps(&entries, self.now);
        let mut placements = Vec::with_capacity(self.creates.len());
        for create in self.creates {
            let barriers = create.barriers;
            let vacated =
                create.replaces.zip(list).and_then(|(mark, list)| self.subset_of(&mark.pod, list));
            vacated.inspect(|&subset| held[subset] = held[subset].saturating_sub(1));
            let placement = self.place_one(create, openings, |openings| {
                let avoids = create.replaces.iter().flat_map(|mark| &mark.avoids);
                let avoids = avoids.filter_map(|name| layout.position(name));
                let left = avoids.fold(Cow::Borrowed(openings), |left, subset| {
                    Cow::Owned(left.without(subset, self.now))
                });
                let subset = predecessors.choose(layout, &held, self.owner.size, &left, barriers);
                let mut reason =
                    explain(layout, &predecessors.own(&held), openings, barriers, subset);
                reason.extend(create.replaces.map(|mark| format!("; it replaced {}", mark.pod)));
                Ok(Placement { subset, reason, ..Placement::default() })
            })?;
            let subset = placement.subset;
            if subset.is_none() && list.is_none() {
                return Err(Need::Look);
            }
            let record = match (subset, list) {
                (Some(_), _) => Some(create.key.to_owned()),
                (None, Some(list)) if !create.dry_run && !unseen.is_empty() => {
                    if !self.may_pass_over(&unseen, list) {
                        return Err(Need::Time(unseen));
                    }
                    Some(format!("{UNPLACED}{}", create.key))
                }
                (None, _) => None,
            };
            let cost = match subset {
                Some(subset)
                    if self.layout.balance.is_none() && self.is_beyond_count(subset, &held) =>
                {
                    cost::of_surplus(subset)
                }
                Some(subset) => cost::of_slot(self.layout, subset, held[subset] + 1),
                None => cost::of_unplaced(self.layout),
            };
            let cost = cost::applies_to(self.kind).then_some(cost);
            placements.push(Placement { record: record.clone(), cost, ..placement });
            if !create.dry_run
                && let Some(record) = record
            {
                subset.into_iter().for_each(|subset| held[subset] += 1);
                let entry = subset.unwrap_or(entries.len() - 1);
                entries[entry].creating_pods.insert(record, stamps());
            }
            if let Some(vacated) = vacated.filter(|_| create.dry_run || subset != vacated) {
                held[vacated] += 1;
            }
        }

        if self.real_creates() > 0 {
            ledger::set_missing(self.layout, &mut entries, self.owner.size);
            status.versioned_subset_statuses.insert(self.revision.to_owned(), entries);
        }
        Ok(placements)
    }

    /// Whether a pod may start unplaced, which it stays for life, while records that may be dead
    /// hold the last slots.
    ///
    /// Pods and records together are within the owner's desired replicas, so its shape has a pod
    /// outside, and its last creates will prove those records dead. That takes a record of this pod.
    fn may_pass_over(&self, unseen: &[String], list: PodList<'_>) -> bool {
        let knows_size = !self.layout.is_filtered() && self.owner.wants != Workload::UNBOUNDED;
        knows_size && unseen.iter().any(|key| list.unseen_for.get(key) >= Some(&USUAL_CREATE))
    }

    /// Whether a further pod, which a fallback, a volume or a surge has sent there, is surplus.
    fn is_beyond_count(&self, subset: usize, held: &[u64]) -> bool {
        matches!(self.layout.sequence.limits()[subset].cap, Cap::Count(cap) if held[subset] >= cap)
    }

    /// The subset of the active pod with this name.
    fn subset_of(&self, name: &str, list: PodList<'_>) -> Option<usize> {
        let pod = list.pods.iter().find(|pod| pod.id.name == name && pod.is_active())?;
        self.layout.subset_of(&self.spread.id.name, pod)
    }

    fn real_creates(&self) -> u64 {
        self.creates.iter().filter(|create| !create.dry_run).count() as u64
    }

    /// Whether the ledger alone might put a pod in the wrong place.
    fn doubts(&self, entries: &[SubsetStatus], known: bool) -> bool {
        let total: u64 = entries.iter().map(SubsetStatus::occupancy).sum();
        // A revision that is new to the ledger may have pods already. An owner that someone made
        // by hand may even be adopting orphans, which its status does not show yet.
        let may_have_pods = self.owner.counted > 0 || self.owner.owner.is_none();
        let uncounted = !self.spread.is_counted() || (!known && may_have_pods);
        uncounted || total + self.real_creates() > self.owner.wants
    }

    /// Whether a slot may have come free, or pods that are in no subset may hide an overcount.
    fn is_hinted(&self, entries: &[SubsetStatus]) -> bool {
        let total: u64 = entries.iter().map(SubsetStatus::occupancy).sum();
        let hinted = self.owner.counted > total
            || self.owner.wants == Workload::UNBOUNDED
            || entries.iter().any(|entry| !entry.deleting_pods.is_empty());
        hinted && total <= CHEAP_LIST
    }

    /// The slots that each subset really holds. Corrects the counts, which spares other replicas a
    /// list, and drops the records that are proven dead.
    ///
    /// It keeps the records of live pods. The controller's cache may be older than this list, and
    /// its next recount would then lose those pods.
    fn observe(&self, entries: &mut [SubsetStatus], list: PodList<'_>) -> Result<Held, Need> {
        let mut live = vec![0; entries.len()];
        let mut active = HashSet::new();
        let mut siblings = 0;
        let mut seen = HashMap::new();
        let is_sibling = |pod: &&Pod| {
            pod.is_owned_by(&self.owner.uid)
                || (self.indirect && pod.owned && pod.subset_in(&self.spread.id.name).is_some())
        };
        for pod in list.pods.iter().filter(is_sibling) {
            // The owner may have begun its creates before a replacement joined it.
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
        Ok(Held { slots: held.collect(), unseen })
    }

    /// How many of the unseen records, oldest first, belong to creates that must have been refused.
    ///
    /// A list cannot tell a refused create from one in flight. But an owner asks for no more pods
    /// than it wants, and awaits one round of creates before the next, so as many records as
    /// exceed its desired replicas are dead, and they are the oldest. An owner that is not settled may
    /// be acting on a larger size, so only their age tells that its records are dead.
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

/// Times for new records, each later than all before it, so that their order survives replicas
/// whose clocks differ.
fn stamps(entries: &[SubsetStatus], now: Timestamp) -> impl FnMut() -> MicroTime + use<> {
    let records = entries.iter().flat_map(|entry| entry.creating_pods.values());
    let mut last = records.map(|stamp| stamp.0).fold(whole_micros(now), Timestamp::max);
    move || {
        last = last.checked_add(SignedDuration::from_micros(1)).unwrap_or(last);
        MicroTime(last)
    }
}

/// Cuts a time to what the status stores.
fn whole_micros(time: Timestamp) -> Timestamp {
    Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time)
}

/// Notes that the deletion or eviction of a pod was admitted.
///
/// Either can still be refused, so the record frees nothing. It makes the next create list the pods.
pub fn record_deletion(spread: &str, status: &mut WorkloadSpreadStatus, pod: &Pod, now: Timestamp) {
    let revisions = &mut status.versioned_subset_statuses;
    // Under a CronJob, that is the name of its Job.
    let job = pod.owner.as_ref().map(|owner| &owner.target);
    let job = job.filter(|job| job.kind == Kind::Job && revisions.contains_key(&job.name));
    let entries =
        revisions.get_mut(job.map_or(pod.revision(), |job| &job.name)).into_iter().flatten();
    for entry in entries.filter(|entry| Some(entry.name.as_str()) == pod.subset_in(spread)) {
        // No more pods can be going than there are.
        if (entry.deleting_pods.len() as u64) < entry.occupancy() {
            entry.deleting_pods.entry(pod.id.name.clone()).or_insert(MicroTime(whole_micros(now)));
        }
    }
}

#[cfg(test)]
mod tests;
