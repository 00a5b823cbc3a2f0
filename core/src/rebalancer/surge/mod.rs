//! Moves that start the replacement first.
//!
//! The [`Replacement`] waits outside the ReplicaSet while the old pod goes on serving. Once it is
//! available, the old pod is drained and gets the lowest cost. The replacement then joins, and the
//! ReplicaSet removes the old pod. Until it has joined, deleting it takes the move back.
//!
//! Each phase is in the status before it is acted on.

mod creates;
mod facts;
mod stage;
mod step;
#[cfg(test)]
mod tests;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;

use self::stage::Stage;
pub use self::{
    creates::{CreateOutcome, Creates},
    facts::{Facts, Swap},
    step::{DrainNext, Plan},
};
use super::{
    Evacuation, Move, Ready, RebalancerReason::SurgeForbidden, RebalancerStatus, SpreadSnapshot,
    Surge, SurgeMove, SurgePhase,
};
use crate::{
    api::stored_time,
    drain::{Drain, DrainPhase},
    objects::{Kind, Pod, Replacement},
    spread::stable_hash,
};

/// When a move is taken back, its replacement stays this long for the undo of the old pod's drain. For
/// as long again it is removed only by an eviction, which a disruption budget may refuse.
const GRACE: SignedDuration = SignedDuration::from_secs(5);

/// What one move needs next, apart from its drain.
#[derive(Clone, Debug, PartialEq)]
enum Action<'pod> {
    Create(Create<'pod>),
    Write(PodWrite<'pod>),
    /// The move has ended, because it was taken back or its old pod went by itself.
    End(SurgeMove),
}

/// A replacement to create. Its name is fixed, so the create can be repeated.
#[derive(Clone, Debug, PartialEq)]
pub struct Create<'pod> {
    pub old: &'pod Pod,
    pub name: String,
    pub mark: Replacement,
    /// The domain that the replacement is to prefer.
    pub to_domain: Option<String>,
}

impl Create<'_> {
    /// The pod to create from its ReplicaSet's `template`, steered to the zones where it belongs.
    pub fn manifest(&self, mut template: Value, snapshot: &SpreadSnapshot<'_, '_>) -> Value {
        let is_pinned = match snapshot.domains.zip(self.to_domain.as_deref()) {
            Some((domains, domain)) => {
                domains.prefer(domain, &mut template);
                true
            }
            None => snapshot.zones.restrict(self.old, &mut template),
        };
        let mark = Replacement { is_pinned, ..self.mark.clone() };
        mark.manifest(&self.name, &template, snapshot.target)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodWrite<'pod> {
    /// Have a replacement join in place of a pod that has gone. If the ReplicaSet has started a pod
    /// of its own since, that is the `spare`, which must go.
    TakeOver { new: &'pod Pod, spare: Option<&'pod Pod> },
    /// Delete a replacement that has not joined.
    Discard(&'pod Pod),
    /// Evict a replacement that has not joined. A disruption budget counts the replacement, and
    /// must not let both it and another pod go.
    Evict(&'pod Pod),
    /// Take the lowest deletion cost off an old pod that stays after all.
    Reinstate(&'pod Pod),
}

/// Why the workload cannot have an extra pod for a while, if it cannot.
pub fn forbidden(snapshot: &SpreadSnapshot<'_, '_>) -> Option<Ready> {
    let target = &snapshot.layout.target;
    let why = if target.kind != Kind::Deployment {
        "only a Deployment takes in a pod that it has not made"
    } else if snapshot.target.max_surge == 0 && snapshot.target.size > 0 {
        "its strategy is Recreate, or its maxSurge is 0"
    } else if !snapshot.pods.is_empty() && snapshot.pods.iter().all(|pod| pod.has_claim) {
        "its pods are bound to a volume"
    } else {
        return None;
    };
    let fix = "Change that, or use the strategy Evict without evacuate";
    Some(Ready::no(SurgeForbidden, format!("{target} allows no surge: {why}. {fix}")))
}

impl RebalancerStatus {
    /// Adds a move for the shape, or between domains.
    pub(crate) fn begin_surge(
        &mut self,
        snapshot: &SpreadSnapshot<'_, '_>,
        one: Move<'_>,
        now: Timestamp,
    ) -> Option<&SurgeMove> {
        let begun = self.add_move(snapshot, one.pod, now)?;
        (begun.to, begun.to_domain) = (snapshot.layout.subsets[one.to].name.clone(), one.to_domain);
        Some(begun)
    }

    /// Adds a move for this pod. Returns `None` while the pods of another ReplicaSet are being moved.
    pub(super) fn add_move(
        &mut self,
        snapshot: &SpreadSnapshot<'_, '_>,
        pod: &Pod,
        now: Timestamp,
    ) -> Option<&mut SurgeMove> {
        let SpreadSnapshot { spread, layout, .. } = snapshot;
        let set = &pod.owner.as_ref()?.target.name;
        let surge = self.surge.get_or_insert_with(|| Surge {
            replica_set: set.clone(),
            spread_generation: spread.generation,
            started_at: stored_time(now),
            newest_pod: stored_time(now),
            moves: Vec::new(),
        });
        if surge.replica_set != *set {
            return None;
        }
        surge.newest_pod = stored_time(now);
        surge.moves.push(SurgeMove {
            pod: pod.id.name.clone(),
            uid: pod.uid.clone(),
            from: layout.subset_of(&spread.id.name, pod).map(|i| layout.subsets[i].name.clone()),
            started_at: Some(stored_time(now)),
            replacement: Some(pod_name(set, &format!("{} {now}", pod.uid))),
            ..SurgeMove::default()
        });
        surge.moves.last_mut()
    }

    /// Takes each move one step further, except for the steps of its drain.
    fn advance_surge<'pod>(&mut self, facts: &Facts<'_, 'pod>) -> Vec<Action<'pod>> {
        let Some(mut surge) = self.surge.take() else { return Vec::new() };
        let (mut actions, mut taken_over) = (Vec::new(), 0);
        for mut one in std::mem::take(&mut surge.moves) {
            let drain = self.drains().find(|drain| drain.uid == one.uid).map(|drain| drain.phase);
            let (old, new) = (facts.old_pod(&one), facts.new_pod(&one));
            let action = match (one.phase, old, new) {
                (SurgePhase::TakingBack, Some(_), new) => {
                    // A disruption budget that counts the replacement may have let another pod go
                    // meanwhile. The replacement then stays, in that pod's place.
                    let serving = new.filter(|new| new.is_ready() && new.replaces().is_some());
                    let kept = serving.and_then(|new| facts.take_over(&one, new, taken_over));
                    kept.map(Action::Write).or_else(|| one.take_back(facts, drain))
                }
                (_, None, Some(new)) if new.replaces().is_some() => {
                    let write = facts.take_over(&one, new, taken_over);
                    Some(Action::Write(write.unwrap_or(PodWrite::Discard(new))))
                }
                (_, None, _) => drain.is_none().then(|| Action::End(one.clone())),
                // Once the replacement has joined there is no way back, unless the ReplicaSet removed
                // another pod in place of the old one.
                (SurgePhase::Leaving, Some(_), Some(new)) if new.replaces().is_none() => {
                    if facts.has_no_surplus() {
                        one.give_up(None, facts.now);
                    }
                    None
                }
                _ if !facts.is_wanted(&surge, &one, self.evacuations.get(&one.pod)) => {
                    one.give_up(None, facts.now);
                    None
                }
                (SurgePhase::Leaving, Some(old), new) => {
                    let can_replace = new.is_some_and(|new| facts.can_replace(&one, old, new));
                    if !can_replace || drain.is_none_or(|phase| phase == DrainPhase::Undoing) {
                        one.give_up(None, facts.now);
                    }
                    None
                }
                (SurgePhase::Waiting, Some(old), _) => {
                    let evacuation = self.evacuations.get_mut(&one.pod).filter(|_| one.evacuates);
                    let action = one.wait(old, facts, evacuation);
                    if one.phase == SurgePhase::Leaving {
                        let drain = Drain::new(old, DrainPhase::Draining, facts.now);
                        self.push_drain(Drain {
                            from: one.from.clone(),
                            to: Some(one.to.clone()),
                            ..drain
                        });
                    }
                    action
                }
            };
            taken_over +=
                usize::from(matches!(action, Some(Action::Write(PodWrite::TakeOver { .. }))));
            if !matches!(action, Some(Action::End(_))) {
                surge.moves.push(one);
            }
            actions.extend(action);
        }
        self.surge = Some(surge).filter(|surge| !surge.moves.is_empty());
        actions
    }

    /// Takes back the move of the pod with this UID, for a cause that trying again at once would not cure.
    pub(crate) fn fail_surge(&mut self, uid: &str, why: &str, now: Timestamp) {
        let moves = self.surge.iter_mut().flat_map(|surge| &mut surge.moves);
        for one in moves.filter(|one| one.uid == uid && one.phase != SurgePhase::TakingBack) {
            one.give_up(Some(why), now);
            if let Some(evacuation) = self.evacuations.get_mut(&one.pod) {
                evacuation.let_go = Some(why.into());
            }
        }
    }

    /// Forgets the move of a pod that was drained and has gone.
    pub(crate) fn finish_surge(&mut self, uid: &str) -> Option<SurgeMove> {
        let ended = self.surge.as_mut()?.moves.extract_if(.., |one| one.uid == uid).next();
        self.surge.take_if(|surge| surge.moves.is_empty());
        ended
    }
}

impl SurgeMove {
    pub(super) fn give_up(&mut self, failure: Option<&str>, now: Timestamp) {
        (self.phase, self.failure) = (SurgePhase::TakingBack, failure.map(String::from));
        self.taken_back_at = Some(stored_time(now));
    }

    /// Whether the old pod's drain goes on. Even after the move is taken back, a request to join may be
    /// on its way until the replacement is deleted.
    pub(crate) fn wants_drain(&self, drain: &Drain, facts: &Facts<'_, '_>) -> bool {
        let may_yet_join = facts
            .new_pod(self)
            .is_some_and(|new| new.replaces().is_some() || !facts.has_no_surplus());
        self.phase == SurgePhase::Leaving || (drain.phase == DrainPhase::Removing && may_yet_join)
    }

    fn wait<'pod>(
        &mut self,
        old: &'pod Pod,
        facts: &Facts<'_, 'pod>,
        mut evacuation: Option<&mut Evacuation>,
    ) -> Option<Action<'pod>> {
        let new = facts.new_pod(self);
        self.is_created |= new.is_some();
        if let Some(subset) = new.and_then(|new| facts.subset_name(new)).filter(|_| self.evacuates)
        {
            self.to = subset.into();
        }
        let stage = facts.stage(self, old);
        let failure = match evacuation.as_deref_mut() {
            Some(evacuation) => facts.check_evacuation(self, old, stage, evacuation),
            None => None,
        };
        if let Some(why) = failure.or_else(|| facts.failure(self, stage)) {
            self.give_up(Some(why), facts.now);
        } else if stage == Stage::Available {
            self.phase = SurgePhase::Leaving;
        } else if stage == Stage::Missing {
            let (name, set) = self.replacement.clone().zip(facts.replica_set)?;
            let avoids = match evacuation {
                Some(evacuation) => facts.avoided(&evacuation.avoids),
                // The replacement must stay in the old pod's subset, and so be no probe for another.
                None if self.domain().is_some() => {
                    facts.avoided(&[]).into_iter().filter(|name| *name != self.to).collect()
                }
                None => Vec::new(),
            };
            let mark = Replacement {
                pod: self.pod.clone(),
                replica_set: set.id.name.clone(),
                replica_set_uid: set.uid.clone(),
                avoids,
                ..Replacement::default()
            };
            let to_domain = self.domain().map(String::from);
            return Some(Action::Create(Create { old, name, mark, to_domain }));
        }
        None
    }

    /// The next action of a move that is being taken back, and whose old pod is still there.
    fn take_back<'pod>(
        &self,
        facts: &Facts<'_, 'pod>,
        drain: Option<DrainPhase>,
    ) -> Option<Action<'pod>> {
        let since = self
            .taken_back_at
            .as_ref()
            .map_or(SignedDuration::MAX, |Time(at)| facts.now.duration_since(*at));
        let is_undoing = drain.is_some_and(|phase| phase != DrainPhase::Removing) && since < GRACE;
        match (facts.old_pod(self), facts.new_pod(self)) {
            (Some(old), Some(new)) if new.replaces().is_some() => {
                // If the old pod has the lowest cost, a request to join may be on its way. Only a
                // deletion that names the replacement's version can rule that out, and an eviction
                // names none.
                let asks_budget = new.is_ready() && !old.retiring && since < GRACE * 2;
                let write = if asks_budget { PodWrite::Evict(new) } else { PodWrite::Discard(new) };
                (!is_undoing).then_some(Action::Write(write))
            }
            // The replacement had joined after all, and the ReplicaSet is about to remove the old pod.
            (Some(_), Some(_))
                if !facts.has_no_surplus() && drain == Some(DrainPhase::Removing) =>
            {
                None
            }
            (Some(old), _) if old.retiring => Some(Action::Write(PodWrite::Reinstate(old))),
            _ => drain.is_none().then(|| Action::End(self.clone())),
        }
    }
}

/// A name like those that the API server generates. It is chosen ahead, so that a create can be repeated.
fn pod_name(replica_set: &str, seed: &str) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let base = LETTERS.len() as u64;
    let digits = std::iter::successors(Some(stable_hash(seed)), |rest| Some(rest / base));
    let suffix = digits.take(5).map(|rest| char::from(LETTERS[(rest % base) as usize]));
    format!("{replica_set}-").chars().take(58).chain(suffix).collect()
}
