//! Whether a status is worth writing, under a CRD that may drop part of it.
//!
//! Kruise's CRD prunes our conditions and summary, so the stored status never equals ours, and a plain
//! comparison would write on every reconcile. Only a write shows whether the CRD prunes. What a write
//! has shown is believed until the CRD may have changed, and then one more write finds out again.

use crate::api::WorkloadSpreadStatus;

/// Both methods take `crd_changes`, a count that grows whenever the CRD may have been replaced.
#[derive(Debug, Default)]
pub struct Pruning {
    /// The count before the last write, if that write was pruned.
    pruned_at: Option<u64>,
}

impl Pruning {
    /// Whether the cluster might keep anything of `status` that `stored` lacks.
    pub fn needs_write(
        &self,
        stored: &WorkloadSpreadStatus,
        status: &WorkloadSpreadStatus,
        crd_changes: u64,
    ) -> bool {
        let is_pruned = self.pruned_at == Some(crd_changes);
        status != stored && !(is_pruned && status.pruned() == *stored)
    }

    /// Takes the status that a write has left, and the count from before that write. Returns whether
    /// the write was pruned. Every status of ours has conditions, so their absence shows that.
    pub fn note_write(&mut self, stored: &WorkloadSpreadStatus, crd_changes: u64) -> bool {
        self.pruned_at = stored.conditions.is_empty().then_some(crd_changes);
        self.pruned_at.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{condition::Verdict, status::SpreadReason, testing::at};

    #[test]
    fn a_pruned_status_is_written_once_for_each_change_of_the_crd() {
        let conditions =
            vec![Verdict::yes(SpreadReason::Placing, "").any().condition(&[], 1, at(0))];
        let status =
            WorkloadSpreadStatus { observed_generation: Some(1), conditions, ..Default::default() };
        let (mut pruning, mut stored) = (Pruning::default(), WorkloadSpreadStatus::default());
        let reconciles =
            [(0, true), (0, true), (1, true), (1, true), (2, false), (2, false), (3, false)];
        let writes = reconciles.map(|(crd_changes, is_kruises)| {
            let writes = pruning.needs_write(&stored, &status, crd_changes);
            if writes {
                stored = if is_kruises { status.pruned() } else { status.clone() };
                assert_eq!(pruning.note_write(&stored, crd_changes), is_kruises);
            }
            writes
        });
        assert_eq!(writes, [true, false, true, false, true, false, false]);
        assert_eq!(stored, status);
    }
}
