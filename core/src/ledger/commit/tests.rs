use std::collections::VecDeque;

use jiff::Timestamp;

use super::*;
use crate::{
    api::{SubsetCondition, SubsetStatus},
    clock::Clock,
    objects::{Kind, Owner, Pod, Target, Workload},
    testing::{FakeClock, REVISION, at, closed, entry, ledger_of, owner, pod},
    timers::{DELETION_QUIET, RECORD_LIFETIME},
};

/// One replica, and a cluster that answers its requests. The cache has no watch.
struct World {
    state: State,
    request: Request,
    instant: Instant,
    stored: Arc<Spread>,
    cached: Arc<Spread>,
    owner: Option<Workload>,
    pods: Vec<Pod>,
    queue: VecDeque<Job>,
    /// When further creates will come.
    arrivals: VecDeque<Instant>,
    hung_up: Vec<&'static str>,
    /// The subset or the error, by key.
    answers: Vec<(String, Result<Option<usize>, Error>)>,
}

fn owned_by(deployment: &str, workload: Workload) -> Option<Workload> {
    let target = Target { kind: Kind::Deployment, name: deployment.into() };
    Some(Workload { owner: Some(Owner { target, uid: "parent".into() }), ..workload })
}

impl World {
    fn new(spread: Spread, wants: u64) -> Self {
        let (spread, instant) = (Arc::new(spread), FakeClock::new().instant());
        let (state, request) = State::start(instant);
        Self {
            state,
            request,
            instant,
            stored: spread.clone(),
            cached: spread,
            owner: owned_by("web", owner(wants)),
            pods: Vec::new(),
            queue: VecDeque::new(),
            arrivals: VecDeque::new(),
            hung_up: Vec::new(),
            answers: Vec::new(),
        }
    }

    /// A spread of two subsets, where the first has a cap of `cap`, and this entry.
    fn with(cap: u64, first: SubsetStatus, wants: u64) -> Self {
        Self::new(ledger_of(&format!("{cap} -"), vec![first, entry("b", 0, &[])]), wants)
    }

    fn create(&mut self, key: &str) {
        let new = NewPod { key: key.into(), pod: pod("", ""), dry_run: false };
        let admission = Admission { new, volumes: PodVolumes::default() };
        self.queue.push_back(Job::Create(Box::new(admission)));
    }

    fn store(&mut self, status: WorkloadSpreadStatus) {
        let spread = Arc::make_mut(&mut self.stored);
        spread.version.0 += 1;
        spread.status = status;
    }

    fn entry(&self, subset: usize) -> &SubsetStatus {
        &self.stored.status.versioned_subset_statuses[REVISION][subset]
    }

    fn records(&self, subset: usize) -> Vec<&String> {
        self.entry(subset).creating_pods.keys().collect()
    }

    /// Carries out the present request. Returns its name, unless it only concerns the queue.
    fn carry_out(&mut self) -> (&'static str, Response) {
        let found = self.owner.clone().map(|workload| FoundWorkload { workload, template: None });
        if let Request::Idle { until } | Request::Gather { until } = self.request
            && let Some(at) = self.arrivals.pop_front_if(|at| *at <= until)
        {
            self.instant = at;
            self.create(&format!("{at:?}"));
        }
        match self.request.clone() {
            Request::Idle { until } | Request::Gather { until } if self.queue.is_empty() => {
                self.instant = self.instant.max(until);
                ("", Response::Done)
            }
            Request::Idle { .. } | Request::Gather { .. } | Request::TakeQueuedJob => {
                ("", self.queue.pop_front().map_or(Response::Done, Response::Job))
            }
            Request::ReadOwner(_) => ("owner", Response::Workload(found.map(Box::new))),
            Request::ReadWorkload(_) => ("workload", Response::Workload(found.map(Box::new))),
            Request::ReadSpread => {
                self.cached = self.stored.clone();
                ("spread", Response::Spread(Some(self.stored.clone())))
            }
            Request::ListPods { .. } => ("list", Response::Pods(self.pods.clone())),
            Request::WriteStatus { base, .. } if base.version != self.stored.version => {
                ("write", Response::Failed(Failure::Conflict))
            }
            Request::WriteStatus { status, .. } => {
                self.store(*status);
                self.cached = self.stored.clone();
                ("write", Response::Done)
            }
            Request::Wait(time) => {
                self.instant += time;
                ("wait", Response::Done)
            }
            Request::Retry(Retry::AfterConflict) => ("conflict", Response::Done),
            Request::Retry(Retry::AfterPause) => {
                self.instant += Duration::from_secs(1);
                ("pause", Response::Done)
            }
            Request::Answer(answers) => {
                for (key, answer) in answers {
                    let subset = answer.map(|decision| decision.unwrap().placement.subset);
                    self.answers.push((key, subset));
                }
                ("answer", Response::Done)
            }
            Request::CloseQueue => ("close", Response::Done),
            Request::Stop => panic!("no step follows"),
        }
    }

    fn respond(&mut self, response: Response) {
        let observed = Observed {
            cached: Some(&self.cached),
            instant: self.instant,
            now: Timestamp::UNIX_EPOCH,
            has_queued_jobs: !self.queue.is_empty(),
            is_awaited: &|key| !self.hung_up.contains(&key),
        };
        (self.state, self.request) = self.state.clone().step(response, &observed);
    }

    /// Takes at least one step, and goes on until such a request is next. Returns what was requested.
    fn run_until(&mut self, is_next: impl Fn(&Request) -> bool) -> String {
        let mut names = Vec::new();
        for _ in 0..1000 {
            let (name, response) = self.carry_out();
            names.extend((!name.is_empty()).then_some(name));
            self.respond(response);
            if is_next(&self.request) {
                return names.join(" ");
            }
        }
        panic!("it does not come to rest: {names:?}")
    }

    fn run(&mut self) -> String {
        self.run_until(|request| matches!(request, Request::Idle { .. }))
    }

    fn run_until_write(&mut self) -> String {
        self.run_until(|request| matches!(request, Request::WriteStatus { .. }))
    }
}

#[test]
fn a_burst_is_one_write_and_is_answered_after_it() {
    let mut world = World::with(1, entry("a", 0, &[]), 2);
    world.create("x");
    world.create("y");
    assert_eq!(world.run(), "owner write answer");
    assert_eq!(world.answers, [("x".into(), Ok(Some(0))), ("y".into(), Ok(Some(1)))]);
}

#[test]
fn pods_that_come_at_the_controller_managers_rate_share_their_writes() {
    let mut world = World::with(100, entry("a", 0, &[]), 300);
    let started = world.instant;
    world.arrivals = (0..300).map(|i| started + Duration::from_millis(50) * i).collect();
    while world.answers.len() < 300 {
        world.run();
    }
    assert_eq!(world.stored.version.0, 35);
    let last_wait = world.instant - started - Duration::from_millis(50 * 299);
    assert!(last_wait <= crate::timers::BATCH_GAPS.1, "{last_wait:?}");
}

#[test]
fn an_owner_that_awaits_each_create_is_seldom_kept_waiting_and_its_last_pod_never() {
    let mut world = World::with(100, entry("a", 0, &[]), 300);
    let mut delayed = Vec::new();
    for pod in 0..300 {
        let sent = world.instant + Duration::from_millis(20);
        world.arrivals.push_back(sent);
        world.run();
        delayed.extend((world.instant > sent).then_some(pod));
    }
    assert_eq!(delayed, [1, 2, 4, 8, 16, 32, 64, 128, 192, 256]);
}

#[test]
fn after_a_conflict_the_batch_is_decided_by_the_status_that_won() {
    for (watch_is_quick, requests) in
        [(false, "write conflict spread write answer"), (true, "write conflict write answer")]
    {
        let mut world = World::with(1, entry("a", 0, &[]), 2);
        world.create("x");
        world.run_until_write();
        world.store(ledger_of("1 -", vec![entry("a", 0, &["rival"])]).status);
        if watch_is_quick {
            world.cached = world.stored.clone();
        }
        assert_eq!(world.run(), requests);
        assert_eq!(world.answers, [("x".into(), Ok(Some(1)))]);
        assert_eq!(world.records(0), ["rival"]);
    }
}

#[test]
fn a_pod_that_joins_a_batch_has_its_owner_read_again() {
    let mut world = World::with(5, entry("a", 0, &[]), 2);
    world.create("x");
    world.run_until_write();
    world.store(world.stored.status.clone());
    world.create("y");
    assert_eq!(world.run(), "write conflict owner spread write answer");
}

#[test]
fn a_write_that_landed_although_it_failed_is_not_counted_twice() {
    let mut world = World::with(1, entry("a", 0, &[]), 2);
    world.create("x");
    world.run_until_write();
    world.carry_out();
    world.respond(Response::Failed(Failure::Transient));
    // The wall clock stands still here, so the record is the same as before and needs no new write.
    assert_eq!(world.run(), "pause spread answer");
    assert_eq!(world.answers, [("x".into(), Ok(Some(0)))]);
    assert_eq!((world.records(0).len(), world.records(1).len()), (1, 0));
}

#[test]
fn a_write_that_the_api_server_refuses_refuses_the_batch() {
    let mut world = World::with(1, entry("a", 0, &[]), 2);
    world.create("x");
    world.run_until_write();
    world.respond(Response::Failed(Failure::Refused("forbidden".into())));
    assert_eq!(world.run(), "answer");
    assert_eq!(world.answers, [("x".into(), Err(Error::RequestRefused("forbidden".into())))]);
}

#[test]
fn the_slot_of_a_refused_create_goes_to_the_next_pod() {
    let mut world = World::with(1, entry("a", 0, &["refused"]), 1);
    world.create("x");
    assert_eq!(world.run(), "owner list owner write answer");
    assert_eq!(world.records(0), ["x"]);
}

#[test]
fn the_pods_of_a_resized_replica_set_are_refused_after_a_short_wait() {
    let mut world = World::with(1, entry("a", 0, &["doubtful"]), 1);
    world.owner = owned_by("web", Workload { settled: false, ..owner(1) });
    world.create("x");
    assert_eq!(world.run(), "owner list owner spread pause spread list owner answer");
    assert_eq!(world.answers, [("x".into(), Err(Error::OwnerResized))]);
    assert_eq!(world.records(0), ["doubtful"]);
}

#[test]
fn nothing_is_written_for_an_owner_that_has_moved_or_gone() {
    let gone = Error::NoOwner(Target { kind: Kind::ReplicaSet, name: "web-1".into() });
    let namesake = Workload { uid: "another".into(), ..owner(1) };
    for (found, error) in [
        (owned_by("other", owner(1)), Error::Moved),
        (owned_by("web", namesake), gone.clone()),
        (None, gone),
    ] {
        let mut world = World { owner: found, ..World::with(1, entry("a", 0, &[]), 1) };
        world.create("x");
        assert_eq!(world.run(), "owner answer");
        assert_eq!(world.answers, [("x".into(), Err(error))]);
    }
}

#[test]
fn a_create_that_the_api_server_has_hung_up_on_gets_no_record() {
    let mut world = World::with(1, entry("a", 0, &[]), 2);
    world.create("x");
    world.create("y");
    world.run_until(|request| matches!(request, Request::ReadOwner(_)));
    world.hung_up.push("x");
    assert_eq!(world.run(), "owner pause spread write answer");
    assert_eq!(world.answers, [("y".into(), Ok(Some(0)))]);
    assert_eq!((world.records(0).len(), world.records(1).len()), (1, 0));
}

#[test]
fn a_pod_that_needs_no_record_is_decided_again_if_the_spec_has_changed() {
    let mut world = World::new(ledger_of("1", vec![entry("a", 1, &[])]), 2);
    world.pods.push(pod("p", "a"));
    Arc::make_mut(&mut world.stored).generation += 1;
    world.store(world.stored.status.clone());
    world.create("x");
    assert_eq!(world.run(), "owner list spread conflict list spread answer");
    assert_eq!(world.answers, [("x".into(), Ok(None))]);
}

#[test]
fn the_controllers_count_of_a_new_spec_saves_the_list() {
    let mut spread = ledger_of("1 -", vec![entry("a", 0, &[])]);
    let counted = spread.status.clone();
    spread.status.observed_generation = None;
    let mut world = World::new(spread, 1);
    world.create("x");
    world.run_until(|request| matches!(request, Request::Wait(_)));
    world.store(counted);
    world.cached = world.stored.clone();
    assert_eq!(world.run(), "wait write answer");
}

#[test]
fn a_lone_pod_probes_a_closed_subset_only_if_its_workload_has_another() {
    for (siblings, subset) in [(vec![], 1), (vec![pod("p", "b")], 0)] {
        let mut spread = closed("2 -", 0);
        spread.status.subset_statuses[0].ensure(SubsetCondition::probe(true, at(0)));
        let mut world = World { pods: siblings, ..World::new(spread, 1) };
        world.create("x");
        assert_eq!(world.run(), "owner workload list write answer");
        assert_eq!(world.answers, [("x".into(), Ok(Some(subset)))]);
    }
}

#[test]
fn a_deletion_gets_its_own_write_after_a_quiet_period_unless_it_is_awaited() {
    for (is_awaited, delay) in [(false, DELETION_QUIET.0), (true, Duration::ZERO)] {
        let mut world = World::with(1, entry("a", 1, &[]), 1);
        let started = world.instant;
        world.queue.push_back(Job::Delete { pod: Box::new(pod("p", "a")), is_awaited });
        world.run_until_write();
        assert_eq!(world.instant - started, delay);
        assert_eq!(world.state.has_awaited_deletions(), is_awaited);
        assert_eq!(world.run(), "write");
        assert!(world.entry(0).deleting_pods.contains_key("p"));
        assert!(!world.state.has_awaited_deletions());
    }
}

#[test]
fn without_a_controller_records_that_lack_a_pod_are_trimmed_after_their_lifetime() {
    let keys: Vec<_> = (0..20).map(|i| i.to_string()).collect();
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    let mut world = World::with(20, entry("a", 0, &keys), 20);
    world.pods.push(pod("7", "a"));
    let started = world.instant;
    assert!(world.run_until_write().starts_with("workload workload list"));
    assert_eq!(world.instant - started, TRIM + RECORD_LIFETIME);
    world.run();
    assert_eq!(world.records(0), ["7"]);
}

#[test]
fn an_idle_worker_retires_without_a_request_to_the_api_server() {
    let mut world = World::with(1, entry("a", 0, &[]), 1);
    let started = world.instant;
    assert_eq!(world.run_until(|request| matches!(request, Request::CloseQueue)), "");
    assert_eq!(world.instant - started, IDLE);
    world.run();
    world.respond(Response::QueueEnded);
    assert!(matches!(world.request, Request::Stop));
}
