//! A workload that a policy may select.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    json::items,
    objects::{Id, Kind, Labels, Metadata, Object, Target, Version},
    placement::UnplacedPod,
    validation::template_of,
};

#[derive(Clone, Debug)]
pub struct Candidate {
    pub target: Target,
    pub labels: Labels,
    /// The workloads that own this workload, nearest first.
    pub above: Vec<Target>,
    /// The workload's manifest, with only its kind, its spec, and its namespace, name and UID.
    pub manifest: Value,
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
        Some(Self {
            target: Target { kind: kind.clone(), name: metadata.name },
            labels: metadata.labels.unwrap_or_default(),
            above,
            manifest: Value::from_iter([
                ("kind", kind.name().into()),
                ("metadata", names),
                ("spec", spec),
            ]),
        })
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
    metadata: Metadata,
    spec: Templates,
    #[serde(default)]
    status: Conditions,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Templates {
    template: Option<Box<RawValue>>,
    job_template: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    conditions: Value,
}

impl From<Wire> for Outline {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let (owner, template) = (metadata.owner(), spec.template.or(spec.job_template));
        let mut hasher = DefaultHasher::new();
        (&metadata.uid, &metadata.labels, &owner, template.as_deref().map(RawValue::get))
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
