//! The objects of a cluster-scoped kind, watched from the first pod on that needs them.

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
        let start = || {
            let (sender, receiver) = watch::channel(None);
            tokio::spawn(follow(watch(), self.name, sender));
            receiver
        };
        let mut known = self.known.get_or_init(start).clone();
        let Ok(Ok(known)) = timeout(patience, known.wait_for(Option::is_some)).await else {
            return Vec::new();
        };
        known.iter().flat_map(Known::values).cloned().collect()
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
