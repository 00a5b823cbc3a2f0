//! Calling pods, each on its own and with its own backoff.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::{
    api::marks,
    clock::Clock,
    config_sync::{Config, ConfigSyncSpec, Parameters, PodFailure, Wave},
    hook::uses_peers,
    objects::Endpoint,
};
use spread_shared::{
    backoff::Backoff,
    cluster::{Error, Query, Result, Write},
};
use tokio::{sync::Semaphore, task::JoinSet};
use tracing::Instrument;

use super::shared_watch::View;
use crate::{
    context::Context,
    extension::{
        Scope,
        hook::{Call, Failure},
    },
    runtime::now,
};

/// Pods that have failed wait for places of their own, so they take none from the others.
const FIRST_CALLS: usize = 24;
const RETRIES: usize = 8;
const BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// All that a push needs.
pub struct Plan {
    pub spec: ConfigSyncSpec,
    pub config: Config,
    pub snapshots: Arc<BTreeMap<String, Parameters>>,
    pub pods: Arc<View<Endpoint>>,
}

/// The pushes of one plan. Closing its semaphores calls off those that have not begun.
struct Round {
    plan: Plan,
    first_calls: Semaphore,
    retries: Semaphore,
    /// Calls off the first calls that have not begun, for now.
    is_halted: AtomicBool,
    /// By pod UID.
    failures: Mutex<HashMap<String, Failed>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Task {
    Record,
    FirstCall,
    Retry,
}

struct Failed {
    failure: Failure,
    backoff: Backoff,
    until: Instant,
}

#[derive(Default)]
pub struct Pusher {
    round: Option<Arc<Round>>,
    /// By pod UID, whether it is called or only marked. That ends before the pod gets another.
    busy: Arc<Mutex<HashMap<String, bool>>>,
    tasks: JoinSet<()>,
}

impl Pusher {
    pub fn is_for(&self, config: &Config, spec: &ConfigSyncSpec) -> bool {
        self.round
            .as_ref()
            .is_some_and(|round| round.plan.config == *config && round.plan.spec == *spec)
    }

    /// Ends the round, and forgets its failures.
    pub fn halt(&mut self) {
        if let Some(round) = self.round.take() {
            round.first_calls.close();
            round.retries.close();
        }
    }

    /// Why the last call failed, by pod UID.
    pub fn collect(
        &mut self,
        config: &Config,
        pods: &[Arc<Endpoint>],
    ) -> HashMap<String, PodFailure> {
        while self.tasks.try_join_next().is_some() {}
        let Some(round) = &self.round else { return HashMap::new() };
        let due = pods.iter().filter(|pod| !config.is_current(pod) || config.is_due(pod));
        let due: HashMap<_, _> = due.map(|pod| (&pod.uid, &pod.id.name)).collect();
        let mut failures = round.failures.lock();
        failures.retain(|uid, _| due.contains_key(uid));
        let report = |(uid, Failed { failure, .. }): (&String, &Failed)| {
            let (step, http_status) =
                (failure.step.map(|step| step as i32), failure.status.map(i32::from));
            let (pod, message) = (due[uid].clone(), failure.message.clone());
            (uid.clone(), PodFailure { pod, step, http_status, message })
        };
        failures.iter().map(report).collect()
    }

    /// The UIDs of the pods that are being called.
    pub fn under_way(&self) -> HashSet<String> {
        let busy = self.busy.lock();
        busy.iter().filter(|(_, is_called)| **is_called).map(|(uid, _)| uid.clone()).collect()
    }

    /// Starts the wave's pushes and any other pod's record, and returns how many are under way.
    pub fn start(
        &mut self,
        scope: &Scope<'_>,
        config: &Config,
        (pods, wave): (&[Arc<Endpoint>], &Wave<'_>),
        plan: impl FnOnce() -> Plan,
    ) -> usize {
        let new = || {
            Arc::new(Round {
                plan: plan(),
                first_calls: Semaphore::new(FIRST_CALLS),
                retries: Semaphore::new(RETRIES),
                is_halted: AtomicBool::default(),
                failures: Mutex::default(),
            })
        };
        let round = self.round.get_or_insert_with(new);
        round.is_halted.store(wave.is_halted, Ordering::Relaxed);
        let called: HashSet<_> = wave.pods.iter().map(|pod| &pod.uid).collect();
        for pod in
            pods.iter().filter(|pod| called.contains(&pod.uid) || config.record(pod).is_some())
        {
            let is_called = called.contains(&pod.uid);
            let until = round.failures.lock().get(&pod.uid).map(|failed| failed.until);
            if until.is_none_or(|until| scope.has_reached(until))
                && !self.busy.lock().contains_key(&pod.uid)
            {
                self.busy.lock().insert(pod.uid.clone(), is_called);
                let task = match until {
                    _ if !is_called => Task::Record,
                    Some(_) => Task::Retry,
                    None if wave.is_halted => Task::Retry,
                    None => Task::FirstCall,
                };
                let (round, context, wake) = (round.clone(), scope.context.clone(), scope.waker());
                let (busy, pod, is_change) = (self.busy.clone(), pod.clone(), wave.is_change);
                let run = async move {
                    round.run(&context, &pod, task, is_change).await;
                    busy.lock().remove(&pod.uid);
                    wake();
                };
                self.tasks.spawn(run.in_current_span());
            }
        }
        self.busy.lock().len()
    }
}

impl Round {
    async fn run(&self, context: &Context, pod: &Endpoint, task: Task, is_change: bool) {
        let places = if task == Task::Retry { &self.retries } else { &self.first_calls };
        let Ok(_permit) = places.acquire().await else { return };
        if task == Task::FirstCall && self.is_halted.load(Ordering::Relaxed) {
            return;
        }
        // Boxed, so that the many pods that are waiting stay small.
        let result = Box::pin(self.plan.push(context, pod, task, is_change)).await;
        let mut failures = self.failures.lock();
        let previous = failures.remove(&pod.uid);
        if let Err(failure) = result {
            let mut backoff =
                previous.map_or_else(|| Backoff::new(BACKOFF), |failed| failed.backoff);
            let until = now() + backoff.pause();
            failures.insert(pod.uid.clone(), Failed { failure, backoff, until });
        }
    }
}

impl Plan {
    async fn push(
        &self,
        context: &Context,
        queued: &Endpoint,
        task: Task,
        is_change: bool,
    ) -> Result<(), Failure> {
        let Self { spec, config, .. } = self;
        let known = self.pods.table.read().get(&queued.id).cloned();
        let Some(known) = known.filter(|pod| pod.uid == queued.uid) else { return Ok(()) };
        // One that was chosen although it is unready is called to cure it.
        let is_as_chosen =
            |pod: &Endpoint| pod.is_ready() || (pod.is_active() && !queued.is_ready());
        if task == Task::Record || !is_as_chosen(&known) || config.is_current(&known) {
            if let Some(record) = config.record(&known) {
                self.mark(context, &known, record).await?;
            }
            return Ok(());
        }
        let prepare =
            || config.push_at(&known, &self.snapshots, Some(context.cluster().now()), is_change);
        let push = prepare();
        // Either way the pod is read afresh. If it has changed, the watch will bring it back here.
        let fresh = self.mark(context, &known, push.before).await?;
        let is_unchanged =
            |pod: &Endpoint| is_as_chosen(pod) && pod.all_restarts == known.all_restarts;
        let Some(pod) = fresh.filter(is_unchanged) else { return Ok(()) };
        let mut peers = Vec::new();
        if uses_peers(&spec.hook.steps) {
            let pods = self.pods.table.read();
            let others = pods.all().filter(|peer| peer.is_ready() && peer.uid != pod.uid);
            peers.extend(others.map(|peer| Endpoint::clone(peer)));
        }
        let unit = pod.labels.get(marks::UNIT).or(pod.labels.get(marks::SUBSET));
        let unit = unit.map_or("", String::as_str);
        let more = &|name: &str| config.variable(name, &push.changes);
        Call { hook: &spec.hook, steps: &spec.hook.steps, pod: &pod, unit, peers: &peers, more }
            .run(context)
            .await?;
        self.mark(context, &pod, prepare().after).await?;
        Ok(())
    }

    /// Patches this very pod, unless it has those marks already. `None` if it is gone.
    async fn mark(
        &self,
        context: &Context,
        pod: &Endpoint,
        mut patch: Value,
    ) -> Result<Option<Endpoint>> {
        let (query, key) = (Query::pod(&pod.id), &self.config.mark);
        let has = json!({"labels": {key: pod.labels.get(key)}, "annotations": {key: pod.annotations.get(key)}});
        let learn = self.pods.learner();
        let fresh: Option<Endpoint> = if has == patch["metadata"] {
            context.cluster().get(&query).await?
        } else {
            patch["metadata"]["uid"] = json!(pod.uid);
            let patched = context.write("configure", &query, Write::Patch(patch)).await;
            let patched = Error::optional(patched)?.map(Endpoint::try_from);
            patched.transpose().map_err(Error::unreadable)?
        };
        fresh.iter().for_each(learn);
        Ok(fresh.filter(|fresh| fresh.uid == pod.uid))
    }
}
