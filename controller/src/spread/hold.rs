//! Keeping the Roles from which the second admission policy reads each namespace's targets.
//! [`role`] says why they exist, and decides what they hold.

use std::{
    collections::BTreeMap,
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingAdmissionPolicyBinding as Binding, rbac::v1::Role,
};
use kube::{Resource, api::Patch, core::PartialObjectMeta};
use parking_lot::RwLock;
use serde::de::IgnoredAny;
use serde_json::json;
use spread_core::{
    api::WorkloadSpread,
    clock::Clock,
    objects::Id,
    outage::role::{self, Change, Observed},
    spread::Spread,
};
use spread_shared::{
    cache::{Cache, Stored},
    cluster::{Error, Query, Result, Write},
};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// How soon a reconcile that could not finish is repeated, if no change wakes it before.
const RETRY: Duration = Duration::from_secs(10);

/// The Roles or the bindings. Only their metadata is watched, so one type serves for both kinds.
type Objects = Arc<RwLock<Cache<Stored<PartialObjectMeta<Role>>>>>;

/// Reconciles the Roles of all namespaces together. Its queue has one entry, whose name is that of
/// the first admission policy's binding. Every Role has that name too.
struct Roles {
    context: Arc<Context>,
    bindings: Objects,
    roles: Objects,
}

pub async fn keep_roles(context: Arc<Context>, name: String) {
    let (id, queue) = (Id::new("", name), &context.queues.hold);
    let follow = |query: Query, objects: Objects| {
        context.cluster().watch(&query.metadata()).for_each(move |event| {
            objects.write().apply(event);
            queue.wake_all();
            ready(())
        })
    };
    let (bindings, roles) = (Objects::default(), Objects::default());
    let watches = (
        follow(Query::one::<Binding>(&id), bindings.clone()),
        follow(Query::one::<Role>(&id), roles.clone()),
    );
    let serve = queue.serve(Roles { context: context.clone(), bindings, roles });
    queue.changed(&id, Some(""));
    tokio::join!(serve, watches.0, watches.1);
}

impl Reconciler for Roles {
    const KIND: &str = "Role";
    const PAUSE: Duration = role::SHORTEST_PAUSE;
    /// The owners of no Role may change before this time.
    type State = Option<Instant>;

    async fn reconcile(&self, request: &Request, fixed_until: &mut Option<Instant>) -> Result {
        let Self { context, bindings, roles } = self;
        if !(bindings.read().is_synced() && roles.read().is_synced()) {
            return Ok(());
        }
        let mut binding = bindings.read().get(&request.id).cloned();
        if !(context.is_synced() && context.spreads().is_current()) {
            request.requeue_in(RETRY);
            if self.is_crd_gone().await {
                // The garbage collector cannot remove an owner whose kind is gone, so the Roles would
                // hold pods for ever. Without a binding they are all deleted.
                binding = None;
            } else if binding.is_some() {
                return Ok(());
            }
        }
        // A pause that begins in this reconcile delays only later reconciles.
        let owners_fixed_until = *fixed_until;
        for (namespace, spreads) in self.spreads_by_namespace() {
            let id = Id::new(namespace, &request.id.name);
            let found = roles.read().get(&id).cloned();
            let observed = Observed {
                binding: binding.as_ref().map(|binding| binding.guard.meta()),
                spreads: &spreads,
                role: found.as_ref().map(|role| role.guard.meta()),
                owners_fixed_until,
            };
            let plan = role::step(&observed, request);
            *fixed_until = plan.owners_fixed_until.max(*fixed_until);
            if let Some(change) = plan.change
                && let Err(error) = self.write(&id, change).await
            {
                tracing::warn!(role = %id, %error, "cannot list the targets for the admission policy");
                request.requeue_in(RETRY);
            }
        }
        Ok(())
    }
}

impl Roles {
    async fn is_crd_gone(&self) -> bool {
        let spreads = Query::all::<WorkloadSpread>("default").metadata();
        matches!(self.context.cluster().list::<IgnoredAny>(&spreads).await, Err(Error::NotFound))
    }

    /// Covers every namespace that has a spread or a Role, unless it is being deleted.
    fn spreads_by_namespace(&self) -> BTreeMap<String, Vec<Arc<Spread>>> {
        let mut namespaces: BTreeMap<_, _> =
            self.roles.read().all().map(|role| (role.id.namespace.clone(), Vec::new())).collect();
        for spread in self.context.spreads().all() {
            namespaces.entry(spread.id.namespace.clone()).or_default().push(spread);
        }
        namespaces.retain(|name, _| !self.context.coverage.read().is_terminating(name));
        namespaces
    }

    async fn write(&self, id: &Id, change: Change) -> Result {
        let is_removal = change == Change::Delete;
        let write = match change {
            Change::Delete => Write::Delete(None),
            // RBAC can grant an apply for one name, which it cannot do for a plain create.
            Change::Apply(metadata) => {
                let patch = Patch::Apply(json!(Role { metadata: *metadata, rules: None }));
                Write::Managed { patch, manager: "workloadspread-controller", dry_run: false }
            }
        };
        match self.context.cluster().write::<IgnoredAny>(&Query::one::<Role>(id), write).await {
            Ok(_) => self.context.recoveries.iter().for_each(|probe| probe.lock().note_role()),
            Err(Error::NotFound) if is_removal => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
