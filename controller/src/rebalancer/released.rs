//! Putting back the released pods that no Rebalancer looks after.
//!
//! It runs whether or not Rebalancers are enabled: one may have been disabled, become unreadable or
//! lost its finalizer in mid-move.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value;
use spread_core::{clock::Clock, objects::Pod};
use spread_shared::cluster::{Error, Result};

use crate::{
    cluster::{self, Resources, Write},
    context::Context,
    runtime::{Reconciler, Request},
};

/// A Rebalancer that is in mid-move reconciles many times within this, also after a restart.
const UNCLAIMED: Duration = Duration::from_secs(20);

/// By UID, since when each released pod has had no word from a Rebalancer.
#[derive(Default)]
pub struct Claims(Mutex<HashMap<String, Instant>>);

impl Claims {
    pub fn renew<'a>(&self, uids: impl Iterator<Item = &'a String>, now: Instant) {
        self.0.lock().extend(uids.map(|uid| (uid.clone(), now)));
    }
}

/// Its queue has one entry, for the whole cluster.
pub struct Released<C>(pub Arc<Context<C>>);

impl<C: Resources> Reconciler for Released<C> {
    const KIND: &str = "Pod";
    const PAUSE: Duration = Duration::from_secs(1);
    type State = ();

    async fn reconcile(&self, request: &Request, (): &mut ()) -> Result {
        let context = &*self.0;
        let mut pods: Vec<_> =
            context.store.read().released().filter(|pod| pod.is_active()).cloned().collect();
        {
            let mut claims = context.claims.0.lock();
            claims.retain(|uid, _| pods.iter().any(|pod| pod.uid == *uid));
            pods.retain(|pod| {
                request.has_reached(
                    *claims.entry(pod.uid.clone()).or_insert(request.instant()) + UNCLAIMED,
                )
            });
        }
        let mut result = Ok(());
        for pod in pods {
            tracing::warn!(pod = %pod.id, "no Rebalancer looks after a released pod; putting it back");
            result = result.and(Error::optional(restore(context, &pod).await).map(drop));
        }
        result
    }
}

pub async fn restore(context: &Context<impl Resources>, pod: &Pod) -> Result {
    match &pod.released {
        Some(release) => patch(context, pod, release.end(pod)).await,
        None => Ok(()),
    }
}

pub async fn patch(context: &Context<impl Resources>, pod: &Pod, patch: Value) -> Result {
    let action = if pod.released.is_some() { "restore" } else { "release" };
    context.write(action, &cluster::pod(&pod.id), Write::Patch(patch)).await?;
    tracing::info!(pod = %pod.id, action, "changed a pod's owner");
    Ok(())
}
