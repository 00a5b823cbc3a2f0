//! Watching the policies. While there is a policy, the namespaces are watched too, and so are the
//! kinds of workload that the policies name.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
    sync::atomic::Ordering,
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{self, AbortHandle, Abortable, BoxStream, SelectAll},
};
use k8s_openapi::api::core::v1 as core;
use spread_core::{
    fleet::{Fleet, Outline, SpreadPolicy, StoredPolicy},
    objects::{Kind, Namespace},
};
use spread_shared::{
    cache::{Cache, Diff},
    cluster::{Client, Error, Event, Query},
};
use tokio::time::sleep;

use super::Shared;
use crate::context::Context;

/// How soon the CRD of a kind is noticed, once it is installed.
const DISCOVERY_PAUSE: Duration = Duration::from_secs(3);

enum Input {
    Policy(Event<StoredPolicy>),
    Namespace(Event<Namespace>),
    Workload(Kind, Event<Outline>),
}

struct Watches<'a> {
    context: &'a Context,
    shared: &'a Shared,
    inputs: SelectAll<Abortable<BoxStream<'static, Input>>>,
    namespaces: Option<AbortHandle>,
    workloads: BTreeMap<Kind, WorkloadWatch>,
}

struct WorkloadWatch {
    handle: AbortHandle,
    /// Tells a change that may alter a ruling from any other change.
    cache: Cache<Outline>,
}

pub async fn follow(context: &Context, shared: &Shared) {
    let (inputs, workloads) = Default::default();
    let mut watches = Watches { context, shared, inputs, namespaces: None, workloads };
    watches
        .start(context.cluster().watch(&Query::all::<SpreadPolicy>("")).map(Input::Policy).boxed());
    while let Some(input) = watches.inputs.next().await {
        match input {
            Input::Policy(event) => watches.policy_changed(event),
            Input::Namespace(event) => watches.namespace_changed(event),
            Input::Workload(kind, event) => {
                let diffs = watches.workloads.get_mut(&kind).map(|watch| watch.cache.apply(event));
                for workload in diffs.into_iter().flatten().filter_map(|diff| diff.new.or(diff.old))
                {
                    context.queues.wake_site(&workload.id.namespace);
                }
            }
        }
    }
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
        let mut kinds = Fleet::new(policies.all().map(|one| &**one)).kinds();
        // A Rollout may take its pod template from a Deployment.
        if kinds.contains(&Kind::Rollout) {
            kinds.insert(Kind::Deployment);
        }
        drop(policies);
        shared.edits.add();
        self.adjust(kinds);
        queues.sites.wake_all();
        self.context.spreads().namespaces().iter().for_each(|name| queues.wake_site(name));
    }

    /// Starts and stops watches, so that only these kinds are watched. With no kind, no namespace is.
    fn adjust(&mut self, kinds: BTreeSet<Kind>) {
        let cluster = self.context.cluster();
        if kinds.is_empty() {
            if let Some(watch) = self.namespaces.take() {
                watch.abort();
            }
            *self.shared.namespaces.write() = Cache::default();
        } else if self.namespaces.is_none() {
            let events = cluster.watch(&Query::all::<core::Namespace>(""));
            self.namespaces = Some(self.start(events.map(Input::Namespace).boxed()));
        }
        self.workloads
            .extract_if(.., |kind, _| !kinds.contains(kind))
            .for_each(|(_, watch)| watch.handle.abort());
        for kind in kinds {
            if !self.workloads.contains_key(&kind) {
                let (events, of) = (outlines(cluster.clone(), kind.clone()), kind.clone());
                let handle =
                    self.start(events.map(move |event| Input::Workload(of.clone(), event)).boxed());
                self.workloads.insert(kind, WorkloadWatch { handle, cache: Cache::default() });
            }
        }
    }

    fn namespace_changed(&self, event: Event<Namespace>) {
        let (shared, queues) = (self.shared, &self.context.queues);
        let diffs = shared.namespaces.write().apply(event);
        for Diff { old, new } in diffs {
            if let Some(namespace) = new {
                queues.wake_site(&namespace.id.name);
            } else if let Some(gone) = old {
                queues.sites.changed(&gone.id, None);
            }
        }
        queues.policies.wake_all();
    }
}
