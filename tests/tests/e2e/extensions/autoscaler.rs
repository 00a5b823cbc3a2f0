//! A stand-in for a node autoscaler. It adds a node to a namespace's reserved pool only for a pending pod.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures::StreamExt;
use http::Method;
use serde_json::json;
use spread_core::objects::Pod;
use spread_shared::cluster::{Client, Event, Query};
use spread_tests::{Namespace, RUNTIME, sandbox::node};
use tokio::task::JoinSet;

pub struct Autoscaler {
    added: Arc<AtomicUsize>,
    _task: JoinSet<()>,
}

impl Autoscaler {
    /// Each node holds `room` pods, and the pool has `most` nodes at most.
    pub fn start(ns: &Namespace<'_>, room: usize, most: usize) -> Self {
        let (api, pool, added) = (ns.api.clone(), ns.name.clone(), Arc::<AtomicUsize>::default());
        let (client, count, mut task) =
            (Client::from(api.0.clone()), added.clone(), JoinSet::new());
        let mut events = client.try_watch::<Pod>(&Query::pods(&pool));
        let run = async move {
            // The pods of subset `a` by UID, each with whether the scheduler has turned it down.
            let mut pods = std::collections::HashMap::new();
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Applied(pod)) if pod.subset_in("web") == Some("a") => {
                        pods.insert(pod.uid.clone(), pod.is_unschedulable())
                    }
                    Ok(Event::Deleted(pod)) => pods.remove(&pod.uid),
                    _ => None,
                };
                let nodes = count.load(Ordering::Relaxed);
                if pods.values().any(|waits| *waits) && pods.len() > nodes * room && nodes < most {
                    let taints = json!([{"key": "reserved", "effect": "NoSchedule"}]);
                    let mut node =
                        node(&format!("{pool}-{nodes}"), json!({"reserved": pool}), taints);
                    node["status"]["allocatable"]["pods"] = json!(room.to_string());
                    count.fetch_add(1, Ordering::Relaxed);
                    api.send(Method::POST, "/api/v1/nodes", Some(&node)).await.unwrap();
                }
            }
        };
        task.spawn_on(run, RUNTIME.handle());
        Self { added, _task: task }
    }

    pub fn nodes(&self) -> usize {
        self.added.load(Ordering::Relaxed)
    }
}
