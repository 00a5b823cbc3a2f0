//! One process's unreliable connection to the [`World`], and its own wrong clock.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use spread_controller::{
    Actions, Change,
    lease::{Leases, Term},
};
use spread_core::{
    api::{Matched, WorkloadSpreadStatus, marks},
    event::Event,
    objects::{Id, Kind, Node, Phase, Pod, RuntimeClass, Target, Workload},
    placement::PodChange,
    rebalancer::Rebalancer,
    spread::Spread,
    timers::REQUEST_TIMEOUT,
};
use spread_shared::cluster::{self, Cluster, Error, Page};
use spread_webhook::{Source, targets::Directory};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cloud,
    resources::workload_manifest,
    world::{Guard, Shared, World, app_of},
};

#[derive(Clone)]
pub struct Port {
    pub world: Shared,
    pub patience: Duration,
    /// A controller writes only during its term.
    pub term: Option<Term>,
    name: String,
    skew: SignedDuration,
}

impl Port {
    pub fn new(world: &Shared, name: String) -> Self {
        let mut locked = world.lock();
        let is_off =
            locked.faults && locked.guard != Guard::ShortRecords && locked.application.is_none();
        let skew = SignedDuration::from_secs(if is_off { locked.rng.i64(-3600..3600) } else { 0 });
        Self { world: world.clone(), patience: REQUEST_TIMEOUT, term: None, name, skew }
    }

    /// A request can be slow or lost on its way there or back, and takes effect even if its sender
    /// has given up or crashed meanwhile.
    pub async fn request<T: Send + 'static>(
        &self,
        handle: impl FnOnce(&mut World) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (world, sent) = (self.world.clone(), Instant::now());
        let travel = async move |world: &Shared| {
            let (delay, is_lost) = {
                let mut world = world.lock();
                let worst = if world.fault(12) { 25_000 } else { 300 };
                (world.delay(worst) + world.round_trip / 2, world.fault(40))
            };
            sleep(delay).await;
            let arrives = !is_lost && world.lock().is_up_since(sent);
            arrives.then_some(()).ok_or_else(|| Error::Unavailable("lost".into()))
        };
        let served = tokio::spawn(async move {
            travel(&world).await?;
            let result = handle(&mut world.lock());
            travel(&world).await.and(result)
        });
        let answer = timeout(self.patience, served).await;
        answer.map_err(|_| Error::Unavailable("timed out".into()))?.unwrap()
    }

    pub async fn change<T: Send + 'static>(
        &self,
        handle: impl FnOnce(&mut World) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if self.term.as_ref().is_some_and(|term| !term.is_running()) {
            return Err(Error::Refused("no longer the leader".into()));
        }
        self.world.lock().last_write = Instant::now();
        self.request(handle).await
    }
}

impl Cluster for Port {
    fn now(&self) -> Timestamp {
        self.world.lock().now() + self.skew
    }

    async fn spread(&self, id: &Id) -> Result<Option<Spread>, Error> {
        let app = id.name.clone();
        self.request(move |world| Ok(world.spread(&app).cloned())).await
    }

    async fn write_status(
        &self,
        base: &Spread,
        status: &WorkloadSpreadStatus,
    ) -> Result<Spread, Error> {
        let (name, base, status) = (self.name.clone(), base.clone(), status.clone());
        let creates = |status: &WorkloadSpreadStatus| -> usize {
            let entries = status.versioned_subset_statuses.values().flatten();
            entries.map(|entry| entry.creating_pods.len()).sum()
        };
        let is_eager = self.world.lock().guard == Guard::EagerDeletions;
        if is_eager && creates(&status) > creates(&base.status) {
            self.pods(&Workload::default()).await?;
        }
        self.change(move |world| world.write_status(&name, &base, status)).await
    }

    async fn workload(&self, _: &str, target: &Target) -> Result<Option<Workload>, Error> {
        let Target { kind, name } = target.clone();
        self.request(move |world| Ok(world.workload(&kind, &name).cloned())).await
    }

    async fn pods(&self, of: &Workload) -> Result<Vec<Pod>, Error> {
        let (app, revision) = (crate::owners::app_name(of), of.revision.clone());
        let selected = move |pod: &&Pod| {
            pod.phase != Phase::Finished
                && app_of(pod) == app
                && (revision.is_empty() || pod.revision() == revision)
        };
        self.request(move |world| Ok(world.pods().filter(selected).cloned().collect())).await
    }
}

impl Directory for Port {
    async fn spreads_for(&self, target: &Id) -> Result<Vec<Spread>, Error> {
        let name = target.name.clone();
        let is_for_it =
            move |spread: &&Spread| spread.layout.as_ref().is_ok_and(|one| one.target.name == name);
        self.request(move |world| {
            Ok(world.stored.spreads.rows.values().filter(is_for_it).cloned().collect())
        })
        .await
    }
}

/// Only pods are reviewed, and they have neither volumes nor a RuntimeClass.
impl Source for Port {
    fn record_key(&self) -> String {
        self.world.lock().uid()
    }

    async fn pod(&self, id: &Id) -> Result<Option<Pod>, Error> {
        let name = id.name.clone();
        self.request(move |world| Ok(world.stored.pods.rows.get(&name).cloned())).await
    }

    async fn rebalancers_of(&self, _: &Id) -> Result<Vec<Rebalancer>, Error> {
        let all = self
            .request(|world| Ok(world.stored.rebalancers.rows.values().cloned().collect()))
            .await?;
        Ok(serde_json::from_value(all).unwrap())
    }

    async fn note_eviction(&self, _: &Id, patch: &Value) -> Result<(), Error> {
        let patch = patch.clone();
        self.change(move |world| {
            let mut object =
                world.stored.rebalancers.rows.get("mover").cloned().ok_or(Error::NotFound)?;
            json_patch::merge(&mut object, &patch);
            world.put_rebalancer(object);
            Ok(())
        })
        .await
    }

    async fn lease(&self, id: &Id) -> Result<Option<Value>, Error> {
        self.read(id).await
    }

    async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>, Error> {
        Actions::manifest(self, namespace, target).await
    }

    async fn rebalancers(&self, _: &str) -> Result<Vec<Rebalancer>, Error> {
        Err(Error::NotFound)
    }

    async fn versions(&self, _: &Kind) -> Result<Option<Vec<String>>, Error> {
        Err(Error::NotFound)
    }

    async fn nodes(&self) -> Result<Option<Vec<Node>>, Error> {
        Err(Error::NotFound)
    }

    fn watch_nodes(&self) -> BoxStream<'static, cluster::Event<Node>> {
        self.follow(|world| &mut world.stored.nodes).boxed()
    }

    fn watch_runtime_classes(&self) -> BoxStream<'static, cluster::Event<RuntimeClass>> {
        futures::stream::pending().boxed()
    }

    async fn limit_ranges(&self, _: &str) -> Result<Vec<Value>, Error> {
        Err(Error::NotFound)
    }

    async fn bound_pods(&self, _: &str, _: &Target) -> Result<Vec<Pod>, Error> {
        Err(Error::NotFound)
    }
}

impl Leases for Port {
    async fn read(&self, _: &Id) -> Result<Option<Value>, Error> {
        self.request(|world| Ok(world.stored.lease.clone())).await
    }

    async fn write(&self, _: &Id, lease: &Value) -> Result<Value, Error> {
        let mut lease = lease.clone();
        self.request(move |world| {
            let version = &mut lease["metadata"]["resourceVersion"];
            let stored = world.stored.lease.as_ref().unwrap_or(&Value::Null);
            if stored["metadata"]["resourceVersion"] != *version {
                return Err(Error::Conflict);
            }
            *version = json!(world.next_version().to_string());
            lease["spec"]["renewTime"] = json!(world.now());
            Ok(world.stored.lease.insert(lease).clone())
        })
        .await
    }
}

impl Actions for Port {
    async fn pods_in(&self, _: &str) -> Result<Page<Pod>, Error> {
        self.request(|world| Ok(world.stored.pods.list(world.stored.version))).await
    }

    async fn workloads_in(&self, kind: &Kind, _: &str) -> Result<Page<Workload>, Error> {
        let kind = kind.clone();
        self.request(move |world| {
            let version = world.stored.version;
            Ok(world.workloads(&kind).list(version))
        })
        .await
    }

    fn watch(&self, kind: &Kind) -> BoxStream<'static, Change> {
        panic!("the simulation has no {kind}")
    }

    async fn manifest(&self, _: &str, target: &Target) -> Result<Option<Value>, Error> {
        let Target { kind, name } = target.clone();
        self.request(move |world| {
            Ok(Some(world.workload(&kind, &name).map_or(json!({}), workload_manifest)))
        })
        .await
    }

    async fn pod_manifest(&self, _: &Pod) -> Result<Option<Value>, Error> {
        self.request(|_| Ok(Some(json!({})))).await
    }

    async fn change_pod(&self, pod: &Pod, change: &PodChange) -> Result<Pod, Error> {
        let (pod, patch) = (pod.clone(), change.patch(pod)["metadata"].take());
        self.change(move |world| {
            let mut pod = world.latest(&pod).ok_or(Error::NotFound)?;
            if patch["ownerReferences"].is_array() {
                if patch["resourceVersion"] != pod.version.to_string() {
                    return Err(Error::Conflict);
                }
                world.log(format!("{} joins", pod.id.name));
                pod.replacement.as_mut().unwrap().held_by = None;
                return Ok(world.put_pod(pod));
            }
            world.log(format!("patched {}: {}", pod.uid, patch["annotations"]));
            pod.replacement.take_if(|_| patch["annotations"].get(marks::REPLACES).is_some());
            let annotation = |key| patch["annotations"][key].as_str();
            pod.cost =
                annotation(marks::DELETION_COST).map(|cost| cost.parse().unwrap()).or(pod.cost);
            if let Some(retiring) = patch["annotations"].get(marks::RETIRING) {
                pod.retiring = retiring.is_string();
                pod.cost = pod.cost.filter(|_| annotation(marks::DELETION_COST).is_some());
            }
            pod.matched = annotation(marks::MATCHED).and_then(Matched::parse).or(pod.matched);
            if let Some(subset) = patch["labels"][marks::SUBSET].as_str() {
                Arc::make_mut(&mut pod.labels).insert(marks::SUBSET.into(), subset.into());
            }
            Ok(world.put_pod(pod))
        })
        .await
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<(), Error> {
        let pod = pod.clone();
        self.change(move |world| {
            if world.latest(&pod).ok_or(Error::NotFound)?.version != pod.version {
                return Err(Error::Conflict);
            }
            if pod.node.is_some() && pod.replaces().is_none() {
                world.violate(format!("the controller deleted {}, which had a node", pod.uid));
            }
            world.log(format!("the controller deleted {}", pod.uid));
            world.remove_pod(&pod);
            Ok(())
        })
        .await
    }

    async fn try_pod(&self, _: &str, pod: &Value) -> Result<(), Error> {
        let refusal = cloud::refusal(pod);
        self.request(|_| refusal.map_or(Ok(()), |why| Err(Error::Refused(why)))).await
    }

    async fn probe_webhook(&self, _: &Spread) -> Option<bool> {
        Some(true)
    }

    async fn nudge(&self, _: &Kind, _: &Workload) -> Result<(), Error> {
        self.change(|world| {
            world.changed.notify_waiters();
            Ok(())
        })
        .await
    }

    fn publish(&self, _: &Spread, event: Event) {
        let mut world = self.world.lock();
        world.last_write = Instant::now();
        world.log(format!("event {}", event.reason));
    }
}
