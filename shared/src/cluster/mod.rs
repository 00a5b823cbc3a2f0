//! Talking to the API server: requests, watches, and the cache of WorkloadSpreads.

mod cache;
mod client;
mod connection;
mod feed;
mod kinds;
mod page;
mod query;
mod watch;

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use serde_json::Value;
use spread_core::{
    api::WorkloadSpreadStatus,
    objects::{AllowList, Claim, Id, Pod, RuntimeClass, Target, Workload},
    spread::Spread,
};

pub use cache::SpreadCache;
pub use client::{Client, Error, Result, request};
pub use kinds::Served;
pub use page::Page;
pub use query::Query;
pub use watch::{Event, Feed, News, Term, follow};

/// What both processes ask of a cluster. Every read is of the present state, not of a cache.
///
/// [`Client`] is the real one. The manifests of the webhook's offline mode and the simulation
/// in the tests are others.
#[trait_variant::make(Send)]
pub trait Cluster: Sync + 'static {
    /// This process's wall clock.
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    /// The custom kinds that may be spread.
    fn allow_list(&self) -> Arc<AllowList> {
        Arc::default()
    }

    async fn spread(&self, id: &Id) -> Result<Option<Spread>>;

    /// Replaces the status, unless the spread has changed since `base`.
    async fn write_status(&self, base: &Spread, status: &WorkloadSpreadStatus) -> Result<Spread>;

    async fn workload(&self, namespace: &str, target: &Target) -> Result<Option<Workload>>;

    /// A workload, and from the same read the template that it makes its pods from, if that is known.
    fn workload_with_template(
        &self,
        namespace: &str,
        target: &Target,
    ) -> impl Future<Output = Result<Option<(Workload, Option<Value>)>>> + Send {
        async { Ok(self.workload(namespace, target).await?.map(|workload| (workload, None))) }
    }

    /// The PersistentVolumeClaims of these names, with where their volumes can be reached from.
    fn claims(
        &self,
        _namespace: &str,
        _names: &BTreeSet<String>,
    ) -> impl Future<Output = Result<Vec<Claim>>> + Send {
        std::future::ready(Ok(Vec::new()))
    }

    /// Those RuntimeClasses of these names that exist.
    fn runtime_classes(
        &self,
        _names: &BTreeSet<String>,
    ) -> impl Future<Output = Result<Vec<RuntimeClass>>> + Send {
        std::future::ready(Ok(Vec::new()))
    }

    /// The unfinished pods that a workload's selector matches. Only their metadata is filled in.
    async fn pods(&self, of: &Workload) -> Result<Vec<Pod>>;

    /// The same with their status, which makes the list several times as large.
    fn whole_pods(&self, of: &Workload) -> impl Future<Output = Result<Vec<Pod>>> + Send {
        self.pods(of)
    }
}

/// The cache together with the cluster behind it, so that each read and write updates the cache.
pub struct CachedCluster<C> {
    pub cluster: C,
    pub cache: SpreadCache,
}

impl<C: Cluster> CachedCluster<C> {
    pub fn new(cluster: C) -> Self {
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
