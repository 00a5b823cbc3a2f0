//! Workloads of any kind: where a kind is served, and how many pods one of it wants.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use k8s_openapi::{
    api::{autoscaling::v1::Scale, core::v1::ConfigMap},
    apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList},
};
use kube::core::{ApiResource, GroupVersionKind};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use spread_core::{
    objects::{AllowList, Id, Kind, Target, Workload, parse_selector},
    spread::replicas_path,
};
use tokio::time::Instant;

use super::{Client, Error, Event, Query, Result};

/// How long a discovery is trusted. A kind that was not found is asked for again each time.
const FRESH: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Catalog {
    pub allow_list: RwLock<Arc<AllowList>>,
    discovered: Mutex<HashMap<Kind, (Served, Instant)>>,
}

/// How the API server serves a kind.
#[derive(Clone, Debug)]
pub struct Served {
    pub resource: ApiResource,
    /// Every version that has the kind.
    pub versions: Vec<String>,
    has_scale: bool,
}

impl Client {
    /// The custom kinds that may be spread.
    pub fn allow_list(&self) -> Arc<AllowList> {
        self.catalog.allow_list.read().clone()
    }

    /// For a client that does not [follow](Self::follow_allow_list) the list in a cluster.
    pub fn set_allow_list(&self, list: AllowList) {
        *self.catalog.allow_list.write() = Arc::new(list);
    }

    /// `None` while the kind's CRD is not installed.
    pub async fn served(&self, kind: &Kind) -> Result<Option<Served>> {
        if let Some(resource) = kind.resource() {
            let versions = vec![resource.version.clone()];
            return Ok(Some(Served { versions, resource, has_scale: false }));
        }
        let known = self.catalog.discovered.lock().get(kind).cloned();
        if let Some((served, _)) = known.filter(|(_, at)| at.elapsed() < FRESH) {
            return Ok(Some(served));
        }
        let served = self.discover(kind).await?;
        let entry = served.clone().map(|served| (kind.clone(), (served, Instant::now())));
        self.catalog.discovered.lock().extend(entry);
        Ok(served)
    }

    /// A workload, read into any type.
    pub async fn target<T: DeserializeOwned>(
        &self,
        namespace: &str,
        target: &Target,
    ) -> Result<Option<T>> {
        let Some(served) = self.served(&target.kind).await? else { return Ok(None) };
        self.get(&Query::new(served.resource, namespace).named(&target.name)).await
    }

    /// Makes a workload of a manifest whose kind is not built in.
    ///
    /// A custom kind's size comes from its path in the allow-list, or else its `scale` subresource.
    pub async fn interpret(&self, kind: &Kind, manifest: &Value) -> Result<Workload> {
        let workload = Workload::deserialize(manifest).map_err(Error::unreadable)?;
        // Such a controller may surge beyond its size, as if it still acted on an earlier spec.
        let mut workload = Workload { settled: false, ..workload };
        if !kind.is_custom() {
            return Ok(workload);
        }
        let allow_list = self.allow_list();
        let path = allow_list.replicas_path(kind);
        let size = path.and_then(|path| replicas_path::read(manifest, path).ok());
        // Its own `selector` may select anything.
        workload.selector = Default::default();
        let served = self.served(kind).await?.filter(|served| served.has_scale);
        let Some(served) = served.filter(|_| size.is_none() && allow_list.get(kind).is_some())
        else {
            return Ok(workload.sized(size));
        };
        let scale = Query::at(served.resource, &workload.id)
            .request()
            .get_subresource("scale", &workload.id.name);
        // It fails for an object that lacks its replicas field, which must not fail the whole kind.
        let Ok(Scale { spec, status, .. }) = self.send(scale).await else {
            return Ok(workload.sized(None));
        };
        workload.selector =
            status.and_then(|status| parse_selector(&status.selector?)).unwrap_or_default();
        Ok(workload.sized(spec.and_then(|spec| spec.replicas).unwrap_or(0).try_into().ok()))
    }

    /// Keeps this client's allow-list up to date. Yields once it is first read, and on each change.
    pub fn follow_allow_list(&self) -> impl Stream<Item = ()> + Send + use<> {
        let id = Id::new(self.namespace(), AllowList::CONFIG_MAP);
        let (catalog, mut is_first, mut is_listed) = (self.catalog.clone(), true, false);
        self.watch(&Query::one::<ConfigMap>(&id)).filter_map(move |event| {
            let found = matches!(event, Event::Applied(_));
            let config_map = match (event, std::mem::replace(&mut is_listed, found)) {
                (Event::Applied(config_map), _) => config_map,
                (Event::Deleted(_), _) | (Event::ListEnded, false) => Value::Null,
                (Event::ListStarted, _) | (Event::ListEnded, true) => {
                    return std::future::ready(None);
                }
            };
            let mut list = catalog.allow_list.write();
            let new = list.updated(&config_map);
            if let Some(error) = new.error() {
                tracing::warn!(error, "keeping the last good allow-list");
            }
            let (is_first, changed) = (std::mem::take(&mut is_first), new != **list);
            if changed {
                tracing::info!("the allow-list changed");
                *list = Arc::new(new);
                catalog.discovered.lock().clear();
            }
            std::future::ready((is_first || changed).then_some(()))
        })
    }

    /// Finds the versions that serve a kind. It chooses the version in the allow-list, or else the
    /// group's preferred version.
    ///
    /// `kube::discovery` in kube 5.3 is not used. Its `group` starts from `/apis`, which the
    /// webhook's offline mode does not serve, and fails if any version of the group answers 404.
    /// Its `pinned_kind` reads a single version, and bypasses our timeout for an answer that
    /// stalls.
    async fn discover(&self, kind: &Kind) -> Result<Option<Served>> {
        let Some(group) = self.discovery::<APIGroup>(kind.group()).await? else { return Ok(None) };
        let wanted = self.catalog.allow_list.read().get(kind).map(|entry| entry.version.clone());
        let (mut chosen, mut versions) = (None, Vec::new());
        // The group lists its preferred version first.
        for version in group.versions {
            let list = self.discovery::<APIResourceList>(&version.group_version).await?;
            let resources = list.map(|list| list.resources).unwrap_or_default();
            let mut whole = resources.iter().filter(|found| !found.name.contains('/'));
            let Some(found) = whole.find(|found| found.kind == kind.name()) else { continue };
            if chosen.is_none() || wanted.as_ref() == Some(&version.version) {
                let name = GroupVersionKind::gvk(kind.group(), &version.version, kind.name());
                let has_scale =
                    resources.iter().any(|other| other.name == format!("{}/scale", found.name));
                chosen = Some((ApiResource::from_gvk_with_plural(&name, &found.name), has_scale));
            }
            versions.push(version.version);
        }
        Ok(chosen.map(|(resource, has_scale)| Served { resource, versions, has_scale }))
    }

    async fn discovery<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let request = http::Request::get(format!("/apis/{path}")).body(Vec::new());
        Error::optional(self.send(request.map_err(kube::core::request::Error::BuildRequest)).await)
    }
}
