//! Deciding, for each revision, which subsets are closed or blocked and which pods move.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::{Plan, Revision, Snapshot};
use crate::{
    api::{SubsetCondition, SubsetStatus, WorkloadSpreadStatus, stored_time},
    objects::Pod,
    placement::{Barriers, Openings, surge::template_revision},
    rescheduling::{
        Waits,
        adaptive::{self, Case, Reopens},
        rollout::{Rollout, Step, Waiting},
    },
    timers::NODE_WAIT,
};

/// A CloneSet has made a deleted pod again by then. Until it has, nothing shows its new revision.
const REPLACED: SignedDuration = SignedDuration::from_secs(10);

/// What the controller knows beyond the [`Snapshot`]. The default is to know nothing more.
#[derive(Debug, Default)]
pub struct Circumstances<'a> {
    pub waits: Option<&'a Waits>,
    /// The UIDs of pods that close no subset and are not moved, however long they wait.
    pub spared: HashSet<&'a str>,
    /// By UID, those of the pods that wait.
    pub barriers: HashMap<&'a str, &'a Barriers>,
    /// By subset, whether it has a usable node, for whatever pod.
    pub has_nodes: Vec<bool>,
    /// By subset, whether the target's template fits.
    pub fits: Vec<bool>,
    /// Whether the target's template has changed since the last recount.
    pub is_template_new: bool,
    /// How long an autoscaler may take, if not the default.
    pub node_wait: Option<SignedDuration>,
    /// The target's `minReadySeconds`.
    pub min_ready: SignedDuration,
    /// Under `balanceAcross`, the domain of each node that has one of the pods.
    pub domains: HashMap<&'a str, String>,
}

pub(super) struct Rescheduler<'s, 'a> {
    snapshot: &'s Snapshot<'a>,
    known: &'s Circumstances<'s>,
    revisions: &'s BTreeMap<&'a str, Revision<'a>>,
    has_gained: Vec<bool>,
    fits: Vec<bool>,
    unbarred: Barriers,
    unobserved: Waits,
}

impl<'s, 'a> Rescheduler<'s, 'a> {
    pub fn new(
        snapshot: &'s Snapshot<'a>,
        known: &'s Circumstances<'s>,
        revisions: &'s BTreeMap<&'a str, Revision<'a>>,
    ) -> Self {
        let subsets = snapshot.policy.subsets.iter().enumerate();
        let has_gained = subsets.clone().map(|(i, subset)| {
            snapshot.gained_node.contains(&i)
                || known.waits.is_some_and(|waits| waits.has_freed(&subset.name))
                || (known.is_template_new && known.has_nodes.get(i) == Some(&true))
        });
        Self {
            snapshot,
            known,
            revisions,
            has_gained: has_gained.collect(),
            fits: subsets.map(|(i, _)| known.fits.get(i) == Some(&true)).collect(),
            unbarred: Barriers::default(),
            unobserved: Waits::default(),
        }
    }

    /// Sets the conditions of `plan.status`, whose entries have their earlier ones.
    pub fn run(&self, plan: &mut Plan<'a>) {
        let (policy, previous) = (self.snapshot.policy, &self.snapshot.spread.status);
        let mut handled = HashMap::new();
        for (name, entries) in &mut plan.status.versioned_subset_statuses {
            let mut openings = Openings::of(policy, previous, name);
            let step = self.roll(name, entries, &mut openings);
            for (entry, since) in entries.iter_mut().zip(&openings.blocked) {
                entry
                    .conditions
                    .retain(|condition| condition.type_ == SubsetCondition::SCHEDULABLE);
                entry.conditions.extend(since.map(|since| openings.leeway.condition(since)));
            }
            plan.detours.extend(step.moves);
            plan.held_back.extend(step.held_back);
            plan.until = plan.until.into_iter().chain(step.until).min();
            handled.insert(name.clone(), step.handled);
        }
        for subset in 0..policy.subsets.len() {
            self.close(subset, &handled, plan);
        }
        plan.moves.retain(|pod| !plan.detours.iter().any(|other| other.uid == pod.uid));
        if policy.has_fallbacks() {
            let moves = std::mem::take(&mut plan.moves);
            let moves = moves.into_iter().filter(|pod| self.has_somewhere_to_go(pod, &plan.status));
            plan.moves = moves.collect();
        }
    }

    fn waiting(&self, pods: &[&'a Pod]) -> Vec<Waiting<'_, 'a>> {
        let waits = self.known.waits.unwrap_or(&self.unobserved);
        let waiting = pods.iter().filter_map(|pod| {
            let since =
                if self.known.spared.contains(&*pod.uid) { None } else { waits.since(pod) }?;
            let barriers = self.known.barriers.get(&*pod.uid).copied().unwrap_or(&self.unbarred);
            Some((*pod, since, barriers))
        });
        waiting.collect()
    }

    /// The step of a revision that may be rolling out.
    fn roll(&self, name: &str, entries: &[SubsetStatus], openings: &mut Openings<'_>) -> Step<'a> {
        let Snapshot { policy, size, now, .. } = *self.snapshot;
        let subsets = 0..policy.subsets.len();
        let mut own = self.revisions[name].subsets.clone();
        let mut others = vec![Vec::new(); own.len()];
        if policy.target.kind.has_replica_sets() {
            for (_, revision) in self.revisions.iter().filter(|(other, _)| **other != name) {
                subsets.clone().for_each(|i| others[i].extend(&revision.subsets[i]));
            }
        } else {
            let newest = own.iter().flatten().max_by_key(|pod| (pod.node.is_none(), pod.created));
            let newest = newest.and_then(|pod| template_revision(pod));
            let is_older = |pod: &mut &Pod| template_revision(pod) != newest;
            others = own.iter_mut().map(|pods| pods.extract_if(.., is_older).collect()).collect();
            let blocked = openings.blocked.iter().flatten().max();
            let kept_until = blocked.and_then(|since| since.checked_add(REPLACED).ok());
            if others.iter().all(Vec::is_empty) && kept_until.is_some_and(|until| now < until) {
                return Step { until: kept_until, ..Step::default() };
            }
        }
        others.iter_mut().for_each(|pods| pods.retain(|pod: &&Pod| pod.node.is_some()));
        let is_vacating = |i| self.known.waits.is_some_and(|waits| waits.is_vacating(i));
        let rollout = Rollout {
            policy,
            size,
            own: &own,
            creating: entries.iter().map(|entry| entry.creating_pods.len() as u64).collect(),
            waiting: own.iter().map(|pods| self.waiting(pods)).collect(),
            others,
            fits: &self.fits,
            has_gained: (0..own.len()).map(|i| self.has_gained[i] || is_vacating(i)).collect(),
            dwell: self.known.node_wait.unwrap_or(NODE_WAIT) / 2,
            min_ready: self.known.min_ready,
            now,
        };
        rollout.step(openings)
    }

    /// Closes or reopens a subset: for all revisions if it has no node, or else for each on its own.
    fn close(&self, subset: usize, handled: &HashMap<String, Vec<usize>>, plan: &mut Plan<'a>) {
        let Plan { status, moves, until, .. } = plan;
        let mut judge = |previous: &SubsetStatus, revisions: &[&str], reopens| {
            let unhandled = revisions.iter().filter(|name| !handled[**name].contains(&subset));
            let waiting =
                unhandled.flat_map(|name| self.waiting(&self.revisions[name].subsets[subset]));
            let waiting = waiting.map(|(pod, since, _)| (pod, since)).collect();
            let case = Case { subset, previous, waiting, reopens };
            let verdict = adaptive::decide(self.snapshot.policy, case, self.snapshot.now);
            moves.extend(verdict.moves);
            *until = until.iter().copied().chain(verdict.until).min();
            verdict.condition
        };
        let set = |entry: &mut SubsetStatus, condition: Option<SubsetCondition>| {
            entry.conditions.retain(|other| other.type_ == SubsetCondition::BLOCKED);
            entry.conditions.splice(0..0, condition);
        };
        let (all, own) =
            (&mut status.subset_statuses[subset], &mut status.versioned_subset_statuses);
        if self.known.has_nodes.get(subset) != Some(&true) {
            let names: Vec<_> = self.revisions.keys().copied().collect();
            let condition = judge(all, &names, self.reopens(subset, &names));
            own.values_mut().for_each(|entries| set(&mut entries[subset], condition.clone()));
            return set(all, condition);
        }

        for (name, entries) in own.iter_mut() {
            let condition = judge(&entries[subset], &[name], self.reopens(subset, &[name]));
            set(&mut entries[subset], condition);
        }
        let closed = own.iter().filter(|(name, _)| self.snapshot.wants_pods(name));
        let closed = closed
            .filter_map(|(_, entries)| Some((entries[subset].closed_since()?, &entries[subset])));
        match closed.min_by_key(|(since, _)| *since) {
            Some((since, entry)) => {
                set(all, entry.schedulable().cloned());
                all.conditions.push(has_nodes(since));
            }
            None => {
                let open = judge(all, &[], Reopens::Now);
                set(all, open);
            }
        }
    }

    fn reopens(&self, subset: usize, revisions: &[&str]) -> Reopens {
        let policy = self.snapshot.policy;
        let pods = |name: &str, i: usize| &self.revisions[name].subsets[i];
        let waits_in = |i| revisions.iter().any(|name| !self.waiting(pods(name, i)).is_empty());
        // Fallbacks can lead in a circle, round which those pods would be sent for ever.
        let is_cornered =
            || (0..policy.subsets.len()).any(|i| i != subset && policy.can_close(i) && waits_in(i));
        if self.has_gained[subset] {
            Reopens::Now
        } else if policy.has_fallbacks() && is_cornered() {
            Reopens::NotYet
        } else {
            Reopens::InTime
        }
    }

    fn has_somewhere_to_go(&self, pod: &Pod, status: &WorkloadSpreadStatus) -> bool {
        let (spread, policy) = (self.snapshot.spread, self.snapshot.policy);
        let openings = Openings::of(policy, status, policy.revision_of(pod));
        let mut held: Vec<_> = self.revisions[policy.revision_of(pod)]
            .subsets
            .iter()
            .map(|pods| pods.len() as u64)
            .collect();
        policy.subset_of(&spread.id.name, pod).inspect(|&subset| held[subset] -= 1);
        let barriers = self.known.barriers.get(&*pod.uid).copied().unwrap_or(&self.unbarred);
        openings.choose(&held, barriers).is_some_and(|to| openings.is_open(to))
    }
}

fn has_nodes(since: Timestamp) -> SubsetCondition {
    SubsetCondition {
        type_: SubsetCondition::HAS_NODES.into(),
        status: "True".into(),
        last_transition_time: Some(stored_time(since)),
        reason: "NodesFound".into(),
        message: "It is closed only to the revisions that found no room".into(),
    }
}
