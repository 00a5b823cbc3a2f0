//! A stand-in for every node's kubelet. It runs nothing: it gives bound pods a loopback address,
//! reports them as ready, and removes the ones that are being deleted.

use std::{
    net::Ipv4Addr,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use futures::StreamExt;
use http::Method;
use serde_json::{Value, json};
use spread_core::objects::{Phase, Pod};
use spread_shared::cluster::{Client, Event, Query};
use tokio::task::JoinSet;

use super::Api;
use crate::RUNTIME;

/// A pod with this label starts, and does not become ready.
pub const UNREADY: &str = "sandbox/unready";

/// These labels hold the seconds that a pod takes to start, and to stop.
pub const START_SECONDS: &str = "sandbox/start-seconds";
pub const STOP_SECONDS: &str = "sandbox/stop-seconds";

pub struct Kubelet {
    _tasks: JoinSet<()>,
}

impl Kubelet {
    /// Without a scheduler no pod is ever bound, so there is nothing to watch.
    pub fn start(api: &Api, scheduler: bool) -> Self {
        let mut tasks = JoinSet::new();
        if scheduler {
            let api = api.clone();
            let events = Client::from(api.0.clone()).watch::<Pod>(&Query::pods(""));
            let run =
                async move { events.for_each_concurrent(16, |event| receive(&api, event)).await };
            tasks.spawn_on(run, RUNTIME.handle());
        }
        Self { _tasks: tasks }
    }
}

async fn receive(api: &Api, event: Event<Pod>) {
    let Event::Applied(pod @ Pod { node: Some(_), .. }) = event else { return };
    let label = if pod.terminating { STOP_SECONDS } else { START_SECONDS };
    let Some(seconds) = pod.labels.get(label).and_then(|text| text.parse().ok()) else {
        return sync(api, pod).await;
    };
    let api = api.clone();
    tokio::spawn(async move {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        sync(&api, pod).await;
    });
}

async fn sync(api: &Api, pod: Pod) {
    let path = format!("/api/v1/namespaces/{}/pods/{}", pod.id.namespace, pod.id.name);
    let (method, path, body) = if pod.terminating {
        (Method::DELETE, path, json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}))
    } else if pod.phase == Phase::Pending {
        // If the pod has changed since, there is another event to come.
        let metadata = json!({"resourceVersion": pod.version.to_string()});
        // `helm uninstall` waits for the Job that cleans up after it.
        let is_sweep =
            pod.labels.get("app.kubernetes.io/component").is_some_and(|it| it == "sweep");
        let status = if is_sweep { json!({"phase": "Succeeded"}) } else { running(&pod) };
        (Method::PATCH, path + "/status", json!({"metadata": metadata, "status": status}))
    } else {
        return;
    };
    while let Err(refusal) = api.send(method.clone(), &path, Some(&body)).await
        && matches!(refusal.code, 0 | 429 | 500..)
    {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn running(pod: &Pod) -> Value {
    // From a random start, so that two runs on one machine hardly meet.
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..1 << 22).into());
    let ip = Ipv4Addr::from(
        u32::from(Ipv4Addr::new(127, 128, 0, 1)) + NEXT.fetch_add(1, Ordering::Relaxed),
    );
    let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
    let ready = if pod.labels.contains_key(UNREADY) { "False" } else { "True" };
    let condition =
        |(type_, status)| json!({"type": type_, "status": status, "lastTransitionTime": now});
    let conditions = [
        ("PodScheduled", "True"),
        ("Initialized", "True"),
        ("ContainersReady", ready),
        ("Ready", ready),
    ]
    .map(condition);
    json!({"phase": "Running", "startTime": now, "conditions": conditions, "podIP": ip, "podIPs": [{"ip": ip}]})
}

pub fn node(name: &str, mut labels: Value, taints: Value) -> Value {
    labels["kubernetes.io/hostname"] = json!(name);
    let room = json!({"cpu": "1000", "memory": "1000Gi", "pods": "20000"});
    json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": taints},
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}
