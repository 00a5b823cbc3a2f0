//! One reconcile of a spread: adopt, recount, write the status, then act on pods.

use std::{collections::HashSet, time::Duration};

use futures::TryFutureExt;
use spread_core::{
    api::WorkloadSpreadStatus,
    clock::Clock,
    event::Event,
    ledger::{Expired, Expiry, recount::Snapshot},
    objects::{Pod, Workload},
    placement::{TargetView, openings, ordinal},
    rescheduling::{Reopening, renewal},
    spread::Origin,
    timers::RECOUNT_PAUSES,
};
use spread_shared::cluster::{Error, Result};

use super::{
    adoption::Adoption,
    moves::Rescheduler,
    owners::Owners,
    pods::Writer,
    report::{Evidence, Reporter},
    scope::{Scope, usable},
    volumes::Volumes,
};
use crate::cluster::Actions;

/// The pause while pods await adoption or are missing from our cache.
const INCOMPLETE_RECHECK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct State {
    /// The generation and the origin that others have been told of.
    pub spec: Option<(i64, Option<(Origin, bool)>)>,
    pub expiry: Expiry,
    pub reporter: Reporter,
    adoption: Adoption,
    reopening: Reopening,
    writer: Writer,
    owners: Owners,
    volumes: Volumes,
    rescheduler: Rescheduler,
    reported_unplaced: HashSet<String>,
}

impl State {
    pub async fn recount<C: Actions>(&mut self, scope: &Scope<'_, C>) -> Result {
        let Scope { context, request, policy, .. } = *scope;
        let template = self.reporter.check(scope).await?;
        let declared = self.reporter.declared();
        self.writer.begin(request);
        self.adoption.run(scope, &self.reporter, &mut self.writer).await;
        let view = scope.view();
        let expired = self.find_expired(scope, &view).await?;
        self.volumes.refresh(scope, &view, &template, declared).await;
        self.owners.check(scope, &view).await;
        if !expired.creating.is_empty() {
            self.owners.shortage.note_expiry(&policy.target);
        }
        let is_complete = scope.spread.is_counted() || scope.has_every_pod().await?;
        let may_settle = scope.may_settle().await?;

        // From here to the write nothing waits, so the webhook has little time to get in between.
        let spread = scope.latest()?;
        // The allow-list may have changed meanwhile, and taken the target out of our cache.
        if !matches!(usable(context, &spread, request), Ok(Some(_))) {
            return Err(Error::Conflict);
        }
        let view = scope.view();
        let awaiting = self.adoption.awaiting(scope, &view, &self.writer);
        // A pod that awaits adoption stays out of sight, so that its creating record stands in.
        let pods: Vec<_> = view.pods().filter(|pod| !awaiting.contains(&pod.uid)).collect();
        let now = context.cluster().now();
        let survey = context.store.read().survey(&view, &spread, policy, declared);
        let fits = template.fits(context.store.read().all_nodes());
        let nodes = |subset| template.nodes(subset, context.store.read().all_nodes());
        let outdated =
            self.rescheduler.observe((scope, &spread), (&pods, &survey), &self.volumes, now);
        let gained_node = self.reopening.gained_node(policy, (&spread.status, &survey), nodes);
        let snapshot = Snapshot {
            spread: &spread,
            policy,
            size: self.reporter.size(&view),
            owners: &Vec::from_iter(view.owners()),
            pods: &pods,
            void: &self.expiry.void(&expired),
            gained_node: &gained_node,
            now,
        };
        let known = self.rescheduler.circumstances(
            (scope, &spread),
            (&pods, &outdated),
            (&template, &fits),
            &self.volumes,
        );
        let mut plan = snapshot.recount(&known);
        if !(is_complete && awaiting.is_empty()) {
            plan.status.observed_generation = spread.status.observed_generation;
            scope.requeue_in(INCOMPLETE_RECHECK);
        } else {
            // One that is yet to be applied will most likely have the usual ordinals.
            let usual = Workload::default();
            let owner = view.target.as_deref().unwrap_or(&usual);
            let settled = ordinal::settled(&spread, policy, &plan.status, owner, &pods);
            plan.status.settled_ordinals = if may_settle { settled } else { None };
        }
        let evidence = Evidence {
            survey: &survey,
            template: &template,
            fits: &fits,
            waits: &self.rescheduler.waits,
            volumes: &self.volumes,
            refusal: self.owners.shortage.refusal.as_ref(),
            outdated_costs: plan.costs.len(),
            domains: &known.domains,
        };
        self.reporter.describe(scope, evidence, &spread, &mut plan.status);

        // These costs race the rollout, so they do not wait for a write that may conflict.
        let started = scope.instant();
        let commit = self.reporter.commit(context, &spread, &plan.status);
        let commit = commit.map_ok(|()| scope.instant() - started);
        let (took, ()) = tokio::join!(commit, self.writer.hold_back(scope, &plan.held_back));
        // Admission takes three requests from its read of the status to its write.
        scope.pause_for((took? * 4).min(RECOUNT_PAUSES.1));

        expired.events().for_each(|event| scope.publish(event));
        self.expiry.settle(&plan.status, request);
        self.reopening.settle(policy, (&plan.status, &survey), nodes);
        let has_freed = |i: &usize| self.rescheduler.waits.has_freed(&policy.subsets[*i].name);
        if !gained_node.is_empty() || renewal::awaited(&survey).iter().any(has_freed) {
            self.rescheduler.inherit(&pods);
            scope.requeue_now();
        }
        scope.report_closures(&spread.status, &plan.status);
        scope.requeue_by(now, plan.until);

        self.rescheduler.run(scope, (&pods, &plan, outdated), &template, &mut self.writer).await;
        if !policy.is_paused {
            scope.report_unplaced(&plan.unplaced, &mut self.reported_unplaced);
            self.writer.mark(scope, &pods, &plan.costs).await;
        }
        self.owners.nudge(scope, &view).await;
        Ok(())
    }

    async fn find_expired<C: Actions>(
        &mut self,
        scope: &Scope<'_, C>,
        view: &TargetView,
    ) -> Result<Expired> {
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

impl<C: Actions> Scope<'_, C> {
    /// `observedGeneration` tells the webhook to trust the ledger. Pods that an earlier spread of this
    /// name placed have no record, so it must wait until our cache has all of them.
    async fn has_every_pod(&self) -> Result<bool> {
        let live = self.live_pods().await?;
        let (spread, view) = (self.latest()?, self.view());
        let entries = spread.status.versioned_subset_statuses.values().flatten();
        let recorded: HashSet<_> =
            entries.flat_map(|entry| entry.creating_pods.keys()).map(String::as_str).collect();
        let cached: HashSet<_> = view.pods.iter().map(|pod| &pod.uid).collect();
        let is_placed = |pod: &Pod| self.subset_of(pod).is_some() && self.policy.covers(pod);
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
        if !self.policy.target.kind.is_ordinal() {
            return Ok(false);
        }
        let (view, usual) = (self.view(), Workload::default());
        let owner = view.target.as_deref().unwrap_or(&usual);
        if ordinal::is_settled(spread, owner) {
            return Ok(true);
        }
        let settles = |owner: &Workload, pods: Vec<&Pod>| {
            ordinal::settled(spread, self.policy, &spread.status, owner, &pods).is_some()
        };
        if !settles(owner, view.pods().collect()) {
            return Ok(false);
        }
        let Some(live) = cluster.workload(&spread.id.namespace, &self.policy.target).await? else {
            return Ok(true);
        };
        let pods = cluster.pods(&live).await?;
        let is_ours = |pod: &&Pod| pod.is_owned_by(&live.uid) && self.policy.covers(pod);
        Ok(settles(&live, pods.iter().filter(is_ours).collect()))
    }

    fn report_closures(&self, before: &WorkloadSpreadStatus, after: &WorkloadSpreadStatus) {
        for (subset, entry) in after.subset_statuses.iter().enumerate() {
            let mut earlier = before.subset_statuses.iter();
            let was_closed =
                earlier.any(|old| old.name == entry.name && old.closed_since().is_some());
            match entry.closed_since().zip(entry.schedulable()) {
                Some((since, condition)) if !was_closed => {
                    let until = openings::reopens_at(self.policy, subset, since);
                    self.publish(Event::closed(&entry.name, until, &condition.message));
                }
                None if was_closed => self.publish(Event::reopened(&entry.name)),
                _ => {}
            }
        }
    }

    /// A pod that the scheduler has yet to see is not reported: it may be adopted once it is bound.
    fn report_unplaced(&self, unplaced: &[&Pod], reported: &mut HashSet<String>) {
        let mut stuck = unplaced.to_vec();
        stuck.retain(|pod| pod.node.is_some() || pod.unschedulable.is_some());
        if stuck.iter().any(|pod| !reported.contains(&pod.uid)) {
            self.publish(Event::unplaced(&stuck));
        }
        *reported = stuck.iter().map(|pod| pod.uid.clone()).collect();
    }
}
