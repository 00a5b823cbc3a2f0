//! Clearing away what a surge has left behind, once no Rebalancer looks after it.
//!
//! This runs whether or not Rebalancers are enabled. In mid-move, a Rebalancer may have been disabled,
//! become unreadable or lost its finalizer.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use spread_core::{
    clock::Clock,
    objects::Pod,
    placement::PodChange,
    rebalancer::leftovers::{Cleanup, cleanup, displaced, is_marked},
};
use spread_shared::cluster::{Error, Query, Result};

use super::shared::Shared;
use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// The sweep. Its queue has one entry, for the whole cluster.
pub struct Leftovers(pub Arc<Context>, pub Arc<Shared>);

impl Reconciler for Leftovers {
    const KIND: &str = "Pod";
    const PAUSE: Duration = Duration::from_secs(1);
    type State = ();

    async fn reconcile(&self, request: &Request, (): &mut ()) -> Result {
        let Self(context, shared) = self;
        let mut marked = Vec::new();
        let mut detached = BTreeMap::<_, Vec<_>>::new();
        for pod in context.store.read().pods.all().filter(|pod| is_marked(pod) && !pod.terminating)
        {
            match &pod.detached {
                Some(mark) => {
                    detached.entry(mark.replica_set_uid.clone()).or_default().push(pod.clone())
                }
                None => marked.push(pod.clone()),
            }
        }
        let abandoned = shared.claims.lock().abandoned(marked, request);

        let mut result = Ok(());
        for (set, pods) in detached {
            result = result.and(reattach(context, &set, &pods).await);
        }
        for pod in abandoned {
            // Each join counts for the next pod, since the store takes our writes at once.
            let cleared = match cleanup(&pod, is_owner_short(context, &pod)) {
                Cleanup::Change(change) => context.change_pod(&pod, change).await.map(drop),
                Cleanup::Discard => context.discard(&pod).await,
            };
            // A replacement that has just joined still has a mark. The requeues end with the last mark,
            // and the runtime backs off if a write fails.
            request.requeue_now();
            result = result.and(Error::optional(cleared).map(drop));
        }
        result
    }
}

/// Whether the pod's ReplicaSet has fewer ready pods of its own than it wants.
fn is_owner_short(context: &Context, pod: &Pod) -> bool {
    let store = context.store.read();
    let set = pod.owner.as_ref().and_then(|set| store.workload(&pod.id.namespace, &set.target));
    set.is_some_and(|set| {
        let serving =
            store.pods.children(&set.uid).filter(|pod| pod.is_ready() && pod.replaces().is_none());
        (serving.count() as u64) < set.wants
    })
}

/// Returns the pods that release 0.1.0 detached to their ReplicaSet, which then removes its newest pods.
async fn reattach(context: &Context, set_uid: &str, pods: &[Arc<Pod>]) -> Result {
    let Some(first) = pods.first() else { return Ok(()) };
    let all = context.cluster().list::<Pod>(&Query::pods(&first.id.namespace)).await?;
    for pod in displaced(all, set_uid, pods.len()) {
        context.change_pod(&pod, PodChange::Retire).await?;
    }
    for (pod, mark) in pods.iter().filter_map(|pod| Some((pod, pod.detached.as_ref()?))) {
        context.change_pod(pod, PodChange::Join(mark.reattach(pod))).await?;
        tracing::info!(pod = %pod.id, "put a detached pod back into its ReplicaSet");
    }
    Ok(())
}
