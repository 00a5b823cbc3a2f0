//! Pod DELETE and eviction: admit them unless the pod is evacuated, and note them in the ledger afterwards.

use serde_json::Value;
use spread_core::objects::{Id, Pod};
use spread_shared::{
    cache::CachedCluster,
    cluster::{
        Query, {self},
    },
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
                match pod.is_active() {
                    true => self.note(&request.namespace, pod).await,
                    false => Ok(false),
                }
            }
            (Operation::Create, "eviction") if !is_dry(&request.object()?) => {
                let id = Id::new(&request.namespace, &request.name);
                match self
                    .controller_lease
                    .as_ref()
                    .filter(|_| self.cached.cache.has_any_in(&id.namespace))
                {
                    Some(lease) => {
                        return self.evict(&id, &request.object()?, lease, deadline).await;
                    }
                    None => self.note_eviction(id).await,
                }
            }
            _ => Ok(false),
        };
        Ok(admitted(noted))
    }

    /// Where Rebalancers are served, the pod is read before the answer. Whatever fails, the eviction passes.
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
            Ok::<_, cluster::Error>(Some((self.hold(&pod, lease).await, pod)))
        };
        let unchecked =
            |error| Admitted::Unchecked(format!("no replacement was started first: {error}"));
        match until(deadline, decide).await {
            Ok(Some((Ok(Some(why)), _))) => Err(Refusal::later(why)),
            Ok(Some((held, pod))) => {
                let noted = self.note(&id.namespace, pod).await;
                // Without the CRD there is no Rebalancer.
                Ok(cluster::Error::optional(held).map_or_else(unchecked, |_| admitted(noted)))
            }
            Ok(None) => Ok(Admitted::Unrelated(None)),
            Err(error) => Ok(unchecked(error)),
        }
    }

    /// An eviction says nothing about its pod, which is read after the answer.
    async fn note_eviction(&self, id: Id) -> Result<bool, Error> {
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
            let (pod, _permit) = (cached.cluster.get(&Query::pod(&id)).await?, permit);
            let pod: Pod = pod.unwrap_or_default();
            match ledger_of(&cached, &id.namespace, &pod) {
                Some(spread) => committer.note_deletion(&spread, pod),
                None => Ok(()),
            }
        });
        Ok(true)
    }

    /// Returns whether the pod is in a ledger. Offline, its deletion is recorded before the answer.
    async fn note(&self, namespace: &str, pod: Pod) -> Result<bool, Error> {
        let Some(spread) = ledger_of(&self.cached, namespace, &pod) else { return Ok(false) };
        match self.offline {
            Some(_) => self.committer.record_deletion(&spread, pod).await?,
            None => self.committer.note_deletion(&spread, pod)?,
        }
        Ok(true)
    }
}

fn admitted(noted: Result<bool, Error>) -> Admitted {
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

/// An eviction can be dry through its own options while the request is not.
fn is_dry(eviction: &Value) -> bool {
    eviction["deleteOptions"]["dryRun"].as_array().is_some_and(|modes| !modes.is_empty())
}
