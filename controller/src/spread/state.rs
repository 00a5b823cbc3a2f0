//! One reconcile of a spread: observe, take one [`step`](reconcile::step), and carry out its plan.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
};

use futures::TryFutureExt;
use spread_core::{
    api::WorkloadSpreadStatus,
    clock::Clock,
    ledger::{Expired, Expiry},
    objects::Nodes,
    placement::{Revision, TargetView},
    reconcile::{self, CheckedTarget, Idle, Memory, Observed, Plan, Progress, Pruning, Standing},
    spread::{Origin, Spread, stable_hash},
    status::descheduler::Evictions,
    timers::RECOUNT_PAUSES,
};
use spread_shared::cluster::{Error, Result};

use super::{
    adoption::Adoption,
    descheduler,
    owners::Owners,
    pods::Writer,
    scope::{Scope, standing},
    target::TargetCache,
    volumes::Volumes,
};
use crate::{
    context::{Context, Findings},
    gauges::Reading,
};

#[derive(Default)]
pub struct State {
    /// The summary that other reconcilers were last woken for.
    pub summary: Option<Summary>,
    pub expiry: Expiry,
    pub progress: Progress,
    memory: Memory,
    pruning: Pruning,
    // The remaining fields remember what has been read, and which writes have failed.
    target: TargetCache,
    adoption: Adoption,
    volumes: Volumes,
    owners: Owners,
    evictions: Evictions,
    writer: Writer,
}

/// The parts of a spread that the Role for outages and the SpreadPolicies depend on.
#[derive(PartialEq)]
pub struct Summary {
    generation: i64,
    origin: Option<Origin>,
    /// A SpreadPolicy stops covering some workloads whose generated spread is not `Ready`.
    is_generated_and_unready: bool,
}

impl Summary {
    pub fn of(spread: &Spread) -> Self {
        let origin = spread.origin().cloned();
        let is_generated_and_unready = origin.is_some() && spread.is_unready();
        Self { generation: spread.generation, origin, is_generated_and_unready }
    }
}

impl State {
    pub async fn recount(&mut self, scope: &Scope<'_>) -> Result {
        let Scope { context, request, layout, .. } = *scope;
        let target = self.target.check(scope).await?;
        self.writer.begin(request);
        self.adoption.run(scope, &target, &mut self.writer).await;
        let view = scope.view();
        let expired = self.find_expired(scope, &view).await?;
        self.volumes.refresh(scope, &view, &target.template, target.declared).await;
        self.owners.check(scope, &view).await;
        let has_futile_evictions =
            descheduler::evicts_in_vain(scope, &view, &mut self.evictions).await;
        if !expired.creating.is_empty() {
            self.owners.shortage.note_expiry(&layout.target);
        }
        let has_every_pod = scope.spread.is_counted() || scope.has_every_pod().await?;
        let may_settle = scope.may_settle().await?;

        // Nothing is awaited from here to the write, so the webhook has little time to change the
        // status in between.
        let spread = scope.latest()?;
        // The allow-list may have changed meanwhile, and taken the target out of our cache.
        if !matches!(standing(context, &spread), Standing::InForce(_)) {
            return Err(Error::Conflict);
        }
        let (view, now) = (scope.view(), context.cluster().now());
        let adopting = self.adoption.awaiting(scope, &view, &self.writer);
        let obstacle = context.coverage.read().obstacle(&spread.id.namespace);
        let (memory, plan) = {
            let store = context.store.read();
            let nodes = Nodes::new(store.all_nodes());
            let observed = Observed {
                spread: &spread,
                layout,
                view: &view,
                nodes: &nodes,
                target: &target,
                barriers: &self.volumes.barriers(&target.template, &view),
                adopting: &adopting,
                void: &self.expiry.void(&expired),
                has_every_pod,
                may_settle,
                reach: &context.reach(&store, &spread.id.namespace, layout),
                obstacle: obstacle.as_ref(),
                refusal: self.owners.shortage.refusal.as_ref(),
                refused: &self.owners.refused,
                has_futile_evictions,
                lessons: &context.lessons.read(),
                node_wait: context.node_wait(),
            };
            let (memory, plan) = reconcile::step(&self.memory, &observed, now);
            scope.share_findings(&target, &nodes, &memory, &plan);
            (memory, plan)
        };
        if !(has_every_pod && adopting.is_empty()) {
            scope.requeue_with_backoff();
        }

        let started = scope.instant();
        let is_held_back = self.progress.holds_back(&spread.status, &plan.status, request);
        let status = if is_held_back { &spread.status } else { &plan.status };
        let commit = commit(context, &spread, status, &mut self.pruning);
        let commit = commit.map_ok(|()| scope.instant() - started);
        let (took, ()) = tokio::join!(commit, self.writer.mark(scope, plan.urgent));
        // Admission takes three requests from its read of the status to its write. The pause leaves it
        // time for them.
        scope.pause_for((took? * 4).min(RECOUNT_PAUSES.1));
        self.memory = memory;
        self.expiry.settle(&plan.status, request);
        scope.requeue_by(now, plan.until);

        expired.events().chain(plan.events).for_each(|event| scope.publish(event));
        self.writer.remake(scope, plan.remakes).await;
        self.writer.mark(scope, plan.marks).await;
        self.owners.retry_refused(scope, &view).await;
        self.owners.nudge(scope, &view).await;
        if context.first_pods(&spread, &view).is_some() {
            context.queues.first_pods.changed(&spread.id, Some(""));
        }
        Ok(())
    }

    /// Says why a spread is not in force.
    pub async fn report_idle(&mut self, context: &Context, spread: &Spread, why: &Idle) -> Result {
        let (memory, status, event) =
            reconcile::idle(&self.memory, spread, why, context.cluster().now());
        let findings =
            Findings { reading: Arc::new(Reading::of_conditions(&status)), ..Findings::default() };
        context.findings.lock().insert(spread.id.clone(), findings);
        commit(context, spread, &status, &mut self.pruning).await?;
        self.memory = memory;
        event.into_iter().for_each(|event| context.publish(spread, event));
        Ok(())
    }

    async fn find_expired(&mut self, scope: &Scope<'_>, view: &TargetView) -> Result<Expired> {
        let mut expired = self.expiry.find(&scope.spread.status, view, scope.request);
        if !expired.creating.is_empty() {
            let live = scope.live_pods().await?;
            let placed = live.iter().filter(|pod| scope.subset_of(pod).is_some());
            expired.excuse(placed, scope.context.cluster().now());
            self.expiry.confirm(&mut expired, live.iter().chain(view.pods()), scope.request);
        }
        Ok(expired)
    }
}

/// Writes the status if the cluster would keep anything new of it.
async fn commit(
    context: &Context,
    base: &Spread,
    status: &WorkloadSpreadStatus,
    pruning: &mut Pruning,
) -> Result {
    let crd_changes = context.crd.changes.load(Ordering::SeqCst);
    if !pruning.needs_write(&base.status, status, crd_changes) {
        return Ok(());
    }
    let written = context.cached.write(base, status).await;
    context.metrics.wrote("status", &written);
    if matches!(written, Err(Error::Conflict)) {
        context.cached.reread(&base.id).await?;
    }
    if pruning.note_write(&written?.status, crd_changes) {
        context.crd.has_pruned.send_replace(true);
    }
    Ok(())
}

impl Scope<'_> {
    /// Shares what was found with the gauges and the Rebalancer, and notes which changes to nodes must
    /// wake this spread.
    fn share_findings(
        &self,
        target: &CheckedTarget,
        nodes: &Nodes<'_>,
        memory: &Memory,
        plan: &Plan<'_>,
    ) {
        let mut findings = self.context.findings.lock();
        let found = findings.entry(self.spread.id.clone()).or_default();
        found.reading = Arc::new(Reading::new(self.layout, &plan.survey, &plan.status));
        found.template = Some((target.template.clone(), self.spread.generation));
        let awaited = (0..self.layout.subsets.len()).filter(|_| memory.rescheduling.awaits_nodes());
        let pods = plan.survey.revisions.iter().flat_map(Revision::pods);
        found.nodes.renew(
            (&target.template, &BTreeSet::from_iter(awaited)),
            pods.filter_map(|pod| pod.node.as_deref()),
            (nodes.all(), |name| nodes.get(name)),
            stable_hash(&self.spread.uid),
        );
    }
}
