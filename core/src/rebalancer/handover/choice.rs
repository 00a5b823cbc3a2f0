//! Which pod of a handover's source goes next.

use std::collections::HashSet;

use jiff::Timestamp;

use crate::{
    objects::{Pod, Target, Workload},
    placement::cost,
    rebalancer::{Ready, RebalancerReason::*},
};

/// One workload of a handover with its pods, including those that are terminating.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub target: &'a Target,
    pub workload: &'a Workload,
    pub pods: &'a [&'a Pod],
}

impl<'a> Side<'a> {
    pub fn active(&self) -> impl Iterator<Item = &'a Pod> + Clone + use<'a> {
        self.pods.iter().copied().filter(|pod| pod.is_active())
    }

    /// Whether the workload has exactly as many pods as it wants, all of one owner.
    pub fn is_settled(&self) -> bool {
        let owner = self.active().next().map(|pod| &pod.owner);
        self.workload.settled
            && self.active().count() as u64 == self.workload.size
            && self.pods.iter().all(|pod| !pod.terminating)
            && self.active().all(|pod| Some(&pod.owner) == owner)
    }

    /// The other pods that also have the lowest deletion cost, and that the owner could therefore
    /// remove in place of `pod`.
    pub fn rivals_of(&self, pod: &Pod) -> Vec<&'a Pod> {
        let is_as_cheap = |other: &Pod| other.cost.is_some_and(|cost| cost <= cost::LOWEST);
        self.active().filter(|other| other.uid != pod.uid && is_as_cheap(other)).collect()
    }

    fn is_available(&self) -> bool {
        let revisions: HashSet<_> =
            self.active().map(|pod| pod.labels.get("controller-revision-hash")).collect();
        // During a rollout the workload's pods are about to go, and cannot take over any work.
        let is_steady = self.is_settled() && revisions.len() == 1 && !self.workload.deleting;
        is_steady && self.active().all(Pod::is_ready)
    }
}

/// The pod to remove next. It must be a pod that its owner will really remove, once it has the lowest
/// deletion cost and `from` is lowered by one. Among equals, the pod whose UID is `draining` is chosen.
pub fn choose<'a>(
    from: Side<'a>,
    to: Side<'_>,
    draining: Option<&str>,
    now: Timestamp,
) -> Result<&'a Pod, Ready> {
    if !from.is_settled() {
        let why = format!("Waiting for {} to settle", from.target);
        return Err(Ready::yes(WorkloadChanging, why));
    }
    let next = if from.target.kind.is_ordinal() {
        from.active().max_by_key(|pod| pod.ordinal())
    } else {
        from.active().min_by_key(|pod| {
            (
                cost::health(pod),
                pod.protection.applies_at(now),
                draining != Some(&pod.uid),
                cost::expendability(pod),
            )
        })
    };
    let next =
        next.ok_or_else(|| Ready::yes(Completed, format!("{} has no pod left", from.target)))?;
    if next.protection.applies_at(now) {
        let why = format!("Pod {} goes next, and asks not to be evicted", next.id.name);
        return Err(Ready::no(PodsLeftAlone, why));
    }
    let mut others = from.active().filter(|pod| from.workload.ordered && pod.uid != next.uid);
    if let Some(down) = others.find(|pod| !pod.is_ready()) {
        let why = format!("{} removes no pod while {} is not ready", from.target, down.id.name);
        return Err(Ready::yes(PodsUnavailable, why));
    }
    if !to.is_available() {
        let why =
            format!("Waiting for {} to have all its pods, ready and of one revision", to.target);
        return Err(Ready::yes(DestinationUnavailable, why));
    }
    Ok(next)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        objects::Kind,
        testing::{at, owner, pod},
    };

    fn next(kind: Kind, ready: [bool; 3], to_size: u64, draining: Option<&str>) -> String {
        let pods = [0, 1, 2].map(|i| Pod {
            uid: i.to_string(),
            cost: Some(i as i32),
            ready_since: ready[i].then(|| at(0)),
            ..pod(&format!("p-{i}"), "a")
        });
        let (target, new) = (
            &Target { kind, name: "old".into() },
            Pod { ready_since: Some(at(0)), ..pod("q", "a") },
        );
        let (from, to) = (owner(3), owner(to_size));
        let pods = pods.each_ref();
        choose(
            Side { target, workload: &from, pods: &pods },
            Side { target, workload: &to, pods: &[&new] },
            draining,
            at(0),
        )
        .map_or_else(|why| why.reason.to_string(), |pod| pod.id.name.clone())
    }

    #[test]
    fn the_choice_is_the_one_that_the_owner_would_make() {
        assert_eq!(next(Kind::StatefulSet, [false, true, true], 1, None), "p-2");
        assert_eq!(next(Kind::Deployment, [true; 3], 1, None), "p-0");
        assert_eq!(next(Kind::Deployment, [true; 3], 1, Some("2")), "p-2");
        assert_eq!(
            next(Kind::Deployment, [true, false, true], 1, Some("2")),
            "p-1",
            "an unready pod goes whatever it costs"
        );
        assert_eq!(next(Kind::Deployment, [true; 3], 2, None), "DestinationUnavailable");
        assert_eq!(
            next(Kind::Deployment, [true; 3], 0, None),
            "DestinationUnavailable",
            "it has a pod too many"
        );
    }
}
