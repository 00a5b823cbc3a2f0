//! Taking a pod out.

use kube::api::{PostParams, Preconditions};
use serde::de::IgnoredAny;
use serde_json::json;
use spread_core::objects::Pod;
use spread_shared::cluster::{Client, Error, request};

use super::turn::Turn;

/// Whether its disruption budget would let a pod go now. One that is not ready needs no leave.
pub async fn may_evict(turn: &Turn, pod: &Pod) -> Result<(), String> {
    if pod.is_ready() { send_eviction(turn, pod, true).await } else { Ok(()) }
}

/// Through the Eviction API, so that disruption budgets hold. One that is already gone counts.
pub async fn evict(turn: &Turn, pod: &Pod, why: &str) -> Result<(), String> {
    let evicted = send_eviction(turn, pod, false).await;
    evicted.inspect(|()| tracing::info!(pod = %pod.id, why, "evicted a pod"))
}

/// For a pod that serves nobody, or that its owner no longer wants. A broken budget would keep it.
pub async fn delete(turn: &Turn, pod: &Pod, why: &str) -> Result<(), Error> {
    let this_one = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    let deleted = turn.client()?.delete(&Client::pod_resource(), &pod.id, this_one).await;
    turn.env.core.metrics.wrote("delete", &deleted);
    if Error::optional(deleted)?.is_some() {
        tracing::info!(pod = %pod.id, why, "deleted a pod");
    }
    Ok(())
}

async fn send_eviction(turn: &Turn, pod: &Pod, dry_run: bool) -> Result<(), String> {
    let options = json!({"preconditions": {"uid": pod.uid}});
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.id.name}, "deleteOptions": options});
    let params = PostParams { dry_run, ..PostParams::default() };
    let create = request(&Client::pod_resource(), &pod.id.namespace).create_subresource(
        "eviction",
        &pod.id.name,
        &params,
        eviction.to_string().into(),
    );
    let evicted = async { turn.client()?.send::<IgnoredAny>(create).await }.await;
    if !dry_run {
        turn.env.core.metrics.wrote("evict", &evicted);
    }
    match evicted {
        Ok(_) | Err(Error::NotFound | Error::Conflict) => Ok(()),
        Err(Error::Unavailable(why) | Error::Refused(why)) => {
            Err(format!("the eviction was refused: {why}"))
        }
    }
}
