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

/// After a conflict the cache is a moment behind, and no more.
const CONFLICT_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// How often urgent news may cut an object's pause short.
const HURRY_INTERVAL: Duration = Duration::from_secs(2);

pub enum Signal {
    /// With its UID, unless it is gone.
    Changed(Id, Option<String>),
    Wake(Id),
    Hurry(Id),
    WakeNamespace(String),
    WakeAll,
    NodesChanged,
}

/// What a reconcile asks of the next.
#[derive(Clone, Copy, Default)]
pub struct Next {
    pub at: Option<Instant>,
    pub pause: Duration,
    pub follows_nodes: bool,
}

/// The time on tokio's clock, which the simulation drives.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// The objects of one kind. One that is being reconciled is not in the scheduler.
pub struct Schedule {
    entries: BTreeMap<Id, Entry>,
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
    /// While its reconciles fail.
    backoff: Option<Backoff>,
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
        Self { entries: BTreeMap::new(), requests, least_pause }
    }

    /// Has a reconcile spawned, unless the object is gone. `spawn` is told whether the last failed.
    pub fn start(&mut self, id: &Id, spawn: impl FnOnce(bool) -> AbortHandle) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.task = Some(spawn(entry.backoff.is_some()));
        }
    }

    /// Returns the object whose state is void now, if there is one.
    pub fn take(&mut self, signal: Signal) -> Option<Id> {
        let wake = |news: &mut News| news.is_woken = true;
        match signal {
            Signal::Changed(id, uid) => {
                let is_gone =
                    self.entries.get(&id).is_some_and(|old| Some(&old.uid) != uid.as_ref());
                if is_gone && let Some(Entry { task: Some(task), .. }) = self.entries.remove(&id) {
                    task.abort();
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
            Signal::WakeAll => self.tell(.., wake),
            Signal::NodesChanged => self.tell(.., |news| news.nodes_changed = true),
        }
        None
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
        let bounds = (self.least_pause, LONGEST_BACKOFF);
        let (pause, due) = match result {
            Ok(()) => {
                entry.backoff = None;
                (next.pause.max(self.least_pause), next.at)
            }
            Err(Error::Conflict) => (CONFLICT_PAUSE, Some(now())),
            Err(_) => {
                (entry.backoff.get_or_insert_with(|| Backoff::new(bounds)).pause(), Some(now()))
            }
        };
        (entry.paused_until, entry.follows_nodes) = (Some(now() + pause), next.follows_nodes);
        entry.schedule(id, due, &self.requests);
        true
    }
}

impl Entry {
    /// Asks for the next reconcile: at once if there is news, and in any case after the pause.
    fn schedule(
        &mut self,
        id: &Id,
        due: Option<Instant>,
        requests: &UnboundedSender<ScheduleRequest<Id>>,
    ) {
        let (now, News { is_woken, is_urgent, nodes_changed }) = (now(), self.news);
        let may_hurry =
            self.backoff.is_none() && self.hurried.is_none_or(|at| at + HURRY_INTERVAL <= now);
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
