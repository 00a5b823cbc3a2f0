//! Kubernetes' strategic merge patch for pods, on raw JSON.
//!
//! The result equals that of `kubectl patch --type=strategic`, list order included. Fields that
//! [`schema`] does not name merge as in a JSON merge patch, so unknown ones pass through.
//! No crate does this on raw JSON, and a typed pod would drop those fields.

mod list;
mod schema;

use std::collections::HashSet;

use schema::Schema;
use serde_json::{Map, Value};

type Fields = Map<String, Value>;

const DIRECTIVE: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const DELETE_FROM: &str = "$deleteFromPrimitiveList/";
const SET_ORDER: &str = "$setElementOrder/";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}{problem}", if path.is_empty() { String::new() } else { format!("{path}: ") })]
pub struct Error {
    path: String,
    problem: Problem,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
enum Problem {
    #[error("must be an object")]
    NotAnObject,
    #[error("must be a list")]
    NotAList,
    #[error("an item lacks its merge key {0:?}")]
    NoMergeKey(&'static str),
    #[error("$patch must be replace or delete, not {0}")]
    UnknownDirective(Value),
    #[error("{0:?} is set, so $retainKeys must list it")]
    NotRetained(String),
    #[error("the items must all be in $setElementOrder, in the same order")]
    OrderMismatch,
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { path: String::new(), problem }
    }
}

impl Error {
    fn within(mut self, field: &str) -> Self {
        self.path =
            if self.path.is_empty() { field.into() } else { format!("{field}.{}", self.path) };
        self
    }
}

/// Patches a pod or a pod template. After an error it may be half patched.
pub fn apply(pod: &mut Value, patch: &Value) -> Result<(), Error> {
    match (pod, patch) {
        (Value::Object(pod), Value::Object(patch)) => merge_object(pod, patch, Schema::Pod),
        _ => Err(Problem::NotAnObject.into()),
    }
}

fn merge_object(live: &mut Fields, patch: &Fields, schema: Schema) -> Result<(), Error> {
    if let Some(directive) = patch.get(DIRECTIVE) {
        *live = match directive.as_str() {
            Some("replace") => patch.clone(),
            Some("delete") => Fields::new(),
            _ => return Err(Problem::UnknownDirective(directive.clone()).into()),
        };
        live.remove(DIRECTIVE);
        return Ok(());
    }
    if let Some(keys) = patch.get(RETAIN_KEYS) {
        retain_keys(live, patch, keys)?;
    }
    for (name, order) in directives(patch, SET_ORDER) {
        merge_in_order(live, patch, name, order, schema).map_err(|error| error.within(name))?;
    }
    for (name, value) in patch.iter().filter(|(name, _)| !is_directive(name)) {
        if !patch.contains_key(&format!("{SET_ORDER}{name}")) {
            merge_field(live, name, value, schema).map_err(|error| error.within(name))?;
        }
    }
    for (name, unwanted) in directives(patch, DELETE_FROM) {
        if let Some(Value::Array(items)) = live.get_mut(name) {
            let unwanted = as_list(unwanted).map_err(|error| error.within(name))?;
            let unwanted: HashSet<_> = unwanted.iter().collect();
            items.retain(|item| !unwanted.contains(item));
        }
    }
    Ok(())
}

fn merge_field(live: &mut Fields, name: &str, patch: &Value, schema: Schema) -> Result<(), Error> {
    match (live.get_mut(name), patch) {
        (Some(Value::Object(live)), Value::Object(patch)) => {
            merge_object(live, patch, schema.child(name))?
        }
        (Some(Value::Array(live)), Value::Array(patch)) => {
            list::merge(live, patch, schema.strategy(name), schema.child(name))?;
        }
        // With nothing to merge into, the patch's value is taken as it is.
        _ => match without_directives(&without_nulls(patch)).filter(|value| !value.is_null()) {
            Some(value) => drop(live.insert(name.into(), value)),
            None => drop(live.remove(name)),
        },
    }
    Ok(())
}

fn merge_in_order(
    live: &mut Fields,
    patch: &Fields,
    name: &str,
    order: &Value,
    schema: Schema,
) -> Result<(), Error> {
    let order = as_list(order)?;
    let items = patch.get(name).map(as_list).transpose()?;
    let current = live.get(name).map(as_list).transpose()?;
    if current.is_some() || items.is_some() {
        let merged =
            list::merge_in_order(current, items, order, schema.strategy(name), schema.child(name))?;
        live.insert(name.into(), Value::Array(merged));
    }
    Ok(())
}

fn retain_keys(live: &mut Fields, patch: &Fields, keys: &Value) -> Result<(), Error> {
    let keys = as_list(keys).map_err(|error| error.within(RETAIN_KEYS))?;
    let keys: HashSet<_> = keys.iter().filter_map(Value::as_str).collect();
    let retained = |name: &str| keys.contains(name);
    let mut set = patch.iter().filter(|(name, value)| !value.is_null() && !is_directive(name));
    if let Some((name, _)) = set.find(|(name, _)| !retained(name)) {
        return Err(Problem::NotRetained(name.clone()).into());
    }
    live.retain(|name, _| retained(name));
    Ok(())
}

fn is_directive(name: &str) -> bool {
    name == RETAIN_KEYS || name.starts_with(DELETE_FROM) || name.starts_with(SET_ORDER)
}

/// The directives with this prefix, each with the field that it is about.
fn directives<'a>(
    patch: &'a Fields,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a Value)> {
    patch.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, value)))
}

fn as_list(value: &Value) -> Result<&[Value], Error> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| Problem::NotAList.into())
}

pub(crate) fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            set.map(|(name, value)| (name.clone(), without_nulls(value))).collect()
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        _ => value.clone(),
    }
}

/// The value without the objects in it that have a `$patch` key. `None` if the value itself is such
/// an object.
fn without_directives(value: &Value) -> Option<Value> {
    match value {
        Value::Object(fields) if fields.contains_key(DIRECTIVE) => None,
        Value::Object(fields) => {
            let kept =
                fields.iter().filter_map(|(name, v)| Some((name.clone(), without_directives(v)?)));
            Some(kept.collect())
        }
        Value::Array(items) => Some(items.iter().filter_map(without_directives).collect()),
        _ => Some(value.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unknown_fields_pass_through_and_merge_as_json() {
        let mut pod = json!({"spec": {"future": {"keep": 1, "list": [{"name": "a"}]}}});
        apply(&mut pod, &json!({"spec": {"future": {"list": [{"name": "b"}]}}})).unwrap();
        assert_eq!(pod, json!({"spec": {"future": {"keep": 1, "list": [{"name": "b"}]}}}));
    }

    #[test]
    fn an_error_names_the_field() {
        let mut pod = json!({"spec": {"containers": [{"name": "a", "env": [{"name": "X"}]}]}});
        let patch = json!({"spec": {"containers": [{"name": "a", "env": [{"value": "1"}]}]}});
        let error = apply(&mut pod, &patch).unwrap_err();
        assert_eq!(error.to_string(), "spec.containers.env: an item lacks its merge key \"name\"");
    }
}
