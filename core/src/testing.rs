//! Short ways to build the inputs of a rule.

use std::{
    cell::Cell,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};

use crate::{
    api::{Matched, SubsetCondition, SubsetStatus},
    clock::Clock,
    objects::{Claim, Id, Kind, Node, Owner, Phase, Pod, Target, UNVERSIONED, Workload},
    placement::{Barriers, Subject, Survey, UnplacedPod},
    spread::{Layout, Spread},
};

pub const REVISION: &str = UNVERSIONED;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// Subsets `a`, `b`, … from limits such as `"3 2..30% -"`: a count, a floor and a share, no cap.
pub fn subsets(limits: &str) -> Value {
    let subset = |(limits, name): (&str, char)| {
        let (floor, cap) =
            limits.split_once("..").map_or((None, limits), |(f, cap)| (f.parse::<i32>().ok(), cap));
        let cap = cap
            .parse::<i32>()
            .map_or_else(|_| json!((cap != "-").then_some(cap)), |count| json!(count));
        json!({"name": name, "minReplicas": floor, "maxReplicas": cap})
    };
    limits.split(' ').zip('a'..).map(subset).collect()
}

pub fn spec(subsets: Value) -> Value {
    json!({"targetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}, "subsets": subsets})
}

/// A spread named `web` that the controller has counted.
pub fn spread_of(subsets: Value) -> Spread {
    let metadata = json!({"namespace": "ns", "name": "web", "generation": 1});
    let object =
        json!({"metadata": metadata, "spec": spec(subsets), "status": {"observedGeneration": 1}});
    serde_json::from_value(object).unwrap()
}

pub fn spread(limits: &str) -> Spread {
    spread_of(subsets(limits))
}

pub fn layout(limits: &str) -> Layout {
    Layout::clone(&spread(limits).layout.unwrap())
}

pub fn adaptive(limits: &str, patience: i32, closed_for: Option<i32>) -> Layout {
    let mut spec = spec(subsets(limits));
    let adaptive =
        json!({"rescheduleCriticalSeconds": patience, "unschedulableSeconds": closed_for});
    spec["scheduleStrategy"] = json!({"type": "Adaptive", "adaptive": adaptive});
    Layout::new(serde_json::from_value(spec).unwrap()).unwrap()
}

/// An adaptive spread with one closed subset.
pub fn closed(limits: &str, subset: usize) -> Spread {
    let layout = adaptive(limits, 30, None);
    let condition = SubsetCondition {
        type_: SubsetCondition::SCHEDULABLE.into(),
        status: "False".into(),
        ..Default::default()
    };
    let entry =
        SubsetStatus { conditions: vec![condition], ..entry(&layout.subsets[subset].name, 0, &[]) };
    let mut spread = Spread { layout: Ok(Arc::new(layout)), ..spread(limits) };
    spread.status.subset_statuses = vec![entry];
    spread
}

/// A ledger entry whose creating records are in order of age, oldest first.
pub fn entry(name: &str, replicas: i32, creating: &[&str]) -> SubsetStatus {
    let records =
        creating.iter().zip(0..).map(|(key, second)| (key.to_string(), MicroTime(at(second))));
    SubsetStatus {
        name: name.into(),
        replicas,
        creating_pods: records.collect(),
        ..Default::default()
    }
}

pub fn ledger_of(limits: &str, entries: Vec<SubsetStatus>) -> Spread {
    let mut spread = spread(limits);
    spread.status.versioned_subset_statuses.insert(REVISION.into(), entries);
    spread
}

pub fn owner(wants: u64) -> Workload {
    Workload { uid: "owner".into(), size: wants, wants, settled: true, ..Default::default() }
}

/// A running pod of [`owner`], whose record key is its name.
pub fn pod(name: &str, subset: &str) -> Pod {
    let target = Target { kind: Kind::ReplicaSet, name: "web-1".into() };
    Pod {
        id: Id::new("ns", name),
        owner: Some(Arc::new(Owner { target, uid: "owner".into() })),
        matched: Some(Matched { name: "web".into(), subset: subset.into(), uid: None }),
        node: Some("node".into()),
        phase: Phase::Running,
        ..Default::default()
    }
}

pub fn term(key: &str, value: &str) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]})
}

/// A node with `NoSchedule` taints of these keys.
pub fn node(name: &str, labels: Value, taints: &[&str]) -> Node {
    let taints: Value =
        taints.iter().map(|key| json!({"key": key, "effect": "NoSchedule"})).collect();
    let node = json!({"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}});
    serde_json::from_value(node).unwrap()
}

/// A pod that the scheduler has found no node for.
pub fn unschedulable(name: &str, subset: &str) -> Pod {
    let why = Some("0/3 nodes".into());
    Pod {
        uid: name.into(),
        node: None,
        phase: Phase::Pending,
        unschedulable: why,
        ..pod(name, subset)
    }
}

/// The pods of an owner that wants this many.
pub fn survey<'a>(layout: &Layout, wants: u64, pods: &'a [Pod]) -> Survey<'a> {
    let (target, pods) = (Some(&owner(wants)), &Vec::from_iter(pods));
    Subject { spread: "web", layout, target, declared: None, owners: &[], pods }.survey(|_| None)
}

/// The barriers of a pod whose volume can be reached from the subsets in `reachable`, and from no
/// other subset.
pub(crate) fn tied_to(limits: &str, reachable: &str) -> Barriers {
    let mut zoned = subsets(limits);
    for subset in zoned.as_array_mut().unwrap() {
        subset["requiredNodeSelectorTerm"] = term("zone", subset["name"].as_str().unwrap());
    }
    let terms: Value = reachable.chars().map(|zone| term("zone", &zone.to_string())).collect();
    let volume = json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}});
    let pod = json!({"spec": {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}});
    let claims = [Claim::new("data", &json!({}), &volume)];
    UnplacedPod::new(&pod).barriers(spread_of(zoned).in_force().unwrap(), &claims, [].iter())
}

/// An adaptive layout. `fallbacks` has a word for each subset, whose letters name that subset's
/// fallbacks, as in `"bc - a"`.
pub(crate) fn with_fallbacks(limits: &str, fallbacks: &str) -> Layout {
    let mut spec = spec(subsets(limits));
    spec["scheduleStrategy"] =
        json!({"type": "Adaptive", "adaptive": {"rescheduleCriticalSeconds": 30}});
    for (i, named) in fallbacks.split(' ').enumerate().filter(|(_, named)| *named != "-") {
        spec["subsets"][i]["fallback"] = json!(Vec::from_iter(named.chars()));
    }
    Layout::new(serde_json::from_value(spec).unwrap()).unwrap()
}

/// A clock that moves only when it is told to.
pub struct FakeClock {
    now: Cell<Instant>,
    requeued: Cell<Option<Instant>>,
}

impl FakeClock {
    #[expect(clippy::disallowed_methods, reason = "an Instant has no other origin")]
    pub fn new() -> Self {
        Self { now: Cell::new(Instant::now()), requeued: Cell::default() }
    }

    pub fn advance(&self, seconds: f64) -> &Self {
        self.now.set(self.now.get() + Duration::from_secs_f64(seconds));
        self
    }

    /// In how many seconds the next reconcile was asked for, since this was last called.
    pub(crate) fn requeued(&self) -> Option<u64> {
        Some((self.requeued.take()? - self.now.get()).as_secs())
    }
}

impl Clock for FakeClock {
    fn instant(&self) -> Instant {
        self.now.get()
    }

    fn requeue_at(&self, at: Instant) {
        self.requeued.set(Some(self.requeued.get().map_or(at, |earlier| earlier.min(at))));
    }
}
