//! Sorting a batch by owner and revision, and reading each owner.

use std::{collections::BTreeMap, sync::Arc};

use super::{Admission, Failure, FoundWorkload, Request, Response, Step, batch::Pending};
use crate::{
    objects::{Owner, Target, UNVERSIONED, Uninterruptible, Workload},
    placement::clone_set,
    spread::Layout,
};

/// The new pods of one owner and revision.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub owner: Arc<Owner>,
    /// The revision that the ledger counts the pods under.
    pub revision: String,
    /// A CloneSet's own revision of the pods. The ledger counts all of its revisions together.
    pub template_revision: Option<String>,
    /// Below a custom target, several owners can share a revision, and none knows the whole size.
    /// The target then stands in for the owner.
    pub stand_in: Option<Target>,
    /// Pods that must not be interrupted have another layout, and so a group of their own.
    pub uninterruptible: Option<Uninterruptible>,
    /// The positions of the pods in the batch.
    pub members: Vec<usize>,
}

impl Group {
    /// The groups of a batch. Pods without an owner are left out.
    pub fn all(admissions: &[Admission], layout: Option<&Layout>) -> Vec<Self> {
        let mut groups = BTreeMap::new();
        for (position, admission) in admissions.iter().enumerate() {
            let pod = &admission.new.pod;
            let Some(owner) = &pod.owner else { continue };
            let revision = layout.map_or(pod.revision(), |layout| layout.revision_of(pod));
            let template_revision = clone_set::template_revision(pod);
            let stand_in = layout.map(|layout| &layout.target).filter(|target| {
                target.kind.is_custom() && **target != owner.target && revision == UNVERSIONED
            });
            let group =
                groups.entry((&owner.uid, revision, template_revision, pod.uninterruptible));
            let group = group.or_insert_with(|| Self {
                owner: owner.clone(),
                revision: revision.into(),
                template_revision: template_revision.map(String::from),
                stand_in: stand_in.cloned(),
                uninterruptible: pod.uninterruptible,
                members: Vec::new(),
            });
            group.members.push(position);
        }
        groups.into_values().collect()
    }
}

/// A read of a group's owner. When it finishes, [`Pending::owners`] has the owner only if it exists.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnerRead {
    /// Reading the owner, or the target that stands in for it.
    Reading,
    /// The stand-in has been read. The owner itself is being read, to check that it exists.
    CheckingExistence { stand_in: Option<Box<FoundWorkload>> },
}

impl OwnerRead {
    pub fn start(group: &Group) -> (Self, Request) {
        let target = group.stand_in.as_ref().unwrap_or(&group.owner.target);
        (Self::Reading, Request::ReadOwner(target.clone()))
    }

    pub fn step(
        self,
        response: Response,
        group: &Group,
        pending: &mut Pending,
    ) -> Result<Step<Self, ()>, Failure> {
        let (read, owner) = (response.workload()?, &group.owner);
        let exists = read.as_ref().is_some_and(|read| is_named_by(&read.workload, owner));
        let found = match self {
            Self::Reading if group.stand_in.is_some() => {
                let request = Request::ReadWorkload(owner.target.clone());
                return Ok(Step::Continue(Self::CheckingExistence { stand_in: read }, request));
            }
            Self::Reading => read,
            Self::CheckingExistence { stand_in } => stand_in,
        };
        match found {
            Some(mut found) if exists => {
                // The pods name their owner by this UID, also when another workload stands in.
                found.workload.uid.clone_from(&owner.uid);
                pending.owners.insert(owner.uid.clone(), *found);
            }
            _ => drop(pending.owners.remove(&owner.uid)),
        }
        Ok(Step::Finish(()))
    }
}

/// Whether an owner reference means this workload, and not an earlier one of the same name.
/// A manifest that was never in a cluster has no UID, and matches any.
pub fn is_named_by(workload: &Workload, owner: &Owner) -> bool {
    workload.uid.is_empty() || workload.uid == owner.uid
}
