//! The task that looks after one spread, and when it runs.

mod adoption;
mod context;
mod expiry;
mod fitting;
mod moves;
mod outage;
mod pass;
mod pods;
mod refusal;
mod renewal;
mod reopening;
mod report;

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use spread_core::{objects::Id, timers::RECOUNT_PAUSES};
use spread_shared::cluster::Error;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

pub use self::{
    context::{Context, Subscription},
    fitting::Fitting,
    renewal::sweep,
};
use crate::Actions;

/// After a conflict the cache is a moment behind, and no more.
const CONFLICT_PAUSE: Duration = Duration::from_millis(50);
/// How often a pod that finds no node may cut the pause after a pass short. A rollout that it blocks can lose
/// the room that it needs within half a second.
const URGENCY: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Mailbox {
    wake: Notify,
    urgent: Notify,
    departed: Mutex<HashSet<String>>,
}

impl Mailbox {
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    pub fn hurry(&self) {
        self.urgent.notify_waiters();
    }

    /// Reports the record key of a pod that is gone, since it may never have been in a snapshot.
    pub fn report_departed(&self, key: &str) {
        self.departed.lock().insert(key.into());
    }
}

/// When to run again, if no pod, workload or spread changes first.
#[derive(Default)]
struct Next {
    at: Option<Instant>,
    on_node_change: bool,
    write_took: Duration,
}

impl Next {
    fn by(&mut self, at: Instant) {
        self.at = Some(self.at.map_or(at, |earlier| earlier.min(at)));
    }

    /// By a time on the wall clock, which now shows `now`.
    fn by_clock(&mut self, now: Timestamp, at: Option<Timestamp>) {
        let wait = at.map(|at| now.duration_until(at).try_into().unwrap_or_default());
        if let Some(at) = wait.and_then(|wait| Instant::now().checked_add(wait)) {
            self.by(at);
        }
    }
}

pub async fn run<C: Actions>(context: Arc<Context<C>>, id: Id, mailbox: Arc<Mailbox>) {
    let mut memory = pass::Memory::default();
    let mut nodes = context.nodes_changed.subscribe();
    let mut coverage = context.coverage.subscribe();
    let (mut backoff, mut hurried) = (RECOUNT_PAUSES.0, None);
    loop {
        let urgent = mailbox.urgent.notified();
        let permit = context.passes.acquire().await;
        nodes.mark_unchanged();
        coverage.mark_unchanged();
        memory.expiry.note_departed(std::mem::take(&mut *mailbox.departed.lock()));
        context.metrics.reconciles.inc();
        // Boxed, so that the many tasks that are waiting stay small.
        let result = Box::pin(pass::run(&context, &id, &mut memory)).await;
        drop(permit);

        match result {
            Ok(next) => {
                backoff = RECOUNT_PAUSES.0;
                // Admission takes three requests from its read of the status to its write.
                let pause = (next.write_took * 4).clamp(RECOUNT_PAUSES.0, RECOUNT_PAUSES.1);
                let may_hurry = hurried.is_none_or(|at: Instant| at.elapsed() >= URGENCY);
                tokio::select! {
                    biased;
                    () = urgent, if may_hurry => hurried = Some(Instant::now()),
                    () = sleep(pause) => {}
                }
                tokio::select! {
                    biased;
                    () = mailbox.wake.notified() => {}
                    _ = coverage.changed() => {}
                    _ = nodes.changed(), if next.on_node_change => {}
                    () = sleep_until(next.at.unwrap_or_else(Instant::now)), if next.at.is_some() => {}
                }
            }
            Err(Error::Conflict) => sleep(CONFLICT_PAUSE).await,
            Err(error) => {
                tracing::warn!(spread = %id, %error, "cannot reconcile; retrying");
                sleep(backoff).await;
                backoff = (backoff * 2).min(MAX_BACKOFF);
            }
        }
    }
}
