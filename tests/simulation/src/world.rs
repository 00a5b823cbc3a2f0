//! The true state of the cluster, and what can go wrong around it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    api::{SubsetCondition, WorkloadSpreadStatus},
    objects::{Id, Kind, Node, Pod, Workload},
    spread::Spread,
};
use tokio::{sync::Notify, time::Instant};

use crate::{
    application::Application,
    cloud::Cloud,
    etcd::{self, Etcd, Object, PODS, SPREADS, name_of, plural_of},
    manifests,
    owners::Kubernetes,
    pools::Pools,
    processes::NODES,
    promises::Promises,
};

pub type Shared = Arc<Mutex<World>>;

pub fn id(name: &str) -> Id {
    Id::new("ns", name)
}

/// An app is a target, its pods and its spread, which all have its name.
pub fn app_of(pod: &Pod) -> &str {
    pod.labels.get("app").unwrap()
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

pub struct World {
    pub stored: Etcd,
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
    /// The further kinds that the controller serves, as `--enable` names them.
    pub enabled: &'static str,
    pub replaces_first_pods: bool,
    /// How many leaders the controller manager has had.
    pub managers: u64,
    /// Whether its caches can be seconds behind.
    pub has_stale_owners: bool,
    pub application: Option<Application>,
    /// Where the pods go that the controller creates.
    pub api: Option<Kubernetes>,
    pub promises: Promises,
    /// Wakes the workload controllers.
    pub changed: Arc<Notify>,
    /// When the webhook or the controller last listed pods, or wrote anything but the Lease.
    pub last_work: Instant,
    pub trace: Vec<String>,
    /// By resource, what wakes its watches.
    watchers: BTreeMap<String, Arc<Notify>>,
    started: Instant,
    serial: u64,
}

impl World {
    pub fn new(seed: u64, guard: Guard) -> Shared {
        // For the jitter of the product's backoffs.
        fastrand::seed(seed);
        let mut world = Self {
            stored: Etcd::default(),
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
            enabled: "",
            replaces_first_pods: false,
            managers: 0,
            has_stale_owners: false,
            watchers: BTreeMap::new(),
            application: None,
            api: None,
            promises: Promises::default(),
            changed: Arc::default(),
            last_work: Instant::now(),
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

    /// The outcome of a run, in which a broken promise comes before any later failure.
    pub fn conclude(&mut self, result: Result<(), String>) -> crate::Run {
        (self.promises.violation.take().map_or(result, Err), std::mem::take(&mut self.trace))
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

    pub fn watchers(&mut self, plural: &str) -> Arc<Notify> {
        self.watchers.entry(plural.into()).or_default().clone()
    }

    /// Stores a manifest as it is, or removes an object that is deleted and has no finalizer.
    pub fn put(&mut self, plural: &str, manifest: Value) -> Arc<Object> {
        let metadata = &manifest["metadata"];
        let is_gone = plural != PODS
            && metadata["deletionTimestamp"].is_string()
            && metadata["finalizers"][0].is_null();
        let before = self.stored.object(plural, name_of(&manifest)).cloned();
        let object = self.commit(plural, manifest, is_gone);
        let name = name_of(&object.manifest);
        if plural == PODS {
            self.check_availability();
        } else if plural == SPREADS
            && let Some(spread) = self.stored.spreads.get(name)
        {
            if before
                .as_ref()
                .is_none_or(|old| old.manifest["metadata"]["generation"] != spread.generation)
            {
                self.promises.spread_applied(spread, before.is_none());
            }
        } else if let Some(owner) = self.stored.workloads.values().find_map(|all| all.get(name)) {
            self.promises.owner_resized(owner);
        }
        object
    }

    pub fn remove(&mut self, plural: &str, name: &str) {
        if let Some(manifest) = self.stored.get(plural, name).cloned() {
            self.commit(plural, manifest, true);
        }
    }

    fn commit(&mut self, plural: &str, manifest: Value, is_deletion: bool) -> Arc<Object> {
        self.watchers(plural).notify_waiters();
        if ![SPREADS, "leases", "rebalancers"].contains(&plural) {
            self.changed.notify_waiters();
        }
        self.stored.commit(plural, manifest, is_deletion)
    }

    /// Whether the API server has been up from then until now.
    pub fn is_up_since(&self, time: Instant) -> bool {
        self.up_since <= time
    }

    pub fn restore(&mut self, backup: Etcd, outage: Duration) {
        self.log(format!("etcd is restored, which takes {outage:?}"));
        self.stored = backup;
        self.up_since = Instant::now() + outage;
        let pods = self.stored.pods.values().filter(|pod| pod.terminating);
        for pod in pods.cloned().collect::<Vec<_>>() {
            self.remove_pod(&pod);
        }
        self.watchers.values().for_each(|watchers| watchers.notify_waiters());
        self.changed.notify_waiters();
    }

    pub fn spread(&self, app: &str) -> Option<&Spread> {
        self.stored.spreads.get(app)
    }

    pub fn apply_spread(&mut self, app: &str, spec: &Value) {
        self.log(format!("spread {app} {spec}"));
        self.apply(SPREADS, json!({"metadata": {"name": app}, "spec": spec}));
    }

    pub fn delete_spread(&mut self, app: &str) {
        self.log(format!("spread {app} is deleted"));
        self.remove(SPREADS, app);
    }

    /// Looks at a status that is written to a spread, and returns what is stored of it.
    pub fn review_status(&mut self, writer: &str, app: &str, written: &Value) -> Value {
        let (mut status, now) = (WorkloadSpreadStatus::deserialize(written).unwrap(), self.now());
        self.promises.note_closures(&self.stored.spreads[app].status, &status, now);
        self.log(format!("{writer} wrote {app}:{}", describe(&status)));
        if self.guard == Guard::Kept {
            return written.clone();
        }
        self.sabotage(writer, app, &mut status);
        json!(status)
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

    pub fn workload(&self, kind: &Kind, name: &str) -> Option<&Workload> {
        self.stored.workloads.get(kind)?.get(name)
    }

    pub fn put_workload(&mut self, kind: &Kind, workload: Workload) {
        self.put(&plural_of(kind), manifests::workload(kind, &workload));
    }

    pub fn put_node(&mut self, node: Node) {
        self.log(format!("node {} {:?}", node.id.name, node.allocatable));
        self.put(etcd::NODES, manifests::node(&node));
    }

    /// Its pods go with it.
    pub fn remove_node(&mut self, name: &str) {
        self.log(format!("node {name} is gone"));
        self.remove(etcd::NODES, name);
        for pod in Vec::from_iter(self.pods_on(name).cloned()) {
            self.remove_pod(&pod);
        }
    }

    /// Stores what has become of a pod: its node, its status, or that it is terminating.
    pub fn put_pod(&mut self, pod: Pod) {
        self.put_pod_as(self.stored.get(PODS, &pod.id.name).unwrap().clone(), &pod);
    }

    pub fn put_pod_as(&mut self, mut manifest: Value, pod: &Pod) {
        manifests::update_pod(&mut manifest, pod);
        self.put(PODS, manifest);
    }

    /// This very pod as it is now, and not a later one of its name.
    pub fn latest(&self, pod: &Pod) -> Option<Pod> {
        self.stored.pods.get(&pod.id.name).filter(|now| now.uid == pod.uid).cloned()
    }

    pub fn remove_pod(&mut self, pod: &Pod) {
        if self.latest(pod).is_some() {
            self.remove(PODS, &pod.id.name);
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.stored.pods.values()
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
