//! Which pods are called next, so that a bad change stops early and its revert gets through.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::{Config, ConfigSyncStatus};
use crate::{api::stored_time, objects::Endpoint};

/// The first pods must stay ready with a version for at least this long, even without a canary.
const MIN_SOAK: Duration = Duration::from_secs(2);
/// A pod must stay ready for as long as its readiness probes take to fail, but no longer than this.
const MAX_SOAK: Duration = Duration::from_secs(120);
/// A pod that turns unready within this time of a call may have been harmed by the call.
const HARM_WINDOW: Duration = Duration::from_secs(150);
/// How long a halt lasts once the harmed pods are ready again. A pod that a change makes crash is
/// ready now and then, so a moment of readiness proves nothing.
const RESUME_DELAY: Duration = Duration::from_secs(30);
/// A call that is noted this far in the future was timed by a clock that was wrong.
const MAX_CLOCK_SKEW_SECONDS: i64 = 60;
/// How many more pods may be tried for each pod that has stayed ready.
const WIDENING: usize = 3;
/// For every this many pods that have stayed ready, one more failure is put down to chance.
const PODS_PER_TOLERATED_FAILURE: usize = 10;
const DEFAULT_HOLD_SECONDS: i32 = 60;

/// What the controller knows of its calls, and the pods' marks do not show. Both are sets of pod UIDs.
#[derive(Debug, Default)]
pub struct Calls {
    pub under_way: HashSet<String>,
    pub failed: HashSet<String>,
}

#[derive(Debug, Default)]
pub struct Wave<'a> {
    /// The pods to call.
    pub pods: Vec<&'a Endpoint>,
    /// Whether the version has done harm, so that no further pod is tried.
    pub is_halted: bool,
    /// Whether this version is on trial in the place of a version that was proven.
    pub is_change: bool,
    /// When the next pod will have stayed ready for long enough, or a halt ends.
    pub until: Option<Timestamp>,
    /// Whether pods have taken this version, and stayed ready with it.
    pub(super) is_proven: bool,
    pub(super) resume_at: Option<Timestamp>,
    /// The pods that have turned unready since they were sent this version.
    pub(super) harmed: Vec<&'a str>,
    /// How many ready pods have not been sent this version.
    pub(super) untried: usize,
    /// The canaries, until they have all stayed ready for `holdSeconds`.
    pub(super) canaries: Vec<&'a str>,
}

/// How the ready pods that have this version are doing.
struct Soak {
    /// How many have stayed ready for long enough.
    passed: usize,
    /// How many have yet to.
    pending: usize,
    /// When the next of the pending pods passes.
    next_end: Option<Timestamp>,
}

#[derive(Clone, Copy)]
struct Harm {
    /// Whether this version has turned more pods unready than chance explains.
    is_harmful: bool,
    /// Whether a pod is still unready after a halt, of this version or an earlier one.
    is_any_down: bool,
}

impl Config {
    /// Decides which pods to call now, and notes in `status` whether this version is proven or
    /// halted.
    pub fn wave<'a>(
        &self,
        pods: &[&'a Endpoint],
        calls: &Calls,
        status: &mut ConfigSyncStatus,
        now: Timestamp,
    ) -> Wave<'a> {
        // A version that suited the old pods may harm the pods that a new selector adds, so those
        // pods must prove it again.
        if status.selector.replace(self.selector.clone()).is_some_and(|old| old != self.selector) {
            (status.proven, status.reselected_at) = (None, Some(MicroTime(now)));
        }
        let had_it_before = |pod: &&Endpoint| {
            let since = status.reselected_at.as_ref().map(|time| time.0);
            self.is_current(pod) && self.called(pod) < since
        };
        let added: Vec<_> = pods.iter().copied().filter(|pod| !had_it_before(pod)).collect();
        let wave =
            self.wave_among(if added.is_empty() { pods } else { &added }, calls, status, now);
        if wave.is_proven {
            status.reselected_at = None;
        }
        wave
    }

    fn wave_among<'a>(
        &self,
        pods: &[&'a Endpoint],
        calls: &Calls,
        status: &mut ConfigSyncStatus,
        now: Timestamp,
    ) -> Wave<'a> {
        let (stamp, mut wave) = (self.stamp(), Wave::default());
        let (tried, untried): (Vec<&Endpoint>, Vec<_>) =
            pods.iter().partition(|pod| self.is_current(pod) || self.history(pod).sent == stamp);
        let mut candidates: Vec<_> = untried.iter().copied().filter(|pod| pod.is_ready()).collect();
        // A pod that was unready before its call, and still is, says nothing about the version.
        let on_trial: Vec<_> =
            tried.iter().filter(|pod| pod.is_ready() || !self.history(pod).was_unready).collect();
        let canaries = self.canaries().min(on_trial.len() + candidates.len()).max(1);
        let soak = self.soak(&tried, canaries, now);
        let tolerated = soak.passed / PODS_PER_TOLERATED_FAILURE;
        let awaits_canaries = self.canary.is_some() && soak.passed < canaries;
        let was_well = || tried.iter().filter(|pod| self.was_well(pod));
        let harmed = was_well().filter(|pod| self.is_harmed(pod)).count();
        let failed = was_well().filter(|pod| calls.failed.contains(&pod.uid)).count();

        // After a halt, the harmed pods count until they are ready again, even if it was an earlier
        // version that harmed them.
        let down = pods.iter().filter(|pod| status.halted.is_some() && self.is_harmed(pod));
        let down: Vec<_> = down.map(|pod| pod.id.name.as_str()).collect();
        let are_many_down = down.len() > 1 + pods.len() / PODS_PER_TOLERATED_FAILURE
            || down.len() * 2 >= pods.len().max(1);
        // The replacement of a harmed pod may have read this version from its file without any
        // call. If the replacement is unready, it counts as harmed too.
        let was_halted = status.halted.as_ref() == Some(&stamp);
        let is_unready_replacement =
            |pod: &&&Endpoint| was_halted && !pod.is_ready() && self.history(pod).sent.is_empty();
        let replacements: Vec<_> = untried.iter().filter(is_unready_replacement).collect();
        let is_harmful = harmed + replacements.len() > tolerated;
        note_harm(status, &stamp, Harm { is_harmful, is_any_down: !down.is_empty() }, now);
        let resume_at = status.resume_at.as_ref().map(|time| time.0);
        wave.until = soak.next_end.into_iter().chain(resume_at).min();

        // One call may fail because of its pod, so the next pod is tried too. A canary's call must
        // not fail at all.
        let are_calls_failing = failed > 1 + tolerated
            || (awaits_canaries && on_trial.iter().any(|pod| calls.failed.contains(&pod.uid)));
        let has_trouble = is_harmful || are_many_down || resume_at.is_some() || are_calls_failing;
        wave.is_proven = status.proven.as_ref() == Some(&stamp)
            || (soak.passed > 0 && !awaits_canaries && !has_trouble && candidates.is_empty());
        wave.is_halted = has_trouble && !wave.is_proven;
        wave.is_change = status.proven.as_ref().is_some_and(|proven| *proven != stamp);
        wave.untried = candidates.len();
        let suspects = tried.iter().filter(|pod| self.is_harmed(pod)).chain(replacements);
        wave.harmed =
            if are_many_down { down } else { suspects.map(|pod| &*pod.id.name).collect() };
        wave.resume_at = resume_at;

        let is_calling = |pod: &&Endpoint| calls.under_way.contains(&pod.uid);
        let again = tried.iter().copied().filter(|pod| pod.is_ready() && !self.is_current(pod));
        let unsettled = again.clone().filter(|pod| !calls.failed.contains(&pod.uid)).count();
        let calling = candidates.extract_if(.., |pod| is_calling(pod)).count();
        if !wave.is_proven {
            let room = if wave.is_halted {
                0
            } else if awaits_canaries {
                canaries.saturating_sub(on_trial.len())
            } else {
                (soak.passed * WIDENING).max(1).saturating_sub(soak.pending + unsettled)
            };
            if awaits_canaries {
                wave.canaries = on_trial.iter().map(|pod| pod.id.name.as_str()).collect();
            }
            // New pods go first, because they have less to lose than pods that are at work.
            candidates.sort_by_cached_key(|pod| !self.history(pod).sent.is_empty());
            candidates.truncate(room.saturating_sub(calling));
        }
        let is_all_down = !pods.iter().any(|pod| pod.is_ready());
        let hurt = pods.iter().copied().filter(|pod| self.may_cure(pod, status, is_all_down));
        wave.pods = candidates.into_iter().chain(again).chain(hurt).collect();

        if wave.is_proven {
            status.proven = Some(stamp);
        }
        wave
    }

    fn canaries(&self) -> usize {
        self.canary.and_then(|canary| canary.pods).unwrap_or(1).unsigned_abs() as usize
    }

    fn canary_soak(&self) -> Duration {
        let seconds =
            self.canary.map_or(0, |canary| canary.hold_seconds.unwrap_or(DEFAULT_HOLD_SECONDS));
        Duration::from_secs(seconds.unsigned_abs().into())
    }

    /// Until `first` pods have stayed ready for the canary's time, each pod must stay ready for
    /// that long. After that, a pod need only outlast its readiness probes.
    fn soak(&self, pods: &[&Endpoint], first: usize, now: Timestamp) -> Soak {
        let current = pods.iter().filter(|pod| pod.is_ready() && self.is_current(pod));
        let end = |pod: &Endpoint, least: Duration| {
            let soak = Duration::from_secs(pod.probe_seconds.into()).min(MAX_SOAK).max(least);
            // If the call was timed by a clock that was far ahead, the soak would never end.
            let called = self
                .called(pod)
                .filter(|at| now.duration_until(*at).as_secs() < MAX_CLOCK_SKEW_SECONDS)?;
            let since = pod.ready_since.filter(|since| *since <= now).unwrap_or(called).max(called);
            since.checked_add(soak).ok().filter(|end| now < *end)
        };
        let trial = self.canary_soak().max(MIN_SOAK);
        let has_first = current.clone().filter(|pod| end(pod, trial).is_none()).count() >= first;
        let least = if has_first { Duration::ZERO } else { trial };
        let ends: Vec<_> = current.clone().filter_map(|pod| end(pod, least)).collect();
        let next_end = ends.iter().min().copied();
        Soak { passed: current.count() - ends.len(), pending: ends.len(), next_end }
    }

    fn called(&self, pod: &Endpoint) -> Option<Timestamp> {
        Timestamp::from_millisecond(self.history(pod).at?).ok()
    }

    /// Whether the pod was healthy before it was sent this version. A pod whose calls had been
    /// failing counts as healthy once it has taken this version.
    fn was_well(&self, pod: &Endpoint) -> bool {
        let history = self.history(pod);
        !history.was_unready && (!history.was_failing || self.is_current(pod))
    }

    /// Whether the pod is unready, and turned so soon enough after a call for the call to be the cause.
    fn is_harmed(&self, pod: &Endpoint) -> bool {
        let last =
            self.called(pod).and_then(|at| at.checked_add(HARM_WINDOW + self.canary_soak()).ok());
        !pod.is_ready() && last.is_some() && pod.unready_since <= last
    }

    /// Whether a pod is called although it is unready, since a call of ours may be the cause.
    fn may_cure(&self, pod: &Endpoint, status: &ConfigSyncStatus, is_all_down: bool) -> bool {
        let history = self.history(pod);
        let is_suspect = history.changed || status.proven.is_none();
        !pod.is_ready()
            && !self.is_current(pod)
            && ((is_suspect && self.is_harmed(pod)) || (is_all_down && !history.sent.is_empty()))
    }
}

/// Sets or clears `status.halted`. A halt stays for as long as harmed pods are unready. A halt of
/// this very version also stays until the version has done no harm for [`RESUME_DELAY`].
fn note_harm(
    status: &mut ConfigSyncStatus,
    stamp: &str,
    Harm { is_harmful, is_any_down }: Harm,
    now: Timestamp,
) {
    let is_on_trial = status.proven.as_deref() != Some(stamp);
    if is_on_trial && is_harmful {
        (status.halted, status.resume_at) = (Some(stamp.into()), None);
        return;
    }
    if is_on_trial && status.halted.as_deref() == Some(stamp) {
        let end = stored_time(now.checked_add(RESUME_DELAY).unwrap_or(now));
        if now < status.resume_at.get_or_insert(end).0 {
            return;
        }
        status.halted = None;
    }
    status.resume_at = None;
    if !is_any_down {
        status.halted = None;
    }
}
