//! What becomes of a unit's members next, so that no data is lost and the rest can carry them.
//!
//! A member is an ordinal. It outlives its pods, and so does its data.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{Set, StatefulGridSpec, UnitSnapshot, headless_name, unit::update};
use crate::{
    api::to_i32,
    condition::name_list,
    drain::{Drain, DrainCause, DrainPhase},
    objects::{Endpoint, Id, Pod},
};

/// How long a pod of the template that works may be down before it is updated out of turn.
const RECOVERY: SignedDuration = SignedDuration::from_secs(30);

/// A unit, with what the rest of its grid and its past say.
#[derive(Clone, Copy)]
pub struct UnitMembers<'a> {
    /// Its pods include any [`stand_in`].
    pub unit: UnitSnapshot<'a>,
    /// As [`never_started`] returned them.
    pub never_started: &'a [i32],
    /// Why the other units cannot take over all of its work, if they cannot.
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

    /// The update of an old pod that stays and is down. All else may be waiting for that pod.
    fn repair(&self) -> Option<Drain> {
        let unit = &self.unit;
        let down = unit.staying().filter(|pod| !pod.is_ready() && unit.may_update(pod));
        if !unit.set.is_observed {
            return None;
        }
        // An ordered StatefulSet makes no pod above one that is down.
        let next = match unit.set.is_ordered {
            true => down.min_by_key(|pod| pod.ordinal()),
            false => down.max_by_key(|pod| pod.ordinal()),
        };
        next.map(|pod| update(pod, self.now))
    }

    /// The drain that takes this one's place, since its member has another pod by now, or none.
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

    /// Whether the size no longer includes the drain's pod, so that there is no way back.
    pub fn is_scaled_away(&self, drain: &Drain) -> bool {
        let ordinal = drain.pod.rsplit('-').next().and_then(|number| number.parse::<u64>().ok());
        ordinal >= Some(self.unit.set.first_ordinal + self.unit.set.replicas)
    }

    /// A pod on a node that is lost terminates for ever, so it counts as gone once it is overdue.
    pub fn is_replaced(&self, drain: &Drain) -> bool {
        if !self.is_scaled_away(drain) {
            return self.unit.is_replaced(drain);
        }
        let pod = self.unit.pods.iter().find(|pod| pod.uid == drain.uid);
        self.unit.set.is_observed
            && pod.is_none_or(|pod| pod.gone_by.is_some_and(|time| time < self.now))
    }

    /// An old pod that is down, on which a rolling update would wait for ever.
    pub fn in_the_way(&self) -> Option<&'a Endpoint> {
        self.blockers().filter(|pod| !self.may_recover(pod)).min_by_key(|pod| pod.ordinal())
    }

    /// Whether one will be [in the way](Self::in_the_way) unless it recovers.
    pub fn is_waiting_for_recovery(&self) -> bool {
        self.blockers().next().is_some()
    }

    fn blockers(&self) -> impl Iterator<Item = &'a Endpoint> {
        let UnitSnapshot { spec, set, pods, is_updating, .. } = self.unit;
        let strategy = &spec.template["updateStrategy"];
        let is_rolling = !(spec.drains_on(DrainCause::Update) || strategy["type"] == "OnDelete");
        // The pods of a site that is cut off look down, and may be serving. One that is deleted
        // terminates for as long as that lasts, which spares the rest.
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

    /// Without a hook, a unit that serves stays as it is until others can take over.
    fn is_kept_whole(&self) -> bool {
        let UnitSnapshot { spec, set, wanted, .. } = self.unit;
        let has_hook = spec.drains_on(DrainCause::ScaleDown);
        wanted == 0 && set.ready > 0 && self.takeover_obstacle.is_some() && !has_hook
    }

    /// Why the rest could not carry the work of the pod that a scale-down takes out.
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

/// Stands for the member that is to go next while it has no pod, so that a `service` hook hears of
/// it. `id` is the StatefulSet's.
pub fn stand_in(unit: UnitSnapshot<'_>, id: &Id) -> Option<Endpoint> {
    let is_shrinking =
        unit.wanted < unit.set.replicas && unit.spec.drains_on(DrainCause::ScaleDown);
    if !is_shrinking || unit.top().is_some_and(|pod| pod.is_active()) {
        return None;
    }
    let name = format!("{}-{}", id.name, unit.set.first_ordinal + unit.set.replicas - 1);
    // There is nothing to update in it.
    let labels = [("controller-revision-hash".into(), unit.set.update_revision.clone())];
    let pod = Pod {
        id: Id::new(&id.namespace, &name),
        uid: format!("no-{name}"),
        labels: Arc::new(labels.into()),
        ..Pod::default()
    };
    Some(Endpoint {
        pod,
        ip: unit.top().and_then(|pod| pod.ip),
        host: Some(format!("{name}.{}", headless_name(&id.name))),
        ..Endpoint::default()
    })
}

/// The members of which no pod has ever run, now that the StatefulSet is given this size.
///
/// Only those that we added ourselves are known to be such.
pub fn never_started(known: &[i32], set: &Set, pods: &[&Endpoint], replicas: u64) -> Vec<i32> {
    let started = pods.iter().filter(|pod| pod.has_started).filter_map(|pod| pod.ordinal());
    let started: Vec<_> = started.map(|n| to_i32(n.saturating_sub(set.first_ordinal))).collect();
    let kept = known.iter().copied().filter(|index| *index < to_i32(set.replicas.min(replicas)));
    let all = kept.chain((set.replicas..replicas).map(to_i32));
    all.filter(|index| !started.contains(index)).collect()
}

/// Why a unit cannot hand all of its work to the wanted ones, each given with its ready pods and
/// its size. Among discovered units one that serves is enough, since some site is always down.
pub fn takeover_obstacle(spec: &StatefulGridSpec, units: &[(&str, u64, u64)]) -> Option<String> {
    let short = units.iter().filter(|(_, ready, size)| ready < size).map(|(name, ..)| *name);
    let any_serves = units.iter().any(|(_, ready, size)| *ready.min(size) > 0);
    let names = name_list(short);
    (!(names.is_empty() || (spec.node_label.is_some() && any_serves)))
        .then(|| format!("it goes once the units that stay are ready, which {names} is not"))
}
