//! The reasons of a WorkloadSpread's three conditions.

use crate::condition::{BALANCED, NODES_MATCHED, READY, Unreached, reasons};

reasons! {
    /// Why a WorkloadSpread does or does not place new pods.
    pub enum SpreadReason for READY {
        /// New pods are placed. The message names any subset that is closed by hand or whose pods wait
        /// for a node, and has any warnings about patches.
        Placing,
        /// The spread is paused, so new pods start unplaced. `kubectl spread resume` ends the pause.
        Paused,
        /// The spec is invalid, so the spread places nothing. The message names the field to correct.
        InvalidSpec,
        /// The target's kind is not on the allow-list, so the spread places nothing. Check its
        /// spelling, or add it to the chart's `customWorkloads`.
        KindNotAllowed,
        /// Another spread has the same target, so this spread places nothing. Delete one of the two.
        DuplicateTarget,
        /// The target does not exist. `Ready` is true, because the spread will place the target's pods
        /// as soon as it is created. If the target should exist, correct `targetRef`.
        TargetNotFound,
        /// The controller may not read the target's kind, or a kind between the target and its pods.
        /// Grant that right, as the chart's `customWorkloads` does.
        TargetUnreadable,
        /// A subset's patch would get the target's pods refused. The message names the patch to correct.
        InvalidPatch,
        /// A path to the target's size does not lead to a number. Correct `replicasPathList`, or the
        /// allow-list's `replicasPath`.
        InvalidReplicasPath,
        /// The target's selector rules out the label `workloadspread.io/checked`, which every placed
        /// pod needs. Change the selector.
        InvalidSelector,
        /// The spread places no pod, because the pods that it selects are controlled by a pod, or by a
        /// workload that makes no pods itself. Target the workload that makes the pods.
        NoPodsReached,
        /// The webhook's configuration leaves this namespace out. The message names the setting. Change the
        /// chart's `skipNamespaces`, or delete the spread.
        NamespaceSkipped,
        /// The API server cannot call the webhook, or has no configuration for it. Check the webhook's
        /// pods, and the network between the API server and them.
        WebhookUnreachable,
        /// An owner has gained no pod for 4 s, and the API server refuses its pods. The message quotes the
        /// refusal. A custom kind that reports nothing is noticed once an admitted pod's record expires.
        /// Mend what it names, such as a quota.
        PodsRefused,
        /// A subset can never hold a pod of the target, whatever nodes are added. The message names the
        /// rules that contradict each other. Change one of them.
        SubsetCannotFit,
        /// A pod has waited for longer than `controller.nodeWaitSeconds` in a subset that no node
        /// matches. Check the subset's terms, or add a node.
        NoMatchingNode,
        /// A pod has waited for longer than `controller.nodeWaitSeconds` in a subset whose nodes are
        /// all down. Repair a node, or add one.
        NoUsableNode,
        /// A pod has waited for longer than `controller.nodeWaitSeconds`, unplaced or in a subset whose
        /// nodes are full. The message quotes the scheduler. Add nodes, or make the pod smaller.
        PodsUnschedulable,
    }
}

reasons! {
    /// Why the pods of a WorkloadSpread do or do not run where it declares.
    pub enum BalanceReason for BALANCED {
        /// Every revision has its pods, and they run where the spread declares.
        InShape,
        /// The spread is paused, so new pods start unplaced.
        Paused,
        /// The spread is not in force, because its spec is invalid. See `Ready`.
        InvalidSpec,
        /// The spread is not in force, because the target's kind is not on the allow-list. See `Ready`.
        KindNotAllowed,
        /// The spread is not in force, because another spread has the same target. See `Ready`.
        DuplicateTarget,
        /// The target does not exist. See `Ready`.
        TargetNotFound,
        /// The controller may not read the target's kinds. See `Ready`.
        TargetUnreadable,
        /// The `targetFilter` selects none of the target's pods, or only pods that a spread leaves alone.
        /// Correct the selector, or the target.
        NoPodsReached,
        /// Pods are on a node that is down or gone. The message names them. Kubernetes replaces them after
        /// five minutes. Delete them to have that happen sooner.
        NodesNotReady,
        /// Pods are in no subset. Add nodes or raise a cap, and restart the workload.
        PodsUnplaced,
        /// Pods are on a node that their subset does not allow. Restart the workload, or add a Rebalancer.
        PodsMisplaced,
        /// Pods have not started yet. The message names them. If that lasts, `kubectl spread status` says
        /// what they wait for.
        PodsPending,
        /// The target is on its way to another size or revision. Wait for it.
        Scaling,
        /// Pods are in a named fallback of their subset. They fell back, or that fallback's share was
        /// lowered afterwards. A Rebalancer can move them.
        PodsFellBack,
        /// Deletion costs are being repaired, as after an edit. A scale-in now may miss the shape. Wait a
        /// few seconds.
        RanksOutdated,
        /// Pods are in another subset than the shape has them in. The message says whether replacing
        /// them would help.
        ShapeDrifted,
        /// Under `balanceAcross`, two zones or other domains differ by more than `maxSkew` pods, and the
        /// emptier has a usable node for a pod of the fuller. Add a Rebalancer, or restart the workload.
        DomainsUneven,
    }
}

reasons! {
    /// Why every subset has a node that would take a pod of the target, or why some subset has none.
    pub enum NodesReason for NODES_MATCHED {
        /// Every subset has a node that would take a pod, if the node has room.
        NodesFound,
        /// No node matches a subset. That is normal for a pool that is scaled to zero. Otherwise check
        /// the subset's terms, or add a node.
        NoMatchingNode,
        /// The nodes that match a subset are all down. Repair a node, or add one.
        NoUsableNode,
        /// A subset can never hold a pod of the target, whatever nodes are added. The message names the
        /// rules that contradict each other. Change one of them.
        SubsetCannotFit,
    }
}

impl From<Unreached> for SpreadReason {
    fn from(reason: Unreached) -> Self {
        match reason {
            Unreached::WebhookUnreachable => Self::WebhookUnreachable,
            Unreached::NamespaceSkipped => Self::NamespaceSkipped,
        }
    }
}

impl From<NodesReason> for SpreadReason {
    fn from(reason: NodesReason) -> Self {
        match reason {
            NodesReason::NodesFound => Self::Placing,
            NodesReason::NoMatchingNode => Self::NoMatchingNode,
            NodesReason::NoUsableNode => Self::NoUsableNode,
            NodesReason::SubsetCannotFit => Self::SubsetCannotFit,
        }
    }
}
