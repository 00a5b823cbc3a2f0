//! What becomes of a pod that its subset does not take.

use jiff::SignedDuration;

use crate::api::{StrategyType, WorkloadSpreadSpec};

/// Long enough for an autoscaler to add a node.
const DEFAULT_WAIT_SECONDS: i32 = 180;
pub const DEFAULT_WAIT: SignedDuration = SignedDuration::from_secs(DEFAULT_WAIT_SECONDS as i64);
/// Kruise closes a subset for this long, and has no setting for it.
const DEFAULT_UNSCHEDULABLE_SECONDS: i32 = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    pub on_failure: OnFailure,
    /// How long a pod may be unschedulable before its subset counts as having failed the pod.
    pub wait: SignedDuration,
    /// How long a subset stays closed before one pod may probe it. Other events can allow a probe
    /// earlier.
    pub probe_after: SignedDuration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnFailure {
    /// The pod waits. The spread's author put placement first, by writing `Fixed` or a wait of 0.
    Wait,
    /// The pod moves only while the workload has no available pod. This applies when the spec
    /// chooses no strategy.
    MoveIfUnavailable,
    /// The pod moves to another subset. This applies when the spread is `Adaptive` or names a
    /// fallback.
    Move,
    /// The pod moves, and starts unplaced if no subset takes it. This applies when a SpreadPolicy
    /// manages the spread, because the workload's team never asked for a spread.
    MoveOrUnplace,
}

impl Strategy {
    pub(super) fn of(spec: &WorkloadSpreadSpec) -> Self {
        let written = spec.schedule_strategy.clone().unwrap_or_default();
        let adaptive = written.adaptive.unwrap_or_default();
        let wait = adaptive.reschedule_critical_seconds.unwrap_or(DEFAULT_WAIT_SECONDS);
        let probe_after = adaptive.unschedulable_seconds.unwrap_or(DEFAULT_UNSCHEDULABLE_SECONDS);
        let names_fallback =
            spec.subsets.iter().any(|subset| subset.fallback.iter().flatten().next().is_some());
        let on_failure = match written.type_ {
            Some(StrategyType::Fixed) => OnFailure::Wait,
            _ if wait <= 0 => OnFailure::Wait,
            Some(StrategyType::Adaptive) => OnFailure::Move,
            _ if names_fallback => OnFailure::Move,
            _ => OnFailure::MoveIfUnavailable,
        };
        Self {
            on_failure,
            wait: SignedDuration::from_secs(wait.into()),
            probe_after: SignedDuration::from_secs(probe_after.into()),
        }
    }

    /// The strategy that the same spec has in a spread that a SpreadPolicy keeps.
    pub(crate) fn in_policy(self) -> Self {
        if self.always_waits() {
            self
        } else {
            Self { on_failure: OnFailure::MoveOrUnplace, ..self }
        }
    }

    /// Whether no subset ever closes by itself.
    pub(crate) fn always_waits(self) -> bool {
        self.on_failure == OnFailure::Wait
    }

    /// Whether a subset that fails a pod closes, however many of the workload's pods are available.
    pub(crate) fn always_moves(self) -> bool {
        matches!(self.on_failure, OnFailure::Move | OnFailure::MoveOrUnplace)
    }

    /// Whether a subset that fails a pod closes now.
    pub fn moves(self, has_available_pod: bool) -> bool {
        self.always_moves() || !(self.always_waits() || has_available_pod)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{OnFailure::*, *};
    use crate::testing::spec;

    #[test]
    fn only_an_owner_who_says_so_waits_for_ever() {
        let seconds = |wait: i32| json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": wait}});
        for (written, fallback, own, in_policy, wait) in [
            (json!(null), json!(null), MoveIfUnavailable, MoveOrUnplace, 180),
            (json!({"type": ""}), json!([]), MoveIfUnavailable, MoveOrUnplace, 180),
            (json!(null), json!(["b"]), Move, MoveOrUnplace, 180),
            (json!({"type": "Adaptive"}), json!(null), Move, MoveOrUnplace, 180),
            (seconds(5), json!(null), Move, MoveOrUnplace, 5),
            (seconds(0), json!(["b"]), Wait, Wait, 0),
            (json!({"type": "Fixed"}), json!(["b"]), Wait, Wait, 180),
        ] {
            let mut spec = spec(json!([{"name": "a", "fallback": fallback}, {"name": "b"}]));
            spec["scheduleStrategy"] = written;
            let found = Strategy::of(&from_value(spec.clone()).unwrap());
            assert_eq!(
                (found.on_failure, found.in_policy().on_failure, found.wait.as_secs()),
                (own, in_policy, wait),
                "{spec}"
            );
        }
    }
}
