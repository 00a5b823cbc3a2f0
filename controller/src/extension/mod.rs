//! What our own kinds have in common. A kind that is not enabled costs nothing.
//!
//! A kind implements [`Operator`]. This module watches the kind's objects, validates them, and reports
//! what keeps an object from being reconciled. The kinds share the [`hook`] and the [`drain`].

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
    objects::{Id, Target},
    validation::{Extension, Findings, extension},
    write_back::{Before, Failure},
};
use spread_shared::{
    backoff::Backoff,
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

pub use self::{
    gauges::Gauge,
    scope::{Current, Scope},
};

/// The pause after each reconcile, in which changes gather.
const PAUSE: Duration = Duration::from_millis(100);
/// The first and the longest pause after a reconcile whose reads were outdated. The cache is usually
/// just a moment behind, but stays behind for as long as its watch is down.
const OUTDATED_PAUSES: (Duration, Duration) = (PAUSE, Duration::from_secs(5));

pub type Objects<K> = RwLock<Cache<Stored<K>>>;
pub type Status<O> = <<O as Operator>::Object as HasStatus>::Status;

/// The reconciler of one object, with all that it remembers between two reconciles.
pub trait Operator: Default + Send + 'static {
    type Object: Extension + Debug + HasStatus<Status: Serialize>;
    /// The reasons of the kind's `Ready` condition.
    type Reason: Reason;
    /// What all objects of the kind share.
    type Shared: Send + Sync;
    const KIND: &'static str;
    const GAUGES: &'static [Gauge<Status<Self>>];
    /// The reasons for not being ready that raise no warning event.
    const ROUTINE: &'static [Self::Reason];
    /// Whether the kind reads pods or workloads from the store.
    const USES_STORE: bool = false;

    fn conditions(status: &Status<Self>) -> &[Condition];

    fn queue(queues: &Queues) -> &Queue;

    /// Wakes objects when something changes that only this kind watches.
    fn watch(_: &Arc<Context>, _: &Arc<Self::Shared>) -> impl Future<Output = ()> + Send {
        ready(())
    }

    /// The workload that also gets the object's events.
    fn workload(_: &Context, _: &Self::Object) -> Option<Target> {
        None
    }

    /// Called when an object becomes ready or unready, or gives another cause for being unready.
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
    objects: Arc<Objects<O::Object>>,
    shared: Arc<O::Shared>,
    registry: &mut Registry,
    tasks: &mut JoinSet<()>,
) -> Conditions {
    let conditions = gauges::register::<O>(objects.clone(), registry);
    tasks.spawn(async move {
        drop(context.started.subscribe().wait_for(|started| *started).await);
        // The counter must exist even at zero, since an alert takes its absence to mean that the
        // process is down.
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

/// Applies a watch event to the cache, and wakes the objects that it affects. One object may conflict
/// with another, so none is woken before the cache has all of them.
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

/// What one reconcile of an object leaves for the next.
#[derive(Default)]
struct State<O> {
    operator: O,
    undoing: invalid::Undoing,
    /// Set by a reconcile that finds its reads outdated. Cleared by one that succeeds.
    outdated: Option<Backoff>,
}

impl<O: Operator> Reconciler for Kind<O> {
    const KIND: &'static str = O::KIND;
    const PAUSE: Duration = PAUSE;
    type State = State<O>;

    async fn reconcile(&self, request: &Request, state: &mut State<O>) -> Result {
        let State { operator, undoing, outdated } = state;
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
            // The cache keeps neither the spec nor the status of an object that does not parse. So the
            // object is read again, to name the wrong field and to keep its status.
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
                let has_changed = why_unready::<O>(&written) != why_unready::<O>(&stored);
                self.objects.write().learn(written, asked);
                if has_changed {
                    O::readiness_changed(&self.context, &request.id);
                }
            }
        };
        let routine = O::ROUTINE.iter().map(|reason| reason.name()).collect();
        let before = Before { metadata: stored.guard.meta(), status, routine };
        let workload = stored.object().and_then(|object| O::workload(&self.context, object));
        let current = Current { query, is_stored: true, before, workload, learn: &learn };
        let scope = Scope::new(&self.context, request, current);
        let result = match checked {
            Ok(object) => {
                Box::pin(operator.reconcile(&scope, object, &self.objects, &self.shared)).await
            }
            Err(why) => {
                // Dropping the operator cancels any call that it has under way. Such a call must not
                // arrive after the undo.
                *operator = O::default();
                Box::pin(undoing.reconcile(&scope, &Verdict::no(Unreconciled::InvalidSpec, why)))
                    .await
            }
        };
        let Err(error) = result else {
            *outdated = None;
            return Ok(());
        };
        let failure = match error {
            Error::Conflict | Error::NotFound => Failure::Outdated,
            Error::Refused(_) => Failure::Refused,
            Error::Unavailable(_) => Failure::Unanswered,
        };
        if failure.is_reported(request.is_retry) {
            drop(scope.fail(&Verdict::no(Unreconciled::ReconcileFailed, error.to_string())).await);
        }
        if failure != Failure::Outdated {
            return Err(error);
        }
        // Nothing is wrong, so the runtime must not log this or count it as a failed reconcile.
        request.pause_for(outdated.get_or_insert_with(|| Backoff::new(OUTDATED_PAUSES)).pause());
        request.requeue_now();
        Ok(())
    }

    fn forget(&self, id: &Id) {
        O::forget(&self.context, &self.shared, id);
        if O::USES_STORE {
            self.context.set_store_user(id, false);
        }
    }
}

/// The reason and the message of the object's `Ready` condition, if that is not true.
fn why_unready<O: Operator>(stored: &Stored<O::Object>) -> Option<[&str; 2]> {
    let conditions = O::conditions(stored.object()?.status()?);
    let ready = conditions.iter().find(|one| is_unready(one))?;
    Some([&ready.reason, &ready.message])
}

/// The webhook has validated the object, unless the webhook was down or of another release.
fn check<K: Extension>(object: &K) -> Result<&K, String> {
    let mut found = Findings::default();
    object.check(&mut found);
    if found.errors.is_empty() { Ok(object) } else { Err(found.errors.to_string()) }
}
