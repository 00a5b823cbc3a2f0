//! The changes that can be made to one object.

use kube::{
    api::{
        DeleteParams, EvictParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy,
    },
    core::ApiResource,
};
use serde_json::{Value, json};
use spread_core::objects::Version;

use super::{Query, client::Built};

/// A change to one object. With a `Version` it is made only if the object still has that version.
#[derive(Clone, Debug)]
pub enum Write {
    Create(Value),
    /// A create as a dry run, which tells whether the API server would take the object.
    TryCreate(Value),
    /// Replaces the object, as of the `resourceVersion` in this manifest.
    Replace(Value),
    /// A strategic merge patch, or a JSON merge patch for a custom resource, which takes no other.
    Patch(Value),
    /// A JSON merge patch, which replaces each list that it names.
    Merge(Value),
    /// A server-side apply, or another patch, in the name of a field manager.
    Managed {
        patch: Patch<Value>,
        manager: &'static str,
        dry_run: bool,
    },
    /// Replaces the status.
    Status(Value, Version),
    /// A JSON merge patch of the status.
    MergeStatus(Value),
    /// Sets the replicas.
    Scale(u64, Version),
    /// With a UID, no later object of the same name is deleted.
    Delete(Option<String>),
    DeleteUnchanged {
        uid: String,
        version: Version,
    },
    /// Deletes the object, and leaves what it owns.
    Orphan(Version),
    /// Evicts a pod. It has no version, since a failed precondition still uses up a disruption budget.
    Evict {
        uid: String,
        dry_run: bool,
    },
}

impl Write {
    /// Replaces an object that was read from the cluster, and creates any other.
    pub fn store(manifest: Value) -> Self {
        match manifest["metadata"]["resourceVersion"] {
            Value::String(_) => Self::Replace(manifest),
            _ => Self::Create(manifest),
        }
    }

    pub(super) fn request(self, query: &Query) -> Built {
        let (request, name) = (query.request(), &query.id.name);
        let (post, plain) = (PostParams::default(), PatchParams::default());
        let body = |manifest: Value| manifest.to_string().into_bytes();
        match self {
            Self::Create(manifest) => request.create(&post, body(manifest)),
            Self::TryCreate(manifest) => {
                request.create(&PostParams { dry_run: true, ..post }, body(manifest))
            }
            Self::Replace(manifest) => request.replace(name, &post, body(manifest)),
            Self::Patch(patch) if !is_custom(&query.resource) => {
                request.patch(name, &plain, &Patch::Strategic(patch))
            }
            Self::Patch(patch) | Self::Merge(patch) => {
                request.patch(name, &plain, &Patch::Merge(patch))
            }
            Self::Managed { patch, manager, dry_run } => {
                let force = matches!(patch, Patch::Apply(_));
                let params = PatchParams { force, dry_run, ..PatchParams::apply(manager) };
                request.patch(name, &params, &patch)
            }
            // The status subresource ignores the rest of the object, so that need not be sent.
            Self::Status(status, version) => {
                let ApiResource { api_version, kind, .. } = &query.resource;
                let metadata = json!({"name": name, "resourceVersion": version.to_string()});
                let mut manifest =
                    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
                manifest["status"] = status;
                request.replace_subresource("status", name, &post, body(manifest))
            }
            Self::MergeStatus(patch) => {
                request.patch_subresource("status", name, &plain, &Patch::Merge(patch))
            }
            Self::Scale(replicas, version) => {
                let metadata = json!({"resourceVersion": version.to_string()});
                let patch = json!({"metadata": metadata, "spec": {"replicas": replicas}});
                request.patch_subresource("scale", name, &plain, &Patch::Merge(patch))
            }
            Self::Delete(uid) => request.delete(name, &only(uid, None)),
            Self::DeleteUnchanged { uid, version } => {
                request.delete(name, &only(Some(uid), Some(version)))
            }
            Self::Orphan(version) => {
                let propagation_policy = Some(PropagationPolicy::Orphan);
                let params = DeleteParams { propagation_policy, ..only(None, Some(version)) };
                request.delete(name, &params)
            }
            Self::Evict { uid, dry_run } => {
                let delete_options = Some(only(Some(uid), None));
                let post_options = PostParams { dry_run, ..post };
                request.evict(name, &EvictParams { delete_options, post_options })
            }
        }
    }
}

fn is_custom(resource: &ApiResource) -> bool {
    resource.group.contains('.') && !resource.group.ends_with(".k8s.io")
}

fn only(uid: Option<String>, version: Option<Version>) -> DeleteParams {
    let resource_version = version.map(|version| version.to_string());
    DeleteParams::background().preconditions(Preconditions { uid, resource_version })
}
