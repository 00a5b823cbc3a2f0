//! One attempt at a batch: read the owners, read the spread, place each group, and write the status.
//!
//! The owners come first, so that the spread is as fresh as it can be when its status is written.

use std::sync::Arc;

use super::{
    Answer, Decision, Failure, Request, Response, Snapshot, Step,
    batch::{Context, Pending},
    group::{Group, OwnerRead},
    placing::{GroupOutcome, Placer, Placing},
};
use crate::{api::WorkloadSpreadStatus, placement::Need, spread::Spread};

#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    plan: Plan,
    stage: Stage,
}

/// What is fixed when an attempt begins.
#[derive(Clone, Debug, PartialEq)]
struct Plan {
    groups: Vec<Group>,
    /// Whether the spread is read from the API server, and not from the cache.
    reads_spread: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    ReadingOwner {
        group: usize,
        read: OwnerRead,
    },
    ReadingSpread,
    /// Placing the first group that has no outcome in the draft.
    Placing(Draft, Box<Placing>),
    Writing(Draft),
    /// Reading the spread again, to check that its spec is still the one that was decided by.
    ConfirmingSpec(Draft),
}

/// The decisions so far. No one is told of them before they are written or confirmed.
#[derive(Clone, Debug, PartialEq)]
struct Draft {
    base: Snapshot,
    /// The status before any pod was placed. Deletions and dead records alone are worth no write.
    before: Box<WorkloadSpreadStatus>,
    status: Box<WorkloadSpreadStatus>,
    /// In the order of the groups.
    outcomes: Vec<GroupOutcome>,
}

pub struct Outcome {
    /// In the order of the batch. An admission with `None` must wait, and holds up no other.
    pub answers: Vec<Option<Answer>>,
    /// What those admissions wait for.
    pub needs: Vec<Need>,
}

type Next = Step<Attempt, Outcome>;

impl Outcome {
    pub(crate) fn for_all(pending: &Pending, answer: Option<Answer>) -> Self {
        Self { answers: vec![answer; pending.admissions.len()], needs: Vec::new() }
    }
}

impl Attempt {
    pub fn start(context: &mut Context<'_>) -> Next {
        let layout = context.observed.cached.and_then(|spread| spread.in_force());
        let groups = Group::all(&context.pending.admissions, layout.map(|layout| &**layout));
        // Ordinal pods and paused spreads write no record, so no conflict would reveal a stale cache.
        let reads_spread = context.pending.must_read_spread
            || layout.is_some_and(|layout| layout.is_paused)
            || groups.iter().any(|group| group.owner.target.kind.is_ordinal());
        Plan { groups, reads_spread }.read_owners(0, context)
    }

    pub fn step(self, response: Response, context: &mut Context<'_>) -> Result<Next, Failure> {
        let Self { plan, stage } = self;
        Ok(match stage {
            Stage::ReadingOwner { group, read } => {
                match read.step(response, &plan.groups[group], context.pending)? {
                    Step::Continue(read, request) => {
                        plan.request(Stage::ReadingOwner { group, read }, request)
                    }
                    Step::Finish(()) => plan.read_owners(group + 1, context),
                }
            }
            Stage::ReadingSpread => plan.begin_placing(response.spread()?.as_ref(), context),
            Stage::Placing(mut draft, placing) => {
                let group = &plan.groups[draft.outcomes.len()];
                match draft.placer(group, context).step(*placing, response)? {
                    Step::Continue(placing, request) => {
                        plan.request(Stage::Placing(draft, Box::new(placing)), request)
                    }
                    Step::Finish(outcome) => {
                        draft.outcomes.push(outcome);
                        plan.place_groups(draft, context)
                    }
                }
            }
            Stage::Writing(draft) => {
                response.done()?;
                context.memory.deletions.clear();
                plan.finish(draft, context)
            }
            Stage::ConfirmingSpec(draft) => {
                let base = &draft.base.spread;
                let is_same_spec = response.spread()?.is_some_and(|latest| {
                    latest.uid == base.uid && latest.generation == base.generation
                });
                if !is_same_spec {
                    return Err(Failure::Conflict);
                }
                plan.finish(draft, context)
            }
        })
    }
}

impl Plan {
    fn request(self, stage: Stage, request: Request) -> Next {
        Step::Continue(Attempt { plan: self, stage }, request)
    }

    /// Reads the next owner that is not known yet, from the group `first` on, and then the spread.
    fn read_owners(self, first: usize, context: &mut Context<'_>) -> Next {
        let owners = &context.pending.owners;
        let lacks_owner = |&group: &usize| !owners.contains_key(&self.groups[group].owner.uid);
        if let Some(group) = (first..self.groups.len()).find(lacks_owner) {
            let (read, request) = OwnerRead::start(&self.groups[group]);
            self.request(Stage::ReadingOwner { group, read }, request)
        } else if self.reads_spread {
            self.request(Stage::ReadingSpread, Request::ReadSpread)
        } else {
            self.begin_placing(context.observed.cached, context)
        }
    }

    fn begin_placing(self, spread: Option<&Arc<Spread>>, context: &mut Context<'_>) -> Next {
        let Context { memory, pending, observed } = context;
        let Some(base) = spread.and_then(Snapshot::of) else {
            return Step::Finish(Outcome::for_all(pending, Some(Ok(None))));
        };
        // If the API server has hung up on a create, write nothing for it. Its owner may have retried,
        // and the proof of refused creates assumes that older records belong to older creates. The
        // next attempt goes without that create.
        if !pending.admissions.iter().all(|admission| (observed.is_awaited)(&admission.new.key)) {
            return Step::Finish(Outcome::for_all(pending, None));
        }
        pending.decided_by = Some(base.spread.version);
        let before = Box::new(memory.amended_status(&base.spread, observed));
        let draft = Draft { base, status: before.clone(), before, outcomes: Vec::new() };
        self.place_groups(draft, context)
    }

    /// Places the groups that have no outcome yet, and then writes the status.
    fn place_groups(self, mut draft: Draft, context: &mut Context<'_>) -> Next {
        while let Some(group) = self.groups.get(draft.outcomes.len()) {
            match draft.placer(group, context).start() {
                Step::Continue(placing, request) => {
                    return self.request(Stage::Placing(draft, Box::new(placing)), request);
                }
                Step::Finish(outcome) => draft.outcomes.push(outcome),
            }
        }
        if draft.status != draft.before {
            let (base, status) = (draft.base.spread.clone(), draft.status.clone());
            self.request(Stage::Writing(draft), Request::WriteStatus { base, status })
        } else if context.pending.may_list && !self.reads_spread {
            // The spec came from the cache, and there is no write whose conflict would show it stale.
            self.request(Stage::ConfirmingSpec(draft), Request::ReadSpread)
        } else {
            self.finish(draft, context)
        }
    }

    fn finish(self, draft: Draft, context: &Context<'_>) -> Next {
        // A pod without an owner is in no group, and no spread places it.
        let Outcome { mut answers, mut needs } = Outcome::for_all(context.pending, Some(Ok(None)));
        for (group, outcome) in self.groups.into_iter().zip(draft.outcomes) {
            match outcome {
                GroupOutcome::Placed { placements, selector, template } => {
                    for (member, placement) in group.members.into_iter().zip(placements) {
                        answers[member] = Some(Ok(Some(Decision {
                            layout: draft.base.layout.clone(),
                            placement,
                            selector: selector.clone(),
                            template: template.clone(),
                        })));
                    }
                }
                GroupOutcome::Refused(error) => {
                    for member in group.members {
                        answers[member] = Some(Err(error.clone()));
                    }
                }
                GroupOutcome::Waiting(need) => {
                    needs.push(need);
                    for member in group.members {
                        answers[member] = None;
                    }
                }
            }
        }
        Step::Finish(Outcome { answers, needs })
    }
}

impl Draft {
    fn placer<'a>(&'a mut self, group: &'a Group, context: &'a mut Context<'_>) -> Placer<'a> {
        Placer {
            memory: context.memory,
            pending: context.pending,
            observed: context.observed,
            group,
            base: &self.base,
            status: &mut self.status,
        }
    }
}
