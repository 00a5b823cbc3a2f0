//! Holding back a status that only says that pods are on their way.
//!
//! A new pod would otherwise cost a write when its owner is resized, another when it is pending, and a
//! third when it has started. Its record holds its slot meanwhile, so admission decides the same.

use std::time::{Duration, Instant};

use crate::{
    api::{WorkloadSpreadStatus, to_i32},
    clock::{Clock, Steady},
    condition::Reason,
    objects::Pod,
    placement::TargetView,
    spread::Spread,
    status::BalanceReason,
    timers::{PROGRESS_DELAY, RECOUNT_PAUSES},
};

/// Each record makes the webhook's writes larger, so more than this many are counted at once.
const MOST_RECORDS: usize = 100;
const LONGEST_GIVING_WAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Progress {
    /// Since when the stored status has been behind.
    held_since: Option<Instant>,
    /// The generation whose recount is giving way.
    giving_way: Steady<i64>,
}

impl Progress {
    /// Whether the recount of a spread that its policy has just edited gives way to that policy's other
    /// writes. A pause or a closure takes effect with those, and the status only reports it.
    pub fn gives_way(
        &mut self,
        spread: &Spread,
        view: impl FnOnce() -> TargetView,
        clock: &impl Clock,
    ) -> bool {
        let is_edited = spread.status.observed_generation.is_some() && !spread.is_counted();
        let gives_way = is_edited
            && spread.origin().is_some()
            && !view().pods().any(Pod::is_unschedulable)
            && !self.giving_way.has_lasted(spread.generation, LONGEST_GIVING_WAY, clock);
        if gives_way {
            clock.requeue_in(RECOUNT_PAUSES.1);
        }
        gives_way
    }

    /// Whether `status` is not to be written yet. If so, this asks for a reconcile when it is due.
    pub fn holds_back(
        &mut self,
        stored: &WorkloadSpreadStatus,
        status: &WorkloadSpreadStatus,
        clock: &impl Clock,
    ) -> bool {
        let since = self.held_since.take().unwrap_or(clock.instant());
        let holds = is_only_progress(stored, status) && !clock.has_reached(since + PROGRESS_DELAY);
        self.held_since = holds.then_some(since);
        holds
    }
}

fn is_only_progress(stored: &WorkloadSpreadStatus, status: &WorkloadSpreadStatus) -> bool {
    use BalanceReason::{PodsPending, Scaling};
    let balanced = status.conditions.iter().find(|one| one.type_ == BalanceReason::CONDITION);
    // Kruise's CRD keeps none of our conditions.
    let kept = || if stored.conditions.is_empty() { status.pruned() } else { status.clone() };
    // The pause after a late write could keep a rollout from being steered when its next pod is ready.
    let is_rollout = status.versioned_subset_statuses.len() > 1;
    matches!(balanced.and_then(BalanceReason::of), Some(PodsPending | Scaling))
        && !is_rollout
        && stored.record_keys().count() <= MOST_RECORDS
        && kept() != *stored
        && without_progress(kept()) == without_progress(stored.clone())
}

/// What is left is what admission decides by, and every sign of trouble.
fn without_progress(mut status: WorkloadSpreadStatus) -> WorkloadSpreadStatus {
    for entry in status.versioned_subset_statuses.values_mut().flatten() {
        (entry.replicas, entry.missing_replicas) = (to_i32(entry.occupancy()), 0);
        entry.creating_pods.clear();
    }
    for entry in &mut status.subset_statuses {
        (entry.replicas, entry.missing_replicas) = (0, 0);
    }
    status.conditions.retain(|condition| condition.type_ != BalanceReason::CONDITION);
    let (shape, domains, target_replicas, pending_pods) = Default::default();
    WorkloadSpreadStatus { shape, domains, target_replicas, pending_pods, ..status }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::SubsetStatus,
        condition::Verdict,
        status::SpreadReason,
        testing::{FakeClock, at, entry, ledger_of},
    };

    fn status(entry: SubsetStatus, balanced: BalanceReason) -> WorkloadSpreadStatus {
        let verdicts =
            [Verdict::yes(SpreadReason::Placing, "").any(), Verdict::no(balanced, "").any()];
        let conditions = verdicts.iter().map(|one| one.condition(&[], 1, at(0))).collect();
        WorkloadSpreadStatus { conditions, ..ledger_of("-", vec![entry]).status }
    }

    fn admitted() -> WorkloadSpreadStatus {
        status(entry("a", 1, &["new"]), BalanceReason::InShape)
    }

    fn pending() -> WorkloadSpreadStatus {
        let counted = status(entry("a", 2, &[]), BalanceReason::PodsPending);
        WorkloadSpreadStatus { pending_pods: Some(1), ..counted }
    }

    #[test]
    fn a_pending_pod_is_reported_after_a_delay_however_often_the_status_changes() {
        let (mut progress, clock) = (Progress::default(), FakeClock::new());
        for stored in [admitted(), admitted().pruned()] {
            let held = [0.0, 1.0, 1.0]
                .map(|seconds| progress.holds_back(&stored, &pending(), clock.advance(seconds)));
            assert_eq!((held, clock.requeued()), ([true, true, false], Some(0)));
        }
    }

    #[test]
    fn nothing_is_held_back_in_a_rollout() {
        let [stored, status] = [admitted(), pending()].map(|mut status| {
            status.versioned_subset_statuses.insert("old".into(), vec![entry("a", 1, &[])]);
            status
        });
        assert!(!Progress::default().holds_back(&stored, &status, &FakeClock::new()));
    }

    #[test]
    fn any_other_news_is_written_at_once() {
        let mut unready = pending();
        unready.conditions[0].status = "False".into();
        let mut closed = pending();
        closed.subset_statuses = crate::testing::closed("-", 0).status.subset_statuses;
        for news in [
            status(entry("a", 2, &[]), BalanceReason::InShape),
            status(entry("a", 2, &[]), BalanceReason::PodsUnplaced),
            status(entry("a", 1, &[]), BalanceReason::Scaling),
            status(entry("a", 3, &[]), BalanceReason::Scaling),
            WorkloadSpreadStatus { observed_generation: Some(2), ..pending() },
            unready,
            closed,
        ] {
            assert!(
                !Progress::default().holds_back(&admitted(), &news, &FakeClock::new()),
                "{news:?}"
            );
        }
    }

    #[test]
    fn an_edited_spread_of_a_policy_gives_way_for_a_while_unless_a_pod_waits() {
        use crate::{spread::Origin, testing};
        let mut spread = Spread { generation: 2, ..testing::spread("-") };
        spread.status.observed_generation = Some(1);
        let (mut progress, clock) = (Progress::default(), FakeClock::new());
        assert!(!progress.gives_way(&spread, TargetView::default, &clock));
        let layout = std::sync::Arc::make_mut(spread.layout.as_mut().unwrap());
        layout.origin = Some(Origin::new(Default::default(), Default::default()));
        let pods = vec![testing::unschedulable("p", "a").into()];
        assert!(!progress.gives_way(&spread, || TargetView { pods, ..Default::default() }, &clock));
        let mut after =
            |seconds| progress.gives_way(&spread, TargetView::default, clock.advance(seconds));
        assert_eq!([after(0.0), after(29.0), after(1.0)], [true, true, false]);
    }
}
