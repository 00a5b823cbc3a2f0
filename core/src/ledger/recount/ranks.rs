//! The deletion costs that one revision's pods should have.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use jiff::SignedDuration;

use crate::{
    api::SubsetStatus,
    clock::Alarm,
    objects::{Pod, Workload},
    placement::{Revision, TargetView, balance, cost},
    spread::Layout,
};

/// A ReplicaSet deletes up to this many pods at once, and they go in any order.
const DELETION_BURST: u64 = 500;
/// How long ranking by domain waits for the scheduler to try a new pod.
const SCHEDULER_WAIT: SignedDuration = SignedDuration::from_secs(30);

type Costs<'a> = Vec<(&'a Pod, i32)>;

pub struct Ranker<'r, 'a> {
    pub layout: &'r Layout,
    /// The target's declared size.
    pub size: u64,
    pub view: &'r TargetView,
    pub revision: &'r Revision<'a>,
    pub entries: &'r [SubsetStatus],
    /// Whether more than one revision has pods.
    pub is_rolling: bool,
}

impl<'a> Ranker<'_, 'a> {
    /// The costs to change. `steered` has the UIDs of the pods whose costs a rollout decides, and
    /// `domains` has each node's domain.
    pub fn costs(
        &self,
        steered: &HashSet<&str>,
        domains: &HashMap<&str, &str>,
        alarm: &Alarm,
    ) -> Costs<'a> {
        let Self { layout, size, .. } = *self;
        let pod = self
            .revision
            .pods()
            .next()
            .filter(|pod| pod.owner_kind().is_some_and(cost::applies_to));
        let owner =
            pod.and_then(|pod| self.view.owners().find(|owner| pod.is_owned_by(&owner.uid)));
        let Some(owner) = owner else { return Vec::new() };

        let pods = self.revision.pods().count() as u64;
        let is_transient = pods > owner.wants || (self.is_rolling && owner.wants < size);
        if layout.balance.is_none() || is_transient {
            return self.by_own_cost(self.by_slot(owner, steered), steered, |costs| costs);
        }
        // Ranking by domain waits for the last pod, or the others would be patched again for it.
        let mut untried =
            self.revision.pods().filter(|pod| pod.node.is_none() && pod.unschedulable.is_none());
        if untried.any(|pod| !alarm.has_passed(pod.created, SCHEDULER_WAIT))
            || (pods < owner.wants && !owner.failing && !layout.is_filtered())
        {
            return Vec::new();
        }
        self.by_own_cost(self.by_slot(owner, steered), steered, |costs| {
            self.by_domain(costs, steered, domains)
        })
    }

    /// Passes `repairs` through `refine`. If pods came with costs of their own, each subset's costs are
    /// then dealt out in the order of those.
    fn by_own_cost(
        &self,
        repairs: Costs<'a>,
        steered: &HashSet<&str>,
        refine: impl FnOnce(Costs<'a>) -> Costs<'a>,
    ) -> Costs<'a> {
        let groups = self.revision.members.iter().chain([&self.revision.unplaced]);
        let own = |pod: &Pod| pod.own_cost.unwrap_or(0);
        if groups.clone().all(|pods| pods.iter().all(|pod| own(pod) == own(pods[0]))) {
            return refine(repairs);
        }
        let grouped = |changes: Costs<'a>| {
            let changed: HashMap<_, _> =
                changes.iter().map(|(pod, cost)| (&pod.uid, *cost)).collect();
            let with_cost = |pod: &&'a Pod| {
                let cost = changed.get(&pod.uid).copied().or(pod.cost)?;
                (!pod.retiring && !steered.contains(&*pod.uid)).then_some((*pod, cost))
            };
            Vec::from_iter(
                groups.clone().map(|pods| Vec::from_iter(pods.iter().filter_map(with_cost))),
            )
        };
        // The result must not depend on who has which cost now, or it would never settle.
        let mut start = Vec::new();
        for mut pods in grouped(repairs) {
            let mut costs: Vec<_> = pods.iter().map(|(_, cost)| *cost).collect();
            costs.sort_unstable();
            pods.sort_by_key(|(pod, _)| (own(pod), Reverse(pod.created), &pod.uid));
            start.extend(pods.into_iter().map(|(pod, _)| pod).zip(costs));
        }
        let mut groups = grouped(refine(start));
        for pods in &mut groups {
            pods.sort_by_key(|(pod, cost)| (*cost, Reverse(pod.created), &pod.uid));
            cost::redistribute(pods);
        }
        groups.into_iter().flatten().filter(|(pod, cost)| pod.cost != Some(*cost)).collect()
    }

    /// The changes that give each pod the cost of a slot. Every revision has the same order, so an old
    /// revision gives up its first slots last.
    fn by_slot(&self, owner: &Workload, steered: &HashSet<&str>) -> Costs<'a> {
        let (layout, entries) = (self.layout, self.entries);
        // The size is at least the slots that are held, so a scale-in under way changes no rank.
        let size = owner.wants.max(entries.iter().map(SubsetStatus::occupancy).sum());
        // In a rollout, a revision may hold any slots of the whole shape.
        let size = if self.is_rolling { size.max(self.size) } else { size };
        // The gaps that a scale-in leaves among the last ranks close by themselves.
        let is_shrinking = self.revision.pods().count() as u64 > owner.wants;
        let gaps = if is_shrinking { DELETION_BURST } else { 0 };
        let (size, sequence) = (size.saturating_add(gaps), &layout.sequence);
        let is_any_closed = layout.subsets.iter().any(|subset| subset.is_closed())
            || entries.iter().any(|entry| entry.closed_since().is_some());
        let uncapped =
            layout.balance.is_some() || (sequence.shares_closed_parts() && is_any_closed);
        let mut costs = Vec::new();
        for (subset, (pods, entry)) in self.revision.members.iter().zip(entries).enumerate() {
            let (steered_pods, mut pods): (Vec<&Pod>, Vec<_>) =
                pods.iter().partition(|pod| steered.contains(&*pod.uid));
            if layout.balance.is_some() {
                // If two pods have the same rank, the older keeps it, and the newer gets the free rank.
                pods.sort_by_key(|pod| (pod.created, pod.version));
            }
            let creating = (entry.creating_pods.len() + steered_pods.len()) as u64 + gaps;
            let cap = if uncapped { None } else { sequence.cap(subset, size) };
            let members = cost::Members { subset, pods, creating, cap };
            costs.extend(cost::repair(layout, members));
        }
        let cost = cost::of_unplaced(layout);
        let unplaced = self.revision.unplaced.iter().filter(|pod| pod.cost != Some(cost));
        costs.extend(unplaced.map(|pod| (*pod, cost)));
        costs
    }

    /// Amends `repairs` by dealing out each subset's ranks anew, so that a scale-in keeps domains even.
    fn by_domain(
        &self,
        mut repairs: Costs<'a>,
        steered: &HashSet<&str>,
        domains: &HashMap<&str, &str>,
    ) -> Costs<'a> {
        let repaired: HashMap<_, _> = repairs.iter().map(|(pod, cost)| (&pod.uid, *cost)).collect();
        let members = self.revision.members.iter().enumerate();
        let members = members.flat_map(|(subset, pods)| pods.iter().map(move |pod| (subset, *pod)));
        let members = members.filter(|(_, pod)| !pod.retiring && !steered.contains(&*pod.uid));
        let ranked = members.filter_map(|(subset, pod)| {
            let cost = repaired.get(&pod.uid).copied().or(pod.cost)?;
            Some(balance::Ranked { pod, subset, domain: domains.get(pod.node.as_deref()?)?, cost })
        });
        let ranked = balance::rank(ranked.collect());
        let is_ranked: HashSet<_> = ranked.iter().map(|(pod, _)| &pod.uid).collect();
        repairs.retain(|(pod, _)| !is_ranked.contains(&pod.uid));
        repairs.extend(ranked.iter().filter(|(pod, cost)| pod.cost != Some(*cost)));
        repairs
    }
}
