//! The task that commits the admissions of one spread: gathering a batch, and trying until it
//! is answered.

use std::{sync::Arc, time::Duration};

use spread_core::{
    api::WorkloadSpreadStatus,
    ledger::admit::CHEAP_LIST,
    objects::Id,
    placement::Need,
    spread::Spread,
    timers::{AWAIT_RECOUNT, BATCH_GAPS, BATCH_LINGER, BATCH_PAUSES, TRIM},
};
use spread_shared::{
    backoff::Backoff,
    cache::CachedCluster,
    cluster::{self},
};
use tokio::{
    sync::mpsc::Receiver,
    time::{Instant, sleep, timeout_at},
};

use super::{
    Error, Job, QUEUE, Ticket,
    attempt::{Attempt, Progress},
    deletions::Deletions,
    records::Records,
};
use crate::metrics::Metrics;

/// A worker with nothing to do retires after this long.
const IDLE: Duration = Duration::from_secs(30);
/// One that knows the age of a record stays beyond the 1,000 s that its owner may back off.
const MEMORY: Duration = Duration::from_secs(1200);

pub struct Worker {
    pub cached: Arc<CachedCluster>,
    pub metrics: Metrics,
    pub id: Id,
    pub records: Records,
    pub deletions: Deletions,
    /// Until when the last list counts as recent. The longer it took, the longer that is.
    pub listed_until: Instant,
    /// Whether the last batch had more than one pod, as those of an owner's burst do.
    is_bursting: bool,
    /// The last spec, by UID and generation, whose first count we waited for.
    awaited: Option<(String, i64)>,
}

impl Worker {
    pub fn new(cached: Arc<CachedCluster>, metrics: Metrics, id: Id) -> Self {
        let (records, deletions, is_bursting, awaited) = Default::default();
        let listed_until = Instant::now();
        Self { cached, metrics, id, records, deletions, listed_until, is_bursting, awaited }
    }

    pub async fn run(mut self, mut queue: Receiver<Job>) {
        let (mut busy, mut review) = (Instant::now(), Instant::now() + TRIM);
        loop {
            let due = self.deletions.due().map_or(review, |due| due.min(review));
            match timeout_at(due, queue.recv()).await {
                Ok(None) => return,
                Ok(Some(job)) => {
                    let mut batch = Vec::new();
                    self.accept(job, &mut batch);
                    if self.is_bursting || !queue.is_empty() {
                        self.gather(&mut batch, &mut queue).await;
                    }
                    self.is_bursting = batch.len() > 1;
                    // Boxed, so that an idle worker is small.
                    Box::pin(self.commit(batch, &mut queue)).await;
                    self.is_bursting |= !queue.is_empty();
                    busy = Instant::now();
                }
                Err(_) => {}
            }
            let is_review_due = review <= Instant::now();
            if let Err(error) = Box::pin(self.tidy(is_review_due)).await {
                tracing::debug!(spread = %self.id, %error, "cannot tidy the ledger now");
            }
            if is_review_due {
                review = Instant::now() + TRIM;
                if busy.elapsed() >= if self.records.is_empty() { IDLE } else { MEMORY } {
                    // What slipped in meanwhile is still received.
                    queue.close();
                }
            }
        }
    }

    fn accept(&mut self, job: Job, batch: &mut Vec<Ticket>) {
        match job {
            Job::Create(ticket) => batch.push(*ticket),
            Job::Delete(pod, done) => {
                if let Some(spread) = self.cached.cache.get(&self.id) {
                    self.deletions.add(pod, done, spread.version);
                }
            }
        }
    }

    async fn gather(&mut self, batch: &mut Vec<Ticket>, queue: &mut Receiver<Job>) {
        let (started, mut last) = (Instant::now(), Instant::now());
        while (1..QUEUE).contains(&batch.len()) && started.elapsed() < BATCH_LINGER {
            let gap = (BATCH_GAPS.0 * batch.len() as u32).min(BATCH_GAPS.1);
            let Ok(Some(job)) = timeout_at(last + gap, queue.recv()).await else { return };
            if matches!(job, Job::Create(_)) {
                last = Instant::now();
            }
            self.accept(job, batch);
        }
    }

    /// The spread's status, with what we know and it does not say yet.
    pub fn amended(&self, spread: &Spread) -> WorkloadSpreadStatus {
        let mut status = spread.status.clone();
        self.deletions.record(&self.id.name, &mut status, self.cached.cluster.now());
        status.drop_records(&self.records.dead);
        status
    }

    /// Writes that, if no create has done so. It tries once, since creates come first.
    async fn tidy(&mut self, is_review_due: bool) -> Result<(), cluster::Error> {
        let spread = self.cached.cache.get(&self.id);
        let mut must_write = self.deletions.take_due(spread.as_deref());
        let Some(spread) = spread else {
            self.records = Records::default();
            return Ok(());
        };
        if is_review_due && self.records.review(&spread.status) {
            self.records.trim(&self.cached.cluster, &spread).await?;
            must_write = true;
        }
        let Some(spread) = self.cached.cache.get(&self.id).filter(|_| must_write) else {
            return Ok(());
        };
        let status = self.amended(&spread);
        if status != spread.status {
            self.cached.write(&spread, &status).await?;
        }
        self.deletions.clear();
        Ok(())
    }

    /// Answers every ticket, or goes on until none is awaited.
    async fn commit(&mut self, mut batch: Vec<Ticket>, queue: &mut Receiver<Job>) {
        let mut progress = Progress::default();
        let mut backoff = Backoff::new(BATCH_PAUSES);
        loop {
            let waiting = batch.len();
            while batch.len() < QUEUE
                && let Ok(job) = queue.try_recv()
            {
                self.accept(job, &mut batch);
            }
            if batch.len() > waiting {
                // An owner must be read after its request has arrived.
                progress.owners.clear();
            }
            batch.retain(|ticket| !ticket.reply.is_closed());
            if batch.is_empty() {
                return;
            }

            let attempt = Attempt { worker: self, progress: &mut progress, is_only_pod: false };
            let is_stuck = match attempt.run(&batch).await {
                Ok(outcomes) => {
                    self.answer(&mut batch, outcomes.tickets);
                    let is_stuck =
                        !batch.is_empty() && self.prepare(outcomes.needs, &mut progress).await;
                    progress.must_reread = is_stuck;
                    is_stuck
                }
                Err(cluster::Error::Conflict) => {
                    self.metrics.conflicts.inc();
                    // The watch has mostly brought the winner's version by now.
                    let known = self.cached.cache.get(&self.id).map(|spread| spread.version);
                    progress.must_reread = known <= progress.based_on;
                    false
                }
                Err(cluster::Error::NotFound | cluster::Error::Unavailable(_)) => {
                    progress.must_reread = true;
                    true
                }
                Err(refused @ cluster::Error::Refused(_)) => {
                    let answers = vec![Some(Err(Error::from(refused))); batch.len()];
                    return self.answer(&mut batch, answers);
                }
            };
            if batch.is_empty() {
                return;
            }
            if is_stuck {
                sleep(backoff.pause()).await;
            }
        }
    }

    /// Leaves the tickets that have no answer in the batch.
    fn answer(&self, batch: &mut Vec<Ticket>, answers: Vec<Option<super::Answer>>) {
        let size = batch.len();
        for (ticket, answer) in std::mem::take(batch).into_iter().zip(answers) {
            match answer {
                // The caller may have given up since we last checked.
                Some(answer) => drop(ticket.reply.send(answer)),
                None => batch.push(ticket),
            }
        }
        if batch.len() < size {
            self.metrics.batch_size.observe((size - batch.len()) as f64);
        }
    }

    /// Prepares what the undecided pods need, and returns whether that is time.
    async fn prepare(&mut self, needs: Vec<Need>, progress: &mut Progress) -> bool {
        let needs_time = !needs.contains(&Need::Look);
        for need in needs {
            match need {
                Need::Look if progress.may_list => {}
                Need::Look => {
                    self.await_recount(progress).await;
                    progress.may_list = true;
                }
                Need::Time(keys) => keys.into_iter().for_each(|key| self.records.note(key)),
            }
        }
        needs_time
    }

    /// Gives the controller a moment to make a list needless, if that is worth the wait.
    async fn await_recount(&mut self, progress: &Progress) {
        let Some(seen) = self.cached.cache.get(&self.id) else { return };
        let spec = Some((seen.uid.clone(), seen.generation));
        let awaits_count = !seen.is_counted() && self.awaited != spec;
        if awaits_count {
            self.awaited = spec;
        }
        let is_costly = progress.owners.values().any(|owner| owner.counted > CHEAP_LIST);
        let mut deadline = Instant::now() + AWAIT_RECOUNT;
        if !(awaits_count || is_costly) {
            // A list also scans the pods that it leaves out, such as those that a Job has finished.
            deadline = deadline.min(self.listed_until);
        }
        let recounted =
            |now: Arc<Spread>| now.version > seen.version && (now.is_counted() || !awaits_count);
        while Instant::now() < deadline && !self.cached.cache.get(&self.id).is_none_or(recounted) {
            sleep(BATCH_GAPS.0).await;
        }
    }
}
