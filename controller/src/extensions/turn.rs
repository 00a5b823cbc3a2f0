//! One pass over one object: when the next is due, and writing its status, finalizer and events.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{api::PostParams, core::ApiResource};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spread_core::{
    api::marks::{DRAIN_FINALIZER, DRAINED_WITH},
    condition::{READY, Verdict},
    drain::UsedHooks,
    json::object_at,
    objects::Id,
};
use spread_shared::cluster::{Client, Error, request};
use tokio::{sync::Notify, time::Instant};

use super::{
    Env,
    supervisor::{Objects, Stored},
};
use crate::Note;

pub struct Turn {
    pub env: Arc<Env>,
    pub objects: Arc<Objects>,
    /// As it was when the turn began.
    pub stored: Arc<Stored>,
    /// Asks for another turn.
    pub wake: Arc<Notify>,
    pub now: Timestamp,
    pub used_hooks: UsedHooks,
    /// What those are to be after this turn.
    next_hooks: Mutex<UsedHooks>,
    resource: ApiResource,
    routine: &'static [&'static str],
    due: Mutex<Option<Instant>>,
    notes: Mutex<Vec<Note>>,
}

impl Turn {
    pub fn new(
        env: Arc<Env>,
        objects: Arc<Objects>,
        resource: ApiResource,
        stored: Arc<Stored>,
        wake: Arc<Notify>,
        routine: &'static [&'static str],
    ) -> Self {
        let noted = stored.manifest["metadata"]["annotations"][DRAINED_WITH].as_str();
        let used_hooks: UsedHooks =
            noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        Self {
            next_hooks: Mutex::new(used_hooks.clone()),
            used_hooks,
            env,
            objects,
            stored,
            wake,
            now: Timestamp::now(),
            resource,
            routine,
            due: Mutex::default(),
            notes: Mutex::default(),
        }
    }

    pub fn id(&self) -> &Id {
        &self.stored.id
    }

    /// Another object of this namespace.
    pub fn sibling(&self, name: &str) -> Id {
        Id::new(&self.id().namespace, name)
    }

    pub fn client(&self) -> Result<&Client, Error> {
        self.env.client()
    }

    pub fn is_deleting(&self) -> bool {
        !self.stored.manifest["metadata"]["deletionTimestamp"].is_null()
    }

    pub fn holds_drain(&self) -> bool {
        finalizers(&self.stored.manifest).any(|name| name == DRAIN_FINALIZER)
    }

    pub fn again_at(&self, at: Instant) {
        let mut due = self.due.lock();
        *due = Some(due.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn again_in(&self, pause: Duration) {
        self.again_at(Instant::now() + pause);
    }

    pub fn again_by(&self, time: Timestamp) {
        self.again_in(self.now.duration_until(time).try_into().unwrap_or_default());
    }

    pub fn due(&self) -> Option<Instant> {
        *self.due.lock()
    }

    /// Records an event, once the status that it goes with is written.
    pub fn note(&self, note: Note) {
        self.notes.lock().push(note);
    }

    pub fn keep_hooks(&self, hooks: UsedHooks) {
        *self.next_hooks.lock() = hooks;
    }

    /// Writes the status if it has changed, and only if the object has not.
    ///
    /// The object has our finalizer just while it `holds_drain`, so that no other deletion depends
    /// on the controller.
    pub async fn commit(
        &self,
        status: &(impl Serialize + Sync),
        verdicts: &[(&str, &Verdict)],
        holds_drain: bool,
    ) -> Result<(), Error> {
        let mut object = self.stored.manifest.clone();
        let (previous, generation) = (
            Vec::<Condition>::deserialize(&object["status"]["conditions"]).unwrap_or_default(),
            object["metadata"]["generation"].as_i64(),
        );
        let conditions = verdicts.iter().map(|(type_, verdict)| {
            verdict.condition(type_, &previous, generation.unwrap_or(0), self.now)
        });
        let mut status = json!(status);
        object_at(&mut status, &[]).extend([
            ("observedGeneration".into(), json!(generation)),
            ("conditions".into(), json!(Vec::from_iter(conditions))),
        ]);

        let hooks = self.next_hooks.lock().clone();
        if !hooks.is_empty() && hooks != self.used_hooks {
            object = self.set_hooks(&object, Some(&hooks)).await?;
        }
        if holds_drain && !self.holds_drain() && !self.is_deleting() {
            object = self.set_finalizer(&object, true).await?;
        }
        if status != object["status"] {
            object["status"] = status;
            let Id { namespace, name } = self.id();
            let put = request(&self.resource, namespace).replace_subresource(
                "status",
                name,
                &PostParams::default(),
                object.to_string().into(),
            );
            object = self.learn("status", self.client()?.send(put).await)?;
        }
        let is_news = |verdict: &Verdict| {
            !previous.iter().any(|old| old.type_ == READY && old.reason == verdict.reason)
        };
        let alarms = verdicts.iter().filter(|(type_, ready)| {
            *type_ == READY
                && !ready.holds
                && !self.routine.contains(&ready.reason)
                && is_news(ready)
        });
        let notes = std::mem::take(&mut *self.notes.lock());
        for note in notes.into_iter().chain(alarms.map(|(_, ready)| Note::unready(ready))) {
            self.env.core.ledger.cluster.record(
                &self.resource,
                self.id(),
                object["metadata"]["uid"].as_str().unwrap_or_default(),
                note,
            );
        }
        if hooks.is_empty() && !self.used_hooks.is_empty() {
            object = self.set_hooks(&object, None).await?;
        }
        if !holds_drain && self.holds_drain() {
            self.set_finalizer(&object, false).await?;
        }
        Ok(())
    }

    /// Says why the object is not being looked after, and leaves the rest of its status as it was.
    pub async fn fail(&self, why: &Verdict, keeps_drain: bool) -> Result<(), Error> {
        self.notes.lock().clear();
        self.commit(
            &self.stored.manifest["status"],
            &[(READY, why)],
            keeps_drain && self.holds_drain(),
        )
        .await
    }

    /// Not in the status, which never shows a hook's paths and bodies.
    async fn set_hooks(&self, object: &Value, hooks: Option<&UsedHooks>) -> Result<Value, Error> {
        let annotations = json!({DRAINED_WITH: hooks.map(|hooks| json!(hooks).to_string())});
        let version = &object["metadata"]["resourceVersion"];
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
        self.learn("hook", self.client()?.patch(&self.resource, self.id(), &patch).await)
    }

    async fn set_finalizer(&self, object: &Value, is_wanted: bool) -> Result<Value, Error> {
        let others = finalizers(object).filter(|name| *name != DRAIN_FINALIZER);
        let all: Vec<_> = others.chain(is_wanted.then_some(DRAIN_FINALIZER)).collect();
        let patch = json!({"metadata": {"resourceVersion": object["metadata"]["resourceVersion"], "finalizers": all}});
        self.learn("finalizer", self.client()?.patch(&self.resource, self.id(), &patch).await)
    }

    /// The next turn starts from our own write, and the watch will not wake it for that.
    fn learn(&self, action: &'static str, written: Result<Stored, Error>) -> Result<Value, Error> {
        self.env.core.metrics.wrote(action, &written);
        let written = written?;
        self.objects.write().learn(written.clone());
        Ok(written.manifest)
    }
}

fn finalizers(object: &Value) -> impl Iterator<Item = &str> {
    object["metadata"]["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str)
}
