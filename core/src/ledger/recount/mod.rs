//! Replacing the ledger's records with what the controller has seen.
//!
//! The pods may come from a cache that lags, as long as it never moves backwards. A creating
//! record goes in the same write that counts its pod, so the ledger never undercounts.

mod rescheduling;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use jiff::Timestamp;

pub use self::rescheduling::Circumstances;
use self::rescheduling::Rescheduler;
use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus, to_i32},
    ledger,
    objects::{Pod, UNVERSIONED, Workload},
    placement::cost,
    spread::{Policy, Spread},
};

/// A ReplicaSet deletes up to this many pods at once, and they go in any order.
const DELETION_BURST: u64 = 500;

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
    /// The pods whose cost is [`cost::HELD_BACK`], or must be before any of those is deleted.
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
    pub fn recount(&self) -> Plan<'a> {
        self.recount_knowing(&Circumstances::default())
    }

    pub fn recount_knowing(&self, known: &Circumstances<'_>) -> Plan<'a> {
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
            let costs = self.rank(&revision, entries, &plan.held_back, is_rolling);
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
        plan
    }

    fn wants_pods(&self, revision: &str) -> bool {
        let is_its_owner = |owner: &Workload| revision == UNVERSIONED || owner.revision == revision;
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
            let revision = revisions.entry(pod.revision()).or_insert_with(empty);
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

    /// The costs to change. Every revision keeps the same order, so an old one keeps its base.
    fn rank(
        &self,
        revision: &Revision<'a>,
        entries: &[SubsetStatus],
        held_back: &[&Pod],
        is_rolling: bool,
    ) -> Vec<(&'a Pod, i32)> {
        let pod =
            revision.pods().next().filter(|pod| pod.owner_kind().is_some_and(cost::applies_to));
        let owner =
            pod.and_then(|pod| self.owners.iter().find(|owner| pod.is_owned_by(&owner.uid)));
        let Some(owner) = owner else { return Vec::new() };

        // Never less than what is there: the ranks of a scale-down in progress are right as they are.
        let size = owner.wants.max(entries.iter().map(SubsetStatus::occupancy).sum());
        // In a rollout, a revision may hold any slots of the whole shape.
        let size = if is_rolling { size.max(self.size) } else { size };
        // The gaps that a scale-in leaves among the last ranks close by themselves.
        let is_shrinking = revision.pods().count() as u64 > owner.wants;
        let gaps = if is_shrinking { DELETION_BURST } else { 0 };
        let (size, sequence) = (size.saturating_add(gaps), &self.policy.sequence);
        let uncapped =
            sequence.shares_closed_parts() && entries.iter().any(|e| e.closed_since().is_some());
        let held_back: HashSet<_> = held_back.iter().map(|pod| &pod.uid).collect();
        let mut costs = Vec::new();
        for (subset, (pods, entry)) in revision.subsets.iter().zip(entries).enumerate() {
            let (held, pods): (Vec<&Pod>, _) =
                pods.iter().partition(|pod| held_back.contains(&pod.uid));
            let creating = (entry.creating_pods.len() + held.len()) as u64 + gaps;
            let cap = if uncapped { None } else { sequence.cap(subset, size) };
            let members = cost::Members { subset, pods, creating, cap, age: cost::Age::Latest };
            costs.extend(cost::repair(self.policy, members));
        }
        let cost = cost::of_unplaced(self.policy);
        let unplaced = revision.unplaced.iter().filter(|pod| pod.cost != Some(cost));
        costs.extend(unplaced.map(|pod| (*pod, cost)));
        costs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{REVISION, at, entry, ledger_of, owner, pod, spread};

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
    fn an_old_revision_keeps_its_order_while_a_newer_one_wants_pods() {
        let pods = [pod("p", "a"), pod("q", "b"), pod("r", "gone")];
        let newer = Workload { uid: "newer".into(), rollout: 2, ..owner(1) };
        assert_eq!(recount(&spread("1 -"), &[&owner(3), &newer], &pods, &[]).1, [-300, 200, 100]);
    }

    fn ranked(slots: &[(&str, i32)]) -> Vec<Pod> {
        let pod = |(subset, slot): &(&str, i32)| Pod {
            cost: Some(1_000_000 - slot),
            ..pod(&slot.to_string(), subset)
        };
        slots.iter().map(pod).collect()
    }

    #[test]
    fn the_gaps_of_a_scale_in_are_left_until_it_has_ended() {
        let pods = ranked(&[("a", 1), ("b", 2), ("a", 5), ("a", 7)]);
        let patches = |wants, pods| recount(&spread("50% 50%"), &[&owner(wants)], pods, &[]).1;
        assert_eq!(patches(2, &pods), [0; 0]);
        assert_eq!(patches(3, &pods[..3]), [999_997]);
    }

    #[test]
    fn the_ranks_that_a_scale_in_reaches_first_are_repaired_first() {
        let pods = ranked(&[("a", 2), ("a", 3), ("b", 1), ("b", 9)]);
        let costs = recount(&spread("50% 50%"), &[&owner(4)], &pods, &[]).1;
        assert_eq!(costs, [999_996, 999_999, 999_998]);
    }
}
