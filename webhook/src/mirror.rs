//! The objects of a cluster-scoped kind, watched from when they are first needed.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use spread_shared::cluster::Event;
use tokio::{sync::watch, time::timeout};

/// By name.
type Known<T> = BTreeMap<String, Arc<T>>;
type Name<T> = fn(&T) -> &str;

pub struct Mirror<T> {
    name: Name<T>,
    known: OnceLock<watch::Receiver<Option<Known<T>>>>,
}

impl<T: Send + Sync + 'static> Mirror<T> {
    pub fn new(name: Name<T>) -> Self {
        Self { name, known: OnceLock::new() }
    }

    /// None, if they have not been listed within `patience`. `watch` is called the first time only.
    pub async fn all(
        &self,
        patience: Duration,
        watch: impl FnOnce() -> BoxStream<'static, Event<T>>,
    ) -> Vec<Arc<T>> {
        let mut known = self.start(watch).clone();
        let Ok(Ok(known)) = timeout(patience, known.wait_for(Option::is_some)).await else {
            return Vec::new();
        };
        known.iter().flat_map(Known::values).cloned().collect()
    }

    /// The same, without waiting.
    pub fn known(
        &self,
        watch: impl FnOnce() -> BoxStream<'static, Event<T>>,
    ) -> Option<Vec<Arc<T>>> {
        Some(self.start(watch).borrow().as_ref()?.values().cloned().collect())
    }

    /// Returns at the next change.
    pub async fn changed(&self) {
        if let Some(mut known) = self.known.get().cloned() {
            known.mark_unchanged();
            if known.changed().await.is_ok() {
                return;
            }
        }
        std::future::pending().await
    }

    fn start(
        &self,
        watch: impl FnOnce() -> BoxStream<'static, Event<T>>,
    ) -> &watch::Receiver<Option<Known<T>>> {
        self.known.get_or_init(|| {
            let (sender, receiver) = watch::channel(None);
            tokio::spawn(follow(watch(), self.name, sender));
            receiver
        })
    }
}

async fn follow<T>(
    mut events: BoxStream<'static, Event<T>>,
    name: Name<T>,
    known: watch::Sender<Option<Known<T>>>,
) {
    // The last list serves until the next is complete.
    let mut listing = None;
    while let Some(event) = events.next().await {
        known.send_modify(|known| match (event, listing.as_mut().or(known.as_mut())) {
            (Event::ListStarted, _) => listing = Some(Known::new()),
            (Event::ListEnded, _) => *known = listing.take(),
            (Event::Applied(object), Some(all)) => {
                drop(all.insert(name(&object).into(), Arc::new(object)))
            }
            (Event::Deleted(object), Some(all)) => drop(all.remove(name(&object))),
            (_, None) => {}
        });
    }
}
