//! Getting nodes in every zone from an autoscaler that ignores soft constraints.
//!
//! The cluster autoscaler would put all the nodes for a burst of pods in one zone. So when pods of a
//! subset find no room, we set `BalanceRequired` on their ledger entry. Admission then adds a hard
//! constraint, and the [rule](super::rule) has the pending pods made again. The constraint is dropped
//! in the same way as soon as it keeps a pod off a node with room, and otherwise after a while.
//! Neither step lengthens the wait after which the subset closes.

use jiff::SignedDuration;

use super::{Facts, Memory, failure::SCHEDULER_RETRY};
use crate::{
    api::{
        BalanceRequiredReason::{NoNodes, NodesFull, Relaxed},
        SubsetCondition, SubsetStatus, WorkloadSpreadStatus,
    },
    condition::Verdict,
    messages,
    objects::Pod,
    placement::{Revision, balance},
    spread::DEFAULT_WAIT,
};

/// Karpenter honours soft constraints, and gives each of its nodes this label.
const KARPENTER: &str = "karpenter.sh/nodepool";
/// The cluster autoscaler grows one zone every 10 s. Pods hold out for this long after the first node
/// has come, or they would all crowd into its zone.
pub(super) const NEXT_NODE: SignedDuration = SignedDuration::from_secs(30);
/// A pod that was created this soon after the condition may have been admitted before it.
const IN_FLIGHT: SignedDuration = SignedDuration::from_secs(2);

/// Sets `BalanceRequired` on each entry of the ledger.
pub(super) fn step(facts: &Facts<'_, '_>, memory: &Memory, status: &mut WorkloadSpreadStatus) {
    for revision in facts.revisions {
        let entries =
            status.versioned_subset_statuses.get_mut(&revision.name).into_iter().flatten();
        for (subset, entry) in entries.enumerate() {
            let condition = Waiting { facts, memory, revision, subset }.condition(entry);
            entry.set(SubsetCondition::BALANCE_REQUIRED, condition);
        }
    }
}

/// Whether a pending pod has the hard constraint although a new one would not get it, or the reverse.
pub(super) fn is_outdated(pod: &Pod, entry: &SubsetStatus) -> bool {
    let required = entry.condition(SubsetCondition::BALANCE_REQUIRED).filter(|one| one.holds());
    let differs = match required {
        Some(required) => !pod.requires_balance && pod.created <= required.since() + IN_FLIGHT,
        None => pod.requires_balance,
    };
    differs && balance::can_be_required(pod) && !pod.nominated
}

/// Whether the hard constraint may be all that keeps the pod off a node. Its subset has not failed it.
pub(super) fn is_kept_from_room(pod: &Pod) -> bool {
    let words = pod.unschedulable.as_deref().filter(|_| pod.is_unschedulable());
    pod.requires_balance
        && balance::can_be_required(pod)
        && words.is_some_and(messages::scheduler_blames_a_spread_constraint)
}

/// One revision's pods in one subset.
struct Waiting<'w, 'a, 'pod> {
    facts: &'w Facts<'a, 'pod>,
    memory: &'w Memory,
    revision: &'a Revision<'pod>,
    subset: usize,
}

impl Waiting<'_, '_, '_> {
    fn condition(&self, entry: &SubsetStatus) -> Option<SubsetCondition> {
        let Facts { layout, alarm, .. } = *self.facts;
        let balance = layout.balance.as_ref().filter(|balance| !balance.is_hard())?;
        let (pods, key) = (&self.revision.members[self.subset], &*balance.topology_key);
        let has_all_pods = self.revision.pods().count() as u64 >= self.revision.size;
        let is_avoided =
            entry.closed_since().is_some() || entry.condition(SubsetCondition::BLOCKED).is_some();
        if layout.is_paused
            || is_avoided
            || (has_all_pods && pods.iter().all(|pod| pod.node.is_some()))
        {
            return None;
        }
        let verdict = match entry.condition(SubsetCondition::BALANCE_REQUIRED) {
            Some(known) if known.holds() && self.is_over(known) => {
                Verdict::no(Relaxed, "Pods that still wait may run in any zone")
            }
            Some(known) => return Some(known.clone()),
            None if self.is_worthwhile(key) => {
                let reason =
                    if self.facts.has_node(Some(self.subset)) { NodesFull } else { NoNodes };
                Verdict::yes(reason, format!("Pending pods ask for nodes in every {key}"))
            }
            None => return None,
        };
        Some(SubsetCondition::new(verdict, alarm.now))
    }

    fn is_worthwhile(&self, key: &str) -> bool {
        let Self { facts, memory, revision, subset } = *self;
        let lacks_room =
            |pod: &&Pod| balance::can_be_required(pod) && memory.waits.since(pod).is_some();
        // In a rollout the room is expected from old pods, and a pod that has had its wait takes any node.
        let is_alone =
            |other: &Revision<'_>| other.name == revision.name || other.members[subset].is_empty();
        revision.members[subset].len() > 1
            && revision.members[subset].iter().any(lacks_room)
            && facts.revisions.iter().all(is_alone)
            && !memory.waits.has_waited(&revision.name)
            && key != balance::HOSTNAME
            && !facts.template.has_rule_about(subset, key)
            && !facts.nodes.all().any(|node| node.labels.contains_key(KARPENTER))
    }

    fn is_over(&self, required: &SubsetCondition) -> bool {
        let Self { facts, memory, revision, subset } = *self;
        let wait = Some(facts.wait()).filter(SignedDuration::is_positive).unwrap_or(DEFAULT_WAIT);
        // An empty pool can always take a first pod in each of its zones. A pool with nodes may lack the
        // emptiest zone, so its autoscaler must have most of the wait left for pods without the constraint.
        let term = if required.has_reason(NoNodes) { wait + SCHEDULER_RETRY } else { wait / 3 };
        let first_gain = memory.room(facts, subset).and_then(|room| room.gaining_since);
        facts.alarm.has_passed(required.since(), term)
            || (revision.members[subset].iter().any(|pod| is_kept_from_room(pod))
                && first_gain.is_none_or(|gained| facts.alarm.has_passed(gained, NEXT_NODE)))
    }
}
