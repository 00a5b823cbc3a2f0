//! Reading the workloads that SpreadPolicies rule on.

use std::collections::HashMap;

use serde_json::Value;
use spread_core::{fleet::Candidate, json::name, objects::Kind};

use super::{Client, Error, Query, Result};

impl Client {
    /// The workloads of one kind in a namespace. There are none while the kind's CRD is not installed.
    pub async fn candidates(&self, namespace: &str, kind: &Kind) -> Result<Vec<Candidate>> {
        let Some(served) = self.served(kind).await? else { return Ok(Vec::new()) };
        let listed = match self.list::<Value>(&Query::new(served.resource, namespace)).await {
            // The CRD has been removed since it was discovered.
            Err(Error::NotFound) if kind.resource().is_none() => Vec::new(),
            listed => listed?,
        };
        Ok(listed.into_iter().filter_map(|manifest| Candidate::new(kind, manifest)).collect())
    }

    /// Gives each Rollout that has a `workloadRef` the pod template that it refers to. That takes one
    /// request for each kind of source, which is a list only if several workloads need that kind.
    pub async fn resolve_templates(&self, namespace: &str, workloads: &mut [Candidate]) -> Result {
        let mut by_resource = HashMap::<_, Vec<_>>::new();
        for workload in workloads {
            if let Some((resource, source)) = workload.template_source() {
                by_resource.entry(resource).or_default().push((source, workload));
            }
        }
        for (resource, wanted) in by_resource {
            let query = Query::new(resource, namespace);
            let found: Vec<Value> = match &wanted[..] {
                [(source, _)] => Vec::from_iter(self.get(&query.named(source)).await?),
                _ => self.list(&query).await?,
            };
            let found: HashMap<_, _> =
                found.iter().map(|source| (name(&source["metadata"]), source)).collect();
            for (source, workload) in wanted {
                if let Some(source) = found.get(source.as_str()) {
                    workload.take_template(source);
                }
            }
        }
        Ok(())
    }
}
