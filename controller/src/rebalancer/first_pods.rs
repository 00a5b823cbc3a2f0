//! Replacing a Deployment's misplaced [first pods](FirstPods), whether or not Rebalancers are enabled.
//!
//! The moves are those of a Rebalancer that exists only in memory. A restart loses it. The sweep of
//! leftovers then removes its replacements, and the spread's next reconcile starts another.

use std::{sync::Arc, time::Duration};

use kube::core::DeserializeGuard;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    api::WorkloadSpread,
    clock::Clock,
    condition::Reason,
    objects::{Id, Object},
    rebalancer::{FirstPods, Mandate, Rebalancer, RebalancerReason, RebalancerStatus},
    write_back::Before,
};
use spread_shared::{
    cache::Stored,
    cluster::{Event, Query, Result},
};

use super::{Mover, Shared, find_rival};
use crate::{
    context::Context,
    extension::{Current, Objects, Operator, Scope},
    runtime::{Reconciler, Request},
    settings::Feature,
};

/// Its queue has an entry for each spread that has first pods, or moves under way.
pub struct FirstPodsMover {
    context: Arc<Context>,
    /// The Rebalancers of the cluster. A workload that has one is left to it.
    stored: Arc<Objects<Rebalancer>>,
    /// The Rebalancers that exist only here, from which their budget is counted.
    own: Objects<Rebalancer>,
    shared: Shared,
}

#[derive(Default)]
pub struct State {
    mover: Mover,
    status: RebalancerStatus,
    /// As last found. The last moves go on when no first pod is left.
    first_pods: Option<FirstPods>,
}

impl FirstPodsMover {
    pub fn new(context: Arc<Context>, stored: Arc<Objects<Rebalancer>>, others: &Shared) -> Self {
        let shared = others.beside(context.settings.max_moves, &context.queues.first_pods);
        Self { context, stored, own: Objects::default(), shared }
    }

    /// The first pods of this spread's Deployment, unless a Rebalancer looks after them.
    fn due(&self, id: &Id) -> Option<FirstPods> {
        let (context, spread) = (&self.context, self.context.spreads().get(id)?);
        let layout = spread.in_force()?;
        let is_in_force = context.spreads().targeting(&id.namespace, &layout.target)?.id == *id;
        let (spec, stored) = (FirstPods::spec(&id.name), self.stored.read());
        let others = stored.all_in(&id.namespace);
        let has_rival = find_rival(context, &id.namespace, &spec, &layout.target, others).is_some();
        let first_pods = context.first_pods(&spread, &context.view(&id.namespace, layout));
        first_pods.filter(|_| is_in_force && !has_rival)
    }

    /// Puts a new version of the Rebalancer where the budget counts it.
    fn keep(&self, mut rebalancer: Rebalancer, id: &Id) {
        let mut own = self.own.write();
        let version = own.get(id).map_or(0, |known| known.version().0);
        rebalancer.metadata.resource_version = Some((version + 1).to_string());
        own.apply(Event::Applied(Stored::from(DeserializeGuard(Ok(rebalancer)))));
    }
}

impl Reconciler for FirstPodsMover {
    const KIND: &str = "Deployment";
    const PAUSE: Duration = Duration::from_millis(100);
    type State = State;

    async fn reconcile(&self, request: &Request, state: &mut State) -> Result {
        let (context, id) = (&self.context, &request.id);
        if context.settings.serves(Feature::Rebalancer) && !self.stored.read().is_synced() {
            request.requeue_with_backoff();
            return Ok(());
        }
        let due = self.due(id);
        state.first_pods = due.or(state.first_pods);
        let Some(first_pods) =
            state.first_pods.filter(|_| due.is_some() || state.status.moves() > 0)
        else {
            context.queues.first_pods.changed(id, None);
            return Ok(());
        };
        request.requeue_by(context.cluster().now(), due.map(|due| due.ends));

        let mut rebalancer = Rebalancer::new(&id.name, FirstPods::spec(&id.name));
        // A pause takes back each move that has not yet removed its pod.
        rebalancer.spec.paused = due.is_none();
        rebalancer.metadata.namespace = Some(id.namespace.clone());
        rebalancer.metadata.uid = context.spreads().get(id).map(|spread| spread.uid.clone());
        rebalancer.status = Some(state.status.clone());
        self.keep(rebalancer.clone(), id);

        let status = Mutex::new(state.status.clone());
        let learn =
            |new: &Value| *status.lock() = RebalancerStatus::deserialize(new).unwrap_or_default();
        // The spread's own conditions say what is out of place, and no Rebalancer exists to be edited.
        let routine = RebalancerReason::ALL.iter().map(|reason| reason.name()).collect();
        let current = Current {
            query: Query::one::<WorkloadSpread>(id),
            is_stored: false,
            before: Before { metadata: &rebalancer.metadata, status: json!(state.status), routine },
            workload: Mover::workload(context, &rebalancer),
            learn: &learn,
        };
        let (scope, mandate) =
            (Scope::new(context, request, current), Mandate::FirstPods(first_pods));
        let advanced = state.mover.advance(&scope, &rebalancer, mandate, &self.own, &self.shared);
        let result = Box::pin(advanced).await;
        drop(scope);
        state.status = status.into_inner();
        self.keep(Rebalancer { status: Some(state.status.clone()), ..rebalancer }, id);
        if due.is_none() && state.status.moves() == 0 {
            request.requeue_now();
        }
        result
    }

    fn forget(&self, id: &Id) {
        let mut own = self.own.write();
        if let Some(known) = own.get(id).cloned() {
            own.apply(Event::Deleted(Stored::clone(&known)));
        }
        self.shared.moves.lock().leave(id);
        self.shared.wake_next_in_line();
    }
}
