//! What the reconcilers ask of a cluster. [`live`] is the real one, and the simulation has another.

mod exec;
pub mod http;
pub mod live;
mod matching;
pub mod watches;

use futures::stream::BoxStream;
use kube::api::Patch;
use serde::de::DeserializeOwned;
use serde_json::Value;
use spread_core::{
    event::Event,
    hook,
    objects::{Id, Kind, Node, Object, Pod, Target, Version, Workload},
    placement::PodChange,
    spread::Spread,
};
use spread_shared::cluster::{self, Client, Cluster, Page, Query, Result};

use self::http::Peer;

#[derive(Clone, Debug)]
pub enum Change {
    Spread(cluster::Event<Spread>),
    Pod(cluster::Event<Pod>),
    Workload(Kind, cluster::Event<Workload>),
    /// The watch of a kind has failed, and what it told us no longer holds.
    Unreadable(Kind, String),
    Node(cluster::Event<Node>),
    AllowList,
}

/// What the controller does to a [`Cluster`], beyond writing the ledger.
#[trait_variant::make(Send)]
pub trait Actions: Cluster {
    async fn pods_in(&self, namespace: &str) -> Result<Page<Pod>>;

    /// Of a built-in kind.
    async fn workloads_in(&self, kind: &Kind, namespace: &str) -> Result<Page<Workload>>;

    /// Watches a kind that is not built in. While its CRD is missing, it has no objects.
    fn watch(&self, kind: &Kind) -> BoxStream<'static, Change>;

    async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>>;

    async fn pod_manifest(&self, pod: &Pod) -> Result<Option<Value>>;

    /// Changes this very pod, not a later one of its name, and returns the result.
    async fn change_pod(&self, pod: &Pod, change: &PodChange) -> Result<Pod>;

    /// Deletes a pod, unless it has changed since this version of it.
    async fn delete_pod(&self, pod: &Pod) -> Result;

    /// Creates a pod as a dry run, to learn whether the API server would take it.
    async fn try_pod(&self, namespace: &str, pod: &Value) -> Result;

    /// Whether the API server gets an answer from the webhook. `None` if that cannot be told.
    async fn probe_webhook(&self, spread: &Spread) -> Option<bool>;

    /// The manifests of an owner's `FailedCreate` events.
    fn failed_creates(&self, _owner: &Workload) -> impl Future<Output = Result<Vec<Value>>> + Send {
        std::future::ready(Ok(Vec::new()))
    }

    /// Makes a workload's controller try again now, however long it meant to back off.
    async fn nudge(&self, kind: &Kind, workload: &Workload) -> Result;

    /// Records an event, if that can be done without waiting.
    fn publish(&self, spread: &Spread, event: Event);
}

/// What our own kinds ask of it besides: objects of any resource, and calls to pods.
#[trait_variant::make(Send)]
pub trait Resources: Actions {
    fn follow<T: Object>(&self, query: &Query) -> BoxStream<'static, cluster::Event<T>>;

    async fn get<T: DeserializeOwned>(&self, query: &Query) -> Result<Option<T>>;

    async fn list<T: DeserializeOwned + Send>(&self, query: &Query) -> Result<Vec<T>>;

    /// Returns the API server's answer.
    async fn write(&self, query: &Query, write: Write) -> Result<Value>;

    /// The status and the reply to one step of a hook. An error quotes neither request nor reply.
    async fn call(&self, peer: &Peer, request: &hook::Request) -> Result<(u16, String), String>;

    /// The same for a command: its exit code and its output.
    fn exec(
        &self,
        _pod: &Id,
        _: &hook::Command,
    ) -> impl Future<Output = Result<(i32, String), String>> + Send {
        std::future::ready(Err("this cluster runs no commands".into()))
    }

    /// What the answer to a step means. `hook` is a hash of the hook that the step is of.
    fn judge(
        &self,
        _hook: u64,
        expectation: &hook::Expectation,
        code: i32,
        reply: String,
    ) -> impl Future<Output = hook::Judgement> + Send {
        std::future::ready(expectation.judge(code, &reply))
    }

    /// Records an event, if that can be done without waiting.
    fn record(&self, about: &Query, uid: &str, event: Event);
}

/// A change to one object.
#[derive(Clone, Debug)]
pub enum Write {
    Create(Value),
    /// As of the `resourceVersion` that it has.
    Replace(Value),
    /// A strategic merge patch, or a JSON merge patch for a custom resource.
    Patch(Value),
    /// A server-side apply or a JSON merge patch, in the name of a field manager.
    Managed {
        patch: Patch<Value>,
        manager: &'static str,
        dry_run: bool,
    },
    /// Replaces the status, as of this version.
    Status(Value, Version),
    /// Sets the replicas, as of this version.
    Scale(u64, Version),
    /// With a UID, no later object of its name is deleted.
    Delete(Option<String>),
    /// Deletes it as of this version, and leaves what it owns.
    Orphan(Version),
    /// Of the pod with this UID. A precondition on its version that failed would still use up its budget.
    Evict {
        uid: String,
        dry_run: bool,
    },
}

pub fn pods(namespace: &str) -> Query {
    Query::new(Client::pod_resource(), namespace)
}

pub fn pod(id: &Id) -> Query {
    pods(&id.namespace).named(&id.name)
}
