//! Writing to pods. One that fails backs off and holds up nothing else.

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
};
use spread_shared::{
    backoff::Backoff,
    cluster::{Error, Result},
};

use super::scope::Scope;
use crate::runtime::now;

pub const CONCURRENT_WRITES: usize = 16;
/// The rest waits for the next reconcile, so that the status stays current under a large workload.
pub const WRITES_PER_RECONCILE: usize = 512;
const BACKOFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));

#[derive(Default)]
pub struct Writer {
    /// By pod UID, with the end of the present pause.
    failed: HashMap<String, (Backoff, Instant)>,
}

impl Writer {
    /// Forgets old failures, and asks for a reconcile when each pause ends.
    pub fn begin(&mut self, clock: &impl Clock) {
        self.failed.retain(|_, (_, until)| {
            !clock.has_reached(*until) || clock.instant() < *until + BACKOFF.1
        });
    }

    pub fn is_backing_off(&self, pod: &Pod) -> bool {
        self.failed.get(&pod.uid).is_some_and(|(_, until)| now() < *until)
    }

    pub fn failed(&mut self, scope: &Scope<'_>, reason: &'static str, pod: &Pod, error: &Error) {
        // The pod is gone or has changed. The watch will say which.
        if matches!(error, Error::NotFound | Error::Conflict) {
            return scope.requeue_now();
        }
        let (backoff, until) =
            self.failed.entry(pod.uid.clone()).or_insert((Backoff::new(BACKOFF), now()));
        *until = now() + backoff.pause();
        scope.requeue_at(*until);
        scope.publish(Event::pod_write_failed(reason, pod, error));
    }

    /// Sets deletion costs, and repairs the other marks.
    pub async fn mark(&mut self, scope: &Scope<'_>, changes: Vec<(&Pod, PodChange)>) {
        let marked = self.change(scope, "PatchPodDeletionCostFailed", changes).await;
        if !marked.is_empty() {
            // The store has taken the results, so no watch will say that the status is out of date.
            scope.requeue_now();
        }
    }

    /// Deletes pods that never got a node. Those of a failed subset go at once, and the rest within the budget.
    pub async fn remake(&mut self, scope: &Scope<'_>, mut remakes: Vec<Remake<'_>>) {
        remakes.retain(|remake| !self.is_backing_off(remake.pod));
        let mut others: Vec<_> =
            remakes.extract_if(.., |remake| remake.cause != Cause::SubsetFailed).collect();
        others.truncate(scope.context.renewals.take(others.len(), scope.request));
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

    async fn write_each<'p, T, F: Future<Output = Result>>(
        &mut self,
        scope: &Scope<'_>,
        reason: &'static str,
        mut work: Vec<(&'p Pod, T)>,
        write: impl Fn(&'p Pod, T) -> F,
    ) -> Vec<&'p Pod> {
        work.retain(|(pod, _)| !self.is_backing_off(pod));
        if work.len() > WRITES_PER_RECONCILE {
            work.truncate(WRITES_PER_RECONCILE);
            scope.requeue_now();
        }
        let mut writes = Vec::with_capacity(work.len());
        for (pod, item) in work {
            let written = write(pod, item);
            writes.push(async move { (pod, written.await) });
        }
        let mut results = stream::iter(writes).buffer_unordered(CONCURRENT_WRITES);
        let mut done = Vec::new();
        while let Some((pod, result)) = results.next().await {
            match result {
                Ok(()) => done.push(pod),
                Err(error) => self.failed(scope, reason, pod, &error),
            }
        }
        done
    }
}
