//! Group commit: the protocol by which one webhook replica writes many admissions into one ledger.
//!
//! The replica gathers the admissions that are waiting into a batch, and decides them in order. It
//! writes the status once, guarded by `resourceVersion`, and only then answers them all. After a
//! conflict it decides the batch again, so any number of replicas can run, and no conflict refuses
//! a pod. A deletion waits for nothing. It is written with the next batch, or between batches.
//!
//! The whole protocol is one function, [`State::step`]. It takes the [`Response`] to its last
//! request, and returns the next [`Request`]. The caller carries that request out, and decides
//! nothing. It never has two requests of one `State` under way.
//!
//! | Module | Decides |
//! |---|---|
//! | This one | When a batch is complete, and when an idle worker retires |
//! | `pace` | How long a batch waits for its next pod |
//! | `batch` | Who is answered after an attempt, and what the next attempt waits for |
//! | `attempt` | The order of one attempt's reads and its write |
//! | `placing` | What must be read to place the pods of one owner |
//! | `tidy` | What is written between batches |

mod attempt;
mod batch;
mod deletions;
mod group;
mod messages;
mod pace;
mod placing;
mod records;
#[cfg(test)]
mod tests;
mod tidy;
mod volumes;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use self::{batch::Commit, deletions::Deletions, pace::Pace, records::Records, tidy::Tidy};
pub use self::{
    group::is_named_by,
    messages::{
        Admission, Answer, Decision, Error, Failure, FoundWorkload, Job, ListPurpose, NewPod,
        Observed, Request, Response, Retry,
    },
    volumes::PodVolumes,
};
use crate::{
    api::WorkloadSpreadStatus,
    spread::{Layout, Spread},
    timers::{BATCH_LINGER, TRIM},
};

/// The most admissions in a batch, and the most jobs in a spread's queue. It is several times the
/// 500 pods that one ReplicaSet creates or deletes at once.
pub const MAX_BATCH: usize = 4096;

/// A worker retires when it has had no job for this long.
const IDLE: Duration = Duration::from_secs(30);
/// A worker that knows the age of a record stays this long instead. The record's owner may back off
/// for 1,000 s, and its next create may need that age to prove the record dead.
const IDLE_WITH_RECORDS: Duration = Duration::from_secs(1200);

/// Everything that one replica knows about its work for one spread.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    memory: Memory,
    phase: Phase,
}

/// What outlasts a batch.
#[derive(Clone, Debug, PartialEq)]
struct Memory {
    records: Records,
    deletions: Deletions,
    /// Until when the last list of pods counts as recent. A slower list counts for longer.
    list_recent_until: Instant,
    pace: Pace,
    /// The spread's UID and generation when we last waited for the controller to count a new spec.
    awaited_spec: Option<(String, i64)>,
    /// When the last batch or deletion was dealt with.
    idle_since: Instant,
    /// When to check next whether the ledger needs trimming, and whether to retire.
    next_review: Instant,
}

/// What the request that is under way is for.
#[derive(Clone, Debug, PartialEq)]
enum Phase {
    Idle,
    Gathering(Gathering),
    Committing(Box<Commit>),
    Tidying { tidy: Box<Tidy>, is_review: bool },
    ClosingQueue,
}

#[derive(Clone, Debug, PartialEq)]
struct Gathering {
    admissions: Vec<Admission>,
    started: Instant,
}

/// How a part of the protocol goes on: in state `S` with a request, or by ending with a `T`.
enum Step<S, T> {
    Continue(S, Request),
    Finish(T),
}

/// One version of a spread that places pods.
#[derive(Clone, Debug)]
struct Snapshot {
    spread: Arc<Spread>,
    layout: Arc<Layout>,
}

impl State {
    /// An idle worker, and its first request.
    pub fn start(now: Instant) -> (Self, Request) {
        let memory = Memory {
            records: Records::default(),
            deletions: Deletions::default(),
            list_recent_until: now,
            pace: Pace::new(now),
            awaited_spec: None,
            idle_since: now,
            next_review: now + TRIM,
        };
        let (phase, request) = memory.idle();
        (Self { memory, phase }, request)
    }

    /// Takes the response to the last request, and returns the new state and the next request.
    pub fn step(self, response: Response, observed: &Observed<'_>) -> (Self, Request) {
        let Self { mut memory, phase } = self;
        let (phase, request) = match (phase, response) {
            (Phase::Idle, Response::Job(job)) => memory.begin_batch(job, observed),
            (Phase::Idle, Response::QueueEnded) => (Phase::Idle, Request::Stop),
            (Phase::Idle, _) => memory.begin_tidying(observed),
            (Phase::Gathering(mut gathering), Response::Job(job)) => {
                gathering.admissions.extend(memory.accept(job, observed));
                memory.gather(gathering, observed)
            }
            (Phase::Gathering(gathering), _) => memory.begin_commit(gathering.admissions, observed),
            (Phase::Committing(commit), response) => {
                let step = commit.step(response, &mut memory, observed);
                memory.go_on_committing(step, observed)
            }
            (Phase::Tidying { tidy, is_review }, response) => {
                // Creates come first, so a failure is not retried before tidying is due again.
                let step = tidy.step(response, &mut memory, observed).unwrap_or(Step::Finish(()));
                memory.go_on_tidying(step, is_review, observed)
            }
            (Phase::ClosingQueue, _) => memory.idle(),
        };
        (Self { memory, phase }, request)
    }

    /// Whether a deletion that a caller waits for has yet to be written or given up.
    pub fn has_awaited_deletions(&self) -> bool {
        self.memory.deletions.is_awaited()
    }
}

impl Memory {
    fn idle(&self) -> (Phase, Request) {
        let until = self.deletions.due().map_or(self.next_review, |due| due.min(self.next_review));
        (Phase::Idle, Request::Idle { until })
    }

    /// Returns a create, for the batch. Keeps a deletion, for the next write.
    fn accept(&mut self, job: Job, observed: &Observed<'_>) -> Option<Admission> {
        match job {
            Job::Create(admission) => {
                self.pace.note_arrival(observed.instant);
                Some(*admission)
            }
            Job::Delete { pod, is_awaited } => {
                if let Some(spread) = observed.cached {
                    self.deletions.add(pod, is_awaited, spread.version, observed.instant);
                }
                None
            }
        }
    }

    fn begin_batch(&mut self, job: Job, observed: &Observed<'_>) -> (Phase, Request) {
        let admissions = Vec::from_iter(self.accept(job, observed));
        self.gather(Gathering { admissions, started: observed.instant }, observed)
    }

    fn gather(&mut self, gathering: Gathering, observed: &Observed<'_>) -> (Phase, Request) {
        let size = gathering.admissions.len();
        if (1..MAX_BATCH).contains(&size)
            && observed.instant < gathering.started + BATCH_LINGER
            && let Some(until) = self.pace.deadline(size, observed.has_queued_jobs)
        {
            (Phase::Gathering(gathering), Request::Gather { until })
        } else {
            self.begin_commit(gathering.admissions, observed)
        }
    }

    fn begin_commit(
        &mut self,
        admissions: Vec<Admission>,
        observed: &Observed<'_>,
    ) -> (Phase, Request) {
        self.pace.note_batch(admissions.len());
        let step = Commit::start(admissions, self, observed);
        self.go_on_committing(step, observed)
    }

    fn go_on_committing(
        &mut self,
        step: Step<Commit, ()>,
        observed: &Observed<'_>,
    ) -> (Phase, Request) {
        match step {
            Step::Continue(commit, request) => (Phase::Committing(Box::new(commit)), request),
            Step::Finish(()) => {
                self.pace.note_answer(observed.instant, observed.has_queued_jobs);
                self.idle_since = observed.instant;
                self.begin_tidying(observed)
            }
        }
    }

    fn begin_tidying(&mut self, observed: &Observed<'_>) -> (Phase, Request) {
        let is_review = self.next_review <= observed.instant;
        let step = Tidy::start(is_review, self, observed);
        self.go_on_tidying(step, is_review, observed)
    }

    fn go_on_tidying(
        &mut self,
        step: Step<Tidy, ()>,
        is_review: bool,
        observed: &Observed<'_>,
    ) -> (Phase, Request) {
        if let Step::Continue(tidy, request) = step {
            return (Phase::Tidying { tidy: Box::new(tidy), is_review }, request);
        }
        if is_review {
            self.next_review = observed.instant + TRIM;
            let longest_idle = if self.records.is_empty() { IDLE } else { IDLE_WITH_RECORDS };
            if observed.instant >= self.idle_since + longest_idle {
                return (Phase::ClosingQueue, Request::CloseQueue);
            }
        }
        self.idle()
    }

    /// The spread's status with the deletions that are not written yet, and without dead records.
    fn amended_status(&self, spread: &Spread, observed: &Observed<'_>) -> WorkloadSpreadStatus {
        let mut status = spread.status.clone();
        self.deletions.record(&spread.id.name, &mut status, observed.now);
        status.drop_records(&self.records.dead);
        status
    }
}

impl Snapshot {
    /// `None` if the spread is being deleted, or its spec is unusable.
    fn of(spread: &Arc<Spread>) -> Option<Self> {
        Some(Self { layout: spread.in_force()?.clone(), spread: spread.clone() })
    }
}

/// An object's UID and `resourceVersion` identify its content.
impl PartialEq for Snapshot {
    fn eq(&self, other: &Self) -> bool {
        self.spread.uid == other.spread.uid && self.spread.version == other.spread.version
    }
}
