//! The real cluster.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::{self as core, ObjectReference};
use kube::{
    api::{
        ApiResource, DeleteParams, EvictParams, GetParams, Patch, PatchParams, PostParams,
        Preconditions, PropagationPolicy,
    },
    core::Request,
    runtime::events::{self, EventType, Recorder},
};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use spread_core::{
    api::{WorkloadSpread, WorkloadSpreadStatus, marks},
    event::Event,
    hook,
    objects::{AllowList, Claim, Id, Kind, Object, Pod, RuntimeClass, Target, Version, Workload},
    placement::PodChange,
    spread::{Spread, stable_hash},
};
use spread_shared::cluster::{self, Client, Cluster, Error, Page, Query, Result};
use tokio::sync::mpsc;

use super::{Actions, Change, Resources, Write, http::Peer, watches};
use crate::lease::Term;

/// Beyond this many unsent events, further ones are only logged.
const EVENT_BACKLOG: usize = 256;

pub struct Live {
    client: Client,
    term: Term,
    events: mpsc::Sender<(ObjectReference, events::Event)>,
    /// Whether the last probe reached the webhook.
    is_reached: Mutex<Option<bool>>,
}

impl Live {
    pub fn new(client: Client, term: Term) -> Self {
        let recorder = Recorder::new(client.kube().clone(), "workloadspread-controller".into());
        let (events, mut backlog) =
            mpsc::channel::<(ObjectReference, events::Event)>(EVENT_BACKLOG);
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

    /// The client for a write. A former leader's cache may be older than the present one's.
    fn leader(&self) -> Result<&Client> {
        let leader = self.term.is_running().then_some(&self.client);
        leader.ok_or_else(|| Error::Refused("no longer the leader".into()))
    }
}

impl Cluster for Live {
    fn allow_list(&self) -> Arc<AllowList> {
        self.client.allow_list()
    }

    async fn spread(&self, id: &Id) -> Result<Option<Spread>> {
        self.client.spread(id).await
    }

    async fn write_status(&self, base: &Spread, status: &WorkloadSpreadStatus) -> Result<Spread> {
        self.leader()?.write_status(base, status).await
    }

    async fn workload(&self, namespace: &str, target: &Target) -> Result<Option<Workload>> {
        self.client.workload(namespace, target).await
    }

    async fn claims(&self, namespace: &str, names: &BTreeSet<String>) -> Result<Vec<Claim>> {
        self.client.claims(namespace, names).await
    }

    async fn runtime_classes(&self, names: &BTreeSet<String>) -> Result<Vec<RuntimeClass>> {
        self.client.runtime_classes(names).await
    }

    async fn pods(&self, of: &Workload) -> Result<Vec<Pod>> {
        self.client.pods(of).await
    }
}

impl Actions for Live {
    async fn pods_in(&self, namespace: &str) -> Result<Page<Pod>> {
        self.client.whole_list(&super::pods(namespace)).await
    }

    async fn workloads_in(&self, kind: &Kind, namespace: &str) -> Result<Page<Workload>> {
        let resource = kind.resource().ok_or(Error::NotFound)?;
        self.client.whole_list(&Query::new(resource, namespace)).await
    }

    fn watch(&self, kind: &Kind) -> BoxStream<'static, Change> {
        watches::on_demand(self.client.clone(), kind.clone())
    }

    async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>> {
        self.client.target(namespace, target).await
    }

    async fn pod_manifest(&self, pod: &Pod) -> Result<Option<Value>> {
        self.client.get(&Client::pod_resource(), &pod.id).await
    }

    async fn change_pod(&self, pod: &Pod, change: &PodChange) -> Result<Pod> {
        self.leader()?.patch(&Client::pod_resource(), &pod.id, &change.patch(pod)).await
    }

    async fn delete_pod(&self, pod: &Pod) -> Result {
        let unchanged = Preconditions {
            uid: Some(pod.uid.clone()),
            resource_version: Some(pod.version.to_string()),
        };
        self.leader()?.delete(&Client::pod_resource(), &pod.id, unchanged).await
    }

    async fn try_pod(&self, namespace: &str, pod: &Value) -> Result {
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let pods = cluster::request(&Client::pod_resource(), namespace);
        self.client
            .send::<IgnoredAny>(pods.create(&dry_run, pod.to_string().into()))
            .await
            .map(drop)
    }

    async fn probe_webhook(&self, _: &Spread) -> Option<bool> {
        *self.is_reached.lock()
    }

    async fn failed_creates(&self, owner: &Workload) -> Result<Vec<Value>> {
        let fields = format!("involvedObject.uid={},reason=FailedCreate", owner.uid);
        self.client
            .select(&Query::all::<core::Event>(&owner.id.namespace).with_fields(fields))
            .await
    }

    async fn nudge(&self, kind: &Kind, workload: &Workload) -> Result {
        let patch = json!({"metadata": {"annotations": {marks::RETRY: self.now().to_string()}}});
        let served = self.client.served(kind).await?.ok_or(Error::NotFound)?;
        self.leader()?.patch::<IgnoredAny>(&served.resource, &workload.id, &patch).await.map(drop)
    }

    fn publish(&self, spread: &Spread, event: Event) {
        self.record(&Query::one::<WorkloadSpread>(&spread.id), &spread.uid, event);
    }
}

impl Resources for Live {
    fn follow<T: Object>(&self, query: &Query) -> BoxStream<'static, cluster::Event<T>> {
        self.client.follow(query).boxed()
    }

    async fn get<T: DeserializeOwned>(&self, query: &Query) -> Result<Option<T>> {
        let get = if query.is_metadata { Request::get_metadata } else { Request::get };
        let request = get(&query.request(), &query.id.name, &GetParams::default());
        Error::optional(self.client.send(request).await)
    }

    async fn list<T: DeserializeOwned + Send>(&self, query: &Query) -> Result<Vec<T>> {
        self.client.select(query).await
    }

    async fn write(&self, query: &Query, write: Write) -> Result<Value> {
        let (client, Query { resource, id, .. }) = (self.leader()?, query);
        let (request, name, post) = (query.request(), &id.name, PostParams::default());
        let only = |uid, version: Option<Version>| {
            DeleteParams::background().preconditions(Preconditions {
                uid,
                resource_version: version.map(|version| version.to_string()),
            })
        };
        let request = match write {
            Write::Create(object) => request.create(&post, object.to_string().into()),
            Write::Replace(object) => request.replace(name, &post, object.to_string().into()),
            Write::Patch(patch) => return client.patch(resource, id, &patch).await,
            Write::Managed { patch, manager, dry_run } => {
                let force = matches!(patch, Patch::Apply(_));
                let params = PatchParams { force, dry_run, ..PatchParams::apply(manager) };
                request.patch(name, &params, &patch)
            }
            Write::Status(status, version) => {
                let metadata = json!({"name": name, "resourceVersion": version.to_string()});
                let ApiResource { api_version, kind, .. } = resource;
                let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "status": status});
                request.replace_subresource("status", name, &post, object.to_string().into())
            }
            Write::Scale(replicas, version) => {
                let metadata = json!({"resourceVersion": version.to_string()});
                let patch =
                    Patch::Merge(json!({"metadata": metadata, "spec": {"replicas": replicas}}));
                request.patch_subresource("scale", name, &PatchParams::default(), &patch)
            }
            Write::Delete(uid) => request.delete(name, &only(uid, None)),
            Write::Orphan(version) => {
                let propagation_policy = Some(PropagationPolicy::Orphan);
                request
                    .delete(name, &DeleteParams { propagation_policy, ..only(None, Some(version)) })
            }
            Write::Evict { uid, dry_run } => {
                let (delete_options, post_options) =
                    (Some(only(Some(uid), None)), PostParams { dry_run, ..post });
                request.evict(name, &EvictParams { delete_options, post_options })
            }
        };
        client.send(request).await
    }

    async fn call(&self, peer: &Peer, request: &hook::Request) -> Result<(u16, String), String> {
        // A former leader's call could cross its successor's.
        self.leader().map_err(|error| error.to_string())?;
        peer.send(request).await
    }

    async fn exec(&self, pod: &Id, command: &hook::Command) -> Result<(i32, String), String> {
        let client = self.leader().map_err(|error| error.to_string())?;
        super::exec::run(client.kube(), pod, command).await
    }

    async fn judge(
        &self,
        hook: u64,
        expectation: &hook::Expectation,
        code: i32,
        reply: String,
    ) -> hook::Judgement {
        match expectation.has_patterns() {
            true => super::matching::judge(hook, expectation.clone(), code, reply).await,
            false => expectation.judge(code, &reply),
        }
    }

    fn record(&self, Query { resource, id, .. }: &Query, uid: &str, event: Event) {
        // Not the message, which can quote the API server and so a pod.
        tracing::info!(kind = resource.kind, object = %id, reason = event.reason, "recording an event");
        let reference = ObjectReference {
            api_version: Some(resource.api_version.clone()),
            kind: Some(resource.kind.clone()),
            namespace: Some(id.namespace.clone()).filter(|namespace| !namespace.is_empty()),
            name: Some(id.name.clone()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        };
        // The recorder folds events with one reason and action into a series that keeps the first
        // event. An action of its own keeps each distinct message.
        let event = events::Event {
            type_: if event.warning { EventType::Warning } else { EventType::Normal },
            reason: event.reason.into(),
            action: format!("Reconcile-{:08x}", stable_hash(&event.message) as u32),
            note: Some(event.message),
            secondary: None,
        };
        let _ = self.events.try_send((reference, event));
    }
}
