//! Connecting, and the requests that work on any resource.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use jiff::Timestamp;
use kube::{
    api::{GetParams, ListParams},
    core::Request,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use spread_core::timers::REQUEST_TIMEOUT;

use super::{
    Error, Query, Result, Write,
    connection::Connections,
    kinds::Catalog,
    page::{PAGE, Page},
};

/// A cluster: its API server, read into our own small types, and its wall clock.
///
/// A read is of the present state, and not of a cache, unless its name says otherwise.
#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    /// `None` if the caller made the connection.
    connections: Option<Arc<Connections>>,
    clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    may_write: Arc<dyn Fn() -> bool + Send + Sync>,
    pub(super) catalog: Arc<Catalog>,
    /// How often a watch has found that the cluster went back in time.
    pub(super) rewinds: Arc<AtomicU64>,
}

pub(super) type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

impl From<kube::Client> for Client {
    fn from(kube: kube::Client) -> Self {
        Self {
            kube,
            connections: None,
            clock: Arc::new(Timestamp::now),
            may_write: Arc::new(|| true),
            catalog: Arc::default(),
            rewinds: Arc::default(),
        }
    }
}

impl Client {
    /// Connects with `KUBECONFIG`, or else with the pod's service account.
    pub async fn connect() -> Result<Self, kube::Error> {
        Self::connect_with_patience(REQUEST_TIMEOUT).await
    }

    /// The same, giving up on an answer that has not begun within `patience`.
    pub async fn connect_with_patience(patience: Duration) -> Result<Self, kube::Error> {
        let mut config = kube::Config::infer().await.map_err(kube::Error::InferConfig)?;
        // Callers retry, within their own deadlines.
        config.default_retry = false;
        let connections = Connections::new(config, patience)?;
        Ok(Self { connections: Some(connections.clone()), ..connections.client().into() })
    }

    /// The same cluster with another wall clock.
    pub fn with_clock(self, clock: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    /// The same cluster for a leader, whose writes are refused once it no longer leads.
    pub fn while_leading(self, is_leader: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { may_write: Arc::new(is_leader), ..self }
    }

    /// Fails for a former leader. Its caches may be older than those of the present leader.
    pub fn check_leadership(&self) -> Result {
        if (self.may_write)() { Ok(()) } else { Err(Error::Refused("no longer the leader".into())) }
    }

    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Makes new connections from now on.
    pub(super) fn reconnect(&self) {
        self.connections.iter().for_each(|connections| connections.renew());
    }

    pub fn kube(&self) -> &kube::Client {
        &self.kube
    }

    /// Our own namespace: `POD_NAMESPACE`, or else that of the kubeconfig or service account.
    pub fn namespace(&self) -> String {
        std::env::var("POD_NAMESPACE").unwrap_or_else(|_| self.kube.default_namespace().into())
    }

    pub async fn get<T: DeserializeOwned>(&self, query: &Query) -> Result<Option<T>> {
        let get = if query.is_metadata { Request::get_metadata } else { Request::get };
        let request = get(&query.request(), &query.id.name, &GetParams::default());
        Error::optional(self.send(request).await)
    }

    pub async fn list<T: DeserializeOwned>(&self, query: &Query) -> Result<Vec<T>> {
        Ok(self.list_with_version(query).await?.items)
    }

    pub async fn list_with_version<T: DeserializeOwned>(&self, query: &Query) -> Result<Page<T>> {
        let mut all = self.page(query, PAGE, None).await?;
        while let Some(token) = all.next.take() {
            let page = self.page(query, PAGE, Some(token)).await?;
            all.items.extend(page.items);
            all.next = page.next;
        }
        Ok(all)
    }

    /// Whether a query selects any object in the API server's own cache, which may be a moment behind.
    /// With some versions of etcd, any other list makes the API server decode the whole namespace.
    pub async fn has_any_cached(&self, query: &Query) -> Result<bool> {
        let request = query.request().list_metadata(&query.params().match_any());
        Ok(!Page::<IgnoredAny>::parse(&self.text(request).await?)?.items.is_empty())
    }

    /// Changes the object that the query names, and returns the API server's answer.
    pub async fn write<T: DeserializeOwned>(&self, query: &Query, write: Write) -> Result<T> {
        self.check_leadership()?;
        self.send(write.request(query)).await
    }

    pub(super) async fn page<T: DeserializeOwned>(
        &self,
        query: &Query,
        limit: u32,
        continue_token: Option<String>,
    ) -> Result<Page<T>> {
        let params = ListParams { continue_token, ..query.params().limit(limit) };
        let list = if query.is_metadata { Request::list_metadata } else { Request::list };
        Page::parse(&self.text(list(&query.request(), &params)).await?)
    }

    pub(super) async fn send<T: DeserializeOwned>(&self, request: Built) -> Result<T> {
        serde_json::from_str(&self.text(request).await?).map_err(Error::unreadable)
    }

    async fn text(&self, request: Built) -> Result<String> {
        let request = request.map_err(|error| Error::Refused(error.to_string()))?;
        // An answer can also stall half way. One that never begins is the connections' to report.
        let whole = REQUEST_TIMEOUT + Duration::from_millis(100);
        let text = tokio::time::timeout(whole, self.kube.request_text(request)).await;
        Ok(text.map_err(|_| Error::Unavailable("timed out".into()))??)
    }
}
