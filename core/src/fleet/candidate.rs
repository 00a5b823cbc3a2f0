//! A workload that a policy may select.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet},
    core::v1::PodTemplate,
};
use kube_core::ApiResource;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::overrides::is_meant_as_override;
use crate::{
    api::marks,
    json::{entries, items, object_at},
    objects::{Id, Kind, Labels, Metadata, Object, Target, Version},
    placement::UnplacedPod,
    validation::template_of,
};

/// Argo changes this annotation of a Rollout whenever the object that its `workloadRef` names changes.
const SOURCE_GENERATION: &str = "rollout.argoproj.io/workload-generation";

#[derive(Clone, Debug)]
pub struct Candidate {
    pub target: Target,
    pub labels: Labels,
    /// The workloads that own this workload, nearest first.
    pub above: Vec<Target>,
    /// The workload's manifest, with only its kind, its spec, and its namespace, name and UID.
    pub manifest: Value,
    /// The workload's annotations that are meant as overrides.
    pub(super) overrides: Labels,
    /// The keys of the overrides and opt-outs that are written where they have no effect, each with
    /// that place. [`marks::INTERRUPTIBLE`] is listed wherever it is written.
    pub(super) misplaced: BTreeMap<String, String>,
}

impl Candidate {
    /// Returns `None` if the workload will make no more pods, or is the Job of a CronJob. A policy
    /// selects the CronJob instead.
    pub fn new(kind: &Kind, mut manifest: Value) -> Option<Self> {
        let metadata = Metadata::deserialize(&manifest["metadata"]).ok()?;
        let above = Vec::from_iter(metadata.owner().map(|owner| owner.target));
        if !is_candidate(&metadata, &manifest["status"]["conditions"]) {
            return None;
        }
        let spec = manifest.get_mut("spec")?.take();
        let names =
            json!({"namespace": metadata.namespace, "name": metadata.name, "uid": metadata.uid});
        let overrides = entries(&manifest["metadata"]["annotations"])
            .filter(|(key, _)| is_meant_as_override(key))
            .map(|(key, value)| {
                (key.clone(), value.as_str().map_or(value.to_string(), String::from))
            });
        let mut candidate = Self {
            overrides: overrides.collect(),
            misplaced: BTreeMap::new(),
            target: Target { kind: kind.clone(), name: metadata.name },
            labels: metadata.labels.unwrap_or_default(),
            above,
            manifest: Value::from_iter([
                ("kind", kind.name().into()),
                ("metadata", names),
                ("spec", Value::Null),
            ]),
        };
        let job = &spec["jobTemplate"];
        for (metadata, place) in [
            (&manifest["metadata"], "its "),
            (&spec["template"]["metadata"], "the pod template's "),
            (&job["metadata"], "the job template's "),
            (&job["spec"]["template"]["metadata"], "the pod template's "),
        ] {
            candidate.note_misplaced(metadata, place);
        }
        candidate.manifest["spec"] = spec;
        Some(candidate)
    }

    pub fn uid(&self) -> &str {
        self.manifest["metadata"]["uid"].as_str().unwrap_or_default()
    }

    /// Whether this is a Rollout that refers to another object for its pod template, and has not been
    /// given that template.
    pub(super) fn lacks_template(&self) -> bool {
        self.manifest["spec"]["workloadRef"].is_object() && template_of(&self.manifest).is_none()
    }

    /// The resource and the name of the object that has the template which this workload lacks.
    pub fn template_source(&self) -> Option<(ApiResource, String)> {
        let source = &self.manifest["spec"]["workloadRef"];
        let resource = match source["kind"].as_str()? {
            "Deployment" => ApiResource::erase::<Deployment>(&()),
            "ReplicaSet" => ApiResource::erase::<ReplicaSet>(&()),
            "PodTemplate" => ApiResource::erase::<PodTemplate>(&()),
            _ => return None,
        };
        // The name goes into a request's path.
        let name = source["name"].as_str().filter(|name| marks::is_domain(name))?;
        self.lacks_template().then(|| (resource, name.into()))
    }

    /// Takes the pod template from the manifest of its [source](Self::template_source). As in Argo, a
    /// Rollout without a selector takes that too.
    pub fn take_template(&mut self, source: &Value) {
        // A PodTemplate has no spec around its template.
        let from = source.get("spec").unwrap_or(source);
        let spec = object_at(&mut self.manifest, &["spec"]);
        spec.insert("template".into(), from["template"].clone());
        spec.entry("selector").or_insert_with(|| from["selector"].clone());
        self.note_misplaced(&source["metadata"], "its workloadRef's ");
        self.note_misplaced(&from["template"]["metadata"], "the pod template's ");
    }

    /// A chart often repeats a workload's labels and annotations on its pods, so a key counts as
    /// misplaced only if the workload does not also have it in the right place.
    fn note_misplaced(&mut self, metadata: &Value, owner: &str) {
        for sort in ["annotations", "labels"] {
            for (key, _) in entries(&metadata[sort]) {
                let is_misplaced = match key.as_str() {
                    marks::INTERRUPTIBLE => true,
                    marks::POLICY => !self.labels.contains_key(key),
                    _ => is_meant_as_override(key) && !self.overrides.contains_key(key),
                };
                if is_misplaced {
                    self.misplaced.insert(key.clone(), format!("{owner}{sort}"));
                }
            }
        }
    }

    pub(super) fn template(&self) -> &Value {
        template_of(&self.manifest).unwrap_or(&Value::Null)
    }

    pub(super) fn pod(&self) -> UnplacedPod {
        UnplacedPod::new(self.template())
    }
}

fn is_candidate(metadata: &Metadata, conditions: &Value) -> bool {
    let is_end = |one: &Value| {
        one["status"] == "True" && (one["type"] == "Complete" || one["type"] == "Failed")
    };
    metadata.deletion_timestamp.is_none()
        && !items(conditions).any(is_end)
        && !metadata.owner().is_some_and(|owner| owner.target.kind.is_cron_job())
}

/// As much of a workload as tells whether a ruling on it may have changed.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct Outline {
    pub id: Id,
    pub version: Version,
    /// A hash of all that a ruling depends on, or `None` if the workload is no [`Candidate`].
    pub fingerprint: Option<u64>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Annotated,
    #[serde(default)]
    spec: Templates,
    #[serde(default)]
    status: Conditions,
}

#[derive(Deserialize)]
struct Annotated {
    annotations: Option<Labels>,
    #[serde(flatten)]
    rest: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Templates {
    template: Option<Box<RawValue>>,
    job_template: Option<Box<RawValue>>,
    workload_ref: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    conditions: Value,
}

impl From<Wire> for Outline {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let Annotated { mut annotations, rest: metadata } = metadata;
        let is_read = |key: &str| {
            is_meant_as_override(key)
                || [marks::POLICY, marks::INTERRUPTIBLE, SOURCE_GENERATION].contains(&key)
        };
        annotations.get_or_insert_default().retain(|key, _| is_read(key));
        let templates = [&spec.template, &spec.job_template, &spec.workload_ref]
            .map(|field| field.as_deref().map(RawValue::get));
        let mut hasher = DefaultHasher::new();
        (&metadata.uid, &metadata.labels, annotations, metadata.owner(), templates)
            .hash(&mut hasher);
        let fingerprint = is_candidate(&metadata, &status.conditions).then(|| hasher.finish());
        Self { id: metadata.id(), version: metadata.resource_version, fingerprint }
    }
}

impl Object for Outline {
    fn version(&self) -> Version {
        self.version
    }
}
