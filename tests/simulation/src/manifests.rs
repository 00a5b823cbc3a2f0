//! The manifests of the objects that the model of Kubernetes makes.

use serde_json::{Value, json};
use spread_core::objects::{Kind, Node, Owner, Phase, Pod, Workload};

use crate::owners::app_name;

pub fn with(mut manifest: Value, patch: Value) -> Value {
    json_patch::merge(&mut manifest, &patch);
    manifest
}

/// An object of one of our own kinds.
pub fn own(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name});
    json!({"apiVersion": "workloadspread.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
}

/// Each pod takes one processor.
pub fn pod_spec() -> Value {
    json!({"containers": [{"name": "main", "image": "app", "resources": {"requests": {"cpu": "1"}}}]})
}

/// A pod as its owner sends it.
pub fn new_pod(pod: &Pod) -> Value {
    let owners = [reference(pod.owner.as_deref().unwrap())];
    let metadata = json!({"namespace": "ns", "name": pod.id.name, "uid": pod.uid, "labels": pod.labels.to_map(), "ownerReferences": owners});
    json!({"metadata": metadata, "spec": pod_spec()})
}

/// Writes into a pod's manifest what the API server, the scheduler and the kubelet set.
pub fn update_pod(manifest: &mut Value, pod: &Pod) {
    manifest["metadata"]["creationTimestamp"] = json!(pod.created);
    if let Some(end) = pod.gone_by {
        manifest["metadata"]["deletionTimestamp"] = json!(end);
    }
    if let Some(node) = &pod.node {
        manifest["spec"]["nodeName"] = json!(node);
    }
    let ready = pod
        .ready_since
        .map(|at| json!({"type": "Ready", "status": "True", "lastTransitionTime": at}));
    let unscheduled = pod.unschedulable.as_ref().map(|why| {
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": why})
    });
    let phase = match pod.phase {
        Phase::Finished => "Failed".into(),
        phase => format!("{phase:?}"),
    };
    manifest["status"] = json!({
        "phase": phase,
        "podIP": "192.0.2.1",
        "conditions": Vec::from_iter(ready.into_iter().chain(unscheduled)),
        "containerStatuses": [{"name": "main", "restartCount": pod.restarts}],
    });
}

pub fn workload(kind: &Kind, workload: &Workload) -> Value {
    let Workload { id, uid, generation, size, settled, .. } = workload;
    let mut labels = json!({"app": app_name(workload)});
    if *kind == Kind::ReplicaSet {
        labels["pod-template-hash"] = json!(workload.revision);
    }
    let failure = json!({"type": "ReplicaFailure", "status": "True", "message": "refused"});
    json!({
        "apiVersion": format!("{}/v1", kind.group()),
        "kind": kind.name(),
        "metadata": {
            "namespace": "ns", "name": id.name, "uid": uid, "generation": generation,
            "creationTimestamp": workload.created,
            "annotations": {"deployment.kubernetes.io/revision": workload.rollout.to_string()},
            "ownerReferences": Vec::from_iter(workload.owner.iter().map(reference)),
        },
        "spec": {
            if *kind == Kind::Job { "parallelism" } else { "replicas" }: size,
            "selector": {"matchLabels": labels},
            "strategy": {"rollingUpdate": {"maxSurge": workload.max_surge}},
            "template": {"metadata": {"labels": labels}, "spec": pod_spec()},
        },
        "status": {
            "observedGeneration": generation - i64::from(!settled),
            "replicas": workload.counted,
            "conditions": Vec::from_iter(workload.failing.then_some(failure)),
        },
    })
}

pub fn node(node: &Node) -> Value {
    let allocatable =
        Value::from_iter(node.allocatable.iter().map(|(name, has)| (&**name, has.to_string())));
    let status =
        json!({"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]});
    json!({"metadata": {"name": node.id.name, "labels": node.labels}, "spec": {"taints": node.taints}, "status": status})
}

fn reference(Owner { target, uid }: &Owner) -> Value {
    let api_version = format!("{}/v1", target.kind.group());
    json!({"apiVersion": api_version, "kind": target.kind.name(), "name": target.name, "uid": uid, "controller": true})
}
