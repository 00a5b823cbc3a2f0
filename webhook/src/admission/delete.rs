//! Pod DELETE and eviction: admit them unless the pod is evacuated, and note them in the ledger afterwards.

use serde_json::Value;
use spread_core::objects::{Id, Pod};
use spread_shared::{
    cache::CachedCluster,
    cluster::{self, Query},
};
use tokio::time::Instant;

use super::{Admission, until};
use crate::{
    commit::Error,
    review::{Admitted, Operation, Outcome, Refusal, Request},
};

impl Admission {
    pub(super) async fn delete(&self, request: &Request<'_>, deadline: Instant) -> Outcome {
        request.expect_kind(&["Pod", "Eviction"])?;
        let noted = match (request.operation, request.sub_resource.as_str()) {
            _ if request.dry_run => Ok(false),
            (Operation::Delete, "") if request.old_object.is_some() => {
                let pod: Pod = request.old_object()?;
                if pod.is_active() { self.note(&request.namespace, pod).await } else { Ok(false) }
            }
            (Operation::Create, "eviction") if !is_dry(&request.object()?) => {
                let id = Id::new(&request.namespace, &request.name);
                if let Some(lease) = &self.controller_lease
                    && self.cached.cache.has_any_in(&id.namespace)
                {
                    return self.evict(&id, &request.object()?, lease, deadline).await;
                }
                self.note_eviction(id).await
            }
            _ => Ok(false),
        };
        Ok(admitted(noted))
    }

    /// Where Rebalancers are served, an eviction may be deferred, so its pod is read before the answer.
    /// If anything fails, the eviction is admitted.
    async fn evict(&self, id: &Id, eviction: &Value, lease: &Id, deadline: Instant) -> Outcome {
        let wanted = eviction["deleteOptions"]["preconditions"]["uid"].as_str();
        let decide = async {
            let _permit = self.evictions.acquire().await;
            let pod = self.cached.cluster.get::<Pod>(&Query::pod(id)).await?;
            let Some(pod) =
                pod.filter(|pod| pod.is_active() && wanted.is_none_or(|uid| uid == pod.uid))
            else {
                return Ok(None);
            };
            Ok::<_, cluster::Error>(Some((self.defer_eviction(&pod, lease).await, pod)))
        };
        let unchecked =
            |error| Admitted::Unchecked(format!("no replacement was started first: {error}"));
        match until(deadline, decide).await {
            Ok(Some((Ok(Some(why)), _))) => Err(Refusal::deferred(why)),
            Ok(Some((deferral, pod))) => {
                let noted = self.note(&id.namespace, pod).await;
                // Without the CRD there is no Rebalancer.
                Ok(cluster::Error::optional(deferral).map_or_else(unchecked, |_| admitted(noted)))
            }
            Ok(None) => Ok(Admitted::Unrelated(None)),
            Err(error) => Ok(unchecked(error)),
        }
    }

    /// An eviction's review has only the pod's name. The pod is read in the background, after the answer.
    async fn note_eviction(&self, id: Id) -> anyhow::Result<bool> {
        if !self.cached.cache.has_any_in(&id.namespace) {
            return Ok(false);
        }
        if self.offline.is_some() {
            let pod = self.cached.cluster.get(&Query::pod(&id)).await?;
            return self.note(&id.namespace, pod.unwrap_or_default()).await;
        }
        let permit = self.evictions.clone().try_acquire_owned().map_err(|_| Error::Overloaded)?;
        let (cached, committer) = (self.cached.clone(), self.committer.clone());
        tokio::spawn(async move {
            let _permit = permit;
            // A deleting record is only a hint, so it is given up if anything fails.
            if let Ok(Some(pod)) = cached.cluster.get::<Pod>(&Query::pod(&id)).await
                && let Some(spread) = ledger_of(&cached, &id.namespace, &pod)
            {
                drop(committer.note_deletion(&spread, pod));
            }
        });
        Ok(true)
    }

    /// Returns whether the pod is in a ledger. Offline, its deletion is recorded before the answer.
    async fn note(&self, namespace: &str, pod: Pod) -> anyhow::Result<bool> {
        let Some(spread) = ledger_of(&self.cached, namespace, &pod) else { return Ok(false) };
        match self.offline {
            Some(_) => self.committer.record_deletion(&spread, pod).await?,
            None => self.committer.note_deletion(&spread, pod)?,
        }
        Ok(true)
    }
}

fn admitted(noted: anyhow::Result<bool>) -> Admitted {
    match noted {
        Ok(true) => Admitted::Accepted(Vec::new()),
        Ok(false) => Admitted::Unrelated(None),
        Err(error) => {
            Admitted::Unchecked(format!("not recorded in the pod's WorkloadSpread: {error}"))
        }
    }
}

/// The spread whose ledger counts this pod.
fn ledger_of(cached: &CachedCluster, namespace: &str, pod: &Pod) -> Option<Id> {
    let matched = pod.matched.as_ref().filter(|_| pod.owner.is_some())?;
    let spread = cached.cache.get(&Id::new(namespace, &matched.name))?;
    (!spread.in_force()?.target.kind.is_ordinal()).then(|| spread.id.clone())
}

/// An eviction's own options can make it a dry run, although its review does not say so.
fn is_dry(eviction: &Value) -> bool {
    eviction["deleteOptions"]["dryRun"].as_array().is_some_and(|modes| !modes.is_empty())
}
