//! What a SpreadPolicy must satisfy to be applied.

use serde_json::json;

use super::{SpreadPolicy, SpreadPolicySpec};
use crate::{
    api::{StrategyType, marks},
    condition::name_list,
    drain::{self, DrainHook},
    objects::{Kind, Node, Target},
    rebalancer::Rebalancer,
    spread::{Switches, Violation, Violations},
    validation::{self, Context, Extension, Findings, check_label_selector},
};

const MAX_COPIED_BYTES: usize = 128 << 10;

impl Extension for SpreadPolicy {
    fn check(&self, found: &mut Findings) {
        let workloads = self.spec.workloads.clone().unwrap_or_default();
        for (selector, field) in [
            (&self.spec.namespace_selector, "spec.namespaceSelector"),
            (&workloads.selector, "spec.workloads.selector"),
        ] {
            selector
                .iter()
                .for_each(|selector| check_label_selector(selector, field, &mut found.errors));
        }
        if workloads.kinds.is_some_and(|kinds| kinds.is_empty()) {
            found.errors.add("spec.workloads.kinds", "is empty; name a kind, such as Deployment");
        }
        let spec = self.spec.spec_for(&any_target());
        let context = Context { stored: &spec.subsets, ..Context::default() };
        found.errors.0.extend(in_template(validation::check(&spec, context)));
        found.errors.0.extend(in_template(validation::check_patches(&spec.subsets, None)));
        found.errors.0.extend(self.spec.about_rebalance().errors.0);
        found.warnings.0.extend(self.spec.warnings(None).0);
    }

    fn check_new(&self, previous: Option<&Self>, wrong: &mut Violations) {
        let stored = previous.map_or(&[][..], |previous| &previous.spec.template.subsets);
        let context = Context { stored, ..Context::default() };
        wrong.0.extend(in_template(validation::refusals(&self.spec.template.subsets, context)));
        let stored = previous.and_then(|previous| previous.spec.drain());
        drain::validation::check_new("spec.rebalance.drain", self.spec.drain(), stored, wrong);
        let stored = Vec::from_iter(previous.iter().flat_map(|old| old.spec.about_overridable()));
        for why in self.spec.about_overridable().filter(|why| !stored.contains(why)) {
            wrong.add("spec.overridable", why);
        }
        let size = self.spec.copied_bytes();
        if size > previous.map_or(0, |previous| previous.spec.copied_bytes()).max(MAX_COPIED_BYTES)
        {
            let message = format!(
                "takes {} KiB with spec.rebalance, and each workload gets a copy; keep it within {} KiB",
                size >> 10,
                MAX_COPIED_BYTES >> 10
            );
            wrong.add("spec.template", message);
        }
    }
}

impl SpreadPolicySpec {
    fn drain(&self) -> Option<&DrainHook> {
        self.rebalance.as_ref()?.drain.as_ref()
    }

    /// How much the policy stores for each workload. Pauses and closures are not counted, because
    /// closing a subset must never be refused for its size.
    fn copied_bytes(&self) -> usize {
        let mut spec = self.spec_for(&any_target());
        Switches::default().set(&mut spec);
        json!([json!(spec), self.rebalance]).to_string().len()
    }

    /// Explains that no subset has this name, if none has.
    fn unknown_subset(&self, name: &str) -> Option<String> {
        let names = self.template.subsets.iter().map(|subset| subset.name.as_str());
        let is_known = names.clone().any(|known| known == name);
        (!is_known).then(|| format!("no subset is named {name:?}; there are: {}", name_list(names)))
    }

    /// Explains each name in `overridable` that no annotation could override.
    fn about_overridable(&self) -> impl Iterator<Item = String> {
        self.overridable.iter().flatten().filter_map(|name| {
            let fix = "name the subset with up to 63 letters, digits, '-', '_' and '.'";
            let unfit = || format!("{name:?} cannot be part of an annotation's key; {fix}");
            self.unknown_subset(name).or_else(|| (!marks::is_label_value(name)).then(unfit))
        })
    }

    fn about_rebalance(&self) -> Findings {
        let mut found = Findings::default();
        if let Some(template) = self.rebalance.clone() {
            Rebalancer::new("any", template.spec_for("any")).check(&mut found);
        }
        let [errors, warnings] = [found.errors, found.warnings]
            .map(|all| Violations(below("spec.rebalance", all).collect()));
        Findings { errors, warnings }
    }

    /// Warns of what is probably a mistake, whatever the workload.
    pub fn warnings(&self, nodes: Option<&[Node]>) -> Violations {
        let context = Context { nodes, stored: &self.template.subsets, ..Context::default() };
        // Unless a policy is Fixed, its pods move on from a subset that does not take them. So it
        // is judged as an Adaptive spread, which reaches the same subsets.
        let mut spec = self.spec_for(&any_target());
        spec.schedule_strategy.get_or_insert_default().type_.get_or_insert(StrategyType::Adaptive);
        let mut found = Violations::default();
        for name in std::mem::take(spec.closed_subsets.get_or_insert_default()) {
            match self.unknown_subset(&name) {
                Some(why) => {
                    found.add("spec.closedSubsets", format!("closes nothing, since {why}"))
                }
                None => spec.closed_subsets.get_or_insert_default().push(name),
            }
        }
        found.0.extend(in_template(validation::warnings(&spec, context)));
        found.0.extend(self.about_rebalance().warnings.0);
        found
    }
}

pub(super) fn any_target() -> Target {
    Target { kind: Kind::Deployment, name: "any".into() }
}

/// Renames the fields of a spread's violations to the fields that they have in a policy.
pub(super) fn in_template(found: Violations) -> impl Iterator<Item = Violation> {
    below("spec.template", found)
}

fn below(parent: &str, found: Violations) -> impl Iterator<Item = Violation> {
    found
        .0
        .into_iter()
        .map(move |one| Violation { field: one.field.replacen("spec", parent, 1), ..one })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn with_note_of(kib: usize) -> SpreadPolicy {
        let patch = json!({"metadata": {"annotations": {"note": "x".repeat(kib << 10)}}});
        let subsets = ["a", "b", "c"].map(|name| json!({"name": name, "patch": patch}));
        from_value(json!({"metadata": {}, "spec": {"template": {"subsets": subsets}}})).unwrap()
    }

    #[test]
    fn a_template_beyond_the_limit_is_refused_unless_it_is_stored_and_does_not_grow() {
        let refusal = |kib, stored: Option<usize>| {
            let mut wrong = Violations::default();
            with_note_of(kib).check_new(stored.map(with_note_of).as_ref(), &mut wrong);
            wrong.to_string()
        };
        assert_eq!([refusal(42, None), refusal(50, Some(50))], ["", ""]);
        for refused in [refusal(43, None), refusal(51, Some(50))] {
            assert!(refused.contains("spec.template: takes"), "{refused}");
            assert!(refused.contains("keep it within 128 KiB"), "{refused}");
        }
    }
}
