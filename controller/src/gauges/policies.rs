//! The figures of `kubectl spread report`, by policy.
//!
//! They are worked out from the caches at each scrape, so nothing is kept for a workload that has a
//! spread.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder};
use spread_core::{
    fleet::Ruling,
    report::{Amount, Entry, Figures, Hindrance, Prices, Usage},
    spread::Spread,
};

use super::{Labels, encode_any};
use crate::context::Context;

/// How the name of a metric ends, what it measures, and its value.
type Unit = (&'static str, &'static str, fn(&Amount) -> f64);

const UNITS: [Unit; 3] = [
    ("pods", "Pods", |amount| amount.pods as f64),
    ("cpu_cores", "Requested processors", |amount| amount.cpu_millis as f64 / 1000.0),
    ("memory_bytes", "Requested memory", |amount| amount.memory_bytes as f64),
];

/// By namespace, the workloads that a policy skips or that have opted out.
#[derive(Default)]
pub struct LeftOut(Mutex<BTreeMap<String, Vec<Entry>>>);

impl LeftOut {
    /// The store has no pods of a namespace without spreads, so nothing is kept for it here either.
    pub fn note(&self, namespace: &str, spreads: &[Arc<Spread>], rulings: &[Ruling<'_>]) {
        if spreads.is_empty() {
            return self.forget(namespace);
        }
        let entries = Entry::left_out(namespace, rulings);
        self.0.lock().insert(namespace.into(), entries);
    }

    pub fn forget(&self, namespace: &str) {
        self.0.lock().remove(namespace);
    }
}

#[derive(derive_more::Debug)]
#[debug("PolicyGauges")]
pub struct PolicyGauges(pub Arc<Context>);

impl PolicyGauges {
    /// The figures of each policy. Those of the teams' own spreads are under an empty name.
    fn figures(&self) -> BTreeMap<String, Figures> {
        let (context, mut all) = (&*self.0, BTreeMap::<_, Figures>::new());
        if !context.is_synced() {
            return all;
        }
        let in_force = |entry: &Entry| {
            context.spreads().targeting(&entry.spread.id.namespace, &entry.layout.target)
        };
        let mut entries = Vec::from_iter(context.left_out.0.lock().values().flatten().cloned());
        entries.retain(|entry| in_force(entry).is_none());
        let spreads = context.spreads().all().into_iter().filter_map(Entry::of_spread);
        entries.extend(
            spreads.filter(|entry| in_force(entry).is_some_and(|one| one.id == entry.spread.id)),
        );
        for entry in entries {
            let view = context.view(&entry.spread.id.namespace, &entry.layout);
            let store = context.store.read();
            let node = |name: &str| store.node(name).map(|node| &**node);
            let figures = entry.figures(&view, &Prices::default(), node);
            *all.entry(entry.policy().unwrap_or_default().into()).or_default() += &figures;
        }
        all
    }
}

impl Collector for PolicyGauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (mut subsets, mut cheap, mut held_back) = (Vec::new(), Vec::new(), Vec::new());
        for (policy, mut figures) in self.figures() {
            let policy = &[("policy", policy)][..];
            figures.subsets.insert(Figures::ELSEWHERE.into(), figures.elsewhere);
            figures.subsets.insert(Figures::PENDING.into(), figures.pending);
            for (subset, usage) in figures.subsets {
                subsets.extend(states(&with(policy, "subset", subset), usage));
            }
            cheap.extend(states(policy, figures.cheap));
            held_back.extend(Hindrance::ALL.map(|reason| {
                let amount = figures.held_back.get(&reason).copied().unwrap_or_default();
                (with(policy, "reason", reason), amount)
            }));
        }
        for (family, place, series) in [
            ("policy_subset", "in a subset", subsets),
            ("policy_interruptible", "in interruptible subsets", cheap),
            ("policy_held_back", "outside the interruptible subsets", held_back),
        ] {
            for (unit, what, value) in UNITS {
                let (name, help) = (format!("{family}_{unit}"), format!("{what} {place}"));
                let series = series.iter().map(|(labels, amount)| (labels.clone(), value(amount)));
                encode_any(&mut encoder, (&name, &help), series)?;
            }
        }
        Ok(())
    }
}

fn states(labels: &[(&'static str, String)], usage: Usage) -> [(Labels, Amount); 2] {
    [("now", usage.now), ("in_shape", usage.in_shape)]
        .map(|(state, amount)| (with(labels, "state", state), amount))
}

fn with(labels: &[(&'static str, String)], name: &'static str, value: impl ToString) -> Labels {
    [labels, &[(name, value.to_string())]].concat()
}
