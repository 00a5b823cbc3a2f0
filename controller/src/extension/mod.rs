//! What our own kinds have in common. One that is not enabled costs nothing.
//!
//! A kind implements [`Operator`]. This module watches its objects, checks them, and reports what
//! keeps one from being reconciled. The kinds share the [`hook`] and the [`drain`].

mod credentials;
pub mod drain;
mod gauges;
pub mod hook;
mod invalid;
pub mod removal;
mod scope;

use std::{fmt::Debug, future::ready, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{Resource, ResourceExt, core::object::HasStatus};
use parking_lot::RwLock;
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::{
    clock::Clock,
    condition::{Reason, Unreconciled, Verdict, is_unready},
    objects::Id,
    validation::{Extension, Findings, extension},
};
use spread_shared::{
    cache::{Cache, Stored},
    cluster::{Error, Event, Query, Result},
};
use tokio::task::JoinSet;

use crate::{
    context::Context,
    gauges::Conditions,
    queues::Queues,
    runtime::{Queue, Reconciler, Request},
};

pub use self::{gauges::Gauge, scope::Scope};

pub type Objects<K> = RwLock<Cache<Stored<K>>>;
pub type Status<O> = <<O as Operator>::Object as HasStatus>::Status;

/// What looks after one object, with all that it remembers between two reconciles.
pub trait Operator: Default + Send + 'static {
    type Object: Extension + Debug + HasStatus<Status: Serialize>;
    /// The reasons of its `Ready` condition.
    type Reason: Reason;
    /// What all objects of the kind share.
    type Shared: Send + Sync;
    const KIND: &'static str;
    const GAUGES: &'static [Gauge<Status<Self>>];
    /// The reasons for not being ready that are worth no warning.
    const ROUTINE: &'static [Self::Reason];
    /// Whether it reads pods or workloads from the store.
    const USES_STORE: bool = false;

    fn conditions(status: &Status<Self>) -> &[Condition];

    fn queue(queues: &Queues) -> &Queue;

    /// Wakes objects when something changes that only this kind watches.
    fn watch(_: &Arc<Context>, _: &Arc<Self::Shared>) -> impl Future<Output = ()> + Send {
        ready(())
    }

    /// Called once an object has stopped or started being `Ready`, or is not for another reason.
    fn readiness_changed(_: &Context, _: &Id) {}

    /// Called once an object is gone.
    fn forget(_: &Context, _: &Self::Shared, _: &Id) {}

    fn reconcile(
        &mut self,
        scope: &Scope<'_>,
        object: &Self::Object,
        all: &Objects<Self::Object>,
        shared: &Self::Shared,
    ) -> impl Future<Output = Result> + Send;
}

/// Serves a kind, once the caches of the spreads are filled.
pub fn serve<O: Operator>(
    context: Arc<Context>,
    shared: Arc<O::Shared>,
    registry: &mut Registry,
    tasks: &mut JoinSet<()>,
) -> Conditions {
    let objects = Arc::<Objects<O::Object>>::default();
    let conditions = gauges::register::<O>(objects.clone(), registry);
    tasks.spawn(async move {
        drop(context.started.subscribe().wait_for(|started| *started).await);
        // At zero too, since an alert takes its absence for a process that is down.
        drop(context.metrics.extension_reconciles.get_or_create(&[("kind", O::KIND)]));
        let queue = O::queue(&context.queues);
        let serve = queue.serve(Kind::<O> {
            context: context.clone(),
            objects: objects.clone(),
            shared: shared.clone(),
        });
        let events = context.cluster().watch(&Query::all::<O::Object>("")).for_each(|event| {
            apply(&mut objects.write(), event, queue);
            ready(())
        });
        tokio::join!(serve, events, O::watch(&context, &shared));
    });
    conditions
}

/// No object is reconciled before all are known, since one may stand in another's way.
fn apply<K: Extension + Debug>(
    objects: &mut Cache<Stored<K>>,
    event: Event<Stored<K>>,
    queue: &Queue,
) {
    let was_synced = objects.is_synced();
    let diffs = objects.apply(event);
    let report = |object: &Arc<Stored<K>>| queue.changed(&object.id, object.guard.uid().as_deref());
    if was_synced {
        for diff in diffs {
            if let Some(old) = diff.old
                && diff.new.as_ref().is_none_or(|new| new.guard.uid() != old.guard.uid())
            {
                queue.changed(&old.id, None);
                queue.wake_namespace(&old.id.namespace);
            }
            diff.new.iter().for_each(report);
        }
    } else if objects.is_synced() {
        objects.all().for_each(report);
    }
}

struct Kind<O: Operator> {
    context: Arc<Context>,
    objects: Arc<Objects<O::Object>>,
    shared: Arc<O::Shared>,
}

impl<O: Operator> Reconciler for Kind<O> {
    const KIND: &'static str = O::KIND;
    const PAUSE: Duration = Duration::from_millis(100);
    type State = (O, invalid::Undoing);

    async fn reconcile(&self, request: &Request, (operator, undoing): &mut Self::State) -> Result {
        let Some(stored) = self.objects.read().get(&request.id).cloned() else { return Ok(()) };
        if O::USES_STORE {
            self.context.set_store_user(&request.id, true);
            if !self.context.store.read().has_all_in(&request.id.namespace) {
                return Ok(());
            }
        }
        self.context.metrics.extension_reconciles.get_or_create(&[("kind", O::KIND)]).inc();
        let query = Query::one::<O::Object>(&request.id);
        let (status, checked) = match &stored.guard.0 {
            Ok(object) => (json!(object.status()), check(object)),
            // It is listed again, to name the field and to leave its status as it is.
            Err(invalid) => {
                let listed = self.context.cluster().list(&query).await?.pop();
                let mut manifest: Value = listed.unwrap_or_default();
                let why = extension::parse::<O::Object>(&manifest).err();
                let why = why.map_or_else(|| invalid.to_string(), |wrong| wrong.to_string());
                (manifest["status"].take(), Err(why))
            }
        };
        let asked = self.objects.read().epoch();
        let learn = |written: &Value| {
            if let Ok(written) = Stored::deserialize(written) {
                let has_changed = failure::<O>(&written) != failure::<O>(&stored);
                self.objects.write().learn(written, asked);
                if has_changed {
                    O::readiness_changed(&self.context, &request.id);
                }
            }
        };
        let metadata = stored.guard.meta();
        let is_routine = |name: &str| O::ROUTINE.iter().any(|reason| reason.name() == name);
        let current = scope::Current { query, metadata, status, learn: &learn, is_routine };
        let scope = Scope::new(&self.context, request, current);
        let result = match checked {
            Ok(object) => {
                Box::pin(operator.reconcile(&scope, object, &self.objects, &self.shared)).await
            }
            Err(why) => {
                // A call of the kind's own that is under way must not come after the undo.
                *operator = O::default();
                Box::pin(undoing.reconcile(&scope, &Verdict::no(Unreconciled::InvalidSpec, why)))
                    .await
            }
        };
        match result {
            Err(Error::Conflict | Error::NotFound) => request.requeue_now(),
            // A hiccup is not worth a word, but no status may go on saying that all is well.
            Err(error) if request.is_retry || matches!(error, Error::Refused(_)) => {
                drop(
                    scope
                        .fail(&Verdict::no(Unreconciled::ReconcileFailed, error.to_string()))
                        .await,
                );
                return Err(error);
            }
            result => result?,
        }
        Ok(())
    }

    fn forget(&self, id: &Id) {
        O::forget(&self.context, &self.shared, id);
        if O::USES_STORE {
            self.context.set_store_user(id, false);
        }
    }
}

/// Why it is not `Ready`, if its status says so.
fn failure<O: Operator>(stored: &Stored<O::Object>) -> Option<&str> {
    let conditions = O::conditions(stored.object()?.status()?);
    let ready = conditions.iter().find(|one| is_unready(one))?;
    Some(&ready.reason)
}

/// The webhook has checked it, unless that was down or of another release.
fn check<K: Extension>(object: &K) -> Result<&K, String> {
    let mut found = Findings::default();
    object.check(&mut found);
    if found.errors.is_empty() { Ok(object) } else { Err(found.errors.to_string()) }
}
