//! The ReplicaSet controller, and the API server's handling of its creates and deletes.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use spread_shared::{
    api::marks::{self, Matched},
    objects::{Kind, Labels, Owner, Pod, Target, Workload},
};
use spread_webhook::commit::{Decision, NewPod};
use tokio::time::{sleep, timeout};

use crate::{
    processes::Processes,
    world::{Shared, id, node_of},
};

#[derive(Clone)]
pub struct Kubernetes {
    pub world: Shared,
    pub processes: Arc<Processes>,
}

impl Kubernetes {
    /// Sizes a ReplicaSet, which is made if need be. `is_newest` puts it first in the history.
    pub fn scale(&self, number: u64, wants: u64, is_newest: bool) {
        let mut world = self.world.lock();
        let name = format!("web-{number}");
        world.log(format!("scale {name} to {wants}"));
        let set = world.replica_sets.rows.get(&name).cloned().unwrap_or_else(|| {
            tokio::spawn(self.clone().run_replica_set(name.clone()));
            let owner = Owner {
                target: Target { kind: Kind::Deployment, name: "web".into() },
                uid: "web".into(),
            };
            Workload {
                id: id(&name),
                uid: name.clone(),
                owner: Some(owner),
                revision: number.to_string(),
                ..Workload::default()
            }
        });
        let rollout = if is_newest { world.next_version().0 } else { set.rollout };
        world.put_replica_set(Workload {
            size: wants,
            wants,
            rollout,
            settled: false,
            first_ordinal: set.first_ordinal + 1,
            ..set
        });
    }

    /// Creates in rounds of 1, 2, 4…, gives up a sync at the first failure, and deletes by health
    /// and then by cost.
    async fn run_replica_set(self, name: String) {
        let changed = self.world.lock().changed.clone();
        let mut backoff = Duration::from_millis(5);
        loop {
            let woken = changed.notified();
            let (set, mut pods) = {
                let world = self.world.lock();
                let set = world.replica_sets.rows[&name].clone();
                (
                    set.clone(),
                    world
                        .active()
                        .filter(|pod| pod.is_owned_by(&set.uid))
                        .cloned()
                        .collect::<Vec<_>>(),
                )
            };
            // Its caches lag too, so it may act on a spec that has changed since.
            let lag = self.world.lock().delay(100);
            sleep(lag).await;

            let counted = pods.len() as u64;
            let (mut missing, mut round, mut failing) =
                (set.wants.saturating_sub(counted), 1, false);
            while missing > 0 && !failing {
                failing = join_all((0..round.min(missing)).map(|_| self.create(&set)))
                    .await
                    .contains(&false);
                (missing, round) = (missing.saturating_sub(round), round * 2);
            }
            self.world.lock().rng.shuffle(&mut pods);
            pods.sort_by_key(|pod| {
                (pod.node.is_some(), pod.phase, pod.is_ready(), pod.cost.unwrap_or(0))
            });
            pods.truncate(counted.saturating_sub(set.wants) as usize);
            failing |=
                join_all(pods.into_iter().map(|pod| self.delete(pod))).await.contains(&false);

            {
                let mut world = self.world.lock();
                let latest = world.replica_sets.rows[&name].clone();
                // The scenario numbers the specs in `first_ordinal`, which a ReplicaSet has no use for.
                let settled = latest.first_ordinal == set.first_ordinal;
                let reported = Workload { counted, failing, settled, ..latest.clone() };
                if reported != latest {
                    world.put_replica_set(reported);
                }
            }
            if failing {
                backoff = (backoff * 2).min(Duration::from_secs(10));
                let _ = timeout(backoff, woken).await;
            } else {
                backoff = Duration::from_millis(5);
                woken.await;
            }
        }
    }

    async fn create(&self, set: &Workload) -> bool {
        let name = format!("p{}", self.world.lock().next_version());
        let owner = Owner {
            target: Target { kind: Kind::ReplicaSet, name: set.id.name.clone() },
            uid: set.uid.clone(),
        };
        let labels = Labels::from([("pod-template-hash".into(), set.revision.clone())]);
        let pod = Pod { owner: Some(Arc::new(owner)), labels: Arc::new(labels), ..Pod::default() };
        let pod = Pod { id: id(&name), uid: name.clone(), ..pod };
        if !self.has_spread() {
            self.world.lock().create_pod(pod, None);
            return true;
        }
        self.world.lock().in_flight += 1;
        let new = NewPod { key: name.clone(), pod: pod.clone(), dry_run: false };
        let answer = self
            .processes
            .call(|webhook| async move { webhook.place(&id("web"), new).await })
            .await;

        // Later admission steps take their time, and may refuse.
        let delay = self.world.lock().delay(1500);
        sleep(delay).await;
        let mut world = self.world.lock();
        world.in_flight -= 1;
        let over_quota = world.quota.is_some_and(|quota| world.active().count() >= quota);
        let refused = over_quota || world.fault(15);
        // The admission policy refuses a pod that the webhook has not placed.
        let (Some(Ok(Some(Decision { policy, placement, .. }))), false) = (answer, refused) else {
            world.log(format!("refused {name}"));
            return false;
        };

        let subset = placement.subset.map(|subset| policy.subsets[subset].name.clone());
        let mut labels = Labels::clone(&pod.labels);
        labels.insert(marks::CHECKED.into(), "true".into());
        labels.extend(subset.clone().map(|subset| (marks::SUBSET.into(), subset)));
        let pod = Pod {
            labels: Arc::new(labels),
            matched: subset.map(|subset| Matched {
                name: "web".into(),
                subset,
                uid: placement.record,
            }),
            subset_hash: placement.subset.and_then(|subset| policy.hash(subset)),
            cost: placement.cost,
            ..pod
        };
        world.create_pod(pod, placement.subset.map(|subset| node_of(&policy, subset)));
        true
    }

    fn has_spread(&self) -> bool {
        !self.world.lock().spreads.rows.is_empty()
    }

    /// A delete or an eviction, which may be refused after it was admitted.
    pub async fn delete(&self, pod: Pod) -> bool {
        let name = pod.id.name.clone();
        if self.has_spread() {
            self.processes
                .call(|webhook| async move { webhook.note_deletion(&id("web"), pod) })
                .await;
        }
        let mut world = self.world.lock();
        if world.fault(6) {
            return false;
        }
        if let Some(pod) = world.pods.rows.get(&name).cloned() {
            world.log(format!("deleted {name}"));
            let stop = world.pools.as_ref().filter(|_| pod.node.is_some()).map(|pools| pools.stop);
            let (grace, shared) = (stop.unwrap_or_else(|| world.delay(3000)), self.world.clone());
            let gone_by = Some(world.now() + grace);
            world.put_pod(Pod { terminating: true, gone_by, ..pod });
            tokio::spawn(async move {
                sleep(grace).await;
                shared.lock().remove_pod(&name);
            });
        }
        true
    }
}
