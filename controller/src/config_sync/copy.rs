//! Keeping the ConfigMap with the proven version.

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::Resource;
use serde_json::json;
use spread_core::{
    api::marks,
    config_sync::{ConfigSync, proven_name},
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::sources::Found;
use crate::extension::Scope;

pub fn is_ours(copy: &Found, sync: &str) -> bool {
    copy.metadata.labels.get(marks::CONFIG_SYNC).is_some_and(|name| name == sync)
}

pub fn is_proven(copy: &Found) -> bool {
    copy.metadata.labels.contains_key(marks::PROVEN)
}

#[derive(Clone, Copy)]
pub struct Update {
    pub is_proven: bool,
}

/// Gives the copy what the `source` holds if an `update` is due, or if there is no copy for pods to start with.
///
/// Returns whether it was as it should be already.
pub async fn keep(
    scope: &Scope<'_>,
    sync: &ConfigSync,
    (source, copy): (&Found, Option<&Found>),
    update: Option<Update>,
) -> Result<bool> {
    let name = proven_name(&scope.id.name);
    if copy.is_some_and(|copy| !is_ours(copy, &scope.id.name)) {
        return Err(Error::Refused(
            "it exists and is not this ConfigSync's; rename one of them".into(),
        ));
    }
    // It stays while either of them does, so pods still start once the ConfigSync is deleted.
    let original = OwnerReference {
        api_version: "v1".into(),
        kind: "ConfigMap".into(),
        name: source.metadata.name.clone(),
        uid: source.metadata.uid.clone(),
        ..OwnerReference::default()
    };
    let owners = Vec::from_iter(sync.owner_ref(&()).into_iter().chain([original]));
    let contents = &copy.filter(|_| update.is_none()).unwrap_or(source).contents;
    let holds_proven = update.is_some_and(|update| update.is_proven)
        || copy.is_some_and(|copy| is_proven(copy) && copy.contents == *contents);
    if copy.is_some_and(|copy| {
        copy.contents == *contents
            && copy.metadata.owner_references == owners
            && is_proven(copy) == holds_proven
    }) {
        return Ok(true);
    }
    let mut manifest = json!(contents);
    (manifest["apiVersion"], manifest["kind"]) = (json!("v1"), json!("ConfigMap"));
    manifest["metadata"] = json!({
        "name": name,
        "labels": {marks::CONFIG_SYNC: scope.id.name},
        "ownerReferences": owners,
        "resourceVersion": copy.map(|copy| copy.metadata.resource_version.to_string()),
    });
    if holds_proven {
        manifest["metadata"]["labels"][marks::PROVEN] = json!("true");
    }
    let write = if copy.is_some() { Write::Replace(manifest) } else { Write::Create(manifest) };
    match scope.context.write("copy", &Query::one::<ConfigMap>(&scope.sibling(&name)), write).await
    {
        // The watch is about to bring a newer one.
        Ok(_) | Err(Error::Conflict) => Ok(false),
        Err(error) => Err(error),
    }
}
