//! Following whether new pods reach the webhook, which only the API server can tell, and keeping
//! the RoleBinding that gets pods running while they do not.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, coordination::v1::Lease,
    core::v1 as core, rbac::v1::RoleBinding,
};
use kube::api::Patch;
use serde::de::IgnoredAny;
use serde_json::json;
use spread_core::{
    api::marks,
    objects::{Id, Namespace, Registration},
    outage::{Attempt, Coverage, Probes, Relief, Reliefs},
};
use spread_shared::{
    cache::{Cache, Row, Stored},
    cluster::{Client, Error, Event, Query, Result, Write},
};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{context::Context, runtime::now};

/// Between probes.
const INTERVAL: Duration = Duration::from_secs(2);
/// How often the end of a hold is looked for.
const TICK: Duration = Duration::from_secs(1);
/// How long a new leader waits for its first answers, so as not to report Ready for lack of them.
const FIRST_ANSWERS: Duration = Duration::from_secs(3);

enum Input {
    Namespace(Event<Namespace>),
    Registration(Event<Registration>),
    Probe(Attempt),
}

/// Keeps the context's coverage up to date until the result is dropped. With the name of a
/// `binding`, it also releases the pods that have been held for `hold`.
pub async fn start(
    context: Arc<Context>,
    client: &Client,
    binding: &str,
    hold: Duration,
) -> JoinSet<()> {
    let (namespaces, registrations) = (
        client.watch(&Query::all::<core::Namespace>("")),
        client.watch(&Query::all::<MutatingWebhookConfiguration>("")),
    );
    let inputs = stream::select_all([
        namespaces.map(Input::Namespace).boxed(),
        registrations.map(Input::Registration).boxed(),
        probes(context.clone(), client.clone()).map(Input::Probe).boxed(),
    ]);
    let ((known, mut conclusions), mut tasks) = (watch::channel(None), JoinSet::new());
    if !binding.is_empty() {
        let id = Id::new(client.namespace(), binding);
        tasks.spawn(relieve(context.clone(), id, Reliefs::new(hold), conclusions.clone()));
    }
    tasks.spawn(follow(context, inputs, known));
    drop(timeout(FIRST_ANSWERS, conclusions.changed()).await);
    tasks
}

/// `known` is given the probes' findings from when the coverage can be relied on.
async fn follow(
    context: Arc<Context>,
    mut inputs: impl Stream<Item = Input> + Unpin,
    known: watch::Sender<Option<Probes>>,
) {
    let (mut namespaces, mut registrations) = (Cache::default(), Cache::default());
    let mut probes = Probes::default();
    while let Some(input) = inputs.next().await {
        let has_changed = match input {
            Input::Namespace(event) => apply(&mut namespaces, event),
            Input::Registration(event) => apply(&mut registrations, event),
            Input::Probe(outcome) => {
                *context.is_webhook_reached.lock() = Some(outcome.failure.is_none());
                let has_changed = probes.note(outcome);
                if has_changed {
                    let why = &probes.failure;
                    tracing::info!(why, reachable = why.is_none(), "probed the webhook");
                }
                has_changed
            }
        };
        if has_changed {
            let listed: Vec<&Registration> = registrations.all().map(|one| &**one).collect();
            let listed = registrations.is_synced().then_some(&listed[..]);
            let namespaces = namespaces.all().map(|one| &**one);
            replace(&context, Coverage::new(listed, namespaces, probes.failure.as_deref()));
        }
        if probes.is_conclusive && namespaces.is_synced() && registrations.is_synced() {
            known.send_replace(Some(probes.clone()));
        }
    }
}

/// Keeps the RoleBinding of the [`Relief`]s. What an earlier leader left stays until we know better.
async fn relieve(
    context: Arc<Context>,
    id: Id,
    mut reliefs: Reliefs,
    mut probes: watch::Receiver<Option<Probes>>,
) {
    let query = Query::one::<RoleBinding>(&id);
    let (mut events, mut bindings) =
        (context.cluster().watch(&query), Cache::<Stored<RoleBinding>>::default());
    loop {
        tokio::select! {
            Some(event) = events.next() => drop(bindings.apply(event)),
            Ok(()) = probes.changed() => {}
            () = sleep(TICK) => {}
        }
        let is_synced = bindings.is_synced() && context.spreads().is_synced();
        let Some(probes) = probes.borrow().clone().filter(|_| is_synced) else { continue };
        let stored = bindings.get(&id).and_then(|stored| stored.object());
        let granted: BTreeSet<_> = stored.map(Relief::granted_by).unwrap_or_default();
        context.webhook.iter().for_each(|probe| probe.lock().note_reliefs(&granted));
        let in_use = Vec::from_iter(context.spreads().namespaces());
        let needed = context.coverage.read().needs(&probes, &in_use, now());
        let wanted = reliefs.step(needed, &granted, now());
        if wanted == granted {
            continue;
        }
        let write = if wanted.is_empty() {
            Write::Delete(None)
        } else {
            let patch = Patch::Apply(json!(Relief::binding(&id, &wanted)));
            Write::Managed { patch, manager: "workloadspread-controller", dry_run: false }
        };
        match context.write("relieve", &query, write).await {
            Ok(_) => tracing::info!(?wanted, "set the switches for an outage of the webhook"),
            Err(error) => {
                tracing::warn!(binding = %id, %error, "cannot set the switches for an outage")
            }
        }
    }
}

/// Wakes the objects of each namespace for which that makes a difference.
fn replace(context: &Context, new: Coverage) {
    let mut known = context.coverage.write();
    if *known == new {
        return;
    }
    for name in context.spreads().namespaces() {
        let (before, after) = (known.obstacle(&name), new.obstacle(&name));
        if before != after || known.is_terminating(&name) != new.is_terminating(&name) {
            context.queues.spreads.wake_namespace(&name);
            context.queues.hold.wake_all();
        }
        // No probe fails while a configuration is missing, and its return is a recovery all the same.
        if let Some(probe) = &context.webhook
            && before.is_some()
            && after.is_none()
        {
            probe.lock().answer(false);
        }
    }
    context.queues.rebalancers.wake_all();
    context.queues.policies.wake_all();
    if !known.selects_like(&new) {
        context.queues.sites.wake_all();
    }
    *known = new;
}

/// Returns whether there is anything new to judge.
fn apply<T: Row>(table: &mut Cache<T>, event: Event<T>) -> bool {
    let is_end = matches!(event, Event::ListEnded);
    let diffs = table.apply(event);
    is_end || (table.is_synced() && !diffs.is_empty())
}

/// A probe that tells nothing, as when the API server itself is away, yields nothing.
fn probes(context: Arc<Context>, client: Client) -> impl Stream<Item = Attempt> {
    let outcomes = stream::unfold(Duration::ZERO, move |pause| {
        let (context, client) = (context.clone(), client.clone());
        async move {
            sleep(pause).await;
            let spreads = context.spreads();
            let is_idle = spreads.is_synced()
                && spreads.is_empty()
                && !context.has_policies.load(Ordering::Relaxed);
            let began = now();
            let outcome = if is_idle { Ok(()) } else { probe(&client, "probe").await };
            let outcome = match outcome {
                Err(Error::Unavailable(why)) => {
                    let words = why.find("failed calling webhook").map(|start| &why[start..]);
                    // Another's webhook for Leases is no failure of ours.
                    let ours = words.filter(|words| words.contains("workloadspread.io"));
                    ours.map(|words| Some(words.into()))
                }
                // A replica of an earlier release refuses the probe, which shows that it was called.
                _ => Some(None),
            };
            Some((outcome.map(|failure| Attempt { failure, began, took: now() - began }), INTERVAL))
        }
    });
    outcomes.filter_map(std::future::ready)
}

/// The chart sends a Lease with this label through the webhook, and fails the request with the call.
pub async fn probe(client: &Client, name: &str) -> Result {
    let lease = json!({"metadata": {"name": name, "labels": {marks::PROBE: "true"}}});
    let leases = Query::all::<Lease>(&client.namespace());
    client.write::<IgnoredAny>(&leases, Write::TryCreate(lease)).await.map(drop)
}
