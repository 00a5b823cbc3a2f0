//! What the pods, the nodes and the ReplicaSet say about a surge's moves.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Step, forbidden};
use crate::{
    objects::{Node, Nodes, Phase, Pod, Workload},
    placement::{Barriers, Openings, Revision, TemplateFit, cost},
    rebalancer::{
        Evacuation, Mobility, SpreadSnapshot, Surge, SurgeMove, SurgePhase, evacuation::Demand,
        restore::is_failing,
    },
    rescheduling::RENEWAL,
};

/// Times on pods are in whole seconds, and a Service takes a moment to learn of a ready pod.
const MARGIN: SignedDuration = SignedDuration::from_secs(2);
/// Evicting tools retry within this. So much before the timeout, a pod without a node is not waited for.
const RETRY: SignedDuration = SignedDuration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Facts<'a, 'pod> {
    /// `None` if the spread or its target is gone, or the Rebalancer is to stop.
    pub snapshot: Option<(SpreadSnapshot<'a, 'pod>, &'a TemplateFit)>,
    /// Whether moves for the shape may go on.
    pub surges: bool,
    /// `None` if evacuations may not.
    pub demand: Option<Demand<'a>>,
    pub replica_set: Option<&'a Workload>,
    /// The active pods of the moves and of the ReplicaSet.
    pub pods: &'a [&'pod Pod],
    pub nodes: &'a Nodes<'a>,
    /// The taints that give notice of a node's end.
    pub notices: &'a [String],
    pub mobility: Mobility,
    /// Whether both pods should be ready for no longer than they must, since an autoscaler counts them.
    pub is_brief: bool,
    /// How long a pod may wait for a node before that is a failure.
    pub node_wait: SignedDuration,
    pub now: Timestamp,
}

/// How far a replacement has got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Landing {
    Missing,
    Removed,
    NoBetter,
    WithoutNode,
    /// Its node is down, cordoned or being removed.
    Doomed,
    WrongZone,
    Starting,
    /// It is available, but we may not make the ReplicaSet remove a pod.
    Standing,
    Available,
}

impl<'a, 'pod> Facts<'a, 'pod> {
    pub fn old_pod(&self, of: &SurgeMove) -> Option<&'pod Pod> {
        self.pods.iter().copied().find(|pod| pod.uid == of.uid)
    }

    /// The replacement, before and after it has joined.
    pub fn new_pod(&self, of: &SurgeMove) -> Option<&'pod Pod> {
        let is_it =
            |pod: &&Pod| pod.replacement.is_some() && Some(&pod.id.name) == of.replacement.as_ref();
        self.pods.iter().copied().find(is_it)
    }

    /// The old pod and its replacement, if that is to join now, or why it is not.
    pub fn swap(
        &self,
        surge: &Surge,
        one: &SurgeMove,
    ) -> Result<Option<(&'pod Pod, &'pod Pod)>, String> {
        let both = self.old_pod(one).zip(self.new_pod(one));
        let both =
            both.filter(|(_, new)| new.replaces().is_some() && one.phase == SurgePhase::Leaving);
        // The ReplicaSet could remove another pod that has the lowest cost, in place of this one.
        // Of two that are both about to go, one must go first.
        let is_retired = both.is_some_and(|(old, _)| old.retiring);
        let is_due = |other: &SurgeMove| {
            let has_joined = self.new_pod(other).is_some_and(|new| new.replaces().is_none());
            other.phase == SurgePhase::Leaving && (has_joined || is_retired)
        };
        let is_rival = |pod: &Pod| {
            pod.retiring && !surge.moves.iter().any(|other| other.uid == pod.uid && is_due(other))
        };
        match self.obstacle(one) {
            Some(why) if both.is_some() => Err(why),
            _ if self.members().any(is_rival) => Ok(None),
            // The zones are counted right only once the last old pod has gone.
            _ if self.are_zones_binding() && !self.has_no_surplus() => Ok(None),
            _ => Ok(both),
        }
    }

    /// What keeps a move from going on although its replacement is available, if anything does.
    pub fn obstacle(&self, one: &SurgeMove) -> Option<String> {
        let pod = self.endangered(one).filter(|_| self.new_pod(one).is_some_and(Pod::is_ready))?;
        Some(format!("the ReplicaSet would remove an unready pod in its place, {}", pod.id.name))
    }

    /// Whether each join must be seen to end before the next is decided.
    pub fn are_zones_binding(&self) -> bool {
        self.snapshot.is_some_and(|(snapshot, _)| snapshot.zones.are_binding())
    }

    /// The pods that the ReplicaSet counts.
    fn members(&self) -> impl Iterator<Item = &'pod Pod> {
        let is_member = |pod: &&Pod| {
            pod.replaces().is_none()
                && self.replica_set.is_some_and(|set| pod.is_owned_by(&set.uid))
        };
        self.pods.iter().copied().filter(is_member)
    }

    pub(super) fn has_no_surplus(&self) -> bool {
        self.replica_set.is_none_or(|set| set.settled && self.members().count() as u64 <= set.wants)
    }

    /// A ReplicaSet removes an unready pod before any ready one. This is one that has something to lose.
    fn endangered(&self, one: &SurgeMove) -> Option<&'pod Pod> {
        self.members()
            .find(|pod| pod.uid != one.uid && !pod.is_ready() && self.has_much_to_lose(one, pod))
    }

    fn has_much_to_lose(&self, one: &SurgeMove, pod: &Pod) -> bool {
        let is_older = one.started_at.as_ref().is_none_or(|Time(started)| pod.created < *started);
        is_older && pod.phase != Phase::Pending && self.mobility.loss(pod).is_some()
    }

    /// How a replacement fills a gap in the ReplicaSet, if there is one after so many others have `joined`.
    pub(super) fn take_over(
        &self,
        one: &SurgeMove,
        new: &'pod Pod,
        joined: usize,
    ) -> Option<Step<'pod>> {
        let set = self.replica_set.filter(|set| !set.deleting && set.wants > 0)?;
        let mut members = Vec::from_iter(self.members());
        members.sort_by_key(|pod| (cost::health(pod), !pod.retiring, Reverse(pod.created)));
        let Some(next) = (members.len() + joined).checked_sub(set.wants as usize) else {
            return Some(Step::TakeOver { new, spare: None });
        };
        let is_behind = |spare: &&&Pod| {
            !spare.is_ready()
                && cost::health(spare) <= cost::health(new)
                && !self.has_much_to_lose(one, spare)
        };
        let spare = members.get(next).filter(is_behind)?;
        (new.node.is_some() && !self.is_doomed(new))
            .then_some(Step::TakeOver { new, spare: Some(spare) })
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

    pub(super) fn can_replace(&self, old: &Pod, new: &Pod) -> bool {
        new.is_ready() && !self.is_doomed(new) && self.keeps_zones(old, new)
    }

    fn keeps_zones(&self, old: &Pod, new: &Pod) -> bool {
        !self.has_no_surplus()
            || self.snapshot.is_none_or(|(snapshot, _)| snapshot.zones.allow(old, new))
    }

    fn is_doomed(&self, pod: &Pod) -> bool {
        let is_in_service =
            |name| self.nodes.get(name).is_some_and(|node| node.is_in_service(self.notices));
        pod.node.as_deref().is_some_and(|name| !is_in_service(name))
    }

    fn place(&self, pod: &Pod) -> Option<(&'a Revision<'pod>, usize)> {
        let (SpreadSnapshot { spread, layout, survey, .. }, _) = self.snapshot?;
        survey.revisions.first().zip(layout.subset_of(&spread.id.name, pod))
    }

    pub(super) fn subset_name(&self, pod: &Pod) -> Option<&'a str> {
        Some(&self.snapshot?.0.layout.subsets[self.place(pod)?.1].name)
    }

    pub(super) fn landing(&self, one: &SurgeMove, old: &Pod) -> Landing {
        let Some(new) = self.new_pod(one) else {
            return if one.is_created { Landing::Removed } else { Landing::Missing };
        };
        let is_home = self.place(new).is_some_and(|(revision, subset)| {
            revision.members[subset].len() as u64 <= revision.wanted[subset]
        });
        let margin = if self.is_brief { SignedDuration::ZERO } else { MARGIN };
        let is_available = |since| self.now.duration_since(since) >= self.min_ready() + margin;
        // Anyone who reaches the webhook can claim an eviction. So a pod that has something to lose goes
        // only by a real one, unless its node is out of service.
        let may_remove = self.mobility.loss(old).is_none() || self.is_doomed(old);
        match new.node {
            _ if !is_home && !one.evacuates => Landing::NoBetter,
            None => Landing::WithoutNode,
            Some(_) if self.is_doomed(new) => Landing::Doomed,
            Some(_) if !self.keeps_zones(old, new) => Landing::WrongZone,
            Some(_) if !new.ready_since.is_some_and(is_available) => Landing::Starting,
            Some(_) if !may_remove || self.endangered(one).is_some() => Landing::Standing,
            Some(_) => Landing::Available,
        }
    }

    fn min_ready(&self) -> SignedDuration {
        self.snapshot.map(|(_, template)| template.min_ready).unwrap_or_default()
    }

    /// Why a move is given up whose replacement has got this far, if it is.
    pub(super) fn failure(&self, one: &SurgeMove, landing: Landing) -> Option<&'static str> {
        let waited = self.now.duration_since(one.started_at.as_ref()?.0);
        // As long as any pod waits for an autoscaler, so that the spread learns of the failure first.
        let strategy = self.snapshot.map(|(snapshot, _)| snapshot.layout.strategy);
        let for_a_node = strategy
            .filter(|strategy| strategy.always_moves() && !one.evacuates)
            .map_or(self.node_wait / 2, |strategy| (strategy.wait + RENEWAL).min(self.node_wait))
            + MARGIN;
        let is_overdue = waited > for_a_node + self.node_wait + self.min_ready();
        match landing {
            Landing::Removed => Some("its replacement found no node, or was deleted"),
            Landing::NoBetter => Some("its replacement landed no better"),
            Landing::WrongZone => Some("its replacement would break a topology spread constraint"),
            Landing::Missing if waited > for_a_node => Some("its replacement could not be created"),
            Landing::WithoutNode if waited > for_a_node => Some("its replacement found no node"),
            Landing::Standing if is_overdue => {
                Some("the ReplicaSet would remove an unready pod in its place")
            }
            Landing::Available => None,
            _ => is_overdue.then_some("its replacement did not become available"),
        }
    }

    /// What an evacuation does sooner than a move for the shape. Returns why it tries another replacement.
    pub(super) fn hurry(
        &self,
        one: &SurgeMove,
        old: &Pod,
        landing: Landing,
        evacuation: &mut Evacuation,
    ) -> Option<&'static str> {
        let demand = self.demand?;
        let left = demand.timeout - self.now.duration_since(evacuation.started_at.0);
        let pending = self.new_pod(one).filter(|new| new.is_unschedulable() && !new.nominated);
        evacuation.let_go = match landing {
            Landing::Doomed => return Some("its replacement landed on a node that is leaving too"),
            Landing::Standing => Some("its replacement is available".into()),
            _ if pending.is_some() && left <= RETRY.min(demand.timeout / 3) => {
                Some("its replacement found no node".into())
            }
            // An earlier one has failed, and this one has yet to do better.
            Landing::Missing | Landing::WithoutNode => evacuation.let_go.take(),
            _ => None,
        };
        // A notice does not say how much time is left.
        let patience = if demand.has_notice(old) { MARGIN } else { demand.timeout / 3 };
        let new = pending?;
        if self.now.duration_since(new.created) < patience
            || self.has_fallback(old, new, evacuation) != Some(true)
        {
            return None;
        }
        evacuation.avoids.extend(self.subset_name(new).map(String::from));
        Some("its replacement found no node")
    }

    /// The subsets that an evacuation's replacement passes over. It has no time to be a probe.
    pub(super) fn avoided(&self, evacuation: &Evacuation) -> Vec<String> {
        let Some((SpreadSnapshot { spread, layout, survey, .. }, _)) = self.snapshot else {
            return Vec::new();
        };
        let revision = survey.revisions.first().map(|revision| &*revision.name).unwrap_or_default();
        let openings = Openings::of(layout, &spread.status, revision);
        let names = layout.subsets.iter().map(|subset| &subset.name).enumerate();
        let avoided =
            names.filter(|(i, name)| openings.has_tripped(*i) || evacuation.avoids.contains(name));
        avoided.map(|(_, name)| name.clone()).collect()
    }

    /// Whether the spread would send the pod elsewhere if its subset failed it, and there are other nodes there.
    fn has_fallback(&self, old: &Pod, new: &Pod, evacuation: &Evacuation) -> Option<bool> {
        let ((SpreadSnapshot { spread, layout, .. }, template), (revision, own)) =
            self.snapshot.zip(self.place(new))?;
        let avoided = self.avoided(evacuation);
        let closed = avoided.iter().filter_map(|name| layout.position(name)).chain([own]);
        let openings = Openings::of(layout, &spread.status, &revision.name);
        let openings = closed.fold(openings, |openings, subset| openings.without(subset, self.now));
        let mut held = Vec::from_iter(revision.members.iter().map(|pods| pods.len() as u64));
        held[own] = held[own].saturating_sub(1);
        let place = openings.choose(&held, &Barriers::default());
        let is_further = |node: &Node| {
            node.is_in_service(self.notices)
                && template.may_hold(place, node)
                && !template.may_hold(Some(own), node)
        };
        let has_other_pod = self.members().any(|pod| pod.is_ready() && pod.uid != old.uid);
        Some(
            layout.strategy.moves(has_other_pod)
                && !openings.is_dead_end(place)
                && self.nodes.all().any(is_further),
        )
    }
}
