//! What each kind of review is answered with.

mod create;
mod delete;
mod evacuation;
mod extension;
mod guards;
mod node_list;
mod spread;

use std::sync::Arc;

use k8s_openapi::api::node::v1 as node;
use serde_json::Value;
use spread_core::{
    objects::{Id, Node, RuntimeClass},
    timers::BEST_EFFORT_TIMEOUT,
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{Error, Query},
};
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, timeout_at},
};

use crate::{
    commit::Committer,
    metrics::Metrics,
    offline::Offline,
    policies::Policies,
    review::{Admitted, Outcome, Request, Route},
    scope::Narrowing,
    targets::Targets,
    watched::Watched,
};

/// How many evicted pods are read at once, which is enough for two full nodes. A tower limit cannot
/// do this, because a read may outlast its review, and an eviction is admitted also without one.
const EVICTIONS: usize = 256;

/// The parts of admission that depend on flags.
pub struct Extras {
    /// The files that stand in for a cluster. Requests to them take no time.
    pub offline: Option<Arc<Offline>>,
    /// Makes a key for a pod's creating record, which no other record has had.
    pub new_key: fn() -> String,
    pub narrowing: Option<Narrowing>,
    pub policies: Option<Arc<Policies>>,
    /// The Lease of the controller that serves Rebalancers. Without it no eviction is deferred.
    pub controller_lease: Option<Id>,
}

impl Default for Extras {
    fn default() -> Self {
        let new_key = || uuid::Uuid::new_v4().to_string();
        Self { offline: None, new_key, narrowing: None, policies: None, controller_lease: None }
    }
}

pub struct Admission {
    offline: Option<Arc<Offline>>,
    new_key: fn() -> String,
    cached: Arc<CachedCluster>,
    targets: Targets,
    pub committer: Arc<Committer>,
    evictions: Arc<Semaphore>,
    narrowing: Option<Narrowing>,
    policies: Option<Arc<Policies>>,
    controller_lease: Option<Id>,
    /// When the controller's Lease was last read, and its content.
    last_lease: Mutex<Option<(Instant, Value)>>,
    node_list: node_list::NodeList,
    nodes: Watched<Node>,
    runtime_classes: Watched<RuntimeClass>,
}

impl Admission {
    pub fn new(
        cached: Arc<CachedCluster>,
        metrics: Metrics,
        Extras { offline, new_key, narrowing, policies, controller_lease }: Extras,
    ) -> Self {
        let committer = Arc::new(Committer::new(cached.clone(), metrics));
        Self {
            targets: Targets::new(cached.clone()),
            offline,
            new_key,
            committer,
            evictions: Arc::new(Semaphore::new(EVICTIONS)),
            nodes: Watched::new(&cached.cluster, Query::nodes()),
            runtime_classes: Watched::new(&cached.cluster, Query::all::<node::RuntimeClass>("")),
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
            Route::Disown => guards::disown(request),
        };
        let (path, namespace) = (route.path(), &request.namespace);
        match &outcome {
            Ok(Admitted::Unchecked(reason)) => {
                tracing::warn!(path, namespace, reason, "admitted unchecked")
            }
            Err(refusal) if refusal.code >= 500 => {
                tracing::warn!(path, namespace, reason = refusal.message, "refused")
            }
            // The message is not logged, because it can quote a patch and its environment variables.
            Err(refusal) => tracing::info!(path, namespace, code = refusal.code, "refused"),
            Ok(_) => {}
        }
        outcome
    }
}

/// Runs a step that the request does not depend on, and so gives it only a short time.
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
