//! Which of a unit's members is drained or removed next, so that no data is lost and the other members
//! can carry its work.
//!
//! A member is an ordinal. It outlives its pods, and so does its data.

use jiff::{SignedDuration, Timestamp};

use super::{Set, UnitSnapshot, headless_name, unit::update};
use crate::{
    api::to_i32,
    drain::{Drain, DrainCause, DrainPhase},
    objects::{Endpoint, Id, Labels, Pod},
};

/// How long a pod of the revision that an update started from may be down before we delete it to
/// unblock that update.
const RECOVERY: SignedDuration = SignedDuration::from_secs(30);

/// A unit, with what its status and the other units add to the decisions about it.
#[derive(Clone, Copy)]
pub struct UnitMembers<'a> {
    /// The unit's pods include any [`stand_in`].
    pub unit: UnitSnapshot<'a>,
    /// The result of [`never_started`].
    pub never_started: &'a [i32],
    /// Why the other units cannot take over all of this unit's work, if they cannot.
    pub takeover_obstacle: Option<&'a str>,
    pub now: Timestamp,
}

impl<'a> UnitMembers<'a> {
    pub fn new(unit: UnitSnapshot<'a>, now: Timestamp) -> Self {
        Self { unit, never_started: &[], takeover_obstacle: None, now }
    }

    /// The size to give the StatefulSet now. Members that never ran go without a drain.
    pub fn replicas(&self, drain: Option<&Drain>) -> u64 {
        if self.is_kept_whole() {
            return self.unit.set.replicas;
        }
        let mut replicas = self.unit.replicas(drain);
        while replicas > self.unit.wanted && self.never_started.contains(&to_i32(replicas - 1)) {
            replicas -= 1;
        }
        replicas
    }

    /// The next drain, or what it waits for.
    pub fn start(&self, drained: &[String]) -> Result<Option<Drain>, String> {
        if self.is_kept_whole()
            && let Some(why) = self.takeover_obstacle
        {
            return Err(why.into());
        }
        if let Some(repair) = self.repair() {
            return Ok(Some(repair));
        }
        let drain = self.unit.start(drained, self.now);
        drain.as_ref().and_then(|drain| self.obstacle(drain)).map_or(Ok(drain), Err)
    }

    /// The update of an old pod that is down and is to stay. It comes first, since every other drain
    /// may be waiting for that pod to be ready.
    fn repair(&self) -> Option<Drain> {
        let unit = &self.unit;
        let down = unit.staying().filter(|pod| !pod.is_ready() && unit.may_update(pod));
        if !unit.set.is_observed {
            return None;
        }
        // An ordered StatefulSet creates no pod above a pod that is down, so the lowest goes first.
        let next = if unit.set.is_ordered {
            down.min_by_key(|pod| pod.ordinal())
        } else {
            down.max_by_key(|pod| pod.ordinal())
        };
        next.map(|pod| update(pod, self.now))
    }

    /// The drain that must take the place of this `drain`. That is a repair if the `drain` cannot go on
    /// before it, or a new drain of the same member if its pod has been replaced.
    pub fn successor(&self, drain: &Drain) -> Option<Drain> {
        let pod = self.unit.pods.iter().find(|pod| pod.id.name == drain.pod);
        let is_blocked = match (drain.phase, drain.cause) {
            _ if self.is_scaled_away(drain) => false,
            (DrainPhase::Undoing, _) | (DrainPhase::Draining, Some(DrainCause::ScaleDown)) => {
                pod.is_none_or(|pod| !pod.is_ready())
            }
            (DrainPhase::AwaitingReplacement, _) => pod.map_or(self.unit.set.is_ordered, |pod| {
                pod.uid != drain.uid && !pod.is_ready() && self.unit.is_old(pod)
            }),
            _ => false,
        };
        if is_blocked && let Some(repair) = self.repair() {
            return Some(repair);
        }
        let is_shrinking = drain.cause == Some(DrainCause::ScaleDown)
            && drain.is_under_way()
            && self.unit.wanted < self.unit.set.replicas;
        let top = self.unit.top().filter(|top| is_shrinking && top.id.name == drain.pod);
        match top.filter(|top| top.is_active() && top.uid != drain.uid) {
            Some(top) => Some(Drain {
                cause: drain.cause,
                started_at: drain.started_at.clone(),
                ..Drain::new(top, DrainPhase::Draining, self.now)
            }),
            None => self.unit.successor(drain, self.now),
        }
    }

    pub fn is_wanted(&self, drain: &Drain) -> bool {
        self.unit.is_wanted(drain) && self.obstacle(drain).is_none()
    }

    /// Whether the StatefulSet's size no longer includes the drain's pod. Nothing can then keep that
    /// pod.
    pub fn is_scaled_away(&self, drain: &Drain) -> bool {
        let ordinal = drain.pod.rsplit('-').next().and_then(|number| number.parse::<u64>().ok());
        ordinal >= Some(self.unit.set.first_ordinal + self.unit.set.replicas)
    }

    /// Whether the unit is whole again without the drain's pod. A pod on a lost node stays terminating
    /// for ever, so a pod that was scaled away counts as gone once its grace period has passed.
    pub fn is_replaced(&self, drain: &Drain) -> bool {
        if !self.is_scaled_away(drain) {
            return self.unit.is_replaced(drain);
        }
        let pod = self.unit.pods.iter().find(|pod| pod.uid == drain.uid);
        self.unit.set.is_observed
            && pod.is_none_or(|pod| pod.gone_by.is_some_and(|time| time < self.now))
    }

    /// An old pod that is down, and that the StatefulSet's rolling update would wait for without end.
    pub(crate) fn update_blocker(&self) -> Option<&'a Endpoint> {
        self.blockers().filter(|pod| !self.may_recover(pod)).min_by_key(|pod| pod.ordinal())
    }

    /// Whether some old pod is down, and becomes the [`update_blocker`](Self::update_blocker) unless it
    /// recovers.
    pub(crate) fn is_waiting_for_recovery(&self) -> bool {
        self.blockers().next().is_some()
    }

    fn blockers(&self) -> impl Iterator<Item = &'a Endpoint> {
        let UnitSnapshot { spec, set, pods, is_updating, .. } = self.unit;
        let strategy = &spec.template["updateStrategy"];
        let is_rolling = !(spec.drains_on(DrainCause::Update) || strategy["type"] == "OnDelete");
        // The pods of a site that is cut off appear to be down, but may still be serving. If we delete
        // one of them, it stays terminating until the site is back. So deleting no pod while another is
        // terminating keeps the rest.
        let is_still = set.is_observed && pods.iter().all(|pod| pod.is_active());
        let partition = strategy["rollingUpdate"]["partition"].as_u64().unwrap_or(0);
        let due =
            if is_rolling && is_updating && is_still { partition..set.replicas } else { 0..0 };
        pods.iter().copied().filter(move |pod| {
            !pod.is_ready() && self.unit.is_old(pod) && due.contains(&self.unit.index(pod))
        })
    }

    fn may_recover(&self, pod: &Endpoint) -> bool {
        pod.labels.get("controller-revision-hash") == Some(&self.unit.set.current_revision)
            && self.unit.set.ready > 0
            && pod.unready_since.is_some_and(|since| self.now.duration_since(since) < RECOVERY)
    }

    /// Whether a unit that is to shrink to zero without a hook must keep its size for now, since it
    /// serves and no other unit can take over.
    fn is_kept_whole(&self) -> bool {
        let UnitSnapshot { spec, set, wanted, .. } = self.unit;
        let has_hook = spec.drains_on(DrainCause::ScaleDown);
        wanted == 0 && set.ready > 0 && self.takeover_obstacle.is_some() && !has_hook
    }

    /// Why the other pods could not carry the work of the pod that a scale-down takes out.
    fn obstacle(&self, drain: &Drain) -> Option<String> {
        let unit = &self.unit;
        let has_served = |pod: &Endpoint| pod.has_started && !pod.was_never_ready;
        let pod = unit.pods.iter().find(|pod| pod.uid == drain.uid)?;
        let is_scale_down = drain.cause == Some(DrainCause::ScaleDown);
        if !is_scale_down || self.is_scaled_away(drain) || !has_served(pod) {
            return None;
        }
        if unit.wanted == 0 {
            return self.takeover_obstacle.map(String::from);
        }
        // A replacement that is stuck may be waiting for the very room that a scale-down makes.
        let is_stuck = |other: &Endpoint| {
            !unit.set.is_ordered && !has_served(other) && !unit.is_old(other) && unit.is_old(pod)
        };
        let ready = unit.staying().filter(|pod| pod.is_ready()).count() as u64;
        let stuck = unit.staying().filter(|pod| !pod.is_ready() && is_stuck(pod)).count() as u64;
        (ready == 0 || ready + stuck < unit.wanted).then(|| {
            let wanted = unit.wanted;
            format!("{} goes once the pods that stay are ready; {ready} of {wanted} are", drain.pod)
        })
    }
}

/// A made-up pod for the member that a scale-down removes next, if that member has no pod. The member
/// may still hold data, and this lets a `service` hook be called about it. `id` is the StatefulSet's.
pub fn stand_in(unit: UnitSnapshot<'_>, id: &Id) -> Option<Endpoint> {
    let is_shrinking =
        unit.wanted < unit.set.replicas && unit.spec.drains_on(DrainCause::ScaleDown);
    if !is_shrinking || unit.top().is_some_and(|pod| pod.is_active()) {
        return None;
    }
    let name = format!("{}-{}", id.name, unit.set.first_ordinal + unit.set.replicas - 1);
    // The newest revision keeps the stand-in from being taken for a pod to update.
    let labels = [("controller-revision-hash".into(), unit.set.update_revision.clone())];
    let pod = Pod {
        id: Id::new(&id.namespace, &name),
        uid: format!("no-{name}"),
        labels: Labels::from(labels).into(),
        ..Pod::default()
    };
    Some(Endpoint {
        pod,
        ip: unit.top().and_then(|pod| pod.ip),
        host: Some(format!("{name}.{}", headless_name(&id.name))),
        ..Endpoint::default()
    })
}

/// The members for which no pod has ever run, once the StatefulSet has this many `replicas`.
///
/// We can be sure of that only for members that we added ourselves: those that are `known` from the
/// status, and those that the new size adds.
pub fn never_started(known: &[i32], set: &Set, pods: &[&Endpoint], replicas: u64) -> Vec<i32> {
    let started = pods.iter().filter(|pod| pod.has_started).filter_map(|pod| pod.ordinal());
    let started: Vec<_> = started.map(|n| to_i32(n.saturating_sub(set.first_ordinal))).collect();
    let kept = known.iter().copied().filter(|index| *index < to_i32(set.replicas.min(replicas)));
    let all = kept.chain((set.replicas..replicas).map(to_i32));
    all.filter(|index| !started.contains(index)).collect()
}
