//! The model's stand-ins for Kubernetes: the stored spread, the pods and their ReplicaSet.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use serde_json::json;
use spread_core::{
    api::{Matched, WorkloadSpreadStatus},
    objects::{Id, Kind, Owner, Phase, Pod, Target, UNVERSIONED, Workload},
    spread::Spread,
    timers::LONGEST_CREATE,
};

use crate::memo::{Hashed, Memo};

pub const SIZE: usize = 4;
pub const SUBSETS: [&str; 2] = ["a", "b"];
/// The caps of the two subsets, before the edit and after it. Each pair has exactly room for all pods.
pub const CAPS: [[usize; 2]; 2] = [[2, 2], [1, 3]];

/// The monotonic time after this many stalls, each of which outlasts a record.
pub fn instant(stalls: u8) -> Instant {
    #[expect(clippy::disallowed_methods, reason = "an Instant has no other origin")]
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + (LONGEST_CREATE + Duration::from_secs(4)) * stalls.into()
}

/// The spread without a status, before the edit or after it.
pub fn spec(is_edited: bool) -> Spread {
    static SPECS: LazyLock<[Spread; 2]> = LazyLock::new(|| {
        [0, 1].map(|edits| {
            let subsets =
                [0, 1].map(|i| json!({"name": SUBSETS[i], "maxReplicas": CAPS[edits][i]}));
            let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
            let metadata = json!({"namespace": "ns", "name": "web", "generation": edits + 1});
            let spec = json!({"targetRef": target, "subsets": subsets});
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
        })
    });
    SPECS[usize::from(is_edited)].clone()
}

pub fn is_edited(spread: &Spread) -> bool {
    spread.generation > 1
}

/// A version of the spread. It keeps only what Kruise's CRD would.
pub fn store(
    version: u64,
    is_edited: bool,
    status: &Hashed<WorkloadSpreadStatus>,
) -> Hashed<Spread> {
    static STORED: LazyLock<Memo<Hashed<Spread>>> = LazyLock::new(Memo::default);
    STORED.get((version, is_edited, status), || {
        let mut next = Spread { status: status.pruned(), ..spec(is_edited) };
        next.version.0 = version;
        Hashed::new(next)
    })
}

pub fn renumber(version: u64, spread: &Hashed<Spread>) -> Hashed<Spread> {
    static NUMBERED: LazyLock<Memo<Hashed<Spread>>> = LazyLock::new(Memo::default);
    NUMBERED.get((version, spread), || {
        store(version, is_edited(spread), &Hashed::new(spread.status.clone()))
    })
}

/// One create, and the pod that comes of it. Its number among all creates is its name and its record's key.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Create {
    Sent,
    /// The API server waits for this replica's answer.
    Called(usize),
    Admitted(Place),
    Running(Place),
    Failed,
    Deleted,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub struct Place {
    pub subset: Option<usize>,
    /// Whether the edited spec placed it.
    pub is_by_edit: bool,
}

impl Create {
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Sent | Self::Called(_) | Self::Admitted(_))
    }

    pub fn running(self) -> Option<Place> {
        if let Self::Running(place) = self { Some(place) } else { None }
    }
}

/// The pod of a create. It has marks if it has a subset.
pub fn pod(number: usize, subset: Option<usize>) -> Pod {
    let (name, target) =
        (number.to_string(), Target { kind: Kind::ReplicaSet, name: "web-1".into() });
    let matched = |subset: usize| Matched {
        name: "web".into(),
        subset: SUBSETS[subset].into(),
        uid: Some(name.clone().into()),
    };
    Pod {
        id: Id::new("ns", format!("pod-{name}")),
        owner: Some(Arc::new(Owner { target, uid: "web-1".into() })),
        matched: subset.map(matched),
        node: Some("node".into()),
        phase: Phase::Running,
        uid: name,
        ..Pod::default()
    }
}

pub fn pods(creates: &[Create]) -> Vec<Pod> {
    let running = creates.iter().enumerate();
    running.filter_map(|(number, create)| Some(pod(number, create.running()?.subset))).collect()
}

/// A ReplicaSet that has just been scaled from 0. As in Kubernetes, it sends its creates in rounds of
/// 1, 2 and 4, awaits each round, starts over after a failure, and writes its status between syncs.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub struct ReplicaSet {
    pub status: OwnerStatus,
    /// The size of the last round, and how many creates the present sync has yet to send.
    round: usize,
    unsent: usize,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
pub struct OwnerStatus {
    settled: bool,
    counted: usize,
}

impl ReplicaSet {
    /// Sends the next round, if the last one has ended.
    pub fn act(&mut self, creates: &mut Vec<Create>) {
        if creates.iter().any(|create| create.is_under_way()) {
            return;
        }
        if self.unsent == 0 || creates[creates.len() - self.round..].contains(&Create::Failed) {
            let counted = creates.iter().filter_map(|create| create.running()).count();
            self.status = OwnerStatus { settled: !creates.is_empty(), counted };
            (self.round, self.unsent) = (0, SIZE - counted);
        }
        self.round = (self.round * 2).max(1).min(self.unsent);
        self.unsent -= self.round;
        creates.extend(vec![Create::Sent; self.round]);
    }
}

pub fn deployment() -> Workload {
    let size = SIZE as u64;
    Workload {
        id: Id::new("ns", "web"),
        uid: "web".into(),
        size,
        wants: size,
        ..Default::default()
    }
}

impl OwnerStatus {
    pub fn workload(self) -> Workload {
        let target = Target { kind: Kind::Deployment, name: "web".into() };
        Workload {
            id: Id::new("ns", "web-1"),
            uid: "web-1".into(),
            owner: Some(Owner { target, uid: "web".into() }),
            revision: UNVERSIONED.into(),
            settled: self.settled,
            counted: self.counted as u64,
            ..deployment()
        }
    }
}
