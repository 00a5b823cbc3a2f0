//! Which pods to move, so that admission puts their replacements in a better place.

use super::Mobility;
use crate::{
    condition::name_list,
    objects::{Pod, Workload},
    placement::{Barriers, Openings, Revision, Survey, balance::Domains, cost, openings},
    rebalancer::{Ready, RebalancerReason::*, Zones, settling, zones::Outlook},
    spread::{Layout, Spread},
};

/// A spread's target, at one moment.
#[derive(Clone, Copy)]
pub struct SpreadSnapshot<'a, 'pod> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub target: &'a Workload,
    pub survey: &'a Survey<'pod>,
    /// The target's pods, including those that are terminating.
    pub pods: &'a [&'pod Pod],
    /// By subset, whether the scheduler has a node for it, room permitting.
    pub has_node: &'a [bool],
    pub zones: &'a Zones<'a>,
    /// `None` without `balanceAcross`.
    pub domains: Option<&'a Domains<'a>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move<'pod> {
    pub pod: &'pod Pod,
    pub from: Option<usize>,
    pub to: usize,
    /// Set if the pod stays in its subset, and moves to even out the domains.
    pub to_domain: Option<String>,
}

/// What a choice of moves depends on, apart from the workload. The default is for a single eviction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms<'a> {
    /// Whether replacements start first.
    pub is_surge: bool,
    /// The result of [`may_request_node`](super::may_request_node).
    pub may_request_node: &'a [bool],
    /// The UIDs of the pods that are being moved, and may be unready or replaced for that reason.
    pub leaving: &'a [&'a str],
    /// The UIDs of pods to pass over.
    pub skipped: &'a [&'a str],
    /// The UID of the only pod to consider.
    pub only: Option<&'a str>,
    pub mobility: Mobility,
}

impl<'pod> SpreadSnapshot<'_, 'pod> {
    /// How many pods must move before the workload fills exactly the first slots of the sequence.
    pub fn remaining(&self) -> u64 {
        let lacking = |revision: &Revision<'_>| {
            let wanted = self
                .layout
                .for_pods(revision.uninterruptible)
                .sequence
                .shape(revision.pods().count() as u64);
            let lack = |(i, wanted): (usize, &u64)| wanted.saturating_sub(well_placed(revision, i));
            wanted.iter().enumerate().map(lack).sum::<u64>()
        };
        self.survey.revisions.iter().map(lacking).sum()
    }

    /// How many pods may be missing or unready while the workload still counts as calm. A large
    /// workload is never quite still. A surge takes no pod away, so under it even a small workload may
    /// lack one.
    pub(crate) fn tolerance(&self, terms: Terms<'_>) -> u64 {
        (self.survey.size / 10).max(u64::from(terms.is_surge && self.survey.size > 1))
    }

    /// Why the workload is not calm enough for a move, if it is not.
    pub(super) fn instability(&self, terms: Terms<'_>) -> Option<Ready> {
        if self.layout.is_paused {
            return Some(Ready::yes(SpreadPaused, "Waiting for the spread to be resumed"));
        }
        let [revision] = &self.survey.revisions[..] else {
            return Some(Ready::yes(RolloutInProgress, "Waiting for the rollout to end"));
        };
        let tolerance = self.tolerance(terms) + terms.leaving.len().saturating_sub(1) as u64;
        let entries = self.spread.status.versioned_subset_statuses.values().flatten();
        let creating = entries.map(|entry| entry.creating_pods.len() as u64).sum();
        let (pods, size) = (revision.pods().count() as u64, self.survey.size);
        let changing = pods.abs_diff(size).max(pods.abs_diff(revision.size));
        let is_unobserved =
            tolerance == 0 && self.layout.target.kind.is_built_in() && !self.target.settled;
        // A replacement's create can land after its move was taken back. That replacement is counted
        // beside a pod that stays, so no move starts until it is gone.
        let has_leftover =
            terms.leaving.is_empty() && revision.pods().any(|pod| pod.replaces().is_some());
        if changing.max(creating) > tolerance
            || has_leftover
            || is_unobserved
            || self.target.deleting
            || !self.spread.is_counted()
        {
            return Some(settling());
        }
        // If one pod already finds no node, the replacement of each pod that we evict may find none
        // either.
        let is_short_of_room =
            !terms.is_surge && self.pods.iter().any(|pod| pod.is_unschedulable());
        let is_unsteady = changing + self.unavailable(terms.leaving).count() as u64 > tolerance;
        (is_short_of_room || is_unsteady).then(|| self.awaiting(terms.leaving))
    }

    /// Why the `leaving` pods are not yet replaced, if they are not. `ready_before` is how many pods
    /// were ready when their evictions began.
    pub(crate) fn unreplaced(&self, leaving: &[&str], ready_before: Option<i32>) -> Option<Ready> {
        let serves =
            |pod: &&&Pod| pod.is_ready() || (pod.is_active() && leaving.contains(&&*pod.uid));
        let needed =
            ready_before.map_or(u64::MAX, |pods| pods.unsigned_abs().into()).min(self.survey.size);
        let is_short = (self.pods.iter().filter(serves).count() as u64) < needed;
        self.instability(Terms { leaving, ..Terms::default() })
            .or_else(|| is_short.then(|| self.awaiting(leaving)))
    }

    fn unavailable(&self, except: &[&str]) -> impl Iterator<Item = &'pod Pod> {
        let is_out = |pod: &&Pod| {
            (pod.terminating || pod.is_active()) && !pod.is_ready() && !except.contains(&&*pod.uid)
        };
        self.pods.iter().copied().filter(is_out)
    }

    pub(super) fn awaiting(&self, except: &[&str]) -> Ready {
        let names = name_list(self.unavailable(except).map(|pod| pod.id.name.as_str()));
        Ready::yes(PodsUnavailable, format!("Waiting for pods to be ready or gone: {names}"))
    }

    /// The best moves, at least one and at most `most`, or why there is none.
    pub fn choose(&self, terms: Terms<'_>, most: usize) -> Result<Vec<Move<'pod>>, Ready> {
        let in_shape = Ready::yes(InShape, "");
        let Some(revision) = self
            .survey
            .revisions
            .first()
            .filter(|_| self.remaining() > 0 || terms.leaving.len() > 1)
        else {
            return Err(in_shape);
        };
        let mut strays = strays(revision, self.zones);
        strays.retain(|(pod, _)| {
            terms.only.is_none_or(|uid| pod.uid == uid) && !terms.skipped.contains(&&*pod.uid)
        });
        let immobility = |pod| terms.mobility.obstacle(&self.spread.id.name, pod);
        let fixed: Vec<_> = strays.extract_if(.., |(pod, _)| immobility(pod).is_some()).collect();
        let mut obstacle = fixed.first().and_then(|(pod, _)| immobility(pod)).map(|why| {
            let names = name_list(fixed.iter().map(|(pod, _)| pod.id.name.as_str()));
            Ready::no(PodsLeftAlone, format!("Pods that {why} are never moved: {names}"))
        });
        if strays.is_empty()
            && !self.layout.is_paused
            && let Some(why) = obstacle
        {
            return Err(why);
        }
        if let Some(instability) = self.instability(terms) {
            return Err(instability);
        }
        if revision.pods().count() == 1 && terms.leaving.len() < 2 && !terms.is_surge {
            let why = "A workload's only pod is never moved by an eviction; use the strategy Surge";
            return Err(Ready::no(PodsLeftAlone, why));
        }

        let mut counts: Vec<_> = revision.members.iter().map(|pods| pods.len() as u64).collect();
        let mut surplus: Vec<_> = (0..counts.len())
            .map(|i| well_placed(revision, i).saturating_sub(revision.wanted[i]))
            .collect();
        let (mut moves, closures) =
            (Vec::new(), openings::closures(self.layout, &self.spread.status));
        for (pod, from) in strays {
            let overfull = from.filter(|_| !is_misplaced(revision, pod));
            if overfull.is_some_and(|subset| surplus[subset] == 0) {
                continue;
            }
            let mut staying = counts.clone();
            if let Some(subset) = from {
                staying[subset] -= 1;
            }
            match self
                .destination(revision, &staying, terms)
                .and_then(|to| self.keeping_zones(pod, to, terms))
            {
                // One pending pod is enough to ask an autoscaler for a node, and a closed subset takes
                // only one probe. So such a move is made alone.
                Ok(to) if self.needs_node(pod, to) || closures[to] => {
                    let alone = Move { pod, from, to, to_domain: None };
                    return Ok(if moves.is_empty() { vec![alone] } else { moves });
                }
                Ok(to) => {
                    if let Some(subset) = overfull {
                        surplus[subset] -= 1;
                    }
                    staying[to] += 1;
                    counts = staying;
                    moves.push(Move { pod, from, to, to_domain: None });
                }
                Err(why) => obstacle = Some(why),
            }
            if moves.len() >= most.max(1) {
                break;
            }
        }
        if moves.is_empty() { Err(obstacle.unwrap_or(in_shape)) } else { Ok(moves) }
    }

    /// Whether the replacement of this pod must wait for an autoscaler in that subset.
    pub(crate) fn needs_node(&self, pod: &Pod, to: usize) -> bool {
        !self.has_node[to] || self.zones.outlook(pod, to) == Outlook::NeedsNode
    }

    /// Returns `to`, unless moving the pod there would break a hard rule on zones that is met now.
    fn keeping_zones(&self, pod: &Pod, to: usize, terms: Terms<'_>) -> Result<usize, Ready> {
        let (pod_name, name) = (&pod.id.name, &self.layout.subsets[to].name);
        match self.zones.outlook(pod, to) {
            Outlook::BreaksHardRule => Err(Ready::no(
                PodsLeftAlone,
                format!(
                    "Moving {pod_name} to subset {name} would break a topology spread constraint"
                ),
            )),
            // We create a surge's replacement ourselves, and can tell it which zone to ask for. We
            // cannot tell the replacement of an evicted pod.
            Outlook::NeedsNode if !terms.is_surge && self.has_node[to] => Err(Ready::yes(
                NoUsableNode,
                format!(
                    "Waiting for a node in subset {name} on which {pod_name} keeps its topology spread constraint"
                ),
            )),
            _ => Ok(to),
        }
    }

    /// The subset in which admission would put a new pod, given these `counts` of pods by subset. It is
    /// an error unless that subset lacks pods and can take one.
    fn destination(
        &self,
        revision: &Revision<'_>,
        counts: &[u64],
        terms: Terms<'_>,
    ) -> Result<usize, Ready> {
        let layout = self.layout.for_pods(revision.uninterruptible);
        let (sequence, openings) =
            (&layout.sequence, Openings::of(&layout, &self.spread.status, &revision.name));
        let name = |subset: usize| &self.layout.subsets[subset].name;
        let lacks_pods = |subset: &usize| counts[*subset] < revision.wanted[*subset];
        let home = sequence.earliest(counts, |_| true).filter(lacks_pods);
        let home = home.ok_or_else(|| {
            Ready::yes(NoRoom, "No subset has room for the pods that are out of place")
        })?;
        let chosen = openings.choose(counts, &Barriers::default());
        match chosen.filter(|to| lacks_pods(to) && openings.is_open(*to)) {
            None => Err(Ready::yes(
                DestinationClosed,
                format!("Waiting for subset {} to reopen", name(home)),
            )),
            Some(to) if !self.has_node[to] && terms.may_request_node.get(to) != Some(&true) => {
                Err(Ready::yes(
                    NoUsableNode,
                    format!("Waiting for a usable node in subset {}", name(to)),
                ))
            }
            Some(to)
                if is_failing(&revision.members[to], terms.leaving.len().saturating_sub(1)) =>
            {
                Err(Ready::yes(
                    PodsUnavailable,
                    format!(
                        "Waiting for the pods of subset {} to find nodes and be ready",
                        name(to)
                    ),
                ))
            }
            Some(to) => Ok(to),
        }
    }
}

/// Whether a subset's pods fare so badly that no more are moved there. `starting` pods may be unready
/// because they have just replaced others.
pub fn is_failing(pods: &[&Pod], starting: usize) -> bool {
    let unready = pods.iter().filter(|pod| !pod.is_ready()).count();
    pods.iter().any(|pod| pod.is_unschedulable()) || unready > pods.len() / 10 + starting
}

fn well_placed(revision: &Revision<'_>, subset: usize) -> u64 {
    revision.members[subset].iter().filter(|pod| !is_misplaced(revision, pod)).count() as u64
}

fn is_misplaced(revision: &Revision<'_>, pod: &Pod) -> bool {
    revision.misplaced.iter().any(|other| std::ptr::eq(*other, pod))
}

/// The pods that could be moved, each with its subset, best first. Pods whose move keeps the zones even
/// come first, then pods on a wrong node, and then the cheapest. A pod that is not ready comes last,
/// since its replacement may never be ready either.
fn strays<'pod>(revision: &Revision<'pod>, zones: &Zones<'_>) -> Vec<(&'pod Pod, Option<usize>)> {
    let mut strays: Vec<_> = revision.unplaced.iter().map(|pod| (*pod, None)).collect();
    for (subset, pods) in revision.members.iter().enumerate() {
        let is_overfull = well_placed(revision, subset) > revision.wanted[subset];
        let movable = pods.iter().filter(|pod| is_overfull || is_misplaced(revision, pod));
        strays.extend(movable.map(|pod| (*pod, Some(subset))));
    }
    strays.sort_by_cached_key(|(pod, _)| {
        let outlook = revision.lacking().map(|to| zones.outlook(pod, to)).min();
        (!pod.is_ready(), outlook, !is_misplaced(revision, pod), cost::expendability(pod))
    });
    strays
}
