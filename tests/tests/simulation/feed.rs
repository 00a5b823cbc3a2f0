//! What the product's watches are told: late, coalesced, broken off, or nothing at all.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, future::ready, stream};
use spread_core::{objects::Version, timers::WATCH_TERM};
use spread_shared::cluster::{Error, Event, Feed, News, Page, Term, follow};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::{
    port::Port,
    table::Table,
    world::{Guard, Shared, World},
};

/// How long a watch that is trusted stays silent, until its connection is given up.
const KEEPALIVE: Duration = Duration::from_secs(240);

type Select<T> = Arc<dyn Fn(&mut World) -> &mut Table<T> + Send + Sync>;

impl Port {
    pub fn follow<T, S>(&self, table: S) -> impl Stream<Item = Event<T>> + Send + use<T, S>
    where
        T: Clone + Send + 'static,
        S: Fn(&mut World) -> &mut Table<T> + Send + Sync + 'static,
    {
        let events = follow(Resource { port: self.clone(), table: Arc::new(table) });
        events.filter_map(|event| ready(event.ok()))
    }
}

struct Resource<T> {
    port: Port,
    table: Select<T>,
}

impl<T: Clone + Send + 'static> Feed<T> for Resource<T> {
    async fn list(&mut self, _: Option<String>) -> Result<Page<T>, Error> {
        let table = self.table.clone();
        let list = move |world: &mut World| {
            let version = world.stored.version;
            Ok(table(world).list(version))
        };
        self.port.request(list).await
    }

    async fn open(&mut self, after: Version) -> Result<Option<Term<T>>, Error> {
        let opened = self.port.request(|_| Ok(Instant::now())).await?;
        let (world, table) = (self.port.world.clone(), self.table.clone());
        let connection = Connection { world, table, opened, version: after };
        let batches = stream::unfold(connection, async |mut connection| {
            Some((stream::iter(connection.next().await?), connection))
        });
        Ok(Some(batches.flatten().boxed()))
    }

    async fn has_reached(&mut self, version: Version) -> Result<bool, Error> {
        let is_trusted = |world: &World| world.guard == Guard::TrustedWatches;
        self.port
            .request(move |world| Ok(version <= world.stored.version || is_trusted(world)))
            .await
    }
}

struct Connection<T> {
    world: Shared,
    table: Select<T>,
    opened: Instant,
    version: Version,
}

impl<T: Clone> Connection<T> {
    /// `None` at the end of its term.
    async fn next(&mut self) -> Option<Vec<Result<News<T>, Error>>> {
        let changed = (self.table)(&mut self.world.lock()).changed.clone();
        let woken = changed.notified();
        let has_news = !(self.table)(&mut self.world.lock()).since(self.version).is_empty();
        let is_over = !has_news && timeout_at(self.opened + WATCH_TERM, woken).await.is_err();
        let (lag, is_silent) = {
            let mut world = self.world.lock();
            (world.delay(2_000) + world.round_trip / 2, world.silenced >= Some(self.opened))
        };
        if is_silent {
            return self.keep_silent().await;
        }
        sleep(lag).await;

        let mut world = self.world.lock();
        // An API server that stops ends its watches in good order.
        if is_over || !world.is_up_since(self.opened) {
            return None;
        }
        if world.fault(40) {
            return Some(vec![Err(Error::Unavailable("410 too old".into()))]);
        }
        let mut batch = (self.table)(&mut world).since(self.version).to_vec();
        if world.fault(3) {
            let mut seen = BTreeSet::new();
            batch.reverse();
            batch.retain(|(_, name, _)| seen.insert(name.clone()));
            batch.reverse();
        }
        self.version = batch.last().map_or(self.version, |(version, ..)| *version);
        Some(batch.into_iter().map(|(version, _, event)| Ok((version, Some(event)))).collect())
    }

    async fn keep_silent(&self) -> Option<Vec<Result<News<T>, Error>>> {
        let end = self.opened + KEEPALIVE;
        let is_trusted = self.world.lock().guard == Guard::TrustedWatches;
        sleep_until(if is_trusted { Instant::now() + WATCH_TERM } else { end }).await;
        (Instant::now() < end).then(|| vec![Ok((self.version, None))])
    }
}
