use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::condition::Verdict;

/// The pods of each subset: those seen, and those on their way in or out.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadSpreadStatus {
    /// The latest generation whose pods the controller has adopted and counted.
    pub observed_generation: Option<i64>,
    /// The pods of all revisions together.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subset_statuses: Vec<SubsetStatus>,
    /// The ledger that admission and the controller share, by pod revision.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versioned_subset_statuses: BTreeMap<String, Vec<SubsetStatus>>,
    /// Ready, Balanced and NodesMatched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Each subset's pods and how many it should have, as in "a=3/3 b=1/2".
    pub shape: Option<String>,
    /// With balanceAcross, the pods in each domain, as in "zone-a=3 zone-b=2".
    pub domains: Option<String>,
    /// The number of pods that the shape is for.
    pub target_replicas: Option<i32>,
    /// Pods that have not started.
    pub pending_pods: Option<i32>,
    /// Pods that are in no subset.
    pub unplaced_pods: Option<i32>,
    /// Pods that are out of shape, and whose volumes reach no subset that lacks pods.
    pub volume_held_pods: Option<i32>,
    /// Pods that are in a subset because it is the fallback of another.
    pub fallen_back_pods: Option<i32>,
    /// A StatefulSet's ordinals, while each of its pods is in the subset that its ordinal has.
    pub settled_ordinals: Option<String>,
}

impl WorkloadSpreadStatus {
    /// The keys of all creating and deleting records.
    pub fn record_keys(&self) -> impl Iterator<Item = &String> {
        let entries = self.versioned_subset_statuses.values().flatten();
        entries.flat_map(|entry| entry.creating_pods.keys().chain(entry.deleting_pods.keys()))
    }

    /// Drops these records, and the revisions that are left with nothing.
    pub fn drop_records(&mut self, dead: &HashSet<String>) {
        if dead.is_empty() {
            return;
        }
        self.versioned_subset_statuses.retain(|_, entries| {
            for entry in entries.iter_mut() {
                entry.creating_pods.retain(|key, _| !dead.contains(key));
                entry.deleting_pods.retain(|name, _| !dead.contains(name));
            }
            entries.iter().any(|entry| entry.occupancy() > 0 || entry.is_avoided())
        });
    }

    /// What Kruise's CRD keeps of this status.
    pub fn pruned(&self) -> Self {
        Self {
            observed_generation: self.observed_generation,
            subset_statuses: self.subset_statuses.clone(),
            versioned_subset_statuses: self.versioned_subset_statuses.clone(),
            ..Self::default()
        }
    }
}

/// Claims by key, each with the time that it was made.
pub type Records = BTreeMap<String, MicroTime>;

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SubsetStatus {
    /// The subset.
    pub name: String,
    /// Active pods.
    pub replicas: i32,
    /// Room under the cap; -1 without a cap.
    pub missing_replicas: i32,
    /// Pods that were admitted and have not been seen yet.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub creating_pods: Records,
    /// Pods whose deletion was admitted and that are still active.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub deleting_pods: Records,
    /// Whether the subset is closed or being probed, and whether a rollout is blocked in it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<SubsetCondition>,
}

impl SubsetStatus {
    /// Active pods as last counted.
    pub fn counted(&self) -> u64 {
        u64::try_from(self.replicas).unwrap_or(0)
    }

    /// The slots that this subset may hold: never fewer than it really does.
    pub fn occupancy(&self) -> u64 {
        self.counted() + self.creating_pods.len() as u64
    }

    pub fn schedulable(&self) -> Option<&SubsetCondition> {
        self.condition(SubsetCondition::SCHEDULABLE)
    }

    pub fn condition(&self, type_: &str) -> Option<&SubsetCondition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// Whether any of its conditions changes where admission sends pods.
    pub fn is_avoided(&self) -> bool {
        let is_usual =
            |one: &SubsetCondition| one.type_ == SubsetCondition::SCHEDULABLE && one.holds();
        !self.conditions.iter().all(is_usual)
    }

    /// Sets or removes the condition of a type.
    pub fn set(&mut self, type_: &str, new: Option<SubsetCondition>) {
        match (self.conditions.iter_mut().find(|old| old.type_ == type_), new) {
            (Some(old), Some(new)) => *old = new,
            (None, Some(new)) => self.conditions.push(new),
            (_, None) => self.conditions.retain(|old| old.type_ != type_),
        }
    }

    /// Adds a condition unless it has one with that type and status, which then keeps its time.
    pub fn ensure(&mut self, new: SubsetCondition) {
        if self.condition(&new.type_).is_none_or(|old| old.status != new.status) {
            self.set(&new.type_.clone(), Some(new));
        }
    }

    /// Whether this entry of all revisions together holds a closure that binds every one of them.
    pub fn is_closed_to_all(&self) -> bool {
        self.closed_since().is_some() && self.condition(SubsetCondition::HAS_NODES).is_none()
    }

    /// When the subset was closed as unschedulable, if it is closed.
    pub fn closed_since(&self) -> Option<Timestamp> {
        let closed = self.schedulable().filter(|condition| condition.status == "False")?;
        Some(closed.last_transition_time.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0))
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SubsetCondition {
    /// Schedulable, Probe, HasNodes, NodesMatched, Overflow or Blocked.
    #[serde(rename = "type")]
    pub type_: String,
    /// True or False.
    pub status: String,
    /// When the status last changed.
    pub last_transition_time: Option<Time>,
    /// Such as Sufficient or PodUnschedulable.
    #[serde(default)]
    pub reason: String,
    /// Why the scheduler found no node, or where pods go instead.
    #[serde(default)]
    pub message: String,
}

impl SubsetCondition {
    pub const SCHEDULABLE: &str = "Schedulable";
    /// Beside a closure of all revisions together: it binds only those whose own entry has it.
    pub const HAS_NODES: &str = "HasNodes";
    /// On a revision's entry: the pods of another revision leave it no room there yet.
    pub const BLOCKED: &str = "Blocked";
    /// Beside a closure: true while one pod may try the subset, and false once that pod is on its way.
    pub const PROBE: &str = "Probe";
    /// False on a subset that has no node which may hold a pod. It is set only while some subset is closed.
    pub const NODES_MATCHED: &str = "NodesMatched";
    /// False on a revision's last entry: its pods that are in no subset find no node either.
    pub const OVERFLOW: &str = "Overflow";

    pub fn new(type_: &str, verdict: Verdict, since: Timestamp) -> Self {
        Self {
            type_: type_.into(),
            status: if verdict.holds { "True" } else { "False" }.into(),
            last_transition_time: Some(stored_time(since)),
            reason: verdict.reason.into(),
            message: verdict.message,
        }
    }

    /// The condition of a probe that is allowed, or else has been sent.
    pub fn probe(is_allowed: bool, since: Timestamp) -> Self {
        let verdict = match is_allowed {
            true => Verdict::yes("ProbeAllowed", "The next pod for this subset tries it"),
            false => {
                Verdict::no("ProbeSent", "One pod is trying it; it reopens if that pod gets a node")
            }
        };
        Self::new(Self::PROBE, verdict, since)
    }

    pub fn holds(&self) -> bool {
        self.status == "True"
    }
}

/// A time as a status keeps it: in whole seconds.
pub fn stored_time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

pub fn to_i32(count: u64) -> i32 {
    i32::try_from(count).unwrap_or(i32::MAX)
}
