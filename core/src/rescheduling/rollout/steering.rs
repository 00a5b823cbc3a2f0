//! Choosing the old pods that a blocked rollout deletes first and last.

use super::{LONGEST_START, Rollout};
use crate::{
    objects::Pod,
    placement::{Openings, cost},
};

impl<'pod> Rollout<'_, 'pod> {
    /// The old pods that leave the usual order, each with the deletion cost that it needs.
    pub(super) fn steer(
        &self,
        openings: &Openings<'_>,
        handled: &[usize],
        held: &[u64],
    ) -> Vec<(&'pod Pod, i32)> {
        let destination = self.first_destination(handled, held, openings);
        let spare = self.spare_subset(openings, handled, destination);
        let last = spare.iter().flat_map(|&i| self.keep_last(i)).map(|pod| (pod, cost::KEPT_LAST));
        let first = self.give_way(openings, spare).into_iter().map(|pod| (pod, cost::GIVES_WAY));
        last.chain(first).collect()
    }

    /// The subset that will take the first pod which has to leave one of the `handled` subsets.
    fn first_destination(
        &self,
        handled: &[usize],
        held: &[u64],
        openings: &Openings<'_>,
    ) -> Option<usize> {
        let (&subset, mut held, mut openings) = (handled.first()?, held.to_vec(), openings.clone());
        handled.iter().for_each(|&i| openings.blocked[i] = Some(self.alarm.now));
        held[subset] -= 1;
        openings
            .choose(&held, self.waiting[subset].first()?.barriers)
            .filter(|&to| !openings.is_blocked(to))
    }

    /// The subset that has room to spare for the new pods, if the rollout depends on that room.
    fn spare_subset(
        &self,
        openings: &Openings<'_>,
        handled: &[usize],
        destination: Option<usize>,
    ) -> Option<usize> {
        let subsets = 0..self.own.len();
        let so_far = subsets.clone().find(|&i| self.kept_last(i) > 0);
        let shape = self.layout.sequence.shape(self.size);
        let (bound, spare_room) = (|i| self.bound(i), |i| self.spare_room(i, &shape));
        let is_hindered = !handled.is_empty() || openings.blocked.iter().any(Option::is_some);
        if !(is_hindered
            || so_far.is_some()
            || (self.is_incoming && self.has_served() && self.may_end_stuck(spare_room)))
        {
            return None;
        }
        let has_old_pods = |i: &usize| !self.others[*i].is_empty();
        // New pods may be larger than old ones. So if new pods wait in a subset, the number of old pods
        // there says less about its spare room.
        let is_in_the_way = |i: usize| {
            bound(i) < shape[i] as usize && (handled.contains(&i) || openings.is_blocked(i))
        };
        let proven = subsets.filter(|&i| has_old_pods(&i) && spare_room(i) > 0);
        let starting =
            |i: &usize| !handled.contains(i) && self.own[*i].len() as u64 + self.creating[*i] > 0;
        proven
            .max_by_key(|&i| (!is_in_the_way(i), so_far == Some(i), spare_room(i)))
            .or(so_far.filter(|&i| bound(i) > 0))
            .or(destination.filter(has_old_pods))
            .or((0..self.own.len()).filter(has_old_pods).find(starting))
            .or(so_far)
    }

    /// The old pods of the spare subset that are kept last.
    ///
    /// The cost cannot wait until a new pod is available, because an old pod is deleted in that
    /// instant. It does wait until the subset's old pods are about to run out, because a scale-in would
    /// keep such a pod in place of the base.
    fn keep_last(&self, spare: usize) -> Vec<&'pod Pod> {
        // A pod that is kept last through a scale-in survives it in place of a pod of the base.
        if self.is_scaling_in {
            return Vec::new();
        }
        let (already, mut pods) = (self.kept_last(spare), self.others[spare].clone());
        let spare_room = self.spare_room(spare, &self.layout.sequence.shape(self.size));
        let unavailable = self.own.iter().flatten().filter(|pod| !self.is_available(pod)).count();
        let next_round = (unavailable + self.creating.iter().sum::<u64>() as usize).max(1);
        // Keeping more pods last makes the rollout faster, and costs more of the base if the new
        // revision fails. So more are kept only once a new pod is ready.
        let (count, rounds) =
            if self.has_served() { (spare_room.max(already).max(1), 2) } else { (1, 1) };
        if already == 0 && pods.len() >= count + rounds * next_round {
            return Vec::new();
        }
        pods.sort_by_key(|pod| (!pod.is_ready(), pod.cost != Some(cost::KEPT_LAST), pod.cost));
        pods.truncate(count);
        pods
    }

    /// The old pods of blocked subsets that go next: one for each new pod that is about to be available.
    fn give_way(&self, openings: &Openings<'_>, spare: Option<usize>) -> Vec<&'pod Pod> {
        let own = || self.own.iter().flatten();
        let blocked = (0..self.own.len()).filter(|&i| openings.is_blocked(i) && Some(i) != spare);
        if blocked.clone().next().is_none() || !own().any(|pod| self.is_available(pod)) {
            return Vec::new();
        }
        let starting = own().filter(|pod| {
            pod.node.is_some()
                && !self.is_available(pod)
                && !self.alarm.has_passed(pod.created, LONGEST_START)
        });
        let shape = self.layout.sequence.shape(self.size);
        let in_the_way = blocked.flat_map(|i| {
            let mut pods = self.others[i].clone();
            pods.sort_by_key(|pod| pod.cost);
            pods.into_iter().take((shape[i] as usize).saturating_sub(self.bound(i)))
        });
        in_the_way.take(starting.count()).collect()
    }

    fn is_available(&self, pod: &Pod) -> bool {
        pod.ready_since.is_some_and(|since| {
            self.min_ready.is_zero() || self.alarm.has_passed(since, self.min_ready)
        })
    }

    fn has_served(&self) -> bool {
        self.own.iter().flatten().any(|pod| pod.is_ready())
    }

    /// How many of the revision's pods have a node in this subset.
    fn bound(&self, subset: usize) -> usize {
        self.own[subset].iter().filter(|pod| pod.node.is_some()).count()
    }

    /// How many pods the subset is seen to have room for, beyond its part of the shape.
    fn spare_room(&self, subset: usize, shape: &[u64]) -> usize {
        (self.bound(subset) + self.others[subset].len()).saturating_sub(shape[subset] as usize)
    }

    fn kept_last(&self, subset: usize) -> usize {
        self.others[subset].iter().filter(|pod| pod.cost == Some(cost::KEPT_LAST)).count()
    }

    /// Whether only a few old pods are left, and the one that goes last is in a subset without known
    /// spare room.
    ///
    /// That happens only after a rollback or an edit. Otherwise the first new pod has already tried the
    /// subset of that last old pod.
    fn may_end_stuck(&self, spare_room: impl Fn(usize) -> usize) -> bool {
        let subsets = || self.others.iter().enumerate();
        let old = || subsets().flat_map(|(i, pods)| pods.iter().map(move |pod| (pod.cost, i)));
        let extra_pods: usize = old().map(|(_, i)| spare_room(i)).max().unwrap_or(0);
        old().count() <= 3 * extra_pods && old().max().is_some_and(|(_, i)| spare_room(i) == 0)
    }
}
