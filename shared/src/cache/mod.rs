//! The one cache, which holds the objects of one kind as a watch reports them.
//!
//! An object's type decides how much of it is kept, and its [`Row`] whether it is kept at all.
//!
//! A cache never moves backwards, which the ledger depends on. A late watch event does not undo a
//! write of ours, and a slow answer does not bring back an object that the watch has seen deleted.
//! Only a new list overrules what is known, because etcd may have been restored from a backup.
//!
//! The reflector of kube 5.3 has no index, cannot take the answer to a write, and holds every object
//! twice while it lists.

mod rows;
mod spreads;
mod stored;
mod table;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use spread_core::objects::{Id, Version};

use self::table::{Seen, Table};
use crate::cluster::{Event, Page};

pub use self::{
    rows::{Row, family},
    spreads::{CachedCluster, SpreadCache},
    stored::Stored,
};

pub struct Cache<T> {
    table: Table<T>,
    epoch: Epoch,
    /// Whether a list has ever ended.
    is_synced: bool,
    /// The watch has reported every change up to this version.
    watched: Version,
    /// The namespaces that are kept, or `None` to keep all.
    namespaces: Option<HashMap<String, Fill<T>>>,
}

/// A stretch of time in which no list has begun or ended.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Epoch {
    /// How many lists have begun.
    lists: u32,
    is_listing: bool,
}

/// How an object changed. Either side is `None` if the object did not or does not exist.
pub struct Diff<T> {
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

/// How far a namespace that has come into use is filled.
enum Fill<T> {
    Empty,
    /// A list of this namespace alone is under way. These events may have to be applied after it.
    Listing(Vec<Event<T>>),
    /// The list of the watch is bringing its objects.
    Filling,
    /// It was listed at this version, so the watch's events up to there are old news.
    Full(Version),
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        let (table, epoch, is_synced, watched, namespaces) = Default::default();
        Self { table, epoch, is_synced, watched, namespaces }
    }
}

impl<T: Row> Cache<T> {
    /// A cache that keeps only the namespaces that are [in use](Self::set_in_use), although its
    /// watch covers them all.
    pub fn of_used_namespaces() -> Self {
        Self { namespaces: Some(HashMap::new()), ..Self::default() }
    }

    /// Takes a watch event, and returns the changes that matter.
    pub fn apply(&mut self, event: Event<T>) -> Vec<Diff<T>> {
        let (Event::Applied(object) | Event::Deleted(object)) = &event else {
            return match event {
                Event::ListEnded => self.end_watchs_list(),
                _ => self.begin_watchs_list(),
            };
        };
        self.watched = self.watched.max(object.version());
        match self.namespaces.as_mut().and_then(|all| all.get_mut(&object.id().namespace)) {
            Some(Fill::Full(listed)) if object.version() <= *listed => return Vec::new(),
            Some(Fill::Listing(backlog)) => backlog.push(event.clone()),
            _ => {}
        }
        let seen = Seen::in_list(self.epoch.lists);
        Vec::from_iter(match event {
            Event::Applied(object) if self.keeps(&object) => self.table.put(object, seen),
            Event::Applied(object) | Event::Deleted(object) => self.table.remove_as_of(&object),
            Event::ListStarted | Event::ListEnded => None,
        })
    }

    /// Take this before a request whose answer is to be [learnt](Self::learn).
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Takes the answer to a read or write that was sent in the epoch `asked`.
    ///
    /// An answer that the watch or a list has overtaken is dropped. Its object may have been deleted
    /// meanwhile, and nothing would report that again.
    pub fn learn(&mut self, object: T, asked: Epoch) {
        let known_until = match self.fill(&object.id().namespace) {
            Some(Fill::Full(listed)) => self.watched.max(*listed),
            _ => self.watched,
        };
        if asked != self.epoch || object.version() <= known_until {
            return;
        }
        let Epoch { lists, is_listing } = self.epoch;
        let seen = if is_listing { Seen::beside_list(lists) } else { Seen::in_list(lists) };
        if self.keeps(&object) {
            self.table.put(object, seen);
        } else {
            self.table.remove_as_of(&object);
        }
    }

    /// Whether the first list has ended.
    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// Whether the watch is running, so that an object which is not here does not exist.
    pub fn is_current(&self) -> bool {
        self.is_synced && !self.epoch.is_listing
    }

    pub fn get(&self, id: &Id) -> Option<&Arc<T>> {
        self.table.get(id)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<T>> + Clone {
        self.table.all()
    }

    pub fn all_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Arc<T>> {
        self.table.all_in(namespace)
    }

    /// The objects whose [`Row::parent`] is this key.
    pub fn children(&self, parent: &str) -> impl Iterator<Item = &Arc<T>> + use<'_, T> {
        self.table.children(parent)
    }

    /// Starts or stops keeping a namespace, and returns whether that is a change.
    pub fn set_in_use(&mut self, namespace: &str, is_in_use: bool) -> bool {
        let Some(namespaces) = &mut self.namespaces else { return false };
        if namespaces.contains_key(namespace) == is_in_use {
            return false;
        }
        if is_in_use {
            namespaces.insert(namespace.into(), Fill::Empty);
        } else {
            namespaces.remove(namespace);
            self.table.retain_in(namespace, T::matters_anywhere);
        }
        true
    }

    pub fn has_all_in(&self, namespace: &str) -> bool {
        self.namespaces.is_none() || matches!(self.fill(namespace), Some(Fill::Full(_)))
    }

    /// Returns whether the namespace needs a list of its own now. Send that list after this call.
    pub fn begin_list(&mut self, namespace: &str) -> bool {
        // A list of the watch that is under way may be older than ours would be.
        let is_current = self.is_current();
        match self.namespaces.as_mut().and_then(|all| all.get_mut(namespace)) {
            Some(fill @ (Fill::Empty | Fill::Listing(_))) if is_current => {
                *fill = Fill::Listing(Vec::new());
                true
            }
            _ => false,
        }
    }

    /// Takes the list of a namespace, unless the watch has begun a list since.
    pub fn end_list(&mut self, namespace: &str, list: Page<T>) {
        let Some(fill) = self.namespaces.as_mut().and_then(|all| all.get_mut(namespace)) else {
            return;
        };
        let Fill::Listing(backlog) = fill else { return };
        let backlog = std::mem::take(backlog);
        *fill = Fill::Full(list.version);
        self.table.retain_in(namespace, |_| false);
        for object in list.items {
            self.table.put(object, Seen::in_list(self.epoch.lists));
        }
        for event in backlog {
            self.apply(event);
        }
    }

    fn fill(&self, namespace: &str) -> Option<&Fill<T>> {
        self.namespaces.as_ref()?.get(namespace)
    }

    fn keeps(&self, object: &T) -> bool {
        let fill = self.fill(&object.id().namespace);
        self.namespaces.is_none()
            || matches!(fill, Some(Fill::Full(_) | Fill::Filling))
            || object.matters_anywhere()
    }

    fn begin_watchs_list(&mut self) -> Vec<Diff<T>> {
        self.epoch = Epoch { lists: self.epoch.lists.wrapping_add(1), is_listing: true };
        self.watched = Version::default();
        for fill in self.namespaces.iter_mut().flat_map(HashMap::values_mut) {
            *fill = match fill {
                Fill::Full(_) => Fill::Full(Version::default()),
                _ => Fill::Filling,
            };
        }
        Vec::new()
    }

    /// A list updates the objects in place, and those that it lacked are removed at its end.
    fn end_watchs_list(&mut self) -> Vec<Diff<T>> {
        (self.is_synced, self.epoch.is_listing) = (true, false);
        for fill in self.namespaces.iter_mut().flat_map(HashMap::values_mut) {
            if matches!(fill, Fill::Filling) {
                *fill = Fill::Full(Version::default());
            }
        }
        self.table.sweep(self.epoch.lists)
    }
}
