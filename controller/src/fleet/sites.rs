//! Keeping the generated spreads of one namespace.
//!
//! The caches only say whether there is anything to do. What is done follows from fresh lists,
//! since the webhook may have made a spread for a workload or a policy that a cache still lacks.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{self as core, LimitRange};
use serde_json::Value;
use spread_core::{
    clock::Clock,
    fleet::{Candidate, Fleet, Site, SpreadPolicy, StoredPolicy, Tally, rebalancer_changes},
    objects::{Id, Namespace},
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::{
    backoff::Backoff,
    cluster::{Error, Query, Result},
};

use super::{
    Shared, Tallies,
    writes::{self, Writer},
};
use crate::{
    context::Context,
    runtime::{Reconciler, Request},
    settings::Feature,
};

/// A workload may have been skipped for want of a ServiceAccount, and a write refused for want of a quota.
const RECHECKS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

pub struct Sites {
    pub context: Arc<Context>,
    pub shared: Arc<Shared>,
}

#[derive(Default)]
pub struct State {
    writer: Writer,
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
        // A hiccup is not worth a word.
        if found.is_ok() || request.is_retry {
            self.shared.findings.lock().insert(name.clone(), found);
            context.queues.policies.wake_all();
        }
        result
    }

    fn forget(&self, id: &Id) {
        self.shared.findings.lock().remove(&id.name);
    }
}

impl Sites {
    fn has_work(&self, id: &Id, spreads: &[Arc<Spread>]) -> bool {
        let namespace = self.shared.namespaces.read().get(id).cloned();
        let policies = self.shared.policies.read();
        let mut policies = policies.all().filter_map(|one| one.policy.as_ref());
        let is_selected = namespace
            .is_some_and(|one| policies.any(|policy| policy.selects_namespace(&one.labels)));
        // A Rebalancer can outlive its spread.
        let findings = self.shared.findings.lock();
        let was_selected = matches!(findings.get(&id.name), Some(Ok(all)) if !all.is_empty());
        is_selected
            || was_selected
            || spreads.iter().any(|spread| spread.is_dependent || spread.origin().is_some())
    }

    async fn keep(
        &self,
        request: &Request,
        state: &mut State,
        spreads: &[Arc<Spread>],
    ) -> Result<Tallies> {
        let (context, cluster, name) = (&*self.context, self.context.cluster(), &request.id.name);
        let (turn, started) = (self.shared.pace.turn(), request.instant());
        let queries = (Query::all::<SpreadPolicy>(""), Query::one::<core::Namespace>(&request.id));
        let (policies, mut namespace) = tokio::try_join!(
            cluster.list::<StoredPolicy>(&queries.0),
            cluster.list::<Namespace>(&queries.1)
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
        // However often a large namespace changes, listing it takes a small part of our time.
        request.pause_for(((request.instant() - started) * 5).min(RECHECKS.0));

        state.writer.run(context, request, turn, &plan.changes).await;
        let mut rebalancers = Vec::new();
        let mut refused = Vec::new();
        if context.settings.serves(Feature::Rebalancer) {
            rebalancers = cluster.list(&Query::all::<Rebalancer>(name)).await?;
            let changes = rebalancer_changes((&fleet, name), &plan.rulings, &rebalancers);
            refused = writes::rebalancers(context, request, turn, changes).await;
        }
        let tallies = Tallies::from_iter(fleet.all().map(|policy| {
            let own = plan.rulings.iter().filter(|ruling| ruling.policy.uid == policy.uid);
            let mut tally = Tally::new(name, own, |spread| state.writer.failure(spread));
            for (ruling, why) in refused.iter().filter(|(one, _)| one.policy.uid == policy.uid) {
                tally.add_failure(&ruling.workload.target, why);
            }
            tally.add_rebalancers(policy, &rebalancers);
            ((policy.uid.clone(), policy.generation), tally)
        }));
        let may_lapse = plan.rulings.iter().any(|ruling| site.may_lapse(&ruling.outcome));
        let has_failed = state.writer.has_failed() || !refused.is_empty();
        if may_lapse || has_failed || tallies.values().any(Tally::is_blocked) {
            request
                .requeue_in(state.rechecks.get_or_insert_with(|| Backoff::new(RECHECKS)).pause());
        } else {
            state.rechecks = None;
        }
        Ok(tallies)
    }

    async fn workloads(&self, namespace: &str, fleet: &Fleet) -> Result<Vec<Candidate>> {
        let lists = fleet.kinds().into_iter().map(|kind| async move {
            let query = Query::new(kind.resource().ok_or(Error::NotFound)?, namespace);
            let listed = self.context.cluster().list::<Value>(&query).await?;
            Ok::<_, Error>(Vec::from_iter(
                listed.into_iter().filter_map(|one| Candidate::new(&kind, one)),
            ))
        });
        let mut workloads = try_join_all(lists).await?.concat();
        // A team's spread may target an owner further up.
        let store = self.context.store.read();
        for Candidate { above, .. } in &mut workloads {
            let owner =
                above.first().and_then(|owner| store.workload(namespace, owner)?.owner.as_ref());
            above.extend(store.lineage(namespace, owner));
        }
        Ok(workloads)
    }
}
