//! The Rebalancer's reconcile. It observes the cluster, has a [`Step`] decide, and sends the requests.
//!
//! This file has what the two modes share. Each mode's own part is in `restore` or `handover`.

mod evict;
pub mod farewell;
mod first_pods;
mod handover;
mod leftovers;
mod restore;
mod shared;
mod surge;

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::{api::apps::v1::Deployment, apimachinery::pkg::apis::meta::v1::Condition};
use spread_core::{
    clock::{Clock, Steady},
    condition::Verdict,
    drain::Drain,
    objects::{Id, Kind, Object, Target, Workload},
    rebalancer::{
        Cluster, Intent, Mandate, Memory, Outcome, Ready, Rebalancer, RebalancerReason,
        RebalancerSpec, RebalancerStatus, Step,
        budget::{self, Usage},
        evacuation::Report,
        rival,
    },
};
use spread_shared::{
    cache::Stored,
    cluster::{Query, Result},
};

use crate::{
    context::Context,
    extension::{
        Gauge, Objects, Operator, Scope,
        drain::{DrainRequest, Drainer, Peers, Progress},
    },
    queues::Queues,
    runtime::{Queue, Request, Topic},
};

pub use self::{first_pods::FirstPodsMover, leftovers::Leftovers, shared::Shared};
pub use spread_core::rebalancer::leftovers::is_marked;

/// What the controller remembers of one Rebalancer between two reconciles.
#[derive(Default)]
pub struct Mover {
    memory: Memory,
    /// By the name of the pod.
    drainers: HashMap<String, Drainer>,
    /// The generation that the Rebalancer's policy, if it has one, was last woken for.
    generation: Option<i64>,
    /// The UID of the pod to which a handover has given the lowest deletion cost.
    lowest_cost: Steady<String>,
}

/// One reconcile of a Rebalancer.
struct Reconcile<'a> {
    step: Step<'a, Request>,
    scope: &'a Scope<'a>,
    all: &'a Objects<Rebalancer>,
    shared: &'a Shared,
    drainers: &'a mut HashMap<String, Drainer>,
    lowest_cost: &'a mut Steady<String>,
    /// The spread's target, which gets the events about evacuations.
    target: Option<Arc<Workload>>,
}

impl Operator for Mover {
    type Object = Rebalancer;
    type Reason = RebalancerReason;
    type Shared = Shared;
    const KIND: &str = "Rebalancer";
    const GAUGES: &[Gauge<RebalancerStatus>] = &[
        ("rebalancer_remaining_pods", "Pods yet to be moved", |status| status.remaining),
        ("rebalancer_moved_pods", "Pods that were moved", |status| status.moved),
    ];
    const ROUTINE: &[RebalancerReason] = &[];
    const USES_STORE: bool = true;

    fn conditions(status: &RebalancerStatus) -> &[Condition] {
        &status.conditions
    }

    fn queue(queues: &Queues) -> &Queue {
        &queues.rebalancers
    }

    async fn reconcile(
        &mut self,
        scope: &Scope<'_>,
        rebalancer: &Rebalancer,
        all: &Objects<Rebalancer>,
        shared: &Shared,
    ) -> Result {
        if self.generation != rebalancer.metadata.generation {
            self.generation = rebalancer.metadata.generation;
            scope.context.queues.wake_site(&scope.id.namespace);
        }
        let mandate = if rebalancer.is_generated() { Mandate::Policy } else { Mandate::Own };
        self.advance(scope, rebalancer, mandate, all, shared).await
    }

    fn workload(context: &Context, rebalancer: &Rebalancer) -> Option<Target> {
        let Some(spread) = &rebalancer.spec.workload_spread else {
            return Some(rebalancer.spec.handover.as_ref()?.from.target());
        };
        let id = Id::new(rebalancer.metadata.namespace.as_deref()?, spread);
        Some(context.spreads().get(&id)?.in_force()?.target.clone())
    }

    fn readiness_changed(context: &Context, id: &Id) {
        context.queues.wake_site(&id.namespace);
    }

    fn forget(context: &Context, shared: &Shared, id: &Id) {
        shared.moves.lock().leave(id);
        shared.wake_next_in_line();
        context.queues.wake_site(&id.namespace);
    }
}

impl Mover {
    /// One reconcile. `all` are the Rebalancers that have `shared` in common.
    async fn advance(
        &mut self,
        scope: &Scope<'_>,
        rebalancer: &Rebalancer,
        mandate: Mandate,
        all: &Objects<Rebalancer>,
        shared: &Shared,
    ) -> Result {
        let workload = Self::workload(scope.context, rebalancer);
        let step = {
            let all = all.read();
            let others = all.all_in(&scope.id.namespace).filter(|other| other.id != scope.id);
            let rival = workload.as_ref().and_then(|workload| {
                find_rival(scope.context, &scope.id.namespace, &rebalancer.spec, workload, others)
            });
            Step::new(rebalancer, rival, &mut self.memory, scope.request, scope.now)
        };
        let moves_before = step.status.moves();
        let marked = step.status.surge_pods().chain(step.status.drains().map(|drain| &drain.pod));
        let marked = Vec::from_iter(marked.map(|name| scope.sibling(name)));
        shared.claims.lock().renew(marked.iter().cloned(), scope.instant());
        let subjects = subjects(scope, rebalancer, workload);
        scope.subscribe(marked.into_iter().map(Topic::Pod).chain(subjects));

        let mut reconcile = Reconcile {
            step,
            scope,
            all,
            shared,
            drainers: &mut self.drainers,
            lowest_cost: &mut self.lowest_cost,
            target: None,
        };
        let verdict = match (&rebalancer.spec.workload_spread, &rebalancer.spec.handover) {
            (Some(spread), _) => reconcile.restore(spread, mandate).await?,
            (None, Some(handover)) => reconcile.hand_over(handover).await?,
            (None, None) => return Ok(()),
        };
        let has_left_line = verdict.reason != RebalancerReason::AwaitingBudget
            && shared.moves.lock().leave(&scope.id);
        let status = reconcile.commit(verdict).await?;
        self.drainers.retain(|pod, _| status.drains().any(|drain| drain.pod == *pod));
        if has_left_line || status.moves() != moves_before {
            shared.wake_next_in_line();
        }
        Ok(())
    }
}

/// The first of the `others` that is at work on the same workload.
fn find_rival<'a>(
    context: &Context,
    namespace: &str,
    own: &RebalancerSpec,
    workload: &Target,
    others: impl Iterator<Item = &'a Arc<Stored<Rebalancer>>>,
) -> Option<&'a Rebalancer> {
    let spreads = context.spreads().all_targeting(namespace, workload);
    let spreads = Vec::from_iter(spreads.iter().map(|spread| spread.id.name.clone()));
    rival(own, workload, &spreads, others.filter_map(|other| other.object()))
}

/// The spread and the workloads that a Rebalancer acts on. The ReplicaSet of a surge is named too,
/// since the spread may have gone or changed its target.
fn subjects(scope: &Scope<'_>, rebalancer: &Rebalancer, workload: Option<Target>) -> Vec<Topic> {
    let Rebalancer { spec, status, .. } = rebalancer;
    let surge = status.as_ref().and_then(|status| status.surge.as_ref());
    let targets = [
        workload,
        spec.handover.as_ref().map(|handover| handover.to.target()),
        surge.map(|surge| Target { kind: Kind::ReplicaSet, name: surge.replica_set.clone() }),
    ];
    let workloads = targets.iter().flatten().map(|one| Topic::workload(&scope.id.namespace, one));
    let spread = spec.workload_spread.as_ref().map(|name| Topic::Spread(scope.sibling(name)));
    workloads.chain(spread).collect()
}

impl Reconcile<'_> {
    /// Concludes the step, writes its status, and then records its events. Returns that status.
    async fn commit(mut self, verdict: Ready) -> Result<RebalancerStatus> {
        self.publish_events();
        let Self { step, scope, shared, drainers, target, .. } = self;
        // Any other change to nodes that matters shows in the spread's status.
        if step.status.remaining > 0 {
            scope.requeue_on_node_change();
        }
        let (hook, drains) = (step.spec.drain.as_ref(), Vec::from_iter(step.status.drains()));
        let drained = &step.status.drained_pods;
        scope.keep_hooks(scope.used_hooks.next(hook, &drains, drained, step.is_calling_hook));
        let trouble =
            drains.iter().find_map(|one| drainers.get(&one.pod)?.trouble(scope, one, hook));
        let cluster = Cluster {
            node_wait: scope.context.node_wait().unsigned_abs(),
            moves_granted: shared.moves.lock().granted,
        };
        let Outcome { status, ready, needs_finalizer, reports } =
            step.conclude(trouble.map_or(verdict, Verdict::convert), cluster);

        scope.commit(&status, &[ready.any()], needs_finalizer).await?;
        if let Some(deployment) = target {
            let (context, query) = (scope.context, Query::one::<Deployment>(&deployment.id));
            for Report { event, outcome } in reports {
                context.events.record(&query, &deployment.uid, event);
                if let Some(outcome) = outcome {
                    context.metrics.evacuations.get_or_create(&[("outcome", outcome)]).inc();
                }
            }
        }
        Ok(status)
    }

    fn publish_events(&mut self) {
        for event in self.step.events.drain(..) {
            self.scope.publish(event);
        }
    }

    /// How many of the requested moves the cluster's budget allows now.
    fn reserve(&self, request: budget::Request<'_>) -> Result<usize, Ready> {
        let (all, mut budget) = (self.all.read(), self.shared.moves.lock());
        let moves = |one: &Rebalancer| one.status.as_ref().map_or(0, RebalancerStatus::moves);
        let usage = all.all().map(|one| Usage {
            id: &one.id,
            version: one.version(),
            moves: one.object().map_or(0, moves),
        });
        match budget.request(request, usage, self.scope.instant()) {
            0 => {
                self.scope.requeue_in(budget::RETRY_INTERVAL);
                Err(budget.refusal(request))
            }
            granted => Ok(granted),
        }
    }

    fn drainer(&mut self, drain: &Drain) -> &mut Drainer {
        self.drainers.entry(drain.pod.clone()).or_default()
    }

    /// Whether a disruption budget has refused the drained pod for so long that its drain is undone.
    fn is_refused(&self, drain: &Drain) -> bool {
        let hook = self.step.spec.drain.as_ref();
        self.drainers.get(&drain.pod).is_some_and(|drainer| drainer.is_refused(hook))
    }

    /// Has the drain engine take one step. `unit` is what the hook is told the pod is part of.
    async fn advance_drain(
        &mut self,
        drain: &mut Drain,
        intent: Intent,
        unit: &str,
        peers: Peers,
    ) -> Result<Progress> {
        // The drain engine publishes events too, and the order of all events must be kept.
        self.publish_events();
        self.step.note_intent(drain, intent);
        let (scope, hook) = (self.scope, self.step.spec.drain.as_ref());
        let Intent { is_wanted, is_replaced } = intent;
        let request = DrainRequest { hook, stand_in: None, unit, peers, is_wanted, is_replaced };
        self.drainer(drain).advance(scope, drain, request).await
    }
}
