//! What a command changes in one object. Nothing here makes a request.

use std::{collections::BTreeSet, fmt};

use anyhow::{bail, ensure};
use serde_json::{Value, json};
use spread_core::{
    api::marks,
    json::{items, object_at},
    spread::Grant,
};

use super::{
    batch::{Batch, Batches},
    object::Object,
};

const CLOSED_SUBSETS: &str = "closedSubsets";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Switch<'a> {
    /// Stops placement. Spreads and policies have it.
    Pause,
    /// Closes the subset of this name. Spreads and policies have it.
    Close(&'a str),
    /// Stops moves. Rebalancers have it, and so have the policies that keep Rebalancers.
    Freeze,
}

/// A command to turn a switch on or off.
pub struct Order<'a> {
    pub switch: Switch<'a>,
    pub is_on: bool,
    /// `None` if the command names its objects.
    pub batch: Option<Batch>,
    pub force: bool,
}

pub struct Edit {
    pub outcome: Outcome,
    /// A JSON patch. Even if the switch stays as it is, the record of who set it may change.
    pub operations: Vec<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Changed,
    Unchanged,
    /// The switch stays on, because it was set for a separate reason.
    Kept,
}

impl Order<'_> {
    /// Whether the object can be skipped, because the controller passes the switch on from one of
    /// these policies faster than we could. It does not turn off a switch that was set by hand.
    pub fn is_passed_on(&self, object: &Object, policies: &BTreeSet<String>) -> bool {
        let follows = object.grant.as_ref().is_some_and(|grant| policies.contains(&grant.policy));
        let is_set_by_hand = self.switch.is_on(object) && self.switch.grant(object).is_none();
        follows && (self.is_on || !is_set_by_hand)
    }

    pub fn edit(&self, object: &Object) -> anyhow::Result<Edit> {
        let Self { switch, is_on, force, .. } = *self;
        switch.check(object)?;
        let grant = switch.grant(object);
        if let Some(Grant { policy, .. }) = grant {
            ensure!(is_on, "its policy sets that; name policy/{policy} instead");
        }
        let (batches, key) = (Batches::of(&object.manifest), switch.key());
        let outcome = match &self.batch {
            _ if switch.is_on(object) == is_on => Outcome::Unchanged,
            Some(batch) if !(is_on || force || batch.ends(batches.get(&key))) => Outcome::Kept,
            _ => Outcome::Changed,
        };
        // Only a command that names the object takes over a switch that is on already.
        if outcome != Outcome::Changed && self.batch.is_some() {
            return Ok(Edit { outcome, operations: Vec::new() });
        }

        let batch = self.batch.as_ref().filter(|_| is_on);
        let mut operations = batches.operations(&object.manifest, &key, batch);
        operations.extend(grant.map(|grant| switch.take_from_policy(grant.clone())));
        let spec = if is_on { switch.turned_on(object) } else { switch.turned_off(object) };
        if spec != *object.spec() {
            operations.push(json!({"op": "replace", "path": "/spec", "value": spec}));
        }
        if !operations.is_empty() {
            operations.splice(..0, object.guard());
        }
        Ok(Edit { outcome, operations })
    }
}

impl Switch<'_> {
    /// Fails if the object has no such switch.
    pub(super) fn check(self, object: &Object) -> anyhow::Result<()> {
        match self {
            // A closure can outlast its subset, and must then still be ended.
            Self::Close(subset) if !object.subsets().any(|name| name == subset) => {
                let has = Vec::from_iter(object.subsets()).join(", ");
                ensure!(self.is_on(object), "it has no subset {subset:?}; it has {has}");
            }
            // Adding `rebalance` in order to pause it would start moves at the thaw.
            Self::Freeze if object.is_policy() && !object.spec()["rebalance"].is_object() => {
                bail!("it has no spec.rebalance, so it moves no pods")
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn is_on(self, object: &Object) -> bool {
        self.turned_off(object) != *object.spec()
    }

    /// The field that turns the switch on.
    pub(super) fn field(self, object: &Object) -> &'static str {
        match self {
            Self::Close(_) => "spec.closedSubsets",
            Self::Freeze if object.is_policy() => "spec.rebalance.paused",
            Self::Pause | Self::Freeze => "spec.paused",
        }
    }

    fn turned_on(self, object: &Object) -> Value {
        let mut spec = object.spec().clone();
        let (parent, field, value): (&[&str], _, _) = match self {
            Self::Close(subset) => {
                let mut closed = Vec::from_iter(items(&spec[CLOSED_SUBSETS]).cloned());
                if !closed.contains(&json!(subset)) {
                    closed.push(json!(subset));
                }
                (&[], CLOSED_SUBSETS, closed.into())
            }
            Self::Freeze if object.is_policy() => (&["rebalance"], "paused", json!(true)),
            Self::Pause | Self::Freeze => (&[], "paused", json!(true)),
        };
        object_at(&mut spec, parent).insert(field.into(), value);
        spec
    }

    /// The spec without any of the fields that turn the switch on, whoever has set them.
    fn turned_off(self, object: &Object) -> Value {
        let mut spec = object.spec().clone();
        match self {
            Self::Close(subset) => {
                if let Some(i) = object.subsets().position(|name| name == subset) {
                    clear(&mut spec, &format!("{}/{i}", object.subsets_pointer()), "closed");
                }
                let (own, others): (Vec<_>, Vec<_>) =
                    items(&object.spec()[CLOSED_SUBSETS]).partition(|name| *name == subset);
                if !own.is_empty() {
                    let fields = object_at(&mut spec, &[]);
                    fields.remove(CLOSED_SUBSETS);
                    if !others.is_empty() {
                        fields.insert(CLOSED_SUBSETS.into(), json!(others));
                    }
                }
            }
            Self::Freeze if object.is_policy() => clear(&mut spec, "/rebalance", "paused"),
            Self::Pause | Self::Freeze => {
                clear(&mut spec, "", "paused");
                clear(&mut spec, "/template", "paused");
            }
        }
        spec
    }

    /// The switch's key in an object's [`Batches`].
    fn key(self) -> String {
        match self {
            Self::Pause => "paused".into(),
            Self::Close(subset) => format!("closed:{subset}"),
            Self::Freeze => "frozen".into(),
        }
    }

    /// The object's grant, if the switch is on only because its policy has it on.
    fn grant(self, object: &Object) -> Option<&Grant> {
        object.grant.as_ref().filter(|Grant { switches, .. }| match self {
            Self::Close(subset) => switches.closed.contains(subset),
            Self::Pause | Self::Freeze => switches.paused,
        })
    }

    /// The JSON patch operation that marks the switch as set by hand, so that it stays on when the
    /// policy turns it off.
    fn take_from_policy(self, mut grant: Grant) -> Value {
        match self {
            Self::Close(subset) => grant.switches.closed.retain(|name| name != subset),
            Self::Pause | Self::Freeze => grant.switches.paused = false,
        }
        let path = format!("/metadata/annotations/{}", marks::GENERATED.replace('/', "~1"));
        json!({"op": "replace", "path": path, "value": json!(grant).to_string()})
    }
}

/// Removes a field of the object at this JSON pointer, if the field is true.
fn clear(spec: &mut Value, pointer: &str, field: &str) {
    if let Some(Value::Object(fields)) = spec.pointer_mut(pointer)
        && fields.get(field) == Some(&json!(true))
    {
        fields.remove(field);
    }
}

impl fmt::Display for Order<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.switch, self.is_on) {
            (Switch::Pause, true) => write!(f, "paused"),
            (Switch::Pause, false) => write!(f, "resumed"),
            (Switch::Close(subset), true) => write!(f, "closed {subset}"),
            (Switch::Close(subset), false) => write!(f, "opened {subset}"),
            (Switch::Freeze, true) => write!(f, "frozen"),
            (Switch::Freeze, false) => write!(f, "thawed"),
        }
    }
}

#[cfg(test)]
mod tests {
    use spread_core::{api::WorkloadSpread, fleet::SpreadPolicy, rebalancer::Rebalancer};
    use spread_shared::cluster::Query;

    use super::{Outcome::*, Switch::*, *};

    fn object(query: Query, spec: Value) -> Object {
        let metadata = json!({"name": "web", "annotations": {}});
        Object::new(&query, json!({"metadata": metadata, "spec": spec}))
    }

    fn policy(spec: Value) -> Object {
        object(Query::all::<SpreadPolicy>(""), spec)
    }

    fn by_name(switch: Switch<'_>, is_on: bool) -> Order<'_> {
        Order { switch, is_on, batch: None, force: false }
    }

    fn for_all(switch: Switch<'_>, is_on: bool) -> Order<'_> {
        let batch = Some(Batch { all_namespaces: true, labels: None });
        Order { batch, ..by_name(switch, is_on) }
    }

    /// Edits the object as the API server would.
    fn apply(object: &mut Object, order: Order<'_>) -> Outcome {
        let Edit { outcome, operations } = order.edit(object).unwrap();
        let mut manifest = object.manifest.clone();
        assert!(operations.is_empty() || operations.starts_with(&object.guard()));
        for operation in operations.iter().skip(2) {
            let (parent, key) = operation["path"].as_str().unwrap().rsplit_once('/').unwrap();
            let fields = manifest.pointer_mut(parent).unwrap().as_object_mut().unwrap();
            match operation.get("value") {
                Some(value) => fields.insert(key.replace("~1", "/"), value.clone()),
                None => fields.remove(&key.replace("~1", "/")),
            };
        }
        *object = Object::new(&object.query, manifest);
        outcome
    }

    #[test]
    fn a_closure_leaves_the_subsets_and_other_closures_alone() {
        let template = json!({"subsets": [{"name": "a"}, {"name": "b"}]});
        let mut policy = policy(json!({"template": template}));
        let outcomes = ["b", "a", "b"].map(|name| apply(&mut policy, by_name(Close(name), true)));
        assert_eq!(outcomes, [Changed, Changed, Unchanged]);
        assert_eq!(*policy.spec(), json!({"template": template, "closedSubsets": ["b", "a"]}));
        apply(&mut policy, by_name(Close("b"), false));
        assert_eq!(policy.spec()["closedSubsets"], json!(["a"]));
        apply(&mut policy, by_name(Close("a"), false));
        assert_eq!(*policy.spec(), json!({"template": template}));
    }

    #[test]
    fn opening_ends_a_closure_in_either_field_and_one_whose_subset_is_gone() {
        let spec = json!({"subsets": [{"name": "a", "closed": true}], "closedSubsets": ["gone"]});
        let mut spread = object(Query::all::<WorkloadSpread>("ns"), spec);
        assert_eq!(apply(&mut spread, by_name(Close("a"), true)), Unchanged);
        assert_eq!(spread.spec()["closedSubsets"], json!(["gone", "a"]));
        for name in ["a", "gone"] {
            assert_eq!(apply(&mut spread, by_name(Close(name), false)), Changed);
        }
        assert_eq!(*spread.spec(), json!({"subsets": [{"name": "a"}]}));
        let refusal = by_name(Close("gone"), true).edit(&spread).err().unwrap();
        assert_eq!(refusal.to_string(), r#"it has no subset "gone"; it has a"#);
    }

    #[test]
    fn a_thaw_for_many_ends_only_their_freeze_and_no_pause() {
        let mut policy = policy(json!({"rebalance": {}}));
        apply(&mut policy, for_all(Pause, true));
        apply(&mut policy, for_all(Freeze, true));
        assert_eq!(*policy.spec(), json!({"paused": true, "rebalance": {"paused": true}}));
        assert_eq!(apply(&mut policy, for_all(Freeze, false)), Changed);
        assert_eq!(*policy.spec(), json!({"paused": true, "rebalance": {}}));

        apply(&mut policy, by_name(Freeze, true));
        assert_eq!(apply(&mut policy, for_all(Freeze, true)), Unchanged);
        assert_eq!(apply(&mut policy, for_all(Freeze, false)), Kept);
        assert_eq!(apply(&mut policy, Order { force: true, ..for_all(Freeze, false) }), Changed);
    }

    #[test]
    fn a_freeze_gives_no_policy_a_rebalancer() {
        let refusal = by_name(Freeze, true).edit(&policy(json!({}))).err().unwrap();
        assert_eq!(refusal.to_string(), "it has no spec.rebalance, so it moves no pods");
    }

    #[test]
    fn a_policys_freeze_is_ended_on_the_policy_unless_it_was_repeated_by_name() {
        let metadata = json!({
            "name": "web",
            "labels": {marks::POLICY: "p"},
            "annotations": {marks::GENERATED: r#"{"policy":"p","paused":true}"#},
        });
        let manifest =
            json!({"metadata": metadata, "spec": {"workloadSpread": "web", "paused": true}});
        let mut rebalancer = Object::new(&Query::all::<Rebalancer>("ns"), manifest);
        let (thaw, policies) = (by_name(Freeze, false), BTreeSet::from(["p".into()]));
        let refusal = thaw.edit(&rebalancer).err().unwrap();
        assert_eq!(refusal.to_string(), "its policy sets that; name policy/p instead");
        assert!(thaw.is_passed_on(&rebalancer, &policies));

        assert_eq!(apply(&mut rebalancer, by_name(Freeze, true)), Unchanged);
        assert!(!thaw.is_passed_on(&rebalancer, &policies));
        assert_eq!(apply(&mut rebalancer, thaw), Changed);
    }
}
