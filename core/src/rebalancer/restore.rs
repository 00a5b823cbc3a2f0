//! Which pods to move, so that admission puts their replacements in a better place.

use jiff::SignedDuration;

use super::settling;
use crate::{
    condition::{Verdict, name_list},
    objects::{Kind, Pod, Workload},
    placement::{Barriers, Openings, Revision, Survey, cost, openings},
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

    /// How many pods may be missing or unready while the workload still counts as calm. A large one
    /// is never quite still, and a surge takes nothing from a small one.
    pub fn slack(&self, terms: Terms<'_>) -> u64 {
        (self.survey.size / 10).max(u64::from(terms.is_surge && self.survey.size > 1))
    }

    /// Why no pod can be spared now.
    fn unrest(&self, terms: Terms<'_>) -> Option<Verdict> {
        if self.policy.is_paused {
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
            slack == 0 && self.policy.target.kind.is_built_in() && !self.target.settled;
        if changing.max(creating) > slack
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
        let mut strays = strays(revision);
        strays.retain(|(pod, _)| {
            terms.only.is_none_or(|uid| pod.uid == uid) && !terms.held.contains(&&*pod.uid)
        });
        let fixed: Vec<_> = strays.extract_if(.., |(pod, _)| immobility(pod).is_some()).collect();
        let mut obstacle = fixed.first().and_then(|(pod, _)| immobility(pod)).map(|why| {
            let names = name_list(fixed.iter().map(|(pod, _)| pod.id.name.as_str()));
            Verdict::no("PodsLeftAlone", format!("Pods that {why} are never moved: {names}"))
        });
        if obstacle.is_some() && strays.is_empty() {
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
            (Vec::new(), openings::closures(self.policy, &self.spread.status));
        for (pod, from) in strays {
            let overfull = from.filter(|_| !is_misplaced(revision, pod));
            if overfull.is_some_and(|subset| surplus[subset] == 0) {
                continue;
            }
            let mut staying = held.clone();
            from.inspect(|&subset| staying[subset] -= 1);
            match self.destination(revision, &staying, terms) {
                // One pending pod is enough to ask for a pool, and a closed subset takes one probe.
                Ok(to) if !self.has_node[to] || closures[to] => {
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

    /// Where admission would put a pod beside these, if that is any better.
    fn destination(
        &self,
        revision: &Revision<'_>,
        held: &[u64],
        terms: Terms<'_>,
    ) -> Result<usize, Verdict> {
        let (sequence, openings) =
            (&self.policy.sequence, Openings::of(self.policy, &self.spread.status, &revision.name));
        let name = |subset: usize| &self.policy.subsets[subset].name;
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

/// The pods that could make way, each with its subset: those on a wrong node, and then by cost.
/// One that is not ready comes last, since its replacement may never be either.
fn strays<'pod>(revision: &Revision<'pod>) -> Vec<(&'pod Pod, Option<usize>)> {
    let mut strays: Vec<_> = revision.unplaced.iter().map(|pod| (*pod, None)).collect();
    for (subset, pods) in revision.members.iter().enumerate() {
        let is_overfull = well_placed(revision, subset) > revision.wanted[subset];
        let movable = pods.iter().filter(|pod| is_overfull || is_misplaced(revision, pod));
        strays.extend(movable.map(|pod| (*pod, Some(subset))));
    }
    strays.sort_by_cached_key(|(pod, _)| {
        (!pod.is_ready(), !is_misplaced(revision, pod), cost::expendability(pod))
    });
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
            snapshot.choose(Terms::default(), 1).map_or_else(
                |why| why.reason.into(),
                |found| format!("{:?} to {}", found[0].from, found[0].to),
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

    /// The moves of a workload whose pods are all in `b`, and of which the first few are changed.
    fn wave(
        size: usize,
        changed: usize,
        change: fn(Pod) -> Pod,
        terms: Terms<'_>,
        has_node: bool,
    ) -> Result<usize, &'static str> {
        let ready = |i| Pod { ready_since: Some(at(0)), uid: format!("{i}"), ..pod("p", "b") };
        let pods = Vec::from_iter(
            (0..size).map(|i| if i < changed { change(ready(i)) } else { ready(i) }),
        );
        let (spread, target) = (&spread("70% -"), &owner(size as u64));
        let policy = spread.in_force().unwrap();
        let (survey, has_node) =
            (&crate::testing::survey(policy, size as u64, &pods), &[has_node, true]);
        let snapshot = SpreadSnapshot {
            spread,
            policy,
            target,
            survey,
            pods: &Vec::from_iter(&pods),
            has_node,
        };
        let moves = snapshot.choose(terms, 50).map_err(|why| why.reason)?;
        assert!(moves.iter().all(|one| one.pod.is_ready() && !one.pod.protected));
        Ok(moves.len())
    }

    #[test]
    fn a_wave_passes_over_what_cannot_move_and_bears_a_tenth_that_is_unready() {
        let (evict, surge) = (Terms::default(), Terms { is_surge: true, ..Terms::default() });
        let unready: fn(Pod) -> Pod = |pod| Pod { ready_since: None, ..pod };
        let protected: fn(Pod) -> Pod = |pod| Pod { protected: true, ..pod };
        assert_eq!(wave(100, 10, unready, evict, true), Ok(50));
        assert_eq!(wave(100, 11, unready, evict, true), Err("PodsUnavailable"));
        assert_eq!(wave(10, 2, protected, evict, true), Ok(7));
        assert_eq!(wave(10, 5, protected, evict, true), Ok(5));
        assert_eq!(
            [evict, surge].map(|terms| wave(4, 1, unready, terms, true)),
            [Err("PodsUnavailable"), Ok(3)]
        );
        assert_eq!(
            [evict, surge].map(|terms| wave(1, 0, unready, terms, true)),
            [Err("PodsLeftAlone"), Ok(1)]
        );
        let asking = Terms { may_ask: &[true, false], ..surge };
        assert_eq!(
            [surge, asking].map(|terms| wave(10, 0, unready, terms, false)),
            [Err("NoUsableNode"), Ok(1)]
        );
    }
}
