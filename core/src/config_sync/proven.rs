//! The copy of the ConfigMap that pods mount. It takes a change only once that is proven, so a pod
//! that starts meanwhile does not read a setting which the canary is about to reject.

use super::{Config, ConfigSyncStatus};
use crate::{api::marks, objects::Endpoint};

pub fn proven_name(sync: &str) -> String {
    format!("{sync}{}", marks::PROVEN_SUFFIX)
}

impl Config {
    pub fn with_copy(mut self, copy: Option<Self>) -> Self {
        self.copy = copy.map(Box::new);
        self
    }

    pub fn is_copy_mounted_by(&self, pod: &Endpoint) -> bool {
        let sync = self.mark.strip_prefix(marks::CONFIG_PREFIX);
        pod.proven_copies.iter().any(|name| name.strip_suffix(marks::PROVEN_SUFFIX) == sync)
    }

    /// What the pod would read if it started now.
    pub(super) fn mounted_by(&self, pod: &Endpoint) -> &Self {
        self.copy.as_deref().filter(|_| self.is_copy_mounted_by(pod)).unwrap_or(self)
    }

    /// Whether the copy takes this version. `status` is as the wave has left it.
    ///
    /// Pods that cannot start with what the copy holds can prove nothing. So they get a version that has
    /// done no harm yet, or no fix would ever reach them. The copy says itself whether it `was_proven`,
    /// since a ConfigSync that is made again has no status.
    pub fn is_for_the_copy(
        &self,
        pods: &[&Endpoint],
        status: &ConfigSyncStatus,
        was_proven: bool,
    ) -> bool {
        let stamp = Some(self.stamp());
        let was_tried = |pod: &&Endpoint| {
            let history = self.history(pod);
            Some(history.sent) == stamp && !history.was_unready
        };
        let are_crashing = !pods.is_empty() && pods.iter().all(|pod| pod.all_restarts > 0);
        status.proven == stamp
            || (!pods.iter().any(|pod| pod.is_ready() || was_tried(pod))
                && status.halted != stamp
                && ((status.proven.is_none() && !was_proven) || are_crashing))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::at;

    fn config(data: Value) -> Config {
        Config::new("app", serde_json::from_value(data).unwrap(), &["heap".into()])
    }

    #[test]
    fn the_copy_takes_what_is_proven_or_what_may_get_pods_started() {
        let new = config(json!({"a": "2"}));
        let starting = Endpoint::default();
        let crashing = Endpoint { all_restarts: 1, ..starting.clone() };
        let mut ready = starting.clone();
        ready.pod.ready_since = Some(at(0));
        let mut harmed = crashing.clone();
        harmed.annotations.insert(new.mark.clone(), json!({"sent": new.stamp()}).to_string());
        let (old, this) = (Some("old".to_owned()), Some(new.stamp()));
        for (pods, proven, halted, expected) in [
            (vec![&ready], &this, &None, true),
            (vec![&ready], &old, &None, false),
            (vec![&ready], &None, &None, false),
            (vec![&starting], &None, &None, true),
            (vec![&starting], &old, &None, false),
            (vec![], &old, &None, false),
            (vec![&crashing], &old, &None, true),
            (vec![&crashing], &old, &this, false),
            (vec![&harmed], &old, &None, false),
        ] {
            let status = ConfigSyncStatus {
                proven: proven.clone(),
                halted: halted.clone(),
                ..Default::default()
            };
            assert_eq!(new.is_for_the_copy(&pods, &status, false), expected, "{pods:?} {status:?}");
        }
        assert!(!new.is_for_the_copy(&[&starting], &ConfigSyncStatus::default(), true));
    }

    #[test]
    fn a_pod_that_starts_from_the_copy_has_the_restart_keys_of_the_copy() {
        let present = config(json!({"heap": "2"})).with_copy(Some(config(json!({"heap": "1"}))));
        let mounting = Endpoint { proven_copies: vec!["app-proven".into()], ..Endpoint::default() };
        assert_eq!(present.stale_keys(&mounting), ["heap"]);
        assert!(present.stale_keys(&Endpoint::default()).is_empty());
    }
}
