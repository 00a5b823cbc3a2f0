//! A replacement: a pod that a surge starts beside the pod that it will replace.
//!
//! A replacement is made from the ReplicaSet's template, with the Deployment as its controller. So
//! Services and disruption budgets count it, while the ReplicaSet and the Deployment's status do not.
//! It *joins* when the ReplicaSet becomes its controller. We count it as that ReplicaSet's pod from the
//! start.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Kind, Metadata, Owner, Pod, Target, Workload};
use crate::{
    api::marks,
    json::{containers, items, name, object_at},
};

/// The value of the annotation [`marks::REPLACES`].
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Replacement {
    /// The name of the pod that it replaces.
    pub pod: String,
    pub replica_set: String,
    pub replica_set_uid: String,
    /// The subsets that admission is to pass over, as if they were closed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoids: Vec<String>,
    /// Whether the replacement is meant for only some zones. If it finds no node, its subset is not
    /// closed for that.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_pinned: bool,
    /// The UID of the Deployment that controls the replacement. `None` once the replacement has joined.
    #[serde(skip)]
    pub deployment_uid: Option<String>,
}

impl Replacement {
    /// A mark that cannot be read names no ReplicaSet, so admission refuses its pod.
    pub(super) fn of(pod: &Metadata) -> Option<Self> {
        let mark = serde_json::from_str(pod.annotation(marks::REPLACES)?).unwrap_or_default();
        let deployment = pod.owner().filter(|owner| owner.target.kind == Kind::Deployment);
        Some(Self { deployment_uid: deployment.map(|owner| owner.uid), ..mark })
    }

    pub fn is_waiting(&self) -> bool {
        self.deployment_uid.is_some()
    }

    /// The ReplicaSet that it is to join.
    pub(super) fn owner(&self) -> Owner {
        let target = Target { kind: Kind::ReplicaSet, name: self.replica_set.clone() };
        Owner { target, uid: self.replica_set_uid.clone() }
    }

    /// The pod to create, from its ReplicaSet's `template`.
    pub fn manifest(&self, name: &str, template: &Value, deployment: &Workload) -> Value {
        let Workload { id, uid, .. } = deployment;
        let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": id.name, "uid": uid, "controller": true});
        let given = &template["metadata"];
        let metadata = json!({
            "name": name,
            "generateName": format!("{}-", self.replica_set),
            "labels": given["labels"],
            "annotations": given["annotations"],
            "finalizers": given["finalizers"],
            "ownerReferences": [owner],
        });
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});
        object_at(&mut pod, &["metadata", "annotations"])
            .insert(marks::REPLACES.into(), json!(json!(self).to_string()));
        pod
    }

    /// The patch that makes the replacement join. `None` if it has joined already.
    pub fn join(&self, pod: &Pod) -> Option<Value> {
        Some(reparent(pod, self.deployment_uid.as_ref()?, &self.replica_set, &self.replica_set_uid))
    }

    /// A privilege that a new `pod` has and its `template` lacks, if there is any.
    ///
    /// The API server's own admission has changed the pod already, so the two cannot be compared as a
    /// whole.
    pub fn excess(pod: &Value, template: &Value) -> Option<&'static str> {
        let account = |one: &Value| {
            let name = one["spec"]["serviceAccountName"].as_str().filter(|name| !name.is_empty());
            name.unwrap_or("default").to_owned()
        };
        let gains = |field: &&str| pod["spec"][field] == true && template["spec"][field] != true;
        let is_new_volume = |volume: &Value| {
            ["hostPath", "secret"].iter().any(|source| volume[source].is_object())
                && !items(&template["spec"]["volumes"]).any(|own| own == volume)
        };
        let is_privileged = |container: &&Value| container["securityContext"]["privileged"] == true;
        let is_newly_privileged = |container: &Value| {
            !containers(template).filter(is_privileged).any(|own| name(own) == name(container))
        };
        if account(pod) != account(template) {
            Some("another service account")
        } else if ["hostNetwork", "hostPID", "hostIPC"].iter().any(gains) {
            Some("a namespace of its node")
        } else if items(&pod["spec"]["volumes"]).any(is_new_volume) {
            Some("a further Secret, or a path of its node")
        } else if containers(pod).filter(is_privileged).any(is_newly_privileged) {
            Some("a privileged container")
        } else {
            None
        }
    }
}

/// The patch that gives a pod to a ReplicaSet. It applies only to this version of the pod, so a request
/// that arrives late undoes no later decision.
pub(super) fn reparent(pod: &Pod, from_uid: &str, name: &str, uid: &str) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": uid, "controller": true});
    json!({"metadata": {
        "uid": pod.uid,
        "resourceVersion": pod.version.to_string(),
        "ownerReferences": [owner, {"uid": from_uid, "$patch": "delete"}],
    }})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{merge, objects::Id, testing::owner};

    fn template() -> Value {
        json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "main"}]}})
    }

    fn manifest() -> Value {
        let mark = Replacement {
            pod: "old".into(),
            replica_set: "web-1".into(),
            replica_set_uid: "set".into(),
            ..Replacement::default()
        };
        mark.manifest("new", &template(), &Workload { id: Id::new("ns", "web"), ..owner(1) })
    }

    #[test]
    fn it_counts_as_its_replica_sets_before_and_after_it_joins() {
        let mut manifest = manifest();
        let waiting = Pod::deserialize(&manifest).unwrap();
        assert_eq!(waiting.replaces().unwrap().pod, "old");
        merge::apply(&mut manifest, &waiting.replaces().unwrap().join(&waiting).unwrap()).unwrap();
        let joined = Pod::deserialize(&manifest).unwrap();
        assert!(waiting.is_owned_by("set") && joined.is_owned_by("set"));
        assert_eq!(joined.replaces(), None);
        assert_eq!(manifest["metadata"]["ownerReferences"].as_array().unwrap().len(), 1);
    }

    #[test]
    fn it_may_do_no_more_than_its_template() {
        let token = json!({"name": "kube-api-access-1", "projected": {}});
        let root = json!({"name": "main", "securityContext": {"privileged": true}});
        for (spec, expected) in [
            (json!({"serviceAccountName": "default", "volumes": [token]}), None),
            (json!({"serviceAccountName": "admin"}), Some("another service account")),
            (json!({"hostPID": true}), Some("a namespace of its node")),
            (json!({"containers": [root]}), Some("a privileged container")),
            (
                json!({"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}),
                Some("a further Secret, or a path of its node"),
            ),
        ] {
            let mut pod = manifest();
            merge::apply(&mut pod, &json!({"spec": spec})).unwrap();
            assert_eq!(Replacement::excess(&pod, &template()), expected);
            assert_eq!(Replacement::excess(&pod, &pod), None);
        }
    }
}
