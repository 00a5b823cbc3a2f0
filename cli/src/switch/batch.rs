//! Remembering which switches were set by a command for many objects, so that the opposite command
//! clears only those switches.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::api::marks;

/// The selection of a command that did not name its objects, but used `--all`, `-A` or `-l`.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Batch {
    pub all_namespaces: bool,
    pub labels: Option<String>,
}

/// The contents of one object's annotation: for each switch that is on, the batch that set it.
#[derive(Default, Deserialize, Serialize)]
pub struct Batches(BTreeMap<String, Batch>);

impl Batch {
    /// Whether a command for this batch may clear a switch that was set by the batch `set_in`.
    /// `None` means that the switch was set on the object by name.
    ///
    /// A switch that was set by name, or for a narrower selection, was set for a separate reason,
    /// so it stays on.
    pub fn ends(&self, set_in: Option<&Self>) -> bool {
        let takes_in = |other: &Self| {
            self.all_namespaces >= other.all_namespaces
                && (self.labels.is_none() || self.labels == other.labels)
        };
        set_in.is_some_and(|other| other == self || !takes_in(other))
    }
}

impl Batches {
    pub fn of(manifest: &Value) -> Self {
        let noted = manifest["metadata"]["annotations"][marks::SWITCHED].as_str();
        noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn get(&self, switch: &str) -> Option<&Batch> {
        self.0.get(switch)
    }

    /// The JSON patch operations that record `batch` as having set a switch. With `None`, they
    /// remove the switch's entry.
    pub fn operations(
        mut self,
        manifest: &Value,
        switch: &str,
        batch: Option<&Batch>,
    ) -> Vec<Value> {
        let before = match batch {
            Some(batch) => self.0.insert(switch.into(), batch.clone()),
            None => self.0.remove(switch),
        };
        let path = format!("/metadata/annotations/{}", marks::SWITCHED.replace('/', "~1"));
        let value = json!(self).to_string();
        match manifest["metadata"].get("annotations") {
            _ if before.as_ref() == batch => Vec::new(),
            _ if self.0.is_empty() => vec![json!({"op": "remove", "path": path})],
            Some(_) => vec![json!({"op": "add", "path": path, "value": value})],
            None => vec![
                json!({"op": "add", "path": "/metadata/annotations", "value": {marks::SWITCHED: value}}),
            ],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_does_not_end_what_was_set_for_fewer_objects() {
        let batch = |all_namespaces, labels: Option<&str>| Batch {
            all_namespaces,
            labels: labels.map(String::from),
        };
        let (every, namespace, team) =
            (batch(true, None), batch(false, None), batch(true, Some("team=a")));
        let ended_by = |resume: &Batch| {
            [None, Some(&team), Some(&namespace), Some(&every)].map(|one| resume.ends(one))
        };
        assert_eq!(ended_by(&every), [false, false, false, true]);
        assert_eq!(ended_by(&namespace), [false, true, true, true]);
    }
}
