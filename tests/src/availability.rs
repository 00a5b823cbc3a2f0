//! Watching that no Deployment of a namespace ever reports fewer available pods than it wants.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use parking_lot::Mutex;
use serde_json::Value;
use spread_shared::cluster::{Client, Event, Query};
use tokio::task::JoinSet;

use crate::{Namespace, RUNTIME, eventually_eq};

pub struct Availability {
    /// `None` until the first list has ended.
    dips: Arc<Mutex<Option<Vec<String>>>>,
    _task: JoinSet<()>,
}

impl Availability {
    pub fn watch(ns: &Namespace<'_>) -> Self {
        let client = Client::from(ns.api.0.clone());
        let events = client.watch::<Value>(&Query::all::<Deployment>(&ns.name));
        let (dips, mut task) = (Arc::<Mutex<Option<Vec<String>>>>::default(), JoinSet::new());
        let found = dips.clone();
        let note = move |event: Event<Value>| {
            let mut found = found.lock();
            match event {
                Event::Applied(one)
                    if one["status"]["availableReplicas"].as_u64()
                        < one["spec"]["replicas"].as_u64() =>
                {
                    found
                        .get_or_insert_default()
                        .push(format!("{}: {}", one["metadata"]["name"], one["status"]))
                }
                Event::ListEnded if found.is_none() => *found = Some(Vec::new()),
                _ => {}
            }
            std::future::ready(())
        };
        task.spawn_on(events.for_each(note), RUNTIME.handle());
        eventually_eq("the watch has begun", true, || dips.lock().is_some());
        Self { dips, _task: task }
    }

    #[track_caller]
    pub fn assert_kept(&self) {
        assert_eq!(*self.dips.lock(), Some(Vec::new()));
    }
}
