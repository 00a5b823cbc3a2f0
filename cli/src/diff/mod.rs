//! `diff`: what applying some files would do to the cluster. It only reads.

mod item;
mod moves;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spread_core::{
    api::{WorkloadSpread, WorkloadSpreadSpec},
    fleet::{Change, Fleet, Outcome},
    objects::{Id, Labels, Node, Target},
    outage::Coverage,
    spread::{Spread, Switches},
    validation,
};
use spread_shared::{
    cluster::{Client, Query},
    manifests::{Bundle, Manifest},
};

use self::{
    item::{Action, Item, LiveNamespace},
    moves::Mover,
};
use crate::{
    cluster::{self, Inventory},
    connect::Scope,
    files::{self, Files},
    fleet::{self, SiteData, proposal},
    output::{self, Printer},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,

    /// Show what a policy does in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    items: Vec<Item>,
    /// How many namespaces the files' policies select that this report does not cover.
    other_namespaces: usize,
}

/// The inputs of the comparison that all namespaces share.
struct Comparison<'a> {
    client: &'a Client,
    files: &'a Bundle,
    nodes: &'a [Node],
    /// The policies as they will be. `None` if the files hold none.
    fleet: Option<Fleet>,
    coverage: Option<Coverage>,
}

impl Args {
    pub async fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<()> {
        let (client, current) = scope.connect(false).await?;
        let files = &self.files.read_to_apply(&client, &current).await?;
        let nodes: Vec<Node> = client.list(&Query::nodes()).await.context("cannot list nodes")?;
        let mut comparison =
            Comparison { client: &client, files, nodes: &nodes, fleet: None, coverage: None };
        let mut namespaces: BTreeMap<_, _> =
            files.spreads.iter().map(|(id, _)| (id.namespace.clone(), None)).collect();
        let mut other_namespaces = 0;
        if files.policies().next().is_some() {
            let (before, after) = proposal::fleets(&client, files, &nodes).await?;
            let named: BTreeSet<_> =
                files.policies().map(|one| one.text("/metadata/name")).collect();
            let theirs =
                || before.all().chain(after.all()).filter(|policy| named.contains(&*policy.name));
            let is_named = |name: &String| {
                *name == current || files.workloads.keys().any(|(_, id)| id.namespace == *name)
            };
            for (name, labels) in proposal::namespaces(&client, "", files).await? {
                let is_selected = theirs().any(|policy| policy.selects_namespace(&labels));
                if namespaces.contains_key(&name)
                    || (is_selected && (self.all_namespaces || is_named(&name)))
                {
                    namespaces.insert(name, Some(labels));
                } else {
                    other_namespaces += usize::from(is_selected);
                }
            }
            (comparison.fleet, comparison.coverage) =
                (Some(after), proposal::coverage(&client).await);
        }
        let items = stream::iter(namespaces).map(|(name, labels)| comparison.within(name, labels));
        printer.print(&Report {
            items: items.buffered(cluster::CONCURRENT_REQUESTS).try_concat().await?,
            other_namespaces,
        })
    }
}

impl Comparison<'_> {
    async fn within(&self, namespace: String, labels: Option<Labels>) -> anyhow::Result<Vec<Item>> {
        let (&Self { client, files, nodes, .. }, namespace) = (self, namespace.as_str());
        let before = cluster::spreads_if_installed(client, namespace).await?;
        let before = Vec::from_iter(before.into_iter().flatten().map(Arc::new));
        let inventory = &Inventory::read(client, namespace, "", &cluster::DELEGATES).await?;
        let movers = Mover::in_files(files, namespace);
        let mut present = LiveNamespace { namespace, inventory, nodes, before: &before, movers };
        let mut items = BTreeMap::new();
        for (id, manifest) in files.spreads.iter().filter(|(id, _)| id.namespace == namespace) {
            let (target, item) = self.own_spread(id, manifest, &present).await?;
            items.insert(target, item);
        }
        let Some((fleet, labels)) = self.fleet.as_ref().zip(labels) else {
            return Ok(items.into_values().collect());
        };

        let mut surroundings = SiteData::in_files(files, namespace, fleet);
        surroundings.add_namespace(namespace, labels, &before, self.coverage.as_ref());
        surroundings.complete(client, namespace, fleet).await?;
        let nodes = &Vec::from_iter(nodes);
        let plan = surroundings.site(nodes).plan(fleet, &surroundings.workloads);
        for (spread, mover) in Mover::generated(fleet, namespace, &plan.rulings) {
            present.movers.entry(spread).or_insert(mover);
        }
        let changes: BTreeMap<_, _> =
            plan.changes.iter().filter_map(|change| Some((change.target()?, change))).collect();

        // Several policies may rule on one workload. Show the ruling that takes effect, or else the
        // ruling of a policy in the files.
        let mut rulings = Vec::from_iter(&plan.rulings);
        rulings.sort_by_key(|ruling| !matches!(changes.get(&ruling.workload.target), Some(Change::Create(by, _) | Change::Update(by, ..)) if by.name == ruling.policy.name));
        for ruling in rulings {
            let (policy, target) = (&ruling.policy, &ruling.workload.target);
            let is_given = files.policies().any(|one| one.text("/metadata/name") == policy.name);
            let action = match (&ruling.outcome, changes.get(target)) {
                _ if items.contains_key(target) => continue,
                (Outcome::Covered, Some(Change::Create(..))) if policy.is_enforced() => {
                    Action::Create
                }
                (Outcome::Covered, Some(Change::Update(..))) if policy.is_enforced() => {
                    Action::Update
                }
                (_, Some(Change::Delete(_))) => Action::Delete,
                _ if !is_given => continue,
                (Outcome::Covered, _) if policy.is_enforced() => Action::Unchanged,
                (Outcome::Covered, _) => Action::Audit,
                _ => Action::Skip,
            };
            let mut after = None;
            if !matches!(action, Action::Skip | Action::Delete) {
                // Switches that were set by hand on the workload's spread survive the update, so
                // start from the stored spread.
                let mut existing = None;
                if let Some(spread) = present.in_force(target).filter(|one| {
                    one.origin().is_some_and(|origin| origin.set_by_hand() != Switches::default())
                }) {
                    existing = client.get(&Query::one::<WorkloadSpread>(&spread.id)).await?;
                }
                after = Some(Spread::deserialize(policy.manifest(namespace, target, existing))?);
            }
            let mut item =
                present.item(action, target, Some(&ruling.workload.manifest), after.as_ref());
            (item.policy, (item.reason, item.message)) =
                (Some(policy.name.clone()), fleet::obstacle(&ruling.outcome).unzip());
            items.insert(target.clone(), item);
        }
        for (target, _) in changes.iter().filter(|(_, change)| matches!(change, Change::Delete(_)))
        {
            if !items.contains_key(*target) {
                let manifest: Option<Value> = client.target(namespace, target).await?;
                let mut item = present.item(Action::Delete, target, manifest.as_ref(), None);
                (item.reason, item.message) =
                    (Some("NotSelected"), Some("No policy selects it any more".into()));
                items.insert((*target).clone(), item);
            }
        }
        Ok(items.into_values().collect())
    }

    async fn own_spread(
        &self,
        id: &Id,
        manifest: &Manifest,
        present: &LiveNamespace<'_>,
    ) -> anyhow::Result<(Target, Item)> {
        let live: Option<Value> = self.client.get(&Query::one::<WorkloadSpread>(id)).await?;
        let object = fleet::closures::with_closures(manifest.object.clone(), live.as_ref());
        let manifest = &Manifest { object, source: manifest.source.clone() };
        let (after, spec): (Spread, _) = (manifest.typed()?, files::spec(manifest)?);
        let target = &after.layout.as_ref().map_err(|wrong| manifest.error(wrong))?.target;
        let workload = match self.files.workload(&id.namespace, target) {
            Some(given) => Some(given.object.clone()),
            None => self
                .client
                .target(&id.namespace, target)
                .await
                .with_context(|| format!("cannot read {target}"))?,
        };
        let live = live.and_then(|live| WorkloadSpreadSpec::deserialize(&live["spec"]).ok());
        let (previous_target, rival) =
            (live.as_ref().and_then(|spec| spec.target_ref.target()), present.in_force(target));
        let context = validation::Context {
            previous_target: previous_target.as_ref(),
            stored: live.as_ref().map_or(&[], |spec| &spec.subsets),
            rival: rival
                .filter(|one| one.origin().is_none() && one.id != *id)
                .map(|one| &*one.id.name),
            workload: workload.as_ref(),
            is_target_missing: workload.is_none(),
            nodes: Some(self.nodes),
            ..validation::Context::default()
        };
        let wrong = validation::check(&spec, context);
        ensure!(
            wrong.is_empty(),
            manifest.error(format!("the cluster would refuse this: {wrong}"))
        );
        for warning in validation::warnings(&spec, context).0 {
            eprintln!("warning: {}: {warning}", manifest.source);
        }
        let action = live.map_or(Action::Create, |live| {
            if live == spec { Action::Unchanged } else { Action::Update }
        });
        Ok((target.clone(), present.item(action, target, workload.as_ref(), Some(&after))))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.items.iter().filter(|item| item.is_news()).collect();
        if !shown.is_empty() {
            let header = Item::HEADER.map(String::from).to_vec();
            output::table(
                f,
                "",
                &Vec::from_iter([header].into_iter().chain(shown.iter().map(|item| item.row()))),
            )?;
        }
        if shown.iter().any(|item| item.has_shape()) {
            writeln!(f, "A subset with 4/2 has 4 actual pods, and 2 are wanted.")?;
        }
        shown.iter().try_for_each(|item| item.notes(f))?;
        let mut counts = BTreeMap::<_, usize>::new();
        self.items.iter().for_each(|item| *counts.entry(item.action).or_default() += 1);
        let counts: Vec<_> =
            counts.iter().map(|(action, count)| format!("{count} {}", action.summary())).collect();
        writeln!(
            f,
            "{}.",
            if counts.is_empty() { "No workload is concerned".into() } else { counts.join(", ") }
        )?;
        match self.other_namespaces {
            0 => Ok(()),
            others => writeln!(f, "{others} more namespace(s) are selected; add -A to see them."),
        }
    }
}
