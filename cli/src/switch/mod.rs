//! `pause`, `resume`, `close` and `open`: the switches for an incident.

mod batch;

use std::{collections::BTreeSet, fmt, process::ExitCode};

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, stream};
use kube::api::Patch;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::{
    api::{WorkloadSpread, marks},
    fleet::SpreadPolicy,
    json::{items, name},
    objects::{Id, Target},
    spread::{Grant, Spread, Switches},
};
use spread_shared::cluster::{Client, Error, Query, Write};

use self::batch::{Batch, Batches};
use crate::{
    cluster::{CONCURRENT_REQUESTS, Named},
    connect::Scope,
    output::Printer,
    reference::{self, Reference},
};

#[derive(clap::Args)]
pub struct Args {
    /// A WorkloadSpread as NAME, a SpreadPolicy as policy/NAME, or a workload as deploy/NAME and so on
    #[arg(value_parser = reference::parse, required_unless_present_any = ["all", "all_namespaces", "selector"])]
    #[arg(conflicts_with_all = ["all", "all_namespaces", "selector"])]
    objects: Vec<Reference>,

    /// Every WorkloadSpread of the namespace
    #[arg(long)]
    all: bool,

    /// Every SpreadPolicy, and every WorkloadSpread of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Only those that have these labels, or whose workload has
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,

    /// With resume or open for many, also end what was paused or closed before, or for fewer of them
    #[arg(long)]
    force: bool,

    /// Only print what would change
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct SubsetArgs {
    /// The subset's name
    pub subset: String,

    #[command(flatten)]
    pub args: Args,
}

/// What to set: `paused` or, with a subset, its `closed`.
#[derive(Clone, Copy)]
pub struct Switch<'a> {
    pub subset: Option<&'a str>,
    pub is_on: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    dry_run: bool,
    items: Vec<Item>,
    #[serde(skip)]
    done: String,
}

#[derive(Serialize)]
struct Item {
    kind: String,
    namespace: String,
    name: String,
    changed: bool,
    /// Whether the object's switch stays on, because it was set by name or for a narrower
    /// selection.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    kept: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// A spread or a policy.
struct Object {
    query: Query,
    manifest: Value,
    spread: Option<Spread>,
}

impl Args {
    pub async fn run(
        &self,
        switch: Switch<'_>,
        scope: &Scope,
        printer: Printer,
    ) -> anyhow::Result<ExitCode> {
        let (client, namespace) = scope.connect(self.all_namespaces).await?;
        let mut objects = self.find(&client, &namespace).await?;
        ensure!(!objects.is_empty(), "no WorkloadSpread or SpreadPolicy matches");
        if let Some(subset) = switch.subset.filter(|_| self.objects.is_empty()) {
            objects.retain(|object| object.position(subset).is_some());
            ensure!(!objects.is_empty(), "none of those has a subset named {subset:?}");
        }
        // Skip the spreads of a selected policy, because the controller passes the switch on to
        // them faster than we could. The exception is clearing a switch that was set by hand on a
        // spread, which the controller would leave on.
        let policies: BTreeSet<_> = objects
            .iter()
            .filter(|one| one.spread.is_none())
            .map(|one| one.query.id.name.clone())
            .collect();
        objects.retain(|object| {
            let origin = object.spread.as_ref().and_then(Spread::origin);
            let follows = origin.filter(|origin| policies.contains(&origin.grant.policy));
            follows.is_none_or(|origin| !switch.is_on && switch.is_in(&origin.set_by_hand()))
        });
        let batch = Batch { all_namespaces: self.all_namespaces, labels: self.selector.clone() };
        let batch = self.objects.is_empty().then_some(&batch);
        let items = stream::iter(&objects).map(async |object| {
            let Id { namespace, name } = object.query.id.clone();
            let kept = !self.force && batch.is_some_and(|batch| switch.is_kept_from(batch, object));
            let result = if kept {
                Ok(false)
            } else {
                switch.set(&client, object, batch, self.dry_run).await
            };
            let (changed, error) =
                (matches!(result, Ok(true)), result.err().map(|error| format!("{error:#}")));
            Item { kind: object.query.resource.kind.clone(), namespace, name, changed, kept, error }
        });
        let items: Vec<_> = items.buffered(CONCURRENT_REQUESTS).collect().await;
        let has_failed = items.iter().any(|item| item.error.is_some());
        printer.print(&Report { dry_run: self.dry_run, items, done: switch.to_string() })?;
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    async fn find(&self, client: &Client, namespace: &str) -> anyhow::Result<Vec<Object>> {
        let (spreads, policies) =
            (Query::all::<WorkloadSpread>(namespace), Query::all::<SpreadPolicy>(""));
        let mut found = Vec::new();
        for reference in &self.objects {
            let (mut all, missing) = match reference {
                Reference::Policy(name) => (
                    list(client, policies.clone().named(name)).await?,
                    format!("no SpreadPolicy is named {name:?}"),
                ),
                Reference::Bare(name) | Reference::Spread(name) => {
                    let fix = "for a policy write policy/NAME, and for a workload deploy/NAME";
                    (
                        list(client, spreads.clone().named(name)).await?,
                        format!(
                            "no WorkloadSpread is named {name:?} in namespace {namespace}; {fix}"
                        ),
                    )
                }
                Reference::Workload(target) => {
                    let mut all = list(client, spreads.clone()).await?;
                    all.retain(|object| object.target() == Some(target));
                    (all, format!("no WorkloadSpread targets {target} in namespace {namespace}"))
                }
                Reference::Pod(_) => {
                    bail!("a pod has no such switch; name its workload, as in deploy/NAME")
                }
            };
            ensure!(!all.is_empty(), missing);
            found.append(&mut all);
        }
        if !self.objects.is_empty() {
            return Ok(found);
        }
        let labels = self.selector.as_deref().unwrap_or_default();
        if self.all_namespaces {
            found = list(client, policies.labelled(labels)).await?;
        }
        let mut all = list(client, spreads.clone()).await?;
        if !labels.is_empty() {
            let labelled = list(client, spreads.labelled(labels).metadata()).await?;
            let labelled: BTreeSet<_> =
                labelled.into_iter().map(|object| object.query.id).collect();
            let mut targets = BTreeSet::new();
            for kind in
                BTreeSet::from_iter(all.iter().filter_map(|object| Some(&object.target()?.kind)))
            {
                let Some(served) = client.served(kind).await? else { continue };
                let listed = client
                    .list::<Named>(
                        &Query::new(served.resource, namespace).labelled(labels).metadata(),
                    )
                    .await;
                let listed =
                    listed.with_context(|| format!("cannot list the workloads of kind {kind}"))?;
                targets.extend(listed.into_iter().map(|Named { metadata }| {
                    (metadata.namespace, Target { kind: kind.clone(), name: metadata.name })
                }));
            }
            all.retain(|one| {
                labelled.contains(&one.query.id)
                    || one.target().is_some_and(|target| {
                        targets.contains(&(one.query.id.namespace.clone(), target.clone()))
                    })
            });
        }
        Ok(found.into_iter().chain(all).collect())
    }
}

async fn list(client: &Client, query: Query) -> anyhow::Result<Vec<Object>> {
    let listed = Error::optional(client.list::<Value>(&query).await);
    let listed = listed.with_context(|| format!("cannot list {}", query.resource.plural))?;
    let object = |manifest: Value| {
        let text = |field: &str| manifest["metadata"][field].as_str().unwrap_or_default();
        let spread =
            Spread::deserialize(&manifest).ok().filter(|_| query.resource.kind == "WorkloadSpread");
        Object {
            query: Query::new(query.resource.clone(), text("namespace")).named(text("name")),
            spread,
            manifest,
        }
    };
    Ok(listed.into_iter().flatten().map(object).collect())
}

impl Object {
    fn target(&self) -> Option<&Target> {
        Some(&self.spread.as_ref()?.in_force()?.target)
    }

    /// The JSON pointer to the part of the manifest that has the `subsets` field.
    fn spec(&self) -> &'static str {
        if self.spread.is_some() { "/spec" } else { "/spec/template" }
    }

    fn subsets(&self) -> impl Iterator<Item = &str> {
        self.manifest
            .pointer(self.spec())
            .into_iter()
            .flat_map(|spec| items(&spec["subsets"]))
            .map(name)
    }

    fn position(&self, subset: &str) -> Option<usize> {
        self.subsets().position(|name| name == subset)
    }
}

impl Switch<'_> {
    fn is_in(self, switches: &Switches) -> bool {
        self.subset.map_or(switches.paused, |subset| switches.closed.contains(subset))
    }

    /// The switch's key in an object's [`Batches`].
    fn key(self) -> String {
        self.subset.map_or("paused".into(), |subset| format!("closed:{subset}"))
    }

    /// The JSON pointers to the fields that can turn this switch on. To turn it on, we set the
    /// first field.
    fn fields(self, object: &Object) -> anyhow::Result<Vec<String>> {
        let Some(subset) = self.subset else {
            return Ok(vec!["/spec/paused".into(), "/spec/template/paused".into()]);
        };
        let has = || object.subsets().collect::<Vec<_>>().join(", ");
        let i = object
            .position(subset)
            .with_context(|| format!("it has no subset {subset:?}; it has {}", has()))?;
        Ok(vec![format!("{}/subsets/{i}/closed", object.spec())])
    }

    /// Whether the switch must stay on although `batch` is being turned off, because it was set for
    /// a separate reason.
    fn is_kept_from(self, batch: &Batch, object: &Object) -> bool {
        let is_set = |field: &String| object.manifest.pointer(field) == Some(&json!(true));
        let origin = object.spread.as_ref().and_then(Spread::origin);
        !self.is_on
            && self.fields(object).is_ok_and(|fields| fields.iter().any(is_set))
            && !origin.is_some_and(|origin| self.is_in(&origin.grant.switches))
            && !batch.ends(Batches::of(&object.manifest).get(&self.key()))
    }

    /// The JSON patch operation that marks the switch as set by hand, so that it stays on when the
    /// policy turns it off.
    fn take_from_policy(self, mut grant: Grant) -> Value {
        match self.subset {
            Some(subset) => grant.switches.closed.retain(|name| name != subset),
            None => grant.switches.paused = false,
        }
        let path = format!("/metadata/annotations/{}", marks::GENERATED.replace('/', "~1"));
        json!({"op": "replace", "path": path, "value": json!(grant).to_string()})
    }

    /// Sets the switch on one object, and returns whether its value changed. `batch` is `None` if
    /// the object was named.
    async fn set(
        self,
        client: &Client,
        object: &Object,
        batch: Option<&Batch>,
        dry_run: bool,
    ) -> anyhow::Result<bool> {
        let grant = object.spread.as_ref().and_then(Spread::origin).map(|origin| &origin.grant);
        let grant = grant.filter(|grant| self.is_in(&grant.switches));
        if let Some(Grant { policy, .. }) = grant {
            ensure!(self.is_on, "its policy sets that; name policy/{policy} instead");
        }
        let fields = self.fields(object)?;
        let has_name = |subset| json!({"op": "test", "path": fields[0].replace("/closed", "/name"), "value": subset});
        let mut operations = Vec::from_iter(self.subset.map(has_name));
        let set_in = |manifest: &Value| {
            Vec::from_iter(
                fields.iter().filter(|field| manifest.pointer(field) == Some(&json!(true))),
            )
        };
        let set = set_in(&object.manifest);
        let is_change = set.is_empty() == self.is_on;
        let mut note = Batches::of(&object.manifest).operations(
            &object.manifest,
            &self.key(),
            batch.filter(|_| self.is_on),
        );
        note.extend(grant.map(|grant| self.take_from_policy(grant.clone())));
        // If the switch already has the wanted value, keep the record of who set it. Only a command
        // that names the object changes that record.
        if !is_change && (batch.is_some() || note.is_empty()) {
            return Ok(false);
        }
        operations.extend(note);
        if self.is_on {
            operations.push(json!({"op": "add", "path": fields[0], "value": true}));
        } else {
            operations.extend(set.iter().map(|field| json!({"op": "remove", "path": field})));
        }
        let patch = Patch::Json(serde_json::from_value(operations.into())?);
        let write = Write::Managed { patch, manager: "kubectl-spread", dry_run };
        let stored: Value = client.write(&object.query, write).await?;
        ensure!(
            set_in(&stored).is_empty() != self.is_on,
            "the cluster dropped the field, as Kruise's CRD does"
        );
        Ok(is_change)
    }
}

impl fmt::Display for Switch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.subset, self.is_on) {
            (None, true) => write!(f, "paused"),
            (None, false) => write!(f, "resumed"),
            (Some(subset), true) => write!(f, "closed {subset}"),
            (Some(subset), false) => write!(f, "opened {subset}"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (done, dry_run) = (&self.done, if self.dry_run { " (dry run)" } else { "" });
        self.items.iter().try_for_each(|Item { kind, namespace, name, changed, kept, error }| {
            let id =
                if namespace.is_empty() { name.clone() } else { format!("{namespace}/{name}") };
            match error {
                Some(error) => writeln!(f, "{kind} {id}: failed: {error}"),
                None if *changed => writeln!(f, "{kind} {id}: {done}{dry_run}"),
                None if *kept => {
                    writeln!(f, "{kind} {id}: kept, since it was set apart from these; name it, or add --force")
                }
                None => writeln!(f, "{kind} {id}: unchanged"),
            }
        })
    }
}
