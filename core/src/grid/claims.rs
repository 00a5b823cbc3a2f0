//! A unit's claim templates, and growing the claims that were made from them.
//!
//! Kubernetes does not let a StatefulSet's claim templates change, and does not resize its claims. So
//! we grow the claims one by one, and then delete the StatefulSet without its pods and make it again.

use serde_json::{Value, json};

use super::{Child, MANAGER, Replacement, Set, UnitClaim};
use crate::{
    api::to_i32,
    json::{entries, items, object_at},
    quantity,
};

const TEMPLATES: &str = "volumeClaimTemplates";
const REQUEST: &str = "/spec/resources/requests/storage";

/// A claim whose size is changing.
#[derive(Clone, Debug, PartialEq)]
pub struct Growth<'a> {
    pub claim: &'a str,
    /// The patch that changes the claim's request, unless it is already right.
    pub patch: Option<Value>,
    /// Whether the claim belongs to a current member, and its capacity is too small. The unit does not
    /// wait for the claims of former members.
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

/// The claim templates of a StatefulSet's spec without their sizes, which are all that may change.
pub(super) fn without_sizes(spec: &Value) -> Vec<Value> {
    let mut spec = spec.clone();
    templates_mut(&mut spec)
        .for_each(|template| drop(template.pointer_mut(REQUEST).map(Value::take)));
    items(&spec[TEMPLATES]).cloned().collect()
}

pub(super) fn names(spec: &Value) -> impl Iterator<Item = &str> {
    items(&spec[TEMPLATES]).map(name)
}

/// Whether the `wanted` spec has other claim sizes than the `live` spec. Fails if it has another
/// storage class.
pub(crate) fn are_resized(wanted: &Value, live: &Value) -> Result<bool, String> {
    let class = |template: &Value| {
        let class = template["spec"]["storageClassName"].as_str();
        class.map_or("the default".into(), |class| format!("{class:?}"))
    };
    if let Some((new, old)) = pairs(wanted, live).find(|(new, old)| class(new) != class(old)) {
        return Err(format!(
            "claim {} has the class {}, which cannot become {}; set it back, or add a new unit",
            name(new),
            class(old),
            class(new)
        ));
    }
    Ok(pairs(wanted, live).any(|(new, old)| size(new) != size(old)))
}

/// Refuses a smaller size once every claim has reached the larger one. Until then a size can be taken
/// back.
pub fn check_shrinking(wanted: &Value, live: &Child, claims: &[Value]) -> Result<(), String> {
    for (_, old) in pairs(wanted, &live.spec).filter(|(new, old)| size(new) < size(old)) {
        let own = Vec::from_iter(claims.iter().filter(|claim| ordinal(claim, old, live).is_some()));
        if !own.is_empty() && own.iter().all(|claim| capacity(claim) >= size(old)) {
            let (name, has) = (name(old), old.pointer(REQUEST).and_then(Value::as_str));
            return Err(format!(
                "claim {name} has {}, and cannot shrink; set it back, or add a new unit",
                has.unwrap_or_default()
            ));
        }
    }
    Ok(())
}

/// Each claim template of the `wanted` spec, with the template of the same name in the `live` spec.
fn pairs<'a>(wanted: &'a Value, live: &'a Value) -> impl Iterator<Item = (&'a Value, &'a Value)> {
    let namesake = move |new| items(&live[TEMPLATES]).find(|old| name(old) == name(new));
    items(&wanted[TEMPLATES]).filter_map(move |new| Some((new, namesake(new)?)))
}

/// If the `wanted` manifest has other claim sizes or classes than the `live` StatefulSet, gives it the
/// live claim templates. The API server would refuse it otherwise.
pub fn keep_templates(wanted: &mut Value, live: &Child) {
    if are_resized(&wanted["spec"], &live.spec) != Ok(false) {
        wanted["spec"][TEMPLATES] = live.spec[TEMPLATES].clone();
    }
}

/// The `live` StatefulSet's claims, among a namespace's `claims`, that do not yet have the size in the
/// `wanted` spec.
pub fn growths<'a>(wanted: &Value, live: &Child, claims: &'a [Value]) -> Vec<Growth<'a>> {
    let Set { first_ordinal, replicas, .. } = live.set;
    let growth = |claim: &'a Value| {
        let (template, ordinal) = items(&wanted[TEMPLATES])
            .find_map(|template| Some((template, ordinal(claim, template, live)?)))?;
        let patch = |request| {
            let spec = json!({"resources": {"requests": {"storage": request}}});
            json!({"metadata": {"uid": claim["metadata"]["uid"]}, "spec": spec})
        };
        Some(Growth {
            claim: name(claim),
            patch: next_request(claim, template).map(patch),
            is_awaited: (first_ordinal..first_ordinal + replicas).contains(&ordinal)
                && capacity(claim).is_some()
                && capacity(claim) < size(template),
        })
    };
    let staying = claims.iter().filter(|claim| claim["metadata"]["deletionTimestamp"].is_null());
    staying.filter_map(growth).filter(|one| one.patch.is_some() || one.is_awaited).collect()
}

/// The request that a claim should have, if it has another. We lower only a request that we raised.
fn next_request(claim: &Value, template: &Value) -> Option<Value> {
    let wanted = template.pointer(REQUEST).cloned();
    if size(claim) < size(template) {
        return wanted;
    }
    // Kubernetes lowers a request only to above the capacity.
    let least = capacity(claim)? + 1.0;
    let is_ours = items(&claim["metadata"]["managedFields"]).any(|one| one["manager"] == MANAGER);
    if !is_ours || size(claim)? <= size(template)?.max(least) {
        return None;
    }
    if size(template)? >= least { wanted } else { Some(json!(format!("{least:.0}"))) }
}

/// The ordinal of the claim's pod, if the claim was made from this template of this StatefulSet.
fn ordinal(claim: &Value, template: &Value, set: &Child) -> Option<u64> {
    name(claim).strip_prefix(&format!("{}-{}-", name(template), set.name()))?.parse().ok()
}

fn capacity(claim: &Value) -> Option<f64> {
    quantity::of(&claim["status"]["capacity"]["storage"])
}

impl Replacement {
    /// Returns `None` while the `live` StatefulSet is being updated or scaled, since a new StatefulSet
    /// would not know how far that had come.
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

    /// Adds the annotations to the pod template of a StatefulSet's manifest, so that its pods do not
    /// restart.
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
