//! A StatefulSet or Service that a grid has made, or may adopt.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    FieldsV1, ManagedFieldsEntry, ObjectMeta, OwnerReference,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Set, StatefulGrid, headless_name, set_name};
use crate::{api::marks, objects::Version};

/// The field manager of what a grid applies.
pub const MANAGER: &str = "workloadspread-grid";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChildKind {
    StatefulSet,
    Service,
}

#[derive(Clone, Debug)]
pub struct Child {
    pub kind: ChildKind,
    pub metadata: ObjectMeta,
    /// The spec is untyped, since the grid's template may have fields that are newer than our types.
    pub spec: Value,
    pub set: Set,
}

impl Child {
    pub fn new(kind: ChildKind, mut manifest: Value) -> serde_json::Result<Self> {
        let (metadata, set) = (ObjectMeta::deserialize(&manifest["metadata"])?, Set::of(&manifest));
        Ok(Self { kind, metadata, set, spec: manifest["spec"].take() })
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The unit that this object belongs to. Someone may have edited its label or its selector, but its
    /// name cannot change. So a value from either counts only if the name agrees with it.
    pub fn unit(&self, grid: &str) -> Option<&str> {
        let selector = &self.spec["selector"];
        let selected =
            [selector, &selector["matchLabels"]].map(|labels| labels[marks::UNIT].as_str());
        self.label(marks::UNIT).into_iter().chain(selected.into_iter().flatten()).find(|unit| {
            let set = set_name(grid, unit);
            self.name() == set || self.name() == headless_name(&set)
        })
    }

    /// See [`marks::DRAINED`].
    pub fn drained_pods(&self) -> Vec<String> {
        let noted = self.metadata.annotations.as_ref().and_then(|all| all.get(marks::DRAINED));
        noted.iter().flat_map(|names| names.split(',')).map(String::from).collect()
    }

    pub fn version(&self) -> Version {
        Version::deserialize(json!(self.metadata.resource_version)).unwrap_or_default()
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_owned(&self, grid: &StatefulGrid) -> bool {
        self.owners().any(|owner| Some(&owner.uid) == grid.metadata.uid.as_ref())
    }

    /// Whether the object has the grid's label and no controller, as after a deletion with
    /// `--cascade=orphan`.
    pub fn is_orphan(&self, grid: &StatefulGrid) -> bool {
        self.label(marks::GRID) == grid.metadata.name.as_deref()
            && !self.is_deleting()
            && !self.owners().any(|owner| owner.controller == Some(true))
    }

    /// The object's `managedFields`, with the fields that kubectl added to the spec moved to our
    /// manager, or `None` if there are no such fields. An apply removes only fields that its manager
    /// owns, so this lets our next apply undo those edits. A `rollout restart`, and what other
    /// controllers add, are left alone.
    pub fn managers_with_manual_edits_as_ours(&self) -> Option<Vec<ManagedFieldsEntry>> {
        let is_manual = |entry: &&mut ManagedFieldsEntry| {
            let manager = entry.manager.as_deref().unwrap_or_default();
            manager.starts_with("kubectl")
                && manager != "kubectl-rollout"
                && entry.subresource.is_none()
        };
        let mut managers = self.metadata.managed_fields.clone()?;
        let manual = managers.iter_mut().filter(is_manual);
        let edits: Vec<_> = manual
            .filter_map(|entry| entry.fields_v1.as_mut()?.0.as_object_mut()?.remove("f:spec"))
            .collect();
        if edits.is_empty() {
            return None;
        }
        let is_ours = |entry: &&mut ManagedFieldsEntry| {
            (entry.manager.as_deref(), entry.operation.as_deref()) == (Some(MANAGER), Some("Apply"))
        };
        let FieldsV1(ours) = managers.iter_mut().find(is_ours)?.fields_v1.as_mut()?;
        edits.into_iter().for_each(|edit| join(ours, json!({"f:spec": edit})));
        Some(managers)
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    fn owners(&self) -> impl Iterator<Item = &OwnerReference> {
        self.metadata.owner_references.iter().flatten()
    }
}

fn join(ours: &mut Value, theirs: Value) {
    if let (Value::Object(ours), Value::Object(theirs)) = (ours, theirs) {
        for (field, inner) in theirs {
            join(ours.entry(field).or_insert(json!({})), inner);
        }
    }
}
