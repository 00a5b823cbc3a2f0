//! Reading raw manifests, in which any field may be missing or of another type.

use serde_json::{Map, Value, json};

/// The lists of a pod's spec that hold containers.
pub(crate) const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

pub fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

pub fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> + Clone {
    object.as_object().into_iter().flatten()
}

pub fn name(item: &Value) -> &str {
    item["name"].as_str().unwrap_or_default()
}

/// The containers and init containers of a pod, a template or a patch.
pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> + Clone {
    CONTAINER_LISTS.into_iter().flat_map(|list| items(&pod["spec"][list]))
}

pub(crate) fn containers_mut(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod.get_mut("spec").and_then(Value::as_object_mut).into_iter().flatten();
    let lists = fields.filter(|(list, _)| CONTAINER_LISTS.contains(&list.as_str()));
    lists.filter_map(|(_, list)| list.as_array_mut()).flatten()
}

pub fn container<'a>(pod: &'a Value, named: &str) -> Option<&'a Value> {
    containers(pod).find(|container| name(container) == named)
}

/// Keeps the items of the list in `field` that `keep` accepts. If no item is left, the field is
/// removed.
pub fn retain(object: &mut Value, field: &str, keep: impl FnMut(&Value) -> bool) {
    if let Some(Value::Array(list)) = object.get_mut(field) {
        list.retain(keep);
        if list.is_empty() {
            remove(object, field);
        }
    }
}

pub fn remove(object: &mut Value, field: &str) -> Option<Value> {
    object.as_object_mut()?.remove(field)
}

/// The object at a path. Any value along the path that is missing or is not an object is replaced
/// by an empty object.
pub fn object_at<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Map<String, Value> {
    match value_at(value, path) {
        Value::Object(object) => object,
        other => {
            *other = json!({});
            object_at(other, &[])
        }
    }
}

pub(crate) fn value_at<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(value, |value, key| object_at(value, &[]).entry(*key).or_insert(Value::Null))
}
