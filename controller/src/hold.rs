//! Keeping the parameters of the second admission policy, which [`hold`] explains.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingAdmissionPolicyBinding, rbac::v1::Role,
};
use kube::{
    api::{Patch, PatchParams, Preconditions},
    core::ApiResource,
};
use serde::de::IgnoredAny;
use serde_json::Value;
use spread_shared::{
    cluster::{Client, Error, request},
    objects::Id,
    rules::hold,
};
use tokio::time::sleep;

use crate::{extensions::Stored, live::Live, reconcile::Context, store::Table};

/// The pause after a pass, in which changes gather, and after one that failed somewhere.
const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

/// `name` is that of the first policy's binding, and of each Role.
pub async fn keep(context: Arc<Context<Live>>, client: Client, name: String) {
    let (id, bindings) =
        (Id::new("", name), ApiResource::erase::<ValidatingAdmissionPolicyBinding>(&()));
    let mut events = stream::select(
        client.watch_one::<Stored>(&bindings, &id).map(|event| (0, event)).boxed(),
        client.watch_one::<Stored>(&roles(), &id).map(|event| (1, event)).boxed(),
    )
    .ready_chunks(1024);
    let mut tables = [Table::default(), Table::default()];
    let mut has_failed = true;
    loop {
        tokio::select! {
            Some(events) = events.next() => {
                events.into_iter().for_each(|(table, event)| drop(tables[table].apply(event)));
            }
            () = context.targets_changed.notified() => {}
            () = sleep(PAUSES.1), if has_failed => {}
        }
        if tables.iter().all(Table::is_synced) {
            let [bindings, roles] = &tables;
            let is_current = context.is_synced() && context.ledger.cache.is_current();
            // The garbage collector cannot strike out an owner whose kind is gone.
            let is_void = !is_current && is_uninstalled(&client).await;
            let binding = bindings.get(&id).filter(|_| !is_void);
            let may_write = is_current || binding.is_none();
            let is_done = may_write && reconcile(&context, &id.name, binding, roles).await;
            has_failed = !(is_done && is_current);
            sleep(PAUSES.0).await;
        }
    }
}

async fn is_uninstalled(client: &Client) -> bool {
    let listed = client.list_metadata::<IgnoredAny>(&Client::spread_resource(), "default").await;
    matches!(listed, Err(Error::NotFound))
}

fn roles() -> ApiResource {
    ApiResource::erase::<Role>(&())
}

/// Returns whether every write succeeded.
async fn reconcile(
    context: &Context<Live>,
    name: &str,
    binding: Option<&Arc<Stored>>,
    present: &Table<Stored>,
) -> bool {
    let mut namespaces: BTreeMap<_, _> =
        present.all().map(|role| (role.id.namespace.clone(), Vec::new())).collect();
    for spread in context.ledger.cache.all() {
        namespaces.entry(spread.id.namespace.clone()).or_default().push(spread);
    }
    let mut is_done = true;
    for (namespace, spreads) in namespaces {
        let id = Id::new(namespace, name);
        let spreads = spreads.iter().map(|spread| &**spread);
        let wanted = binding.and_then(|binding| hold::role(&binding.manifest, spreads));
        let found = present.get(&id).map(|role| &role.manifest);
        if let Err(error) = write(&context.ledger.cluster, &id, found, wanted).await {
            tracing::warn!(role = %id, %error, "cannot list the targets for the admission policy");
            is_done = false;
        }
    }
    is_done
}

async fn write(
    live: &Live,
    id: &Id,
    found: Option<&Value>,
    wanted: Option<Value>,
) -> Result<(), Error> {
    match (found, wanted) {
        (Some(found), Some(wanted)) if hold::is_same(found, &wanted) => Ok(()),
        (_, Some(wanted)) => {
            // Unlike a plain create, an apply can be granted for one name.
            let params = PatchParams::apply("workloadspread-controller").force();
            let apply =
                request(&roles(), &id.namespace).patch(&id.name, &params, &Patch::Apply(wanted));
            live.leader()?.send::<IgnoredAny>(apply).await.map(drop)
        }
        (Some(_), None) => {
            Error::optional(live.leader()?.delete(&roles(), id, Preconditions::default()).await)
                .map(drop)
        }
        (None, None) => Ok(()),
    }
}
