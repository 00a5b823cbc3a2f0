//! Replacing the ledger's records with what the controller has seen.
//!
//! The pods may come from a cache that lags, as long as it never moves backwards. A creating
//! record goes in the same write that counts its pod, so the ledger never undercounts.

mod ranks;
mod rescheduling;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use jiff::Timestamp;

pub use self::rescheduling::Circumstances;
use self::{ranks::Ranker, rescheduling::Rescheduler};
use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus, to_i32},
    ledger,
    objects::{Pod, UNVERSIONED, Workload},
    spread::{Policy, Spread},
};

/// What the controller knows of one spread.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot<'a> {
    pub spread: &'a Spread,
    pub policy: &'a Policy,
    /// The target's declared size.
    pub size: u64,
    /// The direct owners of the target's pods.
    pub owners: &'a [&'a Workload],
    /// Their pods that pass the filter, inactive ones too.
    pub pods: &'a [&'a Pod],
    /// Records to drop: they have expired, or their pod has come and gone.
    pub void: &'a HashSet<String>,
    /// The closed or blocked subsets that a new node has become usable for.
    pub gained_node: &'a BTreeSet<usize>,
    pub now: Timestamp,
}

#[derive(Clone, Debug, Default)]
pub struct Plan<'a> {
    pub status: WorkloadSpreadStatus,
    /// Those first that the smallest scale-in would miss.
    pub costs: Vec<(&'a Pod, i32)>,
    /// Pods to delete, so that they are made again elsewhere, once the status is written.
    pub moves: Vec<&'a Pod>,
    /// The same, for pods that the pods of another revision are in the way of.
    pub detours: Vec<&'a Pod>,
    /// The pods whose cost is [`HELD_BACK`](crate::placement::cost::HELD_BACK), or must be before any of those is deleted.
    pub held_back: Vec<&'a Pod>,
    /// Active pods in no subset.
    pub unplaced: Vec<&'a Pod>,
    /// When the plan changes by itself.
    pub until: Option<Timestamp>,
}

/// The active pods of one revision.
struct Revision<'a> {
    subsets: Vec<Vec<&'a Pod>>,
    unplaced: Vec<&'a Pod>,
}

impl<'a> Revision<'a> {
    fn pods(&self) -> impl Iterator<Item = &&'a Pod> {
        self.subsets.iter().flatten().chain(&self.unplaced)
    }
}

impl<'a> Snapshot<'a> {
    pub fn recount(&self, known: &Circumstances<'_>) -> Plan<'a> {
        let revisions = self.revisions();
        let mut plan = Plan::default();
        plan.status.observed_generation = Some(self.spread.generation);
        plan.status.subset_statuses = self.count_all(&revisions);
        let seen: HashSet<_> = self.pods.iter().map(|pod| pod.record_key()).collect();
        let ledger = revisions
            .iter()
            .map(|(name, revision)| (name.to_string(), self.count(name, revision, &seen)));
        plan.status.versioned_subset_statuses = ledger.collect();
        Rescheduler::new(self, known, &revisions).run(&mut plan);

        let is_rolling =
            revisions.values().filter(|revision| revision.pods().next().is_some()).count() > 1;
        for (name, revision) in revisions {
            let entries = &plan.status.versioned_subset_statuses[name];
            let ranker = Ranker { snapshot: self, revision: &revision, entries, is_rolling };
            let (costs, until) = ranker.costs(&plan.held_back, &known.domains);
            plan.until = plan.until.into_iter().chain(until).min();
            plan.costs.extend(costs.into_iter().filter(|(pod, _)| !pod.retiring));
            // A revision whose only pods have just been deleted must not forget why.
            let is_live = !revision.unplaced.is_empty()
                || entries.iter().any(|entry| entry.occupancy() > 0)
                || (self.wants_pods(name) && entries.iter().any(SubsetStatus::is_avoided));
            if !is_live {
                plan.status.versioned_subset_statuses.remove(name);
            }
            plan.unplaced.extend(revision.unplaced);
        }
        plan.costs.sort_by_key(|(pod, cost)| pod.cost.unwrap_or(0).min(*cost));
        if self.policy.is_paused {
            (plan.costs, plan.held_back, plan.moves, plan.detours) = Default::default();
        }
        plan
    }

    fn wants_pods(&self, revision: &str) -> bool {
        let is_its_owner = |owner: &Workload| {
            revision == UNVERSIONED || self.policy.revision_made_by(owner) == revision
        };
        self.owners.iter().any(|owner| owner.wants > 0 && is_its_owner(owner))
    }

    /// Every revision that has active pods or is in the ledger.
    fn revisions(&self) -> BTreeMap<&'a str, Revision<'a>> {
        let empty = || Revision {
            subsets: vec![Vec::new(); self.policy.subsets.len()],
            unplaced: Vec::new(),
        };
        let known = self.spread.status.versioned_subset_statuses.keys();
        let mut revisions: BTreeMap<_, _> = known.map(|name| (name.as_str(), empty())).collect();
        for pod in self.pods.iter().filter(|pod| pod.is_active()) {
            let revision = revisions.entry(self.policy.revision_of(pod)).or_insert_with(empty);
            match self.policy.subset_of(&self.spread.id.name, pod) {
                Some(subset) => revision.subsets[subset].push(pod),
                None => revision.unplaced.push(pod),
            }
        }
        revisions
    }

    /// Counts all revisions together.
    fn count_all(&self, revisions: &BTreeMap<&str, Revision<'a>>) -> Vec<SubsetStatus> {
        let previous = ledger::align(self.policy, self.spread.status.subset_statuses.clone());
        let count = |(subset, SubsetStatus { name, conditions, .. }): (usize, SubsetStatus)| {
            let pods =
                revisions.values().map(|revision| revision.subsets[subset].len() as u64).sum();
            SubsetStatus { name, replicas: to_i32(pods), conditions, ..Default::default() }
        };
        let mut entries: Vec<_> = previous.into_iter().enumerate().map(count).collect();
        ledger::set_missing(self.policy, &mut entries, self.size);
        entries
    }

    fn count(
        &self,
        name: &str,
        revision: &Revision<'_>,
        seen: &HashSet<&str>,
    ) -> Vec<SubsetStatus> {
        let previous = self.spread.status.versioned_subset_statuses.get(name).cloned();
        let mut entries = ledger::align(self.policy, previous.unwrap_or_default());
        for (entry, pods) in entries.iter_mut().zip(&revision.subsets) {
            entry.replicas = to_i32(pods.len() as u64);
            entry
                .creating_pods
                .retain(|key, _| !seen.contains(key.as_str()) && !self.void.contains(key));
            if !entry.deleting_pods.is_empty() {
                let active: HashSet<_> = pods.iter().map(|pod| &pod.id.name).collect();
                entry
                    .deleting_pods
                    .retain(|name, _| active.contains(name) && !self.void.contains(name));
            }
        }
        ledger::set_missing(self.policy, &mut entries, self.size);
        entries
    }
}
