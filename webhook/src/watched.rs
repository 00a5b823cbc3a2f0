//! The cache of a cluster-scoped kind, whose watch starts when its objects are first needed.

use std::{
    future::ready,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::StreamExt;
use spread_shared::{
    cache::{Cache, Row},
    cluster::{Client, Query},
};
use tokio::{sync::watch, time::timeout};

pub struct Watched<T> {
    client: Client,
    query: Query,
    cache: OnceLock<watch::Receiver<Cache<T>>>,
}

impl<T: Row + Sync> Watched<T> {
    pub fn new(client: &Client, query: Query) -> Self {
        Self { client: client.clone(), query, cache: OnceLock::new() }
    }

    /// The objects, or none if their first list has not ended within `patience`.
    pub async fn all(&self, patience: Duration) -> Vec<Arc<T>> {
        drop(timeout(patience, self.start().clone().wait_for(Cache::is_synced)).await);
        self.known().unwrap_or_default()
    }

    /// The objects, if their first list has ended.
    pub fn known(&self) -> Option<Vec<Arc<T>>> {
        let cache = self.start().borrow();
        cache.is_synced().then(|| cache.all().cloned().collect())
    }

    /// Returns at the next watch event. It does not start the watch.
    pub async fn changed(&self) {
        if let Some(mut cache) = self.cache.get().cloned() {
            cache.mark_unchanged();
            if cache.changed().await.is_ok() {
                return;
            }
        }
        std::future::pending().await
    }

    fn start(&self) -> &watch::Receiver<Cache<T>> {
        self.cache.get_or_init(|| {
            let (sender, receiver) = watch::channel(Cache::default());
            tokio::spawn(self.client.watch(&self.query).for_each(move |event| {
                sender.send_modify(|cache| drop(cache.apply(event)));
                ready(())
            }));
            receiver
        })
    }
}
