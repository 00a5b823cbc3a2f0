//! What one reconcile of an object works with, and writing its status, finalizer and events.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::{
    api::marks::{DRAIN_FINALIZER, DRAINED_WITH},
    condition::{AnyVerdict, READY, Reason, Verdict},
    drain::UsedHooks,
    event::Event,
    json::object_at,
    objects::{Id, Object, Version},
};
use spread_shared::cluster::{Client, Query, Result, Write};

use crate::{context::Context, runtime::Request};

/// The object as it was when the reconcile began.
#[derive(derive_more::Deref)]
pub struct Scope<'a> {
    pub context: &'a Arc<Context>,
    #[deref(forward)]
    pub request: &'a Request,
    pub now: Timestamp,
    pub used_hooks: UsedHooks,
    /// What those are to be after this reconcile.
    next_hooks: Mutex<UsedHooks>,
    object: Current<'a>,
    events: Mutex<Vec<Event>>,
}

/// The object, whatever its kind.
pub(super) struct Current<'a> {
    pub query: Query,
    pub metadata: &'a ObjectMeta,
    pub status: Value,
    /// Takes our own write, so that the next reconcile starts from it and is not woken by it.
    pub learn: &'a (dyn Fn(&Value) + Sync),
    /// Whether a reason for not being ready is worth no warning.
    pub is_routine: fn(&str) -> bool,
}

impl<'a> Scope<'a> {
    pub(super) fn new(
        context: &'a Arc<Context>,
        request: &'a Request,
        object: Current<'a>,
    ) -> Self {
        let noted = object.metadata.annotations.as_ref().and_then(|all| all.get(DRAINED_WITH));
        let used_hooks: UsedHooks =
            noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let (now, next_hooks, events) =
            (context.cluster().now(), Mutex::new(used_hooks.clone()), Mutex::default());
        Self { context, request, now, used_hooks, next_hooks, object, events }
    }

    pub fn cluster(&self) -> &Client {
        self.context.cluster()
    }

    /// Another object of this namespace.
    pub fn sibling(&self, name: &str) -> Id {
        Id::new(&self.id.namespace, name)
    }

    pub fn is_deleting(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
    }

    /// Records an event, once the status that it goes with is written.
    pub fn publish(&self, event: Event) {
        self.events.lock().push(event);
    }

    pub fn keep_hooks(&self, hooks: UsedHooks) {
        *self.next_hooks.lock() = hooks;
    }

    /// Writes the status if it has changed, and only if the object has not.
    ///
    /// The object has our finalizer just while it `holds_drain`. kube's helper would hold one for
    /// life, and every deletion would depend on the controller.
    pub async fn commit(
        &self,
        status: &(impl Serialize + Sync),
        verdicts: &[AnyVerdict],
        holds_drain: bool,
    ) -> Result {
        self.commit_beside(status, verdicts, Vec::new(), holds_drain).await
    }

    /// `kept` are conditions that stay as they are.
    async fn commit_beside(
        &self,
        status: &(impl Serialize + Sync),
        verdicts: &[AnyVerdict],
        kept: Vec<Condition>,
        holds_drain: bool,
    ) -> Result {
        let ObjectMeta { generation, resource_version, uid, .. } = self.object.metadata;
        let previous = self.conditions();
        let condition =
            |verdict: &AnyVerdict| verdict.condition(&previous, generation.unwrap_or(0), self.now);
        let conditions = verdicts.iter().map(condition).chain(kept);
        let mut status = json!(status);
        object_at(&mut status, &[]).extend([
            ("observedGeneration".into(), json!(generation)),
            ("conditions".into(), json!(Vec::from_iter(conditions))),
        ]);

        let mut version = Version::deserialize(json!(resource_version)).unwrap_or_default();
        let hooks = self.next_hooks.lock().clone();
        if !hooks.is_empty() && hooks != self.used_hooks {
            version = self.set_hooks(version, Some(&hooks)).await?;
        }
        if holds_drain && !self.holds_drain() && !self.is_deleting() {
            version = self.set_finalizer(version, true).await?;
        }
        if status != self.object.status {
            version = self.write("status", Write::Status(status, version)).await?;
        }
        let mut events = std::mem::take(&mut *self.events.lock());
        if let Some(ready) = verdicts.iter().find(|verdict| verdict.type_ == READY)
            && !(ready.holds || (self.object.is_routine)(ready.reason))
            && !previous.iter().any(|old| old.type_ == READY && old.reason == ready.reason)
        {
            events.push(Event::warning(ready.reason, ready.message.clone()));
        }
        for event in events {
            self.context.events.record(
                &self.object.query,
                uid.as_deref().unwrap_or_default(),
                event,
            );
        }
        if hooks.is_empty() && !self.used_hooks.is_empty() {
            version = self.set_hooks(version, None).await?;
        }
        if !holds_drain && self.holds_drain() {
            self.set_finalizer(version, false).await?;
        }
        Ok(())
    }

    /// Says why the object is not being looked after, and leaves the rest of its status as it was.
    pub(super) async fn fail(&self, why: &Verdict<impl Reason>) -> Result {
        self.events.lock().clear();
        let mut others = self.conditions();
        others.retain(|condition| condition.type_ != READY);
        Box::pin(self.commit_beside(self.status(), &[why.any()], others, self.holds_drain())).await
    }

    fn conditions(&self) -> Vec<Condition> {
        Vec::deserialize(&self.object.status["conditions"]).unwrap_or_default()
    }

    pub(super) fn status(&self) -> &Value {
        &self.object.status
    }

    fn finalizers(&self) -> impl Iterator<Item = &str> {
        self.object.metadata.finalizers.iter().flatten().map(String::as_str)
    }

    pub fn holds_drain(&self) -> bool {
        self.finalizers().any(|name| name == DRAIN_FINALIZER)
    }

    /// Not in the status, which never shows a hook's paths and bodies.
    async fn set_hooks(&self, version: Version, hooks: Option<&UsedHooks>) -> Result<Version> {
        let annotations = json!({DRAINED_WITH: hooks.map(|hooks| json!(hooks).to_string())});
        let metadata = json!({"resourceVersion": version.to_string(), "annotations": annotations});
        self.write("hook", Write::Patch(json!({"metadata": metadata}))).await
    }

    async fn set_finalizer(&self, version: Version, is_wanted: bool) -> Result<Version> {
        let others = self.finalizers().filter(|name| *name != DRAIN_FINALIZER);
        let all: Vec<_> = others.chain(is_wanted.then_some(DRAIN_FINALIZER)).collect();
        let metadata = json!({"resourceVersion": version.to_string(), "finalizers": all});
        self.write("finalizer", Write::Patch(json!({"metadata": metadata}))).await
    }

    async fn write(&self, action: &'static str, write: Write) -> Result<Version> {
        let written = self.context.write(action, &self.object.query, write).await?;
        (self.object.learn)(&written);
        Ok(written.version())
    }
}
