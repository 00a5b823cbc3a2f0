//! Following whether new pods reach the webhook, which only the API server can tell.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, coordination::v1::Lease,
    core::v1 as core,
};
use kube::{api::PostParams, core::ApiResource};
use serde::de::IgnoredAny;
use serde_json::json;
use spread_core::{
    api::marks,
    objects::{Namespace, Registration},
    outage::{Coverage, Probes},
};
use spread_shared::cluster::{Client, Error, Event, Result, request};
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{cluster::live::Live, context::Context, store::Table};

/// Between probes.
const INTERVAL: Duration = Duration::from_secs(2);
/// How long a new leader waits for its first answers, so as not to report Ready for lack of them.
const FIRST_ANSWERS: Duration = Duration::from_secs(3);

enum Input {
    Namespace(Event<Namespace>),
    Registration(Event<Registration>),
    /// Why the API server's call failed, if it did.
    Probe(Option<String>),
}

/// Keeps the context's coverage up to date until the result is dropped.
pub async fn start(context: Arc<Context<Live>>, client: &Client) -> JoinSet<()> {
    let (namespaces, registrations) = (
        client.watch(&ApiResource::erase::<core::Namespace>(&())),
        client.watch(&ApiResource::erase::<MutatingWebhookConfiguration>(&())),
    );
    let inputs = stream::select_all([
        namespaces.map(Input::Namespace).boxed(),
        registrations.map(Input::Registration).boxed(),
        probes(context.clone(), client.clone()).map(Input::Probe).boxed(),
    ]);
    let ((known, is_known), mut task) = (oneshot::channel(), JoinSet::new());
    task.spawn(follow(context, inputs, known));
    drop(timeout(FIRST_ANSWERS, is_known).await);
    task
}

async fn follow(
    context: Arc<Context<Live>>,
    mut inputs: impl Stream<Item = Input> + Unpin,
    known: oneshot::Sender<()>,
) {
    let (mut namespaces, mut registrations) = (Table::default(), Table::default());
    let (mut probes, mut known) = (Probes::default(), Some(known));
    while let Some(input) = inputs.next().await {
        let has_changed = match input {
            Input::Namespace(event) => apply(&mut namespaces, event),
            Input::Registration(event) => apply(&mut registrations, event),
            Input::Probe(outcome) => {
                context.cluster().note_probe(outcome.is_none());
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
            known.take();
        }
    }
}

/// Wakes the objects of each namespace for which that makes a difference.
fn replace(context: &Context<Live>, new: Coverage) {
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
fn apply<T: crate::store::Row>(table: &mut Table<T>, event: Event<T>) -> bool {
    let is_end = matches!(event, Event::ListEnded);
    let diffs = table.apply(event);
    is_end || (table.is_synced() && !diffs.is_empty())
}

/// A probe that tells nothing, as when the API server itself is away, yields nothing.
fn probes(context: Arc<Context<Live>>, client: Client) -> impl Stream<Item = Option<String>> {
    let outcomes = stream::unfold(Duration::ZERO, move |pause| {
        let (context, client) = (context.clone(), client.clone());
        async move {
            sleep(pause).await;
            let spreads = context.spreads();
            let is_idle =
                spreads.is_synced() && spreads.is_empty() && !context.fleet.has_policies();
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
            Some((outcome, INTERVAL))
        }
    });
    outcomes.filter_map(std::future::ready)
}

/// The chart sends a Lease with this label through the webhook, and fails the request with the call.
pub async fn probe(client: &Client, name: &str) -> Result {
    let lease = json!({"metadata": {"name": name, "labels": {marks::PROBE: "true"}}});
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let leases = request(&ApiResource::erase::<Lease>(&()), &client.namespace());
    client.send::<IgnoredAny>(leases.create(&dry_run, lease.to_string().into())).await.map(drop)
}
