//! Reaching the cluster as kubectl would.
//!
//! kube parses and merges kubeconfig files, reads certificates, and speaks TLS and the proxy
//! protocols. The modules here cover only the cases in which kube 5.3 behaves differently from
//! kubectl, and each says what the difference is.

mod credentials;
mod flags;
mod kubeconfig;
mod proxy;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use http::{Request, Response, StatusCode};
use jiff::Timestamp;
use kube::client::Body;
use spread_shared::cluster::Client;
use tokio::{sync::Mutex, time::timeout};

pub use flags::Scope;

/// Sends requests, and opens a new [`Session`] when the credentials expire or the server rejects them.
struct Connection {
    scope: Scope,
    session: Mutex<Session>,
}

/// A client that is valid for as long as its credentials are. `status --watch` may go through
/// several sessions.
struct Session {
    client: kube::Client,
    renew_at: Option<Timestamp>,
    /// The server and any proxy, as text for error messages.
    route: String,
}

impl Scope {
    /// Returns the client and the namespace to look in. The namespace is empty for
    /// `all_namespaces`.
    pub async fn connect(&self, all_namespaces: bool) -> anyhow::Result<(Client, String)> {
        let session = Session::open(self)?;
        let namespace = self.namespace.as_deref().filter(|name| !name.is_empty());
        let namespace = namespace.unwrap_or(session.client.default_namespace()).to_owned();
        let connection = Arc::new(Connection { scope: self.clone(), session: Mutex::new(session) });
        let service = tower::service_fn(move |request| {
            let connection = connection.clone();
            async move { connection.send(request).await.map_err(|why| format!("{why:#}")) }
        });
        let client = kube::Client::new(service, &namespace).into();
        Ok((client, if all_namespaces { String::new() } else { namespace }))
    }
}

impl Session {
    fn open(scope: &Scope) -> anyhow::Result<Self> {
        let mut config = kubeconfig::load(scope)?;
        let renew_at = credentials::resolve(scope, &mut config.auth_info)?;
        let mut route = config.cluster_url.to_string();
        if let Some(proxy) = config.proxy_url.as_ref().and_then(|url| url.host()) {
            route += &format!(" through the proxy {proxy}");
        }
        let client = config.try_into().context("cannot use the kubeconfig's credentials")?;
        Ok(Self { client, renew_at, route })
    }
}

impl Connection {
    async fn send(&self, request: Request<Body>) -> anyhow::Result<Response<Body>> {
        let Self { scope, session } = self;
        let (client, route) = {
            let mut session = session.lock().await;
            if session.renew_at.is_some_and(|time| time <= Timestamp::now()) {
                *session = Session::open(scope)?;
            }
            (session.client.clone(), session.route.clone())
        };
        // The timeouts of kube 5.3 are for a socket, and would end a quiet watch. This timeout is for the start of an answer.
        let limit = scope.request_timeout.filter(|time| !time.is_zero()).unwrap_or(Duration::MAX);
        let response = timeout(limit, client.send(request)).await;
        let response = response.context("--request-timeout has passed")?.map_err(|error| {
            anyhow!("cannot reach {route}: {}", anyhow::Error::from(error).root_cause())
        })?;
        if response.status() == StatusCode::UNAUTHORIZED {
            session.lock().await.renew_at = Some(Timestamp::MIN);
        }
        Ok(response)
    }
}
