//! Moves that start the replacement first.
//!
//! The [`Replacement`] waits outside the ReplicaSet while the old pod goes on serving. Once it is
//! available, the old pod is drained and gets the lowest cost. The replacement then joins, and the
//! ReplicaSet removes the old pod. Until it has joined, deleting it takes the move back.
//!
//! Each phase is in the status before it is acted on.

mod facts;
#[cfg(test)]
mod tests;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub use self::facts::Facts;
use self::facts::Landing;
use super::{Evacuation, Move, RebalancerStatus, SpreadSnapshot, Surge, SurgeMove, SurgePhase};
use crate::{
    api::stored_time,
    condition::Verdict,
    drain::{Drain, DrainPhase},
    objects::{Kind, Pod, Replacement},
    spread::stable_hash,
};

/// How long a replacement that is taken back stays for the undo of a drain, and as long again for a budget.
const GRACE: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub enum Step<'pod> {
    /// Create the replacement of this pod under this name, unless that has been done.
    Create { old: &'pod Pod, name: String, mark: Replacement },
    /// Have a replacement join in place of a pod that has gone. The ReplicaSet may have started a `spare` since.
    TakeOver { new: &'pod Pod, spare: Option<&'pod Pod> },
    /// Delete a replacement that has not joined.
    Discard(&'pod Pod),
    /// The same by an eviction, so that no budget lets it go and also a pod that it stands for.
    Evict(&'pod Pod),
    /// An old pod stays after all, and gets a rank again.
    Reinstate(&'pod Pod),
    /// The move was taken back, or its pod went by itself.
    End(SurgeMove),
}

/// Why the workload cannot have more pods than it wants for a while, if it cannot.
pub fn forbidden(snapshot: &SpreadSnapshot<'_, '_>) -> Option<Verdict> {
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
    Some(Verdict::no("SurgeForbidden", format!("{target} allows no surge: {why}. {fix}")))
}

impl RebalancerStatus {
    /// Adds a move for the shape.
    pub fn begin_surge(
        &mut self,
        snapshot: &SpreadSnapshot<'_, '_>,
        one: Move<'_>,
        now: Timestamp,
    ) {
        if let Some(begun) = self.add_move(snapshot, one.pod, now) {
            begun.to = snapshot.layout.subsets[one.to].name.clone();
        }
    }

    /// `None` while the pods of another ReplicaSet are being moved.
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
    pub fn advance_surge<'pod>(&mut self, facts: &Facts<'_, 'pod>) -> Vec<Step<'pod>> {
        let Some(mut surge) = self.surge.take() else { return Vec::new() };
        let (mut steps, mut taken_over) = (Vec::new(), 0);
        for mut one in std::mem::take(&mut surge.moves) {
            let drain = self.drains().find(|drain| drain.uid == one.uid).map(|drain| drain.phase);
            let (old, new) = (facts.old_pod(&one), facts.new_pod(&one));
            let step = match (one.phase, old, new) {
                (SurgePhase::TakingBack, Some(_), new) => {
                    // A budget that counts the replacement may have let another pod go meanwhile.
                    let serving = new.filter(|new| new.is_ready() && new.replaces().is_some());
                    let kept = serving.and_then(|new| facts.take_over(&one, new, taken_over));
                    kept.or_else(|| one.take_back(facts, drain))
                }
                (_, None, Some(new)) if new.replaces().is_some() => {
                    Some(facts.take_over(&one, new, taken_over).unwrap_or(Step::Discard(new)))
                }
                (_, None, _) => drain.is_none().then(|| Step::End(one.clone())),
                // There is no way back once it has joined, unless the ReplicaSet removed another pod.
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
                    let is_fit = new.is_some_and(|new| facts.can_replace(old, new));
                    if !is_fit || drain.is_none_or(|phase| phase == DrainPhase::Undoing) {
                        one.give_up(None, facts.now);
                    }
                    None
                }
                (SurgePhase::Waiting, Some(old), _) => {
                    let evacuation = self.evacuations.get_mut(&one.pod).filter(|_| one.evacuates);
                    let step = one.wait(old, facts, evacuation);
                    if one.phase == SurgePhase::Leaving {
                        let drain = Drain::new(old, DrainPhase::Draining, facts.now);
                        self.push_drain(Drain {
                            from: one.from.clone(),
                            to: Some(one.to.clone()),
                            ..drain
                        });
                    }
                    step
                }
            };
            taken_over += usize::from(matches!(step, Some(Step::TakeOver { .. })));
            if !matches!(step, Some(Step::End(_))) {
                surge.moves.push(one);
            }
            steps.extend(step);
        }
        self.surge = Some(surge).filter(|surge| !surge.moves.is_empty());
        steps
    }

    /// Takes back the move of the pod with this UID, for a cause that trying again at once would not cure.
    pub fn fail_surge(&mut self, uid: &str, why: &str, now: Timestamp) {
        let moves = self.surge.iter_mut().flat_map(|surge| &mut surge.moves);
        for one in moves.filter(|one| one.uid == uid && one.phase != SurgePhase::TakingBack) {
            one.give_up(Some(why), now);
            if let Some(evacuation) = self.evacuations.get_mut(&one.pod) {
                evacuation.let_go = Some(why.into());
            }
        }
    }

    /// Forgets the move of a pod that was drained and has gone.
    pub fn finish_surge(&mut self, uid: &str) -> Option<SurgeMove> {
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

    /// Whether its drain goes on. A request to join may be on its way until the replacement is deleted.
    pub fn wants_drain(&self, drain: &Drain, facts: &Facts<'_, '_>) -> bool {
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
    ) -> Option<Step<'pod>> {
        let new = facts.new_pod(self);
        self.is_created |= new.is_some();
        if let Some(subset) = new.and_then(|new| facts.subset_name(new)).filter(|_| self.evacuates)
        {
            self.to = subset.into();
        }
        let landing = facts.landing(self, old);
        let failure = match evacuation.as_deref_mut() {
            Some(evacuation) => facts.hurry(self, old, landing, evacuation),
            None => None,
        };
        if let Some(why) = failure.or_else(|| facts.failure(self, landing)) {
            self.give_up(Some(why), facts.now);
        } else if landing == Landing::Available {
            self.phase = SurgePhase::Leaving;
        } else if landing == Landing::Missing {
            let (name, set) = self.replacement.clone().zip(facts.replica_set)?;
            let mark = Replacement {
                pod: self.pod.clone(),
                replica_set: set.id.name.clone(),
                replica_set_uid: set.uid.clone(),
                avoids: evacuation.map(|one| facts.avoided(one)).unwrap_or_default(),
                ..Replacement::default()
            };
            return Some(Step::Create { old, name, mark });
        }
        None
    }

    /// Of a move whose old pod is still there.
    fn take_back<'pod>(
        &self,
        facts: &Facts<'_, 'pod>,
        drain: Option<DrainPhase>,
    ) -> Option<Step<'pod>> {
        let since = self
            .taken_back_at
            .as_ref()
            .map_or(SignedDuration::MAX, |Time(at)| facts.now.duration_since(*at));
        let is_undoing = drain.is_some_and(|phase| phase != DrainPhase::Removing) && since < GRACE;
        match (facts.old_pod(self), facts.new_pod(self)) {
            (Some(old), Some(new)) if new.replaces().is_some() => {
                // Only a deletion can rule out a join that is on its way, and one follows the lowest cost.
                let asks_budget = new.is_ready() && !old.retiring && since < GRACE * 2;
                (!is_undoing).then_some(if asks_budget {
                    Step::Evict(new)
                } else {
                    Step::Discard(new)
                })
            }
            // It had joined after all, and the ReplicaSet is about to remove the old pod.
            (Some(_), Some(_))
                if !facts.has_no_surplus() && drain == Some(DrainPhase::Removing) =>
            {
                None
            }
            (Some(old), _) if old.retiring => Some(Step::Reinstate(old)),
            _ => drain.is_none().then(|| Step::End(self.clone())),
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
