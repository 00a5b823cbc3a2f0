//! What the validation of our own kinds has in common.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube_core::Resource;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{api::marks, objects::scaled, spread::Violations};

#[derive(Debug, Default)]
pub struct Findings {
    pub errors: Violations,
    pub warnings: Violations,
}

/// One of our own kinds.
pub trait Extension:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Serialize + Send + Sync + 'static
{
    fn check(&self, found: &mut Findings);

    /// Refuses a setting that cannot work, unless the stored object already has it. Only admission
    /// calls this method, so the controller keeps acting on such a stored object.
    fn check_new(&self, _previous: Option<&Self>, _wrong: &mut Violations) {}

    /// Refuses a change to an immutable field.
    fn check_update(&self, _previous: &Self, _wrong: &mut Violations) {}
}

/// Reads a manifest, naming the field that has the wrong type.
pub fn parse<K: Extension>(manifest: &Value) -> Result<K, Violations> {
    serde_path_to_error::deserialize(manifest)
        .map_err(|error| Violations::of(error.path().to_string(), error.inner().to_string()))
}

/// Checks a field that names another object. The name will be put into a request's path.
pub(crate) fn check_name(field: &str, name: &str, wrong: &mut Violations) {
    if !marks::is_domain(name) {
        wrong.add(field, format!("{name:?} is not the name of an object in this namespace"));
    }
}

pub(crate) fn check_count(field: &str, count: Option<i32>, wrong: &mut Violations) {
    if count.is_some_and(i32::is_negative) {
        wrong.add(field, "must not be negative");
    }
}

/// Checks a limit that is either a count or a percentage.
pub(crate) fn check_limit(field: &str, limit: Option<&IntOrString>, wrong: &mut Violations) {
    match limit.map(|limit| (limit, scaled(limit, 100))) {
        None | Some((IntOrString::Int(_), Some(1..)) | (_, Some(1..=100))) => {}
        Some(_) => wrong
            .add(field, "must be a count from 1, or a whole percentage from \"1%\" to \"100%\""),
    }
}
