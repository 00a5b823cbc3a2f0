//! The WorkloadSpread: adopt, recount, write the status, and then act on pods.

mod abandoned;
mod adoption;
mod descheduler;
mod followers;
mod fresh;
mod hold;
mod lessons;
mod own_costs;
mod owners;
mod pods;
mod scope;
mod state;
mod target;
mod volumes;

use std::{sync::Arc, time::Duration};

use spread_core::{objects::Id, reconcile::Standing, timers::RECOUNT_PAUSES};
use spread_shared::cluster::Result;

use self::{
    scope::{Scope, standing},
    state::{State, Summary},
};
use crate::{
    context::Context,
    gauges::Gauges,
    runtime::{Reconciler, Request},
};

pub use self::{
    abandoned::Abandoned, followers::Followers, hold::keep_roles, lessons::SharedLessons,
    own_costs::OwnCosts, target::read_template,
};

pub struct Spreads(pub Arc<Context>);

impl Reconciler for Spreads {
    const KIND: &str = "WorkloadSpread";
    const PAUSE: Duration = RECOUNT_PAUSES.0;
    type State = State;

    async fn reconcile(&self, request: &Request, state: &mut State) -> Result {
        let context = &*self.0;
        context.metrics.reconciles.inc();
        let departed = context.departed.lock().remove(&request.id);
        state.expiry.note_departed(departed.unwrap_or_default(), request);
        let Some(spread) = context.spreads().get(&request.id).filter(|spread| !spread.deleting)
        else {
            return Ok(());
        };
        if context.coverage.read().is_terminating(&request.id.namespace) {
            return Ok(());
        }
        let summary = Summary::of(&spread);
        if state.summary.as_ref() != Some(&summary) {
            state.summary = Some(summary);
            context.queues.wake_roles(&request.id.namespace);
            context.queues.wake_site(&request.id.namespace);
        }
        if context.policy_writes.available_permits() == 0
            && let Some(layout) = spread.in_force()
            && state.progress.gives_way(
                &spread,
                || context.view(&spread.id.namespace, layout),
                request,
            )
        {
            return Ok(());
        }
        let standing = standing(context, &spread);
        if standing.has_rival() {
            // The event that removes the rival wakes this spread, unless it was lost with the watch.
            request.requeue_with_backoff();
        }
        match standing {
            Standing::InForce(layout) => {
                state.recount(&Scope { context, request, spread: &spread, layout }).await
            }
            Standing::AwaitingCaches | Standing::Superseded => Ok(()),
            Standing::Idle(why) => state.report_idle(context, &spread, &why).await,
        }
    }

    fn forget(&self, id: &Id) {
        self.0.findings.lock().remove(id);
        self.0.departed.lock().remove(id);
        self.0.evicted.lock().remove(id);
        self.0.queues.own_costs.wake_for_namespace(&id.namespace);
        self.0.queues.wake_roles(&id.namespace);
        self.0.queues.wake_site(&id.namespace);
    }
}

pub fn gauges(context: Arc<Context>) -> Gauges {
    let spreads = move || {
        let findings = context.findings.lock();
        let reading =
            |id: &Id| findings.get(id).map(|found| found.reading.clone()).unwrap_or_default();
        context.spreads().all().into_iter().map(|one| (one.clone(), reading(&one.id))).collect()
    };
    Gauges { spreads: Box::new(spreads), other_kinds: Vec::new() }
}
