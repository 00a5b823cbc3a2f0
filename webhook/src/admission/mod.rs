//! What each kind of review is answered with.

mod create;
mod delete;
mod evacuation;
mod extension;
mod guards;
mod node_list;
mod spread;

use std::sync::Arc;

use serde_json::Value;
use spread_core::{
    objects::{Id, Node, RuntimeClass},
    timers::BEST_EFFORT_TIMEOUT,
};
use spread_shared::cluster::{CachedCluster, Error};
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, timeout_at},
};

use crate::{
    commit::Committer,
    metrics::Metrics,
    mirror::Mirror,
    policies::Policies,
    review::{Admitted, Outcome, Request, Route},
    scope::Narrowing,
    source::Source,
    targets::Targets,
};

/// How many evicted pods are read at once: those of two full nodes.
const EVICTIONS: usize = 256;

/// What needs a real cluster, and a flag.
#[derive(Default)]
pub struct Extras {
    pub narrowing: Option<Narrowing>,
    pub policies: Option<Arc<Policies>>,
    /// That of the controller which serves Rebalancers. Without it no eviction is held.
    pub controller_lease: Option<Id>,
}

pub struct Admission<S> {
    cached: Arc<CachedCluster<S>>,
    targets: Targets<S>,
    pub committer: Arc<Committer<S>>,
    evictions: Arc<Semaphore>,
    narrowing: Option<Narrowing>,
    policies: Option<Arc<Policies>>,
    controller_lease: Option<Id>,
    /// That Lease, and when it was last read.
    last_lease: Mutex<Option<(Instant, Value)>>,
    node_list: node_list::NodeList,
    nodes: Mirror<Node>,
    runtime_classes: Mirror<RuntimeClass>,
}

impl<S: Source> Admission<S> {
    pub fn new(
        cached: Arc<CachedCluster<S>>,
        metrics: Metrics,
        Extras { narrowing, policies, controller_lease }: Extras,
    ) -> Self {
        let committer = Arc::new(Committer::new(cached.clone(), metrics));
        Self {
            targets: Targets::new(cached.clone()),
            committer,
            evictions: Arc::new(Semaphore::new(EVICTIONS)),
            nodes: Mirror::new(|node| &node.id.name),
            runtime_classes: Mirror::new(|class| &class.id.name),
            node_list: Default::default(),
            narrowing,
            policies,
            controller_lease,
            last_lease: Mutex::default(),
            cached,
        }
    }

    /// Answers by the deadline, whatever the cluster does.
    pub async fn review(&self, route: Route, request: &Request<'_>, deadline: Instant) -> Outcome {
        let outcome = match route {
            Route::MutatePod => self.create(request, deadline).await,
            Route::ValidatePod => self.delete(request, deadline).await,
            Route::ValidateSpread => self.admit_spread(request, deadline).await,
            Route::ValidateExtension => self.validate_extension(request, deadline).await,
            Route::Guard => self.guard(request, deadline).await,
            Route::Release => guards::release(request),
        };
        let (path, namespace) = (route.path(), &request.namespace);
        match &outcome {
            Ok(Admitted::Unchecked(reason)) => {
                tracing::warn!(path, namespace, reason, "admitted unchecked")
            }
            Err(refusal) if refusal.code >= 500 => {
                tracing::warn!(path, namespace, reason = refusal.message, "refused")
            }
            // Such a message can quote a patch, and so an environment.
            Err(refusal) => tracing::info!(path, namespace, code = refusal.code, "refused"),
            Ok(_) => {}
        }
        outcome
    }
}

/// Runs a step that the request does not depend on.
async fn briefly<T, E: From<Error>>(
    deadline: Instant,
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    until(deadline.min(Instant::now() + BEST_EFFORT_TIMEOUT), step).await
}

async fn until<T, E: From<Error>>(
    deadline: Instant,
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    timeout_at(deadline, step).await.map_err(|_| Error::Unavailable("timed out".into()))?
}
