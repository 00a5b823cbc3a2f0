//! Calling pods, each on its own and with its own backoff.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::{
    api::marks,
    config_sync::{Config, ConfigSyncSpec, Parameters, PodFailure, Wave},
    hook::uses_peers,
    objects::Endpoint,
};
use spread_shared::cluster::{Client, Error};
use tokio::{sync::Semaphore, task::JoinSet, time::Instant};

use crate::extensions::{
    Env,
    hook::{Call, Failure},
    hub::View,
    turn::Turn,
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
    failures: Mutex<HashMap<String, Setback>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Errand {
    Record,
    FirstCall,
    Retry,
}

struct Setback {
    failure: Failure,
    pause: Duration,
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
        let due: HashMap<_, _> = pods
            .iter()
            .filter(|pod| !config.is_current(pod) || config.is_due(pod))
            .map(|pod| (&pod.uid, &pod.id.name))
            .collect();
        let mut failures = round.failures.lock();
        failures.retain(|uid, _| due.contains_key(uid));
        let report = |(uid, Setback { failure, .. }): (&String, &Setback)| {
            let (step, http_status) =
                (failure.step.map(|step| step as i32), failure.status.map(i32::from));
            (
                uid.clone(),
                PodFailure {
                    pod: due[uid].clone(),
                    step,
                    http_status,
                    message: failure.message.clone(),
                },
            )
        };
        failures.iter().map(report).collect()
    }

    /// The UIDs of the pods that are being called.
    pub fn under_way(&self) -> HashSet<String> {
        self.busy
            .lock()
            .iter()
            .filter(|(_, is_called)| **is_called)
            .map(|(uid, _)| uid.clone())
            .collect()
    }

    /// Starts the wave's pushes and any other pod's record, and returns how many are under way.
    pub fn start(
        &mut self,
        turn: &Turn,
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
            let until = round.failures.lock().get(&pod.uid).map(|setback| setback.until);
            if let Some(until) = until.filter(|until| Instant::now() < *until) {
                turn.again_at(until);
            } else if !self.busy.lock().contains_key(&pod.uid) {
                self.busy.lock().insert(pod.uid.clone(), is_called);
                let errand = match until {
                    _ if !is_called => Errand::Record,
                    Some(_) => Errand::Retry,
                    None if wave.is_halted => Errand::Retry,
                    None => Errand::FirstCall,
                };
                let (round, env, wake, busy, pod) = (
                    round.clone(),
                    turn.env.clone(),
                    turn.wake.clone(),
                    self.busy.clone(),
                    pod.clone(),
                );
                let is_change = wave.is_change;
                self.tasks.spawn(async move {
                    round.run(&env, &pod, errand, is_change).await;
                    busy.lock().remove(&pod.uid);
                    wake.notify_one();
                });
            }
        }
        self.busy.lock().len()
    }
}

impl Round {
    async fn run(&self, env: &Env, pod: &Endpoint, errand: Errand, is_change: bool) {
        let places = if errand == Errand::Retry { &self.retries } else { &self.first_calls };
        let Ok(_permit) = places.acquire().await else { return };
        if errand == Errand::FirstCall && self.is_halted.load(Ordering::Relaxed) {
            return;
        }
        // Boxed, so that the many pods that are waiting stay small.
        let result = Box::pin(self.plan.push(env, pod, errand, is_change)).await;
        let mut failures = self.failures.lock();
        let pause = failures
            .remove(&pod.uid)
            .map_or(BACKOFF.0, |setback| (setback.pause * 2).min(BACKOFF.1));
        failures.extend(result.err().map(|failure| {
            (pod.uid.clone(), Setback { failure, pause, until: Instant::now() + pause })
        }));
    }
}

impl Plan {
    async fn push(
        &self,
        env: &Env,
        queued: &Endpoint,
        errand: Errand,
        is_change: bool,
    ) -> Result<(), Failure> {
        let Self { spec, config, .. } = self;
        let known = self.pods.table.read().get(&queued.id).cloned();
        let Some(known) = known.filter(|pod| pod.uid == queued.uid) else { return Ok(()) };
        // One that was chosen although it is unready is called to cure it.
        let is_as_chosen =
            |pod: &Endpoint| pod.is_ready() || (pod.is_active() && !queued.is_ready());
        if errand == Errand::Record || !is_as_chosen(&known) || config.is_current(&known) {
            if let Some(record) = config.record(&known) {
                self.mark(env, &known, record).await?;
            }
            return Ok(());
        }
        let prepare = || config.push_at(&known, &self.snapshots, Some(Timestamp::now()), is_change);
        let push = prepare();
        // Either way the pod is read afresh. If it has changed, the watch will bring it back here.
        let Some(pod) = self
            .mark(env, &known, push.before)
            .await?
            .filter(|pod| is_as_chosen(pod) && pod.all_restarts == known.all_restarts)
        else {
            return Ok(());
        };
        let mut peers = Vec::new();
        if uses_peers(&spec.hook.steps) {
            peers.extend(
                self.pods
                    .table
                    .read()
                    .all()
                    .filter(|peer| peer.is_ready() && peer.uid != pod.uid)
                    .map(|peer| Endpoint::clone(peer)),
            );
        }
        let unit = [marks::UNIT, marks::SUBSET]
            .iter()
            .find_map(|label| pod.labels.get(*label))
            .map_or("", String::as_str);
        let more = &|name: &str| config.variable(name, &push.changes);
        Call { hook: &spec.hook, steps: &spec.hook.steps, pod: &pod, unit, peers: &peers, more }
            .run(env)
            .await?;
        self.mark(env, &pod, prepare().after).await?;
        Ok(())
    }

    /// Patches this very pod, unless it has those marks already. `None` if it is gone.
    async fn mark(
        &self,
        env: &Env,
        pod: &Endpoint,
        mut patch: Value,
    ) -> Result<Option<Endpoint>, Error> {
        let (client, key) = (env.client()?, &self.config.mark);
        let has = json!({"labels": {key: pod.labels.get(key)}, "annotations": {key: pod.annotations.get(key)}});
        let fresh: Option<Endpoint> = if has == patch["metadata"] {
            client.get(&Client::pod_resource(), &pod.id).await?
        } else {
            patch["metadata"]["uid"] = json!(pod.uid);
            let patched = client.patch(&Client::pod_resource(), &pod.id, &patch).await;
            env.core.metrics.wrote("configure", &patched);
            Error::optional(patched)?
        };
        fresh.as_ref().inspect(|fresh| self.pods.table.write().learn(Endpoint::clone(fresh)));
        Ok(fresh.filter(|fresh| fresh.uid == pod.uid))
    }
}
