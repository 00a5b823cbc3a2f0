//! One process's unreliable connection to the [`World`], and its own wrong clock.

use std::{collections::BTreeSet, sync::Arc};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use spread_controller::{Actions, Change, Note, PodChange};
use spread_shared::{
    api::{
        WorkloadSpreadStatus,
        marks::{self, Matched},
    },
    cluster::{Cluster, Error, Event},
    objects::{Id, Kind, Phase, Pod, Spread, Target, Workload},
};
use tokio::time::sleep;

use crate::world::{Shared, Table, World};

#[derive(Clone)]
pub struct Port {
    world: Shared,
    name: String,
    skew: SignedDuration,
}

impl Port {
    pub fn new(world: &Shared, name: String) -> Self {
        let mut locked = world.lock();
        let skew = if locked.faults { locked.rng.i64(-3600..3600) } else { 0 };
        Self { world: world.clone(), name, skew: SignedDuration::from_secs(skew) }
    }

    /// A request can be lost on its way there or back, and takes effect even if its sender has
    /// crashed meanwhile.
    async fn request<T: Send + 'static>(
        &self,
        handle: impl FnOnce(&mut World) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let world = self.world.clone();
        let travel = move |world: &Shared| {
            let mut world = world.lock();
            let (delay, lost) = (world.delay(300), world.fault(25));
            async move {
                sleep(delay).await;
                if lost { Err(Error::Unavailable("lost".into())) } else { Ok(()) }
            }
        };
        let served = tokio::spawn(async move {
            travel(&world).await?;
            let result = handle(&mut world.lock());
            travel(&world).await.and(result)
        });
        served.await.unwrap()
    }

    /// A watch whose events come late, and sometimes coalesced or as a new list.
    pub fn watch<T: Clone + Send + 'static>(
        &self,
        table: fn(&mut World) -> &mut Table<T>,
    ) -> impl Stream<Item = Event<T>> + Send + use<T> {
        let list = move |world: &mut World| {
            let objects = table(world).rows.values().cloned().map(Event::Applied);
            let events: Vec<_> =
                [Event::ListStarted].into_iter().chain(objects).chain([Event::ListEnded]).collect();
            (events, table(world).watch())
        };
        let (first, log) = list(&mut self.world.lock());
        let later =
            stream::unfold((self.world.clone(), log), move |(shared, mut log)| async move {
                let mut batch = vec![log.recv().await?];
                let lag = {
                    let mut world = shared.lock();
                    // Now and then for longer than a record lives.
                    let worst = if world.fault(40) { 45_000 } else { 2_000 };
                    world.delay(worst)
                };
                sleep(lag).await;
                let mut world = shared.lock();
                let events = if world.fault(25) {
                    let events;
                    (events, log) = list(&mut world);
                    events
                } else {
                    batch.extend(std::iter::from_fn(|| log.try_recv().ok()));
                    if world.fault(3) {
                        let mut seen = BTreeSet::new();
                        batch.reverse();
                        batch.retain(|(name, _)| seen.insert(name.clone()));
                        batch.reverse();
                    }
                    batch.into_iter().map(|(_, event)| event).collect()
                };
                drop(world);
                Some((stream::iter(events), (shared, log)))
            });
        stream::iter(first).chain(later.flatten())
    }
}

impl Cluster for Port {
    fn now(&self) -> Timestamp {
        self.world.lock().now() + self.skew
    }

    async fn spread(&self, _: &Id) -> Result<Option<Spread>, Error> {
        self.request(|world| Ok(Some(world.spread().clone()))).await
    }

    async fn write_status(
        &self,
        base: &Spread,
        status: &WorkloadSpreadStatus,
    ) -> Result<Spread, Error> {
        let (name, base, status) = (self.name.clone(), base.clone(), status.clone());
        self.request(move |world| world.write_status(&name, &base, status)).await
    }

    async fn workload(&self, _: &str, target: &Target) -> Result<Option<Workload>, Error> {
        let Target { kind, name } = target.clone();
        self.request(move |world| {
            let table =
                if kind == Kind::Deployment { &world.deployments } else { &world.replica_sets };
            Ok(table.rows.get(&name).cloned())
        })
        .await
    }

    async fn pods(&self, of: &Workload) -> Result<Vec<Pod>, Error> {
        let revision = of.revision.clone();
        let selected = move |pod: &&Pod| {
            pod.phase != Phase::Finished && (revision.is_empty() || pod.revision() == revision)
        };
        self.request(move |world| Ok(world.pods.rows.values().filter(selected).cloned().collect()))
            .await
    }
}

impl Actions for Port {
    fn watch(&self, kind: &Kind) -> BoxStream<'static, Change> {
        panic!("the simulation has no {kind}")
    }

    async fn manifest(&self, _: &str, _: &Target) -> Result<Option<Value>, Error> {
        self.request(|_| Ok(Some(json!({})))).await
    }

    async fn pod_manifest(&self, _: &Pod) -> Result<Option<Value>, Error> {
        self.request(|_| Ok(Some(json!({})))).await
    }

    async fn change_pod(&self, pod: &Pod, change: &PodChange) -> Result<Pod, Error> {
        let (name, patch) = (pod.id.name.clone(), change.patch(pod)["metadata"].take());
        self.request(move |world| {
            world.writes += 1;
            let mut pod = world.pods.rows.get(&name).ok_or(Error::NotFound)?.clone();
            world.log(format!("patched {name}: {}", patch["annotations"]));
            let annotation = |key| patch["annotations"][key].as_str();
            pod.cost =
                annotation(marks::DELETION_COST).map(|cost| cost.parse().unwrap()).or(pod.cost);
            pod.matched = annotation(marks::MATCHED).and_then(Matched::parse).or(pod.matched);
            if let Some(subset) = patch["labels"][marks::SUBSET].as_str() {
                Arc::make_mut(&mut pod.labels).insert(marks::SUBSET.into(), subset.into());
            }
            Ok(world.put_pod(pod))
        })
        .await
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<(), Error> {
        let (name, version) = (pod.id.name.clone(), pod.version);
        self.request(move |world| {
            let pod = world.pods.rows.get(&name).ok_or(Error::NotFound)?;
            if pod.version != version {
                return Err(Error::Conflict);
            }
            if pod.node.is_some() {
                world
                    .violation
                    .get_or_insert(format!("the controller deleted {name}, which had a node"));
            }
            world.log(format!("the controller deleted {name}"));
            world.remove_pod(&name);
            Ok(())
        })
        .await
    }

    async fn probe_webhook(&self, _: &Spread) -> Option<bool> {
        Some(true)
    }

    async fn nudge(&self, _: &Kind, _: &Workload) -> Result<(), Error> {
        self.request(|world| {
            world.writes += 1;
            world.changed.notify_waiters();
            Ok(())
        })
        .await
    }

    fn publish(&self, _: &Spread, note: Note) {
        let mut world = self.world.lock();
        world.writes += 1;
        world.log(format!("event {}", note.reason));
    }
}
