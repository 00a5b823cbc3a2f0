//! Finding the spread that a pod's owner falls under.

use std::sync::Arc;

use kube::core::Selector;
use quick_cache::sync::Cache;
use spread_core::{
    objects::{AllowList, Id, Kind, Owner, Target, UNVERSIONED, Workload},
    placement::membership,
    spread::Spread,
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{Client, Result},
};

/// About 5 MiB when full. An owner that falls out costs two requests when it is next seen.
const KNOWN_OWNERS: usize = 10_000;

/// Whether a review's owner is real. Anyone may send a review, and only its UID is hard to guess.
pub async fn exists(cluster: &Client, namespace: &str, owner: &Owner) -> Result<bool> {
    let found = cluster.workload(namespace, &owner.target).await?;
    Ok(found.is_some_and(|found| is_named_by(&found, owner)))
}

/// A manifest that was never in a cluster has no UID.
pub fn is_named_by(workload: &Workload, owner: &Owner) -> bool {
    workload.uid.is_empty() || workload.uid == owner.uid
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
    /// The owner's own, if it was read to find those.
    selector: Arc<Selector>,
    /// The fingerprint of the namespace's spreads when we learnt them.
    as_of: u64,
    /// The list that said how far to follow them.
    allow_list: Arc<AllowList>,
}

impl Targets {
    pub fn new(cached: Arc<CachedCluster>) -> Self {
        Self { cached, lineages: Cache::new(KNOWN_OWNERS) }
    }

    /// Makes no request once the owner is known. Concurrent first calls share theirs.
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
            // A ReplicaSet can pass to another Deployment. A new spread may be a sign of that, and
            // one that counts this revision's pods surely is.
            let may_have_moved = owner.target.kind == Kind::ReplicaSet
                && revision != UNVERSIONED
                && (known.as_of != cache.fingerprint(namespace)
                    || cache.has_revision(namespace, revision));
            if !may_have_moved && known.allow_list == allow_list {
                return Ok(None);
            }
            self.forget(owner);
        }
        let met =
            self.lineages.get_or_insert_async(&owner.uid, self.meet(namespace, owner)).await?;
        Ok(find(&met.above))
    }

    /// An owner that [`spread_of`](Self::spread_of) has met, and the workloads above it.
    pub fn lineage(&self, owner: &Owner) -> Vec<Target> {
        let above = self.lineages.get(&owner.uid).map(|known| known.above).unwrap_or_default();
        [std::slice::from_ref(&owner.target), &above].concat()
    }

    /// The selector of an owner that has been met. One that is not known selects every pod.
    pub fn selector(&self, owner: &Owner) -> Arc<Selector> {
        self.lineages.get(&owner.uid).map(|known| known.selector).unwrap_or_default()
    }

    pub fn forget(&self, owner: &Owner) {
        self.lineages.remove(&owner.uid);
    }

    /// The spread for a target, as of now. It may have been applied too recently for the watch.
    pub async fn reread(&self, namespace: &str, target: &Target) -> Result<Option<Arc<Spread>>> {
        let CachedCluster { cluster, cache } = &*self.cached;
        let learn = cache.learner();
        let spreads = cluster.spreads_for(&Id::new(namespace, &target.name)).await?;
        let spreads: Vec<_> = spreads.into_iter().map(learn).collect();
        let is_for_it = |one: &Arc<Spread>| one.in_force().is_some_and(|p| p.target == *target);
        Ok(spreads.into_iter().filter(is_for_it).min_by_key(|spread| spread.origin().is_some()))
    }

    async fn meet(&self, namespace: &str, owner: &Owner) -> Result<Lineage> {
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
        // A ReplicaSet that something owns is hardly a target of its own.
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
        let (selector, as_of) =
            (Arc::new(selector.unwrap_or_default()), cache.fingerprint(namespace));
        Ok(Lineage { above: above.into(), selector, as_of, allow_list })
    }
}
