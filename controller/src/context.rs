//! What all reconcilers share: the cluster, the caches, and each other's queues.
//!
//! State that only one kind needs is not here, but in that kind's folder.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize},
    },
};

use jiff::SignedDuration;
use parking_lot::{Mutex, RwLock};
use serde::de::IgnoredAny;
use serde_json::Value;
use spread_core::{
    api::WorkloadSpread,
    event::Event,
    objects::{Id, Kind, Owner, Pod, Target},
    outage::{Coverage, Recoveries},
    placement::{NodeInterest, PodChange, TargetView, TemplateFit},
    rebalancer::FirstPods,
    rescheduling::{Abandonment, Budget, Cause, Lessons},
    spread::{Layout, Spread},
    status::{Reach, descheduler::Eviction},
};
use spread_shared::{
    cache::{CachedCluster, SpreadCache},
    cluster::{Client, Query, Result, Write},
};
use tokio::sync::{Semaphore, watch};

use crate::{
    calls::Network,
    events::Events,
    gauges::{LeftOut, Reading},
    metrics::Metrics,
    queues::Queues,
    settings::Settings,
    store::Store,
};

/// How many hook calls the whole process makes at once. That also bounds the memory that replies take.
const CONCURRENT_CALLS: usize = 128;

/// How many objects the SpreadPolicies write at once. The API server thus sets their pace.
pub const CONCURRENT_POLICY_WRITES: usize = 8;

pub struct Context {
    pub settings: Settings,
    pub cached: CachedCluster,
    pub store: RwLock<Store>,
    pub queues: Queues,
    pub events: Events,
    pub metrics: Metrics,
    /// Whether the caches have been filled.
    pub started: watch::Sender<bool>,
    /// The namespaces whose new pods reach the webhook.
    pub coverage: RwLock<Coverage>,
    /// Whether the last probe reached the webhook. `None` until one has had an answer.
    pub is_webhook_reached: Mutex<Option<bool>>,
    /// `None` if owners are not to be nudged after an outage.
    pub recoveries: Option<Mutex<Recoveries>>,
    /// Whether any SpreadPolicy exists, so that the webhook is needed even without a spread.
    pub has_policies: AtomicBool,
    pub policy_writes: Semaphore,
    pub hooks: Hooks,
    /// Limits how fast pending pods are deleted, in the whole cluster.
    pub deletions: Budget,
    pub crd: Crd,
    /// By spread.
    pub findings: Mutex<BTreeMap<Id, Findings>>,
    pub left_out: LeftOut,
    /// What the spreads of each SpreadPolicy have learned about their pools.
    pub lessons: RwLock<Lessons>,
    /// By spread, the record keys of pods that are gone, and may never have been in a snapshot.
    pub departed: Mutex<HashMap<Id, HashSet<String>>>,
    /// By spread, the evictions that its reconcile has yet to hear of.
    pub evicted: Mutex<HashMap<Id, Vec<Eviction>>>,
    /// The objects other than spreads that need their namespace in the store.
    store_users: Mutex<BTreeSet<Id>>,
}

/// What is known of the CRD of WorkloadSpreads, which may be Kruise's.
pub struct Crd {
    /// Whether the CRD has ever dropped our fields from a status.
    pub has_pruned: watch::Sender<bool>,
    /// Grows whenever the CRD may have been replaced.
    pub changes: AtomicU64,
}

pub struct Hooks {
    pub network: Box<dyn Network>,
    pub calls: Semaphore,
    /// A Service's pods are called in rotation, so that a pod which hangs is not the only pod that is
    /// asked.
    pub rotation: AtomicUsize,
}

/// What a spread's last reconcile found, for other parts of the controller to read.
#[derive(Default)]
pub struct Findings {
    pub reading: Arc<Reading>,
    pub nodes: NodeInterest,
    /// How the target's template fits each subset, and the spread's generation that this is for. `None`
    /// if the spread is not in force.
    pub template: Option<(Arc<TemplateFit>, i64)>,
}

impl Context {
    pub fn new(
        client: Client,
        network: Box<dyn Network>,
        settings: Settings,
        metrics: Metrics,
    ) -> Self {
        Self {
            events: Events::start(&client, metrics.dropped_events.clone()),
            cached: CachedCluster::new(client),
            store: RwLock::new(Store::new()),
            store_users: Mutex::default(),
            queues: Queues::default(),
            metrics,
            started: watch::Sender::new(false),
            coverage: RwLock::default(),
            is_webhook_reached: Mutex::default(),
            recoveries: settings.retry_after_outage.then(Mutex::default),
            has_policies: AtomicBool::new(false),
            policy_writes: Semaphore::new(CONCURRENT_POLICY_WRITES),
            hooks: Hooks {
                network,
                calls: Semaphore::new(CONCURRENT_CALLS),
                rotation: AtomicUsize::new(0),
            },
            deletions: Budget::default(),
            crd: Crd { has_pruned: watch::Sender::new(false), changes: AtomicU64::new(0) },
            findings: Mutex::default(),
            left_out: LeftOut::default(),
            lessons: RwLock::default(),
            departed: Mutex::default(),
            evicted: Mutex::default(),
            settings,
        }
    }

    pub fn cluster(&self) -> &Client {
        &self.cached.cluster
    }

    /// How long a pod may wait for a node before that is a failure.
    pub fn node_wait(&self) -> SignedDuration {
        SignedDuration::from_secs(self.settings.node_wait.into())
    }

    pub fn first_pods(&self, spread: &Spread, view: &TargetView) -> Option<FirstPods> {
        let grace = SignedDuration::from_secs(self.settings.first_pods.into());
        FirstPods::of(spread, view, grace, self.cluster().now())
    }

    pub fn publish(&self, spread: &Spread, event: Event) {
        let target = spread.layout.as_ref().ok().map(|layout| &layout.target);
        self.publish_on(&Query::one::<WorkloadSpread>(&spread.id), &spread.uid, target, event);
    }

    /// Records an event on an object, and on its workload if that exists. It locks the store.
    pub fn publish_on(&self, query: &Query, uid: &str, workload: Option<&Target>, event: Event) {
        let workload = workload.and_then(|target| {
            let uid = self.store.read().workload(&query.id.namespace, target)?.uid.clone();
            Some(Owner { target: target.clone(), uid })
        });
        self.events.record_with_workload(query, uid, workload, event);
    }

    pub fn spreads(&self) -> &SpreadCache {
        &self.cached.cache
    }

    pub fn is_synced(&self) -> bool {
        self.spreads().is_synced() && self.store.read().is_synced()
    }

    pub fn set_store_user(&self, id: &Id, is_user: bool) {
        if is_user {
            self.store_users.lock().insert(id.clone());
        } else {
            self.store_users.lock().remove(id);
        }
        self.review_use(&id.namespace);
    }

    /// Makes the store fill a namespace that has gained its first user, or drop one that has lost its
    /// last.
    pub fn review_use(&self, namespace: &str) {
        let has_user = |users: &BTreeSet<Id>| {
            users.range(Id::new(namespace, "")..).next().is_some_and(|id| id.namespace == namespace)
        };
        let is_in_use = self.spreads().has_any_in(namespace) || has_user(&self.store_users.lock());
        if self.store.write().set_in_use(namespace, is_in_use) {
            self.queues.namespaces.changed(&Id::new("", namespace), is_in_use.then_some(""));
        }
    }

    /// The kinds that must be watched to count the pods of such a target, apart from the built-in
    /// kinds.
    pub fn kinds_to_watch(&self, target: &Kind) -> Vec<Kind> {
        let allow_list = self.cluster().allow_list();
        if allow_list.check(target).is_err() {
            return Vec::new();
        }
        let links = allow_list.get(target).into_iter().flat_map(|entry| &entry.links);
        links.chain([target]).filter(|kind| !kind.is_built_in()).cloned().collect()
    }

    pub fn view(&self, namespace: &str, layout: &Layout) -> TargetView {
        let has_spread = |target: &_| self.spreads().targeting(namespace, target).is_some();
        let allow_list = self.cluster().allow_list();
        let mut view = self.store.read().view(namespace, &layout.target, &allow_list, has_spread);
        view.pods.retain(|pod| layout.covers(pod));
        view
    }

    /// Whether a pod waits under the rules of a spread that, by our cache, no longer looks after it.
    pub fn is_abandoned(&self, pod: &Pod) -> bool {
        let Some(name) = pod.ruled_by().filter(|_| pod.is_unschedulable()) else { return false };
        let spread = self.spreads().get(&Id::new(&pod.id.namespace, name));
        Abandonment::cause(pod, spread.as_deref()).is_some()
    }

    /// Which of the pods below its target a spread reaches.
    pub fn reach(&self, store: &Store, namespace: &str, layout: &Layout) -> Reach {
        let has_spread = |target: &_| self.spreads().targeting(namespace, target).is_some();
        let view = store.view(namespace, &layout.target, &self.cluster().allow_list(), has_spread);
        Reach::new(layout, &view, |uid| store.pods.children(uid))
    }

    /// Deletes a pod that has no node, so that its owner makes it again.
    pub async fn delete_pod(&self, pod: &Pod, why: Cause) -> Result {
        let mut untracked = None;
        if pod.owner_kind() == Some(&Kind::Job) && !pod.moving {
            untracked = Some(self.change_pod(pod, PodChange::Untrack).await?);
        }
        let deleted = self.delete_unchanged(untracked.as_ref().unwrap_or(pod)).await;
        deleted.inspect(|()| tracing::info!(pod = %pod.id, %why, "deleted a pod"))
    }

    /// Deletes a surge's replacement, unless it has changed and so may have joined its ReplicaSet.
    pub async fn discard(&self, pod: &Pod) -> Result {
        let deleted = self.delete_unchanged(pod).await;
        deleted.inspect(|()| tracing::info!(pod = %pod.id, "deleted a replacement"))
    }

    /// The `change` without the labels that would take the pod out of its owner's selector. `None` if
    /// nothing is left of it.
    pub fn keeping_owner(&self, pod: &Pod, change: PodChange) -> Option<PodChange> {
        let store = self.store.read();
        match pod.owner.as_ref().and_then(|owner| store.workload(&pod.id.namespace, &owner.target))
        {
            Some(owner) => change.keeping_owner(pod, &owner.selector),
            None => Some(change),
        }
    }

    /// Changes this very pod, and not a later one of its name. The store takes the result at once, so
    /// no reconcile repeats the change.
    pub async fn change_pod(&self, pod: &Pod, change: PodChange) -> Result<Pod> {
        let (query, asked) = (Query::pod(&pod.id), self.store.read().pods.epoch());
        let changed = self.cluster().write::<Pod>(&query, Write::Patch(change.patch(pod))).await;
        self.metrics.wrote(change.action(), &changed);
        changed.inspect(|pod| self.store.write().pods.learn(pod.clone(), asked))
    }

    /// Writes an object, and counts the write in the metrics under `action`.
    pub async fn write(&self, action: &'static str, query: &Query, write: Write) -> Result<Value> {
        let written = self.cluster().write(query, write).await;
        self.metrics.wrote(action, &written);
        written
    }

    async fn delete_unchanged(&self, pod: &Pod) -> Result {
        let write = Write::DeleteUnchanged { uid: pod.uid.clone(), version: pod.version };
        let deleted = self.cluster().write::<IgnoredAny>(&Query::pod(&pod.id), write).await;
        self.metrics.wrote("delete", &deleted);
        deleted.map(drop)
    }
}
