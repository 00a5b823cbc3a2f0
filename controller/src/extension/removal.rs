//! Taking a pod out.

use serde_json::Value;
use spread_core::objects::Pod;
use spread_shared::cluster::{Error, Query, Result, Write};

use super::scope::Scope;

/// Whether its disruption budget would let a pod go now. One that is not ready needs no leave.
pub async fn may_evict(scope: &Scope<'_>, pod: &Pod) -> Result<(), String> {
    if pod.is_ready() { send_eviction(scope, pod, true).await } else { Ok(()) }
}

/// Through the Eviction API, so that disruption budgets hold. One that is already gone counts.
pub async fn evict(scope: &Scope<'_>, pod: &Pod, why: &str) -> Result<(), String> {
    let evicted = send_eviction(scope, pod, false).await;
    evicted.inspect(|()| tracing::info!(pod = %pod.id, why, "evicted a pod"))
}

/// For a pod that serves nobody, or that its owner no longer wants. A broken budget would keep it.
pub async fn delete(scope: &Scope<'_>, pod: &Pod, why: &str) -> Result {
    let this_one = Write::Delete(Some(pod.uid.clone()));
    let deleted = scope.context.write("delete", &Query::pod(&pod.id), this_one).await;
    if Error::optional(deleted)?.is_some() {
        tracing::info!(pod = %pod.id, why, "deleted a pod");
    }
    Ok(())
}

async fn send_eviction(scope: &Scope<'_>, pod: &Pod, dry_run: bool) -> Result<(), String> {
    let eviction = Write::Evict { uid: pod.uid.clone(), dry_run };
    let evicted = scope.cluster().write::<Value>(&Query::pod(&pod.id), eviction).await;
    if !dry_run {
        scope.context.metrics.wrote("evict", &evicted);
    }
    match evicted {
        Ok(_) | Err(Error::NotFound | Error::Conflict) => Ok(()),
        Err(Error::Unavailable(why) | Error::Refused(why)) => {
            Err(format!("the eviction was refused: {why}"))
        }
    }
}
