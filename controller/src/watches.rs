//! The watches that feed the store.

use std::time::Duration;

use futures::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    objects::{Kind, Node, Pod, Workload},
    spread::Spread,
};
use spread_shared::cluster::{Client, Error, Event, Query, Result};
use tokio::{sync::oneshot, time::sleep};

#[derive(Clone, Debug)]
pub enum Change {
    Spread(Event<Spread>),
    Pod(Event<Pod>),
    Workload(Kind, Event<Workload>),
    /// The watch of a kind has failed, and what it told us no longer holds.
    Unreadable(Kind, String),
    Node(Event<Node>),
    AllowList,
}

/// How soon a CRD that was missing, or a permission, is noticed.
const RETRY: Duration = Duration::from_secs(3);

/// Everything that is always watched. Returns once the allow-list is known.
pub async fn permanent(client: &Client) -> impl Stream<Item = Change> + Send + use<> {
    let mut allow_list = client.follow_allow_list().map(|()| Change::AllowList).boxed();
    allow_list.next().await;
    let workloads = Kind::BUILT_IN.into_iter().filter_map(|kind| {
        let events = client.watch(&Query::new(kind.resource()?, ""));
        Some(events.map(move |event| Change::Workload(kind.clone(), event)).boxed())
    });
    let pods = client.watch(&Query::pods("")).map(Change::Pod).boxed();
    let namespaced = stream::select_all(workloads.chain([pods]));

    // The spreads say which namespaces to keep, and so spare each of them a list of its own.
    let (listed, is_listed) = oneshot::channel();
    let mut listed = Some(listed);
    let spreads = client.watch(&Query::spreads("")).inspect(move |event| {
        listed.take_if(|_| matches!(event, Event::ListEnded)).map(|listed| listed.send(()));
    });
    stream::select_all([
        allow_list,
        spreads.map(Change::Spread).boxed(),
        is_listed.map(|_| namespaced).flatten_stream().boxed(),
        client.watch(&Query::nodes()).map(Change::Node).boxed(),
    ])
}

/// For a process that serves no spreads: the nodes if it needs them, and nothing of any other kind.
pub fn without_spreads(client: &Client, needs_nodes: bool) -> BoxStream<'static, Change> {
    let nodes = match needs_nodes {
        true => client.watch(&Query::nodes()).boxed(),
        false => stream::iter([Event::ListEnded]).chain(stream::pending()).boxed(),
    };
    let workloads = Kind::BUILT_IN.map(|kind| Change::Workload(kind, Event::ListEnded));
    let others = [Change::Spread(Event::ListEnded), Change::Pod(Event::ListEnded)];
    stream::iter(workloads.into_iter().chain(others)).chain(nodes.map(Change::Node)).boxed()
}

/// A kind whose CRD may come and go. After any failure it is discovered and listed again.
pub fn on_demand(client: Client, kind: Kind) -> BoxStream<'static, Change> {
    let attempts = stream::unfold(Duration::ZERO, move |pause| {
        let (client, kind) = (client.clone(), kind.clone());
        async move {
            sleep(pause).await;
            Some((until_failure(attempt(client, kind.clone()).await, kind), RETRY))
        }
    });
    attempts.flatten().boxed()
}

type Attempt = BoxStream<'static, Result<Event<Workload>>>;

async fn attempt(client: Client, kind: Kind) -> Attempt {
    match client.served(&kind).await {
        Ok(Some(served)) => {
            let events = client.try_watch(&Query::new(served.resource, ""));
            events.then(move |event| interpret(client.clone(), kind.clone(), event)).boxed()
        }
        Ok(None) => stream::iter([Ok(Event::ListStarted), Ok(Event::ListEnded)]).boxed(),
        Err(error) => stream::iter([Err(error)]).boxed(),
    }
}

async fn interpret(
    client: Client,
    kind: Kind,
    event: Result<Event<Value>>,
) -> Result<Event<Workload>> {
    Ok(match event? {
        Event::ListStarted => Event::ListStarted,
        Event::Applied(manifest) => Event::Applied(client.interpret(&kind, &manifest).await?),
        Event::Deleted(manifest) => {
            Event::Deleted(Workload::deserialize(&manifest).unwrap_or_default())
        }
        Event::ListEnded => Event::ListEnded,
    })
}

/// Only a refusal is reported. Through other failures the cache is merely stale, as any can be.
fn until_failure(events: Attempt, kind: Kind) -> impl Stream<Item = Change> {
    stream::unfold(Some((events, kind)), |state| async move {
        let (mut events, kind) = state?;
        match events.next().await? {
            Ok(event) => Some((Change::Workload(kind.clone(), event), Some((events, kind)))),
            Err(Error::Refused(why)) => Some((Change::Unreadable(kind, why), None)),
            Err(error) => {
                tracing::warn!(%kind, %error, "watch failed; retrying");
                None
            }
        }
    })
}
