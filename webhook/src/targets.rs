//! Finding the spread that a pod's owner falls under.

use std::sync::Arc;

use kube::core::Selector;
use quick_cache::sync::Cache;
use spread_core::{
    ledger::commit::is_named_by,
    objects::{AllowList, Id, Kind, Owner, Target, UNVERSIONED},
    placement::membership,
    spread::Spread,
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{Client, Result},
};

/// The cache of owners takes about 5 MiB when full. An owner that falls out of it costs two requests when it is next seen.
const KNOWN_OWNERS: usize = 10_000;

/// Whether a review's owner is real. Anyone may send a review, and only its UID is hard to guess.
pub async fn exists(cluster: &Client, namespace: &str, owner: &Owner) -> Result<bool> {
    let found = cluster.workload(namespace, &owner.target).await?;
    Ok(found.is_some_and(|found| is_named_by(&found, owner)))
}

pub struct Targets {
    cached: Arc<CachedCluster>,
    /// By the owner's UID.
    lineages: Cache<String, Lineage>,
}

#[derive(Clone)]
struct Lineage {
    /// The workloads above the owner, nearest first.
    above: Arc<[Target]>,
    /// The owner's selector, if the owner was read on the way up. Otherwise it selects every pod.
    selector: Arc<Selector>,
    /// The fingerprint of the namespace's spreads when the lineage was read.
    spreads_fingerprint: u64,
    /// The allow-list at that time, which says through which custom kinds a lineage goes on.
    allow_list: Arc<AllowList>,
}

impl Targets {
    pub fn new(cached: Arc<CachedCluster>) -> Self {
        Self { cached, lineages: Cache::new(KNOWN_OWNERS) }
    }

    /// Makes no request once the owner is known. Concurrent calls for a new owner share their requests.
    pub async fn spread_of(
        &self,
        namespace: &str,
        owner: &Owner,
        revision: &str,
    ) -> Result<Option<Arc<Spread>>> {
        let (cache, allow_list) = (&self.cached.cache, self.cached.cluster.allow_list());
        let find = |above| {
            let mut targets = membership::targets(&allow_list, &owner.target, above).into_iter();
            targets.find_map(|target| cache.targeting(namespace, target))
        };
        let known = self.lineages.get(&owner.uid);
        if let Some(spread) = find(known.as_ref().map_or(&[], |known| &known.above)) {
            return Ok(Some(spread));
        }
        if let Some(known) = &known {
            // Another Deployment can adopt a ReplicaSet. That may have happened if the namespace's
            // spreads have changed, and has happened if a spread counts this revision's pods.
            let may_have_moved = owner.target.kind == Kind::ReplicaSet
                && revision != UNVERSIONED
                && (known.spreads_fingerprint != cache.fingerprint(namespace)
                    || cache.has_revision(namespace, revision));
            if !may_have_moved && known.allow_list == allow_list {
                return Ok(None);
            }
            self.forget(owner);
        }
        let lineage = self
            .lineages
            .get_or_insert_async(&owner.uid, self.read_lineage(namespace, owner))
            .await?;
        Ok(find(&lineage.above))
    }

    /// The owner, followed by the workloads above it if [`spread_of`](Self::spread_of) has read them.
    pub fn lineage(&self, owner: &Owner) -> Vec<Target> {
        let above = self.lineages.get(&owner.uid).map(|known| known.above).unwrap_or_default();
        [std::slice::from_ref(&owner.target), &above].concat()
    }

    /// The owner's selector. If the owner has not been read, the result selects every pod.
    pub fn selector(&self, owner: &Owner) -> Arc<Selector> {
        self.lineages.get(&owner.uid).map(|known| known.selector).unwrap_or_default()
    }

    pub fn forget(&self, owner: &Owner) {
        self.lineages.remove(&owner.uid);
    }

    /// Asks the API server for a target's spread, which may be too new for the watch to have brought.
    pub async fn reread(&self, namespace: &str, target: &Target) -> Result<Option<Arc<Spread>>> {
        let CachedCluster { cluster, cache } = &*self.cached;
        let learn = cache.learner();
        let spreads = cluster.spreads_for(&Id::new(namespace, &target.name)).await?;
        let spreads: Vec<_> = spreads.into_iter().map(learn).collect();
        let is_for_it =
            |one: &Arc<Spread>| one.in_force().is_some_and(|layout| layout.target == *target);
        Ok(spreads.into_iter().filter(is_for_it).min_by_key(|spread| spread.origin().is_some()))
    }

    async fn read_lineage(&self, namespace: &str, owner: &Owner) -> Result<Lineage> {
        let CachedCluster { cluster, cache } = &*self.cached;
        let allow_list = cluster.allow_list();
        let (mut above, mut selector) = (Vec::new(), None);
        while above.len() + 1 < Owner::LONGEST_CHAIN
            && let link = above.last().unwrap_or(&owner.target)
            && allow_list.is_link(&link.kind)
            && let Some(found) = cluster.workload(namespace, link).await?
        {
            selector.get_or_insert(found.selector);
            let Some(parent) = found.owner else { break };
            above.push(parent.target);
        }
        // A ReplicaSet that has an owner is rarely a target itself, so no request is spent on it.
        let candidates = membership::targets(&allow_list, &owner.target, &above);
        let skipped = usize::from(candidates.len() > 1 && owner.target.kind == Kind::ReplicaSet);
        for target in candidates.into_iter().skip(skipped) {
            if cache.targeting(namespace, target).is_some()
                || self.reread(namespace, target).await?.is_some()
            {
                break;
            }
        }
        // A Deployment's selector is not meant for the pods that name it as their controller.
        let kind = &owner.target.kind;
        let selector = selector.filter(|_| kind.makes_pods() && !kind.is_custom());
        let (selector, spreads_fingerprint) =
            (Arc::new(selector.unwrap_or_default()), cache.fingerprint(namespace));
        Ok(Lineage { above: above.into(), selector, spreads_fingerprint, allow_list })
    }
}
