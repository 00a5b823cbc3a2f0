//! What the end of a reconcile writes, for an object of any of our own kinds but the WorkloadSpread.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::marks::{DRAIN_FINALIZER, DRAINED_WITH},
    condition::{AnyVerdict, READY},
    drain::UsedHooks,
    event::Event,
    json::object_at,
};

/// An object as it was when the reconcile began.
pub struct Before<'a> {
    pub metadata: &'a ObjectMeta,
    pub status: Value,
    /// The reasons for not being ready that the object's kind raises no warning for.
    pub routine: Vec<&'static str>,
}

/// What a reconcile wants the object to have.
#[derive(Default)]
pub struct Commit {
    /// Its `conditions` and `observedGeneration` are overwritten.
    pub status: Value,
    pub verdicts: Vec<AnyVerdict>,
    /// Conditions that stay as they are. Any other that has no verdict is removed.
    pub kept: Vec<Condition>,
    pub hooks: UsedHooks,
    /// Whether a deletion of the object must wait for the controller, as it must for an undo.
    pub needs_finalizer: bool,
    pub events: Vec<Event>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Set the annotation [`DRAINED_WITH`] to this text, or remove it. Hooks are not kept in the
    /// status, which never shows their paths and bodies.
    SetHooks(Option<String>),
    SetFinalizers(Vec<String>),
    SetStatus(Value),
    Publish(Event),
}

impl Before<'_> {
    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn has_finalizer(&self) -> bool {
        self.metadata.finalizers.iter().flatten().any(|name| name == DRAIN_FINALIZER)
    }

    pub fn used_hooks(&self) -> UsedHooks {
        let noted = self.metadata.annotations.as_ref().and_then(|all| all.get(DRAINED_WITH));
        noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// The commit of a reconcile that failed. It says `why` in `Ready`, and leaves the other
    /// conditions, the rest of the status and the finalizer as they were.
    pub fn failed(&self, why: AnyVerdict, hooks: UsedHooks) -> Commit {
        let mut kept = self.conditions();
        kept.retain(|condition| condition.type_ != READY);
        Commit {
            status: self.status.clone(),
            verdicts: vec![why],
            kept,
            hooks,
            needs_finalizer: self.has_finalizer(),
            events: Vec::new(),
        }
    }

    /// The actions that a commit takes, in order. If one fails, the rest must not be taken.
    ///
    /// The hooks and the finalizer are added before the status shows a drain, and are removed after it
    /// no longer does. So a stored drain always has both. An event follows the status that it tells of.
    pub fn actions(&self, commit: Commit, now: Timestamp) -> Vec<Action> {
        let Commit { mut status, verdicts, kept, hooks, needs_finalizer, mut events } = commit;
        let (generation, previous) = (self.metadata.generation, self.conditions());
        let condition =
            |verdict: &AnyVerdict| verdict.condition(&previous, generation.unwrap_or(0), now);
        let conditions: Vec<_> = verdicts.iter().map(condition).chain(kept).collect();
        object_at(&mut status, &[]).extend([
            ("observedGeneration".into(), json!(generation)),
            ("conditions".into(), json!(conditions)),
        ]);
        if let Some(ready) = verdicts.iter().find(|verdict| verdict.type_ == READY)
            && !ready.holds
            && !self.routine.contains(&ready.reason)
            && !previous.iter().any(|old| old.type_ == READY && old.reason == ready.reason)
        {
            events.push(Event::warning(ready.reason, ready.message.clone()));
        }

        let (used_hooks, mut actions) = (self.used_hooks(), Vec::new());
        if !hooks.is_empty() && hooks != used_hooks {
            actions.push(Action::SetHooks(Some(json!(hooks).to_string())));
        }
        // The API server accepts no new finalizer on an object that is being deleted.
        if needs_finalizer && !self.has_finalizer() && !self.is_deleting() {
            let all = self.other_finalizers().chain([DRAIN_FINALIZER.into()]);
            actions.push(Action::SetFinalizers(all.collect()));
        }
        if status != self.status {
            actions.push(Action::SetStatus(status));
        }
        actions.extend(events.into_iter().map(Action::Publish));
        if hooks.is_empty() && !used_hooks.is_empty() {
            actions.push(Action::SetHooks(None));
        }
        if !needs_finalizer && self.has_finalizer() {
            actions.push(Action::SetFinalizers(self.other_finalizers().collect()));
        }
        actions
    }

    fn conditions(&self) -> Vec<Condition> {
        Vec::deserialize(&self.status["conditions"]).unwrap_or_default()
    }

    fn other_finalizers(&self) -> impl Iterator<Item = String> {
        self.metadata.finalizers.iter().flatten().filter(|name| *name != DRAIN_FINALIZER).cloned()
    }
}

/// How a request of a reconcile failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// An object was changed or deleted after the reconcile had read it.
    Outdated,
    Refused,
    Unanswered,
}

impl Failure {
    /// Whether to set `Ready` to false. `is_retry` says that the reconcile before this one failed too.
    ///
    /// A first request without an answer is retried silently. A second is reported, and so is any
    /// refusal, so that no status goes on saying that all is well.
    pub fn is_reported(self, is_retry: bool) -> bool {
        match self {
            Self::Outdated => false,
            Self::Refused => true,
            Self::Unanswered => is_retry,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, *};
    use crate::{
        condition::{Unreconciled, Verdict},
        testing::at,
    };

    fn unready(reason: &'static str) -> AnyVerdict {
        AnyVerdict { type_: READY, holds: false, reason, message: String::new() }
    }

    fn status_with(verdicts: &[AnyVerdict]) -> Value {
        let conditions = verdicts.iter().map(|verdict| verdict.condition(&[], 0, at(0)));
        json!({"observedGeneration": null, "conditions": Vec::from_iter(conditions)})
    }

    fn before(metadata: &ObjectMeta, status: Value) -> Before<'_> {
        Before { metadata, status, routine: vec!["Progressing"] }
    }

    #[test]
    fn a_failed_reconcile_keeps_the_finalizer_and_every_condition_but_ready() {
        let restart = AnyVerdict { type_: "RestartRequired", holds: true, ..unready("Static") };
        let mut status = status_with(&[unready("Progressing"), restart]);
        status["pods"] = json!(3);
        let metadata =
            ObjectMeta { finalizers: Some(vec![DRAIN_FINALIZER.into()]), ..ObjectMeta::default() };
        let object = before(&metadata, status.clone());
        let why = Verdict::no(Unreconciled::ReconcileFailed, "").any();
        let actions = object.actions(object.failed(why, UsedHooks::default()), at(9));
        status["conditions"][0]["reason"] = json!("ReconcileFailed");
        let warning = Event::warning("ReconcileFailed", String::new());
        assert_eq!(actions, [SetStatus(status), Publish(warning)]);
    }

    #[test]
    fn only_a_new_reason_that_is_not_routine_raises_a_warning() {
        let metadata = ObjectMeta::default();
        let object = before(&metadata, status_with(&[unready("UnitFailed")]));
        let actions = |reason| {
            object.actions(Commit { verdicts: vec![unready(reason)], ..Commit::default() }, at(9))
        };
        assert_eq!(actions("UnitFailed"), []);
        assert!(matches!(actions("Progressing")[..], [SetStatus(_)]));
        assert!(matches!(actions("NoUnits")[..], [SetStatus(_), Publish(_)]));
    }

    #[test]
    fn the_hooks_and_the_finalizer_come_before_a_drain_and_go_after_it() {
        let hooks: UsedHooks = serde_json::from_value(json!({"latest": {"steps": []}})).unwrap();
        let text = json!(hooks).to_string();
        let (theirs, both) = (vec!["other".into()], vec!["other".into(), DRAIN_FINALIZER.into()]);
        let mut metadata = ObjectMeta { finalizers: Some(theirs.clone()), ..ObjectMeta::default() };
        let start = Commit { hooks, needs_finalizer: true, ..Commit::default() };
        assert_eq!(
            before(&metadata, Value::Null).actions(start, at(0)),
            [
                SetHooks(Some(text.clone())),
                SetFinalizers(both.clone()),
                SetStatus(status_with(&[]))
            ]
        );
        metadata.finalizers = Some(both);
        metadata.annotations = Some([(DRAINED_WITH.into(), text)].into());
        assert_eq!(
            before(&metadata, Value::Null).actions(Commit::default(), at(0)),
            [SetStatus(status_with(&[])), SetHooks(None), SetFinalizers(theirs)]
        );
    }

    #[test]
    fn a_refusal_is_reported_at_once_and_silence_the_second_time() {
        let reported =
            |failure: Failure| [false, true].map(|is_retry| failure.is_reported(is_retry));
        assert_eq!(
            [Failure::Outdated, Failure::Unanswered, Failure::Refused].map(reported),
            [[false, false], [false, true], [true, true]]
        );
    }
}
