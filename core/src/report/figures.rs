//! Sums of pods and their requests.

use std::{collections::BTreeMap, ops::AddAssign};

use derive_more::Display;
use serde::Serialize;

use crate::objects::Pod;

/// Some pods, and what they request together.
#[derive(Clone, Copy, Debug, Default, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct Amount {
    pub pods: u64,
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

/// A part of an [`Amount`], where 1 is all of it.
#[derive(Clone, Copy, Debug, Default, Serialize, PartialEq)]
pub struct Fractions {
    pub pods: f64,
    pub cpu: f64,
    pub memory: f64,
}

/// A figure as it is now, and as it would be with every workload in shape.
#[derive(Clone, Copy, Debug, Default, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct Usage<T = Amount> {
    pub now: T,
    pub in_shape: T,
}

/// Why a pod is not in a cheap subset. The first that applies to a pod is its reason.
#[derive(Clone, Copy, Debug, Display, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hindrance {
    /// The workload or its namespace has opted out of policies.
    OptedOut,
    /// The workload's policy skips it.
    Skipped,
    /// The workload's spread has no cheap subset.
    NoCheapSubset,
    /// The pod must not be interrupted.
    Uninterruptible,
    /// The pod would be in a cheap subset if there were no `minReplicas`.
    Floor,
    /// The caps give the pod's slot to a subset that is not cheap.
    Share,
    /// The pod's slot is in a cheap subset, and the pod has no node.
    Pending,
    /// The pod's slot is in a cheap subset that is closed.
    Fallback,
    /// The pod's slot is in a cheap subset, which a restart or a Rebalancer would take it to.
    NotMoved,
}

/// The figures of one workload, or of several together.
#[derive(Clone, Debug, Default, Serialize, PartialEq, Eq)]
pub struct Figures {
    pub workloads: u64,
    /// Every pod that counts. It is the sum of `subsets`, `elsewhere` and `pending`.
    pub total: Amount,
    /// By name, so subsets of one name in several spreads are added up.
    pub subsets: BTreeMap<String, Usage>,
    /// The pods on a node of no subset.
    pub elsewhere: Usage,
    /// The pods without a node.
    pub pending: Usage,
    /// The part of `subsets` that is in cheap subsets.
    pub cheap: Usage,
    /// The pods that are outside the cheap subsets now, or would be in shape. The plugin prints
    /// them as a list, largest first.
    #[serde(skip)]
    pub held_back: BTreeMap<Hindrance, Amount>,
}

impl Amount {
    pub(super) fn of(pod: &Pod) -> Self {
        Self { pods: 1, cpu_millis: pod.cpu_millis.into(), memory_bytes: pod.memory_bytes }
    }

    /// Any part of nothing is 0.
    pub fn part_of(self, whole: Self) -> Fractions {
        let part = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        Fractions {
            pods: part(self.pods, whole.pods),
            cpu: part(self.cpu_millis, whole.cpu_millis),
            memory: part(self.memory_bytes, whole.memory_bytes),
        }
    }

    /// Orders amounts by their processors, then by their memory, and then by their pods.
    pub fn size(self) -> impl Ord {
        (self.cpu_millis, self.memory_bytes, self.pods)
    }
}

impl<T> Usage<T> {
    pub fn map<U>(self, f: impl Fn(T) -> U) -> Usage<U> {
        Usage { now: f(self.now), in_shape: f(self.in_shape) }
    }
}

impl Hindrance {
    pub const ALL: [Self; 9] = [
        Self::OptedOut,
        Self::Skipped,
        Self::NoCheapSubset,
        Self::Uninterruptible,
        Self::Floor,
        Self::Share,
        Self::Pending,
        Self::Fallback,
        Self::NotMoved,
    ];
}

impl Figures {
    /// The names under which tables and metrics list `elsewhere` and `pending` among the subsets.
    pub const ELSEWHERE: &str = "(elsewhere)";
    pub const PENDING: &str = "(pending)";
}

impl AddAssign for Amount {
    /// A pod that finds no node may request any amount, so the sums saturate.
    fn add_assign(&mut self, other: Self) {
        self.pods += other.pods;
        self.cpu_millis = self.cpu_millis.saturating_add(other.cpu_millis);
        self.memory_bytes = self.memory_bytes.saturating_add(other.memory_bytes);
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.now += other.now;
        self.in_shape += other.in_shape;
    }
}

impl AddAssign<&Self> for Figures {
    fn add_assign(&mut self, other: &Self) {
        self.workloads += other.workloads;
        self.total += other.total;
        self.elsewhere += other.elsewhere;
        self.pending += other.pending;
        self.cheap += other.cheap;
        for (name, usage) in &other.subsets {
            *self.subsets.entry(name.clone()).or_default() += *usage;
        }
        for (hindrance, amount) in &other.held_back {
            *self.held_back.entry(*hindrance).or_default() += *amount;
        }
    }
}
