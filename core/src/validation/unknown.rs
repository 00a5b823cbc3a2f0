//! Reading JSON as a type, and finding the fields that the type would drop.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// Reads a value, naming the field that has the wrong type.
///
/// Every reading of a pod goes through here: each other deserializer adds half a megabyte of code.
pub fn typed<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// The paths in `value` that do not survive being read as a `T`. None if it cannot be read at all.
pub fn unknown_fields<T: Serialize + DeserializeOwned>(value: &Value) -> Vec<String> {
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
            // Those with a `$` are directives of a patch.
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
