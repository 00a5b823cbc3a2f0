//! One target with its spread: what its owner does to it, and how it must settle.

use fastrand::Rng;
use serde_json::{Value, json};
use spread_core::{
    ledger::admit::CHEAP_LIST,
    objects::{Kind, UNVERSIONED},
};

use crate::{
    owners::Kubernetes,
    processes::NODES,
    promises::node_of,
    world::{World, app_of},
};

const SMALL: u64 = 14;

#[derive(Clone)]
pub struct App {
    pub name: &'static str,
    pub size: u64,
    kind: Kind,
    /// Whether its sizes lie on both sides of [`CHEAP_LIST`].
    is_large: bool,
    subsets: Vec<Value>,
    /// A rename is recognised by its position, so it does not mix with a new order.
    renames: bool,
    /// The number of a Deployment's newest ReplicaSet.
    newest: u64,
    /// Each pod holds one of this many first slots. It exceeds the size after a scale-down that
    /// was best effort, and is `None` after an edit, which moves no pod.
    pub reach: Option<u64>,
}

pub fn spec(kind: &Kind, name: &str, subsets: &[Value]) -> Value {
    let version = if *kind == Kind::Job { "batch/v1" } else { "apps/v1" };
    json!({"targetRef": {"apiVersion": version, "kind": kind.name(), "name": name}, "subsets": subsets})
}

/// The counts are multiples of `unit`.
pub fn subsets(rng: &mut Rng, unit: u64) -> Vec<Value> {
    let count = |rng: &mut Rng, bound| json!(unit * u64::from(rng.u8(1..bound)));
    let percent = |rng: &mut Rng| json!(format!("{}%", rng.u8(..50)));
    let caps = match rng.u8(..6) {
        0 => vec![json!("50%"), json!("50%")],
        1 => vec![json!("34%"), json!("33%"), json!("33%")],
        2 => vec![percent(rng), percent(rng), Value::Null],
        3 => vec![count(rng, 4), count(rng, 6)],
        _ => vec![count(rng, 5), count(rng, 5), Value::Null],
    };
    let with_floor = |(cap, node): (Value, &str)| {
        let mut subset = subset(node, cap);
        subset["minReplicas"] = json!(u8::from(rng.u8(..6) == 0));
        subset
    };
    caps.into_iter().zip(NODES).map(with_floor).collect()
}

/// It has the name of its one node.
pub fn subset(node: &str, cap: Value) -> Value {
    let term =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    json!({"name": node, "maxReplicas": cap, "requiredNodeSelectorTerm": term})
}

impl App {
    pub fn draw(name: &'static str, rng: &mut Rng) -> Self {
        let kinds =
            [Kind::Deployment, Kind::Deployment, Kind::Deployment, Kind::StatefulSet, Kind::Job];
        let is_large = rng.u8(..100) == 0;
        Self {
            name,
            size: 0,
            kind: rng.choice(kinds).unwrap(),
            is_large,
            subsets: subsets(rng, if is_large { CHEAP_LIST / 4 } else { 1 }),
            renames: rng.bool(),
            newest: 1,
            reach: Some(0),
        }
    }

    pub fn any_size(&self, rng: &mut Rng) -> u64 {
        rng.u64(..=SMALL) + if self.is_large { CHEAP_LIST - SMALL / 2 } else { 0 }
    }

    pub fn apply(&self, world: &mut World) {
        world.apply_spread(self.name, &spec(&self.kind, self.name, &self.subsets));
    }

    pub fn edit(&mut self, rng: &mut Rng) {
        let subset = rng.usize(..self.subsets.len());
        if self.renames {
            self.subsets[subset]["name"] = json!(format!("s{}", rng.u32(..)));
            return;
        }
        self.reach = None;
        match self.subsets[subset]["maxReplicas"].as_u64() {
            Some(cap) if rng.bool() => {
                self.subsets[subset]["maxReplicas"] =
                    json!((cap + rng.u64(..5)).saturating_sub(2).max(1));
            }
            _ => self.subsets.swap(0, 1),
        }
    }

    /// `is_calm` says that the costs are right, and no request will fail.
    pub fn scale(&mut self, kubernetes: &Kubernetes, size: u64, is_calm: bool) {
        let is_exact = self.kind == Kind::StatefulSet || (is_calm && self.kind != Kind::Job);
        self.reach = match self.reach {
            _ if size == 0 && is_calm => Some(0),
            Some(reach) if is_exact && reach == self.size => Some(size),
            reach => reach.map(|reach| reach.max(size)),
        };
        self.size = size;
        kubernetes.scale(&self.kind, self.name, size);
        if self.kind == Kind::Deployment {
            kubernetes.scale_revision(self.name, self.newest, size, true);
        }
    }

    /// Starts a rollout, or the rollback of one.
    pub fn roll(&mut self, kubernetes: &Kubernetes) {
        if self.kind == Kind::Deployment {
            kubernetes.scale_revision(self.name, self.newest, self.size / 2, false);
            self.newest = self.newest % 2 + 1;
            self.scale(kubernetes, self.size, false);
        }
    }

    pub fn end_rollout(&self, kubernetes: &Kubernetes) {
        if self.kind == Kind::Deployment {
            kubernetes.scale_revision(self.name, self.newest % 2 + 1, 0, false);
        }
    }

    /// Checks its pods and its ledger, once nothing happens any more.
    pub fn check(&mut self, world: &World) -> Result<(), String> {
        let (name, size) = (self.name, self.size);
        let expect = |holds: bool, what| holds.then_some(()).ok_or(format!("{name}: {what}"));
        let pods: Vec<_> = world.active().filter(|pod| app_of(pod) == name).collect();
        expect(pods.len() as u64 == size, format!("{} pods instead of {size}", pods.len()))?;

        let spread = world.spread(name).unwrap();
        let layout = spread.in_force().unwrap();
        let on_node = |subset| {
            let node = Some(node_of(layout, subset));
            pods.iter().filter(|pod| pod.node == node).count() as u64
        };
        let shape: Vec<_> = (0..layout.subsets.len()).map(on_node).collect();
        if let Some(reach) = self.reach {
            let most = layout.sequence.shape(reach);
            let unplaced = |shape: &[u64], size| size - shape.iter().sum::<u64>();
            let is_within = shape.iter().zip(&most).all(|(pods, most)| pods <= most)
                && unplaced(&shape, size) <= unplaced(&most, reach);
            expect(is_within, format!("{size} pods have the shape {shape:?}, not {most:?}"))?;
        }

        let revision = pods.first().map_or(UNVERSIONED, |pod| pod.revision());
        let entries = spread.status.versioned_subset_statuses.get(revision).into_iter().flatten();
        let mut counted: Vec<_> = entries.map(|entry| entry.counted()).collect();
        counted.resize(shape.len(), 0);
        let records = spread.status.record_keys().count();
        expect(
            spread.is_counted() && counted == shape && records == 0,
            format!("the ledger has {counted:?} and {records} records for {shape:?}"),
        )
    }
}
