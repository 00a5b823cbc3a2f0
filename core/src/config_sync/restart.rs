//! Restarting pods through their owner, by an annotation of its template.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube_core::Selector;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Config, SyncReason};
use crate::{
    api::marks,
    clock::{Clock, Steady},
    condition::Verdict,
    objects::Endpoint,
};

/// The annotation by which one ConfigSync restarts pods. Its value is the time of the restart.
#[derive(Clone, Debug)]
pub struct Restart {
    annotation: String,
}

/// Pods that one owner made from one template, and that lack the same keys. One look-up of their
/// owner serves them all.
#[derive(PartialEq, Eq, Hash)]
pub struct Siblings {
    owner: String,
    restart: Option<String>,
    stale_keys: Vec<String>,
}

/// Why a pod that needs a restart will not be replaced.
#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub enum Obstacle {
    #[display("no Deployment, StatefulSet or DaemonSet owns it")]
    NoOwner,
    #[display("its Deployment is paused")]
    Paused,
    #[display("its owner has the strategy OnDelete")]
    OnDelete,
    #[display("its StatefulSet has a partition")]
    Partition,
    #[display("someone has reverted the restart of its owner, as a GitOps tool may")]
    Reverted,
}

/// How many pods still need a restart, and since when that number has not changed.
#[derive(Default)]
pub struct RolloutProgress(Steady<usize>);

impl RolloutProgress {
    pub fn reset(&mut self) {
        self.0.reset();
    }

    /// Why a ConfigSync is not `Ready` while `left` pods need a restart. `blocked` names the first
    /// of them that will not be replaced. A rollout counts as stuck after `patience` without progress.
    pub fn verdict(
        &mut self,
        left: usize,
        blocked: Option<(&str, Obstacle)>,
        patience: Duration,
        clock: &impl Clock,
    ) -> Verdict<SyncReason> {
        if let Some((pod, obstacle)) = blocked {
            let why = format!("Pod {pod} needs a restart, and {obstacle}; delete it");
            Verdict::no(SyncReason::CannotRestart, why)
        } else if self.0.has_lasted(left, patience, clock) {
            let why = format!(
                "No pod was replaced for {patience:?}; see why their owner's rollout waits"
            );
            Verdict::no(SyncReason::CannotRestart, why)
        } else {
            let why = format!("{left} pod(s) are yet to be replaced by their owner");
            Verdict::no(SyncReason::Restarting, why)
        }
    }
}

impl Restart {
    pub fn new(sync: &str) -> Self {
        Self { annotation: format!("{}{sync}", marks::RESTART_PREFIX) }
    }

    /// The last restart that the pod's template had been given when the pod was made.
    fn of<'a>(&self, pod: &'a Endpoint) -> Option<&'a str> {
        pod.annotations.get(&self.annotation).map(String::as_str)
    }

    pub fn siblings(&self, config: &Config, pod: &Endpoint) -> Siblings {
        // We do not keep the owner of a DaemonSet's pod, but its revision tells its siblings as well.
        let revision = pod.labels.get("controller-revision-hash");
        let owner = pod.owner.as_ref().map(|owner| &*owner.uid).or(revision).unwrap_or(&pod.uid);
        Siblings {
            owner: owner.into(),
            restart: self.of(pod).map(String::from),
            stale_keys: config.stale_keys(pod).into_iter().map(String::from).collect(),
        }
    }

    /// Why an owner does not replace its pods when its template changes, if it does not.
    pub fn obstacle(owner: &Value) -> Option<Obstacle> {
        let (spec, strategy) = (&owner["spec"], &owner["spec"]["updateStrategy"]);
        let is_in_grid = !owner["metadata"]["labels"][marks::GRID].is_null();
        if spec["paused"] == true {
            Some(Obstacle::Paused)
        } else if strategy["type"] == "OnDelete" && !is_in_grid {
            Some(Obstacle::OnDelete)
        } else if strategy["rollingUpdate"]["partition"].as_u64() > Some(0) {
            Some(Obstacle::Partition)
        } else {
            None
        }
    }

    /// The patch that makes an owner replace a `stale` pod. `None` if the owner's annotation has
    /// changed since it made that pod, so that the pod is being replaced already.
    ///
    /// After a revert of the ConfigMap, older pods have the right keys again. The patch then
    /// returns the owner to the template of those pods, so that they are not restarted.
    pub fn patch(
        &self,
        owner: &Value,
        stale: &Endpoint,
        config: &Config,
        pods: &[Arc<Endpoint>],
        now: Timestamp,
    ) -> Option<Value> {
        let told = owner["spec"]["template"]["metadata"]["annotations"][&self.annotation].as_str();
        let selector =
            Selector::try_from(LabelSelector::deserialize(&owner["spec"]["selector"]).ok()?)
                .ok()?;
        let own = pods.iter().filter(|pod| pod.labels.satisfy(&selector));
        let is_right = |restart: &Option<&str>| {
            own.clone()
                .filter(|pod| self.of(pod) == *restart)
                .all(|pod| config.stale_keys(pod).is_empty())
        };
        let earlier = BTreeSet::from_iter(own.clone().map(|pod| self.of(pod)))
            .into_iter()
            .filter(|restart| *restart < told)
            .rfind(is_right);
        let restart = earlier.map_or_else(|| json!(format!("{now:.3}")), |earlier| json!(earlier));
        let template = json!({"metadata": {"annotations": {&self.annotation: restart}}});
        let metadata = json!({"resourceVersion": owner["metadata"]["resourceVersion"]});
        (told == self.of(stale))
            .then(|| json!({"metadata": metadata, "spec": {"template": template}}))
    }
}

#[cfg(test)]
mod tests {
    use super::{SyncReason::*, *};
    use crate::testing::FakeClock;

    #[test]
    fn a_rollout_cannot_restart_if_it_is_blocked_or_makes_no_progress() {
        let (mut progress, clock) = (RolloutProgress::default(), FakeClock::new());
        let mut after = |seconds, left, blocked| {
            progress.verdict(left, blocked, Duration::from_secs(60), clock.advance(seconds)).reason
        };
        assert_eq!(after(0.0, 3, None), Restarting);
        assert_eq!(after(50.0, 2, None), Restarting);
        assert_eq!(after(50.0, 2, None), Restarting);
        assert_eq!(after(50.0, 2, None), CannotRestart);
        assert_eq!(after(0.0, 1, Some(("web", Obstacle::Paused))), CannotRestart);
    }
}
