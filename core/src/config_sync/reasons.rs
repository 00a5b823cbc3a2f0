//! The reasons of a ConfigSync's conditions.

use crate::condition::{READY, reasons};

pub(super) const RESTART_REQUIRED: &str = "RestartRequired";

reasons! {
    /// Why a ConfigSync is `Ready`, or is not.
    pub enum SyncReason for READY {
        /// At least one pod matches, and every pod has the version and has stayed ready with it.
        Synced,
        /// The version is on its way to the pods or to the proven copy, or the canary is trying it.
        Syncing,
        /// Only unready pods lack the version. Each is called once it is ready.
        PodsNotReady,
        /// No pod matches the selector. Check `spec.selector`.
        NoMatchingPod,
        /// A restart key has changed, and the pods' owners are replacing them.
        Restarting,
        /// A pod lacks a change that no step can push and that `restartKeys` does not list: one of
        /// `binaryData` or of an `include` line, or a removal that the hook has no step for. Restart
        /// the pods that the message names.
        RestartRequired,
        /// Pods turned unready after they were sent a change, so the change has halted. Revert it, or
        /// mend the pods that the message names.
        PodsTurnedUnready,
        /// A call to a pod has failed, and is being retried. `status.failures` has the step and the pod's
        /// answer. Revert the change, or mend the hook.
        HookFailed,
        /// A pod needs a restart, and its owner does not replace it. The message says why. Delete the
        /// pod, or let its owner's rollout go on.
        CannotRestart,
        /// Pods mount the proven copy, and it cannot be written. The message says why. Mend that.
        CopyFailed,
        /// The ConfigMap that `spec.configMap` names does not exist. The pods keep what they have. Create
        /// it, or correct the name.
        ConfigMapNotFound,
        /// The file that `spec.file` names is missing or cannot be read, so no pod is called. The
        /// message names the line to correct.
        InvalidFile,
    }
}

reasons! {
    /// Why a ConfigSync's pods need a restart, or do not.
    pub enum RestartReason for RESTART_REQUIRED {
        /// A restart key has changed. The message names the keys, and the pods whose containers have
        /// not all restarted since. Restart those pods, or set `onRestartKeys: Rollout`.
        RestartKeysChanged,
        /// A parameter was removed, and the hook has no step that unsets it, so it may stay in effect
        /// until the pods restart. This starts no rollout.
        KeysRemoved,
        /// No pod needs a restart.
        NoRestartNeeded,
    }
}
