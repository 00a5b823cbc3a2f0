//! The Rebalancer: what its two modes share.

mod evict;
pub mod farewell;
mod handover;
mod leftovers;
mod restore;
mod shared;
mod surge;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::apps::v1::Deployment, apimachinery::pkg::apis::meta::v1::Condition};
use kube::ResourceExt;
use serde_json::json;
use spread_core::{
    clock::{Clock, Steady},
    condition::Verdict,
    drain::{Drain, DrainPhase},
    event::Event,
    fleet::grant_of,
    objects::{Id, Object, Pod, Workload},
    rebalancer::{
        Ending, Pacing, Rebalancer, RebalancerSpec, RebalancerStatus, budget::REASK, describe,
        evacuation::Report, rank, rival, settling,
    },
};
use spread_shared::cluster::{Query, Result};

use crate::{
    context::Context,
    extension::{Gauge, Objects, Operator, Scope, drain::Drainer, removal},
    queues::Queues,
    runtime::Queue,
};

pub use self::{
    leftovers::{Leftovers, is_marked},
    shared::Shared,
};

/// How soon to reconcile again before an obstacle whose end nothing would tell us of.
const RECHECK: Duration = Duration::from_secs(3);
/// A pod can name any time, and the scheduler of reconciles takes only near ones.
const LONGEST_SLEEP: SignedDuration = SignedDuration::from_hours(24);

#[derive(Default)]
pub struct Mover {
    /// By the name of the pod.
    drainers: HashMap<String, Drainer>,
    /// The generation that its policy, if it has one, has been told of.
    generation: Option<i64>,
    pacing: Pacing,
    /// The spread's generation during a backoff, and the nodes that fitted its short subsets.
    known_nodes: Option<(i64, HashSet<String>)>,
    /// The pod that a handover has given the lowest cost.
    cheapened: Steady<String>,
    /// By name, the replacements that we have asked for and not yet seen.
    creates: HashMap<String, surge::Creation>,
}

/// One reconcile of a Rebalancer.
struct Reconcile<'a> {
    mover: &'a mut Mover,
    scope: &'a Scope<'a>,
    spec: &'a RebalancerSpec,
    all: &'a Objects<Rebalancer>,
    shared: &'a Shared,
    status: RebalancerStatus,
    /// The UIDs of the pods that were being drained when it began.
    leaving: HashSet<String>,
    /// Why no move may start or go on, whatever the workload's state.
    halt: Option<Verdict>,
    /// Whether a drain that is still wanted runs the spec's steps.
    is_calling: bool,
    /// Whether a policy keeps it.
    is_generated: bool,
    /// What the Deployment is told once the status is written.
    reports: Vec<(Arc<Workload>, Report)>,
}

impl Operator for Mover {
    type Object = Rebalancer;
    type Reason = &'static str;
    type Shared = Shared;
    const KIND: &str = "Rebalancer";
    const GAUGES: &[Gauge<RebalancerStatus>] = &[
        ("rebalancer_remaining_pods", "Pods yet to be moved", |status| status.remaining),
        ("rebalancer_moved_pods", "Pods that were moved", |status| status.moved),
    ];
    const ROUTINE: &[&str] = &[];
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
        let (context, spec) = (scope.context, &rebalancer.spec);
        if std::mem::replace(&mut self.generation, rebalancer.metadata.generation)
            != self.generation
        {
            context.queues.wake_site(&scope.id.namespace);
        }
        let status = rebalancer.status.clone().unwrap_or_default();
        let replacements =
            status.surging().flat_map(|one| one.replacement.iter().chain([&one.pod]));
        let marked = replacements.chain(status.drains().map(|drain| &drain.pod));
        shared.claims.lock().extend(marked.map(|name| (scope.sibling(name), scope.instant())));
        let (moves_before, leaving) =
            (status.moves(), status.drains().map(|drain| drain.uid.clone()).collect());
        let paused = (spec.paused || scope.is_deleting()).then(|| Verdict::yes("Paused", ""));
        let halt = duplicate(scope, rebalancer, all).or(paused);
        let mut this = Reconcile {
            mover: self,
            scope,
            spec,
            all,
            shared,
            status,
            leaving,
            halt,
            is_calling: false,
            is_generated: grant_of(&json!({"metadata": {"labels": rebalancer.labels(), "annotations": rebalancer.annotations()}})).is_some(),
            reports: Vec::new(),
        };
        let verdict = match (&spec.workload_spread, &spec.handover) {
            (Some(spread), _) => this.restore(spread).await?,
            (None, Some(handover)) => this.hand_over(handover).await?,
            (None, None) => return Ok(()),
        };
        let Reconcile { mut status, is_calling, reports, .. } = this;
        // Any other change to nodes that matters shows in the spread's status.
        if status.remaining > 0 {
            scope.requeue_on_node_change();
        }

        let (hook, drains) = (spec.drain.as_ref(), Vec::from_iter(status.drains()));
        scope.keep_hooks(scope.used_hooks.next(hook, &drains, &status.drained_pods, is_calling));
        let trouble = drains.iter().find_map(|one| {
            self.drainers.get(&one.pod)?.trouble(scope, one, hook).map(|why| why.convert())
        });
        let has_left_line =
            verdict.reason != "AwaitingBudget" && shared.moves.lock().leave(&scope.id);
        let waits = (context.node_wait().unsigned_abs(), shared.moves.lock().granted);
        let ready = self.pacing.conclude(
            (spec, &mut status),
            trouble.unwrap_or(verdict),
            waits,
            scope.request,
        );
        // A drain takes many workloads at once, and without a hook it leaves nothing that the sweep of leftovers misses.
        let spared = status.surging().filter(|one| one.evacuates && hook.is_none()).count();
        scope.commit(&status, &[ready.any()], status.moves() > spared).await?;
        for (deployment, Report { event, outcome }) in reports {
            context.events.record(
                &Query::one::<Deployment>(&deployment.id),
                &deployment.uid,
                event,
            );
            if let Some(outcome) = outcome {
                context.metrics.evacuations.get_or_create(&[("outcome", outcome)]).inc();
            }
        }
        self.creates
            .retain(|name, _| status.surging().any(|one| one.replacement.as_ref() == Some(name)));
        self.drainers.retain(|pod, _| status.drains().any(|drain| drain.pod == *pod));
        if has_left_line || status.moves() != moves_before {
            wake_next_in_line(context, shared);
        }
        Ok(())
    }

    fn readiness_changed(context: &Context, id: &Id) {
        context.queues.wake_site(&id.namespace);
    }

    fn forget(context: &Context, shared: &Shared, id: &Id) {
        shared.moves.lock().leave(id);
        wake_next_in_line(context, shared);
        context.queues.wake_site(&id.namespace);
    }
}

fn wake_next_in_line(context: &Context, shared: &Shared) {
    shared.moves.lock().next_in_line().for_each(|id| context.queues.rebalancers.wake(id));
}

impl Mover {
    fn drainer(&mut self, drain: &Drain) -> &mut Drainer {
        self.drainers.entry(drain.pod.clone()).or_default()
    }
}

impl Reconcile<'_> {
    fn await_start(
        &mut self,
        pods: &[&Pod],
        generation: i64,
        is_under_way: bool,
    ) -> Result<(), Verdict> {
        let time = (self.scope.now, self.scope.request);
        self.mover.pacing.await_start(
            (self.spec, &mut self.status),
            (pods, generation, is_under_way),
            time,
        )
    }

    /// Whether the pod's disruption budget would let it go.
    async fn may_evict(&self, pod: &Pod) -> Result<(), Verdict> {
        removal::may_evict(self.scope, pod).await.map_err(|why| {
            self.scope.requeue_in(RECHECK);
            Verdict::yes("DisruptionBudget", format!("Pod {}: {why}", pod.id.name))
        })
    }

    /// How many of these moves the cluster's budget allows now.
    fn reserve(&self, wanted: usize, is_long_shot: bool) -> Result<usize, Verdict> {
        let (all, mut budget) = (self.all.read(), self.shared.moves.lock());
        let moves = |one: &Rebalancer| one.status.as_ref().map_or(0, RebalancerStatus::moves);
        let all = all.all().map(|one| (&one.id, one.version(), one.object().map_or(0, moves)));
        match budget.request((&self.scope.id, wanted, is_long_shot), all, self.scope.instant()) {
            0 => {
                self.scope.requeue_in(REASK);
                let half = if is_long_shot {
                    ", and keeps half of them for moves that are likely to succeed"
                } else {
                    ""
                };
                let why = format!(
                    "Waiting for its turn: the cluster allows {} move(s) at once{half}",
                    budget.limit
                );
                Err(Verdict::yes("AwaitingBudget", why))
            }
            granted => Ok(granted),
        }
    }

    fn announce(&mut self, drain: &Drain) {
        self.scope.publish(Event::normal("MoveStarted", format!("Moving {}", describe(drain))));
        self.scope.requeue_now();
        self.is_calling = true;
    }

    /// A pod may ask not to be evicted only for a while.
    fn requeue_after_protection(&self, pods: &[&Pod]) {
        let ends = pods.iter().filter_map(|pod| pod.protection.until);
        let next = ends.filter(|end| (self.scope.now..Timestamp::MAX).contains(end)).min();
        self.scope
            .requeue_by(self.scope.now, next.map(|end| end.min(self.scope.now + LONGEST_SLEEP)));
    }

    fn is_refused(&mut self, drain: &Drain) -> bool {
        self.mover.drainer(drain).is_refused(self.spec.drain.as_ref())
    }

    /// Ends a move. `setback` says why it did no good.
    fn finish(&mut self, drain: &Drain, setback: Option<&str>) -> Verdict {
        let usual =
            if drain.phase == DrainPhase::Undoing { Ending::Withdrawn } else { Ending::Moved };
        let ending = setback.map_or(usual, Ending::Setback);
        self.scope.publish(self.status.end(self.spec, &describe(drain), ending, self.scope.now));
        settling()
    }
}

fn duplicate(scope: &Scope<'_>, own: &Rebalancer, all: &Objects<Rebalancer>) -> Option<Verdict> {
    let target_of = |name: &str| {
        Some(scope.context.spreads().get(&scope.sibling(name))?.in_force()?.target.clone())
    };
    let all = all.read();
    let others = all.all_in(&scope.id.namespace).filter(|other| other.id != scope.id);
    let first = rival(&own.spec, others.filter_map(|other| other.object()), target_of)?;
    scope.requeue_in(RECHECK);
    let why = format!(
        "Rebalancer {:?} is at work on the same workloads; wait for it, or delete one of the two",
        first.name_any()
    );
    (rank(first) < rank(own)).then(|| Verdict::no("DuplicateTarget", why))
}
