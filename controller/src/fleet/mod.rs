//! The SpreadPolicy. [`watches`] wake the namespaces that a change concerns, [`sites`] keeps the
//! spreads of each, and a policy's own reconcile only adds up what those found.

mod sites;
mod watches;
mod writes;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use parking_lot::{Mutex, RwLock};
use spread_core::{
    condition::{READY, Verdict},
    fleet::{self, FleetPolicy, SpreadPolicy, SpreadPolicyStatus, StoredPolicy, Tally},
    objects::Namespace,
};
use spread_shared::cluster::Result;

use crate::{
    cluster::Resources,
    context::{Context, Queues},
    extension::{Gauge, Objects, Operator, Scope},
    runtime::Queue,
    store::Table,
};

/// A status is written no more often, however many of its spreads change.
const STATUS_PAUSE: Duration = Duration::from_secs(1);

/// What the three parts share.
#[derive(Default)]
pub struct Shared {
    policies: RwLock<Table<StoredPolicy>>,
    /// Empty while there is no policy.
    namespaces: RwLock<Table<Namespace>>,
    /// By namespace, what its last reconcile found, or why that failed.
    findings: Mutex<BTreeMap<String, Result<Tallies>>>,
    pace: writes::Pace,
    /// Whether Rebalancers are served.
    is_rebalancing: AtomicBool,
}

impl Shared {
    pub fn set_rebalancing(&self, is_served: bool) {
        self.is_rebalancing.store(is_served, Ordering::Relaxed);
    }

    pub fn has_policies(&self) -> bool {
        self.policies.read().all().next().is_some()
    }
}

/// By the UID and the generation of the policy.
type Tallies = HashMap<(String, i64), Tally>;

#[derive(Default)]
pub struct PolicyReporter;

impl Operator for PolicyReporter {
    type Object = SpreadPolicy;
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

    async fn watch(context: &Arc<Context<impl Resources>>) {
        let serve = context.queues.sites.serve(sites::Sites(context.clone()));
        tokio::join!(serve, watches::follow(context));
    }

    async fn reconcile(
        &mut self,
        scope: &Scope<'_, impl Resources>,
        object: &SpreadPolicy,
        _: &Objects<SpreadPolicy>,
    ) -> Result {
        scope.pause_for(STATUS_PAUSE);
        let policy = FleetPolicy::new(object.clone()).filter(|_| !scope.is_deleting());
        match policy.and_then(|policy| summarise(scope.context, &policy, object)) {
            Some((status, ready)) => scope.commit(&status, &[(READY, &ready)], false).await,
            None => Ok(()),
        }
    }
}

/// `None` while there is nothing to say that is better than what the status says.
fn summarise<C: Resources>(
    context: &Context<C>,
    policy: &FleetPolicy,
    object: &SpreadPolicy,
) -> Option<(SpreadPolicyStatus, Verdict)> {
    let outage = context.coverage.read().outage().filter(|_| policy.is_enforced());
    let (namespaces, findings) = (context.fleet.namespaces.read(), context.fleet.findings.lock());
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
    let is_idle =
        policy.spec.rebalance.is_some() && !context.fleet.is_rebalancing.load(Ordering::Relaxed);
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
