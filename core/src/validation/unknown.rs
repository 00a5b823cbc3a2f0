//! Reading JSON as a type, and finding the fields that the type would drop.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// Reads a value, naming the field that has the wrong type.
///
/// Always parse a typed pod through this function. Each further deserializer that the pod type is
/// compiled for adds half a megabyte of code.
pub fn typed<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// The paths of the fields in `value` that the type `T` does not have. Empty if `value` cannot be
/// read as a `T` at all.
pub(crate) fn unknown_fields<T: Serialize + DeserializeOwned>(value: &Value) -> Vec<String> {
    let mut unknown = Vec::new();
    if let Ok(known) = typed::<T>(value)
        .and_then(|known| serde_json::to_value(known).map_err(|error| error.to_string()))
    {
        compare(value, &known, "", &mut unknown);
    }
    unknown
}

fn compare(given: &Value, known: &Value, path: &str, unknown: &mut Vec<String>) {
    match (given, known) {
        (Value::Object(given), Value::Object(known)) => {
            // Keys that start with `$` are patch directives, not fields.
            for (name, field) in
                given.iter().filter(|(name, field)| !name.starts_with('$') && !field.is_null())
            {
                let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                match known.get(name) {
                    Some(known) => compare(field, known, &path, unknown),
                    // A list that is known may still be left out when it is empty.
                    None if field.as_array().is_some_and(Vec::is_empty) => {}
                    None => unknown.push(path),
                }
            }
        }
        (Value::Array(given), Value::Array(known)) => {
            for (i, (given, known)) in given.iter().zip(known).enumerate() {
                compare(given, known, &format!("{path}[{i}]"), unknown);
            }
        }
        _ => {}
    }
}
