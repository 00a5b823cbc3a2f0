//! One watch of a resource for all ConfigSyncs. Each has a [`View`] that keeps only what it
//! selects.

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
    /// Only the metadata is watched. A ConfigMap that a ConfigSync names is read whole when it
    /// changes.
    pub config_maps: SharedWatch<Stored<PartialObjectMeta<ConfigMap>>>,
    pub pods: SharedWatch<Endpoint>,
}

pub struct SharedWatch<T> {
    /// The views of each namespace.
    views: Arc<Views<T>>,
    /// The task that runs the watch. The set is empty until the first view is asked for.
    watch: Mutex<JoinSet<()>>,
}

/// The objects of one namespace that one ConfigSync selects. They are followed until it is dropped.
pub struct View<T> {
    pub cache: RwLock<Cache<T>>,
    selects: Box<dyn Fn(&T) -> bool + Send + Sync>,
    wake: Box<dyn Fn() + Send + Sync>,
    /// The events that arrive while the view's own list is under way. They are applied after that
    /// list, which could otherwise bring back an object that was deleted meanwhile.
    ///
    /// [`Cache::begin_list`] has such a backlog too, but it waits for the end of the watch's list. A
    /// view that joins a running watch never sees that end, and the first view must not wait for it.
    backlog: Mutex<Option<Vec<Event<T>>>>,
}

impl<T> Default for SharedWatch<T> {
    fn default() -> Self {
        Self { views: Arc::default(), watch: Mutex::default() }
    }
}

impl<T: Row + Clone + Sync> SharedWatch<T> {
    /// Fills a new view from `list`, which must return the objects that the view selects, and keeps it
    /// up to date from then on. Only the first view's `watch` is ever polled.
    pub async fn follow(
        &self,
        namespace: &str,
        view: View<T>,
        watch: impl Stream<Item = Event<T>> + Send + 'static,
        list: impl Future<Output = Result<Vec<T>>>,
    ) -> Result<Arc<View<T>>> {
        let view = Arc::new(view);
        self.views.lock().entry(namespace.into()).or_default().push(Arc::downgrade(&view));
        self.start(watch);
        view.fill(list.await?);
        Ok(view)
    }

    fn start(&self, watch: impl Stream<Item = Event<T>> + Send + 'static) {
        let (mut task, views) = (self.watch.lock(), self.views.clone());
        if task.is_empty() {
            task.spawn(watch.for_each(move |event| {
                dispatch(&views, &event);
                ready(())
            }));
        }
    }
}

/// Gives an event to the views that it concerns, and forgets the views that have been dropped.
fn dispatch<T: Row + Clone>(views: &Views<T>, event: &Event<T>) {
    let mut views = views.lock();
    let apply_to_all = |views: &mut Vec<Weak<View<T>>>| {
        views.retain(|view| view.upgrade().inspect(|view| view.apply(event)).is_some());
    };
    match event {
        Event::Applied(object) | Event::Deleted(object) => {
            if let Some(views) = views.get_mut(&object.id().namespace) {
                apply_to_all(views);
            }
        }
        Event::ListStarted | Event::ListEnded => {
            views.values_mut().for_each(apply_to_all);
            views.retain(|_, views| !views.is_empty());
        }
    }
}

impl<T: Row + Clone> View<T> {
    /// `wake` is called whenever a selected object changes.
    pub fn new(
        selects: impl Fn(&T) -> bool + Send + Sync + 'static,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self {
            cache: RwLock::default(),
            selects: Box::new(selects),
            wake: Box::new(wake),
            backlog: Mutex::new(Some(Vec::new())),
        }
    }

    /// Call this before a request, and give the answer to the function that it returns.
    pub fn learner(&self) -> impl Fn(&T) {
        let asked = self.cache.read().epoch();
        move |object| {
            if (self.selects)(object) {
                self.cache.write().learn(object.clone(), asked);
            }
        }
    }

    fn fill(&self, listed: Vec<T>) {
        let mut backlog = self.backlog.lock();
        let mut cache = self.cache.write();
        for event in
            listed.into_iter().map(Event::Applied).chain(backlog.take().unwrap_or_default())
        {
            cache.apply(event);
        }
    }

    fn apply(&self, event: &Event<T>) {
        let mut backlog = self.backlog.lock();
        let event = match event {
            Event::Applied(object) if (self.selects)(object) => event.clone(),
            // To the view, an object that it does not select is deleted. Most such objects were never
            // in the view, and are not worth a copy.
            Event::Applied(object) | Event::Deleted(object) => {
                if backlog.is_none() && self.cache.read().get(object.id()).is_none() {
                    return;
                }
                Event::Deleted(object.clone())
            }
            Event::ListStarted | Event::ListEnded => event.clone(),
        };
        if let Some(backlog) = &mut *backlog {
            backlog.push(event);
        } else if !self.cache.write().apply(event).is_empty() {
            (self.wake)();
        }
    }
}
