//! The annotations and labels that we read and write.
//!
//! Pods outlive upgrades, so what any release wrote on a pod must stay readable. Every mark below has
//! a reader. These marks on pods could still go, or be written less often:
//!
//! | Mark | Can go |
//! |---|---|
//! | [`DETACHED`] | Nothing writes it any more. Its reader must stay, since a pod that version 0.1.0 detached would otherwise run outside its ReplicaSet for ever |
//! | [`RECORD`], [`KEPT_OFF`] | Both could become fields of a [`MATCHED`] without a subset. That annotation has Kruise's format, and the chart takes it as the sign of a placed pod |
//! | [`CHECKED`], on a pod that no spread places | Only a few such pods get it: see [`label`](crate::outage::label) |
//!
//! [`MOVING`], [`RETIRING`] and [`REPLACES`] are on a pod only around a move. They record a step that
//! a new leader must finish or undo.

use serde::{Deserialize, Serialize};

// Where a pod was placed

/// Pod annotation: a [`Matched`], as compact JSON.
pub const MATCHED: &str = "apps.kruise.io/matched-workloadspread";
/// Pod label: the pod's subset, if the subset's name is a valid label value.
pub const SUBSET: &str = "workloadspread.io/subset";
/// Pod annotation: a hash of the rules that the pod was given. It finds the pod's subset after a
/// rename, and tells when the rules are out of date.
pub const SUBSET_HASH: &str = "workloadspread.io/subset-hash";
/// Pod annotation: why the pod is where it is, for people.
pub const PLACEMENT: &str = "workloadspread.io/placement";
/// The first word of the [`PLACEMENT`] of a pod that was taken into its subset while it ran.
pub const ADOPTED: &str = "adopted";
/// Pod annotation: the key of the pod's creating record, if the pod is in no subset and has a record.
pub const RECORD: &str = "workloadspread.io/record";
/// Pod annotation: the spread that keeps this unplaced pod off the nodes of closed or interruptible subsets.
pub const KEPT_OFF: &str = "workloadspread.io/kept-off-by";
/// Pod annotation: the containers that the subset's patch names and that no webhook has injected.
pub const AWAITED_CONTAINERS: &str = "workloadspread.io/awaited-containers";
/// Pod label: groups the pods that `balanceAcross` counts together, if their owner has no selector.
pub const BALANCED: &str = "workloadspread.io/balanced-with";
/// Pod annotation: the pod was given a hard constraint, so that an autoscaler adds a node in the right zone.
pub const BALANCE_REQUIRED: &str = "workloadspread.io/balance-required";
/// Pod annotation: the pod beside which this pod must run, and whose tolerations it was given.
pub const FOLLOWS: &str = "workloadspread.io/follows";
/// Pod annotation, written by users: `true` or `false` overrules our judgement of whether the pod may
/// go to an interruptible subset.
pub const INTERRUPTIBLE: &str = "workloadspread.io/interruptible";

// The order of a scale-in

/// Pod annotation: a ReplicaSet removes the pods with the lowest value first.
pub const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Pod annotation: the [`DELETION_COST`] that we last gave the pod. A cost that differs from it was
/// set by the pod's workload.
pub const RANK: &str = "workloadspread.io/rank";
/// Pod annotation: the cost that the workload last gave the pod. It orders the pods of one subset.
pub const OWN_COST: &str = "workloadspread.io/own-cost";

// Moving a pod

/// Pod annotation, holding the pod's UID: its Job no longer tracks the pod, which we will delete.
pub const MOVING: &str = "workloadspread.io/moving";
/// Pod annotation, written by the Job controller: how often the pod's index had failed before it.
pub(crate) const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
/// Pod annotation, holding the pod's former cost: a Rebalancer has given the pod the lowest cost.
pub const RETIRING: &str = "workloadspread.io/retiring";
/// Pod annotation: a [`Replacement`](crate::objects::Replacement), on a pod that a surge has started.
pub const REPLACES: &str = "workloadspread.io/replaces";
/// Pod annotation: version 0.1.0 detached the pod from its ReplicaSet. The value says how to put it back.
pub const DETACHED: &str = "workloadspread.io/released";

// An outage of the webhook

/// Pod label: the webhook saw this pod, so the admission policies skip it.
pub const CHECKED: &str = "workloadspread.io/checked";
/// Pod label, written by users: with `true`, the pod is refused until a spread targets its workload.
pub const AWAIT_SPREAD: &str = "workloadspread.io/await-spread";
/// Role label: the name of the admission policy's binding whose targets the Role lists.
pub const HOLD: &str = "workloadspread.io/hold";
/// Role annotation: a line `GROUP/KIND/NAME=SPREAD` for each target that the Role lists.
pub(crate) const TARGETS: &str = "workloadspread.io/targets";
/// Role annotation: a line with the name of each spread there that has `type: Fixed` written.
pub(crate) const FIXED: &str = "workloadspread.io/fixed";
/// Workload annotation: we change it to make the workload's controller retry refused pods at once.
pub const RETRY: &str = "workloadspread.io/retry";
/// Lease label: this dry run only asks whether the API server can call the webhook.
pub const PROBE: &str = "workloadspread.io/probe";
/// The name of a probe that the webhook refuses. Only a refusal proves that the webhook was called.
pub const PROBE_TO_REFUSE: &str = "probe-to-refuse";

// Spreads and policies

/// Label on a generated WorkloadSpread: its SpreadPolicy. On a workload or namespace, [`NO_POLICY`].
pub const POLICY: &str = "workloadspread.io/policy";
/// The value of [`POLICY`] by which a workload or a namespace opts out of every policy.
pub(crate) const NO_POLICY: &str = "none";
/// Followed by a subset's name, this is an annotation of a workload, written by users: the subset's
/// `maxReplicas` in the workload's generated spread.
pub const MAX_REPLICAS_PREFIX: &str = "max-replicas.workloadspread.io/";
/// The same for the subset's `minReplicas`.
pub const MIN_REPLICAS_PREFIX: &str = "min-replicas.workloadspread.io/";
/// Annotation of a generated WorkloadSpread: what its SpreadPolicy last gave it, as JSON.
pub const GENERATED: &str = "workloadspread.io/generated";
/// Annotation of a spread or a policy: which switches the plugin set for many objects at once, as JSON.
pub const SWITCHED: &str = "workloadspread.io/switched-with";
/// WorkloadSpread annotation: `true` keeps a subset's metadata patch off adopted pods.
pub(crate) const IGNORE_PATCH_METADATA: &str =
    "workloadspread.kruise.io/ignore-patch-existing-pods-metadata";
/// Annotation of one of our CRDs: `true` lets it be deleted together with its objects.
pub const ALLOW_DELETION: &str = "workloadspread.io/allow-deletion";

// Hooks and drains

/// Secret label: `true` lets hooks send the Secret's values.
pub const HOOK_AUTH: &str = "workloadspread.io/hook-auth";
/// Finalizer: a drain is under way, and must be undone before the object goes.
pub const DRAIN_FINALIZER: &str = "workloadspread.io/drain";
/// Annotation of a Rebalancer or a grid: the hooks that drained its pods. The same hooks undo the
/// drains, even if the spec has changed since.
pub const DRAINED_WITH: &str = "workloadspread.io/drained-with";

// StatefulGrids

/// Label on what a StatefulGrid makes: the grid's name.
pub const GRID: &str = "workloadspread.io/grid";
/// Label on what a StatefulGrid makes: the unit's name.
pub const UNIT: &str = "workloadspread.io/unit";
/// Label on a unit's StatefulSet: scaling it by hand could lose data, so the chart refuses that.
pub const GUARDED: &str = "workloadspread.io/guarded";
/// Annotation of a unit's StatefulSet: the pods that were drained before they were removed. A grid
/// that has lost its status learns them from here.
pub(crate) const DRAINED: &str = "workloadspread.io/drained-pods";

// ConfigSyncs

/// Followed by a ConfigSync's name, this is a pod's annotation with its version of the configuration
/// and its history. Version 0.1.0 also wrote a label with this key.
pub(crate) const CONFIG_PREFIX: &str = "config.workloadspread.io/";
/// Followed by a ConfigSync's name, this is an annotation of a pod template: when the ConfigSync last
/// asked for a restart.
pub(crate) const RESTART_PREFIX: &str = "restart.workloadspread.io/";
/// A ConfigSync's name followed by this is the name of the ConfigMap that holds its proven version.
pub(crate) const PROVEN_SUFFIX: &str = "-proven";
/// Label on the ConfigMap with a proven version: pods have run well with its contents.
pub(crate) const PROVEN: &str = "workloadspread.io/proven";
/// Label on that ConfigMap and on ControllerRevisions: the ConfigSync that they belong to.
pub const CONFIG_SYNC: &str = "workloadspread.io/config-sync";

/// The spread and subset that a pod belongs to.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
pub struct Matched {
    pub name: String,
    #[serde(default)]
    pub subset: String,
    /// The key of the pod's creating record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<Box<str>>,
}

impl Matched {
    pub fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok().filter(|matched: &Self| !matched.subset.is_empty())
    }

    pub(crate) fn to_annotation(&self) -> String {
        // A struct of strings always serialises.
        serde_json::to_string(self).unwrap_or_default()
    }
}

pub(crate) fn is_label_value(value: &str) -> bool {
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

pub(crate) fn is_label_key(key: &str) -> bool {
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
