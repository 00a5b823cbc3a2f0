//! The phases of a drain. The kind that removes the pod supplies only the [`Facts`].

use std::borrow::Cow;

use jiff::{SignedDuration, Timestamp};

use super::{Drain, DrainCause, DrainHook, DrainPhase, OnTimeout};
use crate::{
    api::stored_time,
    objects::{Endpoint, Pod},
};

const DEFAULT_TIMEOUT_SECONDS: i32 = 900;
/// How long we try the undo of a hook that the spec no longer has. The user may have removed that hook
/// because it never worked.
const RETIRED_TIMEOUT_SECONDS: i32 = 120;
/// How many names of drained pods are remembered. The oldest are dropped.
const MAX_DRAINED: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub hook: Option<&'a DrainHook>,
    /// The pod that has the drain's pod name, read afresh. It may be a replacement.
    pub pod: Option<&'a Endpoint>,
    /// Whether the reason for removing the pod still holds.
    pub is_wanted: bool,
    /// Whether the workload is whole again without the drained pod.
    pub is_replaced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Enter(DrainPhase),
    Call(Work),
    /// The pod is drained, and its remover may move on to `Removing`.
    Prepare,
    Remove,
    Wait,
    Finish,
}

/// Which of a hook's lists to run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Steps,
    Undo,
}

impl Drain {
    pub fn new(pod: &Pod, phase: DrainPhase, now: Timestamp) -> Self {
        Self {
            pod: pod.id.name.clone(),
            uid: pod.uid.clone(),
            phase,
            started_at: stored_time(now),
            from: None,
            to: None,
            cause: None,
            replicas: None,
            restarts: None,
            undone: false,
            message: None,
        }
    }

    pub fn next(&self, facts: Facts<'_>) -> Next {
        use DrainPhase::*;
        let active = facts.pod.filter(|pod| pod.is_active());
        let needs_undo = |pod: &Endpoint| {
            pod.has_started && !self.undone && facts.hook.is_some_and(|hook| !hook.undo.is_empty())
        };
        match (self.phase, active.filter(|pod| pod.uid == self.uid)) {
            (Undoing, _) if active.is_some_and(needs_undo) => Next::Call(Work::Undo),
            (Undoing, _) => Next::Finish,
            (AwaitingReplacement, None) if active.is_some_and(needs_undo) => Next::Call(Work::Undo),
            (AwaitingReplacement, None) if facts.is_replaced => Next::Finish,
            (AwaitingReplacement, None) => Next::Wait,
            (_, None) => Next::Enter(AwaitingReplacement),
            (AwaitingReplacement, Some(_)) => Next::Enter(Undoing),
            _ if !facts.is_wanted => Next::Enter(Undoing),
            (Draining, Some(pod)) if facts.hook.is_some() && self.may_hold_data(pod) => {
                Next::Call(Work::Steps)
            }
            (Draining, Some(_)) => Next::Enter(Drained),
            (_, Some(pod)) if facts.hook.is_some() && !self.is_of_run(pod) => Next::Enter(Draining),
            (Drained, Some(_)) => Next::Prepare,
            (Removing, Some(_)) => Next::Remove,
        }
    }

    /// Whether no container has started since the steps passed. A new process may have taken work
    /// again.
    pub(crate) fn is_of_run(&self, pod: &Endpoint) -> bool {
        self.restarts == restarts(pod)
    }

    /// A pod that never started holds no data itself. But an earlier pod of its name may have run, and
    /// a scale-down removes that member for good.
    fn may_hold_data(&self, pod: &Endpoint) -> bool {
        pod.has_started || self.cause == Some(DrainCause::ScaleDown)
    }

    /// Whether the pod is being emptied, or is empty and still there.
    pub(crate) fn is_under_way(&self) -> bool {
        !matches!(self.phase, DrainPhase::AwaitingReplacement | DrainPhase::Undoing)
    }

    /// The hook to call. That is the spec's `present` hook, unless the pod was drained with another and
    /// awaits its undo. Then it is the hook that was `used`, with a short timeout.
    pub fn hook<'a>(
        &self,
        present: Option<&'a DrainHook>,
        used: Option<&DrainHook>,
    ) -> Option<Cow<'a, DrainHook>> {
        let can_undo = |used: &DrainHook| {
            present.is_some_and(|DrainHook { hook, undo, .. }| {
                (&hook.steps, &hook.member) == (&used.hook.steps, &used.hook.member)
                    && !undo.is_empty()
            })
        };
        match used.filter(|used| !(self.is_under_way() || used.undo.is_empty() || can_undo(used))) {
            Some(used) => Some(Cow::Owned(DrainHook {
                timeout_seconds: Some(RETIRED_TIMEOUT_SECONDS),
                on_timeout: Some(OnTimeout::Proceed),
                ..used.clone()
            })),
            None => present.map(Cow::Borrowed),
        }
    }

    /// Whether the `successor` is a different drain, and not this one begun again. This drain has then
    /// ended, and must be [remembered](Self::remember).
    pub fn is_ended_by(&self, successor: &Self) -> bool {
        (&self.pod, self.cause) != (&successor.pod, successor.cause)
    }

    /// Updates the `drained` names once this drain has ended. The pod's name is listed if the drain was
    /// not undone and the hook has an undo, since the next pod of that name may remember the drain.
    pub fn remember(&self, drained: &mut Vec<String>, used: Option<&DrainHook>) {
        drained.retain(|name| *name != self.pod);
        if !self.undone && used.is_some_and(|hook| !hook.undo.is_empty()) {
            drained.push(self.pod.clone());
        }
        drained.drain(..drained.len().saturating_sub(MAX_DRAINED));
    }

    pub fn enter(&mut self, phase: DrainPhase, pod: Option<&Endpoint>, now: Timestamp) {
        (self.phase, self.message) = (phase, None);
        match phase {
            DrainPhase::Drained => self.restarts = pod.and_then(restarts),
            DrainPhase::Undoing | DrainPhase::AwaitingReplacement => {
                self.started_at = stored_time(now)
            }
            DrainPhase::Draining | DrainPhase::Removing => {}
        }
    }

    pub fn has_timed_out(&self, hook: &DrainHook, now: Timestamp) -> bool {
        let timeout = hook.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        // The start is stored in whole seconds, rounded down.
        now.duration_since(self.started_at.0) >= SignedDuration::from_secs(i64::from(timeout) + 1)
    }

    /// Whether to go on although a call has failed. When the resource is being deleted, `onTimeout` is
    /// ignored, so that an undo cannot block the deletion for ever.
    pub fn gives_up(&self, hook: &DrainHook, is_deleting: bool, now: Timestamp) -> bool {
        self.has_timed_out(hook, now)
            && (is_deleting || hook.on_timeout == Some(OnTimeout::Proceed))
    }
}

/// Returns `None` until the pod has started. So a pod that skipped its drain, and then starts, is
/// drained after all.
fn restarts(pod: &Endpoint) -> Option<i32> {
    pod.has_started.then_some(pod.all_restarts)
}

#[cfg(test)]
mod tests {
    use DrainPhase::*;

    use super::*;
    use crate::testing::{at, pod};

    fn running(uid: &str) -> Endpoint {
        Endpoint {
            pod: Pod { uid: uid.into(), ..pod("p", "a") },
            has_started: true,
            ..Endpoint::default()
        }
    }

    fn next(phase: DrainPhase, pod: Option<Endpoint>, is_wanted: bool, is_replaced: bool) -> Next {
        let hook = DrainHook { undo: vec![Default::default()], ..DrainHook::default() };
        let drain = Drain { restarts: Some(0), ..Drain::new(&running("old"), phase, at(0)) };
        drain.next(Facts { hook: Some(&hook), pod: pod.as_ref(), is_wanted, is_replaced })
    }

    #[test]
    fn a_wanted_pod_goes_through_each_phase() {
        let steps = [Draining, Drained, Removing]
            .map(|phase| next(phase, Some(running("old")), true, false));
        assert_eq!(steps, [Next::Call(Work::Steps), Next::Prepare, Next::Remove]);
        assert_eq!(next(Removing, None, true, false), Next::Enter(AwaitingReplacement));
        assert_eq!(
            [false, true].map(|replaced| next(AwaitingReplacement, None, true, replaced)),
            [Next::Wait, Next::Finish]
        );
    }

    #[test]
    fn a_withdrawn_pod_and_a_namesake_are_undone() {
        for phase in [Draining, Drained, Removing] {
            assert_eq!(next(phase, Some(running("old")), false, false), Next::Enter(Undoing));
            assert_eq!(
                next(phase, Some(running("new")), true, false),
                Next::Enter(AwaitingReplacement)
            );
        }
        assert_eq!(next(Undoing, Some(running("old")), true, false), Next::Call(Work::Undo));
        assert_eq!(
            next(AwaitingReplacement, Some(running("new")), true, true),
            Next::Call(Work::Undo)
        );
    }

    #[test]
    fn only_a_process_that_ran_is_drained_and_a_new_one_again() {
        let pending = Endpoint { has_started: false, ..running("old") };
        assert_eq!(next(Draining, Some(pending), true, false), Next::Enter(Drained));
        let restarted = Endpoint { all_restarts: 1, ..running("old") };
        assert_eq!(next(Removing, Some(restarted), true, false), Next::Enter(Draining));
    }

    #[test]
    fn a_timeout_blocks_unless_it_is_told_to_proceed() {
        let drain = Drain::new(&running("old"), Draining, at(0));
        let hook =
            |on_timeout| DrainHook { timeout_seconds: Some(9), on_timeout, ..DrainHook::default() };
        assert!(
            !drain.gives_up(&hook(None), false, at(99))
                && drain.gives_up(&hook(None), true, at(99))
        );
        assert_eq!(
            [9, 10].map(|second| drain.gives_up(
                &hook(Some(OnTimeout::Proceed)),
                false,
                at(second)
            )),
            [false, true]
        );
    }
}
