//! Adding up the workloads' figures, in the form that `-o json` prints.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;
use spread_core::report::{Amount, Figures, Fractions, Hindrance, Prices, Usage};

use super::read::Counted;

/// How many workloads are named for each reason.
const NAMED: usize = 3;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub all: Summary,
    pub prices: Prices,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<BTreeMap<String, Summary>>,
}

/// The [`Figures`] of some workloads, and what follows from them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    #[serde(flatten)]
    pub figures: Figures,
    pub saving: Option<Usage<Fractions>>,
    /// Largest first.
    pub held_back: Vec<HeldBack>,
}

#[derive(Serialize)]
pub struct HeldBack {
    pub reason: Hindrance,
    #[serde(flatten)]
    pub amount: Amount,
    pub workloads: usize,
    pub largest: Vec<Part>,
}

/// What one workload adds to a reason.
#[derive(Serialize)]
pub struct Part {
    pub namespace: String,
    pub target: String,
    #[serde(flatten)]
    amount: Amount,
}

impl Report {
    /// `workloads` are in the order of their namespaces.
    pub fn new(workloads: &[Counted], prices: Prices, by_namespace: bool) -> Self {
        let namespaces = by_namespace.then(|| {
            let groups = workloads.chunk_by(|a, b| a.namespace == b.namespace);
            groups.map(|group| (group[0].namespace.clone(), Summary::new(group, &prices))).collect()
        });
        Self { all: Summary::new(workloads, &prices), prices, namespaces }
    }
}

impl Summary {
    fn new(counted: &[Counted], prices: &Prices) -> Self {
        let mut figures = Figures::default();
        counted.iter().for_each(|one| figures += &one.figures);
        let reasons = figures.held_back.iter();
        let mut held_back = Vec::from_iter(
            reasons.map(|(reason, amount)| HeldBack::new(*reason, *amount, counted)),
        );
        held_back.sort_by_key(|one| Reverse(one.amount.size()));
        Self { saving: prices.saving(&figures), figures, held_back }
    }
}

impl HeldBack {
    fn new(reason: Hindrance, amount: Amount, counted: &[Counted]) -> Self {
        let parts =
            counted.iter().filter_map(|one| Some((one, *one.figures.held_back.get(&reason)?)));
        let mut parts = Vec::from_iter(parts);
        parts.sort_by_key(|(_, amount)| Reverse(amount.size()));
        let largest = parts.iter().take(NAMED).map(|&(one, amount)| Part {
            namespace: one.namespace.clone(),
            target: one.target.to_string(),
            amount,
        });
        Self { reason, amount, workloads: parts.len(), largest: largest.collect() }
    }
}
