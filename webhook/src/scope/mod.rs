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
    /// Those of namespaces that have spreads, and those that await one
    Auto,
    /// All that the configurations select
    All,
}

/// Whose pods the API server must send before a spread or a policy is admitted.
pub enum Wanted {
    Namespace(String),
    Everywhere,
}

/// The mutating configuration's version as our watch last told it, and when.
type Seen = watch::Receiver<(Version, Instant)>;

pub struct Narrowing {
    asks: mpsc::Sender<Ask>,
    seen: Seen,
}

impl Narrowing {
    pub fn start(
        cached: Arc<CachedCluster>,
        service: &str,
        policies: Option<Arc<Policies>>,
    ) -> Self {
        let configurations = Configuration::both(service);
        let (saw, seen) = watch::channel((Version::default(), Instant::now()));
        let [mutating, _] = &configurations;
        let events = cached.cluster.watch::<Value>(&mutating.query());
        tokio::spawn(events.for_each(move |event| {
            if let Event::Applied(configuration) = event {
                saw.send_replace((configuration.version(), Instant::now()));
            }
            ready(())
        }));
        let (asks, asked) = mpsc::channel(WAITING_SPREADS);
        tokio::spawn(Keeper::new(cached, configurations, policies).run(asked, seen.clone()));
        Self { asks, seen }
    }

    /// Returns once the API server sends us those new pods.
    pub async fn cover(&self, wanted: Wanted) -> Result {
        let (reply, answer) = oneshot::channel();
        drop(self.asks.send(Ask { wanted, reply }).await);
        let stopped = || Err(Error::Unavailable("the webhook is stopping".into()));
        let Some(version) = answer.await.unwrap_or_else(|_| stopped())? else { return Ok(()) };

        // An API server learns of its configurations from a watch like ours.
        let mut seen = self.seen.clone();
        let told = async { seen.wait_for(|(seen, _)| *seen >= version).await.map(|seen| seen.1) };
        if let Ok(Ok(at)) = timeout(BEST_EFFORT_TIMEOUT, told).await {
            sleep_until(at + SCOPE_GRACE).await;
        }
        Ok(())
    }
}

/// Removes what replicas of another mode may have left, if we have the right to.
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
