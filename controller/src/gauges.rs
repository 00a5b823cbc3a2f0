//! The metrics that describe each spread, and the conditions of every kind.
//!
//! Most of them come from the last reconcile, because Kruise's CRD keeps too little of the status.

mod policies;

use std::{collections::BTreeMap, fmt, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeGaugeValue, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};
use spread_core::{
    api::WorkloadSpreadStatus,
    objects::{Id, Phase, Uninterruptible},
    placement::Survey,
    spread::{Layout, Spread},
};

pub use self::policies::{LeftOut, PolicyGauges};

type Labels = Vec<(&'static str, String)>;

/// The name and help of each of [`Reading::subsets`].
const OF_SUBSETS: [(&str, &str); 5] = [
    ("subset_pending_pods", "Pods that have not started"),
    ("subset_unready_pods", "Pods that have started and are not ready"),
    ("subset_oldest_pending_timestamp_seconds", "When the oldest pending pod was created, or 0"),
    ("subset_closed", "1 while the subset is closed because it did not take a pod"),
    ("subset_below_minimum_pods", "Ready pods that the subset lacks for its minReplicas"),
];
const OF_SPREADS: [(&str, &str); 3] = [
    ("fallen_back_pods", "Pods that are in a named fallback of their subset"),
    ("unplaced_pods", "Pods in no subset"),
    ("volume_held_pods", "Pods that their volumes hold out of shape"),
];

/// What a reconcile found.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub conditions: Vec<Condition>,
    subsets: Vec<(String, [i64; OF_SUBSETS.len()])>,
    totals: Option<[i64; OF_SPREADS.len()]>,
    /// The revisions whose pods must not be interrupted, and so have another shape.
    uninterruptible: BTreeMap<String, Uninterruptible>,
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub type_: String,
    pub reason: String,
    pub holds: bool,
}

impl From<&meta::Condition> for Condition {
    fn from(meta::Condition { type_, reason, status, .. }: &meta::Condition) -> Self {
        Self { type_: type_.clone(), reason: reason.clone(), holds: status == "True" }
    }
}

impl Reading {
    /// The reading of a spread that is not in force.
    pub fn of_conditions(status: &WorkloadSpreadStatus) -> Self {
        let conditions = status.conditions.iter().map(Condition::from).collect();
        Self { conditions, ..Self::default() }
    }

    pub fn new(layout: &Layout, survey: &Survey<'_>, status: &WorkloadSpreadStatus) -> Self {
        let layout = survey.newest_layout(layout);
        let declared = layout.sequence.shape(survey.size);
        let subsets = status.subset_statuses.iter().enumerate().map(|(i, entry)| {
            let pending = || survey.members(i).filter(|pod| pod.phase == Phase::Pending);
            let ready = survey.members(i).filter(|pod| pod.is_ready()).count();
            let unready =
                survey.members(i).filter(|pod| pod.phase != Phase::Pending && !pod.is_ready());
            let floor = layout.sequence.limits()[i].floor.min(declared[i]);
            let values = [
                pending().count() as i64,
                unready.count() as i64,
                pending().map(|pod| pod.created.as_second()).min().unwrap_or(0),
                entry.closed_since().is_some().into(),
                floor.saturating_sub(ready as u64) as i64,
            ];
            (entry.name.clone(), values)
        });
        let totals = [status.fallen_back_pods, status.unplaced_pods, status.volume_held_pods]
            .map(|pods| pods.unwrap_or(0).into());
        let revisions = survey.revisions.iter();
        let uninterruptible =
            revisions.filter_map(|one| Some((one.name.clone(), one.uninterruptible?)));
        Self {
            subsets: subsets.collect(),
            totals: Some(totals),
            uninterruptible: uninterruptible.collect(),
            ..Self::of_conditions(status)
        }
    }
}

pub type Source<T> = Box<dyn Fn() -> Vec<T> + Send + Sync>;
/// The conditions of each object of one kind.
pub type Conditions = (&'static str, Source<(Id, Vec<Condition>)>);

#[derive(derive_more::Debug)]
#[debug("Gauges")]
pub struct Gauges {
    pub spreads: Source<(Arc<Spread>, Arc<Reading>)>,
    pub other_kinds: Vec<Conditions>,
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let spreads = (self.spreads)();
        let of_spread = |spread: &Spread| {
            vec![("namespace", spread.id.namespace.clone()), ("spread", spread.id.name.clone())]
        };
        let of_subset =
            |spread, subset: &str| [of_spread(spread), vec![("subset", subset.into())]].concat();

        let shapes = [
            ("subset_pods", "Pods that are neither terminating nor finished"),
            ("subset_drift", "Pods above or below the declared shape"),
        ];
        for (i, metric) in shapes.into_iter().enumerate() {
            let series = spreads.iter().flat_map(|(spread, reading)| {
                let subsets = shape(spread, reading).into_iter();
                subsets.map(move |(subset, values)| (of_subset(spread, subset), values[i]))
            });
            encode(&mut encoder, metric, series)?;
        }
        for (i, metric) in OF_SUBSETS.into_iter().enumerate() {
            let series = spreads.iter().flat_map(|(spread, reading)| {
                let subsets = reading.subsets.iter();
                subsets.map(move |(subset, values)| (of_subset(spread, subset), values[i]))
            });
            encode(&mut encoder, metric, series)?;
        }
        for (i, metric) in OF_SPREADS.into_iter().enumerate() {
            let found = spreads.iter().filter_map(|(one, reading)| Some((one, reading.totals?)));
            let series = found.map(|(spread, totals)| (of_spread(spread), totals[i]));
            encode(&mut encoder, metric, series)?;
        }

        let ours = spreads.iter().map(|(spread, reading)| {
            ("WorkloadSpread", (spread.id.clone(), reading.conditions.clone()))
        });
        let others = self.other_kinds.iter();
        let others = others.flat_map(|(kind, all)| all().into_iter().map(|object| (*kind, object)));
        let series = ours.chain(others).flat_map(|(kind, (id, conditions))| {
            conditions.into_iter().map(move |Condition { type_, reason, holds }| {
                let Id { namespace, name } = id.clone();
                let names = ["kind", "namespace", "name", "type", "reason"];
                let labels =
                    names.into_iter().zip([kind.into(), namespace, name, type_, reason]).collect();
                (labels, holds.into())
            })
        });
        encode(
            &mut encoder,
            ("condition", "1 if a condition of one of our objects is true, and otherwise 0"),
            series,
        )
    }
}

pub fn encode(
    encoder: &mut DescriptorEncoder<'_>,
    metric: (&str, &str),
    series: impl Iterator<Item = (Labels, i64)>,
) -> fmt::Result {
    encode_any(encoder, metric, series)
}

/// Encodes a gauge of any type of number.
fn encode_any(
    encoder: &mut DescriptorEncoder<'_>,
    (name, help): (&str, &str),
    series: impl Iterator<Item = (Labels, impl EncodeGaugeValue)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    for (mut labels, value) in series {
        for (_, text) in &mut labels {
            // A subset's name can be anything, and these characters would end the label.
            *text = text.replace(['"', '\\', '\n'], "_");
        }
        ConstGauge::new(value).encode(family.encode_family(&labels)?)?;
    }
    Ok(())
}

/// Each subset's name, its pods, and how many pods it is above or below its share. The share is worked
/// out for each revision.
fn shape<'a>(spread: &'a Spread, reading: &Reading) -> Vec<(&'a str, [i64; 2])> {
    let Some(layout) = spread.in_force() else { return Vec::new() };
    let mut subsets: Vec<_> =
        layout.subsets.iter().map(|subset| (subset.name.as_str(), [0, 0])).collect();
    for (revision, entries) in &spread.status.versioned_subset_statuses {
        let layout = layout.for_pods(reading.uninterruptible.get(revision).copied());
        let declared = layout.sequence.shape(entries.iter().map(|entry| entry.counted()).sum());
        for ((name, [pods, drift]), declared) in subsets.iter_mut().zip(declared) {
            let counted =
                entries.iter().find(|entry| entry.name == *name).map_or(0, |entry| entry.counted());
            *pods += counted as i64;
            *drift += counted as i64 - declared as i64;
        }
    }
    subsets
}
