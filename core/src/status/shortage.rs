//! Noticing that an owner stays short of pods, and when to read why.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::{SpreadReason, refusal::awaits_a_pod};
use crate::{
    clock::Clock,
    condition::Verdict,
    objects::{Kind, Pod, Target, Workload},
    placement::TargetView,
    spread::Layout,
};

/// A refusal is reported only once an owner has gained no pod for this long. The owner has tried ten
/// times by then.
const LASTING: Duration = Duration::from_secs(4);
/// The first and the longest pause between two reads of the owner's events.
const PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));

#[derive(Default)]
pub struct Shortage {
    stall: Option<Stall>,
    /// Why the target's pods are being refused, if they are.
    pub refusal: Option<Verdict<SpreadReason>>,
}

/// A time in which the owners have gained no pod.
struct Stall {
    progress: Progress,
    next_read: Instant,
    pauses: ExponentialBackoff,
}

#[derive(Clone, Copy, PartialEq)]
struct Progress {
    /// The spread's generation.
    generation: i64,
    missing_pods: u64,
    ready_pods: usize,
}

impl Stall {
    fn new(progress: Progress, next_read: Instant) -> Self {
        let pauses = ExponentialBuilder::new().with_min_delay(PAUSES.0).with_max_delay(PAUSES.1);
        Self { progress, next_read, pauses: pauses.without_max_times().build() }
    }
}

impl Shortage {
    /// The owners whose events are to be read now.
    pub fn due<'a>(
        &mut self,
        target: &Target,
        generation: i64,
        view: &'a TargetView,
        clock: &impl Clock,
    ) -> Vec<(Target, &'a Workload)> {
        let short: Vec<_> = view.owners().filter_map(|owner| lack(target, view, owner)).collect();
        if short.is_empty() {
            *self = Self::default();
            return Vec::new();
        }
        let progress = Progress {
            generation,
            missing_pods: short.iter().map(|(_, _, missing)| missing).sum(),
            ready_pods: view.pods().filter(|pod| pod.is_ready()).count(),
        };
        let first_read = clock.instant() + LASTING;
        let stall = self.stall.get_or_insert_with(|| Stall::new(progress, first_read));
        if stall.progress != progress {
            // After an edit of the spread, or after a pod got through, the refusal may be over.
            let is_edited = stall.progress.generation != generation;
            let has_gained =
                progress.missing_pods < stall.progress.missing_pods && self.refusal.is_none();
            let next_read =
                if is_edited || has_gained { first_read } else { stall.next_read.min(first_read) };
            *stall = Stall::new(progress, next_read);
            if is_edited {
                self.refusal = None;
            }
        }
        if !clock.has_reached(stall.next_read) {
            return Vec::new();
        }
        stall.next_read = clock.instant() + stall.pauses.next().unwrap_or(PAUSES.1);
        clock.requeue_at(stall.next_read);
        short.into_iter().map(|(target, owner, _)| (target, owner)).collect()
    }

    /// Takes what the events of the [due](Self::due) owners show. The controller of a custom kind may
    /// record no events, so for such a target a lack of events does not end a known refusal.
    pub fn note_events(&mut self, target: &Target, found: Option<Verdict<SpreadReason>>) {
        if found.is_some() || !target.kind.is_custom() {
            self.refusal = found;
        }
    }

    /// Whether to find out by dry runs which subsets' pods are refused, so that those subsets close.
    pub fn needs_dry_runs(&self, layout: &Layout, view: &TargetView) -> bool {
        self.refusal.is_some() && layout.strategy.moves(view.pods().any(Pod::is_ready))
    }

    /// Notes that records have expired without their pods. The controller of a custom kind may not
    /// report refusals, so for such a target this is the only sign of one.
    pub fn note_expiry(&mut self, target: &Target) {
        if target.kind.is_custom() && self.stall.is_some() {
            let why = format!("Admitted pods never appeared; the controller of {target} knows why");
            self.refusal.get_or_insert(Verdict::no(SpreadReason::PodsRefused, why));
        }
    }
}

/// The kind and name of an owner whose pods may be being refused, the owner, and how many pods it
/// lacks.
fn lack<'a>(
    target: &Target,
    view: &TargetView,
    owner: &'a Workload,
) -> Option<(Target, &'a Workload, u64)> {
    let is_target = view.target.as_ref().is_some_and(|target| target.uid == owner.uid);
    // A ReplicaSet reports a refusal in its status, so it is a suspect only then. Other kinds do not,
    // so they are suspects whenever they lack pods.
    let (kind, has) = match &target.kind {
        _ if owner.failing => (&Kind::ReplicaSet, owner.counted),
        kind if kind.is_cron_job() => (&Kind::Job, owner.counted),
        kind if !is_target || *kind == Kind::ReplicaSet => return None,
        kind if kind.is_custom() => {
            (kind, view.pods().filter(|pod| pod.is_active()).count() as u64)
        }
        kind => (kind, owner.counted),
    };
    let missing = owner.wants.saturating_sub(has);
    let is_short =
        missing > 0 && owner.wants != Workload::UNBOUNDED && !awaits_a_pod(owner, view.pods());
    is_short.then(|| (Target { kind: kind.clone(), name: owner.id.name.clone() }, owner, missing))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{FakeClock, layout, owner};

    #[test]
    fn events_are_read_ever_less_often_and_their_absence_ends_a_refusal() {
        let (layout, clock, mut shortage) = (layout("-"), FakeClock::new(), Shortage::default());
        let owners = vec![Workload { failing: true, ..owner(3) }.into()];
        let view = TargetView { owners, ..TargetView::default() };
        let reads = (0..=20)
            .filter(|_| !shortage.due(&layout.target, 1, &view, clock.advance(1.0)).is_empty());
        assert_eq!(Vec::from_iter(reads), [4, 6, 10, 18]);

        assert!(!shortage.needs_dry_runs(&layout, &view));
        shortage.note_events(&layout.target, Some(Verdict::no(SpreadReason::PodsRefused, "")));
        assert!(shortage.needs_dry_runs(&layout, &view));
        shortage.note_events(&layout.target, None);
        assert_eq!(shortage.refusal, None);
    }
}
