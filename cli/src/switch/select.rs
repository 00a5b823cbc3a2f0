//! Finding the objects on which a command sets its switch.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use spread_core::{
    api::WorkloadSpread,
    fleet::SpreadPolicy,
    objects::{Id, Target},
    rebalancer::Rebalancer,
};
use spread_shared::cluster::{Client, Query};

use super::{
    Switch,
    batch::Batch,
    object::{Object, list},
};
use crate::{
    cluster::Named,
    reference::{self, Reference},
};

#[derive(clap::Args)]
pub struct Selection {
    /// A WorkloadSpread as NAME, a SpreadPolicy as policy/NAME, or a workload as deploy/NAME and so on
    #[arg(value_parser = reference::parse, required_unless_present_any = ["all", "all_namespaces", "selector"])]
    #[arg(conflicts_with_all = ["all", "all_namespaces", "selector"])]
    objects: Vec<Reference>,

    /// Everything in the namespace
    #[arg(long)]
    all: bool,

    /// Every SpreadPolicy, and everything in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,

    /// Only those that have these labels, or whose workload has
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,
}

impl Selection {
    /// `None` if the objects are named.
    pub fn batch(&self) -> Option<Batch> {
        let batch = Batch { all_namespaces: self.all_namespaces, labels: self.selector.clone() };
        self.objects.is_empty().then_some(batch)
    }

    pub async fn find(
        &self,
        client: &Client,
        namespace: &str,
        switch: Switch<'_>,
    ) -> anyhow::Result<Vec<Object>> {
        let search = Search { client, namespace, wants_rebalancers: switch == Switch::Freeze };
        let mut found = Vec::new();
        if !self.objects.is_empty() {
            for reference in &self.objects {
                found.extend(search.named(reference).await?);
            }
            return Ok(found);
        }

        let labels = self.selector.as_deref().unwrap_or_default();
        if self.all_namespaces {
            found = list(client, Query::all::<SpreadPolicy>("").labelled(labels)).await?;
        }
        found.extend(search.labelled(labels).await?);
        let is_any_selected = !found.is_empty();
        found.retain(|object| switch.check(object).is_ok());
        match switch {
            _ if !found.is_empty() => Ok(found),
            Switch::Freeze => bail!("no Rebalancer, and no SpreadPolicy with rebalance, matches"),
            Switch::Close(subset) if is_any_selected => {
                bail!("none of those has a subset named {subset:?}")
            }
            _ => bail!("no WorkloadSpread or SpreadPolicy matches"),
        }
    }
}

/// A search for spreads, or for the Rebalancers that move their pods.
struct Search<'a> {
    client: &'a Client,
    namespace: &'a str,
    wants_rebalancers: bool,
}

impl Search<'_> {
    async fn named(&self, reference: &Reference) -> anyhow::Result<Vec<Object>> {
        let Self { client, namespace, .. } = *self;
        let spreads = Query::all::<WorkloadSpread>(namespace);
        let fix = "for a policy write policy/NAME, and for a workload deploy/NAME";
        let (found, missing) = match reference {
            Reference::Policy(name) => (
                list(client, Query::all::<SpreadPolicy>("").named(name)).await?,
                format!("no SpreadPolicy is named {name:?}"),
            ),
            Reference::Bare(name) | Reference::Spread(name) if self.wants_rebalancers => {
                let mut found = self.rebalancers().await?;
                let is_bare = matches!(reference, Reference::Bare(_));
                found.retain(|one| {
                    one.spread() == Some(name) || (is_bare && one.query.id.name == *name)
                });
                let what = format!("no Rebalancer has the name or the spread {name:?}");
                (found, format!("{what} in namespace {namespace}; {fix}"))
            }
            Reference::Bare(name) | Reference::Spread(name) => (
                list(client, spreads.named(name)).await?,
                format!("no WorkloadSpread is named {name:?} in namespace {namespace}; {fix}"),
            ),
            Reference::Workload(target) => {
                let is_chosen = |object: &Object| {
                    object.targets.iter().any(|one| reference::is_same(target, one))
                };
                let (spreads, rebalancers) = (self.spreads().await?, self.rebalancers().await?);
                let what = match self.wants_rebalancers {
                    true => "no Rebalancer moves the pods of",
                    false => "no WorkloadSpread targets",
                };
                let missing = format!("{what} {target} in namespace {namespace}");
                (self.choose(spreads, rebalancers, is_chosen), missing)
            }
            Reference::Pod(_) => {
                bail!("a pod has no such switch; name its workload, as in deploy/NAME")
            }
        };
        ensure!(!found.is_empty(), missing);
        Ok(found)
    }

    /// The objects that have these labels, or whose spread or workload has.
    async fn labelled(&self, labels: &str) -> anyhow::Result<Vec<Object>> {
        if labels.is_empty() {
            return if self.wants_rebalancers {
                self.rebalancers().await
            } else {
                self.spreads().await
            };
        }
        let (spreads, rebalancers) = (self.spreads().await?, self.rebalancers().await?);
        let objects = || spreads.iter().chain(&rebalancers);

        let mut own = BTreeSet::new();
        for first in [spreads.first(), rebalancers.first()].into_iter().flatten() {
            let query = Query::new(first.query.resource.clone(), self.namespace);
            own.extend(self.metadata(query, labels).await?.map(|one| one.metadata.uid));
        }
        let mut workloads = BTreeSet::new();
        for kind in BTreeSet::from_iter(objects().flat_map(|one| &one.targets).map(|one| &one.kind))
        {
            let Some(served) = self.client.served(kind).await? else { continue };
            let listed = self.metadata(Query::new(served.resource, self.namespace), labels).await?;
            workloads.extend(listed.map(|Named { metadata }| {
                (metadata.namespace, Target { kind: kind.clone(), name: metadata.name })
            }));
        }
        let is_chosen = |Object { query, manifest, targets, .. }: &Object| {
            let is_labelled =
                |target: &Target| workloads.contains(&(query.id.namespace.clone(), target.clone()));
            manifest["metadata"]["uid"].as_str().is_some_and(|uid| own.contains(uid))
                || targets.iter().any(is_labelled)
        };
        Ok(self.choose(spreads, rebalancers, is_chosen))
    }

    /// The chosen objects of the wanted kind. Choosing a spread also chooses its Rebalancers.
    fn choose(
        &self,
        mut spreads: Vec<Object>,
        mut rebalancers: Vec<Object>,
        is_chosen: impl Fn(&Object) -> bool,
    ) -> Vec<Object> {
        spreads.retain(&is_chosen);
        if !self.wants_rebalancers {
            return spreads;
        }
        let ids: BTreeSet<_> = spreads.into_iter().map(|spread| spread.query.id).collect();
        rebalancers.retain(|one| {
            let spread = one.spread().map(|name| Id::new(&one.query.id.namespace, name));
            is_chosen(one) || spread.is_some_and(|id| ids.contains(&id))
        });
        rebalancers
    }

    async fn spreads(&self) -> anyhow::Result<Vec<Object>> {
        list(self.client, Query::all::<WorkloadSpread>(self.namespace)).await
    }

    /// Empty unless they are wanted, so that the other switches need no right to read them.
    async fn rebalancers(&self) -> anyhow::Result<Vec<Object>> {
        if !self.wants_rebalancers {
            return Ok(Vec::new());
        }
        list(self.client, Query::all::<Rebalancer>(self.namespace)).await
    }

    async fn metadata(
        &self,
        query: Query,
        labels: &str,
    ) -> anyhow::Result<impl Iterator<Item = Named>> {
        let query = query.labelled(labels).metadata();
        let listed = self.client.list::<Named>(&query).await;
        Ok(listed.with_context(|| format!("cannot list {}", query.resource.plural))?.into_iter())
    }
}
