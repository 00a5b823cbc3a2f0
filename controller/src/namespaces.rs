//! Filling the store with the pods and workloads of a namespace that has come into use.

use std::{sync::Arc, time::Duration};

use spread_core::objects::Kind;
use spread_shared::cluster::{Query, Result};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

pub struct Namespaces(pub Arc<Context>);

impl Reconciler for Namespaces {
    const KIND: &str = "Namespace";
    const PAUSE: Duration = Duration::from_millis(250);
    /// Whether the namespace is filled, and those who waited for it have been woken.
    type State = bool;

    async fn reconcile(&self, request: &Request, is_filled: &mut bool) -> Result {
        if *is_filled && self.0.store.read().has_all_in(&request.id.name) {
            return Ok(());
        }
        let (Context { store, queues, .. }, cluster) = (&*self.0, self.0.cluster());
        let namespace = &request.id.name;
        for kind in &Kind::BUILT_IN {
            if let Some(resource) = kind.resource()
                && store.write().workloads_of(kind).begin_list(namespace)
            {
                let list = cluster.list_with_version(&Query::new(resource, namespace)).await?;
                store.write().workloads_of(kind).end_list(namespace, list);
            }
        }
        if store.write().pods.begin_list(namespace) {
            let list = cluster.list_with_version(&Query::pods(namespace)).await?;
            store.write().pods.end_list(namespace, list);
        }
        *is_filled = store.read().has_all_in(namespace);
        if *is_filled {
            // The first pods of a new spread may be waiting for its count.
            let spreads = self.0.spreads().all_in(namespace);
            spreads.iter().for_each(|spread| queues.spreads.hurry(&spread.id));
            queues.rebalancers.wake_namespace(namespace);
            queues.abandoned.wake_all();
            queues.followers.wake_all();
        } else {
            // A watch is listing, and the end of its list wakes every namespace.
            request.requeue_with_backoff();
        }
        Ok(())
    }
}
