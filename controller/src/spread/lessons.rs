//! Passing on what the spreads of one SpreadPolicy learn from each other.

use std::{sync::Arc, time::Duration};

use spread_core::clock::{Alarm, Clock};
use spread_shared::cluster::Result;

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// Its queue has one entry, for the whole cluster. It reads only the cache and writes nothing: each
/// spread that it wakes writes its own status.
pub struct SharedLessons(pub Arc<Context>);

impl Reconciler for SharedLessons {
    const KIND: &str = "WorkloadSpread";
    /// It is short, because other spreads can send a second probe until they hear of the first.
    const PAUSE: Duration = Duration::from_millis(100);
    type State = ();

    async fn reconcile(&self, request: &Request, (): &mut ()) -> Result {
        let context = &self.0;
        let (spreads, alarm) = (context.spreads().all(), Alarm::at(context.cluster().now()));
        let (lessons, concerned) =
            context.lessons.read().step(spreads.iter().map(|spread| &**spread), &alarm);
        let is_first = std::mem::replace(&mut *context.lessons.write(), lessons).is_empty();
        // Without a lesson, most changes to spreads wake nothing, and one may have come meanwhile.
        if is_first && !context.lessons.read().is_empty() {
            request.requeue_now();
        }
        concerned.into_iter().for_each(|id| context.queues.spreads.wake(id));
        request.requeue_by(alarm.now, alarm.next());
        Ok(())
    }
}
