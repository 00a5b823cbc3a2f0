//! A pod that a surge of version 0.1.0 has left outside its ReplicaSet, and putting it back.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Metadata, Pod, replacement::reparent};
use crate::api::marks;

/// What [`marks::RELEASED`] holds.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    /// The pod's, since a copy of it was never released.
    uid: String,
    /// The label `pod-template-hash`, which the pod has lost.
    hash: String,
    replica_set: String,
    pub replica_set_uid: String,
    deployment_uid: String,
}

impl Release {
    /// Unless something else has adopted the pod since.
    pub(super) fn of(pod: &Metadata) -> Option<Self> {
        let release: Self = serde_json::from_str(pod.annotation(marks::RELEASED)?).ok()?;
        let is_out =
            !pod.is_owned() || pod.owner().is_some_and(|owner| owner.uid == release.deployment_uid);
        (release.uid == pod.uid && is_out).then_some(release)
    }

    /// The patch that puts it back. Its ReplicaSet then has a pod too many, and removes one. If that
    /// is gone, the garbage collector removes this one.
    pub fn end(&self, pod: &Pod) -> Value {
        let mut patch =
            reparent(pod, &self.deployment_uid, &self.replica_set, &self.replica_set_uid);
        patch["metadata"]["labels"] = json!({"pod-template-hash": self.hash});
        patch["metadata"]["annotations"] = json!({marks::RELEASED: null});
        patch
    }
}
