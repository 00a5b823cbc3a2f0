//! What the reconcilers share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::{Arc, atomic::AtomicUsize},
};

use jiff::SignedDuration;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use spread_core::{
    objects::{Id, Kind, Pod, TERMINATION_TAINTS},
    outage::{Coverage, Probe},
    placement::{NodeInterest, PodChange, TargetView, TemplateFit},
    rebalancer::budget::{DEFAULT_MAX_MOVES, MoveBudget},
    rescheduling::{Abandonment, Budget, Cause},
    spread::Policy,
    status::Reach,
    timers::NODE_WAIT,
};
use spread_shared::cluster::{CachedCluster, Error, Query, Result, SpreadCache};
use tokio::sync::{Semaphore, watch};

use crate::{
    cluster::{Actions, Resources, Write},
    fleet,
    gauges::Reading,
    metrics::Metrics,
    rebalancer::Claims,
    runtime::Queue,
    store::{Store, shared_watch::SharedWatches},
};

/// Calls at once in the whole process, which also bounds the memory that replies take.
const CONCURRENT_CALLS: usize = 128;

pub struct Context<C> {
    pub cached: CachedCluster<C>,
    pub store: RwLock<Store>,
    pub watches: SharedWatches,
    pub queues: Queues,
    pub metrics: Metrics,
    /// Whether the caches have been filled.
    pub started: watch::Sender<bool>,
    /// Whose new pods reach the webhook.
    pub coverage: RwLock<Coverage>,
    /// `None` if owners are not to be nudged after an outage.
    pub webhook: Option<Mutex<Probe>>,
    /// How long a pod may wait for a node before that is a failure.
    pub node_wait: SignedDuration,
    /// The keys of the taints that give notice of a node's end.
    pub notices: Vec<String>,
    pub hooks: Hooks,
    pub renewals: Budget,
    pub fleet: fleet::Shared,
    pub moves: Mutex<MoveBudget>,
    pub claims: Claims,
    /// By spread.
    pub findings: Mutex<BTreeMap<Id, Findings>>,
    /// By spread, the record keys of pods that are gone, and may never have been in a snapshot.
    pub departed: Mutex<HashMap<Id, HashSet<String>>>,
    /// The objects other than spreads that need their namespace in the store.
    store_users: Mutex<BTreeSet<Id>>,
    /// Held alone to retire a pod, so that no cost that was decided earlier lands afterwards.
    costs: tokio::sync::RwLock<()>,
}

/// One for each reconciler.
#[derive(Default)]
pub struct Queues {
    pub spreads: Queue,
    /// For those that have come into use.
    pub namespaces: Queue,
    /// For pods that may be waiting under the rules of a spread that is gone.
    pub abandoned: Queue,
    /// For the namespaces that have lost a spread.
    pub own_costs: Queue,
    /// For pods that wait for a node beside others.
    pub followers: Queue,
    /// For a spread that may have come, gone or been edited.
    pub hold: Queue,
    pub rebalancers: Queue,
    /// For pods that a move has marked.
    pub leftovers: Queue,
    pub grids: Queue,
    pub config_syncs: Queue,
    pub policies: Queue,
    /// For the namespaces whose generated spreads may have to change.
    pub sites: Queue,
}

impl Queues {
    pub fn wake_site(&self, namespace: &str) {
        self.sites.changed(&Id::new("", namespace), Some(""));
    }
}

pub struct Hooks {
    pub allow_loopback: bool,
    pub allow_exec: bool,
    pub cluster_domain: String,
    /// The ClusterRole that a namespace binds to let hooks read its Secrets, and our account.
    pub secrets_grant: Option<(String, String)>,
    pub calls: Semaphore,
    /// A Service's pods are called in rotation, so that one that hangs is not the only one asked.
    pub rotation: AtomicUsize,
}

/// What a spread's last reconcile found that others read.
#[derive(Default)]
pub struct Findings {
    pub reading: Arc<Reading>,
    pub nodes: NodeInterest,
    /// With the spread's generation that it is for. `None` if the spread is not in force.
    pub template: Option<(Arc<TemplateFit>, i64)>,
}

impl<C: Actions> Context<C> {
    pub fn new(cluster: C, metrics: Metrics, retry_after_outage: bool) -> Self {
        Self {
            cached: CachedCluster::new(cluster),
            store: RwLock::new(Store::sieved()),
            store_users: Mutex::default(),
            watches: SharedWatches::default(),
            queues: Queues::default(),
            metrics,
            started: watch::Sender::new(false),
            coverage: RwLock::default(),
            webhook: retry_after_outage.then(Mutex::default),
            node_wait: NODE_WAIT,
            notices: TERMINATION_TAINTS.map(String::from).into(),
            hooks: Hooks {
                allow_loopback: false,
                allow_exec: false,
                cluster_domain: "cluster.local".into(),
                secrets_grant: None,
                calls: Semaphore::new(CONCURRENT_CALLS),
                rotation: AtomicUsize::new(0),
            },
            renewals: Budget::default(),
            fleet: fleet::Shared::default(),
            moves: Mutex::new(MoveBudget::new(DEFAULT_MAX_MOVES)),
            claims: Claims::default(),
            findings: Mutex::default(),
            departed: Mutex::default(),
            costs: tokio::sync::RwLock::default(),
        }
    }

    pub fn cluster(&self) -> &C {
        &self.cached.cluster
    }

    pub fn spreads(&self) -> &SpreadCache {
        &self.cached.cache
    }

    pub fn is_synced(&self) -> bool {
        self.spreads().is_synced() && self.store.read().is_synced()
    }

    pub fn set_store_user(&self, id: &Id, is_one: bool) {
        match is_one {
            true => self.store_users.lock().insert(id.clone()),
            false => self.store_users.lock().remove(id),
        };
        self.review_use(&id.namespace);
    }

    /// Has the store fill or drop a namespace that may have gained or lost its only user.
    pub fn review_use(&self, namespace: &str) {
        let has_user = |users: &BTreeSet<Id>| {
            users.range(Id::new(namespace, "")..).next().is_some_and(|id| id.namespace == namespace)
        };
        let is_in_use = self.spreads().has_any_in(namespace) || has_user(&self.store_users.lock());
        if self.store.write().set_in_use(namespace, is_in_use) {
            self.queues.namespaces.changed(&Id::new("", namespace), is_in_use.then_some(""));
        }
    }

    /// The kinds beyond the built-in ones that it takes to count the pods of such a target.
    pub fn kinds_to_watch(&self, target: &Kind) -> Vec<Kind> {
        let allow_list = self.cluster().allow_list();
        if allow_list.check(target).is_err() {
            return Vec::new();
        }
        let links = allow_list.get(target).into_iter().flat_map(|entry| &entry.links);
        links.chain([target]).filter(|kind| !kind.is_built_in()).cloned().collect()
    }

    pub fn view(&self, namespace: &str, policy: &Policy) -> TargetView {
        let has_spread = |target: &_| self.spreads().targeting(namespace, target).is_some();
        let allow_list = self.cluster().allow_list();
        let mut view = self.store.read().view(namespace, &policy.target, &allow_list, has_spread);
        view.pods.retain(|pod| policy.covers(pod));
        view
    }

    /// Whether a pod waits under the rules of a spread that, by our cache, no longer looks after it.
    pub fn is_abandoned(&self, pod: &Pod) -> bool {
        let Some(name) = pod.ruled_by().filter(|_| pod.is_unschedulable()) else { return false };
        let spread = self.spreads().get(&Id::new(&pod.id.namespace, name));
        Abandonment::cause(pod, spread.as_deref()).is_some()
    }

    /// Which of the pods below its target a spread reaches.
    pub fn reach(&self, store: &Store, namespace: &str, policy: &Policy) -> Reach {
        let has_spread = |target: &_| self.spreads().targeting(namespace, target).is_some();
        let view = store.view(namespace, &policy.target, &self.cluster().allow_list(), has_spread);
        Reach::new(policy, &view, |uid| store.pods.children(uid))
    }

    /// Deletes a pod that has no node, so that its owner makes it again.
    pub async fn delete_pod(&self, pod: &Pod, why: Cause) -> Result {
        let mut untracked = None;
        if pod.owner_kind() == Some(&Kind::Job) && !pod.moving {
            untracked = Some(self.change_pod(pod, PodChange::Untrack).await?);
        }
        let deleted = self.cluster().delete_pod(untracked.as_ref().unwrap_or(pod)).await;
        self.metrics.wrote("delete", &deleted);
        deleted.inspect(|()| tracing::info!(pod = %pod.id, %why, "deleted a pod"))
    }

    /// Deletes a surge's replacement, unless it has changed and so may have joined its ReplicaSet.
    pub async fn discard(&self, pod: &Pod) -> Result {
        let deleted = self.cluster().delete_pod(pod).await;
        self.metrics.wrote("delete", &deleted);
        deleted.inspect(|()| tracing::info!(pod = %pod.id, "deleted a replacement"))
    }

    /// A change to a pod without what would part the pod from its owner, if anything is left.
    pub fn keeping_owner(&self, pod: &Pod, change: PodChange) -> Option<PodChange> {
        let store = self.store.read();
        match pod.owner.as_ref().and_then(|owner| store.workload(&pod.id.namespace, &owner.target))
        {
            Some(owner) => change.keeping_owner(pod, &owner.selector),
            None => Some(change),
        }
    }

    /// The one writer of costs. The store takes the result at once, so no reconcile repeats the change.
    pub async fn change_pod(&self, pod: &Pod, change: PodChange) -> Result<Pod> {
        let _lock = match change {
            PodChange::Retire => (None, Some(self.costs.write().await)),
            _ => (Some(self.costs.read().await), None),
        };
        let is_retiring = self.store.read().pods.get(&pod.id).is_some_and(|known| known.retiring);
        if is_retiring && matches!(change, PodChange::Mark { cost: Some(_), .. }) {
            return Err(Error::Conflict);
        }
        let changed = self.cluster().change_pod(pod, &change).await;
        self.metrics.wrote(change.action(), &changed);
        changed.inspect(|pod| self.store.write().pods.learn(pod.clone()))
    }
}

impl<C: Resources> Context<C> {
    /// Writes, and counts that as an `action`.
    pub async fn write(&self, action: &'static str, query: &Query, write: Write) -> Result<Value> {
        let written = self.cluster().write(query, write).await;
        self.metrics.wrote(action, &written);
        written
    }
}
