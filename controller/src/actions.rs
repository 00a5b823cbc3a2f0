use futures::stream::BoxStream;
use serde_json::{Value, json};
use spread_core::{
    api::marks,
    objects::{Kind, Pod, Target, Workload},
    placement::cost,
    spread::Spread,
};
use spread_shared::cluster::{Cluster, Error};

use crate::{Change, notes::Note};

const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

/// What the controller does to a [`Cluster`], beyond writing the ledger.
pub trait Actions: Cluster {
    /// Watches a kind that is not built in. While its CRD is missing, it has no objects.
    fn watch(&self, kind: &Kind) -> BoxStream<'static, Change>;

    fn manifest(
        &self,
        namespace: &str,
        target: &Target,
    ) -> impl Future<Output = Result<Option<Value>, Error>> + Send;

    fn pod_manifest(&self, pod: &Pod) -> impl Future<Output = Result<Option<Value>, Error>> + Send;

    /// Changes this very pod, not a later one of its name, and returns the result.
    fn change_pod(
        &self,
        pod: &Pod,
        change: &PodChange,
    ) -> impl Future<Output = Result<Pod, Error>> + Send;

    /// Deletes a pod, unless it has changed since this version of it.
    fn delete_pod(&self, pod: &Pod) -> impl Future<Output = Result<(), Error>> + Send;

    /// Whether the API server gets an answer from the webhook. `None` if that cannot be told.
    fn probe_webhook(&self, spread: &Spread) -> impl Future<Output = Option<bool>> + Send;

    /// The manifests of an owner's `FailedCreate` events.
    fn failed_creates(
        &self,
        _owner: &Workload,
    ) -> impl Future<Output = Result<Vec<Value>, Error>> + Send {
        std::future::ready(Ok(Vec::new()))
    }

    /// Makes a workload's controller try again now, however long it meant to back off.
    fn nudge(
        &self,
        kind: &Kind,
        workload: &Workload,
    ) -> impl Future<Output = Result<(), Error>> + Send;

    /// Records an event, if that can be done without waiting.
    fn publish(&self, spread: &Spread, note: Note);
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodChange {
    /// Puts the pod in a subset, with this patch.
    Adopt(Value),
    /// Corrects the marks that are given.
    Mark { cost: Option<i32>, subset: Option<String> },
    /// Takes the pod off its Job's books, so that deleting it does not count as a failure.
    Untrack,
    /// Gives the pod the lowest cost, which no recount then changes.
    Retire,
    /// Takes that back, and restores the cost that it had.
    Reinstate { cost: Option<i32> },
}

impl PodChange {
    pub fn action(&self) -> &'static str {
        match self {
            Self::Adopt(_) => "adopt",
            Self::Mark { .. } | Self::Retire | Self::Reinstate { .. } => "mark",
            Self::Untrack => "untrack",
        }
    }

    /// The change as a strategic merge patch, with its preconditions.
    pub fn patch(&self, pod: &Pod) -> Value {
        let mut patch = match self {
            Self::Adopt(patch) => patch.clone(),
            Self::Mark { cost, subset } => {
                let mut metadata = json!({});
                if let Some(cost) = cost {
                    metadata["annotations"] = json!({marks::DELETION_COST: cost.to_string()});
                    // So that the cost can be told for ours.
                    if pod.matched.is_none() {
                        metadata["annotations"][marks::PLACEMENT] = json!("no subset takes it");
                    }
                }
                if let Some(subset) = subset {
                    metadata["labels"] = json!({marks::SUBSET: subset});
                }
                json!({"metadata": metadata})
            }
            Self::Retire => {
                let mut annotations = json!({marks::DELETION_COST: cost::LOWEST.to_string()});
                if !pod.retiring {
                    annotations[marks::RETIRING] =
                        json!(pod.cost.map(|cost| cost.to_string()).unwrap_or_default());
                }
                json!({"metadata": {"annotations": annotations}})
            }
            Self::Reinstate { cost } => {
                json!({"metadata": {"annotations": {marks::DELETION_COST: cost.map(|cost| cost.to_string()), marks::RETIRING: null}}})
            }
            // Only while it is still unscheduled. The annotation lets a successor finish the move.
            Self::Untrack => json!({"metadata": {
                "resourceVersion": pod.version.to_string(),
                "annotations": {marks::MOVING: pod.uid},
                "$deleteFromPrimitiveList/finalizers": [JOB_TRACKING],
            }}),
        };
        patch["metadata"]["uid"] = json!(pod.uid);
        patch
    }
}
