//! The webhook's part of an evacuation: recording an eviction, and deferring it.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::MAX_EVACUATIONS;
use crate::{api::stored_time, objects::Pod, rebalancer::Rebalancer};

/// A repeated eviction writes `askedAt` again only once the stored time is this old.
const REFRESH: SignedDuration = SignedDuration::from_secs(10);

/// What the webhook does about an eviction.
#[derive(Debug, Default, PartialEq)]
pub struct Deferral {
    /// A merge patch of the Rebalancer's status, which must be written before the eviction is refused.
    pub note: Option<Value>,
    /// Why the eviction is refused, if it is.
    pub refusal: Option<String>,
}

/// Whether a pod can be evacuated at all, whatever its Rebalancer says.
pub fn is_candidate(pod: &Pod) -> bool {
    pod.is_ready() && pod.replaces().is_none() && !pod.has_claim
}

/// Decides whether to defer the eviction of a [candidate](is_candidate). The caller must check that a
/// controller is running.
pub fn defer(rebalancer: &Rebalancer, pod: &Pod, now: Timestamp) -> Deferral {
    let Rebalancer { metadata, spec, status } = rebalancer;
    let Some((evacuate, status)) = spec.evacuate.as_ref().zip(status.as_ref()) else {
        return Deferral::default();
    };
    let known = status.evacuations.get(&pod.id.name);
    let is_ours = status.drains().any(|drain| drain.uid == pod.uid) && !status.is_surging(&pod.uid);
    let is_stopped = spec.paused || metadata.deletion_timestamp.is_some() || !status.evacuates;
    if is_stopped || is_ours || (known.is_none() && status.evacuations.len() >= MAX_EVACUATIONS) {
        return Deferral::default();
    }
    let started_at = known.map_or_else(|| stored_time(now), |known| known.started_at.clone());
    let is_noted = |Time(at): &Time| now.duration_since(*at) < REFRESH;
    let note = json!({"uid": pod.uid, "startedAt": started_at, "askedAt": stored_time(now)});
    let left = evacuate.timeout() - now.duration_since(started_at.0);
    let is_deferred = left.is_positive() && known.is_none_or(|known| known.let_go.is_none());
    Deferral {
        note: (!known.and_then(|known| known.asked_at.as_ref()).is_some_and(is_noted))
            .then(|| json!({"status": {"evacuations": {&pod.id.name: note}}})),
        refusal: is_deferred.then(|| {
            format!(
                "Rebalancer {} is starting a replacement first. This pod goes once that is available, and \
                 can be evicted in {} s at the latest",
                metadata.name.as_deref().unwrap_or_default(),
                left.as_secs_f64().ceil()
            )
        }),
    }
}
