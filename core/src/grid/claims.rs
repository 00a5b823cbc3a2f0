//! A unit's claim templates, and growing the claims that were made from them.
//!
//! Kubernetes lets neither change in a StatefulSet. So the claims are grown one by one, and the
//! StatefulSet is deleted without its pods and made again.

use serde_json::{Value, json};

use super::{Child, Replacement, Set, UnitClaim};
use crate::{
    api::to_i32,
    json::{entries, items, object_at},
    quantity,
};

const TEMPLATES: &str = "volumeClaimTemplates";
const REQUEST: &str = "/spec/resources/requests/storage";

/// A claim that is, or has to be, larger than it was.
#[derive(Clone, Debug, PartialEq)]
pub struct Growth<'a> {
    pub claim: &'a str,
    /// What to ask for, unless that has been done.
    pub patch: Option<Value>,
    /// Whether a pod has it, and it is smaller than it should be. No other has to finish growing.
    pub is_awaited: bool,
}

pub(super) fn apply_overrides(spec: &mut Value, overrides: &[UnitClaim]) {
    for template in templates_mut(spec) {
        let Some(own) = overrides.iter().find(|own| own.name == name(template)) else { continue };
        if let Some(class) = &own.storage_class_name {
            object_at(template, &["spec"]).insert("storageClassName".into(), json!(class));
        }
        if let Some(size) = &own.size {
            object_at(template, &["spec", "resources", "requests"])
                .insert("storage".into(), json!(size));
        }
    }
}

/// The claim templates of a StatefulSet's spec, less what may change in them.
pub(super) fn without_sizes(spec: &Value) -> Vec<Value> {
    let mut spec = spec.clone();
    templates_mut(&mut spec)
        .for_each(|template| drop(template.pointer_mut(REQUEST).map(Value::take)));
    items(&spec[TEMPLATES]).cloned().collect()
}

pub(super) fn names(spec: &Value) -> impl Iterator<Item = &str> {
    items(&spec[TEMPLATES]).map(name)
}

/// Whether the `wanted` spec has larger claims than the `live` one, or why they cannot be had.
pub fn are_larger(wanted: &Value, live: &Value) -> Result<bool, String> {
    let mut is_larger = false;
    for new in items(&wanted[TEMPLATES]) {
        let Some(old) = items(&live[TEMPLATES]).find(|old| name(old) == name(new)) else {
            continue;
        };
        let class = |template: &Value| {
            template["spec"]["storageClassName"]
                .as_str()
                .map_or("the default".into(), |class| format!("{class:?}"))
        };
        if class(new) != class(old) {
            return Err(format!(
                "claim {} has the class {}, which cannot become {}; set it back, or add a new unit",
                name(new),
                class(old),
                class(new)
            ));
        } else if size(new) < size(old) {
            let has = old.pointer(REQUEST).and_then(Value::as_str).unwrap_or_default();
            return Err(format!(
                "claim {} has {has}, and cannot shrink; set it back, or add a new unit",
                name(new)
            ));
        }
        is_larger |= size(new) > size(old);
    }
    Ok(is_larger)
}

/// Makes a manifest one that can be applied to the `live` StatefulSet.
pub fn keep_templates(wanted: &mut Value, live: &Child) {
    if are_larger(&wanted["spec"], &live.spec) != Ok(false) {
        wanted["spec"][TEMPLATES] = live.spec[TEMPLATES].clone();
    }
}

/// Those of a namespace's `claims` that are a StatefulSet's, and are smaller than the `wanted` spec has them.
pub fn growths<'a>(wanted: &Value, live: &Child, claims: &'a [Value]) -> Vec<Growth<'a>> {
    let Set { first_ordinal, replicas, .. } = live.set;
    let growth = |claim: &'a Value| {
        let (template, ordinal) = items(&wanted[TEMPLATES]).find_map(|template| {
            let ordinal =
                name(claim).strip_prefix(&format!("{}-{}-", name(template), live.name()))?;
            Some((template, ordinal.parse::<u64>().ok()?))
        })?;
        let capacity = quantity::of(&claim["status"]["capacity"]["storage"]);
        let spec = json!({"resources": {"requests": {"storage": template.pointer(REQUEST)}}});
        let patch = json!({"metadata": {"uid": claim["metadata"]["uid"]}, "spec": spec});
        Some(Growth {
            claim: name(claim),
            patch: (size(claim) < size(template)).then_some(patch),
            is_awaited: (first_ordinal..first_ordinal + replicas).contains(&ordinal)
                && capacity.is_some()
                && capacity < size(template),
        })
    };
    let staying = claims.iter().filter(|claim| claim["metadata"]["deletionTimestamp"].is_null());
    staying.filter_map(growth).filter(|one| one.patch.is_some() || one.is_awaited).collect()
}

impl Replacement {
    /// `None` while the `live` StatefulSet is in mid-change, of which a new one would know nothing.
    pub fn of(wanted: &Value, live: &Child) -> Option<Self> {
        let Set { is_observed, pods, updated, replicas, .. } = live.set;
        let ours = &wanted["template"]["metadata"]["annotations"];
        let theirs = entries(&live.spec["template"]["metadata"]["annotations"])
            .filter(|(key, _)| ours.get(key).is_none());
        let annotations =
            theirs.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())));
        (is_observed && updated == pods && wanted["replicas"] == replicas)
            .then(|| Self { replicas: to_i32(replicas), annotations: annotations.collect() })
    }

    /// Gives a StatefulSet's manifest the annotations, so that its pods are as they were.
    pub fn annotate(&self, set: &mut Value) {
        for (key, value) in &self.annotations {
            object_at(set, &["spec", "template", "metadata", "annotations"])
                .entry(key)
                .or_insert(json!(value));
        }
    }
}

fn templates_mut(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    spec.get_mut(TEMPLATES).and_then(Value::as_array_mut).into_iter().flatten()
}

fn name(claim: &Value) -> &str {
    claim["metadata"]["name"].as_str().unwrap_or_default()
}

fn size(claim: &Value) -> Option<f64> {
    quantity::of(claim.pointer(REQUEST)?)
}
