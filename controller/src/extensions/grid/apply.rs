//! Writing a unit's objects by server-side apply, only when they or the wish for them have changed.

use std::collections::HashMap;

use kube::{
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    core::ApiResource,
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use spread_core::{api::marks, grid::StatefulGrid, spread::stable_hash};
use spread_shared::cluster::{Error, request};

use crate::extensions::turn::Turn;

const MANAGER: &str = "workloadspread-grid";

/// By kind and name, a hash of what was last applied together with what came of it.
#[derive(Default)]
pub struct Applied(HashMap<String, u64>);

pub fn is_owned(object: &Value, grid: &StatefulGrid) -> bool {
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    owners.any(|owner| owner["uid"].as_str() == grid.metadata.uid.as_deref())
}

/// Whether it has the grid's label and no controller, as after a deletion with `--cascade=orphan`.
pub fn is_orphan(object: &Value, grid: &StatefulGrid) -> bool {
    let metadata = &object["metadata"];
    let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
    metadata["labels"][marks::GRID].as_str() == grid.metadata.name.as_deref()
        && metadata["deletionTimestamp"].is_null()
        && !owners.any(|owner| owner["controller"] == true)
}

/// Whether applying this StatefulSet would change its pods.
pub async fn changes_pods(turn: &Turn, wanted: Value, live: &Value) -> Result<bool, Error> {
    let ((resource, name), params) =
        (identify(&wanted), PatchParams::apply(MANAGER).force().dry_run());
    let apply =
        request(&resource, &turn.id().namespace).patch(&name, &params, &Patch::Apply(wanted));
    let applied: Value = turn.client()?.send(apply).await?;
    Ok(applied["spec"]["template"] != live["spec"]["template"])
}

impl Applied {
    /// Returns the object as it now is. `live` is ours, if the list had it.
    pub async fn apply(
        &mut self,
        turn: &Turn,
        grid: &StatefulGrid,
        mut wanted: Value,
        live: Option<&Value>,
    ) -> Result<Value, Error> {
        let (resource, name) = identify(&wanted);
        let (key, wish) = (format!("{}/{name}", resource.kind), wanted.to_string());
        let fingerprint = |live: &Value| {
            let metadata = &live["metadata"];
            stable_hash(
                &json!([wish, metadata["uid"], metadata["labels"], live["spec"]]).to_string(),
            )
        };
        let live = match live {
            Some(live) if self.0.get(&key) == Some(&fingerprint(live)) => return Ok(live.clone()),
            Some(live) => Some(live.clone()),
            None => turn.client()?.get(&resource, &turn.sibling(&name)).await?,
        };
        if let Some(live) = live {
            if !(is_owned(&live, grid) || is_orphan(&live, grid)) {
                return Err(Error::Refused(format!(
                    "{} {name} exists and is not this grid's; remove or rename it",
                    resource.kind
                )));
            }
            if let Some(managers) = with_manual_edits_as_ours(&live) {
                let metadata = json!({"resourceVersion": live["metadata"]["resourceVersion"], "managedFields": managers});
                patch(turn, &resource, &name, Patch::Merge(json!({"metadata": metadata}))).await?;
            }
            wanted["metadata"]["uid"] = live["metadata"]["uid"].clone();
        }
        let applied = patch(turn, &resource, &name, Patch::Apply(wanted)).await?;
        self.0.insert(key, fingerprint(&applied));
        Ok(applied)
    }
}

/// Changes some fields of a StatefulSet that is no longer rendered, if they differ.
pub async fn amend(turn: &Turn, live: &Value, spec: Value) -> Result<Value, Error> {
    if spec.as_object().into_iter().flatten().all(|(field, value)| live["spec"][field] == *value) {
        return Ok(live.clone());
    }
    let (resource, name) = identify(live);
    patch(
        turn,
        &resource,
        &name,
        Patch::Merge(json!({"metadata": {"uid": live["metadata"]["uid"]}, "spec": spec})),
    )
    .await
}

pub async fn delete(turn: &Turn, live: &Value) -> Result<(), Error> {
    let (resource, name) = identify(live);
    let this_one = Preconditions {
        uid: live["metadata"]["uid"].as_str().map(String::from),
        resource_version: None,
    };
    let delete = request(&resource, &turn.id().namespace)
        .delete(&name, &DeleteParams::background().preconditions(this_one));
    let deleted = turn.client()?.send::<IgnoredAny>(delete).await;
    turn.env.core.metrics.wrote("remove", &deleted);
    Error::optional(deleted).map(drop)
}

async fn patch(
    turn: &Turn,
    resource: &ApiResource,
    name: &str,
    patch: Patch<Value>,
) -> Result<Value, Error> {
    let params =
        PatchParams { force: matches!(patch, Patch::Apply(_)), ..PatchParams::apply(MANAGER) };
    let patched = turn
        .client()?
        .send(request(resource, &turn.id().namespace).patch(name, &params, &patch))
        .await;
    turn.env.core.metrics.wrote("apply", &patched);
    patched
}

fn identify(object: &Value) -> (ApiResource, String) {
    let resource = if object["kind"] == "Service" { super::services() } else { super::sets() };
    (resource, object["metadata"]["name"].as_str().unwrap_or_default().into())
}

/// An apply removes only fields that it once set. So what kubectl added to the spec is first put
/// down as ours. A `rollout restart`, and what other controllers add, are left alone.
fn with_manual_edits_as_ours(live: &Value) -> Option<Vec<Value>> {
    fn join(ours: &mut Value, theirs: Value) {
        if let (Value::Object(ours), Value::Object(theirs)) = (ours, theirs) {
            theirs
                .into_iter()
                .for_each(|(field, inner)| join(ours.entry(field).or_insert(json!({})), inner));
        }
    }
    let is_manual = |entry: &&mut Value| {
        let manager = entry["manager"].as_str().unwrap_or_default();
        manager.starts_with("kubectl")
            && manager != "kubectl-rollout"
            && entry["subresource"].is_null()
    };
    let mut managers = live["metadata"]["managedFields"].as_array()?.clone();
    let edits: Vec<_> = managers
        .iter_mut()
        .filter(is_manual)
        .filter_map(|entry| entry["fieldsV1"].as_object_mut()?.remove("f:spec"))
        .collect();
    let ours = managers
        .iter_mut()
        .find(|entry| entry["manager"] == MANAGER && entry["operation"] == "Apply")
        .filter(|_| !edits.is_empty())?;
    edits.into_iter().for_each(|edit| join(&mut ours["fieldsV1"], json!({"f:spec": edit})));
    Some(managers)
}
