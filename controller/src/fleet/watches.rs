//! Watching the policies, and all else that their rulings depend on, for as long as they do.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
    sync::atomic::Ordering,
    time::Duration,
};

use futures::{
    Stream, StreamExt,
    stream::{self, AbortHandle, Abortable, BoxStream, SelectAll},
};
use k8s_openapi::api::{
    core::v1::{self as core, LimitRange},
    node::v1::RuntimeClass,
};
use kube::core::PartialObjectMeta;
use spread_core::{
    fleet::{Fleet, Outline, Prerequisite, SpreadPolicy, StoredPolicy},
    objects::{Kind, Namespace},
};
use spread_shared::{
    cache::{Cache, Diff, Row, Stored},
    cluster::{Client, Error, Event, Query},
};
use tokio::time::sleep;

use super::Shared;
use crate::context::Context;

/// How soon the CRD of a kind is noticed, once it is installed.
const DISCOVERY_PAUSE: Duration = Duration::from_secs(3);

/// What is watched only while a policy needs it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Namespaces,
    Workloads(Kind),
    RuntimeClasses,
    LimitRanges,
    Prerequisite(Prerequisite),
}

enum Input {
    Policy(Event<StoredPolicy>),
    Namespace(Event<Namespace>),
    /// A ruling may have changed in this namespace. The empty name stands for all namespaces.
    ChangeIn(String),
}

struct Watches<'a> {
    context: &'a Context,
    shared: &'a Shared,
    inputs: SelectAll<Abortable<BoxStream<'static, Input>>>,
    sources: BTreeMap<Source, AbortHandle>,
}

pub async fn follow(context: &Context, shared: &Shared) {
    let (inputs, sources) = Default::default();
    let mut watches = Watches { context, shared, inputs, sources };
    watches
        .start(context.cluster().watch(&Query::all::<SpreadPolicy>("")).map(Input::Policy).boxed());
    while let Some(input) = watches.inputs.next().await {
        match input {
            Input::Policy(event) => watches.policy_changed(event),
            Input::Namespace(event) => watches.namespace_changed(event),
            Input::ChangeIn(namespace) if namespace.is_empty() => context.queues.sites.wake_all(),
            Input::ChangeIn(namespace) => context.queues.wake_site(&namespace),
        }
    }
}

impl Source {
    fn all_of(fleet: &Fleet) -> BTreeSet<Self> {
        let mut all = BTreeSet::from_iter(fleet.kinds().into_iter().map(Self::Workloads));
        // A Rollout may take its pod template from a Deployment.
        if all.contains(&Self::Workloads(Kind::Rollout)) {
            all.insert(Self::Workloads(Kind::Deployment));
        }
        if !all.is_empty() {
            all.extend([Self::Namespaces, Self::RuntimeClasses]);
        }
        all.extend(fleet.has_patches().then_some(Self::LimitRanges));
        all.extend(fleet.prerequisites().into_iter().map(Self::Prerequisite));
        all
    }

    fn watch(&self, client: &Client) -> BoxStream<'static, Input> {
        // Only their metadata is watched, so one type serves for these kinds.
        let versions = |query: Query| {
            changes(client.watch::<Stored<PartialObjectMeta<LimitRange>>>(&query.metadata()))
        };
        match self {
            Self::Namespaces => {
                client.watch(&Query::all::<core::Namespace>("")).map(Input::Namespace).boxed()
            }
            Self::Workloads(kind) => changes(outlines(client.clone(), kind.clone())),
            Self::RuntimeClasses => versions(Query::all::<RuntimeClass>("")),
            Self::LimitRanges => versions(Query::all::<LimitRange>("")),
            Self::Prerequisite(prerequisite) => {
                let (resource, id) = prerequisite.address("");
                versions(Query::at(resource, &id))
            }
        }
    }
}

/// The events that change what we keep of an object. A new list of the same objects yields nothing.
fn changes<T: Row + Sync>(
    events: impl Stream<Item = Event<T>> + Send + 'static,
) -> BoxStream<'static, Input> {
    let mut cache = Cache::default();
    let diffs = events.flat_map(move |event| stream::iter(cache.apply(event)));
    let objects = diffs.filter_map(|diff| ready(diff.new.or(diff.old)));
    objects.map(|object| Input::ChangeIn(object.id().namespace.clone())).boxed()
}

/// Watches a kind of workload. If the kind has a CRD, it is watched for as long as that is installed.
fn outlines(client: Client, kind: Kind) -> BoxStream<'static, Event<Outline>> {
    let attempts = stream::unfold(Duration::ZERO, move |pause| {
        let (client, kind) = (client.clone(), kind.clone());
        async move {
            sleep(pause).await;
            let events = match client.served(&kind).await {
                Ok(Some(served)) => client.try_watch(&Query::new(served.resource, "")),
                Ok(None) => stream::iter([Ok(Event::ListStarted), Ok(Event::ListEnded)]).boxed(),
                Err(error) => stream::iter([Err(error)]).boxed(),
            };
            let events = events.take_while(|event| ready(!matches!(event, Err(Error::NotFound))));
            let log = move |error: &Error| tracing::warn!(%kind, %error, "watch failed; retrying");
            let events = events.filter_map(move |event| ready(event.inspect_err(&log).ok()));
            Some((events, DISCOVERY_PAUSE))
        }
    });
    attempts.flatten().boxed()
}

impl Watches<'_> {
    fn start(&mut self, inputs: BoxStream<'static, Input>) -> AbortHandle {
        let (inputs, handle) = stream::abortable(inputs);
        self.inputs.push(inputs);
        handle
    }

    fn policy_changed(&mut self, event: Event<StoredPolicy>) {
        let (shared, queues) = (self.shared, &self.context.queues);
        let mut policies = shared.policies.write();
        let was_synced = policies.is_synced();
        let diffs = policies.apply(event);
        self.context.has_policies.store(policies.all().next().is_some(), Ordering::Relaxed);
        if !policies.is_synced() || (was_synced && diffs.is_empty()) {
            return;
        }
        let sources = Source::all_of(&Fleet::new(policies.all().map(|one| &**one)));
        drop(policies);
        shared.edits.add();
        if was_synced {
            let versions = diffs.iter().flat_map(|diff| diff.old.iter().chain(&diff.new));
            versions.for_each(|policy| self.wake_sites_of(policy));
        } else {
            queues.sites.wake_all();
            self.context.spreads().namespaces().iter().for_each(|name| queues.wake_site(name));
        }
        self.adjust(sources);
    }

    /// Wakes the namespaces that a policy selects, and those that have a spread of it.
    fn wake_sites_of(&self, stored: &StoredPolicy) {
        let (namespaces, spreads) = (self.shared.namespaces.read(), self.context.spreads().all());
        let selected = namespaces.all().filter(|namespace| selects(stored, namespace));
        let generated = spreads.iter().filter(|spread| {
            spread.origin().is_some_and(|origin| origin.grant.policy == stored.id.name)
        });
        let names = selected.map(|one| &one.id.name).chain(generated.map(|one| &one.id.namespace));
        BTreeSet::from_iter(names).into_iter().for_each(|name| self.context.queues.wake_site(name));
    }

    /// Starts and stops watches, so that only these sources are watched.
    fn adjust(&mut self, wanted: BTreeSet<Source>) {
        let unwanted = self.sources.extract_if(.., |source, _| !wanted.contains(source));
        unwanted.for_each(|(_, watch)| watch.abort());
        if !wanted.contains(&Source::Namespaces) {
            *self.shared.namespaces.write() = Cache::default();
        }
        for source in wanted {
            if !self.sources.contains_key(&source) {
                let watch = self.start(source.watch(self.context.cluster()));
                self.sources.insert(source, watch);
            }
        }
    }

    fn namespace_changed(&self, event: Event<Namespace>) {
        let (shared, queues) = (self.shared, &self.context.queues);
        let is_end = matches!(event, Event::ListEnded);
        let diffs = shared.namespaces.write().apply(event);
        if is_end {
            queues.policies.wake_all();
        }
        for Diff { old, new } in diffs {
            for policy in shared.policies.read().all() {
                if old.iter().chain(&new).any(|namespace| selects(policy, namespace)) {
                    queues.policies.wake(&policy.id);
                }
            }
            if let Some(namespace) = new {
                queues.wake_site(&namespace.id.name);
            } else if let Some(gone) = old {
                queues.sites.changed(&gone.id, None);
            }
        }
    }
}

fn selects(stored: &StoredPolicy, namespace: &Namespace) -> bool {
    stored.policy.as_ref().is_some_and(|policy| policy.selects_namespace(&namespace.labels))
}
