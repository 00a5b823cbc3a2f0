//! What the pods, the nodes and the ReplicaSet say about a surge's moves.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{PodWrite, forbidden};
use crate::{
    objects::{Nodes, Phase, Pod, Workload},
    placement::{TemplateFit, cost},
    rebalancer::{
        Evacuation, Mobility, SpreadSnapshot, Surge, SurgeMove, SurgePhase, evacuation::Demand,
        restore::is_failing,
    },
};

#[derive(Clone, Copy)]
pub struct Facts<'a, 'pod> {
    /// `None` if the spread or its target is gone, or the Rebalancer is to stop.
    pub snapshot: Option<(SpreadSnapshot<'a, 'pod>, &'a TemplateFit)>,
    /// Whether moves for the shape may go on.
    pub surges: bool,
    /// Whether any move under way is to even out the domains.
    pub is_evening_out: bool,
    /// `None` if evacuations may not go on.
    pub demand: Option<Demand<'a>>,
    pub replica_set: Option<&'a Workload>,
    /// The active pods of the moves and of the ReplicaSet.
    pub pods: &'a [&'pod Pod],
    pub nodes: &'a Nodes<'a>,
    /// The taints that give notice of a node's end.
    pub notices: &'a [String],
    pub mobility: Mobility,
    /// Whether a HorizontalPodAutoscaler may count the extra pod. The old pod and its replacement
    /// should then both be ready for as short a time as possible.
    pub is_autoscaled: bool,
    /// How long a pod may wait for a node before that is a failure.
    pub node_wait: SignedDuration,
    pub now: Timestamp,
}

/// Whether the replacement of a drained pod may join the ReplicaSet.
#[derive(Debug, PartialEq)]
pub enum Swap<'pod> {
    Now {
        old: &'pod Pod,
        new: &'pod Pod,
    },
    /// The replacement has joined already, or another move must end first.
    Later,
    /// The ReplicaSet would remove the wrong pod. This counts like a disruption budget's refusal.
    Blocked(String),
}

impl<'a, 'pod> Facts<'a, 'pod> {
    pub(crate) fn old_pod(&self, of: &SurgeMove) -> Option<&'pod Pod> {
        self.pods.iter().copied().find(|pod| pod.uid == of.uid)
    }

    /// The replacement, before and after it has joined.
    pub fn new_pod(&self, of: &SurgeMove) -> Option<&'pod Pod> {
        let is_it =
            |pod: &&Pod| pod.replacement.is_some() && Some(&pod.id.name) == of.replacement.as_ref();
        self.pods.iter().copied().find(is_it)
    }

    /// Whether the replacement of this move is to join now.
    pub fn swap(&self, surge: &Surge, one: &SurgeMove) -> Swap<'pod> {
        let both = self.old_pod(one).zip(self.new_pod(one));
        let both =
            both.filter(|(_, new)| new.replaces().is_some() && one.phase == SurgePhase::Leaving);
        // If another pod has the lowest cost too, the ReplicaSet could remove that pod in place of this
        // move's. So this move waits. But if both pods have the lowest cost and both are to go, either
        // may go first.
        let is_retired = both.is_some_and(|(old, _)| old.retiring);
        let is_due = |other: &SurgeMove| {
            let has_joined = self.new_pod(other).is_some_and(|new| new.replaces().is_none());
            other.phase == SurgePhase::Leaving && (has_joined || is_retired)
        };
        let is_rival = |pod: &Pod| {
            pod.retiring && !surge.moves.iter().any(|other| other.uid == pod.uid && is_due(other))
        };
        match self.obstacle(one) {
            Some(why) if both.is_some() => Swap::Blocked(why),
            _ if self.members().any(is_rival) => Swap::Later,
            // The zones are counted right only once the last old pod has gone.
            _ if self.are_zones_binding() && !self.has_no_surplus() => Swap::Later,
            _ => both.map_or(Swap::Later, |(old, new)| Swap::Now { old, new }),
        }
    }

    /// What keeps a move from going on although its replacement is available, if anything does.
    pub fn obstacle(&self, one: &SurgeMove) -> Option<String> {
        let pod = self
            .unready_pod_at_risk(one)
            .filter(|_| self.new_pod(one).is_some_and(Pod::is_ready))?;
        Some(format!("the ReplicaSet would remove an unready pod in its place, {}", pod.id.name))
    }

    /// Whether each join must be seen to end before the next is decided.
    pub fn are_zones_binding(&self) -> bool {
        self.is_evening_out
            || self.snapshot.is_some_and(|(snapshot, _)| snapshot.zones.are_binding())
    }

    /// The pods that the ReplicaSet counts.
    pub(super) fn members(&self) -> impl Iterator<Item = &'pod Pod> {
        let is_member = |pod: &&Pod| {
            pod.replaces().is_none()
                && self.replica_set.is_some_and(|set| pod.is_owned_by(&set.uid))
        };
        self.pods.iter().copied().filter(is_member)
    }

    pub(super) fn has_no_surplus(&self) -> bool {
        self.replica_set.is_none_or(|set| set.settled && self.members().count() as u64 <= set.wants)
    }

    /// An unready pod that has something to lose, or that is in another subset than a move between
    /// domains. A ReplicaSet removes an unready pod before any ready pod, so a join would remove this
    /// pod in place of the old one.
    pub(super) fn unready_pod_at_risk(&self, one: &SurgeMove) -> Option<&'pod Pod> {
        let breaks_shape = |pod| one.domain().is_some() && self.subset_name(pod) != Some(&one.to);
        let mut unready = self.members().filter(|pod| pod.uid != one.uid && !pod.is_ready());
        unready.find(|&pod| self.has_much_to_lose(one, pod) || breaks_shape(pod))
    }

    fn has_much_to_lose(&self, one: &SurgeMove, pod: &Pod) -> bool {
        // Both times are in whole seconds, so a pod of the same second may be the older.
        let is_older = one.started_at.as_ref().is_none_or(|Time(started)| pod.created <= *started);
        is_older && pod.phase != Phase::Pending && self.mobility.loss(pod).is_some()
    }

    /// Has the replacement join if the ReplicaSet lacks a pod, or has only started a pod that is
    /// further from ready than the replacement. `joined` other replacements have taken over in this
    /// step.
    pub(super) fn take_over(
        &self,
        one: &SurgeMove,
        new: &'pod Pod,
        joined: usize,
    ) -> Option<PodWrite<'pod>> {
        let set = self.replica_set.filter(|set| !set.deleting && set.wants > 0)?;
        let mut members = Vec::from_iter(self.members());
        members.sort_by_key(|pod| (cost::health(pod), !pod.retiring, Reverse(pod.created)));
        let Some(next) = (members.len() + joined).checked_sub(set.wants as usize) else {
            return Some(PodWrite::TakeOver { new, spare: None });
        };
        let is_behind = |spare: &&&Pod| {
            !spare.is_ready()
                && cost::health(spare) <= cost::health(new)
                && !self.has_much_to_lose(one, spare)
        };
        let spare = members.get(next).filter(is_behind)?;
        (new.node.is_some() && !self.is_on_leaving_node(new))
            .then_some(PodWrite::TakeOver { new, spare: Some(spare) })
    }

    pub(super) fn is_wanted(
        &self,
        surge: &Surge,
        one: &SurgeMove,
        evacuation: Option<&Evacuation>,
    ) -> bool {
        let (Some((snapshot, _)), Some(set), Some(old)) =
            (self.snapshot, self.replica_set, self.old_pod(one))
        else {
            return false;
        };
        if one.evacuates {
            return self.demand.zip(evacuation).is_some_and(|(demand, one)| demand.wants(one, old));
        }
        let [revision] = &snapshot.survey.revisions[..] else { return false };
        let earlier =
            snapshot.layout.position(&one.to).into_iter().flat_map(|to| &revision.members[to]);
        let earlier = Vec::from_iter(
            earlier.copied().filter(|pod| pod.node.is_some() && pod.replaces().is_none()),
        );
        self.surges
            && one.started_at.is_some()
            && snapshot.spread.generation == surge.spread_generation
            // Under a quota, the replacement may be what keeps the ReplicaSet's own pod out.
            && !(snapshot.target.deleting || set.deleting || set.failing)
            && !is_failing(&earlier, 0)
            && forbidden(&snapshot).is_none()
            && self.mobility.loss(old).is_none()
    }

    pub(super) fn can_replace(&self, one: &SurgeMove, old: &Pod, new: &Pod) -> bool {
        new.is_ready()
            && !self.is_on_leaving_node(new)
            && self.keeps_zones(old, new)
            && self.evens_out(one, old, new)
    }

    /// Whether the replacement makes the pods more even, if that is what the move is for. While an old
    /// pod is about to go the counts are wrong, and no replacement joins.
    pub(super) fn evens_out(&self, one: &SurgeMove, old: &Pod, new: &Pod) -> bool {
        let domains = one.domain().and(self.snapshot).and_then(|(snapshot, _)| snapshot.domains);
        domains
            .is_none_or(|domains| !self.has_no_surplus() || domains.gain(self.members(), old, new))
    }

    pub(super) fn keeps_zones(&self, old: &Pod, new: &Pod) -> bool {
        !self.has_no_surplus()
            || self.snapshot.is_none_or(|(snapshot, _)| snapshot.zones.allow(old, new))
    }

    pub(super) fn is_on_leaving_node(&self, pod: &Pod) -> bool {
        let is_in_service =
            |name| self.nodes.get(name).is_some_and(|node| node.is_in_service(self.notices));
        pod.node.as_deref().is_some_and(|name| !is_in_service(name))
    }
}
