//! The strategy Evict: drain, evict, and wait for the replacement.

use spread_core::{
    api::to_i32,
    clock::Clock,
    condition::Verdict,
    drain::{Drain, DrainPhase},
    event::Event,
    rebalancer::{SpreadSnapshot, Terms, describe, moving},
};
use spread_shared::cluster::Result;

use super::Reconcile;
use crate::extension::drain::Progress;

impl Reconcile<'_> {
    /// Takes each move of a wave one step further.
    pub(super) async fn evict(
        &mut self,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
        terms: Terms<'_>,
    ) -> Result<Verdict> {
        let drains = self.take_drains(false);
        let wave: Vec<_> = drains.iter().map(|drain| drain.uid.clone()).collect();
        let wave = &Vec::from_iter(wave.iter().map(String::as_str));
        let unreplaced =
            snapshot.and_then(|snapshot| snapshot.unreplaced(wave, self.status.ready_before));
        let mut ended = None;
        for mut drain in drains {
            let terms = Terms { leaving: wave, only: Some(&drain.uid), ..terms };
            let is_wanted =
                self.halt.is_none() && snapshot.is_some_and(|one| one.choose(terms, 1).is_ok());
            let is_gone = snapshot
                .is_none_or(|snapshot| snapshot.pods.iter().all(|pod| pod.uid != drain.uid));
            let is_replaced = is_gone && (unreplaced.is_none() || self.halt.is_some());
            let is_refused = self.is_refused(&drain);
            match self.advance(&mut drain, snapshot, is_wanted, is_replaced).await? {
                Progress::Nothing if drain.phase == DrainPhase::AwaitingReplacement => {
                    drain.message = unreplaced.clone().map(|why| why.message)
                }
                Progress::Nothing | Progress::Prepare(_) => {}
                Progress::Remove(pod) => {
                    let drainer = self.mover.drainer(&drain);
                    drainer.evict(self.scope, &mut drain, &pod, "a Rebalancer moves it").await;
                }
                Progress::Finished => {
                    ended = Some(self.conclude(&drain, snapshot, unreplaced.as_ref(), is_refused));
                    continue;
                }
            }
            self.status.push_drain(drain);
        }
        Ok(self.status.drain.as_ref().map(moving).or(ended).unwrap_or_else(super::settling))
    }

    /// `status.remaining` has only been lowered for the moves that did good, so it tells whether this one did.
    fn conclude(
        &mut self,
        drain: &Drain,
        snapshot: Option<SpreadSnapshot<'_, '_>>,
        unreplaced: Option<&Verdict>,
        is_refused: bool,
    ) -> Verdict {
        let has_gone = drain.phase != DrainPhase::Undoing;
        if let Some(why) = unreplaced.filter(|_| has_gone) {
            // Its pod has gone, and has no working replacement yet.
            let message = format!("Halted while moving {}. {}", describe(drain), why.message);
            self.scope.publish(Event::normal("MoveUnconfirmed", message));
            self.scope.requeue_now();
            return why.clone();
        }
        let is_in_vain = has_gone
            && snapshot.is_some_and(|one| to_i32(one.remaining()) >= self.status.remaining);
        let setback = is_in_vain.then_some("its replacement landed no better");
        self.finish(drain, setback.or(is_refused.then_some("its eviction was refused")))
    }
}
