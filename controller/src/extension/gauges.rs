//! The gauges of our own kinds, which are read from each object's status when scraped.

use std::{fmt, sync::Arc};

use kube::core::object::HasStatus;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, registry::Registry};
use spread_core::{
    condition::{READY, Unreconciled},
    objects::Id,
};
use spread_shared::cache::Stored;

use super::{Objects, Operator};
use crate::gauges::{self, Condition, Conditions};

/// A metric's name and help, and the field of the status that it shows.
pub type Gauge<Status> = (&'static str, &'static str, fn(&Status) -> i32);

#[derive(derive_more::Debug)]
#[debug("Gauges")]
struct Gauges<O: Operator>(Arc<Objects<O::Object>>);

pub fn register<O: Operator>(
    objects: Arc<Objects<O::Object>>,
    registry: &mut Registry,
) -> Conditions {
    registry.register_collector(Box::new(Gauges::<O>(objects.clone())));
    let of_object = |stored: &Arc<Stored<O::Object>>| {
        let conditions = match stored.object() {
            Some(object) => {
                object.status().into_iter().flat_map(O::conditions).map(Condition::from).collect()
            }
            None => {
                vec![Condition {
                    type_: READY.into(),
                    reason: Unreconciled::InvalidSpec.to_string(),
                    holds: false,
                }]
            }
        };
        (stored.id.clone(), conditions)
    };
    (O::KIND, Box::new(move || objects.read().all().map(of_object).collect()))
}

impl<O: Operator> Collector for Gauges<O> {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let objects = self.0.read();
        for (name, help, field) in O::GAUGES {
            let series = objects.all().map(|stored| {
                let Id { namespace, name } = stored.id.clone();
                let value = stored.object().and_then(HasStatus::status).map_or(0, field);
                (vec![("namespace", namespace), ("name", name)], value.into())
            });
            gauges::encode(&mut encoder, (name, help), series)?;
        }
        Ok(())
    }
}
