//! Versions of a configuration, and what each pod needs to get the present one.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube_core::Selector;
use serde_json::{Value, json};

use super::{Canary, ConfigSyncSpec, ConfigSyncStatus, history::History};
use crate::{
    api::marks,
    hook::{Hook, passes_on_removals},
    objects::Endpoint,
    spread::stable_hash,
};

/// How many versions a pod that keeps failing is remembered to have been sent.
const MAX_TRIED: usize = 16;
const MAX_LINGERING: usize = 16;
const MAX_REMOVED: usize = 100;

pub type Parameters = BTreeMap<String, String>;

/// One version of a ConfigSync's configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The key of the pods' label and annotation.
    pub mark: String,
    pub version: String,
    /// Those that are pushed.
    pub parameters: Parameters,
    /// A hash of the value of each restart key.
    pub(super) restart: Parameters,
    /// Those of them that the spec does not list, and that cannot be pushed all the same.
    pub(super) undeclared: BTreeSet<String>,
    /// The text of the spec's file, if the hook sends it whole.
    file: Option<String>,
    /// As the status has them.
    removed: Vec<String>,
    /// What the copy that pods mount holds, if there is one.
    pub(super) copy: Option<Box<Self>>,
    pub(super) selector: String,
    /// A hash of what the hook sends.
    hook: String,
    pub(super) canary: Option<Canary>,
    /// Whether names that differ only in case are one parameter, as in a server's file.
    ignores_case: bool,
    /// Whether its hook tells pods nothing of a parameter that is removed.
    ignores_removals: bool,
}

/// A call to one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Push {
    pub changes: Value,
    /// Patches for the pod, without their preconditions.
    pub before: Value,
    pub after: Value,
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

    /// A pod that other steps have configured may lack what these send.
    pub fn sent_by(self, hook: &Hook) -> Self {
        Self { hook: hash(json!([hook.steps, hook.member])), ..self }
    }

    /// Takes all else that a spec says of how it is pushed.
    pub fn under(self, spec: &ConfigSyncSpec) -> Self {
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

    /// Adds the parameters that only earlier versions had to those that the status has as removed.
    pub fn recall_removed(
        &mut self,
        status: &ConfigSyncStatus,
        snapshots: &BTreeMap<String, Parameters>,
    ) -> Vec<String> {
        let earlier: BTreeSet<_> = snapshots.values().flat_map(Parameters::keys).collect();
        let known = status.removed_keys.iter().filter(|key| !earlier.contains(key));
        let mut removed: Vec<_> =
            known.chain(earlier.iter().copied()).filter(|key| !self.has(key)).cloned().collect();
        removed.drain(..removed.len().saturating_sub(MAX_REMOVED));
        self.removed.clone_from(&removed);
        removed
    }

    /// The version together with the hook.
    pub fn stamp(&self) -> String {
        format!("{}-{}", self.version, self.hook)
    }

    pub fn is_current(&self, pod: &Endpoint) -> bool {
        self.known_version(pod) == Some(&self.version)
    }

    /// The versions whose snapshots a later push to this pod needs.
    pub fn referred_to(&self, pod: &Endpoint) -> Vec<String> {
        pod.labels.get(&self.mark).cloned().into_iter().chain(self.history(pod).tried).collect()
    }

    /// The restart keys that have changed since the pod's containers started.
    pub fn stale_keys(&self, pod: &Endpoint) -> Vec<&str> {
        let started_with = self.started_with(pod);
        let stale = self.restart.iter().filter(|(key, now)| started_with.get(*key) != Some(now));
        stale.map(|(key, _)| key.as_str()).collect()
    }

    /// The parameters that are gone, and that no step has unset since the pod's containers started.
    pub fn lingering_keys(&self, pod: &Endpoint) -> BTreeSet<String> {
        let History { mut lingering, restarts, .. } = self.history(pod);
        lingering.retain(|key| restarts == pod.all_restarts && !self.has(key));
        lingering
    }

    fn has(&self, key: &str) -> bool {
        let mut all = self.parameters.keys().chain(self.restart.keys());
        match self.ignores_case {
            true => all.any(|other| other.eq_ignore_ascii_case(key)),
            false => self.parameters.contains_key(key) || self.restart.contains_key(key),
        }
    }

    /// Whether a pod is due a [`push`](Self::push), or else a [`record`](Self::record).
    pub fn is_due(&self, pod: &Endpoint) -> bool {
        pod.is_ready() && !self.is_current(pod) || self.record(pod).is_some()
    }

    /// A patch that notes what a pod has started with, if its annotation does not yet.
    pub fn record(&self, pod: &Endpoint) -> Option<Value> {
        let known = self.history(pod);
        let mut history = known.clone();
        // Its files are mounted before it starts.
        if !self.restart.is_empty() && (pod.has_started || pod.node.is_some()) {
            (history.started_with, history.start) = (self.started_with(pod), pod.fewest_restarts);
            history.awaits = if history.started_with == self.restart {
                String::new()
            } else {
                hash(json!(self.mounted_by(pod).restart))
            };
        }
        // Without a note of its hook, it is taken to have had the present one.
        if known.sent.is_empty()
            && let Some(version) = self.known_version(pod)
        {
            history.sent = format!("{version}-{}", self.hook);
        }
        (history != known)
            .then(|| self.patch(pod.labels.get(&self.mark).map(String::as_str), &history))
    }

    pub fn push(&self, pod: &Endpoint, snapshots: &BTreeMap<String, Parameters>) -> Push {
        self.push_at(pod, snapshots, None, false)
    }

    /// The same, noting when it is made, and whether its wave [is a change](Wave::is_change).
    pub fn push_at(
        &self,
        pod: &Endpoint,
        snapshots: &BTreeMap<String, Parameters>,
        now: Option<Timestamp>,
        is_change: bool,
    ) -> Push {
        let mut tried = self.referred_to(pod);
        let had = self.known_version(pod).and_then(|version| snapshots.get(version));
        let is_new = |key, value| had.is_none_or(|had| had.get(key) != Some(value));
        let set = self.parameters.iter().filter(|(key, value)| is_new(*key, *value));
        let earlier = tried.iter().filter_map(|version| snapshots.get(version));
        let mut earlier: BTreeSet<_> = earlier.flat_map(Parameters::keys).collect();
        if had.is_none() {
            earlier.extend(self.mounted_by(pod).parameters.keys());
        }
        let removed = earlier.iter().copied().filter(|key| !self.has(key));
        let mut lingering = self.lingering_keys(pod);
        if self.ignores_removals && self.history(pod).restarts == pod.all_restarts {
            lingering.extend(
                removed.clone().take(MAX_LINGERING.saturating_sub(lingering.len())).cloned(),
            );
        }
        let set = set.map(|(key, value)| (key, json!(value)));
        // No mark tells what a pod has from the disk of a namesake, or from a copy that has since changed.
        let may_have_more = had.is_none() && (pod.has_claim || self.is_copy_mounted_by(pod));
        let removed = removed.chain(self.removed.iter().filter(|_| may_have_more));
        let changes = set.chain(removed.map(|key| (key, Value::Null))).collect();

        if !tried.contains(&self.version) {
            tried.push(self.version.clone());
        }
        // The first is the one that it surely had.
        tried.drain(1..1 + tried.len().saturating_sub(MAX_TRIED));
        let known = self.history(pod);
        let is_new = known.sent != self.stamp();
        let called = if pod.is_ready() { now.map(Timestamp::as_millisecond) } else { None };
        let history = |tried| History {
            sent: self.stamp(),
            at: called.or(known.at),
            changed: known.changed || is_change || (is_new && !known.sent.is_empty()),
            was_unready: if is_new { !pod.is_ready() } else { known.was_unready },
            was_failing: if is_new { !known.tried.is_empty() } else { known.was_failing },
            restarts: pod.all_restarts,
            tried,
            started_with: self.started_with(pod),
            start: pod.fewest_restarts,
            awaits: known.awaits.clone(),
            lingering: lingering.clone(),
        };
        let patch = |label, tried| self.patch(label, &history(tried));
        Push { changes, before: patch(None, tried), after: patch(Some(&self.version), Vec::new()) }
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

    /// A container that restarted may have lost what it was told.
    fn known_version<'a>(&self, pod: &'a Endpoint) -> Option<&'a String> {
        let History { restarts, sent, .. } = self.history(pod);
        let is_same_run = pod.annotations.contains_key(&self.mark) && restarts == pod.all_restarts;
        let is_same_hook = sent.split_once('-').is_none_or(|(_, hook)| hook == self.hook);
        if is_same_run && is_same_hook { pod.labels.get(&self.mark) } else { None }
    }

    /// A key that was not noted is taken to have had the value that the pod mounts at present.
    fn started_with(&self, pod: &Endpoint) -> Parameters {
        let History { start, started_with, .. } = self.history(pod);
        let noted = if start >= pod.fewest_restarts { started_with } else { Parameters::new() };
        let value = |key| noted.get(key).or(self.mounted_by(pod).restart.get(key));
        self.restart
            .iter()
            .map(|(key, now)| (key.clone(), value(key).unwrap_or(now).clone()))
            .collect()
    }

    fn patch(&self, label: Option<&str>, history: &History) -> Value {
        json!({"metadata": {"labels": {&self.mark: label}, "annotations": {&self.mark: json!(history).to_string()}}})
    }

    pub(super) fn history(&self, pod: &Endpoint) -> History {
        let noted = pod.annotations.get(&self.mark);
        noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

fn hash(value: Value) -> String {
    let hash = stable_hash(&value.to_string());
    format!("{:010x}", (hash ^ (hash >> 40)) & 0xff_ffff_ffff)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pod that is patched as the API server would, and every version that it was sent.
    #[derive(Default)]
    struct Bench {
        pod: Endpoint,
        snapshots: BTreeMap<String, Parameters>,
    }

    fn config(data: Value) -> Config {
        Config::new("app", serde_json::from_value(data).unwrap(), &["heap".into()])
    }

    impl Bench {
        fn push(&mut self, data: Value, succeeds: bool) -> Value {
            let config = config(data);
            self.snapshots.insert(config.version.clone(), config.parameters.clone());
            let push = config.push(&self.pod, &self.snapshots);
            let patch = if succeeds { push.after } else { push.before };
            let text = |part: &str| {
                patch["metadata"][part][&config.mark]
                    .as_str()
                    .map(|text| (config.mark.clone(), text.into()))
            };
            (self.pod.pod.labels, self.pod.annotations) = (
                Parameters::from_iter(text("labels")).into(),
                Parameters::from_iter(text("annotations")),
            );
            assert_eq!(config.is_current(&self.pod), succeeds);
            push.changes
        }
    }

    #[test]
    fn a_pod_gets_the_difference_from_its_own_version() {
        let mut bench = Bench::default();
        assert_eq!(
            bench.push(json!({"a": "1", "b": "1", "c": "1", "heap": "1"}), true),
            json!({"a": "1", "b": "1", "c": "1"})
        );
        assert_eq!(bench.push(json!({"a": "1", "b": "2"}), true), json!({"b": "2", "c": null}));
        bench.pod.all_restarts = 1;
        assert_eq!(bench.push(json!({"a": "1", "b": "2"}), true), json!({"a": "1", "b": "2"}));
    }

    #[test]
    fn what_a_failed_call_may_have_left_is_removed_too() {
        let mut bench = Bench::default();
        bench.push(json!({"a": "1", "old": "1"}), true);
        for attempt in 0..40 {
            bench.push(json!({"a": attempt.to_string(), "new": "1"}), false);
        }
        assert_eq!(config(json!({})).referred_to(&bench.pod).len(), MAX_TRIED);
        assert_eq!(
            bench.push(json!({"a": "1"}), true),
            json!({"a": "1", "new": null, "old": null})
        );
    }

    #[test]
    fn a_restart_key_is_stale_until_it_is_reverted_or_the_pod_restarts() {
        let mut bench = Bench::default();
        bench.push(json!({"heap": "1"}), true);
        let changed = config(json!({"heap": "2"}));
        assert!(changed.is_current(&bench.pod));
        bench.push(json!({"heap": "2", "a": "1"}), true);
        assert_eq!(
            [changed.stale_keys(&bench.pod), config(json!({"heap": "1"})).stale_keys(&bench.pod)],
            [vec!["heap"], vec![]]
        );
        bench.pod.all_restarts = 1;
        assert_eq!(changed.stale_keys(&bench.pod), ["heap"], "one container of several");
        bench.pod.fewest_restarts = 1;
        assert!(changed.stale_keys(&bench.pod).is_empty());
    }

    #[test]
    fn a_new_pod_on_an_old_disk_hears_of_the_keys_that_were_removed_before_it() {
        let snapshots = [("old".into(), config(json!({"a": "1", "gone": "1"})).parameters)].into();
        let (mut present, mut status) = (config(json!({"a": "1"})), ConfigSyncStatus::default());
        status.removed_keys = present.recall_removed(&status, &snapshots);
        assert_eq!(present.recall_removed(&status, &BTreeMap::new()), ["gone"]);
        let changes = |has_claim| {
            let mut pod = Endpoint::default();
            pod.pod.has_claim = has_claim;
            present.push(&pod, &BTreeMap::new()).changes
        };
        assert_eq!(
            [false, true].map(changes),
            [json!({"a": "1"}), json!({"a": "1", "gone": null})]
        );
    }

    #[test]
    fn a_version_is_the_same_in_every_release() {
        assert_eq!(config(json!({"a": "1"})).version, "a24204051c");
    }
}
