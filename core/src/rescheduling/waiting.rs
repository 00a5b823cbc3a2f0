//! How long each pod has waited for a node, and where the workload's own pods have freed room.
//!
//! A pod does not say when the scheduler first turned it down, so the controller keeps the time.

use std::collections::{BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};

use crate::{
    api::SubsetStatus,
    objects::{Node, Phase, Pod},
    spread::{Policy, Spread},
};

/// A pod that outlives its grace period by this long is stuck, and no reason to wait.
const STUCK: SignedDuration = SignedDuration::from_secs(30);
/// An owner has made a deleted pod again by then, or will not.
const REPLACED: SignedDuration = SignedDuration::from_secs(30);

#[derive(Debug, Default)]
pub struct Waits {
    /// By UID, the pods whose wait counts. `None` at first.
    since: Option<HashMap<String, Timestamp>>,
    /// By UID, the subset and the node of each pod that takes up room, while that matters.
    occupants: Option<HashMap<String, (String, String)>>,
    /// The subsets in which room has come free since [`settle`](Self::settle).
    freed: BTreeSet<String>,
    /// By subset, the terminating pods whose room no pod waits for.
    leaving: Vec<u64>,
    /// When the pods that we have moved began to wait and when we last moved one, until a pod is bound.
    stall: Option<(Timestamp, Timestamp)>,
}

impl Waits {
    /// Takes note of the target's pods, inactive ones too. Returns when to ask again.
    pub fn observe<'a>(
        &mut self,
        (spread, policy): (&Spread, &Policy),
        pods: &[&Pod],
        node: impl Fn(&str) -> Option<&'a Node>,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let subset = |pod: &Pod| policy.subset_of(&spread.id.name, pod);
        let is_usable = |name: &str| node(name).is_some_and(|node| node.usable);
        let occupying = pods.iter().filter(|pod| pod.phase != Phase::Finished);
        let occupying = occupying.filter_map(|pod| Some((*pod, subset(pod)?, pod.node.as_ref()?)));

        // Each pod that is on its way out is worth the wait of one other.
        let (mut leaving, mut until) = (vec![0; policy.subsets.len()], Vec::new());
        for (pod, subset, node) in occupying.clone() {
            let stuck = pod.gone_by.and_then(|time| time.checked_add(STUCK).ok());
            if let Some(stuck) = stuck.filter(|stuck| now < *stuck && is_usable(node)) {
                leaving[subset] += 1;
                until.push(stuck);
            }
        }
        let mut waiting: Vec<_> = pods.iter().filter(|pod| lacks_room(pod)).collect();
        waiting.sort_by_key(|pod| (pod.created, &pod.uid));
        let is_anyone_waiting = !waiting.is_empty();
        let mut since = HashMap::new();
        for pod in waiting {
            match subset(pod) {
                Some(subset) if leaving[subset] > 0 => leaving[subset] -= 1,
                _ => {
                    let known = self.since.as_ref().map(|known| known.get(&pod.uid).copied());
                    // What came before this controller can only be told by the pod's age.
                    let began = known.map_or(pod.created, |known| known.unwrap_or(now));
                    since.insert(pod.uid.clone(), began);
                }
            }
        }
        (self.since, self.leaving) = (Some(since), leaving);

        let entries = spread.status.versioned_subset_statuses.values().flatten();
        let matters = is_anyone_waiting
            || entries.chain(&spread.status.subset_statuses).any(SubsetStatus::is_avoided);
        let occupants = matters.then(|| {
            let place =
                |subset: usize, node: &String| (policy.subsets[subset].name.clone(), node.clone());
            occupying
                .map(|(pod, subset, node)| (pod.uid.clone(), place(subset, node)))
                .collect::<HashMap<_, _>>()
        });
        if let Some((before, after)) = self.occupants.as_ref().zip(occupants.as_ref()) {
            // A pod that went with its node has freed nothing.
            let gone = before
                .iter()
                .filter(|(uid, (_, node))| !after.contains_key(*uid) && is_usable(node));
            self.freed.extend(gone.map(|(_, (subset, _))| subset.clone()));
            if after.keys().any(|uid| !before.contains_key(uid)) {
                self.stall = None;
            }
        }
        self.occupants = occupants;
        self.stall
            .take_if(|(_, moved)| !is_anyone_waiting && now.duration_since(*moved) > REPLACED);
        if is_anyone_waiting { until.into_iter().min() } else { None }
    }

    /// Since when the scheduler has found the pod no node, for a cause that another subset could cure.
    pub fn since(&self, pod: &Pod) -> Option<Timestamp> {
        match &self.since {
            Some(known) => known.get(&pod.uid).copied(),
            None => lacks_room(pod).then_some(pod.created),
        }
    }

    /// The same, with the waits of the pods that were deleted before it in vain.
    pub fn stalled_since(&self, pod: &Pod) -> Option<Timestamp> {
        let own = self.since(pod)?;
        Some(self.stall.map_or(own, |(since, _)| since.min(own)))
    }

    /// Whether no pod has been bound since we last moved one.
    pub fn is_stalled(&self) -> bool {
        self.stall.is_some()
    }

    pub fn has_freed(&self, subset: &str) -> bool {
        self.freed.contains(subset)
    }

    pub(crate) fn is_vacating(&self, subset: usize) -> bool {
        self.leaving.get(subset) > Some(&0)
    }

    /// Forgets the room that has come free once a status has made use of it, and notes its moves.
    pub fn settle<'a>(&mut self, moved: impl Iterator<Item = &'a Pod>, now: Timestamp) {
        self.freed.clear();
        if let Some(since) = moved.filter_map(|pod| self.stalled_since(pod)).min() {
            self.stall = Some((since, now));
        }
    }

    /// The spec or the template has changed, so earlier waits say nothing of the pods to come.
    pub fn forget_stall(&mut self) {
        self.stall = None;
    }
}

/// Whether the scheduler has tried the pod on its nodes, and none would have it.
fn lacks_room(pod: &Pod) -> bool {
    let Some(words) = pod.unschedulable.as_deref().filter(|_| pod.is_unschedulable()) else {
        return false;
    };
    // What is wrong with the pod itself, such as a claim that is missing, comes without a count of nodes.
    let cause = words.split_once(" nodes are available: ").map(|(_, cause)| cause);
    let is_about_nodes = cause.is_none_or(|cause| cause.starts_with(|c: char| c.is_ascii_digit()));
    is_about_nodes && !words.contains("ReadWriteOncePod") && !pod.nominated
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, closed, pod, unschedulable};

    fn observe(waits: &mut Waits, pods: &[&Pod], is_usable: bool, second: i64) -> Vec<Option<i64>> {
        let (spread, node) = (closed("2 -", 0), Node { usable: is_usable, ..Node::default() });
        waits.observe((&spread, spread.in_force().unwrap()), pods, |_| Some(&node), at(second));
        pods.iter().map(|pod| Some(waits.since(pod)?.as_second())).collect()
    }

    #[test]
    fn only_time_without_a_node_counts_and_only_for_a_cause_that_a_subset_could_cure() {
        let (mut waits, waiting) = (Waits::default(), unschedulable("p", "a"));
        assert_eq!(observe(&mut waits, &[&waiting], true, 9), [Some(0)], "it is older than we are");
        let saying = |words: &str| Pod { unschedulable: Some(words.into()), ..waiting.clone() };
        for excused in [
            Pod { nominated: true, ..waiting.clone() },
            Pod { unschedulable: None, ..waiting.clone() },
            saying("0/3 nodes are available: pod has unbound immediate PersistentVolumeClaims."),
        ] {
            assert_eq!(observe(&mut waits, &[&excused], true, 10), [None]);
        }
        let full = saying("0/3 nodes are available: 3 Insufficient cpu.");
        assert_eq!(
            [20, 30].map(|second| observe(&mut waits, &[&full], true, second)[0]),
            [Some(20); 2]
        );
    }

    #[test]
    fn a_terminating_pod_excuses_one_other_until_it_is_stuck() {
        let leaving = Pod { terminating: true, gone_by: Some(at(60)), ..pod("old", "a") };
        let pods = [&leaving, &unschedulable("p", "a"), &unschedulable("q", "a")];
        let mut waits = Waits::default();
        assert_eq!(observe(&mut waits, &pods, true, 89), [None, None, Some(0)]);
        assert_eq!(observe(&mut waits, &pods, true, 90), [None, Some(90), Some(0)]);
    }

    #[test]
    fn a_pod_frees_room_unless_its_node_has_gone_too() {
        for is_usable in [true, false] {
            let mut waits = Waits::default();
            observe(&mut waits, &[&pod("old", "a")], true, 0);
            observe(&mut waits, &[], is_usable, 1);
            assert_eq!(waits.has_freed("a"), is_usable);
        }
    }
}
