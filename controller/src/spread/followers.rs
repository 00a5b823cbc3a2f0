//! Giving tolerations to the pods that wait for a node beside one that a spread has placed.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use spread_core::{
    objects::{Node, Pod},
    placement::{
        PodChange,
        follow::{self, Leader},
    },
};
use spread_shared::cluster::{Error, Result};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// Its queue has one entry, for the whole cluster.
pub struct Followers(pub Arc<Context>);

impl Reconciler for Followers {
    const KIND: &str = "Pod";
    const PAUSE: Duration = Duration::from_secs(1);
    /// The UID of each waiting pod, with the taints that it has been given tolerations for. A pod is
    /// read only once for the same taints.
    type State = HashSet<(String, String)>;

    async fn reconcile(&self, request: &Request, done: &mut Self::State) -> Result {
        let context = &*self.0;
        let (waiting, placed) = snapshot(context);
        let leaders =
            Vec::from_iter(placed.iter().filter_map(|(pod, node)| Leader::new(pod, node)));
        let (earlier, mut by_terms) = (std::mem::take(done), HashMap::new());
        for pod in &waiting {
            // Siblings have the same affinity terms and may be many, so their leaders are looked up
            // once.
            let theirs = by_terms.entry(format!("{:?}", pod.companions));
            for (taints, leader) in &*theirs.or_insert_with(|| Leader::of(pod, &leaders)) {
                let key = (pod.uid.clone(), taints.clone());
                let result = if earlier.contains(&key) {
                    Ok(())
                } else {
                    tolerate(context, pod, leader).await
                };
                match result {
                    Ok(()) => drop(done.insert(key)),
                    Err(Error::Conflict | Error::NotFound) => request.requeue_with_backoff(),
                    Err(error) => {
                        tracing::warn!(pod = %pod.id, %error, "cannot add tolerations to a pod");
                        request.requeue_with_backoff();
                    }
                }
            }
        }
        Ok(())
    }
}

type Bound = (Arc<Pod>, Arc<Node>);

/// The pending pods that must run beside others and, if there are any, the placed pods that may lead
/// them.
fn snapshot(context: &Context) -> (Vec<Arc<Pod>>, Vec<Bound>) {
    let store = context.store.read();
    let waiting = Vec::from_iter(store.pods.all().filter(|pod| follow::is_waiting(pod)).cloned());
    if waiting.is_empty() {
        return Default::default();
    }
    let placed = store.pods.all().filter(|pod| follow::may_lead(pod));
    let with_node = |pod: &Arc<Pod>| Some((pod.clone(), store.node(pod.node.as_ref()?)?.clone()));
    (waiting, placed.filter_map(with_node).collect())
}

async fn tolerate(context: &Context, pod: &Pod, leader: &Leader<'_>) -> Result {
    let cluster = context.cluster();
    let manifests = tokio::try_join!(cluster.pod_manifest(leader.pod), cluster.pod_manifest(pod))?;
    let (of_leader, own) = manifests.0.zip(manifests.1).ok_or(Error::NotFound)?;
    if let Some(patch) = leader.patch(&of_leader, &own) {
        context.change_pod(pod, PodChange::Tolerate(patch)).await?;
        tracing::info!(pod = %pod.id, beside = %leader.pod.id, "added tolerations to a pod");
    }
    Ok(())
}
