//! What the spreads of one SpreadPolicy learn from each other about a pool that has no usable node.
//!
//! A *pool* is a subset that a policy's spreads have in common. There is a *lesson* about it for as long
//! as one of those spreads has a shared closure of it. The lesson says who may probe the pool, and
//! [`sharing`](super::sharing) says what each spread does about that.
//!
//! Nobody knows which workload will make a pod next. So once a probe is due, it is offered to one
//! spread after another until one of them sends it, and then the offers are taken back. Only the
//! spreads that got an offer are written, and once all have one, nothing more is.
//!
//! The lessons are read from the stored statuses, so a new leader finds them again.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{
    breaker::{Closure, Probe},
    sharing::Sharing,
};
use crate::{
    api::SubsetStatus,
    clock::Alarm,
    objects::Id,
    spread::{Layout, Spread},
};

/// The time between two offers. Rebalancers answer an offer after equal delays, so this leaves time to
/// take back the other offers when the first of them does.
const OFFER_PAUSE: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Lessons(BTreeMap<Pool, Lesson>);

/// A subset's limits are no part of this, because they may differ between the spreads of one policy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pool {
    policy: String,
    subset: String,
    rules: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Lesson {
    /// When the pool last failed a pod.
    pub since: Timestamp,
    /// The message for the closure of a spread that learns this lesson.
    pub message: String,
    /// The latest time at which one of the spreads opened the subset.
    opened: Option<Timestamp>,
    /// By spread, when its probe was first seen. The time in its status is by the webhook's clock.
    probes: BTreeMap<Id, Timestamp>,
    /// The spread whose probe serves all.
    prober: Option<Id>,
    /// The spreads that may send the next probe.
    offers: BTreeSet<Id>,
    last_offer: Option<Timestamp>,
}

/// What a lesson means for one spread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Advice {
    pub may_probe: bool,
    /// Whether the spread has sent a probe although the probe of another serves all.
    pub is_probe_surplus: bool,
    /// Whether another spread has opened the subset since this one closed it.
    pub has_recovered: bool,
}

/// One spread's subset of a pool, as it is stored.
struct Member<'a> {
    spread: &'a Spread,
    layout: &'a Layout,
    subset: usize,
    /// `None` until the status is for the present spec, since it may be about other rules.
    entry: Option<&'a SubsetStatus>,
    /// The closure that binds all revisions.
    closure: Option<Closure>,
}

impl Lessons {
    /// Returns the lessons of these spreads, and the spreads for which they have changed.
    pub fn step<'a>(
        &self,
        spreads: impl Iterator<Item = &'a Spread> + Clone,
        alarm: &Alarm,
    ) -> (Self, Vec<&'a Id>) {
        if self.0.is_empty() && !spreads.clone().any(has_shared_closure) {
            return Default::default();
        }
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for (pool, member) in spreads.flat_map(Member::all_of) {
            pools.entry(pool).or_default().push(member);
        }
        let (mut lessons, mut concerned) = (Self::default(), Vec::new());
        for (pool, members) in pools {
            let before = self.0.get(&pool);
            let lesson = Lesson::of(&members, before.unwrap_or(&Lesson::default()), alarm);
            let has_news =
                |member: &&Member<'_>| member.advice(before) != member.advice(lesson.as_ref());
            concerned.extend(members.iter().filter(has_news).map(|member| &member.spread.id));
            lessons.0.extend(lesson.map(|lesson| (pool, lesson)));
        }
        (lessons, concerned)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a change to this spread, or its deletion, could change the lessons.
    pub fn may_change_with(&self, spread: &Spread) -> bool {
        !self.0.is_empty() || has_shared_closure(spread)
    }

    pub(super) fn about(&self, pool: &Pool) -> Option<&Lesson> {
        self.0.get(pool)
    }
}

fn has_shared_closure(spread: &Spread) -> bool {
    spread.status.subset_statuses.iter().any(|entry| Sharing::of(entry) == Sharing::Shared)
}

impl Pool {
    /// `None` if the spread neither teaches nor learns anything about this subset.
    pub fn of(layout: &Layout, subset: usize) -> Option<Self> {
        let (origin, entry) = (layout.origin.as_ref()?, &layout.subsets[subset]);
        let takes_part = !(layout.strategy.always_waits() || layout.is_paused || entry.is_closed());
        takes_part.then(|| Self {
            policy: origin.grant.policy.clone(),
            subset: entry.name.clone(),
            rules: layout.hash(subset),
        })
    }
}

impl Lesson {
    fn of(members: &[Member<'_>], before: &Self, alarm: &Alarm) -> Option<Self> {
        let closed = members.iter().filter_map(|member| Some((member, member.closure.as_ref()?)));
        let shared = closed.clone().filter(|(_, closure)| closure.sharing == Sharing::Shared);
        let (teacher, taught) = shared.max_by_key(|(_, one)| (!one.is_learned(), one.since()))?;
        let since = closed.clone().map(|(_, one)| one.since()).fold(before.since, Timestamp::max);

        let sent = closed.clone().filter(|(_, closure)| closure.probe == Probe::Sent);
        let seen = |id: &Id| (id.clone(), before.probes.get(id).copied().unwrap_or(alarm.now));
        let probes = BTreeMap::from_iter(sent.map(|(member, _)| seen(&member.spread.id)));
        // A probe that neither fails nor gets a node, such as a gated pod, must not hold up the others
        // for ever.
        let strategy = teacher.layout.strategy;
        let longest = strategy.wait.saturating_add(strategy.probe_after);
        let live = probes.iter().filter(|(_, seen)| !alarm.has_passed(**seen, longest));
        let prober = live.min_by_key(|(_, seen)| **seen).map(|(id, _)| id.clone());

        let mut lesson = Self {
            since,
            message: teacher.teaching(taught),
            opened: members.iter().filter_map(Member::open_since).max(),
            probes,
            prober,
            ..Self::default()
        };
        if lesson.prober.is_none() && alarm.has_passed(since, strategy.probe_after) {
            let line = closed.filter(|(_, closure)| closure.probe != Probe::Sent).collect();
            lesson.offer(line, before, alarm);
        }
        Some(lesson)
    }

    /// Keeps the offers that stand, and makes one more if it is time.
    ///
    /// A pod may fail for a cause of its own. So a workload whose pod has failed goes to the end of the
    /// line, and leaves a whole period to those before it. Among equals, a workload that lacks pods in
    /// the subset comes first, because its Rebalancer will make one.
    fn offer(&mut self, mut line: Vec<(&Member<'_>, &Closure)>, before: &Self, alarm: &Alarm) {
        line.sort_by_cached_key(|(member, closure)| {
            (!closure.is_learned(), closure.since(), !member.lacks_pods())
        });
        self.last_offer = before.last_offer;
        for (position, (member, closure)) in line.into_iter().enumerate() {
            let (id, period) = (&member.spread.id, member.layout.strategy.probe_after);
            let is_due = position == 0
                || closure.is_learned()
                || alarm.has_passed(self.since, period.saturating_mul(2));
            if !is_due {
                break;
            }
            if closure.probe == Probe::Allowed || before.offers.contains(id) {
                self.offers.insert(id.clone());
            } else if self.last_offer.is_none_or(|last| alarm.has_passed(last, OFFER_PAUSE)) {
                self.offers.insert(id.clone());
                self.last_offer = Some(alarm.now);
            }
        }
    }

    /// `closure` is the one that binds all revisions of the spread `id`.
    pub fn advice(&self, id: &Id, closure: Option<&Closure>) -> Advice {
        Advice {
            may_probe: self.offers.contains(id),
            is_probe_surplus: closure.is_some_and(|one| one.probe == Probe::Sent)
                && self.prober.as_ref().is_some_and(|prober| prober != id),
            has_recovered: closure.is_some_and(|one| self.opened >= Some(one.since())),
        }
    }
}

impl<'a> Member<'a> {
    fn all_of(spread: &'a Spread) -> impl Iterator<Item = (Pool, Self)> {
        spread.in_force().into_iter().flat_map(move |layout| {
            (0..layout.subsets.len()).filter_map(move |subset| {
                let pool = Pool::of(layout, subset)?;
                let entry = spread.status.subset_statuses.get(subset);
                let entry = entry.filter(|entry| spread.is_counted() && entry.name == pool.subset);
                let closure = entry.filter(|entry| entry.is_closed_to_all()).and_then(Closure::of);
                Some((pool, Self { spread, layout, subset, entry, closure }))
            })
        })
    }

    fn advice(&self, lesson: Option<&Lesson>) -> Option<Advice> {
        Some(lesson?.advice(&self.spread.id, self.closure.as_ref()))
    }

    fn open_since(&self) -> Option<Timestamp> {
        let open = self.entry?.schedulable().filter(|condition| condition.holds())?;
        Some(open.last_transition_time.as_ref()?.0)
    }

    fn lacks_pods(&self) -> bool {
        let size = self.spread.status.target_replicas.and_then(|size| size.try_into().ok());
        let wanted = self.layout.sequence.shape(size.unwrap_or(0))[self.subset];
        self.entry.is_some_and(|entry| entry.counted() < wanted)
    }

    /// What the spreads say that learn from this spread's `closure`.
    fn teaching(&self, closure: &Closure) -> String {
        if closure.is_learned() {
            return closure.condition.message.clone();
        }
        format!(
            "It has no usable node, and a pod of {} in namespace {}, which the same SpreadPolicy \
             covers, waited for one in vain",
            self.layout.target, self.spread.id.namespace
        )
    }
}
