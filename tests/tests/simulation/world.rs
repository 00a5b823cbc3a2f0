//! The API server: the true state, and what can go wrong around it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use spread_core::{
    api::{SubsetCondition, WorkloadSpreadStatus},
    objects::{Id, Kind, Node, Pod, Version, Workload},
    spread::Spread,
};
use spread_shared::cluster::Error;
use tokio::{sync::Notify, time::Instant};

use crate::{
    cloud::Cloud, owners::Kubernetes, pools::Pools, processes::NODES, promises::Promises,
    resources::Application, table::Table,
};

pub type Shared = Arc<Mutex<World>>;

pub fn id(name: &str) -> Id {
    Id::new("ns", name)
}

/// An app is a target, its pods and its spread, which all have its name.
pub fn app_of(pod: &Pod) -> &str {
    &pod.labels["app"]
}

/// A way to break the product, which shows that the simulation can fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    Kept,
    /// A status write ignores the `resourceVersion`.
    Broken,
    /// Admission never learns that a subset is blocked, so it fills the slots strictly in order.
    Unrouted,
    /// A closed subset reopens whenever it would allow a probe.
    NoProbe,
    /// The controller drops the records of a failing ReplicaSet after 5 s.
    ShortRecords,
    /// Each deletion is written at once, while a create lists pods between its read and its write.
    EagerDeletions,
    /// A watch that is silent or rewound seems to be merely quiet.
    TrustedWatches,
    /// A hook that fails seems to have passed.
    UnreadAnswers,
    /// A pod seems ready to the controller as soon as it has a node.
    HastyReadiness,
}

/// What etcd holds.
#[derive(Clone, Default)]
pub struct Stored {
    pub spreads: Table<Spread>,
    pub pods: Table<Pod>,
    pub nodes: Table<Node>,
    pub workloads: BTreeMap<Kind, Table<Workload>>,
    pub rebalancers: Table<Value>,
    pub lease: Option<Value>,
    pub version: Version,
}

pub struct World {
    pub stored: Stored,
    pub rng: Rng,
    pub guard: Guard,
    /// While false, requests are merely slow and watches merely late.
    pub faults: bool,
    pub quota: Option<usize>,
    /// Between our processes and the API server.
    pub round_trip: Duration,
    /// How long another webhook takes over each create.
    pub neighbour: Duration,
    /// The watches that were open at this time say no more.
    pub silenced: Option<Instant>,
    /// When the API server last started, or will. No request outlives that.
    pub up_since: Instant,
    /// Without them, each pod runs from the moment that it is stored.
    pub pools: Option<Pools>,
    /// In place of `pools`.
    pub cloud: Option<Cloud>,
    /// With it, the controller serves Rebalancers.
    pub application: Option<Application>,
    /// Where the pods go that the controller creates.
    pub api: Option<Kubernetes>,
    pub promises: Promises,
    /// Wakes the workload controllers.
    pub changed: Arc<Notify>,
    /// When the webhook or the controller last wrote anything but the Lease.
    pub last_write: Instant,
    pub trace: Vec<String>,
    started: Instant,
    serial: u64,
}

impl World {
    pub fn new(seed: u64, guard: Guard) -> Shared {
        // For the jitter of the product's backoffs.
        fastrand::seed(seed);
        let mut world = Self {
            stored: Stored::default(),
            rng: Rng::with_seed(seed),
            guard,
            faults: false,
            quota: None,
            round_trip: Duration::ZERO,
            neighbour: Duration::ZERO,
            silenced: None,
            up_since: Instant::now(),
            pools: None,
            cloud: None,
            application: None,
            api: None,
            promises: Promises::default(),
            changed: Arc::default(),
            last_write: Instant::now(),
            trace: Vec::new(),
            started: Instant::now(),
            serial: 0,
        };
        for name in NODES {
            world.put_node(Node { id: Id::new("", name), usable: true, ..Node::default() });
        }
        Arc::new(Mutex::new(world))
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_secs(1_000_000) + self.started.elapsed()
    }

    pub fn log(&mut self, what: impl std::fmt::Display) {
        self.trace.push(format!("{:>7} ms  {what}", self.started.elapsed().as_millis()));
    }

    pub fn violate(&mut self, what: String) {
        self.log(format!("VIOLATION: {what}"));
        self.promises.violation.get_or_insert(what);
    }

    pub fn fault(&mut self, one_in: u32) -> bool {
        self.faults && self.rng.u32(..one_in) == 0
    }

    /// A few milliseconds, and now and then up to `worst`.
    pub fn delay(&mut self, worst: u64) -> Duration {
        let bound = if self.fault(12) { worst } else { 8 };
        Duration::from_millis(self.rng.u64(1..=bound))
    }

    /// A name that was never used, not even before a restore.
    pub fn uid(&mut self) -> String {
        self.serial += 1;
        format!("u{}", self.serial)
    }

    pub fn next_version(&mut self) -> Version {
        self.stored.version.0 += 1;
        self.stored.version
    }

    /// Whether the API server has been up from then until now.
    pub fn is_up_since(&self, time: Instant) -> bool {
        self.up_since <= time
    }

    pub fn restore(&mut self, backup: Stored, outage: Duration) {
        self.log(format!("etcd is restored, which takes {outage:?}"));
        self.stored = backup;
        self.up_since = Instant::now() + outage;
        let pods = self.stored.pods.rows.values().filter(|pod| pod.terminating);
        for pod in pods.cloned().collect::<Vec<_>>() {
            self.remove_pod(&pod);
        }
        self.stored.spreads.changed.notify_waiters();
        self.stored.pods.changed.notify_waiters();
        self.stored.workloads.values().for_each(|table| table.changed.notify_waiters());
        self.changed.notify_waiters();
    }

    pub fn spread(&self, app: &str) -> Option<&Spread> {
        self.stored.spreads.rows.get(app)
    }

    pub fn apply_spread(&mut self, app: &str, spec: &Value) {
        self.put_spread(&json!({"metadata": {"namespace": "ns", "name": app}, "spec": spec}));
    }

    pub fn put_spread(&mut self, manifest: &Value) {
        let mut spread: Spread = serde_json::from_value(manifest.clone()).unwrap();
        (spread.uid, spread.generation) = (self.uid(), 1);
        let app = &spread.id.name.clone();
        self.log(format!("spread {app} {}", manifest["spec"]));
        let is_new = self.spread(app).is_none();
        if let Some(old) = self.spread(app).cloned() {
            spread = Spread { generation: old.generation + 1, layout: spread.layout, ..old }
        }
        self.promises.spread_applied(&spread, is_new);
        spread.version = self.next_version();
        self.stored.spreads.put(app, spread.version, spread);
    }

    pub fn delete_spread(&mut self, app: &str) {
        if let Some(old) = self.spread(app).cloned() {
            self.log(format!("spread {app} is deleted"));
            let version = self.next_version();
            self.stored.spreads.remove(app, version, Spread { version, ..old });
        }
    }

    pub fn write_status(
        &mut self,
        writer: &str,
        base: &Spread,
        mut status: WorkloadSpreadStatus,
    ) -> Result<Spread, Error> {
        self.last_write = Instant::now();
        let app = &base.id.name;
        let spread = self.spread(app).ok_or(Error::NotFound)?.clone();
        if self.guard != Guard::Broken && spread.version != base.version {
            return Err(Error::Conflict);
        }
        self.promises.note_closures(&spread.status, &status, self.now());
        self.sabotage(writer, app, &mut status);
        self.log(format!("{writer} wrote {app}:{}", describe(&status)));
        let spread = Spread { version: self.next_version(), status, ..spread };
        self.stored.spreads.put(app, spread.version, spread.clone());
        Ok(spread)
    }

    fn sabotage(&mut self, writer: &str, app: &str, status: &mut WorkloadSpreadStatus) {
        for (i, all) in status.subset_statuses.iter_mut().enumerate() {
            if self.guard == Guard::NoProbe && all.condition(SubsetCondition::PROBE).is_some() {
                all.conditions.clear();
                status
                    .versioned_subset_statuses
                    .values_mut()
                    .for_each(|own| own[i].conditions.clear());
            }
        }
        let long_ago = self.now() - Duration::from_secs(5);
        for (revision, entries) in &mut status.versioned_subset_statuses {
            let set = self.workload(&Kind::ReplicaSet, &format!("{app}-{revision}"));
            let is_failing = set.is_some_and(|set| set.failing);
            for entry in entries {
                match self.guard {
                    Guard::Unrouted => entry.conditions.retain(|one| one.type_ != "Blocked"),
                    Guard::ShortRecords if is_failing && writer.starts_with("controller") => {
                        entry.creating_pods.retain(|_, stamp| stamp.0 > long_ago);
                    }
                    _ => {}
                }
            }
        }
    }

    pub fn workloads(&mut self, kind: &Kind) -> &mut Table<Workload> {
        self.stored.workloads.entry(kind.clone()).or_default()
    }

    pub fn workload(&self, kind: &Kind, name: &str) -> Option<&Workload> {
        self.stored.workloads.get(kind)?.rows.get(name)
    }

    pub fn put_workload(&mut self, kind: &Kind, mut workload: Workload) {
        self.promises.owner_resized(&workload);
        workload.version = self.next_version();
        self.workloads(kind).put(&workload.id.name.clone(), workload.version, workload);
        self.changed.notify_waiters();
    }

    pub fn put_node(&mut self, mut node: Node) {
        self.log(format!("node {} {:?}", node.id.name, node.allocatable));
        node.version = self.next_version();
        self.stored.nodes.put(&node.id.name.clone(), node.version, node);
        self.changed.notify_waiters();
    }

    /// Its pods go with it.
    pub fn remove_node(&mut self, name: &str) {
        self.log(format!("node {name} is gone"));
        let (version, node) = (self.next_version(), self.stored.nodes.rows[name].clone());
        self.stored.nodes.remove(name, version, Node { version, ..node });
        for pod in Vec::from_iter(self.pods_on(name).cloned()) {
            self.remove_pod(&pod);
        }
    }

    pub fn put_pod(&mut self, mut pod: Pod) -> Pod {
        pod.version = self.next_version();
        self.stored.pods.put(&pod.id.name, pod.version, pod.clone());
        self.check_availability();
        self.changed.notify_waiters();
        pod
    }

    /// This very pod as it is now, and not a later one of its name.
    pub fn latest(&self, pod: &Pod) -> Option<Pod> {
        self.stored.pods.rows.get(&pod.id.name).filter(|now| now.uid == pod.uid).cloned()
    }

    pub fn remove_pod(&mut self, pod: &Pod) {
        if let Some(pod) = self.latest(pod) {
            let version = self.next_version();
            self.stored.pods.remove(&pod.id.name.clone(), version, Pod { version, ..pod });
            self.changed.notify_waiters();
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.stored.pods.rows.values()
    }

    pub fn active(&self) -> impl Iterator<Item = &Pod> {
        self.pods().filter(|pod| pod.is_active())
    }
}

fn describe(status: &WorkloadSpreadStatus) -> String {
    let entries = status.versioned_subset_statuses.iter().flat_map(|(revision, entries)| {
        entries.iter().map(move |entry| {
            let said = entry.conditions.iter().filter(|one| one.reason != "Sufficient");
            let said: String =
                said.map(|one| format!(" <{}: {:.48}>", one.reason, one.message)).collect();
            let records: Vec<_> = entry.creating_pods.keys().take(20).collect();
            format!(" {revision}/{}={}{records:?}{said}", entry.name, entry.replicas)
        })
    });
    let shared = status.subset_statuses.iter().flat_map(|entry| {
        let said = entry.conditions.iter().filter(|one| one.type_ != SubsetCondition::SCHEDULABLE);
        said.map(|one| format!(" {}:{}", entry.name, one.reason))
    });
    entries.chain(shared).collect()
}
