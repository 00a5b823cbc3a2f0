//! One version of a configuration, and how much of it a pod has.

use std::collections::{BTreeMap, BTreeSet};

use kube_core::Selector;
use serde_json::{Value, json};

use super::{Canary, ConfigSyncSpec, ConfigSyncStatus, history::History};
use crate::{
    api::marks,
    hook::{Hook, passes_on_removals},
    objects::Endpoint,
    spread::stable_hash,
};

const MAX_REMOVED: usize = 100;

pub type Parameters = BTreeMap<String, String>;

/// One version of a ConfigSync's configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The key of the pods' annotation.
    pub mark: String,
    pub version: String,
    /// The parameters that are pushed, which are all but the restart keys.
    pub parameters: Parameters,
    /// A hash of the value of each restart key.
    pub(super) restart: Parameters,
    /// The restart keys that the spec does not list, such as `binaryData` and `include` lines.
    pub(super) undeclared: BTreeSet<String>,
    /// The text of the spec's file, if the hook sends it whole.
    file: Option<String>,
    /// The parameters that earlier versions had, for `status.removedKeys`.
    pub(super) removed: Vec<String>,
    /// The configuration in the proven copy, if there is a copy.
    pub(super) copy: Option<Box<Self>>,
    pub(super) selector: String,
    /// A hash of what the hook sends.
    pub(super) hook: String,
    pub(super) canary: Option<Canary>,
    /// Whether names that differ only in case are one parameter, as in a server's file.
    ignores_case: bool,
    /// Whether the hook tells pods nothing of a parameter that is removed.
    pub(super) ignores_removals: bool,
}

impl Config {
    pub fn new(sync: &str, mut parameters: Parameters, restart_keys: &[String]) -> Self {
        let restart =
            restart_keys.iter().map(|key| (key.clone(), hash(json!(parameters.remove(key)))));
        let restart = restart.collect();
        Self {
            mark: format!("{}{sync}", marks::CONFIG_PREFIX),
            version: hash(json!(parameters)),
            parameters,
            restart,
            undeclared: BTreeSet::new(),
            file: None,
            removed: Vec::new(),
            copy: None,
            selector: String::new(),
            hook: String::new(),
            canary: None,
            ignores_case: false,
            ignores_removals: false,
        }
    }

    /// Notes the hook. A pod that was configured by other steps may lack what these steps send, so
    /// it is called again.
    pub fn sent_by(self, hook: &Hook) -> Self {
        Self { hook: hash(json!([hook.steps, hook.member])), ..self }
    }

    /// Notes everything that the spec says about how the configuration is pushed.
    pub(super) fn with_spec(self, spec: &ConfigSyncSpec) -> Self {
        let (ignores_case, ignores_removals) =
            (spec.file.is_some(), !passes_on_removals(&spec.hook.steps));
        let canary = Some(spec.canary.unwrap_or_default()).filter(|canary| canary.pods != Some(0));
        let selector = Selector::try_from(spec.selector.clone()).unwrap_or_default().to_string();
        Self { canary, selector, ignores_case, ignores_removals, ..self.sent_by(&spec.hook) }
    }

    /// A hook that sends the whole file must hear of any edit of it.
    pub(super) fn with_file(self, text: String) -> Self {
        Self { version: hash(json!([self.version, text])), file: Some(text), ..self }
    }

    /// Notes which parameters were removed: those that the status lists already, and those that
    /// only the snapshots of earlier versions have.
    pub fn recall_removed(
        &mut self,
        status: &ConfigSyncStatus,
        snapshots: &BTreeMap<String, Parameters>,
    ) {
        let earlier: BTreeSet<_> = snapshots.values().flat_map(Parameters::keys).collect();
        let known = status.removed_keys.iter().filter(|key| !earlier.contains(key));
        let mut removed: Vec<_> =
            known.chain(earlier.iter().copied()).filter(|key| !self.has(key)).cloned().collect();
        removed.drain(..removed.len().saturating_sub(MAX_REMOVED));
        self.removed = removed;
    }

    /// The version and the hash of the hook, as `VERSION-HOOK`. This is what is proven or halted.
    pub fn stamp(&self) -> String {
        format!("{}-{}", self.version, self.hook)
    }

    pub fn is_current(&self, pod: &Endpoint) -> bool {
        self.known_version(pod).as_ref() == Some(&self.version)
    }

    /// The versions whose snapshots a later push to this pod needs.
    pub fn referred_to(&self, pod: &Endpoint) -> Vec<String> {
        let history = self.history(pod);
        self.taken_version(pod, &history).into_iter().chain(history.tried).collect()
    }

    /// The version of the pod's last call, if that call succeeded.
    fn taken_version(&self, pod: &Endpoint, history: &History) -> Option<String> {
        match history.sent.split_once('-') {
            Some((version, _)) => history.tried.is_empty().then(|| version.into()),
            // The first format had the version only in a label.
            None => pod.labels.get(&self.mark).map(String::from),
        }
    }

    /// The restart keys that have changed since the pod's containers started.
    pub fn stale_keys(&self, pod: &Endpoint) -> Vec<&str> {
        let started_with = self.started_with(pod);
        let stale = self.restart.iter().filter(|(key, now)| started_with.get(*key) != Some(now));
        stale.map(|(key, _)| key.as_str()).collect()
    }

    /// The parameters that are gone, and that no step has unset since the pod's containers started.
    pub(crate) fn lingering_keys(&self, pod: &Endpoint) -> BTreeSet<String> {
        let History { mut lingering, restarts, .. } = self.history(pod);
        lingering.retain(|key| restarts == pod.all_restarts && !self.has(key));
        lingering
    }

    pub(super) fn has(&self, key: &str) -> bool {
        if self.ignores_case {
            let mut all = self.parameters.keys().chain(self.restart.keys());
            all.any(|other| other.eq_ignore_ascii_case(key))
        } else {
            self.parameters.contains_key(key) || self.restart.contains_key(key)
        }
    }

    /// The variables that a ConfigSync adds to a hook's. `None` for any other name.
    pub fn variable(&self, name: &str, changes: &Value) -> Option<Result<Value, String>> {
        Some(match name {
            "version" => Ok(json!(self.version)),
            "config" => Ok(json!(self.parameters)),
            "changes" => Ok(changes.clone()),
            "file" => {
                self.file.as_ref().map(|text| json!(text)).ok_or("${file} needs spec.file".into())
            }
            _ => match name.strip_prefix("config.")? {
                key if self.restart.contains_key(key) => {
                    Err(format!("{key:?} is one of restartKeys, which are never pushed"))
                }
                key if let Some(value) = self.parameters.get(key) => Ok(json!(value)),
                key => Err(format!("the ConfigMap has no key {key:?}")),
            },
        })
    }

    /// The version that the pod surely has. It is unknown once the hook has changed, or a container
    /// has restarted and may have lost what it was told.
    pub(super) fn known_version(&self, pod: &Endpoint) -> Option<String> {
        let history = self.history(pod);
        let is_same_run =
            pod.annotations.contains_key(&self.mark) && history.restarts == pod.all_restarts;
        let is_same_hook = history.sent.split_once('-').is_none_or(|(_, hook)| hook == self.hook);
        if is_same_run && is_same_hook { self.taken_version(pod, &history) } else { None }
    }

    /// The hashes of the restart keys that the pod's containers started with. A key that was not
    /// noted is taken to have had the value that the pod mounts at present.
    pub(super) fn started_with(&self, pod: &Endpoint) -> Parameters {
        let History { start, started_with, .. } = self.history(pod);
        let noted = if start >= pod.fewest_restarts { started_with } else { Parameters::new() };
        let value = |key| noted.get(key).or(self.mounted_by(pod).restart.get(key));
        self.restart
            .iter()
            .map(|(key, now)| (key.clone(), value(key).unwrap_or(now).clone()))
            .collect()
    }

    pub(super) fn history(&self, pod: &Endpoint) -> History {
        let noted = pod.annotations.get(&self.mark);
        noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

pub(super) fn hash(value: Value) -> String {
    let hash = stable_hash(&value.to_string());
    format!("{:010x}", (hash ^ (hash >> 40)) & 0xff_ffff_ffff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_the_same_in_every_release() {
        assert_eq!(
            Config::new("app", [("a".into(), "1".into())].into(), &["heap".into()]).version,
            "a24204051c"
        );
    }
}
