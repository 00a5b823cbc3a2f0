//! Watches that notice when they have been cut off, or when the cluster has gone back in time.
//!
//! kube's watcher takes five minutes to miss a silent connection, resumes after a failure although
//! etcd may have been restored meanwhile, and stops at an object that it cannot read.

use std::{collections::VecDeque, sync::atomic::Ordering, time::Duration};

use futures::{
    AsyncBufReadExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use kube::{
    api::{ListParams, WatchParams},
    core::{ApiResource, Request, Status},
    runtime::watcher,
};
use serde::{Deserialize, de::IgnoredAny};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Client, Error,
    page::{PAGE, Unreadable},
    request,
};
use crate::{
    objects::{Id, Object, Version},
    timers::{WATCH_PAUSES, WATCH_SILENCE, WATCH_TERM},
};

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

impl Client {
    /// Watches a resource in all namespaces, for ever. Failures are logged and retried.
    pub fn watch<T: Object>(
        &self,
        resource: &ApiResource,
    ) -> impl Stream<Item = Event<T>> + Send + use<T> {
        logged(resource, self.try_watch(resource, "", watcher::Config::default()))
    }

    /// Watches one object, which need not exist. Without a namespace, all that have its name.
    pub fn watch_one<T: Object>(
        &self,
        resource: &ApiResource,
        id: &Id,
    ) -> impl Stream<Item = Event<T>> + Send + use<T> {
        let by_name = watcher::Config::default().fields(&format!("metadata.name={}", id.name));
        logged(resource, self.try_watch(resource, &id.namespace, by_name))
    }

    /// Watches one namespace or, if it is empty, all. It goes on after a failure, with a pause.
    /// Only the selectors of `config` count.
    pub fn try_watch<T: Object>(
        &self,
        resource: &ApiResource,
        namespace: &str,
        config: watcher::Config,
    ) -> impl Stream<Item = Result<Event<T>, Error>> + Send + use<T> {
        let watch = Watch {
            client: self.clone(),
            request: request(resource, namespace),
            scope: ListParams {
                label_selector: config.label_selector,
                field_selector: config.field_selector,
                ..ListParams::default()
            },
            // The version is etcd's, so one watch can ask on behalf of all.
            checks_version: *resource == Self::spread_resource(),
            version: Version::default(),
            rewinds: 0,
            heard: Instant::now(),
            pause: Duration::ZERO,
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
        stream::unfold((watch, Step::Begin), next).boxed()
    }
}

fn logged<T, S: Stream<Item = Result<Event<T>, Error>>>(
    resource: &ApiResource,
    events: S,
) -> impl Stream<Item = Event<T>> + use<T, S> {
    let kind = resource.kind.clone();
    events.filter_map(move |event| {
        std::future::ready(
            event.inspect_err(|error| tracing::warn!(%kind, %error, "watch failed; retrying")).ok(),
        )
    })
}

struct Watch<T> {
    client: Client,
    request: Request,
    scope: ListParams,
    /// Whether to ask, after a term without news, if the cluster is still as far as we are.
    checks_version: bool,
    version: Version,
    /// How often the client had found the cluster rewound when we listed.
    rewinds: u64,
    /// When the API server last showed that we are up to date.
    heard: Instant,
    pause: Duration,
    /// Those that have yet to be handed out.
    events: VecDeque<Result<Event<T>, Error>>,
}

enum Step {
    Begin,
    /// With the token of the page.
    List(Option<String>),
    Open,
    Read(Term),
}

/// One request to watch.
struct Term {
    lines: BoxStream<'static, std::io::Result<String>>,
    opened: Instant,
    from: Version,
}

#[derive(Deserialize)]
struct Line<T> {
    #[serde(rename = "type")]
    type_: Type,
    object: T,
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
    async fn take(&mut self, step: Step) -> Result<Step, Error> {
        match step {
            Step::Begin => {
                sleep(self.pause).await;
                self.rewinds = self.client.rewinds.load(Ordering::Relaxed);
                Ok(Step::List(None))
            }
            Step::List(page) => self.list(page).await,
            Step::Open => self.open().await,
            Step::Read(term) => self.read(term).await,
        }
    }

    /// Nothing tells an API server that has restarted from one whose etcd was restored, so every
    /// failure leads to a new list.
    fn fail(&mut self, error: Error) -> Step {
        self.pause = (self.pause * 2).clamp(WATCH_PAUSES.0, WATCH_PAUSES.1);
        self.events.extend([Err(error), Ok(Event::ListStarted)]);
        Step::Begin
    }

    async fn list(&mut self, continue_token: Option<String>) -> Result<Step, Error> {
        let params = ListParams { continue_token, ..self.scope.clone().limit(PAGE) };
        let page = self.client.page(self.request.list(&params)).await?;
        self.events.extend(page.items.into_iter().map(|object| Ok(Event::Applied(object))));
        if page.next.is_some() {
            return Ok(Step::List(page.next));
        }
        (self.version, self.heard) = (page.version, Instant::now());
        self.events.push_back(Ok(Event::ListEnded));
        Ok(Step::Open)
    }

    async fn open(&mut self) -> Result<Step, Error> {
        if self.client.rewinds.load(Ordering::Relaxed) != self.rewinds {
            return Err(Error::Unavailable("etcd was restored".into()));
        }
        let params = WatchParams {
            label_selector: self.scope.label_selector.clone(),
            field_selector: self.scope.field_selector.clone(),
            ..WatchParams::default().timeout(WATCH_TERM.as_secs() as u32)
        };
        let request = self.request.watch(&params, &self.version.to_string());
        let request = request.map_err(|error| Error::Refused(error.to_string()))?;
        let opened = Instant::now();
        match self.client.kube().request_stream(request).await {
            Ok(body) => {
                Ok(Step::Read(Term { lines: body.lines().boxed(), opened, from: self.version }))
            }
            // A list would only add to the load.
            Err(kube::Error::Api(status))
                if status.code == 429 && self.heard.elapsed() < WATCH_TERM =>
            {
                sleep(WATCH_PAUSES.0).await;
                Ok(Step::Open)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn read(&mut self, mut term: Term) -> Result<Step, Error> {
        let Ok(line) = timeout(WATCH_SILENCE, term.lines.next()).await else {
            self.client.reconnect();
            return Err(Error::Unavailable(format!("the watch was silent for {WATCH_SILENCE:?}")));
        };
        self.heard = Instant::now();
        if let Some(line) = line {
            self.note(&line.map_err(kube::Error::ReadEvents)?)?;
            return Ok(Step::Read(term));
        }
        self.pause = Duration::ZERO;
        sleep_until(term.opened + WATCH_PAUSES.0).await;
        if self.checks_version && self.version == term.from {
            self.check_version().await?;
        }
        Ok(Step::Open)
    }

    fn note(&mut self, line: &str) -> Result<(), Error> {
        let (object, event): (T, fn(T) -> Event<T>) = match serde_json::from_str(line) {
            Ok(Line { type_: Type::Added | Type::Modified, object }) => (object, Event::Applied),
            Ok(Line { type_: Type::Deleted, object }) => (object, Event::Deleted),
            other => return self.note_other(line, other.err()),
        };
        self.version = object.version();
        self.events.push_back(Ok(event(object)));
        Ok(())
    }

    /// A line without an object that we can read.
    fn note_other(&mut self, line: &str, error: Option<serde_json::Error>) -> Result<(), Error> {
        let Line::<Unreadable> { type_, object } =
            serde_json::from_str(line).map_err(Error::unreadable)?;
        match (type_, error) {
            (Type::Error, _) => {
                let Line::<Status> { object, .. } =
                    serde_json::from_str(line).map_err(Error::unreadable)?;
                return Err(Error::Unavailable(format!("{} {}", object.code, object.message)));
            }
            (Type::Bookmark, _) | (_, None) => {}
            (_, Some(error)) => object.report(&error),
        }
        self.version = object.version();
        Ok(())
    }

    /// The API server lets a watch wait for a version that lies ahead of it, without a word.
    async fn check_version(&mut self) -> Result<(), Error> {
        let one = self.request.list_metadata(&self.scope.clone().limit(1));
        if self.client.page::<IgnoredAny>(one).await?.version < self.version {
            self.client.rewinds.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }
}
