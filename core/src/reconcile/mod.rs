//! One reconcile of a WorkloadSpread, as one step.
//!
//! The controller reads what is [`Observed`], calls [`step`], writes the status of the [`Plan`], and then
//! acts on the pods that it names. It keeps the new [`Memory`] unless that write fails.

mod describe;
pub mod fresh;
mod progress;
mod pruning;
mod standing;

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

pub use self::{
    describe::idle,
    progress::Progress,
    pruning::Pruning,
    standing::{Idle, Standing, Surroundings},
};
use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus},
    clock::Alarm,
    condition::{Unreached, Verdict},
    event::Event,
    ledger::recount::{Ranker, Recount},
    objects::{Nodes, Pod, Workload},
    placement::{KnownBarriers, PodChange, Revision, Survey, TargetView, TemplateFit, ordinal},
    rescheduling::{self, Cause, Facts, Lessons, Remake},
    spread::{Layout, Spread},
    status::{Reach, SpreadReason},
};

#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub rescheduling: rescheduling::Memory,
    /// The last `Ready` condition. It is kept so that each failure raises only one event.
    announced: Option<Verdict<SpreadReason>>,
    /// The UIDs of the unplaced pods that an event has named.
    reported_unplaced: HashSet<String>,
}

/// What the controller knows of one spread, at one moment.
pub struct Observed<'a, 'pod> {
    pub spread: &'a Spread,
    pub layout: &'a Layout,
    pub view: &'pod TargetView,
    pub nodes: &'a Nodes<'a>,
    pub target: &'a CheckedTarget,
    pub barriers: &'a KnownBarriers<'a>,
    /// The UIDs of the pods that are about to be adopted. Their creating records stand in for them.
    pub adopting: &'a HashSet<String>,
    /// The keys of the records that have expired, or whose pod has come and gone.
    pub void: &'a HashSet<String>,
    /// Whether `view` is known to have every pod that was placed under an earlier spec. See [`fresh`].
    pub has_every_pod: bool,
    /// Whether a fresh list agrees that each pod of a StatefulSet is in the subset of its ordinal.
    pub may_settle: bool,
    /// Which of the pods below the target the spread reaches.
    pub reach: &'a Reach,
    /// Why new pods do not reach the webhook, if they do not.
    pub obstacle: Option<&'a Verdict<Unreached>>,
    /// Why the API server refuses the target's pods, if it does.
    pub refusal: Option<&'a Verdict<SpreadReason>>,
    /// The subsets whose pods the API server refuses although it takes other pods, each with the
    /// refusal.
    pub refused: &'a BTreeMap<usize, String>,
    /// Whether the descheduler evicts pods that come back to the same nodes.
    pub has_futile_evictions: bool,
    /// What the spreads of each SpreadPolicy have learned about their pools.
    pub lessons: &'a Lessons,
    /// How long an autoscaler may take.
    pub node_wait: SignedDuration,
}

/// The result of checking the spread's spec against the target's manifest.
#[derive(Debug)]
pub struct CheckedTarget {
    /// Whether the spec suits the target. `None` if the target does not exist.
    pub suits: Option<Verdict<SpreadReason>>,
    /// The target's size according to `replicasPathList`, if the spec has that field.
    pub declared: Option<u64>,
    pub template: std::sync::Arc<TemplateFit>,
}

#[derive(Debug)]
pub struct Plan<'a> {
    pub status: WorkloadSpreadStatus,
    /// Deletion costs that must be set before a rollout deletes its next pod. They are written beside
    /// the status, and do not wait for it.
    pub urgent: Vec<(&'a Pod, PodChange)>,
    pub remakes: Vec<Remake<'a>>,
    /// Repairs of deletion costs and other marks. The lowest costs come first, because a scale-in
    /// reaches those pods first.
    pub marks: Vec<(&'a Pod, PodChange)>,
    pub events: Vec<Event>,
    /// The earliest time at which the same observations would lead to another plan.
    pub until: Option<Timestamp>,
    /// What the plan was made from, for the gauges.
    pub survey: Survey<'a>,
}

impl CheckedTarget {
    /// The size that percentages are taken of.
    pub fn size(&self, view: &TargetView) -> u64 {
        let of_target = |target: &Workload| match target.wants {
            Workload::UNBOUNDED => view.pods().filter(|pod| pod.is_active()).count() as u64,
            _ => target.size,
        };
        self.declared.or_else(|| view.target.as_deref().map(of_target)).unwrap_or(0)
    }
}

/// Recounts the ledger, gets past the subsets that fail pods, ranks the pods, and says how things stand.
pub fn step<'pod>(
    memory: &Memory,
    observed: &Observed<'_, 'pod>,
    now: Timestamp,
) -> (Memory, Plan<'pod>) {
    let Observed { spread, layout, view, nodes, target, adopting, void, .. } = *observed;
    let (mut memory, alarm) = (memory.clone(), &Alarm::at(now));
    let (size, template) = (target.size(view), &*target.template);
    let survey = view.survey(spread, layout, target.declared, |name| nodes.get(name));
    let revisions = &revisions(observed, &survey);
    let pods: Vec<_> = view.pods().filter(|pod| !adopting.contains(&pod.uid)).collect();

    let seen = &pods.iter().map(|pod| pod.record_key()).collect();
    let mut status = Recount { spread, layout, size, revisions, seen, void }.status();

    let fits = &template.fits(nodes.all());
    let Observed { barriers, refused, lessons, node_wait, .. } = *observed;
    let facts = Facts {
        spread,
        layout,
        size,
        view,
        revisions,
        nodes,
        template,
        fits,
        barriers,
        refused,
        lessons,
        node_wait,
        alarm,
    };
    let rescheduling::Plan { remakes, steered } = memory.rescheduling.step(&facts, &mut status);

    let domains = &domains(observed);
    let costs = costs(&facts, &status, &steered, domains);
    drop_ended(&mut status, revisions);
    status.observed_generation = spread.status.observed_generation;
    if observed.has_every_pod && adopting.is_empty() {
        status.observed_generation = Some(spread.generation);
        // A StatefulSet that does not exist yet will most likely have the usual ordinals.
        let usual = Workload::default();
        let settled = ordinal::settled(
            spread,
            &survey.newest_layout(layout),
            &status,
            view.target.as_deref().unwrap_or(&usual),
            &pods,
        );
        status.settled_ordinals = settled.filter(|_| observed.may_settle);
    }

    let findings =
        describe::Findings { survey: &survey, fits, domains, outdated_costs: costs.len() };
    let events = describe::describe(&mut memory, observed, &findings, &mut status, alarm);
    let is_lacking = |(pod, cost): &(&Pod, i32)| pod.cost != Some(*cost) && !pod.retiring;
    let mark = |(pod, cost)| (pod, PodChange::Mark { cost: Some(cost), subset: None });
    let plan = Plan {
        status,
        urgent: steered.into_iter().filter(is_lacking).map(mark).collect(),
        remakes: safe_remakes(observed, remakes),
        marks: if layout.is_paused { Vec::new() } else { marks(observed, &pods, &costs) },
        events,
        until: alarm.next(),
        survey,
    };
    (memory, plan)
}

/// The revisions that have or want pods, and the revisions that are only in the ledger.
fn revisions<'pod>(observed: &Observed<'_, 'pod>, survey: &Survey<'pod>) -> Vec<Revision<'pod>> {
    let mut revisions = survey.revisions.clone();
    for revision in &mut revisions {
        revision.unplaced.retain(|pod| !observed.adopting.contains(&pod.uid));
    }
    for name in observed.spread.status.versioned_subset_statuses.keys() {
        if survey.revisions.iter().all(|revision| revision.name != *name) {
            revisions.push(Revision::empty(name, observed.layout.subsets.len()));
        }
    }
    revisions
}

/// Drops the revisions without pods from the ledger. A revision that still wants pods and avoids a
/// subset is kept: we may just have deleted its only pods, and their replacements must avoid that
/// subset too.
fn drop_ended(status: &mut WorkloadSpreadStatus, revisions: &[Revision<'_>]) {
    for Revision { name, size, unplaced, .. } in revisions {
        let entries = &status.versioned_subset_statuses[name];
        let is_live = !unplaced.is_empty()
            || entries.iter().any(|entry| entry.occupancy() > 0)
            || (*size > 0 && entries.iter().any(SubsetStatus::is_avoided));
        if !is_live {
            status.versioned_subset_statuses.remove(name);
        }
    }
}

/// Under `balanceAcross`, the domain of each node that has one of the pods.
fn domains<'a>(observed: &Observed<'a, '_>) -> HashMap<&'a str, &'a str> {
    let Some(balance) = &observed.layout.balance else { return HashMap::new() };
    let hosts = observed.view.pods().filter_map(|pod| observed.nodes.get(pod.node.as_deref()?));
    hosts
        .filter_map(|node| Some((&*node.id.name, &**node.labels.get(&balance.topology_key)?)))
        .collect()
}

fn costs<'pod>(
    facts: &Facts<'_, 'pod>,
    status: &WorkloadSpreadStatus,
    steered: &[(&Pod, i32)],
    domains: &HashMap<&str, &str>,
) -> Vec<(&'pod Pod, i32)> {
    let Facts { layout, size, view, revisions, alarm, .. } = *facts;
    if layout.is_paused {
        return Vec::new();
    }
    let is_rolling =
        revisions.iter().filter(|revision| revision.pods().next().is_some()).count() > 1;
    let steered = steered.iter().map(|(pod, _)| pod.uid.as_str()).collect();
    let mut costs = Vec::new();
    for revision in revisions {
        let entries = &status.versioned_subset_statuses[&revision.name];
        let layout = &layout.for_pods(revision.uninterruptible);
        let ranker = Ranker { layout, size, view, revision, entries, is_rolling };
        costs.extend(
            ranker.costs(&steered, domains, alarm).into_iter().filter(|(pod, _)| !pod.retiring),
        );
    }
    costs.sort_by_key(|(pod, cost)| pod.cost.unwrap_or(0).min(*cost));
    costs
}

fn marks<'pod>(
    observed: &Observed<'_, '_>,
    pods: &[&'pod Pod],
    costs: &[(&'pod Pod, i32)],
) -> Vec<(&'pod Pod, PodChange)> {
    let ranked: HashSet<_> = costs.iter().map(|(pod, _)| &pod.uid).collect();
    let others = pods.iter().filter(|pod| pod.is_active() && !ranked.contains(&pod.uid));
    let all =
        costs.iter().map(|(pod, cost)| (*pod, Some(*cost))).chain(others.map(|pod| (*pod, None)));
    let repair =
        |(pod, cost)| Some((pod, PodChange::repair(observed.spread, observed.layout, pod, cost)?));
    all.filter_map(repair).collect()
}

fn safe_remakes<'pod>(
    observed: &Observed<'_, 'pod>,
    mut remakes: Vec<Remake<'pod>>,
) -> Vec<Remake<'pod>> {
    // While new pods do not reach the webhook, a replacement would stay unplaced for life. That is
    // better than waiting only for a pod whose subset has failed it.
    let is_seen = observed.obstacle.is_none() || observed.layout.is_paused;
    remakes.retain(|remake| !remake.pod.moving && (is_seen || remake.cause == Cause::SubsetFailed));
    // These pods were prepared for deletion, and their Job no longer counts them. So a deletion that
    // was interrupted must be finished.
    let interrupted = observed.view.pods().filter(|pod| pod.moving && pod.is_active());
    remakes.extend(interrupted.map(|pod| Remake { pod, cause: Cause::SubsetFailed }));
    remakes
}
