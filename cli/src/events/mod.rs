//! `events`: what our controllers have done, from the Kubernetes events that they recorded.

use std::fmt;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, ObjectReference};
use serde::Serialize;
use spread_core::event::REPORTER;
use spread_shared::cluster::Query;

use crate::{
    connect::Scope,
    output::{self, ODD, Printer},
};

#[derive(clap::Args)]
pub struct Args {
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Only what happened within this time, such as 10m or 1h30m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    since: Option<SignedDuration>,
}

#[derive(Serialize)]
struct Report {
    /// Oldest first.
    items: Vec<Item>,
    #[serde(skip)]
    shows_namespaces: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    /// When it last happened.
    time: Timestamp,
    first_time: Timestamp,
    /// How often the same was said of the same object.
    count: i32,
    namespace: String,
    #[serde(rename = "type")]
    type_: String,
    reason: String,
    /// What the event is about, as in "WorkloadSpread web".
    object: String,
    /// The workload of a spread or a Rebalancer.
    #[serde(skip_serializing_if = "Option::is_none")]
    workload: Option<String>,
    message: String,
}

impl Args {
    pub async fn run(&self, scope: &Scope, printer: Printer) -> anyhow::Result<()> {
        let (client, namespace) = scope.connect(self.all_namespaces).await?;
        let ours = format!("reportingComponent={REPORTER}");
        let events = client.list(&Query::all::<Event>(&namespace).with_fields(ours)).await;
        let start = self.since.and_then(|since| client.now().checked_sub(since).ok());
        let items = history(events.context("cannot list events")?, start);
        if items.is_empty() {
            let place = output::place(&namespace);
            eprintln!("No event found in {place}. By default a cluster keeps them for an hour.");
        }
        printer.print(&Report { items, shows_namespaces: self.all_namespaces })
    }
}

fn duration(text: &str) -> Result<SignedDuration, &'static str> {
    let parsed = text.parse().ok().filter(SignedDuration::is_positive);
    parsed.ok_or("write a time above zero in hours, minutes and seconds, such as 10m or 1h30m")
}

/// The events from `start` on, oldest first, without the copies that workloads get.
fn history(events: Vec<Event>, start: Option<Timestamp>) -> Vec<Item> {
    let is_copy = |event: &Event| {
        let related = event.related.as_ref().and_then(|related| related.kind.as_deref());
        matches!(related, Some("WorkloadSpread" | "Rebalancer"))
    };
    let items = events.into_iter().filter(|event| !is_copy(event)).filter_map(Item::of);
    let mut items: Vec<_> = items.filter(|item| Some(item.time) >= start).collect();
    items.sort_by_key(|item| item.time);
    items
}

impl Item {
    fn of(event: Event) -> Option<Self> {
        let name = |ObjectReference { kind, name, .. }| {
            format!("{} {}", kind.unwrap_or_default(), name.unwrap_or_default())
        };
        let (first_time, series) = (event.event_time?.0, event.series.unwrap_or_default());
        Some(Self {
            time: series.last_observed_time.map_or(first_time, |time| time.0),
            first_time,
            count: series.count.unwrap_or(1),
            namespace: event.metadata.namespace.unwrap_or_default(),
            type_: event.type_.unwrap_or_default(),
            reason: event.reason.unwrap_or_default(),
            object: name(event.involved_object),
            workload: event.related.map(name),
            message: event.message.unwrap_or_default(),
        })
    }

    fn row(&self) -> Vec<String> {
        // Anyone who may write events in a namespace can choose this text, and it goes to a terminal.
        let plain = |text: &str| text.replace(char::is_control, " ");
        let (mut reason, mut message) = (plain(&self.reason), plain(&self.message));
        if self.type_ == "Warning" {
            reason = format!("{ODD}{reason}{ODD:#}");
        }
        if self.count > 1 {
            let first = self.first_time.strftime("%H:%M:%S");
            message += &format!(" ({} times since {first})", self.count);
        }
        let time = self.time.strftime("%Y-%m-%d %H:%M:%S").to_string();
        let object = plain(self.workload.as_ref().unwrap_or(&self.object));
        vec![self.namespace.clone(), time, plain(&self.type_), reason, object, message]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.items.is_empty() {
            return Ok(());
        }
        let header = ["NAMESPACE", "TIME (UTC)", "TYPE", "REASON", "OBJECT", "MESSAGE"];
        let rows = [header.map(String::from).to_vec()].into_iter();
        let rows = rows.chain(self.items.iter().map(Item::row));
        let rows = rows.map(|mut row| row.split_off(usize::from(!self.shows_namespaces)));
        output::table(f, "", &rows.collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn time(minute: u8) -> String {
        format!("2026-01-01T12:{minute:02}:00.000000Z")
    }

    fn event(minute: u8, reason: &str, [about, related]: [&str; 2]) -> Value {
        let object = |kind: &str| (!kind.is_empty()).then(|| json!({"kind": kind, "name": "web"}));
        json!({
            "metadata": {"namespace": "shop"},
            "eventTime": time(minute),
            "type": "Normal",
            "reason": reason,
            "message": "a\n\u{1b}b",
            "involvedObject": object(about),
            "related": object(related),
        })
    }

    #[test]
    fn each_thing_is_listed_once_by_when_it_last_happened() {
        let mut repeated = event(1, "PodMoved", ["Rebalancer", "Deployment"]);
        repeated["series"] = json!({"count": 2, "lastObservedTime": time(9)});
        let events = json!([
            repeated,
            event(1, "PodMoved", ["Deployment", "Rebalancer"]),
            event(7, "Evacuated", ["Deployment", ""]),
            event(5, "PodsAdopted", ["Deployment", "WorkloadSpread"]),
            event(5, "PodsAdopted", ["WorkloadSpread", "Deployment"]),
            event(4, "Synced", ["ConfigSync", ""]),
        ]);
        let items = history(serde_json::from_value(events).unwrap(), time(5).parse().ok());
        let expected = "\
            TIME (UTC)           TYPE    REASON       OBJECT          MESSAGE\n\
            2026-01-01 12:05:00  Normal  PodsAdopted  Deployment web  a  b\n\
            2026-01-01 12:07:00  Normal  Evacuated    Deployment web  a  b\n\
            2026-01-01 12:09:00  Normal  PodMoved     Deployment web  a  b (2 times since 12:01:00)\n";
        assert_eq!(Report { items, shows_namespaces: false }.to_string(), expected);
    }

    #[test]
    fn a_duration_needs_a_unit_and_must_be_above_zero() {
        assert_eq!(duration("1h30m"), Ok(SignedDuration::from_mins(90)));
        for wrong in ["10", "0s", "-1h", "1d", ""] {
            assert!(duration(wrong).unwrap_err().contains("such as 10m"), "{wrong}");
        }
    }
}
