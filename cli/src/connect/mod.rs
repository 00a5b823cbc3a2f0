//! Reaching the cluster as kubectl would.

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

/// A connection, which lasts as long as its credentials. `status --watch` outlives several.
struct Session {
    client: kube::Client,
    renew_at: Option<Timestamp>,
    /// The server and any proxy, for errors.
    route: String,
}

impl Scope {
    /// The client, and the namespace to look in. That is empty for all of them.
    pub async fn connect(&self, all_namespaces: bool) -> anyhow::Result<(Client, String)> {
        let session = Session::open(self)?;
        let namespace = self.namespace.as_deref().filter(|name| !name.is_empty());
        let namespace = namespace.unwrap_or(session.client.default_namespace()).to_owned();
        let shared = Arc::new((self.clone(), Mutex::new(session)));
        let service = tower::service_fn(move |request| {
            let shared = shared.clone();
            async move { send(&shared.0, &shared.1, request).await.map_err(|why| format!("{why:#}")) }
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

async fn send(
    scope: &Scope,
    session: &Mutex<Session>,
    request: Request<Body>,
) -> anyhow::Result<Response<Body>> {
    let (client, route) = {
        let mut session = session.lock().await;
        if session.renew_at.is_some_and(|time| time <= Timestamp::now()) {
            *session = Session::open(scope)?;
        }
        (session.client.clone(), session.route.clone())
    };
    let patience = scope.request_timeout.filter(|time| !time.is_zero()).unwrap_or(Duration::MAX);
    let response = timeout(patience, client.send(request)).await;
    let response = response.context("--request-timeout has passed")?.map_err(|error| {
        anyhow!("cannot reach {route}: {}", anyhow::Error::from(error).root_cause())
    })?;
    if response.status() == StatusCode::UNAUTHORIZED {
        session.lock().await.renew_at = Some(Timestamp::MIN);
    }
    Ok(response)
}
