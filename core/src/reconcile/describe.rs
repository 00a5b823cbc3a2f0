//! The conditions, the summary and the events, which people and pipelines read.

use std::collections::HashMap;

use jiff::Timestamp;

use super::{Idle, Memory, Observed};
use crate::{
    api::{WorkloadSpreadStatus, to_i32},
    clock::Alarm,
    condition::{AnyVerdict, Verdict},
    event::Event,
    placement::{
        Fit, Revision, Survey,
        balance::{self, Domains},
        openings,
    },
    spread::Spread,
    status::{BalanceReason, SpreadReason, conditions, descheduler, evenness, health},
};

/// What the step has found out so far.
pub(super) struct Findings<'a> {
    pub survey: &'a Survey<'a>,
    pub fits: &'a [Fit],
    /// Under `balanceAcross`, the domain of each node that has one of the pods, by the node's name.
    pub domains: &'a HashMap<&'a str, &'a str>,
    pub outdated_costs: usize,
}

/// Completes the status, and returns the events that follow from it.
pub(super) fn describe(
    memory: &mut Memory,
    observed: &Observed<'_, '_>,
    &Findings { survey, fits, domains, outdated_costs }: &Findings<'_>,
    status: &mut WorkloadSpreadStatus,
    alarm: &Alarm,
) -> Vec<Event> {
    let Observed { spread, layout, nodes, obstacle, refusal, node_wait, .. } = *observed;
    let pinned = |one| conditions::pinned_by_volumes(one, |pod| observed.barriers.of(pod));
    let pinned = survey.revisions.iter().map(pinned).sum();
    let is_down = |name: &str| nodes.get(name).is_none_or(|node| node.is_down());
    let closures = openings::closures(layout, status);
    let takes_pods = |i: usize| fits[i] == Fit::Fits && !closures[i];
    let balanced = conditions::balanced(layout, survey, is_down, takes_pods, pinned);
    let mut balanced = conditions::with_ranks(balanced, outdated_costs);
    status.domains = None;
    if let Some(across) = Domains::new(layout, &observed.target.template, nodes) {
        let pods = survey.revisions.iter().flat_map(Revision::pods);
        let landed = pods.filter_map(|pod| domains.get(pod.node.as_deref()?).copied());
        let summary = balance::summary(landed, across.in_reach(survey));
        balanced = evenness::amend(balanced, &across, survey, &summary);
        status.domains = Some(summary);
    }
    let scheduling =
        conditions::scheduling(layout, survey, fits, &memory.rescheduling.waits, node_wait, alarm);

    let mut events = Vec::new();
    let (ready, balanced) = match &observed.target.suits {
        Some(spec) => {
            let ready = conditions::ready(spec, obstacle, refusal, &scheduling);
            let (ready, balanced) = observed.reach.amend(ready, balanced, observed.target.declared);
            let ready = descheduler::amend(ready, observed.has_futile_evictions);
            let verdicts = conditions::with_switches(layout, ready, balanced);
            events.extend(memory.announce(&verdicts.0));
            verdicts
        }
        // A spread is often applied before its target, and Helm and Flux wait for whatever is not
        // `Ready`. So a missing target is no failure, and raises no event.
        None => {
            let why = format!("{} does not exist; create it, or correct targetRef", layout.target);
            (
                Verdict::yes(SpreadReason::TargetNotFound, &why),
                Verdict::no(BalanceReason::TargetNotFound, why),
            )
        }
    };
    let verdicts = [ready.any(), balanced.any(), conditions::nodes_matched(layout, fits).any()];
    set_conditions(spread, status, &verdicts, alarm.now);

    health::summarise(status, layout, survey);
    status.volume_held_pods = Some(to_i32(pinned));
    let fallen_back = survey.revisions.iter().flat_map(|one| conditions::fallen_back(layout, one));
    status.fallen_back_pods =
        layout.has_fallbacks().then(|| to_i32(fallen_back.map(|(.., pods)| pods).sum()));

    events.extend(closure_events(observed, status));
    if !layout.is_paused {
        events.extend(memory.report_unplaced(observed, survey));
    }
    events
}

/// The step of a spread that is not in force. Its status says why, and its ledger stays as it is.
pub fn idle(
    memory: &Memory,
    spread: &Spread,
    why: &Idle,
    now: Timestamp,
) -> (Memory, WorkloadSpreadStatus, Option<Event>) {
    let (mut memory, mut status) = (memory.clone(), spread.status.pruned());
    // Admission trusts the ledger of an observed generation. Only an invalid spec can never come into
    // force without another generation.
    if matches!(why, Idle::InvalidSpec(_)) {
        status.observed_generation = Some(spread.generation);
    }
    let (ready, balanced) = why.verdicts();
    set_conditions(spread, &mut status, &[ready.any(), balanced.any()], now);
    let event = memory.announce(&ready);
    (memory, status, event)
}

impl Memory {
    fn announce(&mut self, ready: &Verdict<SpreadReason>) -> Option<Event> {
        let is_news = self.announced.replace(ready.clone()).as_ref() != Some(ready);
        (is_news && !ready.holds).then(|| Event::unready(ready))
    }

    /// The event that names the unplaced pods, if one of them is new. A pod that the scheduler has not
    /// tried yet is left out, because it may be adopted once it has a node.
    fn report_unplaced(
        &mut self,
        observed: &Observed<'_, '_>,
        survey: &Survey<'_>,
    ) -> Option<Event> {
        let mut stuck: Vec<_> =
            survey.unplaced().filter(|pod| !observed.adopting.contains(&pod.uid)).collect();
        stuck.retain(|pod| pod.node.is_some() || pod.unschedulable.is_some());
        let is_news = stuck.iter().any(|pod| !self.reported_unplaced.contains(&pod.uid));
        self.reported_unplaced = stuck.iter().map(|pod| pod.uid.clone()).collect();
        is_news.then(|| Event::unplaced(&stuck))
    }
}

fn closure_events(observed: &Observed<'_, '_>, status: &WorkloadSpreadStatus) -> Vec<Event> {
    let before = &observed.spread.status.subset_statuses;
    let events = status.subset_statuses.iter().filter_map(|entry| {
        let was_closed =
            before.iter().any(|old| old.name == entry.name && old.closed_since().is_some());
        match entry.closed_since().zip(entry.schedulable()) {
            Some((since, condition)) if !was_closed => Some(Event::closed(
                &entry.name,
                openings::probe_at(observed.layout, since),
                &condition.message,
            )),
            None if was_closed => Some(Event::reopened(&entry.name)),
            _ => None,
        }
    });
    events.collect()
}

fn set_conditions(
    base: &Spread,
    status: &mut WorkloadSpreadStatus,
    verdicts: &[AnyVerdict],
    now: Timestamp,
) {
    let condition =
        |verdict: &AnyVerdict| verdict.condition(&base.status.conditions, base.generation, now);
    status.conditions = verdicts.iter().map(condition).collect();
}
