//! One task per object of a kind.

use std::{collections::BTreeMap, marker::PhantomData, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    future::Either,
    stream::{self, BoxStream},
};
use kube::core::ApiResource;
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::Value;
use spread_core::{
    condition::Verdict,
    objects::{Id, Object, Version},
    validation::extension::{self, Extension, Findings},
};
use spread_shared::cluster::{Client, Error};
use tokio::{
    sync::{Notify, Semaphore},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout_at},
};

use super::{
    Env,
    gauges::{Gauge, Gauges},
    turn::Turn,
};
use crate::store::{Row, Table};

/// The pause after a turn, in which changes gather.
const PAUSE: Duration = Duration::from_millis(100);
/// Of one kind, which bounds the connections when every object wakes together.
const CONCURRENT_TURNS: usize = 16;
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// What looks after one object. Losing it, as a restart does, only ever delays something.
pub trait Operator: Default + Send + 'static {
    type Kind: Extension;
    const KIND: &'static str;
    const GAUGES: &'static [Gauge];
    /// The reasons for not being ready that are worth no warning.
    const ROUTINE: &'static [&'static str];

    /// Objects to wake because something that they own has changed.
    fn triggers(_: &Client) -> BoxStream<'static, Id> {
        stream::pending().boxed()
    }

    fn take(
        &mut self,
        turn: &Turn,
        object: &Self::Kind,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// An object as JSON, so that a malformed one harms no other.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub struct Stored {
    pub id: Id,
    pub manifest: Value,
}

pub type Objects = RwLock<Table<Stored>>;

pub struct Supervisor<O> {
    env: Arc<Env>,
    objects: Arc<Objects>,
    operator: PhantomData<fn() -> O>,
}

impl<O: Operator> Supervisor<O> {
    pub fn new(env: Arc<Env>) -> Self {
        Self { env, objects: Arc::default(), operator: PhantomData }
    }

    pub fn gauges(&self) -> Gauges {
        Gauges { of: self.objects.clone(), shown: O::GAUGES }
    }

    pub async fn run(self) {
        self.env.core.synced().await;
        // At zero too, since an alert takes its absence for a process that is down.
        drop(self.env.metrics.turns.get_or_create(&[("kind", O::KIND)]));
        let Ok(client) = self.env.client() else { return };
        let events =
            client.watch::<Stored>(&ApiResource::erase::<O::Kind>(&())).map(Either::Left).boxed();
        let mut inputs = stream::select(events, O::triggers(client).map(Either::Right));
        let (mut tasks, mut workers) =
            (JoinSet::new(), BTreeMap::<Id, (AbortHandle, Arc<Notify>)>::new());
        let turns = Arc::new(Semaphore::new(CONCURRENT_TURNS));
        while let Some(input) = inputs.next().await {
            let event = match input {
                Either::Left(event) => event,
                Either::Right(id) => {
                    workers.get(&id).inspect(|(_, wake)| wake.notify_one());
                    continue;
                }
            };
            let was_synced = self.objects.read().is_synced();
            for diff in self.objects.write().apply(event) {
                let uid = |object: &Arc<Stored>| object.manifest["metadata"]["uid"].clone();
                if let Some(old) =
                    diff.old.filter(|old| diff.new.as_ref().map(uid) != Some(uid(old)))
                {
                    workers.remove(&old.id).inspect(|(task, _)| task.abort());
                    // It may have stood in another's way.
                    workers
                        .iter()
                        .filter(|(id, _)| id.namespace == old.id.namespace)
                        .for_each(|(_, (_, wake))| wake.notify_one());
                }
                while tasks.try_join_next().is_some() {}
                if let Some(new) = diff.new {
                    let start = || {
                        let wake = Arc::new(Notify::new());
                        (
                            tasks.spawn(work::<O>(
                                self.env.clone(),
                                self.objects.clone(),
                                new.id.clone(),
                                wake.clone(),
                                turns.clone(),
                            )),
                            wake,
                        )
                    };
                    workers.entry(new.id.clone()).or_insert_with(start).1.notify_one();
                }
            }
            if !was_synced && self.objects.read().is_synced() {
                workers.values().for_each(|(_, wake)| wake.notify_one());
            }
        }
    }
}

async fn work<O: Operator>(
    env: Arc<Env>,
    objects: Arc<Objects>,
    id: Id,
    wake: Arc<Notify>,
    turns: Arc<Semaphore>,
) {
    let (mut operator, mut backoff) = (O::default(), PAUSE);
    while !objects.read().is_synced() {
        wake.notified().await;
    }
    loop {
        let permit = turns.acquire().await;
        let Some(stored) = objects.read().get(&id).cloned() else { return };
        env.metrics.turns.get_or_create(&[("kind", O::KIND)]).inc();
        let turn = Turn::new(
            env.clone(),
            objects.clone(),
            ApiResource::erase::<O::Kind>(&()),
            stored.clone(),
            wake.clone(),
            O::ROUTINE,
        );
        let result = match valid(&stored.manifest) {
            Ok(object) => Box::pin(operator.take(&turn, &object)).await,
            Err(why) => {
                Box::pin(turn.fail(&Verdict::no("InvalidSpec", why), !turn.is_deleting())).await
            }
        };
        // A hiccup is not worth a word, but no status may go on saying that all is well.
        if let Err(error) = &result
            && (matches!(error, Error::Refused(_))
                || matches!(error, Error::Unavailable(_)) && backoff > PAUSE)
        {
            drop(
                Box::pin(turn.fail(&Verdict::no("ReconcileFailed", error.to_string()), true)).await,
            );
        }
        let due = turn.due();
        drop((turn, stored, permit));
        match result {
            Ok(()) => {
                backoff = PAUSE;
                sleep(PAUSE).await;
                match due {
                    Some(due) => drop(timeout_at(due, wake.notified()).await),
                    None => wake.notified().await,
                }
            }
            Err(Error::Conflict | Error::NotFound) => sleep(PAUSE).await,
            Err(error) => {
                tracing::warn!(kind = O::KIND, object = %id, %error, "cannot reconcile; retrying");
                sleep(backoff).await;
                backoff = (backoff * 2).min(MAX_BACKOFF);
            }
        }
    }
}

/// The webhook has checked it, unless that was down or of another release.
fn valid<K: Extension>(manifest: &Value) -> Result<K, String> {
    let object: K = extension::parse(manifest).map_err(|wrong| wrong.to_string())?;
    let mut found = Findings::default();
    object.check(&mut found);
    if found.errors.is_empty() { Ok(object) } else { Err(found.errors.to_string()) }
}

impl From<Value> for Stored {
    fn from(mut manifest: Value) -> Self {
        manifest
            .get_mut("metadata")
            .and_then(Value::as_object_mut)
            .map(|metadata| metadata.remove("managedFields"));
        let text = |field: &str| manifest["metadata"][field].as_str().unwrap_or_default();
        Self { id: Id::new(text("namespace"), text("name")), manifest }
    }
}

impl Object for Stored {
    fn version(&self) -> Version {
        self.manifest.version()
    }
}

impl Row for Stored {
    fn id(&self) -> &Id {
        &self.id
    }

    fn parent(&self) -> Option<String> {
        Some(self.id.namespace.clone())
    }

    fn is_like(&self, other: &Self) -> bool {
        self.version() == other.version()
    }
}
