//! Telling people what will become of the pods that wait for a node. Nothing acts on a forecast.

use jiff::Timestamp;

use super::Waits;
use crate::{
    api::WorkloadSpreadStatus,
    placement::{Barriers, Openings, Revision},
    spread::Layout,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Forecast {
    /// The pods leave their subset at about this time, which may have passed. They leave earlier if the
    /// subset closes for another cause, and a pod stays if its volumes keep it there.
    FallBack(Timestamp),
    /// The pods stay, because the spread's strategy has them wait.
    Wait,
    /// The pods stay, because no other place would take them.
    NowhereElse,
}

impl Forecast {
    /// When the pods leave, if they do.
    pub fn time(self) -> Option<Timestamp> {
        if let Self::FallBack(time) = self { Some(time) } else { None }
    }

    /// The forecast for a revision's pods in one subset. `None` if none of them waits for room, or if
    /// a rollout or a surge decides where they go. `is_available` says that the workload has a ready pod.
    ///
    /// Only the controller knows when each wait began, so this counts from the creation of the pods.
    pub fn of(
        layout: &Layout,
        status: &WorkloadSpreadStatus,
        revision: &Revision<'_>,
        subset: usize,
        is_available: bool,
    ) -> Option<Self> {
        let waits = Waits::default();
        let pods = revision.members[subset].iter().filter(|pod| pod.replaces().is_none());
        let since = pods.filter_map(|pod| waits.since(pod)).min()?;
        let layout = layout.for_pods(revision.uninterruptible);
        let openings = Openings::of(&layout, status, &revision.name).with_probes(|_| false);
        if layout.is_paused {
            return Some(Self::FallBack(since));
        }
        if openings.is_blocked(subset) {
            return None;
        }
        if !layout.strategy.moves(is_available) && openings.is_open(subset) {
            return Some(Self::Wait);
        }

        let mut held: Vec<_> = revision.members.iter().map(|pods| pods.len() as u64).collect();
        held[subset] -= 1;
        let closed = openings.without(subset, since);
        let next = closed.choose(&held, &Barriers::default());
        // A pod that must not be interrupted gains no subset's nodes by starting unplaced.
        let is_kept_off = next.is_none() && layout.uninterruptible.is_some();
        Some(if closed.is_dead_end(next) || is_kept_off {
            Self::NowhereElse
        } else if openings.is_open(subset) || openings.is_being_probed(subset) {
            Self::FallBack(since + layout.strategy.wait)
        } else {
            Self::FallBack(since)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Forecast::*, *};
    use crate::{
        objects::{Pod, Replacement},
        testing::{adaptive, at, layout, pod, survey, unschedulable, with_fallbacks},
    };

    /// The forecast for subset `a`, whose pods were created at these seconds and find no node.
    fn forecast(layout: &Layout, created: &[i64], is_available: bool) -> Option<Forecast> {
        let waiting = |&second| Pod { created: at(second), ..unschedulable("p", "a") };
        let pods = Vec::from_iter(created.iter().map(waiting).chain([pod("running", "a")]));
        let survey = survey(layout, pods.len() as u64, &pods);
        Forecast::of(layout, &Default::default(), &survey.revisions[0], 0, is_available)
    }

    #[test]
    fn pods_fall_back_when_the_oldest_has_had_its_wait() {
        let mut layout = with_fallbacks("- 0", "b -");
        assert_eq!(forecast(&layout, &[20, 10], true), Some(FallBack(at(40))));
        assert_eq!(forecast(&layout, &[], true), None);
        layout.subsets[0].closed = Some(true);
        assert_eq!(forecast(&layout, &[10], true), Some(FallBack(at(10))));
    }

    #[test]
    fn a_surges_replacement_has_a_wait_of_its_own() {
        let mark = Replacement { deployment_uid: Some("web".into()), ..Replacement::default() };
        let pods = [Pod { replacement: Some(mark.into()), ..unschedulable("p", "a") }];
        let layout = with_fallbacks("- 0", "b -");
        let survey = survey(&layout, 1, &pods);
        assert_eq!(Forecast::of(&layout, &Default::default(), &survey.revisions[0], 0, true), None);
    }

    #[test]
    fn no_time_is_promised_to_pods_that_stay() {
        assert_eq!(forecast(&layout("3 -"), &[10], true), Some(Wait));
        assert_eq!(forecast(&layout("3 -"), &[10], false), Some(FallBack(at(190))));
        assert_eq!(forecast(&adaptive("3 -", 0, None), &[10], false), Some(Wait));
        assert_eq!(forecast(&adaptive("-", 30, None), &[10], true), Some(NowhereElse));
    }
}
