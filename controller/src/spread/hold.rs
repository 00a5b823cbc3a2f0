//! Keeping the Roles from which the second admission policy reads each namespace's targets.
//! [`role`] says why they exist, and decides what they hold.

use std::{future::ready, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingAdmissionPolicyBinding as Binding, rbac::v1::Role,
};
use kube::{Resource, api::Patch, core::PartialObjectMeta};
use parking_lot::{Mutex, RwLock};
use serde::de::IgnoredAny;
use serde_json::json;
use spread_core::{
    api::{WorkloadSpread, marks},
    clock::Clock,
    objects::Id,
    outage::role::{self, Change, Observed},
};
use spread_shared::{
    cache::{Cache, Stored},
    cluster::{Error, Event, Query, Result, Write},
};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// How often we look for the CRD of spreads, while their watch is down.
const CRD_RECHECK: Duration = Duration::from_secs(10);

/// The Roles or the bindings. Only their metadata is watched, so one type serves for both kinds.
type Objects = Arc<RwLock<Cache<Stored<PartialObjectMeta<Role>>>>>;

/// Its queue has an entry for each namespace, and one without a name that looks for the CRD.
struct Roles {
    context: Arc<Context>,
    /// The first admission policy's binding.
    binding: Id,
    bindings: Objects,
    roles: Objects,
    crd: Mutex<Crd>,
}

/// What is known of the CRD of spreads.
#[derive(Clone, Copy, Default, PartialEq)]
enum Crd {
    #[default]
    Unknown,
    /// The garbage collector cannot remove an owner whose kind is gone, so the Roles would hold pods for ever.
    Gone,
    /// The newest `apiVersion` that it serves. Kruise's CRD may have only the older.
    Serves(&'static str),
}

/// The queue takes namespaces from this call on, before the result is first polled.
pub fn keep_roles(context: Arc<Context>, binding: String) -> impl Future<Output = ()> {
    let follow = |query: Query, objects: Objects| {
        let context = context.clone();
        context.cluster().watch(&query.metadata()).for_each(move |event| {
            let is_end = matches!(event, Event::ListEnded);
            let diffs = objects.write().apply(event);
            for object in diffs.into_iter().filter_map(|diff| diff.new.or(diff.old)) {
                match object.id.namespace.as_str() {
                    "" => context.queues.hold.wake_all(),
                    namespace => context.queues.wake_roles(namespace),
                }
            }
            if is_end {
                context.queues.hold.wake_all();
            }
            ready(())
        })
    };
    let (bindings, roles) = (Objects::default(), Objects::default());
    let ours = Query::all::<Role>("").labelled(format!("{}={binding}", marks::HOLD));
    let binding = Id::new("", binding);
    let watches =
        (follow(Query::one::<Binding>(&binding), bindings.clone()), follow(ours, roles.clone()));
    let reconciler =
        Roles { context: context.clone(), binding, bindings, roles, crd: Mutex::default() };
    let serve = context.queues.hold.serve(reconciler);
    context.queues.wake_roles("");
    async move {
        tokio::join!(serve, watches.0, watches.1);
    }
}

impl Reconciler for Roles {
    const KIND: &str = "Role";
    const PAUSE: Duration = Duration::from_millis(100);
    type State = ();

    async fn reconcile(&self, request: &Request, (): &mut ()) -> Result {
        let (context, namespace) = (&self.context, &request.id.name);
        let knows_spreads = context.is_synced() && context.spreads().is_current();
        if namespace.is_empty() {
            if !knows_spreads {
                request.requeue_in(CRD_RECHECK);
            }
            return self.check_crd().await;
        }
        if context.coverage.read().is_terminating(namespace) {
            context.queues.hold.changed(&request.id, None);
            return Ok(());
        }
        if !(self.bindings.read().is_synced() && self.roles.read().is_synced()) {
            return Ok(());
        }
        let (binding, api_version) = match *self.crd.lock() {
            Crd::Unknown => return Ok(()),
            Crd::Gone => (None, ""),
            Crd::Serves(version) => (self.bindings.read().get(&self.binding).cloned(), version),
        };
        if binding.is_some() && !knows_spreads {
            return Ok(());
        }
        let roles = Vec::from_iter(self.roles.read().all_in(namespace).cloned());
        let changes = role::step(&Observed {
            binding: binding.as_ref().map(|binding| binding.guard.meta()),
            api_version,
            spreads: &context.spreads().all_in(namespace),
            roles: &Vec::from_iter(roles.iter().map(|role| role.guard.meta())),
        });
        for change in changes {
            self.write(namespace, change).await?;
            context.recoveries.iter().for_each(|probe| probe.lock().note_role());
        }
        Ok(())
    }
}

impl Roles {
    async fn check_crd(&self) -> Result {
        let (cluster, older) = (self.context.cluster(), Query::all::<WorkloadSpread>("default"));
        let mut newer = older.clone();
        newer.resource.api_version = "apps.kruise.io/v1beta1".into();
        let found = match (cluster.has_any(&older).await, cluster.has_any(&newer).await) {
            (Err(Error::NotFound), _) => Crd::Gone,
            (Err(error), _) => return Err(error),
            (Ok(_), Ok(_)) => Crd::Serves("apps.kruise.io/v1beta1"),
            (Ok(_), Err(_)) => Crd::Serves("apps.kruise.io/v1alpha1"),
        };
        if std::mem::replace(&mut *self.crd.lock(), found) != found {
            self.context.queues.hold.wake_all();
        }
        Ok(())
    }

    async fn write(&self, namespace: &str, change: Change) -> Result {
        let (cluster, roles) = (self.context.cluster(), Query::all::<Role>(namespace));
        match change {
            Change::Delete(name) => {
                let role = roles.named(&name);
                Error::optional(cluster.write::<IgnoredAny>(&role, Write::Delete(None)).await)?;
            }
            // RBAC can grant an apply for some names, which it cannot do for a plain create.
            Change::Apply(metadata) => {
                let role = roles.named(metadata.name.as_deref().unwrap_or_default());
                let patch = Patch::Apply(json!(Role { metadata: *metadata, rules: None }));
                let write =
                    Write::Managed { patch, manager: "workloadspread-controller", dry_run: false };
                let asked = self.roles.read().epoch();
                let written = cluster.write(&role, write).await?;
                self.roles.write().learn(written, asked);
            }
        }
        Ok(())
    }
}
