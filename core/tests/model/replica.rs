//! A replica of the webhook: the real [`State`], and what carries out its requests.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use spread_core::{
    api::WorkloadSpreadStatus,
    ledger::commit::{
        Admission, Failure, FoundWorkload, Job, NewPod, Observed, Request, Response, Retry, State,
    },
    spread::Spread,
};

use crate::{
    cluster::{self, Create, OwnerStatus, Place},
    memo::{Hashed, Memo},
};

/// A replica's waits add up to at most this many seconds between two stalls.
const LONGEST_WAIT: u8 = 2;

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct Replica {
    worker: Hashed<Worker>,
    pub cached: Hashed<Spread>,
    pub queue: Vec<Call>,
    /// The seconds that it has waited since the last stall.
    pub waited: u8,
}

#[derive(Clone, Debug)]
struct Worker {
    state: State,
    request: Request,
}

impl Worker {
    /// Some fields only set a pace. The model tries every batch and every order anyway.
    fn hashed(self) -> Hashed<Self> {
        Hashed::ignoring(&["pace", "quiet", "list_recent_until", "idle_since"], self)
    }
}

/// A call about the pod of this number.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Call {
    Create(usize),
    Delete(usize, Place),
}

/// What the API server answers, at the moment at which it serves a request.
#[derive(Hash)]
pub enum Served {
    Nothing,
    Spread(Hashed<Spread>),
    Pods(Vec<Create>),
    Written(Hashed<Spread>),
    Conflict,
}

#[derive(Hash)]
pub struct Surroundings {
    /// It cannot change while the owner awaits a create, so no interleaving is lost by reading it at once.
    pub owner: OwnerStatus,
    /// The creates for which the API server waits at this replica.
    pub awaited: Vec<usize>,
    pub stalls: u8,
}

/// By the number of each create, where it is admitted to. `None` if it is refused.
pub type Answers = Vec<(usize, Option<Place>)>;

impl Replica {
    pub fn start(stored: &Hashed<Spread>, stalls: u8) -> Self {
        static STARTED: LazyLock<Memo<Hashed<Worker>>> = LazyLock::new(Memo::default);
        let worker = STARTED.get(stalls, || {
            let (state, request) = State::start(cluster::instant(stalls));
            Worker { state, request }.hashed()
        });
        Self { worker, cached: stored.clone(), queue: Vec::new(), waited: 0 }
    }

    pub fn request(&self) -> &Request {
        &self.worker.request
    }

    /// The status that it is about to write.
    pub fn draft(&self) -> Option<Hashed<WorkloadSpreadStatus>> {
        static DRAFTS: LazyLock<Memo<Hashed<WorkloadSpreadStatus>>> = LazyLock::new(Memo::default);
        let Request::WriteStatus { status, .. } = self.request() else { return None };
        Some(DRAFTS.get(&self.worker, || Hashed::new(*status.clone())))
    }

    /// Whether it has nothing to do until a call comes or the next stall.
    pub fn is_idle(&self, stalls: u8) -> bool {
        let latest = cluster::instant(stalls) + Duration::from_secs(LONGEST_WAIT.into());
        matches!(self.request(), Request::Idle { until } if *until > latest)
            && self.queue.is_empty()
    }

    /// Takes the answer to its request, and goes on until it next depends on the others.
    pub fn run(&self, served: Served, surroundings: Surroundings) -> (Self, Answers) {
        static RUNS: LazyLock<Memo<(Replica, Answers)>> = LazyLock::new(Memo::default);
        RUNS.get((self, &served, &surroundings), || self.clone().take_steps(&served, &surroundings))
    }

    fn take_steps(mut self, served: &Served, surroundings: &Surroundings) -> (Self, Answers) {
        let (Worker { mut state, mut request }, mut answers) =
            (Worker::clone(&self.worker), Vec::new());
        loop {
            if matches!(request, Request::CloseQueue) && self.queue.is_empty() {
                return (Self::start(&self.cached, surroundings.stalls), answers);
            }
            let response = self.carry_out(request, served, surroundings, &mut answers);
            let observed = Observed {
                cached: Some(&self.cached.value),
                instant: self.instant(surroundings.stalls),
                now: Timestamp::UNIX_EPOCH,
                has_queued_jobs: !self.queue.is_empty(),
                is_awaited: &|key| surroundings.awaited.iter().any(|one| one.to_string() == key),
            };
            (state, request) = state.step(response, &observed);
            if depends_on_others(&request) {
                let (worker, new) = (
                    Worker { state, request }.hashed(),
                    Self::start(&self.cached, surroundings.stalls),
                );
                // A worker that remembers nothing cannot tell how long it has waited.
                let replica = if worker == new.worker {
                    Self { queue: self.queue, ..new }
                } else {
                    Self { worker, ..self }
                };
                return (replica, answers);
            }
        }
    }

    fn instant(&self, stalls: u8) -> Instant {
        cluster::instant(stalls) + Duration::from_secs(self.waited.into())
    }

    fn carry_out(
        &mut self,
        request: Request,
        served: &Served,
        surroundings: &Surroundings,
        answers: &mut Answers,
    ) -> Response {
        match (request, served) {
            (Request::Idle { .. } | Request::Gather { .. } | Request::TakeQueuedJob, _)
                if !self.queue.is_empty() =>
            {
                return Response::Job(job(self.queue.remove(0)));
            }
            (Request::Idle { until }, _) if until <= self.instant(surroundings.stalls) => {}
            (Request::Idle { .. } | Request::Wait(_) | Request::Retry(Retry::AfterPause), _) => {
                self.waited = (self.waited + 1).min(LONGEST_WAIT);
            }
            (Request::ReadOwner(_) | Request::ReadWorkload(_), _) => {
                let found =
                    FoundWorkload { workload: surroundings.owner.workload(), template: None };
                return Response::Workload(Some(Box::new(found)));
            }
            (Request::ReadSpread, Served::Spread(spread)) => {
                self.cached = spread.clone();
                return Response::Spread(Some(spread.value.clone()));
            }
            (Request::ListPods { .. }, Served::Pods(all)) => {
                return Response::Pods(cluster::pods(all));
            }
            (Request::WriteStatus { .. }, Served::Written(spread)) => self.cached = spread.clone(),
            (Request::WriteStatus { .. }, _) => return Response::Failed(Failure::Conflict),
            (Request::Answer(given), _) => {
                answers.extend(given.into_iter().map(|(key, answer)| {
                    let place =
                        answer.ok().map(|decision| decision.unwrap()).map(|decision| Place {
                            subset: decision.placement.subset,
                            is_by_edit: decision.layout.sequence.cap(0, 0)
                                == Some(cluster::CAPS[1][0] as u64),
                        });
                    (key.parse().unwrap(), place)
                }))
            }
            _ => {}
        }
        Response::Done
    }
}

/// Whether it matters what the others do before this request is carried out.
fn depends_on_others(request: &Request) -> bool {
    matches!(
        request,
        Request::Idle { .. }
            | Request::ReadSpread
            | Request::ListPods { .. }
            | Request::WriteStatus { .. }
            | Request::Wait(_)
            | Request::Retry(Retry::AfterPause)
    )
}

fn job(call: Call) -> Job {
    match call {
        Call::Create(number) => {
            let new =
                NewPod { key: number.to_string(), pod: cluster::pod(number, None), dry_run: false };
            Job::Create(Box::new(Admission { new, volumes: Default::default() }))
        }
        Call::Delete(number, Place { subset, .. }) => {
            Job::Delete { pod: Box::new(cluster::pod(number, subset)), is_awaited: false }
        }
    }
}
