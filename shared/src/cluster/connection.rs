//! The way to the API server, which is given up and found anew when it falls silent.

use std::{error::Error as StdError, sync::Arc, time::Duration};

use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::timeout;

/// A pool of connections. A firewall or a load balancer can forget them all without a word, and
/// each would then hang one more request.
pub(super) struct Connections {
    config: kube::Config,
    pool: Mutex<Arc<kube::Client>>,
    /// How long an answer may take to begin.
    patience: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{address}: {cause}")]
struct Unreached {
    address: http::Uri,
    cause: String,
}

impl Connections {
    pub fn new(config: kube::Config, patience: Duration) -> Result<Arc<Self>, kube::Error> {
        let pool = Mutex::new(Arc::new(config.clone().try_into()?));
        Ok(Arc::new(Self { config, pool, patience }))
    }

    /// A client that always uses the present pool.
    pub fn client(self: &Arc<Self>) -> kube::Client {
        let connections = self.clone();
        let send = tower::service_fn(move |request| connections.clone().send(request));
        kube::Client::new(send, &self.config.default_namespace)
    }

    /// Leaves the open connections to the requests that are using them.
    pub fn renew(&self) {
        match self.config.clone().try_into() {
            Ok(pool) => *self.pool.lock() = Arc::new(pool),
            Err(error) => tracing::warn!(error = causes(&error), "cannot connect anew"),
        }
    }

    async fn send(
        self: Arc<Self>,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, Unreached> {
        let pool = self.pool.lock().clone();
        let cause = match timeout(self.patience, pool.send(request)).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(error)) => causes(&error),
            Err(_) => {
                if Arc::ptr_eq(&pool, &self.pool.lock()) {
                    self.renew();
                }
                format!("timed out after {:?}", self.patience)
            }
        };
        Err(Unreached { address: self.config.cluster_url.clone(), cause })
    }
}

/// An error with all that led to it, each part said once.
pub(super) fn causes(error: &kube::Error) -> String {
    let first: &dyn StdError = match error {
        // It adds nothing but its own name.
        kube::Error::Service(source) => &**source,
        other => other,
    };
    let sources = std::iter::successors(first.source(), |&error| error.source());
    sources.map(ToString::to_string).fold(first.to_string(), |said, cause| {
        if said.contains(&cause) { said } else { format!("{said}: {cause}") }
    })
}
