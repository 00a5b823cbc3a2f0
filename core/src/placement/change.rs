//! The changes that the controller makes to an existing pod.

use kube_core::Selector;
use serde_json::{Value, json};

use super::{adopt, cost, ownership};
use crate::{
    api::marks,
    json::object_at,
    objects::Pod,
    spread::{Layout, Spread},
};

const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

#[derive(Clone, Debug, PartialEq)]
pub enum PodChange {
    /// Puts the pod in a subset, with this patch.
    Adopt(Value),
    /// Lets a pending pod [`follow`](super::follow) another, with this patch.
    Tolerate(Value),
    /// Sets the deletion cost and the subset label. A field that is `None` is left as it is.
    Mark { cost: Option<i32>, subset: Option<String> },
    /// Prepares a Job's pod, so that deleting it does not count as a failure.
    Untrack,
    /// Gives the pod the lowest cost, which no recount then changes.
    Retire,
    /// Undoes [`Self::Retire`], and restores the cost that the pod had before.
    Reinstate { cost: Option<i32> },
    /// Makes a ReplicaSet the pod's controller, with this patch.
    Join(Value),
    /// Removes [`marks::REPLACES`] from a replacement that has joined its ReplicaSet.
    Settle,
}

impl PodChange {
    /// The change that an active pod needs, if any. The pod may lack this `cost`, the new name of a
    /// renamed subset, annotations that were erased, or the subset label, which Kruise does not
    /// set.
    pub fn repair(spread: &Spread, layout: &Layout, pod: &Pod, cost: Option<i32>) -> Option<Self> {
        let mut label = None;
        if let Some(subset) = layout.subset_of(&spread.id.name, pod) {
            let (name, marked) = (&layout.subsets[subset].name, pod.subset_in(&spread.id.name));
            if marked != Some(name) {
                let reason = match marked {
                    Some(old) => format!("{old} was renamed to {name}"),
                    None => "its annotations were erased, and it is known by its label".into(),
                };
                return Some(Self::Adopt(adopt::patch(spread, layout, pod, subset, &reason)));
            }
            if marks::is_label_value(name) && pod.labels.get(marks::SUBSET) != Some(name) {
                label = Some(name.clone());
            }
        }
        (cost.is_some() || label.is_some()).then_some(Self::Mark { cost, subset: label })
    }

    /// Drops from the change any label that would take the pod out of its owner's `selector`.
    /// Returns `None` if nothing is left to change.
    pub fn keeping_owner(self, pod: &Pod, selector: &Selector) -> Option<Self> {
        match self {
            Self::Mark { cost, subset: Some(name) }
                if !ownership::keeps_owner(
                    &pod.labels.to_map(),
                    marks::SUBSET,
                    &name,
                    selector,
                ) =>
            {
                cost.is_some().then_some(Self::Mark { cost, subset: None })
            }
            Self::Adopt(mut patch) => {
                object_at(&mut patch, &["metadata", "labels"]).retain(|key, value| {
                    value.as_str().is_none_or(|value| {
                        ownership::keeps_owner(&pod.labels.to_map(), key, value, selector)
                    })
                });
                Some(Self::Adopt(patch))
            }
            other => Some(other),
        }
    }

    pub fn action(&self) -> &'static str {
        match self {
            Self::Adopt(_) => "adopt",
            Self::Mark { .. } | Self::Retire | Self::Reinstate { .. } | Self::Settle => "mark",
            Self::Join(_) => "join",
            Self::Tolerate(_) => "tolerate",
            Self::Untrack => "untrack",
        }
    }

    /// The change as a strategic merge patch, with its preconditions.
    pub fn patch(&self, pod: &Pod) -> Value {
        let mut patch = match self {
            Self::Adopt(patch) | Self::Tolerate(patch) | Self::Join(patch) => patch.clone(),
            Self::Settle => json!({"metadata": {"annotations": {marks::REPLACES: null}}}),
            Self::Mark { cost, subset } => {
                let mut metadata = json!({});
                if let Some(cost) = cost {
                    metadata["annotations"] =
                        Value::from_iter(cost::annotations(*cost, pod.own_cost));
                    // Since we read the pod, a move may have retired it, or its workload may have
                    // set a cost. With this precondition the API server then refuses the patch, so
                    // we overwrite neither.
                    metadata["resourceVersion"] = json!(pod.version.to_string());
                    // An unplaced pod needs this annotation, so that its cost can be recognised as
                    // ours.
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
            // The resourceVersion makes the patch fail if the pod has been scheduled meanwhile. The
            // annotation lets the next leader finish the move if this process stops.
            Self::Untrack => {
                let version = pod.version.to_string();
                let mut metadata =
                    json!({"resourceVersion": version, "annotations": {marks::MOVING: pod.uid}});
                match pod.index_failures.checked_sub(1) {
                    // The failure count of this index is stored only on this pod. The Job must
                    // therefore see the pod go, and it then adds one failure, which we subtract in
                    // advance.
                    Some(fewer) => {
                        metadata["annotations"][marks::INDEX_FAILURES] = json!(fewer.to_string())
                    }
                    None => metadata["$deleteFromPrimitiveList/finalizers"] = json!([JOB_TRACKING]),
                }
                json!({"metadata": metadata})
            }
        };
        patch["metadata"]["uid"] = json!(pod.uid);
        patch
    }
}
