//! The reasons of a SpreadPolicy's conditions, and of the entries in its `status.problems`.

use crate::condition::{READY, Unreached, WORKLOADS_READY, reasons};

/// These reasons are listed for single workloads, and are no condition of the policy.
const PROBLEMS: &str = "status.problems";

reasons! {
    /// Why a SpreadPolicy is `Ready`, or is not.
    pub enum PolicyReason for READY {
        /// Every spread of the policy is up to date and counted. `WorkloadsReady` says whether they all work.
        Enforcing,
        /// Every spread of the policy is up to date and paused, so new pods start unplaced.
        Paused,
        /// The policy has `mode: Audit`. It keeps no spreads, and its status says what it would cover.
        Auditing,
        /// A change is on its way to some namespaces or workloads. If that lasts for minutes, check the
        /// controller.
        Progressing,
        /// No spread of the policy can be written. The API server refuses them, or stores another spec,
        /// as Kruise's CRD does. `status.problems` says which.
        SpreadsNotWritten,
        /// The policy has `rebalance`, and Rebalancers are not served. Set the chart's
        /// `rebalancer.enabled`.
        RebalancerDisabled,
        /// The policy covers no workload, and skips at least one. `status.problems` says why. Mend what it
        /// names, or correct the selectors.
        AllSkipped,
        /// New pods do not reach the webhook. Check the webhook's pods, and the network between the
        /// API server and them.
        WebhookUnreachable,
        /// A namespace that the policy selects cannot be read. The message names the namespace, and quotes
        /// the API server's answer. Check the controller's rights.
        ReconcileFailed,
    }
}

reasons! {
    /// Whether the workloads that a SpreadPolicy covers are well. This is no part of `Ready`, because one
    /// team's trouble would then fail each upgrade of the chart that holds the policy.
    pub enum WorkloadsReason for WORKLOADS_READY {
        /// No spread or Rebalancer of the policy has failed.
        NoFailures,
        /// The API server refuses some of the policy's spreads or Rebalancers, as under a quota.
        /// `status.problems` says which.
        SpreadsNotWritten,
        /// Some of the policy's spreads are not `Ready`. `status.problems` says why.
        SpreadsNotReady,
        /// Some of the policy's Rebalancers are not `Ready`. `status.problems` says why.
        RebalancersNotReady,
    }
}

reasons! {
    /// Why a SpreadPolicy gives no spread to a workload that it wins.
    pub enum SkipReason for PROBLEMS {
        /// A subset contradicts the pod's own rules, whatever nodes there are. Change either, or give
        /// the workload a spread of its own.
        SubsetCannotFit,
        /// A subset's patch cannot work with the pod template, changes one of its labels, or names a
        /// ServiceAccount, PriorityClass or RuntimeClass that does not exist. Correct the patch, or create
        /// what it names.
        InvalidPatch,
        /// The workload's selector rules out the label `workloadspread.io/checked`, which every placed pod
        /// needs. Change the selector.
        InvalidSelector,
        /// The workload's pods must run beside other pods, and a subset has a required term. They follow
        /// those pods instead, unless the workload gets a spread of its own.
        PodAffinity,
        /// The subsets' terms would defeat or block a `DoNotSchedule` constraint, be it the pod template's
        /// or that of `balanceAcross`. Make the constraint `ScheduleAnyway`, or give the workload a spread
        /// of its own.
        TopologyConflict,
        /// The policy's selector names a namespace whose pods admission never sees. The message names
        /// the setting that leaves the namespace out.
        NamespaceSkipped,
        /// No MutatingWebhookConfiguration of ours is known, so admission may never see the
        /// namespace's pods. Check that the chart is installed whole.
        WebhookUnreachable,
        /// The Rollout's `workloadRef` names no Deployment, ReplicaSet or PodTemplate that exists, so its
        /// pods cannot be judged. Correct `workloadRef`.
        TemplateNotFound,
        /// Another spread has the name that the generated spread would get. Rename or delete it.
        NameTaken,
        /// The policy is `Fixed`. When it first selected the workload, the nodes of a subset did not meet
        /// the pod's selectors or affinity, or had a lasting taint that the pod does not tolerate. Add such
        /// nodes, and have the workload judged again.
        NoMatchingNode,
        /// The policy is `Fixed`. When it first selected the workload, the nodes of a subset had too few
        /// processors, devices or memory for one pod. Add larger nodes, and have the workload judged again.
        NodesTooSmall,
    }
}

reasons! {
    /// Why a workload lacks the spread or the Rebalancer that a SpreadPolicy wants for it.
    pub enum WriteReason for PROBLEMS {
        /// The API server refused or failed the write, as it does under a quota. The message quotes its
        /// answer, and the write is retried. Raise the quota, or mend what the answer names.
        WriteFailed,
        /// The spread was stored with another spec than the policy wrote. Kruise's CRD drops our
        /// fields, so install the chart's CRD.
        SpecAltered,
    }
}

reasons! {
    /// What the team of a workload should hear. None of these makes the SpreadPolicy unready.
    pub enum NoticeReason for PROBLEMS {
        /// `workloadspread.io/interruptible` is written on the workload itself, or as a label, where it is
        /// ignored. Make it an annotation of the pod template.
        MisplacedMark,
        /// An annotation that overrides a subset's limits is wrong, not allowed or in the wrong place. It
        /// is ignored, and the workload keeps its spread. Correct it as the message says.
        InvalidOverride,
        /// The label `workloadspread.io/policy` of a workload or a namespace has another value than `none`,
        /// or is in the wrong place. It is ignored. Correct it, or remove it.
        InvalidPolicyLabel,
        /// Each run of a CronJob has so few pods that none reaches spot, as under another subset's
        /// `minReplicas`. If they should, override that subset's limits.
        SubsetNeverReached,
    }
}

impl NoticeReason {
    /// Whether someone wrote a setting that has no effect, as opposed to one that may be intended.
    pub fn is_mistake(self) -> bool {
        self != Self::SubsetNeverReached
    }
}

impl From<Unreached> for SkipReason {
    fn from(reason: Unreached) -> Self {
        match reason {
            Unreached::WebhookUnreachable => Self::WebhookUnreachable,
            Unreached::NamespaceSkipped => Self::NamespaceSkipped,
        }
    }
}
