//! Attempting a batch until each of its admissions is answered, or is no longer awaited.

use std::{collections::BTreeMap, time::Instant};

use super::{
    Admission, Error, Failure, FoundWorkload, MAX_BATCH, Memory, Observed, Request, Response,
    Retry, Step,
    attempt::{Attempt, Outcome},
};
use crate::{
    ledger::admit::CHEAP_LIST,
    objects::Version,
    placement::Need,
    timers::{AWAIT_RECOUNT, BATCH_GAPS},
};

/// The admissions that have no answer yet, and what the attempts at them have learnt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pending {
    pub admissions: Vec<Admission>,
    /// Whether the next attempt must read the spread from the API server, and not from the cache.
    pub must_read_spread: bool,
    /// The version of the spread that the last attempt decided by.
    pub decided_by: Option<Version>,
    /// Whether the controller has had its chance to recount, so that the pods may now be listed.
    pub may_list: bool,
    /// The pods' owners that were found, by UID.
    pub owners: BTreeMap<String, FoundWorkload>,
}

/// What every decision about a batch works on.
pub struct Context<'a> {
    pub memory: &'a mut Memory,
    pub pending: &'a mut Pending,
    pub observed: &'a Observed<'a>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Commit {
    pending: Pending,
    stage: Stage,
}

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    TakingQueuedJobs,
    Attempting(Box<Attempt>),
    /// Holds what the admissions that get no answer are waiting for.
    Answering(Vec<Need>),
    AwaitingRecount(RecountWait),
    Retrying,
}

/// A wait for the controller's next write, which usually makes a list of pods needless.
#[derive(Clone, Debug, PartialEq)]
struct RecountWait {
    /// The spread's version when the wait began.
    after: Version,
    /// Whether only a write that counts the present spec ends the wait.
    needs_counted_spec: bool,
    deadline: Instant,
}

type Next = Step<Stage, ()>;

impl Commit {
    pub fn start(
        admissions: Vec<Admission>,
        memory: &mut Memory,
        observed: &Observed<'_>,
    ) -> Step<Self, ()> {
        let mut pending = Pending { admissions, ..Pending::default() };
        let next = Context { memory, pending: &mut pending, observed }.take_queued_jobs();
        Self::resume(pending, next)
    }

    pub fn step(
        self,
        response: Response,
        memory: &mut Memory,
        observed: &Observed<'_>,
    ) -> Step<Self, ()> {
        let Self { mut pending, stage } = self;
        let mut context = Context { memory, pending: &mut pending, observed };
        let next = match (stage, response) {
            (Stage::TakingQueuedJobs, Response::Job(job)) => {
                if let Some(admission) = context.memory.accept(job, observed) {
                    context.pending.admissions.push(admission);
                    // An owner must be read after its request has arrived, or its size may be stale.
                    context.pending.owners.clear();
                }
                context.take_queued_jobs()
            }
            (Stage::TakingQueuedJobs, _) => context.begin_attempt(),
            (Stage::Attempting(attempt), response) => {
                let step = attempt.step(response, &mut context);
                context.go_on_attempting(step)
            }
            (Stage::Answering(needs), _) => context.prepare_next_attempt(needs),
            (Stage::AwaitingRecount(wait), _) => context.await_recount(wait),
            (Stage::Retrying, _) => context.take_queued_jobs(),
        };
        Self::resume(pending, next)
    }

    fn resume(pending: Pending, next: Next) -> Step<Self, ()> {
        match next {
            Step::Continue(stage, request) => Step::Continue(Self { pending, stage }, request),
            Step::Finish(()) => Step::Finish(()),
        }
    }
}

impl Context<'_> {
    /// Before each attempt, the batch takes in the jobs that have arrived meanwhile.
    fn take_queued_jobs(&mut self) -> Next {
        if self.pending.admissions.len() < MAX_BATCH {
            Step::Continue(Stage::TakingQueuedJobs, Request::TakeQueuedJob)
        } else {
            self.begin_attempt()
        }
    }

    fn begin_attempt(&mut self) -> Next {
        let is_awaited = self.observed.is_awaited;
        self.pending.admissions.retain(|admission| is_awaited(&admission.new.key));
        if self.pending.admissions.is_empty() {
            return Step::Finish(());
        }
        let step = Attempt::start(self);
        self.go_on_attempting(Ok(step))
    }

    fn go_on_attempting(&mut self, step: Result<Step<Attempt, Outcome>, Failure>) -> Next {
        match step {
            Ok(Step::Continue(attempt, request)) => {
                Step::Continue(Stage::Attempting(Box::new(attempt)), request)
            }
            Ok(Step::Finish(outcome)) => self.answer(outcome),
            Err(Failure::Conflict) => {
                // Usually the watch has already brought the version that won.
                let cached = self.observed.cached.map(|spread| spread.version);
                self.pending.must_read_spread = cached <= self.pending.decided_by;
                Step::Continue(Stage::Retrying, Request::Retry(Retry::AfterConflict))
            }
            Err(Failure::Transient) => self.retry_after_pause(),
            Err(Failure::Refused(why)) => {
                let refusal = Err(Error::RequestRefused(why));
                self.answer(Outcome::for_all(self.pending, Some(refusal)))
            }
        }
    }

    /// Sends the answers that there are, and leaves the other admissions in the batch.
    fn answer(&mut self, outcome: Outcome) -> Next {
        let admissions = std::mem::take(&mut self.pending.admissions);
        let mut answers = Vec::new();
        for (admission, answer) in admissions.into_iter().zip(outcome.answers) {
            match answer {
                Some(answer) => answers.push((admission.new.key, answer)),
                None => self.pending.admissions.push(admission),
            }
        }
        if answers.is_empty() {
            self.prepare_next_attempt(outcome.needs)
        } else {
            Step::Continue(Stage::Answering(outcome.needs), Request::Answer(answers))
        }
    }

    fn prepare_next_attempt(&mut self, needs: Vec<Need>) -> Next {
        if self.pending.admissions.is_empty() {
            return Step::Finish(());
        }
        let mut needs_list = false;
        for need in needs {
            match need {
                Need::PodList => needs_list = true,
                Need::Time(keys) => self.memory.records.note(keys, self.observed.instant),
            }
        }
        if !needs_list {
            return self.retry_after_pause();
        }
        self.pending.must_read_spread = false;
        if self.pending.may_list {
            return self.take_queued_jobs();
        }
        self.pending.may_list = true;
        match self.plan_recount_wait() {
            Some(wait) => self.await_recount(wait),
            None => self.take_queued_jobs(),
        }
    }

    fn retry_after_pause(&mut self) -> Next {
        self.pending.must_read_spread = true;
        Step::Continue(Stage::Retrying, Request::Retry(Retry::AfterPause))
    }

    /// The controller gets a moment before the pods are listed, in three cases: it has not counted
    /// the present spec and we have not waited for that before, an owner has many pods, or the last
    /// list is still recent.
    fn plan_recount_wait(&mut self) -> Option<RecountWait> {
        let spread = self.observed.cached?;
        let spec = Some((spread.uid.clone(), spread.generation));
        let needs_counted_spec = !spread.is_counted() && self.memory.awaited_spec != spec;
        if needs_counted_spec {
            self.memory.awaited_spec = spec;
        }
        let mut owners = self.pending.owners.values();
        let has_many_pods = owners.any(|owner| owner.workload.counted > CHEAP_LIST);
        let mut deadline = self.observed.instant + AWAIT_RECOUNT;
        if !(needs_counted_spec || has_many_pods) {
            // A list of few pods can still be slow, because the API server also scans the pods that
            // the list leaves out, such as those that a Job has finished.
            deadline = deadline.min(self.memory.list_recent_until);
        }
        Some(RecountWait { after: spread.version, needs_counted_spec, deadline })
    }

    fn await_recount(&mut self, wait: RecountWait) -> Next {
        let is_recounted = self.observed.cached.is_none_or(|spread| {
            spread.version > wait.after && (spread.is_counted() || !wait.needs_counted_spec)
        });
        if is_recounted || self.observed.instant >= wait.deadline {
            self.take_queued_jobs()
        } else {
            Step::Continue(Stage::AwaitingRecount(wait), Request::Wait(BATCH_GAPS.0))
        }
    }
}
