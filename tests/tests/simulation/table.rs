//! The objects of one kind, and their history for those who watch them.

use std::{collections::BTreeMap, sync::Arc};

use spread_core::objects::Version;
use spread_shared::cluster::{Event, Page};
use tokio::sync::Notify;

#[derive(Clone)]
pub struct Table<T> {
    pub rows: BTreeMap<String, T>,
    history: Vec<(Version, String, Event<T>)>,
    pub changed: Arc<Notify>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), history: Vec::new(), changed: Arc::default() }
    }
}

impl<T: Clone> Table<T> {
    pub fn put(&mut self, name: &str, version: Version, object: T) {
        self.rows.insert(name.into(), object.clone());
        self.tell(name, version, Event::Applied(object));
    }

    pub fn remove(&mut self, name: &str, version: Version, last: T) {
        self.rows.remove(name);
        self.tell(name, version, Event::Deleted(last));
    }

    pub fn list(&self, version: Version) -> Page<T> {
        Page { items: self.rows.values().cloned().collect(), version, next: None }
    }

    pub fn since(&self, version: Version) -> &[(Version, String, Event<T>)] {
        &self.history[self.history.partition_point(|(at, ..)| *at <= version)..]
    }

    fn tell(&mut self, name: &str, version: Version, event: Event<T>) {
        self.history.push((version, name.into(), event));
        self.changed.notify_waiters();
    }
}
