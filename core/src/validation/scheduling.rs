//! Kubernetes' rules for selectors and tolerations, so that a mistake is refused when the spread
//! is applied and not with every pod.

use k8s_openapi::{
    api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Toleration},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

use crate::{
    api::{
        Subset,
        marks::{is_label_key, is_label_value},
    },
    spread::Violations,
};

pub(crate) fn check_subset(subset: &Subset, field: &str, wrong: &mut Violations) {
    let required = [
        ("requiredNodeSelectorTerm", &subset.required_node_selector_term),
        ("requiredNodeSelector", &subset.required_node_selector),
    ];
    for (name, term) in one_spelling(required, field, wrong) {
        check_term(term, &format!("{field}.{name}"), wrong);
    }
    let preferred = [
        ("preferredNodeSelectorTerms", &subset.preferred_node_selector_terms),
        ("preferredNodeSelector", &subset.preferred_node_selector),
    ];
    for (name, terms) in one_spelling(preferred, field, wrong) {
        for (i, term) in terms.iter().enumerate() {
            if !(1..=100).contains(&term.weight) {
                wrong.add(format!("{field}.{name}[{i}].weight"), "must be from 1 to 100");
            }
            check_term(&term.preference, &format!("{field}.{name}[{i}].preference"), wrong);
        }
    }
    for (i, toleration) in subset.tolerations().iter().enumerate() {
        if let Err(message) = check_toleration(toleration) {
            wrong.add(format!("{field}.tolerations[{i}]"), message);
        }
    }
}

pub(crate) fn check_label_selector(selector: &LabelSelector, field: &str, wrong: &mut Violations) {
    let labels = selector.match_labels.iter().flatten();
    let labels = labels.map(|(key, value)| (key, std::slice::from_ref(value)));
    let expressions = selector.match_expressions.iter().flatten();
    let expressions = expressions.map(|e| (&e.key, e.values.as_deref().unwrap_or_default()));
    for (key, values) in labels.chain(expressions) {
        if let Err(message) = check_label(key, values) {
            wrong.add(field, message);
        }
    }
}

fn one_spelling<'a, T>(
    spellings: [(&'static str, &'a Option<T>); 2],
    field: &str,
    wrong: &mut Violations,
) -> Vec<(&'static str, &'a T)> {
    let used: Vec<_> =
        spellings.iter().filter_map(|(name, value)| Some((*name, value.as_ref()?))).collect();
    if let [(alpha, _), (beta, _)] = used[..] {
        wrong.add(field, format!("{alpha} and {beta} are two spellings of one field; keep one"));
    }
    used
}

pub(super) fn check_term(term: &NodeSelectorTerm, field: &str, wrong: &mut Violations) {
    for (i, requirement) in term.match_expressions.iter().flatten().enumerate() {
        if let Err(message) = check_expression(requirement) {
            wrong.add(format!("{field}.matchExpressions[{i}]"), message);
        }
    }
    for (i, NodeSelectorRequirement { key, operator, values }) in
        term.match_fields.iter().flatten().enumerate()
    {
        let one_value = values.as_ref().is_some_and(|values| values.len() == 1);
        if key != "metadata.name" || !matches!(operator.as_str(), "In" | "NotIn") || !one_value {
            let message =
                "must have the key metadata.name, the operator In or NotIn, and one value";
            wrong.add(format!("{field}.matchFields[{i}]"), message);
        }
    }
}

fn check_expression(requirement: &NodeSelectorRequirement) -> Result<(), String> {
    let values = requirement.values.as_deref().unwrap_or_default();
    match (requirement.operator.as_str(), values) {
        (operator @ ("In" | "NotIn"), []) => Err(format!("operator {operator} needs values")),
        (operator @ ("Exists" | "DoesNotExist"), [_, ..]) => {
            Err(format!("operator {operator} takes no values"))
        }
        ("In" | "NotIn" | "Exists" | "DoesNotExist", _) => check_label(&requirement.key, values),
        ("Gt" | "Lt", [bound]) if bound.parse::<i64>().is_ok() => {
            check_label(&requirement.key, &[])
        }
        (operator @ ("Gt" | "Lt"), _) => Err(format!("operator {operator} needs one whole number")),
        (operator, _) => {
            Err(format!("operator {operator:?} is none of In, NotIn, Exists, DoesNotExist, Gt, Lt"))
        }
    }
}

fn check_label(key: &str, values: &[String]) -> Result<(), String> {
    const SYNTAX: &str = "up to 63 letters, digits, '-', '_' and '.'";
    if !is_label_key(key) {
        return Err(format!(
            "{key:?} is not a label key; use {SYNTAX}, after an optional domain and '/'"
        ));
    }
    match values.iter().find(|value| !is_label_value(value)) {
        Some(value) => Err(format!("{value:?} is not a label value; use {SYNTAX}")),
        None => Ok(()),
    }
}

pub(super) fn check_toleration(toleration: &Toleration) -> Result<(), String> {
    let [key, operator, value, effect] =
        [&toleration.key, &toleration.operator, &toleration.value, &toleration.effect]
            .map(|field| field.as_deref().unwrap_or_default());
    if !matches!(effect, "" | "NoSchedule" | "PreferNoSchedule" | "NoExecute") {
        return Err(format!(
            "effect {effect:?} is none of NoSchedule, PreferNoSchedule, NoExecute"
        ));
    }
    if toleration.toleration_seconds.is_some() && effect != "NoExecute" {
        return Err("tolerationSeconds needs the effect NoExecute".into());
    }
    match operator {
        "Exists" if !value.is_empty() => Err("operator Exists takes no value".into()),
        "Exists" if key.is_empty() => Ok(()),
        "" | "Equal" if key.is_empty() => Err("an empty key needs the operator Exists".into()),
        "" | "Equal" | "Exists" => check_label(key, &[value.into()]),
        _ => Err(format!("operator {operator:?} is neither Equal nor Exists")),
    }
}
