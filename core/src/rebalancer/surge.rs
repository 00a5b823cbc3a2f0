//! Moves that start the replacement first.
//!
//! A pod is [released](crate::objects::Release) from its ReplicaSet, which makes another while it
//! goes on serving. It is drained and evicted once that one is available in a better place, and put
//! back otherwise. Each phase is in the status before it is acted on.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Move, SpreadSnapshot, Surge, SurgeMove, SurgePhase, restore::is_failing};
use crate::{
    api::stored_time,
    condition::Verdict,
    objects::{Kind, Pod, Workload},
    placement::Revision,
    rescheduling::RENEWAL,
};

/// Times on pods are in whole seconds, and a Service takes a moment to learn of a ready pod.
const MARGIN: SignedDuration = SignedDuration::from_secs(2);
/// A ReplicaSet has acted on a change by then, or cannot.
const ACTED: SignedDuration = SignedDuration::from_secs(30);

/// What is known of a wave of moves.
#[derive(Clone, Copy)]
pub struct Facts<'a, 'pod> {
    /// `None` if the spread or its target is gone, or the Rebalancer is to stop.
    pub snapshot: Option<SpreadSnapshot<'a, 'pod>>,
    pub replica_set: Option<&'a Workload>,
    /// Its active pods.
    pub siblings: &'a [&'pod Pod],
    /// Those of the moves that are still active.
    pub moving: &'a [&'pod Pod],
    /// The UIDs of the siblings whose node is down, cordoned or gone.
    pub doomed: &'a [&'pod str],
    /// The target's `minReadySeconds`.
    pub min_ready: SignedDuration,
    /// How long a pod may wait for a node before that is a failure.
    pub node_wait: SignedDuration,
    pub now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step<'pod> {
    Release(&'pod Pod),
    /// Begin to drain it. Its move is [`SurgePhase::Leaving`] until [`Surge::drain_ended`].
    Drain(&'pod Pod, SurgeMove),
    /// Give a replacement the lowest cost, so that it is the one that goes.
    Retire(&'pod Pod),
    Restore(&'pod Pod),
    /// The ReplicaSet removed another pod than this replacement, which gets a rank again.
    Reinstate(&'pod Pod),
    /// It was taken back, or its pod went by itself.
    End(SurgeMove),
}

/// What a new pod is worth as a replacement, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Landing {
    Available,
    Starting,
    WithoutNode,
    NoBetter,
}

/// Why the workload cannot have more pods than it wants for a while, if it cannot.
pub fn forbidden(snapshot: &SpreadSnapshot<'_, '_>) -> Option<Verdict> {
    let target = &snapshot.policy.target;
    let why = if target.kind != Kind::Deployment {
        "only a Deployment's pods can be released"
    } else if snapshot.target.max_surge == 0 {
        "its strategy is Recreate, or its maxSurge is 0"
    } else if !snapshot.pods.is_empty() && snapshot.pods.iter().all(|pod| pod.has_claim) {
        "its pods are bound to a volume"
    } else {
        return None;
    };
    Some(Verdict::no(
        "SurgeForbidden",
        format!("{target} allows no surge: {why}. Change that, or use the strategy Evict"),
    ))
}

impl Surge {
    /// `None` if there is no move.
    pub fn new(
        snapshot: &SpreadSnapshot<'_, '_>,
        moves: &[Move<'_>],
        now: Timestamp,
    ) -> Option<Self> {
        let newest = stored_time(snapshot.pods.iter().map(|pod| pod.created).max()?);
        let as_new = snapshot.pods.iter().filter(|pod| stored_time(pod.created) == newest);
        let name = |subset: usize| snapshot.policy.subsets[subset].name.clone();
        let begin = |&Move { pod, from, to }: &Move<'_>| SurgeMove {
            pod: pod.id.name.clone(),
            uid: pod.uid.clone(),
            from: from.map(name),
            to: name(to),
            ..SurgeMove::default()
        };
        Some(Self {
            replica_set: moves.first()?.pod.owner.as_ref()?.target.name.clone(),
            spread_generation: snapshot.spread.generation,
            started_at: stored_time(now),
            not_new: as_new.map(|pod| pod.id.name.clone()).collect(),
            newest_pod: newest,
            moves: moves.iter().map(begin).collect(),
        })
    }

    /// Takes each move one step further.
    pub fn advance<'pod>(&mut self, facts: &Facts<'_, 'pod>) -> Vec<Step<'pod>> {
        let mut replacements = self.replacements(facts);
        let wants = facts.replica_set.map_or(0, |set| set.wants) as usize;
        // Nothing tells a replacement from another new pod, so as many old ones stay as pods lack a place.
        let homeless = wants.saturating_sub(facts.siblings.len())
            + replacements.iter().filter(|(_, pod)| pod.node.is_none()).count();
        let is_out = |one: &&SurgeMove| {
            one.phase <= SurgePhase::Waiting
                && facts.pod(one).is_some_and(|pod| pod.released.is_some())
        };
        let waiting = self.moves.iter().filter(is_out).count();
        let mut may_leave = waiting.saturating_sub(homeless);
        replacements.reverse();

        let (mut steps, waited) = (Vec::new(), facts.now.duration_since(self.started_at.0));
        let is_wanted: Vec<_> = self.moves.iter().map(|one| self.is_wanted(one, facts)).collect();
        for (one, is_wanted) in self.moves.iter_mut().zip(is_wanted) {
            match (one.phase, facts.pod(one)) {
                (SurgePhase::Leaving, _) => {}
                // Its replacement was made again, and must go in place of the old pod all the same.
                (SurgePhase::TakingBack, Some(pod))
                    if pod.released.is_some()
                        && facts.replacement(one).is_none()
                        && replacements.len() > waiting =>
                {
                    one.replacement = Some(replacements.remove(0).1.id.name.clone());
                    self.not_new.extend(one.replacement.clone());
                }
                (SurgePhase::TakingBack, pod) => steps.extend(one.take_back(pod, facts)),
                (_, None) => steps.push(Step::End(one.clone())),
                (SurgePhase::Releasing, Some(pod)) if pod.released.is_some() => {
                    one.phase = SurgePhase::Waiting
                }
                (SurgePhase::Releasing, Some(pod)) if is_wanted => steps.push(Step::Release(pod)),
                (SurgePhase::Releasing, Some(_)) => one.give_up(None, facts.now),
                (SurgePhase::Waiting, Some(pod)) => {
                    let (landing, replacement) = replacements.pop().unzip();
                    let failure = facts.failure(landing, waited);
                    // A scale-in has taken the replacement.
                    let is_needless = landing.is_none() && facts.siblings.len() >= wants;
                    if !is_wanted || pod.released.is_none() || is_needless {
                        one.give_up(None, facts.now);
                    } else if landing == Some(Landing::Available) && may_leave > 0 {
                        (one.phase, may_leave) = (SurgePhase::Leaving, may_leave - 1);
                        steps.push(Step::Drain(pod, one.clone()));
                    } else if failure.is_some() {
                        one.give_up(failure, facts.now);
                    } else {
                        continue;
                    }
                    one.replacement = replacement.map(|pod| pod.id.name.clone());
                    self.not_new.extend(one.replacement.clone());
                }
            }
        }
        self.moves.retain(|one| {
            !steps.iter().any(|step| matches!(step, Step::End(ended) if ended.uid == one.uid))
        });
        steps
    }

    /// Whether the pod with this UID is still to be drained and evicted.
    pub fn may_drain(&self, uid: &str, facts: &Facts<'_, '_>) -> bool {
        self.moves.iter().filter(|one| one.uid == uid).any(|one| {
            self.is_wanted(one, facts)
                && facts.pod(one).is_some_and(|pod| pod.released.is_some())
                && facts
                    .replacement(one)
                    .is_some_and(|pod| pod.is_ready() && !facts.doomed.contains(&&*pod.uid))
        })
    }

    /// Not while the ReplicaSet is about to remove a pod, which might be a replacement.
    pub fn may_evict(&self) -> bool {
        self.moves.iter().all(|one| one.phase != SurgePhase::TakingBack)
    }

    /// The pod has gone or, if the drain `was_undone`, is to be put back.
    pub fn drain_ended(
        &mut self,
        uid: &str,
        was_undone: bool,
        failure: Option<&str>,
        now: Timestamp,
    ) {
        self.moves.retain(|one| was_undone || one.uid != uid);
        self.give_up(uid, failure, now);
    }

    pub fn give_up(&mut self, uid: &str, failure: Option<&str>, now: Timestamp) {
        self.moves
            .iter_mut()
            .filter(|one| one.uid == uid)
            .for_each(|one| one.give_up(failure, now));
    }

    fn is_wanted(&self, one: &SurgeMove, facts: &Facts<'_, '_>) -> bool {
        let Some((snapshot, set)) = facts.snapshot.zip(facts.replica_set) else { return false };
        let is_as_it_was = snapshot.spread.generation == self.spread_generation
            && snapshot.survey.revisions.len() == 1
            && !(snapshot.target.deleting || set.deleting);
        let to = snapshot.survey.revisions.first().zip(snapshot.policy.position(&one.to));
        let earlier = to.iter().flat_map(|(revision, to)| &revision.members[*to]).copied();
        let earlier: Vec<_> = earlier
            .filter(|pod| pod.node.is_some() && !pod.retiring && !self.is_new(pod))
            .collect();
        is_as_it_was
            && !is_failing(&earlier, 0)
            && set.wants >= self.moves.len() as u64
            && forbidden(&snapshot).is_none()
            && facts.pod(one).is_some_and(|pod| !pod.protected)
    }

    /// Whether a pod was made since the wave began, and stands for no move yet.
    fn is_new(&self, pod: &Pod) -> bool {
        pod.created >= self.newest_pod.0 && !self.not_new.contains(&pod.id.name)
    }

    /// Best first.
    fn replacements<'pod>(&self, facts: &Facts<'_, 'pod>) -> Vec<(Landing, &'pod Pod)> {
        let new = facts.siblings.iter().filter(|pod| self.is_new(pod));
        let mut found: Vec<_> = new.map(|pod| (facts.landing(pod), *pod)).collect();
        found.sort_by_key(|(landing, pod)| (*landing, pod.created));
        found
    }
}

impl SurgeMove {
    fn give_up(&mut self, failure: Option<&str>, now: Timestamp) {
        (self.phase, self.failure) = (SurgePhase::TakingBack, failure.map(String::from));
        self.taken_back_at = Some(stored_time(now));
    }

    fn take_back<'pod>(&self, pod: Option<&'pod Pod>, facts: &Facts<'_, 'pod>) -> Vec<Step<'pod>> {
        let replacement = facts.replacement(self);
        if let Some(pod) = pod.filter(|pod| pod.released.is_some()) {
            // The ReplicaSet learns of both from one watch, and so in this order.
            let retire = replacement.filter(|new| !new.retiring).map(Step::Retire);
            return retire.into_iter().chain([Step::Restore(pod)]).collect();
        }
        let has_surplus = facts
            .replica_set
            .is_some_and(|set| !set.deleting && facts.siblings.len() as u64 > set.wants);
        let is_recent = self
            .taken_back_at
            .as_ref()
            .is_some_and(|Time(at)| facts.now.duration_since(*at) < ACTED);
        match replacement.filter(|new| new.retiring) {
            _ if has_surplus && is_recent => Vec::new(),
            Some(spared) => vec![Step::Reinstate(spared)],
            None => vec![Step::End(self.clone())],
        }
    }
}

impl<'pod> Facts<'_, 'pod> {
    fn pod(&self, of: &SurgeMove) -> Option<&'pod Pod> {
        self.moving.iter().copied().find(|pod| pod.uid == of.uid)
    }

    fn replacement(&self, of: &SurgeMove) -> Option<&'pod Pod> {
        self.siblings.iter().copied().find(|pod| Some(&pod.id.name) == of.replacement.as_ref())
    }

    fn landing(&self, pod: &Pod) -> Landing {
        let is_home =
            self.snapshot.is_some_and(|SpreadSnapshot { spread, policy, survey, .. }| {
                let has_room = |revision: &Revision<'_>, subset: usize| {
                    revision.members[subset].len() as u64 <= revision.wanted[subset]
                };
                let subset = policy.subset_of(&spread.id.name, pod);
                survey
                    .revisions
                    .first()
                    .zip(subset)
                    .is_some_and(|(revision, subset)| has_room(revision, subset))
            });
        let is_available = |since| self.now.duration_since(since) >= self.min_ready + MARGIN;
        match pod.ready_since {
            _ if !is_home => Landing::NoBetter,
            Some(since) if is_available(since) && !self.doomed.contains(&&*pod.uid) => {
                Landing::Available
            }
            _ if pod.node.is_some() => Landing::Starting,
            _ => Landing::WithoutNode,
        }
    }

    /// Why a move is given up whose replacement has got this far in this time, if it is.
    fn failure(&self, landing: Option<Landing>, waited: SignedDuration) -> Option<&'static str> {
        // As long as any pod waits for an autoscaler, so that the spread learns of the failure first.
        let strategy = self.snapshot.map(|snapshot| snapshot.policy.strategy);
        let for_a_node = strategy
            .filter(|strategy| strategy.always_moves())
            .map_or(self.node_wait / 2, |strategy| (strategy.wait + RENEWAL).min(self.node_wait))
            + MARGIN;
        let is_refused = self.replica_set.is_some_and(|set| set.failing);
        match landing {
            Some(Landing::NoBetter) => Some("its replacement landed no better"),
            None if waited > for_a_node.min(ACTED) && is_refused => {
                Some("its replacement was refused, as by a quota; the ReplicaSet's events say why")
            }
            Some(Landing::WithoutNode) if waited > for_a_node => {
                Some("its replacement found no node")
            }
            _ if waited > for_a_node + self.node_wait + self.min_ready => {
                Some("its replacement did not become available")
            }
            _ => None,
        }
    }
}
