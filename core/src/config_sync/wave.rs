//! Which pods are called next, so that a bad change stops early and its revert gets through.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::{Config, ready};
use crate::{
    api::stored_time,
    condition::{Verdict, name_list},
    config_sync::ConfigSyncStatus,
    objects::Endpoint,
};

/// The least that the first pod must stay ready for. The longest counts only for slower probes.
const SOAK: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(120));
/// A pod that turns unready within this time of a call may have been harmed by it.
const BLAME: Duration = Duration::from_secs(150);
/// How long a halt outlasts the harm. A pod that a change makes crash is ready now and then.
const RELAPSE: Duration = Duration::from_secs(30);
/// How many more pods may be tried for each that has stayed ready.
const WIDENING: usize = 3;
/// How many pods must have stayed ready for one more that fails to be put down to chance.
const CHANCE: usize = 10;
const DEFAULT_HOLD_SECONDS: i32 = 60;

/// What the controller knows beyond the pods' marks, by UID.
#[derive(Debug, Default)]
pub struct Calls {
    pub under_way: HashSet<String>,
    pub failed: HashSet<String>,
}

#[derive(Debug, Default)]
pub struct Wave<'a> {
    /// The pods to call.
    pub pods: Vec<&'a Endpoint>,
    /// Whether no further pod is tried.
    pub is_halted: bool,
    /// Whether this version is on trial in the place of one that was proven.
    pub is_change: bool,
    /// When a pod will have stayed ready for long enough, or a halt ends.
    pub until: Option<Timestamp>,
    is_proven: bool,
    resume_at: Option<Timestamp>,
    /// The pods that have turned unready since they were sent this version.
    harmed: Vec<&'a str>,
    /// How many ready pods have not been sent it.
    spared: usize,
    /// The canaries, until they have all stayed ready for their hold.
    canaries: Vec<&'a str>,
}

impl Config {
    /// Also notes in `status` whether this version is proven or halted.
    pub fn wave<'a>(
        &self,
        pods: &[&'a Endpoint],
        calls: &Calls,
        status: &mut ConfigSyncStatus,
        now: Timestamp,
    ) -> Wave<'a> {
        // What some pods have borne says nothing of the pods that another selector adds.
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
        status.reselected_at.take_if(|_| wave.is_proven);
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
        let mut fresh: Vec<_> = untried.iter().copied().filter(|pod| pod.is_ready()).collect();
        // One that was called to cure it says nothing about the version.
        let on_trial: Vec<_> =
            tried.iter().filter(|pod| pod.is_ready() || !self.history(pod).was_unready).collect();
        let canaries = self.canaries().min(on_trial.len() + fresh.len()).max(1);
        let (proven, soaking) = self.soak(&tried, canaries, now, &mut wave.until);
        let is_held = self.canary.is_some() && proven < canaries;
        let was_well = || tried.iter().filter(|pod| self.was_well(pod));
        let harmed = was_well().filter(|pod| self.is_blamed(pod)).count();
        let failed = was_well().filter(|pod| calls.failed.contains(&pod.uid)).count();

        // Whatever version a halt was for, the pods that it harmed count until they are well.
        let down = pods.iter().filter(|pod| status.halted.is_some() && self.is_blamed(pod));
        let down: Vec<_> = down.map(|pod| pod.id.name.as_str()).collect();
        let is_weak = down.len() > 1 + pods.len() / CHANCE || down.len() * 2 >= pods.len().max(1);
        // The replacement of a harmed pod may have read this version from its file.
        let was_halted = status.halted.as_ref() == Some(&stamp);
        let is_stillborn =
            |pod: &&&Endpoint| was_halted && !pod.is_ready() && self.history(pod).sent.is_empty();
        let stillborn: Vec<_> = untried.iter().filter(is_stillborn).collect();
        let is_harmful = harmed + stillborn.len() > proven / CHANCE;
        note_harm(status, &stamp, (is_harmful, !down.is_empty()), now);
        let resume_at = status.resume_at.as_ref().map(|time| time.0);
        wave.until = wave.until.into_iter().chain(resume_at).min();

        // One call may fail for reasons of the pod's own, and then the next shows that.
        let is_refused = failed > 1 + proven / CHANCE
            || (is_held && on_trial.iter().any(|pod| calls.failed.contains(&pod.uid)));
        let is_doubted = is_harmful || is_weak || resume_at.is_some() || is_refused;
        wave.is_proven = status.proven.as_ref() == Some(&stamp)
            || (proven > 0 && !is_held && !is_doubted && fresh.is_empty());
        wave.is_halted = is_doubted && !wave.is_proven;
        wave.is_change = status.proven.as_ref().is_some_and(|proven| *proven != stamp);
        wave.spared = fresh.len();
        let blamed = tried.iter().filter(|pod| self.is_blamed(pod)).chain(stillborn);
        wave.harmed = if is_weak { down } else { blamed.map(|pod| &*pod.id.name).collect() };
        wave.resume_at = resume_at;

        let is_calling = |pod: &&Endpoint| calls.under_way.contains(&pod.uid);
        let again = tried.iter().copied().filter(|pod| pod.is_ready() && !self.is_current(pod));
        let unsettled = again.clone().filter(|pod| !calls.failed.contains(&pod.uid)).count();
        let calling = fresh.extract_if(.., |pod| is_calling(pod)).count();
        if !wave.is_proven {
            let (room, taken) = match is_held {
                _ if wave.is_halted => (0, 0),
                true => (canaries, on_trial.len()),
                false => ((proven * WIDENING).max(1), soaking + unsettled),
            };
            wave.canaries
                .extend(on_trial.iter().filter(|_| is_held).map(|pod| pod.id.name.as_str()));
            // A pod that is new has less to lose than one that works.
            fresh.sort_by_cached_key(|pod| !self.history(pod).sent.is_empty());
            fresh.truncate(room.saturating_sub(taken + calling));
        }
        let is_all_down = !pods.iter().any(|pod| pod.is_ready());
        let hurt = pods.iter().copied().filter(|pod| self.may_cure(pod, status, is_all_down));
        wave.pods = fresh.into_iter().chain(again).chain(hurt).collect();

        if wave.is_proven {
            status.proven = Some(stamp);
        }
        wave
    }

    fn canaries(&self) -> usize {
        self.canary.and_then(|canary| canary.pods).unwrap_or(1).unsigned_abs() as usize
    }

    fn hold(&self) -> Duration {
        let seconds =
            self.canary.map_or(0, |canary| canary.hold_seconds.unwrap_or(DEFAULT_HOLD_SECONDS));
        Duration::from_secs(seconds.unsigned_abs().into())
    }

    /// How many of the ready pods that have this version have stayed so, and how many have yet to.
    /// The `first` few take longest.
    fn soak(
        &self,
        pods: &[&Endpoint],
        first: usize,
        now: Timestamp,
        until: &mut Option<Timestamp>,
    ) -> (usize, usize) {
        let current = pods.iter().filter(|pod| pod.is_ready() && self.is_current(pod));
        let end = |pod: &Endpoint, least: Duration| {
            let soak = Duration::from_secs(pod.probe_seconds.into()).min(SOAK.1).max(least);
            // A time from a clock that was far ahead would never come.
            let called = self.called(pod).filter(|at| now.duration_until(*at).as_secs() < 60)?;
            let since = pod.ready_since.filter(|since| *since <= now).unwrap_or(called).max(called);
            since.checked_add(soak).ok().filter(|end| now < *end)
        };
        let trial = self.hold().max(SOAK.0);
        let has_first = current.clone().filter(|pod| end(pod, trial).is_none()).count() >= first;
        let least = if has_first { Duration::ZERO } else { trial };
        let ends: Vec<_> = current.clone().filter_map(|pod| end(pod, least)).collect();
        *until = ends.iter().min().copied();
        (current.count() - ends.len(), ends.len())
    }

    fn called(&self, pod: &Endpoint) -> Option<Timestamp> {
        Timestamp::from_millisecond(self.history(pod).at?).ok()
    }

    /// One that was failing is well if it has taken this version.
    fn was_well(&self, pod: &Endpoint) -> bool {
        let history = self.history(pod);
        !history.was_unready && (!history.was_failing || self.is_current(pod))
    }

    fn is_blamed(&self, pod: &Endpoint) -> bool {
        let last = self.called(pod).and_then(|at| at.checked_add(BLAME + self.hold()).ok());
        !pod.is_ready() && last.is_some() && pod.unready_since <= last
    }

    /// Whether a pod is called although it is unready, since a call of ours may be the cause.
    fn may_cure(&self, pod: &Endpoint, status: &ConfigSyncStatus, is_all_down: bool) -> bool {
        let history = self.history(pod);
        let is_suspect = history.changed || status.proven.is_none();
        !pod.is_ready()
            && !self.is_current(pod)
            && ((is_suspect && self.is_blamed(pod)) || (is_all_down && !history.sent.is_empty()))
    }
}

/// Keeps `halted` for as long as pods are down, and its own version's until none has been for a while.
fn note_harm(
    status: &mut ConfigSyncStatus,
    stamp: &str,
    (is_harmful, is_any_down): (bool, bool),
    now: Timestamp,
) {
    let is_on_trial = status.proven.as_deref() != Some(stamp);
    if is_on_trial && is_harmful {
        (status.halted, status.resume_at) = (Some(stamp.into()), None);
        return;
    }
    if is_on_trial && status.halted.as_deref() == Some(stamp) {
        let end = stored_time(now.checked_add(RELAPSE).unwrap_or(now));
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

impl Wave<'_> {
    /// Whether pods have taken this version, and stayed ready with it.
    pub fn is_proven(&self) -> bool {
        self.is_proven
    }

    /// Ready only once every pod has the version, and has stayed ready with it.
    pub fn ready(&self, status: &ConfigSyncStatus) -> Verdict {
        let verdict = ready(status);
        let halt = match self.spared {
            spared @ 1.. if self.is_halted => {
                format!("; {spared} more pod(s) are not called; revert the change, or mend these")
            }
            _ => String::new(),
        };
        if !self.harmed.is_empty() && (self.is_halted || verdict.holds) {
            let names = name_list(self.harmed.iter().copied());
            let why = format!("After a change, {names} turned unready{halt}");
            Verdict::no("PodsTurnedUnready", why)
        } else if let Some(time) = self.resume_at {
            let why = format!("A pod was unready; it goes on at {time}{halt}");
            Verdict::no("PodsTurnedUnready", why)
        } else if !self.canaries.is_empty() && (verdict.holds || verdict.reason == "Syncing") {
            let until = self.until.map(|time| format!(" until {time:.0}")).unwrap_or_default();
            let names = name_list(self.canaries.iter().copied());
            Verdict::no(
                "Syncing",
                format!("The canary, {names}, must take this version and stay ready{until}"),
            )
        } else if verdict.holds && !self.is_proven {
            Verdict::no("Syncing", "Waiting for a pod to stay ready with this version")
        } else {
            Verdict { message: format!("{}{halt}", verdict.message), ..verdict }
        }
    }
}
