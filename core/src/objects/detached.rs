//! A pod that a surge of mark 0.1.0 detached from its ReplicaSet, and how to put it back.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Metadata, Pod, replacement::reparent};
use crate::api::marks;

/// The value of the annotation [`marks::DETACHED`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Detached {
    /// The pod's UID. A copy of the pod has the annotation too, but was never detached.
    uid: String,
    /// The label `pod-template-hash`, which the pod has lost.
    hash: String,
    replica_set: String,
    pub replica_set_uid: String,
    deployment_uid: String,
}

impl Detached {
    /// The mark of a detached pod. `None` if something else has adopted the pod since.
    pub(super) fn of(pod: &Metadata) -> Option<Self> {
        let mark: Self = serde_json::from_str(pod.annotation(marks::DETACHED)?).ok()?;
        let is_out =
            !pod.is_owned() || pod.owner().is_some_and(|owner| owner.uid == mark.deployment_uid);
        (mark.uid == pod.uid && is_out).then_some(mark)
    }

    /// The patch that puts the pod back. Its ReplicaSet then has a pod too many, and removes one. If
    /// the ReplicaSet is gone, the garbage collector removes this pod.
    pub fn reattach(&self, pod: &Pod) -> Value {
        let mut patch =
            reparent(pod, &self.deployment_uid, &self.replica_set, &self.replica_set_uid);
        patch["metadata"]["labels"] = json!({"pod-template-hash": self.hash});
        patch["metadata"]["annotations"] = json!({marks::DETACHED: null});
        patch
    }
}
