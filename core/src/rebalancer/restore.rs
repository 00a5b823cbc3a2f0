//! Which pod to evict, so that admission puts its replacement in a better place.

use jiff::SignedDuration;

use crate::{
    condition::{Verdict, name_list},
    objects::{Kind, Pod, Workload},
    placement::{Barriers, Openings, Revision, Survey, cost},
    spread::{Policy, Spread},
};

const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(30);
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_hours(6);

/// A spread's target, at one moment.
#[derive(Clone, Copy)]
pub struct SpreadSnapshot<'a, 'pod> {
    pub spread: &'a Spread,
    pub policy: &'a Policy,
    pub target: &'a Workload,
    pub survey: &'a Survey<'pod>,
    /// Terminating ones too.
    pub pods: &'a [&'pod Pod],
    /// By subset, whether the scheduler has a node for it, room permitting.
    pub has_node: &'a [bool],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move<'pod> {
    pub pod: &'pod Pod,
    pub from: Option<usize>,
    pub to: usize,
}

impl<'pod> SpreadSnapshot<'_, 'pod> {
    /// How many pods must move before the workload holds its first slots.
    pub fn remaining(&self) -> u64 {
        let lacking = |revision: &Revision<'_>| {
            let wanted = self.policy.sequence.shape(revision.pods().count() as u64);
            let lack = |(i, wanted): (usize, &u64)| wanted.saturating_sub(well_placed(revision, i));
            wanted.iter().enumerate().map(lack).sum::<u64>()
        };
        self.survey.revisions.iter().map(lacking).sum()
    }

    /// Why no pod can be spared now. The one that is `draining` may be unready for that reason.
    pub fn unrest(&self, draining: Option<&str>) -> Option<Verdict> {
        let mut entries = self.spread.status.versioned_subset_statuses.values().flatten();
        let is_creating = entries.any(|entry| !entry.creating_pods.is_empty());
        let is_unobserved = self.policy.target.kind.is_built_in() && !self.target.settled;
        if self.policy.is_paused {
            return Some(Verdict::yes("SpreadPaused", "Waiting for the spread to be resumed"));
        }
        if self.survey.revisions.len() > 1 {
            return Some(Verdict::yes("RolloutInProgress", "Waiting for the rollout to end"));
        }
        let is_changing = self.survey.is_scaling || is_creating || is_unobserved;
        if is_changing || self.target.deleting || !self.spread.is_counted() {
            return Some(Verdict::yes("WorkloadChanging", "Waiting for the workload to settle"));
        }
        unavailable(self.pods, draining)
    }

    /// The best move, or why there is none. With `only`, whether that pod is still worth moving.
    pub fn choose(&self, only: Option<&str>) -> Result<Move<'pod>, Verdict> {
        let in_shape = Verdict::yes("InShape", "");
        let Some(revision) = self.survey.revisions.first().filter(|_| self.remaining() > 0) else {
            return Err(in_shape);
        };
        let mut strays = strays(revision);
        strays.retain(|(pod, _)| only.is_none_or(|uid| pod.uid == uid));
        let fixed: Vec<_> = strays.extract_if(.., |(pod, _)| immobility(pod).is_some()).collect();
        let mut obstacle = fixed.first().and_then(|(pod, _)| immobility(pod)).map(|why| {
            let names = name_list(fixed.iter().map(|(pod, _)| pod.id.name.as_str()));
            Verdict::no("PodsLeftAlone", format!("Pods that {why} are never moved: {names}"))
        });
        if obstacle.is_some() && strays.is_empty() {
            return Err(obstacle.unwrap_or(in_shape));
        }
        if let Some(unrest) = self.unrest(only) {
            return Err(unrest);
        }
        if revision.pods().count() == 1 {
            let why = "A workload's only pod is never moved; run two, or restart its rollout";
            return Err(Verdict::no("PodsLeftAlone", why));
        }
        for (pod, from) in strays {
            match self.destination(revision, from) {
                Ok(to) => return Ok(Move { pod, from, to }),
                Err(why) => obstacle = Some(why),
            }
        }
        Err(obstacle.unwrap_or(in_shape))
    }

    /// Where admission would put the replacement of a pod of this subset, if that is any better.
    fn destination(&self, revision: &Revision<'_>, from: Option<usize>) -> Result<usize, Verdict> {
        let (sequence, openings) =
            (&self.policy.sequence, Openings::of(self.policy, &self.spread.status, &revision.name));
        let staying = |i: usize| revision.members[i].len() as u64 - u64::from(from == Some(i));
        let held: Vec<_> = (0..revision.members.len()).map(staying).collect();
        let name = |subset: usize| &self.policy.subsets[subset].name;
        let lacks_pods = |subset: &usize| held[*subset] < revision.wanted[*subset];
        let home = sequence.earliest(&held, |_| true).filter(lacks_pods);
        let home = home.ok_or_else(|| {
            Verdict::yes("NoRoom", "No subset has room for the pods that are out of place")
        })?;
        let chosen = openings.choose(&held, &Barriers::default());
        match chosen.filter(|to| lacks_pods(to) && openings.is_open(*to)) {
            None => Err(Verdict::yes(
                "DestinationClosed",
                format!("Waiting for subset {} to reopen", name(home)),
            )),
            Some(to) if !self.has_node[to] => Err(Verdict::yes(
                "NoUsableNode",
                format!("Waiting for a usable node in subset {}", name(to)),
            )),
            Some(to) => Ok(to),
        }
    }
}

/// The pods that keep a workload from being whole, if any do.
fn unavailable(pods: &[&Pod], except: Option<&str>) -> Option<Verdict> {
    let unready = pods.iter().filter(|pod| {
        (pod.terminating || pod.is_active()) && !pod.is_ready() && except != Some(&pod.uid)
    });
    let names = name_list(unready.map(|pod| pod.id.name.as_str()));
    (!names.is_empty()).then(|| {
        Verdict::yes("PodsUnavailable", format!("Waiting for pods to be ready or gone: {names}"))
    })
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

/// The pods that could make way, each with its subset: those on a wrong node, and then by cost.
fn strays<'pod>(revision: &Revision<'pod>) -> Vec<(&'pod Pod, Option<usize>)> {
    let mut strays: Vec<_> = revision.unplaced.iter().map(|pod| (*pod, None)).collect();
    for (subset, pods) in revision.members.iter().enumerate() {
        let is_overfull = well_placed(revision, subset) > revision.wanted[subset];
        let movable = pods.iter().filter(|pod| is_overfull || is_misplaced(revision, pod));
        strays.extend(movable.map(|pod| (*pod, Some(subset))));
    }
    strays.sort_by_cached_key(|(pod, _)| (!is_misplaced(revision, pod), cost::expendability(pod)));
    strays
}

/// Why a pod is never moved, if it is not.
fn immobility(pod: &Pod) -> Option<&'static str> {
    match pod.owner_kind() {
        Some(Kind::Job) => Some("belong to a Job"),
        Some(kind) if kind.is_ordinal() => Some("belong to a StatefulSet"),
        _ if pod.protected => Some("ask not to be evicted"),
        _ => pod.has_claim.then_some("are bound to a volume"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        placement::Subject,
        testing::{at, closed, owner, pod, spread},
    };

    /// One ready pod per letter, in the subset of that name, with `change` applied to the first.
    fn choose(
        spread: &Spread,
        subsets: &str,
        has_node: [bool; 3],
        change: impl Fn(Pod) -> Pod,
    ) -> (u64, String) {
        let mut pods: Vec<_> = subsets
            .chars()
            .map(|subset| Pod { ready_since: Some(at(0)), ..pod("p", &subset.to_string()) })
            .collect();
        pods[0] = change(pods[0].clone());
        let (policy, target, pods) =
            (spread.in_force().unwrap(), &owner(pods.len() as u64), &Vec::from_iter(&pods));
        let survey = &Subject {
            spread: "web",
            policy,
            target: Some(target),
            declared: None,
            owners: &[],
            pods,
        }
        .survey(|_| None);
        let snapshot = SpreadSnapshot { spread, policy, target, survey, pods, has_node: &has_node };
        (
            snapshot.remaining(),
            snapshot.choose(None).map_or_else(
                |why| why.reason.into(),
                |found| format!("{:?} to {}", found.from, found.to),
            ),
        )
    }

    #[test]
    fn a_pod_moves_only_if_its_replacement_would_land_better() {
        for (spread, pods, has_node, remaining, expected) in [
            (spread("2 -"), "aab", [true; 3], 0, "InShape"),
            (spread("2 -"), "bbb", [true; 3], 2, "Some(1) to 0"),
            (spread("1 -"), "aaa", [true; 3], 2, "Some(0) to 1"),
            (spread("1 -"), "ax", [true; 3], 1, "None to 1"),
            (spread("1 1"), "aabx", [true; 3], 0, "InShape"),
            (spread("2 -"), "bbb", [false, true, true], 2, "NoUsableNode"),
            (closed("2 -", 0), "bbb", [true; 3], 2, "DestinationClosed"),
            (closed("1 1 -", 0), "ccc", [true; 3], 2, "Some(2) to 1"),
        ] {
            assert_eq!(
                choose(&spread, pods, has_node, |pod| pod),
                (remaining, expected.into()),
                "{pods}"
            );
        }
    }

    #[test]
    fn no_pod_moves_while_another_is_out_or_if_it_has_a_volume() {
        let reason =
            |pods, change: fn(Pod) -> Pod| choose(&spread("1 -"), pods, [true; 3], change).1;
        assert_eq!(reason("bb", |pod| Pod { ready_since: None, ..pod }), "PodsUnavailable");
        assert_eq!(reason("bb", |pod| Pod { terminating: true, ..pod }), "WorkloadChanging");
        assert_eq!(reason("b", |pod| Pod { has_claim: true, ..pod }), "PodsLeftAlone");
        assert_eq!(reason("b", |pod| pod), "PodsLeftAlone");
        assert_eq!(reason("bb", |pod| Pod { has_claim: true, ..pod }), "Some(1) to 0");
    }

    #[test]
    fn setbacks_double_the_pause_up_to_a_limit() {
        assert_eq!(
            [1, 2, 3, 99].map(|setbacks| backoff(setbacks).as_secs()),
            [30, 60, 120, 21_600]
        );
    }
}
