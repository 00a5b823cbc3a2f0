//! A policy's status, from what was found in each namespace.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use super::{FleetPolicy, Outcome, Problem, Ruling, SpreadPolicyStatus, rebalancers};
use crate::{
    api::to_i32,
    condition::{Verdict, is_unready},
    objects::{Id, Target},
    spread::{Spread, generated_name},
};

const MAX_PROBLEMS: usize = 10;
/// They take some 300 KiB of the 1.5 MiB that an object may have.
const MAX_MISFITS: usize = 10_000;
const MAX_MESSAGE_BYTES: usize = 400;

/// What one version of a policy makes of one namespace.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    namespace: String,
    /// The workloads that are to have its spread, each with why that cannot be written.
    covered: Vec<(Target, Option<Verdict>)>,
    /// Those whose Rebalancer cannot be written.
    unwritten: Vec<Problem>,
    /// Those whose Rebalancer is not `Ready` although it could be.
    blocked: Vec<Problem>,
    /// Of all the others.
    counts: SpreadPolicyStatus,
}

impl Tally {
    /// `failure` says why the spread of this name cannot be written, if it cannot.
    pub fn new<'a>(
        namespace: &str,
        rulings: impl Iterator<Item = &'a Ruling<'a>>,
        failure: impl Fn(&str) -> Option<Verdict>,
    ) -> Self {
        let mut tally = Self { namespace: namespace.into(), ..Self::default() };
        for Ruling { policy, workload, outcome } in rulings {
            let (counts, target) = (&mut tally.counts, &workload.target);
            match outcome {
                Outcome::Covered => {
                    tally.covered.push((target.clone(), failure(&generated_name(target))))
                }
                Outcome::OptedOut => counts.opted_out += 1,
                Outcome::OwnSpread(_) => counts.own_spreads += 1,
                Outcome::Outranked(_) => counts.outranked += 1,
                Outcome::Skipped(why, misfit) => {
                    // An audit covers nothing, so the look that counts is yet to come.
                    let lasting = misfit.iter().filter(|_| policy.is_enforced());
                    counts.skipped_for_nodes.extend(lasting.map(ToString::to_string));
                    counts.skipped += 1;
                    counts.problems.push(problem(namespace, target, why.reason, &why.message));
                    counts.problems.truncate(MAX_PROBLEMS);
                }
            }
        }
        tally
    }

    /// Notes that a workload's Rebalancer cannot be written.
    pub fn add_failure(&mut self, target: &Target, why: &Verdict) {
        self.unwritten.push(problem(&self.namespace, target, why.reason, &why.message));
    }

    /// Notes the policy's Rebalancers that are not `Ready`, given the manifests of all in the namespace.
    pub fn add_rebalancers(&mut self, policy: &FleetPolicy, existing: &[Value]) {
        for (target, _) in &self.covered {
            let Some(ready) = rebalancers::failure(policy, target, existing) else { continue };
            let message = format!("Its Rebalancer: {}", ready.message);
            let found = problem(&self.namespace, target, &ready.reason, &message);
            match ready.reason.as_str() {
                // The spread's own status tells these, and with less delay.
                "SpreadNotFound" | "TargetNotFound" => {}
                // The workload's own choice, which is listed as a skip is.
                "SurgeForbidden" | "PodsLeftAlone" => self.counts.problems.push(found),
                _ => self.blocked.push(found),
            }
        }
        self.counts.problems.truncate(MAX_PROBLEMS);
    }

    /// Whether it quotes a Rebalancer's failure, whose message can change unannounced.
    pub fn is_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }
}

/// The status and `Ready`. `unjudged` is how many of its namespaces have no tally yet.
pub fn summarise(
    policy: &FleetPolicy,
    (tallies, unjudged): (&[&Tally], usize),
    spread: impl Fn(&Id) -> Option<Arc<Spread>>,
) -> (SpreadPolicyStatus, Verdict) {
    let (mut status, mut unwritten) = (SpreadPolicyStatus::default(), Vec::new());
    for Tally { namespace, covered, counts, unwritten: refused, .. } in tallies {
        unwritten.extend_from_slice(refused);
        status.skipped += counts.skipped;
        status.opted_out += counts.opted_out;
        status.own_spreads += counts.own_spreads;
        status.outranked += counts.outranked;
        status.workloads += to_i32(covered.len() as u64);
        for (target, failure) in covered {
            let spread = spread(&Id::new(namespace, generated_name(target)));
            let spread = spread.filter(|spread| policy.is_kept_by(spread));
            let conditions = spread.iter().flat_map(|spread| {
                spread
                    .status
                    .conditions
                    .iter()
                    .filter(|one| one.observed_generation == Some(spread.generation))
            });
            let unready = conditions.clone().find(|one| is_unready(one));
            match (&spread, unready) {
                _ if !policy.is_enforced() => status.covered += 1,
                // The controller of spreads has yet to see a new workload, or we to see that it is gone.
                (_, Some(unready)) if unready.reason == "TargetNotFound" => status.updating += 1,
                (_, Some(unready)) => {
                    status.covered += 1;
                    status.not_ready += 1;
                    status.problems.push(problem(
                        namespace,
                        target,
                        &unready.reason,
                        &unready.message,
                    ));
                    status.problems.truncate(MAX_PROBLEMS);
                }
                (Some(spread), None) if spread.is_counted() => status.covered += 1,
                _ => {
                    status.updating += 1;
                    let failure = failure.as_ref().filter(|_| spread.is_none());
                    unwritten.extend(
                        failure.map(|why| problem(namespace, target, why.reason, &why.message)),
                    );
                }
            }
        }
    }
    status.workloads += status.skipped + status.opted_out + status.own_spreads + status.outranked;
    let skipped = tallies.iter().flat_map(|tally| &tally.counts.problems);
    let blocked = Vec::from_iter(tallies.iter().flat_map(|tally| tally.blocked.clone()));
    let problems = unwritten.iter().chain(&status.problems).chain(&blocked).chain(skipped);
    status.problems = problems.take(MAX_PROBLEMS).cloned().collect();
    // A namespace without a tally may have any of those that the status has so far.
    let earlier = policy.skipped_for_nodes.iter().filter(|_| unjudged > 0);
    let misfits = tallies.iter().flat_map(|tally| &tally.counts.skipped_for_nodes).chain(earlier);
    status.skipped_for_nodes =
        BTreeSet::from_iter(misfits).into_iter().take(MAX_MISFITS).cloned().collect();
    let ready = ready(policy, &status, (unwritten.len(), blocked.len()), unjudged);
    (status, ready)
}

fn ready(
    policy: &FleetPolicy,
    status: &SpreadPolicyStatus,
    (unwritten, blocked): (usize, usize),
    unjudged: usize,
) -> Verdict {
    let SpreadPolicyStatus { workloads, covered, not_ready, updating, skipped, .. } = *status;
    let first =
        status.problems.first().map(|Problem { namespace, kind, name, message, .. }| {
            format!("such as {kind} {namespace}/{name}: {message}")
        });
    let first = first.unwrap_or_default();
    let share = format!("{covered} of {workloads} workload(s)");
    let share = if skipped > 0 {
        format!("{share}; {skipped} skipped, as status.problems says")
    } else {
        share
    };
    if unwritten > 0 {
        Verdict::no(
            "SpreadsNotWritten",
            format!("{unwritten} spread(s) or Rebalancer(s) cannot be written, {first}"),
        )
    } else if not_ready > 0 {
        Verdict::no("SpreadsNotReady", format!("{not_ready} spread(s) are not Ready, {first}"))
    } else if blocked > 0 {
        Verdict::no(
            "RebalancersNotReady",
            format!("{blocked} Rebalancer(s) are not Ready, {first}"),
        )
    } else if unjudged > 0 || updating > 0 {
        Verdict::no(
            "Progressing",
            format!("{unjudged} namespace(s) and {updating} workload(s) are yet to be reached"),
        )
    } else if !policy.is_enforced() {
        Verdict::yes("Auditing", format!("Enforce would cover {share}"))
    } else if covered == 0 && skipped > 0 {
        Verdict::no(
            "AllSkipped",
            format!("It covers nothing, and skips {skipped} workload(s), {first}"),
        )
    } else if policy.template.is_paused {
        Verdict::yes("Paused", format!("New pods start unplaced in {share}"))
    } else {
        Verdict::yes("Enforcing", format!("It covers {share}"))
    }
}

fn problem(namespace: &str, target: &Target, reason: &str, message: &str) -> Problem {
    Problem {
        namespace: namespace.into(),
        kind: target.kind.name().into(),
        name: target.name.clone(),
        reason: reason.into(),
        message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
    }
}
