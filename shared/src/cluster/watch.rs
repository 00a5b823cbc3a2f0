//! Watches that notice when they have been cut off, or when the cluster has gone back in time.
//!
//! kube's watcher takes five minutes to miss a silent connection, resumes after a failure although
//! etcd may have been restored meanwhile, and stops at an object that it cannot read.

use std::collections::VecDeque;

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use spread_core::{
    objects::Version,
    timers::{WATCH_PAUSES, WATCH_SILENCE, WATCH_TERM},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Error, Page, Result};
use crate::backoff::Backoff;

/// One step of a watch. It begins with a list, and lists again whenever it has lost its place.
#[derive(Clone, Debug)]
pub enum Event<T> {
    /// It comes as soon as the place is lost, and again after each list that fails.
    ListStarted,
    Applied(T),
    Deleted(T),
    /// Whatever was not applied since the list started no longer exists.
    ListEnded,
}

/// How far a watch has come, and with what. A bookmark has no event.
pub type News<T> = (Version, Option<Event<T>>);

/// One request to watch, which the API server ends after [`WATCH_TERM`].
pub type Term<T> = BoxStream<'static, Result<News<T>>>;

/// The requests that a watch makes.
#[trait_variant::make(Send)]
pub trait Feed<T>: 'static {
    /// The first page, or the one of this token.
    async fn list(&mut self, page: Option<String>) -> Result<Page<T>>;

    /// `None` if the API server is too busy.
    async fn open(&mut self, after: Version) -> Result<Option<Term<T>>>;

    /// Whether the cluster is as far as this version.
    async fn has_reached(&mut self, version: Version) -> Result<bool>;

    /// Gives up the open connections.
    fn reconnect(&mut self) {}
}

/// Watches for ever. It goes on after a failure, with a pause.
pub fn follow<T: Send + 'static>(feed: impl Feed<T>) -> BoxStream<'static, Result<Event<T>>> {
    let watch = Watch {
        feed,
        version: Version::default(),
        heard: Instant::now(),
        backoff: Backoff::new(WATCH_PAUSES),
        events: [Ok(Event::ListStarted)].into(),
    };
    let next = |(mut watch, mut step): (Watch<T, _>, _)| async move {
        loop {
            if let Some(event) = watch.events.pop_front() {
                return Some((event, (watch, step)));
            }
            step = watch.take(step).await.unwrap_or_else(|error| watch.fail(error));
        }
    };
    stream::unfold((watch, Step::List(None)), next).boxed()
}

struct Watch<T, F> {
    feed: F,
    version: Version,
    /// When the API server last showed that we are up to date.
    heard: Instant,
    backoff: Backoff,
    /// Those that have yet to be handed out.
    events: VecDeque<Result<Event<T>>>,
}

enum Step<T> {
    Pause,
    /// With the token of the page.
    List(Option<String>),
    Open,
    Read {
        term: Term<T>,
        opened: Instant,
        after: Version,
    },
}

impl<T, F: Feed<T>> Watch<T, F> {
    async fn take(&mut self, step: Step<T>) -> Result<Step<T>> {
        match step {
            Step::Pause => {
                sleep(self.backoff.pause()).await;
                Ok(Step::List(None))
            }
            Step::List(page) => self.list(page).await,
            Step::Open => self.open().await,
            Step::Read { mut term, opened, after } => {
                if self.read(&mut term).await? {
                    return Ok(Step::Read { term, opened, after });
                }
                self.backoff = Backoff::new(WATCH_PAUSES);
                sleep_until(opened + WATCH_PAUSES.0).await;
                // The API server lets a watch wait for a version that lies ahead of it.
                if self.version == after && !self.feed.has_reached(after).await? {
                    return Err(Error::Unavailable("etcd was restored".into()));
                }
                Ok(Step::Open)
            }
        }
    }

    /// Nothing tells an API server that has restarted from one whose etcd was restored, so every
    /// failure leads to a new list.
    fn fail(&mut self, error: Error) -> Step<T> {
        self.events.extend([Err(error), Ok(Event::ListStarted)]);
        Step::Pause
    }

    async fn list(&mut self, page: Option<String>) -> Result<Step<T>> {
        let page = self.feed.list(page).await?;
        self.events.extend(page.items.into_iter().map(|object| Ok(Event::Applied(object))));
        if page.next.is_some() {
            return Ok(Step::List(page.next));
        }
        (self.version, self.heard) = (page.version, Instant::now());
        self.events.push_back(Ok(Event::ListEnded));
        Ok(Step::Open)
    }

    async fn open(&mut self) -> Result<Step<T>> {
        let (opened, after) = (Instant::now(), self.version);
        match self.feed.open(after).await? {
            Some(term) => Ok(Step::Read { term, opened, after }),
            // A list would only add to the load.
            None if self.heard.elapsed() < WATCH_TERM => {
                sleep(WATCH_PAUSES.0).await;
                Ok(Step::Open)
            }
            None => Err(Error::Unavailable("429 the API server is too busy to watch".into())),
        }
    }

    /// Returns whether the term goes on.
    async fn read(&mut self, term: &mut Term<T>) -> Result<bool> {
        let Ok(news) = timeout(WATCH_SILENCE, term.next()).await else {
            self.feed.reconnect();
            return Err(Error::Unavailable(format!("the watch was silent for {WATCH_SILENCE:?}")));
        };
        self.heard = Instant::now();
        let Some((version, event)) = news.transpose()? else { return Ok(false) };
        self.version = version;
        self.events.extend(event.map(Ok));
        Ok(true)
    }
}
