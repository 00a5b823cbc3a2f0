//! The StatefulSet and the Services of one unit.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{ChildKind, ChildMetadata, StatefulGrid, Unit, claims};
use crate::{
    api::marks, drain::DrainCause, json::object_at, merge, objects::references, spread::stable_hash,
};

/// A label value has at most 63 characters, and a pod's revision label is its StatefulSet's name with
/// eleven more.
const MAX_NAME: usize = 52;
const HEADLESS: &str = "-headless";

/// The name of a unit's StatefulSet, which is `GRID-UNIT`. If that is too long or not valid, it is
/// corrected and gets a hash of the unit's name, so that no two units share a name.
pub fn set_name(grid: &str, unit: &str) -> String {
    let valid = |character: char| {
        if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { '-' }
    };
    let mut name = format!("{grid}-{}", unit.chars().map(valid).collect::<String>());
    if name == format!("{grid}-{unit}") && name.len() <= MAX_NAME && !name.ends_with(HEADLESS) {
        return name;
    }
    name.truncate(name.floor_char_boundary(MAX_NAME - 9));
    let hash = stable_hash(unit);
    format!("{}-{:08x}", name.trim_end_matches('-'), (hash ^ (hash >> 32)) as u32)
}

pub fn headless_name(set: &str) -> String {
    format!("{set}{HEADLESS}")
}

/// One unit of a grid.
#[derive(Clone, Copy)]
pub struct Blueprint<'a> {
    pub grid: &'a StatefulGrid,
    pub unit: &'a str,
}

impl Blueprint<'_> {
    pub fn name(&self) -> String {
        set_name(self.grid.metadata.name.as_deref().unwrap_or_default(), self.unit)
    }

    pub fn replicas(&self) -> u64 {
        let overridden = self.named().and_then(|unit| unit.replicas?.try_into().ok());
        overridden.or(self.grid.spec.template["replicas"].as_u64()).unwrap_or(1)
    }

    pub(crate) fn first_ordinal(&self) -> u64 {
        self.grid.spec.template["ordinals"]["start"].as_u64().unwrap_or(0)
    }

    /// The pod name of the member with this index, counted from the first ordinal.
    pub(crate) fn pod_name(&self, index: u64) -> String {
        format!("{}-{}", self.name(), self.first_ordinal() + index)
    }

    /// Annotates a StatefulSet's manifest with those of the grid's `drained` pods that belong to it.
    pub(crate) fn note_drained(&self, set: &mut Value, drained: &[String]) {
        let name = self.name();
        let own =
            drained.iter().filter(|pod| pod.rsplit_once('-').is_some_and(|(set, _)| set == name));
        let own = Vec::from_iter(own.map(String::as_str)).join(",");
        if !own.is_empty() {
            object_at(set, &["metadata", "annotations"]).insert(marks::DRAINED.into(), json!(own));
        }
    }

    /// The `persistentVolumeClaimRetentionPolicy`. We remove a unit by scaling it to zero, but to the
    /// user that is a deletion. So `whenDeleted` then applies to scaling too.
    fn retention(&self, is_removed: bool) -> Value {
        let declared = &self.grid.spec.template["persistentVolumeClaimRetentionPolicy"];
        let when = |event: &str| declared[event].as_str().unwrap_or("Retain");
        json!({"whenDeleted": when("whenDeleted"), "whenScaled": when(if is_removed { "whenDeleted" } else { "whenScaled" })})
    }

    /// The fields to change in the StatefulSet of a unit that is being removed.
    pub fn shrunk_spec(&self, replicas: u64) -> Value {
        json!({"replicas": replicas, "persistentVolumeClaimRetentionPolicy": self.retention(true)})
    }

    /// The kinds and names of the objects that the unit's pods cannot start without.
    pub fn references(&self) -> BTreeSet<(&'static str, String)> {
        let set = self.stateful_set(0);
        set.map(|set| references(&set["spec"]["template"]["spec"])).unwrap_or_default()
    }

    pub fn stateful_set(&self, replicas: u64) -> Result<Value, merge::Error> {
        let (grid, mut spec) = (&self.grid.spec, self.grid.spec.template.clone());
        let pod = object_at(&mut spec, &[]).entry("template").or_insert(json!({}));
        object_at(pod, &["metadata"]);
        if let Some(patch) = self.named().and_then(|unit| unit.patch.as_ref()) {
            merge::apply(pod, patch)?;
        }
        object_at(pod, &["metadata", "labels"])
            .extend(self.labels().as_object().cloned().unwrap_or_default());
        // The API server fills each of these fields from the other. If we applied only one, the other
        // would bring back an account that the user has removed.
        let accounts = ["serviceAccountName", "serviceAccount"];
        let mut named = accounts.iter().filter_map(|field| pod["spec"][field].as_str());
        let account = json!(named.find(|name| !name.is_empty()).unwrap_or_default());
        object_at(pod, &["spec"]).extend(accounts.map(|field| (field.into(), account.clone())));
        if let Some(label) = &grid.node_label {
            object_at(pod, &["spec", "nodeSelector"]).insert(label.clone(), json!(self.unit));
        }
        if let Some(unit) = self.named() {
            claims::apply_overrides(&mut spec, &unit.volume_claim_templates);
        }
        spec["selector"] = json!({"matchLabels": self.labels()});
        spec["serviceName"] = json!(headless_name(&self.name()));
        spec["replicas"] = json!(replicas);
        spec["persistentVolumeClaimRetentionPolicy"] = self.retention(false);
        if grid.drains_on(DrainCause::Update) {
            spec["updateStrategy"] = json!({"type": "OnDelete"});
        } else if spec["updateStrategy"]["type"] != "OnDelete" {
            // If the API server filled in `rollingUpdate`, we would not own that field and no apply
            // would remove it. A later change to OnDelete, which forbids the field, would be refused.
            object_at(&mut spec, &["updateStrategy"]).insert("type".into(), json!("RollingUpdate"));
            object_at(&mut spec, &["updateStrategy", "rollingUpdate"])
                .entry("partition")
                .or_insert(json!(0));
        }
        let deletes_claims = spec["persistentVolumeClaimRetentionPolicy"]["whenScaled"] == "Delete";
        let mut set =
            self.object(ChildKind::StatefulSet, &self.name(), &grid.stateful_set_metadata, spec);
        if deletes_claims || grid.drains_on(DrainCause::ScaleDown) {
            set["metadata"]["labels"][marks::GUARDED] = json!("true");
        }
        Ok(set)
    }

    /// The headless Service, and then the client Service if there is one.
    pub fn services(&self) -> Vec<Value> {
        let client = self.grid.spec.service.as_ref();
        let mut ports =
            client.and_then(|service| service["ports"].as_array()).cloned().unwrap_or_default();
        ports.iter_mut().for_each(|port| drop(object_at(port, &[]).remove("nodePort")));
        // Members must be able to find each other before they are ready.
        let headless =
            json!({"clusterIP": "None", "publishNotReadyAddresses": true, "ports": ports});
        let service = |name: &str, added, mut spec: Value| {
            object_at(&mut spec, &[]).insert("selector".into(), self.labels());
            self.object(ChildKind::Service, name, added, spec)
        };
        let (grid, name) = (&self.grid.spec, self.name());
        let client = client.map(|spec| service(&name, &grid.service_metadata, spec.clone()));
        [service(&headless_name(&name), &grid.headless_service_metadata, headless)]
            .into_iter()
            .chain(client)
            .collect()
    }

    fn named(&self) -> Option<&Unit> {
        self.grid.spec.units.iter().find(|unit| unit.name == self.unit)
    }

    fn labels(&self) -> Value {
        json!({marks::GRID: self.grid.metadata.name, marks::UNIT: self.unit})
    }

    fn object(
        &self,
        kind: ChildKind,
        name: &str,
        added: &Option<ChildMetadata>,
        spec: Value,
    ) -> Value {
        let (api_version, kind) = match kind {
            ChildKind::StatefulSet => ("apps/v1", "StatefulSet"),
            ChildKind::Service => ("v1", "Service"),
        };
        let owner = kube_core::Resource::controller_owner_ref(self.grid, &());
        let mut metadata = json!(added.clone().unwrap_or_default());
        (metadata["name"], metadata["ownerReferences"]) = (json!(name), json!(owner.as_slice()));
        object_at(&mut metadata, &["labels"])
            .extend(self.labels().as_object().cloned().unwrap_or_default());
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_valid_distinct_short_and_the_same_in_every_release() {
        let (long, longer) = ("x".repeat(62), "x".repeat(63));
        let units = [
            "zone-a",
            "Zone_A",
            "a-b",
            "a_b",
            "a.b",
            "a",
            "a-headless",
            "headless",
            &long,
            &longer,
        ];
        let sets = units.map(|unit| set_name("mq", unit));
        let names: BTreeSet<_> =
            sets.iter().flat_map(|set| [set.clone(), headless_name(set)]).collect();
        assert_eq!(names.len(), 2 * units.len());
        assert!(
            sets.iter().all(|name| name.len() <= MAX_NAME
                && marks::is_domain(name)
                && !name.contains('.')),
            "{sets:?}"
        );
        assert_eq!(sets[..2], ["mq-zone-a", "mq-zone-a-85dfb089"]);
    }
}
