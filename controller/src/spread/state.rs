//! One reconcile of a spread: observe, take one [`step`](reconcile::step), and carry out its plan.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::TryFutureExt;
use spread_core::{
    api::WorkloadSpreadStatus,
    clock::Clock,
    condition::Verdict,
    ledger::{Expired, Expiry},
    objects::{Nodes, Pod, Workload},
    placement::{Revision, TargetView, ordinal},
    reconcile::{self, CheckedTarget, Memory, Observed, Plan},
    spread::{Origin, Spread, stable_hash},
    timers::RECOUNT_PAUSES,
};
use spread_shared::cluster::{Error, Result};

use super::{
    adoption::Adoption,
    owners::Owners,
    pods::Writer,
    scope::{Scope, usable},
    target::TargetCache,
    volumes::Volumes,
};
use crate::{
    context::{Context, Findings},
    gauges::Reading,
};

/// The pause while pods await adoption or are missing from our cache.
const INCOMPLETE_RECHECK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct State {
    /// The generation and the origin that others have been told of.
    pub spec: Option<(i64, Option<(Origin, bool)>)>,
    pub expiry: Expiry,
    memory: Memory,
    /// Whether the CRD, being Kruise's, dropped our additions from the last write.
    is_pruned: bool,
    // These remember what has been read, and which writes have failed.
    target: TargetCache,
    adoption: Adoption,
    volumes: Volumes,
    owners: Owners,
    writer: Writer,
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
        if !expired.creating.is_empty() {
            self.owners.shortage.note_expiry(&layout.target);
        }
        let has_every_pod = scope.spread.is_counted() || scope.has_every_pod().await?;
        let may_settle = scope.may_settle().await?;

        // From here to the write nothing waits, so the webhook has little time to get in between.
        let spread = scope.latest()?;
        // The allow-list may have changed meanwhile, and taken the target out of our cache.
        if !matches!(usable(context, &spread, request), Ok(Some(_))) {
            return Err(Error::Conflict);
        }
        let (view, now) = (scope.view(), context.cluster().now());
        let adopting = self.adoption.awaiting(scope, &view, &self.writer);
        let obstacle =
            context.coverage.read().obstacle(&spread.id.namespace).map(|why| why.convert());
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
                node_wait: context.node_wait(),
            };
            let (memory, plan) = reconcile::step(&self.memory, &observed, now);
            scope.share_findings(&target, &nodes, &memory, &plan);
            (memory, plan)
        };
        if !(has_every_pod && adopting.is_empty()) {
            scope.requeue_in(INCOMPLETE_RECHECK);
        }

        let started = scope.instant();
        let commit = commit(context, &spread, &plan.status, &mut self.is_pruned);
        let commit = commit.map_ok(|()| scope.instant() - started);
        let (took, ()) = tokio::join!(commit, self.writer.mark(scope, plan.urgent));
        // Admission takes three requests from its read of the status to its write.
        scope.pause_for((took? * 4).min(RECOUNT_PAUSES.1));
        self.memory = memory;
        self.expiry.settle(&plan.status, request);
        scope.requeue_by(now, plan.until);

        expired.events().chain(plan.events).for_each(|event| scope.publish(event));
        self.writer.remake(scope, plan.remakes).await;
        self.writer.mark(scope, plan.marks).await;
        self.owners.retry_refused(scope, &view).await;
        self.owners.nudge(scope, &view).await;
        Ok(())
    }

    /// Says why a spread is not in force.
    pub async fn refuse(&mut self, context: &Context, spread: &Spread, why: &Verdict) -> Result {
        let (memory, status, event) =
            reconcile::idle(&self.memory, spread, why, context.cluster().now());
        let findings =
            Findings { reading: Arc::new(Reading::of_conditions(&status)), ..Findings::default() };
        context.findings.lock().insert(spread.id.clone(), findings);
        commit(context, spread, &status, &mut self.is_pruned).await?;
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
    is_pruned: &mut bool,
) -> Result {
    if *status == base.status || (*is_pruned && status.pruned() == base.status) {
        return Ok(());
    }
    let written = context.cached.write(base, status).await;
    context.metrics.wrote("status", &written);
    if matches!(written, Err(Error::Conflict)) {
        context.cached.reread(&base.id).await?;
    }
    *is_pruned = written?.status.conditions.is_empty();
    Ok(())
}

impl Scope<'_> {
    /// Tells the gauges and the Rebalancer what was found, and the watch of nodes which of them matter.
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

    /// `observedGeneration` tells the webhook to trust the ledger. Pods that an earlier spread of this
    /// name placed have no record, so it must wait until our cache has all of them.
    async fn has_every_pod(&self) -> Result<bool> {
        let live = self.live_pods().await?;
        let (spread, view) = (self.latest()?, self.view());
        let entries = spread.status.versioned_subset_statuses.values().flatten();
        let recorded: HashSet<_> =
            entries.flat_map(|entry| entry.creating_pods.keys()).map(String::as_str).collect();
        let cached: HashSet<_> = view.pods.iter().map(|pod| &pod.uid).collect();
        let is_placed = |pod: &Pod| self.subset_of(pod).is_some() && self.layout.covers(pod);
        let is_ours = |pod: &&Pod| pod.is_active() && pod.owner.is_some() && is_placed(pod);
        let mut ours = live.iter().filter(is_ours);
        let lost =
            ours.any(|pod| !cached.contains(&pod.uid) && !recorded.contains(pod.record_key()));
        Ok(!lost)
    }

    /// `settledOrdinals` tells the webhook that no pod is on its way to where an earlier spec sent
    /// it. Our caches may lack the very scale-up or deletion that such a pod was made for.
    async fn may_settle(&self) -> Result<bool> {
        let (spread, cluster) = (self.spread, self.context.cluster());
        if !self.layout.target.kind.is_ordinal() {
            return Ok(false);
        }
        let (view, usual) = (self.view(), Workload::default());
        let owner = view.target.as_deref().unwrap_or(&usual);
        if ordinal::is_settled(spread, owner) {
            return Ok(true);
        }
        let settles = |owner: &Workload, pods: Vec<&Pod>| {
            ordinal::settled(spread, self.layout, &spread.status, owner, &pods).is_some()
        };
        if !settles(owner, view.pods().collect()) {
            return Ok(false);
        }
        let Some(live) = cluster.workload(&spread.id.namespace, &self.layout.target).await? else {
            return Ok(true);
        };
        let pods = cluster.pods(&live).await?;
        let is_ours = |pod: &&Pod| pod.is_owned_by(&live.uid) && self.layout.covers(pod);
        Ok(settles(&live, pods.iter().filter(is_ours).collect()))
    }
}
