use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::RwLock;
use spread_core::{
    objects::{Id, Target, Version},
    spread::Spread,
};

use super::Event;

/// Every WorkloadSpread, from the watch and from our own reads and writes.
///
/// It never moves backwards: a late watch event does not undo a write, and a slow read does not
/// bring back a spread that the watch has seen deleted. kube's reflector knows only of its watch.
#[derive(Default)]
pub struct SpreadCache(RwLock<State>);

#[derive(Default)]
struct State {
    namespaces: HashMap<String, Namespace>,
    /// The watch has told us of every change up to here.
    watched: Version,
    /// While a list is under way, the spreads heard of since it began, and whether it has them.
    relisted: Option<HashMap<Id, bool>>,
    /// Changes when a list begins, and when it ends.
    epoch: u64,
    synced: bool,
}

#[derive(Default)]
struct Namespace {
    spreads: BTreeMap<String, Arc<Spread>>,
    /// The names of the spreads in force for each target. Validation allows one, but can race.
    by_target: HashMap<Target, Vec<String>>,
    /// The version of the spread that was last added.
    last_added: Version,
}

impl SpreadCache {
    /// Takes a watch event, and returns the spreads that it changed or removed.
    pub fn apply(&self, event: Event<Spread>) -> Vec<Id> {
        let mut state = self.0.write();
        match event {
            Event::ListStarted => {
                state.relisted = Some(HashMap::new());
                state.epoch += 1;
                state.watched = Version::default();
                Vec::new()
            }
            Event::Applied(spread) => {
                let id = spread.id.clone();
                state.watched = state.watched.max(spread.version);
                state.insert(Arc::new(spread));
                if let Some(listed) = &mut state.relisted {
                    listed.insert(id.clone(), true);
                }
                vec![id]
            }
            Event::Deleted(spread) => {
                state.watched = state.watched.max(spread.version);
                if state.get(&spread.id).is_some_and(|known| known.version <= spread.version) {
                    state.remove(&spread.id);
                }
                vec![spread.id]
            }
            Event::ListEnded => {
                let listed = state.relisted.take().unwrap_or_default();
                let mut gone: Vec<_> = state.all().map(|spread| spread.id.clone()).collect();
                gone.retain(|id| listed.get(id) != Some(&true));
                gone.iter().for_each(|id| state.remove(id));
                state.synced = true;
                state.epoch += 1;
                gone
            }
        }
    }

    /// Takes the answer to a read or write of our own.
    pub fn learn(&self, spread: Spread) -> Arc<Spread> {
        self.learner()(spread)
    }

    /// The same, for a request that is about to be sent. An answer that a list has overtaken is not
    /// kept, since no watch would tell us if that spread was deleted meanwhile.
    pub fn learner(&self) -> impl Fn(Spread) -> Arc<Spread> {
        let epoch = self.0.read().epoch;
        move |spread| {
            let (spread, mut state) = (Arc::new(spread), self.0.write());
            if spread.version > state.watched && state.epoch == epoch {
                state.insert(spread.clone());
            }
            spread
        }
    }

    pub fn is_synced(&self) -> bool {
        self.0.read().synced
    }

    /// Whether the watch is running, so that a spread which is not here does not exist.
    pub fn is_current(&self) -> bool {
        self.0.read().relisted.is_none()
    }

    pub fn is_empty(&self) -> bool {
        self.0.read().namespaces.is_empty()
    }

    pub fn get(&self, id: &Id) -> Option<Arc<Spread>> {
        self.0.read().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Spread>> {
        self.0.read().all().cloned().collect()
    }

    pub fn all_in(&self, namespace: &str) -> Vec<Arc<Spread>> {
        let state = self.0.read();
        state
            .namespaces
            .get(namespace)
            .iter()
            .flat_map(|one| one.spreads.values())
            .cloned()
            .collect()
    }

    /// Those that have any.
    pub fn namespaces(&self) -> BTreeSet<String> {
        self.0.read().namespaces.keys().cloned().collect()
    }

    pub fn count_in(&self, namespace: &str) -> usize {
        self.0.read().namespaces.get(namespace).map_or(0, |namespace| namespace.spreads.len())
    }

    pub fn has_any_in(&self, namespace: &str) -> bool {
        self.0.read().namespaces.contains_key(namespace)
    }

    /// Changes whenever the namespace gains a spread.
    pub fn last_added(&self, namespace: &str) -> Option<Version> {
        Some(self.0.read().namespaces.get(namespace)?.last_added)
    }

    /// Whether any spread of the namespace has pods of this revision.
    pub fn has_revision(&self, namespace: &str, revision: &str) -> bool {
        let state = self.0.read();
        let Some(namespace) = state.namespaces.get(namespace) else { return false };
        let mut spreads = namespace.spreads.values();
        spreads.any(|spread| spread.status.versioned_subset_statuses.contains_key(revision))
    }

    /// The spread in force for a target. Of several, every process picks the same, and a team's
    /// own before one that a SpreadPolicy keeps.
    pub fn targeting(&self, namespace: &str, target: &Target) -> Option<Arc<Spread>> {
        let state = self.0.read();
        let namespace = state.namespaces.get(namespace)?;
        let spreads =
            namespace.by_target.get(target)?.iter().filter_map(|name| namespace.spreads.get(name));
        spreads.min_by_key(|spread| (spread.origin().is_some(), &spread.id.name)).cloned()
    }
}

impl State {
    fn get(&self, id: &Id) -> Option<&Arc<Spread>> {
        self.namespaces.get(&id.namespace)?.spreads.get(&id.name)
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Spread>> {
        self.namespaces.values().flat_map(|namespace| namespace.spreads.values())
    }

    fn insert(&mut self, spread: Arc<Spread>) {
        // A list overrules what was known before it, even if that was later: etcd may have been
        // restored from a backup.
        let overrules = self.relisted.as_mut().is_some_and(|heard| {
            !heard.contains_key(&spread.id) && heard.insert(spread.id.clone(), false).is_none()
        });
        if !overrules && self.get(&spread.id).is_some_and(|known| known.version >= spread.version) {
            return;
        }
        let namespace = self.namespaces.entry(spread.id.namespace.clone()).or_default();
        if namespace.remove(&spread.id.name).is_none() {
            namespace.last_added = spread.version;
        }
        if let Some(policy) = spread.in_force() {
            let names = namespace.by_target.entry(policy.target.clone()).or_default();
            names.push(spread.id.name.clone());
        }
        namespace.spreads.insert(spread.id.name.clone(), spread);
    }

    fn remove(&mut self, id: &Id) {
        let Some(namespace) = self.namespaces.get_mut(&id.namespace) else { return };
        namespace.remove(&id.name);
        if namespace.spreads.is_empty() {
            self.namespaces.remove(&id.namespace);
        }
    }
}

impl Namespace {
    fn remove(&mut self, name: &str) -> Option<Arc<Spread>> {
        let removed = self.spreads.remove(name)?;
        if let Some(policy) = removed.in_force()
            && let Some(names) = self.by_target.get_mut(&policy.target)
        {
            names.retain(|other| other != name);
            if names.is_empty() {
                self.by_target.remove(&policy.target);
            }
        }
        Some(removed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use spread_core::objects::Kind;

    use super::*;

    fn at(version: u64) -> Spread {
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
        let metadata =
            json!({"namespace": "ns", "name": "web", "resourceVersion": version.to_string()});
        let spec = json!({"targetRef": target, "subsets": [{"name": "a"}]});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn version(cache: &SpreadCache) -> Option<u64> {
        let target = Target { kind: Kind::Deployment, name: "web".into() };
        cache.targeting("ns", &target).map(|spread| spread.version.0)
    }

    #[test]
    fn a_late_event_does_not_undo_a_write() {
        let cache = SpreadCache::default();
        cache.learn(at(10));
        cache.apply(Event::Applied(at(9)));
        cache.apply(Event::Deleted(at(8)));
        assert_eq!(version(&cache), Some(10));
    }

    #[test]
    fn a_slow_read_does_not_revive_a_deleted_spread() {
        let cache = SpreadCache::default();
        cache.apply(Event::Applied(at(9)));
        cache.apply(Event::Deleted(at(11)));
        cache.learn(at(10));
        assert_eq!(version(&cache), None);
        assert!(!cache.has_any_in("ns"));
    }

    #[test]
    fn a_list_removes_what_it_lacks_and_keeps_writes_made_meanwhile() {
        let cache = SpreadCache::default();
        cache.apply(Event::ListStarted);
        cache.learn(at(12));
        cache.apply(Event::Applied(at(11)));
        assert_eq!((cache.apply(Event::ListEnded), version(&cache)), (vec![], Some(12)));

        cache.apply(Event::ListStarted);
        assert_eq!((cache.apply(Event::ListEnded), version(&cache)), (vec![at(0).id], None));
    }

    #[test]
    fn a_read_that_a_list_overtakes_does_not_revive_a_deleted_spread() {
        let cache = SpreadCache::default();
        cache.apply(Event::ListStarted);
        let slow = cache.learner();
        cache.learn(at(10));
        cache.apply(Event::ListEnded);
        slow(at(10));
        assert_eq!(version(&cache), None);
    }

    #[test]
    fn a_malformed_spread_is_kept_but_targets_nothing() {
        let text = r#"{"metadata": {"namespace": "ns", "name": "web"}, "spec": {"subsets": 1}, "status": []}"#;
        let cache = SpreadCache::default();
        cache.apply(Event::Applied(serde_json::from_str(text).unwrap()));
        assert_eq!(version(&cache), None);
        let reason = cache.get(&at(0).id).unwrap().policy.clone().unwrap_err();
        assert!(reason.starts_with("spec.subsets: invalid type"), "{reason}");
    }
}
