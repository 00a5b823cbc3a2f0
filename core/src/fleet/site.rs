//! What the policies make of one namespace.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde_json::Value;

use super::{
    Candidate, Fleet, FleetPolicy, Misfit, Notice, Prerequisite, SkipReason, eligibility, notices,
    overrides::{self, Overridden},
    policy::is_opted_out,
};
use crate::{
    condition::Verdict,
    objects::{Labels, Node, RuntimeClass, Target},
    placement::{UnplacedPod, balance},
    spread::{Layout, Spread, generated_name},
};

/// One namespace, at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Site<'a> {
    pub labels: &'a Labels,
    /// Why admission never sees the namespace's pods, if it does not.
    pub unseen: Option<&'a Verdict<SkipReason>>,
    /// Read these before the workloads. Otherwise the spread of a new workload could be here while
    /// the workload is not, and that spread would be deleted.
    pub spreads: &'a [Arc<Spread>],
    /// Only a `Fixed` policy needs the nodes. The list is empty if they are not known.
    pub nodes: &'a [&'a Node],
    pub runtime_classes: &'a [RuntimeClass],
    pub limit_ranges: &'a [Value],
    /// The fleet's prerequisites that do not exist.
    pub missing: &'a [Prerequisite],
}

/// What one policy makes of one workload that it selects.
#[derive(Clone, Debug)]
pub struct Ruling<'a> {
    /// If the workload is covered, this has the limits that the workload has overridden.
    pub policy: Arc<FleetPolicy>,
    pub workload: &'a Candidate,
    pub outcome: Outcome,
    pub notices: Vec<Notice>,
}

impl<'a> Ruling<'a> {
    pub(super) fn new(
        policy: &Arc<FleetPolicy>,
        workload: &'a Candidate,
        outcome: Outcome,
    ) -> Self {
        Self { policy: policy.clone(), workload, outcome, notices: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The workload gets the policy's spread, or would get it if the policy were not only audited.
    Covered,
    OptedOut,
    /// The workload or its owner has a spread of its own, with this name.
    OwnSpread(String),
    /// The policy of this name wins the workload.
    Outranked(String),
    /// The workload is not eligible. If the nodes were the reason, the policy's status must
    /// remember the misfit.
    Skipped(Verdict<SkipReason>, Option<Misfit>),
}

#[derive(Clone, Debug)]
pub enum Change<'a> {
    Create(Arc<FleetPolicy>, &'a Target),
    Update(Arc<FleetPolicy>, &'a Target, &'a Spread),
    Delete(&'a Spread),
    /// Takes the policy's last marks off a spread that a team has made its own.
    Disown(&'a Spread),
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub rulings: Vec<Ruling<'a>>,
    /// The changes to spreads that have pending pods come first.
    pub changes: Vec<Change<'a>>,
}

impl<'a> Site<'a> {
    /// `workloads` are all that the namespace has of the kinds that the policies name.
    pub fn plan(&self, fleet: &'a Fleet, workloads: &'a [Candidate]) -> Plan<'a> {
        let named: HashMap<_, _> =
            self.spreads.iter().map(|one| (one.id.name.as_str(), &**one)).collect();
        let own = self.spreads.iter().filter(|spread| spread.origin().is_none());
        let own: HashMap<_, _> =
            own.filter_map(|one| Some((&one.in_force()?.target, &one.id.name))).collect();
        let is_frozen = |spread: &Spread| {
            spread.deleting
                || spread.origin().is_some_and(|origin| fleet.leaves_alone(&origin.grant.policy))
        };

        let (mut plan, mut wanted) = (Plan::default(), HashSet::new());
        for workload in workloads {
            let (target, name) = (&workload.target, generated_name(&workload.target));
            let existing = named.get(name.as_str()).copied();
            let own = [target].into_iter().chain(&workload.above).find_map(|one| own.get(one));
            let mut winner: Option<&FleetPolicy> = None;
            for policy in fleet
                .shared()
                .iter()
                .filter(|policy| self.is_selected_by(policy) && policy.selects(workload))
            {
                let ruling = if is_opted_out(self.labels) || is_opted_out(&workload.labels) {
                    Ruling::new(policy, workload, Outcome::OptedOut)
                } else if let Some(own) = own {
                    Ruling::new(policy, workload, Outcome::OwnSpread(own.to_string()))
                } else if let Some(winner) = winner {
                    Ruling::new(policy, workload, Outcome::Outranked(winner.name.clone()))
                } else {
                    self.rule(policy, workload, existing)
                };
                if policy.is_enforced() {
                    winner.get_or_insert(policy);
                }
                if policy.is_enforced() && ruling.outcome == Outcome::Covered {
                    let policy = ruling.policy.clone();
                    wanted.insert(name.clone());
                    plan.changes.extend(match existing {
                        None => Some(Change::Create(policy, target)),
                        Some(spread) if is_frozen(spread) || policy.is_kept_by(spread) => None,
                        Some(spread) => Some(Change::Update(policy, target, spread)),
                    });
                }
                plan.rulings.push(ruling);
            }
        }
        let generated =
            self.spreads.iter().filter(|spread| spread.origin().is_some() && !is_frozen(spread));
        // A spread that was orphaned by its policy is deleted only to make way for a team's own
        // spread.
        let is_replaced =
            |spread: &Spread| spread.in_force().is_some_and(|it| own.contains_key(&it.target));
        let unwanted = generated.filter(|spread| {
            !wanted.contains(&spread.id.name) && (spread.is_dependent || is_replaced(spread))
        });
        plan.changes.extend(unwanted.map(|spread| Change::Delete(spread)));
        let taken = self.spreads.iter().filter(|spread| spread.needs_disowning());
        plan.changes.extend(taken.map(|spread| Change::Disown(spread)));
        plan.changes.sort_by_key(|change| {
            change.spread().is_none_or(|one| one.status.pending_pods < Some(1))
        });
        plan
    }

    /// A policy for every namespace does not mean those that admission skips, such as kube-system.
    pub(super) fn is_selected_by(&self, policy: &FleetPolicy) -> bool {
        policy.selects_namespace(self.labels)
            && !(self.unseen.is_some() && policy.selects_every_namespace())
    }

    /// Rules on a workload that the policy wins. Overrides never cost a workload its spread: if it would
    /// be skipped only because of them, they are ignored.
    fn rule(
        &self,
        policy: &Arc<FleetPolicy>,
        workload: &'a Candidate,
        existing: Option<&Spread>,
    ) -> Ruling<'a> {
        let judge = |layout: &Layout| self.judge(policy, layout, workload, existing);
        let Overridden { policy: overridden, mut mistakes } = policy.overridden_by(workload);
        let (policy, outcome) = match overridden.map(|own| (judge(&own.template), own)) {
            Some((Outcome::Skipped(why, _), own)) => {
                let outcome = judge(&policy.template);
                if outcome == Outcome::Covered {
                    mistakes.push(overrides::ignored(&own.overrides, &why.message));
                }
                (policy.clone(), outcome)
            }
            Some((outcome, own)) => (Arc::new(own), outcome),
            None => (policy.clone(), judge(&policy.template)),
        };
        let mut ruling = Ruling::new(&policy, workload, outcome);
        ruling.notices = notices::about(&ruling, mistakes);
        ruling
    }

    /// Whether a policy covers or skips a workload, if the workload's spread is to have this layout.
    fn judge(
        &self,
        policy: &FleetPolicy,
        layout: &Layout,
        workload: &Candidate,
        existing: Option<&Spread>,
    ) -> Outcome {
        if let Some(other) = existing.filter(|spread| spread.origin().is_none() && !spread.deleting)
        {
            let why = format!(
                "WorkloadSpread {:?} has the name that its spread would get",
                other.id.name
            );
            return Outcome::Skipped(Verdict::no(SkipReason::NameTaken, why), None);
        }
        if workload.lacks_template() {
            let source = &workload.manifest["spec"]["workloadRef"];
            let [kind, name] =
                ["kind", "name"].map(|field| source[field].as_str().unwrap_or_default());
            let why = format!(
                "Its pod template is in {kind} {name:?}, which was not found; check spec.workloadRef"
            );
            return Outcome::Skipped(Verdict::no(SkipReason::TemplateNotFound, why), None);
        }
        let for_nodes = |misfit: Misfit| Outcome::Skipped(misfit.verdict(policy), Some(misfit));
        if let Some(misfit) = Misfit::recall(policy, layout, workload) {
            return for_nodes(misfit);
        }
        let mut template = workload.template().clone();
        if let Some(across) = layout.balance.as_ref().filter(|across| across.is_hard()) {
            balance::constrain(&mut template, across, &Default::default(), 0, false);
        }
        let pod = UnplacedPod::new(&template).with_runtime_classes(self.runtime_classes.to_vec());
        let present = existing.and_then(Spread::in_force).map(|present| &**present);
        let harm = || eligibility::obstacle(self, layout, workload, &pod, present);
        match self.unseen.cloned().or_else(harm) {
            Some(why) => Outcome::Skipped(why, None),
            None if layout.strategy.always_waits() => {
                Misfit::find(policy, layout, workload, &pod, present, self.nodes)
                    .map_or(Outcome::Covered, for_nodes)
            }
            None => Outcome::Covered,
        }
    }
}

impl<'a> Change<'a> {
    /// The spread that exists already, and is changed or deleted.
    pub fn spread(&self) -> Option<&'a Spread> {
        match self {
            Self::Create(..) => None,
            Self::Update(.., spread) | Self::Delete(spread) | Self::Disown(spread) => Some(spread),
        }
    }

    /// The policy whose spec the change writes.
    pub(super) fn policy(&self) -> Option<&FleetPolicy> {
        match self {
            Self::Create(policy, _) | Self::Update(policy, ..) => Some(policy),
            Self::Delete(_) | Self::Disown(_) => None,
        }
    }

    pub fn target(&self) -> Option<&'a Target> {
        match self {
            Self::Create(_, target) | Self::Update(_, target, _) => Some(target),
            Self::Delete(spread) => spread.layout.as_ref().ok().map(|layout| &layout.target),
            Self::Disown(_) => None,
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Create(_, target) | Self::Update(_, target, _) => generated_name(target),
            Self::Delete(spread) | Self::Disown(spread) => spread.id.name.clone(),
        }
    }
}
