//! Replacing the ledger's records with what the controller has seen.
//!
//! The pods may come from a cache that lags, as long as it never moves backwards. A creating
//! record goes in the same write that counts its pod, so the ledger never undercounts.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use jiff::Timestamp;

use super::{Policy, adaptive, cost, ledger};
use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus},
    objects::{Pod, Spread, Workload},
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
    /// The closed subsets that a new node has become usable for.
    pub gained_node: &'a BTreeSet<usize>,
    pub now: Timestamp,
}

#[derive(Clone, Debug, Default)]
pub struct Plan<'a> {
    pub status: WorkloadSpreadStatus,
    pub costs: Vec<(&'a Pod, i32)>,
    /// Pods to delete, so that they are made again elsewhere, once the status is written.
    pub moves: Vec<&'a Pod>,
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

impl<'a> Snapshot<'a> {
    pub fn recount(&self) -> Plan<'a> {
        self.recount_sparing(|_| false)
    }

    /// As [`recount`](Self::recount). A pod that `is_spared` closes no subset and is not moved,
    /// however long it waits.
    pub fn recount_sparing(&self, is_spared: impl Fn(&Pod) -> bool) -> Plan<'a> {
        let revisions = self.revisions();
        let mut plan = Plan::default();
        plan.status.observed_generation = Some(self.spread.generation);
        self.count_all(&revisions, is_spared, &mut plan);

        let seen: HashSet<_> = self.pods.iter().map(|pod| pod.record_key()).collect();
        for (name, revision) in revisions {
            let entries = self.count(name, &revision, &seen, &plan.status.subset_statuses);
            self.rank(&revision, &entries, &mut plan);
            if !revision.unplaced.is_empty() || entries.iter().any(|entry| entry.occupancy() > 0) {
                plan.status.versioned_subset_statuses.insert(name.to_owned(), entries);
            }
            plan.unplaced.extend(revision.unplaced);
        }
        plan.costs.retain(|(pod, _)| !pod.retiring);
        plan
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
            let revision = revisions.entry(pod.revision()).or_insert_with(empty);
            match self.policy.subset_of(&self.spread.id.name, pod) {
                Some(subset) => revision.subsets[subset].push(pod),
                None => revision.unplaced.push(pod),
            }
        }
        revisions
    }

    /// Counts all revisions together, and decides which subsets are closed.
    fn count_all(
        &self,
        revisions: &BTreeMap<&str, Revision<'a>>,
        is_spared: impl Fn(&Pod) -> bool,
        plan: &mut Plan<'a>,
    ) {
        let previous = ledger::align(self.policy, self.spread.status.subset_statuses.clone());
        for (subset, previous) in previous.into_iter().enumerate() {
            let mut pods: Vec<_> =
                revisions.values().flat_map(|r| &r.subsets[subset]).copied().collect();
            let replicas = ledger::to_i32(pods.len() as u64);
            pods.retain(|pod| !is_spared(pod));
            let gained_node = self.gained_node.contains(&subset);
            let situation =
                adaptive::Situation { subset, previous: &previous, pods: &pods, gained_node };
            let verdict = adaptive::judge(self.policy, situation, self.now);
            plan.moves.extend(verdict.moves);
            plan.until = plan.until.into_iter().chain(verdict.until).min();
            plan.status.subset_statuses.push(SubsetStatus {
                name: previous.name,
                replicas,
                conditions: verdict.condition.into_iter().collect(),
                ..Default::default()
            });
        }
        ledger::set_missing(self.policy, &mut plan.status.subset_statuses, self.size);
    }

    fn count(
        &self,
        name: &str,
        revision: &Revision<'_>,
        seen: &HashSet<&str>,
        all: &[SubsetStatus],
    ) -> Vec<SubsetStatus> {
        let previous = self.spread.status.versioned_subset_statuses.get(name).cloned();
        let mut entries = ledger::align(self.policy, previous.unwrap_or_default());
        for ((entry, pods), all) in entries.iter_mut().zip(&revision.subsets).zip(all) {
            entry.replicas = ledger::to_i32(pods.len() as u64);
            entry.conditions.clone_from(&all.conditions);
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

    fn rank(&self, revision: &Revision<'a>, entries: &[SubsetStatus], plan: &mut Plan<'a>) {
        let Some(pod) = revision.subsets.iter().flatten().chain(&revision.unplaced).next() else {
            return;
        };
        let owner = self.owners.iter().find(|owner| pod.is_owned_by(&owner.uid));
        let Some(owner) = owner.filter(|_| pod.owner_kind().is_some_and(cost::applies_to)) else {
            return;
        };

        let superseded =
            self.owners.iter().any(|other| other.rollout > owner.rollout && other.wants > 0);
        let age = if superseded { cost::Age::Superseded } else { cost::Age::Latest };
        // Never less than what is there: the ranks of a scale-down in progress are right as they are.
        let size = owner.wants.max(entries.iter().map(SubsetStatus::occupancy).sum());
        let sequence = &self.policy.sequence;
        let uncapped =
            sequence.shares_closed_parts() && entries.iter().any(|e| e.closed_since().is_some());
        for (subset, (pods, entry)) in revision.subsets.iter().zip(entries).enumerate() {
            let members = cost::Members {
                subset,
                pods: pods.clone(),
                creating: entry.creating_pods.len() as u64,
                cap: sequence.cap(subset, size).filter(|_| !uncapped),
                age,
            };
            plan.costs.extend(cost::repair(self.policy, members));
        }
        let cost = cost::of_unplaced(self.policy);
        let unplaced = revision.unplaced.iter().filter(|pod| pod.cost != Some(cost));
        plan.costs.extend(unplaced.map(|pod| (*pod, cost)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::testing::{REVISION, at, entry, ledger_of, owner, pod, spread};

    fn recount(
        spread: &Spread,
        owners: &[&Workload],
        pods: &[Pod],
        void: &[&str],
    ) -> (WorkloadSpreadStatus, Vec<i32>) {
        let pods: Vec<_> = pods.iter().collect();
        let void = void.iter().map(|key| key.to_string()).collect();
        let policy = spread.in_force().unwrap();
        let gained_node = BTreeSet::new();
        let snapshot = Snapshot {
            spread,
            policy,
            size: 5,
            owners,
            pods: &pods,
            void: &void,
            gained_node: &gained_node,
            now: at(0),
        };
        let plan = snapshot.recount();
        (plan.status, plan.costs.iter().map(|(_, cost)| *cost).collect())
    }

    #[test]
    fn a_record_gives_way_to_its_pod_and_to_nothing_else_but_expiry() {
        let mut a = entry("a", 0, &["seen", "in-flight", "expired"]);
        a.deleting_pods = entry("", 0, &["seen", "gone"]).creating_pods;
        let spread = ledger_of("5 -", vec![a, entry("b", 7, &[])]);
        let (status, _) = recount(&spread, &[&owner(5)], &[pod("seen", "a")], &["expired"]);

        let [a, b] = &status.versioned_subset_statuses[REVISION][..] else { panic!("{status:?}") };
        assert_eq!((a.replicas, a.missing_replicas, b.replicas, b.missing_replicas), (1, 3, 0, -1));
        assert_eq!(Vec::from_iter(a.creating_pods.keys()), ["in-flight"]);
        assert_eq!(Vec::from_iter(a.deleting_pods.keys()), ["seen"]);
        assert_eq!(status.subset_statuses[0].missing_replicas, 4);
    }

    #[test]
    fn a_revision_without_pods_or_records_is_forgotten() {
        let spread = ledger_of("5 -", vec![entry("a", 3, &[]), entry("b", 0, &[])]);
        let ended = Pod { terminating: true, ..pod("p", "a") };
        assert!(
            recount(&spread, &[&owner(0)], &[ended], &[]).0.versioned_subset_statuses.is_empty()
        );
    }

    #[test]
    fn costs_reverse_only_while_a_newer_replica_set_wants_pods() {
        let pods = [pod("p", "a"), pod("q", "b"), pod("r", "gone")];
        let newer = |wants| Workload { uid: "newer".into(), rollout: 2, ..owner(wants) };
        assert_eq!(
            recount(&spread("1 -"), &[&owner(3), &newer(0)], &pods, &[]).1,
            [200, 100, -300]
        );
        assert_eq!(
            recount(&spread("1 -"), &[&owner(3), &newer(1)], &pods, &[]).1,
            [100, 200, -300]
        );
    }
}
