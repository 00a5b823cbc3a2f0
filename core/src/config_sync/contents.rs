//! From a ConfigMap to the configuration that it stands for.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Config, ConfigFile, ConfigSyncSpec, Parameters, file};
use crate::{
    hook::uses_file,
    objects::{Labels, Version},
};

/// The restart key that stands for all of `binaryData`. No ConfigMap can have a key with parentheses.
const BINARY: &str = "(binaryData)";

/// As much of a ConfigMap as a ConfigSync reads.
#[derive(Debug, Deserialize)]
pub struct StoredConfigMap {
    pub(super) metadata: Metadata,
    #[serde(flatten)]
    pub(super) contents: Contents,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub name: String,
    pub uid: String,
    pub resource_version: Version,
    pub labels: Labels,
    pub owner_references: Vec<OwnerReference>,
}

/// The data of a ConfigMap.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Contents {
    data: Option<Parameters>,
    /// The values are in base64.
    binary_data: Option<Parameters>,
}

impl Config {
    /// An error says what is wrong with the spec's file, and quotes no value.
    pub fn read(sync: &str, spec: &ConfigSyncSpec, contents: &Contents) -> Result<Self, String> {
        let mut parameters = contents.data.clone().unwrap_or_default();
        let binary = contents.binary_data.clone().unwrap_or_default();
        let (mut undeclared, mut text) = (vec![BINARY], None);
        if let Some(ConfigFile { key, format }) = &spec.file {
            let missing = || {
                if binary.contains_key(key) {
                    format!("{key} is in binaryData, since it is not UTF-8; save it as that")
                } else {
                    format!("it has no key {key:?}")
                }
            };
            let text = text.insert(parameters.remove(key).ok_or_else(missing)?);
            let found = file::parse(text, *format, &spec.restart_keys);
            parameters.retain(|other, _| spec.restart_keys.contains(other));
            parameters.extend(found.map_err(|why| format!("{key}, {why}"))?);
            undeclared.extend(file::directives(*format));
        }
        parameters.insert(BINARY.into(), json!(binary).to_string());
        let undeclared = undeclared.into_iter().map(String::from);
        let undeclared = Vec::from_iter(undeclared.filter(|key| !spec.restart_keys.contains(key)));
        let restart_keys = [&spec.restart_keys[..], &undeclared].concat();
        let mut config = Self::new(sync, parameters, &restart_keys).with_spec(spec);
        config.undeclared.extend(undeclared);
        Ok(match text.filter(|_| uses_file(&spec.hook.steps)) {
            Some(text) => config.with_file(text),
            None => config,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    fn read(file: Value, body: &str, config_map: Value) -> Result<Config, String> {
        let hook = json!({"steps": [{"path": "/", "body": body}]});
        let spec = json!({"configMap": "c", "selector": {}, "file": file, "hook": hook});
        Config::read("app", &from_value(spec).unwrap(), &from_value(config_map).unwrap())
    }

    #[test]
    fn what_cannot_be_pushed_is_a_restart_key_and_leaves_the_version_as_it_is() {
        let file = json!({"key": "f", "format": "Equals"});
        let plain = read(file.clone(), "", json!({"data": {"f": "a = 1"}})).unwrap();
        assert_eq!(plain.version, "a24204051c");
        for changed in [
            json!({"data": {"f": "a = 1\nINCLUDE_dir 'conf.d'"}}),
            json!({"data": {"f": "a = 1"}, "binaryData": {"key": "AA=="}}),
        ] {
            let changed = read(file.clone(), "", changed).unwrap();
            assert!(changed.version == plain.version && changed.restart != plain.restart);
        }
        let latin = read(file, "", json!({"binaryData": {"f": "6Q=="}}));
        assert!(latin.unwrap_err().contains("is not UTF-8"));
    }

    #[test]
    fn a_hook_that_sends_the_file_hears_of_any_edit() {
        let file = json!({"key": "f", "format": "Equals"});
        let [before, after] = ["a = 1", "a = 1 # why"]
            .map(|text| read(file.clone(), "${file}", json!({"data": {"f": text}})).unwrap());
        assert_ne!(before.version, after.version);
        assert_eq!(after.variable("file", &Value::Null), Some(Ok(json!("a = 1 # why"))));
    }
}
