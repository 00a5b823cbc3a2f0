//! Comparing a workload's pods with the shape that its spread declares.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
};

use super::cost;
use crate::{
    objects::{Kind, Node, Phase, Pod, UNVERSIONED, Uninterruptible, Workload},
    spread::Layout,
};

/// The most subsets that the shape lists, so that a line of `kubectl get` stays readable.
const MAX_SHOWN: usize = 12;

/// A spread's target, as it is now.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a, 'pod> {
    pub spread: &'a str,
    pub layout: &'a Layout,
    pub target: Option<&'a Workload>,
    /// The target's size according to `replicasPathList`.
    pub declared: Option<u64>,
    /// The direct owners of the target's pods.
    pub owners: &'a [&'a Workload],
    /// The owners' pods that the target filter selects.
    pub pods: &'a [&'pod Pod],
}

#[derive(Clone, Debug)]
pub struct Survey<'pod> {
    /// The revisions that have or want pods, newest first.
    pub revisions: Vec<Revision<'pod>>,
    /// How many pods the target asks for.
    pub size: u64,
    /// Whether any owner has yet to get the number of pods that it asks for.
    pub is_scaling: bool,
}

/// The active pods of one revision. The caps and the shape apply to each revision separately.
///
/// While a surge is under way, the replacement is listed here and the pod that it replaces is not.
#[derive(Clone, Debug)]
pub struct Revision<'pod> {
    pub name: String,
    pub size: u64,
    /// Why the revision's pods must not be interrupted. Pass it to [`Layout::for_pods`].
    pub uninterruptible: Option<Uninterruptible>,
    /// For each subset, how many pods it should have.
    pub wanted: Vec<u64>,
    /// For each subset, the pods that it has.
    pub members: Vec<Vec<&'pod Pod>>,
    pub unplaced: Vec<&'pod Pod>,
    /// Members on a node that their subset does not allow.
    pub misplaced: Vec<&'pod Pod>,
    /// For each subset, how many pods still occupy a slot there while their replacement is in
    /// another subset.
    pub departing: Vec<u64>,
    /// The pods that a surge is replacing, which still run.
    pub replaced: Vec<&'pod Pod>,
}

impl<'pod> Subject<'_, 'pod> {
    pub fn survey<'node>(&self, node: impl Fn(&str) -> Option<&'node Node>) -> Survey<'pod> {
        let is_versioned = |owner: &&&Workload| {
            self.layout.target.kind.delegate().is_some()
                || owner.revision != UNVERSIONED && owner.rollout > 0
        };
        let sets = self.owners.iter().filter(is_versioned);
        let sets: BTreeMap<_, _> =
            sets.map(|set| (self.layout.revision_made_by(set), *set)).collect();
        let wanting = sets.iter().filter(|(_, set)| set.wants > 0);
        let mut pods: BTreeMap<_, _> = wanting.map(|(name, _)| (*name, Vec::new())).collect();
        for pod in self.pods.iter().filter(|pod| pod.is_active()) {
            pods.entry(self.layout.revision_of(pod)).or_default().push(*pod);
        }
        if pods.is_empty() {
            pods.insert(UNVERSIONED, Vec::new());
        }

        // With a target filter, we cannot know how many of an owner's pods the filter will select.
        let desired = |owner: &Workload| {
            (!self.layout.is_filtered() && owner.wants != Workload::UNBOUNDED)
                .then_some(owner.wants)
        };
        // A CronJob has as many pods as its Jobs together.
        let target = self.target.filter(|_| !self.layout.target.kind.is_cron_job());
        let declared = self.declared.or_else(|| desired(target?));
        let is_alone = pods.len() == 1;
        let revision = |(name, pods): (&str, Vec<&'pod Pod>)| {
            let whole = if is_alone { declared } else { None };
            let size = sets.get(name).and_then(|set| desired(set)).or(whole);
            self.revision(name, size.unwrap_or(pods.len() as u64), pods, &node)
        };
        let mut revisions: Vec<_> = pods.into_iter().map(revision).collect();
        revisions.sort_by_key(|revision| {
            std::cmp::Reverse(sets.get(&*revision.name).map(|set| set.rollout))
        });

        let total = revisions.iter().map(|revision| revision.size).sum();
        let size = declared.unwrap_or(total);
        // During a canary, a Rollout may stay above its size for good. A Deployment is above its
        // size only while it rolls out.
        let is_rolling =
            total < size || (self.layout.target.kind == Kind::Deployment && total > size);
        let is_scaling = is_rolling
            || revisions.iter().any(|revision| revision.pods().count() as u64 != revision.size);
        Survey { revisions, size, is_scaling }
    }

    /// Why a revision's next pod must not be interrupted: its template says so, or every pod so far
    /// does, as when a webhook marks them. A mark on one running pod changes no shape.
    fn uninterruptible(&self, revision: &str, pods: &[&Pod]) -> Option<Uninterruptible> {
        let makes_it = |owner: &&&Workload| self.layout.revision_made_by(owner) == revision;
        let owner = self.owners.iter().find(makes_it).copied().or(self.target);
        let of_all_pods = || pods.iter().map(|pod| pod.uninterruptible).min().flatten();
        owner.and_then(|owner| owner.uninterruptible).or_else(of_all_pods)
    }

    fn revision<'node>(
        &self,
        name: &str,
        size: u64,
        pods: Vec<&'pod Pod>,
        node: impl Fn(&str) -> Option<&'node Node>,
    ) -> Revision<'pod> {
        let empty = Revision::empty(name, self.layout.subsets.len());
        let uninterruptible = self.uninterruptible(name, &pods);
        let wanted = self.layout.for_pods(uninterruptible).sequence.shape(size);
        let mut revision = Revision { size, uninterruptible, wanted, ..empty };
        let subset_of = |pod| self.layout.subset_of(self.spread, pod);
        let replaced: HashMap<_, _> =
            pods.iter().filter_map(|pod| Some((&pod.replaces()?.pod, subset_of(pod)))).collect();
        for pod in pods {
            let own = subset_of(pod);
            if let Some(destination) = replaced.get(&pod.id.name) {
                if own != *destination
                    && let Some(own) = own
                {
                    revision.departing[own] += 1;
                }
                revision.replaced.push(pod);
                continue;
            }
            let Some(subset) = own else {
                revision.unplaced.push(pod);
                continue;
            };
            revision.members[subset].push(pod);
            let placed =
                self.layout.subsets[subset].required().zip(pod.node.as_deref().and_then(&node));
            if placed.is_some_and(|(term, node)| !node.satisfies(term)) {
                revision.misplaced.push(pod);
            }
        }
        revision
    }
}

impl<'pod> Revision<'pod> {
    /// A revision that neither has nor wants pods.
    pub(crate) fn empty(name: &str, subsets: usize) -> Self {
        Self {
            name: name.into(),
            size: 0,
            uninterruptible: None,
            wanted: vec![0; subsets],
            members: vec![Vec::new(); subsets],
            unplaced: Vec::new(),
            misplaced: Vec::new(),
            departing: vec![0; subsets],
            replaced: Vec::new(),
        }
    }

    /// Whether the revision has all the pods that it wants, and all of them are scheduled.
    pub(crate) fn is_fully_scheduled(&self) -> bool {
        self.pods().count() as u64 >= self.size && self.pods().all(|pod| pod.node.is_some())
    }

    pub fn pods(&self) -> impl Iterator<Item = &'pod Pod> {
        self.members.iter().flatten().chain(&self.unplaced).copied()
    }

    /// The subsets that have fewer members than they should.
    pub(crate) fn lacking(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&i| (self.members[i].len() as u64) < self.wanted[i])
    }

    /// How many members are beyond what their subset should have.
    pub fn surplus(&self) -> u64 {
        let subsets = self.members.iter().zip(&self.wanted);
        subsets.map(|(pods, wanted)| (pods.len() as u64).saturating_sub(*wanted)).sum()
    }

    /// The pods in the order in which their owner deletes them on a scale-in. The pods of an owner
    /// that follows neither ordinals nor deletion costs, such as a Job, are left out.
    pub fn scale_in_order(&self, target: &Kind) -> Vec<&'pod Pod> {
        let mut pods: Vec<_> = self.pods().collect();
        if target.is_ordinal() {
            pods.sort_by_key(|pod| std::cmp::Reverse(pod.ordinal()));
        } else {
            pods.retain(|pod| pod.owner_kind().is_some_and(cost::applies_to));
            pods.sort_by_key(|pod| cost::expendability(pod));
        }
        pods
    }
}

impl<'pod> Survey<'pod> {
    /// The layout by which the newest revision's pods are placed.
    pub fn newest_layout<'a>(&self, layout: &'a Layout) -> Cow<'a, Layout> {
        layout.for_pods(self.revisions.first().and_then(|revision| revision.uninterruptible))
    }

    pub fn unplaced(&self) -> impl Iterator<Item = &'pod Pod> {
        self.revisions.iter().flat_map(|revision| &revision.unplaced).copied()
    }

    pub fn misplaced(&self) -> impl Iterator<Item = &'pod Pod> {
        self.revisions.iter().flat_map(|revision| &revision.misplaced).copied()
    }

    pub fn pending(&self) -> impl Iterator<Item = &'pod Pod> {
        self.revisions.iter().flat_map(Revision::pods).filter(|pod| pod.phase == Phase::Pending)
    }

    /// A subset's pods, of all revisions.
    pub fn members(&self, subset: usize) -> impl Iterator<Item = &'pod Pod> {
        self.revisions.iter().flat_map(move |revision| &revision.members[subset]).copied()
    }

    /// Each subset's pods and how many it should have, as in `a=3/3 b=1/2`.
    pub fn shape(&self, layout: &Layout) -> String {
        let shown = layout.subsets.iter().enumerate().take(MAX_SHOWN).map(|(i, subset)| {
            let wanted: u64 = self.revisions.iter().map(|revision| revision.wanted[i]).sum();
            format!("{}={}/{wanted}", subset.name, self.members(i).count())
        });
        let more = layout.subsets.len().checked_sub(MAX_SHOWN).filter(|more| *more > 0);
        shown.chain(more.map(|more| format!("+{more} more"))).collect::<Vec<_>>().join(" ")
    }
}

/// The candidates for a move that brings the revision into shape: every pod of an overfull subset,
/// and the unplaced and misplaced pods.
pub fn strays<'pod>(revision: &Revision<'pod>) -> impl Iterator<Item = &'pod Pod> {
    let members = revision.members.iter().zip(&revision.wanted);
    let overfull = members.filter(|(pods, wanted)| pods.len() as u64 > **wanted);
    let surplus = overfull.flat_map(|(pods, _)| pods);
    surplus.chain(&revision.unplaced).chain(&revision.misplaced).copied()
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::{
        objects::Labels,
        testing::{layout, owner, pod},
    };

    #[test]
    fn each_revision_is_measured_against_what_its_replica_set_wants() {
        let layout = layout("2 -");
        let set = |revision: &str, rollout, wants| Workload {
            revision: revision.into(),
            rollout,
            ..owner(wants)
        };
        let labels = Labels::from([("pod-template-hash".into(), "old".into())]);
        let pods = ["a", "a", "a", "gone"]
            .map(|subset| Pod { labels: labels.clone().into(), ..pod("p", subset) });
        let survey = Subject {
            spread: "web",
            layout: &layout,
            target: Some(&owner(4)),
            declared: None,
            owners: &[&set("old", 1, 4), &set("new", 2, 1), &set("older", 0, 0)],
            pods: &pods.each_ref(),
        }
        .survey(|_| None);
        let revisions: Vec<_> =
            survey.revisions.iter().map(|r| (&*r.name, r.surplus(), r.unplaced.len())).collect();
        assert_eq!(revisions, [("new", 0, 0), ("old", 1, 1)]);
        assert_eq!(
            (survey.shape(&layout), survey.size, survey.is_scaling),
            ("a=3/3 b=0/2".into(), 4, true)
        );
    }
}
