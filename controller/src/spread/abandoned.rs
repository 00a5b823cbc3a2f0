//! Deleting the pods that wait under the rules of a spread which no longer looks after them.

use std::{sync::Arc, time::Duration};

use spread_core::{
    clock::{Alarm, Clock},
    objects::{Id, Pod, Workload},
    rescheduling::Abandonment,
    timers::RECOUNT_PAUSES,
};
use spread_shared::cluster::{Error, Result};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// Its queue has one entry, for the whole cluster.
pub struct Abandoned(pub Arc<Context>);

impl Reconciler for Abandoned {
    const KIND: &str = "Pod";
    const PAUSE: Duration = RECOUNT_PAUSES.0;
    type State = Abandonment;

    async fn reconcile(&self, request: &Request, rule: &mut Abandonment) -> Result {
        let context = &self.0;
        let pods: Vec<_> =
            context.store.read().pods.all().filter(|pod| pod.is_unschedulable()).cloned().collect();
        let found = pods.iter().map(|pod| &**pod).filter(|pod| context.is_abandoned(pod));
        let mut due = {
            let alarm = Alarm::at(context.cluster().now());
            let due = rule.due(found.collect(), &alarm);
            request.requeue_by(alarm.now, alarm.next());
            due
        };
        let granted = context.deletions.take(due.len(), request);
        let has_more = granted < due.len();
        due.truncate(granted);
        let mut has_deleted = false;
        for pod in due {
            match delete_if_abandoned(context, pod).await {
                Ok(is_deleted) => has_deleted |= is_deleted,
                Err(Error::NotFound) => {}
                Err(Error::Conflict) => request.requeue_with_backoff(),
                Err(error) => {
                    tracing::warn!(pod = %pod.id, %error, "cannot delete a pod whose spread is gone");
                    request.requeue_with_backoff();
                }
            }
        }
        if has_more && has_deleted {
            request.requeue_now();
        } else if has_more {
            request.requeue_with_backoff();
        }
        Ok(())
    }
}

/// Deletes the pod if the API server confirms that it is abandoned, and returns whether it did. The
/// cache alone cannot tell, because it may lack a spread that has only just been applied.
async fn delete_if_abandoned(context: &Context, pod: &Pod) -> Result<bool> {
    let Some(name) = pod.ruled_by() else { return Ok(false) };
    // A custom kind is trusted to replace the pod only if something gives its size.
    if let Some(owner) = pod.owner.as_ref().filter(|owner| owner.target.kind.is_custom()) {
        let found = context.cluster().workload(&pod.id.namespace, &owner.target).await?;
        if found.is_none_or(|owner| owner.wants == Workload::UNBOUNDED) {
            return Ok(false);
        }
    }
    let spread = context.cluster().spread(&Id::new(&pod.id.namespace, name)).await?;
    match Abandonment::cause(pod, spread.as_ref()) {
        Some(why) => context.delete_pod(pod, why).await.map(|()| true),
        None => Ok(false),
    }
}
