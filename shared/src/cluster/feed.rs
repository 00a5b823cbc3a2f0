//! The lists and watches of a real API server.

use std::{future::ready, sync::atomic::Ordering};

use futures::{AsyncBufReadExt, Stream, StreamExt};
use kube::{
    api::{ListParams, WatchParams},
    core::{ApiResource, Request, Status},
    runtime::watcher,
};
use serde::{Deserialize, de::IgnoredAny};
use spread_core::{
    objects::{Id, Object, Version},
    timers::WATCH_TERM,
};

use super::{
    Client, Error, Event, Query, Result,
    page::{PAGE, Page, Unreadable},
    watch::{Feed, News, Term, follow},
};

impl Client {
    /// Watches a resource in all namespaces, for ever. Failures are logged and retried.
    pub fn watch<T: Object>(
        &self,
        resource: &ApiResource,
    ) -> impl Stream<Item = Event<T>> + Send + use<T> {
        self.follow(&Query::new(resource.clone(), ""))
    }

    /// Watches one object, which need not exist. Without a namespace, all that have its name.
    pub fn watch_one<T: Object>(
        &self,
        resource: &ApiResource,
        id: &Id,
    ) -> impl Stream<Item = Event<T>> + Send + use<T> {
        self.follow(&Query::new(resource.clone(), &id.namespace).named(&id.name))
    }

    /// Watches one namespace or, if it is empty, all. It goes on after a failure, with a pause.
    /// Only the selectors of `config` count.
    pub fn try_watch<T: Object>(
        &self,
        resource: &ApiResource,
        namespace: &str,
        config: watcher::Config,
    ) -> impl Stream<Item = Result<Event<T>>> + Send + use<T> {
        let query = Query::new(resource.clone(), namespace);
        let query = query.labelled(config.label_selector.unwrap_or_default());
        follow(self.feed(query.with_fields(config.field_selector.unwrap_or_default())))
    }

    /// Watches what a query selects, for ever. Failures are logged and retried.
    pub fn follow<T: Object>(&self, query: &Query) -> impl Stream<Item = Event<T>> + Send + use<T> {
        let kind = query.resource.kind.clone();
        let log = move |error: &Error| tracing::warn!(%kind, %error, "watch failed; retrying");
        follow(self.feed(query.clone())).filter_map(move |one| ready(one.inspect_err(&log).ok()))
    }

    fn feed(&self, query: Query) -> Resource {
        Resource { client: self.clone(), query, rewinds: 0 }
    }
}

struct Resource {
    client: Client,
    query: Query,
    /// How often the client had found the cluster rewound when we listed.
    rewinds: u64,
}

impl<T: Object> Feed<T> for Resource {
    async fn list(&mut self, continue_token: Option<String>) -> Result<Page<T>> {
        if continue_token.is_none() {
            self.rewinds = self.client.rewinds.load(Ordering::Relaxed);
        }
        self.client.page(&self.query, PAGE, continue_token).await
    }

    async fn open(&mut self, after: Version) -> Result<Option<Term<T>>> {
        if self.client.rewinds.load(Ordering::Relaxed) != self.rewinds {
            return Err(Error::Unavailable("etcd was restored".into()));
        }
        let ListParams { label_selector, field_selector, .. } = self.query.params();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() };
        let params = params.timeout(WATCH_TERM.as_secs() as u32);
        let watch = if self.query.is_metadata { Request::watch_metadata } else { Request::watch };
        let request = watch(&self.query.request(), &params, &after.to_string());
        let request = request.map_err(|error| Error::Refused(error.to_string()))?;
        let read = |line: std::io::Result<String>| news(&line.map_err(kube::Error::ReadEvents)?);
        match self.client.kube().request_stream(request).await {
            Ok(body) => Ok(Some(body.lines().map(read).boxed())),
            Err(kube::Error::Api(status)) if status.code == 429 => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn has_reached(&mut self, version: Version) -> Result<bool> {
        // The version is etcd's, so one watch can ask on behalf of all.
        if self.query.resource != Client::spread_resource() {
            return Ok(true);
        }
        let query = self.query.clone().metadata();
        let is_rewound = self.client.page::<IgnoredAny>(&query, 1, None).await?.version < version;
        self.client.rewinds.fetch_add(is_rewound.into(), Ordering::Relaxed);
        Ok(!is_rewound)
    }

    fn reconnect(&mut self) {
        self.client.reconnect();
    }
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

fn news<T: Object>(line: &str) -> Result<News<T>> {
    match serde_json::from_str::<Line<T>>(line) {
        Ok(Line { type_: Type::Added | Type::Modified, object }) => {
            Ok((object.version(), Some(Event::Applied(object))))
        }
        Ok(Line { type_: Type::Deleted, object }) => {
            Ok((object.version(), Some(Event::Deleted(object))))
        }
        other => Ok((version_in(line, other.err())?, None)),
    }
}

/// Of a line without an object that we can read.
fn version_in(line: &str, error: Option<serde_json::Error>) -> Result<Version> {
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
    Ok(object.version())
}
