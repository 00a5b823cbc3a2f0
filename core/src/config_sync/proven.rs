//! The proven copy: the copy of the ConfigMap that pods mount.
//!
//! The copy takes a change only once the change is proven. So a pod that starts in the meantime does
//! not read a setting which the canary is about to reject.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube_core::Resource;
use serde_json::{Value, json};

use super::{Config, ConfigSync, ConfigSyncStatus, StoredConfigMap};
use crate::{api::marks, objects::Endpoint};

pub fn proven_name(sync: &str) -> String {
    format!("{sync}{}", marks::PROVEN_SUFFIX)
}

/// Whether the copy takes the source's present contents, and on what grounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CopyUpdate {
    Withheld,
    Proven,
    /// The version is not proven, but no pod can start with what the copy has.
    Untried,
}

/// What to do about the copy.
#[derive(Clone, Debug, PartialEq)]
pub enum CopyPlan {
    UpToDate,
    /// A ConfigMap that this ConfigSync did not make has the copy's name.
    NameTaken,
    Create(Value),
    Replace(Value),
}

/// What has come of a [`CopyPlan`].
#[derive(Clone, Debug, PartialEq)]
pub enum CopyState {
    UpToDate,
    /// The copy has just been written, by us or by someone else. The watch will bring the result.
    Updating,
    Failed(String),
}

impl StoredConfigMap {
    fn is_copy_for(&self, sync: &ConfigSync) -> bool {
        self.metadata.labels.get(marks::CONFIG_SYNC).is_some_and(|name| name == sync.own_name())
    }

    pub(super) fn is_proven(&self) -> bool {
        self.metadata.labels.contains_key(marks::PROVEN)
    }
}

impl CopyPlan {
    /// A missing copy is made even if the update is withheld, because pods cannot start without it.
    pub(super) fn new(
        sync: &ConfigSync,
        source: &StoredConfigMap,
        copy: Option<&StoredConfigMap>,
        update: CopyUpdate,
    ) -> Self {
        if copy.is_some_and(|copy| !copy.is_copy_for(sync)) {
            return Self::NameTaken;
        }
        // The source owns the copy too, so that pods can still start once the ConfigSync is deleted.
        let original = OwnerReference {
            api_version: "v1".into(),
            kind: "ConfigMap".into(),
            name: source.metadata.name.clone(),
            uid: source.metadata.uid.clone(),
            ..OwnerReference::default()
        };
        let owners = Vec::from_iter(sync.owner_ref(&()).into_iter().chain([original]));
        let contents = match copy {
            Some(copy) if update == CopyUpdate::Withheld => &copy.contents,
            _ => &source.contents,
        };
        let is_proven = update == CopyUpdate::Proven
            || copy.is_some_and(|copy| copy.is_proven() && copy.contents == *contents);
        if copy.is_some_and(|copy| {
            copy.contents == *contents
                && copy.metadata.owner_references == owners
                && copy.is_proven() == is_proven
        }) {
            return Self::UpToDate;
        }
        let mut manifest = json!(contents);
        (manifest["apiVersion"], manifest["kind"]) = (json!("v1"), json!("ConfigMap"));
        manifest["metadata"] = json!({
            "name": proven_name(sync.own_name()),
            "labels": {marks::CONFIG_SYNC: sync.own_name()},
            "ownerReferences": owners,
            "resourceVersion": copy.map(|copy| copy.metadata.resource_version.to_string()),
        });
        if is_proven {
            manifest["metadata"]["labels"][marks::PROVEN] = json!("true");
        }
        if copy.is_some() { Self::Replace(manifest) } else { Self::Create(manifest) }
    }
}

impl Config {
    /// Notes what is in the copy, if this ConfigSync made the copy and can read it.
    pub fn with_copy(mut self, sync: &ConfigSync, copy: Option<&StoredConfigMap>) -> Self {
        let read =
            |copy: &StoredConfigMap| Self::read(sync.own_name(), &sync.spec, &copy.contents).ok();
        self.copy = copy.filter(|copy| copy.is_copy_for(sync)).and_then(read).map(Box::new);
        self
    }

    pub(super) fn is_copy_mounted_by(&self, pod: &Endpoint) -> bool {
        let sync = self.mark.strip_prefix(marks::CONFIG_PREFIX);
        pod.proven_copies.iter().any(|name| name.strip_suffix(marks::PROVEN_SUFFIX) == sync)
    }

    /// The configuration that the pod would read if it started now.
    pub(super) fn mounted_by(&self, pod: &Endpoint) -> &Self {
        self.copy.as_deref().filter(|_| self.is_copy_mounted_by(pod)).unwrap_or(self)
    }

    /// Whether the copy takes this version. `status` is as the wave has left it.
    ///
    /// Pods that cannot start with what is in the copy can prove nothing, so no fix would ever reach
    /// them. They therefore get a version that has done no harm yet. `was_proven` comes from the
    /// copy's own label, because a ConfigSync that is made again has no status.
    pub(super) fn copy_update(
        &self,
        pods: &[&Endpoint],
        status: &ConfigSyncStatus,
        was_proven: bool,
    ) -> CopyUpdate {
        let stamp = Some(self.stamp());
        if status.proven == stamp {
            return CopyUpdate::Proven;
        }
        let was_tried = |pod: &Endpoint| {
            let history = self.history(pod);
            Some(history.sent) == stamp && !history.was_unready
        };
        let can_be_proven = pods.iter().any(|pod| pod.is_ready() || was_tried(pod));
        let was_never_proven = status.proven.is_none() && !was_proven;
        let are_crashing = !pods.is_empty() && pods.iter().all(|pod| pod.all_restarts > 0);
        if !can_be_proven && status.halted != stamp && (was_never_proven || are_crashing) {
            CopyUpdate::Untried
        } else {
            CopyUpdate::Withheld
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{CopyUpdate::*, *};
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
            (vec![&ready], &this, &None, Proven),
            (vec![&ready], &old, &None, Withheld),
            (vec![&ready], &None, &None, Withheld),
            (vec![&starting], &None, &None, Untried),
            (vec![&starting], &old, &None, Withheld),
            (vec![], &old, &None, Withheld),
            (vec![&crashing], &old, &None, Untried),
            (vec![&crashing], &old, &this, Withheld),
            (vec![&harmed], &old, &None, Withheld),
        ] {
            let status = ConfigSyncStatus {
                proven: proven.clone(),
                halted: halted.clone(),
                ..Default::default()
            };
            assert_eq!(new.copy_update(&pods, &status, false), expected, "{pods:?} {status:?}");
        }
        assert_eq!(new.copy_update(&[&starting], &ConfigSyncStatus::default(), true), Withheld);
    }

    #[test]
    fn a_pod_that_starts_from_the_copy_has_the_restart_keys_of_the_copy() {
        let mut present = config(json!({"heap": "2"}));
        present.copy = Some(Box::new(config(json!({"heap": "1"}))));
        let mounting = Endpoint { proven_copies: vec!["app-proven".into()], ..Endpoint::default() };
        assert_eq!(present.stale_keys(&mounting), ["heap"]);
        assert!(present.stale_keys(&Endpoint::default()).is_empty());
    }
}
