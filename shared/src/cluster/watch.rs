//! Watches that notice when they have been cut off, or when the cluster has gone back in time.
//!
//! The watcher of kube 5.3 resumes from its last version after a silence or a failure, and does not
//! report the silence. The webhook must know when its cache may be stale, and must list again in case
//! etcd was restored meanwhile. That watcher also fails a whole list for one unreadable object.

use std::{collections::VecDeque, future::ready, sync::atomic::Ordering};

use futures::{
    AsyncBufReadExt, StreamExt,
    stream::{self, BoxStream},
};
use kube::{
    api::{ListParams, WatchParams},
    core::{Request, Status},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use spread_core::{
    objects::{Object, Version},
    timers::{WATCH_PAUSES, WATCH_SILENCE, WATCH_TERM},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Client, Error, Query, Result,
    page::{self, PAGE},
};
use crate::backoff::Backoff;

/// One step of a watch. A watch begins with a list, and lists again whenever it has lost its place.
#[derive(Clone, Debug)]
pub enum Event<T> {
    /// This comes as soon as the place is lost, and again after each list that fails.
    ListStarted,
    Applied(T),
    Deleted(T),
    /// Whatever was not applied since the list started no longer exists.
    ListEnded,
}

impl Client {
    /// Watches what a query selects, for ever. Failures are logged and retried.
    pub fn watch<T: Object>(&self, query: &Query) -> BoxStream<'static, Event<T>> {
        let kind = query.resource.kind.clone();
        let log = move |error: &Error| tracing::warn!(%kind, %error, "watch failed; retrying");
        self.try_watch(query).filter_map(move |event| ready(event.inspect_err(&log).ok())).boxed()
    }

    /// The same, but it yields each failure before it goes on.
    pub fn try_watch<T: Object>(&self, query: &Query) -> BoxStream<'static, Result<Event<T>>> {
        let watch = Watch {
            client: self.clone(),
            query: query.clone(),
            rewinds: 0,
            version: Version::default(),
            heard: Instant::now(),
            backoff: Backoff::new(WATCH_PAUSES),
            events: [Ok(Event::ListStarted)].into(),
        };
        let next = |(mut watch, mut step): (Watch<T>, Step)| async move {
            loop {
                if let Some(event) = watch.events.pop_front() {
                    return Some((event, (watch, step)));
                }
                step = watch.take(step).await.unwrap_or_else(|error| watch.fail(error));
            }
        };
        stream::unfold((watch, Step::List { page: None }), next).boxed()
    }
}

struct Watch<T> {
    client: Client,
    query: Query,
    /// How often the client had found the cluster rewound when we last listed.
    rewinds: u64,
    version: Version,
    /// When the API server last showed that we are up to date.
    heard: Instant,
    backoff: Backoff,
    /// The events that have yet to be handed out.
    events: VecDeque<Result<Event<T>>>,
}

/// The body of one request to watch, which the API server ends after [`WATCH_TERM`].
type Lines = BoxStream<'static, std::io::Result<String>>;

enum Step {
    Pause,
    List { page: Option<String> },
    Open,
    Read { lines: Lines, opened: Instant, after: Version },
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(rename = "type")]
    type_: Type,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Type {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl<T: Object> Watch<T> {
    async fn take(&mut self, step: Step) -> Result<Step> {
        match step {
            Step::Pause => {
                sleep(self.backoff.pause()).await;
                Ok(Step::List { page: None })
            }
            Step::List { page } => self.list(page).await,
            Step::Open => self.open().await,
            Step::Read { mut lines, opened, after } => {
                if let Some(line) = self.next_line(&mut lines).await? {
                    self.read(&line)?;
                    return Ok(Step::Read { lines, opened, after });
                }
                self.backoff = Backoff::new(WATCH_PAUSES);
                sleep_until(opened + WATCH_PAUSES.0).await;
                if self.version == after {
                    self.check_for_rewind().await?;
                }
                Ok(Step::Open)
            }
        }
    }

    /// Nothing tells an API server that has restarted from one whose etcd was restored, so every
    /// failure leads to a new list.
    fn fail(&mut self, error: Error) -> Step {
        self.events.extend([Err(error), Ok(Event::ListStarted)]);
        Step::Pause
    }

    async fn list(&mut self, token: Option<String>) -> Result<Step> {
        if token.is_none() {
            self.rewinds = self.client.rewinds.load(Ordering::Relaxed);
        }
        let page = self.client.page(&self.query, PAGE, token).await?;
        self.events.extend(page.items.into_iter().map(|object| Ok(Event::Applied(object))));
        if page.next.is_some() {
            return Ok(Step::List { page: page.next });
        }
        (self.version, self.heard) = (page.version, Instant::now());
        self.events.push_back(Ok(Event::ListEnded));
        Ok(Step::Open)
    }

    async fn open(&mut self) -> Result<Step> {
        if self.client.rewinds.load(Ordering::Relaxed) != self.rewinds {
            return Err(Error::Unavailable("etcd was restored".into()));
        }
        let (opened, after) = (Instant::now(), self.version);
        let ListParams { label_selector, field_selector, .. } = self.query.params();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() };
        let params = params.timeout(WATCH_TERM.as_secs() as u32);
        let watch = if self.query.is_metadata { Request::watch_metadata } else { Request::watch };
        let request = watch(&self.query.request(), &params, &after.to_string());
        let request = request.map_err(|error| Error::Refused(error.to_string()))?;
        match self.client.kube().request_stream(request).await {
            Ok(body) => Ok(Step::Read { lines: body.lines().boxed(), opened, after }),
            // The API server is too busy, and a list would only add to its load.
            Err(kube::Error::Api(status))
                if status.code == 429 && self.heard.elapsed() < WATCH_TERM =>
            {
                sleep(WATCH_PAUSES.0).await;
                Ok(Step::Open)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns `None` when the API server ends the request.
    async fn next_line(&mut self, lines: &mut Lines) -> Result<Option<String>> {
        let Ok(line) = timeout(WATCH_SILENCE, lines.next()).await else {
            self.client.reconnect();
            return Err(Error::Unavailable(format!("the watch was silent for {WATCH_SILENCE:?}")));
        };
        self.heard = Instant::now();
        Ok(line.transpose().map_err(kube::Error::ReadEvents)?)
    }

    fn read(&mut self, line: &str) -> Result {
        let Line { type_, object } = serde_json::from_str(line).map_err(Error::unreadable)?;
        let event = match type_ {
            Type::Added | Type::Modified => page::read_or_log(object).map(Event::<T>::Applied),
            Type::Deleted => page::read_or_log(object).map(Event::Deleted),
            Type::Bookmark => None,
            Type::Error => {
                let status: Status =
                    serde_json::from_str(object.get()).map_err(Error::unreadable)?;
                return Err(Error::Unavailable(format!("{} {}", status.code, status.message)));
            }
        };
        self.version = match &event {
            Some(Event::Applied(object) | Event::Deleted(object)) => object.version(),
            _ => page::version_of(object)?,
        };
        self.events.extend(event.map(Ok));
        Ok(())
    }

    /// After a restore of etcd the API server lets a watch wait, in silence, for a version that now
    /// lies in the future. The version is etcd's, so the watch of spreads asks on behalf of all.
    async fn check_for_rewind(&mut self) -> Result {
        if self.query.resource != Query::spreads("").resource {
            return Ok(());
        }
        let query = self.query.clone().metadata();
        if self.client.page::<IgnoredAny>(&query, 1, None).await?.version < self.version {
            self.client.rewinds.fetch_add(1, Ordering::Relaxed);
            return Err(Error::Unavailable("etcd was restored".into()));
        }
        Ok(())
    }
}
