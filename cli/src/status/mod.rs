//! `status`: compares what is in the cluster with what was declared, once or after each change.

mod extensions;
mod overview;
mod revision;
mod spread;
mod subject;

use std::{collections::BTreeSet, fmt, io::IsTerminal};

use futures::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde_json::Value;
use spread_core::{api::WorkloadSpread, condition::NODES_MATCHED, spread::Spread};
use spread_shared::cluster::{Client, Event, Query};

pub use self::spread::SpreadReport;
use self::{extensions::ExtensionReport, overview::Overview, subject::Subject};
use crate::{
    cluster,
    connect::Scope,
    output::{self, BAD, Format, GOOD, Items, Printer, STRONG},
};

/// Up to this many spreads of a namespace are read with requests of their own, concurrently. With
/// more spreads, listing the whole namespace once is cheaper.
const MAX_READ_SINGLY: usize = 4;
/// Moves the cursor home and clears the screen.
const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Show only a workload as deploy/NAME and so on, a SpreadPolicy and its workloads as policy/NAME, or whatever has this NAME
    #[arg(value_name = "NAME", value_parser = Subject::parse)]
    subject: Option<Subject>,

    /// Look in every namespace, and without a name show a line for each workload
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// With -A or a policy, show each spread in full
    #[arg(long)]
    details: bool,

    /// Show only what is not Ready, not Balanced, paused, frozen or closed, and policies that skip workloads
    #[arg(long)]
    problems: bool,

    /// Print again after each change, until interrupted
    #[arg(short, long)]
    watch: bool,
}

#[derive(derive_more::Display, serde::Serialize)]
#[serde(untagged)]
pub enum Report {
    Spread(SpreadReport),
    Extension(ExtensionReport),
}

impl Args {
    pub async fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<()> {
        let (client, mut namespace) = scope.connect(self.all_namespaces).await?;
        // A policy belongs to no namespace, so its spreads are shown wherever the user may see them.
        if self.subject.as_ref().is_some_and(Subject::is_policy)
            && scope.namespace.is_none()
            && client.has_any(&Query::spreads("")).await.is_ok()
        {
            namespace.clear();
        }
        let report = self.report(&client, &namespace).await?;
        if report.is_empty() {
            if let Some(subject) = &self.subject {
                anyhow::bail!(subject.missing(&namespace));
            }
            eprintln!("No WorkloadSpread found in {}.", output::place(&namespace));
        }
        let mut shown = self.render(report, printer)?;
        if !self.watch {
            if shown.is_empty() && self.problems {
                eprintln!("No problem found.");
            }
            return Ok(output::write(&shown)?);
        }

        let separator = match printer.0 {
            None if std::io::stdout().is_terminal() => CLEAR,
            None => "\n",
            Some(Format::Yaml) => "---\n",
            Some(Format::Json) => "",
        };
        // Whatever happens to a spread's pods shows in its status, so pods need no watch.
        let queries =
            [Query::all::<WorkloadSpread>(&namespace)].into_iter().chain(self.queries(&namespace));
        let watch = |one: Query| client.try_watch(&Query::new(one.resource, &one.id.namespace));
        let is_relevant = |event: &Result<Event<Value>, _>| match event {
            Ok(Event::Applied(object) | Event::Deleted(object)) => {
                object["kind"] != "WorkloadSpread"
                    || Spread::deserialize(object).is_ok_and(|spread| self.shows(&spread))
            }
            Ok(Event::ListEnded) => true,
            Ok(Event::ListStarted) | Err(_) => false,
        };
        let mut changes = stream::select_all(queries.map(watch))
            .filter(|event| std::future::ready(is_relevant(event)))
            .ready_chunks(4096);
        output::write(&format!("{separator}{shown}"))?;
        while changes.next().await.is_some() {
            match self
                .report(&client, &namespace)
                .await
                .and_then(|report| self.render(report, printer))
            {
                Ok(text) if text == shown => {}
                Ok(text) => {
                    output::write(&format!("{separator}{text}"))?;
                    shown = text;
                }
                Err(error) => eprintln!("error: {error:#}"),
            }
        }
        Ok(())
    }

    fn shows(&self, spread: &Spread) -> bool {
        self.subject.as_ref().is_none_or(|subject| subject.has_spread(spread))
    }

    fn queries(&self, namespace: &str) -> impl Iterator<Item = Query> {
        extensions::queries(namespace, self.all_namespaces || self.subject.is_some())
    }

    fn render(&self, mut items: Vec<Report>, printer: Printer) -> anyhow::Result<String> {
        if self.problems {
            items.retain(|item| match item {
                Report::Spread(spread) => spread.problem().is_some(),
                Report::Extension(other) => other.has_problem(),
            });
        }
        if printer.0.is_none() {
            let is_named = |name: &str| self.subject.as_ref().is_some_and(|one| one.is_named(name));
            items.retain(|item| match item {
                Report::Spread(_) => true,
                Report::Extension(other) => !other.is_idle() || is_named(&other.name),
            });
        }
        let is_many = self.subject.as_ref().map_or(self.all_namespaces, Subject::is_policy);
        if is_many && !self.details {
            printer.render(&Overview { items })
        } else {
            printer.render(&Items { items })
        }
    }

    async fn report(&self, client: &Client, namespace: &str) -> anyhow::Result<Vec<Report>> {
        let mut spreads = cluster::spreads(client, namespace).await?;
        spreads.retain(|spread| self.shows(spread));
        let nodes = &cluster::nodes(client).await;
        let namespaces =
            spreads.chunk_by(|a, b| a.id.namespace == b.id.namespace).map(async |spreads| {
                let views = if spreads.len() > MAX_READ_SINGLY {
                    cluster::views(client, spreads).await
                } else {
                    None
                };
                let views = views.into_iter().flatten().chain(std::iter::repeat_with(|| None));
                let reports = spreads
                    .iter()
                    .zip(views)
                    .map(|(spread, view)| SpreadReport::read(client, spread, view, nodes));
                stream::iter(reports)
                    .buffered(MAX_READ_SINGLY)
                    .map(Report::Spread)
                    .collect::<Vec<_>>()
                    .await
            });
        let mut items =
            stream::iter(namespaces).buffered(cluster::CONCURRENT_REQUESTS).concat().await;
        let mut others = ExtensionReport::read_all(client, self.queries(namespace)).await?;
        if let Some(subject) = &self.subject {
            let shown = BTreeSet::from_iter(spreads.iter().map(|spread| &spread.id));
            others.retain(|other| subject.has_other(other, &shown));
        }
        items.extend(others.into_iter().map(Report::Extension));
        Ok(items)
    }
}

/// Writes the first line of a report, and a line for each condition that is not true or has a
/// message.
fn heading(
    f: &mut fmt::Formatter<'_>,
    id: &str,
    what: &str,
    conditions: &[Condition],
) -> fmt::Result {
    let holds = |condition: &&Condition| condition.status == "True";
    write!(f, "{STRONG}{id}{STRONG:#}  {what}")?;
    let is_shown = |one: &&Condition| holds(one) && one.type_ != NODES_MATCHED;
    for Condition { type_, .. } in conditions.iter().filter(is_shown) {
        write!(f, "  {GOOD}{type_}{GOOD:#}")?;
    }
    writeln!(f)?;
    let mut said = Vec::new();
    for condition in conditions.iter().filter(|one| !one.message.is_empty() || !holds(one)) {
        let Condition { type_, reason, message, .. } = condition;
        match holds(&condition) {
            _ if said.contains(&message) => {}
            true => writeln!(f, "  {message}")?,
            false => writeln!(f, "  {BAD}Not {type_}{BAD:#} ({reason}): {message}")?,
        }
        said.push(message);
    }
    Ok(())
}

/// Draws `have` of `wanted` pods as a bar, scaled so that `largest` fills the width.
fn bar(have: u64, wanted: u64, largest: u64) -> String {
    const WIDTH: u64 = 30;
    if have == 0 && wanted == 0 {
        return String::new();
    }
    let cells = |count: u64| (count * WIDTH).div_ceil(largest.max(WIDTH)) as usize;
    // A difference gets at least one cell, even if scaling would round it to none.
    let odd = |more: u64, fewer: u64| {
        cells(more).saturating_sub(cells(fewer)).max(usize::from(more > fewer))
    };
    let right = "█".repeat(cells(have.min(wanted)));
    let (missing, surplus) = ("░".repeat(odd(wanted, have)), "▒".repeat(odd(have, wanted)));
    format!("{GOOD}{right}{GOOD:#}{missing}{BAD}{surplus}{BAD:#}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_bar_shows_what_is_missing_or_surplus_at_any_scale() {
        let bar = |have, wanted, largest| {
            anstream::adapter::strip_str(&super::bar(have, wanted, largest)).to_string()
        };
        assert_eq!([bar(2, 3, 5), bar(3, 1, 5), bar(0, 0, 0)], ["██░", "█▒▒", ""]);
        assert_eq!(bar(999, 1000, 10_000), "███░");
    }
}
