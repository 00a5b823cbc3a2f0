//! The real cluster.

use std::{collections::BTreeSet, sync::Arc};

use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{self as core, ObjectReference};
use kube::{
    api::{ApiResource, Preconditions},
    runtime::events::{Event, EventType, Recorder},
};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use spread_core::{
    api::{WorkloadSpreadStatus, marks},
    objects::{AllowList, Claim, Id, Kind, Pod, RuntimeClass, Target, Workload},
    spread::Spread,
};
use spread_shared::cluster::{Client, Cluster, Error};
use tokio::sync::mpsc;

use crate::{Actions, Change, Note, PodChange, lease::Term, watches};

/// Events are a courtesy: beyond this many unsent ones they are only logged.
const EVENT_BACKLOG: usize = 256;

pub struct Live {
    client: Client,
    term: Term,
    events: mpsc::Sender<(ObjectReference, Event)>,
    /// Whether the last probe reached the webhook.
    is_reached: Mutex<Option<bool>>,
}

impl Live {
    pub fn new(client: Client, term: Term) -> Self {
        let recorder = Recorder::new(client.kube().clone(), "workloadspread-controller".into());
        let (events, mut backlog) = mpsc::channel::<(ObjectReference, Event)>(EVENT_BACKLOG);
        tokio::spawn(async move {
            while let Some((spread, event)) = backlog.recv().await {
                if let Err(error) = recorder.publish(&event, &spread).await {
                    tracing::warn!(%error, reason = event.reason, "cannot record an event");
                }
            }
        });
        Self { client, term, events, is_reached: Mutex::default() }
    }

    pub fn note_probe(&self, is_reached: bool) {
        *self.is_reached.lock() = Some(is_reached);
    }

    pub fn record(&self, resource: &ApiResource, id: &Id, uid: &str, note: Note) {
        // Not the message, which can quote the API server and so a pod.
        tracing::info!(kind = resource.kind, object = %id, reason = note.reason, "recording an event");
        let reference = ObjectReference {
            api_version: Some(resource.api_version.clone()),
            kind: Some(resource.kind.clone()),
            namespace: Some(id.namespace.clone()),
            name: Some(id.name.clone()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        };
        // The recorder folds events with one reason and action into a series that keeps the first
        // note. An action of its own keeps each distinct message.
        let mut hasher = std::hash::DefaultHasher::new();
        std::hash::Hash::hash(&note.message, &mut hasher);
        let event = Event {
            type_: if note.warning { EventType::Warning } else { EventType::Normal },
            reason: note.reason.into(),
            action: format!("Reconcile-{:08x}", std::hash::Hasher::finish(&hasher) as u32),
            note: Some(note.message),
            secondary: None,
        };
        let _ = self.events.try_send((reference, event));
    }

    /// The client for a write. A former leader's cache may be older than the present one's.
    pub fn leader(&self) -> Result<&Client, Error> {
        self.term
            .is_running()
            .then_some(&self.client)
            .ok_or_else(|| Error::Refused("no longer the leader".into()))
    }
}

impl Cluster for Live {
    fn allow_list(&self) -> Arc<AllowList> {
        self.client.allow_list()
    }

    async fn spread(&self, id: &Id) -> Result<Option<Spread>, Error> {
        self.client.spread(id).await
    }

    async fn write_status(
        &self,
        base: &Spread,
        status: &WorkloadSpreadStatus,
    ) -> Result<Spread, Error> {
        self.leader()?.write_status(base, status).await
    }

    async fn workload(&self, namespace: &str, target: &Target) -> Result<Option<Workload>, Error> {
        self.client.workload(namespace, target).await
    }

    async fn claims(&self, namespace: &str, names: &BTreeSet<String>) -> Result<Vec<Claim>, Error> {
        self.client.claims(namespace, names).await
    }

    async fn runtime_classes(&self, names: &BTreeSet<String>) -> Result<Vec<RuntimeClass>, Error> {
        self.client.runtime_classes(names).await
    }

    async fn pods(&self, of: &Workload) -> Result<Vec<Pod>, Error> {
        self.client.pods(of).await
    }
}

impl Actions for Live {
    fn watch(&self, kind: &Kind) -> BoxStream<'static, Change> {
        watches::on_demand(self.client.clone(), kind.clone())
    }

    async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>, Error> {
        self.client.target(namespace, target).await
    }

    async fn pod_manifest(&self, pod: &Pod) -> Result<Option<Value>, Error> {
        self.client.get(&Client::pod_resource(), &pod.id).await
    }

    async fn change_pod(&self, pod: &Pod, change: &PodChange) -> Result<Pod, Error> {
        self.leader()?.patch(&Client::pod_resource(), &pod.id, &change.patch(pod)).await
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<(), Error> {
        let unchanged = Preconditions {
            uid: Some(pod.uid.clone()),
            resource_version: Some(pod.version.to_string()),
        };
        self.leader()?.delete(&Client::pod_resource(), &pod.id, unchanged).await
    }

    async fn probe_webhook(&self, _: &Spread) -> Option<bool> {
        *self.is_reached.lock()
    }

    async fn failed_creates(&self, owner: &Workload) -> Result<Vec<Value>, Error> {
        let fields = format!("involvedObject.uid={},reason=FailedCreate", owner.uid);
        let events = ApiResource::erase::<core::Event>(&());
        self.client.list_by_fields(&events, &owner.id.namespace, &fields).await
    }

    async fn nudge(&self, kind: &Kind, workload: &Workload) -> Result<(), Error> {
        let patch = json!({"metadata": {"annotations": {marks::RETRY: self.now().to_string()}}});
        let served = self.client.served(kind).await?.ok_or(Error::NotFound)?;
        self.leader()?.patch::<IgnoredAny>(&served.resource, &workload.id, &patch).await.map(drop)
    }

    fn publish(&self, spread: &Spread, note: Note) {
        self.record(&Client::spread_resource(), &spread.id, &spread.uid, note);
    }
}
