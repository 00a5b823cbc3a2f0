//! Finding the message with which the API server refuses an owner's pods.
//!
//! Nothing tells the webhook that a pod which it admitted was refused afterwards. Only the owner gets
//! the refusal. It passes the message on in events and, if it is a ReplicaSet, in a condition.

use std::collections::HashMap;

use jiff::Timestamp;
use serde_json::Value;

use super::SpreadReason;
use crate::{
    condition::Verdict,
    json::items,
    messages,
    objects::{Pod, Target, Workload},
    outage::label,
    placement::TargetView,
};

/// Kubernetes' controllers send this many warnings about an object, and then one in five minutes.
const EVENT_BURST: u64 = 25;

/// The `Ready` condition of a spread whose `owner` is refused pods, or `None` if nothing shows a refusal.
///
/// `name` is the owner's kind and name, and `events` are its `FailedCreate` events. The `manifest` is
/// needed only for an owner that reports a failure.
pub fn verdict(
    name: &Target,
    owner: &Workload,
    manifest: &Value,
    events: &[Value],
    view: &TargetView,
) -> Option<Verdict<SpreadReason>> {
    let newest_pod =
        view.pods().filter(|pod| pod.is_owned_by(&owner.uid)).map(|pod| pod.created).max();
    let words = words(owner, manifest, events, newest_pod)?;
    Some(of(name, &words))
}

/// The `Ready` condition of a spread if the API server refuses the pods of `owner` with these words.
pub fn of(owner: &Target, words: &str) -> Verdict<SpreadReason> {
    let words = messages::without_generated_name(words, &owner.name);
    Verdict::no(SpreadReason::PodsRefused, format!("{owner} cannot create pods: {words}"))
}

/// Whether this is our own refusal of a pod that awaited its spread. It is out of date once the spread
/// exists, but an owner that has backed off goes on showing it.
pub fn predates_spread(refusal: &Verdict<SpreadReason>) -> bool {
    refusal.message.contains(label::AWAITS_SPREAD)
}

/// Why an owner that is short of pods cannot create them, if that is so.
///
/// `events` are the owner's `FailedCreate` events, and `newest_pod` is when it last created a pod.
fn words(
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
    let throttled = "Kubernetes is holding back its events; the last said";
    Some(if is_stale { format!("{throttled}: {words}") } else { words })
}

/// Whether an owner that makes its pods in order is waiting for one of them to be ready. Such an owner
/// is not trying to create any.
pub(crate) fn awaits_a_pod<'a>(owner: &Workload, pods: impl Iterator<Item = &'a Pod>) -> bool {
    let readiness = |pod: &Pod| Some((owner.index_of(pod.ordinal()?)?, pod.is_ready()));
    let pods: HashMap<_, _> = pods.filter_map(readiness).collect();
    owner.ordered && (0..).map_while(|index| pods.get(&index)).any(|is_ready| !is_ready)
}

/// The message without the parts that differ from one attempt to the next, so that the status need not
/// be written for each attempt.
fn steady(message: &str, owner: &str) -> String {
    let message = messages::refusal_in_event(message);
    messages::without_generated_name(message, owner)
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
    fn only_a_later_pod_of_the_same_owner_outdates_a_refusal() {
        let name = Target { kind: crate::objects::Kind::ReplicaSet, name: "web-1".into() };
        let pods = vec![Pod { created: at(20), ..pod("p", "a") }.into()];
        let (view, events) =
            (TargetView { pods, ..TargetView::default() }, [event(10, 1, "quota")]);
        let found = |owner| verdict(&name, &owner, &Value::Null, &events, &view);
        assert_eq!(found(owner(3)), None);
        let why = format!("{name} cannot create pods: quota");
        assert_eq!(
            found(Workload { uid: "other".into(), ..owner(3) }),
            Some(Verdict::no(SpreadReason::PodsRefused, why))
        );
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
