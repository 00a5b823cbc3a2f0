//! An API server made of manifests, for trying the webhook with nothing but `curl`.
//!
//! It behaves as if every admitted create and delete happened at once, and were counted at once.

use std::{collections::BTreeMap, convert::Infallible, path::Path, sync::Arc};

use anyhow::ensure;
use axum::http::{Method, Request, Response, StatusCode};
use futures::stream;
use kube::{
    client::Body,
    core::{ApiResource, GroupVersion, GroupVersionKind},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    api::{Matched, WorkloadSpreadStatus, marks},
    json::object_at,
    objects::{Kind, Owner, Pod, Target, Workload},
    spread::Spread,
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{Client, Event},
    manifests::{self, Bundle},
};

pub struct Offline(Mutex<Objects>);

#[derive(Default)]
struct Objects {
    stored: BTreeMap<Address, Value>,
    /// By namespace and owner, the last pod that was reviewed.
    reviewed: BTreeMap<(String, Target), Pod>,
    version: u64,
}

/// Where an object is served, in any version of its group. The name is empty for a list.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Address {
    group: String,
    plural: String,
    namespace: String,
    name: String,
}

impl Offline {
    /// Reads a folder, and returns the server and a client of it, whose cache has the spreads.
    ///
    /// Call it within a tokio runtime, because kube's client spawns a task.
    pub fn load(folder: &Path) -> anyhow::Result<(Arc<Self>, CachedCluster)> {
        let manifests = manifests::read(folder, false)?;
        let files = Bundle::new(manifests.clone(), "default")?;
        let (has_spreads, folder) = (!files.spreads.is_empty(), folder.display());
        ensure!(has_spreads, "{folder} holds no WorkloadSpread; add one as a .yaml file");
        for (_, manifest) in &files.spreads {
            manifest.typed::<Spread>()?.layout.map_err(|wrong| manifest.error(wrong))?;
        }
        let mut objects = Objects::default();
        manifests.into_iter().for_each(|manifest| objects.add(manifest.object));
        let spreads = objects.spreads().map(Event::Applied).collect::<Vec<_>>();

        let offline = Arc::new(Self(Mutex::new(objects)));
        let server = offline.clone();
        let service = tower::service_fn(move |request| server.clone().serve(request));
        let client = Client::from(kube::Client::new(service, "default"));
        client.set_allow_list(files.allow_list.unwrap_or_default());
        let cached = CachedCluster::new(client);
        for event in spreads.into_iter().chain([Event::ListEnded]) {
            cached.cache.apply(event);
        }
        Ok((offline, cached))
    }

    /// Makes up the owner of a pod under review, unless the files have it, so that a WorkloadSpread
    /// alone is enough. A ReplicaSet belongs to the Deployment that its name suggests.
    pub fn expect_owner(&self, namespace: &str, pod: &Pod) {
        let Some(Owner { target, .. }) = pod.owner.as_deref() else { return };
        let mut objects = self.0.lock();
        if objects.workload(namespace, target).is_none() {
            let mut manifest = bare_manifest(namespace, target);
            if target.kind == Kind::ReplicaSet
                && let Some((name, _hash)) = target.name.rsplit_once('-')
            {
                let parent = Target { kind: Kind::Deployment, name: name.into() };
                manifest["metadata"]["ownerReferences"] = json!([reference(&parent, "")]);
            }
            objects.add(manifest);
        }
        objects.reviewed.insert((namespace.into(), target.clone()), pod.clone());
    }

    async fn serve(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<axum::body::Body>, Infallible> {
        let (request, body) = request.into_parts();
        let (path, query) = (request.uri.path(), request.uri.query().unwrap_or_default());
        if query.contains("watch=true") {
            // Only spreads ever change, and no one watches them here. So a watch gets only bookmarks,
            // without which the client would take it for dead.
            let bookmark = stream::unfold((), async |()| {
                tokio::time::sleep(spread_core::timers::WATCH_TERM).await;
                let line = json!({"type": "BOOKMARK", "object": {"metadata": {}}});
                Some((Ok::<_, Infallible>(format!("{line}\n")), ()))
            });
            return Ok(Response::new(axum::body::Body::from_stream(bookmark)));
        }
        let body = body.collect_bytes().await.unwrap_or_default();
        let mut objects = self.0.lock();
        let answer = match Address::parse(path) {
            None => objects.discover(path),
            Some(address) if request.method == Method::PUT => {
                objects.write_status(&address, serde_json::from_slice(&body).unwrap_or_default())
            }
            Some(_) if request.method != Method::GET => Err(StatusCode::FORBIDDEN),
            Some(address) if address.name.is_empty() => Ok(objects.list(&address, query)),
            Some(address) => objects.stored.get(&address).cloned().ok_or(StatusCode::NOT_FOUND),
        };
        let mut response = Response::default();
        match answer {
            Ok(object) => *response.body_mut() = object.to_string().into(),
            Err(status) => *response.status_mut() = status,
        }
        Ok(response)
    }
}

impl Objects {
    fn add(&mut self, mut manifest: Value) {
        let Some(address) = Address::of(&manifest) else { return };
        let is_workload = Kind::in_group(&address.group, text(&manifest["kind"])).is_some();
        self.version += 1;
        let metadata = &mut manifest["metadata"];
        metadata["namespace"] = json!(address.namespace);
        metadata["resourceVersion"] = json!(self.version.to_string());
        metadata["generation"] = json!(1);
        if is_workload {
            // An empty UID matches any, so a review from any cluster finds its pod's owner.
            metadata["uid"] = json!("");
        }
        // Each spread has been counted, and no workload is still acting on an earlier spec.
        object_at(&mut manifest, &["status"]).insert("observedGeneration".into(), json!(1));
        self.stored.insert(address, manifest);
    }

    fn workload(&self, namespace: &str, target: &Target) -> Option<&Value> {
        self.stored.get(&Address::of(&bare_manifest(namespace, target))?)
    }

    /// Whether `owner` is `target`, or belongs to it through a chain of stored workloads.
    fn is_within(&self, namespace: &str, owner: &Target, target: &Target) -> bool {
        let parent = |child: &Target| {
            Some(Workload::deserialize(self.workload(namespace, child)?).ok()?.owner?.target)
        };
        let chain = std::iter::successors(Some(owner.clone()), parent);
        chain.take(Owner::LONGEST_CHAIN).any(|link| link == *target)
    }

    fn spreads(&self) -> impl Iterator<Item = Spread> {
        let manifests =
            self.stored.iter().filter(|(address, _)| address.plural == "workloadspreads");
        manifests.filter_map(|(_, manifest)| Spread::deserialize(manifest).ok())
    }

    /// Selectors are ignored, so a list has every object of its resource and namespace.
    fn list(&self, list: &Address, query: &str) -> Value {
        let is_listed = |address: &Address| {
            (&address.group, &address.plural) == (&list.group, &list.plural)
                && (list.namespace.is_empty() || address.namespace == list.namespace)
        };
        let stored = self.stored.iter().filter(|(address, _)| is_listed(address));
        // Only a check of the ledger filters pods by phase, and it must find the pods that the
        // ledger has counted, and not those of the files.
        let items = if list.plural == "pods" && query.contains("status.phase") {
            self.counted_pods(&list.namespace)
        } else {
            stored.map(|(_, manifest)| manifest.clone()).collect()
        };
        json!({"metadata": {"resourceVersion": self.version.to_string()}, "items": items})
    }

    /// Makes up the pods that the ledgers count. Each gets the owner of a reviewed pod of its revision.
    fn counted_pods(&self, namespace: &str) -> Vec<Value> {
        let mut pods = Vec::new();
        for spread in self.spreads().filter(|spread| spread.id.namespace == namespace) {
            let Some(layout) = spread.in_force() else { continue };
            for (revision, entries) in &spread.status.versioned_subset_statuses {
                let owner = self.reviewed.iter().find_map(|((its_namespace, owner), pod)| {
                    let is_match = its_namespace == namespace
                        && layout.revision_of(pod) == revision
                        && self.is_within(namespace, owner, &layout.target);
                    if is_match { pod.owner.as_deref() } else { None }
                });
                let Some(Owner { target, uid }) = owner else { continue };
                for entry in entries {
                    let (name, subset) = (spread.id.name.clone(), entry.name.clone());
                    let metadata = json!({
                        "labels": {"pod-template-hash": revision},
                        "annotations": {marks::MATCHED: json!(Matched { name, subset, uid: None }).to_string()},
                        "ownerReferences": [reference(target, uid)],
                    });
                    pods.extend(vec![json!({"metadata": metadata}); entry.counted() as usize]);
                }
            }
        }
        pods
    }

    /// Stores a spread's status, with each record counted as done.
    fn write_status(&mut self, address: &Address, written: Value) -> Result<Value, StatusCode> {
        let stored = self.stored.get_mut(address).ok_or(StatusCode::NOT_FOUND)?;
        if stored["metadata"]["resourceVersion"] != written["metadata"]["resourceVersion"] {
            return Err(StatusCode::CONFLICT);
        }
        let mut status = WorkloadSpreadStatus::deserialize(&written["status"]).unwrap_or_default();
        for entry in status.versioned_subset_statuses.values_mut().flatten() {
            let created = std::mem::take(&mut entry.creating_pods).len() as i32;
            let deleted = std::mem::take(&mut entry.deleting_pods).len() as i32;
            entry.replicas = entry.replicas.saturating_add(created - deleted).max(0);
        }
        self.version += 1;
        stored["metadata"]["resourceVersion"] = json!(self.version.to_string());
        stored["status"] = json!(status);
        Ok(stored.clone())
    }

    /// Answers `/apis/GROUP` and `/apis/GROUP/VERSION` with what the stored objects show.
    fn discover(&self, path: &str) -> Result<Value, StatusCode> {
        let asked = path.trim_start_matches("/apis/");
        let (mut versions, mut resources) = (Vec::new(), Vec::new());
        for (address, manifest) in &self.stored {
            let group_version = text(&manifest["apiVersion"]);
            let version = group_version.rsplit('/').next();
            if address.group == asked {
                versions.push(json!({"groupVersion": group_version, "version": version}));
            } else if group_version == asked {
                let (name, kind) = (&address.plural, &manifest["kind"]);
                resources.push(json!({"name": name, "kind": kind, "namespaced": true}));
            }
        }
        versions.dedup();
        match (versions.is_empty(), resources.is_empty()) {
            (false, _) => Ok(json!({"name": asked, "versions": versions})),
            (_, false) => Ok(json!({"groupVersion": asked, "resources": resources})),
            (true, true) => Err(StatusCode::NOT_FOUND),
        }
    }
}

impl Address {
    fn of(manifest: &Value) -> Option<Self> {
        let GroupVersion { group, version } = text(&manifest["apiVersion"]).parse().ok()?;
        let (kind, metadata) = (text(&manifest["kind"]), &manifest["metadata"]);
        let plural = ApiResource::from_gvk(&GroupVersionKind::gvk(&group, &version, kind)).plural;
        let namespace = match (kind, text(&metadata["namespace"])) {
            ("Node" | "PersistentVolume" | "RuntimeClass" | "SpreadPolicy", _) => "",
            (_, "") => "default",
            (_, given) => given,
        };
        let name = metadata["name"].as_str()?.into();
        Some(Self { group, plural, namespace: namespace.into(), name })
    }

    fn parse(path: &str) -> Option<Self> {
        let parts: Vec<_> = path.split('/').skip(1).collect();
        let (group, rest) = match &parts[..] {
            ["api", _, rest @ ..] => ("", rest),
            ["apis", group, _, rest @ ..] => (*group, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", rest),
        };
        let (plural, name) = (*rest.first()?, rest.get(1).copied().unwrap_or_default());
        let [group, plural, namespace, name] = [group, plural, namespace, name].map(String::from);
        Some(Self { group, plural, namespace, name })
    }
}

/// A manifest that only names a workload.
fn bare_manifest(namespace: &str, Target { kind, name }: &Target) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": format!("{}/v1", kind.group()), "kind": kind.name(), "metadata": metadata})
}

fn reference(Target { kind, name }: &Target, uid: &str) -> Value {
    let api_version = format!("{}/v1", kind.group());
    json!({"apiVersion": api_version, "kind": kind.name(), "name": name, "uid": uid, "controller": true})
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
