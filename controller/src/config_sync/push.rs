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

/// How often a pod's marks are patched while its kubelet keeps changing its status.
const PATCH_ATTEMPTS: usize = 5;

/// How many first calls run at once. Retries have a limit of their own, so that failing pods do not
/// delay the other pods.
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

/// The pushes of one plan. Closing its semaphores cancels the pushes that have not begun.
struct Round {
    plan: Plan,
    first_calls: Semaphore,
    retries: Semaphore,
    /// While the wave is halted, the first calls that have not begun are dropped.
    is_halted: AtomicBool,
    /// The last failure of each pod, by the pod's UID.
    failures: Arc<Mutex<HashMap<String, Failed>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Task {
    /// Brings the pod's annotation up to date, and calls nothing.
    Annotate,
    FirstCall,
    /// A call to a pod whose last call failed, or any call that is made although the wave is halted.
    Retry,
}

struct Failed {
    failure: Failure,
    backoff: Backoff,
    retry_at: Instant,
}

#[derive(Default)]
pub struct Pusher {
    round: Option<Arc<Round>>,
    /// The task that is under way for each pod, by the pod's UID. A pod gets no second task until
    /// the first has ended, even in a new round.
    busy: Arc<Mutex<HashMap<String, Task>>>,
    tasks: JoinSet<()>,
}

impl Pusher {
    /// Starts a new round unless the present one is for this configuration. The failures and their
    /// backoffs carry over if the pods are still sent the same, as when only the proven copy has changed.
    pub fn follow(&mut self, config: &Config, spec: &ConfigSyncSpec, plan: impl FnOnce() -> Plan) {
        let sends_the_same = |round: &&Round| {
            round.plan.spec == *spec && round.plan.config.version == config.version
        };
        let earlier = self.round.as_deref().filter(sends_the_same);
        if earlier.is_some_and(|round| round.plan.config == *config) {
            return;
        }
        let failures = earlier.map(|round| round.failures.clone()).unwrap_or_default();
        self.cancel();
        self.round = Some(Arc::new(Round {
            plan: plan(),
            first_calls: Semaphore::new(FIRST_CALLS),
            retries: Semaphore::new(RETRIES),
            is_halted: AtomicBool::default(),
            failures,
        }));
    }

    /// Ends the round, and forgets its failures.
    pub fn cancel(&mut self) {
        if let Some(round) = self.round.take() {
            round.first_calls.close();
            round.retries.close();
        }
    }

    /// Why the last call to a pod failed, by the pod's UID. It forgets the failures of pods that
    /// are gone or need nothing more.
    pub fn failures(
        &mut self,
        config: &Config,
        pods: &[Arc<Endpoint>],
    ) -> HashMap<String, PodFailure> {
        while self.tasks.try_join_next().is_some() {}
        let Some(round) = &self.round else { return HashMap::new() };
        let due = pods
            .iter()
            .filter(|pod| !config.is_current(pod) || config.history_patch(pod).is_some());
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
        busy.iter()
            .filter(|(_, task)| **task != Task::Annotate)
            .map(|(uid, _)| uid.clone())
            .collect()
    }

    /// Starts a call to each of the wave's pods, and a patch of any other pod whose annotation is out
    /// of date. Returns how many of both are under way.
    pub fn start(&mut self, scope: &Scope<'_>, pods: &[Arc<Endpoint>], wave: &Wave<'_>) -> usize {
        let Some(round) = &self.round else { return 0 };
        round.is_halted.store(wave.is_halted, Ordering::Relaxed);
        let called: HashSet<_> = wave.pods.iter().map(|pod| &pod.uid).collect();
        for pod in pods {
            let is_called = called.contains(&pod.uid);
            if !is_called && round.plan.config.history_patch(pod).is_none() {
                continue;
            }
            let retry_at = round.failures.lock().get(&pod.uid).map(|failed| failed.retry_at);
            if retry_at.is_some_and(|at| !scope.has_reached(at))
                || self.busy.lock().contains_key(&pod.uid)
            {
                continue;
            }
            let task = if !is_called {
                Task::Annotate
            } else if retry_at.is_some() || wave.is_halted {
                Task::Retry
            } else {
                Task::FirstCall
            };
            self.busy.lock().insert(pod.uid.clone(), task);
            let (round, context, wake) = (round.clone(), scope.context.clone(), scope.waker());
            let (busy, pod, is_change) = (self.busy.clone(), pod.clone(), wave.is_change);
            let run = async move {
                round.run(&context, &pod, task, is_change).await;
                busy.lock().remove(&pod.uid);
                wake();
            };
            self.tasks.spawn(run.in_current_span());
        }
        self.busy.lock().len()
    }
}

impl Round {
    async fn run(&self, context: &Context, pod: &Endpoint, task: Task, is_change: bool) {
        let permits = if task == Task::Retry { &self.retries } else { &self.first_calls };
        let Ok(_permit) = permits.acquire().await else { return };
        if task == Task::FirstCall && self.is_halted.load(Ordering::Relaxed) {
            return;
        }
        // The push is boxed, so that the many tasks that wait for a permit stay small.
        let result = Box::pin(self.plan.push(context, pod, task, is_change)).await;
        let mut failures = self.failures.lock();
        let previous = failures.remove(&pod.uid);
        if let Err(failure) = result {
            let mut backoff =
                previous.map_or_else(|| Backoff::new(BACKOFF), |failed| failed.backoff);
            let retry_at = now() + backoff.pause();
            failures.insert(pod.uid.clone(), Failed { failure, backoff, retry_at });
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
        let known = self.pods.cache.read().get(&queued.id).cloned();
        let Some(known) = known.filter(|pod| pod.uid == queued.uid) else { return Ok(()) };
        // A pod that has turned unready since the wave chose it is not called. A pod that was
        // unready when it was chosen is called all the same, because the call is meant to cure it.
        let is_as_chosen =
            |pod: &Endpoint| pod.is_ready() || (pod.is_active() && !queued.is_ready());
        if task == Task::Annotate || !is_as_chosen(&known) || config.is_current(&known) {
            if let Some(patch) = config.history_patch(&known) {
                self.mark(context, &known, patch).await?;
            }
            return Ok(());
        }
        let prepare = || config.push(&known, &self.snapshots, context.cluster().now(), is_change);
        let push = prepare();
        // `mark` returns the pod as the API server has it now. If the pod has changed, we leave it,
        // and the watch causes another reconcile.
        let fresh = self.mark(context, &known, push.before).await?;
        let is_unchanged =
            |pod: &Endpoint| is_as_chosen(pod) && pod.all_restarts == known.all_restarts;
        let Some(pod) = fresh.filter(is_unchanged) else { return Ok(()) };
        let mut peers = Vec::new();
        if uses_peers(&spec.hook.steps) {
            let pods = self.pods.cache.read();
            let others = pods.all().filter(|peer| peer.is_ready() && peer.uid != pod.uid);
            peers.extend(others.map(|peer| Endpoint::clone(peer)));
        }
        let unit = pod.labels.get(marks::UNIT).or(pod.labels.get(marks::SUBSET));
        let unit = unit.unwrap_or_default();
        let more = &|name: &str| config.variable(name, &push.changes);
        Call { hook: &spec.hook, steps: &spec.hook.steps, pod: &pod, unit, peers: &peers, more }
            .run(context)
            .await?;
        self.mark(context, &pod, prepare().after).await?;
        Ok(())
    }

    /// Patches the pod, or only reads it if it has those marks already. Returns `None` if the pod is
    /// gone, if another pod has taken its name, or if its marks are no longer those that we knew.
    ///
    /// The patch names the pod's version. Otherwise a patch that timed out could land much later, and
    /// erase the record of the keys that were sent since.
    async fn mark(
        &self,
        context: &Context,
        pod: &Endpoint,
        mut patch: Value,
    ) -> Result<Option<Endpoint>> {
        let (query, key) = (Query::pod(&pod.id), &self.config.mark);
        let marks_of = |pod: &Endpoint| json!({"labels": {key: pod.labels.get(key)}, "annotations": {key: pod.annotations.get(key)}});
        let learn = self.pods.learner();
        let read = async || {
            let fresh: Option<Endpoint> = context.cluster().get(&query).await?;
            fresh.iter().for_each(&learn);
            Ok(fresh.filter(|fresh| fresh.uid == pod.uid))
        };
        if marks_of(pod) == patch["metadata"] {
            return read().await;
        }
        let mut version = pod.pod.version;
        for _ in 0..PATCH_ATTEMPTS {
            patch["metadata"]["resourceVersion"] = json!(version.to_string());
            match context.write("configure", &query, Write::Patch(patch.clone())).await {
                Err(Error::Conflict) => match read().await? {
                    Some(fresh) if marks_of(&fresh) == marks_of(pod) => version = fresh.pod.version,
                    _ => return Ok(None),
                },
                patched => {
                    let patched = Error::optional(patched)?.map(Endpoint::try_from);
                    return Ok(patched.transpose().map_err(Error::unreadable)?.inspect(&learn));
                }
            }
        }
        Err(Error::Conflict)
    }
}
