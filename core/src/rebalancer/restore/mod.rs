//! Which pods to move, so that admission puts their replacements in a better place.

use jiff::{SignedDuration, Timestamp};

use super::{Zones, settling, zones::Outlook};
use crate::{
    condition::{Verdict, name_list},
    objects::{Kind, Pod, Workload},
    placement::{Barriers, Openings, Revision, Survey, cost, openings},
    spread::{Layout, Spread},
};

const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(30);
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_hours(6);

/// A spread's target, at one moment.
#[derive(Clone, Copy)]
pub struct SpreadSnapshot<'a, 'pod> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub target: &'a Workload,
    pub survey: &'a Survey<'pod>,
    /// Terminating ones too.
    pub pods: &'a [&'pod Pod],
    /// By subset, whether the scheduler has a node for it, room permitting.
    pub has_node: &'a [bool],
    pub zones: &'a Zones<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move<'pod> {
    pub pod: &'pod Pod,
    pub from: Option<usize>,
    pub to: usize,
}

/// What a choice of moves goes by, beyond the workload. The default is one eviction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms<'a> {
    /// Whether replacements start first.
    pub is_surge: bool,
    /// By subset, whether one pod may be sent there although it has no node, so that an autoscaler adds one.
    pub may_ask: &'a [bool],
    /// The UIDs of the pods that are being moved, and may be unready or replaced for that reason.
    pub leaving: &'a [&'a str],
    /// The UIDs of pods to pass over.
    pub held: &'a [&'a str],
    /// The UID of the only pod to consider.
    pub only: Option<&'a str>,
    pub mobility: Mobility,
}

/// Which pods may be removed for the sake of a shape.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mobility {
    pub moves_local_data: bool,
    /// Whether the workload has one pod, and its owner never asked for moves. It may be a database.
    pub spares_only_pod: bool,
    pub now: Timestamp,
}

impl Mobility {
    /// What a pod would lose by going, if anything.
    pub fn loss(self, pod: &Pod) -> Option<&'static str> {
        if pod.protection.holds_at(self.now) {
            Some("ask not to be evicted")
        } else if pod.protection.has_local_data && !self.moves_local_data {
            Some("have local data, unless moveLocalData is set or they are marked safe to evict,")
        } else {
            None
        }
    }

    /// Why a pod is never moved, if it is not.
    fn obstacle(self, pod: &Pod) -> Option<&'static str> {
        let is_spared = self.spares_only_pod && !pod.protection.is_safe_to_evict;
        match pod.owner_kind() {
            Some(Kind::Job) => Some("belong to a Job"),
            Some(kind) if kind.is_ordinal() => Some("belong to a StatefulSet"),
            _ if pod.has_claim => Some("are bound to a volume"),
            _ => self.loss(pod).or(is_spared
                .then_some("are their workload's only one, unless they are marked safe to evict,")),
        }
    }
}

impl<'pod> SpreadSnapshot<'_, 'pod> {
    /// How many pods must move before the workload holds its first slots.
    pub fn remaining(&self) -> u64 {
        let lacking = |revision: &Revision<'_>| {
            let wanted = self.layout.sequence.shape(revision.pods().count() as u64);
            let lack = |(i, wanted): (usize, &u64)| wanted.saturating_sub(well_placed(revision, i));
            wanted.iter().enumerate().map(lack).sum::<u64>()
        };
        self.survey.revisions.iter().map(lacking).sum()
    }

    /// How many pods may be missing or unready while the workload still counts as calm. A large one
    /// is never quite still, and a surge takes nothing from a small one.
    pub fn slack(&self, terms: Terms<'_>) -> u64 {
        (self.survey.size / 10).max(u64::from(terms.is_surge && self.survey.size > 1))
    }

    /// Why no pod can be spared now.
    fn unrest(&self, terms: Terms<'_>) -> Option<Verdict> {
        if self.layout.is_paused {
            return Some(Verdict::yes("SpreadPaused", "Waiting for the spread to be resumed"));
        }
        let [revision] = &self.survey.revisions[..] else {
            return Some(Verdict::yes("RolloutInProgress", "Waiting for the rollout to end"));
        };
        let slack = self.slack(terms) + terms.leaving.len().saturating_sub(1) as u64;
        let entries = self.spread.status.versioned_subset_statuses.values().flatten();
        let creating = entries.map(|entry| entry.creating_pods.len() as u64).sum();
        let (pods, size) = (revision.pods().count() as u64, self.survey.size);
        let changing = pods.abs_diff(size).max(pods.abs_diff(revision.size));
        let is_unobserved =
            slack == 0 && self.layout.target.kind.is_built_in() && !self.target.settled;
        // A create that landed after its move was taken back. It stands for a pod that stays.
        let has_leftover =
            terms.leaving.is_empty() && revision.pods().any(|pod| pod.replaces().is_some());
        if changing.max(creating) > slack
            || has_leftover
            || is_unobserved
            || self.target.deleting
            || !self.spread.is_counted()
        {
            return Some(settling());
        }
        // One that finds no room may be joined by each that we evict.
        let is_short_of_room =
            !terms.is_surge && self.pods.iter().any(|pod| pod.is_unschedulable());
        let is_unsteady = changing + self.unavailable(terms.leaving).count() as u64 > slack;
        (is_short_of_room || is_unsteady).then(|| self.awaiting(terms.leaving))
    }

    /// Why the evictions of these pods are not yet made good, if they are not. `ready_before` pods were ready.
    pub fn unreplaced(&self, leaving: &[&str], ready_before: Option<i32>) -> Option<Verdict> {
        let serves =
            |pod: &&&Pod| pod.is_ready() || (pod.is_active() && leaving.contains(&&*pod.uid));
        let needed =
            ready_before.map_or(u64::MAX, |pods| pods.unsigned_abs().into()).min(self.survey.size);
        let is_short = (self.pods.iter().filter(serves).count() as u64) < needed;
        self.unrest(Terms { leaving, ..Terms::default() })
            .or_else(|| is_short.then(|| self.awaiting(leaving)))
    }

    fn unavailable(&self, except: &[&str]) -> impl Iterator<Item = &'pod Pod> {
        let is_out = |pod: &&Pod| {
            (pod.terminating || pod.is_active()) && !pod.is_ready() && !except.contains(&&*pod.uid)
        };
        self.pods.iter().copied().filter(is_out)
    }

    fn awaiting(&self, except: &[&str]) -> Verdict {
        let names = name_list(self.unavailable(except).map(|pod| pod.id.name.as_str()));
        Verdict::yes("PodsUnavailable", format!("Waiting for pods to be ready or gone: {names}"))
    }

    /// The best moves, from one up to `most`, or why there is none.
    pub fn choose(&self, terms: Terms<'_>, most: usize) -> Result<Vec<Move<'pod>>, Verdict> {
        let in_shape = Verdict::yes("InShape", "");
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
            terms.only.is_none_or(|uid| pod.uid == uid) && !terms.held.contains(&&*pod.uid)
        });
        let immobility = |pod| terms.mobility.obstacle(pod);
        let fixed: Vec<_> = strays.extract_if(.., |(pod, _)| immobility(pod).is_some()).collect();
        let mut obstacle = fixed.first().and_then(|(pod, _)| immobility(pod)).map(|why| {
            let names = name_list(fixed.iter().map(|(pod, _)| pod.id.name.as_str()));
            Verdict::no("PodsLeftAlone", format!("Pods that {why} are never moved: {names}"))
        });
        if obstacle.is_some() && strays.is_empty() && !self.layout.is_paused {
            return Err(obstacle.unwrap_or(in_shape));
        }
        if let Some(unrest) = self.unrest(terms) {
            return Err(unrest);
        }
        if revision.pods().count() == 1 && terms.leaving.len() < 2 && !terms.is_surge {
            let why = "A workload's only pod is never moved by an eviction; use the strategy Surge";
            return Err(Verdict::no("PodsLeftAlone", why));
        }

        let mut held: Vec<_> = revision.members.iter().map(|pods| pods.len() as u64).collect();
        let mut surplus: Vec<_> = (0..held.len())
            .map(|i| well_placed(revision, i).saturating_sub(revision.wanted[i]))
            .collect();
        let (mut moves, closures) =
            (Vec::new(), openings::closures(self.layout, &self.spread.status));
        for (pod, from) in strays {
            let overfull = from.filter(|_| !is_misplaced(revision, pod));
            if overfull.is_some_and(|subset| surplus[subset] == 0) {
                continue;
            }
            let mut staying = held.clone();
            from.inspect(|&subset| staying[subset] -= 1);
            match self
                .destination(revision, &staying, terms)
                .and_then(|to| self.keeping_zones(pod, to, terms))
            {
                // One pending pod is enough to ask for a pool, and a closed subset takes one probe.
                Ok(to) if self.needs_node(pod, to) || closures[to] => {
                    return Ok(if moves.is_empty() { vec![Move { pod, from, to }] } else { moves });
                }
                Ok(to) => {
                    overfull.inspect(|&subset| surplus[subset] -= 1);
                    staying[to] += 1;
                    held = staying;
                    moves.push(Move { pod, from, to });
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
    pub fn needs_node(&self, pod: &Pod, to: usize) -> bool {
        !self.has_node[to] || self.zones.outlook(pod, to) == Outlook::NeedsNode
    }

    /// That subset, unless moving the pod there would break a hard rule on zones that holds now.
    fn keeping_zones(&self, pod: &Pod, to: usize, terms: Terms<'_>) -> Result<usize, Verdict> {
        let (pod_name, name) = (&pod.id.name, &self.layout.subsets[to].name);
        match self.zones.outlook(pod, to) {
            Outlook::Breaks => Err(Verdict::no(
                "PodsLeftAlone",
                format!(
                    "Moving {pod_name} to subset {name} would break a topology spread constraint"
                ),
            )),
            // Only a surge's own pod can be told which zone to ask for.
            Outlook::NeedsNode if !terms.is_surge && self.has_node[to] => Err(Verdict::yes(
                "NoUsableNode",
                format!(
                    "Waiting for a node in subset {name} on which {pod_name} keeps its topology spread constraint"
                ),
            )),
            _ => Ok(to),
        }
    }

    /// Where admission would put a pod beside these, if that is any better.
    fn destination(
        &self,
        revision: &Revision<'_>,
        held: &[u64],
        terms: Terms<'_>,
    ) -> Result<usize, Verdict> {
        let (sequence, openings) =
            (&self.layout.sequence, Openings::of(self.layout, &self.spread.status, &revision.name));
        let name = |subset: usize| &self.layout.subsets[subset].name;
        let lacks_pods = |subset: &usize| held[*subset] < revision.wanted[*subset];
        let home = sequence.earliest(held, |_| true).filter(lacks_pods);
        let home = home.ok_or_else(|| {
            Verdict::yes("NoRoom", "No subset has room for the pods that are out of place")
        })?;
        let chosen = openings.choose(held, &Barriers::default());
        match chosen.filter(|to| lacks_pods(to) && openings.is_open(*to)) {
            None => Err(Verdict::yes(
                "DestinationClosed",
                format!("Waiting for subset {} to reopen", name(home)),
            )),
            Some(to) if !self.has_node[to] && terms.may_ask.get(to) != Some(&true) => {
                Err(Verdict::yes(
                    "NoUsableNode",
                    format!("Waiting for a usable node in subset {}", name(to)),
                ))
            }
            Some(to)
                if is_failing(&revision.members[to], terms.leaving.len().saturating_sub(1)) =>
            {
                Err(Verdict::yes(
                    "PodsUnavailable",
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

/// Whether a subset's pods fare so badly that it gets no more. A few may be `starting` in others' places.
pub(super) fn is_failing(pods: &[&Pod], starting: usize) -> bool {
    let unready = pods.iter().filter(|pod| !pod.is_ready()).count();
    pods.iter().any(|pod| pod.is_unschedulable()) || unready > pods.len() / 10 + starting
}

/// The pause after this many moves in a row that did no good.
pub fn backoff(setbacks: i32) -> SignedDuration {
    (FIRST_BACKOFF * (1 << (setbacks.clamp(1, 16) - 1))).min(LONGEST_BACKOFF)
}

fn well_placed(revision: &Revision<'_>, subset: usize) -> u64 {
    revision.members[subset].iter().filter(|pod| !is_misplaced(revision, pod)).count() as u64
}

fn is_misplaced(revision: &Revision<'_>, pod: &Pod) -> bool {
    revision.misplaced.iter().any(|other| std::ptr::eq(*other, pod))
}

/// The pods that could make way, each with its subset: those that leave the zones even, those on a
/// wrong node, and then by cost.
/// One that is not ready comes last, since its replacement may never be either.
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

#[cfg(test)]
mod tests;
