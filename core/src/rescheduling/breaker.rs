//! A subset as a circuit breaker.
//!
//! A subset closes when it fails a pod. It allows one probe after some time, or sooner if it gains
//! room. Only a pod that gets a node in the subset reopens it.
//!
//! A closure binds every revision, with one exception. If a revision has yet to get any node while
//! another revision has nodes, its pods may simply be too large. Such a revision closes the subset only
//! to itself.
//!
//! The spreads of one SpreadPolicy can have a closure in common. See [`sharing`](super::sharing).

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Facts, Waits, failure::Failure, room::Room, sharing::Sharing};
use crate::{
    api::{HasNodesReason, SchedulableReason, SubsetCondition, SubsetStatus, WorkloadSpreadStatus},
    condition::Verdict,
    objects::Pod,
    placement::{Revision, UnplacedPod},
    timers::RECORD_LIFETIME,
};

pub(super) struct Breaker {
    pub subset: usize,
    /// The closure that binds all revisions has the key `None`. If there is none, each revision can
    /// have a closure under its name.
    pub closures: BTreeMap<Option<String>, Closure>,
    /// While one probe serves all the spreads of a policy, whether this spread may send it.
    pub has_offer: Option<bool>,
}

pub(super) struct Closure {
    /// The `Schedulable` condition, which says why the subset closed and when.
    pub condition: SubsetCondition,
    pub probe: Probe,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Probe {
    NotYet,
    Allowed,
    /// Admission has sent a pod.
    Sent,
}

impl Breaker {
    /// Reads the breaker from the status. A subset whose rules were edited starts open, because its
    /// closure says nothing about the new rules.
    pub fn read(
        facts: &Facts<'_, '_>,
        status: &WorkloadSpreadStatus,
        subset: usize,
        room: Option<&Room>,
    ) -> Self {
        let mut breaker = Self { subset, closures: BTreeMap::new(), has_offer: None };
        if facts.layout.strategy.always_waits() || room.is_some_and(|room| room.is_edited) {
            return breaker;
        }
        let all = &status.subset_statuses[subset];
        if all.is_closed_to_all() {
            breaker.closures.extend(Closure::of(all).map(|closure| (None, closure)));
        }
        for revision in facts.revisions {
            let own = Closure::of(&status.versioned_subset_statuses[&revision.name][subset]);
            if let Some(closure) = own.filter(|_| !breaker.closures.contains_key(&None)) {
                breaker.insert(facts, Some(revision), closure);
            }
        }
        breaker
    }

    pub fn is_closed(&self) -> bool {
        !self.closures.is_empty()
    }

    /// Closes the subset, or closes it anew after a failed probe. Returns whether it did either.
    pub(crate) fn trip(&mut self, facts: &Facts<'_, '_>, failure: &Failure<'_, '_>) -> bool {
        let closure = Closure {
            condition: SubsetCondition::new(failure.why.clone(), facts.alarm.now),
            probe: Probe::NotYet,
            sharing: Sharing::Own,
        };
        let scopes = [None, failure.revision.map(|revision| revision.name.clone())];
        match self.closures.iter_mut().find(|(scope, _)| scopes.contains(scope)) {
            Some((_, old)) if old.probe == Probe::Sent => {
                // A probe that fails in a pool with nodes says nothing about other workloads.
                let is_own = old.sharing == Sharing::Shared && has_nodes(facts, self.subset);
                *old = if is_own { closure } else { Closure { sharing: old.sharing, ..closure } };
            }
            None if facts.layout.strategy.moves(facts.view.pods().any(Pod::is_ready)) => {
                self.insert(facts, failure.revision, closure)
            }
            _ => return false,
        }
        true
    }

    /// Gives up the probe that this revision has sent, without counting that as a failure. Returns whether
    /// there was one.
    pub(crate) fn call_off_probe(&mut self, revision: &str) -> bool {
        let mut binding = self
            .closures
            .iter_mut()
            .filter(|(scope, _)| scope.as_deref().is_none_or(|name| name == revision));
        let sent = binding.find(|(_, closure)| closure.probe == Probe::Sent);
        sent.map(|(_, closure)| closure.probe = Probe::NotYet).is_some()
    }

    pub(crate) fn withdraw_probe(&mut self) {
        for closure in self.closures.values_mut().filter(|one| one.probe == Probe::Allowed) {
            closure.probe = Probe::NotYet;
        }
    }

    /// Allows a probe when one is due, and reopens the subset once a pod has got a node there.
    ///
    /// `stranded` are the pods whose wait is over and that have no other subset to go to.
    pub(crate) fn recover(
        &mut self,
        facts: &Facts<'_, '_>,
        waits: &Waits,
        stranded: &[&Pod],
        room: &mut Room,
    ) {
        let (Facts { spread, layout, alarm, .. }, subset) = (facts, self.subset);
        let has_offer = self.has_offer;
        let is_here = |pod: &&Pod| layout.subset_of(&spread.id.name, pod) == Some(subset);
        room.is_proven &= self.closures.contains_key(&None) && !stranded.iter().any(is_here);
        self.closures.retain(|scope, closure| {
            let is_bound = |revision: &str| scope.as_deref().is_none_or(|name| name == revision);
            let mut revisions = facts.revisions.iter().filter(|one| is_bound(&one.name));
            let has_pending_pod = revisions
                .clone()
                .flat_map(|one| &one.members[subset])
                .any(|pod| pod.node.is_none());
            let is_stranded = stranded.iter().any(|pod| is_bound(layout.revision_of(pod)));
            // Pods that have had their wait are being made again elsewhere. A probe or a reopening
            // would call them back, so both wait until those pods have nodes.
            if !is_stranded && revisions.any(|one| waits.has_waited(&one.name)) {
                return true;
            }
            // If the API server refused the subset's pods, only a probe proves that it takes them
            // again. A pod that was adopted there does not.
            if room.is_proven
                && (closure.probe == Probe::Sent
                    || !closure.condition.has_reason(SchedulableReason::PodsRefused))
            {
                return false;
            }
            match closure.probe {
                Probe::NotYet if !has_pending_pod => {
                    // A stranded pod that becomes the probe stops asking its present pool for a node.
                    // So if this subset's nodes are merely full, the autoscaler of that pool gets its
                    // whole time first.
                    let is_turn = is_stranded && facts.has_node(Some(subset));
                    let after = layout.strategy.probe_after;
                    let after = if is_turn { after.max(facts.node_wait) } else { after };
                    let is_due = || room.has_news || alarm.has_passed(closure.since(), after);
                    if has_offer.unwrap_or_else(is_due) {
                        closure.probe = Probe::Allowed;
                    }
                }
                // The probe was refused, or a scale-in has removed it.
                Probe::Sent if !has_pending_pod => {
                    let since = *room.probe_missing_since.get_or_insert(alarm.now);
                    if alarm.has_passed(since, RECORD_LIFETIME.try_into().unwrap_or_default()) {
                        closure.condition.last_transition_time =
                            Some(crate::api::stored_time(alarm.now));
                        closure.probe = Probe::NotYet;
                        room.note_closure(false);
                    }
                }
                _ => {}
            }
            true
        });
    }

    pub fn write(&self, facts: &Facts<'_, '_>, status: &mut WorkloadSpreadStatus) {
        let (shared, now) = (self.closures.get(&None), facts.alarm.now);
        for (name, entries) in &mut status.versioned_subset_statuses {
            let own = self.closures.get(&Some(name.clone()));
            let entry = &mut entries[self.subset];
            set_closure(facts, entry, shared.or(own));
            set_probe(entry, own, now);
        }
        // `subsetStatuses` also shows a closure that binds only some revisions, and marks it with
        // `HasNodes`.
        let of_some = self.closures.iter().filter(|(scope, _)| {
            facts.revisions.iter().any(|one| Some(&one.name) == scope.as_ref() && one.size > 0)
        });
        let of_some = of_some.map(|(_, closure)| closure).min_by_key(|closure| closure.since());
        let entry = &mut status.subset_statuses[self.subset];
        set_closure(facts, entry, shared.or(of_some));
        set_probe(entry, shared, now);
        let sharing =
            shared.and_then(|one| Some(SubsetCondition::new(one.sharing.verdict()?, one.since())));
        entry.set(SubsetCondition::SHARED, sharing);
        let note = of_some.map(|closure| {
            let why = Verdict::yes(
                HasNodesReason::NodesFound,
                "It is closed only to the revisions that found no room",
            );
            SubsetCondition::new(why, closure.since())
        });
        entry.set(SubsetCondition::HAS_NODES, note);
    }

    /// Adds a closure that the revision `cause` has led to. The closure binds either that revision
    /// alone or all revisions.
    fn insert(&mut self, facts: &Facts<'_, '_>, cause: Option<&Revision<'_>>, closure: Closure) {
        let has_run = |revision: &Revision<'_>| revision.pods().any(|pod| pod.node.is_some());
        let is_suspect = |revision: &&Revision<'_>| {
            !has_run(revision)
                && facts.revisions.iter().any(has_run)
                && has_nodes(facts, self.subset)
        };
        let scope = cause.filter(is_suspect).map(|revision| revision.name.clone());
        if scope.is_none() {
            self.closures.clear();
        }
        self.closures.insert(scope, closure);
    }
}

impl Closure {
    pub fn of(entry: &SubsetStatus) -> Option<Self> {
        let probe = match entry.condition(SubsetCondition::PROBE) {
            None => Probe::NotYet,
            Some(probe) if probe.holds() => Probe::Allowed,
            Some(_) => Probe::Sent,
        };
        let condition = entry.schedulable().filter(|one| !one.holds())?.clone();
        Some(Self { condition, probe, sharing: Sharing::of(entry) })
    }

    /// Whether it was another workload's pod that failed.
    pub fn is_learned(&self) -> bool {
        self.condition.has_reason(SchedulableReason::LearnedFromPolicy)
    }

    pub fn since(&self) -> Timestamp {
        self.condition.since()
    }
}

/// Whether a subset has any usable node, regardless of what the target's pods need.
pub(super) fn has_nodes(facts: &Facts<'_, '_>, subset: usize) -> bool {
    let needs = UnplacedPod::default().needs(Some(&facts.layout.subsets[subset]));
    facts.nodes.all().any(|node| needs.admits(node))
}

fn set_closure(facts: &Facts<'_, '_>, entry: &mut SubsetStatus, closure: Option<&Closure>) {
    match closure {
        None if facts.layout.strategy.always_moves() => {
            let open = Verdict::yes(SchedulableReason::Sufficient, "");
            entry.ensure(SubsetCondition::new(open, facts.alarm.now));
        }
        _ => entry.set(SubsetCondition::SCHEDULABLE, closure.map(|one| one.condition.clone())),
    }
}

fn set_probe(entry: &mut SubsetStatus, closure: Option<&Closure>, now: Timestamp) {
    match closure.map_or(Probe::NotYet, |closure| closure.probe) {
        Probe::NotYet => entry.set(SubsetCondition::PROBE, None),
        probe => entry.ensure(SubsetCondition::probe(probe == Probe::Allowed, now)),
    }
}
