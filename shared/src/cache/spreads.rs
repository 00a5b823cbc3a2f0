//! The [`Cache`] of WorkloadSpreads, which both processes keep, and what they look up in it.

use std::{
    collections::{BTreeSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use spread_core::{
    api::WorkloadSpreadStatus,
    objects::{Id, Target},
    spread::Spread,
};
use tokio::time::Instant;

use super::{Cache, Diff, family};
use crate::cluster::{Client, Event, Result};

/// How long a deleted spread's target is remembered. The admission policies may hold its pods until
/// the controller or the garbage collector has taken it off the namespace's Role. This leaves time
/// for a change of leader.
const REMEMBER_DELETED: Duration = Duration::from_secs(60);

/// Every WorkloadSpread, from the watch and from our own reads and writes.
#[derive(Default)]
pub struct SpreadCache {
    spreads: RwLock<Cache<Spread>>,
    /// The oldest comes first.
    deleted: Mutex<VecDeque<Deleted>>,
}

struct Deleted {
    at: Instant,
    namespace: String,
    target: Target,
}

/// The cache together with its client, so that each read and write updates the cache.
pub struct CachedCluster {
    pub cluster: Client,
    pub cache: SpreadCache,
}

impl SpreadCache {
    /// Takes a watch event, and returns the spreads that it is about. That includes a spread whose
    /// version the answer to our own write has brought already.
    pub fn apply(&self, event: Event<Spread>) -> Vec<Id> {
        let named = match &event {
            Event::Applied(spread) | Event::Deleted(spread) => Some(vec![spread.id.clone()]),
            Event::ListStarted | Event::ListEnded => None,
        };
        let mut spreads = self.spreads.write();
        let diffs = spreads.apply(event);
        self.remember_deleted(&diffs);
        let swept = diffs.into_iter().filter_map(|diff| diff.old);
        named.unwrap_or_else(|| swept.map(|spread| spread.id.clone()).collect())
    }

    fn remember_deleted(&self, diffs: &[Diff<Spread>]) {
        let mut deleted = self.deleted.lock();
        while deleted.front().is_some_and(|oldest| oldest.at.elapsed() >= REMEMBER_DELETED) {
            deleted.pop_front();
        }
        for diff in diffs {
            if let Some(old) = &diff.old
                && diff.new.as_ref().is_none_or(|new| new.uid != old.uid)
                && let Ok(layout) = &old.layout
            {
                let (namespace, target) = (old.id.namespace.clone(), layout.target.clone());
                deleted.push_back(Deleted { at: Instant::now(), namespace, target });
            }
        }
    }

    /// The targets of the namespace's spreads that were deleted a short while ago.
    pub fn former_targets(&self, namespace: &str) -> Vec<Target> {
        let deleted = self.deleted.lock();
        let recent = deleted.iter().filter(|spread| {
            spread.namespace == namespace && spread.at.elapsed() < REMEMBER_DELETED
        });
        recent.map(|spread| spread.target.clone()).collect()
    }

    /// Call it before a request, and give the answer to the function that it returns.
    pub fn learner(&self) -> impl Fn(Spread) -> Arc<Spread> {
        let asked = self.spreads.read().epoch();
        move |spread| {
            self.spreads.write().learn(spread.clone(), asked);
            Arc::new(spread)
        }
    }

    pub fn is_synced(&self) -> bool {
        self.spreads.read().is_synced()
    }

    /// Whether the watch is running, so that a spread which is not here does not exist.
    pub fn is_current(&self) -> bool {
        self.spreads.read().is_current()
    }

    pub fn is_empty(&self) -> bool {
        self.spreads.read().all().next().is_none()
    }

    pub fn get(&self, id: &Id) -> Option<Arc<Spread>> {
        self.spreads.read().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Spread>> {
        self.spreads.read().all().cloned().collect()
    }

    pub fn all_in(&self, namespace: &str) -> Vec<Arc<Spread>> {
        self.spreads.read().all_in(namespace).cloned().collect()
    }

    /// The namespaces that have spreads.
    pub fn namespaces(&self) -> BTreeSet<String> {
        self.spreads.read().all().map(|spread| spread.id.namespace.clone()).collect()
    }

    pub fn has_any_in(&self, namespace: &str) -> bool {
        self.has_more_than(0, namespace)
    }

    pub fn has_more_than(&self, count: usize, namespace: &str) -> bool {
        self.spreads.read().all_in(namespace).nth(count).is_some()
    }

    /// A number that changes whenever the namespace gains or loses a spread.
    pub fn fingerprint(&self, namespace: &str) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.spreads.read().all_in(namespace).for_each(|spread| spread.uid.hash(&mut hasher));
        hasher.finish()
    }

    /// Whether any spread of the namespace has pods of this revision.
    pub fn has_revision(&self, namespace: &str, revision: &str) -> bool {
        let cache = self.spreads.read();
        let mut spreads = cache.all_in(namespace);
        spreads.any(|spread| spread.status.versioned_subset_statuses.contains_key(revision))
    }

    /// Every valid spread that names this target.
    pub fn all_targeting(&self, namespace: &str, target: &Target) -> Vec<Arc<Spread>> {
        self.spreads.read().children(&family(namespace, target)).cloned().collect()
    }

    /// The spread in force for a target. Validation allows one, but two can be applied at once. Every
    /// process then picks the same, and a team's own spread before one that a SpreadPolicy keeps.
    pub fn targeting(&self, namespace: &str, target: &Target) -> Option<Arc<Spread>> {
        let cache = self.spreads.read();
        let spreads = cache.children(&family(namespace, target));
        spreads.min_by_key(|spread| (spread.origin().is_some(), &spread.id.name)).cloned()
    }
}

impl CachedCluster {
    pub fn new(cluster: Client) -> Self {
        Self { cluster, cache: SpreadCache::default() }
    }

    pub async fn reread(&self, id: &Id) -> Result<Option<Arc<Spread>>> {
        let learn = self.cache.learner();
        Ok(self.cluster.spread(id).await?.map(learn))
    }

    /// Writes the status, unless the spread has changed since `base`, and returns what was stored.
    pub async fn write(&self, base: &Spread, status: &WorkloadSpreadStatus) -> Result<Arc<Spread>> {
        let learn = self.cache.learner();
        Ok(learn(self.cluster.write_status(base, status).await?))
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
        cache.learner()(at(10));
        cache.apply(Event::Applied(at(9)));
        cache.apply(Event::Deleted(at(8)));
        assert_eq!(version(&cache), Some(10));
    }

    #[test]
    fn a_slow_read_does_not_revive_a_deleted_spread() {
        let cache = SpreadCache::default();
        cache.apply(Event::Applied(at(9)));
        cache.apply(Event::Deleted(at(11)));
        cache.learner()(at(10));
        assert_eq!(version(&cache), None);
        assert!(!cache.has_any_in("ns"));
        assert_eq!(["ns", "other"].map(|namespace| cache.former_targets(namespace).len()), [1, 0]);
    }

    #[test]
    fn a_list_removes_what_it_lacks_and_keeps_writes_made_meanwhile() {
        let cache = SpreadCache::default();
        cache.apply(Event::ListStarted);
        cache.learner()(at(12));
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
        cache.learner()(at(10));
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
        let reason = cache.get(&at(0).id).unwrap().layout.clone().unwrap_err();
        assert!(reason.starts_with("spec.subsets: invalid type"), "{reason}");
    }
}
