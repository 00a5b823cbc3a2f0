//! Placing the pods of one group, after the reads that the rules of [`admit`] ask for.
//!
//! Most groups need no read. If a closed subset may be probed, we first find out whether the pod
//! would be its workload's only one. If the ledger is in doubt, we list the owner's pods.
//!
//! [`admit`]: crate::ledger::admit

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use kube_core::Selector;
use serde_json::Value;

use super::{
    Admission, Error, Failure, ListPurpose, Memory, Observed, Request, Response, Snapshot, Step,
    batch::Pending,
    group::{Group, OwnerRead},
    volumes,
};
use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus},
    ledger::admit::{Batch, Create, PodList},
    objects::{Kind, Pod, Workload},
    placement::{Need, Openings, Placement},
    timers::USUAL_CREATE,
};

/// A list of pods counts as recent for this many times as long as it took.
const RECENT_LIST_FACTOR: u32 = 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Placing {
    /// Reading the spread's target, for its selector.
    ReadingTarget,
    /// Listing the target's pods. If its selector is unknown, the list has the whole namespace.
    ListingSiblings {
        selects_all: bool,
    },
    ListingPods(Listing),
    RereadingOwner(Listing, OwnerRead),
}

/// A list of the owner's pods, and what was known when it began.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    is_only_pod: bool,
    started: Instant,
    record_ages: HashMap<String, Duration>,
    /// Empty until the list has arrived.
    pods: Vec<Pod>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum GroupOutcome {
    /// The placements are in the order of the group's members. The rest is of their owner.
    Placed {
        placements: Vec<Placement>,
        selector: Arc<Selector>,
        template: Option<Arc<Value>>,
    },
    Waiting(Need),
    Refused(Error),
}

/// Places one group, and records its pods in `status`.
pub struct Placer<'a> {
    pub memory: &'a mut Memory,
    pub pending: &'a mut Pending,
    pub observed: &'a Observed<'a>,
    pub group: &'a Group,
    pub base: &'a Snapshot,
    pub status: &'a mut WorkloadSpreadStatus,
}

type Next = Step<Placing, GroupOutcome>;

impl Placer<'_> {
    pub fn start(mut self) -> Next {
        let layout = &self.base.layout;
        let may_probe = Openings::of(layout, self.status, &self.group.revision).allows_a_probe();
        let makes_several =
            |owner: &Workload| (2..Workload::UNBOUNDED).contains(&owner.wants) && !owner.ordered;
        if may_probe && self.owner().is_some_and(|owner| !makes_several(owner)) {
            Step::Continue(Placing::ReadingTarget, Request::ReadWorkload(layout.target.clone()))
        } else {
            self.place_by_ledger(false)
        }
    }

    pub fn step(mut self, placing: Placing, response: Response) -> Result<Next, Failure> {
        Ok(match placing {
            Placing::ReadingTarget => match response.workload()? {
                Some(target) => {
                    let selects_all = target.workload.selector.selects_all();
                    let (of, purpose) = (Box::new(target.workload), ListPurpose::FindSiblings);
                    let request = Request::ListPods { of, purpose };
                    Step::Continue(Placing::ListingSiblings { selects_all }, request)
                }
                None => self.place_by_ledger(true),
            },
            Placing::ListingSiblings { selects_all } => {
                let spread = &self.base.spread.id.name;
                let is_sibling = |pod: &Pod| !selects_all || pod.subset_in(spread).is_some();
                let has_sibling =
                    response.pods()?.iter().any(|pod| pod.is_active() && is_sibling(pod));
                self.place_by_ledger(!has_sibling)
            }
            Placing::ListingPods(listing) => {
                let listing = Listing { pods: response.pods()?, ..listing };
                let is_ordinal = self.base.layout.target.kind.is_ordinal();
                if is_ordinal || !self.unseen_records(&listing.pods).is_empty() {
                    // The rules compare the pods and records with the owner's size. That size must
                    // be read last, or it could be from before a scale-up that made some of them.
                    let (read, request) = OwnerRead::start(self.group);
                    Step::Continue(Placing::RereadingOwner(listing, read), request)
                } else {
                    Step::Finish(self.place_by_list(&listing))
                }
            }
            Placing::RereadingOwner(listing, read) => {
                match read.step(response, self.group, self.pending)? {
                    Step::Continue(read, request) => {
                        Step::Continue(Placing::RereadingOwner(listing, read), request)
                    }
                    Step::Finish(()) => Step::Finish(self.place_by_list(&listing)),
                }
            }
        })
    }

    fn owner(&self) -> Option<&Workload> {
        self.pending.owners.get(&self.group.owner.uid).map(|found| &found.workload)
    }

    /// Places the pods by the ledger alone if that is safe, and otherwise lists the pods if it may.
    fn place_by_ledger(&mut self, is_only_pod: bool) -> Next {
        let outcome = self.decide(is_only_pod, None);
        let must_list = outcome == GroupOutcome::Waiting(Need::PodList) && self.pending.may_list;
        match self.owner() {
            Some(owner) if must_list => {
                let started = self.observed.instant;
                let record_ages = self.memory.records.ages(started);
                let listing = Listing { is_only_pod, started, record_ages, pods: Vec::new() };
                let purpose = match self.group.template_revision {
                    Some(_) => ListPurpose::CheckLedgerWithWholePods,
                    None => ListPurpose::CheckLedger,
                };
                let request = Request::ListPods { of: Box::new(owner.clone()), purpose };
                Step::Continue(Placing::ListingPods(listing), request)
            }
            _ => Step::Finish(outcome),
        }
    }

    fn place_by_list(&mut self, listing: &Listing) -> GroupOutcome {
        let now = self.observed.instant;
        self.memory.list_recent_until = now + (now - listing.started) * RECENT_LIST_FACTOR;
        let unseen = self.unseen_records(&listing.pods);
        let list = PodList { pods: &listing.pods, unseen_for: &listing.record_ages };
        let outcome = self.decide(listing.is_only_pod, Some(list));

        // The records that the rules have dropped stay dead, even if this attempt's write fails.
        // That excludes the group's own records from an earlier attempt, which are merely rewritten.
        let kept: HashSet<_> = self.status.record_keys().collect();
        let is_own =
            |key: &str| members(self.group, self.pending).any(|one| key.ends_with(&one.new.key));
        let dead = unseen.into_iter().filter(|key| !kept.contains(key) && !is_own(key));
        self.memory.records.dead.extend(dead);

        // A resized ReplicaSet reports its new size only once its creates have ended, so waiting for
        // that report is of no use. Its pods are refused after a short wait, and it asks again.
        let is_overdue = |key| listing.record_ages.get(key) >= Some(&USUAL_CREATE);
        match &outcome {
            GroupOutcome::Waiting(Need::Time(keys))
                if self.is_resized_replica_set() && keys.iter().any(is_overdue) =>
            {
                GroupOutcome::Refused(Error::OwnerResized)
            }
            _ => outcome,
        }
    }

    /// The keys of the revision's creating records that belong to none of these pods.
    fn unseen_records(&self, pods: &[Pod]) -> Vec<String> {
        let listed: HashSet<_> = pods.iter().map(Pod::record_key).collect();
        let entries = self.status.versioned_subset_statuses.get(&self.group.revision);
        let records = entries.into_iter().flatten().flat_map(|entry| entry.creating_pods.keys());
        records.filter(|key| !listed.contains(key.as_str())).cloned().collect()
    }

    fn is_resized_replica_set(&self) -> bool {
        self.group.owner.target.kind == Kind::ReplicaSet
            && self.group.stand_in.is_none()
            && self.owner().is_some_and(|owner| !owner.settled)
    }

    fn decide(&mut self, is_only_pod: bool, list: Option<PodList<'_>>) -> GroupOutcome {
        let (group, Snapshot { spread, layout }) = (self.group, self.base);
        let (target, layout) = (&group.owner.target, &*layout.for_pods(group.uninterruptible));
        let Some(found) = self.pending.owners.get(&group.owner.uid) else {
            return GroupOutcome::Refused(Error::NoOwner(target.clone()));
        };
        let owner = &found.workload;
        let has_left = owner.owner.as_ref().is_none_or(|parent| parent.target != layout.target);
        if *target != layout.target && !layout.target.kind.is_custom() && has_left {
            return GroupOutcome::Refused(Error::Moved);
        }
        let members = members(group, self.pending);
        let barriers = volumes::barriers(layout, members.clone().map(|member| &member.volumes));
        let creates = members.zip(&barriers).map(|(Admission { new, .. }, barriers)| Create {
            key: &new.key,
            dry_run: new.dry_run,
            ordinal: new.pod.ordinal(),
            replaces: new.pod.replaces(),
            barriers,
        });
        let batch = Batch {
            spread,
            layout,
            revision: &group.revision,
            kind: &target.kind,
            owner,
            indirect: group.stand_in.is_some(),
            creates: &Vec::from_iter(creates),
            template: group.template_revision.as_deref(),
            has_just_listed: self.observed.instant < self.memory.list_recent_until,
            is_only_pod,
            now: self.observed.now,
        };
        let placed = batch.place(self.status, list);
        // A StatefulSet's pods need no write, and so gain nothing from a batch.
        let knows_lack = owner.wants != Workload::UNBOUNDED && !layout.target.kind.is_ordinal();
        let entries = self.status.versioned_subset_statuses.get(&group.revision);
        let held: u64 = entries.into_iter().flatten().map(SubsetStatus::occupancy).sum();
        self.memory.pace.lacking = if knows_lack { owner.wants.saturating_sub(held) } else { 0 };
        match placed {
            Ok(placements) => GroupOutcome::Placed {
                placements,
                selector: Arc::new(owner.selector.clone()),
                template: found.template.clone(),
            },
            Err(need) => GroupOutcome::Waiting(need),
        }
    }
}

fn members<'a>(
    group: &'a Group,
    pending: &'a Pending,
) -> impl Iterator<Item = &'a Admission> + Clone {
    group.members.iter().map(|&position| &pending.admissions[position])
}
