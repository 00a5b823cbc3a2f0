//! Noticing that an owner stays short of pods, and when to read why.

use std::time::{Duration, Instant};

use super::refusal::awaits_a_pod;
use crate::{
    clock::Clock,
    condition::Verdict,
    objects::{Kind, Target, Workload},
    placement::TargetView,
};

/// A refusal lasts once an owner has gained no pod for this long. It has tried ten times by then.
const LASTING: Duration = Duration::from_secs(4);
/// The first and the longest pause between two reads of its events.
const PAUSES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));

#[derive(Default)]
pub struct Shortage {
    stall: Option<Stall>,
    /// Why the target's pods are being refused, if they are.
    pub refusal: Option<Verdict>,
}

struct Stall {
    /// The spread's generation, how many pods were missing, and how many were ready.
    state: (i64, u64, usize),
    due: Instant,
    pause: Duration,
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
        let missing = short.iter().map(|(_, _, missing)| missing).sum();
        let state = (generation, missing, view.pods().filter(|pod| pod.is_ready()).count());
        let first_due = clock.instant() + LASTING;
        let stall = self.stall.get_or_insert(Stall { state, due: first_due, pause: PAUSES.0 });
        if stall.state != state {
            // A new spec may have mended it. So may whatever let a pod through.
            let is_edited = stall.state.0 != state.0;
            let has_gained = missing < stall.state.1 && self.refusal.is_none();
            let due = if is_edited || has_gained { first_due } else { stall.due.min(first_due) };
            *stall = Stall { state, due, pause: PAUSES.0 };
            if is_edited {
                self.refusal = None;
            }
        }
        if !clock.has_reached(stall.due) {
            return Vec::new();
        }
        stall.due = clock.instant() + stall.pause;
        stall.pause = (stall.pause * 2).min(PAUSES.1);
        clock.requeue_at(stall.due);
        short.into_iter().map(|(target, owner, _)| (target, owner)).collect()
    }

    /// A custom kind's controller may not say what refused the pods whose records have expired.
    pub fn note_expiry(&mut self, target: &Target) {
        if target.kind.is_custom() && self.stall.is_some() {
            let why = format!("Admitted pods never appeared; the controller of {target} knows why");
            self.refusal.get_or_insert(Verdict::no("PodsRefused", why));
        }
    }
}

/// An owner that may be being refused, with the number of pods that it lacks.
fn lack<'a>(
    target: &Target,
    view: &TargetView,
    owner: &'a Workload,
) -> Option<(Target, &'a Workload, u64)> {
    let is_target = view.target.as_ref().is_some_and(|target| target.uid == owner.uid);
    // A ReplicaSet says when it is refused. The others may just be taking their time.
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
