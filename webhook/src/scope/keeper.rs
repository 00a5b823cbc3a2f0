//! The task that reads and writes the scope. Spreads that arrive together share one write.

use std::{sync::Arc, time::Duration};

use futures::future::OptionFuture;
use serde_json::Value;
use spread_core::{
    json::{containers, items},
    objects::{Object, Version},
    scope::{Entry, PERMISSION, Reach, Scope},
    timers::SCOPE_SWEEP,
};
use spread_shared::{
    cache::CachedCluster,
    cluster::{Client, Error, Result},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep},
};

use super::{RETRY, Seen, WAITING_SPREADS, Wanted};
use crate::{
    configurations::{Configuration, replicas},
    policies::Policies,
};

/// How often the configurations are read, to notice the changes that no watch reports.
const POLL: Duration = Duration::from_secs(10);
const MAX_ATTEMPTS: usize = 10;

pub struct Ask {
    pub wanted: Wanted,
    /// A version of the configuration that covers what is wanted, or `None` if it is not narrowed.
    pub reply: oneshot::Sender<Result<Option<Version>>>,
}

pub struct Keeper {
    cached: Arc<CachedCluster>,
    configurations: [Configuration; 2],
    policies: Option<Arc<Policies>>,
    /// The last scope of the mutating configuration. If someone removes it, its lists are used again.
    scope: Scope,
    /// Whether the configuration has that scope now, and keeps the pods of other namespaces from us.
    is_narrowed: bool,
    version: Version,
    /// Since when we have known of that version.
    changed: Instant,
    /// Since when we have known of the last sweep.
    swept: Instant,
}

impl Keeper {
    pub fn new(
        cached: Arc<CachedCluster>,
        configurations: [Configuration; 2],
        policies: Option<Arc<Policies>>,
    ) -> Self {
        let (scope, is_narrowed, version) = Default::default();
        let (changed, swept) = (Instant::now(), Instant::now());
        Self { cached, configurations, policies, scope, is_narrowed, version, changed, swept }
    }

    pub(super) async fn run(
        mut self,
        mut asked: mpsc::Receiver<Ask>,
        mut seen: watch::Receiver<Seen>,
    ) {
        let (mut asks, mut due) = (Vec::<Ask>::new(), Instant::now());
        loop {
            if !asks.is_empty() || due <= Instant::now() || self.has_work() {
                due = Instant::now() + POLL;
                if let Err(error) = self.serve(std::mem::take(&mut asks)).await {
                    tracing::warn!(%error, "cannot keep the webhook's scope");
                }
            }
            tokio::select! {
                biased;
                _ = asked.recv_many(&mut asks, WAITING_SPREADS) => {}
                Ok(()) = seen.changed() => if seen.borrow().version != self.version {
                    due = Instant::now();
                },
                Some(()) = OptionFuture::from(self.policies.as_deref().map(Policies::changed)) => {}
                () = sleep(RETRY) => {}
            }
        }
    }

    /// Whether a sweep is due, a spread was stored that we did not admit, or the policies reach further.
    fn has_work(&self) -> bool {
        let namespaces = self.cached.cache.namespaces();
        let lacks_one = !namespaces.iter().all(|namespace| self.scope.covers(namespace));
        let mut followed = self.scope.clone();
        self.follow_policies(&mut followed);
        let is_untidy = self.may_sweep() && !self.scope.is_exactly(&namespaces);
        self.is_narrowed && (lacks_one || is_untidy || followed != self.scope)
    }

    fn follow_policies(&self, scope: &mut Scope) {
        if let Some(reach) =
            self.policies.as_ref().map_or(Some(Reach::Nowhere), |policies| policies.reach())
        {
            scope.follow(&reach, self.may_sweep().then_some(self.version));
        }
    }

    /// No sweep follows right after a change to the configuration, because that change was most
    /// likely made for a spread that is not stored yet.
    fn may_sweep(&self) -> bool {
        self.swept.elapsed() >= SCOPE_SWEEP
            && self.changed.elapsed() >= RETRY
            && self.cached.cache.is_current()
    }

    async fn serve(&mut self, asks: Vec<Ask>) -> Result {
        let wanted: Vec<_> = asks.iter().map(|ask| &ask.wanted).collect();
        let mut result = Err(Error::Conflict);
        for _ in 0..MAX_ATTEMPTS {
            result = self.narrow(&wanted).await;
            if result != Err(Error::Conflict) {
                break;
            }
        }
        for Ask { wanted, reply } in asks {
            let is_covered = matches!(wanted, Wanted::Namespace(name) if self.scope.covers(&name));
            let answer = match &result {
                Err(error) if self.is_narrowed && !is_covered => Err(error.clone()),
                _ => Ok(self.is_narrowed.then_some(self.version)),
            };
            drop(reply.send(answer));
        }
        // The validating configuration brings us deletions and evictions. No spread waits for it, since
        // this write lands long before a Rebalancer can say that it evacuates.
        let [_, validating] = &self.configurations;
        match set(&self.cached.cluster, validating, Entry::Delete, result?.as_ref()).await {
            Err(Error::Conflict) => Ok(()),
            written => written,
        }
    }

    /// Brings the mutating configuration up to date, and returns its scope.
    async fn narrow(&mut self, asked: &[&Wanted]) -> Result<Option<Scope>> {
        let (cached, [mutating, _]) = (self.cached.clone(), self.configurations.clone());
        let found = mutating.read(&cached.cluster).await?.unwrap_or_default();
        self.note(&found);
        let mut wanted = None;
        if Entry::Create.condition(&found, PERMISSION).is_some() {
            let scope = wanted.insert(self.scope.clone());
            scope.is_open = !self.is_narrowed && !self.may_narrow().await;
            let with_spreads = cached.cache.namespaces();
            if self.may_sweep() {
                scope.sweep(&with_spreads, self.version);
            }
            self.follow_policies(scope);
            scope.add(&with_spreads);
            for one in asked {
                match one {
                    Wanted::Namespace(name) => scope.add([name]),
                    Wanted::Everywhere => scope.reach_all(self.version),
                }
            }
        }
        if let Some(patch) = Entry::Create.patch(&found, wanted.as_ref()) {
            self.note(&mutating.merge(&cached.cluster, &patch).await?);
        }
        Ok(wanted)
    }

    fn note(&mut self, configuration: &Value) {
        let scope = Entry::Create.scope(configuration);
        let is_narrowed = scope.as_ref().is_some_and(|scope| !scope.is_open);
        if is_narrowed != self.is_narrowed {
            tracing::info!(is_narrowed, "the webhook's scope has changed");
        }
        if configuration.version() != self.version {
            self.changed = Instant::now();
        }
        (self.is_narrowed, self.version) = (is_narrowed, configuration.version());
        if let Some(scope) = scope {
            if scope.sweep != self.scope.sweep {
                self.swept = Instant::now();
            }
            self.scope = scope;
        }
    }

    /// Narrowing begins only when every replica has `--scope=auto`. While a rollout changes that flag,
    /// an old replica would admit a spread without adding its namespace.
    async fn may_narrow(&self) -> bool {
        let CachedCluster { cluster, cache } = &*self.cached;
        let narrows = |pod: &Value| {
            containers(pod).flat_map(|one| items(&one["args"])).any(|arg| arg == "--scope=auto")
        };
        let replicas = replicas(cluster).await;
        replicas.is_ok_and(|pods| pods.iter().all(narrows)) && cache.is_current()
    }
}

pub async fn set(
    client: &Client,
    configuration: &Configuration,
    entry: Entry,
    scope: Option<&Scope>,
) -> Result {
    let found = configuration.read(client).await?.unwrap_or_default();
    match entry.patch(&found, scope) {
        Some(patch) => configuration.merge(client, &patch).await.map(drop),
        None => Ok(()),
    }
}
