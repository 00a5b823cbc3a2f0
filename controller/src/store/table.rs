//! The cache of one kind of object, with an index by parent.
//!
//! kube's reflector has no index, takes no answer to our own write, and doubles while it lists.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use spread_core::objects::{Id, Object};
use spread_shared::cluster::Event;

pub trait Row: Object {
    fn id(&self) -> &Id;

    /// The key that this object can be found under, besides its own.
    fn parent(&self) -> Option<String> {
        None
    }

    /// Whether the object is of any use to us.
    fn is_relevant(&self) -> bool {
        true
    }

    /// Whether it is of use even in a namespace that nothing of ours is in.
    fn matters_anywhere(&self) -> bool {
        false
    }

    /// Whether the two differ in nothing but their version.
    fn is_like(&self, other: &Self) -> bool;

    /// Shares what it can with another child of its parent, to save memory.
    fn share_with(&mut self, _sibling: &Self) {}
}

/// How an object changed. Either side is `None` if it did not or does not exist.
pub struct Diff<T> {
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

pub struct Table<T> {
    rows: BTreeSet<Entry<T>>,
    children: HashMap<String, BTreeSet<Entry<T>>>,
    /// Counts the lists. A list updates rows in place and then sweeps, so it needs no second copy.
    epoch: u32,
    synced: bool,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: BTreeSet::new(), children: HashMap::new(), epoch: 0, synced: false }
    }
}

impl<T: Row> Table<T> {
    /// Takes a watch event, and returns the changes that matter.
    pub fn apply(&mut self, event: Event<T>) -> Vec<Diff<T>> {
        match event {
            Event::ListStarted => {
                self.epoch = self.epoch.wrapping_add(1);
                Vec::new()
            }
            Event::Applied(object) => {
                // Our own write may be ahead of the watch. A new list overrules even that.
                let known = self.rows.get(object.id()).filter(|known| known.epoch == self.epoch);
                if known.is_some_and(|known| known.object.version() >= object.version()) {
                    return Vec::new();
                }
                self.insert(object, self.epoch).into_iter().collect()
            }
            Event::Deleted(object) => {
                let old = self.remove(object.id());
                old.map(|old| Diff { old: Some(old), new: None }).into_iter().collect()
            }
            Event::ListEnded => {
                self.synced = true;
                let stale = self.rows.iter().filter(|row| row.epoch != self.epoch);
                let stale: Vec<_> = stale.map(|row| row.object.clone()).collect();
                let remove = |object: &Arc<T>| Diff { old: self.remove(object.id()), new: None };
                stale.iter().map(remove).collect()
            }
        }
    }

    /// Takes the answer to a write of our own. It never brings back what the watch has removed, nor
    /// keeps what a list lacks.
    pub fn learn(&mut self, object: T) {
        let known = self.rows.get(object.id());
        if let Some(known) = known.filter(|known| known.object.version() < object.version()) {
            self.insert(object, known.epoch);
        }
    }

    pub fn retain_in(&mut self, namespace: &str, keep: impl Fn(&T) -> bool) {
        let rows = self.rows.range(Id::new(namespace, "")..).map(|row| &row.object);
        let rows = rows.take_while(|object| object.id().namespace == namespace);
        let unwanted: Vec<_> = rows.filter(|object| !keep(object)).cloned().collect();
        unwanted.iter().for_each(|object| drop(self.remove(object.id())));
    }

    pub fn is_synced(&self) -> bool {
        self.synced
    }

    pub fn get(&self, id: &Id) -> Option<&Arc<T>> {
        self.rows.get(id).map(|row| &row.object)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<T>> + Clone {
        self.rows.iter().map(|row| &row.object)
    }

    pub fn children(&self, parent: &str) -> impl Iterator<Item = &Arc<T>> + use<'_, T> {
        self.children.get(parent).into_iter().flatten().map(|row| &row.object)
    }

    fn insert(&mut self, mut object: T, epoch: u32) -> Option<Diff<T>> {
        let old = self.remove(object.id());
        if !object.is_relevant() {
            return old.is_some().then_some(Diff { old, new: None });
        }
        let parent = object.parent();
        if let Some(sibling) = parent.as_ref().and_then(|parent| self.children(parent).next()) {
            object.share_with(sibling);
        }
        let new = Arc::new(object);
        let entry = || Entry { object: new.clone(), epoch };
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

/// An object that is its own key.
struct Entry<T> {
    object: Arc<T>,
    epoch: u32,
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

#[cfg(test)]
mod tests {
    use spread_core::objects::{Kind, Owner, Pod, Target, Version};

    use super::*;

    fn pod(name: &str, owner: &str, version: u64) -> Pod {
        let owner =
            Owner { target: Target { kind: Kind::Job, name: owner.into() }, uid: owner.into() };
        Pod {
            id: Id::new("ns", name),
            owner: Some(Arc::new(owner)),
            version: Version(version),
            ..Pod::default()
        }
    }

    fn children(table: &Table<Pod>, owner: &str) -> Vec<(String, u64)> {
        table.children(owner).map(|pod| (pod.id.name.clone(), pod.version.0)).collect()
    }

    #[test]
    fn a_pod_follows_its_owner_and_leaves_without_one() {
        let mut table = Table::default();
        table.apply(Event::Applied(pod("p", "x", 1)));
        assert_eq!(
            table.apply(Event::Applied(pod("p", "x", 2))).len(),
            0,
            "only the version changed"
        );
        assert_eq!(table.apply(Event::Applied(pod("p", "y", 3))).len(), 1);
        assert_eq!((children(&table, "x"), children(&table, "y")), (vec![], vec![("p".into(), 3)]));
        assert_eq!(table.apply(Event::Applied(Pod { owner: None, ..pod("p", "", 4) })).len(), 1);
        assert_eq!(table.all().count(), 0);
    }

    #[test]
    fn our_own_write_is_neither_undone_nor_a_resurrection() {
        let mut table = Table::default();
        table.apply(Event::Applied(pod("p", "x", 1)));
        table.learn(pod("p", "x", 3));
        table.apply(Event::Applied(pod("p", "x", 2)));
        assert_eq!(children(&table, "x"), [("p".into(), 3)]);
        table.apply(Event::Deleted(pod("p", "x", 5)));
        table.learn(pod("p", "x", 4));
        assert_eq!(children(&table, "x"), []);
    }

    #[test]
    fn a_list_sweeps_what_it_lacks() {
        let mut table = Table::default();
        for event in
            [Event::Applied(pod("p", "x", 1)), Event::Applied(pod("q", "x", 2)), Event::ListStarted]
        {
            table.apply(event);
        }
        table.apply(Event::Applied(pod("p", "x", 1)));
        // The late answer to a write, which the pod's deletion and the list have overtaken.
        table.learn(pod("q", "x", 3));
        assert_eq!(table.apply(Event::ListEnded).len(), 1);
        assert_eq!(children(&table, "x"), [("p".into(), 1)]);
    }
}
