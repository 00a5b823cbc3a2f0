//! Filling the store with the pods and workloads of a namespace that has come into use.

use std::{sync::Arc, time::Duration};

use spread_core::{clock::Clock, objects::Kind};
use spread_shared::cluster::{Query, Result};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

pub struct Namespaces(pub Arc<Context>);

impl Reconciler for Namespaces {
    const KIND: &str = "Namespace";
    const PAUSE: Duration = Duration::from_millis(250);
    type State = ();

    async fn reconcile(&self, request: &Request, (): &mut ()) -> Result {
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
        if store.read().has_all_in(namespace) {
            queues.spreads.wake_namespace(namespace);
            queues.rebalancers.wake_namespace(namespace);
            queues.abandoned.wake_all();
            queues.followers.wake_all();
        } else {
            // A watch is listing.
            request.requeue_now();
        }
        Ok(())
    }
}
