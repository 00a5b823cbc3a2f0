//! The metrics of the extensions. The gauges are read from each object's status when scraped.

use std::{fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde_json::Value;
use spread_core::objects::Id;

use super::supervisor::{Objects, Stored};
use crate::gauges::{self, Condition, Source};

type Counted = Family<[(&'static str, &'static str); 1], Counter>;

#[derive(Default)]
pub struct Counters {
    pub turns: Counted,
    pub hook_calls: Counted,
    pub drains: Counted,
}

impl Counters {
    pub fn register(registry: &mut Registry) -> Self {
        let counters = Self::default();
        registry.register(
            "extension_reconciles",
            "Passes over an object of our own kinds",
            counters.turns.clone(),
        );
        registry.register("hook_calls", "Attempts at a hook's steps", counters.hook_calls.clone());
        registry.register("drains", "Drains that have ended", counters.drains.clone());
        counters
    }
}

/// A metric's name and help, and the field of the status that it shows.
pub type Gauge = (&'static str, &'static str, &'static str);

pub struct Gauges {
    pub of: Arc<Objects>,
    pub shown: &'static [Gauge],
}

impl Gauges {
    pub fn conditions(&self) -> Source<(Id, Vec<Condition>)> {
        let text = |field: &Value| field.as_str().unwrap_or_default().to_owned();
        let of_object = move |object: &Arc<Stored>| {
            let all = object.manifest["status"]["conditions"].as_array().into_iter().flatten();
            let all = all.map(|one| Condition {
                type_: text(&one["type"]),
                reason: text(&one["reason"]),
                holds: one["status"] == "True",
            });
            (object.id.clone(), all.collect())
        };
        let objects = self.of.clone();
        Box::new(move || objects.read().all().map(of_object).collect())
    }
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shown.fmt(f)
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let objects = self.of.read();
        for (name, help, field) in self.shown {
            let series = objects.all().map(|object| {
                let Id { namespace, name } = object.id.clone();
                let value = object.manifest["status"][field].as_i64().unwrap_or(0);
                (vec![("namespace", namespace), ("name", name)], value)
            });
            gauges::encode(&mut encoder, (name, help), series)?;
        }
        Ok(())
    }
}
