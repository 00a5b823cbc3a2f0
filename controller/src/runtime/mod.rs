//! The one runtime: when each object of each kind is reconciled.
//!
//! The runtime is kube's scheduler with a loop around it. The `Controller` of kube 5.3 would bring a
//! store of whole objects. It also has no pause after a reconcile, which admission needs to get its own
//! write in.

mod schedule;
mod topics;

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures::{
    StreamExt,
    channel::mpsc::{self, UnboundedReceiver, UnboundedSender},
};
use kube::runtime::scheduler::scheduler;
use parking_lot::Mutex;
use spread_core::{clock::Clock, objects::Id};
use spread_shared::cluster::{Error, Result};
use tokio::task::JoinSet;
use tracing::Instrument;

use self::schedule::{Next, Schedule, Signal};

pub use self::{
    schedule::{LONGEST_BACKOFF, now},
    topics::Topic,
};

/// How many objects of one kind are reconciled at once. That bounds memory and requests when every
/// object wakes together.
const CONCURRENT_RECONCILES: usize = 16;

/// What looks after the objects of one kind. No object has two reconciles at once.
pub trait Reconciler: Send + Sync + 'static {
    const KIND: &'static str;
    /// The pause after a reconcile, in which changes gather. It is also the first pause after a
    /// failure.
    const PAUSE: Duration;
    /// What one reconcile leaves for the next. Losing it, as a restart does, only delays something.
    type State: Default + Send;

    fn reconcile(
        &self,
        request: &Request,
        state: &mut Self::State,
    ) -> impl Future<Output = Result> + Send;

    /// Called once an object is gone, or replaced by another of its name.
    fn forget(&self, _id: &Id) {}
}

/// One reconcile of one object. Through it, the reconciler says when the next is due.
pub struct Request {
    pub id: Id,
    /// Whether the last reconcile of this object failed.
    pub is_retry: bool,
    queue: Queue,
    next: Mutex<Next>,
}

impl Request {
    pub fn pause_for(&self, pause: Duration) {
        let mut next = self.next.lock();
        next.pause = next.pause.max(pause);
    }

    /// Asks for another reconcile, because this one could not finish something. The delay doubles for
    /// as long as each reconcile asks again. A watch event still starts a reconcile sooner.
    pub fn requeue_with_backoff(&self) {
        self.next.lock().is_unfinished = true;
    }

    pub fn requeue_on_node_change(&self) {
        self.next.lock().follows_nodes = true;
    }

    /// Asks for another reconcile when one of these topics is [announced](Queue::announce), or when
    /// another object that subscribed to one of them is gone.
    pub fn subscribe(&self, topics: impl IntoIterator<Item = Topic>) {
        self.next.lock().topics.extend(topics);
    }

    /// A function that asks for another reconcile, for work that outlives this reconcile.
    pub fn waker(&self) -> impl Fn() + Clone + Send + Sync + use<> {
        let (queue, id) = (self.queue.clone(), self.id.clone());
        move || queue.wake(&id)
    }
}

impl Clock for Request {
    fn instant(&self) -> Instant {
        now()
    }

    fn requeue_at(&self, at: Instant) {
        let mut next = self.next.lock();
        next.at = Some(next.at.map_or(at, |earlier| earlier.min(at)));
    }
}

/// The way to tell the runtime about the objects of one kind. Until the queue is [served](Self::serve),
/// it drops what it is told.
#[derive(Clone, Default)]
pub struct Queue(Arc<OnceLock<UnboundedSender<Signal>>>);

impl Queue {
    /// Reports an object that is new or has changed. Without a UID, it reports that the object is gone.
    pub fn changed(&self, id: &Id, uid: Option<&str>) {
        self.send(Signal::Changed(id.clone(), uid.map(String::from)));
    }

    /// For a queue that has one entry for each namespace, wakes or adds that entry.
    pub fn wake_for_namespace(&self, namespace: &str) {
        self.changed(&Id::new("", namespace), Some(""));
    }

    pub fn wake(&self, id: &Id) {
        self.send(Signal::Wake(id.clone()));
    }

    /// Wakes an object without waiting for the end of its pause.
    pub fn hurry(&self, id: &Id) {
        self.send(Signal::Hurry(id.clone()));
    }

    pub fn wake_namespace(&self, namespace: &str) {
        self.send(Signal::WakeNamespace(namespace.into()));
    }

    /// Wakes the objects whose last reconcile [subscribed](Request::subscribe) to this topic.
    pub fn announce(&self, topic: Topic) {
        self.send(Signal::Announce(topic));
    }

    pub fn wake_all(&self) {
        self.send(Signal::WakeAll);
    }

    /// Wakes the objects that asked for it with [`Request::requeue_on_node_change`].
    pub fn nodes_changed(&self) {
        self.send(Signal::NodesChanged);
    }

    /// Reconciles whatever is reported from now on, for as long as the result is polled.
    pub fn serve<R: Reconciler>(&self, reconciler: R) -> impl Future<Output = ()> + use<R> {
        let (sender, signals) = mpsc::unbounded();
        self.0.get_or_init(|| sender);
        run(Arc::new(reconciler), self.clone(), signals)
    }

    fn send(&self, signal: Signal) {
        if let Some(signals) = self.0.get() {
            drop(signals.unbounded_send(signal));
        }
    }
}

type Ended<R> = (Request, Box<<R as Reconciler>::State>, Result);

async fn run<R: Reconciler>(
    reconciler: Arc<R>,
    queue: Queue,
    mut signals: UnboundedReceiver<Signal>,
) {
    let (requests, scheduled) = mpsc::unbounded();
    let mut due = pin!(scheduler(scheduled));
    let mut schedule = Schedule::new(requests, R::PAUSE);
    let mut states = HashMap::<Id, Box<R::State>>::new();
    let mut running = JoinSet::<Ended<R>>::new();
    loop {
        let has_room = running.len() < CONCURRENT_RECONCILES;
        let mut ready = due.as_mut().hold_unless(|id| has_room && !schedule.is_running(id));
        tokio::select! {
            biased;
            Some(signal) = signals.next() => {
                if let Some(gone) = schedule.take(signal) {
                    states.remove(&gone);
                    reconciler.forget(&gone);
                }
            }
            Some(ended) = running.join_next_with_id() => {
                if let Ok((task, (request, state, result))) = ended
                    && schedule.finish(task, &request.id, request.next.into_inner(), result)
                {
                    states.insert(request.id, state);
                }
            }
            Some(id) = ready.next() => schedule.start(&id, |is_retry| {
                let (id, queue, next) = (id.clone(), queue.clone(), Mutex::default());
                let state = states.remove(&id).unwrap_or_default();
                let request = Request { id, is_retry, queue, next };
                running.spawn(reconcile(reconciler.clone(), request, state))
            }),
        }
    }
}

async fn reconcile<R: Reconciler>(
    reconciler: Arc<R>,
    request: Request,
    mut state: Box<R::State>,
) -> Ended<R> {
    let span = tracing::info_span!("reconcile", kind = R::KIND, object = %request.id);
    let result = reconciler.reconcile(&request, &mut state).instrument(span).await;
    if let Err(error) = &result
        && *error != Error::Conflict
    {
        tracing::warn!(kind = R::KIND, object = %request.id, %error, "cannot reconcile; retrying");
    }
    (request, state, result)
}
