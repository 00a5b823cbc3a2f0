//! Removing what a test has left. Its failing hooks and pending pods would be retried for as long as
//! the sandbox runs, at the expense of every later test.
//!
//! Deleting the namespace would be simpler, but that takes Kubernetes seconds and a hundred requests.

use std::collections::BTreeSet;

use serde_json::json;

use super::{Cluster, product::NAMESPACE};
use crate::eventually;

const POLICIES: &str = "/apis/workloadspread.io/v1alpha1/spreadpolicies";
const NODES: &str = "/api/v1/nodes";

const OUR_KINDS: [(&str, &str); 4] = [
    ("/apis/workloadspread.io/v1alpha1", "rebalancers"),
    ("/apis/workloadspread.io/v1alpha1", "statefulgrids"),
    ("/apis/workloadspread.io/v1alpha1", "configsyncs"),
    ("/apis/apps.kruise.io/v1alpha1", "workloadspreads"),
];

/// Owners come before what they make.
const WORKLOADS: [(&str, &str); 6] = [
    ("/apis/batch/v1", "cronjobs"),
    ("/apis/batch/v1", "jobs"),
    ("/apis/apps/v1", "deployments"),
    ("/apis/apps/v1", "replicasets"),
    ("/apis/apps/v1", "statefulsets"),
    ("/api/v1", "pods"),
];

impl Cluster {
    /// Deletes a namespace's objects of our kinds, and the policy and the nodes that are named after it.
    /// Its workloads stay, since pods cost more to delete than to keep.
    pub fn clear_namespace(&self, namespace: &str) {
        self.delete_at_once(&format!("{POLICIES}/{namespace}"));
        for (group, plural) in OUR_KINDS {
            self.delete_at_once(&format!("{group}/namespaces/{namespace}/{plural}"));
        }
        for node in self.api.list(&format!("{NODES}?resourceVersion=0")) {
            let name = node["metadata"]["name"].as_str().unwrap();
            if name.contains(namespace) {
                self.delete_at_once(&format!("{NODES}/{name}"));
            }
        }
    }

    /// Deletes every object of our kinds and every workload but the release's, and leaves the usual
    /// three nodes as new.
    pub fn clear(&self) {
        self.delete_at_once(POLICIES);
        for (group, plural) in OUR_KINDS.into_iter().chain(WORKLOADS) {
            let others =
                format!("{group}/{plural}?fieldSelector=metadata.namespace!%3D{NAMESPACE}");
            eventually(&format!("the {plural} to go"), || {
                let left = self.api.list(&others);
                let namespaces =
                    left.iter().filter_map(|one| one["metadata"]["namespace"].as_str());
                for namespace in BTreeSet::from_iter(namespaces) {
                    self.delete_at_once(&format!("{group}/namespaces/{namespace}/{plural}"));
                }
                left.first().map_or(Ok(()), |one| Err(one.to_string()))
            });
        }
        self.delete_at_once(NODES);
        self.add_usual_nodes();
    }

    /// Deletes an object or a collection, whatever its finalizers. It need not exist.
    fn delete_at_once(&self, path: &str) {
        let at_once = format!("{path}?gracePeriodSeconds=0&propagationPolicy=Background");
        let Ok(deleted) = self.api.delete(&at_once) else { return };
        for object in deleted["items"].as_array().into_iter().flatten() {
            if object["metadata"]["finalizers"].is_array() {
                let path = format!("{path}/{}", object["metadata"]["name"].as_str().unwrap());
                let _ = self.api.patch(&path, &json!({"metadata": {"finalizers": null}}));
            }
        }
    }
}
