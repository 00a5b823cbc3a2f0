//! The drain engine. Calls run beside the turns, so a hook that hangs holds up only its own drain.

use std::{collections::HashSet, time::Duration};

use spread_core::{
    condition::Verdict,
    drain::{Drain, DrainHook, DrainPhase, Facts, Next, Work},
    hook::uses_peers,
    objects::Endpoint,
};
use spread_shared::cluster::{Client, Error};
use tokio::{sync::oneshot, task::JoinSet, time::Instant};

use super::{
    Env,
    hook::{Call, Failure},
    turn::Turn,
};
use crate::Note;

/// The first and the longest pause between attempts.
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(5));

/// Between looks at a pod that is awaited. No watch tells of one that starts and stays unready.
pub const AWAIT: Duration = Duration::from_secs(1);

/// How long a pod may stay drained while its eviction is refused. Its work is needed then.
const PATIENCE: Duration = Duration::from_secs(30);

/// What the remover of a pod says about its drain.
pub struct Order<'a> {
    pub hook: Option<&'a DrainHook>,
    /// Takes the pod's place while there is none.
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
}

/// What the remover has to do. It writes the drain to its status in any case.
pub enum Progress {
    Nothing,
    /// Get ready to remove this pod, and then set the phase to `Removing`.
    Prepare(Endpoint),
    /// Remove this pod. That may have been done before.
    Remove(Endpoint),
    /// Forget the drain.
    Finished,
}

#[derive(Default)]
pub struct Drainer {
    running: Option<Attempt>,
    /// The last attempt, if it failed.
    failed: Option<Setback>,
    /// Since when a budget has kept the drained pod from going.
    refused_since: Option<Instant>,
}

struct Attempt {
    key: Key,
    result: oneshot::Receiver<Result<(), Failure>>,
    _task: JoinSet<()>,
}

/// An attempt counts only for the work, and the run of the pod, that it was made for.
type Key = (Work, String, i32);

struct Setback {
    key: Key,
    failure: Failure,
    pause: Duration,
    until: Instant,
}

impl Drainer {
    /// Takes one step. `drain` must be as the status has it.
    pub async fn advance(
        &mut self,
        turn: &Turn,
        drain: &mut Drain,
        order: Order<'_>,
    ) -> Result<Progress, Error> {
        // An undo must not overtake the call that it undoes.
        let finished = match self.running.take_if(|attempt| !attempt.result.is_empty()) {
            Some(mut attempt) => attempt.result.try_recv().ok().map(|result| (attempt.key, result)),
            None if self.running.is_some() => return Ok(Progress::Nothing),
            None => None,
        };
        let pod: Option<Endpoint> =
            turn.client()?.get(&Client::pod_resource(), &turn.sibling(&drain.pod)).await?;
        let stand_in = order.stand_in.filter(|stand_in| stand_in.uid == drain.uid);
        let pod = match pod {
            Some(pod) if pod.is_active() => Some(pod),
            gone => stand_in.cloned().or(gone),
        };
        let hook = drain.hook(order.hook, turn.used_hooks.of(&drain.pod));
        let is_wanted = order.is_wanted && !turn.is_deleting() && !self.is_refused(order.hook);
        let is_replaced = order.is_replaced || turn.is_deleting();
        let next =
            drain.next(Facts { hook: hook.as_deref(), pod: pod.as_ref(), is_wanted, is_replaced });
        if !matches!(next, Next::Call(_)) {
            self.failed = None;
        }
        turn.again_in(if next == Next::Wait { AWAIT } else { PAUSES.1 });
        Ok(match (next, pod, hook.as_deref()) {
            (Next::Enter(phase), pod, _) => {
                drain.enter(phase, pod.as_ref(), turn.now);
                turn.again_in(Duration::ZERO);
                Progress::Nothing
            }
            (Next::Call(work), Some(pod), Some(hook)) => {
                let key = (work, pod.uid.clone(), pod.all_restarts);
                match finished.filter(|(made_for, _)| *made_for == key) {
                    Some((_, result)) => self.conclude(turn, drain, hook, &pod, key, result),
                    None => self.attempt(turn, hook, pod, key, &order),
                }
                Progress::Nothing
            }
            (Next::Prepare, Some(pod), _) => Progress::Prepare(pod),
            (Next::Remove, Some(pod), _) => Progress::Remove(pod),
            (Next::Finish, ..) => {
                let outcome =
                    if drain.phase == DrainPhase::Undoing { "withdrawn" } else { "removed" };
                tracing::info!(pod = %turn.sibling(&drain.pod), outcome, "a pod's drain has ended");
                turn.env.metrics.drains.get_or_create(&[("outcome", outcome)]).inc();
                turn.again_in(Duration::ZERO);
                self.refused_since = None;
                Progress::Finished
            }
            _ => Progress::Nothing,
        })
    }

    /// Takes note of a budget's answer about the drained pod, and returns whether it may go.
    pub fn heed(&mut self, turn: &Turn, drain: &mut Drain, answer: Result<(), String>) -> bool {
        drain.message = answer.err();
        let since = self.refused_since.unwrap_or_else(Instant::now);
        self.refused_since = drain.message.as_ref().map(|_| since);
        turn.again_in(if drain.message.is_some() { AWAIT } else { Duration::ZERO });
        drain.message.is_none()
    }

    /// Whether a budget has refused for so long that the pod is put back to work.
    pub fn is_refused(&self, hook: Option<&DrainHook>) -> bool {
        let timeout = hook.and_then(|hook| hook.timeout_seconds?.try_into().ok());
        let patience = timeout.map_or(PATIENCE, Duration::from_secs).min(PATIENCE);
        self.refused_since.is_some_and(|since| since.elapsed() >= patience)
    }

    /// What is wrong with the drain, if it does more than take its time.
    pub fn trouble(&self, turn: &Turn, drain: &Drain, hook: Option<&DrainHook>) -> Option<Verdict> {
        let failure = self.failed.as_ref().map(|setback| &setback.failure)?;
        let message =
            format!("Pod {}: {}", drain.pod, drain.message.as_deref().unwrap_or(&failure.message));
        match hook.is_some_and(|hook| drain.has_timed_out(hook, turn.now)) {
            true => Some(Verdict::no("DrainTimedOut", message)),
            false => (!failure.is_pending).then(|| Verdict::no("HookFailed", message)),
        }
    }

    fn attempt(
        &mut self,
        turn: &Turn,
        hook: &DrainHook,
        pod: Endpoint,
        key: Key,
        order: &Order<'_>,
    ) {
        self.failed.take_if(|setback| setback.key != key);
        if let Some(setback) = self.failed.as_ref().filter(|setback| Instant::now() < setback.until)
        {
            return turn.again_at(setback.until);
        }
        let (env, wake, hook, unit, peers, work) = (
            turn.env.clone(),
            turn.wake.clone(),
            hook.clone(),
            order.unit.to_owned(),
            order.peers.clone(),
            key.0,
        );
        let ((report, result), mut task) = (oneshot::channel(), JoinSet::new());
        task.spawn(async move {
            drop(report.send(call(&env, &hook, work, &pod, &unit, &peers).await));
            wake.notify_one();
        });
        self.running = Some(Attempt { key, result, _task: task });
    }

    fn conclude(
        &mut self,
        turn: &Turn,
        drain: &mut Drain,
        hook: &DrainHook,
        pod: &Endpoint,
        key: Key,
        result: Result<(), Failure>,
    ) {
        let (work, previous) = (key.0, self.failed.take());
        if let Err(failure) = result {
            let message = if work == Work::Undo {
                format!("undo: {}", failure.message)
            } else {
                failure.message.clone()
            };
            if !drain.gives_up(hook, turn.is_deleting(), turn.now) {
                let pause =
                    previous.map_or(PAUSES.0, |setback| (setback.pause * 3 / 2).min(PAUSES.1));
                turn.again_in(pause);
                drain.message = Some(message);
                self.failed = Some(Setback { key, failure, pause, until: Instant::now() + pause });
                return;
            }
            turn.note(Note::warning(
                "DrainTimedOut",
                format!("Going on without the hook of pod {}: {message}", drain.pod),
            ));
        }
        match work {
            Work::Steps => drain.enter(DrainPhase::Drained, Some(pod), turn.now),
            Work::Undo => (drain.undone, drain.message) = (true, None),
        }
        turn.again_in(Duration::ZERO);
    }
}

async fn call(
    env: &Env,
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
        staying =
            env.client()?.list(&Client::pod_resource(), &pod.id.namespace, &peers.selector).await?;
        staying.retain(|peer| {
            peer.is_ready() && peer.uid != pod.uid && peers.uids.contains(&peer.uid)
        });
    }
    Call { hook: &hook.hook, steps, pod, unit, peers: &staying, more: &|_| None }.run(env).await
}
