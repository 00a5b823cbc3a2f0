//! Whether a pod may run on nodes that can be taken away.

use derive_more::Display;
use serde::Serialize;
use serde_json::Value;

use super::protection::{DO_NOT_DISRUPT, SAFE_TO_EVICT, asks_not_to_be_disrupted};
use crate::api::marks;

/// The longest notice that a large cloud gives before it takes a spot node away.
const LONGEST_NOTICE_SECONDS: i64 = 120;

/// Why a pod must not be interrupted. Its text completes "the pod must not be interrupted, since".
#[derive(Clone, Copy, Debug, Display, Serialize, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Uninterruptible {
    #[display("it has {}: \"false\"", marks::INTERRUPTIBLE)]
    Annotated,
    #[display("it has {DO_NOT_DISRUPT}")]
    DoNotDisrupt,
    #[display("it has {SAFE_TO_EVICT}: \"false\"")]
    NotSafeToEvict,
    #[display("its grace period is above {LONGEST_NOTICE_SECONDS} s")]
    LongGracePeriod,
}

impl Uninterruptible {
    /// Judges the manifest of a pod or of a pod template.
    pub fn of_manifest(pod: &Value) -> Option<Self> {
        let grace_seconds = pod["spec"]["terminationGracePeriodSeconds"].as_i64();
        Self::of(|key| pod["metadata"]["annotations"][key].as_str(), grace_seconds)
    }

    pub(super) fn of<'a>(
        annotation: impl Fn(&str) -> Option<&'a str>,
        grace_seconds: Option<i64>,
    ) -> Option<Self> {
        match annotation(marks::INTERRUPTIBLE) {
            Some(value) if value.eq_ignore_ascii_case("true") => None,
            // Whoever misspells the value meant to say something, and keeping off spot is the safe reading.
            Some(_) => Some(Self::Annotated),
            None if annotation(DO_NOT_DISRUPT).is_some_and(asks_not_to_be_disrupted) => {
                Some(Self::DoNotDisrupt)
            }
            None if annotation(SAFE_TO_EVICT) == Some("false") => Some(Self::NotSafeToEvict),
            None => (grace_seconds > Some(LONGEST_NOTICE_SECONDS)).then_some(Self::LongGracePeriod),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{Uninterruptible::*, *};
    use crate::objects::{Pod, Workload};

    #[test]
    fn marks_and_a_long_grace_period_keep_a_pod_off_spot_unless_our_annotation_says_otherwise() {
        let ours = marks::INTERRUPTIBLE;
        for (annotations, grace, expected) in [
            (json!({}), 120, None),
            (json!({}), 121, Some(LongGracePeriod)),
            (json!({DO_NOT_DISRUPT: "true"}), 30, Some(DoNotDisrupt)),
            (json!({DO_NOT_DISRUPT: "30m"}), 30, Some(DoNotDisrupt)),
            (json!({DO_NOT_DISRUPT: "false"}), 30, None),
            (json!({SAFE_TO_EVICT: "false"}), 30, Some(NotSafeToEvict)),
            (json!({SAFE_TO_EVICT: "true"}), 600, Some(LongGracePeriod)),
            (json!({ours: "true", DO_NOT_DISRUPT: "true"}), 600, None),
            (json!({ours: "false"}), 30, Some(Annotated)),
            (json!({ours: "no"}), 30, Some(Annotated)),
        ] {
            let spec = json!({"terminationGracePeriodSeconds": grace});
            let pod = json!({"metadata": {"annotations": annotations}, "spec": spec});
            let workload = json!({"metadata": {}, "spec": {"template": pod}});
            let cron_job = json!({"metadata": {}, "spec": {"jobTemplate": workload}});
            assert_eq!(Uninterruptible::of_manifest(&pod), expected, "{pod}");
            assert_eq!(from_value::<Pod>(pod).unwrap().uninterruptible, expected);
            assert_eq!(from_value::<Workload>(workload).unwrap().uninterruptible, expected);
            assert_eq!(from_value::<Workload>(cron_job).unwrap().uninterruptible, expected);
        }
    }
}
