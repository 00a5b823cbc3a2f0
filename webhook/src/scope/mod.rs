//! Keeping the webhook configurations narrowed to the namespaces that have spreads.
//!
//! [`spread_core::scope`] has the rules. Every replica runs a [`Keeper`], whose writes are guarded by
//! `resourceVersion`. A new spread is admitted once the API server calls us for its namespace.

mod keeper;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::ready};
use serde_json::Value;
use spread_core::{
    objects::{Object, Version},
    scope::Entry,
    timers::{BEST_EFFORT_TIMEOUT, SCOPE_GRACE},
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{Client, Error, Event, Result},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use self::keeper::{Ask, Keeper};
use crate::{configurations::Configuration, policies::Policies};

const WAITING_SPREADS: usize = 1024;
const RETRY: Duration = Duration::from_secs(1);

/// Whose pods the API server sends to the webhook.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// The pods of namespaces that have spreads, and pods that await a spread
    Auto,
    /// All pods that the configurations select
    All,
}

/// Whose pods the API server must send before a spread or a policy is admitted.
pub enum Wanted {
    Namespace(String),
    Everywhere,
}

/// The last version of the mutating configuration that our watch has reported.
#[derive(Clone, Copy)]
struct Seen {
    version: Version,
    at: Instant,
}

pub struct Narrowing {
    asks: mpsc::Sender<Ask>,
    seen: watch::Receiver<Seen>,
}

impl Narrowing {
    pub fn start(
        cached: Arc<CachedCluster>,
        service: &str,
        policies: Option<Arc<Policies>>,
    ) -> Self {
        let configurations = Configuration::both(service);
        let (saw, seen) = watch::channel(Seen { version: Version::default(), at: Instant::now() });
        let [mutating, _] = &configurations;
        let events = cached.cluster.watch::<Value>(&mutating.query());
        tokio::spawn(events.for_each(move |event| {
            if let Event::Applied(configuration) = event {
                saw.send_replace(Seen { version: configuration.version(), at: Instant::now() });
            }
            ready(())
        }));
        let (asks, asked) = mpsc::channel(WAITING_SPREADS);
        tokio::spawn(Keeper::new(cached, configurations, policies).run(asked, seen.clone()));
        Self { asks, seen }
    }

    /// Returns once the API server calls us for the new pods that are `wanted`.
    pub async fn cover(&self, wanted: Wanted) -> Result {
        let (reply, answer) = oneshot::channel();
        drop(self.asks.send(Ask { wanted, reply }).await);
        let stopped = || Err(Error::Unavailable("the webhook is stopping".into()));
        let Some(version) = answer.await.unwrap_or_else(|_| stopped())? else { return Ok(()) };

        // An API server learns of the change from a watch like ours. So we wait until our watch has
        // reported it, and then a little longer.
        let mut seen = self.seen.clone();
        let told =
            async { seen.wait_for(|seen| seen.version >= version).await.map(|seen| seen.at) };
        if let Ok(Ok(at)) = timeout(BEST_EFFORT_TIMEOUT, told).await {
            sleep_until(at + SCOPE_GRACE).await;
        }
        Ok(())
    }
}

/// Removes the match conditions that replicas with `--scope=auto` may have left, if we may patch them.
pub async fn widen(client: Client, service: String) {
    let configurations = Configuration::both(&service);
    for (configuration, entry) in configurations.iter().zip([Entry::Create, Entry::Delete]) {
        while let Err(error) = keeper::set(&client, configuration, entry, None).await {
            if !matches!(error, Error::Conflict | Error::Unavailable(_)) {
                let name = &configuration.id.name;
                tracing::warn!(name, %error, "cannot make sure that the configuration is not narrowed");
                break;
            }
            sleep(RETRY).await;
        }
    }
}
