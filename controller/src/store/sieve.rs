//! A [`Table`] that keeps only the namespaces in use, although it is fed by a watch of them all.
//!
//! A namespace that comes into use is filled by the watch's next list or by a list of its own. In
//! neither way does it ever move backwards, which the ledger depends on.

use std::collections::HashMap;

use spread_core::objects::Version;
use spread_shared::cluster::{Event, Page};

use super::{Diff, Row, Table};

#[derive(derive_more::Deref)]
pub struct Sieve<T> {
    #[deref]
    table: Table<T>,
    /// Those in use. `None` to keep all.
    namespaces: Option<HashMap<String, Fill<T>>>,
    /// Whether the watch has ended its list. A list that is under way may be older than ours.
    is_watching: bool,
}

enum Fill<T> {
    Empty,
    /// Its own list is under way, and these events may have to come after it.
    Listing(Vec<Event<T>>),
    /// The watch's list is bringing it.
    Filling,
    /// The watch may yet tell of what happened up to this version.
    Full(Version),
}

impl<T> Default for Sieve<T> {
    fn default() -> Self {
        Self { table: Table::default(), namespaces: None, is_watching: false }
    }
}

impl<T: Row> Sieve<T> {
    /// One that has no namespace in use.
    pub fn closed() -> Self {
        Self { namespaces: Some(HashMap::new()), ..Self::default() }
    }

    pub fn apply(&mut self, event: Event<T>) -> Vec<Diff<T>> {
        let Some(namespaces) = &mut self.namespaces else { return self.table.apply(event) };
        let (Event::Applied(object) | Event::Deleted(object)) = &event else {
            self.is_watching = matches!(event, Event::ListEnded);
            for fill in namespaces.values_mut() {
                *fill = match (&*fill, self.is_watching) {
                    (Fill::Full(_), _) | (Fill::Filling, true) => Fill::Full(Version::default()),
                    (_, false) => Fill::Filling,
                    (_, true) => continue,
                };
            }
            return self.table.apply(event);
        };
        match namespaces.get_mut(&object.id().namespace) {
            Some(Fill::Full(listed)) if object.version() <= *listed => return Vec::new(),
            Some(Fill::Full(_) | Fill::Filling) => return self.table.apply(event),
            Some(Fill::Listing(backlog)) => backlog.push(event.clone()),
            Some(Fill::Empty) | None => {}
        }
        self.table.apply(match event {
            Event::Applied(object) if !object.matters_anywhere() => Event::Deleted(object),
            event => event,
        })
    }

    pub fn learn(&mut self, object: T) {
        self.table.learn(object);
    }

    /// Returns whether that is news.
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
        let is_full = |all: &HashMap<_, _>| matches!(all.get(namespace), Some(Fill::Full(_)));
        self.namespaces.as_ref().is_none_or(is_full)
    }

    /// Returns whether the namespace needs a list of its own now. That must be made after this call.
    pub fn begin_list(&mut self, namespace: &str) -> bool {
        let fill = self.namespaces.as_mut().and_then(|all| all.get_mut(namespace));
        let fill = fill.filter(|fill| matches!(fill, Fill::Empty | Fill::Listing(_)));
        fill.filter(|_| self.is_watching).map(|fill| *fill = Fill::Listing(Vec::new())).is_some()
    }

    /// Takes that list, unless the watch has begun one since.
    pub fn end_list(&mut self, namespace: &str, list: Page<T>) {
        let Some(fill) = self.namespaces.as_mut().and_then(|all| all.get_mut(namespace)) else {
            return;
        };
        let Fill::Listing(backlog) = fill else { return };
        let backlog = std::mem::take(backlog);
        *fill = Fill::Full(list.version);
        self.table.retain_in(namespace, |_| false);
        list.items.into_iter().for_each(|object| drop(self.table.apply(Event::Applied(object))));
        backlog.into_iter().for_each(|event| drop(self.apply(event)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use spread_core::{
        api::Matched,
        objects::{Id, Kind, Owner, Pod, Target},
    };

    use super::*;

    fn pod(name: &str, version: u64) -> Pod {
        let owner = Owner { target: Target { kind: Kind::Job, name: "x".into() }, uid: "x".into() };
        let (id, owner) = (Id::new("ns", name), Some(Arc::new(owner)));
        Pod { id, owner, version: Version(version), ..Pod::default() }
    }

    fn list(items: Vec<Pod>, version: u64) -> Page<Pod> {
        Page { items, version: Version(version), next: None }
    }

    fn watching() -> Sieve<Pod> {
        let mut sieve = Sieve::closed();
        sieve.apply(Event::ListStarted);
        sieve.apply(Event::ListEnded);
        sieve
    }

    fn kept(sieve: &Sieve<Pod>) -> Vec<String> {
        sieve.all().map(|pod| format!("{}@{}", pod.id.name, pod.version)).collect()
    }

    #[test]
    fn a_namespace_is_right_wherever_the_watch_is_when_its_list_arrives() {
        let history = [
            Event::Applied(pod("reused", 1)),
            Event::Applied(pod("gone", 2)),
            Event::Deleted(pod("reused", 3)),
            Event::Deleted(pod("gone", 4)),
            Event::Applied(pod("reused", 5)),
            Event::Applied(pod("going", 6)),
            Event::Deleted(pod("going", 7)),
            Event::Applied(pod("new", 8)),
        ];
        for told in 0..=history.len() {
            let mut sieve = watching();
            sieve.set_in_use("ns", true);
            assert!(sieve.begin_list("ns") && !sieve.has_all_in("ns"));
            history[..told].iter().for_each(|event| drop(sieve.apply(event.clone())));
            sieve.end_list("ns", list(vec![pod("reused", 5), pod("going", 6)], 6));
            for event in &history[told..] {
                sieve.apply(event.clone());
                assert!(kept(&sieve).contains(&"reused@5".into()), "{told} {event:?}");
            }
            assert_eq!(kept(&sieve), ["new@8", "reused@5"]);
            assert!(sieve.has_all_in("ns"));
        }
    }

    #[test]
    fn no_list_of_a_namespace_overlaps_the_watchs() {
        let mut sieve = watching();
        sieve.apply(Event::ListStarted);
        sieve.set_in_use("ns", true);
        assert!(!sieve.begin_list("ns"));
        sieve.apply(Event::ListEnded);
        assert!(!sieve.has_all_in("ns") && sieve.begin_list("ns"));

        sieve.apply(Event::ListStarted);
        sieve.end_list("ns", list(vec![pod("overtaken", 1)], 1));
        sieve.apply(Event::Applied(pod("listed", 2)));
        assert!(!sieve.has_all_in("ns"));
        sieve.apply(Event::ListEnded);
        assert_eq!((sieve.has_all_in("ns"), kept(&sieve)), (true, vec!["listed@2".into()]));
    }

    #[test]
    fn out_of_use_only_the_pods_are_kept_that_wait_under_a_spreads_rules() {
        let matched = Matched::parse(r#"{"name": "web", "subset": "a"}"#);
        let stuck =
            |name| Pod { matched: matched.clone(), unschedulable: Some("".into()), ..pod(name, 1) };
        let mut sieve = watching();
        sieve.set_in_use("ns", true);
        sieve.begin_list("ns");
        sieve.end_list("ns", list(vec![pod("running", 1), stuck("a")], 1));
        sieve.set_in_use("ns", false);
        sieve.apply(Event::Applied(stuck("b")));
        sieve.apply(Event::Applied(pod("other", 2)));
        assert_eq!(kept(&sieve), ["a@1", "b@1"]);
        sieve.apply(Event::Applied(pod("a", 3)));
        assert_eq!(kept(&sieve), ["b@1"]);
    }
}
