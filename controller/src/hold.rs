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
use spread_core::{objects::Id, outage::hold};
use spread_shared::cluster::{Client, Error, request};
use tokio::time::{Instant, sleep_until};

use crate::{extensions::Stored, live::Live, reconcile::Context, store::Table};

/// When a pass that failed somewhere is tried again, if nothing changes.
const RETRY: Duration = Duration::from_secs(10);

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
    let (mut due, mut earliest) = (None, Instant::now());
    loop {
        tokio::select! {
            Some(events) = events.next() => {
                events.into_iter().for_each(|(table, event)| drop(tables[table].apply(event)));
                due = Some(earliest);
            }
            () = context.targets_changed.notified() => due = Some(earliest),
            () = sleep_until(due.unwrap_or(earliest)),
                if due.is_some() && tables.iter().all(Table::is_synced) =>
            {
                let pass = pass(&context, &client, &id, &tables).await;
                earliest = Instant::now() + hold::pause(pass.most_owners);
                due = (!pass.is_done).then(|| Instant::now() + RETRY);
            }
        }
    }
}

#[derive(Default)]
struct Pass {
    /// Whether every Role is known to be right.
    is_done: bool,
    /// Of the largest Role that was written.
    most_owners: usize,
}

async fn pass(
    context: &Context<Live>,
    client: &Client,
    id: &Id,
    [bindings, roles]: &[Table<Stored>; 2],
) -> Pass {
    let is_current = context.is_synced() && context.ledger.cache.is_current();
    // The garbage collector cannot strike out an owner whose kind is gone.
    let is_void = !is_current && is_uninstalled(client).await;
    let binding = bindings.get(id).filter(|_| !is_void);
    if !is_current && binding.is_some() {
        return Pass::default();
    }
    let pass = reconcile(context, &id.name, binding, roles).await;
    Pass { is_done: pass.is_done && is_current, ..pass }
}

async fn is_uninstalled(client: &Client) -> bool {
    let listed = client.list_metadata::<IgnoredAny>(&Client::spread_resource(), "default").await;
    matches!(listed, Err(Error::NotFound))
}

fn roles() -> ApiResource {
    ApiResource::erase::<Role>(&())
}

async fn reconcile(
    context: &Context<Live>,
    name: &str,
    binding: Option<&Arc<Stored>>,
    present: &Table<Stored>,
) -> Pass {
    let mut namespaces: BTreeMap<_, _> =
        present.all().map(|role| (role.id.namespace.clone(), Vec::new())).collect();
    for spread in context.ledger.cache.all() {
        namespaces.entry(spread.id.namespace.clone()).or_default().push(spread);
    }
    let mut pass = Pass { is_done: true, most_owners: 0 };
    for (namespace, spreads) in namespaces {
        let id = Id::new(namespace, name);
        let spreads = spreads.iter().map(|spread| &**spread);
        let wanted = binding.and_then(|binding| hold::role(&binding.manifest, spreads));
        let found = present.get(&id).map(|role| &role.manifest);
        if hold::is_same(found, wanted.as_ref()) {
            continue;
        }
        pass.most_owners = pass.most_owners.max(wanted.iter().flat_map(hold::owners).count());
        if let Err(error) = write(&context.ledger.cluster, &id, wanted).await {
            tracing::warn!(role = %id, %error, "cannot list the targets for the admission policy");
            pass.is_done = false;
        }
    }
    pass
}

async fn write(live: &Live, id: &Id, wanted: Option<Value>) -> Result<(), Error> {
    let leader = live.leader()?;
    let Some(wanted) = wanted else {
        let deleted = leader.delete(&roles(), id, Preconditions::default()).await;
        return Error::optional(deleted).map(drop);
    };
    // Unlike a plain create, an apply can be granted for one name.
    let params = PatchParams::apply("workloadspread-controller").force();
    let apply = request(&roles(), &id.namespace).patch(&id.name, &params, &Patch::Apply(wanted));
    leader.send::<IgnoredAny>(apply).await.map(drop)
}
