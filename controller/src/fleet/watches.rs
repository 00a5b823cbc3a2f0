//! Following the policies and, while there are any, the namespaces and the kinds that they name.

use std::collections::{BTreeMap, BTreeSet};

use futures::{
    StreamExt,
    stream::{self, AbortHandle, Abortable, BoxStream, SelectAll},
};
use k8s_openapi::api::core::v1 as core;
use spread_core::{
    fleet::{Fleet, Outline, SpreadPolicy, StoredPolicy},
    objects::{Id, Kind, Namespace},
};
use spread_shared::cluster::{Event, Query};

use crate::{
    cluster::Resources,
    context::Context,
    store::{Diff, Row, Table},
};

enum Input {
    Policy(Event<StoredPolicy>),
    Namespace(Event<Namespace>),
    Workload(Kind, Event<Outline>),
}

struct Watches<'a, C> {
    context: &'a Context<C>,
    inputs: SelectAll<Abortable<BoxStream<'static, Input>>>,
    namespaces: Option<AbortHandle>,
    workloads: BTreeMap<Kind, (AbortHandle, Table<Outline>)>,
}

pub async fn follow<C: Resources>(context: &Context<C>) {
    let (inputs, workloads) = Default::default();
    let mut watches = Watches { context, inputs, namespaces: None, workloads };
    watches.start(
        context.cluster().follow(&Query::all::<SpreadPolicy>("")).map(Input::Policy).boxed(),
    );
    while let Some(input) = watches.inputs.next().await {
        match input {
            Input::Policy(event) => watches.policy_changed(event),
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

impl<C: Resources> Watches<'_, C> {
    fn start(&mut self, inputs: BoxStream<'static, Input>) -> AbortHandle {
        let (inputs, handle) = stream::abortable(inputs);
        self.inputs.push(inputs);
        handle
    }

    fn policy_changed(&mut self, event: Event<StoredPolicy>) {
        let Context { fleet: shared, queues, .. } = self.context;
        let mut policies = shared.policies.write();
        let was_synced = policies.is_synced();
        let diffs = policies.apply(event);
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
            *self.context.fleet.namespaces.write() = Table::default();
        } else if self.namespaces.is_none() {
            let events = cluster.follow(&Query::all::<core::Namespace>(""));
            self.namespaces = Some(self.start(events.map(Input::Namespace).boxed()));
        }
        self.workloads
            .extract_if(.., |kind, _| !kinds.contains(kind))
            .for_each(|(_, (watch, _))| watch.abort());
        for kind in kinds {
            if let Some(resource) = kind.resource().filter(|_| !self.workloads.contains_key(&kind))
            {
                let (events, of) = (cluster.follow(&Query::new(resource, "")), kind.clone());
                let watch =
                    self.start(events.map(move |event| Input::Workload(of.clone(), event)).boxed());
                self.workloads.insert(kind, (watch, Table::default()));
            }
        }
    }

    fn namespace_changed(&self, event: Event<Namespace>) {
        let Context { fleet: shared, queues, .. } = self.context;
        let diffs = shared.namespaces.write().apply(event);
        for Diff { old, new } in diffs {
            new.as_ref().inspect(|namespace| queues.wake_site(&namespace.id.name));
            old.filter(|_| new.is_none()).inspect(|gone| queues.sites.changed(&gone.id, None));
        }
        queues.policies.wake_all();
    }
}

impl Row for StoredPolicy {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        let spec =
            |one: &Self| one.policy.as_ref().map(|policy| (policy.uid.clone(), policy.generation));
        (spec(self), self.deleting) == (spec(other), other.deleting)
    }
}

impl Row for Outline {
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_relevant(&self) -> bool {
        self.fingerprint.is_some()
    }

    fn is_like(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}
