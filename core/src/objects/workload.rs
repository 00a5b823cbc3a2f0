use std::ops::RangeInclusive;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString};
use kube_core::{Expression, Selector};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{
    Id, Kind, Object, Owner, Uninterruptible, Version,
    meta::{Condition, Metadata, Wire, condition},
};
use crate::api::marks::is_label_key;

/// A workload of any [`Kind`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Wire<Lenient<Spec>, Lenient<Status>>")]
pub struct Workload {
    pub id: Id,
    pub uid: String,
    pub version: Version,
    pub generation: i64,
    pub created: Timestamp,
    pub owner: Option<Owner>,
    pub deleting: bool,
    /// The declared size: `replicas`, or the `parallelism` of a Job or of a CronJob's job template.
    pub size: u64,
    /// How many active pods it asks for now. Less than `size` for a Job near its end.
    pub wants: u64,
    /// How many active pods its own controller last counted.
    pub counted: u64,
    /// Whether the workload's controller is known to have seen the present spec, and so no longer
    /// acts on an earlier spec.
    pub settled: bool,
    /// Whether its last attempt to create pods failed.
    pub failing: bool,
    /// A ReplicaSet's place in its Deployment's history: higher is newer.
    pub rollout: u64,
    /// For a ReplicaSet, the revision of its pods.
    pub revision: String,
    /// How many pods beyond its size a Deployment allows itself.
    pub max_surge: u64,
    /// Whether the workload creates each pod only after the previous pod is ready.
    pub ordered: bool,
    /// A StatefulSet's first ordinal.
    pub first_ordinal: u64,
    /// The ordinals that Kruise's StatefulSet skips, in order of their start.
    pub reserved: Vec<RangeInclusive<u64>>,
    /// The workload's pod selector. If the selector is not known, this value selects every pod.
    pub selector: Selector,
    /// Why the pods of its present template must not be interrupted.
    pub uninterruptible: Option<Uninterruptible>,
}

impl Workload {
    /// What a workload `wants` when nothing says how many pods it has.
    pub const UNBOUNDED: u64 = u32::MAX as u64;

    /// Overrides the size, for a kind that does not keep it in `spec.replicas`. `None` means that
    /// the size is not known.
    pub fn sized(self, size: Option<u64>) -> Self {
        let size = size.map(|size| size.min(Self::UNBOUNDED));
        Self { size: size.unwrap_or(0), wants: size.unwrap_or(Self::UNBOUNDED), ..self }
    }

    /// How many of a StatefulSet's pods come before the one with this ordinal.
    pub(crate) fn index_of(&self, ordinal: u64) -> Option<u64> {
        let (mut index, mut counted_to) =
            (ordinal.checked_sub(self.first_ordinal)?, self.first_ordinal);
        for range in self.reserved.iter().filter(|range| *range.start() <= ordinal) {
            if range.contains(&ordinal) {
                return None;
            }
            index -= (range.end() + 1).saturating_sub(counted_to.max(*range.start()));
            counted_to = counted_to.max(range.end() + 1);
        }
        Some(index)
    }
}

impl Object for Workload {
    fn version(&self) -> Version {
        self.version
    }
}

/// A field that counts as absent if it has another type. A custom kind can use any name for anything.
#[derive(Default)]
struct Lenient<T>(T);

impl<'de, T: DeserializeOwned + Default> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self(serde_json::from_str(raw.get()).unwrap_or_default()))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    pod_management_policy: Lenient<String>,
    replicas: Lenient<Option<u32>>,
    parallelism: Lenient<Option<u32>>,
    completions: Lenient<Option<u32>>,
    suspend: Lenient<bool>,
    ordinals: Lenient<Ordinals>,
    reserve_ordinals: Lenient<Vec<IntOrString>>,
    selector: Lenient<Option<LabelSelector>>,
    template: Lenient<Template>,
    job_template: Lenient<JobTemplate>,
    strategy: Lenient<Strategy>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_surge: Option<IntOrString>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JobTemplate {
    spec: JobSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JobSpec {
    parallelism: Option<u32>,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
    spec: TemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TemplateSpec {
    termination_grace_period_seconds: Option<i64>,
}

impl Template {
    fn uninterruptible(&self) -> Option<Uninterruptible> {
        let grace_seconds = self.spec.termination_grace_period_seconds;
        Uninterruptible::of(|key| self.metadata.annotation(key), grace_seconds)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: Lenient<Option<i64>>,
    replicas: Lenient<u32>,
    active: Lenient<u32>,
    succeeded: Lenient<u32>,
    conditions: Lenient<Vec<Condition>>,
}

impl From<Wire<Lenient<Spec>, Lenient<Status>>> for Workload {
    fn from(wire: Wire<Lenient<Spec>, Lenient<Status>>) -> Self {
        let Wire { metadata, spec: Lenient(spec), status: Lenient(status) } = wire;
        let holds = |type_| condition(&status.conditions.0, type_, "True").is_some();
        let size = spec
            .replicas
            .0
            .or(spec.parallelism.0)
            .or(spec.job_template.0.spec.parallelism)
            .unwrap_or(1);
        let left = spec.completions.0.map_or(size, |all| all.saturating_sub(status.succeeded.0));
        let idle = spec.suspend.0 || holds("Complete") || holds("Failed");
        let rollout = ["deployment.kubernetes.io/revision", "rollout.argoproj.io/revision"]
            .into_iter()
            .find_map(|key| metadata.annotation(key)?.parse().ok());
        let selector = spec.selector.0.and_then(|selector| Selector::try_from(selector).ok());
        let mut reserved: Vec<_> = spec.reserve_ordinals.0.iter().filter_map(ordinals).collect();
        reserved.sort_by_key(|range| *range.start());
        let (template, of_jobs) = (spec.template.0, spec.job_template.0.spec.template);
        Self {
            uninterruptible: template.uninterruptible().or(of_jobs.uninterruptible()),
            id: metadata.id(),
            version: metadata.resource_version,
            generation: metadata.generation,
            created: metadata.creation_timestamp.unwrap_or_default(),
            owner: metadata.owner(),
            deleting: metadata.deletion_timestamp.is_some(),
            size: size.into(),
            wants: if idle { 0 } else { size.min(left).into() },
            counted: status.replicas.0.max(status.active.0).into(),
            // A Job reports no observedGeneration. It counts as settled only at generation 1, when
            // there is no earlier spec.
            settled: status.observed_generation.0.unwrap_or(1).max(1) >= metadata.generation,
            failing: holds("ReplicaFailure"),
            rollout: rollout.unwrap_or(0),
            revision: Kind::ReplicaSet
                .revision(|key| template.metadata.labels.as_ref()?.get(key).map(String::as_str))
                .into(),
            max_surge: spec
                .strategy
                .0
                .rolling_update
                .max_surge
                .and_then(|most| scaled(&most, size.into()))
                .unwrap_or(0),
            ordered: spec.pod_management_policy.0 == "OrderedReady",
            first_ordinal: spec.ordinals.0.start.into(),
            reserved,
            selector: selector.unwrap_or_default(),
            uid: metadata.uid,
        }
    }
}

/// A count, or a percentage of `size` rounded up. `None` if it is neither.
pub(crate) fn scaled(value: &IntOrString, size: u64) -> Option<u64> {
    match value {
        IntOrString::Int(count) => u64::try_from(*count).ok(),
        IntOrString::String(text) => {
            Some((u64::from(text.strip_suffix('%')?.parse::<u32>().ok()?) * size).div_ceil(100))
        }
    }
}

/// Parses a selector from text, as a `scale` subresource reports it. kube 5.3 can print a
/// [`Selector`], but has no parser for that text.
pub fn parse_selector(query: &str) -> Option<Selector> {
    let mut is_in_set = false;
    let terms = query.split(|c| {
        is_in_set = c == '(' || (is_in_set && c != ')');
        c == ',' && !is_in_set
    });
    let key = |text: &str| Some(text.trim().to_owned()).filter(|key| is_label_key(key));
    let expression = |term: &str| {
        if let Some((start, set)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
            let values = set.split(',').map(|value| value.trim().to_owned()).collect();
            return match start.trim().rsplit_once(' ')? {
                (name, "in") => Some(Expression::In(key(name)?, values)),
                (name, "notin") => Some(Expression::NotIn(key(name)?, values)),
                _ => None,
            };
        }
        Some(match (term.split_once("!="), term.split_once('='), term.strip_prefix('!')) {
            (Some((name, value)), ..) => Expression::NotEqual(key(name)?, value.trim().into()),
            (_, Some((name, value)), _) => {
                Expression::Equal(key(name)?, value.trim_start_matches('=').trim().into())
            }
            (.., Some(name)) => Expression::DoesNotExist(key(name)?),
            _ => Expression::Exists(key(term)?),
        })
    };
    terms.map(str::trim).filter(|term| !term.is_empty()).map(expression).collect()
}

/// An entry of `reserveOrdinals`: `3`, or `"3-5"`.
fn ordinals(entry: &IntOrString) -> Option<RangeInclusive<u64>> {
    let (first, last): (u32, u32) = match entry {
        IntOrString::Int(ordinal) => ((*ordinal).try_into().ok()?, (*ordinal).try_into().ok()?),
        IntOrString::String(text) => {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            (first.trim().parse().ok()?, last.trim().parse().ok()?)
        }
    };
    (first <= last).then(|| first.into()..=last.into())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn workload(generation: i64, spec: Value, status: Value) -> Workload {
        let object =
            json!({"metadata": {"generation": generation}, "spec": spec, "status": status});
        serde_json::from_value(object).unwrap()
    }

    #[test]
    fn a_job_wants_no_more_pods_than_it_has_work_for() {
        let spec = json!({"parallelism": 4, "completions": 6});
        assert_eq!(workload(1, spec.clone(), json!({})).wants, 4);
        assert_eq!(workload(1, spec.clone(), json!({"succeeded": 5})).wants, 1);
        let failed = json!({"conditions": [{"type": "Failed", "status": "True"}]});
        assert_eq!(workload(1, spec, failed).wants, 0);
        assert_eq!(workload(1, json!({"parallelism": 4, "suspend": true}), json!({})).wants, 0);
    }

    #[test]
    fn a_workload_is_unsettled_until_its_controller_reports_the_new_spec() {
        assert!(workload(1, json!({}), json!({})).settled);
        assert!(!workload(2, json!({}), json!({})).settled);
        assert!(!workload(3, json!({}), json!({"observedGeneration": 2})).settled);
        assert!(workload(3, json!({}), json!({"observedGeneration": 3})).settled);
    }

    #[test]
    fn reserved_ordinals_are_skipped_however_they_overlap() {
        let spec =
            json!({"ordinals": {"start": 2}, "reserveOrdinals": ["5-7", 0, 3, 6, "junk", "1-2"]});
        let set = workload(1, spec, json!({}));
        let indexes: Vec<_> =
            (0..10).filter_map(|ordinal| Some((ordinal, set.index_of(ordinal)?))).collect();
        assert_eq!(indexes, [(4, 0), (8, 1), (9, 2)]);
    }

    #[test]
    fn a_selector_is_read_from_a_query() {
        let query = "a=1,b!=2,c in (3,4),d notin (5),e,!f";
        assert_eq!(parse_selector(query).unwrap().to_string(), query);
        assert_eq!(parse_selector(" a == 1 , c in(3, 4)").unwrap().to_string(), "a=1,c in (3,4)");
        assert!(parse_selector("").unwrap().selects_all() && parse_selector("a > 1").is_none());
    }

    #[test]
    fn a_field_of_another_type_spoils_no_other() {
        let spec = json!({"replicas": 3, "selector": "app=x", "template": [1]});
        let custom =
            workload(1, spec, json!({"observedGeneration": "1", "replicas": 2, "active": []}));
        assert_eq!((custom.size, custom.counted), (3, 2));
        assert_eq!(workload(1, json!("text"), json!(null)).size, 1);
    }
}
