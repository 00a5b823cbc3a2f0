use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    api::GROUP,
    objects::{AllowList, Claim, Id, Kind, Labels, Node, Pod, RuntimeClass, Target},
};

use super::{Error, Manifest};

/// The manifests that bear on placement, sorted by what they are. Other kinds are left out.
#[derive(Debug, Default)]
pub struct Bundle {
    /// In the order of the files.
    pub spreads: Vec<(Id, Manifest)>,
    /// The manifests of our own kinds, other than WorkloadSpreads.
    pub extensions: Vec<(Id, Manifest)>,
    pub workloads: BTreeMap<(Kind, Id), Manifest>,
    pub pods: BTreeMap<Id, Pod>,
    pub nodes: Vec<Node>,
    pub runtime_classes: Vec<RuntimeClass>,
    pub allow_list: Option<AllowList>,
    /// Namespaces, LimitRanges, ConfigMaps, PersistentVolumeClaims and PersistentVolumes.
    pub others: Vec<(Id, Manifest)>,
}

impl Bundle {
    /// Sorts manifests by kind. An object without a namespace is put into `namespace`.
    pub fn new(manifests: Vec<Manifest>, namespace: &str) -> Result<Self, Error> {
        let mut bundle = Self::default();
        for manifest in manifests {
            bundle.add(manifest, namespace)?;
        }
        Ok(bundle)
    }

    pub fn workload(&self, namespace: &str, target: &Target) -> Option<&Manifest> {
        self.workloads.get(&(target.kind.clone(), Id::new(namespace, &target.name)))
    }

    pub fn policies(&self) -> impl Iterator<Item = &Manifest> {
        self.extensions
            .iter()
            .map(|(_, manifest)| manifest)
            .filter(|one| one.text("/kind") == "SpreadPolicy")
    }

    /// A namespace's labels, including the name label that the API server adds. `None` if the files
    /// lack that namespace.
    pub fn namespace_labels(&self, name: &str) -> Option<Labels> {
        let (_, namespace) = self.of_kind("Namespace").find(|(id, _)| id.name == name)?;
        let mut labels = Labels::deserialize(&namespace["metadata"]["labels"]).unwrap_or_default();
        labels.insert("kubernetes.io/metadata.name".into(), name.into());
        Some(labels)
    }

    pub fn limit_ranges(&self, namespace: &str) -> Vec<Value> {
        let found = self.of_kind("LimitRange").filter(|(id, _)| id.namespace == namespace);
        found.map(|(_, range)| range.clone()).collect()
    }

    /// The last ConfigMap with this ID in the files, which is the ConfigMap that applying them in
    /// order would leave.
    pub fn config_map(&self, id: &Id) -> Option<&Value> {
        self.of_kind("ConfigMap").filter(|(other, _)| *other == id).last().map(|(_, found)| found)
    }

    pub fn claims(&self, namespace: &str) -> Vec<Claim> {
        let found =
            self.of_kind("PersistentVolumeClaim").filter(|(id, _)| id.namespace == namespace);
        found.map(|(id, _)| self.claim(id)).collect()
    }

    pub fn claim(&self, id: &Id) -> Claim {
        let claim = self.of_kind("PersistentVolumeClaim").find(|(other, _)| *other == id);
        let claim = claim.map_or(&Value::Null, |(_, claim)| claim);
        let is_bound =
            |(other, _): &(&Id, _)| Some(other.name.as_str()) == Claim::volume_name(claim);
        let volume = self.of_kind("PersistentVolume").find(is_bound);
        Claim::new(&id.name, claim, volume.map_or(&Value::Null, |(_, volume)| volume))
    }

    fn of_kind(&self, kind: &str) -> impl Iterator<Item = (&Id, &Value)> {
        let all = self.others.iter().map(|(id, manifest)| (id, &manifest.object));
        all.filter(move |(_, object)| object["kind"] == kind)
    }

    fn add(&mut self, mut manifest: Manifest, default_namespace: &str) -> Result<(), Error> {
        let (api_version, kind) =
            (manifest.text("/apiVersion").to_owned(), manifest.text("/kind").to_owned());
        let namespace = Some(manifest.text("/metadata/namespace")).filter(|name| !name.is_empty());
        let id = Id::new(namespace.unwrap_or(default_namespace), manifest.text("/metadata/name"));
        if let Some(Value::Object(metadata)) = manifest.object.get_mut("metadata") {
            metadata.insert("namespace".into(), json!(id.namespace));
        }
        match (api_version.as_str(), kind.as_str()) {
            (_, "WorkloadSpread") if id.name.is_empty() => {
                return Err(manifest.error("metadata.name: is required"));
            }
            ("apps.kruise.io/v1alpha1" | "apps.kruise.io/v1beta1", "WorkloadSpread") => {
                self.spreads.push((id, manifest))
            }
            (_, "WorkloadSpread") => {
                let why = "apiVersion: must be apps.kruise.io/v1alpha1 or apps.kruise.io/v1beta1";
                return Err(manifest.error(why));
            }
            (_, other)
                if other.trim_end_matches(['s', '.']).eq_ignore_ascii_case("WorkloadSpread") =>
            {
                return Err(manifest.error("kind: must be written WorkloadSpread"));
            }
            (version, _) if version.split('/').next() == Some(GROUP) => {
                self.extensions.push((id, manifest))
            }
            (version, "SpreadPolicy") if version.starts_with("apps.kruise.io/") => {
                return Err(manifest.error(format!("apiVersion: must be {GROUP}/v1alpha1")));
            }
            ("v1", "Pod") => drop(self.pods.insert(id, manifest.typed()?)),
            ("v1", "Node") => self.nodes.push(manifest.typed()?),
            ("node.k8s.io/v1", "RuntimeClass") => self.runtime_classes.push(manifest.typed()?),
            ("v1", "Namespace" | "LimitRange" | "PersistentVolume" | "PersistentVolumeClaim") => {
                self.others.push((id, manifest))
            }
            ("v1", "ConfigMap") if id.name == AllowList::CONFIG_MAP => {
                let list = AllowList::default().updated(&manifest.object);
                list.error().map_or(Ok(()), |why| Err(manifest.error(why)))?;
                self.allow_list = Some(list);
            }
            ("v1", "ConfigMap") => self.others.push((id, manifest)),
            _ => self
                .workloads
                .extend(Kind::find(&api_version, &kind).map(|kind| ((kind, id), manifest))),
        }
        Ok(())
    }
}
