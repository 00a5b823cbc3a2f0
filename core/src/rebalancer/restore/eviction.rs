//! The moves of the strategy Evict: drain the pod, evict it, and wait for its replacement.

use super::{Observed, SpreadSnapshot, Terms};
use crate::{
    api::to_i32,
    clock::Clock,
    drain::{Drain, DrainPhase},
    event::Event,
    rebalancer::{Intent, Ready, Step, describe},
};

/// What the evictions of one wave are judged by.
pub struct Evictions<'a, 'pod> {
    /// `None` if the spread or its target is gone.
    snapshot: Option<SpreadSnapshot<'a, 'pod>>,
    terms: Terms<'a>,
    /// Why the evicted pods are not yet replaced, if they are not.
    unreplaced: Option<Ready>,
}

impl Evictions<'_, '_> {
    /// Has a drain that waits for its pod's replacement say what is missing.
    pub fn explain_wait(&self, drain: &mut Drain) {
        if drain.phase == DrainPhase::AwaitingReplacement {
            drain.message = self.unreplaced.as_ref().map(|why| why.message.clone());
        }
    }
}

impl<C: Clock> Step<'_, C> {
    /// `leaving` has the UIDs of the wave's pods.
    pub fn evictions<'a, 'pod>(
        &self,
        observed: Option<&Observed<'a, 'pod>>,
        leaving: &'a [&'a str],
    ) -> Evictions<'a, 'pod> {
        let snapshot = observed.map(|observed| observed.snapshot);
        let terms = observed.map(|observed| self.terms(observed)).unwrap_or_default();
        Evictions {
            snapshot,
            terms: Terms { is_surge: false, leaving, ..terms },
            unreplaced: snapshot.and_then(|one| one.unreplaced(leaving, self.status.ready_before)),
        }
    }

    /// An eviction is wanted for as long as its pod would be chosen again.
    pub fn eviction_intent(&self, wave: &Evictions<'_, '_>, drain: &Drain) -> Intent {
        let terms = Terms { only: Some(&drain.uid), ..wave.terms };
        let is_halted = self.halt.is_some();
        let is_gone =
            wave.snapshot.is_none_or(|one| one.pods.iter().all(|pod| pod.uid != drain.uid));
        Intent {
            is_wanted: !is_halted && wave.snapshot.is_some_and(|one| one.choose(terms, 1).is_ok()),
            is_replaced: is_gone && (wave.unreplaced.is_none() || is_halted),
        }
    }

    /// Ends a move whose drain has finished. `is_refused` says whether the drain was undone because
    /// the eviction kept being refused.
    pub fn end_eviction(
        &mut self,
        wave: &Evictions<'_, '_>,
        drain: &Drain,
        is_refused: bool,
    ) -> Ready {
        let has_gone = drain.phase != DrainPhase::Undoing;
        if has_gone && let Some(why) = &wave.unreplaced {
            let message = format!("Halted while moving {}. {}", describe(drain), why.message);
            self.events.push(Event::normal("MoveUnconfirmed", message));
            self.clock.requeue_now();
            return why.clone();
        }
        // During a wave, `status.remaining` is lowered only for each move that did good. If no fewer
        // pods than that are out of place, this move did none.
        let is_no_better =
            |one: SpreadSnapshot<'_, '_>| to_i32(one.remaining()) >= self.status.remaining;
        let setback = if has_gone && wave.snapshot.is_some_and(is_no_better) {
            Some("its replacement landed no better")
        } else if is_refused {
            Some("its eviction was refused")
        } else {
            None
        };
        self.finish(drain, setback)
    }
}
