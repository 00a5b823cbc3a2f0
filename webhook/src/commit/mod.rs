//! A queue and a worker for each spread that has admissions to record.
//!
//! The protocol is [`spread_core::ledger::commit`]. A worker only carries out its requests.

mod worker;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
pub use spread_core::ledger::commit::{Decision, Error, NewPod, PodVolumes};
use spread_core::{
    ledger::commit::{Admission, Answer, Job, MAX_BATCH},
    objects::{Id, Pod},
};
use spread_shared::cache::CachedCluster;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use self::worker::Worker;
use crate::metrics::Metrics;

struct Queued {
    job: Job,
    /// `None` if no one waits for the job.
    caller: Option<Caller>,
}

enum Caller {
    Create { key: String, reply: oneshot::Sender<Answer> },
    Delete(oneshot::Sender<()>),
}

/// Dropping the committer stops its workers. Dropping the future of [`place`](Self::place) withdraws
/// that admission, which at worst leaves a record without a pod.
pub struct Committer {
    cached: Arc<CachedCluster>,
    metrics: Metrics,
    workers: Mutex<Workers>,
}

#[derive(Default)]
struct Workers {
    queues: HashMap<Id, mpsc::Sender<Queued>>,
    tasks: JoinSet<()>,
}

impl Committer {
    pub fn new(cached: Arc<CachedCluster>, metrics: Metrics) -> Self {
        Self { cached, metrics, workers: Mutex::default() }
    }

    /// Decides where a pod goes, and returns once that is recorded. `None` if the spread is gone.
    ///
    /// It keeps trying while the API server is away, so the caller sets the deadline.
    pub async fn place(&self, spread: &Id, pod: NewPod, volumes: PodVolumes) -> Answer {
        let (reply, answer) = oneshot::channel();
        let caller = Some(Caller::Create { key: pod.key.clone(), reply });
        let job = Job::Create(Box::new(Admission { new: pod, volumes }));
        self.submit(spread, Queued { job, caller })?;
        answer.await.map_err(|_| Error::Stopping)?
    }

    /// Returns once the deletion is in the ledger, or is no longer worth a write.
    pub async fn record_deletion(&self, spread: &Id, pod: Pod) -> Result<(), Error> {
        let (done, is_done) = oneshot::channel();
        let job = Job::Delete { pod: Box::new(pod), is_awaited: true };
        self.submit(spread, Queued { job, caller: Some(Caller::Delete(done)) })?;
        drop(is_done.await);
        Ok(())
    }

    /// Queues a deletion, and returns without waiting for its write.
    pub fn note_deletion(&self, spread: &Id, pod: Pod) -> Result<(), Error> {
        let job = Job::Delete { pod: Box::new(pod), is_awaited: false };
        self.submit(spread, Queued { job, caller: None })
    }

    fn submit(&self, spread: &Id, mut queued: Queued) -> Result<(), Error> {
        // Deletions that no one waits for leave half of the queue to creates.
        let reserved = if queued.caller.is_none() { MAX_BATCH / 2 } else { 0 };
        let mut workers = self.workers.lock();
        loop {
            match workers.queues.get(spread) {
                Some(queue) if queue.capacity() < reserved => return Err(Error::Overloaded),
                Some(queue) => match queue.try_send(queued) {
                    Ok(()) => return Ok(()),
                    Err(mpsc::error::TrySendError::Full(_)) => return Err(Error::Overloaded),
                    Err(mpsc::error::TrySendError::Closed(returned)) => {
                        queued = returned;
                        workers.queues.remove(spread);
                    }
                },
                None => self.start(&mut workers, spread),
            }
        }
    }

    /// Starts a worker, and clears away those that have retired.
    fn start(&self, workers: &mut Workers, spread: &Id) {
        while workers.tasks.try_join_next().is_some() {}
        workers.queues.retain(|_, queue| !queue.is_closed());
        let (queue, jobs) = mpsc::channel(MAX_BATCH);
        let worker = Worker::new(self.cached.clone(), self.metrics.clone(), spread.clone(), jobs);
        workers.tasks.spawn(worker.run());
        workers.queues.insert(spread.clone(), queue);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::offline::Offline;

    #[tokio::test]
    async fn a_full_queue_refuses_at_once_and_only_for_its_own_spread() {
        let manifests = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/manifests");
        let cached = Arc::new(Offline::load(manifests.as_ref()).unwrap().1);
        let committer = Committer::new(cached, Metrics::register(&mut Default::default()));
        // Nothing is awaited, so no worker gets to run.
        let submit = |spread| {
            committer.record_deletion(&Id::new("default", spread), Pod::default()).now_or_never()
        };
        assert!((0..MAX_BATCH).all(|_| submit("busy").is_none()));
        assert!(matches!(submit("busy"), Some(Err(Error::Overloaded))));
        assert!(submit("other").is_none());
    }
}
