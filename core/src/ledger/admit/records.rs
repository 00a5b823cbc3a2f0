//! The keys and times of records.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use crate::{
    api::{SubsetStatus, WorkloadSpreadStatus},
    objects::{Kind, Pod},
};

/// The prefix of the key of a record whose pod is in no subset. Such a record holds no slot. It is
/// stored in the last subset's entry, so code that ignores the prefix merely overcounts.
pub(super) const UNPLACED: &str = "unplaced-";

/// The prefix of the key of a replacement's record. The name of the pod that it replaces follows.
pub(super) const REPLACES: &str = "replaces/";

/// The key of a new pod's record, made from a string that no other request has.
pub fn record_key(pod: &Pod, unique: String) -> String {
    match pod.replaces() {
        Some(mark) => format!("{REPLACES}{}/{unique}", mark.pod),
        None => unique,
    }
}

/// The key under which a pod was admitted a moment ago, if it got a record. Placing the pod again under
/// that key replaces the record.
pub fn earlier_key(pod: &Pod) -> Option<String> {
    Some(pod.own_record_key()?.trim_start_matches(UNPLACED).into())
}

/// The name of the pod that the pod of this record replaces.
pub(super) fn replaced_by(key: &str) -> Option<&str> {
    Some(key.trim_start_matches(UNPLACED).strip_prefix(REPLACES)?.rsplit_once('/')?.0)
}

/// Times for new records, each later than all before it, so that their order survives replicas
/// whose clocks differ.
pub(super) fn stamps(
    entries: &[SubsetStatus],
    now: Timestamp,
) -> impl FnMut() -> MicroTime + use<> {
    let records = entries.iter().flat_map(|entry| entry.creating_pods.values());
    let mut last = records.map(|stamp| stamp.0).fold(whole_micros(now), Timestamp::max);
    move || {
        last = last.checked_add(SignedDuration::from_micros(1)).unwrap_or(last);
        MicroTime(last)
    }
}

/// Cuts a time to what the status stores.
fn whole_micros(time: Timestamp) -> Timestamp {
    Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time)
}

/// Notes that the deletion or eviction of a pod was admitted.
///
/// The deletion or eviction can still be refused, so the record frees nothing. It makes the next create list the pods.
pub fn record_deletion(spread: &str, status: &mut WorkloadSpreadStatus, pod: &Pod, now: Timestamp) {
    let revisions = &mut status.versioned_subset_statuses;
    // Under a CronJob, a pod's revision is the name of its Job.
    let job = pod.owner.as_ref().map(|owner| &owner.target);
    let job = job.filter(|job| job.kind == Kind::Job && revisions.contains_key(&job.name));
    let entries =
        revisions.get_mut(job.map_or(pod.revision(), |job| &job.name)).into_iter().flatten();
    for entry in entries.filter(|entry| Some(entry.name.as_str()) == pod.subset_in(spread)) {
        // No more pods can be going than there are.
        if (entry.deleting_pods.len() as u64) < entry.occupancy() {
            entry.deleting_pods.entry(pod.id.name.clone()).or_insert(MicroTime(whole_micros(now)));
        }
    }
}
