//! The switches for an incident: `pause` and `resume`, `close` and `open`, `freeze` and `thaw`.

mod batch;
mod edit;
mod object;
mod select;

use std::{collections::BTreeSet, fmt, process::ExitCode};

use anyhow::ensure;
use futures::{StreamExt, stream};
use kube::api::Patch;
use serde::Serialize;
use spread_core::objects::Id;
use spread_shared::cluster::{Client, Error, Write};

pub use self::edit::Switch;
use self::{
    edit::{Edit, Order, Outcome},
    object::Object,
    select::Selection,
};
use crate::{cluster::CONCURRENT_REQUESTS, connect::Scope, output::Printer};

/// How often an edit is made anew because someone else changed the spec first. One writer wins each
/// round, so this many people can set switches on one object at once.
const MAX_ATTEMPTS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    /// With resume, open or thaw for many, also end what was set before, or for fewer of them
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

impl Args {
    pub async fn turn_on(
        &self,
        switch: Switch<'_>,
        scope: &Scope,
        printer: Printer,
    ) -> anyhow::Result<ExitCode> {
        self.run(switch, true, scope, printer).await
    }

    pub async fn turn_off(
        &self,
        switch: Switch<'_>,
        scope: &Scope,
        printer: Printer,
    ) -> anyhow::Result<ExitCode> {
        self.run(switch, false, scope, printer).await
    }

    async fn run(
        &self,
        switch: Switch<'_>,
        is_on: bool,
        scope: &Scope,
        printer: Printer,
    ) -> anyhow::Result<ExitCode> {
        let order = Order { switch, is_on, batch: self.selection.batch(), force: self.force };
        let (client, namespace) = scope.connect(self.selection.all_namespaces).await?;
        let mut objects = self.selection.find(&client, &namespace, switch).await?;
        let policies = objects.iter().filter(|object| object.is_policy());
        let policies: BTreeSet<_> = policies.map(|policy| policy.query.id.name.clone()).collect();
        objects.retain(|object| !order.is_passed_on(object, &policies));

        let items = stream::iter(objects).map(async |object| {
            let (kind, id) = (object.query.resource.kind.clone(), object.query.id.clone());
            let result = self.carry_out(&client, &order, object).await;
            let Id { namespace, name } = id;
            Item {
                kind,
                namespace,
                name,
                changed: matches!(result, Ok(Outcome::Changed)),
                kept: matches!(result, Ok(Outcome::Kept)),
                error: result.err().map(|error| format!("{error:#}")),
            }
        });
        let items: Vec<_> = items.buffered(CONCURRENT_REQUESTS).collect().await;
        let has_failed = items.iter().any(|item| item.error.is_some());
        printer.print(&Report { dry_run: self.dry_run, items, done: order.to_string() })?;
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    /// Sets the switch on one object, and starts again if its spec has changed meanwhile.
    async fn carry_out(
        &self,
        client: &Client,
        order: &Order<'_>,
        mut object: Object,
    ) -> anyhow::Result<Outcome> {
        for _ in 0..MAX_ATTEMPTS {
            let Edit { outcome, operations } = order.edit(&object)?;
            if operations.is_empty() {
                return Ok(outcome);
            }
            let patch = Patch::Json(serde_json::from_value(operations.into())?);
            let write = Write::Managed { patch, manager: "kubectl-spread", dry_run: self.dry_run };
            match client.write(&object.query, write).await {
                Ok(stored) => {
                    ensure!(
                        order.switch.is_on(&Object::new(&object.query, stored)) == order.is_on,
                        "not {order}, since the cluster's CRD drops the field {}, as Kruise's and \
                         those of earlier releases do; install this release's CRDs",
                        order.switch.field(&object)
                    );
                    return Ok(outcome);
                }
                // The API server refuses a patch whose test fails as it refuses any invalid one.
                Err(error @ (Error::Refused(_) | Error::Conflict)) => {
                    let present = object::list(client, object.query.clone()).await?.pop();
                    object = present.filter(|one| one.guard() != object.guard()).ok_or(error)?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        anyhow::bail!("others keep changing its spec; try again")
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
