//! One unit's StatefulSet: its phase, and which pod is drained next.

use jiff::Timestamp;
use serde_json::Value;

use super::{StatefulGridSpec, UnitPhase};
use crate::{
    drain::{Drain, DrainCause, DrainPhase},
    objects::Endpoint,
};

/// The fields of a StatefulSet that the grid's decisions read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Set {
    pub replicas: u64,
    pub first_ordinal: u64,
    /// Whether the StatefulSet's status, and so each count below, describes its current spec.
    pub is_observed: bool,
    /// The number of pods, including those that are terminating.
    pub pods: u64,
    pub ready: u64,
    /// The number of pods that have been ready for `minReadySeconds`.
    pub available: u64,
    pub updated: u64,
    pub update_revision: String,
    /// The revision that a rolling update started from.
    pub current_revision: String,
    /// Whether the StatefulSet creates or deletes no pod while a lower one is not ready.
    pub is_ordered: bool,
}

impl Set {
    pub fn of(manifest: &Value) -> Self {
        let count = |pointer| manifest.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        let revision = |field: &str| manifest["status"][field].as_str().unwrap_or_default().into();
        Self {
            replicas: count("/spec/replicas"),
            first_ordinal: count("/spec/ordinals/start"),
            is_observed: count("/status/observedGeneration") >= count("/metadata/generation"),
            pods: count("/status/replicas"),
            ready: count("/status/readyReplicas"),
            available: count("/status/availableReplicas"),
            updated: count("/status/updatedReplicas"),
            is_ordered: manifest["spec"]["podManagementPolicy"] != "Parallel",
            update_revision: revision("updateRevision"),
            current_revision: revision("currentRevision"),
        }
    }

    pub fn phase(&self, wanted: u64) -> UnitPhase {
        if self.replicas != wanted || self.pods != wanted && self.updated == self.pods {
            UnitPhase::Scaling
        } else if !self.is_observed || self.updated != self.pods {
            UnitPhase::Updating
        } else if self.ready != wanted {
            UnitPhase::Unready
        } else {
            UnitPhase::Ready
        }
    }
}

/// A unit that exists.
#[derive(Clone, Copy)]
pub struct UnitSnapshot<'a> {
    pub spec: &'a StatefulGridSpec,
    pub set: &'a Set,
    /// How many pods the unit should have.
    pub wanted: u64,
    /// Whether this reconcile has applied the StatefulSet, and pods of its template can start. Only
    /// then are old pods replaced.
    pub is_updating: bool,
    /// The unit's pods. Empty unless the grid [needs them](super::Inventory::needs_pods).
    pub pods: &'a [&'a Endpoint],
}

impl<'a> UnitSnapshot<'a> {
    /// The size to give the StatefulSet now. With a hook, the size drops by one each time that the
    /// highest pod has been drained.
    pub fn replicas(&self, drain: Option<&Drain>) -> u64 {
        if self.wanted >= self.set.replicas || !self.spec.drains_on(DrainCause::ScaleDown) {
            return self.wanted;
        }
        let is_drained = |pod: &Endpoint| {
            drain.is_some_and(|drain| {
                // The cause matters, since an update skips the drain of a pod that was never ready.
                (drain.cause, drain.phase) == (Some(DrainCause::ScaleDown), DrainPhase::Removing)
                    && drain.uid == pod.uid
                    && drain.is_of_run(pod)
            })
        };
        self.set.replicas - u64::from(self.top().is_some_and(is_drained))
    }

    pub fn staying(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.pods.iter().copied().filter(|pod| pod.is_active() && self.index(pod) < self.wanted)
    }

    /// The next drain. If a pod has started under one of the `drained` names, its undo comes first.
    pub fn start(&self, drained: &[String], now: Timestamp) -> Option<Drain> {
        let begin = |pod: &Endpoint, phase, cause| Drain { cause, ..Drain::new(pod, phase, now) };
        if let Some(back) =
            self.staying().find(|pod| pod.has_started && drained.contains(&pod.id.name))
        {
            return Some(begin(back, DrainPhase::Undoing, None));
        }
        if self.wanted < self.set.replicas {
            let top = self
                .top()
                .filter(|pod| pod.is_active() && self.spec.drains_on(DrainCause::ScaleDown));
            return top.map(|pod| begin(pod, DrainPhase::Draining, Some(DrainCause::ScaleDown)));
        }
        let old = self.pods.iter().filter(|pod| self.set.is_observed && self.may_update(pod));
        let next = old.max_by_key(|pod| (!pod.is_ready(), pod.ordinal()))?;
        Some(update(next, now))
    }

    pub fn is_wanted(&self, drain: &Drain) -> bool {
        let Some(pod) = self.pods.iter().find(|pod| pod.uid == drain.uid) else { return false };
        match drain.cause {
            Some(DrainCause::ScaleDown) => {
                self.index(pod) >= self.wanted && self.index(pod) + 1 >= self.set.replicas
            }
            Some(DrainCause::Update) => !self.set.is_observed || self.may_update(pod),
            None => false,
        }
    }

    /// Whether the drain's pod is gone for good, or has a replacement that is ready.
    pub fn is_replaced(&self, drain: &Drain) -> bool {
        let ordinal = drain.pod.rsplit('-').next().and_then(|digits| digits.parse::<u64>().ok());
        let index = ordinal.and_then(|ordinal| ordinal.checked_sub(self.set.first_ordinal));
        match self.pods.iter().find(|pod| pod.id.name == drain.pod) {
            // The replacement may be waiting for the very room that a scale-down makes.
            pod if drain.cause == Some(DrainCause::Update) && self.wanted < self.set.replicas => {
                pod.is_none_or(|pod| pod.uid != drain.uid)
            }
            None => {
                index.is_none_or(|index| index >= self.set.replicas.min(self.wanted))
                    && self.set.is_observed
                    && self.set.pods <= self.set.replicas
            }
            Some(pod) => pod.uid != drain.uid && (pod.is_ready() || self.index(pod) >= self.wanted),
        }
    }

    /// If the pod of an update is stuck unready and the template has changed again, returns the drain
    /// that updates that pod in place of this `drain`.
    pub fn successor(&self, drain: &Drain, now: Timestamp) -> Option<Drain> {
        let pod = self.pods.iter().find(|pod| pod.id.name == drain.pod && !pod.is_ready())?;
        let is_stuck = match drain.phase {
            DrainPhase::AwaitingReplacement => pod.uid != drain.uid,
            phase => phase == DrainPhase::Draining && pod.was_never_ready,
        };
        let is_update = drain.cause == Some(DrainCause::Update) && self.set.is_observed;
        (is_stuck && is_update && self.may_update(pod)).then(|| update(pod, now))
    }

    /// An old pod that is unready can always be updated. An old pod that is ready can be updated only
    /// while all pods are available.
    pub(super) fn may_update(&self, pod: &Endpoint) -> bool {
        let is_whole = [self.pods.len() as u64, self.set.available] == [self.set.replicas; 2]
            && self.pods.iter().all(|pod| pod.is_ready());
        let is_ours = self.is_updating && self.spec.drains_on(DrainCause::Update);
        is_ours && pod.is_active() && self.is_old(pod) && (is_whole || !pod.is_ready())
    }

    pub(super) fn is_old(&self, pod: &Endpoint) -> bool {
        pod.labels.get("controller-revision-hash") != Some(&self.set.update_revision)
    }

    pub(super) fn top(&self) -> Option<&'a Endpoint> {
        self.pods.iter().copied().find(|pod| self.index(pod) + 1 == self.set.replicas)
    }

    pub(super) fn index(&self, pod: &Endpoint) -> u64 {
        pod.ordinal().unwrap_or(0).saturating_sub(self.set.first_ordinal)
    }
}

/// The drain that updates a pod. A pod that was never ready has taken no work and could not answer a
/// hook, so its drain starts at `Removing`. Its name and its claims stay, so no data is lost.
pub(super) fn update(pod: &Endpoint, now: Timestamp) -> Drain {
    let mut drain =
        Drain { cause: Some(DrainCause::Update), ..Drain::new(pod, DrainPhase::Draining, now) };
    if pod.was_never_ready {
        drain.enter(DrainPhase::Drained, Some(pod), now);
        drain.phase = DrainPhase::Removing;
    }
    drain
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::{
        objects::Pod,
        testing::{at, pod},
    };

    #[test]
    fn a_unit_is_ready_only_by_a_status_of_its_present_spec() {
        let ready =
            Set { replicas: 2, is_observed: true, pods: 2, ready: 2, updated: 2, ..Set::default() };
        let phases = [
            ready.clone(),
            Set { is_observed: false, ..ready.clone() },
            Set { updated: 1, ..ready.clone() },
            Set { ready: 1, ..ready.clone() },
            Set { pods: 3, updated: 3, ..ready.clone() },
            Set { replicas: 3, ..ready },
        ];
        use UnitPhase::*;
        assert_eq!(
            phases.map(|set| set.phase(2)),
            [Ready, Updating, Updating, Unready, Scaling, Scaling]
        );
        assert_eq!(Set { is_observed: true, ..Set::default() }.phase(0), Ready);
    }

    /// Pods by ordinal: `n` is new and `o` is old, in upper case if it is ready.
    fn next(pods: &str, wanted: u64) -> Option<(String, Option<DrainCause>)> {
        let endpoint = |(i, state): (usize, char)| {
            let labels = crate::objects::Labels::from([(
                "controller-revision-hash".into(),
                state.to_ascii_lowercase().into(),
            )])
            .into();
            let pod = Pod {
                labels,
                ready_since: state.is_uppercase().then(|| at(0)),
                ..pod(&format!("p-{i}"), "")
            };
            Endpoint { pod, ..Endpoint::default() }
        };
        let pods: Vec<_> = pods.chars().enumerate().map(endpoint).collect();
        let spec = StatefulGridSpec { drain: Some(Default::default()), ..Default::default() };
        let set = Set {
            replicas: 3,
            available: 3,
            is_observed: true,
            update_revision: "n".into(),
            ..Set::default()
        };
        let unit = UnitSnapshot {
            spec: &spec,
            set: &set,
            wanted,
            is_updating: true,
            pods: &Vec::from_iter(&pods),
        };
        assert_eq!(unit.replicas(None), wanted.max(3), "nothing shrinks undrained");
        let warming = UnitSnapshot { set: &Set { available: 2, ..set.clone() }, wanted: 3, ..unit };
        assert!(
            pods.iter().any(|pod| !pod.is_ready()) || warming.start(&[], at(0)).is_none(),
            "minReadySeconds holds"
        );
        unit.start(&[], at(0)).map(|drain| (drain.pod, drain.cause))
    }

    #[test]
    fn the_highest_ordinal_goes_first_unless_an_old_pod_is_unready() {
        let update = |pod: &str| Some((pod.into(), Some(DrainCause::Update)));
        assert_eq!(next("OOO", 1), Some(("p-2".into(), Some(DrainCause::ScaleDown))));
        assert_eq!(
            [next("OON", 3), next("oON", 3), next("OOn", 3), next("OO", 3), next("NNN", 3)],
            [update("p-1"), update("p-0"), None, None, None]
        );
    }
}
