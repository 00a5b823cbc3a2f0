//! Finding the words in which the API server refuses an owner's pods.
//!
//! Nothing tells the webhook that a pod which it admitted was refused afterwards. Only the owner
//! hears, and passes it on in events and, if it is a ReplicaSet, in a condition.

use std::collections::HashMap;

use jiff::Timestamp;
use regex_lite::Regex;
use serde_json::Value;

use crate::{
    json::items,
    objects::{Pod, Workload},
};

/// Kubernetes' controllers send this many warnings about an object, and then one in five minutes.
const EVENT_BURST: u64 = 25;

/// Why an owner that is short of pods cannot create them, if that is so.
///
/// `events` are its `FailedCreate` events, and `newest_pod` is when it last did create one.
pub fn words(
    owner: &Workload,
    manifest: &Value,
    events: &[Value],
    newest_pod: Option<Timestamp>,
) -> Option<String> {
    let time = |event: &Value| event["lastTimestamp"].as_str()?.parse::<Timestamp>().ok();
    let is_throttled = || {
        events.iter().map(|event| event["count"].as_u64().unwrap_or(1)).sum::<u64>() >= EVENT_BURST
    };
    let latest =
        events.iter().max_by_key(|event| (time(event), event["metadata"]["name"].as_str()));
    let latest =
        latest.filter(|event| time(event) > newest_pod || (!owner.failing && is_throttled()));
    let is_stale = latest.is_some_and(|event| time(event) <= newest_pod);
    // The condition keeps its first message, even when the cause has changed.
    let condition = items(&manifest["status"]["conditions"])
        .find(|condition| condition["type"] == "ReplicaFailure" && condition["status"] == "True");
    let words = steady(latest.or(condition)?["message"].as_str()?, &owner.id.name);
    let held_back = "Kubernetes is holding back its events; the last said";
    Some(if is_stale { format!("{held_back}: {words}") } else { words })
}

/// Whether an owner that makes its pods in order is waiting for one, and so is not trying at all.
pub fn awaits_a_pod<'a>(owner: &Workload, pods: impl Iterator<Item = &'a Pod>) -> bool {
    let readiness = |pod: &Pod| Some((owner.index_of(pod.ordinal()?)?, pod.is_ready()));
    let pods: HashMap<_, _> = pods.filter_map(readiness).collect();
    owner.ordered && (0..).map_while(|index| pods.get(&index)).any(|is_ready| !is_ready)
}

/// Without what differs from one attempt to the next, so that the status can rest.
fn steady(message: &str, owner: &str) -> String {
    let message = message.trim_start_matches("(combined from similar events): ");
    let message = message.trim_start_matches("Error creating: ");
    // A generated name is cut to 58 characters before its five random ones.
    let stem = format!("{owner}-");
    let stem = &stem[..stem.floor_char_boundary(58)];
    match Regex::new(&format!(r#""{}(\d+-)?[a-z0-9]{{5}}""#, regex_lite::escape(stem))) {
        Ok(generated) => generated.replace_all(message, format!("\"{stem}*\"")).into_owned(),
        Err(_) => message.into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        objects::Id,
        testing::{at, owner, pod},
    };

    fn event(second: i64, count: u64, message: &str) -> Value {
        json!({"lastTimestamp": at(second).to_string(), "count": count, "message": message})
    }

    #[test]
    fn the_latest_refusal_counts_if_no_pod_came_after_it() {
        let owner = Workload { id: Id::new("ns", "web-1"), ..owner(3) };
        let said = |events: &[Value]| words(&owner, &Value::Null, events, Some(at(10)));
        let invalid = event(12, 1, r#"Error creating: Pod "web-1-x7k2p" is invalid"#);
        assert_eq!(said(&[invalid, event(11, 1, "quota")]).unwrap(), r#"Pod "web-1-*" is invalid"#);
        assert_eq!(said(&[event(10, 3, "quota")]), None);
        assert!(said(&[event(5, 25, "quota")]).unwrap().ends_with("the last said: quota"));
    }

    #[test]
    fn an_ordered_owner_waits_only_for_a_pod_before_the_first_that_is_missing() {
        let owner = Workload { ordered: true, ..owner(4) };
        let ready = Pod { ready_since: Some(at(0)), ..pod("db-0", "a") };
        let waits = |unready| awaits_a_pod(&owner, [&ready, &pod(unready, "a")].into_iter());
        assert_eq!(["db-1", "db-2"].map(waits), [true, false]);
    }

    #[test]
    fn a_replica_sets_condition_serves_without_events() {
        let failure = json!({"type": "ReplicaFailure", "status": "True", "message": "quota"});
        let manifest = json!({"status": {"conditions": [failure]}});
        assert_eq!(words(&owner(3), &manifest, &[], None).unwrap(), "quota");
    }
}
