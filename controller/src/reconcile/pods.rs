//! Writing to pods. One that fails rests for a while and holds up nothing else.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::Duration,
};

use futures::{StreamExt, stream};
use spread_core::{
    api::marks,
    objects::{Kind, Pod},
    placement::{adopt, cost},
    rescheduling::renewal::Outdated,
};
use spread_shared::cluster::Error;
use tokio::time::Instant;

use super::{Next, pass::Pass};
use crate::{Actions, Note, PodChange};

pub const CONCURRENT_WRITES: usize = 16;
/// The rest waits for the next pass, so that the status stays current under a large workload.
pub const WRITES_PER_PASS: usize = 512;
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Writer {
    /// By pod UID.
    rests: HashMap<String, Rest>,
    /// The UIDs of pods that this pass has adopted with a cost of their own.
    pub costed: HashSet<String>,
}

struct Rest {
    until: Instant,
    length: Duration,
}

impl Writer {
    /// Forgets old failures, and asks for a pass when each rest ends.
    pub fn begin(&mut self, next: &mut Next) {
        let now = Instant::now();
        self.costed = HashSet::new();
        self.rests.retain(|_, rest| now < rest.until + LONGEST_REST);
        self.rests.values().filter(|rest| now < rest.until).for_each(|rest| next.by(rest.until));
    }

    pub fn is_resting(&self, pod: &Pod) -> bool {
        self.rests.get(&pod.uid).is_some_and(|rest| Instant::now() < rest.until)
    }

    pub fn failed<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        reason: &'static str,
        pod: &Pod,
        error: &Error,
        next: &mut Next,
    ) {
        // The pod is gone or has changed. The watch will say which.
        if matches!(error, Error::NotFound | Error::Conflict) {
            return next.by(Instant::now());
        }
        let length =
            self.rests.get(&pod.uid).map_or(FIRST_REST, |rest| (rest.length * 2).min(LONGEST_REST));
        let until = Instant::now() + length;
        self.rests.insert(pod.uid.clone(), Rest { until, length });
        next.by(until);
        pass.publish(Note::pod_write_failed(reason, pod, error));
    }

    /// Sets deletion costs, a subset's new name, annotations that were erased, and the subset label on pods that Kruise placed.
    pub async fn mark<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        pods: &[&Pod],
        costs: &[(&Pod, i32)],
        next: &mut Next,
    ) {
        let costs: HashMap<_, _> = costs.iter().map(|(pod, cost)| (&pod.uid, *cost)).collect();
        let changes = pods.iter().filter(|pod| pod.is_active()).filter_map(|pod| {
            let member =
                pass.subset_of(pod).map(|subset| (subset, &pass.policy.subsets[subset].name));
            let marked = pod.subset_in(&pass.spread.id.name);
            if let Some((subset, name)) = member.filter(|(_, name)| marked != Some(name)) {
                let reason = match marked {
                    Some(old) => format!("{old} was renamed to {name}"),
                    None => "its annotations were erased, and it is known by its label".into(),
                };
                return Some((
                    *pod,
                    PodChange::Adopt(adopt::patch(pass.spread, pass.policy, pod, subset, &reason)),
                ));
            }
            let subset = member.map(|(_, name)| name).filter(|name| {
                marks::is_label_value(name) && pod.labels.get(marks::SUBSET) != Some(name)
            });
            let (cost, subset) = (costs.get(&pod.uid).copied(), subset.map(String::from));
            (cost.is_some() || subset.is_some()).then_some((*pod, PodChange::Mark { cost, subset }))
        });
        let mut marked =
            self.change(pass, "PatchPodDeletionCostFailed", changes.collect(), next).await;
        marked.retain(|pod| {
            costs.contains_key(&pod.uid)
                && (self.costed.contains(&pod.uid) || cost::is_anothers(pass.policy, pod))
        });
        if !marked.is_empty() {
            pass.publish(Note::costs_overwritten(&marked));
        }
    }

    /// Deletes the pods that timed out, and those whose move was interrupted.
    pub async fn reschedule<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        pods: &[&Pod],
        moves: &[&Pod],
        next: &mut Next,
    ) {
        let interrupted = pods.iter().filter(|pod| pod.moving && pod.is_active());
        let moves = moves.iter().filter(|pod| !pod.moving).chain(interrupted);
        let moves = moves.map(|pod| (*pod, "it found no node in its subset")).collect();
        let moved = self.delete(pass, moves, next).await;
        if !moved.is_empty() {
            let of_job = moved.iter().any(|pod| pod.owner_kind() == Some(&Kind::Job));
            pass.publish(Note::moved(&moved, of_job));
        }
    }

    /// Deletes pods that never got a node, and records one event with this reason for them.
    pub async fn renew<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        reason: &'static str,
        pods: Vec<Outdated<'_>>,
        next: &mut Next,
    ) {
        let causes: BTreeSet<_> = pods.iter().map(|(_, why)| *why).collect();
        let deleted = self.delete(pass, pods, next).await;
        if !deleted.is_empty() {
            pass.publish(Note::renewed(reason, &deleted, causes.into_iter()));
        }
    }

    pub async fn hold_back<C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        pods: &[&Pod],
        next: &mut Next,
    ) {
        let change = PodChange::Mark { cost: Some(cost::HELD_BACK), subset: None };
        let lacking = pods.iter().filter(|pod| pod.cost != Some(cost::HELD_BACK) && !pod.retiring);
        let changes = lacking.map(|pod| (*pod, change.clone())).collect();
        self.change(pass, "PatchPodDeletionCostFailed", changes, next).await;
    }

    async fn delete<'p, C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        pods: Vec<(&'p Pod, &'static str)>,
        next: &mut Next,
    ) -> Vec<&'p Pod> {
        let delete = |pod, why| pass.context.delete_pod(pod, why);
        self.write_each(pass, "DeletePodFailed", pods, delete, next).await
    }

    /// Returns the pods that were changed.
    pub async fn change<'p, C: Actions>(
        &mut self,
        pass: &Pass<'_, C>,
        reason: &'static str,
        changes: Vec<(&'p Pod, PodChange)>,
        next: &mut Next,
    ) -> Vec<&'p Pod> {
        let write =
            |pod, change| async move { pass.context.change_pod(pod, change).await.map(drop) };
        self.write_each(pass, reason, changes, write, next).await
    }

    async fn write_each<'p, C: Actions, T, F: Future<Output = Result<(), Error>>>(
        &mut self,
        pass: &Pass<'_, C>,
        reason: &'static str,
        mut work: Vec<(&'p Pod, T)>,
        write: impl Fn(&'p Pod, T) -> F,
        next: &mut Next,
    ) -> Vec<&'p Pod> {
        work.retain(|(pod, _)| !self.is_resting(pod));
        if work.len() > WRITES_PER_PASS {
            work.truncate(WRITES_PER_PASS);
            next.by(Instant::now());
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
                Err(error) => self.failed(pass, reason, pod, &error, next),
            }
        }
        done
    }
}
