//! The events that the controller records.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use jiff::Timestamp;

use crate::{
    condition::{MAX_MESSAGE_BYTES, Reason, Verdict, name_list},
    objects::{Kind, Pod},
    rescheduling::{Cause, Remake},
};

/// The `reportingController` of every event that we record.
pub const REPORTER: &str = "workloadspread-controller";

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Event {
    pub fn normal(reason: &'static str, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { warning: false, reason, message }
    }

    pub fn warning(reason: &'static str, message: String) -> Self {
        Self { warning: true, ..Self::normal(reason, message) }
    }

    pub fn unready(verdict: &Verdict<impl Reason>) -> Self {
        Self::warning(verdict.reason.name(), verdict.message.clone())
    }

    pub(crate) fn creates_expired(count: usize) -> Self {
        let message = format!(
            "{count} admitted pod(s) never appeared; the workload's own events say what refused them"
        );
        Self::warning("CreatePodFailed", message)
    }

    pub(crate) fn deletes_expired(names: &[String]) -> Self {
        let names = name_list(names.iter().map(String::as_str));
        let message = format!("Still active after a deletion or eviction was admitted: {names}");
        Self::warning("DeletePodFailed", message)
    }

    pub fn adopted(pods: &[&Pod], beyond_cap: usize) -> Self {
        match beyond_cap {
            0 => Self::normal("PodsAdopted", format!("Adopted {}", names(pods))),
            _ => Self::warning(
                "PodsAdopted",
                format!("Adopted {}; {beyond_cap} of them beyond a cap", names(pods)),
            ),
        }
    }

    pub fn unplaced(pods: &[&Pod]) -> Self {
        let names = names(pods);
        let message =
            format!("In no subset: {names}. Add nodes or raise a cap, and restart the workload");
        Self::warning("PodsUnplaced", message)
    }

    pub fn closed(subset: &str, until: Timestamp, why: &str) -> Self {
        let message =
            format!("Subset {subset} is closed until a probe gets a node, from {until} on: {why}");
        Self::warning("SubsetUnschedulable", message)
    }

    pub fn reopened(subset: &str) -> Self {
        Self::normal("RecoverSchedulable", format!("Subset {subset} takes pods again"))
    }

    /// The events about pods that were deleted to be made again: one for each reason.
    pub fn remade(remakes: &[Remake<'_>]) -> Vec<Self> {
        let mut groups = BTreeMap::<_, (Vec<_>, BTreeSet<_>)>::new();
        for Remake { pod, cause } in remakes {
            let reason = match cause {
                Cause::SubsetFailed => "PodsRescheduled",
                Cause::SubsetBlocked => "PodsRerouted",
                _ => "PodsRecreated",
            };
            let (pods, causes) = groups.entry(reason).or_default();
            pods.push(*pod);
            causes.insert(cause.to_string());
        }
        let event = |(reason, (pods, causes)): (_, (Vec<&Pod>, BTreeSet<String>))| {
            let of_job = pods.iter().any(|pod| pod.owner_kind() == Some(&Kind::Job));
            let job =
                if of_job { "; this does not count towards the Job's backoffLimit" } else { "" };
            let (names, causes) = (names(&pods), name_list(causes.iter().map(String::as_str)));
            Self::normal(
                reason,
                format!("Deleted unschedulable {names}, to be made again: {causes}{job}"),
            )
        };
        groups.into_iter().map(event).collect()
    }

    pub fn pod_write_failed(reason: &'static str, pod: &Pod, error: &impl Display) -> Self {
        Self::warning(reason, format!("Pod {}: {error}", pod.id.name))
    }
}

fn names(pods: &[&Pod]) -> String {
    name_list(pods.iter().map(|pod| pod.id.name.as_str()))
}
