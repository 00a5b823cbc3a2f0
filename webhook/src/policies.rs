//! What the webhook does for SpreadPolicies. A workload's first pod may come before the controller
//! has heard of the workload, so the webhook makes the spread itself. It also tells the scope which
//! namespaces the policies may reach.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::SignedDuration;
use k8s_openapi::api::core::v1 as core;
use quick_cache::sync::Cache;
use spread_core::{
    fleet::{
        Candidate, Change, Edit, Fleet, FleetPolicy, PolicyVersion, Site, SpreadPolicy,
        StoredPolicy,
    },
    objects::{Id, Namespace, Node, Owner, Target},
    scope::Reach,
    spread::{Spread, Violations},
    timers::BEST_EFFORT_TIMEOUT,
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{Error, Query, Result, Write},
};
use tokio::time::Instant;

use crate::watched::Watched;

const KNOWN_OWNERS: usize = 10_000;
/// How long we remember that an owner got no spread. If its workload changes in that time, the
/// controller makes the spread.
const DECLINED_FOR: Duration = Duration::from_secs(60);
/// Until this age a namespace counts as reached, whatever its labels. A namespace is often labelled
/// just after it is made, and given workloads just after that.
const NEW_NAMESPACE_AGE: SignedDuration = SignedDuration::from_secs(60);

pub struct Policies {
    cached: Arc<CachedCluster>,
    policies: Watched<StoredPolicy>,
    namespaces: Watched<Namespace>,
    /// The owners that the policies have ruled on, by UID.
    ruled: Cache<String, Ruled>,
}

#[derive(Clone)]
struct Ruled {
    at: Instant,
    /// The policies that there were then, as far as our watch knew.
    by: Vec<PolicyVersion>,
}

impl Policies {
    pub fn new(cached: Arc<CachedCluster>) -> Self {
        let policies = Watched::new(&cached.cluster, Query::all::<SpreadPolicy>(""));
        let namespaces = Watched::new(&cached.cluster, Query::all::<core::Namespace>(""));
        Self { cached, policies, namespaces, ruled: Cache::new(KNOWN_OWNERS) }
    }

    /// The spread that a policy gives the workload of a pod's owner, if the workload has no spread
    /// yet. `lineage` is the owner, followed by the workloads above it.
    pub async fn spread_for(
        &self,
        namespace: &str,
        (owner, lineage): (&Owner, &[Target]),
        nodes: &Watched<Node>,
    ) -> Result<Option<Arc<Spread>>> {
        let is_delegate =
            |pair: &&[Target]| pair[1].kind.delegate().as_ref() == Some(&pair[0].kind);
        let target = lineage.get(..2).filter(is_delegate).map_or(&owner.target, |pair| &pair[1]);
        let watched = self.watched().unwrap_or_default();
        let watched: Vec<_> = watched.all().map(|policy| policy.version()).collect();
        if self
            .ruled
            .get(&owner.uid)
            .is_some_and(|Ruled { at, by }| at.elapsed() > DECLINED_FOR || by != watched)
        {
            self.ruled.remove(&owner.uid);
        }
        // Concurrent first pods share one ruling.
        let rule = async {
            self.generate(namespace, target, nodes)
                .await
                .map(|()| Ruled { at: Instant::now(), by: watched })
        };
        self.ruled.get_or_insert_async(&owner.uid, rule).await?;
        let spread = self.cached.cache.targeting(namespace, target);
        if spread.is_some() {
            self.ruled.remove(&owner.uid);
        }
        Ok(spread)
    }

    /// Makes the workload's spread, if a policy covers the workload. The policies and the namespace
    /// are read from the API server and not from the watches, because they may be as new as the
    /// workload.
    async fn generate(&self, namespace: &str, target: &Target, nodes: &Watched<Node>) -> Result {
        let CachedCluster { cluster, cache } = &*self.cached;
        let fleet = self.enforced().await?;
        if !fleet.kinds().contains(&target.kind) {
            return Ok(());
        }
        let query = Query::all::<core::Namespace>("").named(namespace);
        let found = cluster.get::<Namespace>(&query).await?;
        let Some(Namespace { labels, .. }) =
            &found.filter(|one| !one.terminating && fleet.reaches(&one.labels))
        else {
            return Ok(());
        };
        let fleet = fleet.within(labels);
        let workloads = &mut Vec::from_iter(self.candidate(namespace, target).await?);
        cluster.resolve_templates(namespace, workloads).await?;
        let runtime_classes = &cluster.runtime_classes(&fleet.runtime_classes(workloads)).await?;
        let ranges = Query::all::<core::LimitRange>(namespace);
        let limit_ranges =
            &if fleet.has_patches() { cluster.list(&ranges).await? } else { Vec::new() };
        let watched = nodes.all(BEST_EFFORT_TIMEOUT);
        let nodes = if fleet.needs_nodes() { watched.await } else { Vec::new() };
        if fleet.needs_nodes() && nodes.is_empty() {
            return Ok(());
        }
        let (nodes, spreads) =
            (&Vec::from_iter(nodes.iter().map(|node| &**node)), &cache.all_in(namespace));
        let missing = &cluster.missing(&fleet, namespace).await?;
        let site =
            Site { labels, unseen: None, spreads, nodes, runtime_classes, limit_ranges, missing };
        for change in site.plan(&fleet, workloads).changes {
            if let Change::Create(policy, _) = &change {
                let (id, learn) = (Id::new(namespace, change.name()), cache.learner());
                let create = Write::Create(policy.manifest(namespace, target, None));
                match cluster.write(&Query::spreads(namespace), create).await {
                    Ok(spread) => drop(learn(spread)),
                    // The controller, or another replica, was first.
                    Err(Error::Conflict) => drop(self.cached.reread(&id).await?),
                    Err(Error::Refused(why)) => {
                        tracing::warn!(spread = %id, why, "cannot make a policy's spread")
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Why an edit of a generated spread is refused, if its policy would undo the edit.
    pub async fn refusal(&self, namespace: &str, edit: &Edit) -> Result<Option<String>> {
        let (fleet, workload) =
            tokio::try_join!(self.enforced(), self.candidate(namespace, &edit.target))?;
        Ok(workload.and_then(|workload| edit.refusal(&fleet, &workload)))
    }

    /// Warns of a policy that selects what the cluster does not have.
    pub async fn warnings(&self, policy: &FleetPolicy) -> Result<Violations> {
        let (cluster, mut found) = (&self.cached.cluster, Violations::default());
        let namespaces = Query::all::<core::Namespace>("").labelled(policy.namespace_selector());
        if !cluster.has_any(&namespaces).await? {
            let why =
                "matches no namespace; check its labels, unless a namespace is yet to get them";
            found.add("spec.namespaceSelector", why);
        }
        for kind in &policy.kinds {
            if cluster.served(kind).await?.is_none() {
                let why = format!(
                    "the cluster has no {kind}; that kind is covered once its CRD is installed"
                );
                found.add("spec.workloads.kinds", why);
            }
        }
        Ok(found)
    }

    async fn enforced(&self) -> Result<Fleet> {
        let policies = match self.cached.cluster.list(&Query::all::<SpreadPolicy>("")).await {
            Err(Error::NotFound | Error::Refused(_)) => Vec::new(),
            listed => listed?,
        };
        Ok(Fleet::new(&policies).enforced())
    }

    async fn candidate(&self, namespace: &str, target: &Target) -> Result<Option<Candidate>> {
        let manifest = self.cached.cluster.manifest(namespace, target).await?;
        Ok(manifest.and_then(|manifest| Candidate::new(&target.kind, manifest)))
    }

    /// The namespaces in which policies may make spreads. `None` until the policies have been
    /// listed.
    pub fn reach(&self) -> Option<Reach> {
        let fleet = self.watched()?.enforced();
        if fleet.is_empty() {
            return Some(Reach::Nowhere);
        }
        let namespaces = self.namespaces.known().unwrap_or_default();
        let is_settled = |one: &&Arc<Namespace>| {
            self.cached.cluster.now().duration_since(one.created) > NEW_NAMESPACE_AGE
        };
        let beyond = namespaces.iter().filter(is_settled).filter(|one| !fleet.reaches(&one.labels));
        Some(Reach::AllBut(BTreeSet::from_iter(beyond.map(|one| one.id.name.clone()))))
    }

    /// Returns when the [reach](Self::reach) may have changed.
    pub async fn changed(&self) {
        tokio::select! {
            () = self.policies.changed() => {}
            () = self.namespaces.changed() => {}
        }
    }

    fn watched(&self) -> Option<Fleet> {
        let policies = self.policies.known()?;
        Some(Fleet::new(policies.iter().map(|one| &**one)))
    }
}
