//! Recording Kubernetes events, without ever making a reconcile wait for that.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{self, EventType, Recorder};
use prometheus_client::metrics::counter::Counter;
use spread_core::{event::Event, spread::stable_hash};
use spread_shared::cluster::{Client, Query};
use tokio::sync::mpsc;

/// While this many events are unsent, further ones are dropped.
const BACKLOG: usize = 256;

pub struct Events {
    backlog: mpsc::Sender<(ObjectReference, events::Event)>,
    /// Counts the events that found the backlog full, or that the API server did not take.
    dropped: Counter,
}

impl Events {
    pub fn start(client: &Client, dropped: Counter) -> Self {
        let recorder = Recorder::new(client.kube().clone(), "workloadspread-controller".into());
        let (backlog, mut unsent) = mpsc::channel::<(ObjectReference, events::Event)>(BACKLOG);
        let refused = dropped.clone();
        tokio::spawn(async move {
            while let Some((about, event)) = unsent.recv().await {
                if let Err(error) = recorder.publish(&event, &about).await {
                    tracing::warn!(%error, reason = event.reason, "cannot record an event");
                    refused.inc();
                }
            }
        });
        Self { backlog, dropped }
    }

    /// Records an event about the object that the query names, which has this UID.
    pub fn record(&self, Query { resource, id, .. }: &Query, uid: &str, event: Event) {
        // The message is not logged, because it can quote the API server and so a pod.
        tracing::info!(kind = resource.kind, object = %id, reason = event.reason, "recording an event");
        let about = ObjectReference {
            api_version: Some(resource.api_version.clone()),
            kind: Some(resource.kind.clone()),
            namespace: Some(id.namespace.clone()).filter(|namespace| !namespace.is_empty()),
            name: Some(id.name.clone()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        };
        // The recorder folds events with one reason and action into a series that keeps only the first
        // message. So each distinct message gets an action of its own.
        let event = events::Event {
            type_: if event.warning { EventType::Warning } else { EventType::Normal },
            reason: event.reason.into(),
            action: format!("Reconcile-{:08x}", stable_hash(&event.message) as u32),
            note: Some(event.message),
            secondary: None,
        };
        if self.backlog.try_send((about, event)).is_err() {
            self.dropped.inc();
        }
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
