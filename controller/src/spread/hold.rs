//! Keeping the parameters of the second admission policy, which [`hold`] explains.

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
use spread_core::{api::WorkloadSpread, clock::Clock, objects::Id, outage::hold};
use spread_shared::{
    cache::{Cache, Stored},
    cluster::{Error, Query, Result, Write},
};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// When a reconcile that failed somewhere is tried again, if nothing changes.
const RETRY: Duration = Duration::from_secs(10);

/// Nothing but their metadata matters, and so no difference between the two kinds.
type Objects = Arc<RwLock<Cache<Stored<PartialObjectMeta<Role>>>>>;

/// Its queue has one entry, which has the name of the first policy's binding and of each Role.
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
    const PAUSE: Duration = hold::PAUSES.0;
    /// When the owners of a Role may next change.
    type State = Option<Instant>;

    async fn reconcile(&self, request: &Request, next_change: &mut Option<Instant>) -> Result {
        let Self { context, bindings, roles } = self;
        if !(bindings.read().is_synced() && roles.read().is_synced()) {
            return Ok(());
        }
        let mut binding = bindings.read().get(&request.id).cloned();
        if !(context.is_synced() && context.spreads().is_current()) {
            request.requeue_in(RETRY);
            let spreads = Query::all::<WorkloadSpread>("default").metadata();
            match context.cluster().list::<IgnoredAny>(&spreads).await {
                // The garbage collector cannot strike out an owner whose kind is gone.
                Err(Error::NotFound) => binding = None,
                _ if binding.is_some() => return Ok(()),
                _ => {}
            }
        }
        let mut namespaces: BTreeMap<_, _> =
            roles.read().all().map(|role| (role.id.namespace.clone(), Vec::new())).collect();
        for spread in context.spreads().all() {
            namespaces.entry(spread.id.namespace.clone()).or_default().push(spread);
        }
        namespaces.retain(|name, _| !context.coverage.read().is_terminating(name));
        let paused_until = *next_change;
        for (namespace, spreads) in namespaces {
            let (id, spreads) =
                (Id::new(namespace, &request.id.name), spreads.iter().map(|one| &**one));
            let mut wanted =
                binding.as_ref().and_then(|binding| hold::role(binding.guard.meta(), spreads));
            let found = roles.read().get(&id).cloned();
            let found = found.as_ref().map(|role| role.guard.meta());
            if let Some(role) =
                wanted.as_ref().filter(|role| !hold::has_same_owners(found, Some(role)))
            {
                if paused_until.is_some_and(|at| !request.has_reached(at)) {
                    wanted = found.map(|found| hold::interim(found, role));
                } else {
                    let pause = hold::pause(hold::owners(role).count());
                    *next_change = Some(request.instant() + pause).max(*next_change);
                }
            }
            if hold::is_same(found, wanted.as_ref()) {
                continue;
            }
            // Unlike a plain create, an apply can be granted for one name.
            let write = wanted.map_or(Write::Delete(None), |metadata| {
                let patch = Patch::Apply(json!(Role { metadata, rules: None }));
                Write::Managed { patch, manager: "workloadspread-controller", dry_run: false }
            });
            let is_removal = matches!(write, Write::Delete(_));
            match context.cluster().write::<IgnoredAny>(&Query::one::<Role>(&id), write).await {
                Ok(_) => context.webhook.iter().for_each(|probe| probe.lock().note_role()),
                Err(Error::NotFound) if is_removal => {}
                Err(error) => {
                    tracing::warn!(role = %id, %error, "cannot list the targets for the admission policy");
                    request.requeue_in(RETRY);
                }
            }
        }
        Ok(())
    }
}
