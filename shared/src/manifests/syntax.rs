//! YAML and JSON as kubectl reads them, where that differs from the standards.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, budget::BudgetBreach};

const MAX_DOCUMENTS: usize = 50_000;
const MAX_DEPTH: usize = 128;
/// The limit on the number of values. Keys count as values, and an alias counts as all the values
/// that it expands to.
const MAX_VALUES: usize = 4_000_000;

/// A value, and the paths in it whose own value a later `<<` has replaced.
pub struct Node {
    pub value: Value,
    pub overridden: Vec<String>,
}

/// The documents that are not empty.
pub(crate) fn documents(text: &str) -> Result<Vec<Node>, Box<serde_saphyr::Error>> {
    // JSON objects may follow one another, as `jq` prints them, which YAML does not allow.
    if let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(documents);
    }
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        emit_comments: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: usize::MAX },
        // Some of the parser's limits are raised here. That is safe, because the limit on values
        // also bounds them.
        budget: serde_saphyr::budget! {
            max_documents: MAX_DOCUMENTS,
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_recorded_anchor_events: 2 * MAX_VALUES,
            max_events: usize::MAX,
            max_aliases: usize::MAX,
            max_anchors: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(Box::new)
}

/// If the text was refused for exceeding a limit, describes that limit.
pub(crate) fn passed_limit(error: &serde_saphyr::Error) -> Option<String> {
    let breach = match error.without_snippet() {
        serde_saphyr::Error::Budget { breach, .. } => breach,
        serde_saphyr::Error::AliasError { error, .. } => return passed_limit(error),
        _ => return None,
    };
    let limit = match breach {
        BudgetBreach::Documents { .. } => format!("{MAX_DOCUMENTS} documents; split it"),
        BudgetBreach::Depth { .. } => format!("{MAX_DEPTH} levels of nesting"),
        BudgetBreach::Nodes { .. } | BudgetBreach::RecordedAnchorEvents { .. } => {
            format!("{MAX_VALUES} values, with its aliases expanded; split it")
        }
        BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. } => {
            "64 MiB of text, with its aliases expanded; split it".into()
        }
        _ => return None,
    };
    Some(format!("more than the limit of {limit}"))
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AsKubectl)
    }
}

fn scalar<E>(value: impl Into<Value>) -> Result<Node, E> {
    Ok(Node { value: value.into(), overridden: Vec::new() })
}

struct AsKubectl;

impl<'de> Visitor<'de> for AsKubectl {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E: Error>(self) -> Result<Node, E> {
        scalar(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Node, E> {
        scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Node, E> {
        scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Node, E> {
        scalar(value)
    }

    /// kubectl sends `2.0` as `2`.
    fn visit_f64<E: Error>(self, value: f64) -> Result<Node, E> {
        let whole = value as i64;
        if whole as f64 == value { scalar(whole) } else { scalar(value) }
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Node, E> {
        scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Node, A::Error> {
        let (mut items, mut overridden) = (Vec::new(), Vec::new());
        while let Some(item) = seq.next_element::<Node>()? {
            overridden
                .extend(item.overridden.iter().map(|path| format!("[{}]{path}", items.len())));
            items.push(item.value);
        }
        Ok(Node { value: items.into(), overridden })
    }

    /// As in kubectl, the last value of a repeated key wins. A later `<<` also replaces earlier
    /// keys, although standard YAML says that it never does.
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let (mut fields, mut overridden) = (Map::new(), Vec::new());
        while let Some((key, field)) = map.next_entry::<Node, Node>()? {
            let key = match key.value {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => return Err(A::Error::custom("a key must be text; quote it")),
            };
            overridden.extend(field.overridden.iter().map(|path| format!(".{key}{path}")));
            let sources = match field.value {
                Value::Array(sources) if key == "<<" => sources,
                source @ Value::Object(_) if key == "<<" => vec![source],
                value => {
                    fields.insert(key, value);
                    continue;
                }
            };
            let mut merged = Map::new();
            for source in sources.into_iter().rev() {
                let Value::Object(source) = source else {
                    return Err(A::Error::custom("<< takes a map, or a list of maps"));
                };
                merged.extend(source);
            }
            for (key, value) in merged {
                if fields.get(&key).is_some_and(|own| *own != value) {
                    overridden.push(format!(".{key}"));
                }
                fields.insert(key, value);
            }
        }
        Ok(Node { value: fields.into(), overridden })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(text: &str) -> (Value, Vec<String>) {
        let Node { value, overridden } = documents(text).unwrap().remove(0);
        (value, overridden)
    }

    #[test]
    fn scalars_and_repeated_keys_are_read_as_kubectl_does() {
        let (value, _) = read("{a: 0600, a: 0644, b: 2.0, c: 1e1, d: 2.5, on: yes, 010: '2.0'}");
        assert_eq!(value, json!({"a": 420, "b": 2, "c": 10, "d": 2.5, "true": true, "8": "2.0"}));
        assert_eq!(read(r#"{"b": 2.0}"#).0, json!({"b": 2}));
    }

    #[test]
    fn a_merge_replaces_the_keys_before_it_and_that_is_noted() {
        let (value, overridden) = read(
            "list:\n- &x {a: 1}\n- &z {a: 2, b: 2}\n- {<<: *x, a: 3}\n- {a: 3, b: 2, <<: [*x, *z]}",
        );
        assert_eq!(
            value["list"].as_array().unwrap()[2..],
            [json!({"a": 3}), json!({"a": 1, "b": 2})]
        );
        assert_eq!(overridden, [".list[3].a"]);
    }
}
