//! The task that carries out the requests of one spread's [`State`]. It decides nothing itself.

use std::{collections::HashMap, sync::Arc};

use spread_core::{
    ledger::commit::{
        Answer, Failure, FoundWorkload, ListPurpose, Observed, Request, Response, Retry, State,
    },
    objects::Id,
    timers::BATCH_PAUSES,
};
use spread_shared::{backoff::Backoff, cache::CachedCluster, cluster};
use tokio::{
    sync::{mpsc::Receiver, oneshot},
    time::{Instant, sleep, timeout_at},
};

use super::{Caller, Queued};
use crate::metrics::Metrics;

pub struct Worker {
    cached: Arc<CachedCluster>,
    metrics: Metrics,
    spread: Id,
    queue: Receiver<Queued>,
    /// The callers that wait for an admission's answer, by its key.
    creates: HashMap<String, oneshot::Sender<Answer>>,
    /// The callers that wait for a deletion's write. Dropping a sender ends that wait.
    deletions: Vec<oneshot::Sender<()>>,
    /// The pauses of the present batch, if it has needed any.
    backoff: Option<Backoff>,
}

impl Worker {
    pub fn new(
        cached: Arc<CachedCluster>,
        metrics: Metrics,
        spread: Id,
        queue: Receiver<Queued>,
    ) -> Self {
        let (creates, deletions) = (HashMap::new(), Vec::new());
        Self { cached, metrics, spread, queue, creates, deletions, backoff: None }
    }

    pub async fn run(mut self) {
        let (mut state, mut request) = State::start(Instant::now().into_std());
        while !matches!(request, Request::Stop) {
            let response = self.carry_out(request).await.unwrap_or_else(|error| {
                tracing::debug!(spread = %self.spread, %error, "a request for the ledger failed");
                Response::Failed(failure(error))
            });
            (state, request) = self.step(state, response);
            if !state.has_awaited_deletions() {
                self.deletions.clear();
            }
        }
    }

    fn step(&self, state: State, response: Response) -> (State, Request) {
        let cached = self.cached.cache.get(&self.spread);
        let observed = Observed {
            cached: cached.as_ref(),
            instant: Instant::now().into_std(),
            now: self.cached.cluster.now(),
            has_queued_jobs: !self.queue.is_empty(),
            is_awaited: &|key| self.creates.get(key).is_some_and(|caller| !caller.is_closed()),
        };
        state.step(response, &observed)
    }

    /// Each request to the API server is boxed, so that the future of an idle worker is small.
    async fn carry_out(&mut self, request: Request) -> cluster::Result<Response> {
        let (cluster, namespace) = (&self.cached.cluster, &self.spread.namespace);
        match request {
            Request::Idle { until } => {
                (self.creates, self.backoff) = (HashMap::new(), None);
                return Ok(self.receive(until.into()).await);
            }
            Request::Gather { until } => return Ok(self.receive(until.into()).await),
            Request::TakeQueuedJob => {
                if let Ok(queued) = self.queue.try_recv() {
                    return Ok(self.accept(queued));
                }
            }
            Request::ReadOwner(target) => {
                let found = Box::pin(cluster.workload_with_template(namespace, &target)).await?;
                return Ok(Response::Workload(found.map(|(workload, template)| {
                    Box::new(FoundWorkload { workload, template: template.map(Arc::new) })
                })));
            }
            Request::ReadWorkload(target) => {
                let found = Box::pin(cluster.workload(namespace, &target)).await?;
                let found = found.map(|workload| FoundWorkload { workload, template: None });
                return Ok(Response::Workload(found.map(Box::new)));
            }
            Request::ReadSpread => {
                return Box::pin(self.cached.reread(&self.spread)).await.map(Response::Spread);
            }
            Request::ListPods { of, purpose } => {
                let needs_whole_pods = purpose == ListPurpose::CheckLedgerWithWholePods;
                if needs_whole_pods || purpose == ListPurpose::CheckLedger {
                    self.metrics.pod_lists.inc();
                }
                let pods = if needs_whole_pods {
                    Box::pin(cluster.whole_pods(&of)).await?
                } else {
                    Box::pin(cluster.pods(&of)).await?
                };
                return Ok(Response::Pods(pods));
            }
            Request::WriteStatus { base, status } => {
                Box::pin(self.cached.write(&base, &status)).await?;
            }
            Request::Wait(time) => sleep(time).await,
            Request::Retry(retry) => self.retry(retry).await,
            Request::Answer(answers) => self.answer(answers),
            Request::CloseQueue | Request::Stop => self.queue.close(),
        }
        Ok(Response::Done)
    }

    async fn receive(&mut self, until: Instant) -> Response {
        match timeout_at(until, self.queue.recv()).await {
            Ok(Some(queued)) => self.accept(queued),
            Ok(None) => Response::QueueEnded,
            Err(_timed_out) => Response::Done,
        }
    }

    fn accept(&mut self, Queued { job, caller }: Queued) -> Response {
        match caller {
            Some(Caller::Create { key, reply }) => drop(self.creates.insert(key, reply)),
            Some(Caller::Delete(done)) => self.deletions.push(done),
            None => {}
        }
        Response::Job(job)
    }

    async fn retry(&mut self, retry: Retry) {
        // While the API server is down, one batch can outlast any number of callers.
        self.creates.retain(|_, caller| !caller.is_closed());
        match retry {
            Retry::AfterConflict => {
                self.metrics.conflicts.inc();
            }
            Retry::AfterPause => {
                sleep(self.backoff.get_or_insert_with(|| Backoff::new(BATCH_PAUSES)).pause()).await;
            }
        }
    }

    fn answer(&mut self, answers: Vec<(String, Answer)>) {
        self.metrics.batch_size.observe(answers.len() as f64);
        for (key, answer) in answers {
            if let Some(caller) = self.creates.remove(&key) {
                // The caller may have given up since the last step.
                drop(caller.send(answer));
            }
        }
    }
}

fn failure(error: cluster::Error) -> Failure {
    match error {
        cluster::Error::Conflict => Failure::Conflict,
        // The next attempt reads the spread, and so finds out whether it has been deleted.
        cluster::Error::NotFound | cluster::Error::Unavailable(_) => Failure::Transient,
        cluster::Error::Refused(why) => Failure::Refused(why),
    }
}
