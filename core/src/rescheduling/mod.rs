//! What happens when a subset does not take a pod.
//!
//! Nothing here foresees what the scheduler or the API server will do. Each step observes what they
//! did, and then does three things.
//!
//! 1. It brings the *openings* up to date, which is the part of the status that admission reads. A
//!    [`rollout`] blocks a subset that old pods fill, and a subset that fails a pod closes. See
//!    [`failure`] and [`breaker`]. Pods that wait for an autoscaler ask it for nodes in all [`zones`].
//! 2. It applies the one [`rule`] for pending pods: a pod that has no node is deleted if admission,
//!    asked now, would give it other rules.
//! 3. It lets one probe into a closed subset, and reopens a subset in which a pod got a node.
//!
//! The spreads of one SpreadPolicy close, probe and reopen a pool without nodes together. See
//! [`lessons`] and [`sharing`].

mod breaker;
mod failure;
mod forecast;
mod lessons;
mod pace;
mod rollout;
mod room;
mod rule;
mod sharing;
#[cfg(test)]
mod tests;
mod waiting;
mod zones;

use std::collections::{BTreeMap, HashSet};

use jiff::SignedDuration;

pub(crate) use self::failure::SCHEDULER_RETRY;
use self::{breaker::Breaker, pace::Pace, room::Room};
pub use self::{
    forecast::Forecast,
    lessons::Lessons,
    pace::Budget,
    rule::{Abandonment, Cause, Remake},
    waiting::Waits,
};
use crate::{
    api::{SubsetCondition, SubsetNodesReason, WorkloadSpreadStatus},
    clock::Alarm,
    condition::Verdict,
    objects::{Nodes, Pod},
    placement::{Fit, KnownBarriers, Revision, TargetView, TemplateFit},
    spread::{Layout, Spread},
};

/// What a step must know of earlier steps. If it is lost, as in a restart, each wait counts from the
/// creation of its pod, and a probe may be repeated.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub waits: Waits,
    /// By the subset's name. It is empty unless a pod waits or a subset is avoided.
    rooms: BTreeMap<String, Room>,
    pace: Pace,
    specs: Option<Specs>,
}

/// The versions of the spread and of the target's pod template at the last step.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Specs {
    generation: i64,
    template_hash: u64,
}

/// A spread's target, at one moment.
pub struct Facts<'a, 'pod> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    /// The target's size.
    pub size: u64,
    pub view: &'pod TargetView,
    /// Every revision that is in the ledger.
    pub revisions: &'a [Revision<'pod>],
    pub nodes: &'a Nodes<'a>,
    pub template: &'a TemplateFit,
    /// By subset.
    pub fits: &'a [Fit],
    pub barriers: &'a KnownBarriers<'a>,
    /// The subsets whose pods the API server refuses although it takes other pods, each with the
    /// refusal.
    pub refused: &'a BTreeMap<usize, String>,
    pub lessons: &'a Lessons,
    /// How long an autoscaler may take.
    pub node_wait: SignedDuration,
    pub alarm: &'a Alarm,
}

#[derive(Debug, Default)]
pub struct Plan<'pod> {
    /// Pods to delete once the status is written, so that their owner makes them again.
    pub remakes: Vec<Remake<'pod>>,
    /// Old pods whose deletion cost a rollout decides, each with that cost.
    pub steered: Vec<(&'pod Pod, i32)>,
}

impl Memory {
    /// Sets the conditions of the subsets in `status`. Its entries must come with the conditions that
    /// were stored.
    pub fn step<'pod>(
        &mut self,
        facts: &Facts<'_, 'pod>,
        status: &mut WorkloadSpreadStatus,
    ) -> Plan<'pod> {
        let Facts { layout, alarm, .. } = *facts;
        self.observe(facts);
        let read = |subset| Breaker::read(facts, status, subset, self.room(facts, subset));
        let mut breakers: Vec<_> = (0..layout.subsets.len()).map(read).collect();
        for subset in 0..breakers.len() {
            if breakers[subset].follow(facts) {
                self.note_closure(facts, &mut breakers, subset, false);
            }
        }
        write(facts, &breakers, status);

        let mut plan = Plan::default();
        if !layout.is_paused {
            let mut blocked = HashSet::new();
            for revision in facts.revisions {
                let step = rollout::step(facts, self, revision, status);
                let entries = status.versioned_subset_statuses.get(&revision.name);
                for &subset in &step.handled {
                    let is_blocked = entries.is_some_and(|all| {
                        all[subset].condition(SubsetCondition::BLOCKED).is_some()
                    });
                    if is_blocked && breakers[subset].call_off_probe(&revision.name) {
                        // The new template is no longer a reason to probe, but an old pod that leaves is.
                        self.room_mut(facts, subset).note_closure(false);
                    }
                }
                blocked.extend(step.handled.into_iter().map(|subset| (&*revision.name, subset)));
                plan.steered.extend(step.steered);
            }
            for failure in failure::find(facts, self, status, &blocked) {
                if breakers[failure.subset].trip(facts, &failure) {
                    self.note_closure(facts, &mut breakers, failure.subset, failure.is_early);
                }
            }
            write(facts, &breakers, status);
        }
        failure::note_overflow(facts, &self.waits, status);
        zones::step(facts, self, status);

        let rule::Outcome { remakes, stranded } = rule::apply(facts, &self.waits, status);
        self.waits.note_remakes(facts, &remakes);
        plan.remakes = self.pace.limit(remakes, |remake| remake.pod, alarm);

        for breaker in &mut breakers {
            if let Some(room) = self.rooms.get_mut(&layout.subsets[breaker.subset].name) {
                breaker.share(facts, room);
                if !layout.is_paused {
                    breaker.recover(facts, &self.waits, &stranded, room);
                }
            }
        }
        write(facts, &breakers, status);
        plan
    }

    /// Whether each new node that would take a pod must wake the spread.
    pub fn awaits_nodes(&self) -> bool {
        !self.rooms.is_empty()
    }

    /// The pods that wait in a subset which has just closed are about to be made again. They have had
    /// their wait, so no replacement may become the probe of any subset.
    fn note_closure(
        &mut self,
        facts: &Facts<'_, '_>,
        breakers: &mut [Breaker],
        subset: usize,
        is_early: bool,
    ) {
        breakers.iter_mut().for_each(Breaker::withdraw_probe);
        self.pace = Pace::default();
        self.room_mut(facts, subset).note_closure(is_early);
    }

    fn observe(&mut self, facts: &Facts<'_, '_>) {
        let Facts { spread, layout, template, .. } = *facts;
        let specs = Specs { generation: spread.generation, template_hash: template.template_hash };
        let before = self.specs.replace(specs).unwrap_or(specs);
        if before != specs {
            self.pace = Pace::default();
            self.waits.forget_remakes();
        }
        self.waits.observe(facts);

        let status = &spread.status;
        let mut entries =
            status.versioned_subset_statuses.values().flatten().chain(&status.subset_statuses);
        if !(entries.any(|entry| entry.is_avoided())
            || facts.view.pods().any(Pod::is_unschedulable))
        {
            return self.rooms.clear();
        }
        self.rooms.retain(|name, _| layout.position(name).is_some());
        for subset in 0..layout.subsets.len() {
            let room = self.room_mut(facts, subset);
            room.observe(facts, subset, before.template_hash != specs.template_hash);
            if room.has_new_pod {
                self.pace = Pace::default();
                self.waits.note_progress();
            }
        }
    }

    fn room(&self, facts: &Facts<'_, '_>, subset: usize) -> Option<&Room> {
        self.rooms.get(&facts.layout.subsets[subset].name)
    }

    fn room_mut(&mut self, facts: &Facts<'_, '_>, subset: usize) -> &mut Room {
        self.rooms.entry(facts.layout.subsets[subset].name.clone()).or_default()
    }
}

impl<'a> Facts<'a, '_> {
    /// How long a pod may find no node. For a Job with a deadline it is at most half the deadline,
    /// which leaves the other half to run in.
    fn wait(&self) -> SignedDuration {
        let wait = self.layout.strategy.wait;
        self.template.deadline.map_or(wait, |deadline| wait.min(deadline / 2))
    }

    /// Whether a subset, or the whole cluster for `None`, has a node that would take a pod of the
    /// target.
    fn has_node(&self, place: Option<usize>) -> bool {
        self.nodes.all().any(|node| self.template.would_take(place, node))
    }
}

/// Writes the breakers into the status. While any subset is closed, it also marks the subsets that have
/// no node for that subset's pods.
fn write(facts: &Facts<'_, '_>, breakers: &[Breaker], status: &mut WorkloadSpreadStatus) {
    let is_any_closed = breakers.iter().any(Breaker::is_closed);
    for breaker in breakers {
        breaker.write(facts, status);
        let entry = &mut status.subset_statuses[breaker.subset];
        if is_any_closed && !facts.has_node(Some(breaker.subset)) {
            let why =
                "The pods of closed subsets go elsewhere first, since no node here may hold them";
            let why = Verdict::no(SubsetNodesReason::NoMatchingNode, why);
            entry.ensure(SubsetCondition::new(why, facts.alarm.now));
        } else {
            entry.set(SubsetCondition::NODES_MATCHED, None);
        }
    }
}
