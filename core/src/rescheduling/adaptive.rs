//! Adaptive rescheduling: closing a subset whose pods find no node, and reopening it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Toleration;

use super::Waits;
use crate::{
    api::{Subset, SubsetCondition, SubsetStatus, stored_time},
    objects::{Node, Pod},
    placement::{Needs, openings::reopens_at},
    spread::Policy,
};

/// Whether the scheduler could put a pod of this subset on the node, room permitting.
pub fn fits(node: &Node, subset: &Subset, tolerations: &[Toleration]) -> bool {
    let pod = serde_json::json!({"spec": {"tolerations": tolerations}});
    node.usable && Needs::of(&pod, Some(subset)).admits(node)
}

/// One subset, as rescheduling sees it.
#[derive(Clone, Copy, Debug)]
pub struct SubsetSnapshot<'a, 'pod> {
    pub subset: usize,
    pub previous: &'a SubsetStatus,
    /// Its active pods, of all revisions.
    pub pods: &'a [&'pod Pod],
    /// Whether a node that fits it has become usable since it closed.
    pub gained_node: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Rescheduling<'pod> {
    pub condition: Option<SubsetCondition>,
    /// Pods to delete once the condition is written.
    pub moves: Vec<&'pod Pod>,
    /// When the verdict changes by itself.
    pub until: Option<Timestamp>,
}

pub fn judge<'pod>(
    policy: &Policy,
    snapshot: SubsetSnapshot<'_, 'pod>,
    now: Timestamp,
) -> Rescheduling<'pod> {
    let SubsetSnapshot { subset, previous, pods, gained_node } = snapshot;
    let waits = Waits::default();
    let waiting = pods.iter().filter_map(|pod| Some((*pod, waits.since(pod)?))).collect();
    let reopens = if gained_node { Reopens::Now } else { Reopens::InTime };
    decide(policy, Case { subset, previous, waiting, reopens }, now)
}

/// One subset, for one revision or for all.
pub(crate) struct Case<'a, 'pod> {
    pub subset: usize,
    pub previous: &'a SubsetStatus,
    /// Its pods that find no node, each with since when.
    pub waiting: Vec<(&'pod Pod, Timestamp)>,
    pub reopens: Reopens,
}

/// When a closed subset reopens, unless pods have timed out in it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reopens {
    Now,
    InTime,
    NotYet,
}

pub(crate) fn decide<'pod>(
    policy: &Policy,
    case: Case<'_, 'pod>,
    now: Timestamp,
) -> Rescheduling<'pod> {
    let Case { subset, previous, waiting, reopens: when } = case;
    let Some(adaptive) = policy.adaptive else { return Rescheduling::default() };
    let closable = policy.can_close(subset);

    let deadline =
        |since: Timestamp| since.checked_add(adaptive.patience).unwrap_or(Timestamp::MAX);
    let waiting = if closable { waiting } else { Vec::new() };
    let waiting = waiting.into_iter().map(|(pod, since)| (pod, deadline(since)));
    let (timed_out, waiting): (Vec<_>, Vec<_>) =
        waiting.partition(|(_, deadline)| *deadline <= now);
    let moves: Vec<_> = timed_out.into_iter().map(|(pod, _)| pod).collect();

    let closed_since = previous.closed_since();
    let reopens = closed_since.map(|since| reopens_at(policy, subset, since));
    let serving_time = closable
        && when != Reopens::Now
        && reopens.is_some_and(|at| now < at || when == Reopens::NotYet);
    let closed = serving_time || !moves.is_empty();
    let condition = match previous.schedulable() {
        Some(unchanged) if closed == closed_since.is_some() => unchanged.clone(),
        _ => SubsetCondition {
            type_: SubsetCondition::SCHEDULABLE.into(),
            status: if closed { "False" } else { "True" }.into(),
            last_transition_time: Some(stored_time(now)),
            reason: if closed { "PodUnschedulable" } else { "Sufficient" }.into(),
            message: moves.first().and_then(|pod| pod.unschedulable.clone()).unwrap_or_default(),
        },
    };
    let reopens = reopens.filter(|at| serving_time && now < *at);
    let until = waiting.into_iter().map(|(_, deadline)| deadline).chain(reopens).min();
    Rescheduling { condition: Some(condition), moves, until }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{adaptive, at, unschedulable};

    fn stuck() -> Pod {
        unschedulable("p", "a")
    }

    fn verdict<'a>(
        subset: usize,
        previous: &Rescheduling<'_>,
        pods: &[&'a Pod],
        gained_node: bool,
        second: i64,
    ) -> Rescheduling<'a> {
        let conditions = previous.condition.iter().cloned().collect();
        let previous = SubsetStatus { conditions, ..Default::default() };
        judge(
            &adaptive("2 -", 30, None),
            SubsetSnapshot { subset, previous: &previous, pods, gained_node },
            at(second),
        )
    }

    fn is_closed(verdict: &Rescheduling<'_>) -> bool {
        verdict.condition.as_ref().unwrap().status == "False"
    }

    #[test]
    fn a_subset_closes_when_a_pod_times_out_and_reopens_after_its_period() {
        let pod = stuck();
        let waiting = verdict(0, &Rescheduling::default(), &[&pod], false, 29);
        assert_eq!((is_closed(&waiting), waiting.until), (false, Some(at(30))));

        let closed = verdict(0, &waiting, &[&pod], false, 30);
        assert_eq!((is_closed(&closed), closed.moves.len()), (true, 1));
        assert_eq!(closed.condition.as_ref().unwrap().message, "0/3 nodes");

        let later = verdict(0, &closed, &[&pod], false, 100);
        assert_eq!((&later.condition, later.until), (&closed.condition, Some(at(330))));
        assert!(is_closed(&verdict(0, &closed, &[], false, 329)));
        assert!(!is_closed(&verdict(0, &closed, &[], false, 330)));
        assert!(!is_closed(&verdict(0, &closed, &[], true, 31)), "a new node reopens it early");
    }

    #[test]
    fn the_last_subset_never_closes() {
        let pod = stuck();
        let last = verdict(1, &Rescheduling::default(), &[&pod], false, 1_000);
        assert_eq!((is_closed(&last), last.moves.len(), last.until), (false, 0, None));
    }

    #[test]
    fn a_subset_stays_closed_until_the_later_ones_have_had_their_turn() {
        let policy = adaptive("1 1 1 -", 600, Some(60));
        let periods = [0, 1, 2].map(|subset| reopens_at(&policy, subset, at(0)));
        assert_eq!(periods, [at(1215), at(610), at(60)]);
    }
}
