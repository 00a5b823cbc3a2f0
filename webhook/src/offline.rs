//! A cluster made of manifests, for trying the webhook with nothing but `curl`.
//!
//! It behaves as if every admitted create and delete happened at once, and were counted at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use anyhow::ensure;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use serde_json::Value;
use spread_core::{
    api::{Matched, WorkloadSpreadStatus},
    objects::{
        AllowList, Claim, Id, Kind, Labels, Node, Owner, Pod, RuntimeClass, Target, Version,
        Workload,
    },
    rebalancer::Rebalancer,
    spread::Spread,
};
use spread_shared::{
    cluster::{CachedCluster, Cluster, Error, Event, Result},
    manifests::{self, Bundle, Manifest},
};

use crate::{source::Source, targets::Directory};

pub struct Manifests {
    spreads: Mutex<BTreeMap<Id, Spread>>,
    files: Bundle,
    allow_list: Arc<AllowList>,
}

impl Manifests {
    pub fn load(folder: &Path) -> anyhow::Result<CachedCluster<Self>> {
        let mut files = Bundle::new(manifests::read(folder, false)?, "default")?;
        let (has_spreads, folder) = (!files.spreads.is_empty(), folder.display());
        ensure!(has_spreads, "{folder} holds no WorkloadSpread; add one as a .yaml file");
        let mut spreads = BTreeMap::new();
        for (id, manifest) in &files.spreads {
            let mut spread: Spread = manifest.typed()?;
            spread.policy.as_ref().map_err(|wrong| manifest.error(wrong))?;
            spread.version = Version(1);
            spread.status.observed_generation = Some(spread.generation);
            spreads.insert(id.clone(), spread);
        }
        let allow_list = Arc::new(files.allow_list.take().unwrap_or_default());
        let cached =
            CachedCluster::new(Self { spreads: Mutex::new(spreads.clone()), files, allow_list });
        for spread in spreads.into_values() {
            cached.cache.learn(spread);
        }
        Ok(cached)
    }

    /// A workload from the files. One that they lack is made up, as a Deployment would make its
    /// ReplicaSet, so that a WorkloadSpread alone is enough.
    fn find(&self, namespace: &str, target: &Target) -> Workload {
        if let Some(Ok(workload)) =
            self.files.workload(namespace, target).map(|found| found.typed())
        {
            // Reviews from any cluster should find it, whatever UID its owner had there.
            return Workload { uid: String::new(), settled: true, ..workload };
        }
        let parent =
            if target.kind == Kind::ReplicaSet { target.name.rsplit_once('-') } else { None };
        let parent =
            parent.map(|(name, _hash)| Target { kind: Kind::Deployment, name: name.into() });
        Workload {
            id: Id::new(namespace, &target.name),
            owner: parent.map(|target| Owner { target, uid: String::new() }),
            settled: true,
            ..Workload::default()
        }
    }
}

impl Cluster for Manifests {
    fn allow_list(&self) -> Arc<AllowList> {
        self.allow_list.clone()
    }

    async fn spread(&self, id: &Id) -> Result<Option<Spread>> {
        Ok(self.spreads.lock().get(id).cloned())
    }

    async fn write_status(&self, base: &Spread, status: &WorkloadSpreadStatus) -> Result<Spread> {
        let mut spreads = self.spreads.lock();
        let stored = spreads.get_mut(&base.id).filter(|stored| stored.version == base.version);
        let stored = stored.ok_or(Error::Conflict)?;
        stored.version.0 += 1;
        stored.status = status.clone();
        for entry in stored.status.versioned_subset_statuses.values_mut().flatten() {
            let created = std::mem::take(&mut entry.creating_pods).len() as i32;
            let deleted = std::mem::take(&mut entry.deleting_pods).len() as i32;
            entry.replicas = entry.replicas.saturating_add(created - deleted).max(0);
        }
        Ok(stored.clone())
    }

    async fn workload(&self, namespace: &str, target: &Target) -> Result<Option<Workload>> {
        Ok(Some(self.find(namespace, target)))
    }

    async fn claims(&self, namespace: &str, names: &BTreeSet<String>) -> Result<Vec<Claim>> {
        Ok(names.iter().map(|name| self.files.claim(&Id::new(namespace, name))).collect())
    }

    async fn runtime_classes(&self, names: &BTreeSet<String>) -> Result<Vec<RuntimeClass>> {
        let named =
            self.files.runtime_classes.iter().filter(|class| names.contains(&class.id.name));
        Ok(named.cloned().collect())
    }

    /// As many pods as the status counts.
    async fn pods(&self, of: &Workload) -> Result<Vec<Pod>> {
        let names = [Some(&of.id.name), of.owner.as_ref().map(|owner| &owner.target.name)];
        let target = Target { kind: Kind::ReplicaSet, name: of.id.name.clone() };
        let owner = Arc::new(Owner { target, uid: of.uid.clone() });
        let mut pods = Vec::new();
        let is_for_it = |spread: &&Spread| {
            let target = spread.in_force().map(|policy| &policy.target.name);
            spread.id.namespace == of.id.namespace && target.is_some() && names.contains(&target)
        };
        for spread in self.spreads.lock().values().filter(is_for_it) {
            for (revision, entries) in &spread.status.versioned_subset_statuses {
                let labels =
                    Arc::new(Labels::from([("pod-template-hash".into(), revision.clone())]));
                for entry in entries {
                    let (name, subset) = (spread.id.name.clone(), entry.name.clone());
                    let matched = Some(Matched { name, subset, uid: None });
                    let (owner, labels) = (Some(owner.clone()), labels.clone());
                    let pod = Pod { owner, labels, matched, ..Pod::default() };
                    pods.extend(std::iter::repeat_n(pod, entry.counted() as usize));
                }
            }
        }
        Ok(pods)
    }
}

impl Directory for Manifests {
    async fn spreads_for(&self, target: &Id) -> Result<Vec<Spread>> {
        let spreads = self.spreads.lock();
        let beside = spreads.values().filter(|spread| spread.id.namespace == target.namespace);
        Ok(beside.cloned().collect())
    }
}

impl Source for Manifests {
    const IS_INSTANT: bool = true;

    async fn pod(&self, id: &Id) -> Result<Option<Pod>> {
        Ok(self.files.pods.get(id).cloned())
    }

    async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>> {
        Ok(self.files.workload(namespace, target).map(|found| found.object.clone()))
    }

    async fn rebalancers(&self, namespace: &str) -> Result<Vec<Rebalancer>> {
        let is_one = |(id, manifest): &&(Id, Manifest)| {
            id.namespace == namespace && manifest.text("/kind") == "Rebalancer"
        };
        let found = self.files.extensions.iter().filter(is_one);
        Ok(found.filter_map(|(_, manifest)| manifest.typed().ok()).collect())
    }

    async fn versions(&self, _: &Kind) -> Result<Option<Vec<String>>> {
        Ok(None)
    }

    async fn nodes(&self) -> Result<Option<Vec<Node>>> {
        Ok(Some(self.files.nodes.clone()).filter(|nodes| !nodes.is_empty()))
    }

    fn watch_nodes(&self) -> BoxStream<'static, Event<Node>> {
        listed(self.files.nodes.clone())
    }

    fn watch_runtime_classes(&self) -> BoxStream<'static, Event<RuntimeClass>> {
        listed(self.files.runtime_classes.clone())
    }

    async fn limit_ranges(&self, namespace: &str) -> Result<Vec<Value>> {
        Ok(self.files.limit_ranges(namespace))
    }

    async fn bound_pods(&self, namespace: &str, _: &Target) -> Result<Vec<Pod>> {
        Ok(self.files.pods.values().filter(|pod| pod.id.namespace == namespace).cloned().collect())
    }
}

fn listed<T: Send + 'static>(objects: Vec<T>) -> BoxStream<'static, Event<T>> {
    let objects = objects.into_iter().map(Event::Applied);
    stream::iter([Event::ListStarted].into_iter().chain(objects).chain([Event::ListEnded])).boxed()
}
