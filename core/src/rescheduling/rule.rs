//! The one rule for pending pods: delete a pod that has no node if admission, asked now, would give
//! it other rules, and its owner is known to make it again.
//!
//! A pod's affinity cannot be changed. The pod has never run, so nothing is lost by deleting it.

use derive_more::Display;

use super::{Facts, Waits, zones};
use crate::{
    api::WorkloadSpreadStatus,
    clock::Alarm,
    objects::{Pod, Workload},
    placement::{
        Barriers, Openings, Revision,
        clone_set::{Predecessors, template_revision},
        ordinal::{self, Ordinals},
    },
    spread::{Layout, Spread},
};

/// A pod to delete, so that its owner makes it again.
#[derive(Clone, Copy, Debug)]
pub struct Remake<'pod> {
    pub pod: &'pod Pod,
    pub cause: Cause,
}

/// Why admission would now give a pod other rules. Events and logs name it. A pod whose subset has
/// failed it is also deleted with less delay than the others.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    #[display("it found no node in its subset")]
    SubsetFailed,
    #[display("older pods leave no room in its subset")]
    SubsetBlocked,
    #[display("its subset is closed")]
    ClosedByHand,
    #[display("its subset was edited")]
    SubsetEdited,
    #[display("its subset was removed")]
    SubsetRemoved,
    #[display("its subset cannot reach its volumes")]
    VolumesOutOfReach,
    #[display("its subset can never fit it")]
    Contradiction,
    #[display("its subset is interruptible, and it must not be interrupted")]
    Interruptible,
    #[display("another subset lacks it")]
    Vacancy,
    #[display("the nodes that it must keep off have changed")]
    KeptOff,
    #[display("its rules for zones have changed, which an autoscaler goes by")]
    Zones,
    #[display("its spread is paused")]
    Paused,
    #[display("its WorkloadSpread was deleted")]
    SpreadDeleted,
    #[display("the targetFilter no longer selects it")]
    Unselected,
}

#[derive(Default)]
pub(super) struct Outcome<'pod> {
    pub remakes: Vec<Remake<'pod>>,
    /// The pods whose wait is over, and that have nowhere else to go.
    pub stranded: Vec<&'pod Pod>,
}

pub(super) fn apply<'pod>(
    facts: &Facts<'_, 'pod>,
    waits: &Waits,
    status: &WorkloadSpreadStatus,
) -> Outcome<'pod> {
    let mut outcome = Outcome::default();
    for revision in facts.revisions {
        let mut pending: Vec<_> = revision.pods().filter(|pod| pod.is_unschedulable()).collect();
        pending.retain(|pod| is_made_again(facts, pod));
        // Admission judges each pod by itself, and one owner's pods need not be alike.
        pending.sort_by_key(|pod| (pod.uninterruptible, pod.created, &pod.uid));
        for alike in pending.chunk_by(|a, b| a.uninterruptible == b.uninterruptible) {
            let facts =
                &Facts { layout: &facts.layout.for_pods(alike[0].uninterruptible), ..*facts };
            let mut admission = Admission::new(facts, status, revision);
            for &pod in alike {
                let is_overdue = waits
                    .since(pod)
                    .is_some_and(|since| facts.alarm.has_passed(since, facts.wait()));
                let entries = &status.versioned_subset_statuses[&revision.name];
                let zones = || {
                    let own = facts.layout.subset_of(&facts.spread.id.name, pod)?;
                    zones::is_outdated(pod, &entries[own]).then_some(Cause::Zones)
                };
                match admission.review(pod, waits, is_overdue).or_else(zones) {
                    Some(cause) => outcome.remakes.push(Remake { pod, cause }),
                    None if is_overdue => outcome.stranded.push(pod),
                    None => {}
                }
            }
        }
    }
    outcome
}

/// Whether a pod of this subset got the rules that the subset has now.
pub(super) fn has_rules_of(layout: &Layout, subset: usize, pod: &Pod) -> bool {
    // If another webhook has erased the pod's annotations, its rules are not known, and are taken to be
    // current.
    pod.matched.is_none() || pod.subset_hash == layout.hash(subset)
}

/// Whether the pod's owner is known to replace it. A custom kind is trusted to do so only if something
/// gives its size.
fn is_made_again(facts: &Facts<'_, '_>, pod: &Pod) -> bool {
    let has_size = |target: &Workload| target.wants != Workload::UNBOUNDED;
    pod.owner_kind().is_some_and(|kind| !kind.is_custom())
        || !facts.layout.replicas_paths.is_empty()
        || facts.view.target.as_deref().is_some_and(has_size)
}

/// Works out what admission would answer for each pending pod of one revision. The pods must be
/// reviewed oldest first.
struct Admission<'a, 'pod> {
    facts: &'a Facts<'a, 'pod>,
    revision: &'a Revision<'pod>,
    openings: Openings<'a>,
    /// By subset, the slots that are held, with each remade pod in its new place.
    held: Vec<u64>,
    /// By subset, how many more pending pods can stay as part of the shape or as the probe.
    places: Vec<u64>,
}

impl<'a, 'pod> Admission<'a, 'pod> {
    fn new(
        facts: &'a Facts<'a, 'pod>,
        status: &WorkloadSpreadStatus,
        revision: &'a Revision<'pod>,
    ) -> Self {
        let openings = Openings::of(facts.layout, status, &revision.name);
        let entries = &status.versioned_subset_statuses[&revision.name];
        let places = revision.members.iter().enumerate().map(|(i, pods)| {
            let settled = pods.iter().filter(|pod| !pod.is_unschedulable()).count() as u64;
            match openings.closed_since(i) {
                Some(_) => u64::from(openings.is_being_probed(i)),
                None if openings.is_blocked(i) => 0,
                None => revision.wanted[i].saturating_sub(settled),
            }
        });
        let (held, places) =
            (entries.iter().map(|entry| entry.occupancy()).collect(), places.collect());
        Self { facts, revision, openings, held, places }
    }

    /// Why the pod would get other rules, if it would.
    fn review(&mut self, pod: &Pod, waits: &Waits, is_overdue: bool) -> Option<Cause> {
        let Facts { spread, layout, .. } = *self.facts;
        let own = layout.subset_of(&spread.id.name, pod);
        match own {
            None if pod.subset_in(&spread.id.name).is_some() => return Some(Cause::SubsetRemoved),
            Some(own) if !has_rules_of(layout, own, pod) => return Some(Cause::SubsetEdited),
            _ => {}
        }
        // A surge decides how long its replacement waits, unless the replacement's subset closes.
        if pod.replaces().is_some()
            && own.is_none_or(|own| self.openings.closed_since(own).is_none())
        {
            return None;
        }
        let barriers = self.facts.barriers.of(pod)?;
        if layout.is_paused {
            return (pod.ruled_by().is_some() && !barriers.needs_subset()).then_some(Cause::Paused);
        }
        if let Some(own) = own.filter(|&own| barriers.allows(own)) {
            // Room is about to come free for the pod, by preemption or because an old pod is leaving.
            let is_promised =
                pod.nominated || (self.openings.is_blocked(own) && waits.since(pod).is_none());
            if self.places[own] > 0 || (is_promised && !layout.subsets[own].is_closed()) {
                self.places[own] = self.places[own].saturating_sub(1);
                return None;
            }
        }

        // A pod is made again to be a probe only if its wait is over, or old pods are in its way. An
        // unplaced pod can already use a subset's nodes, so it becomes a probe only in a subset that lets
        // it use more nodes.
        let may_probe = is_overdue || own.is_some_and(|own| self.openings.is_blocked(own));
        let openings = self
            .openings
            .with_probes(|i| may_probe && (own.is_some() || layout.subsets[i].widens()));
        own.inspect(|&own| self.held[own] = self.held[own].saturating_sub(1));
        let answer = self.answer(pod, &openings, barriers);
        // Waiting in one closed subset is as good as waiting in another.
        let is_no_better = answer.is_some_and(|to| !openings.is_open(to))
            && own.is_some_and(|own| barriers.allows(own) && !layout.subsets[own].is_closed());
        let place = if is_no_better { own } else { answer };
        if let Some(place) = place {
            self.held[place] += 1;
            if openings.is_open(place) {
                self.openings.take_probe(place);
            }
        }
        // A subset that was closed before it was blocked has not failed this pod, which was its probe.
        let is_called_off = |own: usize| openings.blocked[own] > openings.closed_since(own);
        let kept_off = layout.keep_off_hash(openings.keeps_off());
        match own {
            None if place.is_none() => (pod.kept_off_by.as_ref().and(pod.subset_hash) != kept_off)
                .then_some(Cause::KeptOff),
            _ if place == own => None,
            Some(own) if !barriers.allows(own) && barriers.is_pinned_by_volume() => {
                Some(Cause::VolumesOutOfReach)
            }
            Some(own) if !barriers.allows(own) => Some(Cause::Contradiction),
            Some(own) if layout.bars(own) => Some(Cause::Interruptible),
            Some(own) if layout.subsets[own].is_closed() => Some(Cause::ClosedByHand),
            Some(own) if openings.has_tripped(own) && !is_called_off(own) => {
                Some(Cause::SubsetFailed)
            }
            Some(own) if openings.is_blocked(own) => Some(Cause::SubsetBlocked),
            _ => Some(Cause::Vacancy),
        }
    }

    /// Where admission would put the pod's replacement. `held` must be without the pod.
    fn answer(&self, pod: &Pod, openings: &Openings<'_>, barriers: &Barriers) -> Option<usize> {
        let Facts { spread, layout, view, size, .. } = *self.facts;
        let siblings = || self.revision.pods().filter(|other| other.uid != pod.uid);
        if let Some(owner) = view.target.as_deref().filter(|_| layout.target.kind.is_ordinal()) {
            let set = Ordinals { spread, layout, owner, pods: Some(&Vec::from_iter(siblings())) };
            return ordinal::place(set, pod.ordinal(), openings, barriers).ok()?.subset;
        }
        let predecessors = template_revision(pod)
            .map(|template| Predecessors::new(&spread.id.name, layout, template, siblings()));
        predecessors.unwrap_or_default().choose(layout, &self.held, size, openings, barriers)
    }
}

/// The same rule for the pods that no spread looks after any more. Admission would give them no rules.
#[derive(Default)]
pub struct Abandonment(super::pace::Pace);

impl Abandonment {
    /// `spread` is the one that the pod names, if that exists.
    pub fn cause(pod: &Pod, spread: Option<&Spread>) -> Option<Cause> {
        if pod.ruled_by().is_none() || pod.owner.is_none() || !pod.is_unschedulable() {
            return None;
        }
        match spread.filter(|spread| !spread.deleting).map(|spread| &spread.layout) {
            None => Some(Cause::SpreadDeleted),
            Some(Ok(layout)) if !layout.covers(pod) => Some(Cause::Unselected),
            Some(_) => None,
        }
    }

    /// Whether an uninstall would leave the pod waiting under rules that nobody will review again. That
    /// includes a pod which the scheduler has yet to try. The owner of a custom kind might not replace it.
    pub fn by_uninstall(pod: &Pod) -> bool {
        let is_made_again = pod.owner_kind().is_some_and(|kind| !kind.is_custom());
        pod.ruled_by().is_some() && pod.is_active() && pod.node.is_none() && is_made_again
    }

    /// The abandoned `pods` that may be deleted now.
    pub fn due<'pod>(&mut self, pods: Vec<&'pod Pod>, alarm: &Alarm) -> Vec<&'pod Pod> {
        self.0.limit(pods, |pod| pod, alarm)
    }
}
