//! The Rebalancer: what its two modes share.

mod evict;
mod handover;
mod released;
mod restore;
mod surge;

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use spread_core::{
    clock::{Clock, Steady},
    condition::{READY, Verdict},
    drain::{Drain, DrainPhase},
    event::Event,
    objects::{Id, Object, Pod},
    rebalancer::{
        Ending, Pacing, Rebalancer, RebalancerSpec, RebalancerStatus, budget::REASK, describe,
        rank, rival, settling,
    },
};
use spread_shared::cluster::Result;

use crate::{
    cluster::Resources,
    context::{Context, Queues},
    extension::{Gauge, Objects, Operator, Scope, drain::Drainer, removal},
    runtime::Queue,
};

pub use self::released::{Claims, Released};

/// How soon to reconcile again before an obstacle whose end nothing would tell us of.
const RECHECK: Duration = Duration::from_secs(3);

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
}

/// One reconcile of a Rebalancer.
struct Reconcile<'a, C> {
    mover: &'a mut Mover,
    scope: &'a Scope<'a, C>,
    spec: &'a RebalancerSpec,
    all: &'a Objects<Rebalancer>,
    status: RebalancerStatus,
    /// The UIDs of the pods that were being drained when it began.
    leaving: HashSet<String>,
    /// Why no move may start or go on, whatever the workload's state.
    halt: Option<Verdict>,
    /// Whether a drain that is still wanted runs the spec's steps.
    is_calling: bool,
}

impl Operator for Mover {
    type Object = Rebalancer;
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
        scope: &Scope<'_, impl Resources>,
        rebalancer: &Rebalancer,
        all: &Objects<Rebalancer>,
    ) -> Result {
        let (context, spec) = (scope.context, &rebalancer.spec);
        if std::mem::replace(&mut self.generation, rebalancer.metadata.generation)
            != self.generation
        {
            context.queues.wake_site(&scope.id.namespace);
        }
        let status = rebalancer.status.clone().unwrap_or_default();
        let surging = status.surge.iter().flat_map(|surge| &surge.moves);
        context.claims.renew(surging.map(|one| &one.uid), scope.instant());
        let (moves_before, leaving) =
            (status.moves(), status.drains().map(|drain| drain.uid.clone()).collect());
        let paused = (spec.paused || scope.is_deleting()).then(|| Verdict::yes("Paused", ""));
        let halt = duplicate(scope, rebalancer, all).or(paused);
        let mut this =
            Reconcile { mover: self, scope, spec, all, status, leaving, halt, is_calling: false };
        let verdict = match (&spec.workload_spread, &spec.handover) {
            (Some(spread), _) => this.restore(spread).await?,
            (None, Some(handover)) => this.hand_over(handover).await?,
            (None, None) => return Ok(()),
        };
        let Reconcile { mut status, is_calling, .. } = this;
        // Any other change to nodes that matters shows in the spread's status.
        if status.remaining > 0 {
            scope.requeue_on_node_change();
        }

        let (hook, drains) = (spec.drain.as_ref(), Vec::from_iter(status.drains()));
        scope.keep_hooks(scope.used_hooks.next(hook, &drains, &status.drained_pods, is_calling));
        let trouble =
            drains.iter().find_map(|one| self.drainers.get(&one.pod)?.trouble(scope, one, hook));
        let has_left_line =
            verdict.reason != "AwaitingBudget" && context.moves.lock().leave(&scope.id);
        let waits = (context.node_wait.unsigned_abs(), context.moves.lock().granted);
        let ready = self.pacing.conclude(
            (spec, &mut status),
            trouble.unwrap_or(verdict),
            waits,
            scope.request,
        );
        scope.commit(&status, &[(READY, &ready)], status.moves() > 0).await?;
        self.drainers.retain(|pod, _| status.drains().any(|drain| drain.pod == *pod));
        if has_left_line || status.moves() != moves_before {
            wake_next_in_line(context);
        }
        Ok(())
    }

    fn readiness_changed(context: &Context<impl Resources>, id: &Id) {
        context.queues.wake_site(&id.namespace);
    }

    fn forget(context: &Context<impl Resources>, id: &Id) {
        context.moves.lock().leave(id);
        wake_next_in_line(context);
        context.queues.wake_site(&id.namespace);
    }
}

fn wake_next_in_line(context: &Context<impl Resources>) {
    context.moves.lock().next_in_line().for_each(|id| context.queues.rebalancers.wake(id));
}

impl Mover {
    fn drainer(&mut self, drain: &Drain) -> &mut Drainer {
        self.drainers.entry(drain.pod.clone()).or_default()
    }
}

impl<C: Resources> Reconcile<'_, C> {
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
        let (all, mut budget) = (self.all.read(), self.scope.context.moves.lock());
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

fn duplicate(
    scope: &Scope<'_, impl Resources>,
    own: &Rebalancer,
    all: &Objects<Rebalancer>,
) -> Option<Verdict> {
    let target_of = |name: &str| {
        Some(scope.context.spreads().get(&scope.sibling(name))?.in_force()?.target.clone())
    };
    let all = all.read();
    let others = all.children(&scope.id.namespace).filter(|other| other.id != scope.id);
    let first = rival(&own.spec, others.filter_map(|other| other.object()), target_of)?;
    scope.requeue_in(RECHECK);
    let why = format!(
        "Rebalancer {:?} is at work on the same workloads; wait for it, or delete one of the two",
        first.name_any()
    );
    (rank(first) < rank(own)).then(|| Verdict::no("DuplicateTarget", why))
}
