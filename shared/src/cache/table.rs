//! The objects of a [`Cache`](super::Cache), in order of their names and indexed by their parents.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use spread_core::objects::Id;

use super::{Diff, Row};

pub(super) struct Table<T> {
    rows: BTreeSet<Entry<T>>,
    children: HashMap<String, BTreeSet<Entry<T>>>,
}

/// When an object was last heard of.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    /// The number of the list that had last begun.
    list: u32,
    /// Whether that list or its watch reported the object, and not only an answer to a request.
    is_listed: bool,
}

/// An object that is its own key.
struct Entry<T> {
    object: Arc<T>,
    seen: Seen,
}

impl Seen {
    pub(crate) fn in_list(list: u32) -> Self {
        Self { list, is_listed: true }
    }

    pub(crate) fn beside_list(list: u32) -> Self {
        Self { list, is_listed: false }
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: BTreeSet::new(), children: HashMap::new() }
    }
}

impl<T: Row> Table<T> {
    pub fn get(&self, id: &Id) -> Option<&Arc<T>> {
        self.rows.get(id).map(|row| &row.object)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<T>> + Clone {
        self.rows.iter().map(|row| &row.object)
    }

    pub fn all_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Arc<T>> {
        let from_there = self.rows.range(Id::new(namespace, "")..).map(|row| &row.object);
        from_there.take_while(move |object| object.id().namespace == namespace)
    }

    pub fn children(&self, parent: &str) -> impl Iterator<Item = &Arc<T>> + use<'_, T> {
        self.children.get(parent).into_iter().flatten().map(|row| &row.object)
    }

    /// Stores an object, unless a later version of it was seen since the last list began.
    pub fn put(&mut self, object: T, mut seen: Seen) -> Option<Diff<T>> {
        if let Some(known) = self.rows.get(object.id()).filter(|known| known.seen.list == seen.list)
        {
            seen.is_listed |= known.seen.is_listed;
            if known.object.version() >= object.version() {
                let object = known.object.clone();
                self.rows.replace(Entry { object, seen });
                return None;
            }
        }
        self.insert(object, seen)
    }

    /// Removes an object, unless a later version of it is known.
    pub(crate) fn remove_as_of(&mut self, object: &T) -> Option<Diff<T>> {
        self.get(object.id()).filter(|known| known.version() <= object.version())?;
        Some(Diff { old: self.remove(object.id()), new: None })
    }

    /// Removes the objects that the list of this number has not reported.
    pub fn sweep(&mut self, list: u32) -> Vec<Diff<T>> {
        let stale = self.rows.iter().filter(|row| row.seen.list != list || !row.seen.is_listed);
        let stale: Vec<_> = stale.map(|row| row.object.clone()).collect();
        stale.iter().map(|object| Diff { old: self.remove(object.id()), new: None }).collect()
    }

    pub(crate) fn retain_in(&mut self, namespace: &str, keep: impl Fn(&T) -> bool) {
        let unwanted: Vec<_> =
            self.all_in(namespace).filter(|object| !keep(object)).cloned().collect();
        for object in unwanted {
            self.remove(object.id());
        }
    }

    fn insert(&mut self, mut object: T, seen: Seen) -> Option<Diff<T>> {
        let old = self.remove(object.id());
        if !object.is_relevant() {
            return old.is_some().then_some(Diff { old, new: None });
        }
        let parent = object.parent();
        if let Some(sibling) = parent.as_ref().and_then(|parent| self.children(parent).next()) {
            object.share_with(sibling);
        }
        let new = Arc::new(object);
        let entry = || Entry { object: new.clone(), seen };
        if let Some(parent) = parent {
            self.children.entry(parent).or_default().insert(entry());
        }
        self.rows.insert(entry());
        (!old.as_ref().is_some_and(|old| old.is_like(&new))).then_some(Diff { old, new: Some(new) })
    }

    fn remove(&mut self, id: &Id) -> Option<Arc<T>> {
        let old = self.rows.take(id)?.object;
        if let Some(parent) = old.parent()
            && let Some(siblings) = self.children.get_mut(&parent)
        {
            siblings.remove(id);
            if siblings.is_empty() {
                self.children.remove(&parent);
            }
        }
        Some(old)
    }
}

impl<T: Row> Borrow<Id> for Entry<T> {
    fn borrow(&self) -> &Id {
        self.object.id()
    }
}

impl<T: Row> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.object.id().cmp(other.object.id())
    }
}

impl<T: Row> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T: Row> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<T: Row> Eq for Entry<T> {}
