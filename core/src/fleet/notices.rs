//! What a workload's team should hear, although it costs the workload no spread and leaves the
//! policy `Ready`.

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;

use super::{
    Candidate, Change, FleetPolicy, NoticeReason, Outcome, Plan, Ruling, Site, policy::is_opted_out,
};
use crate::{
    api::marks,
    condition::{Verdict, name_list},
    event::Event,
    objects::{Labels, Uninterruptible},
    spread::{Layout, Violation},
    validation::template_of,
};

pub type Notice = Verdict<NoticeReason>;

/// A subset that has no pod at this size of a workload is not meant to get any.
const LARGE_SIZE: u64 = 1_000_000;

/// The notices about a workload that a policy wins. `mistakes` are those in its overrides.
pub(super) fn about(ruling: &Ruling<'_>, mut mistakes: Vec<String>) -> Vec<Notice> {
    let Ruling { policy, workload, outcome, .. } = ruling;
    let selector = policy.spec.workloads.as_ref().and_then(|all| all.selector.as_ref());
    let mut labels = Vec::from_iter(unknown_value(&workload.labels, selector));
    let mark = marks::INTERRUPTIBLE;
    let is_effective = workload.template()["metadata"]["annotations"].get(mark).is_some();
    let misplaced_mark = workload.misplaced.get(mark).filter(|_| !is_effective).map(|place| {
        format!("{mark} is ignored in {place}; put it in the pod template's annotations")
    });
    for (key, place) in workload.misplaced.iter().filter(|(key, _)| *key != mark) {
        let (list, sort) = if key == marks::POLICY {
            (&mut labels, "labels")
        } else {
            (&mut mistakes, "annotations")
        };
        let kind = workload.target.kind.name();
        list.push(format!(
            "{key} is ignored in {place}; put it in the {kind}'s own metadata.{sort}"
        ));
    }
    let runs = short_runs(&policy.template, &workload.manifest);
    let runs = runs.filter(|_| *outcome == Outcome::Covered).map(|(subset, why)| {
        let fix =
            format!("annotate the CronJob with {}{subset}: \"0\"", marks::MAX_REPLICAS_PREFIX);
        if policy.spec.overridable.iter().flatten().any(|name| name == subset) {
            format!("{why}. To change that, {fix}")
        } else {
            format!(
                "{why}. To change that, list {subset} in the policy's spec.overridable and {fix}"
            )
        }
    });
    [
        (NoticeReason::MisplacedMark, Vec::from_iter(misplaced_mark)),
        (NoticeReason::InvalidOverride, mistakes),
        (NoticeReason::InvalidPolicyLabel, labels),
        (NoticeReason::SubsetNeverReached, Vec::from_iter(runs)),
    ]
    .into_iter()
    .filter(|(_, messages)| !messages.is_empty())
    .map(|(reason, messages)| Verdict::no(reason, messages.join(". ")))
    .collect()
}

impl Site<'_> {
    /// The notice about the namespace itself, under a policy that selects it.
    pub fn notice(&self, policy: &FleetPolicy) -> Option<Notice> {
        let why = unknown_value(self.labels, policy.spec.namespace_selector.as_ref())?;
        self.is_selected_by(policy).then(|| Verdict::no(NoticeReason::InvalidPolicyLabel, why))
    }
}

/// Explains a value of [`marks::POLICY`] that neither opts out nor is what the `selector` looks for.
fn unknown_value(labels: &Labels, selector: Option<&LabelSelector>) -> Option<String> {
    let (key, value) = labels.get_key_value(marks::POLICY)?;
    let is_selected_by_it =
        selector.is_some_and(|LabelSelector { match_expressions, match_labels }| {
            let mut expressions = match_expressions.iter().flatten();
            match_labels.as_ref().is_some_and(|wanted| wanted.contains_key(key))
                || expressions.any(|one| one.key == *key && one.operator != "NotIn")
        });
    (!is_opted_out(labels) && !is_selected_by_it).then(|| {
        format!(
            "The label {key}: {value:?} is ignored. Its only value is {}, which opts out of every \
             policy; it cannot choose a policy",
            marks::NO_POLICY
        )
    })
}

/// The warning about short runs, for a team's own spread of this workload.
pub fn short_runs_warning(layout: &Layout, workload: &Value) -> Option<Violation> {
    let (subset, why) = short_runs(layout, workload)?;
    let message = format!("{why}. To change that, give {subset} maxReplicas: 0 and no minReplicas");
    Some(Violation { field: "spec.subsets".into(), message })
}

/// Finds out whether the runs of a CronJob are too small ever to reach spot, since each run takes
/// the slots from the first on. Returns the subset that gets the first pod, and an explanation.
///
/// If no subset is marked as interruptible, the subsets that wait for another's floor stand for spot.
fn short_runs<'a>(layout: &'a Layout, workload: &Value) -> Option<(&'a str, String)> {
    if workload["kind"] != "CronJob" {
        return None;
    }
    let job = &workload["spec"]["jobTemplate"]["spec"];
    let at_once = job["parallelism"].as_u64().unwrap_or(1);
    let size = at_once.min(job["completions"].as_u64().unwrap_or(at_once)).min(LARGE_SIZE);
    let for_pods = layout.for_pods(template_of(workload).and_then(Uninterruptible::of_manifest));
    let (subsets, sequence) = (&layout.subsets, &for_pods.sequence);
    let is_marked = subsets.iter().any(|subset| subset.is_interruptible());
    let floors: u64 = sequence.limits().iter().map(|limits| limits.floor).sum();
    let is_spot = |i: usize| {
        subsets[i].is_interruptible()
            || (!is_marked && size <= floors && sequence.limits()[i].floor == 0)
    };
    let first_slot = |i: usize| sequence.slot(i, 1).filter(|slot| *slot <= LARGE_SIZE);
    let spot =
        Vec::from_iter((0..subsets.len()).filter(|&i| is_spot(i) && first_slot(i).is_some()));
    if size == 0 || spot.iter().filter_map(|&i| first_slot(i)).min()? <= size {
        return None;
    }
    let first = subsets[sequence.subset_of(1)?].name.as_str();
    let spot = name_list(spot.iter().map(|&i| subsets[i].name.as_str()));
    let why = format!(
        "Each run has {size} pod(s) at a time, and {first} fills first, so none reaches {spot}"
    );
    Some((first, why))
}

/// The notices of one namespace that have been recorded as events: each workload's UID, and the message.
#[derive(Default)]
pub struct Announced(HashSet<(String, String)>);

impl Announced {
    /// The events for the notices that are new in this plan. An audit records none.
    ///
    /// A new leader announces every mistake again. Short runs may be intended and may concern every
    /// CronJob of a cluster, so they are announced only when the spread is written.
    pub fn news<'a>(&mut self, plan: &Plan<'a>) -> Vec<(&'a Candidate, Event)> {
        let written: HashSet<_> = plan.changes.iter().filter_map(Change::target).collect();
        let (before, mut events) = (std::mem::take(&mut self.0), Vec::new());
        for ruling in plan.rulings.iter().filter(|ruling| ruling.policy.is_enforced()) {
            let workload = ruling.workload;
            for notice in &ruling.notices {
                let key = (workload.uid().to_owned(), notice.message.clone());
                let is_due = notice.reason.is_mistake() || written.contains(&workload.target);
                if is_due && !before.contains(&key) {
                    events.push((workload, Event::unready(notice)));
                }
                self.0.insert(key);
            }
        }
        events
    }
}
