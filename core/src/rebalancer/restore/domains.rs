//! Moves that even out the domains of `balanceAcross`, as when a zone has come back.
//!
//! Such a move is a surge within one subset. The replacement only prefers its domain, so the move is
//! taken back unless the replacement lands where it makes the pods more even. A move that ends well
//! therefore leaves fewer to make, and the moves that do not are counted and come to an end.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Destinations, Move, Observed, SpreadSnapshot, Terms, is_failing};
use crate::{
    clock::Clock,
    condition::name_list,
    objects::{Node, Pod},
    placement::{
        Barriers, Openings, Revision,
        balance::{Domains, Shift},
        cost, openings,
    },
    rebalancer::{Ready, RebalancerReason::*, Step, settling},
};

/// After this many replacements in a row were started in vain, which takes about an hour of backoffs,
/// no more are started until something changes.
const MAX_SETBACKS: i32 = 8;

impl<C: Clock> Step<'_, C> {
    /// How many pods this Rebalancer has yet to move to another domain.
    pub(super) fn uneven(&self, snapshot: &SpreadSnapshot<'_, '_>) -> u64 {
        if self.spec.surges() { snapshot.excess() } else { 0 }
    }

    /// The best moves between domains, at least one and at most `most`, or why there is none.
    pub(super) fn choose_for_domains<'pod>(
        &self,
        observed: &Observed<'_, 'pod>,
        most: usize,
    ) -> Result<Vec<Move<'pod>>, Ready> {
        let snapshot = &observed.snapshot;
        let Some((domains, revision)) = snapshot.balanced().filter(|_| snapshot.excess() > 0)
        else {
            return Err(Ready::yes(InShape, ""));
        };
        let uneven = format!("The pods are uneven over {}", domains.key);
        if !self.spec.surges() {
            return Err(Ready::yes(InShape, format!("{uneven}, which only Surge mends")));
        }
        let setbacks = self.status.domain_setbacks.unwrap_or(0);
        if setbacks >= MAX_SETBACKS {
            let lacking = domains.tally(revision).shifts().into_iter().map(|shift| shift.to);
            let lacking = name_list(BTreeSet::from_iter(lacking).into_iter());
            let last = self.status.last_setback.as_ref().map(|why| format!(": {why}"));
            let last = last.unwrap_or_default();
            let why = format!(
                "{uneven}, and {setbacks} moves in a row did no good{last}. The next is tried when \
                 {lacking} gets another node, or the spread is edited"
            );
            return Err(Ready::no(PodsLeftAlone, why));
        }
        let terms = self.terms(observed);
        let choice = Choice { snapshot, domains, revision, terms };
        choice.moves(most, setbacks.unsigned_abs() as usize)
    }

    /// An edit of the spread, or a new node in a domain that lacks pods, ends a backoff early and
    /// allows further moves.
    pub(super) fn retry_domains_on_change(&mut self, observed: &Observed<'_, '_>) {
        let Observed { snapshot, template, nodes, .. } = observed;
        // The nodes are noted during a move already, so that one which joins just after a setback is new.
        let may_retry = self.status.not_before.is_some()
            || self.status.domain_setbacks.is_some()
            || self.status.surging().any(|one| one.domain().is_some());
        let Some((domains, revision)) = snapshot.balanced().filter(|_| may_retry) else {
            self.memory.usable_nodes = None;
            return;
        };
        // The nodes of all domains are remembered, because our own replacements change which domains
        // lack pods, and that must not pass for a new node.
        let subsets = 0..snapshot.layout.subsets.len();
        let is_usable = |node: &&Node| subsets.clone().any(|i| template.domain(i, node).is_some());
        let usable = nodes.all().filter(is_usable).map(|node| node.id.name.clone());
        let present =
            Destinations { spread_generation: snapshot.spread.generation, nodes: usable.collect() };
        let Some(known) = self.memory.usable_nodes.replace(present) else {
            // A node may have come while no controller ran, which is worth one more try.
            self.status.domain_setbacks =
                self.status.domain_setbacks.map(|setbacks| setbacks.min(MAX_SETBACKS - 1));
            return;
        };
        let tally = domains.tally(revision);
        let is_wanted = |node: &Node| {
            subsets.clone().any(|i| template.domain(i, node).is_some_and(|to| tally.lacks(i, to)))
        };
        if known.spread_generation != snapshot.spread.generation
            || nodes.all().any(|node| !known.nodes.contains(&node.id.name) && is_wanted(node))
        {
            (self.status.not_before, self.status.domain_setbacks) = (None, None);
        }
    }
}

impl<'a, 'pod> SpreadSnapshot<'a, 'pod> {
    /// The domains, and the revision to keep even over them. `None` without `balanceAcross`, and during
    /// a rollout, which places every pod anew.
    fn balanced(&self) -> Option<(&'a Domains<'a>, &'a Revision<'pod>)> {
        let [revision] = &self.survey.revisions[..] else { return None };
        Some((self.domains?, revision))
    }

    fn excess(&self) -> u64 {
        self.balanced().map_or(0, |(domains, revision)| domains.excess(revision))
    }
}

/// The choice of moves for a revision that is uneven.
struct Choice<'a, 'pod> {
    snapshot: &'a SpreadSnapshot<'a, 'pod>,
    domains: &'a Domains<'a>,
    revision: &'a Revision<'pod>,
    terms: Terms<'a>,
}

impl<'a, 'pod> Choice<'a, 'pod> {
    /// A domain may be full for one subset and have room for another. So the subsets take turns, by the
    /// number of `setbacks` so far.
    fn moves(&self, most: usize, setbacks: usize) -> Result<Vec<Move<'pod>>, Ready> {
        let Self { snapshot, domains, revision, terms } = *self;
        let (mut tally, mut movable) = (domains.tally(revision), self.movable());
        let mut shifts = tally.shifts();
        if !shifts.iter().any(|shift| movable.contains_key(&(shift.subset, shift.from))) {
            return Err(self.left_alone(&shifts));
        }
        if let Some(why) = snapshot.instability(terms) {
            return Err(why);
        }
        // A pod that has no node yet may be about to fill the emptiest domain.
        if snapshot.survey.is_scaling || !revision.is_fully_scheduled() {
            return Err(settling());
        }
        // A closed subset takes only one probe.
        let is_any_closed =
            openings::closures(snapshot.layout, &snapshot.spread.status).contains(&true);
        let most = if is_any_closed { 1 } else { most.max(1) };
        let obstacles = Vec::from_iter((0..revision.members.len()).map(|i| self.obstacle(i)));
        let first_obstacle = shifts.iter().find_map(|shift| obstacles[shift.subset].clone());

        let mut moves = Vec::new();
        while moves.len() < most {
            let mut subsets = HashSet::new();
            shifts.retain(|&Shift { subset, from, .. }| {
                let has_pod = movable.get(&(subset, from)).is_some_and(|pods| !pods.is_empty());
                has_pod && obstacles[subset].is_none() && subsets.insert(subset)
            });
            let Some(turn) = setbacks.checked_rem(shifts.len()) else { break };
            let Shift { subset, from, to } = shifts[turn];
            let Some(pod) = movable.get_mut(&(subset, from)).and_then(Vec::pop) else { break };
            moves.push(Move { pod, from: Some(subset), to: subset, to_domain: Some(to.into()) });
            tally.apply(shifts[turn]);
            shifts = tally.shifts();
        }
        if moves.is_empty() { Err(first_obstacle.unwrap_or_else(settling)) } else { Ok(moves) }
    }

    fn immobility(&self, pod: &Pod) -> Option<&'static str> {
        self.terms.mobility.obstacle(&self.snapshot.spread.id.name, pod)
    }

    /// By subset and domain, the pods that may be moved. The last of each list is the first to go.
    fn movable(&self) -> HashMap<(usize, &'a str), Vec<&'pod Pod>> {
        let mut movable = HashMap::<_, Vec<_>>::new();
        for (subset, pods) in self.revision.members.iter().enumerate() {
            let mut pods = pods.clone();
            pods.retain(|pod| self.immobility(pod).is_none());
            pods.sort_by_key(|pod| cost::expendability(pod));
            for pod in pods.into_iter().rev() {
                if let Some(domain) = self.domains.of(pod) {
                    movable.entry((subset, domain)).or_default().push(pod);
                }
            }
        }
        movable
    }

    /// The verdict when none of the pods that could make these shifts may be moved.
    fn left_alone(&self, shifts: &[Shift<'_>]) -> Ready {
        let pods = shifts.iter().flat_map(|shift| {
            let members = self.revision.members[shift.subset].iter();
            members.filter(|pod| self.domains.of(pod) == Some(shift.from))
        });
        let why = pods.clone().find_map(|pod| self.immobility(pod));
        let message = format!(
            "The pods are uneven over {}. Pods that {} are never moved: {}",
            self.domains.key,
            why.unwrap_or_default(),
            name_list(pods.map(|pod| pod.id.name.as_str()))
        );
        Ready::no(PodsLeftAlone, message)
    }

    /// Why replacing a pod of this subset now might change the shape, or do no good, if it might.
    fn obstacle(&self, subset: usize) -> Option<Ready> {
        let Self { snapshot: SpreadSnapshot { spread, layout, .. }, revision, .. } = *self;
        let name = &layout.subsets[subset].name;
        let mut held = Vec::from_iter(revision.members.iter().map(|pods| pods.len() as u64));
        held[subset] = held[subset].saturating_sub(1);
        let layout = layout.for_pods(revision.uninterruptible);
        // The replacement is no probe for another subset, since its mark has it avoid those.
        let openings = Openings::of(&layout, &spread.status, &revision.name);
        let openings = openings.with_probes(|other| other == subset);
        if !openings.is_open(subset) {
            return Some(Ready::yes(
                DestinationClosed,
                format!("Waiting for subset {name} to reopen"),
            ));
        }
        if openings.choose(&held, &Barriers::default()) != Some(subset) {
            let why = format!("Admission would not put a replacement in subset {name}");
            return Some(Ready::yes(NoRoom, why));
        }
        // A ReplicaSet removes an unready pod first, and the shape changes if that is another subset's.
        let unready = |pods: &[&Pod]| pods.iter().filter(|pod| !pod.is_ready()).count();
        let own = &revision.members[subset];
        let is_unsteady = revision.pods().filter(|pod| !pod.is_ready()).count() > unready(own);
        (is_unsteady || is_failing(own, 0)).then(|| self.snapshot.awaiting(&[]))
    }
}
