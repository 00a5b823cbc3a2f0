//! Noticing that a subset has gained a node while it is closed or blocked, or pods wait elsewhere.

use std::collections::{BTreeSet, HashMap, HashSet};

use spread_core::{api::WorkloadSpreadStatus, placement::survey::Survey, rescheduling::renewal};

use super::{Fitting, pass::Pass};

#[derive(Default)]
pub struct Reopening {
    /// For each such subset, the nodes that fitted it when we last looked: evidently full ones.
    known: HashMap<String, HashSet<String>>,
    /// The same, as of this pass. It counts once the pass has written its verdict.
    pending: HashMap<String, HashSet<String>>,
}

impl Reopening {
    pub fn gained_node<C>(
        &mut self,
        pass: &Pass<'_, C>,
        (status, survey): (&WorkloadSpreadStatus, &Survey<'_>),
        template: &Fitting,
    ) -> BTreeSet<usize> {
        self.pending = watched(pass, status, survey)
            .filter_map(|name| Some((name.clone(), fitting(pass, name, template)?)))
            .collect();
        let gained = self
            .pending
            .iter()
            .filter(|(name, now)| self.known.get(*name).is_some_and(|then| !now.is_subset(then)));
        gained.filter_map(|(name, _)| pass.policy.position(name)).collect()
    }

    pub fn settle<C>(
        &mut self,
        pass: &Pass<'_, C>,
        (status, survey): (&WorkloadSpreadStatus, &Survey<'_>),
        template: &Fitting,
    ) {
        let mut nodes =
            |name: &String| self.pending.remove(name).or_else(|| fitting(pass, name, template));
        let watched = watched(pass, status, survey);
        self.known = watched.filter_map(|name| Some((name.clone(), nodes(name)?))).collect();
    }

    pub fn is_waiting(&self) -> bool {
        !self.known.is_empty()
    }
}

fn watched<'a, C>(
    pass: &Pass<'a, C>,
    status: &'a WorkloadSpreadStatus,
    survey: &Survey<'_>,
) -> impl Iterator<Item = &'a String> + use<'a, C> {
    let entries =
        status.versioned_subset_statuses.values().flatten().chain(&status.subset_statuses);
    let avoided = entries.filter(|entry| entry.is_avoided()).map(|entry| &entry.name);
    let awaited = renewal::awaited(survey).into_iter().map(|i| &pass.policy.subsets[i].name);
    avoided.chain(awaited).collect::<BTreeSet<_>>().into_iter()
}

fn fitting<C>(pass: &Pass<'_, C>, subset: &str, template: &Fitting) -> Option<HashSet<String>> {
    let needs = &template.needs[pass.policy.position(subset)?];
    let store = pass.context.store.read();
    let nodes = store.all_nodes().filter(|node| needs.admits(node));
    Some(nodes.map(|node| node.id.name.clone()).collect())
}
