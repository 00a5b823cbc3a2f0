//! The SpreadPolicy. [`watches`] wake the namespaces that a change concerns, [`sites`] keeps the
//! spreads of each, and a policy's own reconcile only adds up what those found.

mod sites;
mod watches;
mod writes;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use parking_lot::{Mutex, RwLock};
use spread_core::{
    condition::Verdict,
    fleet::{self, FleetPolicy, SpreadPolicy, SpreadPolicyStatus, StoredPolicy, Tally},
    objects::Namespace,
};
use spread_shared::{cache::Cache, cluster::Result};

use crate::{
    context::Context,
    extension::{Gauge, Objects, Operator, Scope},
    queues::Queues,
    runtime::Queue,
    settings::Feature,
};

/// A status is written no more often, however many of its spreads change.
const STATUS_PAUSE: Duration = Duration::from_secs(1);

/// What the three parts share.
#[derive(Default)]
pub struct Shared {
    policies: RwLock<Cache<StoredPolicy>>,
    /// Empty while there is no policy.
    namespaces: RwLock<Cache<Namespace>>,
    /// By namespace, what its last reconcile found, or why that failed.
    findings: Mutex<BTreeMap<String, Result<Tallies>>>,
    pace: writes::Pace,
}

/// By the UID and the generation of the policy.
type Tallies = HashMap<(String, i64), Tally>;

#[derive(Default)]
pub struct PolicyReporter;

impl Operator for PolicyReporter {
    type Object = SpreadPolicy;
    type Reason = &'static str;
    type Shared = Shared;
    const KIND: &str = "SpreadPolicy";
    const GAUGES: &[Gauge<SpreadPolicyStatus>] = &[
        ("policy_workloads", "Workloads that it selects", |status| status.workloads),
        ("policy_covered_workloads", "Those whose spread is up to date", |status| status.covered),
        ("policy_skipped_workloads", "Those that a spread might keep from running", |status| {
            status.skipped
        }),
    ];
    const ROUTINE: &[&str] = &["Progressing"];

    fn conditions(status: &SpreadPolicyStatus) -> &[Condition] {
        &status.conditions
    }

    fn queue(queues: &Queues) -> &Queue {
        &queues.policies
    }

    async fn watch(context: &Arc<Context>, shared: &Arc<Shared>) {
        let serve = context
            .queues
            .sites
            .serve(sites::Sites { context: context.clone(), shared: shared.clone() });
        tokio::join!(serve, watches::follow(context, shared));
    }

    async fn reconcile(
        &mut self,
        scope: &Scope<'_>,
        object: &SpreadPolicy,
        _: &Objects<SpreadPolicy>,
        shared: &Shared,
    ) -> Result {
        scope.pause_for(STATUS_PAUSE);
        let policy = FleetPolicy::new(object.clone()).filter(|_| !scope.is_deleting());
        match policy.and_then(|policy| summarise(scope.context, shared, &policy, object)) {
            Some((status, ready)) => scope.commit(&status, &[ready.any()], false).await,
            None => Ok(()),
        }
    }
}

/// `None` while there is nothing to say that is better than what the status says.
fn summarise(
    context: &Context,
    shared: &Shared,
    policy: &FleetPolicy,
    object: &SpreadPolicy,
) -> Option<(SpreadPolicyStatus, Verdict)> {
    let outage =
        context.coverage.read().outage().map(|why| why.convert()).filter(|_| policy.is_enforced());
    let (namespaces, findings) = (shared.namespaces.read(), shared.findings.lock());
    let selected =
        namespaces.all().filter(|one| !one.terminating && policy.selects_namespace(&one.labels));
    let (mut tallies, mut unjudged, mut failure) = (Vec::new(), 0, None);
    for name in selected.map(|namespace| &namespace.id.name) {
        match findings.get(name) {
            Some(Ok(all))
                if let Some(tally) = all.get(&(policy.uid.clone(), policy.generation)) =>
            {
                tallies.push(tally)
            }
            Some(Err(error)) => {
                unjudged += 1;
                failure = Some(Verdict::no("ReconcileFailed", format!("Namespace {name}: {error}")))
            }
            _ => unjudged += 1,
        }
    }
    if !namespaces.is_synced() {
        return None;
    }
    let (status, ready) =
        fleet::summarise(policy, (&tallies, unjudged), |id| context.spreads().get(id));
    let is_idle = policy.spec.rebalance.is_some() && !context.settings.serves(Feature::Rebalancer);
    let idle = is_idle.then(|| {
        Verdict::no(
            "RebalancerDisabled",
            "spec.rebalance moves nothing; set the chart's rebalancer.enabled",
        )
    });
    let ready = outage.or(failure).or(idle.filter(|_| ready.holds)).unwrap_or(ready);
    let reported = object
        .status
        .as_ref()
        .filter(|status| status.observed_generation == Some(policy.generation));
    let reported = reported.and_then(|status| status.conditions.first());
    (unjudged == 0 || is_news(ready.reason, reported.map(|ready| &*ready.reason)))
        .then_some((status, ready))
}

/// Whether to report a reason although some namespaces are yet to be judged, as they are when they
/// or the leader are new. Progress alone replaces no verdict, but a failure is never kept back, and
/// an outage is not said to last once it is over.
fn is_news(reason: &str, reported: Option<&str>) -> bool {
    reason != "Progressing" || matches!(reported, None | Some("Progressing" | "WebhookUnreachable"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_namespaces_hide_neither_an_outage_nor_its_end_and_do_not_unsettle_a_policy() {
        assert!(is_news("WebhookUnreachable", Some("Enforcing")));
        assert!(is_news("SpreadsNotReady", Some("Enforcing")));
        assert!(is_news("Progressing", Some("WebhookUnreachable")));
        assert!(!is_news("Progressing", Some("Enforcing")));
    }
}
