//! Getting owners to retry after a webhook outage.
//!
//! While the webhook is down the admission policy refuses a target's pods, and their owner backs
//! off for up to 1,000 s. So while an owner is stuck short of pods we ask whether the API server
//! can reach the webhook, and nudge the owner when it can again. An edit of the spread may have
//! mended a patch that got pods refused, so it is followed by a nudge too.

use std::time::Duration;

use parking_lot::Mutex;
use spread_core::objects::{Kind, Workload};
use tokio::time::Instant;

use super::{Next, pass::Pass};
use crate::{Actions, store::View};

/// How long an owner must make no progress, and the time between probes.
const INTERVAL: Duration = Duration::from_secs(2);
/// A retry can still meet a replica that is not back yet.
const NUDGES_PER_RECOVERY: u8 = 3;

/// Whether the webhook answers. All spreads share one, so that it is asked once per interval.
#[derive(Default)]
pub struct Probe(Mutex<State>);

#[derive(Default)]
struct State {
    asked: Option<Instant>,
    /// False at first: an outage may have ended while no controller was running.
    up: bool,
    recoveries: u64,
}

impl Probe {
    /// How many times the webhook has come back, if it is up now.
    async fn recoveries<C: Actions>(&self, pass: &Pass<'_, C>) -> Option<u64> {
        let is_due = {
            let mut state = self.0.lock();
            let is_due = state.asked.is_none_or(|asked| asked.elapsed() >= INTERVAL);
            state.asked = if is_due { Some(Instant::now()) } else { state.asked };
            is_due
        };
        if is_due
            && let Ok(spread) = pass.latest()
            && let Some(up) = pass.context.ledger.cluster.probe_webhook(&spread).await
        {
            let mut state = self.0.lock();
            state.recoveries += u64::from(up && !state.up);
            state.up = up;
        }
        let state = self.0.lock();
        state.up.then_some(state.recoveries)
    }
}

#[derive(Default)]
pub struct Retry {
    /// How many pods were missing, and when to act if that has not changed.
    stalled: Option<(u64, Instant)>,
    /// The count of recoveries and the spread's generation, when we last began to nudge.
    occasion: (u64, i64),
    nudges_left: u8,
}

impl Retry {
    pub async fn run<C: Actions>(&mut self, pass: &Pass<'_, C>, view: &View, next: &mut Next) {
        let Some(probe) = &pass.context.webhook else { return };
        let kind = match &pass.policy.target.kind {
            // We have no right to change these.
            Kind::Custom(_) => return,
            kind if kind.has_replica_sets() => &Kind::ReplicaSet,
            kind => kind,
        };
        // Only a ReplicaSet says that it was refused. The others may just be taking their time.
        let awaits_a_pod = |owner: &Workload| {
            owner.ordered && view.pods.iter().any(|pod| pod.ready_since.is_none())
        };
        let suspects = view
            .owners
            .iter()
            .filter(|owner| owner.failing || (*kind != Kind::ReplicaSet && !awaits_a_pod(owner)));
        let short: Vec<&Workload> =
            suspects.map(|owner| &**owner).filter(|owner| owner.counted < owner.wants).collect();
        let missing = short.iter().map(|owner| owner.wants - owner.counted).sum();
        if missing == 0 {
            (self.stalled, self.nudges_left) = (None, 0);
            return;
        }

        let due = self.stalled.filter(|(before, _)| *before == missing).map(|(_, due)| due);
        let is_due = due.is_some_and(|due| due <= Instant::now());
        if is_due && let Some(recovery) = probe.recoveries(pass).await {
            let occasion = (recovery, pass.spread.generation);
            if self.occasion != occasion {
                (self.occasion, self.nudges_left) = (occasion, NUDGES_PER_RECOVERY);
            }
            for owner in short.iter().filter(|_| self.nudges_left > 0) {
                let nudged = pass.context.ledger.cluster.nudge(kind, owner).await;
                pass.context.metrics.wrote("nudge", &nudged);
                if let Err(error) = nudged {
                    tracing::warn!(owner = %owner.id, %error, "cannot make the owner retry");
                }
            }
            self.nudges_left = self.nudges_left.saturating_sub(1);
        }
        let due = due.filter(|_| !is_due).unwrap_or_else(|| Instant::now() + INTERVAL);
        self.stalled = Some((missing, due));
        next.by(due);
    }
}
