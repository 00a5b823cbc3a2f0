use super::{Rebalancer, RebalancerSpec, Strategy};
use crate::{
    drain,
    spread::Violations,
    validation::{Extension, Findings, check_count, check_limit, check_name},
};

const MAX_WINDOWS: usize = 32;
/// Managed node upgrades stop waiting for a drain after an hour at most.
const LONGEST_TIMEOUT_SECONDS: i32 = 3600;

impl RebalancerSpec {
    /// Whether the two would evidently move the same pods.
    pub fn overlaps(&self, other: &Self) -> bool {
        let from = |spec: &Self| spec.handover.as_ref().map(|handover| handover.from.clone());
        let source = |spec: &Self| (spec.workload_spread.clone(), from(spec));
        source(self) == source(other)
    }

    /// Whether this handover leads to a workload that the other retires.
    pub(crate) fn feeds(&self, other: &Self) -> bool {
        let both = self.handover.as_ref().zip(other.handover.as_ref());
        both.is_some_and(|(first, second)| first.to == second.from)
    }
}

impl Extension for Rebalancer {
    fn check(&self, found: &mut Findings) {
        let wrong = &mut found.errors;
        match (&self.spec.workload_spread, &self.spec.handover) {
            (Some(name), None) => check_name("spec.workloadSpread", name, wrong),
            (None, Some(handover)) if handover.from == handover.to => {
                wrong.add("spec.handover.to", "must be another workload than from")
            }
            (None, Some(handover)) => {
                check_name("spec.handover.from.name", &handover.from.name, wrong);
                check_name("spec.handover.to.name", &handover.to.name, wrong);
            }
            _ => wrong.add("spec", "must have exactly one of workloadSpread and handover"),
        }
        check_count("spec.minReadySeconds", self.spec.min_ready_seconds, wrong);
        check_limit("spec.maxMoves", self.spec.max_moves.as_ref(), wrong);
        if self.spec.handover.is_some()
            && (self.spec.max_moves.is_some() || self.spec.strategy == Some(Strategy::Surge))
        {
            wrong.add(
                "spec.handover",
                "moves one pod at a time, to pods that run already; remove strategy and maxMoves",
            );
        }
        if let Some(evacuate) = &self.spec.evacuate {
            if self.spec.handover.is_some() {
                wrong.add("spec.evacuate", "needs a workloadSpread; a handover starts no pod");
            }
            if evacuate
                .timeout_seconds
                .is_some_and(|seconds| !(1..=LONGEST_TIMEOUT_SECONDS).contains(&seconds))
            {
                let why = format!(
                    "must be from 1 to {LONGEST_TIMEOUT_SECONDS}; remove evacuate to hold no eviction"
                );
                wrong.add("spec.evacuate.timeoutSeconds", why);
            }
        }
        match self.spec.windows.as_deref().unwrap_or_default() {
            windows if windows.len() > MAX_WINDOWS => {
                wrong.add("spec.windows", format!("may list {MAX_WINDOWS} at most"))
            }
            windows => windows
                .iter()
                .zip(0..)
                .for_each(|(window, i)| window.check(&format!("spec.windows[{i}]"), wrong)),
        }
        self.spec.drain.iter().for_each(|drain| drain::validation::check(drain, found));
    }

    fn check_new(&self, previous: Option<&Self>, wrong: &mut Violations) {
        let stored = previous.and_then(|previous| previous.spec.drain.as_ref());
        drain::validation::check_new("spec.drain", self.spec.drain.as_ref(), stored, wrong);
    }

    fn check_update(&self, previous: &Self, wrong: &mut Violations) {
        // `workloadSpread` can change, so that a chart can rename its spread.
        if self.spec.handover != previous.spec.handover {
            let message = "handover cannot change; create another Rebalancer instead";
            wrong.add("spec", message);
        }
    }
}
