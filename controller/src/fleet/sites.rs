//! Keeping the generated spreads of one namespace.
//!
//! The caches only say whether there is anything to do. What is done follows from fresh lists,
//! since the webhook may have made a spread for a workload or a policy that a cache still lacks.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{self as core, LimitRange};
use spread_core::{
    clock::Clock,
    fleet::{
        Announced, Applied, Candidate, Fleet, Site, SiteReport, SpreadPolicy, StoredPolicy,
        Tallies, WriteFailures, has_work, rebalancer_changes,
    },
    objects::{Id, Namespace},
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::{
    backoff::Backoff,
    cluster::{Error, Query, Result},
};

use super::{Shared, writes::Writer};
use crate::{
    context::Context,
    runtime::{Reconciler, Request},
    settings::Feature,
};

/// The first and the longest pause before a namespace is reconciled again for something that we do
/// not watch. A missing ServiceAccount may have been created, or a quota raised.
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
        let spreads = context.spreads().all_in(name);
        if !self.has_work(&request.id, &spreads) {
            self.forget(&request.id);
            return Ok(());
        }
        let found = self.keep(request, state, &spreads).await;
        let result = found.as_ref().map(drop).map_err(Error::clone);
        // A first failure is retried silently. The policies report it only if the retry fails too.
        if found.is_ok() || request.is_retry {
            self.shared
                .findings
                .lock()
                .insert(name.clone(), found.map_err(|error| error.to_string()));
            context.queues.policies.wake_all();
        }
        result
    }

    fn forget(&self, id: &Id) {
        self.shared.findings.lock().remove(&id.name);
        self.context.left_out.forget(&id.name);
    }
}

impl Sites {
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
        let (writer, started) = (Writer::new(context, request, &self.shared), request.instant());
        let all_policies = Query::all::<SpreadPolicy>("");
        let this_namespace = Query::one::<core::Namespace>(&request.id);
        let (policies, mut namespace) = tokio::try_join!(
            cluster.list::<StoredPolicy>(&all_policies),
            cluster.list::<Namespace>(&this_namespace)
        )?;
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
