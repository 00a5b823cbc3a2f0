//! The namespaces whose pods the API server sends to the webhook.
//!
//! The webhook lists them in a match condition that it adds to its configurations. Match conditions
//! merge by name, so Helm and GitOps tools leave ours alone. They would overwrite a `namespaceSelector`.
//!
//! A namespace is added before its first spread is admitted, and nothing tells us when that spread is
//! stored. So removing a namespace takes two sweeps, which are further apart than a create can take.
//! The first sweep finds it without spreads, and marks it as leaving. The second drops it, unless a
//! new spread has added it again.
//!
//! A SpreadPolicy must reach a namespace that does not exist yet, and a match condition cannot see a
//! namespace's labels. So while a policy exists, a third list names the namespaces that no
//! policy selects.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    api::marks,
    json::items,
    objects::{Object, Version},
};

/// The name of our match condition.
pub const CONDITION: &str = "workloadspread.io/has-spreads";
/// The name of the chart's match condition, which is always true and allows ours. When the chart drops
/// it, as `webhook.scope: All` does, the webhook removes its own.
pub const PERMISSION: &str = "workloadspread.io/may-narrow";

/// How the name of the chart's entry for new pods ends.
pub(crate) const CREATE_ENTRY: &str = "create.pod.workloadspread.io";

/// The API server compiles no expression beyond 100,000 characters.
const LONGEST: usize = 90_000;
const IS_AMONG: &str = "request.namespace in ";
const NOT: &str = "!(";
const OPEN: &str = "true";

/// The annotation of the mutating configuration that holds [`Scope::sweep`].
const SWEEP: &str = "workloadspread.io/scope-sweep";

// These comments never change, and we read nothing from them. A replica of version 0.1.0 takes an
// expression without them for a stranger's, and would overwrite it throughout an upgrade.
const ON_LEAVING: &str = " // leaving, as of sweep 0";
const ON_UNREACHED: &str = " // which no SpreadPolicy selects";
const ON_OPEN: &str = " // not narrowed at present";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    used: BTreeSet<String>,
    leaving: BTreeSet<String>,
    reach: Reach,
    /// The configuration's version at the last sweep. It tells the replicas that a sweep has happened.
    pub sweep: Version,
    /// Whether the condition is true for every namespace. The lists are kept up to date all the same.
    pub is_open: bool,
}

/// The namespaces in which a SpreadPolicy may make a spread.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reach {
    #[default]
    Nowhere,
    AllBut(BTreeSet<String>),
}

/// An entry of a webhook configuration that is called for pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    Create,
    Delete,
}

impl Entry {
    /// The entry's place in a configuration's `webhooks`.
    fn position(self, configuration: &Value) -> Option<usize> {
        let end = match self {
            Self::Create => CREATE_ENTRY,
            Self::Delete => "delete.pod.workloadspread.io",
        };
        let is_it = |hook: &Value| hook["name"].as_str().is_some_and(|name| name.ends_with(end));
        items(&configuration["webhooks"]).position(is_it)
    }

    /// The expression of one of its match conditions.
    pub fn condition<'a>(self, configuration: &'a Value, name: &str) -> Option<&'a str> {
        let conditions =
            &configuration["webhooks"][self.position(configuration)?]["matchConditions"];
        items(conditions).find(|condition| condition["name"] == name)?["expression"].as_str()
    }

    /// The scope that a configuration has for this entry.
    pub fn scope(self, configuration: &Value) -> Option<Scope> {
        let expression = self.condition(configuration, CONDITION)?;
        let mut scope = Scope::parse(expression)?;
        // A replica of version 0.1.0 leaves the annotation alone when it sweeps, and writes another
        // text than ours. Counting any such text as a sweep can only delay the next sweep.
        let is_ours = expression == scope.expression(self);
        scope.sweep = if is_ours { last_sweep(configuration) } else { configuration.version() };
        Some(scope)
    }

    /// The guarded merge patch that gives the entry this scope, or removes its scope. `None` if the
    /// entry needs no change.
    pub fn patch(self, configuration: &Value, scope: Option<&Scope>) -> Option<Value> {
        let wanted = scope.map(|scope| scope.expression(self));
        let sweep = scope.map(|scope| scope.sweep).unwrap_or_default();
        let has_swept = self == Self::Create && sweep != last_sweep(configuration);
        if self.condition(configuration, CONDITION) == wanted.as_deref() && !has_swept {
            return None;
        }
        let mut webhooks = configuration["webhooks"].clone();
        let conditions = &mut webhooks[self.position(configuration)?]["matchConditions"];
        let others = items(conditions).filter(|condition| condition["name"] != CONDITION).cloned();
        let ours = wanted.map(|expression| json!({"name": CONDITION, "expression": expression}));
        *conditions = others.chain(ours).collect();
        let version = &configuration["metadata"]["resourceVersion"];
        let mut patch = json!({"metadata": {"resourceVersion": version}, "webhooks": webhooks});
        if has_swept {
            patch["metadata"]["annotations"] = json!({SWEEP: scope.map(|_| sweep.to_string())});
        }
        Some(patch)
    }
}

fn last_sweep(configuration: &Value) -> Version {
    let noted = configuration["metadata"]["annotations"][SWEEP].as_str();
    Version(noted.and_then(|digits| digits.parse().ok()).unwrap_or_default())
}

impl Scope {
    /// Reads all but the sweep, for which see [`Entry::scope`]. `None` if we did not write the expression.
    pub fn parse(expression: &str) -> Option<Self> {
        let names = |term: &str| serde_json::from_str(term.strip_prefix(IS_AMONG)?).ok();
        let mut terms = expression.split("\n|| ").filter_map(|term| term.split(" //").next());
        let (used, leaving) = (names(terms.next()?)?, names(terms.next()?)?);
        let unreached =
            terms.clone().find_map(|term| names(term.strip_prefix(NOT)?.strip_suffix(')')?));
        let reach = unreached.map_or(Reach::Nowhere, Reach::AllBut);
        let is_open = terms.any(|term| term == OPEN);
        Some(Self { used, leaving, reach, sweep: Version::default(), is_open })
    }

    fn expression(&self, entry: Entry) -> String {
        let unreached = match &self.reach {
            Reach::AllBut(names) => Some(names),
            Reach::Nowhere => None,
        };
        let lists = [&self.used, &self.leaving, unreached.unwrap_or(&BTreeSet::new())]
            .map(|names| json!(names));
        let mut lists = lists.map(|names| names.to_string());
        let is_too_long = lists.iter().map(String::len).sum::<usize>() > LONGEST;
        if is_too_long {
            lists.fill("[]".into());
        }
        let ([used, leaving, others], label) = (lists, marks::AWAIT_SPREAD);
        let mut terms =
            vec![format!("{IS_AMONG}{used}"), format!("{IS_AMONG}{leaving}{ON_LEAVING}")];
        if entry == Entry::Create {
            terms.push(format!(
                "has(object.metadata.labels) && '{label}' in object.metadata.labels"
            ));
        }
        terms.extend(unreached.map(|_| format!("{NOT}{IS_AMONG}{others}){ON_UNREACHED}")));
        if self.is_open || is_too_long {
            terms.push(format!("{OPEN}{ON_OPEN}"));
        }
        terms.join("\n|| ")
    }

    pub fn covers(&self, namespace: &str) -> bool {
        let is_reached =
            matches!(&self.reach, Reach::AllBut(others) if !others.contains(namespace));
        self.is_open
            || is_reached
            || self.used.contains(namespace)
            || self.leaving.contains(namespace)
    }

    /// Reaches every namespace, for a policy that is about to be stored. This counts as a sweep, so
    /// that the next sweep comes late enough to find the policy stored.
    pub fn reach_all(&mut self, version: Version) {
        (self.reach, self.sweep) = (Reach::AllBut(BTreeSet::new()), version);
    }

    /// Adds the namespaces that the policies now reach. Those that they no longer reach are dropped
    /// only in a sweep, for which `sweep` is the configuration's version.
    pub fn follow(&mut self, reach: &Reach, sweep: Option<Version>) {
        match (reach, &mut self.reach, sweep) {
            (new, old, Some(version)) if new != old => (*old, self.sweep) = (new.clone(), version),
            (Reach::AllBut(new), Reach::AllBut(old), _) => old.retain(|name| new.contains(name)),
            (Reach::AllBut(_), old, _) => *old = Reach::AllBut(BTreeSet::new()),
            (Reach::Nowhere, ..) => {}
        }
    }

    pub fn add<'a>(&mut self, namespaces: impl IntoIterator<Item = &'a String>) {
        for namespace in namespaces {
            self.leaving.remove(namespace);
            self.used.insert(namespace.clone());
        }
    }

    /// Whether the scope names exactly these namespaces, so that a sweep would change nothing.
    pub fn is_exactly(&self, namespaces: &BTreeSet<String>) -> bool {
        self.used == *namespaces && self.leaving.is_empty()
    }

    /// `with_spreads` are the namespaces that have any. `version` is the configuration's.
    pub fn sweep(&mut self, with_spreads: &BTreeSet<String>, version: Version) {
        if !(self.used.is_subset(with_spreads) && self.leaving.is_empty()) {
            self.leaving = &self.used - with_spreads;
            (self.used, self.sweep) = (with_spreads.clone(), version);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> BTreeSet<String> {
        text.split_whitespace().map(String::from).collect()
    }

    fn scope(namespaces: &BTreeSet<String>) -> Scope {
        let mut scope = Scope::default();
        scope.add(namespaces);
        scope
    }

    fn stored(scope: &Scope) -> Value {
        let hook = json!({"name": CREATE_ENTRY});
        let rendered = json!({"metadata": {"resourceVersion": "90"}, "webhooks": [hook]});
        Entry::Create.patch(&rendered, Some(scope)).unwrap()
    }

    #[test]
    fn a_namespace_goes_in_two_sweeps_unless_a_spread_asks_for_it_between_them() {
        let mut scope = scope(&names("kept gone asked"));
        let covered = |scope: &Scope| ["kept", "gone", "asked"].map(|name| scope.covers(name));
        scope.sweep(&names("kept"), Version(1));
        assert_eq!(covered(&scope), [true; 3]);
        scope.add(&names("asked"));
        scope.sweep(&names("kept"), Version(2));
        assert_eq!(covered(&scope), [true, false, true]);
        scope.sweep(&names("kept"), Version(3));
        scope.sweep(&names("kept"), Version(4));
        assert_eq!((scope.is_exactly(&names("kept")), scope.sweep), (true, Version(3)));
    }

    #[test]
    fn a_scope_is_read_as_it_was_written() {
        let mut scope = scope(&names("a b"));
        scope.sweep(&names("a"), Version(7));
        for is_open in [true, false] {
            scope.is_open = is_open;
            assert_eq!(Entry::Create.scope(&stored(&scope)).as_ref(), Some(&scope));
        }
        let swept = Scope { sweep: Version(8), ..scope.clone() };
        let patch = Entry::Create.patch(&stored(&scope), Some(&swept)).unwrap();
        assert_eq!(patch["webhooks"], stored(&scope)["webhooks"]);
        assert_eq!(Entry::Create.scope(&patch), Some(swept));

        let by_last_release = stored(&scope).to_string().replace("as of sweep 0", "as of sweep 80");
        let read = Entry::Create.scope(&serde_json::from_str(&by_last_release).unwrap());
        assert_eq!(read, Some(Scope { sweep: Version(90), ..scope }));
        assert_eq!(Scope::parse("false"), None);
    }

    #[test]
    fn more_namespaces_than_an_expression_holds_are_all_covered() {
        let many = (0..2000).map(|i| format!("{i:063}")).collect();
        let expression = scope(&many).expression(Entry::Create);
        assert!(expression.len() < 1000 && Scope::parse(&expression).unwrap().covers("any"));
    }

    #[test]
    fn a_patch_leaves_the_other_conditions_first_and_is_not_repeated() {
        let chart = json!({"name": PERMISSION, "expression": "true"});
        let hook =
            json!({"name": "supplied-ca.create.pod.workloadspread.io", "matchConditions": [chart]});
        let rendered =
            json!({"metadata": {"resourceVersion": "7"}, "webhooks": [{"name": "probe"}, hook]});
        let scope = scope(&names("a"));
        let narrowed = Entry::Create.patch(&rendered, Some(&scope)).unwrap();
        assert_eq!(narrowed["webhooks"][1]["matchConditions"][0], chart);
        assert_eq!(Entry::Create.patch(&narrowed, Some(&scope)), None);
        assert_eq!(Entry::Create.patch(&narrowed, None), Some(rendered.clone()));
        assert_eq!(Entry::Delete.patch(&rendered, Some(&scope)), None);
    }

    /// A policy's first spread in a namespace may have to defer an eviction at once.
    #[test]
    fn evictions_are_sent_from_wherever_a_policy_reaches() {
        let mut scope = Scope::default();
        scope.reach_all(Version::default());
        assert!(Scope::parse(&scope.expression(Entry::Delete)).unwrap().covers("any"));
    }

    #[test]
    fn a_policy_reaches_new_namespaces_at_once_and_lets_others_go_only_in_a_sweep() {
        let all_but =
            |names: &[&str]| Reach::AllBut(names.iter().map(|name| name.to_string()).collect());
        let covered = |scope: &Scope| {
            let stored = Entry::Create.scope(&stored(scope)).unwrap();
            assert_eq!(stored, *scope);
            ["a", "b", "new"].map(|namespace| stored.covers(namespace))
        };
        let mut scope = Scope::default();
        scope.follow(&all_but(&["a", "b"]), None);
        assert_eq!(covered(&scope), [true; 3]);
        scope.follow(&all_but(&["a", "b"]), Some(Version(1)));
        assert_eq!(covered(&scope), [false, false, true]);
        scope.follow(&all_but(&["b"]), None);
        scope.follow(&Reach::Nowhere, None);
        assert_eq!(covered(&scope), [true, false, true]);
        scope.reach_all(Version(2));
        assert_eq!((covered(&scope), scope.sweep), ([true; 3], Version(2)));
        scope.follow(&Reach::Nowhere, Some(Version(3)));
        assert_eq!(covered(&scope), [false; 3]);
    }
}
