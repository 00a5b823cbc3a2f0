//! The pods that a Deployment made before its spread arrived.
//!
//! Helm, Argo CD and Flux send a Deployment before its spread. Those of its first pods that are out of
//! place are therefore replaced by a surge, also without a Rebalancer. A replacement is placed, and so
//! is no first pod. That is why each pod is replaced only once, and why nothing has to be stored.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::RebalancerSpec;
use crate::{
    objects::{Kind, Pod},
    placement::TargetView,
    spread::Spread,
};

pub const DEFAULT_FIRST_PODS_SECONDS: u32 = 60;
/// Pods that have served for this long are no longer moved unasked.
const TERM: SignedDuration = SignedDuration::from_hours(1);
/// Long enough for a Rebalancer that comes with the spread to take the work over.
const CALM_SECONDS: i32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FirstPods {
    made_by: Timestamp,
    /// When the moves are given up.
    pub ends: Timestamp,
}

impl FirstPods {
    /// `None` unless the spread arrived within `grace` of its Deployment, and a first pod is left. A
    /// `grace` of zero turns these moves off.
    pub fn of(
        spread: &Spread,
        view: &TargetView,
        grace: SignedDuration,
        now: Timestamp,
    ) -> Option<Self> {
        let (layout, target) = (spread.in_force()?, view.target.as_ref()?);
        let arrived = spread.created.max(target.created);
        let first = Self { made_by: arrived + grace, ends: arrived + TERM };
        let is_due = layout.target.kind == Kind::Deployment
            && !grace.is_zero()
            && arrived.duration_since(target.created) <= grace
            && now < first.ends;
        (is_due && view.pods().any(|pod| pod.is_active() && first.include(&spread.id.name, pod)))
            .then_some(first)
    }

    /// Whether the pod is early, and was not placed by this spread. A policy's spread may have placed
    /// it before the team's own arrived.
    pub fn include(self, spread: &str, pod: &Pod) -> bool {
        let is_foreign = pod.is_adopted || pod.ruled_by().is_some_and(|name| name != spread);
        (is_foreign || pod.own_record_key().is_none()) && pod.created <= self.made_by
    }

    /// The Rebalancer that would make the same moves. The Deployment's `maxSurge` bounds its waves.
    pub fn spec(spread: &str) -> RebalancerSpec {
        RebalancerSpec {
            workload_spread: Some(spread.into()),
            min_ready_seconds: Some(CALM_SECONDS),
            max_moves: Some(IntOrString::String("100%".into())),
            ..RebalancerSpec::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::marks::Matched,
        objects::Workload,
        testing::{at, owner, pod, spread},
    };

    fn unplaced(second: i64) -> Pod {
        Pod { matched: None, created: at(second), ..pod("p", "a") }
    }

    /// The Deployment was created at second 0.
    fn are_due(arrival: i64, grace: i64, now: i64, pod: Pod) -> bool {
        let target = Some(Workload { created: at(0), ..owner(1) }.into());
        let view = TargetView { target, pods: vec![pod.into()], ..TargetView::default() };
        let spread = Spread { created: at(arrival), ..spread("1 -") };
        FirstPods::of(&spread, &view, SignedDuration::from_secs(grace), at(now)).is_some()
    }

    #[test]
    fn only_a_spread_that_came_with_its_deployment_moves_pods_and_only_for_an_hour() {
        assert!(are_due(60, 60, 3659, unplaced(0)));
        assert!(!are_due(61, 60, 61, unplaced(0)));
        assert!(!are_due(60, 60, 3660, unplaced(0)));
        assert!(!are_due(0, 0, 0, unplaced(0)));
    }

    #[test]
    fn a_pod_that_another_spread_placed_is_a_first_pod() {
        let mark = Matched { name: "other".into(), subset: "a".into(), uid: Some("key".into()) };
        assert!(are_due(1, 60, 99, Pod { matched: Some(mark), ..unplaced(0) }));
        let adopted = Pod { record: Some("key".into()), is_adopted: true, ..unplaced(0) };
        assert!(are_due(1, 60, 99, adopted));
    }

    #[test]
    fn a_pod_that_was_placed_or_that_came_later_is_no_first_pod() {
        assert!(!are_due(1, 60, 99, Pod { record: Some("key".into()), ..unplaced(0) }));
        assert!(!are_due(1, 60, 99, unplaced(62)));
    }
}
