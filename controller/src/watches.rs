//! The watches that feed the store.

use std::{future::ready, time::Duration};

use futures::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    api::WorkloadSpread,
    objects::{Id, Kind, Node, Pod, Workload},
    spread::Spread,
};
use spread_shared::cluster::{Client, Error, Event, Query, Result};
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
};

#[derive(Clone, Debug)]
pub enum Change {
    Spread(Event<Spread>),
    Pod(Event<Pod>),
    Workload(Kind, Event<Workload>),
    /// The API server has refused the watch of a kind, so what that watch reported can no longer be
    /// relied on.
    Unreadable(Kind, String),
    Node(Event<Node>),
    AllowList,
    /// The CRD of WorkloadSpreads may have another schema now.
    Crd,
}

/// How soon a CRD or a permission that was missing is noticed.
const RETRY: Duration = Duration::from_secs(3);

/// An API server serves the new schema of a CRD a moment after it has reported the change.
const CRD_GRACE: Duration = Duration::from_secs(5);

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

    // Pods and workloads are watched only once the spreads are listed. The namespaces to keep are known
    // by then, so none needs a list of its own.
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

/// Reports each new spec of the CRD of WorkloadSpreads. The watch starts only once a status `has_pruned`
/// fields, so a cluster with our own CRD never has it.
pub fn crd(
    client: Client,
    mut has_pruned: watch::Receiver<bool>,
) -> impl Stream<Item = Change> + Send {
    let events = async move {
        if has_pruned.wait_for(|has_pruned| *has_pruned).await.is_err() {
            return stream::empty().boxed();
        }
        let id = Id::new("", WorkloadSpread::crd_name());
        client.watch::<Value>(&Query::one::<CustomResourceDefinition>(&id).metadata())
    };
    let mut known = None;
    let delays = events.flatten_stream().filter_map(move |event| {
        let Event::Applied(crd) = event else { return ready(None) };
        let spec = (crd["metadata"]["uid"].clone(), crd["metadata"]["generation"].clone());
        ready(match known.replace(spec.clone()) {
            // The CRD may have been replaced between the pruned write and the start of this watch.
            None => Some(Duration::ZERO),
            Some(before) => (before != spec).then_some(CRD_GRACE),
        })
    });
    delays.then(sleep).map(|()| Change::Crd)
}

/// The watches of a process that serves no spreads. It watches the nodes if it needs them, and reports
/// every other kind as empty.
pub fn without_spreads(client: &Client, needs_nodes: bool) -> BoxStream<'static, Change> {
    let nodes = if needs_nodes {
        client.watch(&Query::nodes()).boxed()
    } else {
        stream::iter([Event::ListEnded]).chain(stream::pending()).boxed()
    };
    let workloads = Kind::BUILT_IN.map(|kind| Change::Workload(kind, Event::ListEnded));
    let others = [Change::Spread(Event::ListEnded), Change::Pod(Event::ListEnded)];
    stream::iter(workloads.into_iter().chain(others)).chain(nodes.map(Change::Node)).boxed()
}

/// Watches a kind whose CRD may come and go. After any failure the kind is discovered and listed again.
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

/// Passes events on until the first failure. Only a refusal is reported. After any other failure the
/// cache is merely stale, as any cache can be.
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
