//! Starting a wave: choosing its moves, narrowing them to what others allow, and recording them.

use serde_json::Value;

use super::{Move, Observed, Terms};
use crate::{
    api::to_i32,
    clock::Clock,
    drain::{Drain, DrainPhase},
    objects::{Id, Pod},
    rebalancer::{
        Ready,
        RebalancerReason::{InShape, ReconcileFailed},
        Step, budget, describe,
        pacing::Calm,
        surge,
    },
};

/// One reconcile tries other pods in place of at most this many whose eviction is refused.
const MAX_SKIPPED: usize = 3;

/// Moves that are about to start together.
#[derive(Debug)]
pub struct Wave<'pod> {
    pub moves: Vec<Move<'pod>>,
    /// How many of the first moves have passed a dry run of their eviction.
    passed: usize,
    /// The UIDs of the pods that have failed the dry run.
    refused: Vec<&'pod str>,
}

impl<'pod> Wave<'pod> {
    /// The next pod whose eviction has yet to be tried as a dry run.
    pub fn untried(&self) -> Option<&'pod Pod> {
        self.moves.get(self.passed).map(|one| one.pod)
    }
}

impl<C: Clock> Step<'_, C> {
    pub(super) fn plan_wave<'pod>(
        &mut self,
        observed: &Observed<'_, 'pod>,
    ) -> Result<Wave<'pod>, Ready> {
        if let Some(halt) = &self.halt {
            return Err(halt.clone());
        }
        let (snapshot, terms) = (observed.snapshot, self.terms(observed));
        let needs_surge =
            (terms.is_surge && self.status.remaining > 0) || self.spec.evacuate.is_some();
        if needs_surge && let Some(why) = surge::forbidden(&snapshot) {
            return Err(why);
        }
        let width = self.status.width(self.spec, snapshot.target);
        let moves = self.choose(observed, width)?;
        // A workload that may have some unready pods is calm for as long as it has no more than
        // those, whichever pods they are. `choose` has checked that.
        let watched = if snapshot.tolerance(terms) == 0 { snapshot.pods } else { &[] };
        // The second wave waits too, so that the first pod that moved has stayed well for a while.
        let is_proven = terms.is_surge && width > 1 && self.status.streak > Some(1);
        self.may_start((!is_proven).then(|| Calm::of(watched, snapshot.spread.generation)))?;
        Ok(Wave { moves, passed: 0, refused: Vec::new() })
    }

    /// The moves for the shape come before those between domains, unless they need a node that may
    /// never come.
    fn choose<'pod>(
        &self,
        observed: &Observed<'_, 'pod>,
        most: usize,
    ) -> Result<Vec<Move<'pod>>, Ready> {
        let needs_node = |one: &Move<'_>| observed.snapshot.needs_node(one.pod, one.to);
        match observed.snapshot.choose(self.terms(observed), most) {
            Ok(moves) if !moves.iter().any(needs_node) => Ok(moves),
            Err(why) if why.reason == InShape => self.choose_for_domains(observed, most),
            for_the_shape => self.choose_for_domains(observed, most).or(for_the_shape),
        }
    }

    /// Narrows a surge to the extra pods that the workload's HorizontalPodAutoscaler overlooks.
    /// `listed` has the namespace's autoscalers, or why they could not be listed.
    pub fn limit_to_headroom(
        &mut self,
        wave: &mut Wave<'_>,
        observed: &Observed<'_, '_>,
        listed: Result<Vec<Value>, String>,
    ) -> Result<(), Ready> {
        let autoscalers = listed.map_err(|error| {
            self.needs_recheck = true;
            Ready::no(ReconcileFailed, format!("cannot list autoscalers: {error}"))
        })?;
        let snapshot = observed.snapshot;
        let room =
            self.status.headroom(&autoscalers, &snapshot.layout.target, snapshot.survey.size);
        // No watch reports a change of the load.
        wave.moves.truncate(room.inspect_err(|_| self.clock.requeue_in(budget::RETRY_INTERVAL))?);
        Ok(())
    }

    /// Takes the answer to the dry run for [`Wave::untried`]. After a refusal another pod takes the
    /// refused pod's place, or else the wave shrinks to the pods that have passed.
    pub fn note_dry_run<'pod>(
        &mut self,
        wave: &mut Wave<'pod>,
        observed: &Observed<'_, 'pod>,
        answer: Result<(), String>,
    ) -> Result<(), Ready> {
        let Some(pod) = wave.untried() else { return Ok(()) };
        let Err(why) = self.check_dry_run(pod, answer) else {
            wave.passed += 1;
            return Ok(());
        };
        wave.refused.push(&pod.uid);
        let terms = Terms { skipped: &wave.refused, ..self.terms(observed) };
        match observed.snapshot.choose(terms, wave.moves.len()) {
            Ok(others) if wave.refused.len() <= MAX_SKIPPED && others.len() > wave.passed => {
                wave.moves = others
            }
            _ if wave.passed == 0 => return Err(why),
            _ => wave.moves.truncate(wave.passed),
        }
        Ok(())
    }

    /// What the Rebalancer `id` must ask of the cluster's budget for this wave.
    pub fn budget_request<'id>(
        &self,
        id: &'id Id,
        wave: &Wave<'_>,
        observed: &Observed<'_, '_>,
    ) -> budget::Request<'id> {
        let needs_node = wave.moves.iter().any(|one| observed.snapshot.needs_node(one.pod, one.to));
        let is_speculative = self.status.setbacks.is_some() || needs_node;
        budget::Request { id, moves: wave.moves.len(), is_speculative }
    }

    /// Records the moves in the status. The next reconcile acts on them.
    pub fn start_wave(&mut self, wave: Wave<'_>, observed: &Observed<'_, '_>) -> Ready {
        let (snapshot, is_surge) = (observed.snapshot, self.spec.surges());
        let name = |subset: usize| snapshot.layout.subsets[subset].name.clone();
        for one in wave.moves {
            if is_surge {
                if let Some(begun) = self.status.begin_surge(&snapshot, one, self.now) {
                    let what = begun.describe();
                    self.announce(&what);
                }
            } else {
                let drain = Drain {
                    from: one.from.map(name),
                    to: Some(name(one.to)),
                    ..Drain::new(one.pod, DrainPhase::Draining, self.now)
                };
                self.announce(&describe(&drain));
                self.status.push_drain(drain);
            }
        }
        if !is_surge {
            let ready = snapshot.pods.iter().filter(|pod| pod.is_ready()).count();
            self.status.ready_before = Some(to_i32(ready as u64));
        }
        self.status.progress()
    }
}
