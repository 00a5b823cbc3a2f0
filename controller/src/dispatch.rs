//! From watch events to the tasks that they concern.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
};

use futures::{
    Stream, StreamExt,
    stream::{self, Abortable, BoxStream, SelectAll},
};
use spread_core::{
    objects::{Id, Kind, Node, Pod, Target, Workload},
    spread::Spread,
};
use spread_shared::cluster::Event;
use tokio::task::{AbortHandle, JoinSet};

use crate::{
    Actions, Metrics,
    gauges::Gauges,
    reconcile::{self, Context, Mailbox},
    store::Diff,
};

#[derive(Clone, Debug)]
pub enum Change {
    Spread(Event<Spread>),
    Pod(Event<Pod>),
    Workload(Kind, Event<Workload>),
    /// The watch of a kind has failed, and what it told us no longer holds.
    Unreadable(Kind, String),
    Node(Event<Node>),
    AllowList,
}

/// Runs one task per spread. Dropping it stops them all.
pub struct Controller<C> {
    context: Arc<Context<C>>,
    workers: BTreeMap<Id, Worker>,
    tasks: JoinSet<()>,
    /// The kinds that are not built in are watched only while a spread needs them.
    watches: BTreeMap<Kind, stream::AbortHandle>,
    watched: SelectAll<Abortable<BoxStream<'static, Change>>>,
}

struct Worker {
    uid: String,
    mailbox: Arc<Mailbox>,
    task: AbortHandle,
}

impl<C: Actions> Controller<C> {
    pub fn new(cluster: C, metrics: Metrics, retry_after_outage: bool) -> Self {
        Self::with_context(Context::new(cluster, metrics, retry_after_outage))
    }

    pub(crate) fn with_context(context: Context<C>) -> Self {
        Self {
            context: Arc::new(context),
            workers: BTreeMap::new(),
            tasks: JoinSet::new(),
            watches: BTreeMap::new(),
            watched: SelectAll::new(),
        }
    }

    pub(crate) fn is_synced(&self) -> impl Fn() -> bool + Clone + use<C> {
        let context = self.context.clone();
        move || context.is_synced()
    }

    pub(crate) fn context(&self) -> Arc<Context<C>> {
        self.context.clone()
    }

    pub(crate) fn gauges(&self) -> Gauges {
        let context = self.context.clone();
        let spreads = move || {
            let findings = context.findings.lock();
            let reading =
                |id: &Id| findings.get(id).map(|found| found.reading.clone()).unwrap_or_default();
            context
                .ledger
                .cache
                .all()
                .into_iter()
                .map(|spread| (spread.clone(), reading(&spread.id)))
                .collect()
        };
        Gauges { spreads: Box::new(spreads), other_kinds: Vec::new() }
    }

    /// Runs until the changes end.
    pub async fn run(mut self, changes: impl Stream<Item = Change>) {
        let mut changes = pin!(changes);
        self.tasks.spawn(reconcile::sweep(self.context.clone()));
        loop {
            let change = tokio::select! {
                biased;
                Some(change) = self.watched.next() => change,
                change = changes.next() => match change {
                    Some(change) => change,
                    None => return,
                },
            };
            self.apply(change);
            // A count from half-filled caches would free slots that are taken.
            if !*self.context.started.borrow() && self.context.is_synced() {
                self.context.started.send_replace(true);
                tracing::info!("caches are synced");
                self.context.targets_changed.notify_one();
                self.context
                    .ledger
                    .cache
                    .all()
                    .iter()
                    .for_each(|spread| self.spread_changed(&spread.id));
            }
        }
    }

    fn apply(&mut self, change: Change) {
        let context = self.context.clone();
        match change {
            Change::Spread(event) => {
                let cache = &context.ledger.cache;
                if matches!(event, Event::ListStarted | Event::ListEnded) {
                    context.targets_changed.notify_one();
                }
                for id in cache.apply(event) {
                    let kind = cache
                        .get(&id)
                        .and_then(|spread| Some(spread.in_force()?.target.kind.clone()));
                    let may_change_watches = match kind {
                        Some(kind) => !kind.is_built_in() && !self.watches.contains_key(&kind),
                        None => !self.watches.is_empty(),
                    };
                    if may_change_watches {
                        self.adjust_watches();
                    }
                    if cache.get(&id).is_none_or(|spread| spread.deleting || !spread.is_counted()) {
                        context.abandoned.notify_one();
                        context.targets_changed.notify_one();
                    }
                    self.spread_changed(&id);
                    context.announce(Some(&id.namespace));
                }
            }
            Change::Pod(event) => {
                let diffs = context.store.write().pods.apply(event);
                diffs.iter().for_each(|diff| self.pod_changed(diff));
            }
            Change::Workload(kind, event) => self.workload_changed(kind, event),
            Change::Unreadable(kind, why) => {
                let mut store = context.store.write();
                store.workloads.remove(&kind);
                if store.unreadable.insert(kind, why.clone()) != Some(why) {
                    self.wake_all();
                }
            }
            Change::Node(event) => {
                let mut store = context.store.write();
                for Diff { old, new } in store.nodes.apply(event) {
                    store.node_changes += 1;
                    context.nodes_changed.send_replace(());
                    context.announce(None);
                    // Any subset may have lost its last node, and any pod its right to be there.
                    let is_as_good = |old: &Node, new: &Node| {
                        new.labels == old.labels
                            && new.taints.iter().all(|taint| old.taints.contains(taint))
                    };
                    if old.is_some_and(|old| new.is_none_or(|new| !is_as_good(&old, &new))) {
                        self.wake_all();
                    }
                }
            }
            Change::AllowList => {
                // An entry says how its kind is read, so each is listed again.
                self.stop_watches(Kind::is_custom);
                self.adjust_watches();
                self.wake_all();
            }
        }
    }

    fn workload_changed(&self, kind: Kind, event: Event<Workload>) {
        let mut store = self.context.store.write();
        let was_listed = store.has_listed(&kind);
        let diffs = store.workloads.entry(kind.clone()).or_default().apply(event);
        if !was_listed && store.has_listed(&kind) {
            store.unreadable.remove(&kind);
            self.wake_all();
        }
        for workload in diffs.iter().flat_map(|diff| diff.old.iter().chain(&diff.new)) {
            let Id { namespace, name } = &workload.id;
            self.context.announce(Some(namespace));
            let itself = Target { kind: kind.clone(), name: name.clone() };
            for target in store.lineage(namespace, workload.owner.as_ref()).iter().chain([&itself])
            {
                self.mailbox(namespace, target).inspect(|mailbox| mailbox.wake());
            }
        }
    }

    fn adjust_watches(&mut self) {
        let context = self.context.clone();
        let spreads = context.ledger.cache.all();
        let targets = spreads.iter().filter_map(|spread| Some(&spread.in_force()?.target.kind));
        let needed: BTreeSet<_> = targets.flat_map(|kind| context.kinds_to_watch(kind)).collect();
        self.stop_watches(|kind| !needed.contains(kind));
        for kind in needed {
            self.watches.entry(kind).or_insert_with_key(|kind| {
                let (changes, handle) = stream::abortable(context.ledger.cluster.watch(kind));
                self.watched.push(changes);
                handle
            });
        }
    }

    fn stop_watches(&mut self, is_unwanted: impl Fn(&Kind) -> bool) {
        let mut store = self.context.store.write();
        for (kind, watch) in self.watches.extract_if(.., |kind, _| is_unwanted(kind)) {
            watch.abort();
            store.workloads.remove(&kind);
            store.unreadable.remove(&kind);
        }
    }

    fn wake_all(&self) {
        self.workers.values().for_each(|worker| worker.mailbox.wake());
    }

    fn pod_changed(&self, Diff { old, new }: &Diff<Pod>) {
        if new.as_ref().is_some_and(|pod| self.context.abandonment(pod).is_some()) {
            self.context.abandoned.notify_one();
        }
        let is_unschedulable =
            |pod: &Option<Arc<Pod>>| pod.as_ref().is_some_and(|pod| pod.is_unschedulable());
        let has_failed = is_unschedulable(new) && !is_unschedulable(old);
        for pod in old.iter().chain(new) {
            self.context.announce(Some(&pod.id.namespace));
            let departed = new.as_ref().is_none_or(|new| new.uid != pod.uid);
            let targets =
                self.context.store.read().lineage(&pod.id.namespace, pod.owner.as_deref());
            for mailbox in
                targets.iter().filter_map(|target| self.mailbox(&pod.id.namespace, target))
            {
                if let Some(key) = pod.own_record_key().filter(|_| departed) {
                    mailbox.report_departed(key);
                }
                if has_failed {
                    mailbox.hurry();
                }
                mailbox.wake();
            }
        }
    }

    fn mailbox(&self, namespace: &str, target: &Target) -> Option<&Mailbox> {
        let spread = self.context.ledger.cache.targeting(namespace, target)?;
        Some(&self.workers.get(&spread.id)?.mailbox)
    }

    fn spread_changed(&mut self, id: &Id) {
        let spread = self.context.ledger.cache.get(id).filter(|_| *self.context.started.borrow());
        if let Some(worker) = self.workers.get(id) {
            if spread.as_ref().is_some_and(|spread| spread.uid == worker.uid) {
                return worker.mailbox.wake();
            }
            worker.task.abort();
            self.workers.remove(id);
            self.context.findings.lock().remove(id);
        }
        while self.tasks.try_join_next().is_some() {}
        if let Some(spread) = spread {
            self.context.targets_changed.notify_one();
            let mailbox = Arc::new(Mailbox::default());
            let task =
                self.tasks.spawn(reconcile::run(self.context.clone(), id.clone(), mailbox.clone()));
            self.workers.insert(id.clone(), Worker { uid: spread.uid.clone(), mailbox, task });
        }
    }
}
