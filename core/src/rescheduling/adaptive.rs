//! Adaptive rescheduling: closing a subset whose pods find no node, and reopening it.

use jiff::Timestamp;

use crate::{
    api::{SubsetCondition, SubsetStatus, stored_time},
    objects::Pod,
    placement::openings::reopens_at,
    spread::Policy,
};

#[derive(Clone, Debug, Default)]
pub struct Rescheduling<'pod> {
    pub condition: Option<SubsetCondition>,
    /// Pods to delete once the condition is written.
    pub moves: Vec<&'pod Pod>,
    /// When the verdict changes by itself.
    pub until: Option<Timestamp>,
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
