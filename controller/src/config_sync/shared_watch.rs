//! One watch of a resource for any number of objects, each of which keeps only what it selects.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use futures::{Stream, StreamExt, future::ready};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::PartialObjectMeta;
use parking_lot::{Mutex, RwLock};
use spread_core::objects::Endpoint;
use spread_shared::{
    cache::{Cache, Row, Stored},
    cluster::{Event, Result},
};
use tokio::task::JoinSet;

type Views<T> = Mutex<HashMap<String, Vec<Weak<View<T>>>>>;

#[derive(Default)]
pub struct SharedWatches {
    /// Only their metadata. Those that a ConfigSync names are read whole.
    pub config_maps: SharedWatch<Stored<PartialObjectMeta<ConfigMap>>>,
    pub pods: SharedWatch<Endpoint>,
}

pub struct SharedWatch<T> {
    /// By namespace.
    views: Arc<Views<T>>,
    /// Empty until the first view is asked for.
    watch: Mutex<JoinSet<()>>,
}

/// Some objects of one namespace. They are followed until it is dropped.
pub struct View<T> {
    pub table: RwLock<Cache<T>>,
    selects: Box<dyn Fn(&T) -> bool + Send + Sync>,
    wake: Box<dyn Fn() + Send + Sync>,
    /// Until its own list has arrived, the events that must come after that.
    backlog: Mutex<Option<Vec<Event<T>>>>,
}

impl<T> Default for SharedWatch<T> {
    fn default() -> Self {
        Self { views: Arc::default(), watch: Mutex::default() }
    }
}

impl<T: Row + Clone + Sync> SharedWatch<T> {
    /// `watch` is polled only if it is the first. `list` has the objects that `selects` does.
    pub async fn view(
        &self,
        watch: impl Stream<Item = Event<T>> + Send + 'static,
        (namespace, selects): (&str, impl Fn(&T) -> bool + Send + Sync + 'static),
        list: impl Future<Output = Result<Vec<T>>>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Arc<View<T>>> {
        let (selects, backlog) = (Box::new(selects), Mutex::new(Some(Vec::new())));
        let view =
            Arc::new(View { table: RwLock::default(), selects, wake: Box::new(wake), backlog });
        self.views.lock().entry(namespace.into()).or_default().push(Arc::downgrade(&view));
        self.start(watch);
        let listed = list.await?.into_iter().map(Event::Applied);
        let mut backlog = view.backlog.lock();
        for event in listed.chain(backlog.take().into_iter().flatten()) {
            view.table.write().apply(event);
        }
        drop(backlog);
        Ok(view)
    }

    fn start(&self, watch: impl Stream<Item = Event<T>> + Send + 'static) {
        let (mut task, views) = (self.watch.lock(), self.views.clone());
        if task.is_empty() {
            task.spawn(watch.for_each(move |event| {
                tell(&views, &event);
                ready(())
            }));
        }
    }
}

fn tell<T: Row + Clone>(views: &Views<T>, event: &Event<T>) {
    let mut views = views.lock();
    let tell_all = |views: &mut Vec<Weak<View<T>>>| {
        views.retain(|view| view.upgrade().inspect(|view| view.take(event)).is_some());
        !views.is_empty()
    };
    match event {
        Event::Applied(object) | Event::Deleted(object) => {
            views.get_mut(&object.id().namespace).map(tell_all);
        }
        Event::ListStarted | Event::ListEnded => views.retain(|_, views| tell_all(views)),
    }
}

impl<T: Row + Clone> View<T> {
    /// Call it before a request, and give the answer to the function that it returns.
    pub fn learner(&self) -> impl Fn(&T) {
        let asked = self.table.read().epoch();
        move |object| {
            if (self.selects)(object) {
                self.table.write().learn(object.clone(), asked);
            }
        }
    }

    fn take(&self, event: &Event<T>) {
        let mut backlog = self.backlog.lock();
        let event = match event {
            Event::Applied(object) if (self.selects)(object) => event.clone(),
            Event::Applied(object) | Event::Deleted(object) => {
                // The watch may be behind our own list, which had a later state of it.
                let table = self.table.read();
                let known = table.get(object.id());
                if backlog.is_none() && known.is_none_or(|known| known.version() > object.version())
                {
                    return;
                }
                Event::Deleted(object.clone())
            }
            Event::ListStarted | Event::ListEnded => event.clone(),
        };
        match &mut *backlog {
            Some(backlog) => backlog.push(event),
            None if self.table.write().apply(event).is_empty() => {}
            None => (self.wake)(),
        }
    }
}
