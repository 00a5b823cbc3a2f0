//! Group commit: many admissions, one status write.
//!
//! One task per busy spread takes every admission that is waiting, decides them in order, writes
//! the status once, guarded by its `resourceVersion`, and only then answers them all. A conflict
//! decides the batch again, so any number of replicas can run and none refuses a pod for it.
//! Deletions wait for nothing, and are written along with creates or when the status is at rest.

mod attempt;
mod deletions;
mod records;
mod volumes;
mod worker;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use spread_core::{
    objects::{Id, Pod, Target},
    placement::Placement,
    spread::Layout,
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{self},
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};

pub use self::volumes::PodVolumes;
use crate::metrics::Metrics;

/// Several times the 500 pods that one ReplicaSet creates or deletes at once.
const QUEUE: usize = 4096;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("too many admissions are waiting")]
    Overloaded,
    #[error("the pod's owner, {0}, does not exist")]
    NoOwner(Target),
    #[error("the pod's owner does not belong to the target")]
    Moved,
    #[error("the webhook is stopping")]
    Stopping,
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
}

#[derive(Clone, Debug)]
pub struct NewPod {
    /// The key of its creating record, unique to this request.
    pub key: String,
    pub pod: Pod,
    pub dry_run: bool,
}

#[derive(Clone, Debug)]
pub struct Decision {
    /// The spec that the placement was decided by.
    pub layout: Arc<Layout>,
    pub placement: Placement,
    /// The selector of the pod's owner.
    pub selector: Arc<kube::core::Selector>,
    pub template: Template,
}

/// The template that a pod's owner makes its pods from, if that is known.
pub type Template = Option<Arc<Value>>;

enum Job {
    Create(Box<Ticket>),
    /// With the way to tell a caller who waits that it is done.
    Delete(Box<Pod>, Option<oneshot::Sender<()>>),
}

type Answer = Result<Option<Decision>, Error>;

struct Ticket {
    new: NewPod,
    volumes: PodVolumes,
    reply: oneshot::Sender<Answer>,
}

/// Dropping it stops its tasks. Dropping one of its futures withdraws that admission, which at
/// worst leaves a record without a pod.
pub struct Committer {
    cached: Arc<CachedCluster>,
    metrics: Metrics,
    workers: Mutex<Workers>,
}

#[derive(Default)]
struct Workers {
    queues: HashMap<Id, mpsc::Sender<Job>>,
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
        self.submit(spread, Job::Create(Box::new(Ticket { new: pod, volumes, reply })))?;
        answer.await.map_err(|_| Error::Stopping)?
    }

    /// Returns once the deletion is in the ledger, or is no longer worth a write.
    pub async fn record_deletion(&self, spread: &Id, pod: Pod) -> Result<(), Error> {
        let (done, is_done) = oneshot::channel();
        self.submit(spread, Job::Delete(Box::new(pod), Some(done)))?;
        drop(is_done.await);
        Ok(())
    }

    /// Has a deletion recorded later.
    pub fn note_deletion(&self, spread: &Id, pod: Pod) -> Result<(), Error> {
        self.submit(spread, Job::Delete(Box::new(pod), None))
    }

    fn submit(&self, spread: &Id, mut job: Job) -> Result<(), Error> {
        // Deletions leave room for creates.
        let spare = if matches!(job, Job::Delete(_, None)) { QUEUE / 2 } else { 0 };
        let mut workers = self.workers.lock();
        loop {
            match workers.queues.get(spread) {
                Some(queue) if queue.capacity() < spare => return Err(Error::Overloaded),
                Some(queue) => match queue.try_send(job) {
                    Ok(()) => return Ok(()),
                    Err(mpsc::error::TrySendError::Full(_)) => return Err(Error::Overloaded),
                    Err(mpsc::error::TrySendError::Closed(returned)) => {
                        job = returned;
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
        let (queue, jobs) = mpsc::channel(QUEUE);
        let worker = worker::Worker::new(self.cached.clone(), self.metrics.clone(), spread.clone());
        workers.tasks.spawn(worker.run(jobs));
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
        assert!((0..QUEUE).all(|_| submit("busy").is_none()));
        assert!(matches!(submit("busy"), Some(Err(Error::Overloaded))));
        assert!(submit("other").is_none());
    }
}
