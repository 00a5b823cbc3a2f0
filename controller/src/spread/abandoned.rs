//! Deleting the pods that wait under the rules of a spread which no longer looks after them.

use std::{sync::Arc, time::Duration};

use spread_core::{
    clock::Clock,
    objects::{Id, Pod},
    rescheduling::{Pace, renewal},
    timers::RECOUNT_PAUSES,
};
use spread_shared::cluster::{Error, Result};

use crate::{
    cluster::Actions,
    context::Context,
    runtime::{Reconciler, Request},
};

const RETRY: Duration = Duration::from_secs(60);

/// Its queue has one entry, for the whole cluster.
pub struct Abandoned<C>(pub Arc<Context<C>>);

impl<C: Actions> Reconciler for Abandoned<C> {
    const KIND: &str = "Pod";
    const PAUSE: Duration = RECOUNT_PAUSES.0;
    type State = Pace;

    async fn reconcile(&self, request: &Request, pace: &mut Pace) -> Result {
        let context = &self.0;
        let pods: Vec<_> =
            context.store.read().pods.all().filter(|pod| pod.is_unschedulable()).cloned().collect();
        let found = pods.iter().filter_map(|pod| Some((&**pod, context.abandonment(pod)?)));
        for (pod, _) in pace.limit(found.collect(), &context.renewals, request) {
            match delete_if_abandoned(context, pod).await {
                Ok(()) | Err(Error::NotFound) => {}
                Err(Error::Conflict) => request.requeue_now(),
                Err(error) => {
                    tracing::warn!(pod = %pod.id, %error, "cannot delete a pod whose spread is gone");
                    request.requeue_in(RETRY);
                }
            }
        }
        Ok(())
    }
}

/// Our cache may lack a spread that has only just been applied.
async fn delete_if_abandoned<C: Actions>(context: &Context<C>, pod: &Pod) -> Result {
    let Some(matched) = &pod.matched else { return Ok(()) };
    let spread = context.cluster().spread(&Id::new(&pod.id.namespace, &matched.name)).await?;
    match renewal::abandoned(pod, spread.as_ref()) {
        Some(why) => context.delete_pod(pod, why).await,
        None => Ok(()),
    }
}
