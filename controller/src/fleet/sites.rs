//! Keeping the generated spreads of one namespace.
//!
//! The workloads, and the policies that the namespace's spreads name, are read afresh. The webhook
//! may have made a spread from newer ones than a cache has.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{self as core, LimitRange};
use spread_core::{
    api::marks::is_domain,
    clock::Clock,
    fleet::{
        Announced, Applied, Candidate, Finding, Fleet, Site, SiteReport, SpreadPolicy,
        StoredPolicy, Tallies, WriteFailures, has_work, rebalancer_changes,
    },
    objects::{Id, Namespace},
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::{
    backoff::Backoff,
    cluster::{Error, Query, Result},
};

use super::{Shared, pacing::Planned, writes::Writer};
use crate::{
    context::Context,
    runtime::{Reconciler, Request},
    settings::Feature,
};

/// The first and the longest pause before a write that has failed is tried again. A quota may have
/// been raised meanwhile.
const RECHECKS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

pub struct Sites {
    pub context: Arc<Context>,
    pub shared: Arc<Shared>,
}

#[derive(Default)]
pub struct State {
    failures: WriteFailures,
    announced: Announced,
    rechecks: Option<Backoff>,
}

impl Reconciler for Sites {
    const KIND: &str = "SpreadPolicy";
    const PAUSE: Duration = Duration::from_millis(250);
    type State = State;

    async fn reconcile(&self, request: &Request, state: &mut State) -> Result {
        let (context, name) = (&*self.context, &request.id.name);
        if !self.shared.policies.read().is_synced() {
            return Ok(());
        }
        let spreads = context.spreads().all_in(name);
        if !self.has_work(&request.id, &spreads) {
            self.forget(&request.id);
            return Ok(());
        }
        let found = self.keep(request, state, &spreads).await;
        let result = found.as_ref().map(drop).map_err(Error::clone);
        // A first failure is retried silently. The policies report it only if the retry fails too.
        if found.is_ok() || request.is_retry {
            self.report(name, found.map_err(|error| error.to_string()));
        }
        result
    }

    fn forget(&self, id: &Id) {
        self.shared.findings.lock().remove(&id.name);
        self.context.left_out.forget(&id.name);
    }
}

impl Sites {
    /// Stores a finding, and wakes the policies that it or the last one is about.
    fn report(&self, namespace: &str, finding: Finding) {
        let (queues, mut findings) = (&self.context.queues, self.shared.findings.lock());
        let last = findings.insert(namespace.into(), finding);
        for finding in last.iter().chain(findings.get(namespace)) {
            match finding {
                Ok(tallies) => tallies.keys().for_each(|policy| queues.wake_policy(&policy.name)),
                Err(_) => queues.policies.wake_all(),
            }
        }
    }

    /// Every policy. Those that the spreads name are read from the API server, and the others are the cache's.
    async fn policies(&self, spreads: &[Arc<Spread>]) -> Result<Vec<StoredPolicy>> {
        let named = spreads.iter().filter_map(|spread| Some(&spread.origin()?.grant.policy));
        let named = BTreeSet::from_iter(named.filter(|name| is_domain(name)));
        let read = async |name: &&String| {
            self.context.cluster().get(&Query::all::<SpreadPolicy>("").named(name)).await
        };
        let fresh = try_join_all(Vec::from_iter(named.iter().map(read))).await?;
        let cached = self.shared.policies.read();
        let others = cached.all().filter(|policy| !named.contains(&policy.id.name));
        Ok(others
            .map(|policy| StoredPolicy::clone(policy))
            .chain(fresh.into_iter().flatten())
            .collect())
    }

    fn has_work(&self, id: &Id, spreads: &[Arc<Spread>]) -> bool {
        let namespace = self.shared.namespaces.read().get(id).cloned();
        let policies = self.shared.policies.read();
        let findings = self.shared.findings.lock();
        let policies = policies.all().map(|policy| &**policy);
        has_work(policies, namespace.as_deref(), findings.get(&id.name), spreads)
    }

    /// Reads the namespace afresh, plans its spreads and Rebalancers, and writes them.
    async fn keep(
        &self,
        request: &Request,
        state: &mut State,
        spreads: &[Arc<Spread>],
    ) -> Result<Tallies> {
        let (context, cluster, name) = (&*self.context, self.context.cluster(), &request.id.name);
        let (edits_before, started) = (self.shared.edits.count(), request.instant());
        let this_namespace = Query::one::<core::Namespace>(&request.id);
        let (policies, mut namespace) =
            tokio::try_join!(self.policies(spreads), cluster.list::<Namespace>(&this_namespace))?;
        let Some(Namespace { labels, .. }) =
            &namespace.pop().filter(|namespace| !namespace.terminating)
        else {
            return Ok(Tallies::new());
        };
        let is_in_use = spreads.iter().any(|spread| spread.origin().is_some());
        let unseen =
            context.coverage.read().exclusion(name, labels, is_in_use).map(|why| why.convert());
        let fleet = Fleet::new(&policies).within(labels);
        let workloads = self.workloads(name, &fleet).await?;
        let runtime_classes = &cluster.runtime_classes(&fleet.runtime_classes(&workloads)).await?;
        let mut limit_ranges = Vec::new();
        if fleet.has_patches() {
            limit_ranges = cluster.list(&Query::all::<LimitRange>(name)).await?;
        }
        let missing = cluster.missing(&fleet, name).await?;
        let nodes: Vec<_> = context.store.read().nodes.all().cloned().collect();
        let (nodes, limit_ranges) =
            (&Vec::from_iter(nodes.iter().map(|node| &**node)), &limit_ranges);
        let site = Site {
            labels,
            unseen: unseen.as_ref(),
            spreads,
            nodes,
            runtime_classes,
            limit_ranges,
            missing: &missing,
        };
        let plan = site.plan(&fleet, &workloads);
        context.left_out.note(name, spreads, &plan.rulings);
        // The pause grows with the time that the lists took, so that a large namespace which
        // changes all the time takes only a small part of our time.
        request.pause_for(((request.instant() - started) * 5).min(RECHECKS.0));

        let planned = Planned { at: request.instant(), edits: &self.shared.edits, edits_before };
        let writer = Writer { context, request, planned };
        writer.spreads(&plan.changes, &mut state.failures).await;
        for (workload, event) in state.announced.news(&plan) {
            if let Ok(Some(served)) = cluster.served(&workload.target.kind).await {
                let query = Query::new(served.resource, name).named(&workload.target.name);
                context.events.record(&query, workload.uid(), event);
            }
        }
        let mut rebalancers = Vec::new();
        let mut rebalancer_failures = Vec::new();
        if context.settings.serves(Feature::Rebalancer) {
            rebalancers = cluster.list(&Query::all::<Rebalancer>(name)).await?;
            let changes = rebalancer_changes(&fleet, name, &plan.rulings, &rebalancers);
            rebalancer_failures = writer.rebalancers(changes).await;
        }
        let applied = Applied {
            namespace: name,
            rulings: &plan.rulings,
            spread_failures: &state.failures,
            rebalancers: &rebalancers,
            rebalancer_failures: &rebalancer_failures,
        };
        let SiteReport { tallies, needs_recheck } = site.report(&fleet, applied);
        if needs_recheck {
            request
                .requeue_in(state.rechecks.get_or_insert_with(|| Backoff::new(RECHECKS)).pause());
        } else {
            state.rechecks = None;
        }
        Ok(tallies)
    }

    async fn workloads(&self, namespace: &str, fleet: &Fleet) -> Result<Vec<Candidate>> {
        let cluster = self.context.cluster();
        let lists = fleet
            .kinds()
            .into_iter()
            .map(|kind| async move { cluster.candidates(namespace, &kind).await });
        let mut workloads = try_join_all(lists).await?.concat();
        cluster.resolve_templates(namespace, &mut workloads).await?;
        // A team's own spread may target an owner of the workload's owner, so all of them are
        // needed.
        let store = self.context.store.read();
        for Candidate { above, .. } in &mut workloads {
            let owner =
                above.first().and_then(|owner| store.workload(namespace, owner)?.owner.as_ref());
            above.extend(store.lineage(namespace, owner));
        }
        Ok(workloads)
    }
}
