//! Retiring one workload in favour of another, by lowering its size one drained pod at a time.
//!
//! A drain with a `to` is a move. A drain without one is the undo for a pod that came back under the
//! name of a drained pod.

mod choice;
mod retirement;

use k8s_openapi::{
    api::autoscaling::v2::HorizontalPodAutoscaler,
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};

pub use self::{
    choice::Side,
    retirement::{Removal, Retirement},
};
use super::{
    Ready,
    RebalancerReason::{
        Completed, DestinationUnavailable, SourceManaged, TargetNotFound, WorkloadChanging,
    },
    Step, describe, moving,
    pacing::Calm,
};
use crate::{
    api::to_i32,
    clock::Clock,
    drain::{Drain, DrainCause, DrainPhase},
    objects::{Phase, Pod, Target, Workload},
};

/// What the controller has observed of a handover's two workloads.
#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub from: ObservedSide<'a>,
    pub to: ObservedSide<'a>,
    /// A pod of `to` that an earlier handover has drained, and that takes no work yet.
    pub awaiting_undo: Option<&'a Pod>,
}

/// A [`Side`] whose workload may not exist.
#[derive(Clone, Copy)]
pub struct ObservedSide<'a> {
    pub target: &'a Target,
    pub workload: Option<&'a Workload>,
    pub pods: &'a [&'a Pod],
}

impl<'a> ObservedSide<'a> {
    pub fn existing(self) -> Option<Side<'a>> {
        Some(Side { target: self.target, workload: self.workload?, pods: self.pods })
    }

    fn required(self) -> Result<Side<'a>, Ready> {
        self.existing()
            .ok_or_else(|| Ready::no(TargetNotFound, format!("{} does not exist", self.target)))
    }
}

/// What the controller does next.
#[derive(Debug)]
pub enum Next<'a> {
    /// Write the status, and do nothing else.
    Report(Ready),
    /// Take this drain, which has been taken out of the status, one step further. `chosen` is the
    /// pod that would go if a move started now.
    Advance { drain: Box<Drain>, chosen: Option<&'a Pod> },
    /// Find out whether this pod may move, and then call [`Step::start_handover`].
    Start(&'a Pod),
}

/// Something else that sets the size of a handover's source.
#[derive(Debug, PartialEq)]
pub struct Manager {
    kind: String,
    name: String,
}

impl Manager {
    /// The source's controller among its `owners`, or else an autoscaler that scales the source.
    pub fn of<'a>(
        source: &Target,
        owners: &[OwnerReference],
        mut autoscalers: impl Iterator<Item = &'a HorizontalPodAutoscaler>,
    ) -> Option<Self> {
        if let Some(owner) = owners.iter().find(|owner| owner.controller == Some(true)) {
            return Some(Self { kind: owner.kind.clone(), name: owner.name.clone() });
        }
        let autoscaler = autoscalers.find(|one| {
            let mut scaled = one.spec.iter().map(|spec| &spec.scale_target_ref);
            scaled.any(|scaled| scaled.kind == source.kind.name() && scaled.name == source.name)
        })?;
        let name = autoscaler.metadata.name.clone().unwrap_or_default();
        Some(Self { kind: "HorizontalPodAutoscaler".into(), name })
    }
}

impl<C: Clock> Step<'_, C> {
    /// Takes an undo that is under way out of the status, for the controller to advance. Otherwise it
    /// records a new undo, if a pod has come back under the name of a drained pod.
    pub fn next_undo(&mut self, observed: &Observed<'_>) -> Option<Drain> {
        if self.status.drain.is_some() || self.is_deleting {
            return self.status.drain.take_if(|drain| drain.to.is_none());
        }
        let is_back = |pod: &&&Pod| {
            pod.is_active()
                && pod.phase != Phase::Pending
                && self.status.drained_pods.contains(&pod.id.name)
        };
        if let Some(pod) = observed.from.pods.iter().find(is_back) {
            self.status.drain = Some(Drain::new(pod, DrainPhase::Undoing, self.now));
            self.clock.requeue_now();
        }
        None
    }

    /// Decides what a Rebalancer with a `handover` does, once any undo has been advanced.
    pub fn hand_over<'a>(&mut self, observed: &Observed<'a>) -> Next<'a> {
        let Observed { from, to, .. } = observed;
        // If the source is scaled up after the handover, that is a rollback, and no pod moves.
        if self.status.is_completed() {
            return Next::Report(Ready::yes(Completed, format!("{} has no pod left", from.target)));
        }
        if let Some(undo) = self.status.drain.as_ref().filter(|drain| drain.to.is_none()) {
            let why = format!("Undoing the drain of {}", undo.pod);
            return Next::Report(Ready::yes(WorkloadChanging, why));
        }
        self.status.remaining =
            from.existing().map_or(0, |old| to_i32(old.active().count() as u64));
        self.requeue_after_protection(from.pods);
        let draining = self.status.drain.take();
        let chosen = self.choose_pod(observed, draining.as_ref());
        if let Some(drain) = draining {
            return Next::Advance { drain: Box::new(drain), chosen: chosen.ok() };
        }
        let calm = Calm::of(&[from.pods, to.pods].concat(), 0);
        match chosen.and_then(|pod| self.may_start(Some(calm)).map(|()| pod)) {
            Ok(pod) => Next::Start(pod),
            Err(why) => Next::Report(why),
        }
    }

    /// The `Ready` condition of a handover that cannot start a move, because its source has a manager.
    pub fn refuse_source(&mut self, source: &Target, Manager { kind, name }: &Manager) -> Ready {
        self.needs_recheck = true;
        let why = format!(
            "{kind} {name:?} sets the size of {source}, and would undo each step; remove it first"
        );
        Ready::no(SourceManaged, why)
    }

    /// Records the move in the status. The next reconcile acts on it.
    pub fn start_handover(&mut self, pod: &Pod, Observed { from, to, .. }: &Observed<'_>) -> Ready {
        let drain = Drain {
            cause: from.target.kind.is_ordinal().then_some(DrainCause::ScaleDown),
            from: Some(from.target.name.clone()),
            to: Some(to.target.name.clone()),
            ..Drain::new(pod, DrainPhase::Draining, self.now)
        };
        self.announce(&describe(&drain));
        self.continue_handover(drain)
    }

    /// Puts the drain of a move that goes on into the status.
    pub fn continue_handover(&mut self, drain: Drain) -> Ready {
        moving(self.status.drain.insert(drain))
    }

    fn choose_pod<'a>(
        &mut self,
        observed: &Observed<'a>,
        draining: Option<&Drain>,
    ) -> Result<&'a Pod, Ready> {
        if let Some(halt) = &self.halt {
            return Err(halt.clone());
        }
        if let Some(pod) = observed.awaiting_undo {
            self.needs_recheck = true;
            let why = format!("Waiting for the drain of {} to be undone", pod.id.name);
            return Err(Ready::yes(DestinationUnavailable, why));
        }
        let draining = draining.map(|drain| drain.uid.as_str());
        choice::choose(observed.from.required()?, observed.to.required()?, draining, self.now)
    }
}
