//! The namespaces in which Kubernetes and the big platforms run their own pods.

use crate::objects::Labels;

const NAME: &str = "kubernetes.io/metadata.name";
const NAMES: [&str; 13] = [
    "amazon-cloudwatch",
    "amazon-guardduty",
    "aws-observability",
    "config-management-monitoring",
    "config-management-system",
    "gke-connect",
    "gke-gmp-system",
    "gke-mcs",
    "gke-system",
    "gmp-public",
    "gmp-system",
    "kube-system",
    "openshift",
];
const PREFIXES: [&str; 2] = ["gke-managed-", "openshift-"];
const LABELS: [&str; 2] = ["kubernetes.azure.com/managedby", "openshift.io/run-level"];

/// Whether a namespace with these labels is a platform's.
pub(super) fn owns(labels: &Labels) -> bool {
    let name = labels.get(NAME).map_or("", String::as_str);
    NAMES.contains(&name)
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || LABELS.iter().any(|key| labels.contains_key(*key))
}
