//! From watch events to the reconciles that they concern.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering},
};

use futures::{
    StreamExt,
    stream::{self, Abortable, BoxStream, SelectAll},
};
use prometheus_client::registry::Registry;
use spread_core::{
    objects::{Id, Kind, Node, Pod, Target, Workload},
    placement::{NodeChange, follow},
    spread::Spread,
    status::descheduler::Eviction,
};
use spread_shared::{
    cache::Diff,
    cluster::{Client, Event},
};
use tokio::task::JoinSet;

use crate::{
    calls::Network,
    context::Context,
    kinds,
    metrics::Metrics,
    queues::Queues,
    rebalancer::is_marked,
    runtime::{Queue, Topic},
    settings::{Feature, Settings},
    watches::{self, Change},
};

/// Runs the reconcilers. Dropping it stops them all.
pub struct Controller {
    pub(crate) context: Arc<Context>,
    _reconcilers: JoinSet<()>,
    /// The kinds that are not built in are watched only while a spread needs them.
    watches: BTreeMap<Kind, stream::AbortHandle>,
    watched: SelectAll<Abortable<BoxStream<'static, Change>>>,
}

impl Controller {
    /// Nothing is watched or reconciled before it [runs](Self::run).
    pub fn new(
        client: Client,
        network: Box<dyn Network>,
        settings: Settings,
        registry: &mut Registry,
    ) -> Self {
        let metrics = if settings.serves_spreads() {
            Metrics::register(registry)
        } else {
            Metrics::register_writes(registry)
        };
        let context = Arc::new(Context::new(client, network, settings, metrics));
        let (watches, watched) = Default::default();
        Self { _reconcilers: kinds::start(&context, registry), context, watches, watched }
    }

    /// Runs for as long as it is polled.
    pub async fn run(mut self) {
        let context = self.context.clone();
        let (client, settings) = (context.cluster(), &context.settings);
        let mut changes = if settings.serves_spreads() {
            let crd = watches::crd(client.clone(), context.crd.has_pruned.subscribe());
            stream::select(watches::permanent(client).await, crd).boxed()
        } else {
            watches::without_spreads(client, settings.serves(Feature::StatefulGrid))
        };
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
            if !*context.started.borrow() && context.is_synced() {
                context.started.send_replace(true);
                tracing::info!("caches are synced");
                context.queues.hold.wake_all();
                context.queues.lessons.changed(&Id::default(), Some(""));
                context.queues.abandoned.changed(&Id::default(), Some(""));
                context.queues.followers.changed(&Id::default(), Some(""));
                context.queues.leftovers.changed(&Id::default(), Some(""));
                context.spreads().all().iter().for_each(|spread| self.spread_changed(&spread.id));
            }
        }
    }

    fn apply(&mut self, change: Change) {
        let context = self.context.clone();
        let ends_a_list =
            matches!(change, Change::Pod(Event::ListEnded) | Change::Workload(_, Event::ListEnded));
        match change {
            Change::Spread(event) => self.spread_event(event),
            Change::Pod(event) => {
                let diffs = context.store.write().pods.apply(event);
                diffs.iter().for_each(|diff| self.pod_changed(diff));
            }
            Change::Workload(kind, event) => self.workload_changed(kind, event),
            Change::Unreadable(kind, why) => {
                let mut store = context.store.write();
                store.workloads.remove(&kind);
                if store.unreadable.insert(kind, why.clone()) != Some(why) {
                    self.context.queues.spreads.wake_all();
                }
            }
            Change::Node(event) => {
                let diffs = context.store.write().nodes.apply(event);
                diffs.iter().for_each(|diff| self.node_changed(diff));
            }
            Change::Crd => self.crd_may_have_changed(),
            Change::AllowList => {
                // The allow-list says how each custom kind is read, so all of them are listed again.
                self.stop_watches(Kind::is_custom);
                self.adjust_watches();
                self.context.queues.spreads.wake_all();
            }
        }
        if ends_a_list {
            context.queues.namespaces.wake_all();
        }
    }

    fn spread_event(&mut self, event: Event<Spread>) {
        let context = self.context.clone();
        let cache = context.spreads();
        if matches!(event, Event::ListStarted | Event::ListEnded) {
            context.queues.hold.wake_all();
        }
        // A change of the CRD usually makes this watch list again. That helps where we may not watch the CRD.
        if matches!(event, Event::ListEnded) {
            self.crd_may_have_changed();
        }
        let before = match &event {
            Event::Applied(spread) | Event::Deleted(spread) => cache.get(&spread.id),
            Event::ListStarted | Event::ListEnded => None,
        };
        for id in cache.apply(event) {
            context.review_use(&id.namespace);
            let spread = cache.get(&id);
            let kind = spread.as_ref().and_then(|one| Some(&one.in_force()?.target.kind));
            let may_change_watches = match kind {
                Some(kind) => !kind.is_built_in() && !self.watches.contains_key(kind),
                None => !self.watches.is_empty(),
            };
            if may_change_watches {
                self.adjust_watches();
            }
            self.wake_dependents(&id, before.as_deref(), spread.as_deref());
            self.spread_changed(&id);
        }

        // If the spread has given up its target, another spread of that target comes into force.
        if let Some(before) = before
            && let Some(layout) = before.in_force()
            && let Some(heir) = cache.targeting(&before.id.namespace, &layout.target)
            && heir.id != before.id
        {
            context.queues.spreads.wake(&heir.id);
        }
    }

    /// Wakes what depends on a spread. Neither version is known of one that a list has found gone.
    fn wake_dependents(&self, id: &Id, before: Option<&Spread>, after: Option<&Spread>) {
        let queues = &self.context.queues;
        if before.is_none() && after.is_none() {
            queues.policies.wake_all();
            queues.lessons.wake_all();
        }
        queues.announce(Topic::Spread(id.clone()));
        for spread in before.into_iter().chain(after) {
            if let Some(layout) = spread.in_force() {
                queues.announce(Topic::workload(&id.namespace, &layout.target));
            }
            if let Some(origin) = spread.origin() {
                queues.wake_policy(&origin.grant.policy);
                if self.context.lessons.read().may_change_with(spread) {
                    queues.lessons.wake_all();
                }
            }
        }
        if after.is_none_or(|spread| spread.deleting || !spread.is_counted()) {
            queues.abandoned.wake_all();
            queues.wake_roles(&id.namespace);
        }
    }

    /// Has each spread whose status was pruned write it once more, to see whether it still is.
    fn crd_may_have_changed(&self) {
        let crd = &self.context.crd;
        crd.changes.fetch_add(1, Ordering::SeqCst);
        if *crd.has_pruned.borrow() {
            self.context.queues.spreads.wake_all();
        }
    }

    fn workload_changed(&self, kind: Kind, event: Event<Workload>) {
        let mut store = self.context.store.write();
        let was_listed = store.has_listed(&kind);
        let diffs = store.workloads_of(&kind).apply(event);
        if !was_listed && store.has_listed(&kind) {
            store.unreadable.remove(&kind);
            self.context.queues.spreads.wake_all();
        }
        for workload in diffs.iter().flat_map(|diff| diff.old.iter().chain(&diff.new)) {
            let Id { namespace, name } = &workload.id;
            let itself = Target { kind: kind.clone(), name: name.clone() };
            for target in store.lineage(namespace, workload.owner.as_ref()).iter().chain([&itself])
            {
                self.context.queues.announce(Topic::workload(namespace, target));
                if let Some(spread) = self.context.spreads().targeting(namespace, target) {
                    self.context.queues.spreads.wake(&spread.id);
                }
            }
        }
    }

    fn adjust_watches(&mut self) {
        let context = self.context.clone();
        let spreads = context.spreads().all();
        let targets = spreads.iter().filter_map(|spread| Some(&spread.in_force()?.target.kind));
        let needed: BTreeSet<_> = targets.flat_map(|kind| context.kinds_to_watch(kind)).collect();
        self.stop_watches(|kind| !needed.contains(kind));
        for kind in needed {
            self.watches.entry(kind).or_insert_with_key(|kind| {
                let (changes, handle) =
                    stream::abortable(watches::on_demand(context.cluster().clone(), kind.clone()));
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

    fn node_changed(&self, Diff { old, new }: &Diff<Node>) {
        self.context.store.write().node_changes += 1;
        let Queues { spreads, rebalancers, first_pods, grids, .. } = &self.context.queues;
        [spreads, rebalancers, first_pods, grids].into_iter().for_each(Queue::nodes_changed);
        let has_notice = |node: &Option<Arc<Node>>| {
            node.as_ref()
                .is_some_and(|node| node.has_notice(&self.context.settings.termination_taints))
        };
        if let Some(node) = new.as_ref().or(old.as_ref())
            && has_notice(old) != has_notice(new)
        {
            let store = self.context.store.read();
            for pod in store.pods.all().filter(|pod| pod.node.as_ref() == Some(&node.id.name)) {
                self.announce_pod(pod, &store.above(pod));
            }
        }
        let change = NodeChange::new(old.as_deref(), new.as_deref());
        let findings = self.context.findings.lock();
        let touched = findings.iter().filter(|(_, found)| found.nodes.is_touched_by(&change));
        touched.for_each(|(id, _)| spreads.wake(id));
    }

    fn pod_changed(&self, Diff { old, new }: &Diff<Pod>) {
        let (context, queues) = (&self.context, &self.context.queues);
        if !*context.started.borrow() {
            return;
        }
        if new.as_ref().is_some_and(|pod| context.is_abandoned(pod)) {
            queues.abandoned.wake_all();
        }
        let became = |is: fn(&Pod) -> bool| {
            new.as_deref().is_some_and(|new| {
                is(new) && !old.as_deref().is_some_and(|old| old.uid == new.uid && is(old))
            })
        };
        if became(follow::is_waiting) || became(follow::may_lead) {
            queues.followers.wake_all();
        }
        if old.iter().chain(new).any(|pod| is_marked(pod)) {
            queues.leftovers.wake_all();
        }
        let is_unschedulable =
            |pod: &Option<Arc<Pod>>| pod.as_ref().is_some_and(|pod| pod.is_unschedulable());
        // A rollout whose new pod finds no node can lose the room that it needs within half a second,
        // so the spread does not wait out its pause.
        let has_failed = is_unschedulable(new) && !is_unschedulable(old);
        let mut evicted = new.as_deref().filter(|_| became(|pod| pod.is_evicted));
        let wake = if has_failed { Queue::hurry } else { Queue::wake };
        for pod in old.iter().chain(new) {
            let (namespace, has_departed) =
                (&pod.id.namespace, new.as_ref().is_none_or(|new| new.uid != pod.uid));
            let targets = context.store.read().above(pod);
            self.announce_pod(pod, &targets);
            for spread in
                targets.iter().filter_map(|one| context.spreads().targeting(namespace, one))
            {
                if has_departed && let Some(key) = pod.own_record_key() {
                    let mut departed = context.departed.lock();
                    departed.entry(spread.id.clone()).or_default().insert(key.into());
                }
                if let Some(pod) = evicted.take() {
                    let eviction = Eviction::of(pod, context.cluster().now());
                    context.evicted.lock().entry(spread.id.clone()).or_default().push(eviction);
                }
                wake(&queues.spreads, &spread.id);
            }
        }
    }

    /// Wakes the Rebalancers of the workloads `above` a pod, and the one that is moving the pod.
    fn announce_pod(&self, pod: &Pod, above: &[Target]) {
        let workloads = above.iter().map(|target| Topic::workload(&pod.id.namespace, target));
        for topic in workloads.chain([Topic::Pod(pod.id.clone())]) {
            self.context.queues.announce(topic);
        }
    }

    fn spread_changed(&self, id: &Id) {
        if *self.context.started.borrow() {
            let spread = self.context.spreads().get(id);
            self.context.queues.spreads.changed(id, spread.as_ref().map(|spread| &*spread.uid));
        }
    }
}
