use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::condition::{Reason, Verdict, reasons};

/// The `observedGeneration` that our CRDs give an object until the controller writes one.
pub const UNOBSERVED: i64 = -1;

/// How many pods each subset has, which pods are being created or deleted, and whether the spread
/// works.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadSpreadStatus {
    /// The latest generation whose pods the controller has adopted and counted, or whose spec it has found invalid.
    pub observed_generation: Option<i64>,
    /// The pods of all revisions together.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subset_statuses: Vec<SubsetStatus>,
    /// The pods of each revision, by subset. The webhook and the controller both write this ledger, and
    /// the webhook places new pods by it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versioned_subset_statuses: BTreeMap<String, Vec<SubsetStatus>>,
    /// Ready says whether new pods are placed, Balanced whether the pods run where the spec declares,
    /// and NodesMatched whether every subset has a node for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Each subset's pods and how many it should have, as in "a=3/3 b=1/2".
    pub shape: Option<String>,
    /// With balanceAcross, the pods in each domain that has or could take one, as in "zone-a=3 zone-b=2 zone-c=0".
    pub domains: Option<String>,
    /// The target's size, which the numbers in shape are for.
    pub target_replicas: Option<i32>,
    /// How many pods have not started.
    pub pending_pods: Option<i32>,
    /// How many pods are in no subset.
    pub unplaced_pods: Option<i32>,
    /// How many pods are out of shape and cannot move, because no subset that lacks pods can reach
    /// their volumes.
    pub volume_held_pods: Option<i32>,
    /// How many pods are in a subset only because it is the fallback of another subset.
    pub fallen_back_pods: Option<i32>,
    /// The ordinals of a StatefulSet, set while each of its pods is in the subset that its ordinal
    /// belongs to. The webhook then places a pod without listing the others.
    pub settled_ordinals: Option<String>,
}

impl WorkloadSpreadStatus {
    /// The keys of all creating and deleting records.
    pub fn record_keys(&self) -> impl Iterator<Item = &String> {
        let entries = self.versioned_subset_statuses.values().flatten();
        entries.flat_map(|entry| entry.creating_pods.keys().chain(entry.deleting_pods.keys()))
    }

    /// Drops these records, and the revisions that are left with nothing.
    pub(crate) fn drop_records(&mut self, dead: &HashSet<String>) {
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

/// Creating or deleting records by their key, each with the time at which it was made.
pub type Records = BTreeMap<String, MicroTime>;

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SubsetStatus {
    /// The name of the subset.
    pub name: String,
    /// How many of the subset's pods are neither terminating nor finished.
    pub replicas: i32,
    /// How many more pods maxReplicas allows, or -1 if the subset has no maxReplicas.
    pub missing_replicas: i32,
    /// The pods that the webhook has admitted and the controller has not counted yet, each with the
    /// time of its admission.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub creating_pods: Records,
    /// The pods whose deletion was admitted and that are still active, each with the time of that
    /// admission.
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

    /// How many slots this subset may hold. The number can be too high, and is never too low.
    pub fn occupancy(&self) -> u64 {
        self.counted() + self.creating_pods.len() as u64
    }

    pub(crate) fn schedulable(&self) -> Option<&SubsetCondition> {
        self.condition(SubsetCondition::SCHEDULABLE)
    }

    pub fn condition(&self, type_: &str) -> Option<&SubsetCondition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// Whether any of its conditions changes where admission sends pods.
    pub(crate) fn is_avoided(&self) -> bool {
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

    /// Sets a condition, unless the entry has one with the same type and status. That one then keeps
    /// its time.
    pub fn ensure(&mut self, new: SubsetCondition) {
        if self.condition(&new.type_).is_none_or(|old| old.status != new.status) {
            self.set(&new.type_.clone(), Some(new));
        }
    }

    /// For an entry of `subsetStatuses`, whether it has a closure that binds every revision.
    pub fn is_closed_to_all(&self) -> bool {
        self.closed_since().is_some() && self.condition(SubsetCondition::HAS_NODES).is_none()
    }

    /// When the subset was closed as unschedulable, if it is closed.
    pub fn closed_since(&self) -> Option<Timestamp> {
        let closed = self.schedulable().filter(|condition| condition.status == "False")?;
        Some(closed.since())
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct SubsetCondition {
    /// Schedulable, Probe, Shared, HasNodes, NodesMatched, Overflow, BalanceRequired, Blocked or Rerouting.
    #[serde(rename = "type")]
    pub type_: String,
    /// True or False.
    pub status: String,
    /// When the status last changed.
    pub last_transition_time: Option<Time>,
    /// Why the condition has this status, such as Sufficient or PodUnschedulable.
    #[serde(default)]
    pub reason: String,
    /// Details for people, such as why the scheduler found no node, or where pods go instead.
    #[serde(default)]
    pub message: String,
}

impl SubsetCondition {
    pub const SCHEDULABLE: &str = "Schedulable";
    /// Set beside a closure in `subsetStatuses` that binds only the revisions whose own entry has the
    /// closure too.
    pub(crate) const HAS_NODES: &str = "HasNodes";
    /// Set on a revision's entry while the pods of another revision leave it no room in the subset.
    pub(crate) const BLOCKED: &str = "Blocked";
    /// Set beside `Blocked`. Its reason holds two numbers, which say how far the revision's pods may go
    /// around the blocked subsets.
    pub(crate) const REROUTING: &str = "Rerouting";
    /// Set beside a closure. It is true while one pod may try the subset, and false once that pod is on
    /// its way.
    pub const PROBE: &str = "Probe";
    /// Set beside a closure in `subsetStatuses` of a SpreadPolicy's spread. It is true if the policy's
    /// spreads have the closure in common, and false if the workload's pod is known to be the cause.
    pub const SHARED: &str = "Shared";
    /// False on a subset that has no node which would take a pod. It is set only while some subset is
    /// closed.
    pub const NODES_MATCHED: &str = "NodesMatched";
    /// False on a revision's last entry if the revision's unplaced pods find no node either.
    pub(crate) const OVERFLOW: &str = "Overflow";
    /// True on a revision's entry while its new pods get a hard constraint under `balanceAcross`.
    pub const BALANCE_REQUIRED: &str = "BalanceRequired";

    /// When it last changed. One without a time counts as very old.
    pub(crate) fn since(&self) -> Timestamp {
        self.last_transition_time.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
    }

    pub fn new<R: Reason>(verdict: Verdict<R>, since: Timestamp) -> Self {
        Self {
            type_: R::CONDITION.into(),
            status: if verdict.holds { "True" } else { "False" }.into(),
            last_transition_time: Some(stored_time(since)),
            reason: verdict.reason.name().into(),
            message: verdict.message,
        }
    }

    /// The condition of a probe that is allowed, or else has been sent.
    pub fn probe(is_allowed: bool, since: Timestamp) -> Self {
        let verdict = if is_allowed {
            Verdict::yes(ProbeReason::ProbeAllowed, "The next pod for this subset tries it")
        } else {
            Verdict::no(
                ProbeReason::ProbeSent,
                "One pod is trying it; it reopens if that pod gets a node",
            )
        };
        Self::new(verdict, since)
    }

    pub(crate) fn has_reason<R: Reason>(&self, reason: R) -> bool {
        self.type_ == R::CONDITION && self.reason == reason.name()
    }

    pub fn holds(&self) -> bool {
        self.status == "True"
    }
}

reasons! {
    /// Why a subset is open or closed.
    pub enum SchedulableReason for SubsetCondition::SCHEDULABLE {
        /// The subset is open.
        Sufficient,
        /// The subset is closed, because a pod found no node in it. The message quotes the scheduler. Give
        /// the subset nodes. A probe then reopens it.
        PodUnschedulable,
        /// The subset is closed, because the API server refuses its pods and takes those of other subsets.
        /// The message quotes the refusal. Correct the subset's patch, which also reopens it.
        PodsRefused,
        /// The subset started closed, because none of its nodes would take a pod of the workload when
        /// a SpreadPolicy first covered that workload. A probe can still reopen it.
        NoNodeFits,
        /// The subset is closed, because it has no usable node, and a pod of another workload of the same
        /// SpreadPolicy waited for one in vain. The message names that workload. Give the subset nodes.
        LearnedFromPolicy,
    }
}

reasons! {
    /// Whether the spreads of a SpreadPolicy have a closure in common.
    pub enum SharedReason for SubsetCondition::SHARED {
        /// The subset closed for want of any usable node. One probe serves all the policy's spreads,
        /// and they all reopen the subset when it gets a node.
        PoolEmpty,
        /// When the subset last had nodes, none of them could hold this workload's pod. So its closure
        /// closes no other spread's subset, and only a pod of its own reopens it.
        PodDoesNotFit,
    }
}

reasons! {
    /// How far the probe of a closed subset has got.
    pub enum ProbeReason for SubsetCondition::PROBE {
        /// The next pod that belongs in this closed subset is sent there, to try it.
        ProbeAllowed,
        /// One pod is trying this closed subset. The subset reopens if that pod gets a node.
        ProbeSent,
    }
}

reasons! {
    /// Why a closure does not bind every revision.
    pub enum HasNodesReason for SubsetCondition::HAS_NODES {
        /// The subset has nodes, so it is closed only to the revisions that found no room on them.
        NodesFound,
    }
}

reasons! {
    /// Why the pods of a closed subset try this subset last.
    pub enum SubsetNodesReason for SubsetCondition::NODES_MATCHED {
        /// No node of this subset would take a pod, so the pods of closed subsets go elsewhere first.
        NoMatchingNode,
    }
}

reasons! {
    /// Why starting a revision's pods in no subset does not help.
    pub enum OverflowReason for SubsetCondition::OVERFLOW {
        /// The revision's unplaced pods find no node either. The message quotes the scheduler. Add nodes,
        /// or make the pod smaller.
        PodUnschedulable,
    }
}

reasons! {
    /// Why a revision's new pods do or do not get a hard constraint under `balanceAcross`.
    pub enum BalanceRequiredReason for SubsetCondition::BALANCE_REQUIRED {
        /// The subset has no node. Its pending pods have a hard constraint for one wait, so that the
        /// cluster autoscaler adds nodes in every zone.
        NoNodes,
        /// The subset's nodes are full. Its pending pods have a hard constraint for a third of the wait,
        /// which is 60 s by default, so that the cluster autoscaler adds nodes in the emptier zones.
        NodesFull,
        /// The pods that still wait have only the soft rules again, because a node has room for one of
        /// them or the time is up.
        Relaxed,
    }
}

reasons! {
    /// Why a revision fills this subset last.
    pub enum BlockedReason for SubsetCondition::BLOCKED {
        /// The pods of an older revision leave this revision no room in the subset. That ends when
        /// one of the workload's pods leaves the subset.
        PredecessorInTheWay,
    }
}

/// A time as a status keeps it: in whole seconds.
pub(crate) fn stored_time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

pub fn to_i32(count: u64) -> i32 {
    i32::try_from(count).unwrap_or(i32::MAX)
}
