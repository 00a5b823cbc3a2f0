//! How long each pod has waited for a node.
//!
//! A pod does not say when the scheduler first turned it down, so the controller keeps the time.
//! A pod that takes the place of a waiting one takes over its wait. Otherwise a CronJob that replaces
//! its run every minute, or a size that goes up and down, would begin the wait anew for ever.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::{Cause, Facts, Remake};
use crate::{
    messages,
    objects::{Phase, Pod},
    spread::Layout,
};

/// The scheduler may not yet have seen a change that is this recent.
pub(super) const GRACE: SignedDuration = SignedDuration::from_secs(1);
/// A pod that outlives its grace period by this long is stuck, so no pod waits for its room.
const STUCK: SignedDuration = SignedDuration::from_secs(30);
/// An owner that has not replaced a deleted pod within this time is not going to.
const REPLACED: SignedDuration = SignedDuration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub struct Waits {
    /// By UID, the pods whose wait counts. `None` before the first step.
    pods: Option<HashMap<String, Wait>>,
    /// By the hash of a subset's rules, the longest wait that was cut short there and that no pod has taken over.
    unfinished: HashMap<Option<u64>, Unfinished>,
    /// By subset, how many pods are terminating without a pending pod that waits for their room.
    leaving: Vec<u64>,
    /// By revision, what we know of the pods that we deleted for want of a node. An entry stays until
    /// their replacements have nodes.
    displaced: HashMap<String, Displaced>,
}

#[derive(Clone, Copy, Debug)]
struct Wait {
    since: Timestamp,
    /// The hash of the rules that the pod got.
    rules: Option<u64>,
    /// Whether we are deleting the pod, so that its replacement gets other rules.
    is_remade: bool,
}

#[derive(Clone, Copy, Debug)]
struct Unfinished {
    waited: SignedDuration,
    ended: Timestamp,
}

#[derive(Clone, Copy, Debug)]
struct Displaced {
    /// When the first of the deleted pods began to wait. It is cleared when any pod gets a node.
    stalled_since: Option<Timestamp>,
    /// Whether any of the deleted pods had used up its wait. A pod that was rerouted in a rollout has
    /// not.
    has_waited: bool,
    last_deletion: Timestamp,
}

impl Waits {
    pub(super) fn observe(&mut self, facts: &Facts<'_, '_>) {
        let Facts { spread, layout, view, alarm, .. } = *facts;
        let subset = |pod: &Pod| layout.subset_of(&spread.id.name, pod);
        let mut waiting: Vec<_> = view.pods().filter(|pod| lacks_room(pod)).collect();
        waiting.sort_by_key(|pod| (pod.created, &pod.uid));

        // Each terminating pod on a usable node is about to free room, so the wait of one pending pod
        // does not count yet.
        self.leaving = vec![0; layout.subsets.len()];
        for pod in view.pods().filter(|pod| pod.phase != Phase::Finished) {
            if let Some((gone_by, subset)) = pod.gone_by.zip(subset(pod))
                && let Some(node) = pod.node.as_deref().and_then(|name| facts.nodes.get(name))
                && facts.template.needs[subset].admits(node)
                && !alarm.has_passed(gone_by, STUCK)
            {
                self.leaving[subset] += 1;
            }
        }
        self.note_unfinished(facts);
        // A grace period can be an hour. A workload without a ready pod cannot afford that, so all of
        // its waits count.
        let is_available = view.pods().any(Pod::is_ready);
        let mut pods = HashMap::new();
        for pod in waiting {
            if let Some(subset) = subset(pod).filter(|&subset| self.leaving[subset] > 0) {
                self.leaving[subset] -= 1;
                if is_available {
                    continue;
                }
            }
            let (own, rules) = (self.since(pod).unwrap_or(alarm.now), pod.subset_hash);
            let taken_over =
                self.unfinished.remove(&rules).map(|earlier| alarm.now - earlier.waited);
            let since = taken_over.map_or(own, |since| since.min(own));
            pods.insert(pod.uid.clone(), Wait { since, rules, is_remade: false });
        }
        self.pods = Some(pods);

        self.displaced.retain(|name, displaced| {
            facts.revisions.iter().filter(|one| one.name == *name).any(|revision| {
                revision.pods().any(|pod| pod.node.is_none())
                    || !(revision.is_fully_scheduled()
                        || alarm.has_passed(displaced.last_deletion, REPLACED))
            })
        });
    }

    /// Keeps the waits of the pending pods that someone else has deleted, for as long as an autoscaler
    /// may take.
    fn note_unfinished(&mut self, facts: &Facts<'_, '_>) {
        let now = facts.alarm.now;
        self.unfinished.retain(|_, one| now.duration_since(one.ended) < facts.node_wait);
        let Some(before) = self.pods.as_ref().filter(|pods| !pods.is_empty()) else { return };
        let alive = facts.view.pods().filter(|pod| pod.is_active() || pod.node.is_some());
        let alive: HashSet<_> = alive.map(|pod| &pod.uid).collect();
        for (_, wait) in before.iter().filter(|(uid, wait)| !wait.is_remade && !alive.contains(uid))
        {
            let earlier = self.unfinished.get(&wait.rules).map(|one| one.waited);
            let waited = now.duration_since(wait.since).max(earlier.unwrap_or_default());
            self.unfinished.insert(wait.rules, Unfinished { waited, ended: now });
        }
    }

    /// Since when the scheduler has found the pod no node, for a cause that another subset could cure.
    pub(super) fn since(&self, pod: &Pod) -> Option<Timestamp> {
        match &self.pods {
            Some(known) => known.get(&pod.uid).map(|wait| wait.since),
            // What came before this controller can only be told by the pod's age.
            None => lacks_room(pod).then_some(pod.created),
        }
    }

    /// Like `since`, but it includes the waits of the pods that we deleted before this pod, if no pod
    /// has got a node since.
    pub(crate) fn stalled_since(&self, layout: &Layout, pod: &Pod) -> Option<Timestamp> {
        let displaced = self.displaced.get(layout.revision_of(pod));
        let (own, earlier) = (self.since(pod)?, displaced.and_then(|one| one.stalled_since));
        Some(earlier.map_or(own, |earlier| earlier.min(own)))
    }

    /// Whether a revision's pending pods replace pods that have used up their wait.
    pub(super) fn has_waited(&self, revision: &str) -> bool {
        self.displaced.get(revision).is_some_and(|displaced| displaced.has_waited)
    }

    pub(super) fn is_vacating(&self, subset: usize) -> bool {
        self.leaving.get(subset) > Some(&0)
    }

    pub(super) fn note_remakes(&mut self, facts: &Facts<'_, '_>, remakes: &[Remake<'_>]) {
        let (layout, now) = (facts.layout, facts.alarm.now);
        for Remake { pod, cause } in remakes {
            // The replacement waits in the same subset, so it takes over the wait.
            if *cause == Cause::Zones {
                continue;
            }
            let mut wait = self.pods.as_mut().and_then(|pods| pods.get_mut(&pod.uid));
            wait.iter_mut().for_each(|wait| wait.is_remade = true);
            let is_overdue =
                wait.is_some_and(|wait| now.duration_since(wait.since) >= facts.wait());
            let has_waited = match cause {
                Cause::SubsetFailed => true,
                Cause::SubsetBlocked | Cause::Vacancy => is_overdue,
                _ => continue,
            };
            let (revision, since) = (layout.revision_of(pod), self.stalled_since(layout, pod));
            let earlier = self.displaced.get(revision);
            let displaced = Displaced {
                stalled_since: since
                    .into_iter()
                    .chain(earlier.and_then(|one| one.stalled_since))
                    .min(),
                has_waited: has_waited || self.has_waited(revision),
                last_deletion: now,
            };
            self.displaced.insert(revision.into(), displaced);
        }
    }

    /// A pod has got a node, so the workload is not stuck.
    pub(super) fn note_progress(&mut self) {
        self.displaced.values_mut().for_each(|displaced| displaced.stalled_since = None);
    }

    /// The spec or the template has changed, so earlier waits say nothing of the pods to come.
    pub(super) fn forget_remakes(&mut self) {
        self.displaced.clear();
    }
}

/// Whether the scheduler has tried the pod on its nodes, and none would have it.
fn lacks_room(pod: &Pod) -> bool {
    let Some(words) = pod.unschedulable.as_deref().filter(|_| pod.is_unschedulable()) else {
        return false;
    };
    let is_about_nodes = !messages::scheduler_blames_the_pod(words);
    is_about_nodes && !messages::scheduler_blames_a_claim_in_use(words) && !pod.nominated
}
