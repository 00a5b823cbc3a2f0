//! Evicting or deleting a pod.

use serde_json::Value;
use spread_core::objects::Pod;
use spread_shared::cluster::{Error, Query, Result, Write};

use super::scope::Scope;

/// Asks, by a dry run, whether a pod's disruption budget would let it go now. A pod that is not ready
/// may always go.
pub async fn may_evict(scope: &Scope<'_>, pod: &Pod) -> Result<(), String> {
    if pod.is_ready() { send_eviction(scope, pod, true).await } else { Ok(()) }
}

/// Removes a pod through the Eviction API, which respects disruption budgets. Succeeds if the pod is
/// already gone.
pub async fn evict(scope: &Scope<'_>, pod: &Pod, why: &str) -> Result<(), String> {
    let evicted = send_eviction(scope, pod, false).await;
    evicted.inspect(|()| tracing::info!(pod = %pod.id, why, "evicted a pod"))
}

/// Deletes a pod that serves nobody, or that its owner no longer wants. An eviction would be refused
/// for as long as the budget is not met.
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
