//! The figures of one workload: where each of its pods is, where it would be in shape, and why that is
//! not a cheap subset.

use std::{cmp::Reverse, iter};

use super::{Amount, Entry, Figures, Hindrance, Prices, Usage};
use crate::{
    objects::{Node, Pod},
    placement::{Revision, TargetView, cost, openings},
    spread::{Layout, Limits, Sequence},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Subset(usize),
    /// On a node of no subset.
    Elsewhere,
    /// On no node.
    Pending,
}

/// What all the revisions of a workload have in common.
struct Count<'a> {
    entry: &'a Entry,
    /// By subset, whether it is cheap.
    cheap: Vec<bool>,
    /// By subset, whether it is closed.
    closed: Vec<bool>,
    figures: Figures,
}

impl Entry {
    /// `view` has the workload's pods, and `node` finds a node by its name.
    pub fn figures<'n>(
        &self,
        view: &TargetView,
        prices: &Prices,
        node: impl Fn(&str) -> Option<&'n Node>,
    ) -> Figures {
        let Self { spread, layout, .. } = self;
        let subsets = layout.subsets.iter().map(|subset| (subset.name.clone(), Usage::default()));
        let mut count = Count {
            entry: self,
            cheap: prices.cheap(layout),
            closed: openings::closures(layout, &spread.status),
            figures: Figures { workloads: 1, subsets: subsets.collect(), ..Figures::default() },
        };
        for revision in &view.survey(spread, layout, None, |_| None).revisions {
            let mut pods = Vec::from_iter(revision.pods().map(|pod| (pod, self.place(pod, &node))));
            // In a subset that has too many, the pods that a scale-in would keep are those that stay.
            pods.sort_by_key(|(pod, _)| (Reverse(cost::expendability(pod)), &pod.id));
            count.add_revision(revision, &pods);
        }
        count.figures
    }

    /// Where a pod is now. Its node decides, because the node is what is paid for. The pod's mark
    /// only chooses among subsets that suit the node equally, and stands in for a node that is unknown.
    fn place<'n>(&self, pod: &Pod, node: impl Fn(&str) -> Option<&'n Node>) -> Place {
        let Some(name) = &pod.node else { return Place::Pending };
        let marked = self.layout.subset_of(&self.spread.id.name, pod);
        let Some(node) = node(name) else { return marked.map_or(Place::Elsewhere, Place::Subset) };
        let subsets = self.layout.subsets.iter().enumerate();
        let matching =
            subsets.filter(|(_, subset)| subset.required().is_none_or(|term| node.satisfies(term)));
        let best = matching.max_by_key(|(i, subset)| {
            let met = subset.preferred().iter().filter(|term| node.satisfies(&term.preference));
            let weight: i64 = met.map(|term| i64::from(term.weight)).sum();
            (subset.required().is_some(), weight, marked == Some(*i), Reverse(*i))
        });
        best.map_or(Place::Elsewhere, |(i, _)| Place::Subset(i))
    }
}

impl Count<'_> {
    /// `pods` are the revision's pods, each with the place where it is now.
    fn add_revision(&mut self, revision: &Revision<'_>, pods: &[(&Pod, Place)]) {
        let entry = self.entry;
        let layout = entry.layout.for_pods(revision.uninterruptible);
        let now = Vec::from_iter(pods.iter().map(|(_, place)| *place));
        let in_shape = if entry.left_out.is_some() { now.clone() } else { shaped(&layout, &now) };
        let of_all_pods = (entry.left_out)
            .or((!self.cheap.contains(&true)).then_some(Hindrance::NoCheapSubset))
            .or(layout.uninterruptible.map(|_| Hindrance::Uninterruptible));
        let floors = self.held_by_floors(&layout.sequence, pods.len() as u64);
        let mut by_limits = iter::repeat_n(Hindrance::Floor, floors as usize);

        for (&(pod, now), in_shape) in pods.iter().zip(in_shape) {
            let amount = Amount::of(pod);
            self.figures.total += amount;
            self.add(now, Usage { now: amount, ..Usage::default() });
            self.add(in_shape, Usage { in_shape: amount, ..Usage::default() });
            if self.is_cheap(now) && self.is_cheap(in_shape) {
                continue;
            }
            let hindrance = of_all_pods.unwrap_or_else(|| match in_shape {
                _ if !self.is_cheap(in_shape) => by_limits.next().unwrap_or(Hindrance::Share),
                _ if now == Place::Pending => Hindrance::Pending,
                Place::Subset(subset) if self.closed[subset] => Hindrance::Fallback,
                _ => Hindrance::NotMoved,
            });
            *self.figures.held_back.entry(hindrance).or_default() += amount;
        }
    }

    fn add(&mut self, place: Place, usage: Usage) {
        if self.is_cheap(place) {
            self.figures.cheap += usage;
        }
        let Figures { subsets, elsewhere, pending, .. } = &mut self.figures;
        let sum = match place {
            Place::Subset(i) => {
                subsets.entry(self.entry.layout.subsets[i].name.clone()).or_default()
            }
            Place::Elsewhere => elsewhere,
            Place::Pending => pending,
        };
        *sum += usage;
    }

    fn is_cheap(&self, place: Place) -> bool {
        matches!(place, Place::Subset(subset) if self.cheap[subset])
    }

    /// How many more of `size` pods the cheap subsets would have if there were no floors.
    fn held_by_floors(&self, sequence: &Sequence, size: u64) -> u64 {
        let cheap_pods = |sequence: &Sequence| {
            let shape = sequence.shape(size).into_iter().zip(&self.cheap);
            shape.filter(|(_, is_cheap)| **is_cheap).map(|(pods, _)| pods).sum::<u64>()
        };
        let caps = sequence.limits().iter().map(|limits| Limits { floor: 0, ..*limits });
        cheap_pods(&Sequence::new(caps.collect())).saturating_sub(cheap_pods(sequence))
    }
}

/// The place of each pod once they are in shape. As many as possible stay where they are `now`, and
/// earlier pods are the first to stay.
fn shaped(layout: &Layout, now: &[Place]) -> Vec<Place> {
    let mut room = layout.sequence.shape(now.len() as u64);
    let stay = |place: &Place| match *place {
        Place::Subset(subset) if room[subset] > 0 => {
            room[subset] -= 1;
            Some(*place)
        }
        _ => None,
    };
    let staying = Vec::from_iter(now.iter().map(stay));
    let mut free = (room.into_iter().enumerate())
        .flat_map(|(subset, slots)| iter::repeat_n(Place::Subset(subset), slots as usize));
    let places = staying.into_iter().map(|place| place.or_else(|| free.next()));
    places.map(|place| place.unwrap_or(Place::Elsewhere)).collect()
}
