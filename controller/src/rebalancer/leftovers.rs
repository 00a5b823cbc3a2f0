//! Clearing away what a surge has left behind, once no Rebalancer looks after it.
//!
//! It runs whether or not Rebalancers are enabled: one may have been disabled, become unreadable or
//! lost its finalizer in mid-move.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use spread_core::{clock::Clock, objects::Pod, placement::PodChange, timers::RECORD_LIFETIME};
use spread_shared::cluster::{Error, Query, Result};

use super::shared::Shared;
use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// A Rebalancer that is in mid-move reconciles many times within this, also after a restart.
const UNCLAIMED: Duration = Duration::from_secs(20);

/// Whether a pod has a mark that must not outlast its move.
pub fn is_marked(pod: &Pod) -> bool {
    pod.replacement.is_some() || pod.released.is_some() || (pod.retiring && pod.matched.is_some())
}

/// Its queue has one entry, for the whole cluster.
pub struct Leftovers(pub Arc<Context>, pub Arc<Shared>);

impl Reconciler for Leftovers {
    const KIND: &str = "Pod";
    const PAUSE: Duration = Duration::from_secs(1);
    type State = ();

    async fn reconcile(&self, request: &Request, (): &mut ()) -> Result {
        let context = &*self.0;
        let is_left = |pod: &&Arc<Pod>| is_marked(pod) && !pod.terminating;
        let mut pods = Vec::from_iter(context.store.read().pods.all().filter(is_left).cloned());
        let mut released = BTreeMap::<_, Vec<_>>::new();
        for pod in pods.extract_if(.., |pod| pod.released.is_some()) {
            let set = pod.released.as_ref().map(|release| release.replica_set_uid.clone());
            released.entry(set.unwrap_or_default()).or_default().push(pod);
        }
        {
            let (mut claims, ids) = (
                self.1.claims.lock(),
                HashSet::<_>::from_iter(pods.iter().map(|pod| pod.id.clone())),
            );
            claims.retain(|id, _| ids.contains(id));
            pods.retain(|pod| {
                // The ledger needs the mark of one that has joined while its ReplicaSet's creates may be on their way.
                let has_joined = pod.replacement.is_some() && pod.replaces().is_none();
                let since = *claims.entry(pod.id.clone()).or_insert(request.instant());
                request.has_reached(since + if has_joined { RECORD_LIFETIME } else { UNCLAIMED })
            });
        }
        let mut result = Ok(());
        for (set, pods) in released {
            result = result.and(put_back(context, &set, &pods).await);
        }
        for pod in pods {
            let cleared = if let Some(patch) =
                pod.replaces().filter(|_| is_needed(context, &pod)).and_then(|mark| mark.join(&pod))
            {
                context.change_pod(&pod, PodChange::Join(patch)).await.map(drop)
            } else if pod.replaces().is_some() {
                context.discard(&pod).await
            } else if pod.replacement.is_some() {
                context.change_pod(&pod, PodChange::Settle).await.map(drop)
            } else {
                context.change_pod(&pod, PodChange::Reinstate { cost: None }).await.map(drop)
            };
            request.requeue_now();
            result = result.and(Error::optional(cleared).map(drop));
        }
        result
    }
}

/// Whether a replacement serves in place of a pod that has gone, as a budget that counted it may have allowed.
fn is_needed(context: &Context, new: &Pod) -> bool {
    let store = context.store.read();
    let set = new.owner.as_ref().and_then(|set| store.workload(&new.id.namespace, &set.target));
    set.is_some_and(|set| {
        let serving =
            store.pods.children(&set.uid).filter(|pod| pod.is_ready() && pod.replaces().is_none());
        new.is_ready() && (serving.count() as u64) < set.wants
    })
}

/// Returns pods that version 0.1.0 took out of a ReplicaSet. It has made as many others since, which go.
async fn put_back(context: &Context, set_uid: &str, pods: &[Arc<Pod>]) -> Result {
    let Some(first) = pods.first() else { return Ok(()) };
    let mut newest = context.cluster().list::<Pod>(&Query::pods(&first.id.namespace)).await?;
    newest.retain(|pod| pod.is_active() && pod.is_owned_by(set_uid));
    newest.sort_by_key(|pod| Reverse((pod.retiring, pod.created)));
    for pod in newest.iter().take(pods.len()) {
        context.change_pod(pod, PodChange::Retire).await?;
    }
    for (pod, release) in pods.iter().filter_map(|pod| Some((pod, pod.released.as_ref()?))) {
        context.change_pod(pod, PodChange::Join(release.end(pod))).await?;
        tracing::info!(pod = %pod.id, "put a released pod back into its ReplicaSet");
    }
    Ok(())
}
