//! The WorkloadSpread: adopt, recount, write the status, and then act on pods.

mod abandoned;
mod adoption;
mod followers;
mod hold;
mod own_costs;
mod owners;
mod pods;
mod scope;
mod state;
mod target;
mod volumes;

use std::{sync::Arc, time::Duration};

use spread_core::{objects::Id, timers::RECOUNT_PAUSES};
use spread_shared::cluster::Result;

use self::{
    scope::{Scope, usable},
    state::State,
};
use crate::{
    context::Context,
    gauges::Gauges,
    runtime::{Reconciler, Request},
};

pub use self::{
    abandoned::Abandoned, followers::Followers, hold::keep_roles, own_costs::OwnCosts,
    target::read_template,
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
        // A policy lets go of some workloads whose spread is not Ready.
        let origin = spread.origin().map(|origin| (origin.clone(), spread.is_unready()));
        let spec = (spread.generation, origin);
        if state.spec.replace(spec.clone()) != Some(spec) {
            context.queues.hold.wake_all();
            context.queues.wake_site(&request.id.namespace);
        }
        match usable(context, &spread, request) {
            Ok(Some(layout)) => {
                state.recount(&Scope { context, request, spread: &spread, layout }).await
            }
            Ok(None) => Ok(()),
            Err(why) => state.refuse(context, &spread, &why).await,
        }
    }

    fn forget(&self, id: &Id) {
        self.0.findings.lock().remove(id);
        self.0.departed.lock().remove(id);
        self.0.queues.own_costs.changed(&Id::new("", &id.namespace), Some(""));
        self.0.queues.hold.wake_all();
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
