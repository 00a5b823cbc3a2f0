//! The annotations and labels that we read and write.

use serde::{Deserialize, Serialize};

/// Pod annotation: a [`Matched`], as compact JSON.
pub const MATCHED: &str = "apps.kruise.io/matched-workloadspread";
/// Pod annotation: a ReplicaSet removes the pods with the lowest value first.
pub const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Pod annotation: the [`DELETION_COST`] that we last gave it. Any other is its workload's own.
pub const RANK: &str = "workloadspread.io/rank";
/// Pod annotation: the cost that its workload last gave it, which orders the pods of its subset.
pub const OWN_COST: &str = "workloadspread.io/own-cost";
/// Pod annotation: how often the index of a Job's pod had failed before it.
pub const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
/// Pod annotation: why the pod is where it is, for people.
pub const PLACEMENT: &str = "workloadspread.io/placement";
/// How the [`PLACEMENT`] of a pod begins that joined its subset while it ran.
pub const ADOPTED: &str = "adopted";
/// Pod annotation: a hash of the subset's rules, by which the pod is found after a rename.
pub const SUBSET_HASH: &str = "workloadspread.io/subset-hash";
/// Pod annotation: the spread that keeps this unplaced pod off its closed subsets.
pub const KEPT_OFF: &str = "workloadspread.io/kept-off-by";
/// Pod annotation: the containers that the subset's patch names and that nothing has injected.
pub const AWAITED_CONTAINERS: &str = "workloadspread.io/awaited-containers";
/// Pod annotation: the key of the creating record of a pod that is in no subset, if it has one.
pub const RECORD: &str = "workloadspread.io/record";
/// Pod annotation: the pod that it must run beside, and whose tolerations it was given for that.
pub const FOLLOWS: &str = "workloadspread.io/follows";
/// Lease label: this dry run only asks whether the API server can call the webhook.
pub const PROBE: &str = "workloadspread.io/probe";
/// The name of a probe that the webhook refuses, which proves that there is a webhook.
pub const PROBE_TO_REFUSE: &str = "probe-to-refuse";
/// Pod annotation, holding the pod's UID: its Job no longer tracks it, and it is about to go.
pub const MOVING: &str = "workloadspread.io/moving";
/// Pod annotation, holding its former cost: a Rebalancer has given it the lowest one.
pub const RETIRING: &str = "workloadspread.io/retiring";
/// Pod annotation: a [`Replacement`](crate::objects::Replacement), on a pod that a surge has started.
pub const REPLACES: &str = "workloadspread.io/replaces";
/// Pod annotation: a [`Release`](crate::objects::Release), on a pod that version 0.1.0 took out of its ReplicaSet.
pub const RELEASED: &str = "workloadspread.io/released";
/// Label on what a StatefulGrid makes: the grid's name.
pub const GRID: &str = "workloadspread.io/grid";
/// Label on what a StatefulGrid makes: the unit's name.
pub const UNIT: &str = "workloadspread.io/unit";
/// Label on a unit's StatefulSet: scaling it by hand could lose data, so the chart refuses that.
pub const GUARDED: &str = "workloadspread.io/guarded";
/// Annotation of a unit's StatefulSet: its pods that went drained, for a grid that has lost its status.
pub const DRAINED: &str = "workloadspread.io/drained-pods";
/// Before a ConfigSync's name, in a pod's label for its version and annotation for its history.
pub const CONFIG_PREFIX: &str = "config.workloadspread.io/";
/// With a ConfigSync's name, an annotation of a pod template: when it last asked for a restart.
pub const RESTART_PREFIX: &str = "restart.workloadspread.io/";
/// After a ConfigSync's name, the name of the ConfigMap with its proven version.
pub const PROVEN_SUFFIX: &str = "-proven";
/// Label on that ConfigMap: pods have borne what it holds.
pub const PROVEN: &str = "workloadspread.io/proven";
/// Label on that ConfigMap and on ControllerRevisions: the ConfigSync that they are of.
pub const CONFIG_SYNC: &str = "workloadspread.io/config-sync";
/// Secret label: `true` lets hooks send it.
pub const HOOK_AUTH: &str = "workloadspread.io/hook-auth";
/// Finalizer: a drain is under way, and must be undone first.
pub const DRAIN_FINALIZER: &str = "workloadspread.io/drain";
/// Annotation of a Rebalancer or grid: the hooks that drained its pods, and so undo that.
pub const DRAINED_WITH: &str = "workloadspread.io/drained-with";
/// Pod label: the subset, when its name is a valid label value.
pub const SUBSET: &str = "workloadspread.io/subset";
/// Pod label: the pods that `balanceAcross` counts together, where their owner has no selector.
pub const BALANCED: &str = "workloadspread.io/balanced-with";
/// Label on a generated WorkloadSpread: its SpreadPolicy. On a workload or namespace, [`NO_POLICY`].
pub const POLICY: &str = "workloadspread.io/policy";
pub const NO_POLICY: &str = "none";
/// Annotation of a generated WorkloadSpread: what its SpreadPolicy last gave it, as JSON.
pub const GENERATED: &str = "workloadspread.io/generated";
/// Annotation of a spread or a policy: which switches the plugin set for many objects at once, as JSON.
pub const SWITCHED: &str = "workloadspread.io/switched-with";
/// Annotation of one of our CRDs: `true` lets it be deleted together with its objects.
pub const ALLOW_DELETION: &str = "workloadspread.io/allow-deletion";
/// Pod label: the webhook saw this pod, so the admission policy skips it.
pub const CHECKED: &str = "workloadspread.io/checked";
/// Pod label: `true` holds the pod back until a spread targets its workload.
pub const AWAIT_SPREAD: &str = "workloadspread.io/await-spread";
/// Role annotation: a line `GROUP/KIND/NAME=SPREAD` for each target in its namespace.
pub const TARGETS: &str = "workloadspread.io/targets";
/// Role annotation: a line for each of those spreads that has `type: Fixed` written.
pub const FIXED: &str = "workloadspread.io/fixed";
/// Workload annotation: changed to make its controller retry refused pods at once.
pub const RETRY: &str = "workloadspread.io/retry";
/// WorkloadSpread annotation: `true` keeps a subset's metadata patch off adopted pods.
pub const IGNORE_PATCH_METADATA: &str =
    "workloadspread.kruise.io/ignore-patch-existing-pods-metadata";

/// The spread and subset that a pod belongs to.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
pub struct Matched {
    pub name: String,
    #[serde(default)]
    pub subset: String,
    /// The key of the pod's creating record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
}

impl Matched {
    pub fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok().filter(|matched: &Self| !matched.subset.is_empty())
    }

    pub fn to_annotation(&self) -> String {
        // A struct of strings always serialises.
        serde_json::to_string(self).unwrap_or_default()
    }
}

pub fn is_label_value(value: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    let is_inner = |c: char| edge(c) || matches!(c, '-' | '_' | '.');
    let is_bounded = value.len() <= 63 && value.starts_with(edge) && value.ends_with(edge);
    value.is_empty() || (is_bounded && value.chars().all(is_inner))
}

pub fn is_domain(domain: &str) -> bool {
    let is_bounded =
        |part: &str| !(part.is_empty() || part.starts_with('-') || part.ends_with('-'));
    let is_inner = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.');
    domain.len() <= 253 && domain.split('.').all(is_bounded) && domain.chars().all(is_inner)
}

pub fn is_label_key(key: &str) -> bool {
    let (domain, name) = key.split_once('/').map_or((None, key), |(d, name)| (Some(d), name));
    domain.is_none_or(is_domain) && !name.is_empty() && is_label_value(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_annotation_has_kruises_format() {
        let text = r#"{"name":"web","subset":"a"}"#;
        assert_eq!(Matched::parse(text).unwrap().to_annotation(), text);
        assert_eq!(Matched::parse(r#"{"name":"web","subset":""}"#), None);
        assert_eq!(Matched::parse("web"), None);
    }

    #[test]
    fn label_syntax_follows_kubernetes() {
        assert!(is_label_value("zone_A.1") && is_label_value(""));
        assert!(!is_label_value("on demand") && !is_label_value("-a"));
        assert!(!is_label_value(&"a".repeat(64)));
        assert!(is_label_key("topology.kubernetes.io/zone") && is_label_key("pool"));
        assert!(!is_label_key("") && !is_label_key("a/b/c") && !is_label_key("Example.com/a"));
    }
}
