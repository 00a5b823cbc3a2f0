//! Each subset's pods and drift as metrics, read from the cache when they are scraped.

use std::{fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};
use spread_shared::objects::Spread;

pub struct Shapes(pub Box<dyn Fn() -> Vec<Arc<Spread>> + Send + Sync>);

impl fmt::Debug for Shapes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Shapes")
    }
}

impl Collector for Shapes {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let spreads = self.0();
        let metrics = [
            ("subset_pods", "Active pods"),
            ("subset_drift", "Pods above or below the declared shape"),
        ];
        for (metric, (name, help)) in metrics.into_iter().enumerate() {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for spread in &spreads {
                for (subset, values) in subsets(spread) {
                    // A subset's name can be anything, and these would end the label.
                    let subset = subset.replace(['"', '\\', '\n'], "_");
                    let labels = [
                        ("namespace", &*spread.id.namespace),
                        ("spread", &spread.id.name),
                        ("subset", &subset),
                    ];
                    ConstGauge::new(values[metric]).encode(family.encode_family(&labels)?)?;
                }
            }
        }
        Ok(())
    }
}

/// Each subset's name, with its pods and how many of them are beyond its share, by revision.
fn subsets(spread: &Spread) -> Vec<(&str, [i64; 2])> {
    let Some(policy) = spread.in_force() else { return Vec::new() };
    let mut subsets: Vec<_> =
        policy.subsets.iter().map(|subset| (subset.name.as_str(), [0, 0])).collect();
    for entries in spread.status.versioned_subset_statuses.values() {
        let declared = policy.sequence.shape(entries.iter().map(|entry| entry.counted()).sum());
        for ((name, [pods, drift]), declared) in subsets.iter_mut().zip(declared) {
            let counted =
                entries.iter().find(|entry| entry.name == *name).map_or(0, |entry| entry.counted());
            *pods += counted as i64;
            *drift += counted as i64 - declared as i64;
        }
    }
    subsets
}
