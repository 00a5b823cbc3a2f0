//! The moves that a status records, what the end of a move changes there, and how a move is described.

use jiff::{SignedDuration, Timestamp};

use super::{
    Ready, RebalancerPhase,
    RebalancerReason::{Evacuating, Moving, WorkloadChanging},
    RebalancerSpec, RebalancerStatus, Surge, SurgeMove, SurgePhase,
};
use crate::{
    api::stored_time,
    drain::Drain,
    event::Event,
    objects::{Workload, scaled},
};

const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(30);
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_hours(6);
/// A surge that fails costs no running pod, so it is tried more often than an eviction.
const LONGEST_SURGE_BACKOFF: SignedDuration = SignedDuration::from_mins(30);
/// The most moves of one Rebalancer at once, which keeps its status small.
pub(super) const MAX_CONCURRENT_MOVES: u64 = 100;

/// The setback of a surge whose hook never passed. Only the hook's author can mend that, so the
/// Rebalancer is not `Ready` during the backoff. The status has no field for the kind of a setback, so
/// `lastSetback` is compared with this text, which must not change.
pub(crate) const DRAIN_TIMED_OUT: &str = "its drain hook timed out";

/// How a move has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending<'a> {
    Moved,
    Withdrawn,
    /// The move did no good, for this reason.
    Setback(&'a str),
}

impl RebalancerStatus {
    pub(crate) fn is_completed(&self) -> bool {
        self.phase == Some(RebalancerPhase::Completed)
    }

    pub fn drains(&self) -> impl Iterator<Item = &Drain> {
        self.drain.iter().chain(&self.more_drains)
    }

    pub(crate) fn take_drains(&mut self) -> Vec<Drain> {
        self.drain.take().into_iter().chain(std::mem::take(&mut self.more_drains)).collect()
    }

    /// Takes the drains of surging pods out of the status, and leaves the other drains.
    pub fn take_surge_drains(&mut self) -> Vec<Drain> {
        let (taken, left) = self.split_drains();
        left.into_iter().for_each(|drain| self.push_drain(drain));
        taken
    }

    /// Takes the drains of pods that are evicted out of the status, and leaves those of surging pods.
    pub fn take_eviction_drains(&mut self) -> Vec<Drain> {
        let (left, taken) = self.split_drains();
        left.into_iter().for_each(|drain| self.push_drain(drain));
        taken
    }

    /// Takes out all drains: first those of surging pods, and then the others.
    fn split_drains(&mut self) -> (Vec<Drain>, Vec<Drain>) {
        self.take_drains().into_iter().partition(|drain| self.is_surging(&drain.uid))
    }

    /// Whether any move under way is an eviction, as opposed to a surge.
    pub fn has_evictions(&self) -> bool {
        self.drains().any(|drain| !self.is_surging(&drain.uid))
    }

    /// The names of the old pods and the replacements of the surge.
    pub fn surge_pods(&self) -> impl Iterator<Item = &String> {
        self.surging().flat_map(|one| one.replacement.iter().chain([&one.pod]))
    }

    /// The `Ready` condition that says what the first move under way is doing.
    pub fn progress(&self) -> Ready {
        let surging = || self.surge.as_ref()?.verdict();
        self.drain.as_ref().map(moving).or_else(surging).unwrap_or_else(settling)
    }

    pub fn push_drain(&mut self, drain: Drain) {
        match self.drain {
            None => self.drain = Some(drain),
            Some(_) => self.more_drains.push(drain),
        }
    }

    /// How many moves are under way.
    pub fn moves(&self) -> usize {
        self.surging().count() + self.drains().filter(|drain| !self.is_surging(&drain.uid)).count()
    }

    pub fn surging(&self) -> impl Iterator<Item = &SurgeMove> {
        self.surge.iter().flat_map(|surge| &surge.moves)
    }

    /// Whether a surge moves the pod with this UID.
    pub(crate) fn is_surging(&self, uid: &str) -> bool {
        self.surging().any(|one| one.uid == uid)
    }

    /// How many moves may start together: one at first, and twice as many after each wave that did good.
    pub fn width(&self, spec: &RebalancerSpec, target: &Workload) -> usize {
        let most = spec.max_moves.as_ref().and_then(|most| scaled(most, target.size)).unwrap_or(1);
        let room = if spec.surges() { target.max_surge } else { u64::MAX };
        let proven = u64::from(self.streak.unwrap_or(0).unsigned_abs());
        most.min(room).min(proven + 1).clamp(1, MAX_CONCURRENT_MOVES) as usize
    }

    /// Forgets the streak and the setbacks. Once the workload is in shape, later moves have nothing to
    /// do with the moves so far.
    pub(crate) fn start_afresh(&mut self) {
        (self.setbacks, self.not_before, self.streak, self.ready_before) = (None, None, None, None);
        (self.last_setback, self.domain_setbacks, self.autoscaled_size) = (None, None, None);
    }

    /// Counts a surge's move that has ended, and that was no evacuation.
    pub(super) fn end_surge(
        &mut self,
        spec: &RebalancerSpec,
        one: &SurgeMove,
        ending: Ending<'_>,
        now: Timestamp,
    ) -> Event {
        match ending {
            _ if one.to_domain.is_none() => {}
            Ending::Moved => self.domain_setbacks = None,
            Ending::Setback(_) if one.is_created && self.not_before.is_none() => {
                self.domain_setbacks = Some(self.domain_setbacks.unwrap_or(0).saturating_add(1))
            }
            Ending::Setback(_) | Ending::Withdrawn => {}
        }
        self.end(spec, &one.describe(), ending, now)
    }

    /// Counts a move that has ended. Several setbacks of one wave count as one.
    pub fn end(
        &mut self,
        spec: &RebalancerSpec,
        what: &str,
        ending: Ending<'_>,
        now: Timestamp,
    ) -> Event {
        let is_backing_off = self.not_before.is_some();
        match ending {
            Ending::Setback(why) => {
                let setbacks =
                    self.setbacks.unwrap_or(0).saturating_add(i32::from(!is_backing_off));
                let longest =
                    if spec.surges() { LONGEST_SURGE_BACKOFF } else { SignedDuration::MAX };
                let pause = backoff(setbacks).min(longest);
                (self.setbacks, self.last_setback, self.streak) =
                    (Some(setbacks), Some(why.into()), None);
                self.not_before = now.checked_add(pause).ok().map(stored_time);
                Event::warning(
                    "MoveFailed",
                    format!("Moving {what} did no good: {why}; backing off for {pause:#}"),
                )
            }
            Ending::Withdrawn => {
                self.streak = None;
                Event::normal("MoveWithdrawn", format!("No longer moving {what}"))
            }
            Ending::Moved => {
                (self.moved, self.remaining) =
                    (self.moved.saturating_add(1), self.remaining.max(1) - 1);
                if !is_backing_off {
                    let streak =
                        spec.max_moves.as_ref().map(|_| self.streak.unwrap_or(0).saturating_add(1));
                    (self.setbacks, self.last_setback, self.streak) = (None, None, streak);
                }
                Event::normal("PodMoved", format!("Moved {what}"))
            }
        }
    }
}

impl Surge {
    /// The `Ready` condition that says what the surge's first move is doing.
    pub fn verdict(&self) -> Option<Ready> {
        let first = self.moves.first()?;
        let doing = match first.phase {
            SurgePhase::TakingBack => "taking that back",
            _ => "waiting for its replacement to be available",
        };
        let more = if self.moves.len() > 1 {
            format!(", and {} more", self.moves.len() - 1)
        } else {
            String::new()
        };
        let reason = if self.moves.iter().any(|one| one.evacuates) { Evacuating } else { Moving };
        Some(Ready::yes(reason, format!("{}: {doing}{more}", first.describe())))
    }
}

impl SurgeMove {
    pub fn describe(&self) -> String {
        match self.domain() {
            Some(domain) => format!("{} within {} to {domain}", self.pod, self.to),
            None => route(&self.pod, self.from.as_deref(), &self.to),
        }
    }

    /// The domain that the move is to bring a pod to. If the move has become an evacuation, any will do.
    pub(super) fn domain(&self) -> Option<&str> {
        self.to_domain.as_deref().filter(|_| !self.evacuates)
    }

    /// How a move has ended that did not remove its pod.
    pub fn outcome(&self) -> Ending<'_> {
        self.failure.as_deref().map_or(Ending::Withdrawn, Ending::Setback)
    }
}

pub fn describe(Drain { pod, from, to, .. }: &Drain) -> String {
    route(pod, from.as_deref(), to.as_deref().unwrap_or_default())
}

fn route(pod: &str, from: Option<&str>, to: &str) -> String {
    let from = from.unwrap_or("no subset");
    if to.is_empty() { format!("{pod} from {from}") } else { format!("{pod} from {from} to {to}") }
}

pub fn settling() -> Ready {
    Ready::yes(WorkloadChanging, "Waiting for the workload to settle")
}

pub fn moving(drain: &Drain) -> Ready {
    let waits_for =
        drain.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
    Ready::yes(Moving, format!("{}: {:?}{waits_for}", describe(drain), drain.phase))
}

/// The pause after this many moves in a row that did no good.
///
/// The count is stored in the status, so that the pause survives a restart. backon 1 offers only
/// iterators that keep their own count, and would bring tokio into this crate.
pub(super) fn backoff(setbacks: i32) -> SignedDuration {
    (FIRST_BACKOFF * (1 << (setbacks.clamp(1, 16) - 1))).min(LONGEST_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setbacks_double_the_pause_up_to_a_limit() {
        assert_eq!(
            [1, 2, 3, 99].map(|setbacks| backoff(setbacks).as_secs()),
            [30, 60, 120, 21_600]
        );
    }
}
