//! Carrying out what a unit's plan says about its drain.

use std::sync::atomic::Ordering;

use spread_core::{
    api::marks,
    clock::Clock,
    drain::{Drain, DrainPhase},
    grid::{Advance, DrainPlan, DrainStep, Removal},
    objects::Endpoint,
};
use spread_shared::cluster::Result;

use super::{RECHECK_PAUSES, unit::Unit};
use crate::extension::{
    drain::{DrainRequest, POD_POLL, Peers, Progress},
    removal,
};

impl Unit<'_> {
    pub(super) async fn drain(&mut self, is_written: bool) -> Result {
        let DrainPlan { blocker, awaits_recovery, step } = self.plan.drain_plan(is_written);
        if let Some(pod) = blocker {
            removal::delete(self.scope, &pod, "it is down, and blocks an update").await?;
        }
        // The time that a pod has to recover is short, so this needs no backoff.
        if awaits_recovery {
            self.scope.requeue_in(RECHECK_PAUSES.0);
        }
        match step {
            DrainStep::Nothing => {}
            DrainStep::Blocked(why) => self.plan.wait_for(why),
            DrainStep::AwaitStart => self.scope.requeue_in(POD_POLL),
            DrainStep::Start { drain, disrupts } => self.start(drain, disrupts).await,
            DrainStep::Supersede(successor) => {
                self.plan.supersede_drain(successor);
                self.scope.requeue_now();
            }
            DrainStep::Advance(mut advance) => {
                self.plan.is_calling = advance.is_calling();
                let has_ended = self.advance(&mut advance).await?;
                self.plan.note_advanced(*advance, has_ended);
            }
        }
        Ok(())
    }

    /// Puts the drain in the status. If it `disrupts` a pod, the budget must allow that, and no other
    /// unit may be draining.
    async fn start(&mut self, drain: Drain, disrupts: Option<&Endpoint>) {
        let scope = self.scope;
        if let Some(pod) = disrupts {
            if self.may_disrupt.load(Ordering::Relaxed)
                && let Err(why) = removal::may_evict(scope, pod).await
            {
                return self.plan.wait_for(format!("pod {}: {why}", drain.pod));
            }
            // Another unit may have started a drain while the budget was being asked.
            if !self.may_disrupt.swap(false, Ordering::Relaxed) {
                return scope.requeue_in(POD_POLL);
            }
        }
        if let Some(event) = self.plan.start_drain(drain) {
            scope.publish(event);
        }
        scope.requeue_now();
    }

    /// Takes one step of the drain, and returns whether the drain has ended.
    async fn advance(&mut self, advance: &mut Advance<'_>) -> Result<bool> {
        let (scope, drainer) = (self.scope, &mut self.state.drainer);
        let request = DrainRequest {
            hook: advance.hook,
            stand_in: advance.stand_in.as_ref(),
            unit: self.plan.blueprint.unit,
            peers: Peers {
                selector: format!("{}={}", marks::GRID, scope.id.name),
                uids: advance.peers.clone(),
                may_be_none: advance.may_lack_peers,
            },
            is_wanted: advance.is_wanted,
            is_replaced: advance.is_replaced,
        };
        match drainer.advance(scope, &mut advance.drain, request).await? {
            Progress::Nothing => {}
            Progress::Prepare(pod) => {
                let answer = if advance.asks_budget {
                    removal::may_evict(scope, &pod).await
                } else {
                    Ok(())
                };
                if drainer.note_budget(scope, &mut advance.drain, answer) {
                    advance.drain.phase = DrainPhase::Removing;
                }
            }
            Progress::Remove(pod) => match advance.removal(&pod) {
                Removal::Wait => {}
                Removal::Evict => {
                    drainer
                        .evict(scope, &mut advance.drain, &pod, "its grid is being updated")
                        .await;
                }
                Removal::Delete => {
                    removal::delete(scope, &pod, "its grid is being updated or shrunk").await?;
                    scope.requeue_now();
                }
            },
            Progress::Finished => return Ok(true),
        }
        Ok(false)
    }
}
