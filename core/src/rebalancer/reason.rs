//! The reasons of a Rebalancer's `Ready` condition.

use super::RebalancerPhase;
use crate::condition::{DrainTrouble, READY, Unreached, Verdict, reasons};

/// What a Rebalancer's `Ready` condition says.
pub type Ready = Verdict<RebalancerReason>;

reasons! {
    /// What a Rebalancer is doing, what it waits for, or what stops it.
    pub enum RebalancerReason for READY {
        /// No pod has to move.
        InShape,
        /// The handover has removed the last pod of `from`. This is final: scaling `from` up again is
        /// taken for a rollback.
        Completed,
        /// Pods are being moved. The message names the first, and what its move waits for.
        Moving,
        /// A replacement is starting for a pod that is being evicted, or whose node has given notice.
        Evacuating,
        /// The Rebalancer is paused or being deleted, and starts no move.
        Paused,
        /// The next move starts once the workload has not changed for `minReadySeconds`.
        AwaitingCalm,
        /// Other Rebalancers are using all the moves that the chart's `rebalancer.maxMoves` allows.
        /// This one waits for its turn.
        AwaitingBudget,
        /// A surge's extra pod has made the HorizontalPodAutoscaler scale up, and another would too.
        /// Wait for the load to change, or use the strategy `Evict`.
        AwaitingAutoscaler,
        /// None of the `windows` is open. The message says when the next opens.
        OutsideWindow,
        /// The WorkloadSpread is paused. Moves go on when it is resumed.
        SpreadPaused,
        /// The workload is scaling, or its pods are still being created, counted or put back to work.
        WorkloadChanging,
        /// The workload has pods of several revisions. Moves go on when the rollout has ended.
        RolloutInProgress,
        /// Too many pods are unready or without a node. The message names them, or their subset.
        PodsUnavailable,
        /// The subset that lacks pods is closed. Moves go on when it reopens.
        DestinationClosed,
        /// The handover's `to` does not have all its pods, ready and of one revision, or one of them
        /// is still drained from an earlier handover.
        DestinationUnavailable,
        /// The subset that lacks pods has no node that the pod could use. Add a node, or repair one.
        NoUsableNode,
        /// Every subset is at its cap, so the pods that are out of place have nowhere to go. Raise a cap.
        NoRoom,
        /// A disruption budget, or another webhook, refuses the eviction of the pod that would move next.
        /// The message quotes the refusal. Loosen the budget, or wait.
        DisruptionBudget,
        /// The last move did no good. The message says why, and when the next may start.
        BackingOff,
        /// There are pods to move, and nothing has progressed for `controller.nodeWaitSeconds` plus
        /// `minReadySeconds`. The message says what the Rebalancer waits for. Mend that, or pause the
        /// Rebalancer.
        Stalled,
        /// A pod is wanted off its node, and no replacement is starting for it now. The message says why
        /// the last one failed. Mend that, or the eviction passes at the timeout.
        EvacuationFailed,
        /// A step of the drain hook keeps failing. The message names the pod and the step. Mend the step or
        /// the pod, or pause the Rebalancer.
        HookFailed,
        /// A drain has outlasted the hook's timeout. The pod is kept, and the hook is called again. Raise
        /// the hook's `timeoutSeconds`.
        DrainTimedOut,
        /// The pods that are out of place may not be moved, or moves to another zone keep doing no good.
        /// The message says why. Restart the workload to move them. `Ready` stays true for a Rebalancer of
        /// your own that evacuates.
        PodsLeftAlone,
        /// The workload cannot have an extra pod. Change what the message names, or use the strategy
        /// `Evict` without `evacuate`.
        SurgeForbidden,
        /// The subset that lacks pods contradicts the pod template, so no new node would help. The message
        /// names both sides. Change one of them.
        SubsetCannotFit,
        /// The webhook's configuration leaves this namespace out, so a replacement would not be placed. The
        /// message names the setting. Change the chart's `skipNamespaces`.
        NamespaceSkipped,
        /// The API server cannot call the webhook, so a replacement would not be placed. Check the
        /// webhook's pods, and the network between the API server and them.
        WebhookUnreachable,
        /// A controller or a HorizontalPodAutoscaler sets the size of the handover's `from`, and would
        /// undo each step. Remove it first.
        SourceManaged,
        /// The WorkloadSpread does not exist, or is invalid. Correct `workloadSpread`, or the spread.
        SpreadNotFound,
        /// The spread's target, or a workload of the handover, does not exist. Create it, or correct its
        /// name. `Ready` is false only for a handover.
        TargetNotFound,
        /// Another Rebalancer is at work on the same workloads. Wait for it, or delete one of the two.
        DuplicateTarget,
        /// The namespace's HorizontalPodAutoscalers cannot be listed. The message quotes the API server's
        /// answer. Check the controller's rights.
        ReconcileFailed,
    }
}

impl RebalancerReason {
    /// Whether this may last for any time without making the Rebalancer `Stalled`. A backoff has been
    /// reported as a failed move already, and an evacuation has its own timeout.
    pub(super) fn is_expected_wait(self) -> bool {
        use RebalancerReason::*;
        match self {
            Paused | SpreadPaused | Completed | BackingOff | OutsideWindow | AwaitingAutoscaler
            | Evacuating => true,
            InShape
            | Moving
            | AwaitingCalm
            | AwaitingBudget
            | WorkloadChanging
            | RolloutInProgress
            | PodsUnavailable
            | DestinationClosed
            | DestinationUnavailable
            | NoUsableNode
            | NoRoom
            | DisruptionBudget
            | Stalled
            | EvacuationFailed
            | HookFailed
            | DrainTimedOut
            | PodsLeftAlone
            | SurgeForbidden
            | SubsetCannotFit
            | NamespaceSkipped
            | WebhookUnreachable
            | SourceManaged
            | SpreadNotFound
            | TargetNotFound
            | DuplicateTarget
            | ReconcileFailed => false,
        }
    }

    /// Whether the time for which the workload has been calm keeps counting. It does while only a
    /// permission to start the move is missing.
    pub(super) fn keeps_calm(self) -> bool {
        use RebalancerReason::*;
        match self {
            AwaitingCalm | DisruptionBudget | AwaitingBudget | AwaitingAutoscaler => true,
            InShape
            | Completed
            | Moving
            | Evacuating
            | Paused
            | OutsideWindow
            | SpreadPaused
            | WorkloadChanging
            | RolloutInProgress
            | PodsUnavailable
            | DestinationClosed
            | DestinationUnavailable
            | NoUsableNode
            | NoRoom
            | BackingOff
            | Stalled
            | EvacuationFailed
            | HookFailed
            | DrainTimedOut
            | PodsLeftAlone
            | SurgeForbidden
            | SubsetCannotFit
            | NamespaceSkipped
            | WebhookUnreachable
            | SourceManaged
            | SpreadNotFound
            | TargetNotFound
            | DuplicateTarget
            | ReconcileFailed => false,
        }
    }

    /// The phase of a Rebalancer that is `Ready` for this reason, and has no move under way.
    pub(super) fn resting_phase(self) -> RebalancerPhase {
        match self {
            Self::InShape | Self::PodsLeftAlone => RebalancerPhase::Idle,
            Self::Paused => RebalancerPhase::Paused,
            _ => RebalancerPhase::Waiting,
        }
    }
}

impl From<Unreached> for RebalancerReason {
    fn from(reason: Unreached) -> Self {
        match reason {
            Unreached::WebhookUnreachable => Self::WebhookUnreachable,
            Unreached::NamespaceSkipped => Self::NamespaceSkipped,
        }
    }
}

impl From<DrainTrouble> for RebalancerReason {
    fn from(reason: DrainTrouble) -> Self {
        match reason {
            DrainTrouble::HookFailed => Self::HookFailed,
            DrainTrouble::DrainTimedOut => Self::DrainTimedOut,
        }
    }
}
