//! One pass over a spread: adopt, recount, write the status, then act on pods.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::TryFutureExt;
use spread_core::{
    api::WorkloadSpreadStatus,
    condition::Verdict,
    ledger::recount::Snapshot,
    objects::{Id, Pod, Workload},
    placement::{openings, ordinal},
    rescheduling::renewal,
    spread::{Policy, Spread},
};
use spread_shared::cluster::Error;
use tokio::time::Instant;

use super::{
    Context, Next,
    adoption::Adoption,
    expiry::Expiry,
    fitting::Volumes,
    moves::Mover,
    outage::Retry,
    pods::Writer,
    refusal::Refusal,
    reopening::Reopening,
    report::{Evidence, Reporter},
};
use crate::{Actions, Note, store::View};

/// A second spread for a target takes over this soon after the first is gone.
const RIVAL_RECHECK: Duration = Duration::from_secs(10);

/// The pause while pods await adoption or are missing from our cache.
const INCOMPLETE_RECHECK: Duration = Duration::from_millis(500);

/// What one pass leaves for the next. Losing it, as a restart does, only ever delays something.
#[derive(Default)]
pub struct Memory {
    pub expiry: Expiry,
    adoption: Adoption,
    reopening: Reopening,
    writer: Writer,
    retry: Retry,
    reporter: Reporter,
    volumes: Volumes,
    refusal: Refusal,
    mover: Mover,
    reported_unplaced: HashSet<String>,
}

/// The spread that a pass is about, as it was when the pass began.
pub struct Pass<'a, C> {
    pub context: &'a Context<C>,
    pub spread: &'a Spread,
    pub policy: &'a Policy,
}

pub async fn run<C: Actions>(
    context: &Context<C>,
    id: &Id,
    memory: &mut Memory,
) -> Result<Next, Error> {
    let mut next = Next::default();
    let Some(spread) = context.ledger.cache.get(id).filter(|spread| !spread.deleting) else {
        return Ok(next);
    };
    match usable(context, &spread, &mut next) {
        Ok(Some(policy)) => {
            Pass { context, spread: &spread, policy }.run(memory, &mut next).await?
        }
        Ok(None) => {}
        Err(why) => memory.reporter.refuse(context, &spread, &why).await?,
    }
    Ok(next)
}

/// The policy to count by, or why there is none. `None` while its target's kinds are being listed.
fn usable<'a, C: Actions>(
    context: &Context<C>,
    spread: &'a Spread,
    next: &mut Next,
) -> Result<Option<&'a Policy>, Verdict> {
    let idle = |reason, why: &str| {
        Verdict::no(reason, format!("No pod is placed until this is fixed: {why}"))
    };
    let policy = spread.policy.as_ref().map_err(|why| idle("InvalidSpec", why))?;
    context
        .ledger
        .cluster
        .allow_list()
        .check(&policy.target.kind)
        .map_err(|why| idle("KindNotAllowed", &why))?;
    let first = context.ledger.cache.targeting(&spread.id.namespace, &policy.target);
    if let Some(rival) = first.filter(|first| first.id != spread.id) {
        next.by(Instant::now() + RIVAL_RECHECK);
        return Err(idle(
            "DuplicateTarget",
            &format!(
                "WorkloadSpread {:?} has the same target; delete one of the two",
                rival.id.name
            ),
        ));
    }
    let (kinds, store) = (context.kinds_to_watch(&policy.target.kind), context.store.read());
    if let Some(why) = kinds.iter().find_map(|kind| store.unreadable.get(kind)) {
        return Err(Verdict::no(
            "TargetUnreadable",
            format!("Grant the right to read it, as the chart's customWorkloads does: {why}"),
        ));
    }
    Ok(kinds.iter().all(|kind| store.has_listed(kind)).then_some(policy))
}

impl<C: Actions> Pass<'_, C> {
    async fn run(&self, memory: &mut Memory, next: &mut Next) -> Result<(), Error> {
        let ledger = &self.context.ledger;
        let fitting = memory.reporter.check(self, next).await?;
        memory.writer.begin(next);
        memory.adoption.run(self, &memory.reporter, &mut memory.writer, next).await;
        let view = self.view();
        let expired = memory.expiry.find(self, &view, next).await?;
        memory.volumes.refresh(self, &view, (&fitting, memory.reporter.declared()), next).await;
        memory.refusal.check(self, &view, next).await;
        if expired.has_creates() {
            memory.refusal.note_expiry(self);
        }

        let is_complete = self.spread.is_counted() || self.has_every_pod().await?;
        let may_settle = self.may_settle().await?;

        // From here to the write nothing waits, so the webhook has little time to get in between.
        let spread = self.latest()?;
        // The allow-list may have changed meanwhile, and taken the target out of our cache.
        if !matches!(usable(self.context, &spread, next), Ok(Some(_))) {
            return Err(Error::Conflict);
        }
        let view = self.view();
        let awaiting = memory.adoption.awaiting(self, &view, &memory.writer);
        // A pod that awaits adoption stays out of sight, so that its creating record stands in.
        let pods: Vec<_> =
            view.pods.iter().map(|pod| &**pod).filter(|pod| !awaiting.contains(&pod.uid)).collect();
        let now = ledger.cluster.now();
        let survey = view.survey(
            &self.context.store.read(),
            &spread,
            self.policy,
            memory.reporter.declared(),
        );
        let fits = fitting.fits(&self.context.store.read());
        let outdated =
            memory.mover.observe((self, &spread), (&pods, &survey), &memory.volumes, now, next);
        let gained_node = memory.reopening.gained_node(self, (&spread.status, &survey), &fitting);
        let snapshot = Snapshot {
            spread: &spread,
            policy: self.policy,
            size: memory.reporter.size(&view),
            owners: &view.owners.iter().map(|owner| &**owner).collect::<Vec<_>>(),
            pods: &pods,
            void: &memory.expiry.void(&expired),
            gained_node: &gained_node,
            now,
        };
        let known = memory.mover.circumstances(
            (self, &spread),
            (&pods, &outdated),
            (&fitting, &fits),
            &memory.volumes,
        );
        let mut plan = snapshot.recount_knowing(&known);
        if !(is_complete && awaiting.is_empty()) {
            plan.status.observed_generation = spread.status.observed_generation;
            next.by(Instant::now() + INCOMPLETE_RECHECK);
        } else {
            // One that is yet to be applied will most likely have the usual ordinals.
            let usual = Workload::default();
            let owner = view.target.as_deref().unwrap_or(&usual);
            plan.status.settled_ordinals =
                ordinal::settled(&spread, self.policy, &plan.status, owner, &pods)
                    .filter(|_| may_settle);
        }

        let evidence = Evidence {
            survey: &survey,
            fitting: &fitting,
            fits: &fits,
            waits: &memory.mover.waits,
            volumes: &memory.volumes,
            refusal: memory.refusal.verdict(),
        };
        memory.reporter.describe(self, evidence, &spread, &mut plan.status, next);
        // These costs race the rollout, so they do not wait for a write that may conflict.
        let started = Instant::now();
        let commit = memory.reporter.commit(self.context, &spread, &plan.status);
        let (committed, ()) = tokio::join!(
            commit.map_ok(|_| started.elapsed()),
            memory.writer.hold_back(self, &plan.held_back, next)
        );
        next.write_took = committed?;

        memory.expiry.settle(self, expired, &plan.status, next);
        memory.reopening.settle(self, (&plan.status, &survey), &fitting);
        let has_freed = |i: &usize| memory.mover.waits.has_freed(&self.policy.subsets[*i].name);
        if !gained_node.is_empty() || renewal::awaited(&survey).iter().any(has_freed) {
            memory.mover.inherit(&pods);
            next.by(Instant::now());
        }
        self.report_closures(&spread.status, &plan.status);
        self.report_unplaced(&plan.unplaced, &mut memory.reported_unplaced);
        next.on_node_change |= !plan.unplaced.is_empty() || memory.reopening.is_waiting();
        next.by_clock(now, plan.until);
        memory.mover.run(self, (&pods, &plan, outdated), &fitting, &mut memory.writer, next).await;
        memory.writer.mark(self, &pods, &plan.costs, next).await;
        memory.retry.run(self, &view, next).await;
        Ok(())
    }

    pub fn view(&self) -> View {
        self.context.view(&self.spread.id.namespace, self.policy)
    }

    pub fn subset_of(&self, pod: &Pod) -> Option<usize> {
        self.policy.subset_of(&self.spread.id.name, pod)
    }

    pub fn publish(&self, note: Note) {
        self.context.ledger.cluster.publish(self.spread, note);
    }

    /// The spread with its newest status. A new spec is a conflict, and starts the pass again.
    pub fn latest(&self) -> Result<Arc<Spread>, Error> {
        let same_spec = |latest: &Arc<Spread>| {
            (&latest.uid, latest.generation) == (&self.spread.uid, self.spread.generation)
        };
        self.context.ledger.cache.get(&self.spread.id).filter(same_spec).ok_or(Error::Conflict)
    }

    /// The target's pods as the API server has them now.
    pub async fn live_pods(&self) -> Result<Vec<Pod>, Error> {
        let cluster = &self.context.ledger.cluster;
        match cluster.workload(&self.spread.id.namespace, &self.policy.target).await? {
            Some(target) => cluster.pods(&target).await,
            None => Ok(Vec::new()),
        }
    }

    /// `observedGeneration` tells the webhook to trust the ledger. Pods that an earlier spread of this
    /// name placed have no record, so it must wait until our cache has all of them.
    async fn has_every_pod(&self) -> Result<bool, Error> {
        let live = self.live_pods().await?;
        let (spread, view) = (self.latest()?, self.view());
        let entries = spread.status.versioned_subset_statuses.values().flatten();
        let recorded: HashSet<_> =
            entries.flat_map(|entry| entry.creating_pods.keys()).map(String::as_str).collect();
        let cached: HashSet<_> = view.pods.iter().map(|pod| &pod.uid).collect();
        let is_ours = |pod: &&Pod| {
            pod.is_active()
                && pod.owner.is_some()
                && self.subset_of(pod).is_some()
                && self.policy.covers(pod)
        };
        let lost = live
            .iter()
            .filter(is_ours)
            .any(|pod| !cached.contains(&pod.uid) && !recorded.contains(pod.record_key()));
        Ok(!lost)
    }

    /// `settledOrdinals` tells the webhook that no pod is on its way to where an earlier spec sent
    /// it. Our caches may lack the very scale-up or deletion that such a pod was made for.
    async fn may_settle(&self) -> Result<bool, Error> {
        let (spread, cluster) = (self.spread, &self.context.ledger.cluster);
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
        if !settles(owner, view.pods.iter().map(|pod| &**pod).collect()) {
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
            let was_closed = before
                .subset_statuses
                .iter()
                .any(|old| old.name == entry.name && old.closed_since().is_some());
            match entry.closed_since().zip(entry.schedulable()) {
                Some((since, condition)) if !was_closed => {
                    let until = openings::reopens_at(self.policy, subset, since);
                    self.publish(Note::closed(&entry.name, until, &condition.message));
                }
                None if was_closed => self.publish(Note::reopened(&entry.name)),
                _ => {}
            }
        }
    }

    /// A pod that the scheduler has yet to see is not reported: it may be adopted once it is bound.
    fn report_unplaced(&self, unplaced: &[&Pod], reported: &mut HashSet<String>) {
        let stuck: Vec<_> = unplaced
            .iter()
            .copied()
            .filter(|pod| pod.node.is_some() || pod.unschedulable.is_some())
            .collect();
        if stuck.iter().any(|pod| !reported.contains(&pod.uid)) {
            self.publish(Note::unplaced(&stuck));
        }
        *reported = stuck.iter().map(|pod| pod.uid.clone()).collect();
    }
}
