//! Kruise's list of the custom kinds that may be spread.

use serde::Deserialize;
use serde_json::Value;

use super::Kind;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AllowList {
    entries: Vec<Allowed>,
    /// Why the ConfigMap's latest contents could not be parsed. `entries` is then the last good
    /// list.
    error: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allowed {
    pub kind: Kind,
    /// The version that `replicas_path` is written for.
    pub version: String,
    pub replicas_path: Option<String>,
    /// The custom kinds that may stand between such a workload and its pods.
    pub links: Vec<Kind>,
}

impl AllowList {
    pub const CONFIG_MAP: &str = "kruise-configuration";
    pub const KEY: &str = "WorkloadSpread_Watch_Custom_Workload_WhiteList";

    /// The list that has just this kind.
    pub fn of(kind: &Kind) -> Self {
        let (version, replicas_path, links) = Default::default();
        Self {
            entries: vec![Allowed { kind: kind.clone(), version, replicas_path, links }],
            error: None,
        }
    }

    /// The list that a ConfigMap contains. If the ConfigMap is malformed, the present entries stay
    /// in force.
    pub fn updated(&self, config_map: &Value) -> Self {
        let text = config_map["data"][Self::KEY].as_str().filter(|text| !text.trim().is_empty());
        match text.map_or(Ok(Vec::new()), parse) {
            Ok(entries) => Self { entries, error: None },
            Err(why) => {
                let (key, name) = (Self::KEY, Self::CONFIG_MAP);
                let error = Some(format!("{key} in ConfigMap {name} is malformed: {why}"));
                Self { entries: self.entries.clone(), error }
            }
        }
    }

    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    pub fn get(&self, kind: &Kind) -> Option<&Allowed> {
        self.entries.iter().find(|entry| entry.kind == *kind)
    }

    /// The path to a custom kind's replica count, if the list gives a path.
    pub fn replicas_path(&self, kind: &Kind) -> Option<&str> {
        if kind.is_custom() { self.get(kind)?.replicas_path.as_deref() } else { None }
    }

    /// Checks that a workload of this kind may be a target. The error says how to allow the kind.
    pub fn check(&self, kind: &Kind) -> Result<(), String> {
        if !kind.is_custom() || self.get(kind).is_some() {
            return Ok(());
        }
        let fix =
            self.error().unwrap_or("check its spelling, or add it to the chart's customWorkloads");
        Err(format!("{kind} is not on the allow-list; {fix}"))
    }

    /// Whether a workload of kind `link` may stand between a `target` and its pods.
    pub fn links(&self, target: &Kind, link: &Kind) -> bool {
        match self.get(target) {
            Some(entry) if target.is_custom() => link.is_built_in() || entry.links.contains(link),
            _ => target.delegate().as_ref() == Some(link),
        }
    }

    /// Whether a workload of this kind may have a target of any kind above it.
    pub fn is_link(&self, link: &Kind) -> bool {
        matches!(link, Kind::ReplicaSet | Kind::Job)
            || self.entries.iter().any(|entry| self.links(&entry.kind, link))
    }
}

#[derive(Deserialize)]
struct Document {
    workloads: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    group: String,
    #[serde(default)]
    version: String,
    kind: String,
    replicaspath: Option<String>,
    subresources: Option<Vec<Entry>>,
}

fn parse(text: &str) -> Result<Vec<Allowed>, String> {
    let json = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let document: Document = serde_path_to_error::deserialize(with_lowercase_keys(json))
        .map_err(|error| error.to_string())?;
    let kind = |entry: &Entry| Kind::in_group(&entry.group, &entry.kind);
    // A list written for Kruise may name kinds that we cannot serve. Those entries are skipped, and
    // the other entries still apply.
    let allowed = |entry: Entry| {
        let (links, kind) =
            (entry.subresources.iter().flatten().filter_map(kind).collect(), kind(&entry)?);
        let path = entry.replicaspath.map(|path| path.trim_start_matches('.').to_owned());
        let replicas_path = path.filter(|path| !path.is_empty());
        Some(Allowed { kind, links, version: entry.version, replicas_path })
    };
    Ok(document.workloads.into_iter().flatten().filter_map(allowed).collect())
}

/// Go matches keys in any case, and Kruise's users rely on that.
fn with_lowercase_keys(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, field)| (key.to_lowercase(), with_lowercase_keys(field)))
            .collect(),
        Value::Array(items) => items.into_iter().map(with_lowercase_keys).collect(),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const FLEET: &str = r#"{"Workloads": [{"Group": "example.io", "version": "v1", "KIND": "Fleet",
        "ReplicasPath": ".spec.size", "subResources": [{"group": "example.io", "kind": "Shard"}]}]}"#;

    fn holding(text: &str) -> Value {
        json!({"data": {AllowList::KEY: text}})
    }

    fn kind(name: &str) -> Kind {
        Kind::in_group("example.io", name).unwrap()
    }

    #[test]
    fn keys_are_read_in_any_case_and_a_link_is_no_target() {
        let list = AllowList::default().updated(&holding(FLEET));
        assert_eq!(list.replicas_path(&kind("Fleet")), Some("spec.size"));
        assert!(
            list.check(&kind("Shard"))
                .unwrap_err()
                .contains("Shard.example.io is not on the allow-list")
        );
        let links = [kind("Shard"), Kind::Job, Kind::CloneSet]
            .map(|link| list.links(&kind("Fleet"), &link));
        assert_eq!(links, [true, true, false]);
        assert!(list.is_link(&kind("Shard")) && !AllowList::default().is_link(&kind("Shard")));
    }

    #[test]
    fn a_malformed_list_keeps_the_last_good_one_and_a_missing_one_is_empty() {
        let list = AllowList::default()
            .updated(&holding(FLEET))
            .updated(&holding(r#"{"workloads": [{}]}"#));
        assert_eq!(list.check(&kind("Fleet")), Ok(()));
        assert!(
            list.check(&kind("Other"))
                .unwrap_err()
                .contains("malformed: workloads[0]: missing field `kind`")
        );
        assert_eq!(list.updated(&Value::Null), AllowList::default());
    }
}
