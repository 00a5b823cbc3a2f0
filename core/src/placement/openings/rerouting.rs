//! How far a revision's pods may go around its blocked subsets, and how the status stores that.
//!
//! Admission needs two numbers that only the controller knows. Kruise's CRD prunes every field of ours,
//! and keeps a subset's conditions. So each `Blocked` condition comes with a `Rerouting` condition,
//! whose reason is the two numbers, as in `Size12Beyond0`. Nothing here reads a message.

use jiff::Timestamp;

use crate::{
    api::{BlockedReason, SubsetCondition, SubsetStatus, WorkloadSpreadStatus},
    condition::Verdict,
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Rerouting {
    /// The target's size. The revision may take the slots of the shape for this size in any order.
    pub size: u64,
    /// How many of the revision's pods may be outside that shape.
    pub beyond: u64,
}

impl Rerouting {
    /// Reads the numbers from the entry of a blocked subset.
    ///
    /// A controller of version 0.1.0 writes `Blocked` alone. Pods then stay within the shape for
    /// `targetReplicas`, or keep their usual order if the CRD prunes that field. A newer controller
    /// adds the numbers in its first reconcile.
    pub(super) fn read(entry: &SubsetStatus, status: &WorkloadSpreadStatus) -> Self {
        let stored = entry.condition(SubsetCondition::REROUTING);
        stored.and_then(|condition| Self::decode(&condition.reason)).unwrap_or_else(|| {
            let size = status.target_replicas.and_then(|size| size.try_into().ok());
            Self { size: size.unwrap_or(0), beyond: 0 }
        })
    }

    /// Sets both conditions on the entry of a blocked subset, and removes both from any other entry.
    pub fn write(self, entry: &mut SubsetStatus, blocked_since: Option<Timestamp>) {
        let Self { size, beyond } = self;
        let blocked = blocked_since.map(|since| {
            // A webhook of version 0.1.0 reads the numbers from this message. Keep them in this order
            // for as long as an upgrade from that version is supported.
            let message = format!("Pods take later slots of the first {size}, and {beyond} beyond");
            SubsetCondition::new(Verdict::yes(BlockedReason::PredecessorInTheWay, message), since)
        });
        let numbers = blocked.clone().map(|blocked| SubsetCondition {
            type_: SubsetCondition::REROUTING.into(),
            reason: format!("Size{size}Beyond{beyond}"),
            message: String::new(),
            ..blocked
        });
        entry.set(SubsetCondition::BLOCKED, blocked);
        entry.set(SubsetCondition::REROUTING, numbers);
    }

    fn decode(reason: &str) -> Option<Self> {
        let (size, beyond) = reason.strip_prefix("Size")?.split_once("Beyond")?;
        let number = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
        Some(Self { size: number(size)?, beyond: number(beyond)? })
    }
}
