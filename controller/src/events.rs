//! Recording Kubernetes events, without ever making a reconcile wait for that.

use futures::future::join_all;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    core::ApiResource,
    runtime::events::{self, EventType, Recorder},
};
use prometheus_client::metrics::counter::Counter;
use spread_core::{
    event::{Event, REPORTER},
    messages,
    objects::{Id, Owner},
    spread::stable_hash,
};
use spread_shared::cluster::{Client, Query};
use tokio::sync::mpsc;

/// While this many events are unsent, further ones are dropped. A new policy raises an event for each
/// workload, faster than they are sent.
const BACKLOG: usize = 4096;

pub struct Events {
    backlog: mpsc::Sender<Unsent>,
    /// Counts the events that found the backlog full, or that the API server did not take.
    dropped: Counter,
}

struct Unsent {
    event: Event,
    about: ObjectReference,
    /// The workload that gets a copy. It is in the same namespace.
    workload: Option<Owner>,
}

impl Events {
    pub fn start(client: &Client, dropped: Counter) -> Self {
        let recorder = Recorder::new(client.kube().clone(), REPORTER.into());
        let (backlog, mut unsent) = mpsc::channel::<Unsent>(BACKLOG);
        let (client, refused) = (client.clone(), dropped.clone());
        tokio::spawn(async move {
            while let Some(next) = unsent.recv().await {
                refused.inc_by(next.send(&client, &recorder).await);
            }
        });
        Self { backlog, dropped }
    }

    /// Records an event about the object that the query names, which has this UID.
    pub fn record(&self, query: &Query, uid: &str, event: Event) {
        self.record_with_workload(query, uid, None, event);
    }

    /// Also records the event on the object's workload, where `kubectl describe` shows it to the
    /// workload's team. Each of the two events has the other's object as its `related`.
    pub fn record_with_workload(
        &self,
        Query { resource, id, .. }: &Query,
        uid: &str,
        workload: Option<Owner>,
        event: Event,
    ) {
        let (reason, note) = (event.reason, messages::without_quoted_object(&event.message));
        tracing::info!(kind = resource.kind, object = %id, reason, note, "recording an event");
        let about = reference(resource, id, uid);
        if self.backlog.try_send(Unsent { event, about, workload }).is_err() {
            self.dropped.inc();
        }
    }
}

impl Unsent {
    /// Returns how many events the API server did not take.
    async fn send(self, client: &Client, recorder: &Recorder) -> u64 {
        let (Self { event, about, .. }, workload) = (&self, self.workload(client).await);
        // Both are sent at once, so that the copies do not make the backlog drain more slowly.
        let mut both = vec![publish(recorder, event, about, workload.as_ref())];
        if let Some(workload) = &workload {
            both.push(publish(recorder, event, workload, Some(about)));
        }
        join_all(both).await.into_iter().map(|is_taken| u64::from(!is_taken)).sum()
    }

    async fn workload(&self, client: &Client) -> Option<ObjectReference> {
        let Owner { target, uid } = self.workload.as_ref()?;
        let served = client.served(&target.kind).await.ok()??;
        let id = Id::new(self.about.namespace.as_deref()?, &target.name);
        Some(reference(&served.resource, &id, uid))
    }
}

/// Returns whether the API server took the event.
async fn publish(
    recorder: &Recorder,
    event: &Event,
    about: &ObjectReference,
    related: Option<&ObjectReference>,
) -> bool {
    // The recorder folds events with one reason and action into a series that keeps only the first
    // message. So each distinct message gets an action of its own.
    let event = events::Event {
        type_: if event.warning { EventType::Warning } else { EventType::Normal },
        reason: event.reason.into(),
        action: format!("Reconcile-{:08x}", stable_hash(&event.message) as u32),
        note: Some(event.message.clone()),
        secondary: related.cloned(),
    };
    let published = recorder.publish(&event, about).await;
    if let Err(error) = &published {
        tracing::warn!(%error, reason = event.reason, "cannot record an event");
    }
    published.is_ok()
}

fn reference(resource: &ApiResource, id: &Id, uid: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some(resource.api_version.clone()),
        kind: Some(resource.kind.clone()),
        namespace: Some(id.namespace.clone()).filter(|namespace| !namespace.is_empty()),
        name: Some(id.name.clone()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, time::Duration};

    use kube::client::Body;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn every_event_that_is_not_recorded_is_counted() {
        let refuse = tower::service_fn(async |_| {
            Ok::<_, Infallible>(http::Response::builder().status(403).body(Body::empty()).unwrap())
        });
        let dropped = Counter::default();
        let events = Events::start(&kube::Client::new(refuse, "ns").into(), dropped.clone());
        for _ in 0..BACKLOG + 3 {
            events.record(
                &Query::pods("ns").named("web"),
                "uid",
                Event::normal("Moved", String::new()),
            );
        }
        assert_eq!(dropped.get(), 3);
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(dropped.get(), BACKLOG as u64 + 3);
    }
}
