//! Following whether new pods reach the webhook, and keeping the RoleBinding with the switches that
//! get pods running while they do not. Only the API server can tell whether it reaches the webhook,
//! so the controller probes it with dry runs.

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
    messages,
    objects::{Id, Namespace, Registration},
    outage::{Attempt, Coverage, Probes, Switch, SwitchSchedule},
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

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// How often the controller checks whether a switch is due.
const TICK: Duration = Duration::from_secs(1);
/// How long a new leader waits for its first answers. Without them it would report every spread
/// as Ready, even in an outage.
const FIRST_ANSWERS: Duration = Duration::from_secs(3);

enum Input {
    Namespace(Event<Namespace>),
    Registration(Event<Registration>),
    Probe(Attempt),
}

/// Keeps the context's coverage up to date until the result is dropped. With the name of a
/// `binding`, it also sets the switches, which lift the hold after `longest_hold`.
pub async fn start(
    context: Arc<Context>,
    client: &Client,
    binding: &str,
    longest_hold: Duration,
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
    let (known, mut conclusions) = watch::channel(None);
    let mut tasks = JoinSet::new();
    if !binding.is_empty() {
        let id = Id::new(client.namespace(), binding);
        let schedule = SwitchSchedule::new(longest_hold);
        tasks.spawn(keep_switches(context.clone(), id, schedule, conclusions.clone()));
    }
    tasks.spawn(follow(context, inputs, known));
    drop(timeout(FIRST_ANSWERS, conclusions.changed()).await);
    tasks
}

/// Updates the coverage from each input. Once the coverage can be relied on, it also sends what the
/// probes have found to `known`.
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

/// Keeps the RoleBinding of the [`Switch`]es. A binding that an earlier leader left stays as it is
/// until our own probes are conclusive.
async fn keep_switches(
    context: Arc<Context>,
    id: Id,
    mut schedule: SwitchSchedule,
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
        let granted: BTreeSet<_> = stored.map(Switch::granted_by).unwrap_or_default();
        context.recoveries.iter().for_each(|probe| probe.lock().note_switches(&granted));
        let in_use = Vec::from_iter(context.spreads().namespaces());
        let needed = context.coverage.read().needs(&probes, &in_use, now());
        let wanted = schedule.step(needed, &granted, now());
        if wanted == granted {
            continue;
        }
        let write = if wanted.is_empty() {
            Write::Delete(None)
        } else {
            let patch = Patch::Apply(json!(Switch::binding(&id, &wanted)));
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

/// Stores a new coverage, and wakes the objects to which the change makes a difference.
fn replace(context: &Context, new: Coverage) {
    let mut known = context.coverage.write();
    if *known == new {
        return;
    }
    for name in context.spreads().namespaces() {
        let (before, after) = (known.obstacle(&name), new.obstacle(&name));
        if before != after || known.is_terminating(&name) != new.is_terminating(&name) {
            context.queues.spreads.wake_namespace(&name);
            context.queues.rebalancers.wake_namespace(&name);
            context.queues.wake_roles(&name);
        }
        // No probe fails while our configuration is missing, yet pods are held. Noting an outage here
        // makes the next successful probe count as a recovery, so that their owners are nudged.
        if let Some(probe) = &context.recoveries
            && before.is_some()
            && after.is_none()
        {
            probe.lock().note_reachable(false);
        }
    }
    if known.outage() != new.outage() {
        context.queues.policies.wake_all();
    }
    if !known.selects_like(&new) {
        context.queues.sites.wake_all();
    }
    *known = new;
}

/// Returns whether the coverage must be worked out again.
fn apply<T: Row>(table: &mut Cache<T>, event: Event<T>) -> bool {
    let is_end = matches!(event, Event::ListEnded);
    let diffs = table.apply(event);
    is_end || (table.is_synced() && !diffs.is_empty())
}

/// Probes the webhook for ever, and yields each result that says something about it.
fn probes(context: Arc<Context>, client: Client) -> impl Stream<Item = Attempt> {
    let attempts = stream::unfold(Duration::ZERO, move |pause| {
        let (context, client) = (context.clone(), client.clone());
        async move {
            sleep(pause).await;
            Some((attempt(&context, &client).await, PROBE_INTERVAL))
        }
    });
    attempts.filter_map(std::future::ready)
}

/// `None` if the probe tells nothing, as when the API server itself is away.
async fn attempt(context: &Context, client: &Client) -> Option<Attempt> {
    let spreads = context.spreads();
    let is_idle =
        spreads.is_synced() && spreads.is_empty() && !context.has_policies.load(Ordering::Relaxed);
    let began = now();
    let outcome = if is_idle { Ok(()) } else { probe(client, "probe").await };
    let failure = match outcome {
        Err(Error::Unavailable(why)) => Some(messages::failed_call_to_our_webhook(&why)?.into()),
        // A call that fails always gives the error above. A refusal, as by a quota, is no outage.
        Ok(()) | Err(_) => None,
    };
    Some(Attempt { failure, began, took: now() - began })
}

/// Creates a Lease as a dry run. The chart has the API server send a Lease with this label to the
/// webhook, and fail the request if that call fails.
pub async fn probe(client: &Client, name: &str) -> Result {
    let lease = json!({"metadata": {"name": name, "labels": {marks::PROBE: "true"}}});
    let leases = Query::all::<Lease>(&client.namespace());
    client.write::<IgnoredAny>(&leases, Write::TryCreate(lease)).await.map(drop)
}
