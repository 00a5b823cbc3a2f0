//! Which pods get the label [`marks::CHECKED`] although no spread places them.
//!
//! The admission policies skip a pod that has the label, and judge any other pod by the name of its
//! owner. They let nearly every unrelated pod through, so the webhook leaves such a pod as it is. It
//! adds the label only if they would hold the pod, or would take long over it.
//!
//! [`resembles`] must accept every pod that the chart's `policy.yaml` takes for a target's. If it
//! missed one, that pod would be held although the webhook is up.

use std::sync::Arc;

use super::role::SPREADS_PER_ROLE;
use crate::{
    api::marks,
    objects::{Kind, Pod, Target},
    spread::Spread,
};

/// How the webhook and the chart's admission policy begin the refusal of a pod that awaits its spread.
pub const AWAITS_SPREAD: &str = "this pod awaits a WorkloadSpread";

/// The API server evaluates the first admission policy once for each spread that no SpreadPolicy
/// made, and the second once for each Role. A pod without the label may cost it this many
/// evaluations, beside that of the last Role.
const MOST_EVALUATIONS: usize = 8;

/// Whether a pod that no spread places needs the label. `spreads` are all those of its namespace.
pub fn is_needed(pod: &Pod, spreads: &[Arc<Spread>]) -> bool {
    let would_be_held_for = |spread: &Arc<Spread>| match &spread.layout {
        Ok(layout) => resembles(pod, &layout.target),
        // The admission policy reads the `targetRef` of an invalid spread, and we have not kept it.
        Err(_) => pod.owned,
    };
    let is_slow_to_judge = evaluations(spreads) > MOST_EVALUATIONS;
    is_slow_to_judge || awaits_spread(pod) || spreads.iter().any(would_be_held_for)
}

/// Whether the pod's template asks that it be held until a spread targets its workload.
pub fn awaits_spread(pod: &Pod) -> bool {
    pod.owned && pod.labels.get(marks::AWAIT_SPREAD).is_some_and(|value| value == "true")
}

/// Whether an admission policy may take the pod for one of this target's, by its owner's name alone.
pub fn resembles(pod: &Pod, target: &Target) -> bool {
    let Some(owner) = pod.owner.as_ref().map(|owner| &owner.target) else { return false };
    // This includes a pod that names a Deployment as its controller. The chart of version 0.1.0
    // holds such a pod, and a rollback restores that chart while our replicas still run.
    if owner == target {
        return true;
    }
    let suffix = owner.name.strip_prefix(&target.name).and_then(|rest| rest.strip_prefix('-'));
    let Some(suffix) = suffix else { return false };
    // The admission policies ignore the API group of a ReplicaSet or a Job.
    let is = |kind: &Kind, known: Kind| kind.name() == known.name();
    // One of them cuts a ReplicaSet's name at the hash, and the other at the last dash.
    let is_hash_in = |label: &str| {
        let hash = pod.labels.get(label).unwrap_or_default();
        hash == suffix || hash.rsplit('-').next() == Some(suffix)
    };
    if is(&owner.kind, Kind::ReplicaSet) {
        (is(&target.kind, Kind::Deployment) && is_hash_in("pod-template-hash"))
            || (is(&target.kind, Kind::Rollout) && is_hash_in("rollouts-pod-template-hash"))
    } else if is(&owner.kind, Kind::Job) && is(&target.kind, Kind::CronJob) {
        // A CronJob names each Job after the minute for which it was scheduled.
        suffix.len() == 8 && suffix.bytes().all(|byte| byte.is_ascii_digit())
    } else {
        false
    }
}

/// What a pod without the label costs the API server beside these spreads.
fn evaluations(spreads: &[Arc<Spread>]) -> usize {
    let parameters = spreads.iter().filter(|spread| spread.origin().is_none()).count();
    parameters + spreads.len() / SPREADS_PER_ROLE
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        spread::generated_name,
        testing::{spec, spread, subsets},
    };

    fn pod_of(api_version: &str, kind: &str, name: &str, labels: Value) -> Pod {
        let owner =
            json!({"apiVersion": api_version, "kind": kind, "name": name, "controller": true});
        from_value(json!({"metadata": {"labels": labels, "ownerReferences": [owner]}})).unwrap()
    }

    fn daemon(labels: Value) -> Pod {
        pod_of("apps/v1", "DaemonSet", "web", labels)
    }

    #[test]
    fn a_pod_resembles_a_target_only_as_the_admission_policies_would_have_it() {
        let (hash, rollout) =
            (json!({"pod-template-hash": "5d"}), json!({"rollouts-pod-template-hash": "5d"}));
        let of_set = |name, labels: &Value| pod_of("apps/v1", "ReplicaSet", name, labels.clone());
        let of_job = |name| pod_of("batch/v1", "Job", name, json!({}));
        for (pod, kind, expected) in [
            (of_set("web-5d", &hash), Kind::Deployment, true),
            (of_set("web-canary-5d", &hash), Kind::Deployment, false),
            (of_set("web-other", &hash), Kind::Deployment, false),
            (of_set("web-5d", &hash), Kind::Rollout, false),
            (of_set("web-5d", &rollout), Kind::Rollout, true),
            (of_set("web-a-b", &json!({"pod-template-hash": "a-b"})), Kind::Deployment, true),
            (pod_of("example.io/v1", "ReplicaSet", "web-5d", hash.clone()), Kind::Deployment, true),
            (pod_of("apps/v1", "Deployment", "web", json!({})), Kind::Deployment, true),
            (of_job("web"), Kind::Job, true),
            (of_job("web"), Kind::StatefulSet, false),
            (of_job("web-29000000"), Kind::CronJob, true),
            (of_job("web-by-hand"), Kind::CronJob, false),
            (daemon(json!({})), Kind::Deployment, false),
        ] {
            let target = Target { kind, name: "web".into() };
            assert_eq!(resembles(&pod, &target), expected, "{:?} and {target}", pod.owner);
        }
    }

    #[test]
    fn an_unrelated_pod_is_labelled_only_if_it_would_be_held() {
        let valid = [Arc::new(spread("-"))];
        assert!(!is_needed(&daemon(json!({})), &valid));
        assert!(is_needed(&daemon(json!({marks::AWAIT_SPREAD: "true"})), &valid));
        let filtered = pod_of("apps/v1", "ReplicaSet", "web-1", json!({"pod-template-hash": "1"}));
        assert!(is_needed(&filtered, &valid));

        let invalid = [Arc::new(Spread { layout: Err(String::new()), ..spread("-") })];
        assert!(is_needed(&daemon(json!({})), &invalid) && !is_needed(&Pod::default(), &invalid));
    }

    #[test]
    fn beside_many_spreads_the_label_bounds_what_a_pod_costs() {
        let name = generated_name(&Target { kind: Kind::Deployment, name: "web".into() });
        let metadata = json!({"name": name, "labels": {marks::POLICY: "all"}});
        let generated: Spread =
            from_value(json!({"metadata": metadata, "spec": spec(subsets("-"))})).unwrap();
        let beside = |count, spread: &Spread| {
            let spread = Arc::new(spread.clone());
            is_needed(&daemon(json!({})), &vec![spread; count])
        };
        assert_eq!([8, 9].map(|count| beside(count, &spread("-"))), [false, true]);
        assert_eq!([200, 300].map(|count| beside(count, &generated)), [false, true]);
    }
}
