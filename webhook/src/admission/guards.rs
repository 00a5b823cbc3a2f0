//! Requests that would lose something by a side effect.

use kube::core::{ApiResource, GroupVersionKind};
use serde_json::Value;
use spread_core::{
    api::marks,
    fleet,
    json::items,
    objects::{Kind, Target},
};
use spread_shared::cluster::Query;
use tokio::time::Instant;

use super::{Admission, until};
use crate::review::{Admitted, Outcome, Refusal, Request};

impl Admission {
    pub(super) async fn guard(&self, request: &Request<'_>, deadline: Instant) -> Outcome {
        request.expect_kind(&["Scale", "CustomResourceDefinition"])?;
        match request.kind.kind.as_str() {
            "Scale" => self.guard_unit(request, deadline).await,
            _ => self.guard_definition(request, deadline).await,
        }
    }

    /// Refuses to resize a grid's unit by hand, if that would remove pods undrained or delete claims.
    ///
    /// An admission policy cannot do this. A Scale has no labels, so the StatefulSet would have to be a
    /// parameter. But the API server stops watching parameters of a built-in kind for good once their
    /// last binding is deleted.
    async fn guard_unit(&self, request: &Request<'_>, deadline: Instant) -> Outcome {
        let Request { namespace, name, .. } = request;
        let target = Target { kind: Kind::StatefulSet, name: name.clone() };
        let set = until(deadline, self.cached.cluster.manifest(namespace, &target)).await;
        let set =
            set.map_err(|error| Refusal::unavailable(format!("cannot read {target}: {error}")))?;
        let metadata = &set.unwrap_or_default()["metadata"];
        let grid =
            items(&metadata["ownerReferences"]).find(|owner| owner["kind"] == "StatefulGrid");
        match grid.and_then(|grid| grid["name"].as_str()) {
            Some(grid) if metadata["labels"][marks::GUARDED] == "true" => {
                Err(Refusal::forbidden(format!(
                    "StatefulGrid {grid} sets the size of {name}, so that no data is lost; change replicas \
                 in the grid, and remove any autoscaler of this StatefulSet"
                )))
            }
            _ => Ok(Admitted::Unrelated(None)),
        }
    }

    /// Refuses to delete one of our CRDs while it has objects, which would all go with it.
    async fn guard_definition(&self, request: &Request<'_>, deadline: Instant) -> Outcome {
        let spec = &request.old_object::<Value>()?["spec"];
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let (group, kind) = (text(&spec["group"]), text(&spec["names"]["kind"]));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1alpha1", &kind));
        let why =
            match until(deadline, self.cached.cluster.has_any(&Query::new(resource, ""))).await {
                Ok(false) => return Ok(Admitted::Unrelated(None)),
                Ok(true) => format!("that would delete every {kind} of the cluster"),
                Err(error) => {
                    format!("that would delete any {kind}, and those cannot be listed: {error}")
                }
            };
        let (name, annotation) = (&request.name, marks::ALLOW_DELETION);
        Err(Refusal::forbidden(format!(
            "{why}. Leave this CRD in place to keep them. If they are to go, run: kubectl annotate crd \
             {name} {annotation}=true"
        )))
    }
}

/// When a team takes over a generated spread or Rebalancer, the policy disowns it in that same write.
///
/// Our controller would be too late. If the policy were deleted a moment after the takeover, the
/// garbage collector would delete the object first.
pub(super) fn disown(request: &Request<'_>) -> Outcome {
    request.expect_kind(&["WorkloadSpread", "Rebalancer"])?;
    let object: Value = request.object()?;
    let disowned = fleet::is_taken_over(&object).then(|| fleet::disown(object.clone()));
    Ok(Admitted::Unrelated(disowned.map(|disowned| json_patch::diff(&object, &disowned))))
}
