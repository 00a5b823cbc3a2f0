//! When each object of one kind is due.

use std::{
    collections::BTreeMap,
    ops::RangeBounds,
    time::{Duration, Instant},
};

use futures::channel::mpsc::UnboundedSender;
use kube::runtime::scheduler::ScheduleRequest;
use spread_core::objects::Id;
use spread_shared::{
    backoff::Backoff,
    cluster::{Error, Result},
};
use tokio::task::{self, AbortHandle};

use super::topics::{Subscriptions, Topic};

/// The shortest pause after a conflict. The cache is usually only a moment behind.
const CONFLICT_PAUSE: Duration = Duration::from_millis(50);
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// How often urgent news may cut an object's pause short.
const HURRY_INTERVAL: Duration = Duration::from_secs(2);

pub enum Signal {
    /// The object is new or has changed, and has this UID. Without a UID, it is gone.
    Changed(Id, Option<String>),
    Wake(Id),
    Hurry(Id),
    WakeNamespace(String),
    Announce(Topic),
    WakeAll,
    NodesChanged,
}

/// What a reconcile has asked for, about the next reconcile of its object.
#[derive(Default)]
pub struct Next {
    pub at: Option<Instant>,
    pub pause: Duration,
    pub follows_nodes: bool,
    pub is_unfinished: bool,
    pub topics: Vec<Topic>,
}

/// The time on tokio's clock, which the simulation drives.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// The objects of one kind. An object that is being reconciled is not in the scheduler.
pub struct Schedule {
    entries: BTreeMap<Id, Entry>,
    subscriptions: Subscriptions,
    requests: UnboundedSender<ScheduleRequest<Id>>,
    least_pause: Duration,
}

#[derive(Default)]
struct Entry {
    uid: String,
    task: Option<AbortHandle>,
    news: News,
    paused_until: Option<Instant>,
    follows_nodes: bool,
    hurried: Option<Instant>,
    /// Set while the object's reconciles fail. Not even a watch event cuts these pauses short.
    failures: Option<Backoff>,
    /// Set while the object's reconciles end in a conflict, or leave something unfinished. It spaces
    /// only the reconciles that no watch event asks for.
    repeats: Option<Backoff>,
}

/// What has happened to an object, and is not yet scheduled.
#[derive(Clone, Copy, Default)]
struct News {
    is_woken: bool,
    is_urgent: bool,
    nodes_changed: bool,
}

impl Schedule {
    pub fn new(requests: UnboundedSender<ScheduleRequest<Id>>, least_pause: Duration) -> Self {
        Self {
            entries: BTreeMap::new(),
            subscriptions: Subscriptions::default(),
            requests,
            least_pause,
        }
    }

    /// Spawns a reconcile, unless the object is gone. `spawn` is told whether the last reconcile
    /// failed.
    pub fn start(&mut self, id: &Id, spawn: impl FnOnce(bool) -> AbortHandle) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.task = Some(spawn(entry.failures.is_some()));
        }
    }

    /// Takes a signal. If an object is gone or was replaced by another of its name, this returns it, so
    /// that its state is dropped.
    pub fn take(&mut self, signal: Signal) -> Option<Id> {
        let wake = |news: &mut News| news.is_woken = true;
        match signal {
            Signal::Changed(id, uid) => {
                let is_gone =
                    self.entries.get(&id).is_some_and(|old| Some(&old.uid) != uid.as_ref());
                if is_gone && let Some(Entry { task: Some(task), .. }) = self.entries.remove(&id) {
                    task.abort();
                }
                if is_gone {
                    self.subscriptions.remove(&id).iter().for_each(|topic| self.announce(topic));
                }
                if let Some(uid) = uid {
                    self.entries.entry(id.clone()).or_insert(Entry { uid, ..Entry::default() });
                    self.tell(&id..=&id, wake);
                }
                return is_gone.then_some(id);
            }
            Signal::Wake(id) => self.tell(&id..=&id, wake),
            Signal::Hurry(id) => {
                self.tell(&id..=&id, |news| (news.is_woken, news.is_urgent) = (true, true))
            }
            Signal::WakeNamespace(name) => {
                self.tell(Id::new(&name, "")..Id::new(name + "\0", ""), wake)
            }
            Signal::Announce(topic) => self.announce(&topic),
            Signal::WakeAll => self.tell(.., wake),
            Signal::NodesChanged => self.tell(.., |news| news.nodes_changed = true),
        }
        None
    }

    fn announce(&mut self, topic: &Topic) {
        for id in self.subscriptions.subscribers(topic) {
            self.tell(&id..=&id, |news| news.is_woken = true);
        }
    }

    fn tell(&mut self, ids: impl RangeBounds<Id>, note: impl Fn(&mut News)) {
        for (id, entry) in self.entries.range_mut(ids) {
            note(&mut entry.news);
            if entry.task.is_none() {
                entry.schedule(id, None, &self.requests);
            }
        }
    }

    pub fn is_running(&self, id: &Id) -> bool {
        self.entries.get(id).is_some_and(|entry| entry.task.is_some())
    }

    /// Returns whether the object is still the one that this task reconciled.
    pub fn finish(&mut self, task: task::Id, id: &Id, next: Next, result: Result) -> bool {
        let Some(entry) = self.entries.get_mut(id) else { return false };
        if entry.task.take_if(|ours| ours.id() == task).is_none() {
            return false;
        }
        let (pause, due) = entry.plan(&next, &result, self.least_pause);
        // A new topic may have been announced after the reconcile had read it.
        entry.news.is_woken |= self.subscriptions.replace(id, next.topics);
        (entry.paused_until, entry.follows_nodes) = (Some(now() + pause), next.follows_nodes);
        entry.schedule(id, due, &self.requests);
        true
    }
}

impl Entry {
    /// Returns the pause after a reconcile, and when the next one is due if no watch event comes.
    fn plan(
        &mut self,
        next: &Next,
        result: &Result,
        least_pause: Duration,
    ) -> (Duration, Option<Instant>) {
        match result {
            Ok(()) if next.is_unfinished => {
                self.failures = None;
                let repeat = self.next_repeat();
                (next.pause.max(least_pause), Some(next.at.map_or(repeat, |at| at.min(repeat))))
            }
            Ok(()) => {
                (self.failures, self.repeats) = (None, None);
                (next.pause.max(least_pause), next.at)
            }
            Err(Error::Conflict) => (CONFLICT_PAUSE, Some(self.next_repeat())),
            Err(_) => {
                let bounds = (least_pause, LONGEST_BACKOFF);
                (self.failures.get_or_insert_with(|| Backoff::new(bounds)).pause(), Some(now()))
            }
        }
    }

    fn next_repeat(&mut self) -> Instant {
        let bounds = (CONFLICT_PAUSE, LONGEST_BACKOFF);
        now() + self.repeats.get_or_insert_with(|| Backoff::new(bounds)).pause()
    }

    /// Asks for the next reconcile: at once if there is news, and in any case after the pause.
    fn schedule(
        &mut self,
        id: &Id,
        due: Option<Instant>,
        requests: &UnboundedSender<ScheduleRequest<Id>>,
    ) {
        let (now, News { is_woken, is_urgent, nodes_changed }) = (now(), self.news);
        let may_hurry =
            self.failures.is_none() && self.hurried.is_none_or(|at| at + HURRY_INTERVAL <= now);
        if is_urgent && may_hurry && self.paused_until > Some(now) {
            (self.paused_until, self.hurried) = (None, Some(now));
        }
        let due = if is_woken || (nodes_changed && self.follows_nodes) { Some(now) } else { due };
        if let Some(due) = due {
            let run_at = due.max(self.paused_until.unwrap_or(due)).into();
            drop(requests.unbounded_send(ScheduleRequest { message: id.clone(), run_at }));
        }
        self.news = News::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_back_off_until_a_reconcile_finishes_and_never_delay_a_watch_event() {
        let least_pause = Duration::from_millis(400);
        let unfinished = Next { is_unfinished: true, ..Next::default() };
        for (next, result, pause) in [
            (Next::default(), Err(Error::Conflict), CONFLICT_PAUSE),
            (unfinished, Ok(()), least_pause),
        ] {
            let mut entry = Entry::default();
            let plans = Vec::from_iter((0..20).map(|_| entry.plan(&next, &result, least_pause)));
            assert!(plans.iter().all(|(planned, _)| *planned == pause));
            assert!(plans[19].1 > Some(now() + LONGEST_BACKOFF / 3));

            assert_eq!(entry.plan(&Next::default(), &Ok(()), least_pause).1, None);
            assert!(entry.plan(&next, &result, least_pause).1 <= Some(now() + CONFLICT_PAUSE));
        }
    }
}
