//! The Rebalancer: what its two modes share.

mod handover;
mod restore;

use std::{collections::HashSet, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use spread_core::{
    clock::{Clock, Steady},
    condition::{READY, Verdict},
    drain::Drain,
    event::Event,
    objects::Pod,
    rebalancer::{
        Pacing, Rebalancer, RebalancerSpec, RebalancerStatus, describe, moving, rank, rival,
    },
};
use spread_shared::cluster::Result;

use crate::{
    cluster::Resources,
    context::Queues,
    extension::{Gauge, Objects, Operator, Scope, drain::Drainer, removal},
    runtime::Queue,
};

/// How soon to reconcile again before an obstacle whose end nothing would tell us of.
const RECHECK: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Mover {
    drainer: Drainer,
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
    status: RebalancerStatus,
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
        scope.requeue_on_node_change();
        let (spec, status) = (&rebalancer.spec, rebalancer.status.clone().unwrap_or_default());
        let paused = (spec.paused || scope.is_deleting()).then(|| Verdict::yes("Paused", ""));
        let halt = duplicate(scope, rebalancer, all).or(paused);
        let mut this = Reconcile { mover: self, scope, spec, status, halt, is_calling: false };
        let verdict = match (&spec.workload_spread, &spec.handover) {
            (Some(spread), _) => this.restore(spread).await?,
            (None, Some(handover)) => this.hand_over(handover, all).await?,
            (None, None) => return Ok(()),
        };
        let Reconcile { mut status, is_calling, .. } = this;
        let (hook, drains) = (spec.drain.as_ref(), Vec::from_iter(&status.drain));
        scope.keep_hooks(scope.used_hooks.next(hook, &drains, &status.drained_pods, is_calling));
        let trouble = status.drain.as_ref().and_then(|one| self.drainer.trouble(scope, one, hook));
        let (verdict, node_wait) =
            (trouble.unwrap_or(verdict), scope.context.node_wait.unsigned_abs());
        let ready = self.pacing.conclude((spec, &mut status), verdict, node_wait, scope.request);
        scope.commit(&status, &[(READY, &ready)], status.drain.is_some()).await
    }
}

impl<C: Resources> Reconcile<'_, C> {
    fn await_calm(&mut self, pods: &[&Pod], generation: i64) -> Result<(), Verdict> {
        let time = (self.scope.now, self.scope.request);
        self.mover.pacing.await_calm((self.spec, &mut self.status), (pods, generation), time)
    }

    /// Begins a move, if the pod's disruption budget would let it go.
    async fn begin(&mut self, pod: &Pod, drain: Drain) -> Verdict {
        if let Err(why) = removal::may_evict(self.scope, pod).await {
            self.scope.requeue_in(RECHECK);
            return Verdict::yes("DisruptionBudget", format!("Pod {}: {why}", pod.id.name));
        }
        self.scope.publish(Event::normal("MoveStarted", format!("Moving {}", describe(&drain))));
        self.scope.requeue_now();
        self.is_calling = true;
        moving(self.status.drain.insert(drain))
    }

    /// Ends the present move. `setback` says why it did no good.
    fn finish(&mut self, drain: &Drain, setback: Option<&str>) -> Verdict {
        self.scope.publish(self.status.finish(drain, setback, self.scope.now));
        Verdict::yes("WorkloadChanging", "Waiting for the workload to settle")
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
