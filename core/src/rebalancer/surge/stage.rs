//! How far a replacement has got, and how long it may take.

use jiff::SignedDuration;

use super::Facts;
use crate::{
    objects::{Node, Pod},
    placement::{Barriers, Openings, Revision},
    rebalancer::{Evacuation, SpreadSnapshot, SurgeMove},
    rescheduling::SCHEDULER_RETRY,
};

/// Times on pods are in whole seconds, and a Service takes a moment to learn of a ready pod.
const MARGIN: SignedDuration = SignedDuration::from_secs(2);
/// Tools that evict pods retry within this time. If a replacement still has no node this long before
/// the timeout, the eviction is no longer deferred.
const RETRY: SignedDuration = SignedDuration::from_secs(10);

/// How far a replacement has got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// The replacement has not been seen yet.
    Missing,
    /// The replacement was seen, and has gone.
    Removed,
    /// Admission has put the replacement in no subset, or in one that did not lack it.
    NoBetter,
    WithoutNode,
    /// The replacement's node is down, cordoned or being removed.
    OnLeavingNode,
    WrongZone,
    /// The move is to even out the domains, and the replacement's node would not do that.
    NoMoreEven,
    Starting,
    /// The replacement is available, but the ReplicaSet must not be made to remove a pod now.
    AvailableButBlocked,
    Available,
}

impl<'a, 'pod> Facts<'a, 'pod> {
    fn place(&self, pod: &Pod) -> Option<(&'a Revision<'pod>, usize)> {
        let (SpreadSnapshot { spread, layout, survey, .. }, _) = self.snapshot?;
        survey.revisions.first().zip(layout.subset_of(&spread.id.name, pod))
    }

    pub(super) fn subset_name(&self, pod: &Pod) -> Option<&'a str> {
        Some(&self.snapshot?.0.layout.subsets[self.place(pod)?.1].name)
    }

    pub(super) fn stage(&self, one: &SurgeMove, old: &Pod) -> Stage {
        let Some(new) = self.new_pod(one) else {
            return if one.is_created { Stage::Removed } else { Stage::Missing };
        };
        let is_home = match one.domain() {
            Some(_) => self.subset_name(new) == Some(&one.to),
            None => self.place(new).is_some_and(|(revision, subset)| {
                revision.members[subset].len() as u64 <= revision.wanted[subset]
            }),
        };
        let margin = if self.is_autoscaled { SignedDuration::ZERO } else { MARGIN };
        let is_available = |since| self.now.duration_since(since) >= self.min_ready() + margin;
        // Anyone who reaches the webhook can claim that a pod is being evicted. So a pod that has
        // something to lose is removed only by a real eviction, unless its node is out of service.
        let may_remove = self.mobility.loss(old).is_none() || self.is_on_leaving_node(old);
        match new.node {
            _ if !is_home && !one.evacuates => Stage::NoBetter,
            None => Stage::WithoutNode,
            Some(_) if self.is_on_leaving_node(new) => Stage::OnLeavingNode,
            Some(_) if !self.keeps_zones(old, new) => Stage::WrongZone,
            Some(_) if !self.evens_out(one, old, new) => Stage::NoMoreEven,
            Some(_) if !new.ready_since.is_some_and(is_available) => Stage::Starting,
            Some(_) if !may_remove || self.unready_pod_at_risk(one).is_some() => {
                Stage::AvailableButBlocked
            }
            Some(_) => Stage::Available,
        }
    }

    fn min_ready(&self) -> SignedDuration {
        self.snapshot.map(|(_, template)| template.min_ready).unwrap_or_default()
    }

    /// Why a move whose replacement is at this stage is given up, if it is.
    pub(super) fn failure(&self, one: &SurgeMove, stage: Stage) -> Option<&'static str> {
        let waited = self.now.duration_since(one.started_at.as_ref()?.0);
        // The replacement waits for a node as long as any of the spread's pods would, so that the
        // spread learns of the failure first.
        let strategy = self.snapshot.map(|(snapshot, _)| snapshot.layout.strategy);
        let for_a_node = strategy
            .filter(|strategy| strategy.always_moves() && !one.evacuates)
            .map_or(self.node_wait / 2, |strategy| {
                (strategy.wait + SCHEDULER_RETRY).min(self.node_wait)
            })
            + MARGIN;
        let is_overdue = waited > for_a_node + self.node_wait + self.min_ready();
        match stage {
            Stage::Removed => Some("its replacement found no node, or was deleted"),
            Stage::NoBetter => Some("its replacement landed no better"),
            Stage::WrongZone => Some("its replacement would break a topology spread constraint"),
            Stage::NoMoreEven => Some("its replacement landed in a domain that has enough pods"),
            Stage::Missing if waited > for_a_node => Some("its replacement could not be created"),
            Stage::WithoutNode if waited > for_a_node => Some("its replacement found no node"),
            Stage::AvailableButBlocked if is_overdue => {
                Some("the ReplicaSet would remove an unready pod in its place")
            }
            Stage::Available => None,
            _ => is_overdue.then_some("its replacement did not become available"),
        }
    }

    /// Applies an evacuation's own deadlines, which are shorter than those of a move for the shape, and
    /// decides whether the eviction is still deferred. Returns why another replacement is to be tried,
    /// if one is.
    pub(super) fn check_evacuation(
        &self,
        one: &SurgeMove,
        old: &Pod,
        stage: Stage,
        evacuation: &mut Evacuation,
    ) -> Option<&'static str> {
        let demand = self.demand?;
        let left = demand.timeout - self.now.duration_since(evacuation.started_at.0);
        let pending = self.new_pod(one).filter(|new| new.is_unschedulable() && !new.nominated);
        evacuation.let_go = match stage {
            Stage::OnLeavingNode => {
                return Some("its replacement landed on a node that is leaving too");
            }
            Stage::AvailableButBlocked => Some("its replacement is available".into()),
            _ if pending.is_some() && left <= RETRY.min(demand.timeout / 3) => {
                Some("its replacement found no node".into())
            }
            // If an earlier replacement has failed, that reason stands until this replacement does
            // better.
            Stage::Missing | Stage::WithoutNode => evacuation.let_go.take(),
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

    /// The subsets that a replacement passes over if it must not be a probe, as an evacuation's has no
    /// time to be: those that have `failed` it, and those that the circuit breaker has closed.
    pub(super) fn avoided(&self, failed: &[String]) -> Vec<String> {
        let Some((SpreadSnapshot { spread, layout, survey, .. }, _)) = self.snapshot else {
            return Vec::new();
        };
        let revision = survey.revisions.first().map(|revision| &*revision.name).unwrap_or_default();
        let openings = Openings::of(layout, &spread.status, revision);
        let names = layout.subsets.iter().map(|subset| &subset.name).enumerate();
        let avoided = names.filter(|(i, name)| openings.has_tripped(*i) || failed.contains(name));
        avoided.map(|(_, name)| name.clone()).collect()
    }

    /// Whether the spread would send the replacement to another subset if its own subset failed it, and
    /// whether that subset has further nodes.
    fn has_fallback(&self, old: &Pod, new: &Pod, evacuation: &Evacuation) -> Option<bool> {
        let ((SpreadSnapshot { spread, layout, .. }, template), (revision, own)) =
            self.snapshot.zip(self.place(new))?;
        let avoided = self.avoided(&evacuation.avoids);
        let closed = avoided.iter().filter_map(|name| layout.position(name)).chain([own]);
        let layout = &layout.for_pods(revision.uninterruptible);
        let openings = Openings::of(layout, &spread.status, &revision.name);
        let openings = closed.fold(openings, |openings, subset| openings.without(subset, self.now));
        let mut held = Vec::from_iter(revision.members.iter().map(|pods| pods.len() as u64));
        held[own] = held[own].saturating_sub(1);
        let place = openings.choose(&held, &Barriers::default());
        let is_further = |node: &Node| {
            node.is_in_service(self.notices)
                && template.would_take(place, node)
                && !template.would_take(Some(own), node)
        };
        let has_other_pod = self.members().any(|pod| pod.is_ready() && pod.uid != old.uid);
        Some(
            layout.strategy.moves(has_other_pod)
                && !openings.is_dead_end(place)
                && self.nodes.all().any(is_further),
        )
    }
}
