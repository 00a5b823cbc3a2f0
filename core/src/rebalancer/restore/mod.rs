//! Restoring a spread's shape and evening out its domains, in waves of moves.

mod choice;
mod domains;
mod eviction;
mod mobility;
#[cfg(test)]
mod tests;
mod wave;

use std::collections::HashSet;

use jiff::SignedDuration;

pub(super) use self::choice::is_failing;
pub use self::{
    choice::{Move, SpreadSnapshot, Terms},
    eviction::Evictions,
    mobility::{Mandate, Mobility},
    wave::Wave,
};
use super::{
    Ready,
    RebalancerReason::{
        EvacuationFailed, NoUsableNode, SpreadNotFound, SubsetCannotFit, TargetNotFound,
    },
    RebalancerSpec, Step,
    evacuation::Demand,
    pacing::RECHECK,
};
use crate::{
    api::to_i32,
    clock::{Alarm, Clock},
    condition::{Unreached, Verdict},
    objects::{Nodes, Target},
    placement::{Fit, Survey, TemplateFit, strays},
    spread::Layout,
    status::conditions,
};

/// What the controller has observed of a spread whose target exists.
#[derive(Clone, Copy)]
pub struct Observed<'a, 'pod> {
    pub snapshot: SpreadSnapshot<'a, 'pod>,
    pub template: &'a TemplateFit,
    /// By subset, whether the template's pods can run there.
    pub fits: &'a [Fit],
    /// The result of [`may_request_node`].
    pub may_request_node: &'a [bool],
    pub nodes: &'a Nodes<'a>,
    /// Why the namespace's new pods do not reach the webhook, if they do not.
    pub unreached: Option<&'a Verdict<Unreached>>,
    pub mandate: Mandate,
    /// The taints that give notice of a node's end.
    pub notices: &'a [String],
    /// How long an autoscaler may take to add a node.
    pub node_wait: SignedDuration,
}

/// What is missing, when there is nothing to observe.
#[derive(Clone, Copy, Debug)]
pub enum Missing<'a> {
    Spread(&'a str),
    Target(&'a Target),
}

/// What the controller does next.
#[derive(Debug)]
pub enum Next<'pod> {
    /// Write the status, and do nothing else.
    Report(Ready),
    /// Take each move that is under way one step further.
    Advance,
    /// Find out how much of this wave is allowed, and then call [`Step::start_wave`].
    Start(Wave<'pod>),
}

/// Where replacements could go when a move last did no good.
pub(super) struct Destinations {
    spread_generation: i64,
    /// The names of the nodes that could take a replacement.
    nodes: HashSet<String>,
}

/// By subset, whether one pod may be sent there although it has no node, so that an autoscaler adds
/// one. After an eviction that is safe only if the spread moves a pod that finds no node.
pub fn may_request_node(spec: &RebalancerSpec, layout: &Layout, fits: &[Fit]) -> Vec<bool> {
    let is_safe = spec.surges() || layout.strategy.always_moves();
    fits.iter().map(|fit| is_safe && matches!(fit, Fit::NoNodeYet { .. })).collect()
}

impl<C: Clock> Step<'_, C> {
    /// Whether any pod is out of place, or is being moved.
    pub fn is_busy(&self, survey: &Survey<'_>) -> bool {
        has_strays(survey) || self.status.moves() > 0
    }

    /// Decides what a Rebalancer with a `workloadSpread` does. Evacuations come first, then the moves
    /// that are under way, and last a new wave.
    pub fn restore<'pod>(&mut self, observed: &Observed<'_, 'pod>) -> Next<'pod> {
        let snapshot = &observed.snapshot;
        self.end_backoff_on_change(observed);
        self.retry_domains_on_change(observed);
        let uneven = self.uneven(snapshot);
        let may_move = self.is_busy(snapshot.survey) || uneven > 0 || self.spec.evacuate.is_some();
        if self.halt.is_none() && may_move {
            // A replacement that admission does not see would be held, or land anywhere.
            self.halt = observed.unreached.cloned().map(Verdict::convert);
        }

        let (demand, surge_before) = (self.demand(observed), self.status.surge.clone());
        self.evacuate(Some(snapshot), demand);
        if self.status.surge != surge_before {
            // A new move must be in the status before it is acted on.
            self.clock.requeue_now();
            return Next::Report(self.status.progress());
        }
        if self.status.moves() > 0 {
            return Next::Advance;
        }

        // The moves for the shape even out the domains too, so the two numbers do not add up.
        self.status.remaining = to_i32(snapshot.remaining().max(uneven));
        if self.status.remaining == 0 && !snapshot.survey.is_scaling {
            self.status.start_afresh();
        }
        if has_strays(snapshot.survey) || uneven > 0 {
            self.requeue_after_protection(snapshot.pods);
        }
        if demand.is_some_and(|demand| self.status.is_evacuating(snapshot.pods, demand)) {
            // This does not back off, since an evacuation is urgent. It ends when the pod has gone,
            // or when nobody wants it off its node any more.
            self.clock.requeue_in(RECHECK);
            let mut evacuations = self.status.evacuations.iter();
            let why =
                evacuations.find_map(|(pod, one)| Some(format!("{pod}: {}", one.let_go.as_ref()?)));
            return Next::Report(Ready::no(EvacuationFailed, why.unwrap_or_default()));
        }
        match self.plan_wave(observed) {
            Ok(wave) => Next::Start(wave),
            Err(why) if why.reason == NoUsableNode => {
                self.needs_recheck = true;
                Next::Report(never_fits(observed).unwrap_or(why))
            }
            Err(why) => Next::Report(why),
        }
    }

    /// Decides for a Rebalancer whose spread or target is missing. Returns `None` if moves are under
    /// way, which the controller must advance so that they are taken back.
    pub fn restore_without(&mut self, missing: Missing<'_>) -> Option<Ready> {
        self.evacuate(None, None);
        if self.status.moves() > 0 {
            return None;
        }
        Some(match missing {
            Missing::Spread(name) => Ready::no(
                SpreadNotFound,
                format!("WorkloadSpread {name} does not exist, or is invalid"),
            ),
            Missing::Target(target) => {
                Ready::yes(TargetNotFound, format!("{target} does not exist"))
            }
        })
    }

    /// `None` if no pod can be evacuated now.
    pub(super) fn demand<'a>(&self, observed: &Observed<'a, '_>) -> Option<Demand<'a>> {
        if self.halt.is_some() {
            return None;
        }
        let evacuate = self.spec.evacuate.as_ref()?;
        Demand::new(evacuate, &observed.snapshot, observed.nodes, observed.notices, self.now)
    }

    pub(super) fn terms<'a>(&self, observed: &Observed<'a, '_>) -> Terms<'a> {
        Terms {
            is_surge: self.spec.surges(),
            may_request_node: observed.may_request_node,
            mobility: Mobility::new(self.spec, observed.mandate, &observed.snapshot, self.now),
            ..Terms::default()
        }
    }

    fn evacuate(&mut self, snapshot: Option<&SpreadSnapshot<'_, '_>>, demand: Option<Demand<'_>>) {
        let alarm = Alarm::at(self.now);
        self.reports.extend(self.status.evacuate(snapshot, demand, &alarm));
        self.clock.requeue_by(alarm.now, alarm.next());
    }

    /// An edit of the spread, or a new node for a subset that lacks pods, ends a backoff early.
    fn end_backoff_on_change(&mut self, observed: &Observed<'_, '_>) {
        let SpreadSnapshot { spread, survey, .. } = observed.snapshot;
        if self.status.not_before.is_none() {
            self.memory.destinations = None;
            return;
        }
        if survey.is_scaling {
            return;
        }
        let lacking = (0..observed.fits.len()).filter(|&subset| lacks_pods(survey, subset));
        let nodes =
            lacking.flat_map(|subset| observed.template.nodes(subset, observed.nodes.all()));
        let present = Destinations { spread_generation: spread.generation, nodes: nodes.collect() };
        let has_changed = self.memory.destinations.as_ref().is_some_and(|known| {
            known.spread_generation != present.spread_generation
                || !present.nodes.is_subset(&known.nodes)
        });
        if has_changed {
            self.status.not_before = None;
        } else {
            self.memory.destinations = Some(present);
        }
    }
}

fn has_strays(survey: &Survey<'_>) -> bool {
    survey.revisions.iter().any(|revision| strays(revision).next().is_some())
}

fn lacks_pods(survey: &Survey<'_>, subset: usize) -> bool {
    survey.revisions.iter().any(|revision| revision.lacking().any(|other| other == subset))
}

/// Why waiting for a node will not help, if it will not.
fn never_fits(Observed { snapshot, fits, .. }: &Observed<'_, '_>) -> Option<Ready> {
    let is_hopeless =
        |&i: &usize| lacks_pods(snapshot.survey, i) && matches!(fits[i], Fit::Never(_));
    let subset = (0..fits.len()).find(is_hopeless)?;
    let unfit = conditions::unfit(snapshot.layout, subset, &fits[subset])?;
    Some(Ready::no(SubsetCannotFit, unfit.message))
}
