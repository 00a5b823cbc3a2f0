//! Noticing that the descheduler's `RemoveDuplicates` evicts placed pods in vain.
//!
//! That plugin wants a workload's pods even over all nodes, whatever their subsets allow. No mark on a
//! pod stops it under its default settings. It records an event on each pod that it evicts, and we read
//! those events only once an evicted pod's node has got a new pod of the same workload.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::SpreadReason;
use crate::{clock::Alarm, condition::Verdict, event::Event, objects::Pod, placement::TargetView};

/// The reason of the descheduler's events.
pub const PLUGIN: &str = "RemoveDuplicates";
const ADVICE: &str = "The descheduler's RemoveDuplicates evicts pods that come back to the same nodes. \
    Remove it from plugins.balance.enabled, or give its DefaultEvictor a labelSelector with \
    {key: workloadspread.io/subset, operator: DoesNotExist}";
/// The descheduler records its event a moment after the eviction.
const EVENT_DELAY: SignedDuration = SignedDuration::from_secs(2);
/// A pod's time of creation is in whole seconds, and from the API server's clock.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(5);
/// A pod that comes to the node later than this does not replace the evicted one.
const REPLACED_WITHIN: SignedDuration = SignedDuration::from_mins(5);
const REPORTED_FOR: SignedDuration = SignedDuration::from_hours(1);

pub struct Eviction {
    uid: String,
    node: Option<String>,
    at: Timestamp,
}

#[derive(Default)]
pub struct Evictions {
    recent: Vec<Eviction>,
    last_futile: Option<Timestamp>,
}

impl Eviction {
    pub fn of(pod: &Pod, at: Timestamp) -> Self {
        Self { uid: pod.uid.clone(), node: pod.node.clone(), at }
    }

    fn is_undone(&self, view: &TargetView) -> bool {
        let is_back = |pod: &Pod| pod.node == self.node && pod.created + CLOCK_SKEW >= self.at;
        view.pods().any(|pod| pod.is_active() && pod.uid != self.uid && is_back(pod))
    }
}

impl Evictions {
    pub fn note(&mut self, evictions: Vec<Eviction>) {
        self.recent.extend(evictions);
    }

    /// Takes out the evictions whose pod has come back to its node. If there are any, the caller reads
    /// the plugin's events, and calls [`Self::note_events`].
    pub fn take_undone(&mut self, view: &TargetView, alarm: &Alarm) -> Vec<Eviction> {
        self.recent.retain(|one| alarm.now < one.at + REPLACED_WITHIN);
        let is_due =
            |one: &mut Eviction| one.is_undone(view) && alarm.has_passed(one.at, EVENT_DELAY);
        self.recent.extract_if(.., is_due).collect()
    }

    /// Returns a warning if the events are the first to show that the plugin evicted one of these pods.
    pub fn note_events(
        &mut self,
        undone: &[Eviction],
        events: &[Value],
        now: Timestamp,
    ) -> Option<Event> {
        let is_about =
            |event: &Value| undone.iter().any(|one| event["involvedObject"]["uid"] == one.uid);
        let is_first = events.iter().any(is_about) && self.last_futile.replace(now).is_none();
        is_first.then(|| Event::warning("DeschedulerConflict", ADVICE.into()))
    }

    pub fn are_futile(&mut self, alarm: &Alarm) -> bool {
        self.last_futile.take_if(|last| alarm.has_passed(*last, REPORTED_FOR));
        self.last_futile.is_some()
    }
}

/// The `Ready` condition, with the advice in its message if the evictions are futile.
pub(crate) fn amend(ready: Verdict<SpreadReason>, are_futile: bool) -> Verdict<SpreadReason> {
    match ready.message.as_str() {
        _ if !(are_futile && ready.holds) => ready,
        "" => Verdict::yes(ready.reason, ADVICE),
        message => Verdict::yes(ready.reason, format!("{ADVICE}. {message}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, pod};

    fn on(node: &str, uid: &str, created: i64) -> Pod {
        Pod { uid: uid.into(), node: Some(node.into()), created: at(created), ..pod(uid, "a") }
    }

    /// Whether the eviction of `old` at second 100 is reported at each of these seconds.
    fn reported(sibling: Pod, event_about: &str) -> [bool; 3] {
        let view = TargetView { pods: vec![sibling.into()], ..TargetView::default() };
        let mut evictions = Evictions::default();
        evictions.note(vec![Eviction::of(&on("x", "old", 0), at(100))]);
        [101, 102, 3702].map(|second| {
            let alarm = &Alarm::at(at(second));
            let undone = evictions.take_undone(&view, alarm);
            let events = [json!({"involvedObject": {"uid": event_about}})];
            evictions.note_events(&undone, &events, alarm.now);
            evictions.are_futile(alarm)
        })
    }

    #[test]
    fn an_eviction_is_futile_only_if_the_plugin_made_it_and_the_pod_came_back() {
        assert_eq!(reported(on("x", "new", 100), "old"), [false, true, false]);
        assert_eq!(reported(on("x", "new", 100), "another"), [false; 3]);
        assert_eq!(reported(on("y", "new", 100), "old"), [false; 3]);
        assert_eq!(reported(on("x", "sibling", 0), "old"), [false; 3]);
    }
}
