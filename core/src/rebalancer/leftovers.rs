//! What to do with a pod that a move has marked, once no Rebalancer looks after the pod.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    clock::Clock,
    objects::{Id, Pod},
    placement::PodChange,
    timers::RECORD_LIFETIME,
};

/// A Rebalancer that is in mid-move reconciles many times within this, also after a restart.
const CLAIM_LIFETIME: Duration = Duration::from_secs(20);

/// Whether a pod has a mark that must not outlast its move.
pub fn is_marked(pod: &Pod) -> bool {
    pod.replacement.is_some() || pod.detached.is_some() || (pod.retiring && pod.matched.is_some())
}

/// For each marked pod, when a Rebalancer last showed that it looks after the pod.
#[derive(Default)]
pub struct Claims(HashMap<Id, Instant>);

impl Claims {
    pub fn renew(&mut self, pods: impl Iterator<Item = Id>, now: Instant) {
        self.0.extend(pods.map(|id| (id, now)));
    }

    /// Of all the `marked` pods, those whose claim has run out. A pod that has no claim gets one
    /// when it is first seen.
    pub fn abandoned(&mut self, mut marked: Vec<Arc<Pod>>, clock: &impl Clock) -> Vec<Arc<Pod>> {
        let ids: HashSet<_> = marked.iter().map(|pod| &pod.id).collect();
        self.0.retain(|id, _| ids.contains(id));
        marked.retain(|pod| {
            // The ledger needs the mark of a replacement that has joined for as long as creates of its
            // ReplicaSet may be on their way.
            let has_joined = pod.replacement.is_some() && pod.replaces().is_none();
            let lifetime = if has_joined { RECORD_LIFETIME } else { CLAIM_LIFETIME };
            let since = *self.0.entry(pod.id.clone()).or_insert(clock.instant());
            clock.has_reached(since + lifetime)
        });
        marked
    }
}

#[derive(Debug, PartialEq)]
pub enum Cleanup {
    Change(PodChange),
    /// Delete a replacement, unless it has changed since it was seen.
    Discard,
}

/// How to clear away an abandoned pod's mark. `is_owner_short` says whether the pod's ReplicaSet has
/// fewer ready pods than it wants.
pub fn cleanup(pod: &Pod, is_owner_short: bool) -> Cleanup {
    match pod.replaces().and_then(|mark| mark.join(pod)) {
        // A disruption budget that counted the replacement may have let another pod go.
        Some(patch) if pod.is_ready() && is_owner_short => Cleanup::Change(PodChange::Join(patch)),
        Some(_) => Cleanup::Discard,
        None if pod.replacement.is_some() => Cleanup::Change(PodChange::Settle),
        None => Cleanup::Change(PodChange::Reinstate { cost: None }),
    }
}

/// The pods that a ReplicaSet should remove when it gets `count` detached pods back. It has made that
/// many others since they were detached, so these are its newest.
pub fn displaced(mut pods: Vec<Pod>, replica_set_uid: &str, count: usize) -> Vec<Pod> {
    pods.retain(|pod| pod.is_active() && pod.is_owned_by(replica_set_uid));
    pods.sort_by_key(|pod| Reverse((pod.retiring, pod.created)));
    pods.truncate(count);
    pods
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        objects::Replacement,
        testing::{FakeClock, at, pod},
    };

    fn replacement(name: &str, deployment: Option<&str>) -> Pod {
        let mark =
            Replacement { deployment_uid: deployment.map(String::from), ..Replacement::default() };
        Pod { replacement: Some(Box::new(mark)), ready_since: Some(at(0)), ..pod(name, "a") }
    }

    #[test]
    fn a_claim_runs_out_unless_it_is_renewed_and_later_for_a_pod_that_has_joined() {
        let pods = [replacement("waiting", Some("web")), replacement("joined", None)].map(Arc::new);
        let (mut claims, clock) = (Claims::default(), FakeClock::new());
        let abandoned = [0.0, 20.0, 15.0]
            .map(|wait| claims.abandoned(pods.to_vec(), clock.advance(wait)).len());
        assert_eq!(abandoned, [0, 1, 2]);
        claims.renew(pods.iter().map(|pod| pod.id.clone()), clock.instant());
        assert!(claims.abandoned(pods.to_vec(), &clock).is_empty());
    }

    #[test]
    fn a_replacement_joins_only_if_it_serves_in_place_of_a_missing_pod() {
        let waiting = replacement("new", Some("web"));
        assert!(matches!(cleanup(&waiting, true), Cleanup::Change(PodChange::Join(_))));
        assert_eq!(cleanup(&waiting, false), Cleanup::Discard);
        assert_eq!(cleanup(&Pod { ready_since: None, ..waiting }, true), Cleanup::Discard);
        assert_eq!(cleanup(&replacement("new", None), true), Cleanup::Change(PodChange::Settle));
    }
}
