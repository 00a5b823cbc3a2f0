//! The requests that several processes make about spreads, workloads and what their pods need.

use std::collections::BTreeSet;

use k8s_openapi::api::{core::v1 as core, node::v1 as node};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use spread_core::{
    api::{WorkloadSpread, WorkloadSpreadStatus, marks::is_domain},
    fleet::{Fleet, Prerequisite},
    objects::{Claim, Id, Pod, RuntimeClass, Target, Workload},
    spread::Spread,
    validation::template_of,
};

use super::{Client, Error, Query, Result, Write};

impl Client {
    pub async fn spread(&self, id: &Id) -> Result<Option<Spread>> {
        self.get(&Query::one::<WorkloadSpread>(id)).await
    }

    /// The spreads whose target has this name, and perhaps others of the namespace.
    pub async fn spreads_for(&self, target: &Id) -> Result<Vec<Spread>> {
        let all = Query::spreads(&target.namespace);
        let named = all.clone().with_fields(format!("spec.targetRef.name={}", target.name));
        match self.list(&named).await {
            // Kruise's CRD does not offer that selector.
            Err(Error::Refused(_)) => self.list(&all).await,
            listed => listed,
        }
    }

    /// Replaces the status, unless the spread has changed since `base`.
    pub async fn write_status(
        &self,
        base: &Spread,
        status: &WorkloadSpreadStatus,
    ) -> Result<Spread> {
        let query = Query::one::<WorkloadSpread>(&base.id);
        self.write(&query, Write::Status(json!(status), base.version)).await
    }

    /// The whole manifest of a workload.
    pub async fn manifest(&self, namespace: &str, target: &Target) -> Result<Option<Value>> {
        self.target(namespace, target).await
    }

    pub async fn workload(&self, namespace: &str, target: &Target) -> Result<Option<Workload>> {
        if target.kind.is_built_in() {
            return self.target(namespace, target).await;
        }
        match self.target(namespace, target).await? {
            Some(manifest) => self.interpret(&target.kind, &manifest).await.map(Some),
            None => Ok(None),
        }
    }

    /// A workload, and from the same read the template that it makes its pods from, if that is known.
    pub async fn workload_with_template(
        &self,
        namespace: &str,
        target: &Target,
    ) -> Result<Option<(Workload, Option<Value>)>> {
        let Some(manifest) = self.target::<Value>(namespace, target).await? else {
            return Ok(None);
        };
        let workload = if target.kind.is_built_in() {
            Workload::deserialize(&manifest).map_err(Error::unreadable)?
        } else {
            self.interpret(&target.kind, &manifest).await?
        };
        // An operator may put anything in its pods, beyond its template.
        let template = if target.kind.is_custom() { None } else { template_of(&manifest) };
        Ok(Some((workload, template.cloned())))
    }

    /// The PersistentVolumeClaims of these names, with where their volumes can be reached from.
    pub async fn claims(&self, namespace: &str, names: &BTreeSet<String>) -> Result<Vec<Claim>> {
        let mut claims = Vec::new();
        for name in names {
            claims.push(self.claim(namespace, name).await?);
        }
        Ok(claims)
    }

    /// The RuntimeClasses of these names that exist.
    pub async fn runtime_classes(&self, names: &BTreeSet<String>) -> Result<Vec<RuntimeClass>> {
        let mut classes = Vec::new();
        for name in names.iter().filter(|name| is_domain(name)) {
            classes.extend(self.get(&Query::all::<node::RuntimeClass>("").named(name)).await?);
        }
        Ok(classes)
    }

    /// The unfinished pods that a workload's selector matches. Only their metadata is filled in.
    pub async fn pods(&self, of: &Workload) -> Result<Vec<Pod>> {
        let pods = Query::pods(&of.id.namespace).labelled(of.selector.to_string()).metadata();
        self.list(&pods.with_fields("status.phase!=Succeeded,status.phase!=Failed")).await
    }

    /// All the pods that it matches with their spec and status, which is several times as large.
    pub async fn whole_pods(&self, of: &Workload) -> Result<Vec<Pod>> {
        self.list(&Query::pods(&of.id.namespace).labelled(of.selector.to_string())).await
    }

    /// The present manifest of the pod that has this one's name.
    pub async fn pod_manifest(&self, pod: &Pod) -> Result<Option<Value>> {
        self.get(&Query::pod(&pod.id)).await
    }

    /// Creates a pod as a dry run, to learn whether the API server would take it.
    pub async fn try_pod(&self, namespace: &str, pod: &Value) -> Result {
        let write = Write::TryCreate(pod.clone());
        self.write::<IgnoredAny>(&Query::pods(namespace), write).await.map(drop)
    }

    /// The prerequisites of a fleet that the pods of a namespace lack.
    pub async fn missing(&self, fleet: &Fleet, namespace: &str) -> Result<Vec<Prerequisite>> {
        let mut missing = Vec::new();
        for prerequisite in fleet.prerequisites() {
            let (resource, id) = prerequisite.address(namespace);
            if self.get::<IgnoredAny>(&Query::at(resource, &id).metadata()).await?.is_none() {
                missing.push(prerequisite);
            }
        }
        Ok(missing)
    }

    /// Whether a query selects any object.
    pub async fn has_any(&self, query: &Query) -> Result<bool> {
        Ok(!self.page::<IgnoredAny>(&query.clone().metadata(), 1, None).await?.items.is_empty())
    }

    async fn claim(&self, namespace: &str, name: &str) -> Result<Claim> {
        // A pod is validated only after admission, and the name goes into a path.
        if !is_domain(name) {
            return Ok(Claim::new(name, &Value::Null, &Value::Null));
        }
        let claims = Query::all::<core::PersistentVolumeClaim>(namespace);
        let claim: Value = self.get(&claims.named(name)).await?.unwrap_or_default();
        let volume = match Claim::volume_name(&claim).filter(|volume| is_domain(volume)) {
            Some(volume) => {
                self.get(&Query::all::<core::PersistentVolume>("").named(volume)).await?
            }
            None => None,
        };
        Ok(Claim::new(name, &claim, &volume.unwrap_or_default()))
    }
}
