//! The SpreadPolicy, in three parts. [`watches`] wakes the namespaces that a change concerns.
//! [`sites`] keeps the spreads of each namespace. A policy's own reconcile only adds up what was
//! found in its namespaces.

mod pacing;
mod sites;
mod watches;
mod writes;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use parking_lot::{Mutex, RwLock};
use spread_core::{
    fleet::{
        self, Finding, FleetPolicy, Observed, PolicyReason, Report, SpreadPolicy,
        SpreadPolicyStatus, StoredPolicy,
    },
    objects::Namespace,
};
use spread_shared::{cache::Cache, cluster::Result};

use self::pacing::PolicyEdits;
use crate::{
    context::Context,
    extension::{Gauge, Objects, Operator, Scope},
    queues::Queues,
    runtime::Queue,
    settings::Feature,
};

/// A policy's status is written at most this often, however many of its spreads change.
const STATUS_PAUSE: Duration = Duration::from_secs(1);

/// What the three parts share.
#[derive(Default)]
pub struct Shared {
    policies: RwLock<Cache<StoredPolicy>>,
    /// Empty while there is no policy.
    namespaces: RwLock<Cache<Namespace>>,
    /// What the last reconcile of each namespace found, by the namespace's name.
    findings: Mutex<BTreeMap<String, Finding>>,
    edits: PolicyEdits,
}

#[derive(Default)]
pub struct PolicyReporter;

impl Operator for PolicyReporter {
    type Object = SpreadPolicy;
    type Reason = PolicyReason;
    type Shared = Shared;
    const KIND: &str = "SpreadPolicy";
    const GAUGES: &[Gauge<SpreadPolicyStatus>] = &[
        ("policy_workloads", "Workloads that a policy selects", |status| status.workloads),
        ("policy_covered_workloads", "Selected workloads whose spread is up to date", |status| {
            status.covered
        }),
        ("policy_skipped_workloads", "Selected workloads that the policy skips", |status| {
            status.skipped
        }),
    ];
    const ROUTINE: &[PolicyReason] = &[PolicyReason::Progressing];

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
        if !scope.is_deleting()
            && let Some(Report { status, ready, workloads }) = report(scope.context, shared, object)
        {
            scope.commit(&status, &[ready.any(), workloads.any()], false).await?;
        }
        Ok(())
    }
}

/// Takes the policy's step on what the caches have. Returns `None` if there is nothing to write.
fn report(context: &Context, shared: &Shared, object: &SpreadPolicy) -> Option<Report> {
    let policy = FleetPolicy::new(object.clone())?;
    let outage = context.coverage.read().outage();
    let (namespaces, findings) = (shared.namespaces.read(), shared.findings.lock());
    if !namespaces.is_synced() {
        return None;
    }
    fleet::step(Observed {
        policy: &policy,
        previous: object.status.as_ref(),
        namespaces: &Vec::from_iter(namespaces.all().map(|namespace| &**namespace)),
        findings: &findings,
        spread: &|id| context.spreads().get(id),
        outage,
        serves_rebalancers: context.settings.serves(Feature::Rebalancer),
    })
}
