//! Which workloads count, and by which spread each is measured.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use serde::Deserialize;

use super::Hindrance;
use crate::{
    fleet::{Change, Outcome, Plan, Ruling},
    objects::Target,
    spread::{Layout, Spread},
};

/// A workload that has a spread, or that a policy selects.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The spread that the workload has or would get. A workload that is left out gets none, and
    /// this is the spread that it is denied.
    pub spread: Arc<Spread>,
    pub layout: Arc<Layout>,
    /// Why the workload's policy gives it no spread.
    pub(super) left_out: Option<Hindrance>,
}

impl Entry {
    /// Returns `None` if the spread is not in force.
    pub fn of_spread(spread: Arc<Spread>) -> Option<Self> {
        Some(Self { layout: spread.in_force()?.clone(), spread, left_out: None })
    }

    /// The entries of a namespace that has these spreads, once the plan has been carried out. An
    /// audited policy counts as enforced for the workloads that have no other entry.
    pub fn all(
        namespace: &str,
        plan: &Plan<'_>,
        spreads: &[Arc<Spread>],
    ) -> BTreeMap<Target, Self> {
        let is_deletion = |change: &&Change<'_>| matches!(change, Change::Delete(_));
        let deleted: HashSet<_> =
            plan.changes.iter().filter(is_deletion).map(Change::name).collect();
        let mut staying = Vec::from_iter(spreads);
        staying.retain(|spread| !deleted.contains(&spread.id.name));
        staying.sort_by_key(|spread| spread.origin().is_some());
        let mut entries = BTreeMap::new();
        for entry in staying.into_iter().cloned().filter_map(Self::of_spread) {
            entries.entry(entry.layout.target.clone()).or_insert(entry);
        }

        let is_update = |change: &&Change<'_>| matches!(change, Change::Update(..));
        let mut outdated: HashSet<_> =
            plan.changes.iter().filter(is_update).filter_map(Change::target).collect();
        let mut rulings = Vec::from_iter(&plan.rulings);
        rulings.sort_by_key(|ruling| !ruling.policy.is_enforced());
        for ruling in rulings {
            let target = &ruling.workload.target;
            let stored = entries.get(target).map(|entry: &Self| &*entry.spread);
            if (stored.is_none() || outdated.remove(target))
                && let Some(entry) = Self::of_ruling(namespace, ruling, stored)
            {
                entries.insert(target.clone(), entry);
            }
        }
        entries
    }

    /// The entries of the workloads that an enforced policy selects and gives no spread.
    pub fn left_out(namespace: &str, rulings: &[Ruling<'_>]) -> Vec<Self> {
        let mut enforced = Vec::from_iter(rulings.iter().filter(|one| one.policy.is_enforced()));
        // A workload's rulings are adjacent, and the winner's comes first.
        enforced.dedup_by(|a, b| a.workload.target == b.workload.target);
        enforced.retain(|ruling| ruling.outcome != Outcome::Covered);
        enforced.into_iter().filter_map(|ruling| Self::of_ruling(namespace, ruling, None)).collect()
    }

    /// The name of the workload's policy. `None` for a team's own spread.
    pub fn policy(&self) -> Option<&str> {
        Some(&self.spread.origin()?.grant.policy)
    }

    /// Returns `None` if another spread or policy has the workload. The closures in the status of the
    /// `stored` spread outlast an update.
    fn of_ruling(namespace: &str, ruling: &Ruling<'_>, stored: Option<&Spread>) -> Option<Self> {
        let left_out = match ruling.outcome {
            Outcome::Covered => None,
            Outcome::OptedOut => Some(Hindrance::OptedOut),
            Outcome::Skipped(..) => Some(Hindrance::Skipped),
            Outcome::OwnSpread(_) | Outcome::Outranked(_) => return None,
        };
        let manifest = ruling.policy.manifest(namespace, &ruling.workload.target, None);
        let status = stored.map(|stored| stored.status.clone()).unwrap_or_default();
        let spread = Spread { status, ..Spread::deserialize(manifest).ok()? };
        Some(Self { left_out, ..Self::of_spread(Arc::new(spread))? })
    }
}
