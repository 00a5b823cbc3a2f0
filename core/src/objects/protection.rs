//! What a pod tells node autoscalers, and so us, about being moved.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, de::IgnoredAny};

use super::Metadata;

pub(super) const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub(super) const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const SAFE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Protection {
    /// Until when the pod asks not to be evicted.
    pub until: Option<Timestamp>,
    /// Whether the pod is marked as safe to evict.
    pub is_safe_to_evict: bool,
    /// Whether the data of a volume would stay behind if the pod moved, and the pod does not declare
    /// that safe.
    pub has_local_data: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Volume {
    name: String,
    pub persistent_volume_claim: Option<IgnoredAny>,
    empty_dir: Option<EmptyDir>,
    host_path: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EmptyDir {
    medium: Option<String>,
}

impl Protection {
    pub(super) fn of(pod: &Metadata, volumes: &[Volume], started: Option<Timestamp>) -> Self {
        // A duration runs from the pod's start.
        let ends = |value: &str| match (value.parse::<SignedDuration>(), started) {
            (Ok(duration), Some(started)) => started.checked_add(duration).ok(),
            (Ok(_), None) => Some(Timestamp::MAX),
            (Err(_), _) => (value == "true").then_some(Timestamp::MAX),
        };
        let (safe, waived) = (pod.annotation(SAFE_TO_EVICT), pod.annotation(SAFE_VOLUMES));
        let is_waived = |volume: &Volume| {
            waived.is_some_and(|names| names.split(',').any(|name| name.trim() == volume.name))
        };
        Self {
            until: match safe {
                Some("false") => Some(Timestamp::MAX),
                _ => pod.annotation(DO_NOT_DISRUPT).and_then(ends),
            },
            is_safe_to_evict: safe == Some("true"),
            has_local_data: safe != Some("true")
                && volumes.iter().any(|volume| volume.is_local() && !is_waived(volume)),
        }
    }

    /// Whether the pod asks not to be evicted at this time.
    pub(crate) fn applies_at(self, now: Timestamp) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}

/// Whether a value of [`DO_NOT_DISRUPT`] protects the pod, for good or for a time.
pub(super) fn asks_not_to_be_disrupted(value: &str) -> bool {
    value == "true" || value.parse::<SignedDuration>().is_ok_and(|time| time.is_positive())
}

impl Volume {
    fn is_local(&self) -> bool {
        let is_on_disk = |dir: &EmptyDir| dir.medium.as_deref() != Some("Memory");
        self.host_path.is_some()
            || self.ephemeral.is_some()
            || self.empty_dir.as_ref().is_some_and(is_on_disk)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{objects::Pod, testing::at};

    fn protection(annotations: Value, volumes: Value) -> Protection {
        let pod = json!({"metadata": {"annotations": annotations}, "spec": {"volumes": volumes}, "status": {"startTime": at(0)}});
        from_value::<Pod>(pod).unwrap().protection
    }

    #[test]
    fn a_duration_runs_out_and_other_values_protect_nothing() {
        for (value, expected) in [
            ("true", [true, true]),
            ("1h30m", [true, false]),
            ("1.5h", [true, false]),
            ("30m", [false, false]),
            ("false", [false, false]),
            ("yes", [false, false]),
        ] {
            let found = protection(json!({DO_NOT_DISRUPT: value}), json!(null));
            assert_eq!(
                [5399, 5400].map(|second| found.applies_at(at(second))),
                expected,
                "{value}"
            );
        }
    }

    #[test]
    fn data_on_the_nodes_disk_is_local_unless_it_is_declared_safe() {
        let (disk, host) =
            (json!({"name": "a", "emptyDir": {}}), json!({"name": "b", "hostPath": {}}));
        for (annotations, volumes, expected) in [
            (json!({}), json!([disk]), true),
            (json!({}), json!([host]), true),
            (json!({}), json!([{"name": "a", "ephemeral": {}}]), true),
            (json!({}), json!([{"name": "a", "emptyDir": {"medium": "Memory"}}]), false),
            (json!({}), json!([{"name": "a", "configMap": {}}]), false),
            (json!({SAFE_TO_EVICT: "true"}), json!([disk, host]), false),
            (json!({SAFE_VOLUMES: "a"}), json!([disk, host]), true),
            (json!({SAFE_VOLUMES: "a, b"}), json!([disk, host]), false),
        ] {
            let what = format!("{annotations} {volumes}");
            assert_eq!(protection(annotations, volumes).has_local_data, expected, "{what}");
        }
    }
}
