//! What one call sends to a pod, and what is noted on the pod before and after it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Config, Parameters, config::hash, history::History};
use crate::objects::Endpoint;

/// How many versions we remember having sent to a pod that keeps failing.
const MAX_TRIED: usize = 16;
const MAX_LINGERING: usize = 16;

/// A call to one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Push {
    /// The parameters that differ from the pod's own version, with `null` for each removed one.
    pub changes: Value,
    /// The patch for the pod before the call, which notes the version as tried. It has no precondition.
    pub before: Value,
    /// The patch for the pod once the call has succeeded. It has no precondition.
    pub after: Value,
}

impl Config {
    /// A patch that notes what a pod has started with, unless its annotation says that already.
    pub fn history_patch(&self, pod: &Endpoint) -> Option<Value> {
        let known = self.history(pod);
        let mut history = known.clone();
        // The kubelet mounts a pod's files before its containers start, so having a node is enough.
        if !self.restart.is_empty() && (pod.has_started || pod.node.is_some()) {
            (history.started_with, history.start) = (self.started_with(pod), pod.fewest_restarts);
            history.awaits = if history.started_with == self.restart {
                String::new()
            } else {
                hash(json!(self.mounted_by(pod).restart))
            };
        }
        // If the annotation names no hook, the pod is taken to have been configured by the present one.
        if known.sent.is_empty()
            && let Some(version) = self.known_version(pod)
        {
            history.sent = format!("{version}-{}", self.hook);
        }
        (history != known).then(|| self.patch(pod.labels.get(&self.mark), &history))
    }

    /// The call that gives a pod this version. `is_change` is [the wave's](super::Wave::is_change).
    pub fn push(
        &self,
        pod: &Endpoint,
        snapshots: &BTreeMap<String, Parameters>,
        now: Timestamp,
        is_change: bool,
    ) -> Push {
        let known = self.history(pod);
        let mut tried = self.referred_to(pod);
        let had = self.known_version(pod).and_then(|version| snapshots.get(&version));
        let differs = |key, value| had.is_none_or(|had| had.get(key) != Some(value));
        let set = self.parameters.iter().filter(|(key, value)| differs(*key, *value));
        let earlier = tried.iter().filter_map(|version| snapshots.get(version));
        let mut earlier: BTreeSet<_> = earlier.flat_map(Parameters::keys).collect();
        if had.is_none() {
            earlier.extend(self.mounted_by(pod).parameters.keys());
        }
        let removed = earlier.iter().copied().filter(|key| !self.has(key));
        let mut lingering = self.lingering_keys(pod);
        if self.ignores_removals && known.restarts == pod.all_restarts {
            lingering.extend(
                removed.clone().take(MAX_LINGERING.saturating_sub(lingering.len())).cloned(),
            );
        }
        let set = set.map(|(key, value)| (key, json!(value)));
        // A pod may have started from the disk of an earlier pod of its name, or from a copy that has
        // changed since. No mark tells which keys it got there, so it hears of all recent removals.
        let may_have_more = had.is_none() && (pod.has_claim || self.is_copy_mounted_by(pod));
        let removed = removed.chain(self.removed.iter().filter(|_| may_have_more));
        let changes = set.chain(removed.map(|key| (key, Value::Null))).collect();

        if !tried.contains(&self.version) {
            tried.push(self.version.clone());
        }
        // The first version stays in the list, because the pod surely had it.
        tried.drain(1..1 + tried.len().saturating_sub(MAX_TRIED));
        let is_first_call = known.sent != self.stamp();
        let after = History {
            sent: self.stamp(),
            at: if pod.is_ready() { Some(now.as_millisecond()) } else { known.at },
            changed: known.changed || is_change || (is_first_call && !known.sent.is_empty()),
            was_unready: if is_first_call { !pod.is_ready() } else { known.was_unready },
            was_failing: if is_first_call { !known.tried.is_empty() } else { known.was_failing },
            restarts: pod.all_restarts,
            tried: Vec::new(),
            started_with: self.started_with(pod),
            start: pod.fewest_restarts,
            awaits: known.awaits,
            lingering,
        };
        let before = self.patch(None, &History { tried, ..after.clone() });
        Push { changes, before, after: self.patch(None, &after) }
    }

    /// We set no label, because a network plugin such as Cilium gives a pod a new identity whenever its
    /// labels change. The `label` that an earlier release set stays until the pod's next call.
    fn patch(&self, label: Option<&str>, history: &History) -> Value {
        json!({"metadata": {"labels": {&self.mark: label}, "annotations": {&self.mark: json!(history).to_string()}}})
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config_sync::ConfigSyncStatus, testing::at};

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
            let push = config.push(&self.pod, &self.snapshots, at(0), false);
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
            assert!(self.pod.labels.to_map().is_empty());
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
        present.recall_removed(&status, &snapshots);
        status.removed_keys = present.removed.clone();
        present.recall_removed(&status, &BTreeMap::new());
        assert_eq!(present.removed, ["gone"]);
        let changes = |has_claim| {
            let mut pod = Endpoint::default();
            pod.pod.has_claim = has_claim;
            present.push(&pod, &BTreeMap::new(), at(0), false).changes
        };
        assert_eq!(
            [false, true].map(changes),
            [json!({"a": "1"}), json!({"a": "1", "gone": null})]
        );
    }
}
