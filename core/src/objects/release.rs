//! A pod that is out of its ReplicaSet for a while, so that a replacement is made while it still runs.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Kind, Metadata, Pod, Workload};
use crate::api::marks;

/// The label that a Deployment's ReplicaSet selects by, and its Services do not.
const HASH: &str = "pod-template-hash";

/// What [`marks::RELEASED`] holds: all that it takes to put the pod back, for whoever finds it.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    /// The pod's, since a copy of it was never released.
    pub uid: String,
    pub hash: String,
    pub replica_set: String,
    pub replica_set_uid: String,
    pub deployment_uid: String,
}

impl Release {
    /// Unless something else has adopted the pod since.
    pub(super) fn of(pod: &Metadata) -> Option<Self> {
        let release: Self = serde_json::from_str(pod.annotation(marks::RELEASED)?).ok()?;
        let is_out =
            !pod.is_owned() || pod.owner().is_some_and(|owner| owner.uid == release.deployment_uid);
        (release.uid == pod.uid && is_out).then_some(release)
    }

    /// The patch that takes a pod out. The Deployment becomes its controller, and ignores it. So the pod
    /// still goes with its workload, and `kubectl drain` takes it. `None` for a pod that no ReplicaSet
    /// holds by that label.
    pub fn begin(pod: &Pod, deployment: &Workload) -> Option<Value> {
        let set = pod.owner.as_ref().filter(|owner| owner.target.kind == Kind::ReplicaSet)?;
        let release = Self {
            uid: pod.uid.clone(),
            hash: pod.labels.get(HASH)?.clone(),
            replica_set: set.target.name.clone(),
            replica_set_uid: set.uid.clone(),
            deployment_uid: deployment.uid.clone(),
        };
        let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": deployment.id.name, "uid": deployment.uid, "controller": true});
        Some(patch(pod, [Value::Null, json!(json!(release).to_string())], owner, &set.uid))
    }

    /// The patch that puts it back. Its ReplicaSet then has a pod too many, and removes one. If that
    /// is gone, the garbage collector removes this one.
    pub fn end(&self, pod: &Pod) -> Value {
        let (name, uid) = (&self.replica_set, &self.replica_set_uid);
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": uid, "controller": true});
        patch(pod, [json!(self.hash), Value::Null], owner, &self.deployment_uid)
    }
}

/// As of the pod's version, so that a request which arrives late undoes no later one.
fn patch(pod: &Pod, [hash, release]: [Value; 2], owner: Value, former_owner: &str) -> Value {
    json!({"metadata": {
        "uid": pod.uid,
        "resourceVersion": pod.version.to_string(),
        "labels": {HASH: hash},
        "annotations": {marks::RELEASED: release},
        "ownerReferences": [owner, {"uid": former_owner, "$patch": "delete"}],
    }})
}
