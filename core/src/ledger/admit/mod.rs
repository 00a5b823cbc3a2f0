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

mod list;
mod records;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, collections::HashSet};

use jiff::Timestamp;

use self::{
    list::Occupancy,
    records::{UNPLACED, stamps},
};
pub use self::{
    list::PodList,
    records::{earlier_key, record_deletion, record_key},
};
use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus},
    ledger,
    objects::{Kind, Replacement, Workload},
    placement::{
        Barriers, Need, Openings, Placement,
        clone_set::Predecessors,
        cost,
        explain::explain,
        openings,
        ordinal::{self, Ordinals},
    },
    spread::{Cap, Layout, Spread},
    timers::USUAL_CREATE,
};

/// A list of up to this many pods is cheap enough to make on a mere hint of a change.
pub const CHEAP_LIST: u64 = 500;

/// A new pod.
#[derive(Clone, Copy, Debug)]
pub struct Create<'a> {
    /// The key of its record, which is unique to this request. A name would not do, as names are reused.
    pub key: &'a str,
    pub dry_run: bool,
    /// The number that ends its name, if a StatefulSet makes it.
    pub ordinal: Option<u64>,
    /// The subsets that it cannot run in.
    pub barriers: &'a Barriers,
    /// The pod's replacement mark, if a surge creates the pod and its owner does not.
    pub replaces: Option<&'a Replacement>,
}

/// The new pods of one owner, and what is known about it.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub revision: &'a str,
    /// The kind of the pods' direct owner.
    pub kind: &'a Kind,
    /// The owner, which must have been read after the requests arrived.
    pub owner: &'a Workload,
    /// Whether `owner` is the target, standing in for several owners that share this revision.
    pub indirect: bool,
    pub creates: &'a [Create<'a>],
    /// A CloneSet's [`template_revision`](crate::placement::clone_set::template_revision), which all the pods share.
    pub template: Option<&'a str>,
    /// Whether the pods were listed a moment ago, so that a mere hint does not justify another list.
    pub has_just_listed: bool,
    /// Whether the pod would be its workload's only one. It need only be known if a probe is allowed.
    pub is_only_pod: bool,
    pub now: Timestamp,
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
        let placements = if self.layout.target.kind.is_ordinal() {
            self.place_by_ordinal(&mut openings, list)?
        } else {
            self.place_by_ledger(status, &mut openings, list)?
        };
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
            let without_probe = decide(&closed)?;
            if !closed.is_dead_end(without_probe.subset) {
                placement = without_probe;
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
            return Err(Need::PodList);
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
        let Occupancy { slots: mut held, unseen } = match list {
            Some(list) => self.observe(&mut entries, list)?,
            None if needs_pods || self.is_in_doubt(&entries, known.is_some()) => {
                return Err(Need::PodList);
            }
            None if !has_just_listed && self.hints_at_change(&entries) => {
                return Err(Need::PodList);
            }
            None => Occupancy {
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
            if let Some(vacated) = vacated {
                held[vacated] = held[vacated].saturating_sub(1);
            }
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
                return Err(Need::PodList);
            }
            let record = match (subset, list) {
                (Some(_), _) => Some(create.key.to_owned()),
                (None, Some(list)) if !create.dry_run && !unseen.is_empty() => {
                    if !self.may_start_unplaced(&unseen, list) {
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
                if let Some(subset) = subset {
                    held[subset] += 1;
                }
                let entry = subset.unwrap_or(entries.len() - 1);
                entries[entry].creating_pods.insert(record, stamps());
            }
            // The old pod still holds its slot, unless the two now share that slot.
            if let Some(vacated) = vacated
                && (create.dry_run || subset != Some(vacated))
            {
                held[vacated] += 1;
            }
        }

        if self.real_creates() > 0 {
            ledger::set_missing(self.layout, &mut entries, self.owner.size);
            status.versioned_subset_statuses.insert(self.revision.to_owned(), entries);
        }
        Ok(placements)
    }

    /// Whether a pod may start unplaced although records that may be dead hold the last slots. Such
    /// a pod stays unplaced for life, so it first waits a usual create for those records' pods.
    ///
    /// Here the pods and records together do not exceed the owner's desired replicas. So the full
    /// shape has an unplaced pod anyway, and the owner's last creates will prove any dead records
    /// dead. That proof counts every create, so this pod gets a record although it has no subset.
    fn may_start_unplaced(&self, unseen: &[String], list: PodList<'_>) -> bool {
        let knows_size = !self.layout.is_filtered() && self.owner.wants != Workload::UNBOUNDED;
        knows_size && unseen.iter().any(|key| list.unseen_for.get(key) >= Some(&USUAL_CREATE))
    }

    /// Whether a further pod would exceed the subset's count. A fallback, a volume or a surge can
    /// send a pod to a full subset.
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
    fn is_in_doubt(&self, entries: &[SubsetStatus], is_known_revision: bool) -> bool {
        let total: u64 = entries.iter().map(SubsetStatus::occupancy).sum();
        // A revision that is new to the ledger may have pods already. An owner that someone made
        // by hand may even be adopting orphans, which its status does not show yet.
        let may_have_pods = self.owner.counted > 0 || self.owner.owner.is_none();
        let uncounted = !self.spread.is_counted() || (!is_known_revision && may_have_pods);
        // Until such a ReplicaSet has reported its pods, the controller may have counted it without the
        // orphans that it adopts.
        let may_be_adopting =
            *self.kind == Kind::ReplicaSet && self.owner.owner.is_none() && self.owner.counted == 0;
        uncounted || may_be_adopting || total + self.real_creates() > self.owner.wants
    }

    /// Whether a slot may have come free, or pods that are in no subset may hide an overcount.
    fn hints_at_change(&self, entries: &[SubsetStatus]) -> bool {
        let total: u64 = entries.iter().map(SubsetStatus::occupancy).sum();
        let hinted = self.owner.counted > total
            || self.owner.wants == Workload::UNBOUNDED
            || entries.iter().any(|entry| !entry.deleting_pods.is_empty());
        hinted && total <= CHEAP_LIST
    }
}
