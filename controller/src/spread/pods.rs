//! Writing to pods. A pod whose write fails is retried after a backoff, and delays no other pod.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use spread_core::{
    clock::Clock,
    event::Event,
    objects::Pod,
    placement::PodChange,
    rescheduling::{Cause, Remake},
    timers::RECOUNT_PAUSES,
};
use spread_shared::{
    backoff::Backoff,
    cluster::{Error, Result},
};

use super::scope::Scope;
use crate::runtime::{LONGEST_BACKOFF, now};

pub const CONCURRENT_WRITES: usize = 16;
/// Further writes wait for the next reconcile, so that the status stays current under a large workload.
pub const WRITES_PER_RECONCILE: usize = 512;
const BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));

#[derive(Default)]
pub struct Writer {
    /// By UID, the pods whose write has failed.
    failed: HashMap<String, Failure>,
    /// By UID, the backoff of each pod that this reconcile has [followed up](Self::follow_up).
    follow_ups: HashMap<String, Backoff>,
    /// The same, for the reconcile before.
    earlier_follow_ups: HashMap<String, Backoff>,
}

struct Failure {
    backoff: Backoff,
    /// The pod is left alone until then.
    until: Instant,
}

impl Writer {
    /// Forgets old failures, and asks for a reconcile when each pause ends.
    pub fn begin(&mut self, clock: &impl Clock) {
        self.failed.retain(|_, Failure { until, .. }| {
            !clock.has_reached(*until) || clock.instant() < *until + BACKOFF.1
        });
        self.earlier_follow_ups = std::mem::take(&mut self.follow_ups);
    }

    pub fn is_backing_off(&self, pod: &Pod) -> bool {
        self.failed.get(&pod.uid).is_some_and(|failure| now() < failure.until)
    }

    pub fn failed(&mut self, scope: &Scope<'_>, reason: &'static str, pod: &Pod, error: &Error) {
        // The pod is gone or has changed, which is no failure. The next reconcile decides anew.
        if matches!(error, Error::NotFound | Error::Conflict) {
            return self.follow_up(scope.request, pod);
        }
        let first = Failure { backoff: Backoff::new(BACKOFF), until: now() };
        let Failure { backoff, until } = self.failed.entry(pod.uid.clone()).or_insert(first);
        *until = now() + backoff.pause();
        scope.requeue_at(*until);
        scope.publish(Event::pod_write_failed(reason, pod, error));
    }

    /// Sets deletion costs, and repairs the other marks.
    pub async fn mark(&mut self, scope: &Scope<'_>, changes: Vec<(&Pod, PodChange)>) {
        self.change(scope, "PatchPodDeletionCostFailed", changes).await;
    }

    /// Deletes pods that never got a node. The pods of a failed subset go at once, and the others
    /// within the cluster's rate limit.
    pub async fn remake(&mut self, scope: &Scope<'_>, mut remakes: Vec<Remake<'_>>) {
        remakes.retain(|remake| !self.is_backing_off(remake.pod));
        let mut others: Vec<_> =
            remakes.extract_if(.., |remake| remake.cause != Cause::SubsetFailed).collect();
        let granted = scope.context.deletions.take(others.len(), scope.request);
        if granted == 0 && !others.is_empty() {
            // Other spreads have used up the budget, which refills within the pause.
            scope.requeue_now();
        }
        others.truncate(granted);
        remakes.extend(others);

        let work = remakes.iter().map(|remake| (remake.pod, remake.cause)).collect();
        let delete = |pod, cause| scope.context.delete_pod(pod, cause);
        let deleted = self.write_each(scope, "DeletePodFailed", work, delete).await;
        let deleted: HashSet<_> = deleted.into_iter().map(|pod| &pod.uid).collect();
        remakes.retain(|remake| deleted.contains(&remake.pod.uid));
        Event::remade(&remakes).into_iter().for_each(|event| scope.publish(event));
    }

    /// Returns the pods that were changed.
    pub async fn change<'p>(
        &mut self,
        scope: &Scope<'_>,
        reason: &'static str,
        changes: Vec<(&'p Pod, PodChange)>,
    ) -> Vec<&'p Pod> {
        let harmless = |(pod, change)| Some((pod, scope.context.keeping_owner(pod, change)?));
        let changes = changes.into_iter().filter_map(harmless).collect();
        let write =
            |pod, change| async move { scope.context.change_pod(pod, change).await.map(drop) };
        self.write_each(scope, reason, changes, write).await
    }

    /// Asks for a reconcile after a write to `pod` has succeeded, or has found the pod changed.
    ///
    /// No watch event can be relied on for that: the store already has the result of our own write, and
    /// a change that made a write conflict may not matter to the store. The reconcile comes at once,
    /// and later and later while each reconcile writes to this same pod. That happens if the pod keeps
    /// changing, or if another webhook undoes our change.
    fn follow_up(&mut self, clock: &impl Clock, pod: &Pod) {
        let backoff = self.follow_ups.entry(pod.uid.clone()).or_insert_with(|| {
            let earlier = self.earlier_follow_ups.remove(&pod.uid);
            earlier.unwrap_or_else(|| Backoff::new((RECOUNT_PAUSES.0, LONGEST_BACKOFF)))
        });
        clock.requeue_in(backoff.pause());
    }

    async fn write_each<'p, T, F: Future<Output = Result>>(
        &mut self,
        scope: &Scope<'_>,
        reason: &'static str,
        mut work: Vec<(&'p Pod, T)>,
        write: impl Fn(&'p Pod, T) -> F,
    ) -> Vec<&'p Pod> {
        work.retain(|(pod, _)| !self.is_backing_off(pod));
        // Each write asks for another reconcile, which takes up the rest.
        work.truncate(WRITES_PER_RECONCILE);
        let mut writes = Vec::with_capacity(work.len());
        for (pod, item) in work {
            let written = write(pod, item);
            writes.push(async move { (pod, written.await) });
        }
        let mut results = stream::iter(writes).buffer_unordered(CONCURRENT_WRITES);
        let mut done = Vec::new();
        while let Some((pod, result)) = results.next().await {
            match result {
                Ok(()) => {
                    self.follow_up(scope.request, pod);
                    done.push(pod);
                }
                Err(error) => self.failed(scope, reason, pod, &error),
            }
        }
        done
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Keeps the delay that was last asked for.
    struct Delay(Instant, Cell<Duration>);

    impl Clock for Delay {
        fn instant(&self) -> Instant {
            self.0
        }

        fn requeue_at(&self, at: Instant) {
            self.1.set(at - self.0);
        }
    }

    #[test]
    fn follow_ups_back_off_only_while_each_reconcile_writes_to_the_same_pod() {
        let (mut writer, clock, pod) =
            (Writer::default(), Delay(now(), Cell::default()), Pod::default());
        for _ in 0..20 {
            writer.begin(&clock);
            writer.follow_up(&clock, &pod);
        }
        assert!(clock.1.get() > LONGEST_BACKOFF / 3 && !writer.is_backing_off(&pod));

        writer.begin(&clock);
        writer.begin(&clock);
        writer.follow_up(&clock, &pod);
        assert!(clock.1.get() < 2 * RECOUNT_PAUSES.0);
    }
}
