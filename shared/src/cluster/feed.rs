//! The lists and watches of a real API server.

use std::sync::atomic::Ordering;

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
    Client, Error, Event,
    page::{PAGE, Page, Unreadable},
    request,
    watch::{Feed, News, Term, follow},
};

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
        follow(self.feed(resource, namespace, config))
    }

    /// As [`watch`](Self::watch), but the objects have only their metadata.
    pub fn watch_metadata<T: Object>(
        &self,
        resource: &ApiResource,
    ) -> impl Stream<Item = Event<T>> + Send + use<T> {
        let feed = self.feed(resource, "", watcher::Config::default());
        logged(resource, follow(Resource { is_metadata: true, ..feed }))
    }

    fn feed(&self, resource: &ApiResource, namespace: &str, config: watcher::Config) -> Resource {
        Resource {
            is_metadata: false,
            client: self.clone(),
            request: request(resource, namespace),
            scope: ListParams {
                label_selector: config.label_selector,
                field_selector: config.field_selector,
                ..ListParams::default()
            },
            // The version is etcd's, so one watch can ask on behalf of all.
            checks_version: *resource == Self::spread_resource(),
            rewinds: 0,
        }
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

struct Resource {
    client: Client,
    request: Request,
    scope: ListParams,
    is_metadata: bool,
    checks_version: bool,
    /// How often the client had found the cluster rewound when we listed.
    rewinds: u64,
}

impl<T: Object> Feed<T> for Resource {
    async fn list(&mut self, continue_token: Option<String>) -> Result<Page<T>, Error> {
        if continue_token.is_none() {
            self.rewinds = self.client.rewinds.load(Ordering::Relaxed);
        }
        let params = ListParams { continue_token, ..self.scope.clone().limit(PAGE) };
        let list = if self.is_metadata { Request::list_metadata } else { Request::list };
        self.client.page(list(&self.request, &params)).await
    }

    async fn open(&mut self, after: Version) -> Result<Option<Term<T>>, Error> {
        if self.client.rewinds.load(Ordering::Relaxed) != self.rewinds {
            return Err(Error::Unavailable("etcd was restored".into()));
        }
        let params = WatchParams {
            label_selector: self.scope.label_selector.clone(),
            field_selector: self.scope.field_selector.clone(),
            ..WatchParams::default().timeout(WATCH_TERM.as_secs() as u32)
        };
        let watch = if self.is_metadata { Request::watch_metadata } else { Request::watch };
        let request = watch(&self.request, &params, &after.to_string());
        let request = request.map_err(|error| Error::Refused(error.to_string()))?;
        let read = |line: std::io::Result<String>| news(&line.map_err(kube::Error::ReadEvents)?);
        match self.client.kube().request_stream(request).await {
            Ok(body) => Ok(Some(body.lines().map(read).boxed())),
            Err(kube::Error::Api(status)) if status.code == 429 => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn has_reached(&mut self, version: Version) -> Result<bool, Error> {
        if !self.checks_version {
            return Ok(true);
        }
        let one = self.request.list_metadata(&self.scope.clone().limit(1));
        let is_rewound = self.client.page::<IgnoredAny>(one).await?.version < version;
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

fn news<T: Object>(line: &str) -> Result<News<T>, Error> {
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
fn version_in(line: &str, error: Option<serde_json::Error>) -> Result<Version, Error> {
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
