//! The step of a SpreadPolicy: its status, from what was found in each namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::{
    Finding, FleetPolicy, PolicyReason, Problem, SpreadPolicyStatus, Tally, WorkloadsReason,
    tally::{Covered, MAX_PROBLEMS, Topic},
};
use crate::{
    api::to_i32,
    condition::{READY, Reason, Unreached, Verdict, is_unready},
    objects::{Id, Namespace},
    spread::{Spread, generated_name},
    status::SpreadReason,
};

/// This many take some 300 KiB of the 1.5 MiB that an object may have.
const MAX_MISFITS: usize = 10_000;

pub struct Observed<'a> {
    pub policy: &'a FleetPolicy,
    /// The status that the policy has so far.
    pub previous: Option<&'a SpreadPolicyStatus>,
    /// All namespaces of the cluster.
    pub namespaces: &'a [&'a Namespace],
    /// The last finding of each namespace, by its name.
    pub findings: &'a BTreeMap<String, Finding>,
    /// Looks up a spread in the cache.
    pub spread: &'a dyn Fn(&Id) -> Option<Arc<Spread>>,
    /// Why no new pod reaches the webhook, if none does.
    pub outage: Option<Verdict<Unreached>>,
    pub serves_rebalancers: bool,
}

pub struct Report {
    pub status: SpreadPolicyStatus,
    pub ready: Verdict<PolicyReason>,
    pub workloads: Verdict<WorkloadsReason>,
}

/// The status to write, or `None` while it would say less than the stored status does.
pub fn step(observed: Observed<'_>) -> Option<Report> {
    let Observed { policy, previous, namespaces, findings, spread, outage, serves_rebalancers } =
        observed;
    let selected = namespaces
        .iter()
        .filter(|namespace| !namespace.terminating && policy.selects_namespace(&namespace.labels));
    let (version, mut sum, mut failure) = (policy.version(), Sum::default(), None);
    for name in selected.map(|namespace| &namespace.id.name) {
        sum.namespaces += 1;
        match findings.get(name) {
            Some(Ok(tallies)) if let Some(tally) = tallies.get(&version) => {
                sum.add(policy, tally, spread);
            }
            Some(Err(error)) => {
                sum.unjudged += 1;
                failure = Some(format!("Namespace {name}: {error}"));
            }
            _ => sum.unjudged += 1,
        }
    }
    sum.notices.sort_by_key(|(topic, _)| *topic);
    let status = sum.status(policy);
    let workloads = sum.workloads(&status);
    let own = sum.ready(policy, &status, &workloads);
    let ready = if let Some(outage) = outage
        && policy.is_enforced()
    {
        Verdict::no(PolicyReason::WebhookUnreachable, outage.message)
    } else if let Some(why) = failure {
        Verdict::no(PolicyReason::ReconcileFailed, why)
    } else if own.holds && policy.spec.rebalance.is_some() && !serves_rebalancers {
        let why = "spec.rebalance moves nothing; set the chart's rebalancer.enabled";
        Verdict::no(PolicyReason::RebalancerDisabled, why)
    } else {
        own
    };
    let reported = previous
        .filter(|status| status.observed_generation == Some(policy.generation))
        .and_then(|status| status.conditions.first());
    (sum.unjudged == 0 || is_news(ready.reason, reported)).then_some(Report {
        status,
        ready,
        workloads,
    })
}

/// Whether to report a reason although some namespaces have no tally yet, as happens when a
/// namespace or the leader is new.
///
/// A failure is always reported. `Progressing` replaces no other verdict, or each new namespace would
/// make the policy unready. But it does replace an outage, which must not seem to last once it is over.
fn is_news(reason: PolicyReason, reported: Option<&Condition>) -> bool {
    use PolicyReason::{Progressing, WebhookUnreachable};
    reason != Progressing
        || reported.is_none_or(|ready| {
            matches!(PolicyReason::of(ready), Some(Progressing | WebhookUnreachable))
        })
}

/// The tallies of one policy, added up over its namespaces.
#[derive(Default)]
struct Sum<'a> {
    /// Only the counts of this status are filled.
    counts: SpreadPolicyStatus,
    /// How many namespaces the policy selects.
    namespaces: usize,
    /// How many of the policy's namespaces have no tally yet.
    unjudged: usize,
    /// The spreads and Rebalancers that cannot be written.
    unwritten: Vec<Problem>,
    /// How many of those are spreads.
    unwritten_spreads: i32,
    /// The first spreads that are not `Ready`.
    unready_spreads: Vec<Problem>,
    unready_rebalancers: Vec<&'a Problem>,
    notices: Vec<&'a (Topic, Problem)>,
    misfits: BTreeSet<&'a String>,
}

impl<'a> Sum<'a> {
    fn add(
        &mut self,
        policy: &FleetPolicy,
        tally: &'a Tally,
        spread: &dyn Fn(&Id) -> Option<Arc<Spread>>,
    ) {
        let Tally { namespace, covered, skipped, opted_out, own_spreads, outranked, .. } = tally;
        self.counts.skipped += skipped;
        self.counts.opted_out += opted_out;
        self.counts.own_spreads += own_spreads;
        self.counts.outranked += outranked;
        self.counts.workloads +=
            to_i32(covered.len() as u64) + skipped + opted_out + own_spreads + outranked;
        self.unwritten.extend_from_slice(&tally.unwritten_rebalancers);
        self.unready_rebalancers.extend(&tally.unready_rebalancers);
        self.notices.extend(&tally.notices);
        self.misfits.extend(&tally.skipped_for_nodes);
        if !policy.is_enforced() {
            self.counts.covered += to_i32(covered.len() as u64);
            return;
        }
        for Covered { target, spec_hash, failure } in covered {
            let spread = spread(&Id::new(namespace, generated_name(target)));
            let is_kept = |spread: &Arc<Spread>| {
                spread.origin().is_some_and(|origin| origin.spec_hash == *spec_hash)
                    && policy.has_marked(spread)
            };
            if let Some(spread) = spread.filter(is_kept) {
                let ready = spread.status.conditions.iter().find(|condition| {
                    condition.observed_generation == Some(spread.generation)
                        && condition.type_ == READY
                });
                match ready {
                    // Either the spread's reconciler has yet to see a new workload, or this tally has
                    // yet to see that the workload is gone.
                    Some(ready)
                        if SpreadReason::of(ready) == Some(SpreadReason::TargetNotFound) =>
                    {
                        self.counts.updating += 1
                    }
                    Some(ready @ Condition { reason, message, .. }) if is_unready(ready) => {
                        self.counts.covered += 1;
                        self.counts.not_ready += 1;
                        if self.unready_spreads.len() < MAX_PROBLEMS {
                            self.unready_spreads
                                .push(Problem::new(namespace, target, reason, message));
                        }
                    }
                    _ if spread.is_counted() => self.counts.covered += 1,
                    _ => self.counts.updating += 1,
                }
            } else {
                self.counts.updating += 1;
                self.unwritten_spreads += i32::from(failure.is_some());
                self.unwritten
                    .extend(failure.as_ref().map(|why| Problem::of(namespace, target, why)));
            }
        }
    }

    fn status(&self, policy: &FleetPolicy) -> SpreadPolicyStatus {
        let notices = self.notices.iter().map(|(_, problem)| problem);
        let others = self.unready_rebalancers.iter().copied().chain(notices);
        let problems = self.unwritten.iter().chain(&self.unready_spreads).chain(others);
        let mut misfits = self.misfits.clone();
        // Any misfit that the status has so far may belong to a namespace that has no tally yet.
        if self.unjudged > 0 {
            misfits.extend(&policy.skipped_for_nodes);
        }
        SpreadPolicyStatus {
            problems: problems.take(MAX_PROBLEMS).cloned().collect(),
            skipped_for_nodes: misfits.into_iter().take(MAX_MISFITS).cloned().collect(),
            ..self.counts.clone()
        }
    }

    fn workloads(&self, status: &SpreadPolicyStatus) -> Verdict<WorkloadsReason> {
        let (unwritten, not_ready) = (self.unwritten.len(), status.not_ready);
        let (unready_rebalancers, first) =
            (self.unready_rebalancers.len(), example(status.problems.first()));
        if unwritten > 0 {
            let why = format!("{unwritten} spread(s) or Rebalancer(s) cannot be written, {first}");
            Verdict::no(WorkloadsReason::SpreadsNotWritten, why)
        } else if not_ready > 0 {
            let why = format!("{not_ready} spread(s) are not Ready, {first}");
            Verdict::no(WorkloadsReason::SpreadsNotReady, why)
        } else if unready_rebalancers > 0 {
            let why = format!("{unready_rebalancers} Rebalancer(s) are not Ready, {first}");
            Verdict::no(WorkloadsReason::RebalancersNotReady, why)
        } else {
            Verdict::yes(WorkloadsReason::NoFailures, "")
        }
    }

    /// Whether the policy has taken effect. The trouble of some workloads is only noted in the message.
    fn ready(
        &self,
        policy: &FleetPolicy,
        status: &SpreadPolicyStatus,
        trouble: &Verdict<WorkloadsReason>,
    ) -> Verdict<PolicyReason> {
        let SpreadPolicyStatus { workloads, covered, skipped, .. } = *status;
        let (updating, unjudged) = (status.updating - self.unwritten_spreads, self.unjudged);
        let first_about = |wanted: Topic| {
            self.notices.iter().find(|(topic, _)| *topic == wanted).map(|(_, problem)| problem)
        };
        let mut share = format!("{covered} of {workloads} workload(s)");
        if skipped > 0 {
            share += &format!("; {skipped} skipped, as status.problems says");
        }
        if covered == 0 && status.outranked > 0 {
            share += &format!("; {} follow another policy", status.outranked);
        }
        if first_about(Topic::Mistake).is_some() {
            share += "; some settings are ignored, as status.problems says";
        }
        if self.namespaces == 0 {
            share += ", since spec.namespaceSelector matches no namespace";
        } else if workloads == 0 {
            share += ", since spec.workloads matches nothing in its namespaces";
        }
        if !trouble.holds {
            share += &format!(". {}", trouble.message);
        }
        if unjudged > 0 || updating > 0 {
            let why =
                format!("{unjudged} namespace(s) and {updating} workload(s) are yet to be reached");
            Verdict::no(PolicyReason::Progressing, why)
        } else if covered == 0 && self.unwritten_spreads > 0 {
            Verdict::no(PolicyReason::SpreadsNotWritten, &trouble.message)
        } else if !policy.is_enforced() {
            Verdict::yes(PolicyReason::Auditing, format!("Enforce would cover {share}"))
        } else if covered == 0 && skipped > 0 {
            let first = example(first_about(Topic::Skip));
            let why = format!("It covers nothing, and skips {skipped} workload(s), {first}");
            Verdict::no(PolicyReason::AllSkipped, why)
        } else if policy.template.is_paused {
            Verdict::yes(PolicyReason::Paused, format!("New pods start unplaced in {share}"))
        } else {
            Verdict::yes(PolicyReason::Enforcing, format!("It covers {share}"))
        }
    }
}

fn example(problem: Option<&Problem>) -> String {
    problem.map_or_else(String::new, |Problem { namespace, kind, name, message, .. }| {
        format!("such as {kind} {namespace}/{name}: {message}")
    })
}
