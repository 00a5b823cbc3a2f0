//! What the reconcile of one namespace leaves for the policies' statuses, and when the next is needed.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde_json::Value;

use super::{
    Fleet, FleetPolicy, Notice, Outcome, PolicyVersion, Problem, Ruling, Site, StoredPolicy,
    WriteFailures, WriteReason, rebalancers,
};
use crate::{
    condition::{Reason, Verdict},
    objects::{Namespace, Target},
    rebalancer::RebalancerReason,
    spread::{Spread, generated_name},
};

pub(super) const MAX_PROBLEMS: usize = 10;
const MAX_MESSAGE_BYTES: usize = 400;

/// The tally of each policy that selects a namespace.
pub type Tallies = HashMap<PolicyVersion, Tally>;

/// What the last reconcile of a namespace found, or the error that it ended with.
pub type Finding = Result<Tallies, String>;

/// What one version of a policy makes of one namespace.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub(super) namespace: String,
    pub(super) covered: Vec<Covered>,
    pub(super) skipped: i32,
    pub(super) opted_out: i32,
    pub(super) own_spreads: i32,
    pub(super) outranked: i32,
    /// The [`Misfit`](super::Misfit)s that the policy's status must remember.
    pub(super) skipped_for_nodes: Vec<String>,
    pub(super) unwritten_rebalancers: Vec<Problem>,
    /// The Rebalancers that are not `Ready`, unless their workload chose that.
    pub(super) unready_rebalancers: Vec<Problem>,
    /// The first problems that do not by themselves make the policy unready, in order of their topic.
    pub(super) notices: Vec<(Topic, Problem)>,
}

/// What a problem that leaves the policy `Ready` is about. A status has room for few problems, and
/// lists them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// A setting that is ignored, which its author can correct at once.
    Mistake,
    Skip,
    /// What may well be intended, such as a workload that chose not to be rebalanced.
    Hint,
}

/// A workload that is to have the policy's spread.
#[derive(Clone, Debug)]
pub(super) struct Covered {
    pub target: Target,
    /// The [hash](crate::spread::Origin::spec_hash) of that spread's spec, with the workload's overrides.
    pub spec_hash: u64,
    /// Why the spread cannot be written, if it cannot.
    pub failure: Option<Verdict<WriteReason>>,
}

/// What came of carrying out the plan for a namespace.
#[derive(Clone, Copy)]
pub struct Applied<'a> {
    pub namespace: &'a str,
    pub rulings: &'a [Ruling<'a>],
    pub spread_failures: &'a WriteFailures,
    /// The manifests of all Rebalancers in the namespace.
    pub rebalancers: &'a [Value],
    pub rebalancer_failures: &'a [RebalancerFailure<'a>],
}

/// A workload whose Rebalancer cannot be written.
pub struct RebalancerFailure<'a> {
    pub ruling: &'a Ruling<'a>,
    /// What the API server answered.
    pub answer: String,
}

pub struct SiteReport {
    pub tallies: Tallies,
    /// Whether a write has failed. No watch reports the end of its cause, such as a quota.
    pub needs_recheck: bool,
}

/// Whether a namespace needs a reconcile, as far as the caches know.
pub fn has_work<'a>(
    policies: impl Iterator<Item = &'a StoredPolicy>,
    namespace: Option<&Namespace>,
    last_finding: Option<&Finding>,
    spreads: &[Arc<Spread>],
) -> bool {
    let mut policies = policies.filter_map(|stored| stored.policy.as_ref());
    let is_selected = namespace.is_some_and(|namespace| {
        policies.any(|policy| policy.selects_namespace(&namespace.labels))
    });
    // A namespace that is no longer selected, and has no generated spread, may still have a generated
    // Rebalancer to delete.
    let was_selected = matches!(last_finding, Some(Ok(tallies)) if !tallies.is_empty());
    is_selected
        || was_selected
        || spreads.iter().any(|spread| spread.is_dependent || spread.origin().is_some())
}

impl Site<'_> {
    /// `fleet` has only the policies that select this namespace.
    pub fn report(&self, fleet: &Fleet, applied: Applied<'_>) -> SiteReport {
        let tally = |policy: &FleetPolicy| {
            let mut tally = Tally::new(policy, applied);
            if let Some(notice) = self.notice(policy) {
                tally
                    .notices
                    .insert(0, (Topic::Mistake, Problem::of_namespace(applied.namespace, &notice)));
            }
            (policy.version(), tally)
        };
        let tallies: Tallies = fleet.all().map(tally).collect();
        let needs_recheck =
            applied.spread_failures.has_refusals() || !applied.rebalancer_failures.is_empty();
        SiteReport { tallies, needs_recheck }
    }
}

impl Tally {
    pub(super) fn new(policy: &FleetPolicy, applied: Applied<'_>) -> Self {
        let namespace = applied.namespace;
        let mut tally = Self { namespace: namespace.into(), ..Self::default() };
        for ruling in applied.rulings.iter().filter(|ruling| ruling.policy.uid == policy.uid) {
            tally.add_ruling(ruling, applied.spread_failures);
        }
        for RebalancerFailure { ruling, answer } in applied.rebalancer_failures {
            if ruling.policy.uid == policy.uid {
                let why =
                    Verdict::no(WriteReason::WriteFailed, format!("Its Rebalancer: {answer}"));
                tally.unwritten_rebalancers.push(Problem::of(
                    namespace,
                    &ruling.workload.target,
                    &why,
                ));
            }
        }
        let failures = rebalancers::failures(policy, applied.rebalancers);
        for Covered { target, .. } in &tally.covered {
            let Some(ready) = failures.get(&*generated_name(target)) else { continue };
            let message = format!("Its Rebalancer: {}", ready.message);
            let problem = Problem::new(namespace, target, &ready.reason, &message);
            match Severity::of_rebalancer(ready) {
                Severity::Ignored => {}
                Severity::Notice => tally.notices.push((Topic::Hint, problem)),
                Severity::Failure => tally.unready_rebalancers.push(problem),
            }
        }
        tally.notices.sort_by_key(|(topic, _)| *topic);
        tally.notices.truncate(MAX_PROBLEMS);
        tally.notices.shrink_to_fit();
        tally
    }

    fn add_ruling(&mut self, ruling: &Ruling<'_>, failures: &WriteFailures) {
        let target = &ruling.workload.target;
        for notice in &ruling.notices {
            let topic = if notice.reason.is_mistake() { Topic::Mistake } else { Topic::Hint };
            self.notices.push((topic, Problem::of(&self.namespace, target, notice)));
        }
        match &ruling.outcome {
            Outcome::Covered => {
                let failure = failures.of(&generated_name(target));
                let spec_hash = ruling.policy.origin.spec_hash;
                self.covered.push(Covered { target: target.clone(), spec_hash, failure });
            }
            Outcome::OptedOut => self.opted_out += 1,
            Outcome::OwnSpread(_) => self.own_spreads += 1,
            Outcome::Outranked(_) => self.outranked += 1,
            Outcome::Skipped(why, misfit) => {
                // An audit remembers no skip. The nodes are judged when the policy is first enforced.
                if ruling.policy.is_enforced() {
                    self.skipped_for_nodes.extend(misfit.as_ref().map(ToString::to_string));
                }
                self.skipped += 1;
                self.notices.push((Topic::Skip, Problem::of(&self.namespace, target, why)));
            }
        }
    }
}

/// What an unready Rebalancer means for its policy.
enum Severity {
    Ignored,
    Notice,
    Failure,
}

impl Severity {
    fn of_rebalancer(ready: &Condition) -> Self {
        use RebalancerReason::*;
        match RebalancerReason::of(ready) {
            // The spread's own status reports these two, and with less delay.
            Some(SpreadNotFound | TargetNotFound) => Self::Ignored,
            // These two are the workload's own choice.
            Some(SurgeForbidden | PodsLeftAlone) => Self::Notice,
            _ => Self::Failure,
        }
    }
}

impl Problem {
    pub(super) fn of(namespace: &str, target: &Target, why: &Verdict<impl Reason>) -> Self {
        Self::new(namespace, target, why.reason.name(), &why.message)
    }

    fn of_namespace(name: &str, notice: &Notice) -> Self {
        Self {
            namespace: name.into(),
            kind: "Namespace".into(),
            name: name.into(),
            reason: notice.reason.name().into(),
            message: notice.message.clone(),
        }
    }

    /// `reason` is text, because a problem may quote the stored condition of a spread or a Rebalancer.
    pub(super) fn new(namespace: &str, target: &Target, reason: &str, message: &str) -> Self {
        Self {
            namespace: namespace.into(),
            kind: target.kind.name().into(),
            name: target.name.clone(),
            reason: reason.into(),
            message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
        }
    }
}
