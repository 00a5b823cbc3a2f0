//! Writing a unit's objects by server-side apply, only when they or their manifests have changed.

use std::collections::HashMap;

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Service};
use kube::api::{ObjectMeta, Patch};
use serde_json::{Value, json};
use spread_core::{
    grid::{Child, ChildKind, MANAGER, StatefulGrid, claims},
    json::entries,
    spread::stable_hash,
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::unit::UnitError;
use crate::extension::Scope;

/// For each object, a hash of the manifest that was last applied and of the object that resulted. While
/// neither changes, another apply would have no effect.
#[derive(Default)]
pub struct Applied(HashMap<(ChildKind, String), u64>);

impl Applied {
    /// Returns the object as it is after the apply. `live` is the object, if the inventory has it.
    pub async fn apply(
        &mut self,
        scope: &Scope<'_>,
        grid: &StatefulGrid,
        kind: ChildKind,
        name: &str,
        mut wanted: Value,
        live: Option<&Child>,
    ) -> Result<Child, UnitError> {
        let (key, desired) = ((kind, name.to_owned()), wanted.to_string());
        let keys: Vec<_> =
            entries(&wanted["metadata"]["annotations"]).map(|(key, _)| key.clone()).collect();
        let added = |metadata: &ObjectMeta| {
            Vec::from_iter(keys.iter().map(|key| metadata.annotations.as_ref()?.get(key).cloned()))
        };
        let fingerprint = |Child { metadata, spec, .. }: &Child| {
            stable_hash(
                &json!([desired, metadata.uid, metadata.labels, added(metadata), spec]).to_string(),
            )
        };
        let live = match live {
            Some(live) if self.0.get(&key) == Some(&fingerprint(live)) => return Ok(live.clone()),
            Some(live) => Some(live.clone()),
            None => get(scope, kind, name).await?,
        };
        if let Some(live) = live {
            if !(live.is_owned(grid) || live.is_orphan(grid)) {
                let why =
                    format!("{kind:?} {name} exists and is not this grid's; remove or rename it");
                return Err(UnitError::Impossible(why));
            }
            if let Some(managers) = live.managers_with_manual_edits_as_ours() {
                let version = &live.metadata.resource_version;
                let metadata = json!({"resourceVersion": version, "managedFields": managers});
                patch(scope, kind, name, Patch::Merge(json!({"metadata": metadata}))).await?;
            }
            wanted["metadata"]["uid"] = json!(live.metadata.uid);
        }
        let applied = patch(scope, kind, name, Patch::Apply(wanted)).await?;
        self.0.insert(key, fingerprint(&applied));
        Ok(applied)
    }
}

pub fn query(kind: ChildKind, namespace: &str) -> Query {
    match kind {
        ChildKind::StatefulSet => Query::all::<StatefulSet>(namespace),
        ChildKind::Service => Query::all::<Service>(namespace),
    }
}

pub async fn get(scope: &Scope<'_>, kind: ChildKind, name: &str) -> Result<Option<Child>> {
    let found = scope.cluster().get(&query(kind, &scope.id.namespace).named(name)).await?;
    found.map(|manifest| Child::new(kind, manifest)).transpose().map_err(Error::unreadable)
}

/// Whether applying this StatefulSet would change its pods.
pub async fn changes_pods(scope: &Scope<'_>, mut wanted: Value, live: &Child) -> Result<bool> {
    claims::keep_templates(&mut wanted, live);
    Ok(pod_template(scope, live.name(), wanted).await? != live.spec["template"])
}

/// The pod template that a StatefulSet of this name would have after this apply, by a dry run.
pub async fn pod_template(scope: &Scope<'_>, name: &str, mut wanted: Value) -> Result<Value> {
    wanted["metadata"]["name"] = json!(name);
    let query = query(ChildKind::StatefulSet, &scope.id.namespace).named(name);
    let apply = Write::Managed { patch: Patch::Apply(wanted), manager: MANAGER, dry_run: true };
    Ok(scope.cluster().write::<Value>(&query, apply).await?["spec"]["template"].clone())
}

/// Sets these fields of a StatefulSet's `spec`, if they differ. A unit that is being removed is changed
/// in this way, since the grid no longer says what the rest of its StatefulSet should be.
pub async fn amend(scope: &Scope<'_>, live: &Child, spec: Value) -> Result<Child> {
    if spec.as_object().into_iter().flatten().all(|(field, value)| live.spec[field] == *value) {
        return Ok(live.clone());
    }
    let change = json!({"metadata": {"uid": live.metadata.uid}, "spec": spec});
    patch(scope, live.kind, live.name(), Patch::Merge(change)).await
}

pub async fn delete(scope: &Scope<'_>, live: &Child) -> Result {
    let query = query(live.kind, &scope.id.namespace).named(live.name());
    let this_one = Write::Delete(live.metadata.uid.clone());
    Error::optional(scope.context.write("remove", &query, this_one).await).map(drop)
}

async fn patch(
    scope: &Scope<'_>,
    kind: ChildKind,
    name: &str,
    patch: Patch<Value>,
) -> Result<Child> {
    let query = query(kind, &scope.id.namespace).named(name);
    let write = Write::Managed { patch, manager: MANAGER, dry_run: false };
    Child::new(kind, scope.context.write("apply", &query, write).await?).map_err(Error::unreadable)
}
