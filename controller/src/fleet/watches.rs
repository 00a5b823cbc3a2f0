//! Following the policies and, while there are any, the namespaces and the kinds that they name.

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
    Layout(Event<StoredPolicy>),
    Namespace(Event<Namespace>),
    Workload(Kind, Event<Outline>),
}

struct Watches<'a> {
    context: &'a Context,
    shared: &'a Shared,
    inputs: SelectAll<Abortable<BoxStream<'static, Input>>>,
    namespaces: Option<AbortHandle>,
    workloads: BTreeMap<Kind, (AbortHandle, Cache<Outline>)>,
}

pub async fn follow(context: &Context, shared: &Shared) {
    let (inputs, workloads) = Default::default();
    let mut watches = Watches { context, shared, inputs, namespaces: None, workloads };
    watches
        .start(context.cluster().watch(&Query::all::<SpreadPolicy>("")).map(Input::Layout).boxed());
    while let Some(input) = watches.inputs.next().await {
        match input {
            Input::Layout(event) => watches.policy_changed(event),
            Input::Namespace(event) => watches.namespace_changed(event),
            Input::Workload(kind, event) => {
                let diffs = watches.workloads.get_mut(&kind).map(|(_, table)| table.apply(event));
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
        shared.pace.interrupt();
        self.adjust(kinds);
        queues.sites.wake_all();
        self.context.spreads().namespaces().iter().for_each(|name| queues.wake_site(name));
    }

    fn adjust(&mut self, kinds: BTreeSet<Kind>) {
        let cluster = self.context.cluster();
        if kinds.is_empty() {
            self.namespaces.take().inspect(|watch| watch.abort());
            *self.shared.namespaces.write() = Cache::default();
        } else if self.namespaces.is_none() {
            let events = cluster.watch(&Query::all::<core::Namespace>(""));
            self.namespaces = Some(self.start(events.map(Input::Namespace).boxed()));
        }
        self.workloads
            .extract_if(.., |kind, _| !kinds.contains(kind))
            .for_each(|(_, (watch, _))| watch.abort());
        for kind in kinds {
            if let Some(resource) = kind.resource().filter(|_| !self.workloads.contains_key(&kind))
            {
                let (events, of) = (cluster.watch(&Query::new(resource, "")), kind.clone());
                let watch =
                    self.start(events.map(move |event| Input::Workload(of.clone(), event)).boxed());
                self.workloads.insert(kind, (watch, Cache::default()));
            }
        }
    }

    fn namespace_changed(&self, event: Event<Namespace>) {
        let (shared, queues) = (self.shared, &self.context.queues);
        let diffs = shared.namespaces.write().apply(event);
        for Diff { old, new } in diffs {
            new.as_ref().inspect(|namespace| queues.wake_site(&namespace.id.name));
            old.filter(|_| new.is_none()).inspect(|gone| queues.sites.changed(&gone.id, None));
        }
        queues.policies.wake_all();
    }
}
