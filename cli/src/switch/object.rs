//! An object that has switches: a WorkloadSpread, a SpreadPolicy or a Rebalancer.

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value, json};
use spread_core::{
    fleet::{grant_of, is_taken_over},
    json::{items, name},
    objects::Target,
    rebalancer::Handover,
    spread::{Grant, Spread},
};
use spread_shared::cluster::{Client, Error, Query};

pub struct Object {
    pub query: Query,
    pub manifest: Value,
    /// What a policy has given it, if a policy keeps it.
    pub grant: Option<Grant>,
    /// The workloads that its spec names: a spread's target, or both sides of a handover.
    pub targets: Vec<Target>,
}

/// A kind that is not installed has no objects.
pub async fn list(client: &Client, query: Query) -> anyhow::Result<Vec<Object>> {
    let listed = Error::optional(client.list::<Value>(&query).await);
    let listed = listed.with_context(|| format!("cannot list {}", query.resource.plural))?;
    Ok(listed.into_iter().flatten().map(|manifest| Object::new(&query, manifest)).collect())
}

impl Object {
    /// `source` is the query that returned the manifest.
    pub fn new(source: &Query, manifest: Value) -> Self {
        let text = |field: &str| manifest["metadata"][field].as_str().unwrap_or_default();
        let query = Query::new(source.resource.clone(), text("namespace")).named(text("name"));
        let (grant, targets) = match source.resource.kind.as_str() {
            "WorkloadSpread" => {
                let spread = Spread::deserialize(&manifest).ok();
                let layout = spread.as_ref().and_then(Spread::in_force);
                let origin = spread.as_ref().and_then(Spread::origin);
                let target = layout.map(|layout| layout.target.clone());
                (origin.map(|origin| origin.grant.clone()), Vec::from_iter(target))
            }
            "Rebalancer" => {
                let is_generated =
                    manifest["spec"]["workloadSpread"] == text("name") && !is_taken_over(&manifest);
                let handover = Handover::deserialize(&manifest["spec"]["handover"]);
                let sides = handover.iter().flat_map(|one| [one.from.target(), one.to.target()]);
                (grant_of(&manifest).filter(|_| is_generated), sides.collect())
            }
            _ => (None, Vec::new()),
        };
        Self { query, manifest, grant, targets }
    }

    pub fn is_policy(&self) -> bool {
        self.query.resource.kind == "SpreadPolicy"
    }

    pub fn spec(&self) -> &Value {
        &self.manifest["spec"]
    }

    /// For a Rebalancer, the name of the spread whose pods it moves.
    pub fn spread(&self) -> Option<&str> {
        self.spec()["workloadSpread"].as_str()
    }

    /// The JSON pointer to the subsets, from the spec.
    pub fn subsets_pointer(&self) -> &'static str {
        if self.is_policy() { "/template/subsets" } else { "/subsets" }
    }

    pub fn subsets(&self) -> impl Iterator<Item = &str> {
        self.spec().pointer(self.subsets_pointer()).into_iter().flat_map(items).map(name)
    }

    /// The JSON patch operations that fail if the spec has changed since it was read.
    ///
    /// They test the generation and not the `resourceVersion`. In an incident the status can change
    /// so often that a write which depends on it would never succeed.
    pub fn guard(&self) -> [Value; 2] {
        ["uid", "generation"].map(|field| {
            let value = &self.manifest["metadata"][field];
            json!({"op": "test", "path": format!("/metadata/{field}"), "value": value})
        })
    }
}
