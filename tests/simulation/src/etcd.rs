//! What etcd holds: the manifests of every resource, and their history for those who watch them.
//!
//! There is one namespace, so an object is known by its resource's plural and its name.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;
use spread_core::{
    objects::{Kind, Node, Pod, Version, Workload},
    spread::Spread,
};

pub const PODS: &str = "pods";
pub const NODES: &str = "nodes";
pub const SPREADS: &str = "workloadspreads";

pub struct Object {
    pub manifest: Value,
    /// The manifest as it is sent.
    pub text: String,
}

#[derive(Clone)]
pub struct Change {
    pub version: Version,
    pub object: Arc<Object>,
    pub is_deletion: bool,
}

#[derive(Clone, Default)]
pub struct Etcd {
    pub version: Version,
    resources: BTreeMap<String, Resource>,
    // By name, the kinds that the model of Kubernetes works with, as the product reads them.
    pub spreads: BTreeMap<String, Spread>,
    pub pods: BTreeMap<String, Pod>,
    pub nodes: BTreeMap<String, Node>,
    pub workloads: BTreeMap<Kind, BTreeMap<String, Workload>>,
}

#[derive(Clone, Default)]
struct Resource {
    objects: BTreeMap<String, Arc<Object>>,
    history: Vec<Change>,
}

pub fn plural_of(kind: &Kind) -> String {
    format!("{}s", kind.name().to_lowercase())
}

pub fn name_of(manifest: &Value) -> &str {
    manifest["metadata"]["name"].as_str().unwrap()
}

impl Etcd {
    pub fn get(&self, plural: &str, name: &str) -> Option<&Value> {
        Some(&self.object(plural, name)?.manifest)
    }

    pub fn object(&self, plural: &str, name: &str) -> Option<&Arc<Object>> {
        self.resources.get(plural)?.objects.get(name)
    }

    pub fn all(&self, plural: &str) -> impl Iterator<Item = &Arc<Object>> {
        self.resources.get(plural).into_iter().flat_map(|resource| resource.objects.values())
    }

    pub fn since(&self, plural: &str, version: Version) -> &[Change] {
        let history = self.resources.get(plural).map_or(&[][..], |resource| &resource.history);
        &history[history.partition_point(|change| change.version <= version)..]
    }

    /// Stores an object under a new version, or removes it.
    pub fn commit(&mut self, plural: &str, mut manifest: Value, is_deletion: bool) -> Arc<Object> {
        self.version.0 += 1;
        manifest["metadata"]["resourceVersion"] = self.version.to_string().into();
        let object = Arc::new(Object { text: manifest.to_string(), manifest });
        let name = name_of(&object.manifest);
        let text = (!is_deletion).then_some(&*object.text);
        match plural {
            PODS => index(&mut self.pods, name, text),
            NODES => index(&mut self.nodes, name, text),
            SPREADS => index(&mut self.spreads, name, text),
            _ => {
                if let Some(kind) = Kind::BUILT_IN.into_iter().find(|one| plural_of(one) == plural)
                {
                    index(self.workloads.entry(kind).or_default(), name, text);
                }
            }
        }
        let resource = self.resources.entry(plural.into()).or_default();
        match is_deletion {
            true => resource.objects.remove(name),
            false => resource.objects.insert(name.into(), object.clone()),
        };
        resource.history.push(Change {
            version: self.version,
            object: object.clone(),
            is_deletion,
        });
        object
    }
}

fn index<T: serde::de::DeserializeOwned>(
    all: &mut BTreeMap<String, T>,
    name: &str,
    text: Option<&str>,
) {
    match text {
        Some(text) => all.insert(name.into(), serde_json::from_str(text).unwrap()),
        None => all.remove(name),
    };
}
