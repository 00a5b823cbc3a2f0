//! The requests of the strategy Evict: draining each pod of a wave, and evicting it.

use spread_core::rebalancer::{Ready, moving, restore::Observed, settling};
use spread_shared::cluster::Result;

use super::Reconcile;
use crate::extension::drain::Progress;

impl Reconcile<'_> {
    /// Takes each eviction one step further, and returns what the first move of any strategy does.
    pub(super) async fn evict(&mut self, observed: Option<&Observed<'_, '_>>) -> Result<Ready> {
        if !self.step.status.has_evictions() {
            return Ok(self.step.status.progress());
        }
        let (scope, drains) = (self.scope, self.step.status.take_eviction_drains());
        let uids = Vec::from_iter(drains.iter().map(|drain| drain.uid.clone()));
        let leaving = Vec::from_iter(uids.iter().map(String::as_str));
        let wave = &self.step.evictions(observed, &leaving);
        let mut ended = None;
        for mut drain in drains {
            let intent = self.step.eviction_intent(wave, &drain);
            let is_refused = self.is_refused(&drain);
            match self.advance(&mut drain, intent, observed).await? {
                Progress::Nothing => wave.explain_wait(&mut drain),
                Progress::Prepare(_) => {}
                Progress::Remove(pod) => {
                    self.drainer(&drain)
                        .evict(scope, &mut drain, &pod, "a Rebalancer moves it")
                        .await;
                }
                Progress::Finished => {
                    ended = Some(self.step.end_eviction(wave, &drain, is_refused));
                    continue;
                }
            }
            self.step.status.push_drain(drain);
        }
        Ok(self.step.status.drain.as_ref().map(moving).or(ended).unwrap_or_else(settling))
    }
}
