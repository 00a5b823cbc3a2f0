//! What the tasks of the spreads share with each other, and with the extensions.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use jiff::SignedDuration;
use parking_lot::{Mutex, RwLock};
use spread_core::{
    objects::{Id, Kind, Pod},
    outage::coverage::Coverage,
    rescheduling::renewal,
    spread::Policy,
    timers::NODE_WAIT,
};
use spread_shared::cluster::{Error, Ledger};
use tokio::sync::{Notify, Semaphore, watch};

use super::{Fitting, outage::Probe, renewal::Budget};
use crate::{
    Actions, Metrics, PodChange,
    gauges::Reading,
    store::{Store, View},
};

/// Passes at once, which bounds memory and requests when every spread wakes together.
const CONCURRENT_PASSES: usize = 16;

pub struct Context<C> {
    pub ledger: Ledger<C>,
    pub store: RwLock<Store>,
    pub metrics: Metrics,
    pub nodes_changed: watch::Sender<()>,
    /// Whether the caches have been filled.
    pub started: watch::Sender<bool>,
    /// Whose new pods reach the webhook.
    pub coverage: watch::Sender<Coverage>,
    /// How long a pod may wait for a node before that is a failure.
    pub node_wait: SignedDuration,
    /// By spread.
    pub findings: Mutex<HashMap<Id, Findings>>,
    /// Signals that pods may be waiting under the rules of a spread that is gone.
    pub abandoned: Notify,
    /// Signals that a spread may have come, gone or been edited.
    pub targets_changed: Notify,
    pub(super) renewals: Budget,
    pub(super) passes: Semaphore,
    pub(super) webhook: Option<Probe>,
    subscribers: Mutex<Vec<Weak<Subscriber>>>,
    /// Held alone to retire a pod, so that no cost that was decided earlier lands afterwards.
    costs: tokio::sync::RwLock<()>,
}

/// What the last pass over a spread found that others read.
pub struct Findings {
    pub reading: Arc<Reading>,
    /// With the spread's generation that it is for. `None` if the spread is not in force.
    pub fitting: Option<(Arc<Fitting>, i64)>,
}

/// It ends when it is dropped.
pub type Subscription = Arc<Subscriber>;

pub struct Subscriber {
    namespace: Option<String>,
    wake: Arc<Notify>,
}

impl<C: Actions> Context<C> {
    pub fn new(cluster: C, metrics: Metrics, retry_after_outage: bool) -> Self {
        Self {
            ledger: Ledger::new(cluster),
            store: RwLock::default(),
            metrics,
            nodes_changed: watch::Sender::new(()),
            started: watch::Sender::new(false),
            coverage: watch::Sender::default(),
            node_wait: NODE_WAIT,
            findings: Mutex::default(),
            abandoned: Notify::new(),
            targets_changed: Notify::new(),
            renewals: Budget::default(),
            passes: Semaphore::new(CONCURRENT_PASSES),
            webhook: retry_after_outage.then(Probe::default),
            subscribers: Mutex::default(),
            costs: tokio::sync::RwLock::default(),
        }
    }

    pub fn is_synced(&self) -> bool {
        self.ledger.cache.is_synced() && self.store.read().is_synced()
    }

    pub async fn synced(&self) {
        drop(self.started.subscribe().wait_for(|started| *started).await);
    }

    /// The kinds beyond the built-in ones that it takes to count the pods of such a target.
    pub fn kinds_to_watch(&self, target: &Kind) -> Vec<Kind> {
        let allow_list = self.ledger.cluster.allow_list();
        let links = allow_list.get(target).into_iter().flat_map(|entry| &entry.links);
        let kinds = links
            .chain([target])
            .filter(|kind| !kind.is_built_in() && allow_list.check(target).is_ok());
        kinds.cloned().collect()
    }

    pub fn view(&self, namespace: &str, policy: &Policy) -> View {
        let has_spread = |target: &_| self.ledger.cache.targeting(namespace, target).is_some();
        let mut view = self.store.read().view(
            namespace,
            &policy.target,
            &self.ledger.cluster.allow_list(),
            has_spread,
        );
        view.pods.retain(|pod| policy.covers(pod));
        view
    }

    /// Wakes on each change to a node, and to this namespace's pods, workloads and spreads.
    pub fn subscribe(&self, namespace: Option<&str>, wake: Arc<Notify>) -> Subscription {
        let subscriber = Arc::new(Subscriber { namespace: namespace.map(String::from), wake });
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|other| other.strong_count() > 0);
        subscribers.push(Arc::downgrade(&subscriber));
        subscriber
    }

    /// Reports a change in a namespace or, without one, to a node.
    pub fn announce(&self, namespace: Option<&str>) {
        for subscriber in self.subscribers.lock().iter().filter_map(Weak::upgrade) {
            if namespace.is_none() || subscriber.namespace.as_deref() == namespace {
                subscriber.wake.notify_one();
            }
        }
    }

    /// Why a pod is to be made again that no spread in our cache looks after.
    pub fn abandonment(&self, pod: &Pod) -> Option<&'static str> {
        let matched = pod.matched.as_ref().filter(|_| pod.is_unschedulable())?;
        let spread = self.ledger.cache.get(&Id::new(&pod.id.namespace, &matched.name));
        renewal::abandoned(pod, spread.as_deref())
    }

    /// Deletes a pod that has no node, so that its owner makes it again.
    pub async fn delete_pod(&self, pod: &Pod, why: &str) -> Result<(), Error> {
        let mut untracked = None;
        if pod.owner_kind() == Some(&Kind::Job) && !pod.moving {
            untracked = Some(self.change_pod(pod, PodChange::Untrack).await?);
        }
        let deleted = self.ledger.cluster.delete_pod(untracked.as_ref().unwrap_or(pod)).await;
        self.metrics.wrote("delete", &deleted);
        deleted.inspect(|()| tracing::info!(pod = %pod.id, why, "deleted a pod"))
    }

    /// The one writer of costs. The store takes the result at once, so no pass repeats the change.
    pub async fn change_pod(&self, pod: &Pod, change: PodChange) -> Result<Pod, Error> {
        let _turn = match change {
            PodChange::Retire => (None, Some(self.costs.write().await)),
            _ => (Some(self.costs.read().await), None),
        };
        let is_retiring = self.store.read().pods.get(&pod.id).is_some_and(|known| known.retiring);
        if is_retiring && matches!(change, PodChange::Mark { cost: Some(_), .. }) {
            return Err(Error::Conflict);
        }
        let changed = self.ledger.cluster.change_pod(pod, &change).await;
        self.metrics.wrote(change.action(), &changed);
        changed.inspect(|pod| self.store.write().pods.learn(pod.clone()))
    }
}
