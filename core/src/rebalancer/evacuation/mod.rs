//! Starting a pod's replacement before the pod is evicted, or its node stops.
//!
//! The webhook notes an eviction in the Rebalancer's status, and [defers](hold) it until the timeout.
//! The controller starts a [surge](super::surge) for each pod that is noted there. The two are
//! independent: the deferral ends by the clock whatever the controller does, and a surge may outlast
//! the deferral while a disruption budget keeps the pod.

mod admission;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub use self::admission::{Deferral, defer, is_candidate};
use super::{
    Evacuate, Evacuation, MAX_CONCURRENT_MOVES, RebalancerStatus, SpreadSnapshot, SurgeMove,
    SurgePhase, progress::backoff, surge::forbidden,
};
use crate::{
    api::stored_time,
    clock::Alarm,
    event::Event,
    objects::{Node, Nodes, Pod},
};

const DEFAULT_TIMEOUT_SECONDS: i32 = 90;
/// This bound keeps a status small. Further evictions of the workload's pods are not deferred.
const MAX_EVACUATIONS: usize = 500;
/// A tool that has not repeated its eviction for this long has given up.
const RETRY_SILENCE: SignedDuration = SignedDuration::from_secs(25);
/// An evacuation stays in the status for this long after the last eviction, so that a further eviction
/// of the pod is not deferred anew.
const RETENTION: SignedDuration = SignedDuration::from_mins(5);
/// This many replacements are tried for one pod without a pause.
const QUICK_ATTEMPTS: i32 = 4;

impl Evacuate {
    fn timeout(&self) -> SignedDuration {
        SignedDuration::from_secs(self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into())
    }
}

impl Evacuation {
    fn new(pod: &Pod, now: Timestamp) -> Self {
        Self {
            uid: pod.uid.clone(),
            started_at: stored_time(now),
            asked_at: None,
            let_go: None,
            attempts: None,
            avoids: Vec::new(),
            is_drained: false,
            is_covered: false,
            not_before: None,
        }
    }

    fn last_asked(&self) -> Timestamp {
        self.asked_at.as_ref().unwrap_or(&self.started_at).0
    }
}

/// Tells which pods must leave their node. It exists only for a workload that can be evacuated now.
#[derive(Clone, Copy)]
pub struct Demand<'a> {
    pub timeout: SignedDuration,
    nodes: &'a Nodes<'a>,
    notices: &'a [String],
    now: Timestamp,
}

impl<'a> Demand<'a> {
    /// `None` if no surge is possible. In a rollout, the Deployment needs its `maxSurge` itself.
    pub fn new(
        evacuate: &Evacuate,
        snapshot: &SpreadSnapshot<'_, '_>,
        nodes: &'a Nodes<'a>,
        notices: &'a [String],
        now: Timestamp,
    ) -> Option<Self> {
        let is_possible = forbidden(snapshot).is_none()
            && snapshot.survey.revisions.len() == 1
            && !(snapshot.layout.is_paused || snapshot.target.deleting);
        is_possible.then_some(Self { timeout: evacuate.timeout(), nodes, notices, now })
    }

    fn node(&self, pod: &Pod) -> Option<&Node> {
        self.nodes.get(pod.node.as_deref()?)
    }

    pub(super) fn has_notice(&self, pod: &Pod) -> bool {
        self.node(pod).is_some_and(|node| node.has_notice(self.notices))
    }

    fn is_in_service(&self, pod: &Pod) -> bool {
        self.node(pod).is_some_and(|node| node.is_in_service(self.notices))
    }

    /// Whether the drain was called off: the node is back in service, and nobody tries any more.
    fn is_called_off(&self, evacuation: &Evacuation, pod: &Pod, alarm: &Alarm) -> bool {
        evacuation.is_drained
            && self.is_in_service(pod)
            && alarm.has_passed(evacuation.last_asked(), RETRY_SILENCE)
    }

    /// Whether the pod must still leave its node. An eviction counts until the timeout, and after that
    /// for as long as someone repeats it. A missing node counts too, since a pod outlasts its node by a
    /// minute or so.
    pub(super) fn wants(&self, evacuation: &Evacuation, pod: &Pod) -> bool {
        let is_asked = |Time(at): &Time| {
            self.now.duration_since(evacuation.started_at.0) < self.timeout
                || self.now.duration_since(*at) < RETRY_SILENCE
        };
        self.has_notice(pod)
            || self.node(pod).is_none()
            || evacuation.asked_at.as_ref().is_some_and(is_asked)
    }
}

/// An event about an evacuation, which is recorded on the Deployment.
#[derive(Debug, PartialEq)]
pub struct Report {
    pub event: Event,
    /// How the evacuation ended, if it has, as a label for the metrics.
    pub outcome: Option<&'static str>,
}

impl RebalancerStatus {
    /// Ends the evacuations whose pod has gone, begins those of nodes that have given notice, and
    /// starts as many replacements as `maxSurge` allows.
    pub fn evacuate(
        &mut self,
        snapshot: Option<&SpreadSnapshot<'_, '_>>,
        demand: Option<Demand<'_>>,
        alarm: &Alarm,
    ) -> Vec<Report> {
        self.evacuates = demand.is_some();
        let Some(snapshot) = snapshot else {
            self.evacuations.retain(|_, one| !alarm.has_passed(one.last_asked(), RETENTION));
            return Vec::new();
        };
        let mut reports = self.conclude_evacuations(snapshot, demand, alarm);
        let Some(demand) = demand else { return reports };
        let mut pods = Vec::from_iter(snapshot.pods.iter().copied().filter(|pod| pod.is_active()));
        for pod in pods.iter().filter(|pod| is_candidate(pod) && demand.has_notice(pod)) {
            if self.evacuations.len() < MAX_EVACUATIONS && !pod.protection.applies_at(alarm.now) {
                self.evacuations
                    .entry(pod.id.name.clone())
                    .or_insert_with(|| Evacuation::new(pod, alarm.now));
            }
        }
        pods.retain(|pod| {
            self.evacuations.get(&pod.id.name).is_some_and(|one| demand.wants(one, pod))
        });
        pods.sort_by_key(|pod| self.evacuations[&pod.id.name].started_at.0);
        // If one replacement found no node in a subset, the replacements of all other pods avoid that
        // subset too.
        let avoids =
            BTreeSet::from_iter(self.evacuations.values().flat_map(|one| one.avoids.clone()));
        self.evacuations.values_mut().for_each(|one| one.avoids = Vec::from_iter(avoids.clone()));
        let mut queued = 0;
        for pod in pods {
            let pause = self.evacuations[&pod.id.name].not_before.as_ref();
            if pause.is_some_and(|Time(until)| !alarm.has_passed(*until, SignedDuration::ZERO)) {
                continue;
            }
            let has_room = (self.surging().count() as u64)
                < snapshot.target.max_surge.min(MAX_CONCURRENT_MOVES);
            let is_draining = self.drains().any(|drain| drain.uid == pod.uid);
            let mut moves = self.surge.iter_mut().flat_map(|surge| &mut surge.moves);
            let one = match moves.find(|one| one.uid == pod.uid) {
                Some(one) if one.evacuates || one.phase == SurgePhase::TakingBack => None,
                Some(for_the_shape) => Some(for_the_shape),
                None if is_draining => None,
                None if has_room => self.add_move(snapshot, pod, alarm.now),
                None => {
                    queued += 1;
                    None
                }
            };
            if let Some(one) = one {
                one.evacuates = true;
                reports.extend(self.count_attempt(pod));
            }
        }
        self.make_room(queued, alarm.now);
        reports
    }

    /// Whether any pod is wanted off its node. No move for the shape starts then.
    pub(crate) fn is_evacuating(&self, pods: &[&Pod], demand: Demand<'_>) -> bool {
        pods.iter()
            .any(|pod| self.evacuations.get(&pod.id.name).is_some_and(|one| demand.wants(one, pod)))
    }

    /// Notes that an evacuation's move has ended while its pod stays.
    pub(crate) fn retry_evacuation(&mut self, one: &SurgeMove, now: Timestamp) {
        let Some(evacuation) = self.evacuations.get_mut(&one.pod) else { return };
        // If the move did not fail, the reason for no longer deferring the eviction has ended with the
        // move.
        if one.failure.is_none() {
            evacuation.let_go = None;
        }
        let beyond = evacuation.attempts.unwrap_or(0) - QUICK_ATTEMPTS;
        if beyond >= 0 && evacuation.let_go.is_none() {
            evacuation.let_go =
                Some(one.failure.clone().unwrap_or("no replacement has lasted".into()));
        }
        if evacuation.let_go.is_some() {
            evacuation.not_before = now.checked_add(backoff(beyond)).ok().map(stored_time);
        }
    }

    fn count_attempt(&mut self, pod: &Pod) -> Option<Report> {
        let evacuation = self.evacuations.get_mut(&pod.id.name)?;
        let is_first = evacuation.attempts.is_none();
        evacuation.attempts = Some(evacuation.attempts.unwrap_or(0).saturating_add(1));
        let cause = if evacuation.asked_at.is_some() {
            "is being evicted from"
        } else {
            "is about to lose"
        };
        let (name, node) = (&pod.id.name, pod.node.as_deref().unwrap_or_default());
        let message = format!("Starting a replacement for {name}, which {cause} node {node}");
        is_first
            .then(|| Report { event: Event::normal("EvacuationStarted", message), outcome: None })
    }

    /// Takes back moves for the shape, so that this many evacuations can begin.
    fn make_room(&mut self, queued: usize, now: Timestamp) {
        let ending = self.surging().filter(|one| one.phase == SurgePhase::TakingBack).count();
        let moves = self.surge.iter_mut().flat_map(|surge| &mut surge.moves);
        let waiting = moves.filter(|one| !one.evacuates && one.phase == SurgePhase::Waiting);
        waiting.take(queued.saturating_sub(ending)).for_each(|one| one.give_up(None, now));
    }

    fn conclude_evacuations(
        &mut self,
        snapshot: &SpreadSnapshot<'_, '_>,
        demand: Option<Demand<'_>>,
        alarm: &Alarm,
    ) -> Vec<Report> {
        let mut reports = Vec::new();
        for (name, mut evacuation) in std::mem::take(&mut self.evacuations) {
            let pod = snapshot.pods.iter().find(|pod| pod.uid == evacuation.uid && pod.is_active());
            let new = self
                .surging()
                .find(|one| one.uid == evacuation.uid)
                .and_then(|one| one.replacement.as_ref());
            let is_replaced =
                snapshot.pods.iter().any(|pod| Some(&pod.id.name) == new && pod.is_ready());
            evacuation.is_covered =
                is_replaced && (evacuation.is_covered || pod.is_some_and(|pod| pod.is_ready()));
            evacuation.is_drained |=
                demand.zip(pod).is_some_and(|(demand, pod)| !demand.is_in_service(pod));
            let goes_on = |pod: &Pod| {
                let is_remembered = self.is_surging(&pod.uid)
                    || !alarm.has_passed(evacuation.last_asked(), RETENTION);
                match demand {
                    Some(demand) if demand.is_called_off(&evacuation, pod, alarm) => false,
                    Some(demand) => is_remembered || demand.wants(&evacuation, pod),
                    None => is_remembered,
                }
            };
            let (outcome, event) = match pod {
                Some(pod) if goes_on(pod) => {
                    self.evacuations.insert(name, evacuation);
                    continue;
                }
                Some(_) => {
                    let message =
                        format!("{name} stays, since nobody wants it off its node any more");
                    ("abandoned", Event::normal("EvacuationAbandoned", message))
                }
                None if !evacuation.is_covered && !needs_no_replacement(&evacuation, snapshot) => {
                    self.gaps = Some(self.gaps.unwrap_or(0).saturating_add(1));
                    let why = evacuation.let_go.map(|why| format!(": {why}")).unwrap_or_default();
                    let message = format!(
                        "{name} went before a replacement was ready, which left a gap{why}"
                    );
                    ("gap", Event::warning("EvacuatedWithGap", message))
                }
                None => {
                    self.evacuated = Some(self.evacuated.unwrap_or(0).saturating_add(1));
                    (
                        "no_gap",
                        Event::normal("Evacuated", format!("{name} was evacuated without a gap")),
                    )
                }
            };
            self.last_evacuation = Some(event.message.clone());
            reports.push(Report { event, outcome: Some(outcome) });
        }
        reports
    }
}

/// Whether the pods that have been ready since the evacuation began are enough for the workload, as
/// after a scale-in.
fn needs_no_replacement(evacuation: &Evacuation, snapshot: &SpreadSnapshot<'_, '_>) -> bool {
    let has_served =
        |pod: &&&Pod| pod.is_ready() && pod.ready_since <= Some(evacuation.started_at.0);
    snapshot.pods.iter().filter(has_served).count() as u64 >= snapshot.survey.size
}
