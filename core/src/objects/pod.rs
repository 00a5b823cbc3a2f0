mod labels;
mod requests;

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;

pub use self::labels::PodLabels;
use self::requests::{Amounts, Container, Resources};
use super::{
    Companions, Detached, Driver, Id, Kind, Object, Owner, Protection, Replacement,
    Uninterruptible, Version,
    companions::Affinity,
    meta::{Condition, Wire, any_time, condition},
    protection::Volume,
};
use crate::{
    api::{Matched, marks},
    placement::cost,
};

/// The revision of pods whose owner does not roll out by making new pods beside old ones.
pub const UNVERSIONED: &str = "versionIgnored";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Wire<Spec, Status>")]
pub struct Pod {
    pub id: Id,
    pub uid: String,
    pub version: Version,
    pub labels: PodLabels,
    /// Whether anything controls the pod, be it of a kind that we serve or not.
    pub owned: bool,
    pub owner: Option<Arc<Owner>>,
    /// The pod that controls it, as a Spark driver does its executors.
    pub driver: Option<Box<Driver>>,
    /// The terms of the pod's required pod affinity. They are kept only while the pod has no node.
    pub companions: Box<[Companions]>,
    /// See [`marks::FOLLOWS`].
    pub has_followed: bool,
    /// See [`marks::BALANCE_REQUIRED`].
    pub requires_balance: bool,
    pub matched: Option<Matched>,
    /// See [`marks::ADOPTED`].
    pub is_adopted: bool,
    /// See [`marks::RECORD`].
    pub record: Option<Box<str>>,
    /// See [`marks::KEPT_OFF`].
    pub kept_off_by: Option<Box<str>>,
    /// See [`marks::SUBSET_HASH`].
    pub subset_hash: Option<u64>,
    pub cost: Option<i32>,
    /// See [`marks::OWN_COST`].
    pub own_cost: Option<i32>,
    /// See [`marks::INDEX_FAILURES`].
    pub index_failures: u32,
    /// See [`marks::MOVING`].
    pub moving: bool,
    /// See [`marks::RETIRING`].
    pub retiring: bool,
    /// Set if version 0.1.0 detached the pod from its ReplicaSet; see [`marks::DETACHED`]. A
    /// detached pod counts as having no owner.
    pub detached: Option<Box<Detached>>,
    /// See [`marks::REPLACES`].
    pub replacement: Option<Box<Replacement>>,
    pub protection: Protection,
    pub uninterruptible: Option<Uninterruptible>,
    /// Whether it is bound to a PersistentVolumeClaim.
    pub has_claim: bool,
    /// The processors that the scheduler reserves for it, in thousandths.
    pub cpu_millis: u32,
    /// The memory that the scheduler reserves for it.
    pub memory_bytes: u64,
    pub node: Option<String>,
    pub phase: Phase,
    pub terminating: bool,
    /// Whether the API server has accepted an eviction of it.
    pub is_evicted: bool,
    /// When its grace period ends, once it is terminating.
    pub gone_by: Option<Timestamp>,
    pub created: Timestamp,
    pub ready_since: Option<Timestamp>,
    pub restarts: u32,
    /// The scheduler's message, while it finds no node for the pod.
    pub unschedulable: Option<Box<str>>,
    /// Whether the scheduler has promised it a node, from which it is evicting other pods.
    pub nominated: bool,
}

/// A pod's phase. A ReplicaSet deletes pods in an earlier phase first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Pending,
    Unknown,
    Running,
    Finished,
}

impl Pod {
    pub fn is_active(&self) -> bool {
        !self.terminating && self.phase != Phase::Finished
    }

    pub fn is_ready(&self) -> bool {
        self.is_active() && self.ready_since.is_some()
    }

    /// Whether it has never had a node, and the scheduler has found none.
    pub fn is_unschedulable(&self) -> bool {
        self.is_active() && self.node.is_none() && self.unschedulable.is_some()
    }

    /// The mark of a surge's replacement, as long as the pod has not yet joined its ReplicaSet.
    pub fn replaces(&self) -> Option<&Replacement> {
        self.replacement.as_deref().filter(|mark| mark.is_waiting())
    }

    pub fn is_owned_by(&self, uid: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.uid == uid)
    }

    pub fn owner_kind(&self) -> Option<&Kind> {
        self.owner.as_ref().map(|owner| &owner.target.kind)
    }

    /// The revision that the ledger counts this pod under. The caps apply to each revision
    /// separately.
    pub fn revision(&self) -> &str {
        self.owner_kind().map_or(UNVERSIONED, |kind| kind.revision(|key| self.labels.get(key)))
    }

    /// The subset that this pod is annotated with, if the annotation names this spread.
    pub fn subset_in(&self, spread: &str) -> Option<&str> {
        let matched = self.matched.as_ref().filter(|matched| matched.name == spread)?;
        Some(&matched.subset)
    }

    /// The name of the spread that added scheduling rules to this pod, either by placing it or by
    /// keeping it off closed subsets.
    pub fn ruled_by(&self) -> Option<&str> {
        self.matched.as_ref().map(|matched| matched.name.as_str()).or(self.kept_off_by.as_deref())
    }

    /// The key of this pod's creating record. Kruise records named pods by their name.
    pub fn record_key(&self) -> &str {
        self.own_record_key().unwrap_or(&self.id.name)
    }

    /// The key of this pod's creating record, if one of the pod's annotations has it.
    pub fn own_record_key(&self) -> Option<&str> {
        self.matched.as_ref().and_then(|matched| matched.uid.as_deref()).or(self.record.as_deref())
    }

    /// The number that ends the name of a StatefulSet's pod.
    pub fn ordinal(&self) -> Option<u64> {
        self.id.name.rsplit_once('-')?.1.parse::<u32>().ok().map(u64::from)
    }
}

impl Object for Pod {
    fn version(&self) -> Version {
        self.version
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    affinity: Option<Affinity>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    node_name: String,
    overhead: Option<Amounts>,
    resources: Option<Resources>,
    termination_grace_period_seconds: Option<i64>,
    volumes: Option<Vec<Volume>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    nominated_node_name: String,
    #[serde(deserialize_with = "any_time")]
    start_time: Option<Timestamp>,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: i64,
}

impl From<Wire<Spec, Status>> for Pod {
    fn from(Wire { metadata, spec, status }: Wire<Spec, Status>) -> Self {
        let restarts = status.container_statuses.iter().map(|status| status.restart_count).max();
        let (detached, replacement) = (Detached::of(&metadata), Replacement::of(&metadata));
        let waiting = replacement.as_ref().filter(|mark| mark.is_waiting());
        let owner = waiting.map(Replacement::owner).or_else(|| metadata.owner());
        let (cpu_millis, memory_bytes) = (spec.cpu_millis(), spec.memory_bytes());
        let volumes = spec.volumes.unwrap_or_default();
        Self {
            id: metadata.id(),
            version: metadata.resource_version,
            owned: metadata.is_owned() && detached.is_none(),
            owner: owner.filter(|_| detached.is_none()).map(Arc::new),
            driver: metadata.driver().map(Box::new),
            companions: (spec.affinity.filter(|_| spec.node_name.is_empty()))
                .map(|affinity| affinity.companions(&metadata.namespace))
                .unwrap_or_default(),
            has_followed: metadata.annotation(marks::FOLLOWS).is_some(),
            requires_balance: metadata.annotation(marks::BALANCE_REQUIRED).is_some(),
            matched: metadata.annotation(marks::MATCHED).and_then(Matched::parse),
            is_adopted: (metadata.annotation(marks::PLACEMENT))
                .is_some_and(|why| why.starts_with(marks::ADOPTED)),
            record: metadata.annotation(marks::RECORD).map(Box::from),
            kept_off_by: metadata.annotation(marks::KEPT_OFF).map(Box::from),
            subset_hash: metadata
                .annotation(marks::SUBSET_HASH)
                .and_then(|hash| u64::from_str_radix(hash, 16).ok()),
            cost: metadata.annotation(marks::DELETION_COST).and_then(|cost| cost.parse().ok()),
            own_cost: cost::own(|key| metadata.annotation(key)),
            index_failures: (metadata.annotation(marks::INDEX_FAILURES))
                .and_then(|count| count.parse().ok())
                .unwrap_or(0),
            moving: metadata.annotation(marks::MOVING) == Some(&metadata.uid),
            retiring: metadata.annotation(marks::RETIRING).is_some(),
            detached: detached.map(Box::new),
            replacement: replacement.map(Box::new),
            protection: Protection::of(&metadata, &volumes, status.start_time),
            uninterruptible: Uninterruptible::of(
                |key| metadata.annotation(key),
                spec.termination_grace_period_seconds,
            ),
            has_claim: volumes.iter().any(|volume| volume.persistent_volume_claim.is_some()),
            cpu_millis,
            memory_bytes,
            node: Some(spec.node_name).filter(|name| !name.is_empty()),
            phase: match status.phase.as_str() {
                "" | "Pending" => Phase::Pending,
                "Running" => Phase::Running,
                "Succeeded" | "Failed" => Phase::Finished,
                _ => Phase::Unknown,
            },
            terminating: metadata.deletion_timestamp.is_some(),
            is_evicted: condition(&status.conditions, "DisruptionTarget", "True").is_some_and(
                |condition| condition.reason.as_deref() == Some("EvictionByEvictionAPI"),
            ),
            gone_by: metadata.deletion_timestamp,
            nominated: !status.nominated_node_name.is_empty(),
            created: metadata.creation_timestamp.unwrap_or_default(),
            ready_since: condition(&status.conditions, "Ready", "True")
                .map(|ready| ready.last_transition_time.unwrap_or(Timestamp::MAX)),
            restarts: restarts.and_then(|count| u32::try_from(count).ok()).unwrap_or(0),
            unschedulable: condition(&status.conditions, "PodScheduled", "False")
                .filter(|condition| condition.reason.as_deref() == Some("Unschedulable"))
                .map(|condition| condition.message.as_deref().unwrap_or_default().into()),
            uid: metadata.uid,
            labels: metadata.labels.unwrap_or_default().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_time_is_read_and_can_be_added_to() {
        for time in ["9999-12-31T23:59:59Z", "10000-01-01T22:00:00Z", "9999-12-29T00:00:00Z"] {
            let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": time});
            let pod =
                json!({"metadata": {"deletionTimestamp": time}, "status": {"conditions": [ready]}});
            let pod: Pod = serde_json::from_value(pod).unwrap();
            let later = pod.ready_since.unwrap() + jiff::SignedDuration::from_secs(i32::MAX.into());
            assert!(pod.terminating && later > crate::testing::at(1 << 32), "{time}");
        }
    }
}
