//! The drain engine. Calls run in tasks of their own, so a hook that hangs delays only its own drain.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use spread_core::{
    clock::Clock,
    condition::{DrainTrouble, Verdict},
    drain::{Drain, DrainHook, DrainPhase, Facts, Next, Work},
    event::Event,
    hook::uses_peers,
    objects::Endpoint,
};
use spread_shared::{
    backoff::Backoff,
    cluster::{Query, Result},
};
use tokio::{sync::oneshot, task::JoinSet};
use tracing::Instrument;

use super::{
    hook::{Call, Failure},
    removal,
    scope::Scope,
};
use crate::{context::Context, runtime::now};

/// The first and the longest pause between attempts.
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(5));

/// The pause between reads of a pod that a drain waits for. No watch reports a pod that starts and
/// stays unready. The pause does not grow, since such a pod may not serve until it has had its undo.
pub const POD_POLL: Duration = Duration::from_secs(1);

/// How long a pod may stay drained while its eviction is refused. A budget that refuses for so long
/// shows that the pod is needed, so the drain is undone.
const LONGEST_REFUSAL: Duration = Duration::from_secs(30);

/// The pause between evictions of a pod that stays although its last eviction was accepted, as when a
/// webhook defers it.
const EVICTION_INTERVAL: Duration = Duration::from_secs(15);

/// What the kind that removes a pod tells the engine about that pod's drain.
pub struct DrainRequest<'a> {
    pub hook: Option<&'a DrainHook>,
    /// A made-up pod that the hook is called about while the drain's member has no pod.
    pub stand_in: Option<&'a Endpoint>,
    pub unit: &'a str,
    pub peers: Peers,
    pub is_wanted: bool,
    pub is_replaced: bool,
}

/// The pods that are staying, by UID, and a selector that finds them.
#[derive(Clone, Default)]
pub struct Peers {
    pub selector: String,
    pub uids: HashSet<String>,
    /// Whether steps that name the peers may run without any, since the pod has no work to hand over.
    pub may_be_none: bool,
}

/// What the kind that removes the pod must do next. In every case it writes the drain to its status.
pub enum Progress {
    Nothing,
    /// Get ready to remove this pod, and then set the phase to `Removing`.
    Prepare(Endpoint),
    /// Remove this pod. An earlier reconcile may already have tried to.
    Remove(Endpoint),
    /// Forget the drain.
    Finished,
}

#[derive(Default)]
pub struct Drainer {
    running: Option<Attempt>,
    /// The last attempt, if it failed.
    failed: Option<Failed>,
    /// Since when a budget has kept the drained pod from going.
    refused_since: Option<Instant>,
    /// The UID of the pod whose eviction was last accepted, and when that was.
    evicted: Option<(String, Instant)>,
}

struct Attempt {
    key: Key,
    result: oneshot::Receiver<Result<(), Failure>>,
    _task: JoinSet<()>,
}

/// What an attempt was made for. Its result does not count for other work, another pod, or the same pod
/// after a restart.
#[derive(PartialEq)]
struct Key {
    work: Work,
    uid: String,
    restarts: i32,
}

struct Failed {
    key: Key,
    failure: Failure,
    backoff: Backoff,
    until: Instant,
}

impl Drainer {
    /// Takes one step. `drain` must be as it is in the stored status, so that no call precedes its
    /// record.
    pub async fn advance(
        &mut self,
        scope: &Scope<'_>,
        drain: &mut Drain,
        request: DrainRequest<'_>,
    ) -> Result<Progress> {
        // Nothing happens while a call is running, or an undo could overtake the call that it undoes.
        let finished = match self.running.take_if(|attempt| !attempt.result.is_empty()) {
            Some(mut attempt) => attempt.result.try_recv().ok().map(|result| (attempt.key, result)),
            None if self.running.is_some() => return Ok(Progress::Nothing),
            None => None,
        };
        let pod: Option<Endpoint> =
            scope.cluster().get(&Query::pod(&scope.sibling(&drain.pod))).await?;
        let stand_in = request.stand_in.filter(|stand_in| stand_in.uid == drain.uid);
        let pod = match pod {
            Some(pod) if pod.is_active() => Some(pod),
            gone => stand_in.cloned().or(gone),
        };
        let hook = drain.hook(request.hook, scope.used_hooks.of(&drain.pod));
        let is_wanted = request.is_wanted && !scope.is_deleting() && !self.is_refused(request.hook);
        let is_replaced = request.is_replaced || scope.is_deleting();
        let next =
            drain.next(Facts { hook: hook.as_deref(), pod: pod.as_ref(), is_wanted, is_replaced });
        if !matches!(next, Next::Call(_)) {
            self.failed = None;
        }
        scope.requeue_in(if next == Next::Wait { POD_POLL } else { PAUSES.1 });
        Ok(match (next, pod, hook.as_deref()) {
            (Next::Enter(phase), pod, _) => {
                drain.enter(phase, pod.as_ref(), scope.now);
                scope.requeue_now();
                Progress::Nothing
            }
            (Next::Call(work), Some(pod), Some(hook)) => {
                let key = Key { work, uid: pod.uid.clone(), restarts: pod.all_restarts };
                match finished.filter(|(made_for, _)| *made_for == key) {
                    Some((_, result)) => self.conclude(scope, drain, hook, &pod, key, result),
                    None => self.attempt(scope, hook, pod, key, &request),
                }
                Progress::Nothing
            }
            (Next::Prepare, Some(pod), _) => Progress::Prepare(pod),
            (Next::Remove, Some(pod), _) => Progress::Remove(pod),
            (Next::Finish, ..) => {
                let outcome =
                    if drain.phase == DrainPhase::Undoing { "withdrawn" } else { "removed" };
                if drain.phase == DrainPhase::Undoing
                    && hook.as_ref().is_some_and(|hook| hook.undo.is_empty())
                {
                    let why = format!(
                        "Pod {} stays, and the hook has no undo for what its drain has done",
                        drain.pod
                    );
                    scope.publish(Event::warning("DrainNotUndone", why));
                }
                tracing::info!(pod = %scope.sibling(&drain.pod), outcome, "a pod's drain has ended");
                scope.context.metrics.drains.get_or_create(&[("outcome", outcome)]).inc();
                scope.requeue_now();
                self.refused_since = None;
                Progress::Finished
            }
            _ => Progress::Nothing,
        })
    }

    /// Evicts the drained pod, unless that has just been done.
    pub async fn evict(&mut self, scope: &Scope<'_>, drain: &mut Drain, pod: &Endpoint, why: &str) {
        if self
            .evicted
            .as_ref()
            .is_some_and(|(uid, at)| *uid == pod.uid && !scope.has_reached(*at + EVICTION_INTERVAL))
        {
            drain.message = Some("its eviction was accepted, and the pod is still there".into());
            return;
        }
        let answer = removal::evict(scope, pod, why).await;
        self.evicted = self.note_budget(scope, drain, answer).then(|| (pod.uid.clone(), now()));
    }

    /// Records a budget's answer about the drained pod, and returns whether the pod may go.
    pub fn note_budget(
        &mut self,
        scope: &Scope<'_>,
        drain: &mut Drain,
        answer: Result<(), String>,
    ) -> bool {
        drain.message = answer.err();
        let since = self.refused_since.unwrap_or_else(now);
        self.refused_since = drain.message.as_ref().map(|_| since);
        scope.requeue_in(if drain.message.is_some() { POD_POLL } else { Duration::ZERO });
        drain.message.is_none()
    }

    /// Whether a budget has refused for so long that the pod is put back to work.
    pub fn is_refused(&self, hook: Option<&DrainHook>) -> bool {
        let timeout = hook.and_then(|hook| hook.timeout_seconds?.try_into().ok());
        let longest = timeout.map_or(LONGEST_REFUSAL, Duration::from_secs).min(LONGEST_REFUSAL);
        self.refused_since.is_some_and(|since| since + longest <= now())
    }

    /// What is wrong with the drain. Returns `None` if it is merely not finished yet.
    pub fn trouble(
        &self,
        scope: &Scope<'_>,
        drain: &Drain,
        hook: Option<&DrainHook>,
    ) -> Option<Verdict<DrainTrouble>> {
        let failure = self.failed.as_ref().map(|failed| &failed.failure)?;
        let message =
            format!("Pod {}: {}", drain.pod, drain.message.as_deref().unwrap_or(&failure.message));
        if hook.is_some_and(|hook| drain.has_timed_out(hook, scope.now)) {
            return Some(Verdict::no(DrainTrouble::DrainTimedOut, message));
        }
        (!failure.is_pending).then(|| Verdict::no(DrainTrouble::HookFailed, message))
    }

    fn attempt(
        &mut self,
        scope: &Scope<'_>,
        hook: &DrainHook,
        pod: Endpoint,
        key: Key,
        request: &DrainRequest<'_>,
    ) {
        self.failed.take_if(|failed| failed.key != key);
        if self.failed.as_ref().is_some_and(|failed| !scope.has_reached(failed.until)) {
            return;
        }
        let (context, wake, hook, work) =
            (scope.context.clone(), scope.waker(), hook.clone(), key.work);
        let (unit, peers) = (request.unit.to_owned(), request.peers.clone());
        let ((report, result), mut task) = (oneshot::channel(), JoinSet::new());
        let run = async move {
            drop(report.send(call(&context, &hook, work, &pod, &unit, &peers).await));
            wake();
        };
        task.spawn(run.in_current_span());
        self.running = Some(Attempt { key, result, _task: task });
    }

    fn conclude(
        &mut self,
        scope: &Scope<'_>,
        drain: &mut Drain,
        hook: &DrainHook,
        pod: &Endpoint,
        key: Key,
        result: Result<(), Failure>,
    ) {
        let (work, previous) = (key.work, self.failed.take());
        if let Err(failure) = result {
            let message =
                format!("{}{}", if work == Work::Undo { "undo: " } else { "" }, failure.message);
            if !drain.gives_up(hook, scope.is_deleting(), scope.now) {
                let mut backoff =
                    previous.map_or_else(|| Backoff::new(PAUSES), |failed| failed.backoff);
                let until = now() + backoff.pause();
                scope.requeue_at(until);
                drain.message = Some(message);
                self.failed = Some(Failed { key, failure, backoff, until });
                return;
            }
            let message = format!("Going on without the hook of pod {}: {message}", drain.pod);
            scope.publish(Event::warning("DrainTimedOut", message));
        }
        match work {
            Work::Steps => drain.enter(DrainPhase::Drained, Some(pod), scope.now),
            Work::Undo => (drain.undone, drain.message) = (true, None),
        }
        scope.requeue_now();
    }
}

async fn call(
    context: &Context,
    hook: &DrainHook,
    work: Work,
    pod: &Endpoint,
    unit: &str,
    peers: &Peers,
) -> Result<(), Failure> {
    let steps = if work == Work::Undo { &hook.undo } else { &hook.hook.steps };
    if hook.hook.service.is_none() && !pod.has_started {
        let why =
            "it may hold data, and has no running pod to drain; wait for one, or set onTimeout";
        return Err(Failure { is_pending: true, ..why.to_owned().into() });
    }
    let mut staying: Vec<Endpoint> = Vec::new();
    if uses_peers(steps) {
        let selected = Query::pods(&pod.id.namespace).labelled(&peers.selector);
        staying = context.cluster().list(&selected).await?;
        staying.retain(|peer| {
            peer.is_ready() && peer.uid != pod.uid && peers.uids.contains(&peer.uid)
        });
        if staying.is_empty() && work == Work::Steps && !peers.may_be_none {
            let why =
                "no other pod is ready to take over its work; add one, or set onTimeout: Proceed";
            return Err(why.to_owned().into());
        }
    }
    Call { hook: &hook.hook, steps, pod, unit, peers: &staying, more: &|_| None }.run(context).await
}
