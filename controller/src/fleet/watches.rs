//! Watching the policies. While there is a policy, the namespaces are watched too, and so are the
//! kinds of workload that the policies name.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering,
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
    cluster::{Event, Query},
};

use super::Shared;
use crate::context::Context;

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
        let kinds = Fleet::new(policies.all().map(|one| &**one)).kinds();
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
            if !self.workloads.contains_key(&kind)
                && let Some(resource) = kind.resource()
            {
                let (events, of) = (cluster.watch(&Query::new(resource, "")), kind.clone());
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
