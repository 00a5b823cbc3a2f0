//! The events that the controller records on a WorkloadSpread.

use jiff::Timestamp;
use spread_core::{
    condition::{Verdict, name_list},
    objects::{Pod, Target},
};
use spread_shared::cluster::Error;

const COST_OVERWRITTEN: &str = "DeletionCostOverwritten";

#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Note {
    pub(crate) const RECREATED: &str = "PodsRecreated";
    pub(crate) const REROUTED: &str = "PodsRerouted";

    pub(crate) fn normal(reason: &'static str, message: String) -> Self {
        // The API server refuses a note that is longer than a verdict.
        Self { warning: false, reason, message: Verdict::yes(reason, message).message }
    }

    pub(crate) fn warning(reason: &'static str, message: String) -> Self {
        Self { warning: true, ..Self::normal(reason, message) }
    }

    pub(crate) fn unready(verdict: &Verdict) -> Self {
        Self::warning(verdict.reason, verdict.message.clone())
    }

    pub(crate) fn creates_expired(count: usize) -> Self {
        let message = format!(
            "{count} admitted pod(s) never appeared; the workload's own events say what refused them"
        );
        Self::warning("CreatePodFailed", message)
    }

    pub(crate) fn deletes_expired(names: &[String]) -> Self {
        let names = name_list(names.iter().map(String::as_str));
        Self::warning(
            "DeletePodFailed",
            format!("Still active after a deletion or eviction was admitted: {names}"),
        )
    }

    pub(crate) fn adopted(pods: &[&Pod], beyond_cap: usize) -> Self {
        match beyond_cap {
            0 => Self::normal("PodsAdopted", format!("Adopted {}", names(pods))),
            _ => Self::warning(
                "PodsAdopted",
                format!("Adopted {}; {beyond_cap} of them beyond a cap", names(pods)),
            ),
        }
    }

    pub(crate) fn unplaced(pods: &[&Pod]) -> Self {
        let message = format!(
            "In no subset: {}. Raise a cap, or delete them to have them placed",
            names(pods)
        );
        Self::warning("PodsUnplaced", message)
    }

    pub(crate) fn closed(subset: &str, until: Timestamp, why: &str) -> Self {
        Self::warning(
            "SubsetUnschedulable",
            format!("Subset {subset} is closed until {until}: {why}"),
        )
    }

    pub(crate) fn reopened(subset: &str) -> Self {
        Self::normal("RecoverSchedulable", format!("Subset {subset} takes pods again"))
    }

    pub(crate) fn moved(pods: &[&Pod], of_job: bool) -> Self {
        let job = if of_job { "; this does not count towards the Job's backoffLimit" } else { "" };
        Self::normal(
            "PodsRescheduled",
            format!(
                "Deleted unschedulable {}, to be made again in another subset{job}",
                names(pods)
            ),
        )
    }

    pub(crate) fn renewed<'a>(
        reason: &'static str,
        pods: &[&Pod],
        reasons: impl Iterator<Item = &'a str>,
    ) -> Self {
        let message = format!(
            "Deleted unschedulable {}, to be made again: {}",
            names(pods),
            name_list(reasons)
        );
        Self::normal(reason, message)
    }

    pub(crate) fn costs_overwritten(pods: &[&Pod]) -> Self {
        let costs = pods.iter().map(|pod| format!("{} ({})", pod.id.name, pod.cost.unwrap_or(0)));
        let costs: Vec<_> = costs.collect();
        let message = format!(
            "Overwrote the deletion cost of {}",
            name_list(costs.iter().map(String::as_str))
        );
        Self::warning(COST_OVERWRITTEN, message)
    }

    pub(crate) fn template_cost_overwritten(target: &Target) -> Self {
        let message =
            format!("The deletion cost in the template of {target} is overwritten on every pod");
        Self::warning(COST_OVERWRITTEN, message)
    }

    pub(crate) fn pod_write_failed(reason: &'static str, pod: &Pod, error: &Error) -> Self {
        Self::warning(reason, format!("Pod {}: {error}", pod.id.name))
    }
}

fn names(pods: &[&Pod]) -> String {
    name_list(pods.iter().map(|pod| pod.id.name.as_str()))
}
