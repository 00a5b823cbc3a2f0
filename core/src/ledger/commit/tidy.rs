//! The work between batches: writing deletions that no batch has taken along, and trimming the
//! ledger while no controller does.

use std::{collections::BTreeSet, time::Instant};

use super::{
    Failure, ListPurpose, Memory, Observed, Request, Response, Snapshot, Step, records::Records,
};
use crate::objects::{Kind, Target, Workload};

#[derive(Clone, Debug, PartialEq)]
pub enum Tidy {
    ReadingTarget(Snapshot),
    ReadingReplicaSet { trim: Trim, revision: String },
    ListingPods { trim: Trim, started: Instant },
    Writing,
}

/// What a search for dead records has read so far.
#[derive(Clone, Debug, PartialEq)]
pub struct Trim {
    base: Snapshot,
    target: Box<Workload>,
    /// The revisions whose ReplicaSets are still to be read, the next one last.
    unread: Vec<String>,
    /// The revisions whose ReplicaSets want no pods, and have no create under way.
    ended: BTreeSet<String>,
}

type Next = Step<Tidy, ()>;

impl Tidy {
    /// Records are only examined if `is_review`.
    pub fn start(is_review: bool, memory: &mut Memory, observed: &Observed<'_>) -> Next {
        let cached = observed.cached.map(|spread| &**spread);
        let has_due_deletions = memory.deletions.take_due(cached, observed.instant);
        let Some(spread) = observed.cached else {
            memory.records = Records::default();
            return Step::Finish(());
        };
        let mut needs_trim = false;
        if is_review {
            memory.records.follow(&spread.status, observed.instant);
            needs_trim = memory.records.are_worth_a_list(observed.instant);
        }
        if needs_trim && let Some(base) = Snapshot::of(spread) {
            let request = Request::ReadWorkload(base.layout.target.clone());
            Step::Continue(Self::ReadingTarget(base), request)
        } else if needs_trim || has_due_deletions {
            write(memory, observed)
        } else {
            Step::Finish(())
        }
    }

    pub fn step(
        self,
        response: Response,
        memory: &mut Memory,
        observed: &Observed<'_>,
    ) -> Result<Next, Failure> {
        Ok(match self {
            Self::ReadingTarget(base) => match response.workload()? {
                Some(target) => Trim::new(base, target.workload).read_next(observed),
                None => write(memory, observed),
            },
            Self::ReadingReplicaSet { mut trim, revision } => {
                let set = response.workload()?;
                if set.is_some_and(|set| set.workload.settled && set.workload.wants == 0) {
                    trim.ended.insert(revision);
                }
                trim.read_next(observed)
            }
            Self::ListingPods { trim, started } => {
                let (status, pods) = (&trim.base.spread.status, response.pods()?);
                memory.records.find_dead(status, &trim.ended, &pods, started);
                write(memory, observed)
            }
            Self::Writing => {
                response.done()?;
                memory.deletions.clear();
                Step::Finish(())
            }
        })
    }
}

impl Trim {
    fn new(base: Snapshot, target: Workload) -> Self {
        let mut unread = Vec::new();
        if base.layout.target.kind.has_replica_sets() {
            unread.extend(base.spread.status.versioned_subset_statuses.keys().rev().cloned());
        }
        Self { base, target: Box::new(target), unread, ended: BTreeSet::new() }
    }

    /// The pods are listed last, so that the list has every pod of a revision that has ended.
    fn read_next(mut self, observed: &Observed<'_>) -> Next {
        if let Some(revision) = self.unread.pop() {
            let name = format!("{}-{revision}", self.target.id.name);
            let request = Request::ReadWorkload(Target { kind: Kind::ReplicaSet, name });
            Step::Continue(Tidy::ReadingReplicaSet { trim: self, revision }, request)
        } else {
            let request = Request::ListPods { of: self.target.clone(), purpose: ListPurpose::Trim };
            Step::Continue(Tidy::ListingPods { trim: self, started: observed.instant }, request)
        }
    }
}

/// Writes the pending deletions and drops the dead records, if that changes the status.
fn write(memory: &mut Memory, observed: &Observed<'_>) -> Next {
    let Some(spread) = observed.cached else { return Step::Finish(()) };
    let status = memory.amended_status(spread, observed);
    if status == spread.status {
        memory.deletions.clear();
        return Step::Finish(());
    }
    let request = Request::WriteStatus { base: spread.clone(), status: Box::new(status) };
    Step::Continue(Tidy::Writing, request)
}
