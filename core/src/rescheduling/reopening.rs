//! Noticing that a subset has gained a node while it is closed or blocked, or pods wait elsewhere.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::renewal;
use crate::{api::WorkloadSpreadStatus, placement::Survey, spread::Policy};

#[derive(Default)]
pub struct Reopening {
    /// For each such subset, the nodes that fitted it at the last reconcile: evidently full ones.
    known: HashMap<String, HashSet<String>>,
    /// The same as of this one. It counts once its status is written.
    pending: HashMap<String, HashSet<String>>,
}

impl Reopening {
    /// `nodes` names those that fit a subset.
    pub fn gained_node(
        &mut self,
        policy: &Policy,
        (status, survey): (&WorkloadSpreadStatus, &Survey<'_>),
        nodes: impl Fn(usize) -> HashSet<String>,
    ) -> BTreeSet<usize> {
        let watched = watched(policy, status, survey).into_iter();
        self.pending = watched.map(|i| (policy.subsets[i].name.clone(), nodes(i))).collect();
        let has_more =
            |name, now: &HashSet<_>| self.known.get(name).is_some_and(|then| !now.is_subset(then));
        let gained = self.pending.iter().filter(|(name, now)| has_more(*name, now));
        gained.filter_map(|(name, _)| policy.position(name)).collect()
    }

    pub fn settle(
        &mut self,
        policy: &Policy,
        (status, survey): (&WorkloadSpreadStatus, &Survey<'_>),
        nodes: impl Fn(usize) -> HashSet<String>,
    ) {
        let entry = |i: usize| {
            let name = &policy.subsets[i].name;
            (name.clone(), self.pending.remove(name).unwrap_or_else(|| nodes(i)))
        };
        self.known = watched(policy, status, survey).into_iter().map(entry).collect();
    }
}

/// The subsets for which a new node is news.
pub fn watched(
    policy: &Policy,
    status: &WorkloadSpreadStatus,
    survey: &Survey<'_>,
) -> BTreeSet<usize> {
    let entries =
        status.versioned_subset_statuses.values().flatten().chain(&status.subset_statuses);
    let avoided = entries.filter(|entry| entry.is_avoided());
    let avoided = avoided.filter_map(|entry| policy.position(&entry.name));
    avoided.chain(renewal::awaited(survey)).collect()
}
