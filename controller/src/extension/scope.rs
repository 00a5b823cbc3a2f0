//! What one reconcile of an object works with, and the writes with which it ends.

use std::{mem::take, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::{
    api::marks::DRAINED_WITH,
    condition::{AnyVerdict, Unreconciled, Verdict},
    drain::UsedHooks,
    event::Event,
    objects::{Id, Object, Target, Version},
    write_back::{Action, Before, Commit},
};
use spread_shared::cluster::{Client, Query, Result, Write};

use crate::{context::Context, runtime::Request};

/// One reconcile of one object.
#[derive(derive_more::Deref)]
pub struct Scope<'a> {
    pub context: &'a Arc<Context>,
    #[deref(forward)]
    pub request: &'a Request,
    /// When the reconcile began.
    pub now: Timestamp,
    /// The hooks that the object had stored when the reconcile began.
    pub used_hooks: UsedHooks,
    /// The hooks that the commit will store.
    next_hooks: Mutex<UsedHooks>,
    object: Current<'a>,
    events: Mutex<Vec<Event>>,
}

/// The object that is being reconciled, whatever its kind.
pub struct Current<'a> {
    /// The object that is written and that gets the events.
    pub query: Query,
    /// If false, the object exists only in memory. Nothing is written, and `learn` gets the new status.
    pub is_stored: bool,
    pub before: Before<'a>,
    /// The workload that also gets the object's events.
    pub workload: Option<Target>,
    /// Puts the result of our own write in the cache. The next reconcile then starts from that result,
    /// and the watch's report of the write does not wake it.
    pub learn: &'a (dyn Fn(&Value) + Sync),
}

impl<'a> Scope<'a> {
    pub fn new(context: &'a Arc<Context>, request: &'a Request, object: Current<'a>) -> Self {
        let used_hooks = object.before.used_hooks();
        let (now, next_hooks, events) =
            (context.cluster().now(), Mutex::new(used_hooks.clone()), Mutex::default());
        Self { context, request, now, used_hooks, next_hooks, object, events }
    }

    pub fn cluster(&self) -> &Client {
        self.context.cluster()
    }

    /// The ID of another object in the same namespace.
    pub fn sibling(&self, name: &str) -> Id {
        Id::new(&self.id.namespace, name)
    }

    pub fn is_deleting(&self) -> bool {
        self.object.before.is_deleting()
    }

    pub fn has_finalizer(&self) -> bool {
        self.object.before.has_finalizer()
    }

    /// Queues an event. It is recorded only if the commit writes the status.
    pub fn publish(&self, event: Event) {
        self.events.lock().push(event);
    }

    /// Sets the hooks that the commit will store.
    pub fn keep_hooks(&self, hooks: UsedHooks) {
        *self.next_hooks.lock() = hooks;
    }

    /// Writes the status if it has changed. Fails with a conflict if the object has changed meanwhile.
    ///
    /// The object has our finalizer only while it `needs_finalizer`. kube's `finalizer` helper keeps
    /// one for the object's whole life, so that every deletion would depend on the controller.
    pub async fn commit(
        &self,
        status: &(impl Serialize + Sync),
        verdicts: &[AnyVerdict],
        needs_finalizer: bool,
    ) -> Result {
        let commit = Commit {
            status: json!(status),
            verdicts: verdicts.to_vec(),
            kept: Vec::new(),
            hooks: self.next_hooks.lock().clone(),
            needs_finalizer,
            events: take(&mut *self.events.lock()),
        };
        self.carry_out(commit).await
    }

    /// Says why the object is not being reconciled, and leaves the rest of its status as it was.
    pub(super) async fn fail(&self, why: &Verdict<Unreconciled>) -> Result {
        let commit = self.object.before.failed(why.any(), self.used_hooks.clone());
        Box::pin(self.carry_out(commit)).await
    }

    pub(super) fn status(&self) -> &Value {
        &self.object.before.status
    }

    /// Each write is conditional on the version that the write before it returned.
    async fn carry_out(&self, commit: Commit) -> Result {
        let Current { query, is_stored, before, workload, learn } = &self.object;
        let ObjectMeta { resource_version, uid, .. } = before.metadata;
        let mut version = Version::deserialize(json!(resource_version)).unwrap_or_default();
        for action in before.actions(commit, self.now) {
            let patch = |field: &str, value: Value| {
                let metadata = json!({"resourceVersion": version.to_string(), field: value});
                Write::Patch(json!({"metadata": metadata}))
            };
            let (name, write) = match action {
                Action::SetStatus(status) if !is_stored => {
                    learn(&status);
                    continue;
                }
                Action::SetHooks(_) | Action::SetFinalizers(_) if !is_stored => continue,
                Action::SetHooks(text) => {
                    ("hook", patch("annotations", json!({DRAINED_WITH: text})))
                }
                Action::SetFinalizers(all) => ("finalizer", patch("finalizers", json!(all))),
                Action::SetStatus(status) => ("status", Write::Status(status, version)),
                Action::Publish(event) => {
                    let uid = uid.as_deref().unwrap_or_default();
                    self.context.publish_on(query, uid, workload.as_ref(), event);
                    continue;
                }
            };
            let written = self.context.write(name, query, write).await?;
            learn(&written);
            version = written.version();
        }
        Ok(())
    }
}
