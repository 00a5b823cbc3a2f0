//! Waiting for a namespace to reach a state.

use serde_json::Value;
use spread_core::objects::Endpoint;

use super::Namespace;
use crate::{eventually, eventually_eq};

impl Namespace<'_> {
    /// Waits until a part of the object named `web` has this value.
    #[track_caller]
    pub fn expect(&self, kind: &str, pointer: &str, expected: Value) {
        eventually_eq(pointer, expected, || {
            self.get(kind, "web").pointer(pointer).cloned().unwrap_or_default()
        });
    }

    /// Waits for this many ready pods of an app, and returns them in order of name.
    #[track_caller]
    pub fn await_ready(&self, app: &str, count: usize) -> Vec<Endpoint> {
        eventually(&format!("{count} ready pods of {app}"), || {
            let pods =
                self.api.list(&format!("{}?labelSelector=app%3D{app}", self.path("Pod", "")));
            let pods: Vec<Endpoint> = serde_json::from_value(pods.into()).unwrap();
            if pods.len() == count && pods.iter().all(|pod| pod.is_ready()) {
                Ok(pods)
            } else {
                Err(format!("{} pods", pods.len()))
            }
        })
    }

    /// Waits until a condition of the object named `web` has this reason under its present spec,
    /// and a message that holds this text.
    #[track_caller]
    pub fn expect_condition(&self, kind: &str, type_: &str, reason: &str, text: &str) {
        eventually(&format!("{type_} to be {reason} with {text:?}"), || {
            let object = self.get(kind, "web");
            let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
            let is_met = conditions.any(|condition| {
                condition["type"] == type_
                    && condition["reason"] == reason
                    && condition["observedGeneration"] == object["metadata"]["generation"]
                    && condition["message"].as_str().unwrap().contains(text)
            });
            is_met.then_some(()).ok_or_else(|| object["status"].to_string())
        });
    }

    #[track_caller]
    pub fn expect_shape(&self, expected: &str) {
        eventually_eq("the shape", expected, || self.shape());
    }

    /// Waits until the status counts these pods, as in `3/2/4`, under the present spec and with
    /// no record left.
    #[track_caller]
    pub fn expect_counted(&self, expected: &str) {
        let generation = self.get("WorkloadSpread", "web")["metadata"]["generation"].as_i64();
        eventually_eq("the status", (expected.to_owned(), 0, generation), || {
            let status = self.status();
            let counts: Vec<_> =
                status.subset_statuses.iter().map(|entry| entry.replicas.to_string()).collect();
            let entries = status.versioned_subset_statuses.values().flatten();
            let records: usize =
                entries.map(|entry| entry.creating_pods.len() + entry.deleting_pods.len()).sum();
            (counts.join("/"), records, status.observed_generation)
        });
    }

    /// Waits until the pods of a subset have these deletion costs, highest first.
    #[track_caller]
    pub fn expect_costs(&self, subset: &str, expected: &[i32]) {
        eventually_eq(&format!("the costs in {subset}"), expected, || {
            let mut costs: Vec<_> =
                self.pods_in(subset).iter().map(|pod| pod.cost.unwrap_or(0)).collect();
            costs.sort_by(|a, b| b.cmp(a));
            costs
        });
    }

    /// Waits for an event with this reason whose message holds this text.
    #[track_caller]
    pub fn expect_event(&self, reason: &str, text: &str) {
        eventually(&format!("an event {reason} with {text:?}"), || {
            let events = self.list("Event");
            let messages: Vec<_> = events
                .iter()
                .filter(|e| e["reason"] == reason)
                .filter_map(|e| e["message"].as_str())
                .collect();
            messages
                .iter()
                .any(|message| message.contains(text))
                .then_some(())
                .ok_or_else(|| format!("{messages:?}"))
        });
    }
}
