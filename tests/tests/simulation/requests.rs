//! The API server's handling of a pod's create and delete, with the webhook's part in them.

use std::sync::Arc;

use spread_core::{
    api::{Matched, marks},
    objects::{Kind, Labels, Phase, Pod},
    timers::{BEST_EFFORT_TIMEOUT, LONGEST_CREATE},
};
use spread_webhook::commit::{Decision, NewPod};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::{
    owners::Kubernetes,
    processes::Webhook,
    promises::node_of,
    world::{Guard, World, app_of, id},
};

/// The label of a pod that was made while its app had no spread, as far as the webhook knew.
pub const STRAY: &str = "stray";

enum Answer {
    Decided(Decision),
    /// Marked as checked.
    Unrelated,
    /// Left to the admission policy.
    Unchecked,
    Refused,
}

async fn admit(webhook: Arc<Webhook>, pod: Pod) -> Answer {
    let lookup = webhook.targets.spread_of("ns", pod.owner.as_ref().unwrap(), pod.revision());
    let Ok(Ok(spread)) = timeout(BEST_EFFORT_TIMEOUT, lookup).await else {
        return Answer::Unchecked;
    };
    if let Some(spread) = spread {
        let new = NewPod { key: pod.uid.clone(), pod, dry_run: false };
        match webhook.committer.place(&spread.id, new, Default::default()).await {
            Ok(Some(decision)) => return Answer::Decided(decision),
            Ok(None) => {}
            Err(_) => return Answer::Refused,
        }
    }
    if webhook.ledger.cache.is_current() { Answer::Unrelated } else { Answer::Unchecked }
}

impl Kubernetes {
    /// For an owner that last read the cluster at `began`. Returns whether the pod was stored.
    pub async fn create(&self, pod: Pod, began: Instant) -> bool {
        let asked = Instant::now();
        let answer = self.processes.call(|webhook| admit(webhook, pod.clone())).await;
        let later_steps = {
            let mut world = self.world.lock();
            world.check_wait(&pod, asked, matches!(answer, Some(Answer::Decided(_))));
            let worst = if world.fault(3) { LONGEST_CREATE.as_millis() as u64 } else { 1500 };
            world.delay(worst) + world.neighbour
        };
        sleep_until((Instant::now() + later_steps).min(asked + LONGEST_CREATE)).await;

        let mut world = self.world.lock();
        let is_over_quota = world.quota.is_some_and(|quota| world.active().count() >= quota);
        let is_refused = is_over_quota || world.fault(15) || !world.is_up_since(began);
        match answer.unwrap_or(Answer::Unchecked) {
            Answer::Decided(decision) if !is_refused => world.store_placed(pod, decision),
            Answer::Unrelated if !is_refused => {
                world.check_unrelated(&pod, asked);
                world.store_stray(pod);
            }
            Answer::Unchecked if !is_refused && world.spread(app_of(&pod)).is_none() => {
                world.store_stray(pod);
            }
            _ => {
                world.log(format!("refused {}", pod.uid));
                return false;
            }
        }
        true
    }

    /// A delete or an eviction, which may be refused after it was admitted.
    pub async fn delete(&self, pod: Pod) -> bool {
        let (asked, is_eager) = (Instant::now(), self.world.lock().guard == Guard::EagerDeletions);
        let (spread, going) = (id(app_of(&pod)), pod.clone());
        if pod.matched.is_some() && pod.owner_kind() != Some(&Kind::StatefulSet) {
            let note = async move |webhook: Arc<Webhook>| match is_eager {
                true => drop(
                    timeout(BEST_EFFORT_TIMEOUT, webhook.committer.record_deletion(&spread, going))
                        .await,
                ),
                false => drop(webhook.committer.note_deletion(&spread, going)),
            };
            self.processes.call(note).await;
        }
        let mut world = self.world.lock();
        if world.fault(6) || !world.is_up_since(asked) {
            return false;
        }
        if let Some(pod) = world.latest(&pod) {
            world.log(format!("deleted {}", pod.uid));
            let stop = world.pools.as_ref().filter(|_| pod.node.is_some()).map(|pools| pools.stop);
            let (grace, shared) = (stop.unwrap_or_else(|| world.delay(3000)), self.world.clone());
            let gone_by = Some(world.now() + grace);
            let pod = world.put_pod(Pod { terminating: true, gone_by, ..pod });
            tokio::spawn(async move {
                sleep(grace).await;
                let mut world = shared.lock();
                if world.latest(&pod).is_some_and(|pod| pod.terminating) {
                    world.remove_pod(&pod);
                }
            });
        }
        true
    }
}

impl World {
    fn store_placed(&mut self, pod: Pod, Decision { policy, placement, .. }: Decision) {
        let subset = placement.subset.map(|subset| policy.subsets[subset].name.clone());
        let mut labels = Labels::clone(&pod.labels);
        labels.insert(marks::CHECKED.into(), "true".into());
        labels.extend(subset.clone().map(|subset| (marks::SUBSET.into(), subset)));
        let (name, uid) = (app_of(&pod).into(), placement.record.clone());
        let pod = Pod {
            labels: Arc::new(labels),
            record: placement.record.filter(|_| subset.is_none()).map(Box::from),
            matched: subset.map(|subset| Matched { name, subset, uid }),
            subset_hash: placement.subset.and_then(|subset| policy.hash(subset)),
            cost: placement.cost,
            ..pod
        };
        self.store(pod, placement.subset.map(|subset| node_of(&policy, subset)));
    }

    fn store_stray(&mut self, mut pod: Pod) {
        Arc::make_mut(&mut pod.labels).insert(STRAY.into(), "true".into());
        self.store(pod, None);
    }

    /// With the node that its subset allows.
    fn store(&mut self, pod: Pod, node: Option<String>) {
        self.log(format!("pod {} ({}) of {} for {node:?}", pod.uid, pod.id.name, pod.revision()));
        let mut pod = Pod { created: self.now(), ..pod };
        if let Some(pools) = &mut self.pools {
            pools.confined.extend(node.map(|node| (pod.id.name.clone(), node)));
        } else {
            (pod.node, pod.phase) = (node.or(Some("elsewhere".into())), Phase::Running);
            self.check_cap(&pod);
        }
        self.put_pod(pod);
    }
}
