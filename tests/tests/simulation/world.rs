//! The API server: the true state, its watches, and the check on every pod that is stored.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_shared::{
    api::WorkloadSpreadStatus,
    cluster::{Error, Event},
    objects::{Id, Phase, Pod, Spread, Version, Workload},
    rules::Policy,
};
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};

use crate::pools::Pools;

pub type Shared = Arc<Mutex<World>>;

pub fn id(name: &str) -> Id {
    Id::new("ns", name)
}

/// A way to break the product, which shows that the simulation can fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    Kept,
    /// A status write ignores the `resourceVersion`.
    Broken,
    /// Admission never learns that a subset is blocked, so it fills the slots strictly in order.
    Unrouted,
}

pub fn spec(subsets: &[Value]) -> Value {
    json!({"targetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}, "subsets": subsets})
}

/// The objects of one kind, and whoever watches them.
pub struct Table<T> {
    pub rows: BTreeMap<String, T>,
    watchers: Vec<mpsc::UnboundedSender<(String, Event<T>)>>,
}

impl<T: Clone> Table<T> {
    fn new() -> Self {
        Self { rows: BTreeMap::new(), watchers: Vec::new() }
    }

    pub fn watch(&mut self) -> mpsc::UnboundedReceiver<(String, Event<T>)> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.watchers.push(sender);
        receiver
    }

    fn put(&mut self, name: String, object: T) {
        self.tell(&name, Event::Applied(object.clone()));
        self.rows.insert(name, object);
    }

    fn remove(&mut self, name: &str, last: T) {
        self.rows.remove(name);
        self.tell(name, Event::Deleted(last));
    }

    fn tell(&mut self, name: &str, event: Event<T>) {
        self.watchers.retain(|watcher| watcher.send((name.into(), event.clone())).is_ok());
    }
}

pub struct World {
    pub rng: Rng,
    /// While false, requests are merely slow and watches merely late.
    pub faults: bool,
    pub quota: Option<usize>,
    /// Without them, each pod runs from the moment that it is stored.
    pub pools: Option<Pools>,
    /// How many pods must stay ready.
    pub least_available: u64,
    pub spreads: Table<Spread>,
    pub pods: Table<Pod>,
    pub deployments: Table<Workload>,
    pub replica_sets: Table<Workload>,
    /// Wakes the ReplicaSet controllers.
    pub changed: Arc<Notify>,
    /// Creates between their admission and their end.
    pub in_flight: usize,
    /// Writes by the webhook or the controller.
    pub writes: u64,
    pub violation: Option<String>,
    pub trace: Vec<String>,
    /// The largest size that any ReplicaSet has had, which is what a percentage is taken of.
    pub peak: u64,
    /// Every spec so far. A pod in flight may have been placed under any of them.
    policies: Vec<Arc<Policy>>,
    guard: Guard,
    version: u64,
    pub started: Instant,
}

impl World {
    pub fn new(seed: u64, guard: Guard) -> Shared {
        Arc::new(Mutex::new(Self {
            rng: Rng::with_seed(seed),
            faults: true,
            quota: None,
            pools: None,
            least_available: 0,
            spreads: Table::new(),
            pods: Table::new(),
            deployments: Table::new(),
            replica_sets: Table::new(),
            changed: Arc::default(),
            in_flight: 0,
            writes: 0,
            violation: None,
            trace: Vec::new(),
            peak: 0,
            policies: Vec::new(),
            guard,
            version: 0,
            started: Instant::now(),
        }))
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_secs(1_000_000) + self.started.elapsed()
    }

    pub fn log(&mut self, what: impl std::fmt::Display) {
        self.trace.push(format!("{:>7} ms  {what}", self.started.elapsed().as_millis()));
    }

    pub fn fault(&mut self, one_in: u32) -> bool {
        self.faults && self.rng.u32(..one_in) == 0
    }

    /// A few milliseconds, and now and then up to `worst`.
    pub fn delay(&mut self, worst: u64) -> Duration {
        let bound = if self.fault(12) { worst } else { 8 };
        Duration::from_millis(self.rng.u64(1..=bound))
    }

    pub fn next_version(&mut self) -> Version {
        self.version += 1;
        Version(self.version)
    }

    pub fn spread(&self) -> &Spread {
        &self.spreads.rows["web"]
    }

    /// Edits the spread, or with `anew` deletes it and makes it again.
    pub fn apply_spread(&mut self, subsets: &[Value], anew: bool) {
        self.apply_spec(&spec(subsets), anew);
    }

    pub fn apply_spec(&mut self, spec: &Value, anew: bool) {
        self.log(format!("spread {spec} anew={anew}"));
        let metadata = json!({"namespace": "ns", "name": "web", "uid": self.version.to_string(), "generation": 1});
        let mut spread: Spread =
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        match self.spreads.rows.get("web").cloned() {
            Some(old) if anew => {
                let version = self.next_version();
                self.spreads.remove("web", Spread { version, ..old });
            }
            Some(old) => {
                spread = Spread { generation: old.generation + 1, policy: spread.policy, ..old }
            }
            None => {}
        }
        self.policies.push(spread.policy.clone().unwrap());
        spread.version = self.next_version();
        self.spreads.put("web".into(), spread);
    }

    pub fn write_status(
        &mut self,
        writer: &str,
        base: &Spread,
        mut status: WorkloadSpreadStatus,
    ) -> Result<Spread, Error> {
        self.writes += 1;
        if self.guard != Guard::Broken && self.spread().version != base.version {
            return Err(Error::Conflict);
        }
        if self.guard == Guard::Unrouted {
            for entry in status.versioned_subset_statuses.values_mut().flatten() {
                entry.conditions.retain(|condition| condition.type_ != "Blocked");
            }
        }
        let entries = status.versioned_subset_statuses.iter().flat_map(|(revision, entries)| {
            entries.iter().map(move |entry| {
                let said = entry.conditions.iter().filter(|one| one.reason != "Sufficient");
                let said: String =
                    said.map(|one| format!(" <{}: {}>", one.type_, one.message)).collect();
                format!(
                    " {revision}/{}={}{:?}{said}",
                    entry.name,
                    entry.replicas,
                    entry.creating_pods.keys()
                )
            })
        });
        self.log(format!("{writer} wrote{}", entries.collect::<String>()));
        let spread = Spread { version: self.next_version(), status, ..self.spread().clone() };
        self.spreads.put("web".into(), spread.clone());
        Ok(spread)
    }

    pub fn put_replica_set(&mut self, mut set: Workload) {
        self.peak = self.peak.max(set.wants);
        set.version = self.next_version();
        self.replica_sets.put(set.id.name.clone(), set);
        self.changed.notify_waiters();
    }

    pub fn put_deployment(&mut self, size: u64) {
        let deployment = Workload {
            id: id("web"),
            version: self.next_version(),
            size,
            wants: size,
            ..Workload::default()
        };
        self.deployments.put("web".into(), deployment);
    }

    pub fn put_pod(&mut self, mut pod: Pod) -> Pod {
        pod.version = self.next_version();
        self.pods.put(pod.id.name.clone(), pod.clone());
        let available = self.active().filter(|pod| pod.is_ready()).count() as u64;
        if available < self.least_available {
            self.violation.get_or_insert(format!("only {available} pods are available"));
        }
        self.changed.notify_waiters();
        pod
    }

    pub fn remove_pod(&mut self, name: &str) {
        if let Some(pod) = self.pods.rows.get(name).cloned() {
            let version = self.next_version();
            self.pods.remove(name, Pod { version, ..pod });
            self.changed.notify_waiters();
        }
    }

    pub fn active(&self) -> impl Iterator<Item = &Pod> {
        self.pods.rows.values().filter(|pod| pod.is_active())
    }

    /// Stores a new pod, with the node that its subset allows.
    pub fn create_pod(&mut self, pod: Pod, node: Option<String>) {
        self.log(format!("pod {} of {} for {node:?}", pod.id.name, pod.revision()));
        if let Some(pools) = &mut self.pools {
            pools.confined.extend(node.map(|node| (pod.id.name.clone(), node)));
            self.put_pod(Pod { created: self.now(), ..pod });
            return;
        }
        // Caps are checked by node, which a rename does not change.
        let node = node.or(Some("elsewhere".into()));
        let pod = Pod { node, phase: Phase::Running, ..pod };
        let there = 1 + self
            .active()
            .filter(|other| other.revision() == pod.revision() && other.node == pod.node)
            .count() as u64;
        let caps = self.policies.iter().filter_map(|policy| {
            let subset = (0..policy.subsets.len())
                .find(|&subset| Some(node_of(policy, subset)) == pod.node)?;
            Some(policy.sequence.cap(subset, self.peak).unwrap_or(u64::MAX))
        });
        if let Some(cap) = caps.max().filter(|cap| there > *cap) {
            self.violation.get_or_insert(format!(
                "pod {} makes {there} on {:?}, which exceeds its cap of {cap}",
                pod.id.name, pod.node
            ));
        }
        self.put_pod(pod);
    }
}

/// Each subset has one node, whose name its required term holds.
pub fn node_of(policy: &Policy, subset: usize) -> String {
    policy.subsets[subset].required().unwrap().match_fields.as_ref().unwrap()[0]
        .values
        .as_ref()
        .unwrap()[0]
        .clone()
}
